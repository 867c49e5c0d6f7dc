package timer

import (
	"cmp"
	"errors"
	"maps"
	"slices"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/item"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/timerstore"
)

const (
	// maxCommitSize is the number of records in one commit.
	maxCommitSize = 4096
	// After a whole commit has failed its guards, the watch gets this long to deliver the conflicting writes.
	minConflictDelay, maxConflictDelay = 2 * time.Millisecond, time.Second
	// barrierTimeout is how long the watch may take to deliver a commit before it is restarted.
	barrierTimeout = 5 * time.Second

	// completionDelay lets the results of recurring timers share one write of the Completed watermark.
	completionDelay = 50 * time.Millisecond
	// A run that blocks that watermark for maxBlockingDuration is written to its record, and then no longer blocks it.
	maxBlockingDuration = 500 * time.Millisecond
	// A result that the watermark has not covered after maxResultDelay is written to its record.
	maxResultDelay = 5 * time.Second

	evictionInterval = time.Second
)

type commitResult struct {
	runs      []*run
	isRelease bool
	applied   []bool
	rev       int64
	err       error
}

func (h *holder) markDirty(r *run) {
	if !r.isDirty {
		r.isDirty, h.dirty = true, append(h.dirty, r)
	}
}

// scheduleResultWrite selects how a finished run's result is stored. The success of a recurring timer needs no write
// of its own, unless the timer has no further fire or waiting would delay it.
func (h *holder) scheduleResultWrite(r *run) {
	if s := r.entry.snapshot; r.result.Status != item.Done || !s.UsesCompletedWatermark() || s.GetFireAfter(r.Fire) <= record.At(h.host.Now()) {
		h.markDirty(r)
	} else if h.completeAt.IsZero() {
		h.completeAt = time.Now().Add(completionDelay)
	}
}

// startCommit sends all pending writes, unless the watch has yet to deliver the previous commit. It returns when to
// call it again, or zero.
func (h *holder) startCommit(now time.Time, wallTime record.Time) time.Time {
	switch {
	case h.isCommitting:
		return time.Time{}
	case h.rev < h.barrierRev:
		if !now.Before(h.barrierDeadline) {
			h.barrierDeadline = now.Add(barrierTimeout)
			h.restartWatch.Send()
		}
		return h.barrierDeadline
	case now.Before(h.commitAfter):
		return h.commitAfter
	}
	writes := h.planClaims(wallTime)
	if !h.completeAt.IsZero() && (h.isStopping || !now.Before(h.completeAt)) {
		writes = append(writes, h.planCompletions(now, wallTime)...)
	}
	var result commitResult
	for len(h.dirty) > 0 && len(result.runs) < maxCommitSize {
		r := h.dirty[0]
		h.dirty[0], h.dirty = nil, h.dirty[1:]
		if write := h.buildRunWrite(r, wallTime); write != nil {
			writes, result.runs = append(writes, write), append(result.runs, r)
		} else {
			r.isDirty = false
		}
	}
	if result.isRelease = len(writes) == 0 && h.mayRelease(); result.isRelease {
		if writes = h.planRelease(); len(writes) == 0 {
			h.releasePartitions()
		}
	}
	if len(writes) == 0 {
		return h.completeAt
	}
	h.isCommitting = true
	h.goroutines.Go(func() {
		result.applied, result.rev, result.err = h.store.Commit(h.ioCtx, []clientv3.Cmp{h.session.LiveGuard()}, writes)
		h.commitResults <- result
	})
	return time.Time{}
}

// handleCommitResult schedules another write for every run of the commit. The watch closes the runs whose write has
// applied, and each write is a compare-and-swap, so an unknown outcome needs no special case.
func (h *holder) handleCommitResult(result commitResult) {
	h.isCommitting, h.barrierRev, h.barrierDeadline = false, result.rev, time.Now().Add(barrierTimeout)
	h.dirty = append(h.dirty, result.runs...)
	switch {
	case errors.Is(result.err, etcdkv.ErrFenced):
		h.isFenced = true
		return
	case result.err != nil:
		h.commitAfter = time.Now().Add(h.commitBackoff.Next())
		if result.isRelease { // a remaining claim only sets Recovered on runs that did not start
			h.releasePartitions()
		}
	case result.rev == 0:
		h.conflictDelay = min(max(2*h.conflictDelay, minConflictDelay), maxConflictDelay)
		h.commitAfter = time.Now().Add(h.conflictDelay)
	default:
		h.conflictDelay = 0
		h.commitBackoff.Reset()
	}
	if h.ioCtx.Err() == nil {
		h.writeErrors.Report(result.err)
	}
}

// planClaims raises the Claimed watermark of each partition that has unclaimed runs. It never claims ahead of the
// clock, so a Cancel before the due time returns true.
func (h *holder) planClaims(now record.Time) (writes []*etcdkv.Write) {
	if len(h.unclaimed) == 0 {
		return nil
	}
	h.promoteClaimedRuns()
	var throughs [timerstore.PartitionCount]record.Time
	for _, r := range h.unclaimed {
		throughs[r.entry.partition] = max(throughs[r.entry.partition], r.GetDueTime())
	}
	for partition, through := range throughs {
		if through == 0 {
			continue
		}
		current := h.watermarks[partition].Claimed
		if current.Through <= now.Add(record.MaxSkew) {
			through = max(through, current.Through)
		} else { // a wrong clock has left it in the future, where it would claim every new timer
			for r := range h.runs {
				if int(r.entry.partition) == partition {
					through = max(through, r.GetDueTime())
				}
			}
		}
		writes = append(writes, h.store.Keys.BuildClaim(partition, current, through, h.owner.Lease))
	}
	return writes
}

// planCompletions raises each Completed watermark to just before the first fire that has not succeeded, and marks the
// runs that must be written to their records instead.
func (h *holder) planCompletions(now time.Time, wallTime record.Time) (writes []*etcdkv.Write) {
	var limits, throughs [timerstore.PartitionCount]record.Time
	earliestDue := h.getEarliestDue()
	for partition := range limits {
		limits[partition] = earliestDue - 1
	}
	var succeeded []*run
	for r := range h.runs {
		s, partition := r.entry.snapshot, r.entry.partition
		switch {
		case s == nil || !s.UsesCompletedWatermark():
		case r.phase == finished && !r.isDirty:
			succeeded, limits[partition] = append(succeeded, r), min(limits[partition], s.GetFireAfter(r.Fire)-1)
		default:
			// A late write of the previous holder can have replaced a running attempt, so r.Fire may not be the record's.
			next, _ := s.GetNextRun(&h.watermarks[partition])
			limits[partition] = min(limits[partition], cmp.Or(next.Fire, maxTime)-1)
			if r.phase == running && now.Sub(r.startedAt) >= maxBlockingDuration {
				h.markDirty(r)
			}
		}
	}
	for _, r := range succeeded {
		partition := r.entry.partition
		current := h.watermarks[partition].Completed.Through
		switch {
		case max(r.Fire, current) <= limits[partition]:
			throughs[partition] = max(throughs[partition], r.Fire, current)
		// A watermark that a wrong clock has left in the future cannot be lowered, since other cursors depend on it.
		case h.isStopping, current > wallTime.Add(record.MaxSkew), wallTime >= min(r.result.Ended.Add(maxResultDelay), r.entry.snapshot.GetFireAfter(r.Fire)):
			h.markDirty(r)
		}
	}
	for partition, through := range throughs {
		if through != 0 {
			writes = append(writes, h.store.Keys.BuildCompletion(partition, h.watermarks[partition].Completed, through, h.rev))
		}
	}
	if h.completeAt = (time.Time{}); len(succeeded) > 0 {
		h.completeAt = now.Add(completionDelay)
	}
	return writes
}

// startEviction deletes the oldest failures beyond the item's share of Config.MaxFailed. It returns when to call it
// again, or zero.
func (h *holder) startEviction(now time.Time) time.Time {
	share := (h.maxFailed*(h.endPartition-h.firstPartition) + timerstore.PartitionCount - 1) / timerstore.PartitionCount
	if len(h.failureTimes) <= share {
		return time.Time{}
	}
	if now.Before(h.evictAfter) {
		return h.evictAfter
	}
	h.evictAfter = now.Add(evictionInterval)
	ids := slices.SortedFunc(maps.Keys(h.failureTimes), func(a, b string) int { return cmp.Compare(h.failureTimes[a], h.failureTimes[b]) })
	evicted := map[string]record.Time{}
	for _, id := range ids[:len(ids)-share] {
		evicted[id] = h.failureTimes[id]
	}
	h.goroutines.Go(func() {
		if err := h.store.EvictFailures(h.ioCtx, evicted); err == nil { // an error is retried after evictionInterval
			h.log.Warn("deleted the oldest failed timers, to stay within MaxFailed", "count", len(evicted), "max_failed", h.maxFailed)
		}
	})
	return h.evictAfter
}

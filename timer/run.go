package timer

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/engine"
	"github.com/shardjob/shardjob/internal/model/item"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/timerstore"
)

// yieldRetryDelay prevents a busy loop with a handler that returns shardjob.ErrYield.
const yieldRetryDelay = 100 * time.Millisecond

type phase uint8

const (
	misfired   phase = iota // waits for the write that skips fires
	unclaimed               // waits for its claim
	ready                   // waits for a slot
	recovering              // has a slot, and waits for the write that counts a crash and names this holder
	running
	finished // waits until its result is stored
	closed
)

func (p phase) isUnstarted() bool { return p < running }

// run is an attempt from its due time until etcd has its result. A timer has at most one, which prevents overlap.
type run struct {
	timerstore.Run
	entry *entry
	phase phase
	// isDirty is set while the run is in holder.dirty or in a commit.
	isDirty bool
	// needsRecovery is set if the run passes through the phase recovering.
	needsRecovery bool
	// isStopped is set, with result, if an operator's stop has interrupted the handler.
	isStopped bool
	// yieldRev is the revision of the record when the run yielded.
	yieldRev int64
	// releaseIsolation is set while the run has queueRunner.isolation.
	releaseIsolation func()
	startedAt        time.Time
	result           item.AttemptResult // the handler's goroutine owns it until the run is in holder.returned
}

// reconcile derives an unscheduled entry's run or due time from its snapshot.
func (h *holder) reconcile(e *entry) {
	var next timerstore.Run
	var exists bool
	if e.snapshot != nil {
		next, exists = e.snapshot.GetNextRun(&h.watermarks[e.partition])
	}
	if r := e.run; r != nil {
		if r.phase == running || exists && next.AttemptID == r.AttemptID && h.keepRun(r, next) {
			return
		}
		h.closeRun(r)
	}
	switch e.isRecovered = e.isRecovered && next.Claimed; {
	case e.rev == 0, h.hasReleasedPartitions:
		delete(h.entries, e.id)
	case exists:
		h.schedule(e, next.GetDueTime())
	default:
		e.snapshot = nil
	}
}

// keepRun advances a run that is not running and is still stored, its timer's next run. It returns false if the run
// must be closed. A run stays open while its record names this holder, or a write that does so can still apply:
// no other holder would start it.
func (h *holder) keepRun(r *run, stored timerstore.Run) bool {
	isOwned := stored.Owner == h.owner
	switch {
	case r.phase == finished:
		if r.result.Status == item.Yielded && !isOwned && r.entry.rev != r.yieldRev {
			return false
		}
		h.scheduleResultWrite(r)
	case r.phase != recovering && !isOwned:
		return false
	case h.isStopping:
		h.finishUnstartedRun(r, item.AttemptResult{Status: item.Yielded})
	case isOwned && r.phase == recovering:
		h.startRun(r)
	}
	return true
}

// finishRun schedules the write of r.result.
func (h *holder) finishRun(r *run) {
	if r.phase = finished; r.result.Status == item.Yielded { // its claim stays, so the next holder starts it again
		r.Recovered, r.entry.isRecovered, r.yieldRev = true, true, r.entry.rev
	}
	r.endIsolation()
	h.reconcile(r.entry)
}

func (h *holder) finishUnstartedRun(r *run, result item.AttemptResult) {
	h.releaseRecoverySlot(r)
	r.result, h.unstartedCount = result, h.unstartedCount-1
	h.finishRun(r)
}

func (h *holder) closeRun(r *run) {
	if r.phase.isUnstarted() {
		h.unstartedCount--
	}
	h.releaseRecoverySlot(r)
	r.endIsolation()
	r.phase, r.entry.run = closed, nil
	delete(h.runs, r)
}

// openDueRuns opens a run for each due timer, and returns when the next one is due, or zero. It leaves a backlog in
// the heap, where its timers stay small and mostly unclaimed.
func (h *holder) openDueRuns(now record.Time) record.Time {
	for len(h.cached) > 0 && h.unstartedCount < cap(h.slots) {
		e := h.cached[0]
		if e.due > now {
			return e.due
		}
		h.unschedule(e)
		h.openRun(e, false, now)
	}
	return 0
}

// openRun opens the run of a due, unscheduled entry, unless it must wait. isIsolated is set if the caller has
// acquired queueRunner.isolation.
func (h *holder) openRun(e *entry, isIsolated bool, now record.Time) {
	next, exists := e.snapshot.GetNextRun(&h.watermarks[e.partition])
	if !exists || next.GetDueTime() != e.due { // a delayed write of the previous holder has completed the fire
		e.isRecovered = false
		h.reconcile(e)
		return
	}
	isRecovered := e.isRecovered || next.Owner.Lease != 0
	if isRecovered && !h.prepareRecovery(e, &next, isIsolated) {
		return
	}
	r := &run{Run: next, entry: e}
	e.run, h.runs[r] = r, struct{}{}
	h.unstartedCount++
	switch {
	case isRecovered:
		h.beginRecovery(r)
	case e.snapshot.Run == nil && h.misfire.selectFire(e.snapshot, r.Fire, now) != r.Fire:
		h.markDirty(r)
	case h.isClaimed(r):
		r.phase, h.ready = ready, append(h.ready, r)
	default:
		r.phase, h.unclaimed = unclaimed, append(h.unclaimed, r)
	}
}

// isClaimed reports whether r may start. Only the holder's own claim proves that its lease was live, since it can see
// its successor's writes before it notices the loss. An inherited watermark does not suffice either: a delayed write of
// the previous holder could still lower it. Any newer write of the watermark fails that write's guard.
func (h *holder) isClaimed(r *run) bool {
	claim := h.watermarks[r.entry.partition].Claimed
	return claim.Lease == h.owner.Lease && claim.ModRev > h.firstListRev && claim.Covers(r.GetDueTime(), r.entry.rev)
}

func (h *holder) promoteClaimedRuns() {
	h.unclaimed = slices.DeleteFunc(h.unclaimed, func(r *run) bool {
		if r.phase == unclaimed && h.isClaimed(r) {
			r.phase, h.ready = ready, append(h.ready, r)
		}
		return r.phase != unclaimed
	})
}

// startReadyRuns starts runs while slots are free. The caller has acquired one slot.
func (h *holder) startReadyRuns() {
	for len(h.ready) > 0 {
		r := h.ready[0]
		if h.ready[0], h.ready = nil, h.ready[1:]; r.phase != ready {
			continue
		}
		if r.needsRecovery { // only now, so that a crash does not count for a run that waits for a slot
			r.phase = recovering
			h.markDirty(r)
		} else {
			h.startRun(r)
		}
		select {
		case h.slots <- struct{}{}:
		default:
			return
		}
	}
	<-h.slots
}

func (h *holder) startRun(r *run) {
	e := r.entry
	r.phase, r.startedAt, e.isRecovered = running, time.Now(), false
	h.unstartedCount, h.runningCount = h.unstartedCount-1, h.runningCount+1
	r.Recovered = r.Recovered || r.Fire <= h.session.Restoration.Ended
	r.startIsolationTimeout()
	input := e.snapshot.GetInput()
	if stored := e.snapshot.Run; stored != nil && stored.Input != nil {
		input = *stored.Input
	}
	// The partition replaces the item, so that a count change does not change the RunID.
	shard := &shardjob.Shard{
		Job: h.store.Queue, Item: int(e.partition), Count: timerstore.PartitionCount, ItemParameter: e.id,
		FireTime: r.Fire.Time(), TimeZone: input.Zone, Request: r.GetRequest(), Attempt: r.Failures + 1, Recovered: r.Recovered,
		Token: h.token, Instance: h.owner.Instance, Parameter: h.parameter,
	}
	attempt := &timerstore.Attempt{Keys: h.store.Keys, ID: e.id, Payload: input.Payload}
	h.goroutines.Go(func() { h.callHandler(r, shard, attempt) })
}

func (h *holder) callHandler(r *run, shard *shardjob.Shard, attempt *timerstore.Attempt) {
	// A handler that ends its goroutine, as t.Fatal does, leaves this in place.
	r.result = item.AttemptResult{Status: item.Errored, Message: "the handler's goroutine exited"}
	wallStart := h.host.Now()
	defer func() {
		<-h.slots
		r.result.Started, r.result.Ended = record.At(wallStart), record.At(h.host.Now())
		h.metrics.observeResult(r.result.Status, time.Since(r.startedAt))
		h.returnMu.Lock()
		h.returned = append(h.returned, r)
		h.returnMu.Unlock()
		h.returnSignal.Send()
	}()
	if !h.guard.Valid() || h.handlerCtx.Err() != nil {
		r.result.Status = item.Yielded
		return
	}
	log := slog.New(&attemptLogHandler{h.log.Handler(), shard})
	shard.SetLogger(log)
	shard.SetLeaseLost(h.guard.Context().Done())
	if r.Failures == 0 && r.RetryAt == 0 && !r.Recovered {
		h.metrics.startLag.Observe(wallStart.Sub(shard.FireTime).Seconds())
	}
	ctx, cancel := context.WithCancel(timerstore.WithAttempt(h.handlerCtx, attempt))
	defer cancel()
	r.result = engine.ClassifyError(engine.CallWithRecovery(func() error {
		return engine.CallWithTimeout(ctx, h.timeout, func(ctx context.Context) error { return h.handler(ctx, shard) })
	}))
	switch {
	case r.result.Status == item.Done, r.result.Status == item.Skipped:
	case h.handlerCtx.Err() != nil: // the attempt was interrupted, and uses no retry
		r.result.Status, r.result.RetryAfter = item.Yielded, 0
		r.isStopped = errors.Is(context.Cause(h.handlerCtx), shardjob.ErrStopped)
	case r.result.Status == item.Yielded:
		r.result.RetryAfter = yieldRetryDelay
	default:
		log.Error("an attempt failed", "error", record.TruncateText(r.result.Message, 16<<10)) // large enough for a panic's stack
	}
}

func (h *holder) handleReturnedRuns() {
	h.returnMu.Lock()
	returned := h.returned
	h.returned = nil
	h.returnMu.Unlock()
	for _, r := range returned {
		h.runningCount--
		h.finishRun(r)
	}
}

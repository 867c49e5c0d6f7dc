package timer

import (
	"cmp"
	"math/rand/v2"
	"strings"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/item"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/timerstore"
)

type misfirePolicy struct {
	policy  shardjob.Misfire
	grace   time.Duration
	backlog int
}

// selectFire returns the fire to run now, given the oldest one that is due, or zero to skip all that are due.
func (p misfirePolicy) selectFire(s *timerstore.Snapshot, oldest, now record.Time) record.Time {
	selected := oldest
	if next := s.GetFireAfter(oldest); next != 0 && next <= now {
		selected = s.GetLastFire(now)
	}
	switch {
	case p.policy == shardjob.MisfireSkip && now.Sub(selected) > p.grace:
		return 0
	case p.policy != shardjob.MisfireRunAll || selected == oldest:
		return selected
	case s.Fires.Count(oldest.Time(), now.Time()) < int64(p.backlog):
		return oldest
	}
	for count := 1; count < p.backlog && selected > oldest; count++ { // Count includes the fires in s.Early
		selected = s.GetLastFire(selected - 1)
	}
	return selected
}

// buildRunWrite returns the write of a dirty run to its timer's record, or nil if it needs none.
func (h *holder) buildRunWrite(r *run, now record.Time) *etcdkv.Write {
	current, watermarks := r.entry.snapshot, &h.watermarks[r.entry.partition]
	if r.phase == closed || current == nil {
		return nil
	}
	next := current.Resolve(watermarks)
	var results []record.Result
	switch {
	case r.phase == misfired:
		results = h.applyMisfire(r, next, now)
	case r.phase != finished:
		// A delayed write of the previous holder can have replaced the attempt.
		if stored, exists := current.GetNextRun(watermarks); !exists || stored.AttemptID != r.AttemptID || stored.Owner == h.owner {
			return nil
		}
		storeClaim(r, next, h.owner)
	case r.isStopped && next.Run != nil && next.Run.IsLastAttempt: // otherwise nothing could remove a timer that hangs
		results = h.applyResult(r, next)
	case r.result.Status == item.Yielded:
		if storeClaim(r, next, timerstore.Owner{}); r.result.RetryAfter > 0 {
			next.Run.DelayedAt, next.Run.RetryAt = r.result.Ended, r.result.Ended.Add(r.result.RetryAfter)
		}
	default:
		results = h.applyResult(r, next)
	}
	write := h.store.Keys.BuildWrite(current, watermarks, next)
	if len(results) > 0 {
		writer := timerstore.LedgerWriter{Instance: h.owner.Instance, Lease: h.owner.Lease}
		if job, _ := h.cache.Job(h.store.Queue); job.Active != nil {
			writer.Epoch = job.Active.Counts[0].Epoch
		}
		h.store.AddLedgerPage(write, writer, r.entry.id, results, now)
	}
	return write
}

// takeRun removes r's record from next, and returns it.
func takeRun(r *run, next *timerstore.Snapshot) timerstore.Run {
	stored := r.Run
	if next.Run != nil {
		stored = *next.Run
	} else { // the Claimed watermark no longer covers it
		next.Cursor = r.Fire
	}
	next.Run = nil
	return stored
}

// storeClaim makes r's claim independent of the watermarks.
func storeClaim(r *run, next *timerstore.Snapshot, owner timerstore.Owner) {
	stored := takeRun(r, next)
	stored.Claimed, stored.Recovered, stored.Crashes, stored.Owner = true, r.Recovered, r.Crashes, owner
	next.Run = &stored
}

// applyMisfire skips fires and claims the selected one in the same write, so that a slow etcd cannot make it misfire
// again.
func (h *holder) applyMisfire(r *run, next *timerstore.Snapshot, now record.Time) (results []record.Result) {
	now = max(now, r.Fire) // the clock may have stepped back
	selected := h.misfire.selectFire(next, r.Fire, now)
	if next.Run != nil { // the Claimed watermark covers r.Fire
		next.Run, next.Cursor = nil, r.entry.snapshot.GetCursor(&h.watermarks[r.entry.partition])
	}
	if selected == 0 {
		return []record.Result{next.SkipThrough(next.GetLastFire(now), record.ReasonMisfire, now)}
	}
	if selected != r.Fire {
		results = append(results, next.SkipThrough(next.GetLastFire(selected-1), record.ReasonMisfire, now))
	}
	next.Run, next.Cursor = &timerstore.Run{Version: r.Version, Fire: selected, Claimed: true}, selected
	return results
}

// applyResult ends the attempt of next.Run, and returns the results for the ledger, which omits successes.
func (h *holder) applyResult(r *run, next *timerstore.Snapshot) (results []record.Result) {
	stored, attemptCount := takeRun(r, next), r.Failures+1
	message := strings.ToValidUTF8(record.TruncateText(r.result.Message, record.MaxMessage), "\uFFFD")
	result := record.Result{
		Fire: r.Fire, Request: r.GetRequest(), State: record.Failed, Message: message, Attempts: attemptCount, Recovered: r.Recovered,
		Started: r.result.Started, Ended: r.result.Ended,
	}
	switch {
	case r.result.Status == item.Done:
	case r.isStopped:
		result.State = record.Stopped
		results = append(results, result)
	case r.result.Status == item.Skipped:
		result.State, result.Reason = record.Skipped, record.ReasonHandler
		results = append(results, result)
	case attemptCount <= h.retry.Max && !r.result.Permanent && !stored.IsLastAttempt:
		stored.Failures, stored.Claimed, stored.Recovered, stored.Message = attemptCount, false, r.Recovered, message
		stored.Owner, stored.Crashes, stored.DelayedAt = timerstore.Owner{}, 0, r.result.Ended
		stored.RetryAt = (r.result.Ended + 1).Add(cmp.Or(r.result.RetryAfter, item.ComputeRetryDelay(h.retry, attemptCount, rand.Float64()))) // Ended is rounded down
		next.Run = &stored
		return nil
	default:
		if r.result.Status == item.TimedOut {
			result.State = record.TimedOut
		} else if r.Crashes >= h.crashLimit {
			result.Reason = record.ReasonCrashLoop
		}
		if results = append(results, result); !stored.IsLastAttempt {
			next.Failure = &timerstore.Failure{
				Fire: r.Fire, FailedAt: r.result.Ended, Attempts: attemptCount, Message: message, Input: stored.Input,
				RunID: record.RunID(h.store.Queue, r.Fire, int(r.entry.partition), r.GetRequest()), Instance: h.owner.Instance,
			}
		}
	}
	if h.misfire.policy == shardjob.MisfireSkip && next.Fires != nil && !next.Paused {
		if first := next.GetFireAfter(next.Cursor); first != 0 && first < r.result.Ended { // the timer was not idle then
			results = append(results, next.SkipThrough(next.GetLastFire(r.result.Ended-1), record.ReasonMisfire, r.result.Ended))
		}
	}
	return results
}

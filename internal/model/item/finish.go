package item

import (
	"cmp"
	"math/rand/v2"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/shardjob/shardjob/internal/model/record"
)

// AttemptStatus is how a handler returned.
type AttemptStatus int

// Attempt statuses.
const (
	Done      AttemptStatus = iota
	Errored                 // it returned an error or panicked
	TimedOut                // it returned an error after the attempt's timeout
	Skipped                 // it chose not to do the work
	Yielded                 // it returned early, to be continued
	Unstarted               // it was never called: it was deferred or withdrawn, or the lease guard was invalid
)

// AttemptResult is the result of one attempt.
type AttemptResult struct {
	Status         AttemptStatus
	Message        string
	Permanent      bool          // do not retry
	RetryAfter     time.Duration // replaces the job's delay
	Output         []byte
	Started, Ended record.Time
	// HasWaited is set if the attempt began with a wait, as for a permit. HandlerStarted is then the end of that wait,
	// or zero if the handler was not called.
	HasWaited      bool
	HandlerStarted record.Time
	// ForCountChange is set with Skipped if the handler yielded for a count change.
	ForCountChange bool
}

// Finish records the result of the attempt that a Start effect began. The run's slot is then free, with no Dequeue
// effect.
func (m *Machine) Finish(env *Env, r *Run, result AttemptResult) {
	cause, yieldRequested := cmp.Or(r.cancelled, env.Cancel), r.yieldRequested
	// A handler that ran until a clean handover did not crash its holder, so the consecutive crash count resets.
	if (cause == Drain || cause == NoCause && yieldRequested) && r.Waiting == "" && result.Status != Unstarted {
		r.Crashes = 0
	}
	r.phase, r.enqueued, r.cancelled, r.yieldRequested, r.outdated = idle, false, NoCause, false, false
	r.Claimed, r.Waiting, r.RetryAt, r.FailedAt, r.AttemptStarted = false, "", 0, 0, 0
	if result.Status == Unstarted {
		m.markUrgent()
		return
	}
	r.setStarted(&result)
	r.yielded = result.Status == Yielded
	status := record.RunStatus{Attempts: r.Failures + 1, Message: sanitizeText(result.Message, record.MaxMessage)}
	switch {
	case r.Continuous:
		m.finishContinuousAttempt(env, r, cause, result)
		return
	case result.Status == Done:
		status.State = record.Succeeded
	case cause == Stop:
		status.State = record.Stopped
	case cause == Superseded:
		status.State, status.Reason = record.Stopped, record.ReasonOverlap
	case result.ForCountChange:
		status.State, status.Reason = record.Skipped, record.ReasonCountChange
	case result.Status == Skipped:
		status.State, status.Reason = record.Skipped, record.ReasonHandler
	case r.yielded || cause != NoCause: // no result, and no retry used
		r.Recovered, r.CutOff = true, r.CutOff || !r.yielded
		if !yieldRequested && cause == NoCause {
			r.FailedAt, r.RetryAt = result.Ended, result.Ended.Add(yieldRetryDelay)
		}
		m.markUrgent()
		return
	case !result.Permanent && r.Failures < env.Active.Retry.Max:
		r.Failures++
		r.Message = sanitizeText(result.Message, maxRunTextBytes)
		r.FailedAt = result.Ended
		r.RetryAt = result.Ended.Add(cmp.Or(result.RetryAfter, m.getRetryDelay(env.Active.Retry, r.Fire, r.Failures)))
		m.markUrgent()
		return
	case result.Status == TimedOut:
		status.State = record.TimedOut
	default:
		status.State = record.Failed
	}
	if m.skipsFiresDuring(env, r, result.Ended) {
		m.rec.BusyUntil = result.Ended
	}
	m.endRun(env, r, status, result.Output, result.Ended)
	if env.Rotates {
		m.rec.Turn++
	}
}

// setStarted sets r.Started to the first call of the run's handler, so that its duration excludes a wait before that.
// A run that has only waited still gets a start, since one without is taken to be unattempted.
func (r *Run) setStarted(result *AttemptResult) {
	if r.Started != 0 && !r.IsStartProvisional {
		return
	}
	r.Started, r.IsStartProvisional = result.Started, result.HasWaited && result.HandlerStarted == 0
	if result.HasWaited {
		r.Started = cmp.Or(result.HandlerStarted, result.Ended)
	}
}

// sanitizeText truncates text to limit, and replaces each byte that JSON would escape as six.
func sanitizeText(text string, limit int) string {
	return strings.Map(func(c rune) rune {
		if c == utf8.RuneError || c < ' ' && c != '\n' && c != '\r' && c != '\t' {
			return '?'
		}
		return c
	}, record.TruncateText(text, limit))
}

// getRetryDelay returns the delay after the given number of failures. It seeds its jitter with the run's identity,
// which keeps the machine deterministic.
func (m *Machine) getRetryDelay(retry record.Retry, fire record.Time, failures int) time.Duration {
	random := rand.New(rand.NewPCG(uint64(fire)^uint64(m.rec.Token)<<40, uint64(m.item)<<32|uint64(failures)))
	return ComputeRetryDelay(retry, failures, random.Float64())
}

// endRun records a run's result. The result and the cursor are stored in one write.
func (m *Machine) endRun(env *Env, r *Run, status record.RunStatus, output []byte, now record.Time) {
	m.removeRun(r)
	status.Fire, status.Request, status.Recovered, status.CutOff = r.Fire, r.Request, r.Recovered, r.CutOff
	status.Attempts, status.Member, status.FormerJob = max(status.Attempts, r.Failures), env.getMemberID(m.item), r.FormerJob
	if r.SingleItem {
		status.Total = 1
	}
	if oldest := m.getScheduledRun(); oldest != nil && r.Request == "" {
		status.OutOfOrder = oldest.Fire < r.Fire
	}
	if env.Timeline.Modes().FixedDelay != 0 && (r.Request == "" || r.Started != 0 || r.Recovered) {
		m.rec.BusyUntil = now
	}
	result := record.Result{RunStatus: status, Item: m.item, Started: r.Started, Ended: now}

	switch status.State {
	case record.Succeeded:
		switch future := now.Add(record.MaxSkew); {
		case r.Request == "" && m.rec.LastSuccess > future: // written under a skewed clock
			m.rec.LastSuccess = r.Fire
		case r.Request == "" || r.Fire <= future: // otherwise the next run would treat the time up to r.Fire as processed
			m.rec.LastSuccess = max(m.rec.LastSuccess, r.Fire)
		}
	case record.Failed, record.TimedOut, record.Interrupted:
		m.rec.LastFailure = &record.Failure{Fire: r.Fire, Request: r.Request, State: status.State, Message: record.TruncateText(status.Message, 200), FormerJob: r.FormerJob}
	}
	m.changed = true
	m.urgent = m.urgent || !result.IsPlainSuccess()
	m.servedRequest = r.Request != ""
	if r.Request == "" {
		m.advanceCursor(r.Fire)
	}
	if request := env.findRequest(r.Request, r.RequestRev); request != nil {
		m.recordRequestResult(env, request, &result, output)
	} else {
		m.results = append(m.results, result)
	}
}

func (m *Machine) advanceCursor(cursor record.Time) {
	m.rec.Cursor = max(m.rec.Cursor, cursor)
	if m.rec.Cursor >= m.rec.Early.Through {
		m.rec.Early = record.Span{}
	}
}

// SaveCheckpoint sets the item's checkpoint for a running handler; nil clears it. The next Write contains it.
func (m *Machine) SaveCheckpoint(r *Run, checkpoint *record.Checkpoint) {
	m.checkpoint = checkpoint
	r.Crashes = 0 // a run that makes progress is not in a crash loop
	m.checkpointChanged = true
	m.markUrgent()
}

// Wait sets the wait reason of a running handler; "" ends the wait. The handler may continue only once that is
// stored, because a run that is stored as waiting is assumed to have had no side effect.
func (m *Machine) Wait(r *Run, reason string) {
	r.Waiting = sanitizeText(reason, maxRunTextBytes)
	m.markUrgent()
}

// SetAttemptStarted records that a running attempt calls its handler at now, after a wait. The next Write contains it.
func (m *Machine) SetAttemptStarted(r *Run, now record.Time) {
	r.AttemptStarted = now
	m.markUrgent()
}

package item

import (
	"cmp"
	"time"

	"github.com/shardjob/shardjob/internal/model/record"
)

// The backoff of a continuous job whose Retry leaves these at zero.
const (
	defaultRestartFactor   = 2
	defaultMaxRestartDelay = time.Minute
)

// mayOpenSingleItemRun reports whether the settings let the item open a continuous or fixed-delay run.
func (s *step) mayOpenSingleItemRun() bool { return s.pauseReason == "" && !s.env.Timeline.Closing() }

// planSingleItemRun opens the item's next continuous or fixed-delay run when it is due, and reports whether it did.
func (s *step) planSingleItemRun() bool {
	if !s.mayOpenSingleItemRun() {
		return false
	}
	start := max(s.env.Timeline.GetSingleItemDueTime(&s.rec), s.now)
	fire := max(start, s.rec.Cursor+1)
	if s.modes.Continuous { // it does not wait for fire, so a previous holder's clock cannot delay a handover
		return s.openWhenClaimable(record.Run{Fire: fire, SingleItem: true, Continuous: true}, start, false)
	}
	return s.openWhenClaimable(record.Run{Fire: fire, SingleItem: true}, fire, true)
}

// correctSingleItemTimes resets the times that a skewed clock left in the future. It also starts the delay of a
// fixed-delay item that has no stored end of a run, because its count or its mode is new.
func (s *step) correctSingleItemTimes() {
	if s.getScheduledRun() != nil {
		return
	}
	future := s.now.Add(record.MaxSkew)
	if s.rec.Cursor > future {
		s.rec.Cursor, s.rec.Early = s.now, record.Span{}
		s.markUrgent()
	}
	isNewJob := s.env.Timeline.IsFirstCount() && s.rec.Cursor <= s.env.Active.Counts[0].After
	switch {
	case s.modes.Continuous && s.rec.BusyUntil > future:
		s.rec.BusyUntil = 0
	case s.rec.BusyUntil > future, s.modes.FixedDelay != 0 && !isNewJob && s.rec.BusyUntil < s.rec.Cursor:
		s.rec.BusyUntil = max(s.now, s.rec.Cursor)
		s.markUrgent()
	}
}

// Restart makes the next Step cancel the running handler of r with JobChanged. r must be continuous.
func (m *Machine) Restart(r *Run) { r.outdated = r.phase == running }

// getContinuousCancelCause returns why the item must not run its continuous handler here, or NoCause.
func (s *step) getContinuousCancelCause() Cause {
	switch {
	case s.pauseReason == record.ReasonDisabled:
		return Disabled
	case s.pauseReason != "":
		return Paused
	case s.env.Timeline.Closing():
		return CountChanged
	case s.assigned:
		return NoCause
	case s.env.Draining:
		return Drain
	}
	return Moved
}

// getStoppedStatus returns the status of a continuous run that was cancelled with cause.
func getStoppedStatus(cause Cause) record.RunStatus {
	status := record.RunStatus{State: record.Stopped, Attempts: 1}
	switch cause {
	case Moved:
		status.Reason = record.ReasonMoved
	case Drain:
		status.Reason = record.ReasonDrained
	case Paused:
		status.Reason = record.ReasonPaused
	case Disabled:
		status.Reason = record.ReasonDisabled
	case CountChanged:
		status.Reason = record.ReasonCountChange
	case JobChanged:
		status.Reason = record.ReasonJobChanged
	}
	return status
}

// getContinuousTerminalStatus is getTerminalStatus where r or its job is continuous.
func (s *step) getContinuousTerminalStatus(r *Run) (record.RunStatus, bool) {
	switch {
	case !r.Continuous && r.IsFirstAttempt():
		return record.RunStatus{State: record.Skipped, Reason: record.ReasonJobChanged,
			Message: "the job is continuous, so it runs no fire and no request"}, true
	case r.IsFirstAttempt():
		return record.RunStatus{}, false // it has not started, so it is dropped without a result
	case r.Continuous != s.modes.Continuous:
		return getStoppedStatus(JobChanged), true
	}
	cause := s.getContinuousCancelCause()
	return getStoppedStatus(cause), cause == Paused || cause == Disabled || cause == CountChanged // otherwise the next holder continues it
}

// finishContinuousAttempt is Finish for a continuous run whose handler was called.
func (m *Machine) finishContinuousAttempt(env *Env, r *Run, cause Cause, result AttemptResult) {
	if last := m.rec.LastFailure; last != nil && last.Consecutive > 0 && result.Ended.Sub(r.Fire) >= record.StableRunDuration {
		reset := *last // a stored record shares last
		reset.Consecutive = 0
		m.rec.LastFailure = &reset
	}
	switch cause {
	case Fence, Delete:
		r.Recovered, r.CutOff = true, true
		m.markUrgent()
	case NoCause:
		m.failContinuousRun(env, r, result)
	default:
		m.endRun(env, r, getStoppedStatus(cause), nil, result.Ended)
		m.rec.BusyUntil = 0
	}
}

// failContinuousRun ends a continuous run whose handler returned without being cancelled, and starts the backoff.
func (m *Machine) failContinuousRun(env *Env, r *Run, result AttemptResult) {
	failures := 1
	if last := m.rec.LastFailure; last != nil {
		failures += last.Consecutive
	}
	message := cmp.Or(result.Message, "the handler returned, but a continuous handler must run until its context is cancelled")
	m.endRun(env, r, record.RunStatus{State: record.Failed, Attempts: failures, Message: sanitizeText(message, record.MaxMessage)}, nil, result.Ended)

	retry := env.Active.Retry
	retry.Factor = cmp.Or(retry.Factor, defaultRestartFactor)
	retry.MaxDelay = cmp.Or(retry.MaxDelay, max(retry.Delay, record.Duration(defaultMaxRestartDelay)))
	m.rec.BusyUntil, m.rec.LastFailure.Consecutive = result.Ended, failures
	m.rec.LastFailure.RestartAt = result.Ended.Add(cmp.Or(result.RetryAfter, m.getRetryDelay(retry, r.Fire, failures)))
}

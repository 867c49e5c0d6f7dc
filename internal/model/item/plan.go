package item

import (
	"slices"

	"github.com/shardjob/shardjob/internal/model/record"
)

// plan holds the decisions that depend on the job's settings. They take effect only if the store confirms that those
// settings are current, so a rejected plan needs no rollback.
type plan struct {
	opens  []*Run
	claims []*Run
	skips  []record.Result
	cursor record.Time // the cursor after the skips
	urgent bool
}

func (p *plan) isEmpty() bool { return len(p.opens) == 0 && len(p.claims) == 0 && p.cursor == 0 }

func (p *plan) clear() {
	clear(p.opens)
	*p = plan{opens: p.opens[:0]}
}

func (p *plan) hasClaim(r *Run) bool { return slices.Contains(p.claims, r) }

// makePlan selects the next runs. Open runs go before new ones. Among new ones, requests and due fires alternate, so
// that neither starves.
func (s *step) makePlan() {
	request, fire := s.selectRequest()
	if r := s.getScheduledRun(); request != nil && r != nil && r.phase == ready && r.IsFirstAttempt() && !r.AllowOverlap && !s.isOvertaken(r) {
		s.dropRun(r) // it was claimed early, and the request goes first
	}
	isIdle := !slices.ContainsFunc(s.runs, func(r *Run) bool { return !r.AllowOverlap && r.phase != idle })
	for _, r := range s.runs {
		if s.resumeRun(r, isIdle) && !r.AllowOverlap {
			isIdle = false
		}
	}
	s.openOverlappingRuns()
	if s.modes.MaxOverlap > 0 {
		if s.countScheduledRuns() < s.modes.MaxOverlap {
			s.planFire()
		}
	} else if isIdle && s.getScheduledRun() == nil && (request == nil || s.servedRequest && s.isFireDue()) && s.planFire() {
		return
	}
	if isIdle && request != nil {
		s.openRequestRun(request, fire)
	}
}

// resumeRun advances an open run toward its next attempt, and reports whether it did.
func (s *step) resumeRun(r *Run, isIdle bool) bool {
	request := s.env.findRequest(r.Request, r.RequestRev)
	switch {
	case r.phase == admitted:
	case r.phase != idle, !isIdle && !r.AllowOverlap, s.isRunPaused(r), s.isMemberAbsent(), !s.mayRetry(r):
		return false
	case r.Request != "" && (request == nil || !s.hasReached(request.NotBefore)):
		return false // the cache lacks the request, or this clock is behind the previous holder's
	case r.Continuous:
	case s.needsCrashIsolation(r) || s.env.Limited || r.Queued != "":
		r.phase, r.enqueued, r.Source = queued, true, request
		if s.needsCrashIsolation(r) {
			s.emitEffect(EnqueueIsolated, r)
		} else {
			s.emitEffect(Enqueue, r)
		}
		return true
	}
	s.setAttemptStarted(r)
	s.plan.claims = append(s.plan.claims, r)
	s.plan.urgent = true
	return true
}

// mayRetry reports whether a run's retry delay has elapsed, or was set by a clock that was ahead.
func (s *step) mayRetry(r *Run) bool {
	return r.FailedAt > s.now.Add(record.MaxSkew) || s.hasReached(r.RetryAt)
}

// needsCrashIsolation reports whether r has crashed twice, or one more crash would fail it.
func (s *step) needsCrashIsolation(r *Run) bool {
	return r.Crashes > 0 && r.Crashes >= min(2, s.env.getCrashLimit()-1)
}

// openRun adds a new run to the plan. One that must queue, or that will end unstarted, is not claimed.
func (s *step) openRun(r *Run) {
	if r.Request == "" {
		r.AllowOverlap = s.modes.MaxOverlap > 0
	}
	if s.env.Restoration != nil && s.env.Restoration.MayRepeat(&r.Run, r.Source) {
		r.Recovered, r.CutOff = true, true
	}
	_, isTerminal := s.getTerminalStatus(r)
	r.Claimed = (!s.env.Limited || r.Continuous) && !isTerminal
	if r.Claimed {
		s.setAttemptStarted(r)
	}
	s.plan.opens = append(s.plan.opens, r)
}

// setAttemptStarted dates the claim of r, unless that is a scheduled fire's first, which has no record of its own.
func (s *step) setAttemptStarted(r *Run) {
	switch {
	case r.Request != "":
		r.AttemptStarted = s.now
	case !r.IsFirstAttempt() || r.SingleItem || r.AllowOverlap:
		r.AttemptStarted = max(s.now, r.Fire.Add(s.env.Offset))
	default:
		r.AttemptStarted = 0
	}
}

// Admit gives a queued run its slot.
func (m *Machine) Admit(r *Run) {
	if r.phase == queued {
		r.phase = admitted
	}
}

// SetQueued records the resource that an unclaimed run is queued for. Such a run gets an Enqueue effect before it is
// claimed, and stays open if the item is released.
func (m *Machine) SetQueued(r *Run, resource string) {
	if r.Queued != resource {
		r.Queued, m.changed = resource, true
	}
}

// Reject reports that the queue is full. r must be a scheduled run for which IsFirstAttempt is true.
func (m *Machine) Reject(r *Run) { r.rejected = true }

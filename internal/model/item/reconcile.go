package item

import (
	"fmt"
	"slices"

	"github.com/shardjob/shardjob/internal/model/record"
)

// reconcileRuns starts, withdraws, cancels or ends each open run.
func (s *step) reconcileRuns() {
	for i := 0; i < len(s.runs); {
		r := s.runs[i]
		switch {
		case r.phase == running:
			s.reconcileRunningRun(r)
		case s.inFlight.active && s.plan.hasClaim(r):
		default:
			s.reconcileWaitingRun(r)
		}
		if i < len(s.runs) && s.runs[i] == r {
			i++
		}
	}
}

func (s *step) reconcileRunningRun(r *Run) {
	if r.cancelled == NoCause {
		if r.cancelled = s.getCancelCause(r); r.cancelled != NoCause {
			s.emitEffect(Cancel, r)
		}
	}
	if !r.yieldRequested && (!s.assigned || s.pauseAppliesToRun(r) || r.Continuous && r.cancelled != NoCause) {
		r.yieldRequested = true
		s.emitEffect(RequestYield, r)
	}
}

// getCancelCause returns why the handler of r must be cancelled, or NoCause.
func (s *step) getCancelCause(r *Run) Cause {
	switch {
	case s.isRunStopped(r):
		return Stop
	case s.env.Cancel != NoCause:
		return s.env.Cancel
	case r.outdated || r.Continuous && !s.modes.Continuous:
		return JobChanged
	case r.Continuous:
		return s.getContinuousCancelCause()
	case s.isSuperseded(r):
		return Superseded
	}
	return NoCause
}

// pauseAppliesToRun is false for a trigger that was created during the pause.
func (s *step) pauseAppliesToRun(r *Run) bool {
	if s.pauseReason == "" || r.Request == "" {
		return s.pauseReason != ""
	}
	request := s.env.findRequest(r.Request, r.RequestRev)
	return request != nil && s.pauseAppliesToRequest(request)
}

func (s *step) pauseAppliesToRequest(request *record.Request) bool {
	return s.pauseReason != "" && (!request.WhilePaused || record.IsChildRequest(request.ID))
}

func (s *step) reconcileWaitingRun(r *Run) {
	switch status, isTerminal := s.getTerminalStatus(r); {
	case isTerminal && s.env.Cancel != Delete:
		s.dequeueRun(r)
		s.endRun(s.env, r, status, nil, s.now)
	case r.Request == "" && s.isObsolete(r):
		s.dropRun(r)
	case !s.assigned || s.isRunPaused(r) || s.isMemberAbsent():
		s.withdrawRun(r)
	case r.phase == ready && s.env.Ready && s.mayStart(r):
		r.phase = running
		r.Source = s.env.findRequest(r.Request, r.RequestRev)
		s.emitEffect(Start, r)
	}
}

// mayStart prevents a scheduled run from starting before its time, as one would whose early claim was taken over. A
// run that is far ahead was opened under a skewed clock, and must not block the item.
func (s *step) mayStart(r *Run) bool {
	if r.Request != "" || r.Continuous || r.Fire <= s.rec.Cursor {
		return true
	}
	start := r.Fire.Add(s.env.Offset)
	return !r.IsFirstAttempt() && start > s.now.Add(record.MaxSkew) || s.hasReached(start)
}

// getTerminalStatus reports whether a run that is not running must end without another attempt.
func (s *step) getTerminalStatus(r *Run) (record.RunStatus, bool) {
	switch {
	case s.isRequestUnobserved(r):
		// A result could not be added to the request's part, so the request would run again.
	case s.isRunStopped(r):
		return record.RunStatus{State: record.Stopped}, true
	case r.Continuous || s.modes.Continuous:
		return s.getContinuousTerminalStatus(r)
	case s.isMemberAbsent():
		return s.getAbsentMemberStatus(r), s.assigned && s.mayStart(r) // until then the member may return
	case r.rejected:
		return record.RunStatus{State: record.Skipped, Reason: record.ReasonQueueFull, Message: "the instance's queue of runs was full"}, true
	case r.CutOff && s.env.Active.AtMostOnce:
		message := "its holder was lost, and the job runs at most once"
		if s.env.Restoration != nil && s.env.Restoration.MayRepeat(&r.Run, r.Source) {
			message = "it may have started between the backup and the restore, and the job runs at most once"
		}
		return record.RunStatus{State: record.Interrupted, Reason: record.ReasonCutOff, Message: message}, true
	case r.Crashes > 0 && r.Crashes >= s.env.getCrashLimit():
		return record.RunStatus{State: record.Failed, Reason: record.ReasonCrashLoop,
			Message: fmt.Sprintf("abandoned after %d holders crashed while running it", r.Crashes)}, true
	case s.isSuperseded(r):
		return getSupersededStatus(r), true
	case record.IsChildRequest(r.Request):
		// A disabled item blocks a child request until it is enabled, and never skips it.
	case r.Request != "" && r.IsFirstAttempt() && s.env.Active.Disabled.Has(s.item):
		return record.RunStatus{State: record.Skipped, Reason: record.ReasonDisabled}, true
	case s.blocksReshard() && s.isRunPaused(r):
		return record.RunStatus{State: record.Skipped, Reason: record.ReasonDisabled, Message: "the shard count changed while the item was disabled"}, true
	}
	return record.RunStatus{}, false
}

// isRequestUnobserved reports whether the request of r is newer than the cache.
func (s *step) isRequestUnobserved(r *Run) bool {
	return r.Request != "" && s.env.requestsRev < r.RequestRev
}

// blocksReshard reports whether the item is disabled under a count that is ending. Its paused runs would block the
// next count, and thus every other item.
func (s *step) blocksReshard() bool {
	return s.pauseReason == record.ReasonDisabled && s.env.Timeline.Closing()
}

// isObsolete reports whether a scheduled run that is not known to have started must be dropped. The cursor has not
// passed it, so it is planned again if it is still a fire.
func (s *step) isObsolete(r *Run) bool {
	switch {
	case r.Started != 0 || r.Failures > 0 || s.isOvertaken(r):
		return false
	case !r.SingleItem && s.env.Timeline.SkipReason(r.Fire, s.item) != "":
		return true
	case r.Recovered:
		return false
	case !s.assigned && r.Queued == "":
		return true
	case r.Continuous:
		return !s.modes.Continuous || !s.mayOpenSingleItemRun()
	case r.Fire.Add(s.env.Offset) > s.now.Add(2*claimLeadTime): // the clock went back
		return true
	case r.SingleItem:
		return s.modes.FixedDelay == 0 || !s.mayOpenSingleItemRun() || r.Fire < s.env.Timeline.GetSingleItemDueTime(&s.rec)
	}
	return s.env.Timeline.Next(s.getNewestFireBefore(r.Fire)) != r.Fire
}

// isBlockedByPause reports whether a fire from before a pause can no longer start: it is late, or the job's jitter
// moves its start into the pause.
func (s *step) isBlockedByPause(fire record.Time) bool {
	start := fire.Add(s.env.Offset)
	return s.now > start.Add(maxPausedStartDelay) || start > s.env.Active.Since && !s.env.Timeline.Closing()
}

// isRunPaused reports whether a pause prevents r from starting.
func (s *step) isRunPaused(r *Run) bool {
	if s.pauseReason == "" {
		return false
	}
	if r.Request == "" {
		return r.SingleItem || !r.IsFirstAttempt() || s.isBlockedByPause(r.Fire)
	}
	request := s.env.findRequest(r.Request, r.RequestRev)
	return request != nil && (s.isRequestPaused(request) || r.yielded && s.pauseAppliesToRequest(request))
}

// isRequestPaused reports whether a pause blocks request. It never blocks a plain trigger, and always blocks a
// child request.
func (s *step) isRequestPaused(request *record.Request) bool {
	if record.IsChildRequest(request.ID) {
		return s.pauseReason != ""
	}
	return (request.Kind == record.KindBackfill || request.NotBefore != 0) && s.env.Active.Paused && s.pauseAppliesToRequest(request)
}

func (s *step) dequeueRun(r *Run) {
	if r.enqueued {
		r.enqueued = false
		s.emitEffect(Dequeue, r)
	}
}

// withdrawRun releases a run's claim and slot, and leaves it open.
func (s *step) withdrawRun(r *Run) {
	s.dequeueRun(r)
	if r.Claimed {
		r.Claimed = false
		s.markUrgent()
	}
	r.phase = idle
}

func (s *step) dropRun(r *Run) {
	s.dequeueRun(r)
	s.removeRun(r)
	s.markUrgent()
}

func (m *Machine) removeRun(r *Run) {
	m.runs = slices.DeleteFunc(m.runs, func(other *Run) bool { return other == r })
}

// rewindCursor moves back a cursor that a skewed clock left in the future. It moves only into a span in which
// nothing ran, and records what ran after that span, so no fire runs twice.
func (s *step) rewindCursor() {
	if s.modes.HasSingleItemFires() {
		s.correctSingleItemTimes()
		return
	}
	if s.rec.BusyUntil > s.now.Add(record.MaxSkew) {
		s.rec.BusyUntil = 0
	}
	if s.rec.Cursor <= s.now.Add(record.MaxSkew) || s.now > s.rec.Gap.Through || s.getScheduledRun() != nil ||
		!s.hasReached(max(s.rec.Gap.After+1, s.env.Active.Counts[0].After)) {
		return
	}
	s.rec.Early = record.Span{After: s.rec.Gap.Through, Through: max(s.rec.Cursor, s.rec.Early.Through)}
	s.rec.Cursor = max(s.rec.Gap.After, s.env.Timeline.Prev(s.now.Add(-s.env.Offset))-1)
	s.rec.Gap = record.Span{}
	s.markUrgent()
}

// getScheduledRun returns the oldest open run of a scheduled fire. Only record.OverlapAllow opens more than one.
func (m *Machine) getScheduledRun() *Run {
	for _, r := range m.runs {
		if r.Request == "" {
			return r
		}
	}
	return nil
}

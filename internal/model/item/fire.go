package item

import (
	"cmp"

	"github.com/shardjob/shardjob/internal/model/record"
)

// getDueTime returns the newest fire time that is due.
func (s *step) getDueTime() record.Time { return s.now.Add(-s.env.Offset) }

// getNextFire returns the newest fire that the item has passed or opened, advanced past fires that ran early under a
// skewed clock, and the first fire after it.
func (s *step) getNextFire() (cursor, first record.Time) {
	cursor = s.getNewestFire()
	if first = s.env.Timeline.Next(cursor); s.rec.Early.Has(first) {
		cursor = s.rec.Early.Through
		first = s.env.Timeline.Next(cursor)
	}
	return cursor, first
}

func (s *step) isFireDue() bool {
	_, first := s.getNextFire()
	return first != 0 && first <= s.getDueTime()
}

// planFire plans the next scheduled run and the skips before it. It reports whether it opened one.
func (s *step) planFire() bool {
	jobTimeline := s.env.Timeline
	cursor, first := s.getNextFire()
	if cursor != s.getNewestFire() {
		if s.hasReached(s.rec.Early.After) {
			s.plan.cursor = cursor
		}
		return false
	}
	if lost := jobTimeline.TrimmedSpan(cursor); lost.After < lost.Through {
		s.planSkip(record.RunStatus{Fire: lost.After + 1, Through: lost.Through, Reason: record.ReasonMisfire,
			Message: "the job was edited many times while the item was behind"})
		return false
	}
	if first == 0 { // after a change of mode, the fires of the old schedule come first
		return s.modes.HasSingleItemFires() && s.planSingleItemRun()
	}
	enabled := jobTimeline.SkipReason(first, s.item) == ""
	if s.pauseReason != "" && !jobTimeline.Closing() && (!enabled || s.isBlockedByPause(first)) {
		return false // the whole pause becomes one ledger entry when it ends
	}
	if first > s.getDueTime() {
		return s.openWhenClaimable(record.Run{Fire: first}, first.Add(s.env.Offset), enabled && !s.isMemberAbsent())
	}
	return s.catchUp(record.Span{After: cursor, Through: s.getDueTime()}, first)
}

// openWhenClaimable opens run once it may be claimed, and reports whether it did. That is at start, or claimLeadTime
// earlier if mayClaimEarly is set and the job allows it.
func (s *step) openWhenClaimable(run record.Run, start record.Time, mayClaimEarly bool) bool {
	claimAt := start
	if mayClaimEarly && !s.env.Limited && !s.env.Active.AtMostOnce {
		claimAt = start.Add(-claimLeadTime)
	}
	if !s.hasReached(claimAt) {
		return false
	}
	s.plan.urgent = s.plan.urgent || start < s.now.Add(claimLeadTime/2)
	s.openRun(&Run{Run: run})
	return true
}

// catchUp applies the misfire policy to the fires that are due, of which first is the oldest.
func (s *step) catchUp(due record.Span, first record.Time) bool {
	jobTimeline := s.env.Timeline
	if early := s.rec.Early; early.Through > due.After {
		due.Through = min(due.Through, early.After)
	}
	newest := first
	if next := jobTimeline.Next(first); next != 0 && next <= due.Through {
		newest = jobTimeline.Prev(due.Through)
	}
	selected := s.selectFire(due, newest)
	if selected != first {
		skipped := record.Span{After: due.After, Through: cmp.Or(selected, newest+1) - 1}
		for fireRange := range jobTimeline.FireRanges(skipped, s.item) {
			status := record.RunStatus{Fire: fireRange.First, Reason: cmp.Or(fireRange.SkipReason, record.ReasonMisfire)}
			if fireRange.Fires > 1 {
				status.Through, status.Fires = fireRange.Last, fireRange.Fires
			}
			s.planSkip(status)
		}
		s.plan.cursor = skipped.Through
	}
	if selected == 0 || s.pauseReason != "" && s.isBlockedByPause(selected) && !s.blocksReshard() {
		return false
	}
	s.plan.urgent = true
	s.openRun(&Run{Fire: selected})
	return true
}

// selectFire returns the due fire to run now, or zero if all are skipped.
func (s *step) selectFire(due record.Span, newest record.Time) record.Time {
	settings := s.env.Active
	if settings.Misfire == record.MisfireRunAll || s.isMemberAbsent() { // each fire then records the absence
		return s.env.Timeline.OldestOf(int64(cmp.Or(settings.MisfireBacklog, DefaultBacklog)), due, s.item)
	}
	if s.env.Timeline.SkipReason(newest, s.item) != "" {
		return 0
	}
	start, isSkipPolicy := newest.Add(s.env.Offset), settings.Misfire == record.MisfireSkip
	if start < s.rec.BusyUntil && (isSkipPolicy || s.env.isChangingMembers()) ||
		isSkipPolicy && s.now.Sub(start) > cmp.Or(settings.MisfireGrace.D(), DefaultGrace) {
		return 0
	}
	return newest
}

func (s *step) planSkip(status record.RunStatus) {
	status.State, status.Member, status.OutOfOrder = record.Skipped, s.env.getMemberID(s.item), s.getScheduledRun() != nil
	s.plan.skips = append(s.plan.skips, record.Result{RunStatus: status, Item: s.item, Ended: s.now})
	s.plan.cursor = max(status.Fire, status.Through)
	s.plan.urgent = true
}

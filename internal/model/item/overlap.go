package item

import (
	"math"
	"slices"
	"strings"

	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/model/timeline"
)

// permitPending is the Run.permitTime of a run that waits for a permit.
const permitPending record.Time = -1

// isSuperseded reports whether r must end because the item's next fire is due, under record.OverlapCancel. Fires that
// come due while r waits for a permit do not count: each would rejoin the end of the queue, and none might ever run.
func (s *step) isSuperseded(r *Run) bool {
	if s.modes.Overlap != record.OverlapCancel || r.Request != "" || s.pauseReason != "" {
		return false
	}
	if strings.HasPrefix(r.Waiting, record.WaitingForPermit) {
		r.permitTime = permitPending
		return false
	}
	if r.permitTime == permitPending {
		r.permitTime = s.getDueTime()
	}
	after := max(r.Fire, r.permitTime)
	next := s.env.Timeline.NextEnabled(after, s.item)
	if active := s.env.Active; next == 0 && s.env.Timeline.Closing() { // the next count's first fire waits for r
		if schedule, _ := timeline.Compile(active.Schedule); schedule != nil { // timeline.New has validated it
			next = record.At(schedule.Next(max(after, active.Counts[1].After, active.Since).Time()))
		}
	}
	return next != 0 && s.hasReached(next.Add(s.env.Offset))
}

// getSupersededStatus returns the status of a superseded run that is not running. One that waits for a retry has
// failed; as Stopped, a job that always fails would raise no alert.
func getSupersededStatus(r *Run) record.RunStatus {
	if r.Failures > 0 && r.RetryAt != 0 {
		return record.RunStatus{State: record.Failed, Reason: record.ReasonOverlap, Message: r.Message}
	}
	return record.RunStatus{State: record.Stopped, Reason: record.ReasonOverlap}
}

// skipsFiresDuring reports whether the fires that became due before r ended are skipped as misfires.
func (m *Machine) skipsFiresDuring(env *Env, r *Run, ended record.Time) bool {
	if env.isChangingMembers() && r.Request == "" && !r.AllowOverlap {
		return true
	}
	if env.Active.Misfire != record.MisfireSkip || !m.blocksNextFire(env.Timeline.Modes(), r) {
		return false
	}
	next := env.Timeline.Next(m.getNewestFire())
	return next != 0 && next.Add(env.Offset) < ended
}

// blocksNextFire reports whether the overlap policy keeps a due fire from starting while r is open.
func (m *Machine) blocksNextFire(modes *record.Modes, r *Run) bool {
	switch modes.Overlap {
	case record.OverlapAllow:
		return r.Request == "" && m.countScheduledRuns() >= modes.MaxOverlap
	case record.OverlapCancel:
		return r.Request != "" && !r.AllowOverlap
	}
	return !r.AllowOverlap
}

func (m *Machine) countScheduledRuns() (count int) {
	for _, r := range m.runs {
		if r.Request == "" {
			count++
		}
	}
	return count
}

// getNewestFire returns the newest scheduled fire that the item has passed or opened.
func (m *Machine) getNewestFire() record.Time { return m.getNewestFireBefore(math.MaxInt64) }

// getNewestFireBefore is getNewestFire without the open runs at or after limit.
func (m *Machine) getNewestFireBefore(limit record.Time) record.Time {
	newest := m.rec.Cursor
	for _, r := range m.runs {
		if r.Request == "" && r.Fire < limit {
			newest = max(newest, r.Fire)
		}
	}
	return newest
}

// isOvertaken reports whether the item has moved past the scheduled run r, or may with the write in flight. If r
// were dropped, it would not be planned again.
func (m *Machine) isOvertaken(r *Run) bool {
	isLater := func(other *Run) bool { return other.Request == "" && other.Fire > r.Fire }
	return m.rec.Cursor > r.Fire || slices.ContainsFunc(m.runs, isLater) ||
		m.inFlight.active && (m.plan.cursor > r.Fire || slices.ContainsFunc(m.plan.opens, isLater))
}

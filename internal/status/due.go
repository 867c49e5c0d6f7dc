package status

import (
	"cmp"
	"iter"
	"slices"
	"time"

	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/model/timeline"
	"github.com/shardjob/shardjob/registry/itemstore"
)

// OverdueThreshold is how late a fire must be to count as overdue. It exceeds the default failover time.
const OverdueThreshold = 15 * time.Second

// OverdueFire returns the oldest fire that an idle item should have started OverdueThreshold ago, or zero.
func (s *Snapshot) OverdueFire() record.Time {
	if _, idle := s.DueTimes(); !idle.IsZero() && s.Time.Sub(idle) > OverdueThreshold {
		return record.At(idle.Add(-s.getStartOffset()))
	}
	return 0
}

// DueTimes returns when the oldest scheduled fire that some item has not started should start, over all items and
// over those without an open run on a live holder. Each is zero if there is no such fire.
func (s *Snapshot) DueTimes() (all, idle time.Time) {
	jobTimeline, err := timeline.New(s.Job.Active)
	if err != nil || s.Job.Deleted() {
		return all, idle
	}
	// A dead holder's claim may never have started.
	hasStarted := func(it *itemstore.Item, run record.Run) bool { return it.Alive && s.isDue(run.Fire) }
	fires := s.unstartedFires(jobTimeline, hasStarted)
	if s.Modes.HasSingleItemFires() {
		fires = func(yield func(*itemstore.Item, record.Time) bool) {
			for index, it := range s.Items {
				if due := s.getSingleItemDueTime(jobTimeline, index); due != 0 && !yield(it, due) {
					return
				}
			}
		}
	}
	for it, fire := range fires {
		due := fire.Time().Add(s.getStartOffset())
		if all.IsZero() || due.Before(all) {
			all = due
		}
		if !isBusy(it) && (idle.IsZero() || due.Before(idle)) {
			idle = due
		}
	}
	return all, idle
}

// ListSingleItemDueTimes returns, by item, when the next run of a fixed-delay job is due, or when the backoff of a
// continuous job ends. It is nil for other jobs.
func (s *Snapshot) ListSingleItemDueTimes() []record.Time {
	if !s.Modes.HasSingleItemFires() {
		return nil
	}
	jobTimeline, err := timeline.New(s.Job.Active)
	if err != nil {
		return nil
	}
	dueTimes := make([]record.Time, len(s.Items))
	for index := range dueTimes {
		dueTimes[index] = s.getSingleItemDueTime(jobTimeline, index)
	}
	return dueTimes
}

// getSingleItemDueTime returns zero if the item is paused, or if the end of a run has yet to set the time.
func (s *Snapshot) getSingleItemDueTime(jobTimeline *timeline.Timeline, index int) record.Time {
	it := s.Items[index]
	if jobTimeline.CurrentSkipReason(index) != "" || jobTimeline.Closing() {
		return 0
	}
	due := jobTimeline.GetSingleItemDueTime(&it.Item)
	for _, run := range it.Open {
		if run.Continuous || it.Alive && (run.Request != "" || s.isDue(run.Fire)) {
			return 0
		}
		if run.SingleItem {
			due = run.Fire
		}
	}
	// A continuous item is never late: nothing records since when it has had no holder.
	if due == 0 || s.Modes.Continuous && s.isDue(due) {
		return 0
	}
	return max(due, s.Job.Active.Since) // the end of a pause
}

// CountConsecutiveFailures returns how often a continuous item has failed since its handler last stayed up for
// record.StableRunDuration. The item's record has that count only as of its last result.
func (s *Snapshot) CountConsecutiveFailures(index int) int {
	it := s.Items[index]
	isStable := func(run record.Run) bool {
		return run.Continuous && run.Claimed && record.At(s.Time).Sub(run.Fire) >= record.StableRunDuration
	}
	if !s.Modes.Continuous || it.LastFailure == nil || slices.ContainsFunc(it.Open, isStable) {
		return 0
	}
	return it.LastFailure.Consecutive
}

// OldestUnattemptedFire returns the oldest scheduled fire for which some item has made no attempt, or zero.
func (s *Snapshot) OldestUnattemptedFire() (oldest record.Time) {
	active := s.Job.Active
	jobTimeline, err := timeline.New(active)
	if err != nil {
		return 0
	}
	// A claim on a future fire is not a start: its holder may crash first.
	hasStarted := func(it *itemstore.Item, run record.Run) bool {
		return run.Claimed && it.Alive && run.Fire < record.At(s.Time) || run.Failures > 0
	}
	for _, fire := range s.unstartedFires(jobTimeline, hasStarted) {
		oldest = min(cmp.Or(oldest, fire), fire)
	}
	if oldest == 0 && len(active.Counts) > 1 { // the next count's fires wait for this count to end
		if schedule, _ := timeline.Compile(active.Schedule); schedule != nil {
			return record.At(schedule.Next(max(active.Counts[1].After, active.Since).Time()))
		}
	}
	return oldest
}

// unstartedFires yields each enabled item with its first scheduled fire after its cursor and after the open runs for
// which hasStarted is true.
func (s *Snapshot) unstartedFires(jobTimeline *timeline.Timeline, hasStarted func(*itemstore.Item, record.Run) bool) iter.Seq2[*itemstore.Item, record.Time] {
	return func(yield func(*itemstore.Item, record.Time) bool) {
		for index, it := range s.Items {
			after := it.Cursor
			for _, run := range it.Open {
				if run.Request == "" && hasStarted(it, run) {
					after = max(after, run.Fire)
				}
			}
			fire := jobTimeline.Next(after)
			if fire != 0 && jobTimeline.SkipReason(fire, index) != "" {
				fire = jobTimeline.Next(max(after, s.Job.Active.Since)) // the item was resumed, and has not recorded the pause yet
			}
			if fire != 0 && jobTimeline.CurrentSkipReason(index) == "" && !yield(it, fire) {
				return
			}
		}
	}
}

func (s *Snapshot) getStartOffset() time.Duration {
	return timeline.Offset(s.reg.Namespace(), s.Job.Name, s.Job.Active)
}

func (s *Snapshot) isDue(fire record.Time) bool {
	return fire.Add(s.getStartOffset()) <= record.At(s.Time)
}

func isBusy(it *itemstore.Item) bool { return it.Alive && len(it.Open) > 0 }

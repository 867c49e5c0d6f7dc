package jobconfig

import (
	"slices"
	"time"

	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/model/timeline"
)

// A broadcast job has one item for each instance, so every change of its instances is a count change. Like any
// other, that waits until all runs of the running count have ended. To keep a long run on one instance from
// stopping the others, the pending count is postponed, a fire at a time, for as long as a run from before the change
// is open. The runs that are open once those have ended postpone it too, if a member is idle. That repeats at most
// maxCutoffExtensions times, or runs that always overlap would exclude a new instance for ever.

const maxCutoffExtensions = 3

// Postponement extends a broadcast job's running count. The zero value changes nothing.
type Postponement struct {
	// Through is the time through which the running count has the fires.
	Through record.Time
	// ExtendsCutoff is set if the runs that are open now are to postpone the pending count until they have ended.
	ExtendsCutoff bool
}

// ComputePostponement returns the postponement of the pending count of a, whose first fire is due at or before
// dueTime. items are those of the running count, and hasBackfill is set if that has an open backfill.
func ComputePostponement(a *record.Active, items []*record.Item, hasBackfill bool, dueTime record.Time) (Postponement, error) {
	jobTimeline, err := timeline.New(a)
	if err != nil {
		return Postponement{}, err
	}
	membership := a.GetMembership()
	if hasBackfill || slices.ContainsFunc(items, func(it *record.Item) bool { return hasWorkBefore(it, jobTimeline, membership.Cutoff) }) {
		return Postponement{Through: dueTime}, nil
	}
	// Under OverlapCancel the due fire ends the open runs.
	if membership.ExtensionCount >= maxCutoffExtensions || a.Modes().Overlap == record.OverlapCancel {
		return Postponement{}, nil
	}
	var hasBusyItem, hasIdleMember bool
	for index, id := range a.GetMembers(a.Counts[0].Epoch) {
		if !jobTimeline.Drained(items[index]) {
			hasBusyItem = true
		} else if slices.Contains(membership.ByEpoch[a.Counts[1].Epoch], id) {
			hasIdleMember = true
		}
	}
	if hasBusyItem && hasIdleMember {
		return Postponement{Through: dueTime, ExtendsCutoff: true}, nil
	}
	return Postponement{}, nil
}

// apply postpones pending, which is the pending count of membership.
func (p Postponement) apply(pending *record.ShardEpoch, membership *record.Membership) {
	if p.ExtendsCutoff {
		membership.Cutoff, membership.ExtensionCount = pending.After, membership.ExtensionCount+1
	}
	pending.After = max(pending.After, p.Through)
}

// applyMembers sets the count and the strategy of next if it is a broadcast job, and returns the members of its newest
// count. Without any eligible instance, those stay as they are.
func applyMembers(next *record.Active, in Input) []string {
	if !next.Modes().Broadcast {
		return nil
	}
	members := in.Members
	if len(members) == 0 && in.Active != nil {
		members = in.Active.GetMembers(in.Active.NewestCount().Epoch)
	}
	next.Placement.Strategy, next.Shards = record.StrategyBroadcast, max(len(members), 1)
	return members
}

// addMemberCount adds count, which has members, to next and to membership. It replaces all pending counts and takes
// their fires, so a rolling deploy leaves only one.
func addMemberCount(next *record.Active, membership *record.Membership, count record.ShardEpoch, members []string) {
	isReplacement := len(next.Counts) > 1 && membership.ByEpoch[next.Counts[1].Epoch] != nil
	if len(next.Counts) > 1 {
		count.After, next.Counts = next.Counts[1].After, next.Counts[:1]
	}
	if !isReplacement {
		membership.Cutoff, membership.ExtensionCount = count.After, 0
	}
	if slices.Equal(members, membership.ByEpoch[next.Counts[0].Epoch]) {
		return // the change is undone
	}
	if membership.ByEpoch == nil {
		membership.ByEpoch = map[int64][]string{}
	}
	next.Counts, membership.ByEpoch[count.Epoch] = append(next.Counts, count), members
}

// GetPostponeTime returns when the first fire of a broadcast job's pending count is to start, which is when that
// count may need to be postponed. It returns zero if there is no such fire. offset is the job's jitter.
func GetPostponeTime(a *record.Active, offset time.Duration) record.Time {
	if len(a.Counts) != 2 || a.Paused || a.GetMembers(a.Counts[1].Epoch) == nil {
		return 0
	}
	if schedule, _ := timeline.Compile(a.Schedule); schedule != nil {
		if fire := record.At(schedule.Next(a.Counts[1].After.Time())); fire != 0 {
			return fire.Add(offset)
		}
	}
	return 0
}

// hasWorkBefore reports whether an item has a request's open run, or has not ended every fire through cutoff.
func hasWorkBefore(it *record.Item, jobTimeline *timeline.Timeline, cutoff record.Time) bool {
	next := jobTimeline.Next(it.Cursor)
	return next != 0 && next <= cutoff || slices.ContainsFunc(it.Open, func(run record.Run) bool { return run.Request != "" || run.Fire <= cutoff })
}

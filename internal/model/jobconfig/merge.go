// Package jobconfig merges a job's spec and its operator keys into its active settings. It does no I/O and has no
// clock.
package jobconfig

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/model/timeline"
)

const (
	// PropagationDelay is the time allowed for an edit to reach all holders. A fire within it runs on all items,
	// instead of only on those whose holders received the edit last.
	PropagationDelay = 200 * time.Millisecond

	// maxBackdateAge is the age up to which a job that begins in the future is considered misdated.
	maxBackdateAge = time.Hour

	// Active.Past keeps minPastPeriods periods, and more, up to the two maximums, while an item needs them.
	minPastPeriods = 8
	maxPastPeriods = 256
	maxPastBytes   = 256 << 10

	maxRefusals = 16
)

// Input is the input of MergeConfig.
type Input struct {
	// Keys holds the value of each key under config/<job>/, except active and trigger.
	Keys   map[string]string
	Active *record.Active // nil for a new job
	// Running is the count of the last assignment, in case active was deleted manually.
	Running record.ShardEpoch
	Epoch   int64 // for a new count; greater than every epoch that the job has had
	Now     record.Time
	// Newest is the newest fire that any item has opened or passed. It and Oldest, the lowest cursor, must be set if
	// NeedsItems returns true.
	Newest, Oldest record.Time
	// DeferReshard is set while the running count has work that may stay open for long, such as a backfill or a
	// distant retry. A new count then waits in Active.NextShards, since the old one could not end, and would fire
	// nothing meanwhile.
	DeferReshard bool
	// CountLock, if set, refuses a new count and cancels one that has not started.
	CountLock *CountLock
	// Members is the sorted ids of the instances that are eligible for a broadcast job, as of MembersRev. If it is
	// empty, the job keeps its members.
	Members    []string
	MembersRev int64
	// Postponement is from ComputePostponement, once GetPostponeTime has passed.
	Postponement Postponement
}

// ComputeInputDigest returns the value of Active.InputDigest once keys are merged.
func ComputeInputDigest(keys map[string]string) string {
	var text strings.Builder
	for _, name := range slices.Sorted(maps.Keys(keys)) {
		fmt.Fprintf(&text, "%q%d:%s", name, len(keys[name]), keys[name])
	}
	return record.Digest(text.String())
}

// IsFutureDated reports whether a skewed clock dated a in the future. It must then be merged again, even with
// unchanged keys.
func IsFutureDated(a *record.Active, now record.Time) bool {
	return a.Since > now.Add(2*record.MaxSkew)
}

// NeedsItems reports whether the next MergeConfig of a needs Input.Newest and Input.Oldest.
func NeedsItems(a *record.Active) bool {
	return a != nil && (a.InputDigest == "" || len(a.Past) >= minPastPeriods || a.NextShards != 0)
}

// MergeConfig returns the next value of active, or an error if a new job has no usable spec.
//
// A new schedule or count takes two steps, so that no fire runs on only some items. The first only clears
// InputDigest, which stops new claims. The caller then reads the items and merges again with Newest set, and the
// edit applies after that fire.
func MergeConfig(in Input) (*record.Active, error) {
	next, err := applyKeys(in)
	if err != nil {
		return nil, err
	}
	old, members := in.Active, applyMembers(next, in)
	next.HasDeclaredPause = next.DeclaresPause() || old != nil && old.HasDeclaredPause
	if old == nil {
		return startJob(next, in, members), nil
	}
	oldMembers := old.GetMembers(old.NewestCount().Epoch)
	if members == nil && oldMembers == nil {
		if in.CountLock != nil {
			old = in.CountLock.apply(next, old)
		}
		if in.DeferReshard && next.Shards != old.Shards {
			next.NextShards, next.Shards = next.Shards, old.Shards
		}
	}
	resized := next.Shards != old.Shards || !slices.Equal(members, oldMembers)
	rescheduled := !record.Schedule.Equal(next.Schedule, old.Schedule)
	isFutureDated := IsFutureDated(old, in.Now)
	if (resized || rescheduled || isFutureDated) && old.InputDigest != "" {
		claimsStopped := *in.Active
		claimsStopped.InputDigest = ""
		return &claimsStopped, nil
	}

	next.Format = old.Format
	next.Since, next.Past, next.TrimmedThrough = old.Since, slices.Clone(old.Past), old.TrimmedThrough
	next.Counts, next.Previous, next.Earlier = slices.Clone(old.Counts), old.Previous, old.Earlier
	if isFutureDated {
		backdate(next, in.Now, in.Newest)
	}
	effectiveTime := in.Now.Add(PropagationDelay)
	if old.Paused {
		effectiveTime = in.Now // nothing is about to start
	}
	if resized || rescheduled {
		effectiveTime = max(effectiveTime, in.Newest, next.Counts[0].After)
	}
	membership := old.GetMembership()
	if len(next.Counts) == 2 {
		in.Postponement.apply(&next.Counts[1], &membership)
	}
	last := next.NewestCount()
	count := record.ShardEpoch{Epoch: max(in.Epoch, last.Epoch+1), Shards: next.Shards, After: max(effectiveTime, last.After)}
	if resized && members != nil {
		membership.Rev = in.MembersRev
		addMemberCount(next, &membership, count, members)
	} else if resized {
		next.Counts = append(next.Counts, count)
	}
	next.SetMembership(membership)
	// A new count starts a period too, so that IsFutureDated detects a skewed clock.
	if resized || rescheduled || next.Paused != old.Paused || !slices.Equal(next.Disabled, old.Disabled) {
		next.Past = append(next.Past, record.Period{After: next.Since, Schedule: old.Schedule, Paused: old.Paused, Disabled: old.Disabled})
		next.Past = slices.CompactFunc(next.Past, func(a, b record.Period) bool {
			return a.Equal(b.Schedule) && a.Paused == b.Paused && slices.Equal(a.Disabled, b.Disabled)
		})
		next.Since = max(effectiveTime, next.Since)
		trimPastPeriods(next, in.Oldest)
	}
	return next, nil
}

// startJob completes the first active of a job, or one that replaces a manually deleted key.
func startJob(next *record.Active, in Input, members []string) *record.Active {
	count := record.ShardEpoch{Epoch: in.Epoch, Shards: next.Shards, After: in.Now}
	if in.Running.Epoch != 0 {
		count, next.InputDigest = in.Running, ""
	}
	next.Since, next.Counts, next.Shards = in.Now, []record.ShardEpoch{count}, count.Shards
	next.SetMembership(record.Membership{ByEpoch: map[int64][]string{count.Epoch: members}, Rev: in.MembersRev})
	return next
}

// backdate clamps future timestamps to now. This clock may be the skewed one, so no count gets a fire that an
// earlier count has run, and a job with history keeps its start time.
func backdate(a *record.Active, now, newest record.Time) {
	began := a.Counts[0].After
	if a.TrimmedThrough == 0 && began <= a.Periods()[0].After && max(newest, a.Since) < began.Add(maxBackdateAge) {
		a.Counts[0].After = min(began, now)
	}
	for i := 1; i < len(a.Counts); i++ {
		a.Counts[i].After = min(a.Counts[i].After, max(now, newest, a.Counts[0].After))
	}
	a.Since = now
	for i := range a.Past {
		a.Past[i].After = min(a.Past[i].After, now)
	}
}

// GetNewestFire returns an item's contribution to Input.Newest. It includes fires that ran early under a skewed
// clock, since a new count would repeat them, unless they are more than maxLead ahead.
func GetNewestFire(it *record.Item, now record.Time) record.Time {
	const maxLead = 24 * time.Hour
	newest := it.Newest()
	if newest > now.Add(maxLead) && it.Gap.After != 0 && it.Gap.Has(now) {
		return it.Gap.After
	}
	if it.Early.Through <= now.Add(maxLead) {
		return max(newest, it.Early.Through)
	}
	return newest
}

// trimPastPeriods drops the oldest periods that every item has passed. Beyond its limits it drops others too, and
// records their last fire so that an item that never reached it can record a skip.
func trimPastPeriods(a *record.Active, oldest record.Time) {
	for len(a.Past) > 1 {
		last := a.TrimmedThrough
		if schedule, _ := timeline.Compile(a.Past[0].Schedule); schedule != nil {
			if fire := record.At(schedule.Prev(a.Past[1].After.Time())); fire > a.Past[0].After {
				last = fire
			}
		}
		isUnneeded := len(a.Past) > minPastPeriods && last <= oldest
		if !isUnneeded && len(a.Past) <= maxPastPeriods && len(record.Encode(&record.Active{Past: a.Past})) <= maxPastBytes {
			return
		}
		a.Past, a.TrimmedThrough = a.Past[1:], last
	}
}

package jobconfig

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/shardjob/shardjob/internal/model/record"
)

// CheckpointState summarizes the checkpoints of a job's running count.
type CheckpointState struct {
	Policy     record.CountPolicy
	SavedCount int // items that have a checkpoint
	// HasPrevious is set if Active.Previous has a checkpoint. It is read only under record.CountCarry.
	HasPrevious bool
}

// CountLock is a condition under which a count change would repeat or drop work.
type CountLock struct {
	// Index is the last of Active.Counts that may run. Later ones are cancelled.
	Index int
	// Shards is the only count that the job may be set to.
	Shards int
	Reason string
}

// FindCountLock returns what forbids a count change, or nil. Nothing forbids a change of a broadcast job's instances.
func FindCountLock(a *record.Active, checkpoints CheckpointState, requests []*record.Request) *CountLock {
	if a.HasMembers() {
		return nil
	}
	running := a.Counts[0].Shards
	switch {
	case checkpoints.SavedCount == 0:
	case checkpoints.Policy == record.CountRefuse:
		return &CountLock{Shards: running, Reason: fmt.Sprintf(
			"count %d has saved checkpoints, and a new count would repeat their work; %s", running, record.CountPolicyAdvice)}
	case checkpoints.Policy == record.CountCarry && checkpoints.HasPrevious && checkpoints.SavedCount < running:
		return &CountLock{Shards: running, Reason: fmt.Sprintf("not every item of count %d has saved a checkpoint since the change from %d, "+
			"so a new count would repeat work; run every item first", running, a.Previous.Shards)}
	}
	var lock *CountLock
	for _, request := range requests {
		if request.NotBefore == 0 || len(request.Items) == 0 {
			continue
		}
		index := slices.IndexFunc(a.Counts, func(c record.ShardEpoch) bool { return c.Epoch == request.Epoch })
		if request.Epoch == record.PendingEpoch {
			index = len(a.Counts)
		}
		if index >= 0 && (lock == nil || index < lock.Index) {
			lock = &CountLock{Index: index, Shards: request.Count, Reason: fmt.Sprintf(
				"request %q is set for %v on items %s of count %d, which have no equivalent under another count; stop it, or wait until it has run",
				request.ID, request.NotBefore, record.TruncateText(request.Items.String(), 100), request.Count)}
		}
	}
	return lock
}

// apply sets next.Shards to the lock's, and returns old without the counts that the lock cancels.
func (lock *CountLock) apply(next, old *record.Active) *record.Active {
	if next.Shards != lock.Shards {
		refusal := record.Refusal{Key: record.KeyShards, Value: strconv.Itoa(next.Shards), Reason: lock.Reason}
		next.Refused = slices.Insert(next.Refused[:min(len(next.Refused), maxRefusals-1)], 0, refusal)
		next.Shards = lock.Shards
		if !slices.Contains(old.Overridden, record.KeyShards) {
			next.Overridden = slices.DeleteFunc(next.Overridden, func(key string) bool { return key == record.KeyShards })
		}
	}
	if lock.Index >= len(old.Counts)-1 {
		return old
	}
	truncated := *old
	truncated.Counts, truncated.Shards = old.Counts[:lock.Index+1], old.Counts[lock.Index].Shards
	return &truncated
}

// Preview returns the settings that keys specify, ignoring any CountLock. old must not be nil.
func Preview(keys map[string]string, old *record.Active) *record.Settings {
	next, _ := applyKeys(Input{Keys: keys, Active: old}) // it fails only if old is nil
	return &next.Settings
}

// IsCountRefusal reports whether a refusal is of a well-formed count. Its cause can end without an edit.
func IsCountRefusal(refusal record.Refusal) bool {
	_, err := ParseShards(refusal.Value)
	return refusal.Key == record.KeyShards && err == nil
}

// HasPendingCount reports whether a count change is in progress, deferred or refused. The next MergeConfig of a then
// depends on checkpoints, items and requests, and not only on its keys.
func HasPendingCount(a *record.Active) bool {
	return len(a.Counts) > 1 || a.NextShards != 0 || slices.ContainsFunc(a.Refused, IsCountRefusal) && !a.Modes().Broadcast
}

// DefersCount reports whether an open run defers a count change: it waits for a condition or a distant retry.
func DefersCount(run *record.Run, now record.Time) bool {
	if run.Continuous { // the change cancels it
		return false
	}
	const maxRetryWait = 2 * time.Second
	return run.Waiting != "" && !strings.HasPrefix(run.Waiting, record.WaitingForPermit) || run.RetryAt > now.Add(maxRetryWait)
}

// HasSameCounts reports whether two merges of the same keys have equal counts and count refusals.
func HasSameCounts(a, b *record.Active) bool {
	filterRefusals := func(a *record.Active) []record.Refusal {
		return slices.DeleteFunc(slices.Clone(a.Refused), func(r record.Refusal) bool { return !IsCountRefusal(r) })
	}
	return a.InputDigest == b.InputDigest && a.NextShards == b.NextShards && slices.Equal(a.Counts, b.Counts) && slices.Equal(filterRefusals(a), filterRefusals(b))
}

// AdvanceCount returns a with its running count ended. hasSuccess is set if an item of that count succeeded.
func AdvanceCount(a *record.Active, checkpoints CheckpointState, hasSuccess bool) *record.Active {
	next := *a
	next.Counts = a.Counts[1:]
	switch policy, hasCheckpoint := checkpoints.Policy, checkpoints.SavedCount > 0; {
	case policy == record.CountStartOver, a.HasMembers(): // no member may get the checkpoint of another
		next.Previous, next.Earlier = record.ShardEpoch{}, nil
	case policy == record.CountMerge && hasCheckpoint:
		earlier := a.RetainedCounts()
		next.Previous, next.Earlier = a.Counts[0], earlier[:min(len(earlier), record.MaxRetainedCounts-1)]
	case hasCheckpoint, hasSuccess && policy != record.CountMerge && policy != record.CountCarry:
		next.Previous, next.Earlier = a.Counts[0], nil
	}
	return &next
}

// YieldTimeout is how long after a count change a run whose yield would repeat work may stay under the old count.
const YieldTimeout = 24 * time.Hour

// CountProgress says whether any item of a job's running count has succeeded, and whether any has a checkpoint.
type CountProgress struct{ HasSuccess, HasCheckpoint bool }

// ComputeYieldDelay returns how long from now a run should stay under a.Counts[0], which a later count must follow.
// carriesCheckpoints is set if its handler continues from the checkpoints of an earlier count.
//
// Any success delays the yield, also one of an earlier fire: the handler's runs end, so another item can
// finish this fire at any moment.
func ComputeYieldDelay(a *record.Active, progress CountProgress, carriesCheckpoints bool, now record.Time) time.Duration {
	if !progress.HasSuccess && (!progress.HasCheckpoint || carriesCheckpoints) {
		return 0
	}
	return max(a.Counts[1].After.Add(YieldTimeout).Sub(now), 0)
}

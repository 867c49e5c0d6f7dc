package record

import (
	"fmt"
	"math"
	"slices"
)

// CountPolicy is what a count change does with a job's checkpoints. shardjob.CountPolicy documents
// the values; the empty one is that of a handler that declares none.
type CountPolicy string

// Count policies.
const (
	CountRefuse    CountPolicy = "refuse"
	CountStartOver CountPolicy = "start-over"
	CountCarry     CountPolicy = "carry"
	CountMerge     CountPolicy = "merge"
)

const (
	// AnnotationCountPolicy holds a job's CountPolicy. Without it, that of the newest checkpoint applies.
	AnnotationCountPolicy = "shardjob/count-policy"

	// CountPolicyAdvice tells a user how to replace CountRefuse.
	CountPolicyAdvice = "in a dataflow.Flow set Exact or Combine (dataflow.StartOver accepts the repeat), " +
		"and in a shell task set on_count_change to carry or start-over"

	// MaxRetainedCounts is how many ended counts keep their checkpoints under CountMerge.
	MaxRetainedCounts = 16

	// PendingEpoch is the Epoch of a request for Active.NextShards, which has no epoch yet.
	PendingEpoch = math.MaxInt64

	// ReasonCountChange is the reason of a run that yielded for a count change.
	ReasonCountChange = "count_change"

	// WaitingForPermit starts the Run.Waiting of a run that is queued under Settings.MaxConcurrent.
	WaitingForPermit = "its turn"
)

// NewestCount returns the last of Counts.
func (a *Active) NewestCount() ShardEpoch { return a.Counts[len(a.Counts)-1] }

// RetainedCounts returns the ended counts whose checkpoints are kept, newest first.
func (a *Active) RetainedCounts() []ShardEpoch {
	if a.Previous.Shards == 0 {
		return nil
	}
	return append([]ShardEpoch{a.Previous}, a.Earlier...)
}

// RetainsEpoch reports whether epoch is that of one of RetainedCounts.
func (a *Active) RetainsEpoch(epoch int64) bool {
	return slices.ContainsFunc(a.RetainedCounts(), func(c ShardEpoch) bool { return c.Epoch == epoch })
}

// DeriveContinuationID returns the id of the request that continues a fire of the given epoch under
// a later count. requestID is empty for a scheduled fire. IsChildRequest holds for the result if it
// does for requestID, because the caller also waits for the continuation.
func DeriveContinuationID(epoch int64, fire Time, requestID string) string {
	source := fmt.Sprintf("%d %d %s", epoch, int64(fire), requestID)
	if IsChildRequest(requestID) {
		return DeriveChildRequestID(source)
	}
	return "continued-" + Digest(source)
}

// ContinuationID returns the id that the request's continuation has, if it has one.
func (r *Request) ContinuationID() string { return DeriveContinuationID(r.Epoch, r.Fire, r.ID) }

// CheckCounts returns an error if Counts is empty or has an invalid shard count.
func (a *Active) CheckCounts() error {
	if len(a.Counts) == 0 || slices.ContainsFunc(a.Counts, func(c ShardEpoch) bool { return c.Shards < 1 || c.Shards > MaxShards }) {
		return fmt.Errorf("counts is empty, or has a shard count outside 1 to %d", MaxShards)
	}
	return nil
}

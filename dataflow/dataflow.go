// Package dataflow builds a job's handler from two functions: one that fetches a batch of records, and one that
// processes them.
//
// Each item stores its position in the source, which advances only past processed batches. A crash therefore repeats
// at most the batches in flight, and skips nothing. [Scope] selects whether a fire continues the position of the
// previous fire, or has its own.
package dataflow

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/shardjob/shardjob"
)

// Flow reads records of type T from a source in which a value of type P marks a position. Only Fetch and Process are
// required.
//
// The zero P is the start of the source. A position is stored as unencrypted JSON, so its fields must be exported.
// Use [NoPosition] for a source that itself tracks what has been processed.
type Flow[T, P any] struct {
	// Fetch returns the item's next records after a position. A run makes one call at a time.
	Fetch func(ctx context.Context, s *shardjob.Shard, after P) (Batch[T, P], error)
	// Process handles a batch, or one worker's part of it, in fetch order. records is never empty. A nil error means
	// that all of them are processed. After a crash or an error, records may be redelivered.
	Process func(ctx context.Context, s *shardjob.Shard, records []T) error

	// Scope selects whether each fire has its own position. Zero: [AcrossFires].
	Scope Scope
	// Stream makes a run fetch until a batch is empty, as a [PerFire] flow always does. False: one batch for each fire.
	Stream bool
	// PollInterval is how long a flow in a continuous job, which streams without end, waits after an empty batch.
	// Zero: 1 second.
	PollInterval time.Duration
	// Mode selects whether batches are processed concurrently. Zero: [Ordered].
	Mode Mode
	// Key keeps records in order among workers, in either mode: those with the same key go to the
	// same worker.
	Key func(record T) string
	// Workers is the number of concurrent Process calls per item, up to 10,000. Zero: 8, but 1 for an [Ordered] flow
	// without a Key, which cannot have more.
	Workers int
	// InFlight is how many batches, up to 100, an item may have between the start of their fetch and
	// their checkpoint. Zero: 4, but 1 for an [Ordered] flow or [NoPosition], which cannot have more.
	InFlight int

	// Exact carries the positions over a change of the shard count with no repeat. With neither Exact nor
	// Combine, a change is refused once any item has saved a position.
	Exact *Exact[T, P]
	// Combine is the alternative to Exact, and returns an item's start position after a change. previous has each
	// item's position under the previous count, or the zero P; see [Lowest] and [StartOver]. It is also called for
	// an item of that count that never ran, with a Shard that has only Job, Item and Count.
	Combine func(s *shardjob.Shard, previous []P) P

	// readHistory is [shardjob.Shard.CheckpointHistory], unless a test sets it.
	readHistory func(*shardjob.Shard, context.Context) ([][][]byte, error)
}

// Batch is the result of one Fetch.
type Batch[T, P any] struct {
	// Records are the records to process. Without any, the stream ends.
	Records []T
	// Next is the position after Records. A batch without records can set it to skip other items' records, or leave
	// it zero to keep the position.
	Next P
	// More continues a stream although Records is empty, for a fetch that read a page with only other items'
	// records.
	More bool
}

// Mode selects between ordering and throughput.
type Mode int

const (
	// Ordered fetches, processes and checkpoints one batch before it fetches the next.
	Ordered Mode = iota
	// HighThroughput fetches the next batches while a pool of workers processes the earlier ones.
	HighThroughput
)

const (
	defaultWorkers, maxWorkers   = 8, 10_000
	defaultInFlight, maxInFlight = 4, 100
)

// Handler returns the handler for [shardjob.Job], or all validation errors. The handler owns the item's checkpoint,
// so Fetch and Process must not save one.
func (f Flow[T, P]) Handler() (shardjob.Handler, error) {
	if err := f.validate(); err != nil {
		return nil, fmt.Errorf("dataflow: %w", err)
	}
	if f.Mode == Ordered && f.Key == nil {
		f.Workers = 1
	}
	if f.Mode == Ordered || !hasPosition[P]() {
		f.InFlight = 1
	}
	f.Workers, f.InFlight = cmp.Or(f.Workers, defaultWorkers), cmp.Or(f.InFlight, defaultInFlight)
	f.PollInterval = cmp.Or(f.PollInterval, defaultPollInterval)
	if f.readHistory == nil {
		f.readHistory = (*shardjob.Shard).CheckpointHistory
	}
	if f.Scope == PerFire {
		f.Stream = true
		// There are no checkpoints, so CountRefuse accepts a change, which then waits for the open runs.
		return shardjob.WithCountPolicy(shardjob.CountRefuse, f.handlePerFire), nil
	}
	return shardjob.WithCountPolicy(f.getCountPolicy(), f.handleAcrossFires), nil
}

func (f Flow[T, P]) validate() error {
	var errs []error
	rejectIf := func(invalid bool, format string, args ...any) {
		if invalid {
			errs = append(errs, fmt.Errorf(format, args...))
		}
	}
	rejectIf(f.Fetch == nil, "the Fetch function is missing")
	rejectIf(f.Process == nil, "the Process function is missing")
	rejectIf(f.Mode != Ordered && f.Mode != HighThroughput, "Mode is %d, and must be Ordered or HighThroughput", f.Mode)
	rejectIf(f.Workers < 0 || f.Workers > maxWorkers, "Workers is %d, and must be from 1 to %d", f.Workers, maxWorkers)
	rejectIf(f.InFlight < 0 || f.InFlight > maxInFlight, "InFlight is %d, and must be from 1 to %d", f.InFlight, maxInFlight)
	rejectIf(f.PollInterval < 0, "PollInterval is %v, and must not be negative", f.PollInterval)
	rejectIf(f.Mode == Ordered && f.Key == nil && f.Workers > 1,
		"%d workers cannot keep all records in order; set Key, or Mode to HighThroughput", f.Workers)
	rejectIf(f.Mode == Ordered && f.InFlight > 1,
		"InFlight is %d, but an ordered flow has one batch at a time; set Mode to HighThroughput", f.InFlight)
	rejectIf(!hasPosition[P]() && f.InFlight > 1,
		"InFlight is %d, but without a position a fetch would return the records that are in flight again", f.InFlight)
	rejectIf(f.Scope != AcrossFires && f.Scope != PerFire, "Scope is %d, and must be AcrossFires or PerFire", f.Scope)
	rejectIf(f.Scope == PerFire && !hasPosition[P](), "Scope is PerFire, but NoPosition has no position to keep for a fire; set Stream instead")
	rejectIf(f.Scope == PerFire && (f.Exact != nil || f.Combine != nil),
		"Scope is PerFire, so a fire keeps its shard count and no position is carried over; remove Exact and Combine")
	rejectIf(f.Exact != nil && f.Combine != nil, "Exact and Combine are both set; set one of them")
	return errors.Join(append(errs, f.Exact.validate(), checkPositionFields[P]())...)
}

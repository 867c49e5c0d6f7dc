package dataflow

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/sharding"
)

// Exact carries positions over a count change so that no record is reprocessed or skipped. It is for items that all
// read one ascending sequence and each keep their own partition of it.
//
// A new item fetches from the lowest position of the old items. Process does not get the records that their old item
// had checkpointed. A run fails if a fetched record contradicts these functions.
type Exact[T, P any] struct {
	// Key returns the key that Fetch passes to [shardjob.Shard.Owns] for a record.
	Key func(record T) string
	// Item replaces Key for a Fetch that partitions records in another way. It returns the item that owns record
	// under count.
	Item func(record T, count int) int
	// Position returns the [Batch.Next] of a batch that ends with the record.
	Position func(record T) P
	// Compare orders positions, as [cmp.Compare] does.
	Compare func(a, b P) int
}

// StartOver is a [Flow.Combine] that makes every item read its source from the start.
func StartOver[P any](*shardjob.Shard, []P) P {
	var start P
	return start
}

// Lowest is a [Flow.Combine] for items that all read one ascending sequence, such as a table's ids, and each keep
// their own partition. They resume from the minimum of previous, or from the start if an item had no position, and
// reprocess the records after it. [Exact] does not reprocess.
func Lowest[P cmp.Ordered](_ *shardjob.Shard, previous []P) P {
	var start P
	if len(previous) == 0 || slices.Contains(previous, start) {
		return start
	}
	return slices.Min(previous)
}

func (e *Exact[T, P]) validate() error {
	switch {
	case e == nil:
		return nil
	case !hasPosition[P]():
		return errors.New("Exact is set, but NoPosition has no position to carry over")
	case (e.Key == nil) == (e.Item == nil):
		return errors.New("Exact needs exactly one of Key and Item")
	case e.Position == nil || e.Compare == nil:
		return errors.New("Exact needs Position and Compare")
	}
	return nil
}

func (e *Exact[T, P]) findOwner(record T, count int) int {
	if e.Item != nil {
		return e.Item(record, count)
	}
	return sharding.FindItem(e.Key(record), count)
}

// comparePositions is Compare, except that the zero P, the start of the source, sorts first.
func (e *Exact[T, P]) comparePositions(a, b P) int {
	switch startA, startB := isZero(a), isZero(b); {
	case startA && startB:
		return 0
	case startA:
		return -1
	case startB:
		return 1
	}
	return e.Compare(a, b)
}

// checkBatch fails if Exact's functions disagree with Fetch, since a count change would then skip records.
func (e *Exact[T, P]) checkBatch(s *shardjob.Shard, after P, batch Batch[T, P]) error {
	count := max(s.Count, 1)
	for _, record := range batch.Records {
		position := e.Position(record)
		if owner := e.findOwner(record, count); owner != s.Item {
			return shardjob.NoRetry(fmt.Errorf(
				"item %d of %d fetched the record at position %v, which Exact assigns to item %d; Exact.Key or Exact.Item must divide records as Fetch does",
				s.Item, count, position, owner))
		}
		if !isZero(after) && e.Compare(position, after) <= 0 || e.Compare(position, batch.Next) > 0 {
			return shardjob.NoRetry(fmt.Errorf(
				"Exact.Position is %v for a record of the batch after %v, and must be above that and at most Batch.Next, which is %v", position, after, batch.Next))
		}
	}
	return nil
}

// catchUpSuffix ends a checkpoint whose position is before that of an item of an earlier count. Only with
// it does an attempt read the earlier counts. It is JSON white space, so any release decodes the position.
const catchUpSuffix = "\n"

// processedFilter identifies the records that earlier counts have processed. A nil one identifies none.
type processedFilter[T, P any] struct {
	exact  *Exact[T, P]
	counts [][]P // each earlier count's positions, by item
	// Every record up to start is processed, and none after end.
	start, end P
}

func newProcessedFilter[T, P any](exact *Exact[T, P], counts [][]P) *processedFilter[T, P] {
	f := &processedFilter[T, P]{exact: exact, counts: counts}
	for _, positions := range counts {
		f.start = slices.MaxFunc([]P{f.start, slices.MinFunc(positions, exact.comparePositions)}, exact.comparePositions)
		f.end = slices.MaxFunc([]P{f.end, slices.MaxFunc(positions, exact.comparePositions)}, exact.comparePositions)
	}
	return f
}

// dropProcessed returns the other records, and does not modify its argument.
func (f *processedFilter[T, P]) dropProcessed(records []T) []T {
	if f == nil {
		return records
	}
	return slices.DeleteFunc(slices.Clone(records), func(record T) bool {
		position := f.exact.Position(record)
		return slices.ContainsFunc(f.counts, func(positions []P) bool {
			reached := positions[f.exact.findOwner(record, len(positions))]
			return !isZero(reached) && f.exact.Compare(position, reached) <= 0
		})
	})
}

// isCatchingUp reports whether records after an encoded position may have been processed.
func (f *processedFilter[T, P]) isCatchingUp(position []byte) bool {
	if f == nil {
		return false
	}
	decoded, err := decodePosition[P](position)
	return err != nil || f.exact.comparePositions(decoded, f.end) < 0
}

func (f *processedFilter[T, P]) buildCheckpoint(position []byte) []byte {
	if f.isCatchingUp(position) {
		return append(slices.Clip(position), catchUpSuffix...)
	}
	return position
}

func (f Flow[T, P]) getCountPolicy() shardjob.CountPolicy {
	if hasPosition[P]() && f.Exact == nil && f.Combine == nil {
		return shardjob.CountRefuse
	}
	return shardjob.CountMerge
}

// resume returns the encoded position from which an attempt resumes, and the filter for its records.
func (f Flow[T, P]) resume(ctx context.Context, s *shardjob.Shard) (position []byte, filter *processedFilter[T, P], err error) {
	var start P
	if !hasPosition[P]() {
		position, err = encodePosition(start)
		return position, nil, err
	}
	saved, isCatchingUp := bytes.CutSuffix(s.Checkpoint(), []byte(catchUpSuffix))
	if saved != nil && (!isCatchingUp || f.Exact == nil) {
		return saved, nil, nil
	}
	var counts [][]P
	if f.Exact != nil || f.Combine != nil {
		if counts, err = f.readEarlierPositions(ctx, s); err != nil {
			return nil, nil, err
		}
	}
	switch {
	case len(counts) == 0:
	case f.Exact != nil:
		filter = newProcessedFilter(f.Exact, counts)
		start = filter.start
	default:
		start = f.Combine(s, counts[len(counts)-1])
	}
	if saved != nil {
		return saved, filter, nil
	}
	if position, err = encodePosition(start); err != nil || len(counts) == 0 {
		return position, nil, err
	}
	// Save now: an item that finds no records would otherwise have no position for the next count.
	return position, filter, s.SaveCheckpoint(ctx, filter.buildCheckpoint(position))
}

// readEarlierPositions returns each earlier count's positions, oldest count first. An item without a
// checkpoint has the position that Combine would have started it from, or else the zero P.
func (f Flow[T, P]) readEarlierPositions(ctx context.Context, s *shardjob.Shard) ([][]P, error) {
	history, err := f.readHistory(s, ctx)
	if err != nil {
		return nil, err
	}
	var counts [][]P
	for _, checkpoints := range slices.Backward(history) {
		positions := make([]P, len(checkpoints))
		for item, checkpoint := range checkpoints {
			if checkpoint == nil && f.Combine != nil && len(counts) > 0 {
				earlierShard := &shardjob.Shard{Job: s.Job, Item: item, Count: len(checkpoints)}
				positions[item] = f.Combine(earlierShard, slices.Clone(counts[len(counts)-1]))
			} else if positions[item], err = decodePosition[P](checkpoint); err != nil {
				return nil, fmt.Errorf("item %d of the earlier count %d: %w", item, len(checkpoints), err)
			}
		}
		counts = append(counts, positions)
	}
	return counts, nil
}

func isZero[P any](position P) bool { return reflect.ValueOf(&position).Elem().IsZero() }

package dataflow

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"hash/maphash"
	"runtime/debug"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/backoff"
)

// pipeline is one attempt. One goroutine fetches, the workers process, and the handler's own goroutine saves
// checkpoints. Each channel has capacity for all the batches in flight, so only a send on semaphore blocks.
type pipeline[T, P any] struct {
	Flow[T, P]
	shard     *shardjob.Shard
	seed      maphash.Seed
	processed *processedFilter[T, P] // nil unless the item catches up after a count change

	semaphore chan struct{}       // one permit for each batch, from before its fetch until after its checkpoint
	queues    []chan batchPart[T] // one for each worker if there is a Key, or else one for all
	finished  chan *inFlightBatch // processed batches, in any order
}

// inFlightBatch is a batch that is fetched and not yet checkpointed.
type inFlightBatch struct {
	sequence     int
	next         []byte       // the position after the batch
	pendingParts atomic.Int64 // not processed yet
}

// batchPart is one worker's share of a batch.
type batchPart[T any] struct {
	batch   *inFlightBatch
	records []T
}

// saveFunc stores an item's position.
type saveFunc func(ctx context.Context, position []byte) error

func (f Flow[T, P]) handleAcrossFires(ctx context.Context, s *shardjob.Shard) error {
	if s.AllowsOverlap() {
		return shardjob.NoRetry(errors.New("dataflow: the job or its workflow has OverlapAllow, and overlapping runs would process the same records; use OverlapWait or OverlapCancel, or Scope PerFire"))
	}
	if _, attempt := s.ExtensionAttempt(); attempt != nil && attempt.Active.Modes().Broadcast && hasPosition[P]() && s.CountPolicy() == shardjob.CountRefuse {
		return shardjob.NoRetry(errors.New("dataflow: in a broadcast job a position follows its instance to another Item and Count; wrap the handler in " +
			"shardjob.WithCountPolicy, with CountStartOver if the position is in a share of the work, or CountCarry if it is the instance's own"))
	}
	position, processed, err := f.resume(ctx, s)
	if err != nil {
		return err
	}
	return f.runPipeline(ctx, s, position, processed, func(ctx context.Context, checkpoint []byte) error { return saveCheckpoint(ctx, s, checkpoint) })
}

// runPipeline fetches and processes the records after position, and passes each new position to save.
func (f Flow[T, P]) runPipeline(ctx context.Context, s *shardjob.Shard, position []byte, processed *processedFilter[T, P], save saveFunc) error {
	fetchCtx, stopFetching := context.WithCancelCause(ctx)
	defer stopFetching(nil)
	if s.Continuous {
		var cancel context.CancelFunc
		ctx, cancel = withGracePeriod(ctx, s)
		defer cancel()
		f.Stream = true
	}
	p := f.newPipeline(s, processed)
	workCtx, abort := context.WithCancelCause(ctx)
	defer abort(nil)

	// The end of the fetches, also by an error or a yield, lets the batches in flight finish.
	// A failure to process or to save aborts them.
	var fetchErr error
	var group sync.WaitGroup
	group.Go(func() {
		callWithRecovery(func() error { return p.fetchAll(fetchCtx, position) }, func(err error) { fetchErr = err })
	})
	var failure atomic.Pointer[error]
	fail := func(err error) {
		failure.CompareAndSwap(nil, &err)
		abort(err)
		stopFetching(err)
	}
	for worker := range f.Workers {
		group.Go(func() {
			callWithRecovery(func() error { return p.processAll(workCtx, p.queues[worker%len(p.queues)]) }, fail)
		})
	}
	go func() {
		group.Wait()
		close(p.finished)
	}()

	callWithRecovery(func() error { return p.saveCheckpoints(ctx, position, save) }, fail) // Exact.Compare can panic
	group.Wait()
	if err := failure.Load(); err != nil {
		return *err
	}
	return fetchErr
}

func (f Flow[T, P]) newPipeline(s *shardjob.Shard, processed *processedFilter[T, P]) *pipeline[T, P] {
	p := &pipeline[T, P]{
		Flow: f, shard: s, seed: maphash.MakeSeed(), processed: processed,
		semaphore: make(chan struct{}, f.InFlight), finished: make(chan *inFlightBatch, f.InFlight),
	}
	queues, capacity := 1, f.InFlight*f.Workers
	if f.Key != nil {
		queues, capacity = f.Workers, f.InFlight
	}
	for range queues {
		p.queues = append(p.queues, make(chan batchPart[T], capacity))
	}
	return p
}

// callWithRecovery passes call's error to report, also for a panic or runtime.Goexit.
func callWithRecovery(call func() error, report func(error)) {
	err := errors.New("a function of the flow called runtime.Goexit")
	defer func() {
		if value := recover(); value != nil {
			err = fmt.Errorf("panic: %v\n%s", value, debug.Stack())
		}
		if err != nil {
			report(err)
		}
	}()
	err = call()
}

func (p *pipeline[T, P]) fetchAll(ctx context.Context, position []byte) error {
	defer func() {
		for _, queue := range p.queues {
			close(queue)
		}
	}()
	for sequence := 0; ; sequence++ {
		if err := p.acquirePermit(ctx); err != nil {
			return err
		}
		batch, next, err := p.fetch(ctx, position)
		if err != nil {
			return err
		}
		records := p.processed.dropProcessed(batch.Records)
		p.dispatch(&inFlightBatch{sequence: sequence, next: next}, records)
		// Without Stream, a batch that an earlier count has processed is not the fire's one batch.
		isSkipped := len(records) == 0 && !bytes.Equal(next, position) && p.processed.isCatchingUp(position)
		if isEnd := len(batch.Records) == 0 && !batch.More; isEnd && p.shard.Continuous {
			backoff.Sleep(ctx, p.PollInterval) // acquirePermit checks ctx
		} else if isEnd || !p.Stream && !isSkipped {
			return nil
		}
		position = next
	}
}

// acquirePermit returns nil when another batch may be fetched.
func (p *pipeline[T, P]) acquirePermit(ctx context.Context) error {
	select {
	case p.semaphore <- struct{}{}:
	case <-ctx.Done():
	}
	if ctx.Err() == nil && p.Stream {
		select {
		case <-p.shard.Yield():
			return shardjob.ErrYield
		default:
		}
	}
	return context.Cause(ctx)
}

// fetch returns the batch after position, and the position after that batch. Fetch always gets a position decoded
// from its stored form, so its input is the same with and without a crash.
func (p *pipeline[T, P]) fetch(ctx context.Context, position []byte) (batch Batch[T, P], next []byte, err error) {
	after, err := decodePosition[P](position)
	if err != nil {
		return batch, nil, err
	}
	if batch, err = p.Fetch(ctx, p.shard, after); err != nil {
		return batch, nil, fmt.Errorf("fetching: %w", err)
	}
	if p.Exact != nil {
		if err := p.Exact.checkBatch(p.shard, after, batch); err != nil {
			return batch, nil, err
		}
	}
	if len(batch.Records) == 0 && isZero(batch.Next) {
		next = position
	} else if next, err = encodePosition(batch.Next); err != nil {
		return batch, nil, err
	}
	if p.Stream && hasPosition[P]() && (len(batch.Records) > 0 || batch.More) && bytes.Equal(next, position) {
		return batch, nil, shardjob.NoRetry(fmt.Errorf(
			"the function Fetch did not advance from position %.200s, so the stream would never end; set Batch.Next, or use dataflow.NoPosition", position))
	}
	return batch, next, nil
}

func (p *pipeline[T, P]) dispatch(batch *inFlightBatch, records []T) {
	shares := p.partitionRecords(records)
	batch.pendingParts.Store(1) // prevents completion until all parts are queued
	for i, share := range shares {
		if len(share) > 0 {
			batch.pendingParts.Add(1)
			p.queues[i%len(p.queues)] <- batchPart[T]{batch: batch, records: share}
		}
	}
	p.finishPart(batch)
}

// partitionRecords returns each worker's share. They are copies, so Fetch may reuse its slice.
func (p *pipeline[T, P]) partitionRecords(records []T) [][]T {
	shares := make([][]T, p.Workers)
	if p.Key == nil {
		for i := range shares {
			shares[i] = slices.Clone(records[i*len(records)/p.Workers : (i+1)*len(records)/p.Workers])
		}
		return shares
	}
	for _, record := range records {
		// With the hash of Shard.Owns, an item's keys would map to only a few workers.
		i := maphash.String(p.seed, p.Key(record)) % uint64(p.Workers)
		shares[i] = append(shares[i], record)
	}
	return shares
}

func (p *pipeline[T, P]) finishPart(batch *inFlightBatch) {
	if batch.pendingParts.Add(-1) == 0 {
		p.finished <- batch
	}
}

// processAll stops at the first error, so no record is processed after a failed one of the same key.
func (p *pipeline[T, P]) processAll(ctx context.Context, queue <-chan batchPart[T]) error {
	for part := range queue {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		if err := p.Process(ctx, p.shard, part.records); err != nil {
			return fmt.Errorf("processing: %w", err)
		}
		p.finishPart(part.batch)
	}
	return nil
}

// saveCheckpoint also saves for a run that OverlapCancel has cancelled, or each fire would repeat a completed batch.
func saveCheckpoint(ctx context.Context, s *shardjob.Shard, checkpoint []byte) error {
	err := s.SaveCheckpoint(ctx, checkpoint)
	if errors.Is(err, shardjob.ErrSuperseded) {
		graceCtx, cancel := context.WithTimeout(context.WithoutCancel(ctx), gracePeriod)
		defer cancel()
		return s.SaveCheckpoint(graceCtx, checkpoint)
	}
	return err
}

// saveCheckpoints advances the checkpoint past each batch that has no unfinished predecessor. Batches that finish
// during a save share the next one.
func (p *pipeline[T, P]) saveCheckpoints(ctx context.Context, saved []byte, save saveFunc) error {
	completed := map[int]*inFlightBatch{}
	oldest := 0
	for batch := range p.finished {
		if completed[batch.sequence] = batch; len(p.finished) > 0 {
			continue
		}
		first, position := oldest, saved
		for ; completed[oldest] != nil; oldest++ {
			position = completed[oldest].next
			delete(completed, oldest)
		}
		if !bytes.Equal(position, saved) {
			if err := save(ctx, p.processed.buildCheckpoint(position)); err != nil {
				return err
			}
			saved = position
		}
		for range oldest - first {
			<-p.semaphore
		}
	}
	return nil
}

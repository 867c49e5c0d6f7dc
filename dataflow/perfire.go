package dataflow

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/engine"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/workflowstore"
	"github.com/shardjob/shardjob/registry/itemstore"
)

// Scope selects which runs share a position.
type Scope int

const (
	// AcrossFires gives each item one position, which every fire continues. Each record is processed once.
	AcrossFires Scope = iota
	// PerFire starts each fire, trigger and backfilled fire from the zero position, and streams to the end of the
	// source. A retry, a recovery and a rerun continue that fire's position; a rerun of all items starts again.
	PerFire
)

var errSecondFlow = shardjob.NoRetry(errors.New("dataflow: the handler calls two PerFire flows, or one twice, which would share one position; run each as its own job or step"))

// permanentError is a failure that repeating the etcd operation cannot fix.
type permanentError struct{ error }

// fireCursor is one attempt's access to its item's position in its fire.
type fireCursor struct {
	positionStore
	shard   *shardjob.Shard
	attempt *engine.Attempt
	key     string
	// isRerun is set if an earlier run may have stored a position. startsOver is set if this run discards that.
	isRerun, startsOver bool

	position firePosition
	stored   string // the value of key that this attempt last read or wrote, or "" if key does not exist
}

func (f *Flow[T, P]) handlePerFire(ctx context.Context, s *shardjob.Shard) error {
	if s.Continuous {
		return shardjob.NoRetry(errors.New("dataflow: Scope is PerFire, but a continuous job has no fires; use AcrossFires, or a Cron or FixedDelay"))
	}
	// Plan and Reduce have no TaskIndex, but have their own RunID as a task does.
	if job, _, _ := strings.Cut(s.RunID(), ":"); s.RunID() != record.RunID(job, record.At(s.FireTime), s.Item, s.Request) {
		return shardjob.NoRetry(errors.New("dataflow: Scope is PerFire, but a position belongs to an item, and any item can run a fan-out's Plan, task or Reduce; run the flow as its own job or step"))
	}
	var zero P
	start, err := encodePosition(zero)
	if err != nil {
		return err
	}
	sched, attempt := s.ExtensionAttempt()
	if attempt == nil { // a test's Shard has only its checkpoint
		if s.CheckpointRunID() == s.RunID() {
			start = s.Checkpoint()
		}
		return f.runPipeline(ctx, s, start, nil, s.SaveCheckpoint)
	}
	extension, err := engine.Attach(sched.ExtensionHost(), &positionExtension{})
	if err != nil {
		return err
	}
	cursor, err := newFireCursor(extension.prefix, s, attempt)
	if err != nil {
		return err
	}
	return extension.calls.Call(attempt, f, errSecondFlow, func() error { return f.runFire(ctx, cursor, start) })
}

// runFire streams from the cursor's stored position, or from start if there is none, to the end of the source.
func (f *Flow[T, P]) runFire(ctx context.Context, cursor *fireCursor, start []byte) error {
	if err := cursor.retryOperation(ctx, cursor.open); err != nil || cursor.position.Complete {
		return err
	}
	if cursor.position.Position != nil {
		start = cursor.position.Position
	}
	if err := f.runPipeline(ctx, cursor.shard, start, nil, cursor.savePosition); err != nil {
		return err
	}
	cursor.position.Complete = true
	return cursor.savePosition(ctx, nil)
}

func newFireCursor(prefix engine.Prefix, s *shardjob.Shard, attempt *engine.Attempt) (*fireCursor, error) {
	c := &fireCursor{prefix: prefix, session: attempt.Session, job: s.Job, shard: s, attempt: attempt}
	c.position = firePosition{
		Fire: attempt.Run.Fire, Origin: s.Request, Request: s.Request, Count: s.Count,
		Token: s.Token, Attempt: s.Attempt, Started: record.At(time.Now()),
	}
	if request := attempt.Request; request != nil {
		c.position.RequestRev, c.startsOver = request.Rev, request.All
		if c.isRerun = request.Kind == record.KindRerun; c.isRerun {
			c.position.Origin = request.Of
		}
		if origin := workflowstore.ParseCall(request.Parameter).Origin; origin.Request != "" && attempt.Active.Owner() != "" {
			if c.position.Origin, c.isRerun = origin.Request, true; origin.Count != s.Count && !request.All {
				return nil, shardjob.NoRetry(newCountError(origin.Count, s.Count))
			}
		}
		if request.Continued && s.CountPolicy() != shardjob.CountStartOver {
			return nil, shardjob.NoRetry(fmt.Errorf("dataflow: the count changed to %d during the fire, and a PerFire flow cannot carry its positions over; remove the count policy %q", s.Count, s.CountPolicy()))
		}
	}
	c.startsOver = c.startsOver || !c.isRerun
	c.key = c.getItemPrefix(s.Item) + fmt.Sprintf("%013d-%s", c.position.Fire, c.position.Origin)
	return c, nil
}

func newCountError(fireCount, count int) error {
	return fmt.Errorf("dataflow: the fire's positions are those of %d items, and the job now has %d; set the count back to %[1]d to continue the fire, or run it again from the start",
		fireCount, count)
}

// retryOperation repeats operation while etcd is unavailable, and converts its error to a handler's.
func (c *fireCursor) retryOperation(ctx context.Context, operation func(context.Context) error) error {
	isPermanent := func(err error) bool { return errors.As(err, new(permanentError)) || etcdkv.IsDecodeError(err) }
	isLogged := false
	err := backoff.Retry{
		IsPermanent: func(err error) bool { return isPermanent(err) || errors.Is(err, etcdkv.ErrFenced) },
		Report: func(err error) {
			if err != nil && ctx.Err() == nil && !isLogged {
				isLogged = true
				c.shard.Logger().Warn("accessing the fire's position failed; retrying", "error", err)
			}
		},
	}.Do(ctx, func() error { return operation(ctx) })
	switch {
	case errors.Is(err, etcdkv.ErrFenced):
		return shardjob.ErrYield
	case isPermanent(err):
		return shardjob.NoRetry(err)
	}
	return err
}

// open loads the position and stores it as this attempt's, so that a delayed write of an earlier attempt fails.
func (c *fireCursor) open(ctx context.Context) error {
	if err := c.prunePositions(ctx); err != nil {
		return err
	}
	if err := c.loadPosition(ctx); err != nil {
		return err
	}
	return c.writePosition(ctx)
}

// prunePositions deletes the item's old positions. It returns etcdkv.ErrFenced if the item has another holder.
func (c *fireCursor) prunePositions(ctx context.Context) error {
	s := c.shard
	positions, err := c.readPositions(ctx, etcdkv.Prefix(c.getItemPrefix(s.Item)))
	if err != nil {
		return err
	}
	items, _, err := itemstore.Read(ctx, c.session.Registry(), itemstore.Query{Job: s.Job, Count: c.attempt.Count, Items: []int{s.Item}})
	if err != nil {
		return err
	}
	item := items[0][s.Item]
	switch {
	case item.Unreadable != nil:
		return permanentError{item.Unreadable}
	case item.Token != s.Token || item.Lease != c.session.Lease:
		return etcdkv.ErrFenced
	}
	obsolete, trimmed := selectPositionsToDelete(positions, &item.Item, s.Count)
	if s.Item == 0 { // the items that a lower count has removed run no more
		removed, err := c.readPositions(ctx, etcdkv.Between(c.getItemPrefix(s.Count), etcdkv.PrefixEnd(c.formatKey("items/"))))
		if err != nil {
			return err
		}
		trimmed = append(trimmed, slices.DeleteFunc(removed, func(p *firePosition) bool { return time.Since(p.Started.Time()) < removedItemRetention })...)
	}
	return c.deletePositions(ctx, obsolete, trimmed)
}

// loadPosition sets the position from which the attempt continues.
func (c *fireCursor) loadPosition(ctx context.Context) error {
	c.stored, c.position.Position, c.position.Complete = "", nil, false
	kv, err := c.readKey(ctx, c.key)
	if err != nil {
		return err
	}
	if kv == nil {
		return c.checkNotTrimmed(ctx)
	}
	stored, err := etcdkv.Decode[firePosition](kv)
	if err != nil {
		return err
	}
	c.stored = string(kv.Value)
	switch isOwn := stored.Request == c.position.Request && stored.RequestRev == c.position.RequestRev; {
	case c.startsOver && !isOwn:
	case stored.Count != c.position.Count:
		return permanentError{newCountError(stored.Count, c.position.Count)}
	default:
		c.position.Position, c.position.Complete = stored.Position, stored.Complete
	}
	return nil
}

// checkNotTrimmed fails if the run continues a fire whose missing position may have been trimmed.
func (c *fireCursor) checkNotTrimmed(ctx context.Context) error {
	if c.startsOver {
		return nil
	}
	trimmedThrough, _, err := c.readWatermark(ctx)
	if err == nil && c.position.Fire <= trimmedThrough {
		return permanentError{fmt.Errorf("dataflow: the position of the fire at %v is no longer stored, so continuing it could process records twice; rerun all items to start it again", c.position.Fire)}
	}
	return err
}

// writePosition replaces the value that this attempt last saw.
func (c *fireCursor) writePosition(ctx context.Context) error {
	value, write := record.Encode(&c.position), &etcdkv.Write{}
	if c.stored == "" {
		write.Guard(etcdkv.CreatedAt(c.key, 0))
	} else {
		write.Guard(clientv3.Compare(clientv3.Value(c.key), "=", c.stored))
		write.Bytes += len(c.stored)
	}
	write.Put(c.key, value)
	applied, err := c.prefix.Apply(ctx, c.session, c.job, write)
	if err != nil {
		return err
	}
	if applied == 0 { // an earlier call may have applied although it returned an error
		kv, err := c.readKey(ctx, c.key)
		if err != nil {
			return err
		}
		if kv == nil || string(kv.Value) != value {
			return fmt.Errorf("key %q was changed by another attempt: %w", c.key, etcdkv.ErrFenced)
		}
	}
	c.stored = value
	return nil
}

// savePosition also saves after a stop or a timeout, or a rerun would repeat a completed batch.
func (c *fireCursor) savePosition(ctx context.Context, position []byte) error {
	if len(position) > record.MaxCheckpoint {
		return shardjob.NoRetry(fmt.Errorf("the position has %d bytes as JSON, and the limit is %d", len(position), record.MaxCheckpoint))
	}
	c.position.Position = position
	err := c.retryOperation(ctx, c.writePosition)
	if err != nil && ctx.Err() != nil {
		graceCtx, cancel := context.WithTimeout(c.attempt.LeaseContext(), gracePeriod)
		defer cancel()
		if err = c.retryOperation(graceCtx, c.writePosition); err != nil {
			return context.Cause(ctx)
		}
	}
	return err
}

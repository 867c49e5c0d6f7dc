package timer

import (
	"context"
	"fmt"
	"iter"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/timerstore"
	"github.com/shardjob/shardjob/internal/typedjson"
	"github.com/shardjob/shardjob/registry"
)

// Client sets, cancels and reads the timers of one queue. It needs no live instance, and nothing to close it. Share
// one between goroutines: their writes then share transactions.
//
// After a timeout, a cancellation or a lost connection, a write may still have applied.
type Client[T any] struct{ store *timerstore.Store }

// ClientOptions describes an etcd that does not have the default limits.
type ClientOptions struct {
	// MaxTxnOps and EtcdQuotaBytes are as in shardjob.Config.
	MaxTxnOps      int
	EtcdQuotaBytes int64
}

// NewClient returns a client of the queue in namespace. It does not contact etcd, and the queue need not exist yet.
func NewClient[T any](etcd *clientv3.Client, namespace, queue string) (*Client[T], error) {
	return NewClientWithOptions[T](etcd, namespace, queue, ClientOptions{})
}

// NewClientWithOptions is NewClient for an etcd with other limits.
func NewClientWithOptions[T any](etcd *clientv3.Client, namespace, queue string, options ClientOptions) (*Client[T], error) {
	reg, err := registry.New(etcd, namespace, options.MaxTxnOps)
	if err == nil {
		err = reg.KV.SetQuota(options.EtcdQuotaBytes)
	}
	if err != nil {
		return nil, fmt.Errorf("timer: %w", err)
	}
	store, err := timerstore.New(reg, queue)
	if err != nil {
		return nil, err
	}
	return &Client[T]{store}, nil
}

func (c *Client[T]) encodeTimer(t Timer[T]) (timerstore.Timer, error) {
	payload, err := typedjson.Encode(t.Payload)
	if err != nil {
		return timerstore.Timer{}, c.store.WrapError(t.ID, fmt.Errorf("%w: Payload: %w", ErrInvalid, err))
	}
	return timerstore.Timer{ID: t.ID, At: t.At, Cron: t.Cron, TimeZone: t.TimeZone, Start: t.Start, End: t.End, Payload: payload}, nil
}

func decodePayload[T any](data []byte) (payload T, err error) {
	if len(data) > 0 {
		if payload, err = typedjson.Decode[T](data); err != nil {
			return payload, fmt.Errorf("the payload does not decode as %T: %w", payload, err)
		}
	}
	return payload, nil
}

func (c *Client[T]) decodeInfo(stored timerstore.Info, err error) (Info[T], error) {
	info := Info[T]{
		Timer:  Timer[T]{ID: stored.ID, At: stored.At, Cron: stored.Cron, TimeZone: stored.TimeZone, Start: stored.Start, End: stored.End},
		Status: stored.Status,
	}
	if err != nil {
		return info, err
	}
	info.Payload, err = decodePayload[T](stored.Payload)
	return info, c.store.WrapError(stored.ID, err)
}

// Set creates the timer, or atomically replaces the one with its id. It returns once etcd has stored it.
//
// The old version ends as after [Client.Cancel], and the new one does not start while a run of the old one is open. A
// paused timer stays paused. Setting a pending or recurring timer again with equal fields changes nothing.
func (c *Client[T]) Set(ctx context.Context, t Timer[T]) error {
	_, err := c.Replace(ctx, t)
	return err
}

// Replace is Set, and also returns what [Client.Cancel] would have returned for the old version. That is false if
// there was none, or if it was equal and so remains.
func (c *Client[T]) Replace(ctx context.Context, t Timer[T]) (cancelled bool, err error) {
	encoded, err := c.encodeTimer(t)
	if err != nil {
		return false, err
	}
	return c.store.Set(ctx, encoded)
}

// Create is Set for a new id. It returns [ErrExists] if a timer has the id, including a failed one.
func (c *Client[T]) Create(ctx context.Context, t Timer[T]) error {
	encoded, err := c.encodeTimer(t)
	if err != nil {
		return err
	}
	return c.store.Create(ctx, encoded)
}

// SetBatch is Set for many timers. If one is invalid, it writes none. Of several with one id, the last applies. The
// batch is not atomic: after any other error, some of its timers may be stored.
func (c *Client[T]) SetBatch(ctx context.Context, timers []Timer[T]) error {
	encoded := make([]timerstore.Timer, len(timers))
	for i, t := range timers {
		var err error
		if encoded[i], err = c.encodeTimer(t); err != nil {
			return &timerstore.BatchError{Index: i, Err: err}
		}
	}
	return c.store.SetBatch(ctx, encoded)
}

// Cancel deletes a timer, with its later fires, its retries and its failure. It returns true if the timer was pending
// or paused: the handler has not started for that fire, and never will.
//
// It returns false if no timer has the id, or if a run has started or is claimed. A claimed attempt still runs to its
// end, also after a crash.
func (c *Client[T]) Cancel(ctx context.Context, id string) (cancelled bool, err error) {
	return c.store.Cancel(ctx, id)
}

// Pause stops a timer from firing until Resume. A claimed attempt still runs.
func (c *Client[T]) Pause(ctx context.Context, id string) error {
	return c.store.SetPaused(ctx, id, true)
}

// Resume undoes Pause. A one-off timer whose time has passed is then due, and a recurring one continues with its next
// future fire. The fires before that are recorded as skipped.
func (c *Client[T]) Resume(ctx context.Context, id string) error {
	return c.store.SetPaused(ctx, id, false)
}

// Rerun runs a timer's failed fire again, with its FireTime, a new RunID and all retries. It does not wait for the run.
func (c *Client[T]) Rerun(ctx context.Context, id string) error { return c.store.Rerun(ctx, id) }

// Get returns a timer, or [ErrNotFound]. If only the payload does not decode, the other fields accompany the error.
func (c *Client[T]) Get(ctx context.Context, id string) (Info[T], error) {
	return c.decodeInfo(c.store.Get(ctx, id))
}

// List yields the timers that match query, in no defined order. It reads them in pages, so it is not a snapshot. It
// continues after the error of a timer that does not decode, whose ID is set, and ends after any other error.
func (c *Client[T]) List(ctx context.Context, query Query) iter.Seq2[Info[T], error] {
	return func(yield func(Info[T], error) bool) {
		for stored, err := range c.store.List(ctx, query) {
			if !yield(c.decodeInfo(stored, err)) {
				return
			}
		}
	}
}

// GetStats counts the queue's timers.
func (c *Client[T]) GetStats(ctx context.Context) (Stats, error) { return c.store.GetStats(ctx) }

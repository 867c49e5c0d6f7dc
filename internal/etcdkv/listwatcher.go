package etcdkv

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/metadata"

	"github.com/shardjob/shardjob/internal/backoff"
)

const (
	// A ListWatcher checks the health of its etcd member after this long without an event.
	fastHealthCheckInterval, healthCheckInterval = 2 * time.Second, 15 * time.Second
	// healthCheckTimeout is how long that member has to respond.
	healthCheckTimeout = 3 * time.Second
)

var errResync = errors.New("the watch was restarted because the cached state is stale")

// Update is events of one of a ListWatcher's ranges.
type Update struct {
	RangeIndex int
	IsSnapshot bool // Events has every key of the range, and replaces the previous state
	Events     []*clientv3.Event
	Rev        int64
}

// ListWatcher lists and then watches up to three key ranges.
type ListWatcher struct {
	Client *Client
	Ranges []Range
	// Apply must not block, since clientv3 buffers unread events without limit. It returns false to stop the
	// ListWatcher.
	Apply func(Update) bool
	// OnError receives the cause of each restart. If it is nil, Run returns an error for which IsAccessDenied holds.
	OnError func(error)
	// Restart forces a new list, for an owner that has detected stale state.
	Restart <-chan struct{}
	// FastHealthCheck is set for the few watches that failover depends on. There can be thousands of others.
	FastHealthCheck bool
}

// Watches has a channel for each range of a ListWatcher; the others are nil.
type Watches [3]clientv3.WatchChan

// ErrWatchDone is the result of DispatchEvents when Apply has returned false.
var ErrWatchDone = errors.New("the watch is done")

// Run returns when ctx ends or Apply returns false. After any failure it lists again, which handles compaction and
// lost connections alike.
func (w *ListWatcher) Run(ctx context.Context) error {
	stream, isNewStream := ctx, false
	for delay := range backoff.Attempts(ctx) {
		start := time.Now()
		err := w.listAndWatch(stream)
		if errors.Is(err, ErrWatchDone) {
			return nil
		}
		// Only a new stream proves a denial, since an old stream's token may have expired.
		if w.OnError == nil && isNewStream && IsAccessDenied(err) && time.Since(start) <= CallTimeout {
			return err
		}
		if time.Since(start) > CallTimeout {
			delay.Reset()
		}
		if ctx.Err() == nil && w.OnError != nil {
			w.OnError(err)
		}
		stream, isNewStream = WithNewStream(ctx), true
	}
	return context.Cause(ctx)
}

// WithNewStream makes the watches of ctx use a new gRPC stream. Watches with equal metadata share a stream, and thus
// an etcd member and an auth token, either of which may have caused a failure.
func WithNewStream(ctx context.Context) context.Context {
	return metadata.AppendToOutgoingContext(ctx, "shardjob-stream", strconv.FormatUint(rand.Uint64(), 36))
}

// listAndWatch opens the watches before it lists. A watch from a past revision would wait up to 100 ms for etcd to
// synchronize it.
func (w *ListWatcher) listAndWatch(ctx context.Context) error {
	ctx, cancel := context.WithCancel(clientv3.WithRequireLeader(ctx))
	defer cancel()
	select {
	case <-w.Restart: // the list below satisfies a pending restart
	default:
	}
	watches, err := w.OpenWatches(ctx, cancel)
	if err != nil {
		return err
	}
	var listRev int64
	for i, keys := range w.Ranges {
		all := Update{RangeIndex: i, IsSnapshot: true}
		listRev, err = w.Client.Scan(ctx, keys, listRev, func(kv *mvccpb.KeyValue) { all.Events = append(all.Events, &clientv3.Event{Kv: kv}) })
		if err != nil {
			return err
		}
		if all.Rev = listRev; !w.Apply(all) {
			return ErrWatchDone
		}
	}
	return w.DispatchEvents(ctx, watches, listRev)
}

// OpenWatches calls Client.Watch for each range.
func (w *ListWatcher) OpenWatches(ctx context.Context, cancel func()) (all Watches, err error) {
	for i := 0; i < len(w.Ranges) && err == nil; i++ {
		all[i], err = w.Client.Watch(ctx, cancel, w.Ranges[i])
	}
	return all, err
}

// DispatchEvents passes the events after listRev to Apply.
func (w *ListWatcher) DispatchEvents(ctx context.Context, watches Watches, listRev int64) error {
	newest, idleLimit := listRev, healthCheckInterval+rand.N(healthCheckInterval)
	if w.FastHealthCheck {
		idleLimit = fastHealthCheckInterval
	}
	idleLimit = w.Client.ScaleInterval(idleLimit)
	idleTimer := time.NewTimer(idleLimit)
	defer idleTimer.Stop()
	for ; ; idleTimer.Reset(idleLimit) {
		var next Update
		var resp clientv3.WatchResponse
		var open bool
		select {
		case <-w.Restart:
			return errResync
		case <-idleTimer.C:
			if err := w.checkHealth(ctx, newest); err != nil {
				return err
			}
			continue
		case resp, open = <-watches[0]:
		case resp, open = <-watches[1]:
			next.RangeIndex = 1
		case resp, open = <-watches[2]:
			next.RangeIndex = 2
		}
		if err := w.Client.checkWatchResponse(resp, open); err != nil {
			return err
		}
		for next.Events = resp.Events; len(next.Events) > 0 && next.Events[0].Kv.ModRevision <= listRev; {
			next.Events = next.Events[1:]
		}
		if len(next.Events) > 0 {
			if next.Rev = next.Events[len(next.Events)-1].Kv.ModRevision; !w.Apply(next) {
				return ErrWatchDone
			}
			newest = max(newest, next.Rev)
		}
	}
}

// checkHealth opens and closes another watch on the stream, to check that its member responds and has reached
// minRev. A progress request is unsuitable: some servers ignore it, and older ones can send its response before
// earlier events.
func (w *ListWatcher) checkHealth(ctx context.Context, minRev int64) error {
	ctx, cancel := context.WithTimeout(ctx, healthCheckTimeout)
	defer cancel()
	resp := <-w.Client.Etcd.Watch(ctx, w.Ranges[0].From, clientv3.WithCreatedNotify())
	switch {
	case ctx.Err() != nil:
		return fmt.Errorf("watch on %q: no response to the health check within %v: %w", w.Ranges[0].From, healthCheckTimeout, w.Client.WrapError(ctx.Err()))
	case resp.Created && resp.Header.GetRevision() < minRev:
		return fmt.Errorf("watch on %q: the etcd member is at revision %d, below the observed revision %d", w.Ranges[0].From, resp.Header.GetRevision(), minRev)
	}
	return nil // a rejection is also a response: the stream's token has expired, but its watches continue
}

// Watch opens a watch and waits for etcd's confirmation. After CallTimeout it calls cancel, which must end ctx.
func (c *Client) Watch(ctx context.Context, cancel func(), keys Range, opts ...clientv3.OpOption) (clientv3.WatchChan, error) {
	timeout := time.AfterFunc(CallTimeout, cancel)
	events := c.Etcd.Watch(ctx, keys.From, append(opts, clientv3.WithRange(keys.To), clientv3.WithCreatedNotify())...)
	resp, open := <-events
	if !timeout.Stop() {
		return nil, c.WrapError(context.DeadlineExceeded)
	}
	return events, c.checkWatchResponse(resp, open)
}

// checkWatchResponse returns an error if a receive from a watch channel shows that the watch has ended.
func (c *Client) checkWatchResponse(resp clientv3.WatchResponse, open bool) error {
	if !open {
		return errors.New("the watch was closed")
	}
	if err := resp.Err(); err != nil {
		return fmt.Errorf("the watch ended: %w", c.WrapError(parseAccessError(err)))
	}
	return nil
}

// IsDelete reports whether event is a delete.
func IsDelete(event *clientv3.Event) bool { return event.Type == clientv3.EventTypeDelete }

// LiveRev returns the key's ModRevision after event, which is zero after a delete.
func LiveRev(event *clientv3.Event) int64 {
	if IsDelete(event) {
		return 0
	}
	return event.Kv.ModRevision
}

// AwaitDeletion waits until key, which existed at rev, has been deleted, even if it was created again.
func (c *Client) AwaitDeletion(ctx context.Context, key string, rev int64) error {
	isDeleted := func(event *clientv3.Event) bool { return IsDelete(event) || event.Kv.CreateRevision > rev }
	w := ListWatcher{Client: c, Ranges: []Range{Key(key)}, FastHealthCheck: true}
	w.Apply = func(update Update) bool {
		return len(update.Events) > 0 && !slices.ContainsFunc(update.Events, isDeleted)
	}
	return w.Run(ctx)
}

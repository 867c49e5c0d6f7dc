package admin

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
)

// ErrRouterClosed is what [Router.Wait] returns after [Router.Close].
var ErrRouterClosed = errors.New("the router is closed")

// Owner is the holder of a key's item.
type Owner struct {
	// Item is the item for which shardjob.Shard.Owns(key) is true.
	Item int `json:"item"`
	// Instance and Address are the holder's InstanceID and Address in shardjob.Config.
	Instance string `json:"instance"`
	Address  string `json:"address"`
	// Token is the holder's shardjob.Shard.Token.
	Token int64 `json:"token"`
}

// Router maps keys to the instances that hold their items, from a local table that an etcd watch updates. The table
// lags behind a move, and keeps its last state while etcd is unreachable, so the receiver of a request must check
// shardjob.Scheduler.Holds. It is safe for concurrent use.
type Router struct {
	job       string
	ctx       context.Context
	cancel    context.CancelCauseFunc
	done      chan struct{}
	table     atomic.Pointer[routingTable]
	lastError atomic.Pointer[error]

	// The watch goroutine owns these. Both are keyed by etcd key.
	records    map[string]*record.Owners
	unreadable map[string]error
}

// NewRouter returns a router for job, once it has read the current owners. The job need not be registered yet. The
// router works until ctx ends or it is closed, and then reports no owners.
//
// An item has an owner while its continuous handler runs. For other jobs, it has one while an instance with an
// Address holds it.
func (c *Client) NewRouter(ctx context.Context, job string) (*Router, error) {
	if err := record.CheckName(job); err != nil {
		return nil, fmt.Errorf("the job name %q %w", record.TruncateText(job, 50), err)
	}
	r := &Router{job: job, done: make(chan struct{})}
	r.ctx, r.cancel = context.WithCancelCause(ctx)
	initial := &routingTable{replaced: make(chan struct{})}
	r.table.Store(initial)
	watcher := &etcdkv.ListWatcher{
		Client: c.registry().KV, Ranges: []etcdkv.Range{etcdkv.Prefix(c.registry().OwnersKey(job))}, Apply: r.applyUpdate,
		OnError: func(err error) {
			if r.lastError.Store(&err); r.table.Load() == initial {
				r.cancel(err)
			}
		},
	}
	go func() {
		defer close(r.done)
		r.cancel(watcher.Run(r.ctx))
		r.replaceTable(&routingTable{})
	}()
	if <-initial.replaced; r.ctx.Err() != nil {
		r.Close()
		return nil, fmt.Errorf("reading the owners of job %q: %w", job, context.Cause(r.ctx))
	}
	return r, nil
}

// Lookup returns the owner of key. It does no I/O and does not allocate. It returns false while the key's item has
// no owner, as during a handover.
func (r *Router) Lookup(key string) (Owner, bool) { return r.table.Load().findOwner(key) }

// Wait is Lookup that blocks until key has an owner, ctx ends, or the router does.
func (r *Router) Wait(ctx context.Context, key string) (Owner, error) {
	for {
		table := r.table.Load()
		if owner, exists := table.findOwner(key); exists {
			return owner, nil
		}
		select {
		case <-table.replaced:
		case <-r.ctx.Done():
			return Owner{}, context.Cause(r.ctx)
		case <-ctx.Done():
			return Owner{}, fmt.Errorf("job %q has no owner for the key; it is unregistered, paused or moving, or it is not continuous and its "+
				"instances have no Config.Address: %w", r.job, errors.Join(context.Cause(ctx), r.Health()))
		}
	}
}

// Health returns nil, or why the table may be outdated: the watch has failed, a record is unreadable, or the router
// has ended.
func (r *Router) Health() error {
	if err := r.lastError.Load(); err != nil && r.ctx.Err() == nil {
		return *err
	}
	return context.Cause(r.ctx)
}

// Close stops the watch, and waits for its goroutine.
func (r *Router) Close() {
	r.cancel(ErrRouterClosed)
	<-r.done
}

func (r *Router) replaceTable(next *routingTable) {
	next.replaced = make(chan struct{})
	close(r.table.Swap(next).replaced)
}

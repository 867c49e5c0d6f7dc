package status

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"sync"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/wake"
	"github.com/shardjob/shardjob/registry"
	"github.com/shardjob/shardjob/registry/itemstore"
)

// KeyCache is a watch cache of a namespace's small ranges: the sessions, the silences, and the pools with their
// permits. It is safe for concurrent use.
type KeyCache struct {
	reg     *registry.Registry
	restart wake.Signal

	mu     sync.Mutex
	ranges [3]map[string]*mvccpb.KeyValue // nil until listed
	err    error
}

// NewKeyCache returns an empty cache; Run fills it.
func NewKeyCache(reg *registry.Registry) *KeyCache { return &KeyCache{reg: reg, restart: wake.New()} }

// Run updates the cache until ctx ends.
func (c *KeyCache) Run(ctx context.Context) {
	watcher := etcdkv.ListWatcher{Client: c.reg.KV, Restart: c.restart, Apply: c.apply, Ranges: []etcdkv.Range{
		etcdkv.Prefix(c.reg.Prefixes.Sessions), etcdkv.Prefix(c.reg.SilenceKey("")), c.reg.PoolRange(),
	}}
	watcher.OnError = func(err error) {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.err = err
	}
	_ = watcher.Run(ctx) // only ctx ends it
}

// Resync lists the keys again.
func (c *KeyCache) Resync() { c.restart.Send() }

func (c *KeyCache) apply(update etcdkv.Update) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if update.IsSnapshot {
		c.ranges[update.RangeIndex], c.err = map[string]*mvccpb.KeyValue{}, nil
	}
	for _, event := range update.Events {
		if etcdkv.IsDelete(event) {
			delete(c.ranges[update.RangeIndex], string(event.Kv.Key))
		} else {
			c.ranges[update.RangeIndex][string(event.Kv.Key)] = event.Kv
		}
	}
	return true
}

// State reports whether every range has been listed, and returns an error if the cache may be stale.
func (c *KeyCache) State() (isLoaded bool, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.ranges[len(c.ranges)-1] != nil, c.err
}

// List returns the cached keys that start with prefix, sorted.
func (c *KeyCache) List(prefix string) (kvs []*mvccpb.KeyValue) {
	c.mu.Lock()
	for _, keys := range c.ranges {
		for key, kv := range keys {
			if strings.HasPrefix(key, prefix) {
				kvs = append(kvs, kv)
			}
		}
	}
	c.mu.Unlock()
	slices.SortFunc(kvs, func(a, b *mvccpb.KeyValue) int { return cmp.Compare(string(a.Key), string(b.Key)) })
	return kvs
}

// ConsoleCaches are the caches that only a console has.
type ConsoleCaches struct {
	Keys  *KeyCache
	Audit *registry.AuditCache
	// GetSnapshot returns a job's newest cached snapshot, or nil.
	GetSnapshot func(job string) *Snapshot
}

// WithConsoleCaches returns a reader like r, which must be from WithCaches, that also serves the departures, the pools
// and the audit log without I/O.
func (r *Reader) WithConsoleCaches(caches ConsoleCaches) *Reader {
	next := *r
	next.console = &caches
	return &next
}

// ReadPrefix returns the keys under a prefix that a KeyCache covers.
func (r *Reader) ReadPrefix(ctx context.Context, prefix string) ([]*mvccpb.KeyValue, error) {
	if r.console != nil {
		return r.console.Keys.List(prefix), nil
	}
	found, _, err := r.reg.KV.Read(ctx, etcdkv.Prefix(prefix))
	if err != nil {
		return nil, err
	}
	return found[0], nil
}

// ReadAllJobs returns a cache that has every job and instance.
func (r *Reader) ReadAllJobs(ctx context.Context) (*registry.Cache, error) {
	if r.cache != nil {
		return r.cache, nil
	}
	return r.reg.Snapshot(ctx)
}

// ReadItemsOfJobs is ReadItems for several jobs that have an active config. The result is parallel to jobs.
func (r *Reader) ReadItemsOfJobs(ctx context.Context, jobs []*registry.Job) ([]map[int]*itemstore.Item, error) {
	if r.console != nil {
		items := make([]map[int]*itemstore.Item, len(jobs))
		for i, job := range jobs {
			if snapshot := r.console.GetSnapshot(job.Name); snapshot != nil {
				items[i] = snapshot.Items
			}
		}
		return items, nil
	}
	queries := make([]itemstore.Query, len(jobs))
	for i, job := range jobs {
		queries[i] = itemstore.Query{Job: job.Name, Count: job.Active.Counts[0]}
	}
	items, _, err := itemstore.Read(ctx, r.reg, queries...)
	return items, err
}

// CountPoolContenders is registry.Registry.CountPoolContenders.
func (r *Reader) CountPoolContenders(ctx context.Context, pool string) (int, error) {
	if r.console != nil {
		return len(r.console.Keys.List(r.reg.PoolContendersKey(pool))), nil
	}
	return r.reg.CountPoolContenders(ctx, pool)
}

// ReadAuditLog is registry.Registry.ReadAuditLog.
func (r *Reader) ReadAuditLog(ctx context.Context, query registry.AuditQuery) ([]*record.AuditEntry, error) {
	if r.console != nil {
		return r.console.Audit.List(query)
	}
	return r.reg.ReadAuditLog(ctx, query)
}

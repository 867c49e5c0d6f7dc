package ledger

import (
	"bytes"
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"
	"sync"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/compact"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/wake"
	"github.com/shardjob/shardjob/registry"
	"github.com/shardjob/shardjob/registry/itemstore"
)

// ExecutionCache is a watch cache of every job's items and newest ledger pages, and of the election. It receives
// every write of the namespace, so it suits a console but not every instance. It is safe for concurrent use.
type ExecutionCache struct {
	reg         *registry.Registry
	resultLimit func(job string) int64
	extraKeys   []string
	restart     wake.Signal

	mu         sync.Mutex
	jobs       map[string]*executionKeys
	batches    map[string]itemstore.Batches // by key
	corrupt    []itemstore.CorruptBatch
	candidates map[string]*mvccpb.KeyValue // nil until all ranges are loaded
	err        error
}

type executionKeys struct {
	items     map[string]*mvccpb.KeyValue
	extras    compact.Map[string, *mvccpb.KeyValue]
	rows      compact.Map[string, []itemstore.Row] // by progress batch key
	pages     []cachedPage                         // oldest first
	results   int64
	truncated bool
	snapshot  *Execution // nil after a change
}

type cachedPage struct {
	name    string
	results int64
	kv      *mvccpb.KeyValue
}

// The ranges of an ExecutionCache.
const (
	executionRange = iota
	batchRange
	leaderRange
)

// NewExecutionCache returns an empty cache; Run fills it. resultLimit returns how many results to cache for a job.
// It also caches an extension's keys that start with one of extraKeys, relative to their job's ExecutionKey.
func NewExecutionCache(reg *registry.Registry, resultLimit func(job string) int64, extraKeys ...string) *ExecutionCache {
	return &ExecutionCache{reg: reg, resultLimit: resultLimit, extraKeys: extraKeys, restart: wake.New()}
}

// Run updates the cache until ctx ends.
func (e *ExecutionCache) Run(ctx context.Context) {
	watcher := etcdkv.ListWatcher{
		Client: e.reg.KV, Ranges: []etcdkv.Range{executionRange: etcdkv.Prefix(e.reg.Prefixes.Execution), batchRange: etcdkv.Prefix(e.reg.Prefixes.ProgressBatches), leaderRange: etcdkv.Prefix(e.reg.Prefixes.Leader)},
		Apply: e.apply, Restart: e.restart, FastHealthCheck: true,
		OnError: func(err error) {
			e.mu.Lock()
			defer e.mu.Unlock()
			e.err = err
		},
	}
	watcher.OnError(watcher.Run(ctx))
}

// Resync restarts the list-watch, which is required after etcd was restored.
func (e *ExecutionCache) Resync() {
	e.restart.Send()
}

// State reports whether the cache is loaded, and returns an error if it may be stale.
func (e *ExecutionCache) State() (loaded bool, err error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.candidates != nil, e.err
}

// Leader returns the id of the instance that leads the namespace, or "".
func (e *ExecutionCache) Leader() string {
	e.mu.Lock()
	defer e.mu.Unlock()
	if len(e.candidates) == 0 {
		return ""
	}
	compareAge := func(a, b *mvccpb.KeyValue) int { return cmp.Compare(a.CreateRevision, b.CreateRevision) }
	return string(slices.MinFunc(slices.Collect(maps.Values(e.candidates)), compareAge).Value)
}

func (e *ExecutionCache) apply(u etcdkv.Update) bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	switch {
	case u.IsSnapshot && u.RangeIndex == executionRange:
		e.jobs, e.batches, e.corrupt = map[string]*executionKeys{}, map[string]itemstore.Batches{}, nil
	case u.IsSnapshot && u.RangeIndex == leaderRange:
		e.candidates, e.err = map[string]*mvccpb.KeyValue{}, nil
	}
	for _, event := range u.Events {
		switch u.RangeIndex {
		case executionRange:
			e.applyEvent(event)
		case batchRange:
			e.setBatch(event)
		default:
			setKey(e.candidates, string(event.Kv.Key), event)
		}
	}
	return true
}

// updateJob calls edit with the job's keys, and invalidates its snapshot.
func (e *ExecutionCache) updateJob(job string, edit func(*executionKeys)) {
	keys := e.jobs[job]
	if keys == nil {
		keys = &executionKeys{items: map[string]*mvccpb.KeyValue{}}
		e.jobs[job] = keys
	}
	edit(keys)
	if keys.snapshot = nil; len(keys.items)+len(keys.pages)+keys.rows.Len()+keys.extras.Len() == 0 {
		delete(e.jobs, job)
	}
}

func (e *ExecutionCache) setBatch(event *clientv3.Event) {
	key := string(event.Kv.Key)
	old, next := e.batches[key], itemstore.Batches{}
	if delete(e.batches, key); !etcdkv.IsDelete(event) {
		next = itemstore.DecodeBatches(event.Kv)
		e.batches[key] = next
	}
	for job := range old.Rows {
		e.updateJob(job, func(keys *executionKeys) { keys.rows.Delete(key) })
	}
	for job, rows := range next.Rows {
		e.updateJob(job, func(keys *executionKeys) { keys.rows.Put(key, rows) })
	}
	if len(old.Corrupt)+len(next.Corrupt) > 0 {
		e.corrupt = nil
		for _, stored := range e.batches {
			e.corrupt = append(e.corrupt, stored.Corrupt...)
		}
		for _, keys := range e.jobs {
			keys.snapshot = nil
		}
	}
}

func setKey(keys map[string]*mvccpb.KeyValue, name string, event *clientv3.Event) {
	if etcdkv.IsDelete(event) {
		delete(keys, name)
	} else {
		keys[name] = event.Kv
	}
}

func (e *ExecutionCache) applyEvent(event *clientv3.Event) {
	job, rest, _ := strings.Cut(string(event.Kv.Key[len(e.reg.Prefixes.Execution):]), "/")
	dir, name, _ := strings.Cut(rest, "/")
	switch dir {
	case "items":
		e.updateJob(job, func(keys *executionKeys) { setKey(keys.items, name, event) })
	case "runs":
		e.updateJob(job, func(keys *executionKeys) { keys.setPage(name, event, e.resultLimit(job)) })
	default:
		if slices.ContainsFunc(e.extraKeys, func(prefix string) bool { return strings.HasPrefix(rest, prefix) }) {
			e.updateJob(job, func(keys *executionKeys) { keys.setExtra(rest, event) })
		}
	}
}

func (k *executionKeys) setExtra(name string, event *clientv3.Event) {
	if etcdkv.IsDelete(event) {
		k.extras.Delete(name)
	} else {
		k.extras.Put(name, event.Kv)
	}
}

func (k *executionKeys) setPage(name string, event *clientv3.Event, resultLimit int64) {
	i, found := slices.BinarySearchFunc(k.pages, name, func(p cachedPage, name string) int { return strings.Compare(p.name, name) })
	if found {
		k.results -= k.pages[i].results
		k.pages = slices.Delete(k.pages, i, i+1)
	}
	if metadata, ok := record.ParsePageName(name); ok && !etcdkv.IsDelete(event) {
		k.pages = slices.Insert(k.pages, i, cachedPage{strings.Clone(name), metadata.Results, event.Kv})
		k.results += metadata.Results
	}
	for len(k.pages) > 1 && k.results-k.pages[0].results >= resultLimit {
		k.results, k.truncated = k.results-k.pages[0].results, true
		k.pages = slices.Delete(k.pages, 0, 1)
	}
}

// Execution is an immutable snapshot of one job in an ExecutionCache.
type Execution struct {
	// Truncated is set if etcd may have older pages.
	Truncated bool
	// Extras has the keys that the extraKeys of NewExecutionCache select, in no order.
	Extras  []*mvccpb.KeyValue
	items   []*mvccpb.KeyValue
	batches itemstore.Batches
	pages   []*mvccpb.KeyValue // oldest first
}

var emptyExecution = &Execution{}

// Job returns a job's snapshot. It returns the same pointer until the job changes.
func (e *ExecutionCache) Job(name string) *Execution {
	e.mu.Lock()
	defer e.mu.Unlock()
	keys := e.jobs[name]
	if keys == nil {
		return emptyExecution
	}
	if keys.snapshot == nil {
		keys.snapshot = &Execution{Truncated: keys.truncated, items: slices.Collect(maps.Values(keys.items))}
		keys.snapshot.batches = itemstore.Batches{Rows: map[string][]itemstore.Row{}, Corrupt: e.corrupt}
		for _, rows := range keys.rows.All {
			keys.snapshot.batches.Rows[name] = append(keys.snapshot.batches.Rows[name], rows...)
		}
		for _, kv := range keys.extras.All {
			keys.snapshot.Extras = append(keys.snapshot.Extras, kv)
		}
		for _, page := range keys.pages {
			keys.snapshot.pages = append(keys.snapshot.pages, page.kv)
		}
	}
	return keys.snapshot
}

// DecodeItems is itemstore.Read on a snapshot, for all items of the job's running count.
func DecodeItems(reg *registry.Registry, job *registry.Job, e *Execution, servers *registry.Servers) map[int]*itemstore.Item {
	query := itemstore.Query{Job: job.Name, Count: job.Active.Counts[0]}
	progressPrefix := []byte(reg.ItemsKey(job.Name, query.Count.Epoch) + itemstore.ProgressDir)
	var own, progress []*mvccpb.KeyValue
	for _, kv := range e.items {
		if bytes.HasPrefix(kv.Key, progressPrefix) {
			progress = append(progress, kv)
		} else {
			own = append(own, kv)
		}
	}
	items := itemstore.Merge(reg, query, [][]*mvccpb.KeyValue{own, progress}, e.batches)
	for _, it := range items {
		holder := servers.Instance(it.Holder)
		it.Alive = holder != nil && holder.Lease == it.Lease
	}
	return items
}

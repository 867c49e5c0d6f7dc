package registry

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/background"
	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/wake"
)

// probeInterval is how often a cache reads etcd's revision.
const probeInterval = 2 * time.Second

// The cache watches two ranges. execution/ sorts between them, and has too many writes for every instance to watch.
const (
	configKeys = iota
	serverKeys // requests/ and servers/
)

// Cache is a watch cache of a namespace's config, requests and servers. The values that it returns are immutable. It
// is safe for concurrent use.
type Cache struct {
	reg     *Registry
	restart wake.Signal

	mu          sync.Mutex
	revs        [2]int64
	jobs        map[string]*Job
	members     members
	servers     *Servers // nil after members has changed
	subscribers map[*Subscription]struct{}
	changed     chan struct{} // closed and replaced at each change
	maxRev      int64         // the highest revision that etcd has reported
	lastContact time.Time
	// Reads and watches can fail independently.
	probeErr, watchErr error
}

// NewCache returns an empty cache; Run fills it.
func (r *Registry) NewCache() *Cache {
	return &Cache{
		reg: r, restart: wake.New(), changed: make(chan struct{}),
		jobs: map[string]*Job{}, members: newMembers(), subscribers: map[*Subscription]struct{}{},
	}
}

func (c *Cache) ranges() []etcdkv.Range {
	return []etcdkv.Range{etcdkv.Prefix(c.reg.Prefixes.Config), etcdkv.Between(c.reg.Prefixes.Requests, etcdkv.PrefixEnd(c.reg.Prefixes.Servers))}
}

// Run updates the cache until ctx ends. If etcd's revision decreases, it calls onRestore, which may be nil, and
// lists all keys again.
func (c *Cache) Run(ctx context.Context, onRestore func()) {
	detectRestore := func(rev, knownRev int64) bool {
		if rev >= knownRev {
			return false
		}
		c.mu.Lock()
		c.maxRev = rev
		c.mu.Unlock()
		if onRestore != nil {
			onRestore()
		}
		return true
	}
	stopProbing := background.Start(ctx, func(ctx context.Context) {
		for backoff.Sleep(ctx, c.reg.KV.ScaleInterval(probeInterval)) {
			if rev, knownRev, err := c.probe(ctx); err == nil && detectRestore(rev, knownRev) {
				c.Resync()
			}
		}
	})
	var knownRev int64 // maxRev before the list request
	watcher := etcdkv.ListWatcher{Client: c.reg.KV, Ranges: c.ranges(), Restart: c.restart, FastHealthCheck: true}
	watcher.OnError = func(err error) {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.watchErr, knownRev = err, c.maxRev
	}
	watcher.Apply = func(u etcdkv.Update) bool {
		if u.IsSnapshot && u.RangeIndex == configKeys {
			detectRestore(u.Rev, knownRev)
		}
		return c.apply(u)
	}
	stopErr := watcher.Run(ctx) // only ctx ends it
	stopProbing()
	watcher.OnError(stopErr) // a stopped cache must report that it is stale
}

// probe makes a linearizable read. A watch cannot distinguish an idle etcd from one that was restored or has no
// quorum. knownRev is maxRev before the read.
func (c *Cache) probe(ctx context.Context) (rev, knownRev int64, err error) {
	c.mu.Lock()
	knownRev = c.maxRev
	c.mu.Unlock()
	_, rev, err = c.reg.KV.Read(ctx, etcdkv.Key(c.reg.Prefixes.Namespace))
	if ctx.Err() != nil {
		return 0, 0, ctx.Err()
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.probeErr = err; err == nil {
		c.lastContact, c.maxRev = time.Now(), max(c.maxRev, rev)
	}
	return rev, knownRev, err
}

// LastContact returns the time of etcd's last response to the cache, and an error if the cache may be stale.
func (c *Cache) LastContact() (time.Time, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.lastContact, cmp.Or(c.probeErr, c.watchErr)
}

// Resync restarts the list-watch on a new stream. Call it when the cache is found to be stale.
func (c *Cache) Resync() {
	c.restart.Send()
}

// Wait blocks until the cache is loaded and cond holds. It evaluates cond after each change.
func (c *Cache) Wait(ctx context.Context, cond func() bool) error {
	for {
		c.mu.Lock()
		changed, loaded := c.changed, c.revs[serverKeys] != 0
		c.mu.Unlock()
		if loaded && cond() {
			return nil
		}
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-changed:
		}
	}
}

// AwaitConfig waits until the cache has the caller's write to config/ at rev.
func (c *Cache) AwaitConfig(ctx context.Context, rev int64) { c.awaitRevision(ctx, configKeys, rev) }

// AwaitServers waits until the cache has the caller's write to servers/ or requests/ at rev.
func (c *Cache) AwaitServers(ctx context.Context, rev int64) { c.awaitRevision(ctx, serverKeys, rev) }

// awaitRevision resyncs the cache if rev does not arrive within callTimeout, since the watch is then stale.
func (c *Cache) awaitRevision(ctx context.Context, rangeIndex int, rev int64) {
	timeoutCtx, cancel := context.WithTimeout(ctx, etcdkv.CallTimeout)
	defer cancel()
	err := c.Wait(timeoutCtx, func() bool {
		c.mu.Lock()
		defer c.mu.Unlock()
		return c.revs[rangeIndex] >= rev
	})
	if err != nil && ctx.Err() == nil {
		c.Resync()
	}
}

// ConfigRev returns the revision up to which the cache has config/.
func (c *Cache) ConfigRev() int64 {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.revs[configKeys]
}

// Job returns the job's cached state, which is empty for an unknown name, and the revision of the cached requests.
func (c *Cache) Job(name string) (job *Job, requestsRev int64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if job = c.jobs[name]; job == nil {
		job = &Job{Name: name}
	}
	return job, c.revs[serverKeys]
}

// Jobs returns every job that has a key, sorted by name.
func (c *Cache) Jobs() []*Job {
	c.mu.Lock()
	jobs := slices.Collect(maps.Values(c.jobs))
	c.mu.Unlock()
	slices.SortFunc(jobs, func(a, b *Job) int { return strings.Compare(a.Name, b.Name) })
	return jobs
}

// Servers returns the live instances.
func (c *Cache) Servers() *Servers {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.servers == nil {
		c.servers = c.members.snapshot(c.revs[serverKeys])
		c.servers.pollScale = c.reg.KV.PollScale
	}
	return c.servers
}

func (c *Cache) apply(u etcdkv.Update) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	changes := Changes{Jobs: map[string]struct{}{}}
	edits := map[string]*Job{}
	edit := func(name string) *Job {
		if edits[name] == nil {
			edits[name] = c.jobs[name].clone(name, u.RangeIndex)
		}
		return edits[name]
	}
	if u.IsSnapshot {
		for name := range c.jobs {
			edit(name).clear(u.RangeIndex)
		}
		if u.RangeIndex == serverKeys {
			c.members, changes.Members, changes.Releases, changes.Clocks = newMembers(), true, true, true
		}
		c.lastContact, c.probeErr, c.watchErr = time.Now(), nil, nil
	}
	for _, event := range u.Events {
		c.applyEvent(event, u.IsSnapshot, edit, &changes)
	}
	for name, job := range edits {
		changes.Jobs[name] = struct{}{}
		if c.jobs[name] = job; !job.finishUpdate(u.RangeIndex) {
			delete(c.jobs, name)
		}
	}
	c.revs[u.RangeIndex], c.maxRev = u.Rev, max(c.maxRev, u.Rev)
	if changes.ChangesServers() {
		c.servers = nil
	}
	for s := range c.subscribers {
		s.add(changes)
	}
	close(c.changed)
	c.changed = make(chan struct{})
	return true
}

func (c *Cache) applyEvent(event *clientv3.Event, fromSnapshot bool, edit func(string) *Job, changes *Changes) {
	top, rest, _ := strings.Cut(string(event.Kv.Key[len(c.reg.Prefixes.Namespace):]), "/")
	first, rest, _ := strings.Cut(rest, "/")
	switch {
	case top == "config":
		edit(first).setConfig(rest, event)
	case top == "requests":
		edit(first).setRequest(rest, event)
	case top == "servers" && first == "sharding":
		edit(rest).setAssignment(event)
	case top == "servers":
		c.members.set(first, rest, event, fromSnapshot, changes)
	}
}

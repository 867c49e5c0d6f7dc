package console

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/status"
	"github.com/shardjob/shardjob/internal/workflowstore"
	"github.com/shardjob/shardjob/registry"
	"github.com/shardjob/shardjob/registry/ledger"
)

const (
	refreshInterval     = 250 * time.Millisecond
	storagePollInterval = 5 * time.Second
	// contactTimeout is three health check intervals of the cache.
	contactTimeout = 6 * time.Second

	// A view caches maxCachedFires of a job, limited to maxCachedResults but at least minCachedFires.
	maxCachedFires, minCachedFires, maxCachedResults = 40, 3, 30_000
	// precomputeMinShards is the count from which aggregating a job's fires is too slow for a request.
	precomputeMinShards = 50
)

// view is the watch cache of one namespace, which all its viewers share.
type view struct {
	ctx      context.Context
	stop     context.CancelFunc
	client   *admin.Client
	reg      *registry.Registry
	lastUsed time.Time // guarded by Console.mu

	cache      *registry.Cache
	executions *ledger.ExecutionCache
	keys       *status.KeyCache
	audit      *registry.AuditCache
	members    *memberMonitor
	loaded     chan struct{}
	snapshot   atomic.Pointer[snapshot]
	storage    atomic.Pointer[storageReading]
	// timerReadings is by queue, and never nil.
	timerReadings atomic.Pointer[map[string]timerReading]

	reads      chan func()
	history    historyCache
	workflows  readCache[admin.WorkflowRun]
	backfills  readCache[[]admin.DownstreamBackfill]
	fanOuts    readCache[[]fanOut]
	timerLists readCache[[]admin.Timer]
	loads      readCache[map[string]map[int]float64]
}

// snapshot is the immutable state of a namespace at one time.
type snapshot struct {
	jobs      []*job // by problem severity, then by name
	byName    map[string]*job
	instances []instance
	disabled  []string
	leader    string
	etcdFull  bool
	relations *relationIndex
	pauses    map[string]cachedPause
	silences  []admin.Silence
	// These read the view's caches at their first call.
	getDepartures func() []admin.Departure
	getPools      func() []admin.Pool
}

type storageReading struct {
	etcdkv.StorageStatus
	err error
}

func newView(ctx context.Context, client *admin.Client, members *memberMonitor) *view {
	reader := (*status.Reader)(client)
	reg := reader.Registry()
	cache := reg.NewCache()
	v := &view{reg: reg, cache: cache, keys: status.NewKeyCache(reg), audit: reg.NewAuditCache(), members: members}
	v.loaded, v.reads = make(chan struct{}), make(chan func(), maxCachedReads)
	v.ctx, v.stop = context.WithCancel(ctx)
	v.timerReadings.Store(&map[string]timerReading{})
	v.executions = ledger.NewExecutionCache(reg, func(name string) int64 {
		stored, _ := v.cache.Job(name)
		if stored.Active == nil {
			return maxCachedResults
		}
		shards := int64(stored.Active.Counts[0].Shards)
		return max(min(maxCachedFires*shards, maxCachedResults), minCachedFires*shards)
	}, workflowstore.CachedKeys...)
	v.client = (*admin.Client)(reader.WithCaches(cache, v.executions).WithConsoleCaches(status.ConsoleCaches{
		Keys: v.keys, Audit: v.audit, GetSnapshot: func(job string) *status.Snapshot { return v.snapshot.Load().lookupCached(job) },
	}))
	return v
}

func (v *view) run() {
	var goroutines sync.WaitGroup
	defer goroutines.Wait()
	goroutines.Go(func() { v.cache.Run(v.ctx, v.resync) })
	goroutines.Go(func() { v.keys.Run(v.ctx) })
	goroutines.Go(func() { v.audit.Run(v.ctx) })
	goroutines.Go(v.pollStorageStatus)
	goroutines.Go(v.pollTimerCounts)
	goroutines.Go(v.serveReads)
	if v.cache.Wait(v.ctx, func() bool { return true }) != nil {
		return
	}
	goroutines.Go(func() { v.executions.Run(v.ctx) }) // it reads shard counts from the cache
	changes := v.cache.Subscribe()
	defer changes.Close()
	// The delay grows with the work, so that a huge namespace takes a fifth of a core at most.
	for delay := time.Duration(0); backoff.Sleep(v.ctx, delay); {
		startTime := time.Now()
		// The snapshot is frozen while etcd is unreachable, or every job would appear overdue.
		if !v.getConnectionStatus().Connected {
			v.members.requested.Send()
		} else if isLoaded, _ := v.getCacheState(); isLoaded {
			changed := changes.Take()
			if v.snapshot.Swap(v.buildSnapshot(changed.Members || changed.Declarations)) == nil {
				close(v.loaded)
			}
		}
		delay = max(refreshInterval, 4*time.Since(startTime))
	}
}

// resync is called once the config cache has detected a restore of etcd.
func (v *view) resync() {
	v.executions.Resync()
	v.keys.Resync()
	v.audit.Resync()
}

// getCacheState reports whether the caches other than the config cache are loaded, and why one may be stale.
func (v *view) getCacheState() (isLoaded bool, err error) {
	hasExecutions, executionsErr := v.executions.State()
	hasKeys, keysErr := v.keys.State()
	hasAudit, auditErr := v.audit.State()
	return hasExecutions && hasKeys && hasAudit, cmp.Or(executionsErr, keysErr, auditErr)
}

func (v *view) pollStorageStatus() {
	for more := true; more; more = backoff.Sleep(v.ctx, storagePollInterval) {
		space, err := v.reg.KV.GetStorageStatus(v.ctx)
		v.storage.Store(&storageReading{space, err})
	}
}

// buildSnapshot rebuilds only the jobs that have changed, unless the instances or etcd's alarm have.
func (v *view) buildSnapshot(membersChanged bool) *snapshot {
	old, now, servers := cmp.Or(v.snapshot.Load(), &snapshot{}), time.Now(), new(*v.cache.Servers())
	space := v.storage.Load()
	servers.EtcdFull = space != nil && space.Full()
	membersChanged = membersChanged || servers.EtcdFull != old.etcdFull
	next := &snapshot{byName: make(map[string]*job, len(old.jobs)), disabled: servers.Disabled, leader: v.executions.Leader(), etcdFull: servers.EtcdFull}
	jobs := v.cache.Jobs()
	next.pauses = v.readPauses(jobs, old.pauses)
	for _, stored := range jobs {
		if stored.Rev == 0 {
			continue
		}
		j, execution, timers := old.byName[stored.Name], v.executions.Job(stored.Name), v.getTimerReading(stored.Name)
		isPauseChanged := old.pauses[stored.Name] != next.pauses[stored.Name]
		if j == nil || membersChanged || j.cached.Job != stored || j.execution != execution || j.timers != timers || isPauseChanged || !now.Before(j.Expires) {
			cached := status.NewCachedSnapshot(v.reg, stored, servers, execution, next.pauses[stored.Name].Reason, now)
			cached.PauseScope = next.pauses[stored.Name].Scope
			j = newJob(v.newJobSnapshot(cached, execution), timers)
			if j.Count >= precomputeMinShards {
				j.Recent() // memoized for the requests
			}
		}
		next.jobs, next.byName[j.Name] = append(next.jobs, j), j
	}
	next.checkDeadlines(now)
	next.relations = updateRelations(old.relations, next.jobs)
	slices.SortStableFunc(next.jobs, func(a, b *job) int { return a.severityRank - b.severityRank })
	next.instances, next.silences = v.describeInstances(next), v.listSilences(now)
	// The client serves these from the caches, so it returns no error.
	next.getDepartures = sync.OnceValue(func() []admin.Departure { list, _ := v.client.Departures(v.ctx); return list })
	next.getPools = sync.OnceValue(func() []admin.Pool { list, _ := v.client.Pools(v.ctx); return list })
	return next
}

// cachedPause is the pause of a job as of one state of its config.
type cachedPause struct {
	registry.Pause
	job *registry.Job
}

// readPauses returns the pause of each paused job, by name. It reads only those of the jobs that have changed since
// old. After an error it omits them, so that the next snapshot reads them again.
func (v *view) readPauses(jobs []*registry.Job, old map[string]cachedPause) map[string]cachedPause {
	pauses := map[string]cachedPause{}
	var changed []*registry.Job
	for _, job := range jobs {
		if pause := old[job.Name]; pause.job == job {
			pauses[job.Name] = pause
		} else if job.Active != nil && job.Active.Paused {
			changed = append(changed, job)
		}
	}
	if found, err := v.reg.ReadPauses(v.ctx, changed...); err == nil {
		for _, job := range changed {
			pauses[job.Name] = cachedPause{found[job.Name], job}
		}
	}
	return pauses
}

// connectionStatus tells whether a page's data is current.
type connectionStatus struct {
	Connected bool      `json:"connected"`
	AsOf      time.Time `json:"as_of,omitzero"` // the time of etcd's last response
	Error     string    `json:"error,omitzero"`
	// NoQuorum is set if members of etcd respond, and have no leader.
	NoQuorum bool `json:"no_quorum,omitzero"`
}

// Heading names the outage.
func (s connectionStatus) Heading() string {
	if s.NoQuorum {
		return "etcd has no quorum."
	}
	return "etcd is unreachable."
}

func (v *view) getConnectionStatus() connectionStatus {
	at, err := v.cache.LastContact()
	if members := v.members.reading.Load(); members.NoQuorum && members.Time.After(at) {
		return connectionStatus{AsOf: at.UTC(), Error: members.describeMissingQuorum(), NoQuorum: true}
	}
	_, cacheErr := v.getCacheState()
	if err = cmp.Or(err, cacheErr); err == nil && time.Since(at) > v.reg.KV.ScaleInterval(contactTimeout) {
		err = fmt.Errorf("no response from etcd within %v", contactTimeout)
	}
	if err != nil {
		return connectionStatus{AsOf: at.UTC(), Error: err.Error()}
	}
	return connectionStatus{Connected: true, AsOf: at.UTC()}
}

// waitForSnapshot returns the snapshot, or nil if the first one takes too long or etcd is unavailable.
func (v *view) waitForSnapshot(ctx context.Context) *snapshot {
	if !v.members.reading.Load().isUnavailable {
		select {
		case <-v.loaded:
		case <-ctx.Done():
		case <-time.After(2 * time.Second):
		}
	}
	return v.snapshot.Load()
}

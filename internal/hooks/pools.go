package hooks

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"sync"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/shardjob/shardjob/election"
	"github.com/shardjob/shardjob/internal/background"
	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/engine"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/wake"
	"github.com/shardjob/shardjob/registry"
)

// Pools is an instance's clients of the semaphores of the pools and of Job.MaxConcurrent. Its controller keeps their
// limits current.
type Pools struct {
	instance *engine.Instance

	mu         sync.Mutex
	session    *registry.Session
	sizes      map[string]int // nil until the session has read them
	semaphores map[string]*etcdkv.Semaphore
	// jobSemaphores has an entry for each job that has needed a permit of its own in this session.
	jobSemaphores map[string]*etcdkv.Semaphore
}

// AttachPools returns the instance's Pools, and starts its controller on the first call.
func AttachPools(in *engine.Instance) *Pools {
	pools, _ := engine.Attach(in.Host, &Pools{instance: in}) // Init cannot fail
	return pools
}

// Init implements engine.Extension.
func (p *Pools) Init(host *engine.Host) error {
	host.RegisterController(p)
	return nil
}

func (p *Pools) enqueueForPool(a *engine.Attempt, pool string) *etcdkv.Waiter {
	leaseCtx := a.LeaseContext()
	p.mu.Lock()
	defer p.mu.Unlock()
	if leaseCtx.Err() != nil { // the attempt is cancelled, and must not replace the state of a later session
		return a.Session.PoolPermits(leaseCtx, pool, nil).Enqueue(0)
	}
	p.selectSession(a.Session)
	if p.semaphores[pool] == nil {
		p.semaphores[pool] = a.Session.PoolPermits(leaseCtx, pool, func(err error) { p.instance.ReportError("pool "+pool, err) })
		p.applySize(pool)
	}
	return p.semaphores[pool].Enqueue(getPriority(a))
}

func (p *Pools) enqueueForJob(a *engine.Attempt) *etcdkv.Waiter {
	leaseCtx, job := a.LeaseContext(), a.Job
	p.mu.Lock()
	defer p.mu.Unlock()
	if leaseCtx.Err() != nil { // as in enqueueForPool
		return a.Session.Permits(leaseCtx, job, nil).Enqueue(0)
	}
	p.selectSession(a.Session)
	if p.jobSemaphores[job] == nil {
		p.jobSemaphores[job] = a.Session.Permits(leaseCtx, job, func(err error) { p.instance.ReportError("MaxConcurrent of job "+job, err) })
		p.jobSemaphores[job].SetLimit(a.Active.MaxConcurrent)
	}
	p.applyJobLimit(p.instance.Host.Env().Cache, job)
	return p.jobSemaphores[job].Enqueue(getPriority(a))
}

// applyJobLimit sets the limit of a job's semaphore from cache, since an attempt's settings are those of its start.
// The caller holds mu.
func (p *Pools) applyJobLimit(cache *registry.Cache, name string) {
	if semaphore := p.jobSemaphores[name]; semaphore != nil {
		if job, _ := cache.Job(name); job.Active != nil {
			semaphore.SetLimit(cmp.Or(job.Active.MaxConcurrent, math.MaxInt32))
		}
	}
}

func (p *Pools) updateJobLimits(cache *registry.Cache, changes registry.Changes) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for name := range changes.Jobs {
		p.applyJobLimit(cache, name)
	}
}

// selectSession drops the state of an earlier session. The caller holds mu.
func (p *Pools) selectSession(session *registry.Session) {
	if p.session != session {
		p.session, p.sizes, p.semaphores = session, nil, map[string]*etcdkv.Semaphore{}
		p.jobSemaphores = map[string]*etcdkv.Semaphore{}
	}
}

// applySize sets the limit of a pool's semaphore. During a deploy, a run can wait for a pool that no instance
// declares any more; it then gets the smallest size. The caller holds mu.
func (p *Pools) applySize(pool string) {
	if p.sizes != nil {
		p.semaphores[pool].SetLimit(max(p.sizes[pool], 1))
	}
}

func (p *Pools) setSizes(session *registry.Session, settings map[string]*registry.PoolSettings) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.selectSession(session)
	p.sizes = map[string]int{}
	for name, pool := range settings {
		p.sizes[name] = pool.GetSize()
	}
	for name := range p.semaphores {
		p.applySize(name)
	}
}

// Run implements election.Controller. It follows the operators' keys and the instances' declarations.
func (p *Pools) Run(ctx context.Context, env election.Env) {
	reg := env.Session.Registry()
	keys := poolKeyCache{changed: wake.New()}
	defer background.Start(ctx, func(ctx context.Context) { keys.run(ctx, reg, env.NewReporter("watching the sizes of pools")) })()
	subscription := env.Cache.Subscribe()
	defer subscription.Close()
	reportWrite := env.NewReporter("storing the sizes of pools")
	var refusals error
	var retryBackoff backoff.Backoff
	for {
		select {
		case <-ctx.Done():
			return
		case <-keys.changed:
		case <-subscription.C:
			changes := subscription.Take()
			p.updateJobLimits(env.Cache, changes)
			if !changes.Members {
				continue
			}
		}
		kvs, isLoaded := keys.list()
		if !isLoaded {
			continue
		}
		settings := reg.MergePools(env.Cache.Servers(), kvs)
		p.setSizes(env.Session, settings)
		previous := refusals
		if refusals = joinRefusals(settings); refusals != nil && (previous == nil || previous.Error() != refusals.Error()) {
			env.Log.Warn("refusing an edit of a pool", "error", refusals)
		}
		err := reg.StoreValidPoolSizes(ctx, settings)
		if ctx.Err() == nil {
			reportWrite(err)
		}
		if err != nil && retryBackoff.Wait(ctx) {
			keys.changed.Send()
		}
	}
}

func joinRefusals(settings map[string]*registry.PoolSettings) error {
	var errs []error
	for _, name := range slices.Sorted(maps.Keys(settings)) {
		for _, refusal := range settings[name].Refused {
			errs = append(errs, fmt.Errorf("pools/%s/%s is %q: %s", record.TruncateText(name, record.MaxName), refusal.Key, refusal.Value, refusal.Reason))
		}
	}
	return errors.Join(errs...)
}

// poolKeyCache is a watch cache of the keys under pools/.
type poolKeyCache struct {
	changed wake.Signal
	mu      sync.Mutex
	kvs     map[string]*mvccpb.KeyValue // nil until it is loaded
}

func (c *poolKeyCache) run(ctx context.Context, reg *registry.Registry, report func(error)) {
	watcher := etcdkv.ListWatcher{Client: reg.KV, Ranges: []etcdkv.Range{etcdkv.Prefix(reg.PoolsKey())}, OnError: report}
	watcher.Apply = func(update etcdkv.Update) bool {
		report(nil)
		c.mu.Lock()
		defer c.mu.Unlock()
		if update.IsSnapshot {
			c.kvs = map[string]*mvccpb.KeyValue{}
		}
		for _, event := range update.Events {
			if c.kvs[string(event.Kv.Key)] = event.Kv; etcdkv.IsDelete(event) {
				delete(c.kvs, string(event.Kv.Key))
			}
		}
		c.changed.Send()
		return true
	}
	_ = watcher.Run(ctx) // only ctx ends it
}

func (c *poolKeyCache) list() (kvs []*mvccpb.KeyValue, isLoaded bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Collect(maps.Values(c.kvs)), c.kvs != nil
}

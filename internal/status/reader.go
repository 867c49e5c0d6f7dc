// Package status is the read model of a namespace, which admin, console and alert share.
package status

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
	"github.com/shardjob/shardjob/registry/itemstore"
	"github.com/shardjob/shardjob/registry/ledger"
	"github.com/shardjob/shardjob/sharding"
)

// Reader reads one namespace. It is safe for concurrent use.
//
// It is the underlying type of admin.Client, so the packages of this module convert between the two, as in
// (*status.Reader)(client).Registry(). Its fields must stay unexported, or they would be part of admin's API.
type Reader struct {
	reg *registry.Registry

	cache      *registry.Cache // see WithCaches
	executions *ledger.ExecutionCache
	console    *ConsoleCaches // see WithConsoleCaches
	pinned     *Snapshot      // see Snapshot.Reader
}

// NewReader returns a reader that reads reg from etcd on each call.
func NewReader(reg *registry.Registry) *Reader { return &Reader{reg: reg} }

// WithCaches returns a reader that serves ReadJobs and ReadInstances from running watch caches.
func (r *Reader) WithCaches(cache *registry.Cache, executions *ledger.ExecutionCache) *Reader {
	return &Reader{reg: r.reg, cache: cache, executions: executions}
}

// Registry returns the namespace's storage.
func (r *Reader) Registry() *registry.Registry { return r.reg }

// ReadJobs reads the named jobs and the instances. A missing job has Rev 0.
func (r *Reader) ReadJobs(ctx context.Context, names []string) (map[string]*registry.Job, *registry.Servers, error) {
	const maxSingleJobReads = 8 // above this count, one range read of all jobs is cheaper
	cache, filter := r.cache, names
	if len(names) > maxSingleJobReads {
		filter = nil
	}
	if cache == nil {
		var err error
		if cache, err = r.reg.Snapshot(ctx, filter...); err != nil {
			return nil, nil, err
		}
	}
	jobs := make(map[string]*registry.Job, len(names))
	for _, name := range names {
		jobs[name], _ = cache.Job(name)
	}
	return jobs, cache.Servers(), nil
}

// ReadJob reads one job and the instances.
func (r *Reader) ReadJob(ctx context.Context, name string) (*registry.Job, *registry.Servers, error) {
	if r.isPinnedTo(name) {
		return r.pinned.Job, r.pinned.Servers, nil
	}
	if record.CheckName(name) != nil {
		return nil, nil, WrapJobError(name, registry.ErrNoJob)
	}
	cache, err := r.reg.Snapshot(ctx, name)
	if err != nil {
		return nil, nil, err
	}
	job, _ := cache.Job(name)
	if job.Rev == 0 {
		return nil, nil, WrapJobError(name, registry.ErrNoJob)
	}
	return job, cache.Servers(), nil
}

// ReadActiveJob is ReadJob, but fails if the job has no active config.
func (r *Reader) ReadActiveJob(ctx context.Context, name string) (*registry.Job, *registry.Servers, error) {
	job, servers, err := r.ReadJob(ctx, name)
	if err == nil {
		err = checkActive(job)
	}
	return job, servers, err
}

// ReadInstances returns a cache that has the instances and the assignments, and the leader's id.
func (r *Reader) ReadInstances(ctx context.Context) (cache *registry.Cache, leader string, err error) {
	if r.cache != nil {
		return r.cache, r.executions.Leader(), nil
	}
	if cache, err = r.reg.ServersSnapshot(ctx); err == nil {
		leader, err = r.reg.Leader(ctx)
	}
	return cache, leader, err
}

// ReadEtcdAlarm sets servers.EtcdFull. It stays false if etcd's status cannot be read, which can need the role root.
func (r *Reader) ReadEtcdAlarm(ctx context.Context, servers *registry.Servers) {
	storage, err := r.reg.KV.GetStorageStatus(ctx)
	servers.EtcdFull = err == nil && storage.Full()
}

// ReadSnapshot reads a job with its items, the instances and etcd's alarm.
func (r *Reader) ReadSnapshot(ctx context.Context, name string) (*Snapshot, error) {
	if r.isPinnedTo(name) {
		return r.pinned, nil
	}
	job, servers, err := r.ReadJob(ctx, name)
	if err != nil {
		return nil, err
	}
	var items map[int]*itemstore.Item
	var rev int64
	if job.Active != nil {
		if items, rev, err = r.ReadItems(ctx, job); err != nil {
			return nil, err
		}
	}
	now := time.Now()
	r.ReadEtcdAlarm(ctx, servers)
	snapshot := NewSnapshot(r.reg, job, servers, items, now)
	snapshot.rev = rev
	pause, err := r.ReadPause(ctx, job)
	if err != nil {
		return nil, err
	}
	snapshot.PauseReason, snapshot.PauseScope = pause.Reason, pause.Scope
	return snapshot, nil
}

// ReadPause returns the pause of job. A snapshot's reader sets only its Reason and Scope.
func (r *Reader) ReadPause(ctx context.Context, job *registry.Job) (registry.Pause, error) {
	if r.isPinnedTo(job.Name) {
		return registry.Pause{Reason: r.pinned.PauseReason, Scope: r.pinned.PauseScope}, nil
	}
	pauses, err := r.reg.ReadPauses(ctx, job)
	return pauses[job.Name], WrapJobError(job.Name, err)
}

// ReadSilences returns the namespace's silences. A snapshot's reader returns none.
func (r *Reader) ReadSilences(ctx context.Context) (registry.Silences, error) {
	if r.pinned != nil {
		return registry.Silences{}, nil
	}
	return r.reg.ReadSilences(ctx)
}

// ReadLoads returns the newest load of each item that has one, by job and by item. Of two samples of an item that is
// moving, it returns that of the assigned instance. A snapshot's reader returns none.
func (r *Reader) ReadLoads(ctx context.Context, jobs ...*registry.Job) (map[string]map[int]float64, error) {
	loads, byName := map[string]map[int]float64{}, map[string]*registry.Job{}
	for _, job := range jobs {
		if job.Active != nil && job.Active.Placement.Strategy == sharding.Load && job.Assignment != nil {
			loads[job.Name], byName[job.Name] = map[int]float64{}, job
		}
	}
	if len(loads) == 0 || r.pinned != nil {
		return nil, nil
	}
	samples, err := r.reg.ReadLoads(ctx)
	for instanceID, instanceSamples := range samples {
		for _, sample := range instanceSamples {
			job := byName[sample.Job]
			if job == nil || sample.Epoch != job.Active.Counts[0].Epoch || len(sample.Loads) != len(sample.Items) {
				continue
			}
			for i, item := range sample.Items {
				if _, hasLoad := loads[job.Name][item]; !hasLoad || job.Assignment.Items.Get(instanceID).Has(item) {
					loads[job.Name][item] = float64(sample.Loads[i])
				}
			}
		}
	}
	return loads, err
}

// ReadActiveSnapshot is ReadSnapshot, but fails if the job has no active config.
func (r *Reader) ReadActiveSnapshot(ctx context.Context, name string) (*Snapshot, error) {
	snapshot, err := r.ReadSnapshot(ctx, name)
	if err != nil {
		return nil, err
	}
	return snapshot, checkActive(snapshot.Job)
}

// ReadItems reads the items of job's current count, and returns them with etcd's revision.
func (r *Reader) ReadItems(ctx context.Context, job *registry.Job) (map[int]*itemstore.Item, int64, error) {
	items, rev, err := itemstore.Read(ctx, r.reg, itemstore.Query{Job: job.Name, Count: job.Active.Counts[0]})
	if err != nil {
		return nil, 0, WrapJobError(job.Name, err)
	}
	return items[0], rev, nil
}

func (r *Reader) isPinnedTo(name string) bool { return r.pinned != nil && r.pinned.Job.Name == name }

func checkActive(job *registry.Job) error {
	if job.Active != nil {
		return nil
	}
	notRegistered := fmt.Errorf("%w: it has keys, but no instance has registered it", registry.ErrNoJob)
	return WrapJobError(job.Name, cmp.Or(errors.Join(job.Unreadable()...), notRegistered))
}

// WrapJobError prefixes err with the job's name. It returns nil if err is nil.
func WrapJobError(name string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("job %q: %w", record.TruncateText(name, record.MaxName), err)
}

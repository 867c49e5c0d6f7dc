package engine

import (
	"context"
	"maps"
	"slices"
	"sync"

	"github.com/shardjob/shardjob/election"
	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/wake"
	"github.com/shardjob/shardjob/registry"
	"github.com/shardjob/shardjob/sharding"
)

// LoadTable collects the loads of an instance's items for sharding.Load. It is safe for concurrent use.
type LoadTable struct {
	signal wake.Signal // sent when a job is added

	mu     sync.Mutex
	jobs   map[string]*jobLoads
	window int64
}

type jobLoads struct {
	epoch       int64
	isReported  bool // the handler reports loads, so its durations are ignored
	isPublished bool // the last window's samples include the job
	items       map[int]*itemLoad
}

type itemLoad struct {
	sum, last float64 // of the values in the current window
	count     int
	mean      float64 // of the last window that had values
	window    int64
}

func newLoadTable() *LoadTable { return &LoadTable{signal: wake.New(), jobs: map[string]*jobLoads{}} }

// RecordLoad adds a value to the load of the attempt's item, if its job uses sharding.Load. The value is one that the
// handler reported, or else the seconds that the handler took.
func (a *Attempt) RecordLoad(value float64, isReported bool) {
	t := a.registration.Loads
	if t == nil {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	job := t.jobs[a.Job]
	if job == nil || job.epoch < a.Count.Epoch || isReported && !job.isReported {
		job = &jobLoads{epoch: a.Count.Epoch, isReported: isReported, items: map[int]*itemLoad{}}
		t.jobs[a.Job] = job
		t.signal.Send()
	}
	if job.epoch != a.Count.Epoch || job.isReported != isReported {
		return
	}
	load := job.items[a.Item]
	if load == nil {
		load = &itemLoad{}
		job.items[a.Item] = load
	}
	load.sum, load.last, load.count = load.sum+value, value, load.count+1
}

// closeWindow returns the newest sample of each item that is assigned to instanceID, and drops all others. It
// reports whether they differ from those of the last call.
func (t *LoadTable) closeWindow(cache *registry.Cache, instanceID string) (samples []record.JobLoads, isChanged bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.window++
	for name, job := range t.jobs {
		var assigned record.Items
		view, _ := cache.Job(name)
		if view.Active != nil && view.Assignment != nil && view.Assignment.Epoch == job.epoch {
			assigned = view.Assignment.Items.Get(instanceID)
		}
		itemCount := len(job.items)
		maps.DeleteFunc(job.items, func(index int, _ *itemLoad) bool { return !assigned.Has(index) })
		if isChanged = isChanged || len(job.items) < itemCount; len(job.items) == 0 {
			delete(t.jobs, name)
			continue
		}
		if view.Active.Placement.Strategy != sharding.Load {
			// A rolling deploy may yet store the strategy, and a continuous handler need not report again then.
			isChanged, job.isPublished = isChanged || job.isPublished, false
			continue
		}
		isChanged, job.isPublished = isChanged || !job.isPublished, true
		// A continuous handler's report is a gauge, which holds until the next.
		isGauge := view.Active.Modes().Continuous && !view.Active.Paused
		loads := record.JobLoads{Job: name, Epoch: job.epoch, Reported: job.isReported, Items: slices.Sorted(maps.Keys(job.items))}
		for _, index := range loads.Items {
			load := job.items[index]
			if load.count == 0 && isGauge {
				load.sum, load.count = load.last, 1
			}
			if load.count > 0 {
				*load, isChanged = itemLoad{last: load.last, mean: load.sum / float64(load.count), window: t.window}, true
			}
			loads.Loads, loads.Windows = append(loads.Loads, float32(load.mean)), append(loads.Windows, load.window)
		}
		samples = append(samples, loads)
	}
	return samples, isChanged
}

// publish stores the samples after each window in which they changed, until ctx ends. It blocks while there are none.
func (t *LoadTable) publish(ctx context.Context, env election.Env) {
	report := env.NewReporter("publishing the items' loads")
	var samples []record.JobLoads
	var err error
	for {
		t.mu.Lock()
		isEmpty := len(t.jobs) == 0
		t.mu.Unlock()
		if isEmpty && err == nil {
			select {
			case <-ctx.Done():
			case <-t.signal:
			}
		}
		itemCount := 0
		for _, job := range samples {
			itemCount += len(job.Items)
		}
		if !backoff.Sleep(ctx, record.GetLoadInterval(itemCount)) {
			return
		}
		var isChanged bool
		// The samples of an earlier session have expired with its lease, and itemCount is then zero.
		if samples, isChanged = t.closeWindow(env.Cache, env.Session.ID); isChanged || err != nil || itemCount == 0 && len(samples) > 0 {
			if err = env.Session.StoreLoads(ctx, samples); ctx.Err() == nil {
				report(err)
			}
		}
	}
}

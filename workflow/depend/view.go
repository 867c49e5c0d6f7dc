package depend

import (
	"context"
	"fmt"
	"sync"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/dependency"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/successes"
	"github.com/shardjob/shardjob/internal/wake"
	"github.com/shardjob/shardjob/internal/workflowstore"
	"github.com/shardjob/shardjob/registry"
	"github.com/shardjob/shardjob/registry/ledger"
)

// jobView is what the waits of one scheduler know about one job. It watches etcd only while a run waits, and keeps
// its state between waits.
type jobView struct {
	store        workflowstore.Store
	job          string
	results      *ledger.Results
	lookupActive func(job string) *record.Active

	resultsWatch, runsWatch sharedGoroutine

	readLock chan struct{} // guards pending
	pending  pendingSnapshot

	mu          sync.Mutex
	index       *successes.Index
	origin      registry.Origin
	rev         int64  // ledger revision that index includes
	loaded      bool   // index is current
	note        string // why the job cannot be read or cannot succeed
	subscribers map[wake.Signal]struct{}
}

func newJobView(store workflowstore.Store, job string, lookupActive func(string) *record.Active) *jobView {
	return &jobView{
		store: store, job: job, results: ledger.NewResults(store.Registry, job), lookupActive: lookupActive,
		readLock: make(chan struct{}, 1), subscribers: map[wake.Signal]struct{}{},
	}
}

// subscribe signals changed now, and on each change of the job's settings, requests or watched state.
func (v *jobView) subscribe(changed wake.Signal) (unsubscribe func()) {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.subscribers[changed] = struct{}{}
	changed.Send()
	return func() {
		v.mu.Lock()
		defer v.mu.Unlock()
		delete(v.subscribers, changed)
	}
}

// watchResults keeps the index current until release is called.
func (v *jobView) watchResults() (release func()) {
	return v.resultsWatch.acquire(func(ctx context.Context) {
		v.results.Follow(ctx, v.applyUpdate, func(err error) { v.updateAndNotify(func() { v.loaded, v.note = false, err.Error() }) })
		v.updateAndNotify(func() { v.loaded, v.note = false, "" })
	})
}

// watchRuns notifies the subscribers of each write to the runs of the job, which is a workflow, until release is called.
func (v *jobView) watchRuns() (release func()) {
	return v.runsWatch.acquire(func(ctx context.Context) {
		watcher := etcdkv.ListWatcher{
			Client: v.store.KV, Ranges: []etcdkv.Range{etcdkv.Prefix(v.store.ExecutionKey(v.job) + workflowstore.KeyPrefix)},
			Apply: func(etcdkv.Update) bool { v.notify(); return true },
		}
		stream := ctx
		for range backoff.Attempts(ctx) { // watchResults reports an unreachable etcd
			watchCtx, cancel := context.WithCancel(clientv3.WithRequireLeader(stream))
			if watches, err := watcher.OpenWatches(watchCtx, cancel); err == nil {
				v.notify()
				_ = watcher.DispatchEvents(watchCtx, watches, 0)
			}
			cancel()
			stream = etcdkv.WithNewStream(ctx)
		}
	})
}

func (v *jobView) notify() { v.updateAndNotify(func() {}) }

func (v *jobView) updateAndNotify(edit func()) {
	v.mu.Lock()
	defer v.mu.Unlock()
	edit()
	for changed := range v.subscribers {
		changed.Send()
	}
}

func (v *jobView) applyUpdate(update ledger.ResultUpdate) {
	v.updateAndNotify(func() {
		if v.origin, v.rev = update.Origin, update.Rev; update.Reset {
			schedule, err := successes.BuildTimeline(update.Origin.Active)
			if v.index = nil; err == nil {
				v.index = successes.NewIndex(schedule, update.Summary)
			}
		}
		switch v.loaded, v.note = v.index != nil, ""; {
		case v.index == nil:
			v.note = "its stored schedule cannot be read"
			return
		case update.Origin.Active == nil:
			v.note = "there is no such job"
		case update.Origin.Job == v.job && update.Origin.Active.Modes().HasSingleItemFires(): // the items of a step do share fires
			v.note = dependency.SingleItemReason
		}
		for _, page := range update.Pages {
			v.index.AddPage(page)
		}
	})
}

// queryResult is a jobView's evaluation of one single-job condition.
type queryResult struct {
	met, loaded bool
	note        string
}

func (v *jobView) queryWindow(first, last record.Time, all bool) queryResult {
	v.mu.Lock()
	defer v.mu.Unlock()
	met := v.loaded && v.note != dependency.SingleItemReason && (all && v.haveAllSucceeded(first, last) || !all && v.index.AnySucceeded(first, last))
	if v.loaded && !met && v.note == "" && v.index.LacksScheduledFire(first, last) {
		return queryResult{loaded: true, note: fmt.Sprintf("its schedule %q has no fire then", v.origin.Active.Cron)}
	}
	return queryResult{met, v.loaded, v.note}
}

// haveAllSucceeded applies the upstream schedule to a job with StartOn. The caller holds mu, and the view is loaded.
func (v *jobView) haveAllSucceeded(first, last record.Time) bool {
	if v.origin.Active != nil && v.origin.Active.StartOn() != "" {
		if schedule, err := successes.BuildTimeline(record.FindScheduleSource(v.origin.Active.StartOn(), v.lookupActive)); err == nil {
			return v.index.AllSucceededOn(schedule, first, last)
		}
	}
	return v.index.AllSucceeded(first, last)
}

// hasFailed reports whether fire has a result but no success or, with includeMissing, is known to have no success.
func (v *jobView) hasFailed(fire record.Time, includeMissing bool) bool {
	v.mu.Lock()
	defer v.mu.Unlock()
	return v.index != nil && (v.index.IsIncomplete(fire) || includeMissing && v.index.LacksSuccess(fire))
}

// getPosition returns the job whose schedule the view follows, and the revision of its index.
func (v *jobView) getPosition() (origin string, rev int64) {
	v.mu.Lock()
	defer v.mu.Unlock()
	return v.origin.Job, v.rev
}

package depend

import (
	"context"
	"runtime"
	"sync"
	"time"
	"weak"

	"github.com/shardjob/shardjob/election"
	"github.com/shardjob/shardjob/internal/controller/backfill"
	"github.com/shardjob/shardjob/internal/engine"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/workflowstore"
	"github.com/shardjob/shardjob/registry"
)

// extension is the state that all rules of one scheduler share.
type extension struct {
	host *engine.Host
	// waitStarts has the time at which each fire began to wait.
	waitStarts engine.ExpiringPrefix
	rules      ruleCache
	backfills  *backfill.Store

	mu            sync.Mutex
	openBackfills []*backfill.Backfill
	views         map[string]weak.Pointer[jobView]
}

// Init implements engine.Extension.
func (e *extension) Init(host *engine.Host) error {
	e.host, e.views = host, map[string]weak.Pointer[jobView]{}
	e.waitStarts = host.RegisterExpiringPrefix("waits/")
	host.RegisterJobCheck((&scheduleChecker{host: host, dependents: map[string]bool{}, startedJobs: map[string]bool{}}).checkJob)
	e.backfills = &backfill.Store{Registry: host.Registry, GetCache: func() *registry.Cache { return host.Env().Cache }}
	host.RegisterController(e)
	host.RegisterController(startController{e})
	host.RegisterController(backfill.Controller{Standby: true, Observe: e.setOpenBackfills})
	return nil
}

// Run implements election.Controller. It notifies the view of each job whose settings or requests change.
func (e *extension) Run(ctx context.Context, env election.Env) {
	env.Cache.Reconcile(ctx, func(error) {}, func(changes registry.Changes) (time.Duration, error) {
		e.mu.Lock()
		defer e.mu.Unlock()
		for job := range changes.Jobs {
			if view := e.views[job].Value(); view != nil {
				view.notify()
			}
		}
		return 0, nil
	})
}

// getView returns the view of job. A view is collected with the last rule or wait that references it.
func (e *extension) getView(job string) *jobView {
	e.mu.Lock()
	defer e.mu.Unlock()
	if view := e.views[job].Value(); view != nil {
		return view
	}
	view := newJobView(workflowstore.Store{Registry: e.host.Registry}, job, e.lookupActive)
	e.views[job] = weak.Make(view)
	// The cleanup must not keep the scheduler's jobs reachable, because they reference the view.
	runtime.AddCleanup(view, func(weakExtension weak.Pointer[extension]) {
		if e := weakExtension.Value(); e != nil {
			e.mu.Lock()
			defer e.mu.Unlock()
			if e.views[job].Value() == nil {
				delete(e.views, job)
			}
		}
	}, weak.Make(e))
	return view
}

// lookupActive returns a job's settings in the instance's config cache, or nil. name can be a former name.
func (e *extension) lookupActive(name string) *record.Active {
	return e.host.Env().Cache.ResolveJob(name).Active
}

// getRules returns the rules in the instance's config cache.
func (e *extension) getRules() *ruleIndex { return e.rules.getIndex(e.host.Env().Cache) }

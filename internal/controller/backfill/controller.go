package backfill

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/shardjob/shardjob/election"
	"github.com/shardjob/shardjob/internal/background"
	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/dependency"
	"github.com/shardjob/shardjob/internal/errorlog"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/wake"
	"github.com/shardjob/shardjob/registry"
)

// standbyInterval is how often a standby controller checks that the open backfills advance.
const standbyInterval = 5 * time.Second

// Controller advances the open backfills. Each step is one compare-and-swap that stores the progress with the next
// requests, so any number of controllers can run at once.
type Controller struct {
	// Standby is set outside the leader, which may be of a release without this controller. A standby takes over once
	// it finds a step that nobody has made, and until another controller is faster.
	Standby bool
	// Observe, if set, receives the open backfills whenever they have changed.
	Observe func([]*Backfill)
}

// Run implements [election.Controller].
func (c Controller) Run(ctx context.Context, env election.Env) {
	store := &Store{Registry: env.Term.Registry(), GetCache: func() *registry.Cache { return env.Cache }}
	report := (&errorlog.Reporter{Log: env.Log, Message: "cannot advance a downstream backfill"}).Report
	changed, hasListed := wake.New(), false
	watcher := etcdkv.ListWatcher{
		Client: store.Registry.KV, Ranges: []etcdkv.Range{etcdkv.Prefix(store.getOpenKey(""))},
		Apply: func(u etcdkv.Update) bool {
			if len(u.Events) > 0 || hasListed {
				changed.Send()
			}
			hasListed = true
			return true
		},
		OnError: func(error) {}, // the config cache reports an unreachable etcd
	}
	defer background.Start(ctx, func(ctx context.Context) { _ = watcher.Run(ctx) })()
	subscription := env.Cache.Subscribe()
	defer subscription.Close()

	var open []*Backfill
	var timer <-chan time.Time
	var retryBackoff backoff.Backoff
	for isActive := !c.Standby; ; {
		var err error
		var jobChanges <-chan struct{}
		if len(open) > 0 && isActive {
			jobChanges = subscription.C
		}
		shouldAdvance := isActive
		select {
		case <-ctx.Done():
			return
		case <-changed:
		case <-timer:
			timer, shouldAdvance = nil, true
		case <-jobChanges:
			if !includesAnyJob(open, subscription.Take().Jobs) {
				continue
			}
		}
		if open, err = store.ListOpen(ctx); c.Observe != nil && (err == nil || etcdkv.IsDecodeError(err)) {
			c.Observe(open)
		}
		for _, b := range open {
			if !shouldAdvance {
				break
			}
			result, stepErr := (&step{Env: env, store: store, backfill: b}).advance(ctx)
			if err = errors.Join(err, stepErr); c.Standby && result != stepUnchanged {
				isActive = result == stepApplied
			}
		}
		if ctx.Err() == nil {
			report(err)
		}
		if err != nil {
			timer = time.After(retryBackoff.Next())
		} else if retryBackoff.Reset(); timer == nil && len(open) > 0 {
			timer = time.After(standbyInterval)
		}
	}
}

func includesAnyJob(backfills []*Backfill, jobs map[string]struct{}) bool {
	return slices.ContainsFunc(backfills, func(b *Backfill) bool {
		return slices.ContainsFunc(b.Graph.Jobs, func(job dependency.PlanJob) bool { _, has := jobs[job.Name]; return has })
	})
}

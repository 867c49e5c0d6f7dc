// Package retention is the controller that bounds what a namespace stores. It trims the ledger, deletes state that
// nothing refers to, and compacts etcd as a last resort. docs/retention.md has the rules.
package retention

import (
	"context"
	"sync"

	"github.com/shardjob/shardjob/election"
	"github.com/shardjob/shardjob/internal/wake"
)

// Controller runs each retention task in its own goroutine, so that a slow one blocks no other.
type Controller struct{}

// Run implements [election.Controller].
func (Controller) Run(ctx context.Context, env election.Env) {
	gauge := &storageGauge{grown: wake.New(), fallbackQuota: env.Term.Registry().KV.FallbackQuota()}
	var tasks sync.WaitGroup
	tasks.Go(func() { runTrimmer(ctx, env, gauge) })
	tasks.Go(func() { runCompactor(ctx, env, gauge) })
	tasks.Go(func() { runSettingsSync(ctx, env) })
	tasks.Go(func() { purgeDeletedJobs(ctx, env) })
	tasks.Go(func() { sweepShutdowns(ctx, env) })
	tasks.Go(func() { sweepSilences(ctx, env) })
	tasks.Wait()
}

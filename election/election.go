// Package election campaigns for a namespace's leadership, and runs controllers during each term. The leader never
// fires a job.
//
// Services do not import this package, and its API can change with any release.
package election

import (
	"context"
	"log/slog"
	"sync"

	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
)

// Controller is one responsibility of the leader.
type Controller interface {
	// Run is called in its own goroutine at the start of each term. It retries its own errors, and returns once ctx is
	// cancelled and its goroutines have exited.
	Run(ctx context.Context, env Env)
}

// Env is what an instance provides to its controllers.
type Env struct {
	Session *registry.Session
	Term    *registry.Term  // fences the controller's writes
	Cache   *registry.Cache // has completed its initial list
	Now     func() record.Time
	Log     *slog.Logger
	// NewReporter returns the function that sets the current error of the named component. Nil clears it.
	NewReporter func(component string) func(error)
}

// Campaign repeatedly waits for the leadership and runs controllers, with env.Term set to the new term, until ctx is
// cancelled. The caller must then end env.Session, which deletes its election key.
func Campaign(ctx context.Context, env Env, controllers ...Controller) {
	report := env.NewReporter("election")
	for range backoff.Attempts(ctx) {
		var err error
		if env.Term, err = waitForTerm(ctx, env.Session, func() { report(nil) }); ctx.Err() == nil {
			report(err)
		}
		if err == nil {
			runTerm(ctx, env, controllers)
		}
	}
}

// runTerm runs controllers until env.Term ends, and then clears their errors, which are the next leader's to resolve.
func runTerm(ctx context.Context, env Env, controllers []Controller) {
	env.Log.Info("leading the namespace")
	var components sync.Map
	newReporter := env.NewReporter
	env.NewReporter = func(component string) func(error) {
		components.Store(component, nil)
		return newReporter(component)
	}

	termCtx, cancel := context.WithCancel(ctx)
	var running sync.WaitGroup
	for _, controller := range controllers {
		running.Go(func() { controller.Run(termCtx, env) })
	}
	env.Term.AwaitEnd(termCtx)
	cancel()
	running.Wait()

	if ctx.Err() == nil { // an error that ends with the session must not be logged as resolved
		for component := range components.Range {
			newReporter(component.(string))(nil)
		}
	}
}

package engine

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/shardjob/shardjob/election"
	"github.com/shardjob/shardjob/internal/controller/assignment"
	"github.com/shardjob/shardjob/internal/controller/audit"
	"github.com/shardjob/shardjob/internal/controller/backfill"
	"github.com/shardjob/shardjob/internal/controller/pauses"
	"github.com/shardjob/shardjob/internal/controller/requests"
	"github.com/shardjob/shardjob/internal/controller/reshard"
	"github.com/shardjob/shardjob/internal/controller/retention"
)

// runControllers campaigns for the leadership until ctx is cancelled. env.Term must be fenced by the session.
func (in *Instance) runControllers(ctx context.Context, env election.Env) {
	var localControllers sync.WaitGroup
	defer localControllers.Wait()
	localControllers.Go(func() { assignment.Controller{AssignerID: in.ID, Strategies: in.Strategies}.Run(ctx, env) })
	localControllers.Go(func() { pauses.Controller{IsLeader: in.leading.Load}.Run(ctx, env) })
	// The current leader may be of a release that stores no retention settings. After an error, the
	// next leader stores those that are still live and reports a failure.
	_ = retention.SyncSettings(ctx, in.Registry, env.Cache.Servers(), 0)

	election.Campaign(ctx, env,
		&in.leading,
		assignment.Controller{Strategies: in.Strategies},
		reshard.Controller{},
		requests.Controller{},
		backfill.Controller{},
		retention.Controller{},
		audit.Controller{},
	)
}

// leaderFlag is true while the instance leads its namespace.
type leaderFlag struct{ atomic.Bool }

func (f *leaderFlag) Run(ctx context.Context, _ election.Env) {
	f.Store(true)
	<-ctx.Done()
	f.Store(false)
}

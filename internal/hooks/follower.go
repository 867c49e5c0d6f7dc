package hooks

import (
	"context"
	"sync/atomic"

	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/engine"
	"github.com/shardjob/shardjob/internal/errorlog"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/follow"
	"github.com/shardjob/shardjob/registry"
	"github.com/shardjob/shardjob/registry/ledger"
)

// Follower passes each ended fire of one job to a callback, on one of the instances that have the job. The job must
// not buffer its results.
type Follower struct {
	follower follow.Follower
	started  atomic.Bool // the follower is known to have a position
}

// newFollower takes the name of the position in etcd, and the field of shardjob.Job that names the follower in logs.
func newFollower(in *engine.Instance, job, name, field string, handle func(context.Context, *follow.Session, *follow.Fire) error) *Follower {
	return &Follower{follower: follow.Follower{
		Feed: ledger.NewFeed(in.Registry, job, name), Unbuffered: true, Grace: in.DrainTimeout, Log: in.Log.With("job", job, "follower", field),
		Begin: func(session *follow.Session) (follow.Reader, error) {
			return follow.Reader{Fire: func(ctx context.Context, ended *follow.Fire) error { return handle(ctx, session, ended) }}, nil
		},
	}}
}

// WaitForPosition blocks until the follower has a position, which then precedes the results of the caller's attempt.
// Attempts pass a nil report, since Run logs the same errors once for all items.
func (f *Follower) WaitForPosition(ctx context.Context, report func(error)) error {
	err := backoff.Retry{IsPermanent: etcdkv.IsDecodeError, Report: report}.Do(ctx, func() error {
		if f.started.Load() {
			return nil
		}
		return follow.Start(ctx, f.follower.Feed)
	})
	if err != nil && !etcdkv.IsDecodeError(err) {
		return err
	}
	f.started.Store(true) // the follower reports an unreadable position, which must not block the job
	return nil
}

// Run implements engine.Job.RunBackground.
func (f *Follower) Run(ctx, leaseCtx context.Context, session *registry.Session) {
	startErrors := errorlog.Reporter{Log: f.follower.Log, Message: "cannot store the follower's first position, so no run starts"}
	if f.WaitForPosition(ctx, startErrors.Report) == nil {
		f.follower.Run(ctx, leaseCtx, session)
	}
}

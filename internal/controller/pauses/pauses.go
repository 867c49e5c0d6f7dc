// Package pauses is the controller that ends timed pauses.
package pauses

import (
	"cmp"
	"context"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/election"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
)

const (
	// fallbackDelay is how long an instance leaves a pause to the leader.
	fallbackDelay = time.Second
	// maxCheckInterval bounds the delay after a jump of the wall clock, which timers do not follow.
	maxCheckInterval = 10 * time.Second
	// conflictRetryDelay lets the cache receive the write that made an expiry fail.
	conflictRetryDelay = 50 * time.Millisecond
)

// Controller ends each timed pause at its end time. Every instance runs it, because the leader may be of a release
// that has no timed pauses. It reads etcd only for jobs that have a paused key.
type Controller struct {
	// IsLeader reports whether this instance leads the namespace.
	IsLeader func() bool
}

// pauseCheck is when to read the pause of a job whose config is at rev.
type pauseCheck struct {
	rev     int64
	dueTime record.Time // zero: the pause is indefinite
}

type reconciler struct {
	Controller
	env    election.Env
	checks map[string]pauseCheck
	// nextDueTime is at or before every nonzero dueTime in checks, and zero if there is none.
	nextDueTime record.Time
}

// Run implements [election.Controller].
func (c Controller) Run(ctx context.Context, env election.Env) {
	r := &reconciler{Controller: c, env: env, checks: map[string]pauseCheck{}}
	env.Cache.Reconcile(ctx, env.NewReporter("ending timed pauses"), func(changes registry.Changes) (time.Duration, error) {
		for name := range changes.Jobs {
			job, _ := env.Cache.Job(name)
			if _, hasKey := job.Keys.Lookup(record.KeyPaused); !hasKey || job.Deleted() {
				delete(r.checks, name)
			} else if job.Rev != r.checks[name].rev {
				r.scheduleCheck(job, env.Now())
			}
		}
		err := r.runDueChecks(ctx)
		if r.nextDueTime == 0 {
			return 0, err
		}
		return min(max(r.getCheckTime(r.nextDueTime).Sub(env.Now()), conflictRetryDelay), maxCheckInterval), err
	})
}

func (r *reconciler) scheduleCheck(job *registry.Job, dueTime record.Time) {
	if r.checks[job.Name] = (pauseCheck{job.Rev, dueTime}); dueTime != 0 {
		r.nextDueTime = min(cmp.Or(r.nextDueTime, dueTime), dueTime)
	}
}

// getCheckTime returns when this instance acts on a check that is due at dueTime.
func (r *reconciler) getCheckTime(dueTime record.Time) record.Time {
	if r.IsLeader() {
		return dueTime
	}
	return dueTime.Add(fallbackDelay)
}

// runDueChecks reads the pauses whose check is due, and ends those that have expired.
func (r *reconciler) runDueChecks(ctx context.Context) error {
	now, session := r.env.Now(), r.env.Session
	if r.nextDueTime == 0 || r.getCheckTime(r.nextDueTime) > now {
		return nil
	}
	if self := r.env.Cache.Servers().Instance(session.ID); self == nil || self.Skewed { // it could end a pause early
		r.nextDueTime = now.Add(fallbackDelay)
		return nil
	}
	var jobs []*registry.Job
	for name, check := range r.checks {
		if check.dueTime != 0 && r.getCheckTime(check.dueTime) <= now {
			job, _ := r.env.Cache.Job(name)
			jobs = append(jobs, job)
		}
	}
	reg := r.env.Term.Registry()
	pauses, err := reg.ReadPauses(ctx, jobs...)
	if err != nil {
		return err
	}
	var writes []*etcdkv.Write
	for _, job := range jobs {
		pause := pauses[job.Name]
		end := pause.Scope.End()
		// An expired pause stays due until the cache has the deletion of its key.
		if r.checks[job.Name] = (pauseCheck{job.Rev, end}); end != 0 && end <= now {
			writes = append(writes, session.NewPauseExpiry(job, pause, now))
		}
	}
	r.nextDueTime = 0
	for _, check := range r.checks {
		if check.dueTime != 0 {
			r.nextDueTime = min(cmp.Or(r.nextDueTime, check.dueTime), check.dueTime)
		}
	}
	applied, rev, err := reg.KV.Apply(ctx, []clientv3.Cmp{session.LiveGuard()}, writes...)
	if applied > 0 {
		r.env.Log.Info("resumed jobs whose pause has expired", "jobs", applied)
		r.env.Cache.AwaitConfig(ctx, rev)
	}
	return err
}

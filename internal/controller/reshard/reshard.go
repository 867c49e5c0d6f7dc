// Package reshard is the controller that completes changes of a job's shard count.
package reshard

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/shardjob/shardjob/election"
	"github.com/shardjob/shardjob/internal/model/jobconfig"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/model/timeline"
	"github.com/shardjob/shardjob/registry"
	"github.com/shardjob/shardjob/registry/itemstore"
	"github.com/shardjob/shardjob/registry/ledger"
)

// Controller starts a job's next count once every item of the running one has reached the cutoff. Runs of two counts
// therefore never overlap.
type Controller struct{}

// Run implements [election.Controller].
func (Controller) Run(ctx context.Context, env election.Env) {
	report := env.NewReporter("changing a shard count")
	type pollTimes struct{ first, next time.Time }
	closing := map[string]pollTimes{}
	env.Cache.Reconcile(ctx, report, func(changes registry.Changes) (requeueAfter time.Duration, err error) {
		for name := range changes.Jobs {
			if job, _ := env.Cache.Job(name); job.Active == nil || job.Deleted() || len(job.Active.Counts) == 1 && !hasRequestForLaterCount(job) {
				delete(closing, name)
			} else {
				closing[name] = pollTimes{first: time.Now()}
			}
		}
		for name, poll := range closing {
			if began := time.Now(); !began.Before(poll.next) {
				err = errors.Join(err, advanceCount(ctx, env, name))
				// Most counts end within a second. One that waits for a long run is polled less often.
				poll.next = time.Now().Add(max(20*time.Millisecond, 10*time.Since(began), min(time.Since(poll.first)/20, time.Second)))
				closing[name] = poll
			}
			if wait := max(time.Until(poll.next), time.Millisecond); requeueAfter == 0 || wait < requeueAfter {
				requeueAfter = wait
			}
		}
		return requeueAfter, err
	})
}

// migrationMargin is how soon a timed trigger may be due and still move to the next count. A holder of
// commit 4ef06df does not check that a request is unchanged when it starts it.
const migrationMargin = time.Second

func hasRequestForLaterCount(job *registry.Job) bool {
	return slices.ContainsFunc(job.Requests, func(r *record.Request) bool { return r.Epoch > job.Active.Counts[0].Epoch })
}

// findUnassignedRequests returns the requests for a count that was deferred and no longer is, or was cancelled.
func findUnassignedRequests(job *registry.Job) []*record.Request {
	active := job.Active
	return slices.DeleteFunc(slices.Clone(job.Requests), func(r *record.Request) bool {
		return r.Epoch <= active.Counts[0].Epoch || r.Epoch == record.PendingEpoch && active.NextShards != 0 ||
			slices.ContainsFunc(active.Counts, func(c record.ShardEpoch) bool { return c.Epoch == r.Epoch })
	})
}

func advanceCount(ctx context.Context, env election.Env, name string) error {
	job, requestsRev := env.Cache.Job(name)
	if !job.Reconciled {
		return nil
	}
	now := env.Now()
	count, newest := job.Active.Counts[0], job.Active.NewestCount()
	if unassigned := findUnassignedRequests(job); len(unassigned) > 0 {
		return migrateRequests(ctx, env.Term, job, unassigned, newest, requestsRev, 0, now)
	}
	if starved, err := findStarvedRequests(ctx, env, job, now); err != nil {
		return err
	} else if len(starved) > 0 || len(job.Active.Counts) == 1 {
		return migrateRequests(ctx, env.Term, job, starved, count, requestsRev, 0, now)
	}
	open := slices.DeleteFunc(slices.Clone(job.Requests), func(r *record.Request) bool { return r.Epoch != count.Epoch })
	later := slices.DeleteFunc(slices.Clone(open), func(r *record.Request) bool {
		isPaused := r.NotBefore != 0 && job.Active.Paused && !r.WhilePaused
		return len(r.Items) > 0 || r.NotBefore <= now.Add(migrationMargin) && !isPaused
	})
	if len(open) > 0 && len(later) == 0 || slices.ContainsFunc(open, func(r *record.Request) bool { return r.Kind == record.KindStop }) {
		return nil
	}
	jobTimeline, err := timeline.New(job.Active)
	if err != nil {
		return err
	}
	items, itemsRev, err := itemstore.Read(ctx, env.Term.Registry(), itemstore.Query{Job: name, Count: count})
	if err != nil {
		return err
	}
	if len(later) > 0 {
		for _, it := range items[0] {
			for _, run := range it.Open { // it started before a pause, or by a clock that is ahead
				later = slices.DeleteFunc(later, func(r *record.Request) bool { return r.ID == run.Request })
			}
		}
		return migrateRequests(ctx, env.Term, job, later, newest, requestsRev, itemsRev, now)
	}
	hasSuccess := false
	for _, it := range items[0] {
		if it.Unreadable != nil || !jobTimeline.Drained(&it.Item) || !ledger.IsFlushed(it) {
			return it.Unreadable
		}
		hasSuccess = hasSuccess || it.LastSuccess != 0
	}
	// No run is left to save a checkpoint. If one was saved after the edit, the job's instances cancel the change.
	checkpoints, err := itemstore.ReadCheckpointState(ctx, env.Term.Registry(), job, &job.Active.Settings)
	if err != nil || jobconfig.FindCountLock(job.Active, checkpoints, nil) != nil {
		return err
	}
	if checkpoints.Policy != record.CountStartOver && checkpoints.Policy != record.CountMerge {
		if isCopied, err := copyMemberCheckpoints(ctx, env.Term, job); !isCopied {
			return err
		}
	}
	return storeNextEpoch(ctx, env.Term, job, jobconfig.AdvanceCount(job.Active, checkpoints, hasSuccess), requestsRev)
}

package admin

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/status"
	"github.com/shardjob/shardjob/internal/workflowstore"
	"github.com/shardjob/shardjob/registry"
	"github.com/shardjob/shardjob/registry/ledger"
)

// Delete removes a job with its settings, edits, checkpoints, requests and ledger. Its runs are
// cancelled, and live instances drop it until it is registered anew, as it is on their next start.
// A workflow takes the jobs of its steps with it. Only the pause state is retained: a job that is
// registered again is paused, and has disabled items, as before.
//
// Delete waits until those runs have returned and each follower, such as the SQL history, has read
// the job's results. If ctx ends first, the leader finishes the deletion.
func (c *Client) Delete(ctx context.Context, job string) error {
	found, _, err := c.reader().ReadJob(ctx, job)
	if err != nil {
		return err
	}
	if err := c.checkNotMoving(ctx, found); err != nil {
		return status.WrapJobError(job, err)
	}
	var steps []*registry.Job
	if workflowstore.IsWorkflow(found.Active) || found.Rename != nil {
		cache, err := c.registry().Snapshot(ctx)
		if err != nil {
			return status.WrapJobError(job, err)
		}
		// This includes the steps of older graphs, but not the workflows that it calls.
		steps = slices.DeleteFunc(cache.Jobs(), func(other *registry.Job) bool {
			return !isRenamedStep(other, job) && (other.Active == nil || other.Active.Owner() != job || other.Name == job)
		})
	}
	// The workflow comes last, so that a call which fails halfway can be repeated.
	err = c.registry().MarkDeleted(ctx, append(steps, found)...)
	if err == nil && len(steps) > 0 {
		err = c.waitForPurge(ctx, steps...)
	}
	if err == nil {
		err = c.waitForPurge(ctx, found)
	}
	return status.WrapJobError(job, err)
}

// waitForPurge purges each of jobs, which are marked as deleted, once its instances have released it.
func (c *Client) waitForPurge(ctx context.Context, jobs ...*registry.Job) error {
	var names []string
	for _, job := range jobs {
		names = append(names, job.Name)
	}
	condition := "its instances have released it"
	for range backoff.Attempts(ctx) {
		current, servers, err := c.reader().ReadJobs(ctx, names)
		if err == nil {
			remaining := slices.DeleteFunc(slices.Collect(maps.Values(current)), func(job *registry.Job) bool { return !job.Deleted() })
			if len(remaining) == 0 {
				return nil
			}
			var pendingFollowers []string
			if pendingFollowers, err = ledger.Purge(ctx, c.registry(), servers, getClusterTime(servers), remaining...); len(pendingFollowers) > 0 {
				condition = fmt.Sprintf("the followers %q have read its results, or are unfollowed", pendingFollowers)
			}
		}
		if err != nil && ctx.Err() == nil {
			return err
		}
	}
	return fmt.Errorf("it is marked as deleted, and is purged once %s: %w", condition, context.Cause(ctx))
}

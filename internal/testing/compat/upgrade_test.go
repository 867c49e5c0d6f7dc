package compat_test

import (
	"slices"
	"testing"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/journal"
)

func TestRollingUpgradeAndRollbackRunEveryFireOnce(t *testing.T) {
	c := newMixedCluster(t)
	c.startWorker(c.released, "old-1")
	c.waitForLeader("old-1")
	c.startWorker(c.released, "old-2")
	c.waitForFireOn("old-1", "old-2")
	specKey := c.Key("config/counter/spec")
	specRevision := c.Must(c.Etcd.Get(c.Ctx, specKey)).Kvs[0].ModRevision

	// The oldest instance leads, so each build leads the other once.
	steps := []struct{ program, added, removed, leader string }{
		{c.current, "new-1", "old-1", "old-2"},
		{c.current, "new-2", "old-2", "new-1"},
		{c.released, "old-3", "new-1", "new-2"},
		{c.released, "old-4", "new-2", "old-3"},
	}
	for index, step := range steps {
		c.startWorker(step.program, step.added)
		request := c.Must(c.Admin.Trigger(c.Ctx, "counter", admin.TriggerOptions{}))
		c.StopWorkers(step.removed)
		c.waitForLeader(step.leader)
		c.RequireNoError(c.Admin.SetShards(c.Ctx, "stateless", 3+index))
		c.waitForCount(3 + index)
		c.waitForFireOn(slices.Sorted(slices.Values([]string{step.added, step.leader}))...)

		outcome := c.Must(c.Admin.Wait(c.Ctx, "counter", request.ID))
		runs := c.Attempts().Filter(func(a *journal.Attempt) bool { return a.Request == request.ID })
		if outcome.State != admin.Succeeded || len(runs) != request.Count {
			t.Errorf("replacing %s: the trigger ended as %s with runs %+v, want one success for each item", step.removed, outcome.State, runs)
		}
	}
	c.StopWorkers("old-3")
	c.StopWorkers("old-4")

	c.checkExactlyOnce()
	if got := c.Must(c.Etcd.Get(c.Ctx, specKey)).Kvs[0].ModRevision; got != specRevision {
		t.Errorf("the spec was rewritten at revision %d, so the builds disagree on its digest", got)
	}
	for _, job := range []string{"counter", "stateless"} {
		for _, run := range c.Must(c.Admin.Runs(c.Ctx, job, admin.Query{Limit: 10_000})) {
			if run.Recovered || run.State.Final() && run.State != admin.Succeeded {
				t.Errorf("run was repeated or did not succeed: %+v", run)
			}
		}
	}
}

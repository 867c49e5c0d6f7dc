package workflow_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/status"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

func TestRunWhoseStepsAreKeptIsShownAndResumedAfterTheLedgerIsTrimmed(t *testing.T) {
	c := newTestCluster(t)
	var shouldSucceed atomic.Bool
	w := newWorkflow("w", c.newStep("a", nil), c.newStep("b", func(context.Context, *shardjob.Shard) error {
		if !shouldSucceed.Load() {
			return errors.New("injected failure")
		}
		return nil
	}, "a"))
	w.History = 1
	c.startInstance(shardjob.Config{}, w)
	failed := c.runWorkflow("w", "")
	shouldSucceed.Store(true)
	waitForTrim := func() {
		c.runWorkflow("w", "")
		testbed.WaitUntil(t, "the fire to be trimmed from the ledger", func() bool {
			return len(c.Must(c.Admin.Runs(c.Ctx, "w", admin.Query{Request: failed.Request}))) == 0
		})
	}
	waitForTrim()

	if _, err := c.Admin.Rerun(c.Ctx, "w", admin.RerunOptions{}); !errors.Is(err, admin.ErrNoFire) {
		t.Errorf("Rerun without a fire returned %v, expected ErrNoFire", err)
	}
	resumed := c.waitForRun(c.submitRerun("w", admin.RerunOptions{Request: failed.Request}))
	c.assertRunState(resumed, "succeeded: a=succeeded(kept) b=succeeded")

	shouldSucceed.Store(false)
	failed = c.runWorkflow("w", "original")
	shouldSucceed.Store(true)
	waitForTrim()
	c.assertRunState(c.Must(c.Admin.WorkflowRun(c.Ctx, "w", admin.WorkflowQuery{ID: failed.ID})), "failed: a=succeeded b=failed")
	outcomeKey := (*status.Reader)(c.Admin).Registry().OutcomeKey("w", failed.Request)
	if c.Must(c.Etcd.Delete(c.Ctx, outcomeKey)).Deleted != 1 { // as HistoryAge does
		t.Fatalf("key %q does not exist", outcomeKey)
	}
	resumed = c.waitForRun(c.submitRerun("w", admin.RerunOptions{FireTime: failed.FireTime}))
	if c.assertRunState(resumed, "succeeded: a=succeeded(kept) b=succeeded"); resumed.Parameter != "original" {
		t.Errorf("Parameter = %q, expected %q", resumed.Parameter, "original")
	}
}

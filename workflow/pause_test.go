package workflow_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/workflow"
	"github.com/shardjob/shardjob/workflow/depend"
)

func outputItemIndex(_ context.Context, s *shardjob.Shard) error {
	return s.SetOutput(fmt.Append(nil, s.Item))
}

// waitForStatus waits until the Why sentence of a job's status contains text.
func (c *testCluster) waitForStatus(job, text string) {
	c.T.Helper()
	testbed.WaitUntilNoError(c.T, fmt.Sprintf("the status of %s to contain %q", job, text), func() error {
		status, err := c.Admin.Status(c.Ctx, job)
		if err == nil && !strings.Contains(status.Why, text) {
			err = errors.New(status.Why)
		}
		return err
	})
}

func TestARunWaitsAtAStepWithADisabledItem(t *testing.T) {
	c := newTestCluster(t)
	extract := c.newStep("extract", outputItemIndex)
	extract.Shards = 3
	c.startInstance(shardjob.Config{}, newWorkflow("dw", extract, c.newStep("load", nil, "extract")))
	c.RequireNoError(c.Admin.DisableItems(c.Ctx, "dw.extract", 1))
	request := c.SendTrigger("dw", admin.TriggerOptions{})
	c.WaitForAttempts("dw.extract", 2)
	c.waitForRunState(request, `waiting: extract=waiting[item 1 of job "dw.extract" to be resumed] load=pending[step extract]`)
	c.waitForStatus("dw", `step extract, which waits for item 1 of job "dw.extract" to be resumed`)
	c.waitForStatus("dw.extract", "Item 1 is disabled")

	// A pending count change must not skip the disabled item.
	c.RequireNoError(c.Admin.SetShards(c.Ctx, "dw.extract", 4))
	c.waitForStatus("dw.extract", "count")
	c.assertCallCounts("dw.extract=2")

	c.RequireNoError(c.Admin.EnableItems(c.Ctx, "dw.extract", 1))
	c.assertRunState(c.waitForRun(request), "succeeded: extract=succeeded load=succeeded")
	c.assertCallCounts("dw.extract=3 dw.load=1")
	if got := c.getInput(c.Attempts().ForJob("dw.load")[0]).Parents["extract"].Outputs; len(got) != 3 {
		t.Errorf("load got the outputs %v, want one for each of 3 items", got)
	}
}

func TestARunWaitsAtAPausedStepOrCalledWorkflow(t *testing.T) {
	c := newTestCluster(t)
	c.startInstance(shardjob.Config{}, newWorkflow("w", c.newStep("a", nil), newCallStep("sub", "child", "a")), newWorkflow("child", c.newStep("b", nil)))
	c.RequireNoError(c.Admin.Pause(c.Ctx, "w.a"))
	c.RequireNoError(c.Admin.Pause(c.Ctx, "child"))
	request := c.SendTrigger("w", admin.TriggerOptions{})
	c.waitForRunState(request, `waiting: a=waiting[job "w.a" to be resumed] sub=pending[step a]`)
	c.waitForStatus("w", `waits for job "w.a" to be resumed`)
	c.assertCallCounts("")

	c.RequireNoError(c.Admin.Resume(c.Ctx, "w.a"))
	c.waitForRunState(request, `waiting: a=succeeded sub=waiting[workflow "child" to be resumed]`)
	c.waitForStatus("w", `waits for workflow "child" to be resumed`)
	c.assertCallCounts("w.a=1")

	c.RequireNoError(c.Admin.Resume(c.Ctx, "child"))
	c.assertRunState(c.waitForRun(request), "succeeded: a=succeeded sub=succeeded")
	c.assertCallCounts("child.b=1 w.a=1")
}

func TestStopEndsARunThatWaitsAtAPausedStep(t *testing.T) {
	c := newTestCluster(t)
	c.startInstance(shardjob.Config{}, newWorkflow("w", c.newStep("a", nil)))
	c.RequireNoError(c.Admin.Pause(c.Ctx, "w.a"))
	request := c.SendTrigger("w", admin.TriggerOptions{})
	c.waitForRunState(request, `waiting: a=waiting[job "w.a" to be resumed]`)
	_, err := c.Admin.Stop(c.Ctx, "w", admin.StopOptions{})
	c.RequireNoError(err)
	c.assertRunState(c.waitForRun(request), "stopped: a=stopped")
	c.assertCallCounts("")
}

func TestASupersededStepDoesNotPass(t *testing.T) {
	c := newTestCluster(t)
	in := c.prepareInstance(shardjob.Config{})
	w := newWorkflow("w", c.newStep("extract", nil), c.newStep("load", nil, "extract"))
	var err error
	w.Steps[0].Job, err = depend.Apply(in.Scheduler, w.Steps[0].Job, depend.Rule{Condition: depend.On("absent"), Supersede: true})
	c.RequireNoError(err)
	c.RequireNoError(workflow.Register(in.Scheduler, w))
	in.Start(context.Background())

	request := c.SendTrigger("w", admin.TriggerOptions{})
	c.waitForStatus("w.extract", "waiting for the success of absent")
	c.SendTrigger("w", admin.TriggerOptions{FireTime: request.FireTime.AddDate(0, 0, 1), Beside: true})
	run := c.waitForRun(request)
	c.assertRunState(run, "failed: extract=failed load=interrupted(extract)")
	assertContains(t, run.Message, "superseded")
	c.assertCallCounts("")
}

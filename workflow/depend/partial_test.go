package depend_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/workflow"
	"github.com/shardjob/shardjob/workflow/depend"
)

func TestARunFromAStepMeetsADependencyOnlyWithAFireTime(t *testing.T) {
	c := newTestCluster(t)
	var reportCallCount atomic.Int32
	instance := c.Prepare(shardjob.Config{Logger: testbed.NewLog(t).Logger})
	c.registerJobs(instance.Scheduler, rules{"down": {Condition: depend.On("dw")}}, shardjob.Job{Name: "down"})
	c.RequireNoError(workflow.Register(instance.Scheduler, workflow.Workflow{Name: "dw", Steps: []workflow.Step{
		{Name: "extract", Handler: cluster.Succeed},
		{Name: "report", After: []string{"extract"}, Handler: func(context.Context, *shardjob.Shard) error {
			if reportCallCount.Add(1) == 1 {
				return errors.New("injected failure")
			}
			return nil
		}},
	}}))
	instance.Start(context.Background())
	startWorkflow := func(options admin.StartOptions, expected admin.State) admin.Request {
		t.Helper()
		request, err := c.Admin.StartWorkflow(t.Context(), "dw", options)
		c.RequireNoError(err)
		c.requireOutcomeMessage(request, expected, "")
		return request
	}

	failed := startWorkflow(admin.StartOptions{From: []string{"report"}}, admin.Failed)
	resumed, err := c.Admin.Rerun(t.Context(), "dw", admin.RerunOptions{Request: failed.ID})
	c.RequireNoError(err)
	c.requireOutcomeMessage(resumed, admin.Succeeded, "")
	succeeded := startWorkflow(admin.StartOptions{From: []string{"report"}}, admin.Succeeded)
	for _, partial := range []admin.Request{failed, succeeded} {
		down := c.submitTrigger("down", partial.FireTime)
		c.waitForWaitReason("down", 1, "the success of dw")
		startWorkflow(admin.StartOptions{From: []string{"report"}, FireTime: partial.FireTime}, admin.Succeeded)
		c.requireOutcomeMessage(down, admin.Succeeded, "")
	}

	complete := startWorkflow(admin.StartOptions{From: []string{"extract"}}, admin.Succeeded)
	c.requireOutcomeMessage(c.submitTrigger("down", complete.FireTime), admin.Succeeded, "")
}

package depend_test

import (
	"context"
	"testing"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/workflow"
	"github.com/shardjob/shardjob/workflow/depend"
)

// startWorkflows starts an instance with workflows and jobs. rules is keyed by job name, which for a
// step is "<workflow>.<step>". A missing handler is succeed.
func (c *testCluster) startWorkflows(rules rules, workflows []workflow.Workflow, jobs ...shardjob.Job) {
	c.T.Helper()
	instance := c.Prepare(shardjob.Config{Logger: testbed.NewLog(c.T).Logger})
	applyRule := func(name string, job *shardjob.Job) {
		if rule, exists := rules[name]; exists {
			var err error
			*job, err = depend.Apply(instance.Scheduler, *job, rule)
			c.RequireNoError(err)
		}
	}
	for _, w := range workflows {
		applyRule(w.Name, &w.Job)
		for i, step := range w.Steps {
			if step.Handler == nil && step.Workflow == "" {
				w.Steps[i].Handler = cluster.Succeed
			}
			applyRule(w.Name+"."+step.Name, &w.Steps[i].Job)
		}
		c.RequireNoError(workflow.Register(instance.Scheduler, w))
	}
	c.registerJobs(instance.Scheduler, rules, jobs...)
	instance.Start(context.Background())
}

func TestAStepWaitsForItsSiblingInARepeatedRun(t *testing.T) {
	c := newTestCluster(t)
	var blocker fireBlocker
	c.startWorkflows(rules{"dw.report": {Condition: depend.On("dw.load").AnyIn(depend.Today)}}, []workflow.Workflow{{
		Name: "dw", Cron: "0 * 1 3 *",
		Steps: []workflow.Step{{Name: "extract", Handler: blocker.handle}, {Name: "load", After: []string{"extract"}}, {Name: "report"}},
	}})
	c.requireOutcomeMessage(c.submitBackfill("dw", marchDate(1, 0), marchDate(1, 1), 1), admin.Succeeded, "")

	release := blocker.block(marchDate(1, 0))
	repeat := c.submitBackfill("dw", marchDate(1, 0), marchDate(1, 1), 1)
	queued := c.submitBackfill("dw", marchDate(1, 0), marchDate(1, 0), 1)
	c.waitForWaitReason("dw.report", 1, repeat.ID)
	release(nil)
	c.requireOutcomeMessage(repeat, admin.Succeeded, "")
	c.requireOutcomeMessage(queued, admin.Succeeded, "")
}

func TestAStepDoesNotWaitForASiblingThatNeedsIt(t *testing.T) {
	for _, parent := range []string{"first", "call", "dependent"} {
		t.Run("after "+parent, func(t *testing.T) {
			c := newTestCluster(t)
			c.startWorkflows(rules{
				"dw.first":     {Condition: depend.Or(depend.On("seed"), depend.On("dw.last").AnyIn(depend.Today))},
				"dw.dependent": {Condition: depend.On("dw.first")},
			}, []workflow.Workflow{
				{Name: "child", Steps: []workflow.Step{{Name: "load"}}},
				{Name: "dw", Steps: []workflow.Step{
					{Name: "first"}, {Name: "call", Workflow: "child", After: []string{"first"}},
					{Name: "dependent"}, {Name: "last", After: []string{parent}},
				}},
			}, shardjob.Job{Name: "seed"})
			c.requireOutcomeMessage(c.submitTrigger("seed", marchDate(1, 0)), admin.Succeeded, "")
			c.requireOutcomeMessage(c.submitTrigger("dw", marchDate(1, 0)), admin.Succeeded, "")
			c.requireOutcomeMessage(c.submitTrigger("dw", marchDate(1, 1)), admin.Succeeded, "")
		})
	}
}

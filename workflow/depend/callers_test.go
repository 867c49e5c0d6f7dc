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

// startCallerAndChild starts the hourly workflow "parent" with parentSteps, and the workflow "child",
// whose only step has condition.
func (c *testCluster) startCallerAndChild(condition depend.Condition, parentSteps ...workflow.Step) {
	c.T.Helper()
	instance := c.Prepare(shardjob.Config{Logger: testbed.NewLog(c.T).Logger})
	load, err := depend.Apply(instance.Scheduler, shardjob.Job{Name: "load", Handler: cluster.Succeed}, depend.Rule{Condition: condition})
	c.RequireNoError(err)
	c.RequireNoError(workflow.Register(instance.Scheduler, workflow.Workflow{Name: "parent", Cron: "0 * 1 3 *", Steps: parentSteps}))
	c.RequireNoError(workflow.Register(instance.Scheduler, workflow.Workflow{Name: "child", Steps: []workflow.Step{{Job: load}}}))
	instance.Start(context.Background())
}

func TestACalledWorkflowDoesNotWaitForLaterFiresOfItsCaller(t *testing.T) {
	c := newTestCluster(t)
	c.startCallerAndChild(depend.On("parent.extract").AnyIn(depend.Today),
		workflow.Step{Name: "extract", Handler: cluster.Succeed}, workflow.Step{Name: "call", Workflow: "child", After: []string{"extract"}})
	c.requireOutcomeMessage(c.submitBackfill("parent", marchDate(1, 0), marchDate(1, 2), 1), admin.Succeeded, "")
}

func TestACalledWorkflowWaitsForAConcurrentStepOfItsCaller(t *testing.T) {
	c := newTestCluster(t)
	var blocker fireBlocker
	c.startCallerAndChild(depend.On("parent.extract"),
		workflow.Step{Name: "first", Handler: blocker.handle}, workflow.Step{Name: "extract", Handler: cluster.Succeed, After: []string{"first"}},
		workflow.Step{Name: "call", Workflow: "child"})
	c.requireOutcomeMessage(c.submitBackfill("parent", marchDate(1, 0), marchDate(1, 0), 1), admin.Succeeded, "")

	release := blocker.block(marchDate(1, 0))
	repeat := c.submitBackfill("parent", marchDate(1, 0), marchDate(1, 0), 1)
	queued := c.submitBackfill("parent", marchDate(1, 0), marchDate(1, 0), 1)
	c.waitForWaitReason("child.load", 1, repeat.ID)
	release(nil)
	c.requireOutcomeMessage(repeat, admin.Succeeded, "")
	c.requireOutcomeMessage(queued, admin.Succeeded, "")
}

func TestAnOpenRequestOfACallerBlocksTheDependantsOfTheCalledWorkflow(t *testing.T) {
	for _, caller := range []string{"parent", "grandparent"} {
		for _, upstream := range []string{"child", "child.load"} {
			t.Run(caller+" and "+upstream, func(t *testing.T) {
				c := newTestCluster(t)
				var beforeCall, afterCall fireBlocker
				newCaller := func(name, called string) workflow.Workflow {
					return workflow.Workflow{Name: name, Cron: "0 * 1 3 *", Steps: []workflow.Step{
						{Name: "before", Handler: beforeCall.handle},
						{Name: "call", Workflow: called, After: []string{"before"}},
						{Name: "after", Handler: afterCall.handle, After: []string{"call"}},
					}}
				}
				c.startWorkflows(rules{"down": {Condition: depend.On(upstream)}}, []workflow.Workflow{
					{Name: "child", Steps: []workflow.Step{{Name: "load"}}}, newCaller("parent", "child"), newCaller("grandparent", "parent"),
				}, shardjob.Job{Name: "down"})
				c.RequireOutcome(c.submitBackfill(caller, marchDate(1, 0), marchDate(1, 1), 1), admin.Succeeded)

				release := beforeCall.block(marchDate(1, 0))
				defer afterCall.block(marchDate(1, 1))(nil)
				repeat := c.submitBackfill(caller, marchDate(1, 0), marchDate(1, 1), 1)
				started, queued := c.submitTrigger("down", marchDate(1, 0)), c.submitTrigger("down", marchDate(1, 1))
				c.waitForWaitReason("down", 2, repeat.ID)
				release(nil)
				c.RequireOutcome(started, admin.Succeeded)
				c.RequireOutcome(queued, admin.Succeeded)
			})
		}
	}
}

func TestADependantDoesNotWaitForACallerThatWaitsForIt(t *testing.T) {
	onLoad := depend.Rule{Condition: depend.Or(depend.On("child.load").AnyIn(depend.Today), depend.On("absent"))}
	for waiting, rule := range map[string]depend.Rule{
		"parent":        {Condition: depend.On("down")},
		"parent.before": {Condition: depend.On("down")},
		"parent.after":  {Condition: depend.On("down")},
		"child.report":  {Condition: depend.On("down")},
		"child.sibling": onLoad,
	} {
		t.Run(waiting, func(t *testing.T) {
			c := newTestCluster(t)
			c.startWorkflows(rules{"down": onLoad, waiting: rule}, []workflow.Workflow{
				{Name: "child", Steps: []workflow.Step{{Name: "load"}, {Name: "sibling"}, {Name: "report", After: []string{"load"}}}},
				{Name: "parent", Cron: "0 * 1 3 *", Steps: []workflow.Step{
					{Name: "before"}, {Name: "call", Workflow: "child", After: []string{"before"}}, {Name: "after", After: []string{"call"}},
				}},
			}, shardjob.Job{Name: "down", Cron: "0 * 1 3 *"})
			c.RequireOutcome(c.submitTrigger("child.load", marchDate(1, 0)), admin.Succeeded)

			parent := c.submitBackfill("parent", marchDate(1, 0), marchDate(1, 2), 1)
			down := c.submitBackfill("down", marchDate(1, 0), marchDate(1, 2), 1)
			c.RequireOutcome(parent, admin.Succeeded)
			c.RequireOutcome(down, admin.Succeeded)
		})
	}
}

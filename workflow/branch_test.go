package workflow_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/shardjobtest/memetcd"
	"github.com/shardjob/shardjob/workflow"
)

// runInMemory calls test with a cluster on an in-memory etcd and a fake clock.
func runInMemory(t *testing.T, test func(t *testing.T, c *testCluster)) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) { test(t, newTestClusterOn(t, memetcd.NewClient(t))) })
}

func withCondition(source, output string, step workflow.Step) workflow.Step {
	step.If = workflow.Condition{Step: source, Output: output}
	return step
}

// outputParameter sets the run's parameter as the output, and skips for the parameter "skip".
func outputParameter(_ context.Context, s *shardjob.Shard) error {
	if s.Parameter == "skip" {
		return shardjob.Skip("no input")
	}
	return s.SetOutput([]byte(s.Parameter))
}

func newVariableOutputHandler(output *atomic.Pointer[string]) shardjob.Handler {
	return func(_ context.Context, s *shardjob.Shard) error { return s.SetOutput([]byte(*output.Load())) }
}

func newFailOnceHandler() shardjob.Handler {
	var hasFailed atomic.Bool
	return func(context.Context, *shardjob.Shard) error {
		if !hasFailed.Swap(true) {
			return errors.New("injected failure")
		}
		return nil
	}
}

func (c *testCluster) newBranchWorkflow(decide, index, join shardjob.Handler) workflow.Workflow {
	return newWorkflow("w", c.newStep("decide", decide),
		withCondition("decide", "full", c.newStep("full", nil, "decide")), c.newStep("index", index, "full"),
		withCondition("decide", "delta", c.newStep("delta", nil, "decide")), c.newStep("join", join, "index", "delta"))
}

func (c *testCluster) resumeRun(run admin.WorkflowRun) admin.WorkflowRun {
	c.T.Helper()
	return c.waitForRun(c.submitRerun(run.Job, admin.RerunOptions{Request: run.Request}))
}

// rerunStep reruns all items of a step's job directly.
func (c *testCluster) rerunStep(step admin.StepRun) {
	c.T.Helper()
	c.WaitForOutcome(c.submitRerun(step.Job, admin.RerunOptions{Request: step.Request, All: true}))
}

func TestOutputSelectsBranchAndJoinRuns(t *testing.T) {
	runInMemory(t, func(t *testing.T, c *testCluster) {
		c.startInstance(shardjob.Config{}, c.newBranchWorkflow(outputParameter, nil, nil))
		for _, output := range []string{"full", " full\r\n", `"full"`} {
			c.assertRunState(c.runWorkflow("w", output), "succeeded: decide=succeeded full=succeeded index=succeeded delta=skipped join=succeeded")
		}
		run := c.runWorkflow("w", "delta")
		c.assertRunState(run, "succeeded: decide=succeeded full=skipped index=skipped delta=succeeded join=succeeded")
		for _, step := range run.Steps[1:3] {
			assertContains(t, step.Reason+": "+step.Message, `condition_not_met: the output of step "decide" is "delta", not "full"`)
		}
		c.assertRunState(c.runWorkflow("w", "skip"), "succeeded: decide=skipped full=skipped index=skipped delta=skipped join=skipped")
		c.assertCallCounts("w.decide=5 w.delta=1 w.full=3 w.index=3 w.join=4")

		if got := run.Steps[1].If; got == nil || *got != (admin.Condition{Step: "decide", Output: "full"}) {
			t.Errorf("the condition of step full is %+v", got)
		}
		assertContains(t, c.Must(c.Admin.Job(c.Ctx, "w")).Settings.Annotations[record.AnnotationRequires], "branches")
	})
}

func TestOutputThatMatchesNoBranchFailsSourceUntilResume(t *testing.T) {
	runInMemory(t, func(t *testing.T, c *testCluster) {
		var output atomic.Pointer[string]
		c.startInstance(shardjob.Config{}, c.newBranchWorkflow(newVariableOutputHandler(&output), nil, nil))
		var run admin.WorkflowRun
		for _, text := range []string{"", "ful"} {
			output.Store(&text)
			run = c.runWorkflow("w", "")
			c.assertRunState(run, "failed: decide=failed full=interrupted(decide) index=interrupted(decide) delta=interrupted(decide) join=interrupted(decide)")
			assertContains(t, run.Message, `its output "`+text+`" matches no branch; to take none, skip the step; expected one of "delta", "full"`)
		}
		c.rerunStep(run.Steps[0]) // its output is still invalid
		output.Store(new("delta"))
		c.assertRunState(c.resumeRun(run), "succeeded: decide=succeeded full=skipped index=skipped delta=succeeded join=succeeded")
	})
}

func TestItemsOfSourceMustAgree(t *testing.T) {
	runInMemory(t, func(t *testing.T, c *testCluster) {
		check := c.newStep("check", func(_ context.Context, s *shardjob.Shard) error {
			return s.SetOutput([]byte{s.Parameter[s.Item]})
		})
		check.Shards = 3
		c.startInstance(shardjob.Config{}, newWorkflow("w", check, withCondition("check", "y", c.newStep("load", nil, "check"))))
		c.assertRunState(c.runWorkflow("w", " yy"), "succeeded: check=succeeded load=succeeded")
		c.assertRunState(c.runWorkflow("w", "nnn"), "succeeded: check=succeeded load=skipped")
		assertContains(t, c.runWorkflow("w", "y n").Message, `is "y" on item 0 and "n" on item 2`)
		c.assertCallCounts("w.check=9 w.load=1")
	})
}

func TestConditionsWithWhenAndCalledWorkflows(t *testing.T) {
	runInMemory(t, func(t *testing.T, c *testCluster) {
		child := newWorkflow("child", c.newStep("check", outputParameter), withCondition("check", "yes", c.newStep("result", newOutputHandler("ready"), "check")))
		child.Output = "result"
		c.startInstance(shardjob.Config{}, child, newWorkflow("other", c.newStep("only", nil)), newWorkflow("w",
			newCallStep("call", "child"), withCondition("call", "ready", newCallStep("load", "other", "call")),
			withWhen(workflow.OnFailure, c.newStep("undo", nil, "load")), withWhen(workflow.Always, c.newStep("report", nil, "load")),
			withCondition("call", "ready", withWhen(workflow.Always, c.newStep("unlock", nil)))))
		c.assertRunState(c.runWorkflow("w", "no"), "succeeded: call=succeeded load=skipped undo=skipped report=succeeded unlock=skipped")
		c.assertRunState(c.runWorkflow("w", "yes"), "succeeded: call=succeeded load=succeeded undo=skipped report=succeeded unlock=succeeded")
		c.assertCallCounts("child.check=2 child.result=1 other.only=1 w.report=2 w.unlock=1")
	})
}

func TestResumeKeepsBranchUnlessSourceRanAgain(t *testing.T) {
	runInMemory(t, func(t *testing.T, c *testCluster) {
		var output atomic.Pointer[string]
		output.Store(new("full"))
		fail := func(context.Context, *shardjob.Shard) error { return errors.New("injected failure") }
		c.startInstance(shardjob.Config{}, c.newBranchWorkflow(newVariableOutputHandler(&output), fail, nil))
		first := c.runWorkflow("w", "")
		c.assertRunState(c.resumeRun(first), "failed: decide=succeeded(kept) full=succeeded(kept) index=failed delta=skipped(kept) join=interrupted(index)")
		c.rerunStep(first.Steps[0])
		c.assertRunState(c.resumeRun(first), "failed: decide=succeeded(kept) full=succeeded(kept) index=failed delta=skipped join=interrupted(index)")
		output.Store(new("delta"))
		c.rerunStep(first.Steps[0])
		c.assertRunState(c.resumeRun(first), "succeeded: decide=succeeded(kept) full=skipped index=skipped delta=succeeded join=succeeded")
		c.assertCallCounts("w.decide=3 w.delta=1 w.full=1 w.index=3 w.join=1")
	})
}

func TestResumeWaitsForSourceBehindKeptParent(t *testing.T) {
	runInMemory(t, func(t *testing.T, c *testCluster) {
		outputState := func(ctx context.Context, s *shardjob.Shard) error {
			return s.SetOutput([]byte(workflow.InputOf(ctx).Parents["load"].State))
		}
		c.startInstance(shardjob.Config{}, newWorkflow("w", c.newStep("load", newFailOnceHandler()),
			withWhen(workflow.Always, c.newStep("check", outputState, "load")), c.newStep("log", nil, "check"),
			withCondition("check", "succeeded", c.newStep("publish", nil, "log"))))
		run := c.runWorkflow("w", "")
		c.assertRunState(run, "failed: load=failed check=succeeded log=succeeded publish=skipped")
		c.assertRunState(c.resumeRun(run), "succeeded: load=succeeded check=succeeded log=succeeded(kept) publish=succeeded")
	})
}

func TestStartFromStepOverridesOnlyItsOwnCondition(t *testing.T) {
	runInMemory(t, func(t *testing.T, c *testCluster) {
		c.startInstance(shardjob.Config{}, newWorkflow("w", c.newStep("check", nil), c.newStep("copy", nil, "check"),
			withCondition("check", "yes", c.newStep("load", nil, "copy"))))
		c.runWorkflow("w", "")
		request := c.Must(c.Admin.StartWorkflow(c.Ctx, "w", admin.StartOptions{From: []string{"load"}}))
		c.assertRunState(c.waitForRun(request), "succeeded: check=skipped copy=skipped load=succeeded")
		if _, err := c.Admin.StartWorkflow(c.Ctx, "w", admin.StartOptions{From: []string{"copy"}}); err == nil {
			t.Error("a run without the source of a condition was accepted")
		} else {
			assertContains(t, err.Error(), `the condition of step "load" needs the output of step "check"`)
		}
	})
}

func TestValidateRefusesInvalidSources(t *testing.T) {
	t.Parallel()
	for want, step := range map[string]workflow.Step{
		`If: there is no step "missing"`:                   {Remote: true, If: workflow.Condition{Step: "missing", Output: "x"}},
		`If: step "a" does not come before this one`:       {Remote: true, If: workflow.Condition{Step: "a", Output: "x"}},
		`If: step "b" does not come before this one`:       {Remote: true, If: workflow.Condition{Step: "b", Output: "x"}},
		`If: it needs the output of step "a"`:              {Remote: true, After: []string{"a"}, If: workflow.Condition{Step: "a", Output: " "}},
		`If: it needs the step whose output is compared`:   {Remote: true, If: workflow.Condition{Output: "x"}},
		`ForEach: step "a" does not come before this one`:  {Handler: outputParameter, ForEach: "a"},
		`ForEach: it needs the step's Handler, so it excl`: {Remote: true, After: []string{"a"}, ForEach: "a"},
	} {
		step.Name = "b"
		if err := newWorkflow("w", newRemoteStep("a"), step).Validate(); err == nil {
			t.Errorf("Validate returned nil, want %q", want)
		} else {
			assertContains(t, err.Error(), `step "b": `+want)
		}
	}
}

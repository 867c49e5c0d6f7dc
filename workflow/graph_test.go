package workflow_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/workflow"
)

func TestInvalidWorkflowsAreRejected(t *testing.T) {
	c := newTestCluster(t)
	a := c.newStep("a", nil)
	edited := func(edit func(*workflow.Workflow)) workflow.Workflow {
		w := newWorkflow("w", a)
		edit(&w)
		return w
	}
	for want, w := range map[string]workflow.Workflow{
		"cycle: b -> c -> d -> b":                   newWorkflow("w", a, c.newStep("b", nil, "a", "d"), c.newStep("c", nil, "b"), c.newStep("d", nil, "c")),
		"cycle: a -> a":                             newWorkflow("w", c.newStep("a", nil, "a")),
		`step "b": After: there is no step "x"`:     newWorkflow("w", a, c.newStep("b", nil, "x")),
		`step "a": Name: another step has it too`:   newWorkflow("w", a, a),
		"Steps: it has 0":                           newWorkflow("w"),
		"Steps: it has 5001":                        newWorkflow("w", slices.Repeat([]workflow.Step{a}, 5001)...),
		"has no '.'":                                newWorkflow("w", c.newStep("a.b", nil)),
		"Name: the name is empty":                   newWorkflow("", a),
		"has 202 bytes":                             newWorkflow("w", newRemoteStep(strings.Repeat("x", 200))),
		"would call itself: w -> w":                 newWorkflow("w", newCallStep("a", "w")),
		`When: "sometimes" is unknown`:              newWorkflow("w", withWhen("sometimes", a)),
		"it needs a Handler":                        edited(func(w *workflow.Workflow) { w.Steps[0].Handler = nil }),
		"the service that calls RegisterStep":       edited(func(w *workflow.Workflow) { w.Steps[0].Remote = true }),
		`settings are those of workflow "x"`:        edited(func(w *workflow.Workflow) { w.Steps[0].Workflow = "x" }),
		"give the schedule to the workflow":         edited(func(w *workflow.Workflow) { w.Steps[0].Cron = "@daily" }),
		`job "w.a": Shards: -1`:                     edited(func(w *workflow.Workflow) { w.Steps[0].Shards = -1 }),
		"Retry: a workflow has none":                edited(func(w *workflow.Workflow) { w.Retry.Max = 1 }),
		"Shards: a workflow has none":               edited(func(w *workflow.Workflow) { w.Shards = 2 }),
		"Timeout: -1s is negative":                  edited(func(w *workflow.Workflow) { w.Timeout = -time.Second }),
		`OnFailure: "halt" is unknown`:              edited(func(w *workflow.Workflow) { w.OnFailure = "halt" }),
		`workflow "w": Output: it has no step "zz"`: edited(func(w *workflow.Workflow) { w.Output = "zz" }),
	} {
		assertContains(t, fmt.Sprint(w.Validate()), want)
	}
}

func TestARejectedWorkflowRegistersNothing(t *testing.T) {
	c := newTestCluster(t)
	in := c.prepareInstance(shardjob.Config{})
	c.RequireNoError(in.Register(c.newStep("w", nil).Job))
	assertContains(t, fmt.Sprint(workflow.Register(in.Scheduler, newWorkflow("w", c.newStep("a", nil)))), "registered already")
	if in.Unregister("w.a") == nil || in.Unregister("w") != nil {
		t.Error("the step is left, or the job with the workflow's name is gone")
	}
}

func TestBranchesSkipsAndFailures(t *testing.T) {
	c := newTestCluster(t)
	on := func(parameter string, err error) shardjob.Handler {
		return func(_ context.Context, s *shardjob.Shard) error {
			if s.Parameter == parameter {
				return err
			}
			return nil
		}
	}
	c.startInstance(shardjob.Config{}, newWorkflow("w",
		withWhen(workflow.OnFailure, c.newStep("c", nil)), c.newStep("told", nil, "c"), withWhen(workflow.Always, c.newStep("last", nil, "z")),
		c.newStep("z", nil, "x", "y"), c.newStep("s", nil), c.newStep("x", on("fail", errors.New("injected failure")), "s"), c.newStep("y", on("skip", shardjob.Skip("not today")), "s"),
	))

	c.assertRunState(c.runWorkflow("w", "skip"), "succeeded: s=succeeded x=succeeded y=skipped z=succeeded last=succeeded c=skipped told=skipped")
	c.assertRunState(c.runWorkflow("w", "both"), "succeeded: s=succeeded x=succeeded y=succeeded z=succeeded last=succeeded c=skipped told=skipped")
	run := c.runWorkflow("w", "fail")
	c.assertRunState(run, "failed: s=succeeded x=failed y=succeeded z=interrupted(x) last=succeeded c=succeeded told=succeeded")
	assertContains(t, run.Message, `step "x" failed: item 0: injected failure`)
	c.assertCallCounts("w.c=1 w.last=3 w.s=3 w.told=1 w.x=3 w.y=3 w.z=2")
	if in := c.getInput(c.Attempts().ForJob("w.c")[0]); in.Failed != "x" || !strings.Contains(in.Error, "injected failure") || in.Parents["z"].State != admin.Interrupted {
		t.Errorf("the step after the failure got %+v", in)
	}
}

func TestEndStopsTheRunningSteps(t *testing.T) {
	c := newTestCluster(t)
	fail := c.NewGate()
	w := newWorkflow("w",
		c.newStep("bad", func(ctx context.Context, s *shardjob.Shard) error {
			return errors.Join(fail.Wait(ctx, s), errors.New("injected failure"))
		}),
		c.newStep("long", c.NewGate().Wait), c.newStep("next", nil, "long"), newRemoteStep("absent"), newRemoteStep("gone"), withWhen(workflow.Always, c.newStep("clean", nil)),
	)
	w.OnFailure = workflow.End
	c.RequireNoError(c.startStepService("w", c.newStep("gone", nil)).Stop())
	c.startInstance(shardjob.Config{}, w)
	request := c.SendTrigger("w", admin.TriggerOptions{})
	c.WaitForAttempts("w.long", 1)
	testbed.WaitUntil(t, "the request of a step with no instance", func() bool { return len(c.listKeys("requests/w.gone/")) == 1 })
	fail.Open()

	c.assertRunState(c.waitForRun(request), "failed: bad=failed long=stopped(bad) next=interrupted(bad) absent=interrupted(bad) gone=stopped(bad) clean=succeeded")
	if long := c.Attempts().ForJob("w.long")[0]; !errors.Is(long.Cause, shardjob.ErrStopped) || c.Attempts().ForJob("w.clean")[0].Start.Before(long.End) {
		t.Errorf("the last step did not wait for a stopped one: %+v", long)
	}
	c.startStepService("w", c.newStep("gone", nil))
	testbed.WaitUntil(t, "the stopped request to end", func() bool { return len(c.listKeys("requests/")) == 0 })
	c.assertCallCounts("w.bad=1 w.clean=1 w.long=1")
}

func TestStepsGetTheOutputsOfAllEarlierSteps(t *testing.T) {
	c := newTestCluster(t)
	var shouldSucceed atomic.Bool
	outputInputs := func(ctx context.Context, s *shardjob.Shard) error {
		in := workflow.InputOf(ctx)
		a, err := in.Output("a")
		all, errAll := in.Outputs()
		if _, nonAncestorErr := in.Output("beside"); !strings.Contains(fmt.Sprint(nonAncestorErr), "add it to After") || !shouldSucceed.Load() {
			return fmt.Errorf("injected failure; Output of a non-ancestor returned %w", nonAncestorErr)
		}
		var listed []string
		for _, name := range slices.Sorted(maps.Keys(all)) {
			listed = append(listed, name+"="+string(all[name][0]))
		}
		return errors.Join(err, errAll, s.SetOutput(fmt.Appendf(nil, "%s%s", a, listed)))
	}
	w := newWorkflow("w", c.newStep("a", newOutputHandler("A")), c.newStep("beside", newOutputHandler("no")), c.newStep("b", newOutputHandler("B"), "a"), c.newStep("c", nil, "b"),
		newCallStep("sub", "child", "c"), newRemoteStep("last", "c"))
	child := newWorkflow("child", c.newStep("b", newOutputHandler("inner")), c.newStep("y", nil, "b"), c.newStep("z", outputInputs, "y"))
	w.History, child.Output = 1, "z"
	c.startStepService("w", c.newStep("last", outputInputs))
	c.startInstance(shardjob.Config{}, w, child)

	// The failed steps' requests refer to the first run, which is pruned before the last resume.
	first := c.SendTrigger("w", admin.TriggerOptions{})
	c.waitForRun(first)
	again := c.submitRerun("w", admin.RerunOptions{Request: first.ID})
	c.waitForRun(again)
	other, err := c.Admin.StartWorkflow(c.Ctx, "w", admin.StartOptions{From: []string{"beside"}})
	c.RequireNoError(err)
	c.assertRunState(c.waitForRun(other), "succeeded: a=skipped beside=succeeded b=skipped c=skipped sub=skipped last=skipped")
	if left := c.listKeys("-" + first.ID + "/plan"); len(left) > 0 {
		t.Fatalf("the first run is still stored: %v", left)
	}
	testbed.WaitUntil(t, "the first fire to be trimmed from the ledger", func() bool {
		return len(c.Must(c.Admin.Runs(c.Ctx, "w", admin.Query{FireTime: first.FireTime}))) == 0
	})
	shouldSucceed.Store(true)
	run := c.waitForRun(c.submitRerun("w", admin.RerunOptions{Request: first.ID}))
	c.assertRunState(run, "succeeded: a=succeeded(kept) beside=succeeded(kept) b=succeeded(kept) c=succeeded(kept) sub=succeeded last=succeeded")
	if sub, last := string(run.Steps[4].Outputs[0]), string(run.Steps[5].Outputs[0]); sub != "A[a=A b=inner]" || last != "A[a=A b=B]" {
		t.Errorf("the called workflow saw %q, and the last step %q", sub, last)
	}
}

func TestStepsGetTheTimeTheParameterAndOutputs(t *testing.T) {
	c := newTestCluster(t)
	split := c.newStep("split", func(_ context.Context, s *shardjob.Shard) error { return s.SetOutput([]byte{0xff, byte(s.Item)}) })
	split.Shards = 3
	w := newWorkflow("w", split, c.newStep("one", newOutputHandler("<1>")), newRemoteStep("join", "split", "one"))
	w.Cron, w.Parameter = "* * * * * *", `{"region": "eu"}`
	other := c.startStepService("w", c.newStep("join", nil))
	c.startInstance(shardjob.Config{}, w)
	c.WaitForAttempts("w.join", 1)

	join := c.Attempts().ForJob("w.join")[0]
	run, err := c.Admin.WorkflowRun(c.Ctx, "w", admin.WorkflowQuery{FireTime: join.Fire})
	c.RequireNoError(err)
	for _, call := range append(c.Attempts().ForJob("w.split")[:3], join) {
		if !call.Fire.Equal(run.FireTime) || call.Fire.Nanosecond() != 0 || call.Parameter != w.Parameter || c.getInput(call).Workflow != "w" {
			t.Errorf("a step of the run at %v got %+v", run.FireTime, c)
		}
	}
	one, err := c.getInput(join).Output("one")
	if got := fmt.Sprint(c.getInput(join).Parents["split"].Outputs); err != nil || string(one) != "<1>" || got != "map[0:[255 0] 1:[255 1] 2:[255 2]]" || join.Instance != other.ID {
		t.Errorf("the last step got %q, %v and %s on %s", one, err, got, join.Instance)
	}
	if step := run.Steps[1]; step.Started.Before(run.FireTime) || step.Ended.Before(step.Started) || string(step.Outputs[0]) != "<1>" {
		t.Errorf("the step is shown as %+v", step)
	}
}

func TestInputsPastTheLimitFailTheStep(t *testing.T) {
	c := newTestCluster(t)
	big := c.newStep("big", newOutputHandler(strings.Repeat("x", 16<<10)))
	big.Shards = 16
	c.startInstance(shardjob.Config{}, newWorkflow("w", big, c.newStep("next", nil, "big")))
	run := c.runWorkflow("w", "")
	c.assertRunState(run, "failed: big=succeeded next=failed")
	assertContains(t, run.Message, "the limit is 256000")
}

func TestNestingNeedsNoSlots(t *testing.T) {
	c := newTestCluster(t)
	left := newWorkflow("left", c.newStep("a", nil), c.newStep("b", newOutputHandler("from left"), "a"))
	left.Output = "b"
	all := []workflow.Workflow{left, newWorkflow("right", c.newStep("a", nil))}
	for i := range 3 {
		all = append(all, newWorkflow(fmt.Sprint("parent", i), c.newStep("first", newOutputHandler("from above")), newCallStep("l", "left", "first"), newCallStep("r", "right"), c.newStep("last", nil, "l", "r")))
	}
	in := c.prepareInstance(shardjob.Config{MaxConcurrent: 2}, all...)
	waiter := c.newStep("waiter", func(ctx context.Context, s *shardjob.Shard) error {
		return s.Wait(ctx, func(ctx context.Context, setWaitReason func(string)) error {
			setWaitReason("the parents")
			for i := range 3 {
				if _, err := c.Admin.Wait(ctx, fmt.Sprint("parent", i), "go"); err != nil {
					return err
				}
			}
			return nil
		})
	})
	waiter.Shards = 2
	c.RequireNoError(in.Register(waiter.Job))
	in.Start(context.Background())

	var requests []admin.Request
	for i := range 3 {
		requests = append(requests, c.SendTrigger(fmt.Sprint("parent", i), admin.TriggerOptions{ID: "go", Parameter: "p"}))
	}
	if outcome := c.Trigger("waiter", admin.TriggerOptions{}); outcome.State != admin.Succeeded {
		t.Errorf("the waiting runs ended as %+v", outcome)
	}
	for _, request := range requests {
		c.assertRunState(c.waitForRun(request), "succeeded: first=succeeded l=succeeded r=succeeded last=succeeded")
	}
	down, up := c.Attempts().ForJob("left.a"), c.getInput(c.Attempts().ForJob("parent0.last")[0])
	if len(down) != 3 || down[0].Parameter != "p" || string(c.getInput(down[0]).Parents["first"].Outputs[0]) != "from above" || string(up.Parents["l"].Outputs[0]) != "from left" {
		t.Errorf("the called workflow got %+v, and the step after it %+v", down, up)
	}
}

func TestDeeplyNestedCallsRunAndCyclesFail(t *testing.T) {
	c := newTestCluster(t)
	const depth = 35
	requireOutermostOutput := func(ctx context.Context, _ *shardjob.Shard) error {
		_, err := workflow.InputOf(ctx).Output("first0")
		return err
	}
	all := []workflow.Workflow{
		newWorkflow(fmt.Sprint("d", depth), c.newStep("a", requireOutermostOutput)), newWorkflow("ping", newCallStep("a", "pong")), newWorkflow("pong", newCallStep("a", "ping")),
	}
	for i := range depth {
		first := fmt.Sprint("first", i)
		all = append(all, newWorkflow(fmt.Sprint("d", i), c.newStep(first, nil), newCallStep("a", fmt.Sprint("d", i+1), first)))
	}
	c.startInstance(shardjob.Config{MaxConcurrent: 1}, all...)
	c.assertRunState(c.runWorkflow("d0", ""), "succeeded: first0=succeeded a=succeeded")
	assertContains(t, c.runWorkflow("ping", "").Message, "cycle: ping -> pong -> ping")
}

func TestPriorityIsTheWorkflowsThenTheStepsThenArrival(t *testing.T) {
	c := newTestCluster(t)
	ranked := func(name string, priority shardjob.Priority) workflow.Step {
		step := c.newStep(name, nil)
		step.Priority = priority
		return step
	}
	urgent := newWorkflow("urgent", newRemoteStep("low"), newRemoteStep("normal"))
	urgent.Priority = shardjob.PriorityHigh
	c.startInstance(shardjob.Config{}, newWorkflow("first", newRemoteStep("normal")), newWorkflow("second", newRemoteStep("normal"), newRemoteStep("highest")), urgent)
	busy := c.NewGate()
	worker := c.prepareInstance(shardjob.Config{MaxConcurrent: 1})
	c.RequireNoError(errors.Join(
		worker.Register(c.newStep("busy", busy.Wait).Job),
		workflow.RegisterStep(worker.Scheduler, "first", ranked("normal", 0).Job),
		workflow.RegisterStep(worker.Scheduler, "second", ranked("normal", 0).Job),
		workflow.RegisterStep(worker.Scheduler, "second", ranked("highest", shardjob.PriorityHighest).Job),
		workflow.RegisterStep(worker.Scheduler, "urgent", ranked("low", shardjob.PriorityLow).Job),
		workflow.RegisterStep(worker.Scheduler, "urgent", ranked("normal", 0).Job),
	))
	worker.Start(context.Background())
	c.SendTrigger("busy", admin.TriggerOptions{})
	c.WaitForAttempts("busy", 1)
	slot := "=waiting[a slot on " + worker.ID + "]"
	c.waitForRunState(c.SendTrigger("first", admin.TriggerOptions{}), "running: normal"+slot)
	c.waitForRunState(c.SendTrigger("second", admin.TriggerOptions{}), "running: normal"+slot+" highest"+slot)
	c.waitForRunState(c.SendTrigger("urgent", admin.TriggerOptions{}), "running: low"+slot+" normal"+slot)
	busy.Open()

	c.WaitForAttempts("", 6)
	var order []string
	for _, call := range c.Attempts()[1:] {
		order = append(order, call.Job)
	}
	if want := []string{"urgent.normal", "urgent.low", "second.highest", "first.normal", "second.normal"}; !slices.Equal(order, want) {
		t.Errorf("steps ran in the order %v, want %v", order, want)
	}
}

func TestTimeoutStopsTheSteps(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, c *testCluster) {
		w := newWorkflow("w", c.newStep("a", c.NewGate().Wait), c.newStep("b", nil, "a"))
		w.Timeout = 3 * time.Second
		c.startInstance(shardjob.Config{}, w)
		run := c.runWorkflow("w", "")
		c.assertRunState(run, "timed_out: a=stopped b=interrupted")
		assertContains(t, run.Message, "timed out after 3s")
	})
}

func TestAdminShowsTheGraph(t *testing.T) {
	c := newTestCluster(t)
	w := newWorkflow("w", newCallStep("b", "child", "a"), c.newStep("a", nil), withWhen(workflow.Always, c.newStep("c", nil)))
	w.Timeout, w.OnFailure = time.Hour, workflow.End
	c.startInstance(shardjob.Config{}, w)
	graph, err := c.Admin.Workflow(c.Ctx, "w")
	c.RequireNoError(err)
	if got, want := fmt.Sprint(graph), "{w end 1h0m0s [{a [] false success <nil>  w.a false} {b [a] false success <nil>  child true} {c [a b] true always <nil>  w.c false}]}"; got != want {
		t.Errorf("the graph is %s, want %s", got, want)
	}
	if _, err := c.Admin.Workflow(c.Ctx, "w.a"); !errors.Is(err, admin.ErrNoWorkflow) {
		t.Errorf("a step's job as a workflow: %v", err)
	}
	if _, err := c.Admin.WorkflowRun(c.Ctx, "w", admin.WorkflowQuery{}); !errors.Is(err, admin.ErrNoFire) {
		t.Errorf("the run of a workflow that has none: %v", err)
	}
	jobs, err := c.Admin.Jobs(c.Ctx)
	if c.RequireNoError(err); !jobs[0].IsWorkflow() || jobs[0].StepOf() != "" || jobs[1].IsWorkflow() || jobs[1].StepOf() != "w" {
		t.Errorf("the jobs are %+v", jobs)
	}
	assertContains(t, fmt.Sprint(c.Admin.SetShards(c.Ctx, "w", 2)), "a workflow has one item")
}

func TestAParameterThatDoesNotFitACallIsRejectedOnlyForAWorkflow(t *testing.T) {
	c := newTestCluster(t)
	const want = "the limit for a workflow is 256000"
	options := admin.TriggerOptions{Parameter: strings.Repeat("x", 256000)}
	w := newWorkflow("w", c.newStep("a", nil))
	c.startInstance(shardjob.Config{}, w)
	_, err := c.Admin.Trigger(c.Ctx, "w", options)
	assertContains(t, fmt.Sprint(err), want)
	c.RequireOutcome(c.SendTrigger("w.a", options), admin.Succeeded)
	w.Parameter = options.Parameter
	assertContains(t, fmt.Sprint(w.Validate()), want)
}

package workflow_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/journal"
	"github.com/shardjob/shardjob/shardjobtest/memetcd"
	"github.com/shardjob/shardjob/workflow"
)

// runWithFakeClock calls test on a cluster whose clock starts at midnight.
func runWithFakeClock(t *testing.T, test func(t *testing.T, c *testCluster)) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := &testCluster{Cluster: cluster.NewOn(t, memetcd.NewClient(t), "test")}
		c.Ctx, c.Defaults.LeaseTTL, c.Defaults.DrainTimeout = t.Context(), 10*time.Second, time.Second
		test(t, c)
	})
}

func newSleepingHandler(duration time.Duration) shardjob.Handler {
	return func(ctx context.Context, _ *shardjob.Shard) error {
		select {
		case <-time.After(duration):
			return nil
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

func TestModesThatHaveNoMeaningAreRefused(t *testing.T) {
	t.Parallel()
	step := workflow.Step{Name: "a", Handler: cluster.Succeed}
	for field, job := range map[string]shardjob.Job{"Continuous": {Continuous: true}, "Broadcast": {Broadcast: true}, "Pool": {Pool: "p"}} {
		job.Name = "w"
		assertContains(t, fmt.Sprint(workflow.Workflow{Job: job, Steps: []workflow.Step{step}}.Validate()), field+": ")
	}
	for field, job := range map[string]shardjob.Job{
		"Continuous": {Continuous: true}, "Broadcast": {Broadcast: true}, "FixedDelay": {FixedDelay: time.Second},
		"Overlap": {Overlap: shardjob.OverlapCancel}, "MaxOverlap": {MaxOverlap: 2}, "PauseAfterFailures": {PauseAfterFailures: 1},
	} {
		job.Name, job.Handler = "a", cluster.Succeed
		assertContains(t, fmt.Sprint(newWorkflow("w", workflow.Step{Job: job}).Validate()), `step "a": `+field+": ")
	}
}

func TestAFixedDelayWorkflowRepeatsAndResumes(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, c *testCluster) {
		failOnce := func(context.Context, *shardjob.Shard) error {
			if len(c.Attempts().ForJob("w.b")) == 1 {
				return errors.New("the first call fails")
			}
			return nil
		}
		w := newWorkflow("w", c.newStep("a", newSleepingHandler(10*time.Second)), c.newStep("b", failOnce, "a"))
		w.FixedDelay = time.Minute
		c.startInstance(shardjob.Config{}, w)
		synctest.Sleep(30 * time.Second)
		c.assertRunState(c.waitForRun(c.submitRerun("w", admin.RerunOptions{})), "succeeded: a=succeeded(kept) b=succeeded")
		synctest.Sleep(59 * time.Second)
		c.assertCallCounts("w.a=1 w.b=2")
		synctest.Sleep(15 * time.Second)
		c.assertCallCounts("w.a=2 w.b=3")
	})
}

func TestOverlapCancelStopsTheStepsOfASupersededRun(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, c *testCluster) {
		w := newWorkflow("w", c.newStep("a", newSleepingHandler(time.Hour)), withWhen(workflow.Always, c.newStep("b", nil, "a")))
		w.Cron, w.Overlap = "@every 1m", shardjob.OverlapCancel
		c.startInstance(shardjob.Config{}, w)
		synctest.Sleep(2*time.Minute + 5*time.Second)
		c.assertCallCounts("w.a=2")
		c.waitForStop("w.a")
		first := c.Must(c.Admin.WorkflowRun(c.Ctx, "w", admin.WorkflowQuery{FireTime: c.Attempts()[0].Fire}))
		if c.assertRunState(first, "stopped: a=stopped b=interrupted"); first.Reason != "overlap" {
			t.Errorf("the reason is %q", first.Reason)
		}
	})
}

func TestOverlapAllowOverlapsStepsWithinTheirPool(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, c *testCluster) {
		step := c.newStep("a", newSleepingHandler(time.Hour))
		step.Pool = "warehouse"
		w := newWorkflow("w", step)
		w.Cron, w.Overlap = "@every 1m", shardjob.OverlapAllow
		c.startInstance(shardjob.Config{Pools: map[string]int{"warehouse": 2}}, w)
		synctest.Sleep(3*time.Minute + 5*time.Second)
		if c.assertCallCounts("w.a=2"); slices.ContainsFunc(c.Attempts(), (*journal.Attempt).HasEnded) {
			t.Errorf("an attempt has ended: %v", c.Attempts())
		}
	})
}

func TestStepsExchangeTypedValues(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, c *testCluster) {
		multiply := c.newStep("multiply", shardjob.NewTypedHandler(func(_ context.Context, s *shardjob.Shard, factor int) (int, error) {
			return factor * (s.Item + 1), nil
		}))
		multiply.Shards = 2
		check := func(ctx context.Context, _ *shardjob.Shard) error {
			if _, err := workflow.InputOf(ctx).DecodeOutputs[string]("multiply"); err == nil {
				t.Error("numbers were decoded as strings")
			}
			outputs, err := workflow.InputOf(ctx).DecodeOutputs[int]("multiply")
			if expected := map[int]int{0: 7, 1: 14}; !maps.Equal(outputs, expected) {
				t.Errorf("the outputs are %v, expected %v", outputs, expected)
			}
			return err
		}
		c.startInstance(shardjob.Config{}, newWorkflow("w", multiply, c.newStep("between", nil, "multiply"), c.newStep("check", check, "between")))
		c.RequireOutcome(c.Must(c.Admin.TriggerWith(c.Ctx, "w", 7, admin.TriggerOptions{})), admin.Succeeded)
		c.assertCallCounts("w.between=1 w.check=1 w.multiply=2")
	})
}

func TestDecodeOutputsRefusesAStepThatDidNotComplete(t *testing.T) {
	t.Parallel()
	for state, isComplete := range map[admin.State]bool{
		admin.Succeeded: true, admin.Skipped: true, admin.Failed: false, admin.TimedOut: false, admin.Stopped: false, admin.Interrupted: false,
	} {
		input := workflow.Input{Parents: map[string]workflow.Parent{"pay": {State: state, Outputs: map[int][]byte{0: []byte("7")}}}}
		if outputs, err := input.DecodeOutputs[int]("pay"); (err == nil) != isComplete {
			t.Errorf("a step with the state %s gives the outputs %v and the error %v", state, outputs, err)
		}
	}
}

func TestOverlapCancelStopsTheStepsOfARunThatHasNoDriver(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, c *testCluster) {
		c.startStepService("w", c.newStep("a", newSleepingHandler(time.Hour)))
		w := newWorkflow("w", newRemoteStep("a"))
		w.Cron, w.Overlap = "@every 1m", shardjob.OverlapCancel
		driver := c.startInstance(shardjob.Config{}, w)
		synctest.Sleep(90 * time.Second)
		driver.Crash()
		synctest.Sleep(time.Minute)
		c.startInstance(shardjob.Config{}, w)
		synctest.Sleep(15 * time.Second)
		c.waitForStop("w.a")
		c.assertCallCounts("w.a=2")
	})
}

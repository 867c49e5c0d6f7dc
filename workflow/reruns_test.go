package workflow_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/workflow"
)

// rerunAndWait reruns a job and checks the outcome's state.
func (c *testCluster) rerunAndWait(job string, options admin.RerunOptions, want admin.State) {
	c.T.Helper()
	outcome, err := c.Admin.Wait(c.Ctx, job, c.submitRerun(job, options).ID)
	if c.RequireNoError(err); outcome.State != want {
		c.T.Fatalf("the rerun of %s ended as %s (%s), want %s", job, outcome.State, outcome.Message, want)
	}
}

func TestResumeAdoptsARerunOfTheCalledWorkflow(t *testing.T) {
	c := newTestCluster(t)
	failOnce := failFirstCalls(1)
	child := newWorkflow("child", c.newStep("a", nil), c.newStep("b", func(ctx context.Context, s *shardjob.Shard) error {
		return errors.Join(failOnce(ctx, s), s.SetOutput([]byte("table")))
	}, "a"))
	child.Output = "b"
	c.startInstance(shardjob.Config{}, child,
		newWorkflow("parent", newCallStep("sub", "child"), c.newStep("next", nil, "sub"), withWhen(workflow.Always, c.newStep("clean", nil, "sub"))))
	c.assertRunState(c.runWorkflow("parent", ""), "failed: sub=failed next=interrupted(sub) clean=succeeded")
	c.rerunAndWait("child", admin.RerunOptions{}, admin.Succeeded)

	c.assertRunState(c.waitForRun(c.submitRerun("parent", admin.RerunOptions{})), "succeeded: sub=succeeded(kept) next=succeeded clean=succeeded")
	c.assertCallCounts("child.a=1 child.b=2 parent.clean=2 parent.next=1")
	if got := c.getInput(c.Attempts().ForJob("parent.next")[0]).Parents["sub"].Outputs[0]; string(got) != "table" {
		t.Errorf("next got the output %q, want that of the rerun", got)
	}
}

func TestResumeWaitsForAnOpenRerunOfANestedStep(t *testing.T) {
	c := newTestCluster(t)
	failOnce, release := failFirstCalls(1), c.NewGate()
	c.startInstance(shardjob.Config{}, newWorkflow("parent", newCallStep("sub", "child")), newWorkflow("child", c.newStep("a", func(ctx context.Context, s *shardjob.Shard) error {
		if err := failOnce(ctx, s); err != nil {
			return err
		}
		return release.Wait(ctx, s)
	})))
	c.runWorkflow("parent", "")
	rerun := c.submitRerun("child.a", admin.RerunOptions{})
	c.WaitForAttempts("child.a", 2)
	resumed := c.submitRerun("parent", admin.RerunOptions{})
	c.waitForStatus("child", rerun.ID)
	release.Open()
	c.assertRunState(c.waitForRun(resumed), "succeeded: sub=succeeded")
	c.assertCallCounts("child.a=2")
}

func TestResumeKeepsTheOutputsOfItemsThatAnOperatorReran(t *testing.T) {
	c := newTestCluster(t)
	var attempts [3]atomic.Int64
	pay := c.newStep("pay", func(ctx context.Context, s *shardjob.Shard) error {
		if attempts[s.Item].Add(1) <= int64(s.Item) {
			return errors.New("injected failure")
		}
		return outputItemIndex(ctx, s)
	})
	pay.Shards = 3
	c.startInstance(shardjob.Config{}, newWorkflow("w", pay, c.newStep("sum", nil, "pay")))
	c.runWorkflow("w", "")
	c.rerunAndWait("w.pay", admin.RerunOptions{}, admin.Failed)

	c.assertRunState(c.waitForRun(c.submitRerun("w", admin.RerunOptions{})), "succeeded: pay=succeeded sum=succeeded")
	c.assertCallCounts("w.pay=6 w.sum=1")
	if got, want := c.getInput(c.Attempts().ForJob("w.sum")[0]).Parents["pay"].Outputs, (map[int][]byte{0: {'0'}, 1: {'1'}, 2: {'2'}}); !maps.EqualFunc(got, want, bytes.Equal) {
		t.Errorf("sum got the outputs %v, want %v", got, want)
	}
}

func TestResumeUsesTheNewestResultOfAStepThatHadSucceeded(t *testing.T) {
	for name, test := range map[string]struct {
		rerunState admin.State
		wantRun    string
		wantOutput string
	}{
		"rerun succeeded": {admin.Succeeded, "succeeded: extract=succeeded(kept) load=succeeded", "2"},
		"rerun failed":    {admin.Failed, "succeeded: extract=succeeded load=succeeded", "3"},
	} {
		t.Run(name, func(t *testing.T) {
			c := newTestCluster(t)
			var version atomic.Int64
			c.startInstance(shardjob.Config{}, newWorkflow("w", c.newStep("extract", func(_ context.Context, s *shardjob.Shard) error {
				if version.Add(1) == 2 && test.rerunState == admin.Failed {
					return errors.New("injected failure")
				}
				return s.SetOutput(fmt.Append(nil, version.Load()))
			}), c.newStep("load", failFirstCalls(1), "extract")))
			c.runWorkflow("w", "")
			c.rerunAndWait("w.extract", admin.RerunOptions{All: true}, test.rerunState)

			c.assertRunState(c.waitForRun(c.submitRerun("w", admin.RerunOptions{})), test.wantRun)
			if got := c.getInput(c.Attempts().ForJob("w.load")[1]).Parents["extract"].Outputs[0]; string(got) != test.wantOutput {
				t.Errorf("load got the output %q, want %q", got, test.wantOutput)
			}
		})
	}
}

func TestResumeDoesNotAdoptARerunThatSkippedADisabledItem(t *testing.T) {
	c := newTestCluster(t)
	var failed sync.Map
	pay := c.newStep("pay", func(_ context.Context, s *shardjob.Shard) error {
		if _, repeated := failed.LoadOrStore(s.Item, true); !repeated {
			return errors.New("injected failure")
		}
		return nil
	})
	pay.Shards = 2
	c.startInstance(shardjob.Config{}, newWorkflow("w", pay))
	c.runWorkflow("w", "")
	c.RequireNoError(c.Admin.DisableItems(c.Ctx, "w.pay", 1))
	c.rerunAndWait("w.pay", admin.RerunOptions{}, admin.Skipped)
	c.RequireNoError(c.Admin.EnableItems(c.Ctx, "w.pay", 1))

	c.assertRunState(c.waitForRun(c.submitRerun("w", admin.RerunOptions{})), "succeeded: pay=succeeded")
	c.assertCallCounts("w.pay=4")
}

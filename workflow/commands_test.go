package workflow_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/internal/workflowstore"
	"github.com/shardjob/shardjob/standalone"
	"github.com/shardjob/shardjob/workflow"
)

// failFirstCalls returns a handler that fails its first failureCount calls.
func failFirstCalls(failureCount int64) shardjob.Handler {
	var calls atomic.Int64
	return func(context.Context, *shardjob.Shard) error {
		if calls.Add(1) <= failureCount {
			return errors.New("injected failure")
		}
		return nil
	}
}

func TestStartFromAStep(t *testing.T) {
	c := newTestCluster(t)
	c.startInstance(shardjob.Config{}, newWorkflow("w", c.newStep("a", nil), c.newStep("b", nil, "a"), c.newStep("side", nil, "a"), c.newStep("c", failFirstCalls(1), "b", "side")))
	_, err := c.Admin.StartWorkflow(c.Ctx, "w", admin.StartOptions{From: []string{"x"}})
	assertContains(t, fmt.Sprint(err), `no step "x"`)

	request, err := c.Admin.StartWorkflow(c.Ctx, "w", admin.StartOptions{From: []string{"b"}, Parameter: "p"})
	c.RequireNoError(err)
	c.assertRunState(c.waitForRun(request), "failed: a=skipped b=succeeded side=skipped c=failed")
	c.assertRunState(c.waitForRun(c.submitRerun("w", admin.RerunOptions{})), "succeeded: a=skipped(kept) b=succeeded(kept) side=skipped(kept) c=succeeded")
	c.assertCallCounts("w.b=1 w.c=2")
	if got := c.Attempts().ForJob("w.b")[0].Parameter; got != "p" {
		t.Errorf("the parameter is %q", got)
	}
}

// triggerAndPause triggers workflow "w", whose step "a" blocks, pauses it, and waits for its driver to yield.
func (c *testCluster) triggerAndPause(steps string) admin.Request {
	c.T.Helper()
	request := c.SendTrigger("w", admin.TriggerOptions{})
	c.WaitForAttempts("w.a", 1)
	c.RequireNoError(c.Admin.Pause(c.Ctx, "w"))
	c.waitForRunState(request, "pending: "+steps)
	return request
}

func TestPauseLetsRunningStepsFinish(t *testing.T) {
	c := newTestCluster(t)
	a := c.NewGate()
	c.startInstance(shardjob.Config{}, newWorkflow("w", c.newStep("a", a.Wait), c.newStep("b", nil, "a")))
	request := c.triggerAndPause("a=running b=pending[step a]")
	a.Open()
	c.waitForRunState(request, "pending: a=succeeded b=waiting[the workflow to be resumed]")
	c.assertCallCounts("w.a=1")
	c.RequireNoError(c.Admin.Resume(c.Ctx, "w"))
	c.assertRunState(c.waitForRun(request), "succeeded: a=succeeded b=succeeded")
	c.assertCallCounts("w.a=1 w.b=1")
}

func TestTimeoutCountsFromTheRunsStart(t *testing.T) {
	c := newTestCluster(t)
	a := c.NewGate()
	w := newWorkflow("w", c.newStep("a", a.Wait), c.newStep("b", nil, "a"))
	w.Timeout = time.Hour
	c.startInstance(shardjob.Config{}, w)
	request := c.triggerAndPause("a=running b=pending[step a]")
	a.Open()
	c.waitForRunState(request, "pending: a=succeeded b=waiting[the workflow to be resumed]")

	// Move the run's start back by one hour.
	key := c.listKeys("flows/heads/")[0]
	stored, err := c.Etcd.Get(c.Ctx, key)
	c.RequireNoError(err)
	head, err := record.Decode[workflowstore.Head](stored.Kvs[0].Value)
	c.RequireNoError(err)
	head.Started = head.Started.Add(-time.Hour)
	_, err = c.Etcd.Put(c.Ctx, key, record.Encode(head))
	c.RequireNoError(err)

	c.RequireNoError(c.Admin.Resume(c.Ctx, "w"))
	c.assertRunState(c.waitForRun(request), "timed_out: a=succeeded b=interrupted")
}

func TestStopReachesStepsAndCalledWorkflows(t *testing.T) {
	c := newTestCluster(t)
	c.startInstance(shardjob.Config{},
		newWorkflow("w", c.newStep("a", c.NewGate().Wait), newCallStep("sub", "child"), c.newStep("b", nil, "a"), withWhen(workflow.OnFailure, c.newStep("c", nil, "a"))),
		newWorkflow("child", c.newStep("a", c.NewGate().Wait)))
	request := c.SendTrigger("w", admin.TriggerOptions{})
	c.waitForRunState(request, "running: a=running sub=running b=pending[step a] c=pending[step a]")
	c.WaitForAttempts("", 2)
	_, err := c.Admin.Stop(c.Ctx, "w", admin.StopOptions{Request: request.ID})
	c.RequireNoError(err)
	c.assertRunState(c.waitForRun(request), "stopped: a=stopped sub=stopped b=interrupted c=interrupted")
	c.waitForStop("child.a")
	c.assertCallCounts("child.a=1 w.a=1")
}

func TestStopOfAPausedRunReachesItsSteps(t *testing.T) {
	c := newTestCluster(t)
	a := c.NewGate()
	c.startInstance(shardjob.Config{}, newWorkflow("w", c.newStep("first", nil), c.newStep("a", a.Wait, "first"), c.newStep("b", nil, "a")))
	request := c.triggerAndPause("first=succeeded a=running b=pending[step a]")
	_, err := c.Admin.Stop(c.Ctx, "w", admin.StopOptions{})
	c.RequireNoError(err)
	c.waitForStop("w.a")
	c.waitForRunState(request, "stopped: first=succeeded a=stopped b=interrupted")

	a.Open()
	c.waitForRun(request)
	c.assertRunState(c.waitForRun(c.submitRerun("w", admin.RerunOptions{})), "succeeded: first=succeeded(kept) a=succeeded b=succeeded")
	c.assertRunState(c.waitForRun(request), "stopped: first=succeeded a=stopped b=interrupted")
}

func TestStopBetweenHoldersReachesTheSteps(t *testing.T) {
	c := newTestCluster(t)
	c.startStepService("w", c.newStep("a", c.NewGate().Wait))
	driver := c.startInstance(shardjob.Config{}, newWorkflow("w", newRemoteStep("a")))
	request := c.SendTrigger("w", admin.TriggerOptions{})
	c.WaitForAttempts("w.a", 1)
	c.RequireNoError(driver.Stop())
	_, err := c.Admin.Stop(c.Ctx, "w", admin.StopOptions{Request: request.ID})
	c.RequireNoError(err)
	c.waitForStop("w.a")
}

func TestAStepThatIsStoppedAloneFailsTheRun(t *testing.T) {
	c := newTestCluster(t)
	c.startInstance(shardjob.Config{}, newWorkflow("w", c.newStep("a", c.NewGate().Wait), c.newStep("b", nil, "a"), withWhen(workflow.OnFailure, c.newStep("c", nil))))
	request := c.SendTrigger("w", admin.TriggerOptions{})
	c.WaitForAttempts("w.a", 1)
	_, err := c.Admin.Stop(c.Ctx, "w.a", admin.StopOptions{})
	c.RequireNoError(err)
	c.assertRunState(c.waitForRun(request), "failed: a=stopped b=interrupted(a) c=succeeded")
}

func TestResumeKeepsWhatSucceededThroughARestart(t *testing.T) {
	c := newTestCluster(t)
	b := c.newStep("b", failFirstCalls(4), "a")
	b.Retry = shardjob.Retry{Max: 2, Delay: time.Millisecond}
	w := newWorkflow("w", c.newStep("a", newOutputHandler("value")), b, withWhen(workflow.Always, c.newStep("clean", nil)))
	w.Parameter = "original"
	in := c.startInstance(shardjob.Config{}, w)
	date := time.Date(2026, 3, 1, 0, 0, 0, 0, time.UTC)
	first := c.waitForRun(c.SendTrigger("w", admin.TriggerOptions{FireTime: date}))
	c.assertRunState(first, "failed: a=succeeded b=failed clean=succeeded")
	c.RequireNoError(in.Stop())
	w.Parameter = "changed"
	c.startInstance(shardjob.Config{}, w)

	resumed := c.waitForRun(c.submitRerun("w", admin.RerunOptions{}))
	c.assertRunState(resumed, "succeeded: a=succeeded(kept) b=succeeded clean=succeeded")
	c.assertCallCounts("w.a=1 w.b=5 w.clean=2")
	if last := c.Attempts().ForJob("w.b")[4]; last.Parameter != "original" || !last.Fire.Equal(date) || string(c.getInput(last).Parents["a"].Outputs[0]) != "value" || resumed.Resumes != first.ID {
		t.Errorf("the resumed step got %+v, in a run that resumes %q", last, resumed.Resumes)
	}

	c.assertRunState(c.waitForRun(c.submitRerun("w", admin.RerunOptions{All: true})), "succeeded: a=succeeded b=succeeded clean=succeeded")
	if again := c.Attempts().ForJob("w.a")[1]; again.Parameter != "original" || !again.Fire.Equal(date) {
		t.Errorf("the step that ran again got %+v", again)
	}
}

func TestResumeKeepsTheItemsAndCalledStepsThatSucceeded(t *testing.T) {
	c := newTestCluster(t)
	twice := failFirstCalls(2)
	pay := c.newStep("pay", func(ctx context.Context, s *shardjob.Shard) error {
		if err := s.SetOutput(fmt.Append(nil, "paid", s.Item)); err != nil || s.Item != 1 {
			return err
		}
		return twice(ctx, s)
	})
	pay.Shards = 3
	c.startInstance(shardjob.Config{},
		newWorkflow("w", pay, newCallStep("sub", "child"), c.newStep("sum", nil, "pay", "sub")),
		newWorkflow("child", c.newStep("a", nil), c.newStep("b", failFirstCalls(2), "a")))
	c.assertRunState(c.runWorkflow("w", ""), "failed: pay=failed sub=failed sum=interrupted(pay)")
	c.assertRunState(c.waitForRun(c.submitRerun("w", admin.RerunOptions{})), "failed: pay=failed sub=failed sum=interrupted(pay)")
	c.assertRunState(c.waitForRun(c.submitRerun("w", admin.RerunOptions{})), "succeeded: pay=succeeded sub=succeeded sum=succeeded")
	c.assertCallCounts("child.a=1 child.b=3 w.pay=5 w.sum=1")
	assertContains(t, fmt.Sprintf("%s", slices.SortedFunc(maps.Values(c.getInput(c.Attempts().ForJob("w.sum")[0]).Parents["pay"].Outputs), bytes.Compare)), "[paid0 paid1 paid2]")
}

func TestACorruptPageOfAnotherFireDoesNotBlockAResume(t *testing.T) {
	c := newTestCluster(t)
	once := failFirstCalls(1)
	pay := c.newStep("pay", func(ctx context.Context, s *shardjob.Shard) error {
		if s.Parameter == "fail" && s.Item == 1 {
			return once(ctx, s)
		}
		return nil
	})
	pay.Shards = 2
	c.startInstance(shardjob.Config{}, newWorkflow("w", pay))
	date := time.Date(2026, 3, 1, 0, 0, 0, 0, time.UTC)
	c.assertRunState(c.waitForRun(c.SendTrigger("w", admin.TriggerOptions{FireTime: date})), "succeeded: pay=succeeded")
	pages, err := c.Etcd.Get(c.Ctx, c.Key("execution/w.pay/runs/"), clientv3.WithPrefix())
	c.RequireNoError(err)
	_, err = c.Etcd.Put(c.Ctx, string(pages.Kvs[0].Key), "damaged")
	c.RequireNoError(err)
	c.assertRunState(c.waitForRun(c.SendTrigger("w", admin.TriggerOptions{FireTime: date, Parameter: "fail"})), "failed: pay=failed")
	c.assertRunState(c.waitForRun(c.submitRerun("w", admin.RerunOptions{})), "succeeded: pay=succeeded")
	c.assertCallCounts("w.pay=5")
}

func TestResumingTwiceRunsNothingTwice(t *testing.T) {
	c := newTestCluster(t)
	w := newWorkflow("w", c.newStep("a", nil), c.newStep("b", failFirstCalls(1), "a"))
	in := c.startInstance(shardjob.Config{}, w)
	c.runWorkflow("w", "")
	c.RequireNoError(in.Stop())
	first, second := c.submitRerun("w", admin.RerunOptions{}), c.submitRerun("w", admin.RerunOptions{})
	c.startInstance(shardjob.Config{}, w)
	c.assertRunState(c.waitForRun(first), "succeeded: a=succeeded(kept) b=succeeded")
	c.assertRunState(c.waitForRun(second), "succeeded: a=succeeded(kept) b=succeeded(kept)")
}

func TestBackfillInOrder(t *testing.T) {
	c := newTestCluster(t)
	w := newWorkflow("w", c.newStep("a", nil), c.newStep("b", nil, "a"))
	w.Cron = "@yearly"
	c.startInstance(shardjob.Config{}, w)
	from := time.Date(2020, 1, 1, 0, 0, 0, 0, time.UTC)
	request, err := c.Admin.Backfill(c.Ctx, "w", admin.BackfillOptions{From: from, Through: from.AddDate(2, 0, 0)})
	c.RequireNoError(err)
	c.waitForRun(request)
	got := ""
	for _, call := range c.Attempts() {
		got += fmt.Sprint(call.Job, "@", call.Fire.Year(), " ")
	}
	if want := "w.a@2020 w.b@2020 w.a@2021 w.b@2021 w.a@2022 w.b@2022 "; got != want {
		t.Errorf("the calls are %q, want %q", got, want)
	}
}

func TestDeleteRemovesTheStepsJobs(t *testing.T) {
	c := newTestCluster(t)
	c.startStepService("w", c.newStep("far", nil))
	in := c.startInstance(shardjob.Config{}, newWorkflow("w", c.newStep("old", nil)), newWorkflow("w2", c.newStep("a", nil)))
	c.runWorkflow("w", "")
	c.RequireNoError(workflow.Replace(in.Scheduler, newWorkflow("w", c.newStep("a", c.NewGate().Wait), newRemoteStep("far"), newCallStep("sub", "w2"))))
	c.waitForStepInGraph("w", "a")
	c.SendTrigger("w", admin.TriggerOptions{})
	c.WaitForAttempts("w.a", 1)

	c.RequireNoError(c.Admin.Delete(c.Ctx, "w"))
	c.waitForStop("w.a")
	names, err := c.Admin.JobNames(c.Ctx)
	if left := append(c.listKeys("/w/"), c.listKeys("/w.")...); err != nil || fmt.Sprint(names) != "[w2 w2.a]" || len(left) > 0 {
		t.Errorf("the jobs are %v (%v), and these keys are left: %v", names, err, left)
	}
}

// waitForStepInGraph waits until the active graph has step.
func (c *testCluster) waitForStepInGraph(name, step string) {
	c.T.Helper()
	testbed.WaitUntil(c.T, "the graph with "+step, func() bool {
		graph, err := c.Admin.Workflow(c.Ctx, name)
		return err == nil && slices.ContainsFunc(graph.Steps, func(s admin.Step) bool { return s.Name == step })
	})
}

func TestOldRunsFitASmallEtcd(t *testing.T) {
	t.Parallel()
	server, err := standalone.Start(t.Context(), standalone.Config{Dir: t.TempDir(), QuotaBytes: 8 << 20, UnsafeNoFsync: true, Logger: testbed.NewLog(t).Logger})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(server.Close)
	c := newTestClusterOn(t, server.Client())
	c.startInstance(shardjob.Config{}, newWorkflow("w", c.newStep("a", newOutputHandler(strings.Repeat("x", 16<<10)))))
	for range 8 {
		c.runWorkflow("w", "")
	}
	if heads := c.listKeys("flows/heads/"); len(heads) != 4 {
		t.Errorf("want the three runs that fit in 64 KiB and the last, and have %v", heads)
	}
}

func TestOldRunsArePrunedAndThenCannotBeResumed(t *testing.T) {
	c := newTestCluster(t)
	c.startInstance(shardjob.Config{}, newWorkflow("w", c.newStep("a", nil), c.newStep("b", failFirstCalls(101), "a")))
	oldest := c.runWorkflow("w", "")
	for range 102 {
		c.Trigger("w", admin.TriggerOptions{})
	}
	if heads, bodies := len(c.listKeys("flows/heads/")), len(c.listKeys("flows/runs/")); heads != 102 || bodies != 3*102 {
		t.Errorf("%d runs with %d keys are stored, want 100 that failed and 2 that succeeded", heads, bodies)
	}
	assertContains(t, c.waitForRun(c.submitRerun("w", admin.RerunOptions{Request: oldest.Request})).Message, "no longer stored")
	c.assertCallCounts("w.a=103 w.b=103")
}

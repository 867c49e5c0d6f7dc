package workflow_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/workflow"
)

func failStep(context.Context, *shardjob.Shard) error { return errors.New("the step failed") }

func TestARunIsRunningWhileAnyOpenStepIsNotBlocked(t *testing.T) {
	c := newTestCluster(t)
	gate := c.NewGate()
	c.startInstance(shardjob.Config{}, newWorkflow("w", c.newStep("near", gate.Wait), newRemoteStep("far")))
	request := c.SendTrigger("w", admin.TriggerOptions{})
	const reason = `[an instance that has the job "w.far"]`
	c.waitForStatus("w", "is running step near, and waiting for step far, which waits for an instance")
	c.waitForRunState(request, "running: near=running far=waiting"+reason)
	gate.Open()
	c.waitForRunState(request, "waiting: near=succeeded far=waiting"+reason)
}

func TestTheDefaultRunIsTheNewestAfterAnOlderOneIsResumed(t *testing.T) {
	c := newTestCluster(t)
	c.startInstance(shardjob.Config{}, newWorkflow("w", c.newStep("a", failStep)))
	older := c.waitForRun(c.SendTrigger("w", admin.TriggerOptions{FireTime: time.Now().Add(-time.Hour)}))
	newer := c.runWorkflow("w", "")
	c.waitForRun(c.submitRerun("w", admin.RerunOptions{Request: older.Request}))
	if got := c.Must(c.Admin.WorkflowRun(c.Ctx, "w", admin.WorkflowQuery{})); got.ID != newer.ID {
		t.Errorf("the default run is %s, want %s", got.ID, newer.ID)
	}
}

func TestCallersDistinguishRunsThatHaveTheSameFireTime(t *testing.T) {
	c := newTestCluster(t)
	c.startInstance(shardjob.Config{}, newWorkflow("inner", c.newStep("a", failStep)), newWorkflow("outer", newCallStep("call", "inner")))
	fireTime := time.Date(2020, 1, 1, 0, 0, 0, 0, time.UTC)
	assertCallers := func(job, request string, want ...string) {
		t.Helper()
		var got []string
		for _, caller := range c.Must(c.Admin.Callers(c.Ctx, job, fireTime, request)) {
			got = append(got, fmt.Sprint(caller.Workflow, " ", caller.Step, " ", caller.Request, " ", caller.State))
		}
		if !slices.Equal(got, want) {
			t.Errorf("the callers of request %s of %s are %q, want %q", request, job, got, want)
		}
	}
	for _, id := range []string{"first", "second"} {
		call := c.waitForRun(c.SendTrigger("outer", admin.TriggerOptions{ID: id, FireTime: fireTime})).Steps[0].Request
		step := c.Must(c.Admin.WorkflowRun(c.Ctx, "inner", admin.WorkflowQuery{Request: call})).Steps[0].Request
		assertCallers("inner.a", step, "outer call "+id+" failed", "inner a "+call+" failed")
		rerun := c.submitRerun("inner", admin.RerunOptions{Request: call})
		assertCallers("inner", rerun.ID, "outer call "+id+" failed")
		assertCallers("outer", id)
	}
}

func TestAfterAllMarksOnlyStepsWithoutDeclaredParents(t *testing.T) {
	c := newTestCluster(t)
	c.startInstance(shardjob.Config{}, newWorkflow("w",
		withWhen(workflow.OnFailure, newRemoteStep("alert")), newRemoteStep("page", "alert"), withWhen(workflow.Always, newRemoteStep("clean")),
		newRemoteStep("a"), newRemoteStep("b"), withWhen(workflow.OnFailure, newRemoteStep("undo", "a", "b")), newRemoteStep("c", "b")))
	var got []string
	for _, step := range c.Must(c.Admin.Workflow(c.Ctx, "w")).Steps {
		if step.AfterAll {
			got = append(got, step.Name)
		}
	}
	if want := []string{"alert", "clean"}; !slices.Equal(got, want) {
		t.Errorf("AfterAll is set for %q, want %q", got, want)
	}
}

package shardjob_test

import (
	"errors"
	"slices"
	"testing"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/workflow"
)

func TestARecreatedJobKeepsItsPause(t *testing.T) {
	c := newTestCluster(t)
	job := c.NewJob("pay", 3, nil)
	first := c.StartInstance("a", job)
	c.RequireNoError(c.Admin.DisableItems(c.Ctx, "pay", 1))
	c.RequireNoError(c.Admin.Pause(c.Ctx, "pay"))
	deleteJob := func() {
		t.Helper()
		c.RequireNoError(c.Admin.Delete(c.Ctx, "pay"))
		if _, err := c.Admin.Job(c.Ctx, "pay"); !errors.Is(err, admin.ErrNoJob) {
			t.Fatalf("reading the deleted job returned %v, want ErrNoJob", err)
		}
	}
	checkFirstSettings := func(wantPaused bool, wantDisabled ...int) {
		t.Helper()
		stored := c.WaitForJob("pay", func(j admin.Job) bool { return j.Count > 0 })
		if stored.Paused != wantPaused || !slices.Equal(stored.Disabled, wantDisabled) {
			t.Fatalf("got Paused %v and Disabled %v, want %v and %v", stored.Paused, stored.Disabled, wantPaused, wantDisabled)
		}
	}

	deleteJob()
	c.RequireNoError(first.Replace(job)) // as a reload does
	checkFirstSettings(true, 1)

	deleteJob()
	c.RequireNoError(first.Stop())
	second := c.StartInstance("b", job)
	checkFirstSettings(true, 1)

	c.RequireNoError(c.Admin.EnableItems(c.Ctx, "pay", 1))
	c.RequireNoError(c.Admin.Resume(c.Ctx, "pay"))
	deleteJob()
	c.RequireNoError(second.Replace(job))
	checkFirstSettings(false)
	c.WaitForFires("pay", 1)
}

func TestARecreatedWorkflowKeepsItsPausedSteps(t *testing.T) {
	c := newTestCluster(t)
	w := workflow.Workflow{Name: "w", Steps: []workflow.Step{{Job: c.NewManualJob("a", 1, nil)}, {Job: c.NewManualJob("b", 1, nil)}}}
	in := c.StartInstance("a")
	wantPaused := map[string]bool{"w": true, "w.a": true, "w.b": false}
	c.RequireNoError(workflow.Register(in.Scheduler, w))
	for name, paused := range wantPaused {
		if c.WaitForJob(name, func(j admin.Job) bool { return j.Count > 0 }); paused {
			c.RequireNoError(c.Admin.Pause(c.Ctx, name))
		}
	}
	c.RequireNoError(c.Admin.Delete(c.Ctx, "w"))
	c.RequireNoError(workflow.Replace(in.Scheduler, w))
	for name, want := range wantPaused {
		if got := c.WaitForJob(name, func(j admin.Job) bool { return j.Count > 0 }).Paused; got != want {
			t.Errorf("job %q has Paused %v, want %v", name, got, want)
		}
	}
}

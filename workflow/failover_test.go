package workflow_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/journal"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/shardjobtest"
	"github.com/shardjob/shardjob/workflow"
	"github.com/shardjob/shardjob/workflow/depend"
)

func TestParallelBackfillSurvivesADriverCrash(t *testing.T) {
	c := newTestCluster(t)
	from := time.Date(2026, 3, 1, 0, 0, 0, 0, time.UTC)
	through := from.AddDate(0, 0, 6)
	release := c.NewGate()
	c.startStepService("w", c.newStep("b", nil), c.newStep("a", func(ctx context.Context, s *shardjob.Shard) error {
		if s.FireTime.Before(from.AddDate(0, 0, 2)) || s.FireTime.After(through) {
			return nil
		}
		return release.Wait(ctx, s)
	}))
	w := newWorkflow("w", newRemoteStep("a"), newRemoteStep("b", "a"))
	w.Cron = "@daily"
	driver := c.startInstance(shardjob.Config{LeaseTTL: cluster.ShortTTL}, w)
	request, err := c.Admin.Backfill(c.Ctx, "w", admin.BackfillOptions{From: from, Through: through, Parallel: 3})
	c.RequireNoError(err)
	c.WaitForAttempts("w.a", 5)

	// A regular fire falls due around the time of the crash.
	var scheduledFire time.Time
	testbed.WaitUntil(t, "a schedule with a fire to come", func() bool {
		if time.Now().After(scheduledFire) {
			scheduledFire = time.Now().UTC().Add(3 * time.Second).Truncate(time.Second)
			c.RequireNoError(c.Admin.SetCron(c.Ctx, "w", scheduledFire.Format("5 4 15 * * *")))
		}
		job, err := c.Admin.Job(c.Ctx, "w")
		return err == nil && job.State == admin.JobScheduled && job.Next.Equal(scheduledFire) && job.Since.Before(scheduledFire)
	})
	driver.Crash()
	c.startInstance(shardjob.Config{}, w)
	testbed.WaitUntil(t, "the regular fire", func() bool {
		return slices.ContainsFunc(c.Attempts().ForJob("w.b"), func(call *journal.Attempt) bool { return call.Fire.Equal(scheduledFire) })
	})
	release.Open()

	outcome, err := c.Admin.Wait(c.Ctx, "w", request.ID)
	if err != nil || outcome.Tally[admin.Succeeded] != 7 {
		t.Fatalf("the backfill ended as %+v, %v", outcome, err)
	}
	regularFires := map[int64]bool{} // more than one if a schedule fired before the test saw it
	for _, call := range c.Attempts().FiredAfter(through) {
		regularFires[call.Fire.Unix()] = true
	}
	c.assertCallCounts(fmt.Sprintf("w.a=%d w.b=%[1]d", 7+len(regularFires)))
	for date := from; !date.After(through); date = date.AddDate(0, 0, 1) {
		i := slices.IndexFunc(c.Attempts().ForJob("w.a"), func(call *journal.Attempt) bool { return call.Fire.Equal(date) })
		if i < 0 {
			t.Fatalf("%v did not run", date)
		}
		start := c.Attempts().ForJob("w.a")[i].Start
		begun := slices.DeleteFunc(c.Attempts().ForJob("w.a"), func(call *journal.Attempt) bool { return call.Fire.After(through) || call.Start.After(start) })
		ended := slices.DeleteFunc(c.Attempts().ForJob("w.b"), func(call *journal.Attempt) bool { return call.Fire.After(through) || call.End.After(start) })
		if active := len(begun) - len(ended); active > 3 {
			t.Errorf("%d runs were active when that of %v started", active, date)
		}
	}
}

func TestAnOpenRunKeepsItsGraphThroughADeploy(t *testing.T) {
	c := newTestCluster(t)
	a := c.NewGate()
	c.startStepService("w", c.newStep("a", a.Wait))
	old := c.startInstance(shardjob.Config{LeaseTTL: cluster.ShortTTL}, newWorkflow("w", newRemoteStep("a"), c.newStep("b", nil, "a"), c.newStep("c", nil, "b")))
	request := c.SendTrigger("w", admin.TriggerOptions{})
	c.WaitForAttempts("w.a", 1)
	c.startInstance(shardjob.Config{}, newWorkflow("w", newRemoteStep("a"), c.newStep("b", nil, "a"), c.newStep("d", nil, "b")))
	old.Crash()
	c.waitForStepInGraph("w", "d")
	a.Open()

	const missing = `an instance that has the job "w.c"`
	c.waitForRunState(request, "waiting: a=succeeded b=succeeded c=waiting["+missing+"]")
	c.waitForStatus("w", "step c, which waits for "+missing)
	c.startStepService("w", c.newStep("c", nil))
	c.assertRunState(c.waitForRun(request), "succeeded: a=succeeded b=succeeded c=succeeded")
	c.assertRunState(c.runWorkflow("w", ""), "succeeded: a=succeeded b=succeeded d=succeeded")
	c.assertCallCounts("w.a=2 w.b=2 w.c=1 w.d=1")
}

func TestAStepWaitsForItsServiceToBeDeployed(t *testing.T) {
	c := newTestCluster(t)
	c.startInstance(shardjob.Config{}, newWorkflow("w", newRemoteStep("far"), c.newStep("near", nil)))
	request := c.SendTrigger("w", admin.TriggerOptions{})
	c.waitForRunState(request, `waiting: far=waiting[an instance that has the job "w.far"] near=succeeded`)
	c.waitForStatus("w", `step far, which waits for an instance that has the job "w.far"`)
	c.startStepService("w", c.newStep("far", nil))
	c.assertRunState(c.waitForRun(request), "succeeded: far=succeeded near=succeeded")
}

func TestReplaceKeepsADroppedStepForOpenRuns(t *testing.T) {
	c := newTestCluster(t)
	a := c.NewGate()
	in := c.startInstance(shardjob.Config{}, newWorkflow("w", c.newStep("a", a.Wait), c.newStep("c", nil, "a")))
	request := c.SendTrigger("w", admin.TriggerOptions{})
	c.WaitForAttempts("w.a", 1)
	c.RequireNoError(workflow.Replace(in.Scheduler, newWorkflow("w", c.newStep("a", nil), c.newStep("d", nil, "a"))))
	c.waitForStepInGraph("w", "d")
	a.Open()
	c.assertRunState(c.waitForRun(request), "succeeded: a=succeeded c=succeeded")
	c.assertRunState(c.runWorkflow("w", ""), "succeeded: a=succeeded d=succeeded")
}

func TestAWorkflowAndAStepWaitForOtherJobs(t *testing.T) {
	c := newTestCluster(t)
	in := c.prepareInstance(shardjob.Config{})
	w := newWorkflow("w", c.newStep("a", nil), c.newStep("b", nil, "a"))
	var err error
	w.Job, err = depend.Apply(in.Scheduler, w.Job, depend.Rule{Condition: depend.On("import")})
	c.RequireNoError(err)
	w.Steps[1].Job, err = depend.Apply(in.Scheduler, w.Steps[1].Job, depend.Rule{Condition: depend.On("rates")})
	c.RequireNoError(errors.Join(err, workflow.Register(in.Scheduler, w), in.Register(c.newStep("import", nil).Job), in.Register(c.newStep("rates", nil).Job)))
	in.Start(context.Background())

	date := admin.TriggerOptions{FireTime: time.Date(2026, 3, 1, 0, 0, 0, 0, time.UTC), Parameter: "p"}
	request := c.SendTrigger("w", date)
	c.waitForStatus("w", "import")
	c.assertCallCounts("")
	c.Trigger("import", date)
	testbed.WaitUntil(t, "the step to say what it waits for", func() bool {
		run, err := c.Admin.WorkflowRun(c.Ctx, "w", admin.WorkflowQuery{})
		return err == nil && len(run.Steps) == 2 && run.Steps[1].State == admin.Waiting && strings.Contains(run.Steps[1].WaitsFor, "rates")
	})
	c.Trigger("rates", date)
	c.assertRunState(c.waitForRun(request), "succeeded: a=succeeded b=succeeded")
	if got := c.Attempts().ForJob("w.b")[0].Parameter; got != "p" {
		t.Errorf("the parameter is %q", got)
	}
}

func TestARunThatHasBegunDoesNotWaitAgain(t *testing.T) {
	c := newTestCluster(t)
	a := c.NewGate()
	w := newWorkflow("w", c.newStep("a", a.Wait), c.newStep("b", nil, "a"))
	w.WaitFor = c.newStep("", nil).Handler
	c.startInstance(shardjob.Config{}, w)
	request := c.triggerAndPause("a=running b=pending[step a]")
	a.Open()
	c.RequireNoError(c.Admin.Resume(c.Ctx, "w"))
	c.waitForRun(request)
	c.assertCallCounts("w=1 w.a=1 w.b=1")
}

func TestAnOldDriverCannotWrite(t *testing.T) {
	c := newTestCluster(t)
	in := c.startInstance(shardjob.Config{}, newWorkflow("w", c.newStep("a", nil)))
	c.waitForHolder("w")
	items, err := c.Admin.Items(c.Ctx, "w")
	c.RequireNoError(err)
	if _, err := workflow.NewRunCreator(c.Ctx, in.Scheduler, "w", items[0].Token-1); !errors.Is(err, etcdkv.ErrFenced) {
		t.Errorf("driving with an old token: %v", err)
	}
	createRun, err := workflow.NewRunCreator(c.Ctx, in.Scheduler, "w", items[0].Token)
	c.RequireNoError(errors.Join(err, in.Stop()))
	if err := createRun(); !errors.Is(err, etcdkv.ErrFenced) || len(c.listKeys("flows/")) > 0 {
		t.Errorf("writing on a lease that is gone: %v", err)
	}
}

// Drivers crash and drain while the steps run on another instance, so each step must run exactly once.
func TestRandomGraphsSurviveDriverFailovers(t *testing.T) {
	for seed := range uint64(3) {
		t.Run(fmt.Sprint("seed", seed), func(t *testing.T) {
			c, random := newTestCluster(t), rand.New(rand.NewPCG(seed, 0))
			const size, faults = 40, 3
			permits := make(chan struct{}, size)
			var declared, served []workflow.Step
			for i := range size {
				step := newRemoteStep(fmt.Sprint("s", i))
				for range min(i, random.IntN(4)) {
					step.After = append(step.After, fmt.Sprint("s", random.IntN(i)))
				}
				declared, served = append(declared, step), append(served, c.newStep(step.Name, cluster.Gate{Opened: permits}.Wait))
			}
			c.startStepService("w", served...)
			drivers := map[string]*shardjobtest.Instance{}
			startDriver := func() {
				in := c.startInstance(shardjob.Config{LeaseTTL: cluster.ShortTTL}, newWorkflow("w", declared...))
				drivers[in.ID] = in
			}
			startDriver()
			request := c.SendTrigger("w", admin.TriggerOptions{})
			for fault := range faults {
				startDriver()
				id := ""
				testbed.WaitUntil(t, "a live driver", func() bool { id = c.waitForHolder("w"); return drivers[id] != nil })
				for range size / (faults + 1) {
					permits <- struct{}{}
				}
				c.WaitForAttempts("", fault*size/(faults+1)+1+random.IntN(size/(faults+1)))
				if random.IntN(3) > 0 {
					drivers[id].Crash()
				} else {
					c.RequireNoError(drivers[id].Stop())
				}
				delete(drivers, id)
			}
			close(permits)

			if run := c.waitForRun(request); run.State != admin.Succeeded || !run.Recovered {
				t.Fatalf("the run ended as %s, recovered: %v", formatRun(run), run.Recovered)
			}
			for _, step := range declared {
				calls := c.Attempts().ForJob("w." + step.Name)
				if len(calls) != 1 {
					t.Fatalf("step %s ran %d times: %+v", step.Name, len(calls), calls)
				}
				for _, parent := range step.After {
					if calls[0].Start.Before(c.Attempts().ForJob("w." + parent)[0].End) {
						t.Errorf("step %s started before %s had ended", step.Name, parent)
					}
				}
			}
		})
	}
}

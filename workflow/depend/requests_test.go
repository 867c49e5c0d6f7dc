package depend_test

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/workflow"
	"github.com/shardjob/shardjob/workflow/depend"
)

// fireBlocker is a handler that blocks the runs of selected fire times.
type fireBlocker struct{ blocked sync.Map }

// block makes the runs of fire wait until release is called, and then return its argument.
func (b *fireBlocker) block(fire time.Time) (release context.CancelCauseFunc) {
	released, release := context.WithCancelCause(context.Background())
	b.blocked.Store(fire.Unix(), released)
	return release
}

func (b *fireBlocker) handle(ctx context.Context, s *shardjob.Shard) error {
	value, blocked := b.blocked.Load(s.FireTime.Unix())
	if !blocked {
		return nil
	}
	released := value.(context.Context)
	select {
	case <-released.Done():
		if err := context.Cause(released); !errors.Is(err, context.Canceled) {
			return err
		}
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (c *testCluster) submitBackfill(job string, from, through time.Time, parallel int) admin.Request {
	c.T.Helper()
	request, err := c.Admin.Backfill(c.T.Context(), job, admin.BackfillOptions{From: from, Through: through, Parallel: parallel})
	c.RequireNoError(err)
	return request
}

func TestAnOpenBackfillBlocksDependantsUntilItHasFinishedTheirFire(t *testing.T) {
	for name, parallel := range map[string]int{"in order": 1, "parallel": 4} {
		t.Run(name, func(t *testing.T) {
			c := newTestCluster(t)
			var blocker fireBlocker
			c.startInstance(shardjob.Config{}, rules{"down": {Condition: depend.On("up")}},
				shardjob.Job{Name: "up", Cron: "@daily", Shards: 2, Handler: blocker.handle}, shardjob.Job{Name: "down"})
			c.requireOutcomeMessage(c.submitBackfill("up", marchDate(1, 0), marchDate(4, 0), parallel), admin.Succeeded, "")

			release := blocker.block(marchDate(2, 0))
			backfill := c.submitBackfill("up", marchDate(1, 0), marchDate(3, 0), parallel)
			c.requireOutcomeMessage(c.submitTrigger("down", marchDate(1, 0)), admin.Succeeded, "")
			c.requireOutcomeMessage(c.submitTrigger("down", marchDate(4, 0)), admin.Succeeded, "")
			down := c.submitTrigger("down", marchDate(2, 0))
			c.waitForWaitReason("down", 1, backfill.ID)
			release(nil)
			c.requireOutcomeMessage(down, admin.Succeeded, "")
		})
	}
}

func TestARepeatOfAnUpstreamFireBlocksDependantsUntilItSucceeds(t *testing.T) {
	for name, submit := range map[string]func(c *testCluster, first admin.Request) admin.Request{
		"trigger": func(c *testCluster, _ admin.Request) admin.Request { return c.submitTrigger("up", marchDate(1, 0)) },
		"backfill": func(c *testCluster, _ admin.Request) admin.Request {
			return c.submitBackfill("up", marchDate(1, 0), marchDate(1, 0), 1)
		},
		"rerun": func(c *testCluster, first admin.Request) admin.Request {
			request, err := c.Admin.Rerun(c.T.Context(), "up", admin.RerunOptions{Request: first.ID, All: true})
			c.RequireNoError(err)
			return request
		},
	} {
		t.Run(name, func(t *testing.T) {
			c := newTestCluster(t)
			var blocker fireBlocker
			c.startInstance(shardjob.Config{}, rules{"down": {Condition: depend.On("up").AnyIn(depend.Today)}},
				shardjob.Job{Name: "up", Cron: "@daily", Handler: blocker.handle}, shardjob.Job{Name: "down"})
			first := c.submitTrigger("up", marchDate(1, 0))
			c.requireOutcomeMessage(first, admin.Succeeded, "")

			release := blocker.block(marchDate(1, 0))
			repeat := submit(c, first)
			down := c.submitTrigger("down", marchDate(1, 6))
			c.waitForWaitReason("down", 1, repeat.ID)
			release(errors.New("injected failure"))
			c.requireOutcomeMessage(repeat, admin.Failed, "injected failure")
			c.waitForWaitReason("down", 1, "to before 2026-03-02T00:00:00Z, until")

			blocker.blocked.Clear()
			c.submitTrigger("up", marchDate(1, 0))
			c.requireOutcomeMessage(down, admin.Succeeded, "")
		})
	}
}

func TestAnOpenRequestOfAWorkflowBlocksTheDependantsOfItsStep(t *testing.T) {
	c := newTestCluster(t)
	var extract, report fireBlocker
	in := c.Prepare(shardjob.Config{Logger: testbed.NewLog(t).Logger})
	c.registerJobs(in.Scheduler, rules{"down": {Condition: depend.On("dw.load")}}, shardjob.Job{Name: "down"})
	c.RequireNoError(workflow.Register(in.Scheduler, workflow.Workflow{Name: "dw", Steps: []workflow.Step{
		{Name: "extract", Handler: extract.handle},
		{Name: "load", Handler: cluster.Succeed, After: []string{"extract"}},
		{Name: "report", Handler: report.handle, After: []string{"load"}},
	}}))
	in.Start(context.Background())
	c.requireOutcomeMessage(c.submitTrigger("dw", marchDate(1, 0)), admin.Succeeded, "")

	releaseExtract := extract.block(marchDate(1, 0))
	defer report.block(marchDate(1, 0))(nil)
	repeat := c.submitTrigger("dw", marchDate(1, 0))
	down := c.submitTrigger("down", marchDate(1, 0))
	c.waitForWaitReason("down", 1, repeat.ID)
	releaseExtract(nil)
	c.requireOutcomeMessage(down, admin.Succeeded, "")
}

func TestARequestThatIsNotDueOrIsStoppedUnstartedBlocksNoDependant(t *testing.T) {
	c := newTestCluster(t)
	c.startInstance(shardjob.Config{}, rules{"down": {Condition: depend.On("up")}}, shardjob.Job{Name: "up"}, shardjob.Job{Name: "down"})
	c.requireOutcomeMessage(c.submitTrigger("up", marchDate(1, 0)), admin.Succeeded, "")
	timed, err := c.Admin.Trigger(t.Context(), "up", admin.TriggerOptions{FireTime: marchDate(1, 0), At: time.Now().Add(time.Hour)})
	c.RequireNoError(err)
	c.requireOutcomeMessage(c.submitTrigger("down", marchDate(1, 0)), admin.Succeeded, "")

	_, err = c.Admin.Stop(t.Context(), "up", admin.StopOptions{Request: timed.ID})
	c.RequireNoError(err)
	c.requireOutcomeMessage(timed, admin.Stopped, "")
	c.requireOutcomeMessage(c.submitTrigger("down", marchDate(1, 0)), admin.Succeeded, "")
}

func TestABackfillOfAJobThatDependsOnItsOwnPastRunsInOrder(t *testing.T) {
	for name, parallel := range map[string]int{"in order": 1, "parallel": 4} {
		t.Run(name, func(t *testing.T) {
			c := newTestCluster(t)
			var callCounts [5]atomic.Int32
			rule := depend.Rule{Condition: depend.Or(depend.On("sum").AllIn(depend.Yesterday), depend.On("seed"))}
			c.startInstance(shardjob.Config{}, rules{"sum": rule}, shardjob.Job{Name: "seed"},
				shardjob.Job{Name: "sum", Cron: "@daily", Handler: func(_ context.Context, s *shardjob.Shard) error {
					if date := s.FireTime.Day(); callCounts[date].Add(1) > callCounts[date-1].Load() && date > 1 {
						return errors.New("it ran before the previous day's fire")
					}
					return nil
				}})
			c.requireOutcomeMessage(c.submitTrigger("seed", marchDate(1, 0)), admin.Succeeded, "")
			for range 2 {
				c.requireOutcomeMessage(c.submitBackfill("sum", marchDate(1, 0), marchDate(4, 0), parallel), admin.Succeeded, "")
			}
		})
	}
}

func TestAFireWithOnlySomeItemsMeetsNoDependency(t *testing.T) {
	c := newTestCluster(t)
	c.startInstance(shardjob.Config{}, rules{"down": {Condition: depend.On("up")}}, shardjob.Job{Name: "up", Shards: 3}, shardjob.Job{Name: "down"})
	c.Trigger("up", admin.TriggerOptions{FireTime: marchDate(1, 0), Items: []int{0}})
	c.RequireNoError(c.Admin.DisableItems(t.Context(), "up", 2))
	c.requireOutcomeMessage(c.submitTrigger("up", marchDate(1, 0)), admin.Skipped, "disabled")
	down := c.submitTrigger("down", marchDate(1, 0))
	c.waitForWaitReason("down", 1, "the success of up")

	c.RequireNoError(c.Admin.EnableItems(t.Context(), "up", 2))
	c.Trigger("up", admin.TriggerOptions{FireTime: marchDate(1, 0), Items: []int{2}})
	c.requireOutcomeMessage(down, admin.Succeeded, "")
}

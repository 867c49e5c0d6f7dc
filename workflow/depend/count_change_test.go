package depend_test

import (
	"context"
	"math"
	"sync/atomic"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/workflow"
	"github.com/shardjob/shardjob/workflow/depend"
)

func TestADeferredCountChangeDoesNotBlockTheRequestThatItsRunWaitsFor(t *testing.T) {
	c := newTestCluster(t)
	c.startInstance(shardjob.Config{}, rules{"balance": {Condition: depend.Or(depend.On("balance").AnyIn(depend.Yesterday), depend.On("seed"))}},
		shardjob.Job{Name: "balance"}, shardjob.Job{Name: "seed"})
	c.requireOutcomeMessage(c.submitTrigger("seed", marchDate(1, 0)), admin.Succeeded, "")
	waiting := c.submitTrigger("balance", marchDate(2, 0))
	c.waitForWaitReason("balance", 1, "seed")
	c.RequireNoError(c.Admin.SetShards(t.Context(), "balance", 2))
	c.requireOutcomeMessage(c.submitTrigger("balance", marchDate(1, 0)), admin.Succeeded, "")
	c.requireOutcomeMessage(waiting, admin.Succeeded, "")
	testbed.WaitUntil(t, "count 2", func() bool {
		job, err := c.Admin.Job(t.Context(), "balance")
		return err == nil && job.Count == 2
	})
}

func TestARequestWaitsForADeferredCountIfNoRunCanDependOnIt(t *testing.T) {
	c := newTestCluster(t)
	c.startInstance(shardjob.Config{}, rules{"down": {Condition: depend.On("up")}}, shardjob.Job{Name: "up"}, shardjob.Job{Name: "down"})
	c.requireOutcomeMessage(c.submitTrigger("up", marchDate(1, 0)), admin.Succeeded, "")
	c.submitTrigger("down", marchDate(2, 0))
	c.waitForWaitReason("down", 1, "up")
	c.RequireNoError(c.Admin.SetShards(t.Context(), "down", 2))
	earlier := c.submitTrigger("down", marchDate(1, 0))
	c.submitTrigger("up", marchDate(2, 0))
	if outcome := c.requireOutcomeMessage(earlier, admin.Succeeded, ""); outcome.Count != 2 {
		t.Errorf("the request ran under count %d, expected 2", outcome.Count)
	}
}

func TestARequestRunsUnderTheOldCountIfALaterFireDefersTheChangeToo(t *testing.T) {
	c := newTestCluster(t)
	var requestTime atomic.Int64
	requestTime.Store(math.MaxInt64)
	c.startInstance(shardjob.Config{}, nil, shardjob.Job{Name: "j", Cron: "@every 1s", Shards: 2, WaitFor: func(ctx context.Context, s *shardjob.Shard) error {
		if s.Request != "" || s.Item == 1 && s.FireTime.UnixNano() <= requestTime.Load() {
			return nil
		}
		return s.Wait(ctx, func(ctx context.Context, say func(string)) error {
			say("input, until it exists")
			<-ctx.Done()
			return context.Cause(ctx)
		})
	}})
	c.waitForWaitReason("j", 1, "input")
	c.RequireNoError(c.Admin.SetShards(t.Context(), "j", 3))
	request := c.submitTrigger("j", marchDate(1, 0))
	requestTime.Store(time.Now().Add(time.Millisecond).UnixNano())
	if outcome := c.requireOutcomeMessage(request, admin.Succeeded, ""); outcome.Count != 2 {
		t.Errorf("the request ran under count %d, expected 2", outcome.Count)
	}
}

func TestADeferredCountChangeDoesNotBlockARequestThatItsRunNeedsThroughACall(t *testing.T) {
	c := newTestCluster(t)
	c.startWorkflows(rules{
		"balance":    {Condition: depend.Or(depend.On("parent").AnyIn(depend.Yesterday), depend.On("seed"))},
		"child.load": {Condition: depend.On("balance")},
	}, []workflow.Workflow{
		{Name: "child", Steps: []workflow.Step{{Name: "load"}}},
		{Name: "parent", Steps: []workflow.Step{{Name: "call", Workflow: "child"}}},
	}, shardjob.Job{Name: "balance"}, shardjob.Job{Name: "seed"})
	c.RequireOutcome(c.submitTrigger("seed", marchDate(1, 0)), admin.Succeeded)
	waiting := c.submitTrigger("balance", marchDate(2, 0))
	c.waitForWaitReason("balance", 1, "seed")
	c.RequireNoError(c.Admin.SetShards(t.Context(), "balance", 2))
	c.submitTrigger("balance", marchDate(1, 0))
	c.submitTrigger("parent", marchDate(1, 0))
	c.RequireOutcome(waiting, admin.Succeeded)
}

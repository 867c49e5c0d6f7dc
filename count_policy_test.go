package shardjob_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

func saveItemNumber(ctx context.Context, s *shardjob.Shard) error {
	return s.SaveCheckpoint(ctx, fmt.Append(nil, s.Item))
}

func TestCountPolicyOfCallsNoHandler(t *testing.T) {
	t.Parallel()
	var plain shardjob.Handler = func(context.Context, *shardjob.Shard) error {
		t.Error("the handler was called")
		return nil
	}
	refusing := shardjob.WithCountPolicy(shardjob.CountRefuse, plain)
	for want, handler := range map[shardjob.CountPolicy]shardjob.Handler{
		"": plain, shardjob.CountRefuse: refusing, shardjob.CountMerge: shardjob.WithCountPolicy(shardjob.CountMerge, refusing),
	} {
		if got := shardjob.CountPolicyOf(handler); got != want {
			t.Errorf("got policy %q, want %q", got, want)
		}
	}
	job := shardjob.Job{Name: "j", Handler: shardjob.WithCountPolicy("keep", plain)}
	if err := job.Validate(); err == nil || !strings.Contains(err.Error(), `count policy "keep" is unknown`) {
		t.Errorf("Validate returned %v for an unknown policy", err)
	}
}

func TestCountRefuseRejectsEveryKindOfCountChange(t *testing.T) {
	c := newTestCluster(t)
	job := shardjob.Job{Name: "j", Shards: 2, Handler: shardjob.WithCountPolicy(shardjob.CountRefuse, saveItemNumber)}
	instance := c.StartInstance("a", job)
	c.RequireNoError(c.Admin.SetShards(c.Ctx, "j", 3)) // there is no checkpoint yet
	c.RequireOutcome(c.SendTrigger("j", admin.TriggerOptions{}), admin.Succeeded)

	const reason = "count 3 has saved checkpoints"
	for _, err := range []error{c.Admin.SetShards(c.Ctx, "j", 4), c.Admin.Unset(c.Ctx, "j", "shards")} {
		if err == nil || !strings.Contains(err.Error(), reason) {
			t.Errorf("got %v, want an error with %q", err, reason)
		}
	}
	for refusedCount, change := range []func(){
		2: func() { c.Must(c.Etcd.Delete(c.Ctx, c.ConfigKey("j", "shards"))) },
		4: func() { c.PutConfig("j", "shards", "4") },
		5: func() {
			job.Shards = 5
			c.RequireNoError(instance.Replace(job))
			c.Must(c.Etcd.Delete(c.Ctx, c.ConfigKey("j", "shards")))
		},
	} {
		if change == nil {
			continue
		}
		change()
		c.WaitForJob("j", func(j admin.Job) bool { return len(j.Refused) == 1 && j.Refused[0].Value == fmt.Sprint(refusedCount) })
		c.waitForRefusal(3, reason)
		if outcome := c.RequireOutcome(c.SendTrigger("j", admin.TriggerOptions{}), admin.Succeeded); outcome.Count != 3 {
			t.Errorf("with count %d refused, the trigger ran %d items, want 3", refusedCount, outcome.Count)
		}
	}
	testbed.WaitUntil(t, "the refusal to be logged", func() bool { return strings.Contains(c.Log.String(), reason) })

	job.Handler = shardjob.WithCountPolicy(shardjob.CountStartOver, func(ctx context.Context, s *shardjob.Shard) error {
		if previous, err := s.PreviousCheckpoints(ctx); err != nil || previous != nil || s.Checkpoint() != nil {
			return errors.Join(err, errors.New("a checkpoint was kept"))
		}
		return nil
	})
	c.RequireNoError(instance.Replace(job))
	c.waitForCount(5)
	c.RequireOutcome(c.SendTrigger("j", admin.TriggerOptions{}), admin.Succeeded)
}

func TestAFirstCheckpointAfterTheEditCancelsTheCountChange(t *testing.T) {
	c := newTestCluster(t)
	saveGate := c.NewGate()
	c.StartInstance("a", c.NewJob("j", 2, shardjob.WithCountPolicy(shardjob.CountRefuse, func(ctx context.Context, s *shardjob.Shard) error {
		return errors.Join(saveGate.Wait(ctx, s), saveItemNumber(ctx, s))
	})))
	c.WaitForAttempts("j", 2)
	c.RequireNoError(c.Admin.SetShards(c.Ctx, "j", 4))
	whole, partial := c.SendTrigger("j", admin.TriggerOptions{}), c.SendTrigger("j", admin.TriggerOptions{Items: []int{3}})
	saveGate.Open()
	c.waitForRefusal(2, "count 2 has saved checkpoints")
	if outcome := c.RequireOutcome(whole, admin.Succeeded); outcome.Count != 2 {
		t.Errorf("the trigger ran %d items, want 2", outcome.Count)
	}
	c.RequireOutcome(partial, admin.Interrupted)
	c.WaitForFires("j", 2)
	for _, run := range c.Attempts() {
		if run.Count != 2 {
			t.Fatalf("a run had the refused count: %+v", run)
		}
	}
}

func TestAWrappedHandlersNewPolicyAppliesAfterItsNextRun(t *testing.T) {
	c := newTestCluster(t)
	instance := c.StartInstance("a", c.NewManualJob("j", 1, shardjob.WithCountPolicy(shardjob.CountRefuse, saveItemNumber)))
	first := c.SendTrigger("j", admin.TriggerOptions{})
	c.RequireOutcome(first, admin.Succeeded)
	c.RequireNoError(instance.Stop())
	c.StartInstance("b", c.NewManualJob("j", 1, shardjob.WithCountPolicy(shardjob.CountMerge, func(_ context.Context, s *shardjob.Shard) error {
		if !strings.HasSuffix(s.CheckpointRunID(), first.ID) {
			return fmt.Errorf("CheckpointRunID is %q, want that of request %q", s.CheckpointRunID(), first.ID)
		}
		return nil
	})))
	c.RequireOutcome(c.SendTrigger("j", admin.TriggerOptions{}), admin.Succeeded)
	c.RequireNoError(c.Admin.SetShards(c.Ctx, "j", 2))
	c.waitForCount(2)
}

func TestCountRefuseFailsARunAfterAChangeThatWasAcceptedWithoutIt(t *testing.T) {
	c := newTestCluster(t)
	instance := c.StartInstance("a", c.NewManualJob("j", 2, saveItemNumber))
	c.RequireOutcome(c.SendTrigger("j", admin.TriggerOptions{}), admin.Succeeded)
	c.RequireNoError(c.Admin.SetShards(c.Ctx, "j", 3))
	c.waitForCount(3)
	c.RequireNoError(instance.Stop())
	c.StartInstance("b", c.NewManualJob("j", 2, shardjob.WithCountPolicy(shardjob.CountRefuse, saveItemNumber)))
	if outcome := c.RequireOutcome(c.SendTrigger("j", admin.TriggerOptions{}), admin.Failed); !strings.Contains(outcome.Message, "changed from 2 to 3") {
		t.Errorf("unexpected message: %q", outcome.Message)
	}
}

func TestCountCarryRefusesAChangeUntilEveryItemHasCarriedItsCheckpoint(t *testing.T) {
	c := newTestCluster(t)
	c.StartInstance("a", shardjob.Job{Name: "j", Shards: 2, Handler: shardjob.WithCountPolicy(shardjob.CountCarry, saveItemNumber)})
	c.RequireOutcome(c.SendTrigger("j", admin.TriggerOptions{}), admin.Succeeded)
	c.RequireNoError(c.Admin.SetShards(c.Ctx, "j", 3))
	c.RequireOutcome(c.SendTrigger("j", admin.TriggerOptions{Items: []int{0}}), admin.Succeeded)
	if err := c.Admin.SetShards(c.Ctx, "j", 4); err == nil || !strings.Contains(err.Error(), "run every item first") {
		t.Errorf("SetShards returned %v", err)
	}
	c.RequireOutcome(c.SendTrigger("j", admin.TriggerOptions{}), admin.Succeeded)
	c.RequireNoError(c.Admin.SetShards(c.Ctx, "j", 4))
}

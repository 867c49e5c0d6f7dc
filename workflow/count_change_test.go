package workflow_test

import (
	"context"
	"strings"
	"testing"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/workflow"
)

func TestAStepThatYieldsForACountChangeBlocksItsChildren(t *testing.T) {
	c := newTestCluster(t)
	started, finished := make(chan struct{}, 10), make(chan struct{}, 10)
	extract := workflow.Step{Name: "extract", Shards: 2, Handler: func(ctx context.Context, s *shardjob.Shard) error {
		if s.Count == 3 {
			finished <- struct{}{}
			return s.SetOutput([]byte("complete"))
		}
		if started <- struct{}{}; s.Item == 0 {
			return nil
		}
		select {
		case <-s.Yield():
			return shardjob.ErrYield
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}}
	extract.Handler = shardjob.WithCountPolicy(shardjob.CountMerge, extract.Handler)
	load := workflow.Step{Name: "load", After: []string{"extract"}, Handler: func(ctx context.Context, _ *shardjob.Shard) error {
		if outputs := workflow.InputOf(ctx).Parents["extract"].Outputs; len(finished) != 3 || len(outputs) != 3 {
			t.Errorf("load started after %d items of the new count, with %d outputs; want 3 of each", len(finished), len(outputs))
		}
		return nil
	}}
	c.startInstance(shardjob.Config{}, workflow.Workflow{Name: "w", Steps: []workflow.Step{extract, load}})
	request, err := c.Admin.Trigger(c.Ctx, "w", admin.TriggerOptions{})
	c.RequireNoError(err)
	testbed.WaitUntil(t, "both items to start", func() bool { return len(started) == 2 })
	c.RequireNoError(c.Admin.SetShards(c.Ctx, "w.extract", 3))
	outcome, err := c.Admin.Wait(c.Ctx, "w", request.ID)
	if c.RequireNoError(err); outcome.State != admin.Succeeded {
		t.Errorf("the workflow ended as %s: %s", outcome.State, outcome.Message)
	}
}

func TestAStepDeclaresItsCountPolicyAtRegistration(t *testing.T) {
	c := newTestCluster(t)
	register := func(policy shardjob.CountPolicy) workflow.Workflow {
		return workflow.Workflow{Name: "w", Steps: []workflow.Step{{Name: "extract", Handler: shardjob.WithCountPolicy(policy,
			func(ctx context.Context, s *shardjob.Shard) error { return s.SaveCheckpoint(ctx, []byte("1")) })}}}
	}
	instance := c.startInstance(shardjob.Config{}, register(shardjob.CountRefuse))
	c.Trigger("w", admin.TriggerOptions{})
	if err := c.Admin.SetShards(c.Ctx, "w.extract", 2); err == nil || !strings.Contains(err.Error(), "has saved checkpoints") {
		t.Errorf("SetShards returned %v, want a refusal", err)
	}
	c.RequireNoError(instance.Stop())
	c.startInstance(shardjob.Config{}, register(shardjob.CountStartOver))
	c.RequireNoError(c.Admin.SetShards(c.Ctx, "w.extract", 2))
}

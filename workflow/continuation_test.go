package workflow_test

import (
	"context"
	"testing"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
)

func TestAStepThatContinuesUnderANewCountWaitsForADisabledItem(t *testing.T) {
	c := newTestCluster(t)
	yielding := c.NewGate()
	extract := c.newStep("extract", func(ctx context.Context, s *shardjob.Shard) error {
		if s.Count == 3 || s.Item == 1 {
			return outputItemIndex(ctx, s)
		}
		select {
		case <-s.Yield():
		case <-ctx.Done():
		}
		if err := yielding.Wait(ctx, s); err != nil {
			return err
		}
		return shardjob.ErrYield
	})
	extract.Shards, extract.Handler = 2, shardjob.WithCountPolicy(shardjob.CountMerge, extract.Handler)
	c.startInstance(shardjob.Config{}, newWorkflow("dw", extract, c.newStep("load", nil, "extract")))
	request := c.SendTrigger("dw", admin.TriggerOptions{})
	c.WaitForAttempts("dw.extract", 2)
	c.RequireNoError(c.Admin.SetShards(c.Ctx, "dw.extract", 3))
	c.RequireNoError(c.Admin.DisableItems(c.Ctx, "dw.extract", 1))
	yielding.Open()

	c.WaitForAttempts("dw.extract", 4)
	c.waitForRunState(request, `waiting: extract=waiting[item 1 of job "dw.extract" to be resumed] load=pending[step extract]`)
	c.waitForStatus("dw", `waits for item 1 of job "dw.extract" to be resumed`)
	c.RequireNoError(c.Admin.EnableItems(c.Ctx, "dw.extract", 1))
	c.assertRunState(c.waitForRun(request), "succeeded: extract=succeeded load=succeeded")
	if outputs := c.getInput(c.Attempts().ForJob("dw.load")[0]).Parents["extract"].Outputs; len(outputs) != 3 {
		t.Errorf("load got the outputs %v, expected one for each of 3 items", outputs)
	}
}

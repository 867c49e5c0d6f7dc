package fanout

import (
	"context"
	"errors"
	"fmt"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/engine"
	"github.com/shardjob/shardjob/internal/fanoutstore"
	"github.com/shardjob/shardjob/internal/model/record"
)

// runInMemory runs the whole fan-out in item 0 of a test's Shards, with one attempt for each task.
func (h *handler) runInMemory(ctx context.Context, s *shardjob.Shard) error {
	if s.Item != 0 {
		return nil
	}
	runIDPrefix := s.RunID() + ":"
	plan, err := h.plan(ctx, s.NewTaskShard(runIDPrefix, stepPlan, fanoutstore.StepIndex))
	if err != nil {
		return err
	}
	var results [][]byte
	var errs []error
	for _, encoded := range plan.pages {
		page, err := record.Decode[fanoutstore.PlanPage]([]byte(encoded.value))
		if err != nil {
			return err
		}
		for _, payload := range page.Tasks {
			index := len(results)
			result := []byte(skippedResult)
			err := engine.CallWithTimeout(ctx, h.timeout, func(ctx context.Context) error {
				encoded, err := h.process(ctx, s.NewTaskShard(runIDPrefix, "", index), payload, h.reduce != nil)
				if err == nil {
					result = encoded
				}
				return err
			})
			if results = append(results, result); err != nil && !shardjob.IsSkip(err) {
				errs = append(errs, fmt.Errorf("task %d: %w", index, err))
			}
		}
	}
	if len(errs) > 0 || h.reduce == nil {
		return errors.Join(errs...)
	}
	reduceShard := s.NewTaskShard(runIDPrefix, stepReduce, fanoutstore.StepIndex)
	if err := h.reduce(ctx, reduceShard, results); err != nil {
		return err
	}
	return s.SetOutput(reduceShard.Output())
}

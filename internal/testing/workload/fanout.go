package workload

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/fanout"
	"github.com/shardjob/shardjob/internal/testing/journal"
	"github.com/shardjob/shardjob/workflow"
)

// registerFanOut registers a journal.FanOut job.
func (h *handlers) registerFanOut(sched *shardjob.Scheduler) error {
	handler, err := fanout.Config[journal.Task, int64]{
		Retry: shardjob.Retry{Max: journal.TaskRetries, Delay: journal.RetryDelay},
		Plan: func(ctx context.Context, s *shardjob.Shard) ([]journal.Task, error) {
			return journal.ListTasks(s.FireTime, s.Token), h.recordPhase(ctx, s, journal.PlanPhase, journal.Task{}, func(ctx context.Context) error {
				return h.Sleep(ctx, h.Work)
			})
		},
		Process: h.processTask,
		Reduce: func(ctx context.Context, s *shardjob.Shard, results []int64) error {
			return h.recordPhase(ctx, s, journal.ReducePhase, journal.Task{}, func(ctx context.Context) error {
				h.Recorder.Record(ctx, journal.Event{Kind: journal.Processed, Records: results})
				return h.Sleep(ctx, h.Work)
			})
		},
	}.Handler()
	if err != nil {
		return err
	}
	job := h.newJob()
	job.Handler = h.Recorder.WrapHandler(func(ctx context.Context, s *shardjob.Shard) error {
		if err := handler(ctx, s); err != nil {
			return cmp.Or(context.Cause(ctx), err) // the journal tells an interruption from a failure by the error
		}
		return nil
	})
	return sched.Register(job)
}

func (h *handlers) recordPhase(ctx context.Context, s *shardjob.Shard, phase journal.Phase, task journal.Task, handler func(context.Context) error) error {
	call := journal.NewCall(s)
	call.Phase, call.Task = phase, task
	return h.Recorder.RecordCall(ctx, call, handler)
}

// processTask takes longer for some tasks, so that they end out of plan order. Some fail their first attempt, and outside
// a workflow one fails every attempt if journal.IsFailingFire.
func (h *handlers) processTask(ctx context.Context, s *shardjob.Shard, task journal.Task) (int64, error) {
	return journal.GetTaskResult(task, s.Token), h.recordPhase(ctx, s, journal.TaskPhase, task, func(ctx context.Context) error {
		work := h.Work
		if h.drawNumber(s, 4) == 0 {
			work *= 5
		}
		if err := h.Sleep(ctx, work); err != nil {
			return err
		}
		if s.Attempt == 1 && task.Index%5 == 1 || h.ForEach == "" && task.Index == 3 && journal.IsFailingFire(s.FireTime) {
			return errInjected
		}
		return nil
	})
}

// processElement is the handler of a ForEach step.
func (h *handlers) processElement(ctx context.Context, s *shardjob.Shard) error {
	task, err := workflow.InputOf(ctx).DecodeTask[journal.Task]()
	if err != nil {
		return err
	}
	result, err := h.processTask(ctx, s, task)
	return errors.Join(err, setJSONOutput(s, result))
}

func setJSONOutput[T any](s *shardjob.Shard, value T) error {
	output, err := json.Marshal(value)
	if err != nil {
		return err
	}
	return s.SetOutput(output)
}

// collectResults records the output of the step's parent.
func (h *handlers) collectResults(ctx context.Context) error {
	outputs, err := workflow.InputOf(ctx).DecodeOutputs[[]int64](h.After[0])
	if err != nil {
		return err
	}
	h.Recorder.Record(ctx, journal.Event{Kind: journal.Processed, Records: outputs[0]})
	return h.Sleep(ctx, h.Work)
}

package fanout_test

import (
	"context"
	"errors"
	"testing"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
)

func TestHandlerCannotRunSecondFanOut(t *testing.T) {
	for name, isSameFanOut := range map[string]bool{"another": false, "same": true} {
		t.Run(name, func(t *testing.T) {
			runOnFakeClock(t, func(_ *testing.T, f *testFanOut) {
				job := f.newJob(2, f.newConfig(3, nil))
				first, second := job.Handler, f.Must(f.newConfig(5, nil).Handler())
				if isSameFanOut {
					second = first
				}
				job.Handler = func(ctx context.Context, s *shardjob.Shard) error { return errors.Join(first(ctx, s), second(ctx, s)) }
				f.startInstances(job, "a")
				f.requireFailure(f.trigger(), "second fan-out")
				f.requireTasks(0, 1, 2)
			})
		})
	}
}

func TestTaskCannotRunFanOut(t *testing.T) {
	runOnFakeClock(t, func(_ *testing.T, f *testFanOut) {
		inner := f.Must(f.newConfig(5, nil).Handler())
		f.startInstances(f.newJob(2, f.newConfig(1, func(ctx context.Context, s *shardjob.Shard, task int) (int, error) {
			return task, inner(ctx, s)
		})), "a")
		f.requireFailure(f.trigger(), "second fan-out")
		f.requireTasks(0)
	})
}

func TestHandlerCanRepeatFailedFanOut(t *testing.T) {
	runOnFakeClock(t, func(_ *testing.T, f *testFanOut) {
		job := f.newJob(1, f.newConfig(1, func(_ context.Context, s *shardjob.Shard, task int) (int, error) {
			if s.Attempt == 1 {
				return 0, errUnavailable
			}
			return task, nil
		}))
		handler := job.Handler
		job.Retry, job.Handler = shardjob.Retry{Max: 1}, func(ctx context.Context, s *shardjob.Shard) error {
			if handler(ctx, s) == nil {
				return nil
			}
			return handler(ctx, s)
		}
		f.startInstances(job, "a")
		f.RequireOutcome(f.trigger(), admin.Succeeded)
		f.requireTasks(0, 0)
	})
}

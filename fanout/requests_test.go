package fanout_test

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
)

// failWhile returns a Process function that fails for the task failingTask while isBroken is set. It sets isBroken.
func failWhile(isBroken *atomic.Bool, failingTask int) processFunc {
	isBroken.Store(true)
	return func(_ context.Context, _ *shardjob.Shard, task int) (int, error) {
		if task == failingTask && isBroken.Load() {
			return 0, errUnavailable
		}
		return task, nil
	}
}

func TestNewRequestStartsAfreshAndRerunContinues(t *testing.T) {
	runOnFakeClock(t, func(_ *testing.T, f *testFanOut) {
		var isBroken atomic.Bool
		job := f.newJob(3, f.newConfig(3, failWhile(&isBroken, 1)))
		job.Cron = "@daily"
		f.startInstances(job, "a", "b")
		isBroken.Store(false)
		fireTime := time.Date(1999, 12, 30, 0, 0, 0, 0, time.UTC)
		for _, send := range []func() admin.Request{
			func() admin.Request { return f.SendTrigger(jobName, admin.TriggerOptions{FireTime: fireTime}) },
			func() admin.Request {
				return f.SendTrigger(jobName, admin.TriggerOptions{FireTime: fireTime, Items: []int{2}})
			},
			func() admin.Request {
				return f.Must(f.Admin.Backfill(f.Ctx, jobName, admin.BackfillOptions{From: fireTime, Through: fireTime}))
			},
			func() admin.Request { return f.rerun(admin.RerunOptions{FireTime: fireTime, All: true}) },
		} {
			f.RequireOutcome(send(), admin.Succeeded)
			f.requireTasks(0, 1, 2)
			f.requireCompleted(1, 3)
			time.Sleep(time.Second) // Rerun orders results by their end times
		}

		isBroken.Store(true)
		f.requireFailure(f.rerun(admin.RerunOptions{FireTime: fireTime, All: true}), "1 of 3 tasks failed")
		f.requireTasks(0, 1, 2)
		f.requireFailure(f.rerun(admin.RerunOptions{FireTime: fireTime}), "1 of 3 tasks failed")
		f.requireTasks(1)
		isBroken.Store(false)
		f.RequireOutcome(f.rerun(admin.RerunOptions{FireTime: fireTime}), admin.Succeeded)
		f.requireTasks(1)
		f.requireCompleted(1, 3)
	})
}

func TestRerunAfterUnstartedRerunOfAllStartsAfresh(t *testing.T) {
	runOnFakeClock(t, func(_ *testing.T, f *testFanOut) {
		var isBlocked atomic.Bool
		job := f.newJob(2, f.newConfig(3, nil))
		job.WaitFor = func(context.Context, *shardjob.Shard) error {
			if isBlocked.Load() {
				return errUnavailable
			}
			return nil
		}
		f.startInstances(job, "a", "b")
		f.RequireOutcome(f.trigger(), admin.Succeeded)
		f.requireCompleted(1, 3)
		isBlocked.Store(true)
		f.RequireOutcome(f.rerun(admin.RerunOptions{All: true}), admin.Failed)
		isBlocked.Store(false)
		f.RequireOutcome(f.rerun(admin.RerunOptions{}), admin.Succeeded)
		f.requireCompleted(1, 3)
	})
}

func TestRerunOfDisabledItemRepeatsNothing(t *testing.T) {
	runOnFakeClock(t, func(_ *testing.T, f *testFanOut) {
		f.startInstances(f.newJob(3, f.newConfig(4, nil)), "a", "b")
		f.RequireNoError(f.Admin.DisableItems(f.Ctx, jobName, 0))
		time.Sleep(time.Second)
		request := f.trigger()
		f.WaitForOutcome(request)
		f.requireTasks(0, 1, 2, 3)
		f.RequireNoError(f.Admin.EnableItems(f.Ctx, jobName, 0))
		time.Sleep(time.Second)
		f.RequireOutcome(f.rerun(admin.RerunOptions{Request: request.ID}), admin.Succeeded)
		f.requireTasks()
		f.requireCompleted(1, 4)
	})
}

func TestStoppedFireContinuesInRerun(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, f *testFanOut) {
		gate := f.NewGate()
		var isBroken atomic.Bool
		fail := failWhile(&isBroken, 0)
		f.startInstances(f.newJob(2, f.newConfig(6, func(ctx context.Context, s *shardjob.Shard, task int) (int, error) {
			if task >= 2 {
				return task, gate.Wait(ctx, s)
			}
			return fail(ctx, s, task)
		})), "a", "b")
		request := f.trigger()
		time.Sleep(5 * time.Second)
		f.Must(f.Admin.Stop(f.Ctx, jobName, admin.StopOptions{Request: request.ID}))
		f.RequireOutcome(request, admin.Stopped)
		if progress := f.readProgress(); progress.Succeeded != 1 || progress.Failed != 1 || progress.Pending != 4 || len(progress.Instances) > 0 {
			t.Fatalf("the progress is %#v", progress)
		}
		wasStarted := map[int]bool{}
		for _, call := range f.takeCalls() {
			wasStarted[call.task] = true
		}

		isBroken.Store(false)
		gate.Open()
		f.RequireOutcome(f.rerun(admin.RerunOptions{}), admin.Succeeded)
		calls := f.takeCalls()
		for _, call := range calls {
			if call.task == 1 || len(calls) != 5 || call.Attempt != 1 || call.Recovered != (call.task >= 2 && wasStarted[call.task]) {
				t.Errorf("one of %d calls has task %d, Attempt %d and Recovered %t", len(calls), call.task, call.Attempt, call.Recovered)
			}
		}
		f.requireCompleted(1, 6)
	})
}

func TestJobRetryRepeatsOnlyWhatFailed(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, f *testFanOut) {
		config := f.newConfig(3, func(_ context.Context, s *shardjob.Shard, task int) (int, error) {
			if task == 1 && s.Attempt == 1 {
				return 0, errUnavailable
			}
			return task, nil
		})
		plan, reduce := config.Plan, config.Reduce
		config.Plan = func(ctx context.Context, s *shardjob.Shard) ([]int, error) {
			if s.Attempt == 1 {
				return nil, errUnavailable
			}
			return plan(ctx, s)
		}
		config.Reduce = func(ctx context.Context, s *shardjob.Shard, results []int) error {
			if s.Attempt == 1 {
				return errUnavailable
			}
			if err := s.SetOutput([]byte("done")); err != nil {
				return err
			}
			return reduce(ctx, s, results)
		}
		job := f.newJob(3, config)
		job.Retry = shardjob.Retry{Max: 3}
		f.startInstances(job, "a", "b")
		if outputs := f.RequireOutcome(f.trigger(), admin.Succeeded).Outputs; string(outputs[0]) != "done" || len(outputs) != 1 {
			t.Errorf("the outputs are %v, want one of item 0", outputs)
		}
		f.requireTasks(0, 1, 1, 2)
		f.requireCompleted(1, 3)
	})
}

func TestJobRetryOmitsPermanentFailures(t *testing.T) {
	runOnFakeClock(t, func(_ *testing.T, f *testFanOut) {
		job := f.newJob(2, f.newConfig(2, func(_ context.Context, s *shardjob.Shard, task int) (int, error) {
			if task == 0 {
				return 0, shardjob.NoRetry(errUnavailable)
			} else if s.Attempt == 1 {
				return 0, errUnavailable
			}
			return task, nil
		}))
		job.Retry = shardjob.Retry{Max: 5}
		f.startInstances(job, "a")
		f.requireFailure(f.trigger(), "1 of 2 tasks failed; task 0: "+errUnavailable.Error())
		f.requireTasks(0, 1, 1)
	})
}

func TestManyScatteredFailuresAreRerun(t *testing.T) {
	runOnFakeClock(t, func(_ *testing.T, f *testFanOut) {
		const taskCount = 6000
		var isRepaired atomic.Bool
		job := f.newJob(2, f.newConfig(taskCount, func(_ context.Context, _ *shardjob.Shard, task int) (int, error) {
			if task%2 == 0 && !isRepaired.Load() {
				return 0, errUnavailable
			}
			return task, nil
		}))
		f.startInstances(job, "a", "b")
		f.requireFailure(f.trigger(), "3000 of 6000 tasks failed")
		f.takeCalls()
		isRepaired.Store(true)
		f.RequireOutcome(f.rerun(admin.RerunOptions{}), admin.Succeeded)
		want := newSequence(taskCount / 2)
		for i := range want {
			want[i] *= 2
		}
		f.requireTasks(want...)
		f.requireCompleted(1, taskCount)
	})
}

func TestSkipInPlanSkipsFire(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, f *testFanOut) {
		config := f.newConfig(3, nil)
		config.Plan = func(context.Context, *shardjob.Shard) ([]int, error) { return nil, shardjob.Skip("a holiday") }
		f.startInstances(f.newJob(2, config), "a")
		f.RequireOutcome(f.trigger(), admin.Skipped)
		if progress := f.readProgress(); progress.Phase != "skipped" || progress.Message != "a holiday" || len(f.reduced) > 0 {
			t.Errorf("the progress is %#v, after %d calls of Reduce", progress, len(f.reduced))
		}
	})
}

func TestItemsNeedNotRunConcurrently(t *testing.T) {
	for name, configure := range map[string]func(*shardjob.Config, *shardjob.Job){
		"one slot":   func(config *shardjob.Config, _ *shardjob.Job) { config.MaxConcurrent = 1 },
		"one permit": func(_ *shardjob.Config, job *shardjob.Job) { job.MaxConcurrent = 1 },
		"a pool": func(config *shardjob.Config, job *shardjob.Job) {
			config.Pools, job.Pool = map[string]int{"warehouse": 2}, "warehouse"
		},
	} {
		t.Run(name, func(t *testing.T) {
			runOnFakeClock(t, func(_ *testing.T, f *testFanOut) {
				config := f.newConfig(5, func(ctx context.Context, s *shardjob.Shard, task int) (int, error) {
					if task == 1 && s.Attempt == 1 {
						return 0, errUnavailable
					}
					return sleepTask(ctx, task, 3*time.Second)
				})
				config.Retry = shardjob.Retry{Max: 1, Delay: time.Minute}
				instanceConfig, job := shardjob.Config{}, f.newJob(6, config)
				configure(&instanceConfig, &job)
				f.Start(instanceConfig, job)
				f.Start(instanceConfig, job)
				f.RequireOutcome(f.trigger(), admin.Succeeded)
				f.requireTasks(0, 1, 1, 2, 3, 4)
				f.requireCompleted(1, 5)
			})
		})
	}
}

func TestCountChangeRepeatsNothing(t *testing.T) {
	runOnFakeClock(t, func(_ *testing.T, f *testFanOut) {
		f.startInstances(f.newJob(2, f.newConfig(10, func(ctx context.Context, _ *shardjob.Shard, task int) (int, error) {
			return sleepTask(ctx, task, 3*time.Second)
		})), "a")
		for range 2 {
			request := f.trigger()
			time.Sleep(4 * time.Second)
			f.RequireNoError(f.Admin.SetShards(f.Ctx, jobName, 5))
			f.RequireOutcome(request, admin.Succeeded)
			f.requireTasks(newSequence(10)...)
			f.requireCompleted(1, 10)
		}
	})
}

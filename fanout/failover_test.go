package fanout_test

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/cluster"
)

func TestDrainHandsOverAfterRunningTasks(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, f *testFanOut) {
		instances := f.startInstances(f.newJob(4, f.newConfig(40, func(ctx context.Context, _ *shardjob.Shard, task int) (int, error) {
			return sleepTask(ctx, task, time.Second)
		})), "a", "b")
		request := f.trigger()
		time.Sleep(2500 * time.Millisecond)
		stoppedAt := time.Now()
		f.RequireNoError(instances[0].Stop())
		if elapsed := time.Since(stoppedAt); elapsed > time.Second {
			t.Errorf("the drain took %v, want less than one task", elapsed)
		}
		f.RequireOutcome(request, admin.Succeeded)
		f.requireTasks(newSequence(40)...)
		f.requireCompleted(1, 40)
	})
}

// runWithCrashes starts an instance with job, triggers it, and replaces the instance each time that crashes has a
// value. It returns the outcome and the number of crashes.
func (f *testFanOut) runWithCrashes(job shardjob.Job, crashes <-chan struct{}) (outcome admin.Outcome, crashCount int) {
	f.Defaults.LeaseTTL = cluster.ShortTTL
	instance := f.StartInstance("0", job)
	request, ended := f.trigger(), make(chan error)
	go func() {
		var err error
		outcome, err = f.Admin.Wait(f.Ctx, jobName, request.ID)
		ended <- err
	}()
	for {
		select {
		case err := <-ended:
			f.RequireNoError(err)
			return outcome, crashCount
		case <-crashes:
			crashCount++
			instance.Crash()
			instance = f.StartInstance(fmt.Sprint(crashCount), job)
		}
	}
}

// crashInstance asks runWithCrashes for a crash, and returns once the instance has lost its lease.
func crashInstance(ctx context.Context, crashes chan<- struct{}) error {
	crashes <- struct{}{}
	<-ctx.Done()
	return context.Cause(ctx)
}

func TestCrashingTaskFailsAlone(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, f *testFanOut) {
		crashes := make(chan struct{})
		outcome, crashCount := f.runWithCrashes(f.newJob(4, f.newConfig(500, func(ctx context.Context, _ *shardjob.Shard, task int) (int, error) {
			if task == 300 {
				return 0, crashInstance(ctx, crashes)
			}
			return sleepTask(ctx, task, time.Millisecond)
		})), crashes)
		progress := f.readProgress()
		if outcome.State != admin.Failed || crashCount != 3 || progress.Succeeded != 499 || progress.Failures[0].Index != 300 {
			t.Errorf("the fire %s after %d crashes, want 3; the progress is %#v", outcome.State, crashCount, progress)
		}
	})
}

func TestCrashesInManyTasksAreBounded(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, f *testFanOut) {
		crashes := make(chan struct{})
		outcome, crashCount := f.runWithCrashes(f.newJob(1, f.newConfig(500, func(ctx context.Context, _ *shardjob.Shard, _ int) (int, error) {
			return 0, crashInstance(ctx, crashes)
		})), crashes)
		if outcome.State != admin.Failed || crashCount > 15 {
			t.Errorf("the fire %s after %d crashes", outcome.State, crashCount)
		}
	})
}

func TestAtMostOnceFailsInterruptedTask(t *testing.T) {
	runOnFakeClock(t, func(_ *testing.T, f *testFanOut) {
		gate := f.NewGate()
		job := f.newJob(2, f.newConfig(2, func(ctx context.Context, s *shardjob.Shard, task int) (int, error) {
			return task, gate.Wait(ctx, s)
		}))
		job.AtMostOnce, f.Defaults.LeaseTTL = true, cluster.ShortTTL
		instances := f.startInstances(job, "a", "b")
		request := f.trigger()
		f.waitForProgress("both tasks run", func(progress admin.FanOut) bool { return len(progress.Instances) == 2 && progress.Claimed == 2 })
		instances[0].Crash()
		f.waitForProgress("one task has failed", func(progress admin.FanOut) bool { return progress.Failed == 1 })
		gate.Open()
		f.requireFailure(request, "1 of 2 tasks failed", "crashed or lost its lease")
		f.requireTasks(0, 1)
	})
}

func TestCrashInPlanAndReduceRepeatsOnlyThem(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, f *testFanOut) {
		crashes, config := make(chan struct{}), f.newConfig(3, nil)
		plan, reduce := config.Plan, config.Reduce
		var runIDs sync.Map
		crashFirstCall := func(ctx context.Context, s *shardjob.Shard) error {
			if _, isRepeat := runIDs.LoadOrStore(s.RunID(), true); isRepeat != s.Recovered {
				return errors.New("Recovered is wrong, or the run id has changed")
			} else if isRepeat {
				return nil
			}
			return crashInstance(ctx, crashes)
		}
		config.Plan = func(ctx context.Context, s *shardjob.Shard) ([]int, error) {
			if err := crashFirstCall(ctx, s); err != nil {
				return nil, err
			}
			return plan(ctx, s)
		}
		config.Reduce = func(ctx context.Context, s *shardjob.Shard, results []int) error {
			if err := crashFirstCall(ctx, s); err != nil {
				return err
			}
			return reduce(ctx, s, results)
		}
		if outcome, crashCount := f.runWithCrashes(f.newJob(3, config), crashes); outcome.State != admin.Succeeded || crashCount != 2 {
			t.Fatalf("the outcome is %+v after %d crashes, want a success after 2", outcome, crashCount)
		}
		f.requireTasks(0, 1, 2)
		f.requireCompleted(1, 3)
	})
}

package fanout_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/cluster"
)

var errUnavailable = errors.New("the warehouse is unavailable")

func TestEachTaskRunsOnceOnRealEtcd(t *testing.T) {
	t.Parallel()
	const taskCount = 3000
	f := &testFanOut{Cluster: cluster.New(t)}
	var isRepaired atomic.Bool
	f.startInstances(f.newJob(4, f.newConfig(taskCount, func(_ context.Context, _ *shardjob.Shard, task int) (int, error) {
		if task%1000 == 7 && !isRepaired.Load() {
			return 0, errUnavailable
		}
		return task, nil
	})), "a", "b")
	f.requireFailure(f.trigger(), "3 of 3000 tasks failed; task ", errUnavailable.Error())
	f.requireTasks(newSequence(taskCount)...)
	progress := f.readProgress()
	want := []admin.TaskFailure{{Index: 7}, {Index: 1007}, {Index: 2007}}
	for i := range want {
		want[i].Attempts, want[i].Message = 1, errUnavailable.Error()
	}
	if progress.Phase != "failed" || progress.String() != "2997 of 3000 tasks succeeded, 3 failed" || !slices.Equal(progress.Failures, want) {
		t.Fatalf("the progress is %#v", progress)
	}

	isRepaired.Store(true)
	f.RequireOutcome(f.rerun(admin.RerunOptions{}), admin.Succeeded)
	f.requireTasks(7, 1007, 2007)
	f.requireCompleted(1, taskCount)
}

func TestEmptyPlanSucceeds(t *testing.T) {
	runOnFakeClock(t, func(_ *testing.T, f *testFanOut) {
		f.startInstances(f.newJob(3, f.newConfig(0, nil)), "a", "b")
		f.RequireOutcome(f.trigger(), admin.Succeeded)
		f.requireCompleted(1, 0)
	})
}

func TestTaskHasItsOwnRetriesAndTimeout(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, f *testFanOut) {
		config := f.newConfig(6, func(ctx context.Context, s *shardjob.Shard, task int) (int, error) {
			switch {
			case task == 0 && s.Attempt < 3:
				return 0, errUnavailable
			case task == 1:
				return sleepTask(ctx, task, time.Hour)
			case task == 2:
				return 0, shardjob.NoRetry(errUnavailable)
			case task == 3:
				panic("task 3 panics")
			case task == 4:
				return 0, shardjob.Skip("nothing to export")
			}
			return task, nil
		})
		config.Retry, config.Timeout = shardjob.Retry{Max: 2, Delay: time.Minute}, 5*time.Second
		f.startInstances(f.newJob(2, config), "a")
		startedAt := time.Now()
		f.requireFailure(f.trigger(), "3 of 6 tasks failed; task 2: "+errUnavailable.Error())
		if elapsed := time.Since(startedAt); elapsed < 2*time.Minute || elapsed > 3*time.Minute {
			t.Errorf("the fire took %v, want two retry delays", elapsed)
		}
		attempts, runIDs := map[int][]int{}, map[string]bool{}
		for _, call := range f.takeCalls() {
			attempts[call.task], runIDs[call.RunID()] = append(attempts[call.task], call.Attempt), true
			if index, ok := call.TaskIndex(); !ok || index != call.task || call.Recovered {
				t.Errorf("task %d has TaskIndex %d, %t and Recovered %t", call.task, index, ok, call.Recovered)
			}
		}
		if got, want := fmt.Sprint(attempts), "map[0:[1 2 3] 1:[1 2 3] 2:[1] 3:[1 2 3] 4:[1] 5:[1]]"; got != want || len(runIDs) != 6 {
			t.Errorf("the attempts are %s with %d run ids, want %s with 6", got, len(runIDs), want)
		}
		progress := f.readProgress()
		if progress.String() != "2 of 6 tasks succeeded, 1 skipped, 3 failed" ||
			!strings.Contains(progress.Failures[0].Message, shardjob.ErrTimeout.Error()) || !strings.Contains(progress.Failures[2].Message, "task 3 panics") {
			t.Errorf("the progress is %#v", progress)
		}
	})
}

package fanout_test

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/fanout"
	"github.com/shardjob/shardjob/internal/fanoutstore"
)

// newTextConfig returns a fan-out of tasks, each with a result of resultBytes bytes.
func newTextConfig(tasks []string, resultBytes int) fanout.Config[string, string] {
	result := strings.Repeat("x", resultBytes)
	return fanout.Config[string, string]{
		Plan:    func(context.Context, *shardjob.Shard) ([]string, error) { return tasks, nil },
		Process: func(context.Context, *shardjob.Shard, string) (string, error) { return result, nil },
		Reduce:  func(context.Context, *shardjob.Shard, []string) error { return nil },
	}
}

func TestHandlerReportsEveryConfigError(t *testing.T) {
	t.Parallel()
	_, err := fanout.Config[struct{ id int }, int]{Timeout: -1, Retry: shardjob.Retry{Max: -1}, Retention: time.Second}.Handler()
	for _, want := range []string{"Plan function", "Process function", "Timeout", "Retry.Max", "Retention is 1s", "field id"} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("the error is %v, want one with %q", err, want)
		}
	}
}

func TestInputPastLimitIsRefusedWithItsIndex(t *testing.T) {
	for want, config := range map[string]fanout.Config[string, string]{
		"Plan: task 1000000 exceeds the limit of 1000000 tasks":            newTextConfig(make([]string, fanout.MaxTasks+1), 0),
		"Plan: task 1: it has 65538 bytes as JSON, and the limit is 65536": newTextConfig([]string{"", strings.Repeat("x", fanout.MaxTaskBytes)}, 0),
		"Plan: task 2: encoding string as JSON":                            newTextConfig([]string{"", "", "\xff"}, 0),
		"task 0: the result has 65538 bytes as JSON":                       newTextConfig([]string{""}, fanout.MaxResultBytes),
	} {
		t.Run(want, func(t *testing.T) {
			runOnFakeClock(t, func(_ *testing.T, f *testFanOut) {
				f.startInstances(f.newJob(2, config), "a")
				f.requireFailure(f.trigger(), want)
			})
		})
	}
}

func TestJobWithoutCommonFiresIsRefused(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, f *testFanOut) {
		job := f.newJob(2, f.newConfig(1, nil))
		job.FixedDelay = time.Hour
		f.startInstances(job, "a")
		time.Sleep(5 * time.Second)
		if runs := f.ReadLedger(jobName); len(runs) != 2 || !strings.Contains(runs[0].Message, "under FixedDelay each of the 2 items") {
			t.Errorf("the runs are %+v", runs)
		}
		f.requireTasks()
	})
}

func TestPlanThatWouldFillEtcdIsRefused(t *testing.T) {
	runOnFakeClock(t, func(_ *testing.T, f *testFanOut) {
		f.startWithQuota(1<<20, f.newJob(2, newTextConfig(slices.Repeat([]string{strings.Repeat("x", 60_000)}, 13), 0)))
		f.requireFailure(f.trigger(), "Plan: "+fanoutstore.ErrQuota.Error())
		f.requireNoData()
	})
}

func TestResultsStopBeforeEtcdIsFull(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, f *testFanOut) {
		const quotaBytes = 8 << 20
		f.startWithQuota(quotaBytes, f.newJob(2, newTextConfig(make([]string, 1000), 20_000)))
		f.requireFailure(f.trigger(), fanoutstore.ErrQuota.Error())
		if size := f.Must(f.Etcd.Status(f.Ctx, "")).DbSize; size >= quotaBytes || f.readProgress().Succeeded == 0 {
			t.Errorf("etcd has %d bytes, with the progress %v", size, f.readProgress())
		}
	})
}

func TestFailedFireExpiresWithoutLaterFire(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, f *testFanOut) {
		var isBroken atomic.Bool
		config := f.newConfig(3, failWhile(&isBroken, 1))
		config.Retention = time.Hour
		job := f.newJob(2, config)
		instance := f.startInstances(job, "a")[0]
		f.requireFailure(f.trigger(), "1 of 3 tasks failed")
		f.takeCalls()
		f.RequireNoError(instance.Stop())

		f.StartInstance("without-the-job")
		if time.Sleep(time.Hour); f.countDataKeys() == 0 {
			t.Fatal("the data was deleted within Retention")
		}
		time.Sleep(11 * time.Hour) // memetcd slows the leader's passes
		if f.requireNoData(); !f.readProgress().Expired {
			t.Error("Expired is not set")
		}

		isBroken.Store(false)
		f.startInstances(job, "b")
		f.requireFailure(f.rerun(admin.RerunOptions{}), "have expired", "rerun --all")
		f.requireTasks()
		f.RequireOutcome(f.rerun(admin.RerunOptions{All: true}), admin.Succeeded)
		f.requireCompleted(2, 3)
	})
}

func TestRunningFireOutlivesRetention(t *testing.T) {
	runOnFakeClock(t, func(_ *testing.T, f *testFanOut) {
		config := f.newConfig(2, func(ctx context.Context, _ *shardjob.Shard, task int) (int, error) {
			return sleepTask(ctx, task, 20*time.Minute)
		})
		config.Retention = time.Minute
		f.startInstances(f.newJob(1, config), "a")
		request := f.trigger()
		time.Sleep(40 * time.Minute)
		f.RequireOutcome(request, admin.Succeeded)
		f.requireCompleted(1, 2)
	})
}

func TestMissingResultsFailFire(t *testing.T) {
	runOnFakeClock(t, func(_ *testing.T, f *testFanOut) {
		var isBroken atomic.Bool
		f.startInstances(f.newJob(1, f.newConfig(3, failWhile(&isBroken, 2))), "a")
		f.RequireOutcome(f.trigger(), admin.Failed)
		for _, kv := range f.GetKeys("fanouts/", clientv3.WithPrefix()).Kvs {
			if strings.Contains(string(kv.Key), "/results/") {
				f.Must(f.Etcd.Delete(f.Ctx, string(kv.Key)))
			}
		}
		isBroken.Store(false)
		f.requireFailure(f.rerun(admin.RerunOptions{}), "has the result of task 0")
	})
}

func TestDeletingJobDeletesFanOuts(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, f *testFanOut) {
		gate := f.NewGate()
		f.startInstances(f.newJob(2, f.newConfig(5, func(ctx context.Context, s *shardjob.Shard, task int) (int, error) {
			return task, gate.Wait(ctx, s)
		})), "a", "b")
		f.trigger()
		f.waitForProgress("two tasks run", func(progress admin.FanOut) bool { return progress.Claimed == 2 })
		f.RequireNoError(f.Admin.Delete(f.Ctx, jobName))
		time.Sleep(time.Minute)
		if _, err := f.Admin.FanOuts(f.Ctx, jobName, admin.FanOutQuery{}); f.CountKeys("fanouts/") > 0 || !errors.Is(err, admin.ErrNoJob) {
			t.Errorf("%d keys remain, and FanOuts returns %v", f.CountKeys("fanouts/"), err)
		}
	})
}

func TestMetricsCountTasksOfJob(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, f *testFanOut) {
		registry := prometheus.NewRegistry()
		f.Start(shardjob.Config{Registerer: registry}, f.newJob(2, f.newConfig(5, failWhile(new(atomic.Bool), 2))))
		f.RequireOutcome(f.trigger(), admin.Failed)
		got := map[string]float64{}
		for _, family := range f.Must(registry.Gather()) {
			for _, metric := range family.GetMetric() {
				name := strings.TrimPrefix(family.GetName(), "shardjob_fanout_")
				for _, label := range metric.GetLabel() {
					if label.GetName() == "outcome" {
						name += " " + label.GetValue()
					}
				}
				got[name] += metric.GetCounter().GetValue() + float64(metric.GetHistogram().GetSampleCount())
			}
		}
		for name, want := range map[string]float64{"planned_tasks_total": 5, "task_attempts_total succeeded": 4, "task_attempts_total failed": 1, "task_duration_seconds": 5} {
			if got[name] != want {
				t.Errorf("%s is %v, want %v", name, got[name], want)
			}
		}
	})
}

package bench

import (
	"context"
	"flag"
	"fmt"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/bench/queue"
	"github.com/shardjob/shardjob/fanout"
)

var taskCount = flag.Int("tasks", 100_000, "of BenchmarkFanOut")

// BenchmarkFanOut measures the rate of tasks that do nothing, from before the first is stored. Three schedulers or
// clients share the benchmark's process.
func BenchmarkFanOut(b *testing.B) {
	tasks := make([]queue.Timer, *taskCount)
	for i := range tasks {
		tasks[i] = queue.NewTimer(i, time.Time{})
	}
	for _, system := range []struct {
		name    string
		measure func(*testing.B, []string, []queue.Timer) time.Duration
	}{{"shardjob", measureFanOut}, {"river", measureRiverJobs}} {
		b.Run(system.name, func(b *testing.B) {
			elapsed := system.measure(b, startStore(b, system.name).endpoints, tasks)
			fmt.Printf("| %s | %d tasks | %.0f a second |\n", system.name, len(tasks), float64(len(tasks))/elapsed.Seconds())
			b.ReportMetric(0, "ns/op")
		})
	}
}

// measureFanOut ends with the fire's outcome, which includes storing each result and reducing them.
func measureFanOut(b *testing.B, endpoints []string, tasks []queue.Timer) time.Duration {
	ctx := context.Background()
	handler, err := fanout.Config[queue.Timer, int]{
		Plan:    func(context.Context, *shardjob.Shard) ([]queue.Timer, error) { return tasks, nil },
		Process: func(_ context.Context, _ *shardjob.Shard, task queue.Timer) (int, error) { return task.Unit, nil },
		Reduce: func(_ context.Context, _ *shardjob.Shard, units []int) error {
			if !slices.EqualFunc(units, tasks, func(unit int, task queue.Timer) bool { return unit == task.Unit }) {
				return fmt.Errorf("the %d results are not those of the %d tasks", len(units), len(tasks))
			}
			return nil
		},
	}.Handler()
	requireNoError(b, err)
	for range processes {
		stop, err := queue.StartScheduler(ctx, endpoints, func(sched *shardjob.Scheduler) error {
			return sched.Register(shardjob.Job{Name: "tasks", Shards: 4 * processes, Handler: handler})
		})
		requireNoError(b, err)
		defer stop()
	}
	etcd, err := queue.DialEtcd(endpoints)
	requireNoError(b, err)
	defer etcd.Close()
	client, err := admin.New(admin.Config{Etcd: etcd, Namespace: queue.Namespace})
	requireNoError(b, err)

	startedAt := time.Now()
	request, err := client.Trigger(ctx, "tasks", admin.TriggerOptions{})
	requireNoError(b, err)
	outcome, err := client.Wait(ctx, "tasks", request.ID)
	if requireNoError(b, err); outcome.State != admin.Succeeded {
		b.Fatalf("the outcome is %+v", outcome)
	}
	return time.Since(startedAt)
}

// measureRiverJobs ends with the last handler's call, before River has stored the last results.
func measureRiverJobs(b *testing.B, endpoints []string, tasks []queue.Timer) time.Duration {
	ctx, done := context.Background(), make(chan struct{})
	var callCount atomic.Int64
	var client queue.Queue
	for range processes {
		var err error
		client, err = queue.FindSystem("river").Start(ctx, queue.Config{Endpoints: endpoints, Processes: processes, Handler: func(queue.Timer) {
			if callCount.Add(1) == int64(len(tasks)) {
				close(done)
			}
		}})
		requireNoError(b, err)
		defer client.Close()
	}
	startedAt := time.Now()
	for batch := range slices.Chunk(tasks, bulkSize) {
		requireNoError(b, client.SetBatch(ctx, batch))
	}
	<-done
	return time.Since(startedAt)
}

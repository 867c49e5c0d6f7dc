package fanout_test

import (
	"context"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

// newBenchmarkFanOut returns a cluster on a new etcd process with fsync on.
func newBenchmarkFanOut(b *testing.B) *testFanOut {
	etcd := testbed.StartCluster(b, testbed.Options{Fsync: true})
	f := &testFanOut{Cluster: cluster.NewOn(b, testbed.NewClient(b, etcd.Endpoints()...), "bench")}
	f.Ctx = b.Context()
	return f
}

// BenchmarkNoOpTasks measures whole fires on 3 instances with 12 items, from the trigger to its outcome, with Plan and
// Reduce. The peak is that of etcd's bytes in use, which include history, so run it with -benchtime 1x.
func BenchmarkNoOpTasks(b *testing.B) {
	for _, taskCount := range []int{100_000, 1_000_000} {
		b.Run(fmt.Sprint("tasks=", taskCount), func(b *testing.B) {
			f := newBenchmarkFanOut(b)
			config := f.newConfig(taskCount, nil)
			config.Process = func(_ context.Context, _ *shardjob.Shard, task int) (int, error) { return task, nil }
			f.startInstances(f.newJob(12, config), "a", "b", "c")
			ctx, cancel := context.WithCancel(b.Context())
			defer cancel()
			var peakBytes int64
			var sampling sync.WaitGroup
			sampling.Go(func() {
				for isRunning := true; isRunning; {
					isRunning = backoff.Sleep(ctx, 100*time.Millisecond)
					if status, err := f.Etcd.Status(b.Context(), f.Etcd.Endpoints()[0]); err == nil {
						peakBytes = max(peakBytes, status.DbSizeInUse)
					}
				}
			})
			for b.Loop() {
				f.RequireOutcome(f.trigger(), admin.Succeeded)
				f.requireCompleted(1, taskCount)
			}
			cancel()
			sampling.Wait()
			b.ReportMetric(float64(b.N*taskCount)/b.Elapsed().Seconds(), "tasks/s")
			b.ReportMetric(float64(peakBytes)/(1<<20), "peak-etcd-MiB")
		})
	}
}

// BenchmarkHeavyTailMakespan reports the makespan on 3 instances with 12 items, relative to greedy list scheduling
// without overhead. Each iteration has another seed.
func BenchmarkHeavyTailMakespan(b *testing.B) {
	for _, minimum := range []time.Duration{5 * time.Millisecond, 50 * time.Millisecond} {
		b.Run(fmt.Sprint("shortest=", minimum), func(b *testing.B) {
			var seed uint64
			var sum, worst float64
			for b.Loop() {
				seed++
				ratio := newBenchmarkFanOut(b).measureMakespanRatio(generateHeavyTail(seed, int(20*time.Second/minimum), minimum), 12, "a", "b", "c")
				sum, worst = sum+ratio, max(worst, ratio)
			}
			b.ReportMetric(sum/float64(b.N), "mean-ratio")
			b.ReportMetric(worst, "worst-ratio")
		})
	}
}

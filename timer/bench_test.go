package timer_test

import (
	"context"
	"flag"
	"runtime"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/shardjobtest"
	"github.com/shardjob/shardjob/timer"
)

var timerCount = flag.Int("timers", 20_000, "the number of timers of BenchmarkRecurringBurst and BenchmarkTakeover")

var benchmarkPayload = strings.Repeat("x", 100)

// newBenchmarkQueue returns a queue on a new etcd process with fsync on.
func newBenchmarkQueue(b *testing.B) *testQueue {
	etcd := testbed.StartCluster(b, testbed.Options{Fsync: true})
	q := newTestQueue(cluster.NewOn(b, testbed.NewClient(b, etcd.Endpoints()...), "bench"))
	q.Ctx = b.Context()
	return q
}

// buildTimers returns count copies of template, whose ids count from first.
func buildTimers(first, count int, template testTimer) []testTimer {
	timers := make([]testTimer, count)
	for i := range timers {
		timers[i] = template
		timers[i].ID, timers[i].Payload = "order-"+strconv.Itoa(first+i), benchmarkPayload
	}
	return timers
}

// startCounter runs an instance that closes done at the handler call number expectedCount.
func (q *testQueue) startCounter(expectedCount int) (instance *shardjobtest.Instance, done <-chan struct{}) {
	var count atomic.Int64
	reached := make(chan struct{})
	instance = q.Prepare(shardjob.Config{})
	q.Must(timer.NewQueue(instance.Scheduler, testConfig{Name: queueName, Handler: func(context.Context, testEvent) error {
		if count.Add(1) == int64(expectedCount) {
			close(reached)
		}
		return nil
	}}))
	instance.Start(context.Background())
	return instance, reached
}

// setConcurrently sets b.N timers from 256 goroutines, each due after delay.
func (q *testQueue) setConcurrently(b *testing.B, delay time.Duration) {
	var lastID atomic.Int64
	b.SetParallelism(max(1, 256/runtime.GOMAXPROCS(0)))
	b.ResetTimer()
	b.RunParallel(func(pb *testing.PB) {
		for pb.Next() {
			id := "order-" + strconv.FormatInt(lastID.Add(1), 10)
			if err := q.client.Set(q.Ctx, testTimer{ID: id, At: time.Now().Add(delay), Payload: benchmarkPayload}); err != nil {
				b.Error(err)
			}
		}
	})
}

func reportRate(b *testing.B) { b.ReportMetric(float64(b.N)/b.Elapsed().Seconds(), "timers/s") }

func BenchmarkSet(b *testing.B) {
	newBenchmarkQueue(b).setConcurrently(b, time.Hour)
	reportRate(b)
}

func BenchmarkSetBatch(b *testing.B) {
	q, timers := newBenchmarkQueue(b), buildTimers(0, b.N, testTimer{At: time.Now().Add(time.Hour)})
	b.ResetTimer()
	q.set(timers...)
	reportRate(b)
}

func BenchmarkSetAndFire(b *testing.B) {
	q := newBenchmarkQueue(b)
	instance, done := q.startCounter(b.N)
	q.WaitForHolders(queueName, instance.ID)
	q.setConcurrently(b, 0)
	<-done
	reportRate(b)
}

// BenchmarkRecurringBurst measures how long after their common fire time the last of many schedules starts.
func BenchmarkRecurringBurst(b *testing.B) {
	for b.Loop() {
		q := newBenchmarkQueue(b)
		fireTime := time.Now().Add(12*time.Second + time.Duration(*timerCount)*100*time.Microsecond).Truncate(time.Second)
		q.set(buildTimers(0, *timerCount, testTimer{Cron: strconv.Itoa(fireTime.Second()) + " * * * * *", Start: fireTime})...)
		instance, done := q.startCounter(*timerCount)
		<-done
		b.ReportMetric(time.Since(fireTime).Seconds(), "s-to-last-start")
		q.RequireNoError(instance.Stop())
	}
}

// BenchmarkTakeover measures how long a new instance takes to load pending timers, and their heap and storage size.
func BenchmarkTakeover(b *testing.B) {
	for b.Loop() {
		q := newBenchmarkQueue(b)
		q.set(buildTimers(0, *timerCount, testTimer{At: time.Now().Add(time.Hour)})...)
		const dueCount = 500 // enough for every item to have one
		q.set(buildTimers(*timerCount, dueCount, testTimer{At: time.Now()})...)
		heapBefore, startedAt := measureHeap(), time.Now()
		instance, done := q.startCounter(dueCount)
		<-done
		b.ReportMetric(time.Since(startedAt).Seconds(), "s-to-load")
		b.ReportMetric((measureHeap()-heapBefore)/float64(*timerCount), "heap-B/timer")
		b.ReportMetric(float64(q.Must(q.Etcd.Status(q.Ctx, q.Etcd.Endpoints()[0])).DbSize)/float64(*timerCount), "etcd-B/timer")
		q.RequireNoError(instance.Stop())
	}
}

func measureHeap() float64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.GC() // the first only moves pooled buffers to their victim caches
	runtime.ReadMemStats(&stats)
	return float64(stats.HeapAlloc)
}

package dataflow_test

import (
	"context"
	"fmt"
	"log/slog"
	"runtime"
	"runtime/metrics"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/dataflow"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

// BenchmarkHighThroughput compares 32 workers with 32 times the rate of one, on records of 1 KiB that each wait 1
// ms. etcd is a separate process, so the heap is the instance's. Two stream lengths show that memory is independent
// of the length.
func BenchmarkHighThroughput(b *testing.B) {
	const workers = 32
	etcd := testbed.StartCluster(b, testbed.Options{Fsync: true}).NewClient(b)
	for _, records := range []int{20_000, 200_000} {
		b.Run(fmt.Sprint("records=", records), func(b *testing.B) {
			var rate, ideal float64
			var inFlight int
			var heap uint64
			for b.Loop() {
				newCluster := func() *cluster.Cluster { return cluster.NewOn(b, etcd, testbed.NewNamespace(b)) }
				one, many := measureThroughput(b, newCluster(), 1, 1000), measureThroughput(b, newCluster(), workers, records)
				rate, ideal = rate+many.rate, ideal+workers*one.rate
				inFlight, heap = max(inFlight, many.inFlight), max(heap, many.heap)
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(rate/float64(b.N), "records/s")
			b.ReportMetric(100*rate/ideal, "%-of-ideal")
			b.ReportMetric(float64(inFlight), "peak-records-in-flight")
			b.ReportMetric(float64(heap)/(1<<20), "peak-live-heap-MiB")
		})
	}
}

// BenchmarkOrdered streams batches of 100 records with a no-op Process, so it measures the flow's overhead: one
// checkpoint for each batch.
func BenchmarkOrdered(b *testing.B) {
	etcd := testbed.StartCluster(b, testbed.Options{Fsync: true}).NewClient(b)
	for _, batches := range []int{300, 3000} {
		b.Run(fmt.Sprint("batches=", batches), func(b *testing.B) {
			handler := mustHandler(b, dataflow.Flow[int, int]{
				Stream: true,
				Fetch: func(_ context.Context, _ *shardjob.Shard, after int) (batch dataflow.Batch[int, int], _ error) {
					if after < batches {
						batch.Records, batch.Next = make([]int, 100), after+1
					}
					return batch, nil
				},
				Process: func(context.Context, *shardjob.Shard, []int) error { return nil },
			})
			var rate float64
			for b.Loop() {
				rate += measureRate(b, cluster.NewOn(b, etcd, testbed.NewNamespace(b)), handler)
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(rate/float64(b.N), "batches/s")
		})
	}
}

type measurement struct {
	rate     float64 // from the handler's start to its return, which is after the last checkpoint
	inFlight int     // fetched and not yet checkpointed
	heap     uint64
}

func measureThroughput(b *testing.B, c *cluster.Cluster, workers, records int) measurement {
	var m measurement
	live := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
	handler := mustHandler(b, dataflow.Flow[[]byte, int]{
		Stream: true, Mode: dataflow.HighThroughput, Workers: workers,
		Fetch: func(_ context.Context, s *shardjob.Shard, after int) (dataflow.Batch[[]byte, int], error) {
			batch := dataflow.Batch[[]byte, int]{Next: min(after+1000, records)}
			for range batch.Next - after {
				batch.Records = append(batch.Records, make([]byte, 1024))
			}
			metrics.Read(live)
			m.inFlight, m.heap = max(m.inFlight, batch.Next-parsePosition(s)), max(m.heap, live[0].Value.Uint64())
			return batch, nil
		},
		Process: func(_ context.Context, _ *shardjob.Shard, records [][]byte) error {
			for range records {
				time.Sleep(time.Millisecond)
			}
			return nil
		},
	})
	m.rate = measureRate(b, c, handler)
	return m
}

// measureRate runs handler once, and returns the advance of its position per second.
func measureRate(b *testing.B, c *cluster.Cluster, handler shardjob.Handler) (rate float64) {
	timed := func(ctx context.Context, s *shardjob.Shard) error {
		runtime.GC()
		startTime := time.Now()
		err := handler(ctx, s)
		rate = float64(parsePosition(s)) / time.Since(startTime).Seconds()
		return err
	}
	instance := c.Start(shardjob.Config{Logger: slog.New(slog.DiscardHandler)}, shardjob.Job{Name: jobName, Handler: timed})
	outcome := c.Trigger(jobName, admin.TriggerOptions{})
	if err := instance.Stop(); err != nil || outcome.State != admin.Succeeded {
		b.Fatalf("the run ended as %s (%s), and the instance with %v", outcome.State, outcome.Message, err)
	}
	return rate
}

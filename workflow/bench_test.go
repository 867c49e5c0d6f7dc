package workflow_test

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/standalone"
	"github.com/shardjob/shardjob/workflow"
)

// newBenchmarkCluster runs a workflow of empty steps on one instance, with an etcd that syncs its disk. The steps of
// the shape "slow" take two seconds.
func newBenchmarkCluster(b *testing.B, shape string, size int) *testCluster {
	server, err := standalone.Start(b.Context(), standalone.Config{Dir: b.TempDir(), Logger: testbed.NewLog(b).Logger})
	if err != nil {
		b.Fatal(err)
	}
	b.Cleanup(server.Close)
	c := newTestClusterOn(b, server.Client())
	var work time.Duration
	handler := func(context.Context, *shardjob.Shard) error { time.Sleep(work); return nil }
	steps := []workflow.Step{c.newStep("s0", nil)}
	for i := 1; i < size; i++ {
		parent := 0
		if shape == "chain" {
			parent = i - 1
		}
		steps = append(steps, c.newStep(fmt.Sprint("s", i), handler, fmt.Sprint("s", parent)))
	}
	c.startInstance(shardjob.Config{LeaseTTL: 10 * time.Second}, newWorkflow("w", steps...))
	c.runToSuccess() // every item has a holder after this
	if shape == "slow" {
		work = 2 * time.Second
	}
	return c
}

func (c *testCluster) runToSuccess() {
	if outcome := c.Trigger("w", admin.TriggerOptions{}); outcome.State != admin.Succeeded {
		c.T.Fatalf("the run ended as %+v", outcome)
	}
}

// BenchmarkHop measures from one handler's return to the next one's call.
func BenchmarkHop(b *testing.B) {
	const size = 100
	c := newBenchmarkCluster(b, "chain", size)
	var hops []time.Duration
	for b.Loop() {
		c.runToSuccess()
		calls := c.Attempts()
		calls = calls[len(calls)-size:]
		for i := range calls[1:] {
			hops = append(hops, calls[i+1].Start.Sub(calls[i].End))
		}
	}
	slices.Sort(hops)
	b.ReportMetric(hops[len(hops)/2].Seconds()*1000, "median-ms")
	b.ReportMetric(hops[len(hops)*99/100].Seconds()*1000, "p99-ms")
}

// BenchmarkGraph measures a whole run, and the keys and values that it puts or deletes in etcd.
func BenchmarkGraph(b *testing.B) {
	for _, shape := range []string{"chain", "fan", "slow"} {
		for _, size := range []int{200, 2000} {
			b.Run(fmt.Sprint(shape, "/", size), func(b *testing.B) {
				c := newBenchmarkCluster(b, shape, size)
				prefix := "/shardjob/" + c.Namespace + "/"
				before, err := c.Etcd.Get(c.Ctx, prefix)
				c.RequireNoError(err)
				for b.Loop() {
					c.runToSuccess()
				}
				steps := float64(b.N * size)
				b.ReportMetric(b.Elapsed().Seconds()*1000/steps, "ms/step")
				b.ReportMetric(float64(c.countBytesWrittenSince(prefix, before.Header.Revision))/steps, "etcd-B/step")
			})
		}
	}
}

// BenchmarkRunsAtOnce triggers many concurrent runs of a chain of three steps.
func BenchmarkRunsAtOnce(b *testing.B) {
	for _, runs := range []int{50, 500} {
		b.Run(fmt.Sprint(runs), func(b *testing.B) {
			c := newBenchmarkCluster(b, "chain", 3)
			for b.Loop() {
				var all sync.WaitGroup
				for range runs {
					all.Go(func() {
						if outcome := c.Trigger("w", admin.TriggerOptions{Beside: true}); outcome.State != admin.Succeeded {
							b.Errorf("a run ended as %+v", outcome)
						}
					})
				}
				all.Wait()
			}
			b.ReportMetric(b.Elapsed().Seconds()*1000/float64(b.N*runs), "ms/run")
		})
	}
}

func (c *testCluster) countBytesWrittenSince(prefix string, rev int64) (bytes int) {
	_, err := c.Etcd.Put(c.Ctx, prefix+"end", "")
	c.RequireNoError(err)
	for resp := range c.Etcd.Watch(c.Ctx, prefix, clientv3.WithPrefix(), clientv3.WithRev(rev+1)) {
		for _, event := range resp.Events {
			if string(event.Kv.Key) == prefix+"end" {
				return bytes
			}
			bytes += len(event.Kv.Key) + len(event.Kv.Value)
		}
	}
	c.T.Fatal("the watch ended early")
	return 0
}

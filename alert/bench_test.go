package alert_test

import (
	"context"
	"fmt"
	"log/slog"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/alert"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

// BenchmarkBurst makes many jobs fail once, or one job fail many times. It measures the latency from the first
// request to the first message, and from the last failure to the last message.
func BenchmarkBurst(b *testing.B) {
	etcd := testbed.StartCluster(b, testbed.Options{Fsync: true}).NewClient(b)
	for _, size := range []struct{ jobs, fires int }{{100, 1}, {1000, 1}, {1, 1000}, {1, 10_000}} {
		b.Run(fmt.Sprintf("jobs=%d/fires=%d", size.jobs, size.fires), func(b *testing.B) {
			for b.Loop() {
				runBurst(b, &testCluster{Cluster: cluster.NewOn(b, etcd, testbed.NewNamespace(b))}, size.jobs, size.fires)
			}
			b.ReportMetric(0, "ns/op")
		})
	}
}

func runBurst(b *testing.B, c *testCluster, jobs, fires int) {
	through := time.Now().Truncate(time.Hour)
	all := make([]shardjob.Job, jobs)
	for i := range all {
		all[i] = newParameterizedJob(fmt.Sprint("job", i), 1)
		all[i].Cron, all[i].End = "@hourly", through
	}
	c.Start(shardjob.Config{LeaseTTL: time.Minute, Logger: slog.New(slog.DiscardHandler)}, all...)

	var arrivals []time.Time
	var newest time.Time
	receivedCount, done := 0, make(chan struct{})
	receive := func(_ context.Context, alerts []alert.Alert) error {
		arrivals = append(arrivals, time.Now())
		for _, a := range alerts {
			if receivedCount += a.Count; a.Time.After(newest) {
				newest = a.Time
			}
		}
		if receivedCount == jobs*fires {
			close(done)
		}
		return nil
	}
	defer c.startRoutes(c.Admin, alert.Route{Name: "ops", To: alert.ReceiverFunc(receive), Repeat: time.Millisecond})()

	startTime := time.Now()
	for _, job := range all {
		options := admin.BackfillOptions{From: through.Add(-time.Duration(fires-1) * time.Hour), Through: through, Parallel: 64, Parameter: "the bank is closed"}
		if _, err := c.Admin.Backfill(b.Context(), job.Name, options); err != nil {
			b.Fatal(err)
		}
	}
	<-done
	b.ReportMetric(arrivals[0].Sub(startTime).Seconds(), "first-s")
	b.ReportMetric(arrivals[len(arrivals)-1].Sub(newest).Seconds(), "last-s")
	b.ReportMetric(float64(len(arrivals)), "messages")
}

package shardjob_test

import (
	"context"
	"slices"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
)

// BenchmarkContinuousHandover measures the time from the cancellation of a continuous handler to the start of its
// successor. The item moves because its holder is disabled or drains.
func BenchmarkContinuousHandover(b *testing.B) {
	for _, trigger := range []string{"disable", "drain"} {
		b.Run(trigger, func(b *testing.B) {
			c := newBenchCluster(b)
			started, cancelled := make(chan time.Time, 1), make(chan time.Time, 2) // the last holder is cancelled too
			job := newContinuousJob(1, func(ctx context.Context, _ *shardjob.Shard) error {
				started <- time.Now()
				<-ctx.Done()
				cancelled <- time.Now()
				return nil
			})
			holder := c.StartInstance("", job)
			<-started
			var gaps []time.Duration
			for b.Loop() {
				successor := c.StartInstance("", job)
				if trigger == "disable" {
					c.RequireNoError(c.Admin.Disable(b.Context(), holder.ID))
				} else {
					c.RequireNoError(holder.Stop())
				}
				gaps = append(gaps, (<-started).Sub(<-cancelled))
				c.RequireNoError(holder.Stop())
				holder = successor
			}
			slices.Sort(gaps)
			b.ReportMetric(gaps[len(gaps)/2].Seconds()*1000, "p50-ms")
			b.ReportMetric(gaps[len(gaps)*99/100].Seconds()*1000, "p99-ms")
			b.ReportMetric(0, "ns/op")
		})
	}
}

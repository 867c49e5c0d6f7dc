package shardjob_test

import (
	"context"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/cluster"
)

func TestANewMaxConcurrentAppliesToRunsThatAlreadyWait(t *testing.T) {
	runOnMemetcd(t, func(c *cluster.Cluster) {
		var meter concurrencyMeter
		job := shardjob.Job{Name: "job", Shards: 100, MaxConcurrent: 4, Handler: meter.wrap(sleepOneSecond)}
		a := c.StartInstance("a", job)
		request := c.SendTrigger("job", admin.TriggerOptions{})
		synctest.Sleep(2 * time.Second)
		for _, limit := range []int{1, 6} {
			job.MaxConcurrent = limit
			c.RequireNoError(a.Replace(job))
			synctest.Sleep(3 * time.Second)
			meter.takePeak()
			if synctest.Sleep(3 * time.Second); meter.takePeak() != limit {
				t.Errorf("the peak concurrency differs from the new MaxConcurrent, %d", limit)
			}
		}
		c.RequireOutcome(request, admin.Succeeded)
	})
}

func TestOverlapCancelDoesNotStarveInAPool(t *testing.T) {
	runOnMemetcd(t, func(c *cluster.Cluster) {
		var successCount atomic.Int64
		c.Start(newPoolConfig("a", 1),
			shardjob.Job{Name: "poll", Shards: 5, FixedDelay: time.Millisecond, Pool: "warehouse", Handler: sleepOneSecond},
			shardjob.Job{Name: "export", Cron: "@every 3s", Overlap: shardjob.OverlapCancel, Pool: "warehouse",
				Handler: func(ctx context.Context, _ *shardjob.Shard) error {
					if time.Sleep(10 * time.Millisecond); ctx.Err() == nil {
						successCount.Add(1)
					}
					return context.Cause(ctx)
				}})
		// Each wait is for up to five runs of a second.
		if synctest.Sleep(time.Minute); successCount.Load() < 5 {
			t.Errorf("%d runs succeeded in a minute, expected at least 5", successCount.Load())
		}
	})
}

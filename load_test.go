package shardjob_test

import (
	"context"
	"errors"
	"maps"
	"math"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/sharding"
	"github.com/shardjob/shardjob/shardjobtest/memetcd"
)

// One of 6 items has the load of all the others together, so it must get one of the 2 instances to itself.
func TestTheLoadStrategyIsolatesAHotItem(t *testing.T) {
	t.Parallel()
	type work func(ctx context.Context, s *shardjob.Shard, getLoad func() int) error
	for name, test := range map[string]struct {
		job  shardjob.Job
		work work
	}{
		"measured": {shardjob.Job{Cron: "@every 5s"}, func(ctx context.Context, _ *shardjob.Shard, getLoad func() int) error {
			return sleepUnlessCancelled(ctx, time.Duration(getLoad())*100*time.Millisecond)
		}},
		"reported": {shardjob.Job{FixedDelay: 4 * time.Second}, func(_ context.Context, s *shardjob.Shard, getLoad func() int) error {
			s.ReportLoad(math.NaN())
			s.ReportLoad(-1)
			s.ReportLoad(float64(getLoad()))
			return nil
		}},
		"continuous": {shardjob.Job{Continuous: true}, func(ctx context.Context, s *shardjob.Shard, getLoad func() int) error {
			for last := 0; sleepUnlessCancelled(ctx, 5*time.Second) == nil; {
				if load := getLoad(); load != last {
					s.ReportLoad(float64(load))
					last = load
				}
			}
			return nil
		}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			synctest.Test(t, func(t *testing.T) {
				c := cluster.NewOn(t, memetcd.NewClient(t), "test")
				var hotItem atomic.Int64
				var mu sync.Mutex
				holders := map[int]string{}
				job := test.job
				job.Name, job.Shards, job.Placement.Strategy = "job", 6, sharding.Load
				job.Handler = func(ctx context.Context, s *shardjob.Shard) error {
					mu.Lock()
					holders[s.Item] = s.Instance
					mu.Unlock()
					return test.work(ctx, s, func() int {
						if s.Item == int(hotItem.Load()) {
							return 5
						}
						return 1
					})
				}
				requireIsolated := func() {
					t.Helper()
					synctest.Sleep(80 * time.Second)
					mu.Lock()
					defer mu.Unlock()
					hot := int(hotItem.Load())
					others := maps.Clone(holders)
					maps.DeleteFunc(others, func(_ int, holder string) bool { return holder == holders[hot] })
					if len(others) != 5 {
						t.Fatalf("the holders are %v, want item %d alone", holders, hot)
					}
				}
				assigner := c.StartInstance("a", job)
				c.StartInstance("b", job)
				requireIsolated()
				hotItem.Store(3)
				requireIsolated()
				c.StartInstance("c", job)
				assigner.Crash()
				c.Ctx = t.Context()
				synctest.Sleep(c.Defaults.LeaseTTL)
				requireIsolated()

				c.RequireNoError(c.Admin.Delete(c.Ctx, job.Name))
				synctest.Sleep(10 * time.Second)
				if count := c.CountKeys("loads/"); count != 0 {
					t.Errorf("the deleted job left %d keys under loads/", count)
				}
			})
		})
	}
}

// The instance that is deployed first reports before the strategy is stored, and its handlers do not restart then.
func TestALoadThatIsReportedBeforeTheStrategyAppliesIsPublished(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := cluster.NewOn(t, memetcd.NewClient(t), "test")
		c.Ctx = t.Context()
		job := shardjob.Job{Name: "job", Shards: 3, Continuous: true, Handler: func(ctx context.Context, s *shardjob.Shard) error {
			s.ReportLoad(7)
			return blockUntilCancelled(ctx, s)
		}}
		first, second := c.StartInstance("a", job), c.StartInstance("b", job)
		job.Placement.Strategy = sharding.Load
		c.StartInstance("canary", job)
		synctest.Sleep(20 * time.Second)
		c.RequireNoError(errors.Join(first.Replace(job), second.Replace(job)))
		synctest.Sleep(20 * time.Second)
		if count := c.CountKeys("loads/canary/"); count != 1 {
			t.Errorf("the first instance with the strategy has %d keys under loads/, expected 1", count)
		}
	})
}

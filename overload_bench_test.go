package shardjob_test

import (
	"context"
	"crypto/sha256"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

// BenchmarkOverload runs one fire of 2,000 items with default settings, concurrently with a job that fires every
// second.
func BenchmarkOverload(b *testing.B) {
	for _, load := range []struct {
		name      string
		sleep     time.Duration
		mebibytes int
	}{{"compute", 0, 60}, {"sleep-then-compute", 200 * time.Millisecond, 60}, {"sleep", 5 * time.Second, 0}} {
		b.Run(load.name, func(b *testing.B) { measureOverload(b, load.sleep, load.mebibytes) })
	}
}

func measureOverload(b *testing.B, sleep time.Duration, mebibytes int) {
	const itemCount = 2000
	block := make([]byte, 1<<20)
	compute := func() {
		for range mebibytes {
			sha256.Sum256(block)
		}
	}
	itemTime := time.Hour
	for range 20 {
		startTime := time.Now()
		compute()
		itemTime = min(itemTime, time.Since(startTime))
	}

	var startCount atomic.Int64
	var lags struct {
		sync.Mutex
		worst time.Duration
	}
	c, log := newBenchCluster(b), testbed.NewLog(b)
	c.Start(shardjob.Config{LeaseTTL: 10 * time.Second, Logger: log.Logger},
		shardjob.Job{Name: "wide", Shards: itemCount, Handler: func(context.Context, *shardjob.Shard) error {
			startCount.Add(1)
			time.Sleep(sleep)
			compute()
			return nil
		}},
		shardjob.Job{Name: "tick", Cron: cluster.EverySecond, Misfire: shardjob.MisfireRunAll, Handler: func(_ context.Context, s *shardjob.Shard) error {
			lags.Lock()
			defer lags.Unlock()
			lags.worst = max(lags.worst, time.Since(s.FireTime))
			return nil
		}})

	startTime := time.Now()
	ctx, cancel := context.WithTimeout(b.Context(), 2*time.Minute)
	defer cancel()
	request, err := c.Admin.Trigger(ctx, "wide", admin.TriggerOptions{})
	c.RequireNoError(err)
	if outcome, err := c.Admin.Wait(ctx, "wide", request.ID); outcome.State != admin.Succeeded {
		b.Errorf("got state %q and error %v after %d starts, want success", outcome.State, err, startCount.Load())
	}
	elapsed := time.Since(startTime)
	lags.Lock()
	defer lags.Unlock()
	b.ReportMetric(float64(startCount.Load()), "starts")
	b.ReportMetric(float64(strings.Count(log.String(), "joined the namespace")-1), "lost-leases")
	b.ReportMetric(elapsed.Seconds(), "s")
	b.ReportMetric(elapsed.Seconds()/max(sleep, itemCount*itemTime/time.Duration(runtime.GOMAXPROCS(0))).Seconds(), "x-limit")
	b.ReportMetric(lags.worst.Seconds(), "s-worst-lag")
	b.ReportMetric(0, "ns/op")
}

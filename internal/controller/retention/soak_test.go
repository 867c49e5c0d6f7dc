package retention_test

import (
	"context"
	"flag"
	"fmt"
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

var soakDuration = flag.Duration("soak", 5*time.Minute, "how long each case of BenchmarkSoak runs")

// BenchmarkSoak makes 3,000 runs a second on three schedulers with default settings, against an etcd
// process with a quota of 48 MiB and no auto-compaction. It fails on an alarm.
//
//	go test ./internal/controller/retention -run '^$' -bench Soak -benchtime 1x -timeout 20m
func BenchmarkSoak(b *testing.B) {
	b.Run("30_jobs_of_100_items", func(b *testing.B) { soak(b, 30, 100) })
	b.Run("3000_jobs_of_1_item", func(b *testing.B) { soak(b, 3000, 1) })
}

func soak(b *testing.B, jobCount, items int) {
	const mib = 1 << 20
	c := newTestCluster(b, testbed.StartCluster(b, testbed.Options{QuotaBytes: 48 * mib}).NewClient(b))
	var runs atomic.Int64
	jobs := make([]shardjob.Job, jobCount)
	for i := range jobs {
		jobs[i] = shardjob.Job{Name: fmt.Sprint("job-", i), Cron: "* * * * * *", Shards: items,
			Handler: func(context.Context, *shardjob.Shard) error { runs.Add(1); return nil }}
	}
	for range 3 {
		c.Start(shardjob.Config{LeaseTTL: 10 * time.Second, Logger: c.Log.Logger}, jobs...)
	}
	fmt.Printf("\n%7s %9s %7s %9s %11s %12s %9s\n", "seconds", "runs", "alarms", "size MiB", "in use MiB", "compactions", "heap MiB")
	began, before := time.Now(), runs.Load()
	ticker := time.NewTicker(*soakDuration / 15)
	defer ticker.Stop()
	for range 15 {
		<-ticker.C
		status := c.getStorageStatus()
		var memory runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&memory)
		fmt.Printf("%7.0f %9d %7d %9.1f %11.1f %12d %9.1f\n", time.Since(began).Seconds(), runs.Load()-before, len(status.Alarms),
			float64(status.Size)/mib, float64(status.InUse)/mib, c.Log.Count("history was compacted"), float64(memory.HeapAlloc)/mib)
		if len(status.Alarms) > 0 {
			b.Fatalf("etcd raised %v", status.Alarms)
		}
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(float64(runs.Load()-before)/time.Since(began).Seconds(), "runs/s")
	b.ReportMetric(float64(c.getStorageStatus().Size)/mib, "etcd-MiB")
}

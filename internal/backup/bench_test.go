package backup_test

import (
	"flag"
	"os"
	"path/filepath"
	"runtime"
	"runtime/metrics"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/timer"
)

var timerCount = flag.Int("timers", 100_000, "the number of timers of BenchmarkBackupAndRestore")

// reportCost reports the duration of run, and the largest live heap during it.
func reportCost(b *testing.B, name string, run func()) {
	runtime.GC()
	done, startedAt := make(chan struct{}), time.Now()
	peak := make(chan uint64)
	go func() {
		sample, peakBytes := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}, uint64(0)
		for ticks := time.Tick(10 * time.Millisecond); ; {
			select {
			case <-ticks:
				metrics.Read(sample)
				peakBytes = max(peakBytes, sample[0].Value.Uint64())
			case <-done:
				peak <- peakBytes
				return
			}
		}
	}()
	run()
	close(done)
	b.ReportMetric(time.Since(startedAt).Seconds(), name+"-s")
	b.ReportMetric(float64(<-peak)/(1<<20), name+"-heap-MiB")
}

func BenchmarkBackupAndRestore(b *testing.B) {
	newNamespace := func() *cluster.Cluster {
		c := cluster.NewOn(b, testbed.NewClient(b, testbed.StartCluster(b, testbed.Options{Fsync: true}).Endpoints()...), "bench")
		c.Ctx = b.Context()
		return c
	}
	for b.Loop() {
		source, target := newNamespace(), newNamespace()
		client := source.Must(timer.NewClient[string](source.Etcd, source.Namespace, "orders"))
		for first := 0; first < *timerCount; first += 10_000 {
			timers := make([]timer.Timer[string], min(10_000, *timerCount-first))
			for i := range timers {
				timers[i] = timer.Timer[string]{ID: "order-" + strconv.Itoa(first+i), At: time.Now().Add(time.Hour), Payload: strings.Repeat("x", 100)}
			}
			source.RequireNoError(client.SetBatch(b.Context(), timers))
		}
		file := source.Must(os.Create(filepath.Join(b.TempDir(), "backup")))
		reportCost(b, "backup", func() { source.Must(source.Admin.Backup(b.Context(), file)) })
		source.Must(file.Seek(0, 0))
		reportCost(b, "restore", func() { target.Must(target.Admin.Restore(b.Context(), file)) })
		if source.RequireNoError(file.Close()); target.CountKeys("timers/") != int64(*timerCount) {
			b.Fatalf("the restore has %d timers", target.CountKeys("timers/"))
		}
	}
}

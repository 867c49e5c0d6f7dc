package shardjob_test

import (
	"context"
	"fmt"
	"log/slog"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/status"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/registry/itemstore"
	"github.com/shardjob/shardjob/shardjobtest"
)

// benchCluster is a cluster on a private etcd process with fsync enabled.
type benchCluster struct {
	*cluster.Cluster
	member *testbed.Member
}

func newBenchCluster(b *testing.B) benchCluster {
	etcd := testbed.StartCluster(b, testbed.Options{Fsync: true})
	c := benchCluster{cluster.NewOn(b, etcd.NewClient(b), "bench"), etcd.Members[0]}
	c.Defaults = shardjob.Config{LeaseTTL: 10 * time.Second, Logger: slog.New(slog.DiscardHandler)}
	return c
}

func (c benchCluster) startMany(n int, jobs []shardjob.Job) []*shardjobtest.Instance {
	instances := make([]*shardjobtest.Instance, n)
	var starting sync.WaitGroup
	for i := range instances {
		starting.Go(func() { instances[i] = c.StartInstance("", jobs...) })
	}
	starting.Wait()
	return instances
}

func (c benchCluster) readRevision() int64 {
	resp, err := c.Etcd.Get(c.T.Context(), "none")
	c.RequireNoError(err)
	return resp.Header.Revision
}

// measureConvergence calls change and returns the time to the last write under execution/, once there has been none
// for 3 s. It ignores other prefixes, since heartbeats never stop.
func (c benchCluster) measureConvergence(change func()) time.Duration {
	ctx, cancel := context.WithCancel(c.T.Context())
	defer cancel()
	events := c.Etcd.Watch(ctx, "/shardjob/bench/execution/", clientv3.WithPrefix(), clientv3.WithCreatedNotify())
	<-events
	startTime := time.Now()
	go change()
	<-events
	for last := time.Now(); ; {
		select {
		case <-events:
			last = time.Now()
		case <-time.After(3 * time.Second):
			return last.Sub(startTime)
		}
	}
}

// requireAllHeld fails unless every item is held by the live instance that it is assigned to.
func (c benchCluster) requireAllHeld() {
	cache, err := (*status.Reader)(c.Admin).Registry().Snapshot(c.T.Context())
	c.RequireNoError(err)
	jobs := cache.Jobs()
	queries := make([]itemstore.Query, len(jobs))
	for i, job := range jobs {
		queries[i] = itemstore.Query{Job: job.Name, Count: job.Active.Counts[0]}
	}
	items, _, err := itemstore.Read(c.T.Context(), (*status.Reader)(c.Admin).Registry(), queries...)
	c.RequireNoError(err)
	for i, job := range jobs {
		for number, owner := range job.Assignment.Owners() {
			if it := items[i][number]; !it.Alive || it.Holder != owner {
				c.T.Fatalf("item %d of %s has holder %q, want the assigned instance %q", number, job.Name, it.Holder, owner)
			}
		}
	}
}

func newIdleJobs(jobs, items int) []shardjob.Job {
	all := make([]shardjob.Job, jobs)
	for i := range all {
		all[i] = shardjob.Job{Name: fmt.Sprint("job-", i), Cron: "0 0 29 2 *", Shards: items, Handler: cluster.Succeed}
	}
	return all
}

func measureHeap() float64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return float64(stats.HeapAlloc)
}

// BenchmarkStartUp measures the time until a first instance holds every item, and the heap size of an idle item.
func BenchmarkStartUp(b *testing.B) {
	for _, size := range [][2]int{{1000, 1}, {10_000, 1}, {100, 100}, {100, 1000}} {
		b.Run(fmt.Sprintf("%dx%d", size[0], size[1]), func(b *testing.B) {
			c, jobs := newBenchCluster(b), newIdleJobs(size[0], size[1])
			before := measureHeap()
			elapsed := c.measureConvergence(func() { c.StartInstance("", jobs...) })
			idle := (measureHeap() - before) / float64(size[0]*size[1])
			c.requireAllHeld()
			rev := c.readRevision()
			time.Sleep(5 * time.Second)
			b.ReportMetric(elapsed.Seconds(), "s")
			b.ReportMetric(idle, "B/item")
			b.ReportMetric(float64(c.readRevision()-rev), "idle-writes/5s")
			b.ReportMetric(0, "ns/op")
		})
	}
}

// BenchmarkConvergence measures the time to the last item handover after a join, a leave and a crash, with 100
// instances and 100,000 items. All instances share this process.
func BenchmarkConvergence(b *testing.B) {
	c, jobs := newBenchCluster(b), newIdleJobs(100, 1000)
	var instances []*shardjobtest.Instance
	c.measureConvergence(func() { instances = c.startMany(100, jobs) })
	c.requireAllHeld()
	report := func(name string, change func()) {
		b.ReportMetric(c.measureConvergence(change).Seconds(), name)
		c.requireAllHeld()
	}
	report("s/join", func() { c.StartInstance("", jobs...) })
	report("s/leave", func() { _ = instances[50].Stop() }) // requireAllHeld checks the result

	instances[60].Crash()
	gone := c.Etcd.Watch(b.Context(), "/shardjob/bench/servers/live/"+instances[60].ID, clientv3.WithFilterPut())
	var lease atomic.Int64
	startTime := time.Now()
	elapsed := c.measureConvergence(func() { <-gone; lease.Store(int64(time.Since(startTime))) })
	c.requireAllHeld()
	b.ReportMetric((elapsed - time.Duration(lease.Load())).Seconds(), "s/crash-after-lease")
	b.ReportMetric(0, "ns/op")
}

// BenchmarkTraffic measures etcd's network bytes and commits for each run. Each item of 100 jobs runs every five
// seconds.
func BenchmarkTraffic(b *testing.B) {
	for _, size := range [][2]int{{10, 100}, {100, 1000}, {10, 1000}} {
		b.Run(fmt.Sprintf("%d-instances/%d-items", size[0], 100*size[1]), func(b *testing.B) {
			const every, fires = 5 * time.Second, 4
			c, jobs := newBenchCluster(b), newIdleJobs(100, size[1])
			var runs atomic.Int64
			for i := range jobs {
				jobs[i].Handler = func(context.Context, *shardjob.Shard) error { runs.Add(1); return nil }
			}
			c.measureConvergence(func() { c.startMany(size[0], jobs) })
			c.requireAllHeld()
			for _, job := range jobs {
				_, err := c.Etcd.Put(b.Context(), "/shardjob/bench/config/"+job.Name+"/cron", "*/5 * * * * *")
				c.RequireNoError(err)
			}
			time.Sleep(time.Until(time.Now().Add(2 * every).Truncate(every).Add(every / 2)))
			before, ran := c.member.ReadMetrics(), runs.Load()
			time.Sleep(fires * every)
			after, ran := c.member.ReadMetrics(), runs.Load()-ran
			for unit, name := range map[string]string{
				"B-in/run": "etcd_network_client_grpc_received_bytes_total", "B-out/run": "etcd_network_client_grpc_sent_bytes_total",
				"commits/run": "etcd_server_proposals_committed_total",
			} {
				b.ReportMetric((after[name]-before[name])/float64(ran), unit)
			}
			b.ReportMetric(float64(ran), "runs")
			b.ReportMetric(0, "ns/op")
		})
	}
}

// BenchmarkTrigger measures the latency from Trigger to the last item's start, and to the outcome.
func BenchmarkTrigger(b *testing.B) {
	for _, items := range []int{1, 100, 10_000} {
		b.Run(fmt.Sprint(items), func(b *testing.B) {
			c := newBenchCluster(b)
			var last atomic.Int64
			c.StartInstance("", shardjob.Job{Name: "j", Shards: items, Handler: func(context.Context, *shardjob.Shard) error {
				last.Store(time.Now().UnixNano())
				return nil
			}})
			c.Trigger("j", admin.TriggerOptions{})
			var starts []time.Duration
			for b.Loop() {
				startTime := time.Now()
				c.Trigger("j", admin.TriggerOptions{})
				starts = append(starts, time.Unix(0, last.Load()).Sub(startTime))
			}
			slices.Sort(starts)
			b.ReportMetric(starts[len(starts)/2].Seconds()*1000, "ms-to-start")
		})
	}
}

// BenchmarkCheckpoint measures the throughput of SaveCheckpoint, on one item and on 1,000.
func BenchmarkCheckpoint(b *testing.B) {
	for _, items := range []int{1, 1000} {
		b.Run(fmt.Sprint(items), func(b *testing.B) {
			const savesPerRun = 100
			c := newBenchCluster(b)
			c.StartInstance("", shardjob.Job{Name: "j", Shards: items, Handler: func(ctx context.Context, s *shardjob.Shard) (err error) {
				for i := 0; i < savesPerRun && err == nil; i++ {
					err = s.SaveCheckpoint(ctx, fmt.Append(nil, i))
				}
				return err
			}})
			for b.Loop() {
				if outcome := c.Trigger("j", admin.TriggerOptions{}); outcome.State != admin.Succeeded {
					b.Fatal(outcome.Message)
				}
			}
			b.ReportMetric(float64(b.N*items*savesPerRun)/b.Elapsed().Seconds(), "saves/s")
		})
	}
}

// BenchmarkBackfill starts a million fires, and reports the key count and heap size after 10,000 and 20,000.
func BenchmarkBackfill(b *testing.B) {
	for _, parallel := range []int{1, record.MaxParallel} {
		b.Run(fmt.Sprint(parallel), func(b *testing.B) {
			const step = 10_000
			c, first, milestones := newBenchCluster(b), make(chan time.Time, 1), make(chan struct{}, 100)
			var ran atomic.Int64
			c.StartInstance("", shardjob.Job{Name: "j", Cron: cluster.EverySecond, History: 100, Handler: func(_ context.Context, s *shardjob.Shard) error {
				if s.Request != "" {
					if n := ran.Add(1); n == 1 {
						first <- time.Now()
					} else if n%step == 0 {
						milestones <- struct{}{}
					}
				}
				return nil
			}})
			from, startTime := time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC), time.Now()
			_, err := c.Admin.Backfill(b.Context(), "j", admin.BackfillOptions{From: from, Through: from.Add(999_999 * time.Second), Parallel: parallel})
			c.RequireNoError(err)
			b.ReportMetric((<-first).Sub(startTime).Seconds()*1000, "ms-to-start")
			for _, name := range []string{"10k", "20k"} {
				<-milestones
				keys := 0
				c.RequireNoError(c.Admin.Dump(b.Context(), "j", func(key, _ string) {
					if !strings.Contains(key, "/runs/") { // the ledger is bounded by trimming
						keys++
					}
				}))
				b.ReportMetric(float64(keys), "keys@"+name)
				b.ReportMetric(measureHeap()/(1<<20), "MiB@"+name)
			}
			b.ReportMetric(float64(ran.Load())/time.Since(startTime).Seconds(), "fires/s")
			b.ReportMetric(0, "ns/op")
		})
	}
}

package console

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/sync/errgroup"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/status"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/registry"
	"github.com/shardjob/shardjob/timer"
	"github.com/shardjob/shardjob/workflow"
	"github.com/shardjob/shardjob/workflow/depend"
)

// storedFireCount is the length of a ledger under the default retention.
const storedFireCount = 1000

var benchmarkScale = flag.Float64("scale", 1, "multiply the benchmarks' numbers of jobs, items and timers by this `factor`")

func scaleCount(count int) int { return int(float64(count) * *benchmarkScale) }

// benchmarkPage is the path of a page, and a text that it has only if it shows the data under test.
type benchmarkPage struct{ path, expected string }

// pageErrorMarkers are in a page that has the status 200 but lacks some of its data.
var pageErrorMarkers = []string{"Not live", "cannot be read", "cannot be counted", "has not responded"}

// measurePages times each page over HTTP, on a new console that has loaded its watch caches. cold-ms is the first
// response, for which nothing is memoized, as after a change of every job. ns/op is the mean of the later responses, and
// worst-ms the slowest of those.
func measurePages(b *testing.B, c *cluster.Cluster, pages map[string]benchmarkPage) {
	for _, name := range slices.Sorted(maps.Keys(pages)) {
		b.Run(name, func(b *testing.B) {
			s := serveCluster(b, c)
			<-must(s.getView(c.Namespace)).loaded
			measure := func() time.Duration {
				startTime := time.Now()
				status, body := s.get(pages[name].path)
				elapsed := time.Since(startTime)
				_, content, _ := strings.Cut(body, "</header>")
				hasError := slices.ContainsFunc(pageErrorMarkers, func(marker string) bool { return strings.Contains(body, marker) })
				if status != http.StatusOK || hasError || !strings.Contains(content, pages[name].expected) {
					b.Fatalf("expected status 200, %q and none of %q; got %d: %.3000s", pages[name].expected, pageErrorMarkers, status, content)
				}
				return elapsed
			}
			cold, worst := measure(), time.Duration(0)
			for b.Loop() {
				worst = max(worst, measure())
			}
			b.ReportMetric(cold.Seconds()*1000, "cold-ms")
			b.ReportMetric(worst.Seconds()*1000, "worst-ms")
		})
	}
}

// storeFires writes count succeeded fires of job, a minute apart and ending an hour ago, with pageSize results in each
// ledger page. It returns the oldest fire time.
func storeFires(c *cluster.Cluster, job shardjob.Job, count, pageSize int) time.Time {
	reg, shards := (*status.Reader)(c.Admin).Registry(), max(job.Shards, 1)
	oldest := time.Now().UTC().Truncate(time.Minute).Add(-time.Hour - time.Duration(count)*time.Minute)
	var puts []clientv3.Op
	for i := range count {
		fire := record.At(oldest.Add(time.Duration(i) * time.Minute))
		for first := 0; first < shards; first += pageSize {
			page, end := &record.Page{Epoch: 1, Count: shards, Instance: "a"}, min(first+pageSize, shards)
			for item := first; item < end; item++ {
				page.Add(record.Result{Fire: fire, State: record.Succeeded, Attempts: 1, Item: item, Started: fire + 1, Ended: fire + 2})
			}
			value := record.Encode(page)
			name := record.FormatPageName((fire + 2).Time(), 1, int64(len(puts)), end-first, len(value))
			puts = append(puts, clientv3.OpPut(reg.LedgerKey(job.Name)+name, value))
		}
	}
	commitPuts(c, puts)
	return oldest
}

func commitPuts(c *cluster.Cluster, puts []clientv3.Op) {
	for batch := range slices.Chunk(puts, 100) {
		c.Must(c.Etcd.Txn(c.Ctx).Then(batch...).Commit())
	}
}

// buildManyJobs returns jobs that fire every minute. A tenth have a deadline, and another tenth a pool. Those of the
// first page fire every 10 s, and have the most items for which a request aggregates the fires.
func buildManyJobs(count int) []shardjob.Job {
	jobs := make([]shardjob.Job, count)
	for i := range jobs {
		jobs[i] = shardjob.Job{Name: fmt.Sprintf("job-%05d", i), Cron: "@every 1m", Handler: cluster.Succeed}
		switch {
		case i < jobsPerPage:
			jobs[i].Cron, jobs[i].Shards, jobs[i].Description, jobs[i].History = "@every 10s", precomputeMinShards-1, "busy", 2*storedFireCount
		case i%10 == 1:
			jobs[i].Deadline = "5s"
		case i%10 == 2:
			jobs[i].Pool, jobs[i].Cron = "warehouse", "@every 5m"
		}
	}
	return jobs
}

// startBenchmarkCluster runs a job of each kind beside jobs, on an etcd process of its own.
func startBenchmarkCluster(b *testing.B, jobs []shardjob.Job, timerCount int) *cluster.Cluster {
	c := cluster.NewOn(b, testbed.StartCluster(b, testbed.Options{}).NewClient(b), "bench")
	c.Ctx = b.Context()
	config := newConfig("a")
	config.Pools = map[string]int{"warehouse": 50}
	in := c.Prepare(config, append(jobs,
		shardjob.Job{Name: "consumer", Shards: 64, Continuous: true, Handler: func(ctx context.Context, _ *shardjob.Shard) error {
			backoff.Sleep(ctx, 5*time.Second)
			return nil
		}},
		shardjob.Job{Name: "refresh", Cron: "@every 10s", Broadcast: true, Handler: cluster.Succeed})...)
	checkNoError(b, in.Register(must(depend.StartOn(in.Scheduler, shardjob.Job{Name: "report", Handler: cluster.Succeed}, "job-00000"))))
	steps := []workflow.Step{
		{Name: "list", Handler: func(_ context.Context, s *shardjob.Shard) error {
			return s.SetOutput([]byte("[" + strings.Repeat("1,", 99) + "1]"))
		}},
		{Name: "load", After: []string{"list"}, ForEach: "list", Handler: cluster.Succeed},
	}
	for i := range 20 {
		steps = append(steps, workflow.Step{Name: fmt.Sprint("step-", i), After: []string{steps[1+i/2].Name}, Handler: cluster.Succeed})
	}
	checkNoError(b, workflow.Register(in.Scheduler, workflow.Workflow{Name: "flow", Steps: steps}))
	queue := must(timer.NewQueue(in.Scheduler, timer.Config[string]{Name: "orders", Shards: 16, Handler: func(context.Context, timer.Event[string]) error {
		return errors.New("injected failure")
	}}))
	in.Start(c.Ctx)

	const failedTimerCount, batchSize = 100, 10_000
	var writers errgroup.Group
	writers.SetLimit(4)
	for first := 0; first < timerCount; first += batchSize {
		timers := make([]timer.Timer[string], min(batchSize, timerCount-first))
		for i := range timers {
			if timers[i] = (timer.Timer[string]{ID: fmt.Sprint("order-", first+i), At: time.Now(), Payload: strings.Repeat("x", 100)}); first+i >= failedTimerCount {
				timers[i].At = timers[i].At.Add(24 * time.Hour)
			}
		}
		writers.Go(func() error { return queue.SetBatch(c.Ctx, timers) })
	}
	checkNoError(b, writers.Wait())
	return c
}

// addOperatorHistory stores two audit entries for each job, the most departures that are kept, silences and pauses.
func addOperatorHistory(c *cluster.Cluster, jobs []shardjob.Job) {
	reg, now := (*status.Reader)(c.Admin).Registry(), record.At(time.Now())
	var write etcdkv.Write
	for _, job := range jobs {
		for _, action := range []string{"pause", "resume"} {
			reg.AddLateAuditEntry(&write, record.AuditEntry{Time: now, Source: record.SourceCommand, Action: action, Job: job.Name, Target: record.KeyPaused}, 1)
		}
	}
	for i := range silencesPerPage {
		write.Put(reg.SilenceKey(fmt.Sprintf("job-*%02d", i)), record.Encode(&record.Silence{Start: now, End: now.Add(time.Hour)}))
	}
	commitPuts(c, write.Ops)
	c.Must(c.Admin.PauseJobs(c.Ctx, []string{"job-*99"}, admin.PauseOptions{For: time.Hour}))
	for i := range registry.MaxDepartures {
		key := fmt.Sprintf("sessions/departed-%d/1", i)
		c.PutKey(key, fmt.Sprintf(`{"v":1,"last_seen":%q}`, time.Now().UTC().Format(time.RFC3339)))
		c.PutKey(key+"/moves", `{"v":1,"counts":{"a":20},"examples":[`+strings.Repeat(`{"job":"report","items":"0","count":1,"to":"a"},`, 19)+`{"job":"report","to":"a"}]}`)
	}
}

// measureEveryPage fails if it has no path for a route.
func measureEveryPage(b *testing.B, jobCount, timerCount int) {
	jobs := buildManyJobs(jobCount)
	c := startBenchmarkCluster(b, jobs, timerCount)
	addOperatorHistory(c, jobs)
	oldFire := storeFires(c, jobs[0], storedFireCount, jobs[0].Shards).Format(time.RFC3339)
	for _, job := range jobs[1:jobsPerPage] {
		storeFires(c, job, maxCachedFires, job.Shards)
	}
	c.Trigger("flow", admin.TriggerOptions{})
	testbed.WaitUntil(b, "a failed timer", func() bool {
		return len(c.Must(c.Admin.Timers(c.Ctx, "orders", admin.TimerQuery{Failed: true, Limit: 1}))) > 0
	})
	step := c.ReadLedger("flow.load")[0]
	pages := map[string]benchmarkPage{
		"jobs":              {"jobs", `id="job-job-`},
		"jobs-busy":         {"jobs?q=busy", `id="job-job-00049"`},
		"jobs-search":       {"jobs?q=0099", `id="job-job-00099"`},
		"dependencies":      {"dependencies?job=report", "job-00000"},
		"workflow":          {"workflow?job=flow", "100/100 tasks"},
		"job":               {"job?job=job-00000", "mark succeeded"},
		"job-continuous":    {"job?job=consumer", "Restarts"},
		"job-broadcast":     {"job?job=refresh", "instance?id=a"},
		"job-pool":          {"job?job=job-00052", "warehouse"},
		"job-fan-out":       {"job?job=flow.load", "100"},
		"job-queue":         {"job?job=orders", "timers?job=orders"},
		"fires":             {"fires?job=job-00000", "until="},
		"fires-old":         {"fires?job=job-00000&from=" + oldFire, "from="},
		"fires-failed":      {"fires?job=job-00000&state=failed", "No fire"},
		"fire":              {"fire?job=flow.load&request=" + step.Request, "run?id=flow.load"},
		"fire-old":          {"fire?job=job-00000&fire=" + oldFire, "run?id=job-00000"},
		"run":               {"run?id=" + step.ID, "succeeded"},
		"timers":            {"timers?job=orders", "injected failure"},
		"timers-all":        {"timers?job=orders&show=all", "order-100"},
		"timers-prefix":     {"timers?job=orders&id=order-1", "order-100"},
		"instances":         {"instances", "instance?id=departed-"},
		"instance":          {"instance?id=a", "job?job=job-"},
		"instance-departed": {"instance?id=departed-1", "report"},
		"pools":             {"pools", "warehouse"},
		"etcd":              {"etcd", "leader"},
		"deadlines":         {"deadlines", "job?job=job-"},
		"silences":          {"silences", "job-*00"},
		"audit":             {"audit", "before="},
		"audit-job":         {"audit?job=job-00009", "pause"},
	}
	for route := range pageBuilders {
		if pages[route].path == "" {
			b.Fatalf("the route %q has no path in this benchmark", route)
		}
	}
	measurePages(b, c, pages)
}

func BenchmarkPagesWithManyJobs(b *testing.B) { measureEveryPage(b, scaleCount(10_000), 1000) }

func BenchmarkPagesWithManyTimers(b *testing.B) { measureEveryPage(b, 100, scaleCount(1_000_000)) }

func BenchmarkPagesWithAWideJob(b *testing.B) {
	c, job := cluster.New(b), shardjob.Job{Name: "wide", Cron: "@every 3s", Shards: scaleCount(10_000), Handler: cluster.Succeed}
	c.Ctx = b.Context()
	c.Start(newConfig("a"), job)
	oldFire := storeFires(c, job, fireTimesPerPage+1, 500).Format(time.RFC3339)
	var runs []admin.Run
	testbed.WaitUntil(b, "a scheduled fire", func() bool {
		runs = c.Must(c.Admin.Runs(c.Ctx, "wide", admin.Query{States: []admin.State{admin.Succeeded}, Since: time.Now().Add(-time.Minute)}))
		return len(runs) > 0
	})
	measurePages(b, c, map[string]benchmarkPage{"jobs": {"jobs", "mark succeeded"}, "job": {"job?job=wide", "mark succeeded"}})
	checkNoError(b, c.Admin.Pause(c.Ctx, "wide")) // keeps the newest fire in the cache
	c.WaitForJob("wide", func(job admin.Job) bool { return job.State == admin.JobPaused })
	run := c.Must(c.Admin.Runs(c.Ctx, "wide", admin.Query{States: []admin.State{admin.Succeeded}}))[0]
	measurePages(b, c, map[string]benchmarkPage{
		"fire":     {"fire?job=wide&fire=" + run.FireTime.Format(time.RFC3339), "run?id=wide"},
		"fire-old": {"fire?job=wide&fire=" + oldFire, "run?id=wide"},
		"fires":    {"fires?job=wide", "succeeded"},
		"run":      {"run?id=" + run.ID, "succeeded"},
	})
}

package retention

import (
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/election"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/registry"
)

// BenchmarkPass times one pass of the trimmer over a ledger that has filled the default budget and
// grown by a quarter of it, which is when a busy namespace gets its next pass.
//
//	go test ./internal/controller/retention -run '^$' -bench Pass -benchtime 1x
func BenchmarkPass(b *testing.B) {
	b.Run("40000_jobs_of_1_item", func(b *testing.B) { benchmarkPass(b, 40_000, 1, 8) })
	b.Run("1000_jobs_of_100_items", func(b *testing.B) { benchmarkPass(b, 1000, 100, 100) })
}

func benchmarkPass(b *testing.B, jobs, items, resultsPerPage int) {
	must := func(err error) {
		if err != nil {
			b.Fatal(err)
		}
	}
	ctx, client := b.Context(), testbed.StartCluster(b, testbed.Options{}).NewClient(b)
	putAll := func(key, value string) {
		ops := make([]clientv3.Op, jobs)
		for job := range ops {
			ops[job] = clientv3.OpPut("/shardjob/bench/"+fmt.Sprintf(key, job), value)
		}
		for chunk := range slices.Chunk(ops, etcdkv.DefaultMaxTxnOps) {
			_, err := client.Txn(ctx).Then(chunk...).Commit()
			must(err)
		}
	}
	putAll("config/job-%d/active", record.Encode(&record.Active{Counts: []record.ShardEpoch{{Epoch: 1, Shards: items}}}))
	for item := range items {
		putAll(fmt.Sprintf("execution/job-%%d/items/1/%d", item), record.Encode(&record.Item{}))
	}
	now, page := record.At(time.Now()), &record.Page{Count: items}
	for n := range resultsPerPage {
		page.Add(record.Result{Fire: now + record.Time(n/items), State: record.Succeeded, Attempts: 1, Item: n % items, Started: now, Ended: now + 10})
	}
	status, value := &storageGauge{fallbackQuota: etcdkv.DefaultQuota}, record.Encode(page)
	pages := int(status.getBudget()) * 5 / 4 / (len(value) + 140) / jobs
	for n := range pages {
		putAll("execution/job-%d/runs/"+fmt.Sprintf("%013d-1-%09d-%d-%d", now, n, resultsPerPage, len(value)), value)
	}

	reg, err := registry.New(client, "bench", 0)
	must(err)
	session, err := reg.Grant(ctx, "leader", time.Hour)
	must(err)
	must(session.Join(ctx, &record.Instance{Retention: &record.Retention{HistoryAge: record.Duration(time.Hour)}}))
	env := election.Env{
		Session: session, Term: session.NewSessionFencedTerm(), Cache: reg.NewCache(),
		Now: func() record.Time { return now }, Log: slog.New(slog.DiscardHandler),
	}
	var running sync.WaitGroup
	b.Cleanup(running.Wait)
	running.Go(func() { env.Cache.Run(ctx, nil) })
	must(env.Cache.Wait(ctx, func() bool { return true }))

	b.ReportAllocs()
	b.ResetTimer()
	_, err = (&trimmer{Env: env, gauge: status, scanner: &inventoryScanner{reg: reg}}).runPass(ctx)
	b.StopTimer()
	must(err)
	// If each job fires every second, this is the time to write a quarter of the budget.
	b.ReportMetric(float64(pages)/5*float64(resultsPerPage)/float64(items), "s-between-passes")
}

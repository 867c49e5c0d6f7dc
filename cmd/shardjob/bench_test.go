//go:build unix

package main

import (
	"context"
	"fmt"
	"io"
	"math"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

// benchmarkEnvironment is a runner on a dedicated etcd, for timing the command, the console and package admin.
type benchmarkEnvironment struct {
	*terminal
	etcd   *clientv3.Client
	client *admin.Client
}

func runAtBothSizes(b *testing.B, run func(b *testing.B, n int)) {
	for _, n := range []int{1000, 10_000} {
		b.Run(fmt.Sprint(n), func(b *testing.B) { run(b, n) })
	}
}

func requireNoError(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func generateJobFile(n int) string {
	file := []byte("jobs:\n")
	for i := range n {
		file = fmt.Appendf(file, "  - {name: job-%05d, cron: \"%d %d 1 1 *\", time_zone: Europe/Berlin, timeout: 1m, retry: 3, shell: echo done}\n", i, i%60, i/60%24)
	}
	return string(file)
}

func newBenchmarkEnvironment(b *testing.B, file string) *benchmarkEnvironment {
	etcd := testbed.StartCluster(b, testbed.Options{})
	s := &benchmarkEnvironment{terminal: newTerminal(b, "SHARDJOB_ENDPOINTS="+etcd.Endpoints()[0], "SHARDJOB_LEASE_TTL=1m", "SHARDJOB_DRAIN_TIMEOUT=1s"), etcd: etcd.NewClient(b)}
	s.writeFile("jobs.yaml", file)
	var err error
	s.client, err = admin.New(admin.Config{Etcd: s.etcd, Namespace: "default"})
	requireNoError(b, err)
	return s
}

// startRunnerAndWaitForHolders returns once every item of the named job, which should be the file's last, has a holder.
func (s *benchmarkEnvironment) startRunnerAndWaitForHolders(b *testing.B, last string) *testbed.Process {
	runner := s.startProcess("run", "jobs.yaml", "--quiet")
	testbed.WaitUntil(b, "the holders", func() bool {
		items, err := s.client.Items(b.Context(), last)
		return err == nil && !slices.ContainsFunc(items, func(it admin.Item) bool { return it.Holder == "" })
	})
	return runner
}

func (s *benchmarkEnvironment) benchmarkCommands(b *testing.B, commands ...string) {
	for _, command := range commands {
		b.Run("shardjob "+command, func(b *testing.B) {
			for b.Loop() {
				output, err := s.newCommand(context.Background(), strings.Fields(command)...).CombinedOutput()
				if err != nil && !strings.Contains(string(output), "did you mean") {
					b.Fatalf("%v: %s", err, output)
				}
			}
		})
	}
}

func (s *benchmarkEnvironment) benchmarkPages(b *testing.B, paths ...string) {
	address := testbed.ReserveAddr(b)
	const token = "a-token-for-the-benchmarks"
	s.startProcess("console", "--listen", address, "--http-token", token)
	get := func(path string) error {
		response, err := http.Get("http://anyone:" + token + "@" + address + "/" + path)
		if err != nil {
			return err
		}
		defer response.Body.Close()
		if _, err = io.Copy(io.Discard, response.Body); response.StatusCode != http.StatusOK {
			return fmt.Errorf("%s: %s", path, response.Status)
		}
		return err
	}
	testbed.WaitUntilNoError(b, "the console", func() error { return get("") })
	for _, path := range paths {
		b.Run(fmt.Sprintf("console %.24s", path), func(b *testing.B) {
			for b.Loop() {
				requireNoError(b, get(path))
			}
		})
	}
}

func benchmarkAdminCall[T any](b *testing.B, name string, read func(context.Context) (T, error)) {
	b.Run("admin "+name, func(b *testing.B) {
		for b.Loop() {
			_, err := read(b.Context())
			requireNoError(b, err)
		}
	})
}

func (s *benchmarkEnvironment) benchmarkLedgerReads(b *testing.B, name, job string, query admin.Query) {
	benchmarkAdminCall(b, "Runs "+name, func(ctx context.Context) ([]admin.Run, error) { return s.client.Runs(ctx, job, query) })
	benchmarkAdminCall(b, "Fires "+name, func(ctx context.Context) ([]admin.Fire, error) { return s.client.Fires(ctx, job, query) })
}

// BenchmarkStartUp times "shardjob run" on an empty etcd, until the file's last job has a holder.
func BenchmarkStartUp(b *testing.B) {
	runAtBothSizes(b, func(b *testing.B, n int) {
		for b.Loop() {
			b.StopTimer()
			s := newBenchmarkEnvironment(b, generateJobFile(n))
			b.StartTimer()
			runner := s.startRunnerAndWaitForHolders(b, fmt.Sprintf("job-%05d", n-1))
			b.StopTimer()
			runner.Kill()
			b.StartTimer()
		}
	})
}

func BenchmarkCheck(b *testing.B) {
	runAtBothSizes(b, func(b *testing.B, n int) {
		s := &benchmarkEnvironment{terminal: newTerminal(b)}
		s.writeFile("jobs.yaml", generateJobFile(n))
		s.writeFile("typos.yaml", strings.ReplaceAll(generateJobFile(n), "retry: 3", "depends_on: jbo-00001"))
		s.writeFile("crontab", strings.Repeat("0 6 * * * /usr/bin/report\n", n))
		s.benchmarkCommands(b, "check jobs.yaml", "check typos.yaml", "crontab crontab")
	})
}

func BenchmarkManyJobs(b *testing.B) {
	runAtBothSizes(b, func(b *testing.B, n int) {
		s := newBenchmarkEnvironment(b, generateJobFile(n)+"workflows: [{name: zone, steps: [{name: a, shell: echo}, {name: b, after: a, exec: [sleep, 600]}]}]")
		s.startRunnerAndWaitForHolders(b, "zone.b")
		const job = "job-00999"
		s.requireSuccess("trigger", job, "--wait")
		s.requireSuccess("trigger", "zone")
		s.waitForCommandOutput("running", "runs", "zone.b")
		s.benchmarkCommands(b, "jobs", "jobs --json", "instances", "namespaces", "status "+job, "status jbo-00999", "runs "+job, "fires "+job, "logs "+job,
			"dump "+job, "workflow status zone", "__complete status job-", "trigger "+job+" --wait", "stop "+job+" --wait", "pause "+job)
		benchmarkAdminCall(b, "Jobs", s.client.Jobs)
		benchmarkAdminCall(b, "JobNames", s.client.JobNames)
		benchmarkAdminCall(b, "Instances", s.client.Instances)
		benchmarkAdminCall(b, "Status", func(ctx context.Context) (admin.Status, error) { return s.client.Status(ctx, job) })
		s.benchmarkPages(b, "jobs", "jobs?q=99", "job?job="+job, "workflow?job=zone", "instances", "metrics")
	})
}

// storeFires writes a ledger of fires at one-minute intervals, and returns the oldest fire time.
func (s *benchmarkEnvironment) storeFires(b *testing.B, job string, fires, items int) time.Time {
	first := time.Now().Truncate(time.Minute).Add(-time.Duration(fires) * time.Minute).UTC()
	var puts []clientv3.Op
	for i := range fires {
		fire, page := record.At(first.Add(time.Duration(i)*time.Minute)), &record.Page{Epoch: 1, Count: items, Instance: "gone"}
		for item := range items {
			page.Add(record.Result{Fire: fire, State: record.Succeeded, Attempts: 1, Item: item, Started: fire, Ended: fire + 1})
		}
		value := record.Encode(page)
		puts = append(puts, clientv3.OpPut(fmt.Sprintf("/shardjob/default/execution/%s/runs/%013d-1-%09d-%d-%d", job, fire, i, items, len(value)), value))
	}
	for batch := range slices.Chunk(puts, max(1, 100/items)) {
		_, err := s.etcd.Txn(b.Context()).Then(batch...).Commit()
		requireNoError(b, err)
	}
	return first
}

func BenchmarkManyItems(b *testing.B) {
	runAtBothSizes(b, func(b *testing.B, n int) {
		s := newBenchmarkEnvironment(b, fmt.Sprintf(`jobs: [{name: wide, shards: %d, shell: "true"}]`, n))
		s.startRunnerAndWaitForHolders(b, "wide")
		newest := s.storeFires(b, "wide", 5, n).Add(4 * time.Minute)
		s.benchmarkCommands(b, "status wide", "status wide --json", "runs wide", "fires wide", "logs wide", "dump wide")
		benchmarkAdminCall(b, "Status", func(ctx context.Context) (admin.Status, error) { return s.client.Status(ctx, "wide") })
		s.benchmarkLedgerReads(b, "newest", "wide", admin.Query{})
		s.benchmarkPages(b, "jobs", "job?job=wide", "fire?job=wide&fire="+newest.Format(time.RFC3339), "run?id="+record.RunID("wide", record.At(newest), 7, ""))
		s.benchmarkCommands(b, "stop wide --wait")
	})
}

func BenchmarkLongLedger(b *testing.B) {
	runAtBothSizes(b, func(b *testing.B, n int) {
		s := newBenchmarkEnvironment(b, `jobs: [{name: old, history: 100000, shell: "true"}]`)
		s.startRunnerAndWaitForHolders(b, "old")
		oldest := s.storeFires(b, "old", n, 1)
		s.benchmarkCommands(b, "status old", "runs old", "fires old", "fires old --limit 10000", "logs old", "dump old")
		s.benchmarkLedgerReads(b, "newest", "old", admin.Query{})
		s.benchmarkLedgerReads(b, "oldest", "old", admin.Query{FireTime: oldest})
		s.benchmarkLedgerReads(b, "all", "old", admin.Query{Limit: math.MaxInt})
		s.benchmarkPages(b, "job?job=old", "fire?job=old&fire="+oldest.Format(time.RFC3339))
	})
}

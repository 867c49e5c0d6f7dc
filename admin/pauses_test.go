package admin_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/shardjobtest/memetcd"
	"github.com/shardjob/shardjob/workflow"
)

var fakeClockStart = time.Date(2000, 1, 1, 0, 0, 0, 0, time.UTC)

func newManualJobs(names ...string) (jobs []shardjob.Job) {
	for _, name := range names {
		jobs = append(jobs, shardjob.Job{Name: name, Handler: cluster.Succeed})
	}
	return jobs
}

func pauseFor(c *cluster.Cluster, duration time.Duration, patterns ...string) []admin.PauseResult {
	c.T.Helper()
	return c.Must(c.Admin.PauseJobs(c.Ctx, patterns, admin.PauseOptions{For: duration}))
}

// requirePaused checks, after delay, that exactly the jobs in expected are paused.
func requirePaused(c *cluster.Cluster, delay time.Duration, expected ...string) {
	c.T.Helper()
	synctest.Sleep(delay)
	var got []string
	for _, job := range c.Must(c.Admin.Jobs(c.Ctx)) {
		if job.Paused {
			got = append(got, job.Name)
		}
	}
	if !slices.Equal(got, expected) {
		c.T.Fatalf("at %v the paused jobs are %q, expected %q", time.Since(fakeClockStart), got, expected)
	}
}

func TestAnInvalidSelectionChangesNothing(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, c *cluster.Cluster) {
		c.StartInstance("a", newManualJobs("pay-eu", "pay-us", "report")...)
		pauseFor(c, 0, "report")
		for _, test := range []struct {
			patterns []string
			duration time.Duration
			expected error
		}{
			{[]string{"pay-*", "report", "missing"}, 0, admin.ErrNoJob},
			{[]string{"pay-eu", "report", "x*"}, 0, admin.ErrNoJob},
			{[]string{"pay-eu", ""}, 0, admin.ErrNoJob},
			{[]string{"pay-["}, 0, admin.ErrInvalidArgument},
			{nil, 0, admin.ErrInvalidArgument},
			{[]string{"pay-eu"}, -time.Hour, admin.ErrInvalidArgument},
			{[]string{"pay-eu"}, 367 * 24 * time.Hour, admin.ErrInvalidArgument},
		} {
			if _, err := c.Admin.PauseJobs(c.Ctx, test.patterns, admin.PauseOptions{For: test.duration}); !errors.Is(err, test.expected) {
				t.Errorf("PauseJobs(%q, %v) = %v, expected %v", test.patterns, test.duration, err, test.expected)
			}
			if test.duration != 0 {
				continue
			}
			if _, err := c.Admin.ResumeJobs(c.Ctx, test.patterns); !errors.Is(err, test.expected) {
				t.Errorf("ResumeJobs(%q) = %v, expected %v", test.patterns, err, test.expected)
			}
		}
		requirePaused(c, time.Second, "report")
		pauseFor(c, 0, "pay-*", "pay-eu")
		requirePaused(c, time.Second, "pay-eu", "pay-us", "report")
		c.Must(c.Admin.ResumeJobs(c.Ctx, []string{"*-us", "report"}))
		requirePaused(c, time.Second, "pay-eu")
	})
}

func TestATimedPauseEndsNoOtherPause(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, c *cluster.Cluster) {
		c.StartInstance("a", newManualJobs("earlier", "earlier-longer", "extended", "later", "later-etcdctl", "plain", "replaced")...)
		c.PutConfig("earlier", "paused", "yes")
		pauseFor(c, 3*time.Minute, "earlier-longer")
		results := pauseFor(c, time.Minute, "*")
		if results[0].Changed || !results[0].Until.IsZero() || results[1].Changed || !results[2].Changed || time.Until(results[2].Until) != time.Minute {
			t.Errorf("the results are %+v; expected the two earlier pauses to be unchanged", results)
		}
		pauseFor(c, 2*time.Minute, "extended")
		pauseFor(c, 0, "later")
		c.PutConfig("later-etcdctl", "paused", "true")
		c.RequireNoError(c.Admin.Pause(c.Ctx, "replaced"))
		requirePaused(c, 59*time.Second, "earlier", "earlier-longer", "extended", "later", "later-etcdctl", "plain", "replaced")
		if status := requireStatus(c, "plain", admin.JobPaused, "until 2000-01-01 00:01:00"); !status.PausedUntil.Equal(results[2].Until) {
			t.Errorf("PausedUntil = %v, expected %v", status.PausedUntil, results[2].Until)
		}
		if value := string(c.GetKeys("config/plain/paused").Kvs[0].Value); value != "true" {
			t.Errorf("the paused key is %q, which the first release cannot read", value)
		}
		requirePaused(c, 2*time.Second, "earlier", "earlier-longer", "extended", "later", "later-etcdctl", "replaced")
		requirePaused(c, time.Minute, "earlier", "earlier-longer", "later", "later-etcdctl", "replaced")
		requirePaused(c, time.Minute, "earlier", "later", "later-etcdctl", "replaced")

		entries := c.Must(c.Admin.Audit(c.Ctx, admin.AuditQuery{Job: "plain"}))
		if len(entries) != 2 || entries[0].Action != "resume" || entries[0].Source != record.SourceInstance || !strings.Contains(entries[1].Detail, "until") {
			t.Errorf("the audit entries are %+v; expected the timed pause and its expiry", entries)
		}
	})
}

func TestAFireAfterAPauseRunsEvenIfNoInstanceWasLiveAtItsEnd(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, c *cluster.Cluster) {
		job := shardjob.Job{Name: "job", Cron: "*/10 * * * *", Shards: 2, Misfire: shardjob.MisfireRunAll, Handler: cluster.Succeed}
		in := c.StartInstance("a", job)
		pauseFor(c, 25*time.Minute, "job")
		requirePaused(c, time.Minute, "job")
		c.RequireNoError(in.Stop())
		synctest.Sleep(44 * time.Minute)
		requireStatus(c, "job", admin.JobOrphaned, "Its pause ended at 2000-01-01 00:25:00")

		job.Description = "a deploy changes the spec"
		c.StartInstance("b", job)
		requirePaused(c, 10*time.Second)
		var got []string
		for _, run := range c.ReadLedger("job") {
			got = append(got, fmt.Sprint(run.FireTime.Minute(), " ", run.State, run.Reason))
		}
		slices.Sort(got)
		if expected := []string{"10 skippedpaused", "10 skippedpaused", "30 succeeded", "30 succeeded", "40 succeeded", "40 succeeded"}; !slices.Equal(got, expected) {
			t.Errorf("the ledger has %q, expected %q", got, expected)
		}
	})
}

func TestATimedPauseEndsUnderALeaderOfAnOlderRelease(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, c *cluster.Cluster) {
		c.StartInstance("a", newManualJobs("job")...)
		c.PutKey("leader/older", "older") // it leads once "a" has stopped, and runs no controller
		c.StartInstance("b")
		pauseFor(c, time.Minute, "job")
		c.RequireNoError(c.Admin.Shutdown(c.Ctx, "a"))
		requirePaused(c, 59*time.Second, "job")
		requirePaused(c, 3*time.Second)
	})
}

func TestATimedPauseStillEndsAfterItsJobWasDeletedAndRegistered(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, c *cluster.Cluster) {
		c.StartInstance("a", newManualJobs("job")...)
		pauseFor(c, time.Minute, "job")
		c.RequireNoError(c.Admin.Delete(c.Ctx, "job"))
		c.StartInstance("b", newManualJobs("job")...)
		requirePaused(c, time.Second, "job")
		requirePaused(c, time.Minute)
	})
}

func TestResumeAllUndoesOnlyPauseAll(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, c *cluster.Cluster) {
		failing := shardjob.Job{Name: "failing", PauseAfterFailures: 1, Handler: func(context.Context, *shardjob.Shard) error { return errInjected }}
		c.StartInstance("a", append(newManualJobs("earlier", "expired", "later", "plain", "timed"), failing)...)
		c.Trigger("failing", admin.TriggerOptions{})
		pauseFor(c, 0, "earlier")
		pauseFor(c, time.Minute, "expired")
		pauseFor(c, 5*time.Minute, "timed")
		requirePaused(c, 5*time.Second, "earlier", "expired", "failing", "timed")

		c.Must(c.Admin.PauseAll(c.Ctx, admin.PauseOptions{}))
		repeated := c.Must(c.Admin.PauseAll(c.Ctx, admin.PauseOptions{For: time.Second}))
		if slices.ContainsFunc(repeated, func(r admin.PauseResult) bool { return r.Changed || !r.Until.IsZero() }) {
			t.Errorf("a repeated, shorter PauseAll returned %+v; expected no change", repeated)
		}
		pauseFor(c, 0, "later")
		requirePaused(c, 2*time.Minute, "earlier", "expired", "failing", "later", "plain", "timed")

		var got []string
		for _, r := range c.Must(c.Admin.ResumeAll(c.Ctx)) {
			got = append(got, r.Job+": "+r.Why)
		}
		expected := []string{
			"earlier: it has its own pause, with no end time", "expired: ", "failing: a fire failed; the last error was: injected failure",
			"later: it has its own pause, with no end time", "plain: ", "timed: it has its own timed pause",
		}
		if !slices.Equal(got, expected) {
			t.Errorf("ResumeAll returned %q, expected %q", got, expected)
		}
		requirePaused(c, time.Second, "earlier", "failing", "later", "timed")
		requirePaused(c, 3*time.Minute, "earlier", "failing", "later")

		pauseFor(c, 2*time.Minute, "timed")
		c.Must(c.Admin.PauseAll(c.Ctx, admin.PauseOptions{For: time.Minute}))
		requirePaused(c, 61*time.Second, "earlier", "failing", "later", "timed")
	})
}

func TestPauseAllLeavesTheStepsOfAWorkflowToIt(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, c *cluster.Cluster) {
		c.RequireNoError(workflow.Register(c.StartInstance("a").Scheduler, workflow.Workflow{
			Job: shardjob.Job{Name: "flow"}, Steps: []workflow.Step{{Job: shardjob.Job{Name: "load", Handler: cluster.Succeed}}},
		}))
		synctest.Sleep(time.Second)
		c.Must(c.Admin.PauseAll(c.Ctx, admin.PauseOptions{}))
		requirePaused(c, time.Second, "flow")
		c.RequireOutcome(c.SendTrigger("flow", admin.TriggerOptions{}), admin.Succeeded)
		pauseFor(c, 0, "*load")
		requirePaused(c, time.Second, "flow", "flow.load")
		c.Must(c.Admin.ResumeJobs(c.Ctx, []string{"flow*"}))
		requirePaused(c, time.Second)
	})
}

func TestPausesAndSilencesSurviveABackup(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, source *cluster.Cluster) {
		jobs := newManualJobs("all", "overwritten", "timed")
		in := source.StartInstance("a", jobs...)
		pauseFor(source, time.Minute, "timed", "overwritten")
		source.Must(source.Admin.PauseAll(source.Ctx, admin.PauseOptions{}))
		source.PutConfig("overwritten", "paused", "true")
		source.Must(source.Admin.Silence(source.Ctx, "t*", time.Hour))
		source.RequireNoError(in.Stop())
		var file bytes.Buffer
		source.Must(source.Admin.Backup(source.Ctx, &file))

		c := cluster.NewOn(t, memetcd.NewClient(t), "restored")
		c.Must(c.Admin.Restore(c.Ctx, bytes.NewReader(file.Bytes())))
		c.StartInstance("b", jobs...)
		c.Must(c.Admin.ResumeAll(c.Ctx))
		requirePaused(c, time.Second, "overwritten", "timed")
		requirePaused(c, time.Minute, "overwritten")
		if job := c.Must(c.Admin.Job(c.Ctx, "timed")); job.SilencePattern != "t*" {
			t.Errorf("the restored job is %+v; expected its silence", job)
		}
	})
}

func TestSilencesAreListedEndedAndBounded(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, c *cluster.Cluster) {
		in := c.StartInstance("a", newManualJobs("pay", "report")...)
		if _, err := c.Admin.Silence(c.Ctx, "x*", time.Hour); !errors.Is(err, admin.ErrNoJob) {
			t.Errorf("a pattern that matches nothing returned %v, expected ErrNoJob", err)
		}
		first := c.Must(c.Admin.Silence(admin.WithReason(c.Ctx, "the bank is down"), "p*", time.Hour))
		c.Must(c.Admin.Silence(c.Ctx, "p*", time.Minute))
		if got := c.Must(c.Admin.Silences(c.Ctx)); !slices.Equal(got, []admin.Silence{first}) || first.Reason != "the bank is down" || first.Actor == "" {
			t.Errorf("the silences are %+v, expected %+v with its actor and reason", got, first)
		}
		if jobs := c.Must(c.Admin.Jobs(c.Ctx)); !jobs[0].SilencedUntil.Equal(first.End) || !jobs[1].SilencedUntil.IsZero() {
			t.Errorf("the jobs are %+v; expected only the first to be silenced", jobs)
		}
		for i := range record.MaxSilences - 1 {
			c.PutKey(fmt.Sprint("silences/other-", i), record.Encode(&record.Silence{End: record.At(first.End)}))
		}
		if _, err := c.Admin.Silence(c.Ctx, "report", time.Hour); err == nil || !strings.Contains(err.Error(), "limit") {
			t.Errorf("a silence past the limit returned %v", err)
		}
		c.RequireNoError(c.Admin.Unsilence(c.Ctx, "p*"))
		if err := c.Admin.Unsilence(c.Ctx, "p*"); !errors.Is(err, admin.ErrNoSilence) {
			t.Errorf("a second Unsilence returned %v, expected ErrNoSilence", err)
		}
		c.Must(c.Admin.Silence(c.Ctx, "report", 2*time.Hour))
		if count := c.CountKeys("silences/"); count != record.MaxSilences {
			t.Errorf("%d silences are stored, expected %d", count, record.MaxSilences)
		}

		c.RequireNoError(in.Stop())
		synctest.Sleep(record.SilenceRetention + 90*time.Minute)
		c.StartInstance("b")
		synctest.Sleep(time.Second)
		if count, active := c.CountKeys("silences/"), c.Must(c.Admin.Silences(c.Ctx)); count != 1 || len(active) != 0 {
			t.Errorf("%d silences are stored and %v are active; expected only the last, which has ended", count, active)
		}
	})
}

func TestAnInterruptedPauseAllIsRepeatedAndYieldsToAConcurrentEdit(t *testing.T) {
	t.Parallel()
	const jobCount = 450 // two transactions at etcdkv.MinTxnOps
	c := cluster.New(t)
	for first := 0; first < jobCount; first += 50 {
		var puts []clientv3.Op
		for i := first; i < first+50; i++ {
			puts = append(puts, clientv3.OpPut(c.ConfigKey(fmt.Sprintf("job-%03d", i), "cron"), "@daily"))
		}
		c.Must(c.Etcd.Txn(c.Ctx).Then(puts...).Commit())
	}
	var batchCount atomic.Int64
	etcd := testbed.GetSharedEtcd(t).NewClient(t, grpc.WithChainUnaryInterceptor(
		func(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
			if txn, isTxn := request.(*pb.TxnRequest); isTxn && len(txn.Success) > 0 && txn.Success[0].GetRequestTxn() != nil {
				switch batchCount.Add(1) {
				case 2:
					return errInjected
				case 3:
					c.PutConfig("job-449", "paused", "true")
				}
			}
			return invoke(ctx, method, request, reply, conn, options...)
		}))
	client := c.Must(admin.New(admin.Config{Etcd: etcd, Namespace: c.Namespace, MaxTxnOps: etcdkv.MinTxnOps}))
	if _, err := client.PauseAll(c.Ctx, admin.PauseOptions{}); !errors.Is(err, errInjected) || !strings.Contains(err.Error(), "400 of 450 jobs") {
		t.Fatalf("the interrupted PauseAll returned %v; expected the injected error, and its progress", err)
	}
	c.Must(client.PauseAll(c.Ctx, admin.PauseOptions{}))
	results := c.Must(client.ResumeAll(c.Ctx))
	if first := slices.IndexFunc(results, func(r admin.PauseResult) bool { return r.Paused }); len(results) != jobCount || first != jobCount-1 {
		t.Errorf("ResumeAll returned %d jobs, and the first paused one is at %d; expected %d, and only the last", len(results), first, jobCount)
	}
}

// BenchmarkPauseAll measures one PauseAll and one ResumeAll on a real etcd, while an instance merges the edits.
func BenchmarkPauseAll(b *testing.B) {
	for _, jobCount := range []int{1000, 10_000} {
		b.Run(fmt.Sprint(jobCount), func(b *testing.B) {
			c := cluster.New(b)
			c.Ctx = b.Context()
			names := make([]string, jobCount)
			for i := range names {
				names[i] = fmt.Sprint("job-", i)
			}
			c.StartInstance("a", newManualJobs(names...)...)
			var pauseTime, resumeTime time.Duration
			for b.Loop() {
				start := time.Now()
				paused := c.Must(c.Admin.PauseAll(c.Ctx, admin.PauseOptions{For: time.Hour}))
				pauseTime += time.Since(start)
				start = time.Now()
				resumed := c.Must(c.Admin.ResumeAll(c.Ctx))
				resumeTime += time.Since(start)
				if len(paused) != jobCount || len(resumed) != jobCount {
					b.Fatalf("paused %d and resumed %d jobs, expected %d", len(paused), len(resumed), jobCount)
				}
			}
			b.ReportMetric(pauseTime.Seconds()/float64(b.N), "s/pause")
			b.ReportMetric(resumeTime.Seconds()/float64(b.N), "s/resume")
		})
	}
}

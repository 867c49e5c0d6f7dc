package console

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/shardjobtest"
)

func TestContinuousJobShowsUptimeRestartsAndBackoff(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, s *fakeClockSite) {
		var callCount atomic.Int64
		s.StartInstance("a", shardjob.Job{Name: "consumer", Shards: 2, Continuous: true, Retry: shardjob.Retry{Delay: 10 * time.Second, Factor: 1},
			Handler: func(ctx context.Context, shard *shardjob.Shard) error {
				if shard.Item == 1 && callCount.Add(1) <= 2 {
					return errors.New("<broker> refused the connection")
				}
				<-ctx.Done()
				return nil
			}})
		synctest.Sleep(14 * time.Second)
		s.requirePage("job?job=consumer", "Item 0 up for 1", "Item 1 in backoff restarts in", "a 2 2 consecutive failures failed", "&lt;broker&gt; refused")
		synctest.Sleep(3 * time.Minute)
		s.requirePage("job?job=consumer", "Item 0 up for 3 min", "Item 1 up for 2 min")
		if row := s.getData[jobPage]("job?job=consumer").Sections.Handlers[1]; row.Restarts != 2 || row.ConsecutiveFailures != 0 || !row.BackoffEnd.IsZero() || row.Holder != "a" {
			t.Errorf("the recovered item = %+v", row)
		}
		s.RequireNoError(s.Admin.Pause(s.Ctx, "consumer"))
		s.requirePage("job?job=consumer", "Item 0 paused", "stopped (paused)")
	})
}

func TestUptimeOfAHandlerStartsAtItsTakeover(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, s *fakeClockSite) {
		job := shardjob.Job{Name: "consumer", Continuous: true, Handler: func(ctx context.Context, _ *shardjob.Shard) error { <-ctx.Done(); return nil }}
		instances := map[string]*shardjobtest.Instance{"a": s.StartInstance("a", job), "b": s.StartInstance("b", job)}
		synctest.Sleep(time.Minute)
		crashTime, holder := time.Now(), s.Must(s.Admin.Items(s.Ctx, "consumer"))[0].Holder
		instances[holder].Crash()
		synctest.Sleep(time.Minute)
		if row := s.getData[jobPage]("job?job=consumer").Sections.Handlers[0]; row.Holder == holder || !row.UpSince.After(crashTime) {
			t.Errorf("the item = %+v, after a crash of %s at %v", row, holder, crashTime)
		}
	})
}

func TestBroadcastJobShowsItsMembers(t *testing.T) {
	runWithFakeClock(t, func(_ *testing.T, s *fakeClockSite) {
		s.StartInstance("a", shardjob.Job{Name: "refresh", Broadcast: true, Handler: cluster.Succeed})
		s.StartInstance("b", shardjob.Job{Name: "refresh", Broadcast: true, Handler: func(context.Context, *shardjob.Shard) error { return errors.New("injected failure") }})
		synctest.Sleep(10 * time.Second)
		s.Trigger("refresh", admin.TriggerOptions{})
		s.requirePage("job?job=refresh", "Members", "a idle 0", "b failing 1", `href="instance?id=b"`)
		s.StartInstance("c", shardjob.Job{Name: "refresh", Broadcast: true, Handler: cluster.Succeed})
		synctest.Sleep(10 * time.Second)
		s.requirePage("job?job=refresh", "a idle 0 00:00:10 UTC", "c idle 2 –")
	})
}

func TestPoolsPageShowsHoldersAndWaiters(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, s *fakeClockSite) {
		s.requirePage("pools", "No instance declares a pool")
		gate := s.NewGate()
		s.Start(shardjob.Config{InstanceID: "a", Pools: map[string]int{"api": 5, "warehouse": 2}}, shardjob.Job{Name: "export", Shards: 5, Pool: "warehouse", Handler: gate.Wait})
		s.SendTrigger("export", admin.TriggerOptions{})
		s.PutKey("pools/api/size", "many")
		synctest.Sleep(5 * time.Second)
		s.requirePage("pools", "warehouse full In use 2 of 2 Waiting 3", "holds a permit a", "many changed nothing", "shardjob pool warehouse 2")
		s.requirePage("job?job=export", "Pool warehouse 2 of 2 in use, 3 waiting", `href="pools?pool=warehouse"`)

		s.RequireNoError(s.Admin.SetPoolSize(s.Ctx, "warehouse", 4))
		synctest.Sleep(5 * time.Second)
		pools := s.getData[poolsPage]("pools?pool=warehouse").Pools
		expected := s.Must(s.Admin.Pools(s.Ctx))[1]
		if len(pools) != 1 || len(pools[0].Holders) != 4 || len(pools[0].Waiters) != 1 || fmt.Sprint(pools[0].Pool) != fmt.Sprint(expected) {
			t.Errorf("pools = %+v, expected %+v", pools, expected)
		}
		gate.Open()
		s.requirePage("pools", "0 of 4 operator", "shardjob pool warehouse --reset")
	})
}

func TestDeadlinesPageShowsMissedAndNextDeadlines(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, s *fakeClockSite) {
		newJob := func(name, deadline string, err error) shardjob.Job {
			return shardjob.Job{Name: name, Cron: "*/2 * * * *", Deadline: deadline, Handler: func(context.Context, *shardjob.Shard) error { return err }}
		}
		s.StartInstance("a", newJob("early", "20s", nil), newJob("late", "30s", errors.New("injected failure")), newJob("idle", "10s", nil), newJob("plain", "", nil))
		s.RequireNoError(s.Admin.Pause(s.Ctx, "idle"))
		synctest.Sleep(3 * time.Minute)
		s.requirePage("deadlines", "1 missed", "late deadline 30s missed 00:02:30 UTC", "injected failure", "00:04:20 UTC", "idle deadline 10s not missed No fire is expected")
		var names []string
		for _, row := range s.getData[deadlinesPage]("deadlines").Jobs {
			names = append(names, row.Job)
		}
		if expected := []string{"late", "early", "idle"}; !slices.Equal(names, expected) {
			t.Errorf("jobs = %q, expected %q", names, expected)
		}
		s.requirePage("job?job=early&zone=Europe/Berlin", "Next deadline 01:04:20 CET")
		s.Must(s.Admin.PauseJobs(s.Ctx, []string{"early"}, admin.PauseOptions{For: 10 * time.Minute}))
		s.requirePage("job?job=early", "Next deadline 00:14:20 UTC")
	})
}

func TestSilencesAndTimedPausesAreShownUntilTheyEnd(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, s *fakeClockSite) {
		s.StartInstance("a", shardjob.Job{Name: "pay-eu", Handler: cluster.Succeed}, shardjob.Job{Name: "pay-us", Handler: cluster.Succeed}, shardjob.Job{Name: "report", Handler: cluster.Succeed})
		ctx := admin.WithReason(s.Ctx, "<b>bank</b> outage")
		s.Must(s.Admin.Silence(ctx, "pay-*", time.Minute))
		s.Must(s.Admin.PauseJobs(ctx, []string{"report"}, admin.PauseOptions{For: time.Minute}))
		s.RequireNoError(s.Admin.Pause(s.Ctx, "pay-eu"))
		s.requirePage("silences", "pay-* in 5", "pay-eu , pay-us", "&lt;b&gt;bank", "shardjob unsilence 'pay-*'", "report in 5", "outage shardjob resume report", "pay-eu on request")
		s.requirePage("job?job=pay-us", "Its alerts are silenced until 2000-01-01 00:01:00 UTC", "End the silence of 2 jobs")
		s.requirePage("job?job=report", "until 2000-01-01 00:01:00 UTC")
		s.requirePage("jobs", `class="badge silenced"`)
		if page := s.getData[silencesPage]("silences"); page.Paused[0].Job != "report" || page.Paused[0].Until.IsZero() || page.Silences[0].JobCount != 2 {
			t.Errorf("page = %+v", page)
		}
		synctest.Sleep(time.Minute)
		if text := s.requirePage("silences", "No silence is active", "pay-eu on request"); strings.Contains(text, "report") {
			t.Errorf("an ended pause is listed: %s", text)
		}
	})
}

func TestAuditPageFollowsTheLog(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, s *fakeClockSite) {
		s.StartInstance("a", shardjob.Job{Name: "export", Handler: cluster.Succeed}, shardjob.Job{Name: "report", Handler: cluster.Succeed})
		s.RequireNoError(s.Admin.SetShards(admin.WithReason(s.Ctx, "<script>more load"), "report", 2))
		s.requirePage("audit", "All changes", "&lt;script&gt;more load", `href="job?job=report"`)
		for range auditEntriesPerPage / 2 {
			s.RequireNoError(s.Admin.Pause(s.Ctx, "export"))
			s.RequireNoError(s.Admin.Resume(s.Ctx, "export"))
		}
		s.requirePage("job?job=report", "Recent changes", "more load", `href="audit?job=report"`)
		s.requirePage("audit", "Older →")
		requireSameEntries := func(job string) {
			t.Helper()
			var entries []admin.AuditEntry
			for before, more := "", true; more; more = before != "" {
				page := s.getData[auditPage]("audit?job=" + job + "&before=" + before)
				entries, before = append(entries, page.Entries...), page.Before
			}
			if expected := s.Must(s.Admin.Audit(s.Ctx, admin.AuditQuery{Job: job})); !slices.Equal(entries, expected) {
				t.Errorf("job %q: the pages have %+v, expected %+v", job, entries, expected)
			}
		}
		requireSameEntries("")
		requireSameEntries("export")
		for i, kv := range s.GetKeys("audit/log/", clientv3.WithPrefix()).Kvs {
			if i%4 != 0 {
				s.Must(s.Etcd.Delete(s.Ctx, string(kv.Key)))
			}
		}
		requireSameEntries("")
		requireSameEntries("report")

		s.PutKey("audit/log/edits/export/9-x", "damaged")
		s.requirePage("audit?job=export", "Part of the audit log cannot be read", "pause")
		s.requirePage("audit?job=unknown", "No change is recorded")
		s.get("audit?job=a/b", http.StatusBadRequest)
	})
}

package alert_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/alert"
	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/status"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/shardjobtest/memetcd"
	"github.com/shardjob/shardjob/workflow"
)

// The fake clock starts at 00:00 UTC, which is 09:00 in Tokyo.
const fireAt1m, deadlineAt3m = "1 9 * * *", "09:03"

// runDeadlineTest runs test under a fake clock, with no route.
func runDeadlineTest(t *testing.T, test func(c *testCluster)) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := &testCluster{Cluster: cluster.NewOn(t, memetcd.NewClient(t), "test")}
		c.Ctx = t.Context() // the default one times out within these tests' minutes
		test(c)
	})
}

func (c *testCluster) startDeadlineRoute(jobs ...string) (stop func()) {
	return c.startRoutes(c.Admin, alert.Route{Name: "ops", To: c, On: []alert.Kind{alert.Deadline}, Jobs: jobs, Repeat: time.Second})
}

func newDeadlineJob(name string, handler shardjob.Handler) shardjob.Job {
	return shardjob.Job{Name: name, Cron: fireAt1m, TimeZone: "Asia/Tokyo", Deadline: deadlineAt3m, Handler: handler}
}

func newSleepingHandler(duration time.Duration) shardjob.Handler {
	return func(ctx context.Context, _ *shardjob.Shard) error {
		backoff.Sleep(ctx, duration)
		return ctx.Err()
	}
}

// failScheduledRun fails the last item, except in a rerun.
func failScheduledRun(_ context.Context, s *shardjob.Shard) error {
	if s.Request == "" && s.Item == s.Count-1 {
		return errors.New("boom")
	}
	return nil
}

func sleepUntil(elapsed time.Duration) {
	synctest.Sleep(time.Until(time.Date(2000, 1, 1, 0, 0, 0, 0, time.UTC).Add(elapsed)))
}

// requireMisses checks that each job of expected, and no other, has one alert, whose "state: message" has that prefix.
func (c *testCluster) requireMisses(expected map[string]string) []alert.Alert {
	c.T.Helper()
	var summaries []string
	for job := range expected {
		summaries = append(summaries, job+" deadline 1")
	}
	alerts := c.waitForAlerts(summaries...)
	for _, a := range alerts {
		if got := fmt.Sprint(a.State, ": ", a.Message); !strings.HasPrefix(got, expected[a.Job]) {
			c.T.Errorf("the alert of %s has %q, want the prefix %q", a.Job, got, expected[a.Job])
		}
	}
	return alerts
}

// requireStatusMisses checks that the status of every job agrees with expected, which is as for requireMisses.
func (c *testCluster) requireStatusMisses(expected map[string]string) {
	c.T.Helper()
	for _, job := range c.Must(c.Admin.JobNames(c.Ctx)) {
		got := ""
		if miss := c.Must(c.Admin.Status(c.Ctx, job)).MissedDeadline; miss != nil {
			got = fmt.Sprint(miss.State, ": ", miss.Why)
		}
		if !strings.HasPrefix(got, expected[job]) || expected[job] == "" && got != "" {
			c.T.Errorf("the status of %s has the miss %q, want %q", job, got, expected[job])
		}
	}
}

func TestADeadlineAlertSaysWhyTheFireHasNotSucceeded(t *testing.T) {
	runDeadlineTest(t, func(c *testCluster) {
		failed, waiting, retrying := newDeadlineJob("failed", failScheduledRun), newDeadlineJob("waiting", cluster.Succeed), newDeadlineJob("retrying", failScheduledRun)
		failed.Shards, retrying.Retry = 3, shardjob.Retry{Max: 1, Delay: time.Hour}
		waiting.WaitFor = func(ctx context.Context, s *shardjob.Shard) error {
			return s.Wait(ctx, func(ctx context.Context, setWaitReason func(string)) error {
				setWaitReason("the bank's file")
				return newSleepingHandler(time.Hour)(ctx, s)
			})
		}
		disabled := newDeadlineJob("disabled", failScheduledRun)
		disabled.Shards = 2
		c.StartInstance("a", failed, waiting, retrying, disabled, newDeadlineJob("running", newSleepingHandler(3*time.Minute)),
			newDeadlineJob("punctual", newSleepingHandler(119*time.Second)), newDeadlineJob("rerun", failScheduledRun), newDeadlineJob("paused", failScheduledRun),
			newDeadlineJob("skipped", func(context.Context, *shardjob.Shard) error { return shardjob.Skip("a holiday") }))
		c.RequireNoError(c.StartInstance("b", newDeadlineJob("unassigned", cluster.Succeed)).Stop())
		c.RequireNoError(c.Admin.Pause(c.Ctx, "paused"))
		c.PutConfig("disabled", "disabled", "1")
		stopRoute := c.startDeadlineRoute()
		sleepUntil(2 * time.Minute)
		c.RequireOutcome(c.Must(c.Admin.Rerun(c.Ctx, "rerun", admin.RerunOptions{})), admin.Succeeded)
		sleepUntil(3*time.Minute - time.Second)
		c.requireMisses(nil)
		c.requireStatusMisses(nil)

		sleepUntil(3*time.Minute + 10*time.Second)
		expected := map[string]string{
			"failed": "failed: Item 2 failed: boom.", "running": "running: It is still running", "waiting": "waiting: It is waiting for the bank's file.",
			"retrying": "waiting: Item 0 is waiting for a retry", "unassigned": "pending: It is unassigned, because no live instance has the job.",
		}
		c.requireStatusMisses(expected)
		const want = "test/failed missed its deadline (failed)\nFire: 2000-01-01 00:01:00 UTC\nDeadline: 2000-01-01 00:03:00 UTC\nItem 2 failed: boom."
		if got := c.requireMisses(expected)[0].String(); got != want {
			c.T.Errorf("the alert is %q, want %q", got, want)
		}

		stopRoute()
		c.startDeadlineRoute()
		sleepUntil(5 * time.Minute)
		c.requireMisses(expected)
		expected["running"] = "succeeded: It succeeded 1m0s after the deadline."
		c.requireStatusMisses(expected)
	})
}

func TestDeadlinesThatPassWhileTheRouteIsDown(t *testing.T) {
	runDeadlineTest(t, func(c *testCluster) {
		c.StartInstance("a", newDeadlineJob("punctual", newSleepingHandler(time.Minute)), newDeadlineJob("late", newSleepingHandler(150*time.Second)))
		stopRoute := c.startDeadlineRoute()
		sleepUntil(10 * time.Second)
		stopRoute()
		sleepUntil(20 * time.Second)
		c.StartInstance("b", newDeadlineJob("new", newSleepingHandler(150*time.Second)))
		sleepUntil(4 * time.Minute)
		c.startDeadlineRoute()
		sleepUntil(5 * time.Minute)
		c.requireMisses(map[string]string{"late": "succeeded: It succeeded 30s after", "new": "succeeded: It succeeded 30s after"})
	})
}

func TestANewRouteReportsOnlyTheNewestUnresolvedMiss(t *testing.T) {
	runDeadlineTest(t, func(c *testCluster) {
		frequent := shardjob.Job{Name: "frequent", Cron: "@every 20s", End: time.Now().Add(3 * time.Minute), Deadline: "5s", Handler: failScheduledRun}
		c.StartInstance("a", frequent, newDeadlineJob("late", newSleepingHandler(150*time.Second)))
		sleepUntil(4 * time.Minute)
		c.StartInstance("b", newDeadlineJob("new", failScheduledRun))
		c.startDeadlineRoute()
		sleepUntil(5 * time.Minute)
		if a := c.requireMisses(map[string]string{"frequent": "failed"})[0]; !a.FireTime.Equal(frequent.End) {
			c.T.Errorf("the alert is for the fire at %v, want %v", a.FireTime, frequent.End)
		}
	})
}

func TestEachFireOfAFrequentJobIsCountedOnceAcrossFailovers(t *testing.T) {
	runDeadlineTest(t, func(c *testCluster) {
		stopRoute := c.startDeadlineRoute()
		start := time.Now().Truncate(time.Minute).Add(time.Minute)
		c.StartInstance("a", shardjob.Job{Name: "job", Cron: "@every 1s", Start: start, End: start.Add(59 * time.Second), Deadline: "10s", Shards: 2,
			Handler: func(ctx context.Context, s *shardjob.Shard) error {
				if s.FireTime.Second()%3 == 0 {
					return failScheduledRun(ctx, s)
				}
				return nil
			}})
		for elapsed := 75 * time.Second; elapsed < 150*time.Second; elapsed += 17 * time.Second {
			sleepUntil(elapsed)
			stopPrevious := stopRoute
			stopRoute = c.startDeadlineRoute()
			stopPrevious()
		}
		sleepUntil(3 * time.Minute)
		c.mu.Lock()
		defer c.mu.Unlock()
		count := 0
		for _, a := range c.alerts {
			count += a.Count
		}
		if count != 20 {
			c.T.Errorf("the alerts count %d fires, want 20: %v", count, c.alerts)
		}
	})
}

func TestDeadlinesOfTriggersAndBackfills(t *testing.T) {
	runDeadlineTest(t, func(c *testCluster) {
		var jobs []shardjob.Job
		for _, name := range []string{"failed", "punctual", "old", "subset", "scheduled", "unassigned"} {
			job := newParameterizedJob(name, 2)
			if job.Deadline = "30s"; name == "scheduled" {
				job.Cron = "0 12 * * *"
			}
			jobs = append(jobs, job)
		}
		c.StartInstance("a", jobs[:5]...)
		c.RequireNoError(c.StartInstance("b", jobs[5]).Stop())
		c.startDeadlineRoute()
		sleepUntil(2 * time.Minute)
		c.SendTrigger("unassigned", admin.TriggerOptions{})
		c.Trigger("failed", admin.TriggerOptions{ID: "payout", Parameter: "boom"})
		c.triggerJob("punctual", "")
		c.triggerJob("scheduled", "boom")
		c.Trigger("old", admin.TriggerOptions{Parameter: "boom", FireTime: time.Now().Add(-time.Minute)})
		c.Trigger("subset", admin.TriggerOptions{Parameter: "boom", Items: []int{1}})
		c.WaitForOutcome(c.Must(c.Admin.Backfill(c.Ctx, "scheduled", admin.BackfillOptions{From: time.Now().AddDate(0, 0, -5), Through: time.Now(), Parameter: "boom"})))
		sleepUntil(3 * time.Minute)
		expected := map[string]string{"failed": "failed", "unassigned": "pending: It is unassigned"}
		c.requireStatusMisses(expected)
		if a := c.requireMisses(expected)[0]; a.Request != "payout" {
			c.T.Errorf("the alert has the request %q, want payout", a.Request)
		}
	})
}

func TestDeadlinesOfAWorkflowAndItsSteps(t *testing.T) {
	runDeadlineTest(t, func(c *testCluster) {
		newStep := func(name string, handler shardjob.Handler, after ...string) workflow.Step {
			return workflow.Step{Job: shardjob.Job{Name: name, Deadline: deadlineAt3m, Handler: handler}, After: after}
		}
		untaken, cleanup := newStep("untaken", cluster.Succeed, "choose"), newStep("cleanup", cluster.Succeed, "slow")
		untaken.If, cleanup.When = workflow.Condition{Step: "choose", Output: "full"}, workflow.OnFailure
		c.RequireNoError(workflow.Register(c.StartInstance("a").Scheduler, workflow.Workflow{Job: newDeadlineJob("etl", nil), Steps: []workflow.Step{
			newStep("choose", func(_ context.Context, s *shardjob.Shard) error { return s.SetOutput([]byte("delta")) }),
			untaken, cleanup, newStep("slow", newSleepingHandler(3*time.Minute), "choose"), newStep("load", cluster.Succeed, "slow"),
		}}))
		c.startDeadlineRoute("etl")
		sleepUntil(3*time.Minute + 10*time.Second)
		expected := map[string]string{"etl": "running: It is still running step slow.", "etl.slow": "running", "etl.load": "waiting: It is waiting for workflow etl to reach it."}
		c.requireStatusMisses(expected)
		sleepUntil(5 * time.Minute)
		c.requireMisses(expected)
		c.requireStatusMisses(map[string]string{"etl": "succeeded", "etl.slow": "succeeded", "etl.load": "succeeded"})
	})
}

func TestALateSuccessRaisesARecoveryOnEtcd(t *testing.T) {
	c := newTestCluster(t)
	gate := c.NewGate()
	c.StartInstance("a", shardjob.Job{Name: "job", Deadline: "1s", Handler: gate.Wait})
	c.startRoutes(c.Admin, alert.Route{Name: "ops", To: c})
	request := c.SendTrigger("job", admin.TriggerOptions{})
	c.waitForAlerts("job deadline 1")
	gate.Open()
	c.RequireOutcome(request, admin.Succeeded)
	c.waitForAlerts("job deadline 1", "job recovery 1")
}

func TestTrimmedResultsAndCountChangesDoNotChangeWhichFiresMissed(t *testing.T) {
	runDeadlineTest(t, func(c *testCluster) {
		trimmed := shardjob.Job{Name: "trimmed", Cron: "@every 1s", Deadline: "2m", Shards: 2, Handler: cluster.Succeed}
		c.StartInstance("a", trimmed, newDeadlineJob("lost", failScheduledRun), newDeadlineJob("resized", cluster.Succeed), newDeadlineJob("failed", failScheduledRun))
		sleepUntil(90 * time.Second)
		c.PutConfig("resized", "shards", "3")
		c.PutConfig("failed", "shards", "3")
		sleepUntil(170 * time.Second)
		for _, job := range []string{"trimmed", "lost"} {
			if c.Must(c.Etcd.Delete(c.Ctx, (*status.Reader)(c.Admin).Registry().LedgerKey(job), clientv3.WithPrefix())).Deleted == 0 {
				c.T.Fatalf("job %s has no ledger page to trim", job)
			}
		}
		c.startDeadlineRoute()
		sleepUntil(4 * time.Minute)
		expected := map[string]string{"failed": "failed: It failed: boom.", "lost": "failed: It failed: boom."}
		c.requireMisses(expected)
		c.requireStatusMisses(expected)
	})
}

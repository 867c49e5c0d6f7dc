package alert_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/cluster"
)

func (c *testCluster) silenceJobs(pattern string, duration time.Duration) {
	c.Must(c.Admin.Silence(c.Ctx, pattern, duration))
}

func TestASilenceDropsAlertsAndTheRecoveryOfAnUnannouncedFailure(t *testing.T) {
	runOnMemetcd(t, func(c *testCluster, stopRoute func()) {
		c.StartInstance("a", newParameterizedJob("pay-announced", 1), newParameterizedJob("pay-failing", 1), newParameterizedJob("pay-fixed", 1), newParameterizedJob("other", 1))
		c.triggerJob("pay-announced", "boom")
		c.requireAlerts(5*time.Second, "pay-announced failure 1")
		c.silenceJobs("pay-*", 20*time.Second)
		for _, job := range []string{"pay-announced", "pay-failing", "pay-fixed", "other"} {
			c.triggerJob(job, "boom")
		}
		c.requireAlerts(10*time.Second, "pay-announced failure 1", "other failure 1")
		if count := c.Log.Count("dropped a silenced alert"); count != 3 {
			c.T.Errorf("the log has %d dropped alerts, expected 3", count)
		}

		stopRoute()
		synctest.Sleep(20 * time.Second)
		c.triggerJob("pay-announced", "")
		c.triggerJob("pay-failing", "boom")
		c.triggerJob("pay-fixed", "")
		c.startRoute(time.Second)
		expected := []string{"pay-announced failure 1", "other failure 1", "pay-announced recovery 1", "pay-failing failure 1"}
		c.requireAlerts(10*time.Second, expected...)
		c.triggerJob("pay-failing", "")
		c.requireAlerts(10*time.Second, append(expected, "pay-failing recovery 1")...)
	})
}

func TestAJobThatIsStillFailingAfterASilenceIsReportedOnce(t *testing.T) {
	runOnMemetcd(t, func(c *testCluster, stopRoute func()) {
		c.Ctx = c.T.Context()
		c.StartInstance("a", newParameterizedJob("failed", 1), newParameterizedJob("fixed", 1))
		c.silenceJobs("*", time.Minute)
		for _, parameter := range []string{"boom", "boom"} {
			c.triggerJob("failed", parameter)
			c.triggerJob("fixed", parameter)
			synctest.Sleep(5 * time.Second)
		}
		c.triggerJob("fixed", "")
		synctest.Sleep(5 * time.Second)
		stopRoute()
		c.startRoute(time.Second)
		c.requireAlerts(40 * time.Second)
		if failure := c.requireAlerts(20*time.Second, "failed failure 2")[0]; failure.Message != "boom" || failure.RunID == "" {
			c.T.Errorf("the alert is %+v, expected the dropped one", failure)
		}
		c.requireAlerts(time.Minute, "failed failure 2")
		c.triggerJob("failed", "")
		c.requireAlerts(10*time.Second, "failed failure 2", "failed recovery 1")
	})
}

func TestASilenceDropsAlertsThatWereNotDeliveredInTime(t *testing.T) {
	runOnMemetcd(t, func(c *testCluster, stopRoute func()) {
		c.StartInstance("a", newParameterizedJob("queued", 1), newParameterizedJob("unread", 1), newParameterizedJob("other", 1))
		c.receiverFails.Store(true)
		c.triggerJob("queued", "boom")
		c.triggerJob("other", "boom")
		synctest.Sleep(10 * time.Second)
		stopRoute()
		c.silenceJobs("queued", 5*time.Second)
		c.silenceJobs("unread", time.Hour)
		c.triggerJob("unread", "boom")
		synctest.Sleep(10 * time.Second)
		c.RequireNoError(c.Admin.Unsilence(c.Ctx, "unread"))
		synctest.Sleep(time.Second)
		c.triggerJob("queued", "")
		c.triggerJob("unread", "")

		c.receiverFails.Store(false)
		c.startRoute(time.Second)
		c.requireAlerts(10*time.Second, "other failure 1")
		c.triggerJob("unread", "boom")
		c.requireAlerts(10*time.Second, "other failure 1", "unread failure 1")
	})
}

func TestAConditionThatOutlastsASilenceIsReportedAfterIt(t *testing.T) {
	runOnMemetcd(t, func(c *testCluster, _ func()) {
		c.Ctx = c.T.Context()
		paused := newParameterizedJob("paused", 1)
		paused.PauseAfterFailures = 1
		in := c.StartInstance("a", paused,
			shardjob.Job{Name: "overdue", Cron: "1 0 * * *", Deadline: "30s", Handler: cluster.Succeed},
			shardjob.Job{Name: "stalled", Continuous: true, Handler: func(ctx context.Context, _ *shardjob.Shard) error { <-ctx.Done(); return nil }},
		)
		c.silenceJobs("*", 4*time.Minute)
		c.triggerJob("paused", "boom")
		synctest.Sleep(5 * time.Second)
		c.RequireNoError(in.Stop())
		c.requireAlerts(230 * time.Second)
		expected := []string{"overdue missed 1", "overdue deadline 1", "stalled missed 1", "paused paused 1", "paused failure 1"}
		c.requireAlerts(20*time.Second, expected...)
		c.requireAlerts(3*time.Minute, expected...)
	})
}

func TestAJobIsOverdueAfterAPauseThatNoInstanceHasEnded(t *testing.T) {
	runOnMemetcd(t, func(c *testCluster, _ func()) {
		c.Ctx = c.T.Context()
		in := c.StartInstance("a", shardjob.Job{Name: "job", Cron: "* * * * *", Handler: cluster.Succeed})
		c.Must(c.Admin.PauseAll(c.Ctx, admin.PauseOptions{For: 150 * time.Second}))
		synctest.Sleep(5 * time.Second)
		c.RequireNoError(in.Stop())
		c.requireAlerts(230 * time.Second)
		if missed := c.requireAlerts(20*time.Second, "job missed 1")[0]; missed.FireTime.Minute() != 3 {
			c.T.Errorf("the alert is for the fire at %v, expected the first after the pause", missed.FireTime)
		}
	})
}

package alert_test

import (
	"context"
	"errors"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/alert"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/shardjobtest/memetcd"
)

// runOnMemetcd runs test under a fake clock, with a route to the cluster that suppresses no alert for over a second.
func runOnMemetcd(t *testing.T, test func(c *testCluster, stopRoute func())) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := &testCluster{Cluster: cluster.NewOn(t, memetcd.NewClient(t), "test")}
		test(c, c.startRoute(time.Second))
	})
}

func (c *testCluster) startRoute(repeat time.Duration) (stop func()) {
	return c.startRoutes(c.Admin, alert.Route{Name: "ops", To: c, Repeat: repeat, Late: time.Minute})
}

// requireAlerts checks the alerts after delay, so that it also detects those that are not expected.
func (c *testCluster) requireAlerts(delay time.Duration, expected ...string) []alert.Alert {
	c.T.Helper()
	synctest.Sleep(delay)
	return c.waitForAlerts(expected...)
}

func TestAnAutomaticPauseRaisesOneAlert(t *testing.T) {
	runOnMemetcd(t, func(c *testCluster, stopRoute func()) {
		job := newParameterizedJob("job", 1)
		job.PauseAfterFailures = 1
		c.StartInstance("a", job)
		c.RequireNoError(c.Admin.Pause(c.Ctx, "job"))
		c.requireAlerts(10 * time.Second)
		c.RequireNoError(c.Admin.Resume(c.Ctx, "job"))
		synctest.Sleep(time.Second)

		c.triggerJob("job", "boom")
		paused := c.requireAlerts(time.Minute, "job failure 1", "job paused 1")[1]
		if paused.Title() != "test/job was paused after failures" || !strings.Contains(paused.Message, "boom") {
			c.T.Errorf("the alert is %+v", paused)
		}
		stopRoute()
		c.startRoute(time.Second)
		c.requireAlerts(time.Minute, "job failure 1", "job paused 1")
	})
}

func TestARouteThatRepeatsFiresRaisesNoAlertAgain(t *testing.T) {
	runOnMemetcd(t, func(c *testCluster, stopRoute func()) {
		stopRoute()
		position := c.readKey("followers/alert-ops")
		stopRoute = c.startRoute(time.Minute)
		c.StartInstance("a", newParameterizedJob("job", 1))
		c.triggerJob("job", "boom")
		c.triggerJob("job", "")
		c.requireAlerts(10*time.Second, "job failure 1", "job recovery 1")
		stopRoute()

		c.Must(c.Etcd.Put(c.Ctx, c.Key("followers/alert-ops"), position)) // as if its lease had expired before it stored the position
		c.startRoute(time.Minute)
		c.requireAlerts(2*time.Minute, "job failure 1", "job recovery 1")
	})
}

func TestAContinuousJobAlertsFromItsThirdFailureAndRecoversOnceStable(t *testing.T) {
	runOnMemetcd(t, func(c *testCluster, _ func()) {
		var remainingFailures atomic.Int64
		remainingFailures.Store(2)
		job := shardjob.Job{Name: "job", Shards: 2, Continuous: true, Handler: func(ctx context.Context, s *shardjob.Shard) error {
			if s.Item == 0 && remainingFailures.Add(-1) >= 0 {
				return errors.New("boom")
			}
			<-ctx.Done()
			return ctx.Err()
		}}
		instance := c.StartInstance("a", job)
		c.requireAlerts(2 * time.Minute)

		remainingFailures.Store(3)
		c.RequireNoError(instance.Stop())
		instance = c.StartInstance("a", job)
		c.requireAlerts(50*time.Second, "job failure 1")
		c.requireAlerts(time.Minute, "job failure 1", "job recovery 1")

		c.RequireNoError(instance.Stop())
		c.requireAlerts(5*time.Minute, "job failure 1", "job recovery 1", "job missed 1")
		c.StartInstance("a", job)
		c.requireAlerts(time.Minute, "job failure 1", "job recovery 1", "job missed 1", "job recovery 1")
	})
}

func TestAFixedDelayJobRecoversOnlyWithItsFailingItem(t *testing.T) {
	runOnMemetcd(t, func(c *testCluster, _ func()) {
		var hasFailed atomic.Bool
		job := shardjob.Job{Name: "job", Shards: 2, FixedDelay: 3 * time.Minute, Handler: func(_ context.Context, s *shardjob.Shard) error {
			if s.Item == 0 && !hasFailed.Swap(true) {
				return errors.New("boom")
			}
			time.Sleep(time.Second)
			return nil
		}}
		instance := c.StartInstance("a", job)
		c.requireAlerts(170*time.Second, "job failure 1")
		c.requireAlerts(time.Minute, "job failure 1", "job recovery 1")

		c.RequireNoError(instance.Stop())
		c.requireAlerts(2*time.Minute, "job failure 1", "job recovery 1") // no run is due yet
		c.requireAlerts(5*time.Minute, "job failure 1", "job recovery 1", "job missed 1")
		c.StartInstance("a", job)
		c.requireAlerts(time.Minute, "job failure 1", "job recovery 1", "job missed 1", "job recovery 1")
	})
}

func TestARunThatTheNextFireCancelsRaisesATimeout(t *testing.T) {
	runOnMemetcd(t, func(c *testCluster, _ func()) {
		var hasBlocked atomic.Bool
		c.StartInstance("a", shardjob.Job{Name: "job", Cron: "* * * * *", Overlap: shardjob.OverlapCancel, Handler: func(ctx context.Context, _ *shardjob.Shard) error {
			if !hasBlocked.Swap(true) {
				<-ctx.Done()
			}
			return context.Cause(ctx)
		}})
		if timeout := c.requireAlerts(4*time.Minute, "job timeout 1", "job recovery 1")[0]; !strings.Contains(timeout.Message, "next fire") {
			c.T.Errorf("the alert is %+v", timeout)
		}
	})
}

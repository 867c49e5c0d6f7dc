package alert_test

import (
	"context"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
)

func TestAFireKeepsItsResultsUntilItsDeadline(t *testing.T) {
	runDeadlineTest(t, func(c *testCluster) {
		c.startDeadlineRoute()
		c.StartInstance("a", shardjob.Job{Name: "job", Cron: "@every 20s", End: time.Now().Add(4 * time.Minute), Deadline: "10m", History: 2,
			Handler: func(ctx context.Context, s *shardjob.Shard) error {
				if s.FireTime.Second() == 0 && s.FireTime.Minute() <= 2 { // the second failure replaces the item's last one
					return failScheduledRun(ctx, s)
				}
				return nil
			}})
		sleepUntil(11*time.Minute + 30*time.Second)
		if a := c.requireMisses(map[string]string{"job": "failed"})[0]; a.FireTime.Minute() != 1 {
			c.T.Errorf("the alert is for the fire at %v, want the first failure", a.FireTime)
		}
		sleepUntil(20 * time.Minute)
		if runs := c.Must(c.Admin.Runs(c.Ctx, "job", admin.Query{})); len(runs) > 8 {
			c.T.Errorf("the ledger still has %d results after their deadlines", len(runs))
		}
	})
}

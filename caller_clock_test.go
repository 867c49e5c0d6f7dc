package shardjob_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/shardjob/shardjob/admin"
)

func TestADefaultStopIgnoresATriggerThatIsNotDueOnTheInstancesClock(t *testing.T) {
	c := newTestCluster(t)
	const callerAhead = 13 * time.Second
	c.ClockOffset.Store(int64(-callerAhead))
	c.StartInstance("a", c.NewManualJob("pay", 1, nil))
	dueAt := time.Now()
	timed := c.SendTrigger("pay", admin.TriggerOptions{At: dueAt})
	stop := c.RequireOutcome(c.Must(c.Admin.Stop(c.Ctx, "pay", admin.StopOptions{})), admin.Succeeded)
	// On a slow machine the trigger may have become due, in which case the stop applies to it.
	if state := c.Must(c.Admin.Progress(c.Ctx, "pay", timed.ID)).State; state == admin.Stopped && stop.Ended.Before(dueAt) {
		t.Errorf("a stop that ended at %v stopped a trigger that was due at %v", stop.Ended, dueAt)
	}
}

func TestADefaultStopEndsARunThatIsInTheCallersFuture(t *testing.T) {
	c := newTestCluster(t)
	c.ClockOffset.Store(int64(900 * time.Millisecond))
	c.StartInstance("a", c.NewJob("pay", 1, c.NewGate().Wait))
	c.WaitForAttempts("pay", 1)
	c.RequireOutcome(c.Must(c.Admin.Stop(c.Ctx, "pay", admin.StopOptions{})), admin.Succeeded)
	if stopped := c.Must(c.Admin.Runs(c.Ctx, "pay", newStateQuery(admin.Stopped))); len(stopped) == 0 {
		t.Error("the stop ended no run")
	}
}

func TestBackfillUsesTheInstancesClock(t *testing.T) {
	for name, shift := range map[string]time.Duration{"caller behind": 2 * time.Hour, "caller ahead": -2 * time.Hour} {
		t.Run(name, func(t *testing.T) {
			c := newTestCluster(t)
			c.ClockOffset.Store(int64(shift))
			job := c.NewManualJob("pay", 1, nil)
			job.Cron = "@hourly"
			c.StartInstance("a", job)
			fire := time.Now().Add(shift * 3 / 4).Truncate(time.Hour)
			if shift < 0 {
				fire = time.Now().Truncate(time.Hour)
			}
			_, err := c.Admin.Backfill(c.Ctx, "pay", admin.BackfillOptions{From: fire, Through: fire})
			if refused := strings.Contains(fmt.Sprint(err), "in the future"); refused != (shift < 0) {
				t.Errorf("a backfill of %v returned %v", fire, err)
			}
		})
	}
}

package shardjob_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/journal"
)

// requireDelays requires that each attempt starts expectedDelay after the previous one ended. Stored times have a
// resolution of a millisecond.
func requireDelays(t *testing.T, attempts journal.Attempts, expectedCount int, expectedDelay time.Duration) {
	t.Helper()
	if len(attempts) != expectedCount {
		t.Fatalf("there are %d attempts, expected %d: %v", len(attempts), expectedCount, attempts)
	}
	for i, attempt := range attempts[1:] {
		if delay := attempt.Start.Sub(attempts[i].End); (delay - expectedDelay).Abs() > time.Millisecond {
			t.Errorf("attempt %v started %v after its predecessor ended, expected %v", attempt, delay, expectedDelay)
		}
	}
}

func TestFixedDelayCountsFromTheEndOfEachItemsRunHoweverItEnded(t *testing.T) {
	runWithModeCluster(t, func(t *testing.T, c modeCluster) {
		const runTime, delay = 7 * time.Second, 23 * time.Second
		errs := []error{nil, errors.New("injected"), shardjob.Skip("injected"), nil}
		c.StartInstance("a", shardjob.Job{Name: "poll", Shards: 5, FixedDelay: delay, Timeout: 2 * runTime, Handler: func(ctx context.Context, s *shardjob.Shard) error {
			if s.Item == len(errs) {
				return waitForCancellation(ctx, s)
			}
			time.Sleep(runTime + time.Duration(s.Item)*time.Second)
			return errs[s.Item]
		}})
		c.requireRunning(5)
		synctest.Sleep(88 * time.Second)
		for item := range 5 {
			requireDelays(t, c.Attempts().Filter(func(a *journal.Attempt) bool { return a.Item == item }), 3, delay)
		}
	})
}

func TestFixedDelaySurvivesDeploysAndCrashesAndCountsFromATrigger(t *testing.T) {
	runWithModeCluster(t, func(t *testing.T, c modeCluster) {
		job := shardjob.Job{Name: "poll", FixedDelay: time.Minute, Handler: cluster.Succeed}
		first := c.StartInstance("a", job)
		synctest.Sleep(20 * time.Second)
		c.RequireNoError(first.Stop())
		second := c.StartInstance("b", job)
		synctest.Sleep(time.Minute)
		second.Crash()
		c.StartInstance("c", job)
		synctest.Sleep(time.Minute)
		requireDelays(t, c.Attempts(), 3, time.Minute)

		c.RequireOutcome(c.SendTrigger(job.Name, admin.TriggerOptions{}), admin.Succeeded)
		synctest.Sleep(90 * time.Second)
		requireDelays(t, c.Attempts()[3:], 2, time.Minute)
	})
}

func TestFixedDelayRecordsNoSkipForAPauseAndWaitsOneDelayUnderANewCount(t *testing.T) {
	runWithModeCluster(t, func(t *testing.T, c modeCluster) {
		c.StartInstance("a", shardjob.Job{Name: "poll", FixedDelay: time.Minute, Handler: cluster.Succeed})
		synctest.Sleep(time.Second)
		c.RequireNoError(c.Admin.Pause(c.Ctx, "poll"))
		synctest.Sleep(10 * time.Minute)
		c.requireResults("poll", "succeeded")
		c.RequireNoError(c.Admin.Resume(c.Ctx, "poll"))
		synctest.Sleep(time.Second)
		c.RequireNoError(c.Admin.SetShards(c.Ctx, "poll", 2))
		synctest.Sleep(55 * time.Second)
		c.requireResults("poll", "succeeded", "succeeded")
		synctest.Sleep(15 * time.Second)
		c.requireResults("poll", "succeeded", "succeeded", "succeeded", "succeeded")
	})
}

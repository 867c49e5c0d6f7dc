package shardjob_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/testing/journal"
)

func TestOverlapCancelStartsTheNextFireAfterTheCancelledHandlerHasReturned(t *testing.T) {
	runWithModeCluster(t, func(t *testing.T, c modeCluster) {
		const cleanupTime = 5 * time.Second
		c.StartInstance("a", shardjob.Job{Name: "export", Cron: "* * * * *", Overlap: shardjob.OverlapCancel, Handler: func(ctx context.Context, s *shardjob.Shard) error {
			if s.FireTime.Minute() == 3 {
				return nil
			}
			<-ctx.Done()
			if time.Sleep(cleanupTime); s.FireTime.Minute() == 2 {
				return nil
			}
			return ctx.Err()
		}})
		synctest.Sleep(3*time.Minute + 30*time.Second)
		c.requireResults("export", "stopped/overlap", "succeeded", "succeeded")
		attempts := c.Attempts()
		for i, next := range attempts[1:] {
			requireCause(t, attempts[i], shardjob.ErrSuperseded)
			if lag := next.Start.Sub(next.Fire); lag != cleanupTime {
				t.Errorf("attempt %v started %v after its fire, expected %v", next, lag, cleanupTime)
			}
		}
	})
}

func TestOverlapCancelEndsARunThatWaitsForARetryOrACondition(t *testing.T) {
	runWithModeCluster(t, func(t *testing.T, c modeCluster) {
		c.StartInstance("a", shardjob.Job{
			Name: "export", Cron: "* * * * *", Overlap: shardjob.OverlapCancel, Retry: shardjob.Retry{Max: 1, Delay: time.Hour},
			Handler: func(ctx context.Context, s *shardjob.Shard) error {
				switch s.FireTime.Minute() {
				case 1:
					return errors.New("injected")
				case 2:
					return s.Wait(ctx, func(ctx context.Context, setWaitReason func(string)) error {
						setWaitReason("a test")
						return waitForCancellation(ctx, s)
					})
				}
				return nil
			},
		})
		synctest.Sleep(3*time.Minute + 30*time.Second)
		c.requireResults("export", "failed/overlap", "stopped/overlap", "succeeded")
	})
}

func TestOverlapAllowRunsFiresUpToItsLimitAndRecoversEach(t *testing.T) {
	runWithModeCluster(t, func(t *testing.T, c modeCluster) {
		gate := c.NewGate()
		job := shardjob.Job{Name: "export", Cron: "* * * * *", Overlap: shardjob.OverlapAllow, MaxOverlap: 3, Handler: func(ctx context.Context, s *shardjob.Shard) error {
			if s.FireTime.Minute() == 2 { // the cursor passes the open run of minute 1
				return nil
			}
			return gate.Wait(ctx, s)
		}}
		first := c.StartInstance("a", job)
		synctest.Sleep(6*time.Minute + 10*time.Second)
		c.requireRunning(3)
		c.requireResults(job.Name, "succeeded")

		first.Crash()
		c.StartInstance("b", job)
		synctest.Sleep(c.Defaults.LeaseTTL)
		for _, running := range c.requireRunning(3) {
			if minute := running.Fire.Minute(); running.Instance != "b" || !running.Recovered || minute == 2 || minute > 4 {
				t.Errorf("%+v is running, expected a recovery of minute 1, 3 or 4 on instance b", running.Call)
			}
		}
		gate.Open()
		c.requireRunning(0)
		c.requireResults(job.Name, "succeeded", "succeeded", "succeeded", "succeeded", "skipped/misfire", "succeeded")
	})
}

func TestOverlappingRunThatEndsAfterTheLeaseHasExpiredKeepsItsResult(t *testing.T) {
	runWithModeCluster(t, func(t *testing.T, c modeCluster) {
		job := shardjob.Job{Name: "export", Cron: "* * * * *", Overlap: shardjob.OverlapAllow, Handler: func(ctx context.Context, s *shardjob.Shard) error {
			if s.FireTime.Minute() == 1 {
				<-ctx.Done()
			}
			return nil
		}}
		c.StartInstance("a", job)
		synctest.Sleep(2*time.Minute + 10*time.Second)
		c.revokeLease("a")
		synctest.Sleep(20 * time.Second)
		c.requireResults(job.Name, "succeeded", "succeeded")
		if recovered := c.Attempts().Filter(func(a *journal.Attempt) bool { return a.Recovered }); len(recovered) > 0 {
			t.Errorf("a completed run was repeated: %v", recovered)
		}
	})
}

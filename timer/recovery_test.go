package timer_test

import (
	"context"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
)

func TestSuspectedRecurringFireIsNotLost(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, q *testQueue) {
		// All three are in one partition.
		slowIDs, fastID := []string{getScheduleID(0), getScheduleID(2)}, getScheduleID(4)
		config := testConfig{Shards: 1, CrashLimit: 2, Handler: func(ctx context.Context, event testEvent) error {
			if event.ID == fastID {
				return nil
			}
			return sleep(ctx, 20*time.Second)
		}}
		q.set(testTimer{ID: slowIDs[0], Cron: "1 0 * * *"}, testTimer{ID: slowIDs[1], Cron: "1 0 * * *"}, testTimer{ID: fastID, Cron: "10 3 0 * * *"})
		first := q.startInstance(shardjob.Config{LeaseTTL: 10 * time.Second}, config)
		sleepUntil(time.Minute + time.Second)
		first.Crash()
		sleepUntil(3 * time.Minute)
		q.start(config)
		sleepUntil(10 * time.Minute)
		for _, id := range slowIDs {
			q.requireFireMinutes(id, 1, 1)
		}
	})
}

func TestCrashesDoNotSerializeTimersThatNeverStarted(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, q *testQueue) {
		config := testConfig{Concurrency: 10, Shards: 16, Handler: func(ctx context.Context, _ testEvent) error { return sleep(ctx, 20*time.Second) }}
		q.set(buildTimers(0, 150, testTimer{At: midnight})...)
		for range 2 {
			instance := q.startInstance(shardjob.Config{LeaseTTL: 2 * time.Second}, config)
			time.Sleep(10 * time.Second)
			instance.Crash()
			time.Sleep(10 * time.Second)
		}
		startedCount := len(q.getCalls(""))
		q.start(config)
		// Ten at a time take 5 minutes, and the 20 that had started take under 7 more in isolation.
		sleepUntil(15 * time.Minute)
		if stats := q.Must(q.client.GetStats(q.Ctx)); stats.Total > 0 {
			t.Errorf("%d timers remain after 15 minutes, though only %d attempts had started before a crash", stats.Total, startedCount)
		}
	})
}

func TestCleanDrainDoesNotSetRecoveredAfterAMisfire(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, q *testQueue) {
		config := testConfig{Shards: 1, Concurrency: 1, Handler: func(ctx context.Context, _ testEvent) error { return sleep(ctx, 10*time.Second) }}
		q.set(testTimer{ID: "a", Cron: "1,2 0 * * *"}, testTimer{ID: "b", Cron: "1,2 0 * * *"})
		sleepUntil(3 * time.Minute) // a misfire stores each claim in its record
		first := q.start(config)
		time.Sleep(5 * time.Second)
		q.RequireNoError(first.Stop())
		q.start(config)
		sleepUntil(5 * time.Minute)
		if calls := q.requireCalls("", 2); slices.ContainsFunc(calls, func(c call) bool { return c.Recovered }) {
			t.Errorf("a clean drain has set Recovered, and so counted a crash: %+v", calls)
		}
	})
}

func TestYieldingHandlerIsCalledAgainAfterADelay(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, q *testQueue) {
		var callCount atomic.Int64
		q.start(testConfig{Handler: func(context.Context, testEvent) error {
			if callCount.Add(1) < 100 {
				return shardjob.ErrYield
			}
			return nil
		}})
		q.set(testTimer{ID: "yielding", At: midnight.Add(time.Minute)})
		sleepUntil(time.Minute + 250*time.Millisecond)
		q.requireCalls("", 3)
	})
}

func TestStopCancelsRunThatOutlivesItsItem(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, q *testQueue) {
		var isCancelled atomic.Bool
		q.start(testConfig{Handler: func(ctx context.Context, _ testEvent) error {
			<-ctx.Done()
			isCancelled.Store(true)
			return ctx.Err()
		}})
		q.set(testTimer{ID: "hung", At: midnight})
		sleepUntil(30 * time.Second)
		q.PutConfig(queueName, "shards", "3")
		sleepUntil(time.Minute)
		q.Must(q.Admin.Stop(q.Ctx, queueName, admin.StopOptions{}))
		if sleepUntil(2 * time.Minute); !isCancelled.Load() {
			t.Error("the stop did not cancel the handler")
		}
	})
}

func TestCancelAndStopRemoveAHungTimer(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, q *testQueue) {
		q.start(testConfig{Handler: func(ctx context.Context, _ testEvent) error { return sleep(ctx, 24*time.Hour) }})
		q.set(testTimer{ID: "hung", At: midnight})
		sleepUntil(30 * time.Second)
		q.requireCancel("hung", false)
		q.Must(q.Admin.Stop(q.Ctx, queueName, admin.StopOptions{}))
		sleepUntil(time.Minute)
		q.requireCalls("", 1)
		if messages := q.listLedgerMessages(); len(messages) != 1 || !strings.HasPrefix(messages[0], `stopped timer "hung"`) {
			t.Errorf("the ledger has %q, expected the stop", messages)
		}
		q.waitUntilEmpty()
	})
}

func TestHandlerSeesALeaseLossAfterItsTimeout(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, q *testQueue) {
		var hasSeenLoss atomic.Bool
		instance := q.start(testConfig{Timeout: time.Second, Handler: func(ctx context.Context, event testEvent) error {
			select {
			case <-event.Shard.LeaseLost():
				hasSeenLoss.Store(true)
			case <-time.After(3 * time.Minute):
			}
			return ctx.Err()
		}})
		q.set(testTimer{ID: "slow", At: midnight})
		sleepUntil(10 * time.Second)
		instance.Crash()
		if sleepUntil(4 * time.Minute); !hasSeenLoss.Load() {
			t.Error("LeaseLost was not closed")
		}
	})
}

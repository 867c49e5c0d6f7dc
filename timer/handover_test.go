package timer_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/timerstore"
	"github.com/shardjob/shardjob/shardjobtest"
	"github.com/shardjob/shardjob/timer"
)

// runSlowTimer takes 210 s for the id "slow", and no time for any other.
func runSlowTimer(ctx context.Context, event testEvent) error {
	if event.ID == "slow" {
		return sleep(ctx, 210*time.Second)
	}
	return nil
}

func TestSlowTimerDelaysNoOtherInAHandover(t *testing.T) {
	config := testConfig{Shards: 4, Handler: runSlowTimer}
	for name, handOver := range map[string]func(*testQueue, *shardjobtest.Instance){
		"count change": func(q *testQueue, _ *shardjobtest.Instance) { q.PutConfig(queueName, "shards", "7") },
		"move": func(q *testQueue, first *shardjobtest.Instance) {
			q.start(config)
			q.PutKey("servers/disabled/"+first.ID, "true")
		},
		"drain": func(q *testQueue, first *shardjobtest.Instance) {
			q.start(config)
			q.RequireNoError(first.Stop())
			if elapsed := time.Since(midnight); elapsed < 210*time.Second || elapsed > 215*time.Second {
				q.T.Errorf("the drain ended after %v, and not with the slow handler", elapsed)
			}
		},
		"pause and resume": func(q *testQueue, _ *shardjobtest.Instance) {
			q.PutConfig(queueName, "paused", "true")
			sleepUntil(40 * time.Second)
			q.PutConfig(queueName, "paused", "false")
		},
	} {
		t.Run(name, func(t *testing.T) {
			runOnFakeClock(t, func(t *testing.T, q *testQueue) {
				first := q.startInstance(shardjob.Config{DrainTimeout: time.Hour}, config)
				q.set(testTimer{ID: "slow", At: midnight, Payload: "old"})
				for i := range 20 {
					q.set(testTimer{ID: fmt.Sprint("fast-", i), Cron: "* * * * *"})
				}
				sleepUntil(30 * time.Second)
				q.set(testTimer{ID: "slow", At: midnight, Payload: "new"})
				handOver(q, first)
				sleepUntil(450 * time.Second)
				for _, c := range q.requireCalls("", 2+20*7) {
					if c.Recovered || c.ID != "slow" && !c.startedAt.Equal(c.FireTime) {
						t.Errorf("the call %+v is late or recovered", c)
					}
				}
				calls := q.requireCalls("slow", 2)
				if gap := calls[1].startedAt.Sub(calls[0].startedAt); gap < 210*time.Second || gap > 211*time.Second || calls[1].Shard.Token < calls[0].Shard.Token {
					t.Errorf("the new version must start as the old one ends, with no lower token: %+v", calls)
				}
			})
		})
	}
}

func TestRunThatOutlivesItsItemIsRecoveredAfterACrash(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, q *testQueue) {
		first := q.startInstance(shardjob.Config{LeaseTTL: 10 * time.Second}, testConfig{Handler: runSlowTimer})
		q.set(testTimer{ID: "slow", At: midnight})
		sleepUntil(30 * time.Second)
		q.start(testConfig{})
		q.PutKey("servers/disabled/"+first.ID, "true")
		sleepUntil(time.Minute)
		q.requireCalls("slow", 1)
		first.Crash()
		sleepUntil(90 * time.Second)
		if calls := q.requireCalls("slow", 2); !calls[1].Recovered || calls[1].RunID != calls[0].RunID {
			t.Errorf("the calls are %+v", calls)
		}
		q.waitUntilEmpty()
	})
}

func TestDeletingJobCancelsRunThatOutlivesItsItem(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, q *testQueue) {
		results := make(chan error, 1)
		q.start(testConfig{Handler: func(ctx context.Context, _ testEvent) error {
			results <- sleep(ctx, time.Hour)
			return ctx.Err()
		}})
		q.set(testTimer{ID: "slow", At: midnight})
		sleepUntil(30 * time.Second)
		q.PutConfig(queueName, "paused", "true")
		sleepUntil(time.Minute)
		q.RequireNoError(q.Admin.Delete(q.Ctx, queueName))
		requireErrorIs(t, <-results, shardjob.ErrStopped)
	})
}

func TestCrashLimitFailsOnlyTheTimerThatCrashesItsHolders(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, q *testQueue) {
		var current atomic.Pointer[shardjobtest.Instance]
		var isRepaired atomic.Bool
		crashes := make(chan struct{}, 1)
		config := testConfig{Shards: 4, Retry: shardjob.Retry{Max: 5}, Handler: func(ctx context.Context, event testEvent) error {
			if event.ID == "faulty" && !isRepaired.Load() {
				time.Sleep(time.Second)
				current.Load().Crash()
				crashes <- struct{}{}
			}
			return sleep(ctx, 20*time.Second) // longer than the lease
		}}
		q.set(testTimer{ID: "faulty", At: midnight})
		for i := range 10 {
			q.set(testTimer{ID: fmt.Sprint("other-", i), At: midnight})
		}
		for range 3 {
			current.Store(q.start(config))
			<-crashes
		}
		current.Store(q.start(config))
		sleepUntil(20 * time.Minute)
		q.requireCalls("faulty", 3)
		if ids := q.listIDs(timer.Query{}); len(ids) != 1 || !strings.Contains(q.requireState("faulty", timer.Failed).Failure.Message, "3 holders crashed") {
			t.Errorf("the remaining timers are %q, and the ledger has %q", ids, q.listLedgerMessages())
		}
		isRepaired.Store(true)
		q.RequireNoError(q.client.Rerun(q.Ctx, "faulty"))
		q.waitUntilEmpty()
	})
}

func TestDrainsDoNotCountAsCrashes(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, q *testQueue) {
		q.set(testTimer{ID: "slow", At: midnight})
		for range 5 {
			instance := q.start(testConfig{Handler: runSlowTimer})
			time.Sleep(10 * time.Second)
			q.RequireNoError(instance.Stop())
		}
		q.start(testConfig{})
		q.waitUntilEmpty()
		q.requireCalls("slow", 6)
	})
}

func TestHandlerThatSetsItsOwnTimerKeepsItsRetriesAndItsFailure(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, q *testQueue) {
		var isRepaired atomic.Bool
		q.start(testConfig{Retry: shardjob.Retry{Max: 2}, Handler: func(ctx context.Context, event testEvent) (err error) {
			if isRepaired.Load() || event.Payload == "third" {
				return nil
			}
			next := testTimer{ID: event.ID, At: event.FireTime.Add(time.Minute), Payload: "third"}
			if event.Payload == "first" {
				next.Payload, err = "second", errDeclined
			}
			return errors.Join(q.client.Set(ctx, next), err)
		}})
		q.set(testTimer{ID: "reminder", At: midnight.Add(time.Minute), Payload: "first"})
		sleepUntil(10 * time.Minute)
		q.requireFireMinutes("reminder", 1, 1, 1, 2, 3)
		if failure := q.requireState("reminder", timer.Failed).Failure; failure.Attempts != 3 || !failure.FireTime.Equal(midnight.Add(time.Minute)) {
			t.Errorf("the failure is %+v", failure)
		}
		isRepaired.Store(true)
		q.RequireNoError(q.client.Rerun(q.Ctx, "reminder"))
		q.waitUntilEmpty()
		if c := q.requireCalls("reminder", 6)[5]; c.Payload != "first" {
			t.Errorf("the rerun is %+v", c)
		}
	})
}

func TestCancelDeletesAnUnreadableTimer(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, q *testQueue) {
		q.PutKey(timerstore.Keys("timers/orders/").GetTimerKey("damaged"), "{")
		q.PutKey("timers/orders/failed/damaged", "")
		if err := q.client.Set(q.Ctx, testTimer{ID: "damaged", At: midnight}); err == nil || !strings.Contains(err.Error(), "cancel") {
			t.Errorf("Set returned %v", err)
		}
		q.requireCancel("damaged", false)
		if count := q.CountKeys("timers/"); count != 0 {
			t.Errorf("%d keys remain", count)
		}
	})
}

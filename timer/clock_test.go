package timer_test

import (
	"context"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/engine"
	"github.com/shardjob/shardjob/internal/timerstore"
	"github.com/shardjob/shardjob/timer"
)

// failOnce is the payload for which the handler of startWithClock fails its first attempt, and retries after an hour.
const failOnce = "fail once"

// startWithClock runs an instance whose wall clock setOffset moves. Its calls have that clock's time in startedAt.
func (q *testQueue) startWithClock(id string) (setOffset func(time.Duration)) {
	var offset atomic.Int64
	now := func() time.Time { return time.Now().Add(time.Duration(offset.Load())) }
	instance := q.Prepare(shardjob.Config{InstanceID: id, LeaseTTL: 10 * time.Second})
	q.Must(timer.NewQueue(instance.Scheduler, testConfig{Name: queueName, Shards: 3, Retry: shardjob.Retry{Max: 1, Delay: time.Hour}, Handler: func(_ context.Context, event testEvent) error {
		q.mu.Lock()
		defer q.mu.Unlock()
		if q.calls = append(q.calls, call{event, now()}); now().Before(event.FireTime) {
			q.T.Errorf("timer %q started at %v, before its fire time %v", event.ID, now(), event.FireTime)
		}
		if event.Payload == failOnce && event.Attempt == 1 {
			return errDeclined
		}
		return nil
	}}))
	instance.Start(engine.WithClock(context.Background(), now))
	return func(duration time.Duration) { offset.Store(int64(duration)) }
}

func TestBackwardClockJumpStartsNothingEarlyOrTwice(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, q *testQueue) {
		setOffset := q.startWithClock("a")
		q.set(testTimer{ID: "recurring", Cron: "* * * * *"}, testTimer{ID: "one-off", At: midnight.Add(3 * time.Minute)})
		sleepUntil(150 * time.Second)
		setOffset(-2 * time.Minute)
		sleepUntil(390 * time.Second)
		q.requireFireMinutes("recurring", 1, 2, 3, 4)
		q.requireFireMinutes("one-off", 3)
	})
}

func TestForwardClockJumpMakesTimersDue(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, q *testQueue) {
		setOffset := q.startWithClock("a")
		q.set(testTimer{ID: "recurring", Cron: "*/10 * * * *"}, testTimer{ID: "one-off", At: midnight.Add(20 * time.Minute)})
		sleepUntil(time.Minute)
		setOffset(time.Hour)
		sleepUntil(2 * time.Minute)
		q.requireFireMinutes("recurring", 60)
		q.requireFireMinutes("one-off", 20)
		if messages, expected := q.listLedgerMessages(), `skipped timer "recurring": skipped 5 fires, through 2000-01-01T00:50:00Z`; !slices.Equal(messages, []string{expected}) {
			t.Errorf("the ledger has %q, expected %q", messages, expected)
		}
	})
}

func TestRecurringTimerContinuesOnceAForwardClockJumpIsCorrected(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, q *testQueue) {
		setOffset := q.startWithClock("a")
		q.set(testTimer{ID: "recurring", Cron: "* * * * *"})
		sleepUntil(70 * time.Second)
		setOffset(24 * time.Hour)
		sleepUntil(150 * time.Second)
		setOffset(0)
		sleepUntil(270 * time.Second)
		var minutes []int
		for _, c := range q.getCalls("") {
			minutes = append(minutes, int(c.FireTime.Sub(midnight).Minutes()))
		}
		if !slices.Contains(minutes, 24*60+2) || !slices.Contains(minutes, 4) {
			t.Errorf("the timer fired at the minutes %v, expected 1442 and, after the correction, 4", minutes)
		}
	})
}

func TestInstanceWhoseClockJumpsAheadOfTheMajorityFiresNothing(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, q *testQueue) {
		setOffset := q.startWithClock("a")
		q.startWithClock("b")
		q.startWithClock("c")
		q.WaitForHolders(queueName, "a", "b", "c")
		timers := buildTimers(0, 30, testTimer{At: midnight.Add(3 * time.Minute)})
		q.set(timers...)
		sleepUntil(time.Minute)
		setOffset(time.Hour)
		sleepUntil(150 * time.Second)
		q.requireCalls("", 0)
		sleepUntil(4 * time.Minute)
		for _, c := range q.requireCalls("", len(timers)) {
			if c.Shard.Instance == "a" || c.Recovered {
				t.Errorf("the call %+v is on the skewed instance, or is recovered", c)
			}
		}
	})
}

func TestSetWithAFutureClientClockStillFires(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, q *testQueue) {
		q.set(testTimer{ID: "report", Cron: "* * * * *"})
		// This is the record of a Set by a process whose clock is a day ahead.
		key := timerstore.Keys("timers/orders/").GetTimerKey("report")
		q.PutKey(key, strings.ReplaceAll(string(q.GetKeys(key).Kvs[0].Value), "2000-01-01", "2000-01-02"))
		q.start(testConfig{})
		sleepUntil(150 * time.Second)
		q.requireFireMinutes("report", 1, 2)
	})
}

func TestCorrectedClockRepeatsNoFireThatRanEarly(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, q *testQueue) {
		setOffset := q.startWithClock("a")
		q.set(testTimer{ID: "recurring", Cron: "*/20 * * * *"})
		sleepUntil(21 * time.Minute)
		setOffset(80 * time.Minute)
		sleepUntil(41 * time.Minute)
		setOffset(0)
		sleepUntil(141 * time.Minute)
		q.requireFireMinutes("recurring", 20, 100, 120, 60, 80, 140)
	})
}

func TestRetryThatAWrongClockDatedIsDueOnceThatIsCorrected(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, q *testQueue) {
		setOffset := q.startWithClock("a")
		setOffset(24 * time.Hour)
		sleepUntil(time.Minute)
		q.set(testTimer{ID: "order", At: midnight, Payload: failOnce})
		sleepUntil(2 * time.Minute)
		q.requireState("order", timer.Retrying)
		setOffset(0)
		sleepUntil(10 * time.Minute) // on memetcd, the holder reads its clock every 5 minutes
		q.requireCalls("order", 2)
	})
}

func TestInstanceWhoseClockJumpsBehindTheMajorityMovesNoCursor(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, q *testQueue) {
		setOffset := q.startWithClock("a")
		q.startWithClock("b")
		q.startWithClock("c")
		sleepUntil(330 * time.Second)
		timers := buildTimers(0, 30, testTimer{Cron: "* * * * *"})
		q.set(timers...)
		setOffset(-4 * time.Minute)
		sleepUntil(390 * time.Second)
		for _, stored := range timers {
			q.requireFireMinutes(stored.ID, 6)
		}
	})
}

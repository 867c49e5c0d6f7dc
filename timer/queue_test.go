package timer_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/timerstore"
	"github.com/shardjob/shardjob/timer"
)

var (
	midnight    = time.Date(2000, 1, 1, 0, 0, 0, 0, time.UTC)
	errDeclined = errors.New("card declined")
)

func sleepUntil(sinceMidnight time.Duration) { time.Sleep(time.Until(midnight.Add(sinceMidnight))) }

// requireFireMinutes fails the test unless the calls for the timer id have the fire times expected, in minutes after midnight.
func (q *testQueue) requireFireMinutes(id string, expected ...int) {
	q.T.Helper()
	var minutes []int
	for _, c := range q.getCalls(id) {
		minutes = append(minutes, int(c.FireTime.Sub(midnight).Minutes()))
	}
	if !slices.Equal(minutes, expected) {
		q.T.Errorf("timer %q fired at the minutes %v, expected %v", id, minutes, expected)
	}
}

// listLedgerMessages returns the state and the message of each result of a timer.
func (q *testQueue) listLedgerMessages() (messages []string) {
	for _, run := range q.ReadLedger(queueName) {
		if run.Request != "" {
			messages = append(messages, fmt.Sprintf("%s %s", run.State, run.Message))
		}
	}
	slices.Sort(messages)
	return messages
}

func TestScheduleFollowsZoneStartAndEnd(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, q *testQueue) {
		// Berlin changed to summer time on 26 March 2000.
		start := time.Date(2000, 3, 25, 0, 0, 0, 0, time.UTC)
		q.set(testTimer{ID: "report", Cron: "0 9 * * *", TimeZone: "Europe/Berlin", Start: start, End: start.AddDate(0, 0, 2)})
		time.Sleep(time.Until(start))
		q.startInstance(shardjob.Config{LeaseTTL: time.Hour}, testConfig{})
		time.Sleep(72 * time.Hour)
		for i, c := range q.requireCalls("report", 2) {
			if expected := start.Add([]time.Duration{8 * time.Hour, 31 * time.Hour}[i]); !c.FireTime.Equal(expected) || !c.startedAt.Equal(expected) || c.Shard.LocalFireTime().Hour() != 9 {
				t.Errorf("call %d is %+v, expected it at %v", i, c, expected)
			}
		}
		q.waitUntilEmpty()
	})
}

func TestRecurringFireWritesNoRecord(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, q *testQueue) {
		var timers []testTimer
		for i := range 500 {
			timers = append(timers, testTimer{ID: fmt.Sprint(i), Cron: "* * * * *"})
		}
		q.set(append(timers, testTimer{ID: "slow", Cron: "* * * * *"})...)
		config := testConfig{Concurrency: 50, Handler: func(ctx context.Context, event testEvent) error {
			if event.ID == "slow" {
				return sleep(ctx, 10*time.Second)
			}
			return nil
		}}
		first := q.start(config)
		sleepUntil(2*time.Minute + 5*time.Second)
		first.Crash()
		q.startInstance(shardjob.Config{}, config)
		sleepUntil(4*time.Minute + 30*time.Second)
		for _, fast := range timers {
			q.requireFireMinutes(fast.ID, 1, 2, 3, 4)
			if key := timerstore.Keys("timers/orders/").GetTimerKey(fast.ID); q.GetKeys(key).Kvs[0].Version != 1 {
				t.Fatalf("the record of timer %q was rewritten", fast.ID)
			}
		}
	})
}

func TestMisfirePolicies(t *testing.T) {
	for policy, expected := range map[shardjob.Misfire]struct {
		recurring, oneOff []int
		ledger            []string
	}{
		shardjob.MisfireRunOnce: {[]int{50, 60}, []int{5}, []string{`skipped timer "recurring": skipped 4 fires, through 2000-01-01T00:40:00Z`}},
		shardjob.MisfireRunAll:  {[]int{30, 40, 50, 60}, []int{5}, []string{`skipped timer "recurring": skipped 2 fires, through 2000-01-01T00:20:00Z`}},
		shardjob.MisfireSkip: {[]int{60}, nil, []string{
			`skipped timer "one-off": skipped 1 fire`, `skipped timer "recurring": skipped 5 fires, through 2000-01-01T00:50:00Z`,
		}},
	} {
		t.Run(string(policy), func(t *testing.T) {
			runOnFakeClock(t, func(t *testing.T, q *testQueue) {
				q.set(testTimer{ID: "recurring", Cron: "*/10 * * * *"}, testTimer{ID: "one-off", At: midnight.Add(5 * time.Minute)})
				sleepUntil(55 * time.Minute)
				q.set(testTimer{ID: "recurring", Cron: "*/10 * * * *"}) // as a service does at each start
				q.start(testConfig{Misfire: policy, MisfireBacklog: 3})
				sleepUntil(65 * time.Minute)
				q.requireFireMinutes("recurring", expected.recurring...)
				q.requireFireMinutes("one-off", expected.oneOff...)
				if messages := q.listLedgerMessages(); !slices.Equal(messages, expected.ledger) {
					t.Errorf("the ledger has %q, expected %q", messages, expected.ledger)
				}
			})
		})
	}
}

func TestFiresDuringLongRunFollowMisfirePolicy(t *testing.T) {
	for policy, expected := range map[shardjob.Misfire][]int{
		shardjob.MisfireRunOnce: {1, 3, 4}, shardjob.MisfireRunAll: {1, 2, 3, 4}, shardjob.MisfireSkip: {1, 4},
	} {
		t.Run(string(policy), func(t *testing.T) {
			runOnFakeClock(t, func(t *testing.T, q *testQueue) {
				q.set(testTimer{ID: "report", Cron: "* * * * *"})
				q.start(testConfig{Misfire: policy, Handler: func(context.Context, testEvent) error {
					sleepUntil(3*time.Minute + 10*time.Second)
					return nil
				}})
				sleepUntil(4*time.Minute + 30*time.Second)
				q.requireFireMinutes("report", expected...)
			})
		})
	}
}

func TestRetriesEndInFailedTimerThatCanBeRerun(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, q *testQueue) {
		config := testConfig{Timeout: 5 * time.Second, Retry: shardjob.Retry{Max: 2, Delay: time.Minute, Factor: 2}}
		config.Handler = func(ctx context.Context, event testEvent) error {
			switch {
			case time.Since(midnight) > time.Hour:
				return nil
			case event.Attempt == 1:
				panic("invalid order")
			case event.Attempt == 2:
				return errDeclined
			}
			return sleep(ctx, time.Hour)
		}
		first := q.start(config)
		q.set(testTimer{ID: "order", At: midnight.Add(time.Minute), Payload: "42"})
		sleepUntil(90 * time.Second)
		if info := q.requireState("order", timer.Retrying); info.Attempts != 1 || !strings.Contains(info.LastError, "invalid order") {
			t.Errorf("the retrying timer is %+v", info)
		}
		q.RequireNoError(first.Stop())
		q.start(config)
		sleepUntil(2 * time.Hour)
		calls := q.requireCalls("order", 3)
		for i, c := range calls {
			if minute := int(c.startedAt.Sub(midnight).Minutes()); c.Attempt != i+1 || minute != 1<<i || c.RunID != calls[0].RunID || c.Recovered {
				t.Errorf("call %d is %+v", i, c)
			}
		}
		if failure := q.requireState("order", timer.Failed).Failure; failure.Attempts != 3 || !strings.Contains(failure.Message, "timed out") {
			t.Errorf("the failure is %+v", failure)
		}
		if messages := q.listLedgerMessages(); len(messages) != 1 || !strings.HasPrefix(messages[0], string(admin.TimedOut)) {
			t.Errorf("the ledger has %q", messages)
		}
		q.RequireNoError(q.client.Rerun(q.Ctx, "order"))
		q.waitUntilEmpty()
		if c := q.requireCalls("order", 4)[3]; c.Attempt != 1 || c.RunID == calls[0].RunID || !c.FireTime.Equal(calls[0].FireTime) || c.Payload != "42" {
			t.Errorf("the rerun is %+v", c)
		}
		if count := q.CountKeys("timers/orders/failed/"); count != 0 {
			t.Errorf("%d failures remain in the index", count)
		}
	})
}

func TestHandlerErrorsControlRetries(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, q *testQueue) {
		errs := map[string]error{
			"permanent": shardjob.NoRetry(errDeclined), "skipped": shardjob.Skip("paid"), "cancelled": shardjob.RetryAfter(errDeclined, time.Hour),
			"recurring": shardjob.NoRetry(errDeclined),
		}
		q.start(testConfig{Retry: shardjob.Retry{Max: 5}, Handler: func(_ context.Context, event testEvent) error { return errs[event.ID] }})
		q.set(testTimer{ID: "permanent", At: midnight}, testTimer{ID: "skipped", At: midnight}, testTimer{ID: "cancelled", At: midnight},
			testTimer{ID: "recurring", Cron: "@hourly"})
		sleepUntil(30 * time.Minute)
		q.requireCancel("cancelled", false)
		sleepUntil(150 * time.Minute)
		q.requireCalls("", 5)
		q.requireFireMinutes("recurring", 60, 120)
		q.requireState("recurring", timer.Pending)
		if ids := q.listIDs(timer.Query{Failed: true}); !slices.Equal(ids, []string{"permanent", "recurring"}) || !slices.Equal(ids, q.listIDs(timer.Query{})) {
			t.Errorf("the failed timers are %q", ids)
		}
		if messages := q.listLedgerMessages(); len(messages) != 4 || messages[3] != `skipped timer "skipped": paid` {
			t.Errorf("the ledger has %q", messages)
		}
	})
}

func TestOldestFailedTimersAreEvicted(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, q *testQueue) {
		q.start(testConfig{Shards: 1, MaxFailed: 3, Handler: func(context.Context, testEvent) error { return errDeclined }})
		for i := range 10 {
			q.set(testTimer{ID: fmt.Sprint(i), At: midnight.Add(time.Minute + time.Duration(i)*time.Millisecond)})
		}
		sleepUntil(2 * time.Minute)
		if ids, stats := q.listIDs(timer.Query{}), q.Must(q.client.GetStats(q.Ctx)); !slices.Equal(ids, []string{"7", "8", "9"}) || stats.Failed != 3 {
			t.Errorf("the timers are %q, with %+v", ids, stats)
		}
	})
}

func TestUndecodableTimerFailsAlone(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, q *testQueue) {
		numbers := q.Must(timer.NewClient[int](q.Etcd, q.Namespace, queueName))
		q.RequireNoError(numbers.Set(q.Ctx, timer.Timer[int]{ID: "number", At: midnight, Payload: 7}))
		q.PutKey(timerstore.Keys("timers/orders/").GetTimerKey("damaged"), "{")
		q.set(testTimer{ID: "text", At: midnight})
		q.start(testConfig{Retry: shardjob.Retry{Max: 5, Delay: time.Hour}})
		sleepUntil(time.Minute)
		q.requireCalls("", 1)
		if info := q.Must(numbers.Get(q.Ctx, "number")); info.State != timer.Failed || info.Payload != 7 || !strings.Contains(info.Failure.Message, "does not decode") {
			t.Errorf("the timer is %+v", info)
		}
		var failedIDs []string
		for info, err := range q.client.List(q.Ctx, timer.Query{}) {
			if err != nil {
				failedIDs = append(failedIDs, info.ID)
			}
		}
		if slices.Sort(failedIDs); !slices.Equal(failedIDs, []string{"damaged", "number"}) {
			t.Errorf("List returned errors for %q", failedIDs)
		}
	})
}

func TestCrashRecoversRunThatWasReplacedOrCancelled(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, q *testQueue) {
		first := q.start(testConfig{Handler: func(ctx context.Context, _ testEvent) error { return sleep(ctx, time.Hour) }})
		at := midnight.Add(time.Minute)
		q.set(testTimer{ID: "replaced", At: at, Payload: "old"}, testTimer{ID: "cancelled", At: at, Payload: "old"}, testTimer{ID: "unchanged", At: at, Payload: "old"})
		sleepUntil(2 * time.Minute)
		q.requireState("unchanged", timer.Running)
		q.requireCancel("cancelled", false)
		if q.Must(q.client.Replace(q.Ctx, testTimer{ID: "replaced", At: midnight, Payload: "new"})) {
			t.Error("Replace of a running timer returned true")
		}
		sleepUntil(3 * time.Minute)
		q.requireCalls("", 3)
		first.Crash()
		q.start(testConfig{})
		sleepUntil(10 * time.Minute)
		q.requireCalls("", 7)
		for _, id := range []string{"replaced", "cancelled", "unchanged"} {
			if calls := q.getCalls(id); !calls[1].Recovered || calls[1].RunID != calls[0].RunID || calls[1].Payload != "old" || calls[1].Attempt != 1 {
				t.Errorf("the calls are %+v", calls)
			}
		}
		if c := q.getCalls("replaced")[2]; c.Payload != "new" || c.Recovered {
			t.Errorf("the new version's call is %+v", c)
		}
		q.waitUntilEmpty()
	})
}

func TestHandlerSetsItsOwnTimer(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, q *testQueue) {
		q.start(testConfig{Handler: func(ctx context.Context, event testEvent) error {
			if len(event.Payload) == 3 {
				return nil
			}
			return q.client.Set(ctx, testTimer{ID: event.ID, At: event.FireTime.Add(time.Minute), Payload: event.Payload + "x"})
		}})
		q.set(testTimer{ID: "reminder", At: midnight.Add(time.Minute)})
		sleepUntil(10 * time.Minute)
		q.requireFireMinutes("reminder", 1, 2, 3, 4)
		q.waitUntilEmpty()
	})
}

func TestPauseOfTimerAndQueue(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, q *testQueue) {
		q.start(testConfig{})
		q.set(testTimer{ID: "recurring", Cron: "*/10 * * * *"}, testTimer{ID: "one-off", At: midnight.Add(20 * time.Minute)})
		sleepUntil(15 * time.Minute)
		q.RequireNoError(errors.Join(q.client.Pause(q.Ctx, "recurring"), q.client.Pause(q.Ctx, "one-off")))
		sleepUntil(35 * time.Minute)
		q.requireCalls("", 1)
		q.RequireNoError(errors.Join(q.client.Resume(q.Ctx, "recurring"), q.client.Resume(q.Ctx, "one-off")))
		sleepUntil(45 * time.Minute)
		q.PutConfig(queueName, "paused", "true")
		q.set(testTimer{ID: "cancelled", At: midnight.Add(50 * time.Minute)})
		sleepUntil(65 * time.Minute)
		q.requireCalls("", 3)
		q.requireCancel("cancelled", true)
		q.PutConfig(queueName, "paused", "false")
		sleepUntil(75 * time.Minute)
		q.requireFireMinutes("recurring", 10, 40, 60, 70)
		q.requireFireMinutes("one-off", 20)
	})
}

func TestDrainHandsOverBacklogAndInterruptedRun(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, q *testQueue) {
		first := q.startInstance(shardjob.Config{DrainTimeout: 20 * time.Second}, testConfig{Shards: 1, Concurrency: 2, Handler: func(ctx context.Context, event testEvent) error {
			return sleep(ctx, map[string]time.Duration{"long": time.Hour, "short": 20 * time.Second}[event.ID])
		}})
		at := midnight.Add(time.Minute)
		q.set(testTimer{ID: "long", At: at}, testTimer{ID: "short", At: at}, testTimer{ID: "queued", At: at.Add(time.Second)})
		sleepUntil(70 * time.Second)
		q.requireState("queued", timer.Running)
		q.RequireNoError(first.Stop())
		q.start(testConfig{Shards: 1})
		q.waitUntilEmpty()
		q.requireCalls("short", 1)
		if !q.requireCalls("long", 2)[1].Recovered || q.requireCalls("queued", 1)[0].Recovered {
			t.Errorf("only the interrupted run must be recovered: %+v", q.getCalls(""))
		}
	})
}

func TestMiddlewareAndMetricsSeeEachAttempt(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, q *testQueue) {
		var wrappedCount atomic.Int64
		middleware := func(next shardjob.Handler) shardjob.Handler {
			return func(ctx context.Context, s *shardjob.Shard) error {
				if wrappedCount.Add(1); s.Job != queueName || s.ItemParameter != "order" {
					t.Errorf("the middleware got item %d of job %q with the parameter %q", s.Item, s.Job, s.ItemParameter)
				}
				return next(ctx, s)
			}
		}
		registry := prometheus.NewPedanticRegistry()
		instance := q.startInstance(shardjob.Config{InstanceID: "a", Middleware: []shardjob.Middleware{middleware}, Registerer: registry},
			testConfig{Retry: shardjob.Retry{Max: 1}, Handler: func(context.Context, testEvent) error { return errDeclined }})
		q.set(testTimer{ID: "order", At: midnight}, testTimer{ID: "later", At: midnight.Add(time.Hour)})
		sleepUntil(time.Minute)
		if count := wrappedCount.Load(); count != 2 {
			t.Errorf("the middleware has %d calls, expected 2", count)
		}
		if expected := "job=orders timer=order fire=2000-01-01T00:00:00.000Z attempt=2"; !strings.Contains(q.Log.String(), expected) {
			t.Errorf("the log lacks %q", expected)
		}
		values := map[string]float64{}
		for _, family := range q.Must(registry.Gather()) {
			for _, metric := range family.Metric {
				for _, label := range metric.Label {
					values[family.GetName()+" "+label.GetValue()] = metric.GetGauge().GetValue() + metric.GetCounter().GetValue() + float64(metric.GetHistogram().GetSampleCount())
				}
			}
		}
		for series, expected := range map[string]float64{
			"shardjob_timers held": 2, "shardjob_timers failed": 1, "shardjob_timer_attempts_total failed": 2, "shardjob_timer_start_lag_seconds orders": 1,
		} {
			if values[series] != expected {
				t.Errorf("%s is %v, expected %v", series, values[series], expected)
			}
		}
		q.RequireNoError(instance.Stop())
		if count := len(q.Must(registry.Gather())); count != 0 {
			t.Errorf("%d metrics outlive Run", count)
		}
	})
}

func TestLargeQueueIsListedInPagesAndSampled(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, q *testQueue) {
		// The timers are in two partitions, so each has many pages and the first fills the sample.
		var timers []testTimer
		for i := 0; len(timers) < 10_100; i++ {
			if id := strconv.Itoa(i); timerstore.FindPartition(id) == len(timers)/10_000 {
				timers = append(timers, testTimer{ID: id, At: midnight})
			}
		}
		q.set(timers...)
		sleepUntil(time.Minute)
		if stats := q.Must(q.client.GetStats(q.Ctx)); stats != (timer.Stats{Total: 10_100, Pending: 10_100, Overdue: 10_100, IsEstimate: true}) {
			t.Errorf("GetStats returned %+v", stats)
		}
		expected := slices.DeleteFunc(timers, func(stored testTimer) bool { return !strings.HasPrefix(stored.ID, "1") })
		if ids := slices.Compact(q.listIDs(timer.Query{Prefix: "1"})); len(ids) != len(expected) || len(ids) < 1000 {
			t.Errorf("List returned %d ids, expected %d", len(ids), len(expected))
		}
	})
}

func TestHurryAndStopCancelHandlers(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, q *testQueue) {
		causes := make(chan error, 1)
		instance := q.startInstance(shardjob.Config{DrainTimeout: time.Hour}, testConfig{Handler: func(ctx context.Context, _ testEvent) error {
			causes <- sleep(ctx, time.Hour)
			return ctx.Err()
		}})
		q.set(testTimer{ID: "long", At: midnight})
		sleepUntil(time.Minute)
		q.Must(q.Admin.Stop(q.Ctx, queueName, admin.StopOptions{}))
		requireErrorIs(t, <-causes, shardjob.ErrStopped)
		sleepUntil(2 * time.Minute)
		time.AfterFunc(time.Second, instance.Hurry)
		q.RequireNoError(instance.Stop())
		requireErrorIs(t, <-causes, shardjob.ErrDrained)
		if c := q.requireCalls("long", 2)[1]; !c.Recovered || c.Attempt != 1 {
			t.Errorf("the call after the stop is %+v", c)
		}
		q.requireState("long", timer.Running)
	})
}

func TestCompletedWatermarkNeverPassesRunningFire(t *testing.T) {
	// After 500 ms the slow run is written to its record, and the fast one's result can be stored.
	for crashDelay, expectedFastCount := range map[time.Duration]int{200 * time.Millisecond: 2, time.Second: 1} {
		t.Run(crashDelay.String(), func(t *testing.T) {
			runOnFakeClock(t, func(t *testing.T, q *testQueue) {
				slowID, fastID := getScheduleID(0), getScheduleID(2)
				q.set(testTimer{ID: slowID, Cron: "*/10 * * * *"}, testTimer{ID: fastID, Cron: "*/10 * * * *"})
				first := q.start(testConfig{Handler: func(ctx context.Context, event testEvent) error {
					if event.ID == slowID {
						return sleep(ctx, time.Hour)
					}
					return nil
				}})
				sleepUntil(10*time.Minute + crashDelay)
				first.Crash()
				sleepUntil(15 * time.Minute)
				q.start(testConfig{Misfire: shardjob.MisfireSkip, MisfireGrace: time.Second})
				sleepUntil(16 * time.Minute)
				q.requireCalls(fastID, expectedFastCount)
				if calls := q.requireCalls(slowID, 2); !calls[1].Recovered || calls[1].RunID != calls[0].RunID {
					t.Errorf("the calls are %+v", calls)
				}
			})
		})
	}
}

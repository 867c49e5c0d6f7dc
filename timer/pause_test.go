package timer_test

import (
	"context"
	"slices"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/timer"
)

func TestOneOffTimerThatIsDueInAQueuePauseFollowsTheMisfirePolicy(t *testing.T) {
	for policy, isSkipped := range map[shardjob.Misfire]bool{shardjob.MisfireRunOnce: false, shardjob.MisfireRunAll: false, shardjob.MisfireSkip: true} {
		t.Run(string(policy), func(t *testing.T) {
			runOnFakeClock(t, func(t *testing.T, q *testQueue) {
				config := testConfig{Misfire: policy, MisfireGrace: 90 * time.Second, Retry: shardjob.Retry{Max: 1, Delay: time.Minute}}
				config.Handler = func(_ context.Context, event testEvent) error {
					if event.ID == "retried" && event.Attempt == 1 {
						return errDeclined
					}
					return nil
				}
				first := q.start(config)
				q.set(testTimer{ID: "retried", At: midnight}, testTimer{ID: "late", At: midnight.Add(time.Minute)})
				sleepUntil(30 * time.Second)
				q.PutConfig(queueName, "paused", "true")
				q.set(testTimer{ID: "within-grace", At: midnight.Add(4 * time.Minute)})
				sleepUntil(2 * time.Minute)
				q.RequireNoError(first.Stop())
				q.start(config)
				sleepUntil(5 * time.Minute)
				q.requireCalls("", 1)
				if stats := q.Must(q.client.GetStats(q.Ctx)); stats != (timer.Stats{Total: 3, Pending: 3, Overdue: 3}) {
					t.Errorf("during the pause, GetStats returned %+v", stats)
				}

				q.PutConfig(queueName, "paused", "false")
				q.waitUntilEmpty()
				q.requireFireMinutes("retried", 0, 0)
				q.requireFireMinutes("within-grace", 4)
				expectedMinutes, expectedLedger := []int{1}, []string(nil)
				if isSkipped {
					expectedMinutes, expectedLedger = nil, []string{`skipped timer "late": skipped 1 fire`}
				}
				q.requireFireMinutes("late", expectedMinutes...)
				if messages := q.listLedgerMessages(); !slices.Equal(messages, expectedLedger) {
					t.Errorf("the ledger has %q, expected %q", messages, expectedLedger)
				}
				if calls := q.getCalls(""); slices.ContainsFunc(calls, func(c call) bool { return c.Recovered }) {
					t.Errorf("a pause must not set Recovered: %+v", calls)
				}
			})
		})
	}
}

func TestResumeOfATimerRecordsTheFiresThatItSkips(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, q *testQueue) {
		q.set(testTimer{ID: "report", Cron: "* * * * *"})
		sleepUntil(90 * time.Second) // the first fire is due before the pause, and no instance is live
		q.RequireNoError(q.client.Pause(q.Ctx, "report"))
		q.start(testConfig{})
		sleepUntil(210 * time.Second)
		q.RequireNoError(q.client.Resume(q.Ctx, "report"))
		sleepUntil(270 * time.Second)
		q.requireFireMinutes("report", 4)
		if messages, expected := q.listLedgerMessages(), `skipped timer "report": skipped 3 fires, through 2000-01-01T00:03:00Z`; !slices.Equal(messages, []string{expected}) {
			t.Errorf("the ledger has %q, expected %q", messages, expected)
		}
	})
}

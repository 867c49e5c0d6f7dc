package timer_test

import (
	"context"
	"database/sql"
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/alert"
	"github.com/shardjob/shardjob/history"
	"github.com/shardjob/shardjob/timer"
)

// startAlerts runs a route of kinds, or of all. listAlerts returns the kind and the message of each alert so far.
func (q *testQueue) startAlerts(kinds ...alert.Kind) (listAlerts func() []string) {
	var mu sync.Mutex
	var received []string
	route := alert.Route{Name: "oncall", On: kinds, Repeat: time.Second, To: alert.ReceiverFunc(func(_ context.Context, alerts []alert.Alert) error {
		mu.Lock()
		defer mu.Unlock()
		for _, a := range alerts {
			received = append(received, fmt.Sprintf("%s %s", a.Kind, a.Message))
		}
		return nil
	})}
	q.RunInBackground(func(ctx context.Context) error {
		return alert.Run(ctx, q.Admin, alert.Config{Routes: []alert.Route{route}, Logger: q.Log.Logger})
	})
	q.WaitForFollower("alert-oncall")
	return func() []string {
		mu.Lock()
		defer mu.Unlock()
		return slices.Clone(received)
	}
}

func TestEachFailedFireRaisesOneAlertAndHasOneHistoryRow(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, q *testQueue) {
		db := q.Must(sql.Open("sqlite", filepath.Join(t.TempDir(), "history.db")))
		db.SetMaxOpenConns(1)
		t.Cleanup(func() { db.Close() })
		q.RunInBackground(func(ctx context.Context) error {
			return history.Run(ctx, q.Admin, history.Config{DB: db, Dialect: history.SQLite, Logger: q.Log.Logger})
		})
		q.start(testConfig{Timeout: time.Second, Retry: shardjob.Retry{Max: 1}, Handler: func(ctx context.Context, event testEvent) error {
			if event.ID == "slow" {
				return sleep(ctx, time.Hour)
			}
			return map[string]error{"recurring": errDeclined, "overdue": errDeclined}[event.ID]
		}})
		listAlerts := q.startAlerts(alert.Failure, alert.Timeout)
		// The fires of a recurring timer share a request id, and the overdue timer's fire time precedes the job.
		q.set(testTimer{ID: "recurring", Cron: "1,2 0 * * *"}, testTimer{ID: "slow", At: midnight.Add(3 * time.Minute)},
			testTimer{ID: "healthy", At: midnight.Add(4 * time.Minute)})
		sleepUntil(150 * time.Second)
		q.PutConfig(queueName, "shards", "3")
		sleepUntil(5 * time.Minute)
		q.set(testTimer{ID: "overdue", At: midnight.AddDate(-1, 0, 0)})
		sleepUntil(15 * time.Minute)

		expected := []string{
			`failure .*timer "recurring": card declined`, `failure .*timer "recurring": card declined`,
			`timeout .*timer "slow": the attempt timed out.*`, `failure .*timer "overdue": card declined`,
		}
		if alerts := strings.Join(listAlerts(), "\n"); !regexp.MustCompile("^" + strings.Join(expected, "\n") + "$").MatchString(alerts) {
			t.Errorf("the alerts are %q, expected the patterns %q", alerts, expected)
		}
		for _, c := range q.requireCalls("", 9) {
			var rowCount int
			q.RequireNoError(db.QueryRow("SELECT count(*) FROM shardjob_runs WHERE run_id = ? AND attempts = 2 AND state IN ('failed', 'timed_out')", c.RunID).Scan(&rowCount))
			if rowCount != 1 && c.ID != "healthy" {
				t.Errorf("the history has %d failures of run %q of timer %q, expected 1", rowCount, c.RunID, c.ID)
			}
		}
	})
}

func TestFailedTimerRaisesNoRecoveryWhileItIsFailed(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, q *testQueue) {
		q.start(testConfig{Handler: func(context.Context, testEvent) error { return errDeclined }})
		listAlerts := q.startAlerts()
		q.set(testTimer{ID: "payout", At: midnight.Add(2 * time.Minute)})
		sleepUntil(15 * time.Minute)
		q.requireState("payout", timer.Failed)
		if alerts := listAlerts(); len(alerts) != 1 {
			t.Errorf("the alerts are %q, expected only the failure", alerts)
		}
	})
}

func TestAlertOfASkippedTimerNamesIt(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, q *testQueue) {
		q.start(testConfig{Misfire: shardjob.MisfireSkip})
		listAlerts := q.startAlerts()
		q.set(testTimer{ID: "order-42", At: midnight.Add(-time.Hour)})
		sleepUntil(time.Minute)
		if alerts := listAlerts(); len(alerts) != 1 || !strings.Contains(alerts[0], "order-42") {
			t.Errorf("the alerts are %q, expected one with the timer's id", alerts)
		}
	})
}

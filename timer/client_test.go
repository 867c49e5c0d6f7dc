package timer_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	_ "modernc.org/sqlite"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/alert"
	"github.com/shardjob/shardjob/history"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/internal/timerstore"
	"github.com/shardjob/shardjob/timer"
)

func newRealQueue(t *testing.T) *testQueue {
	t.Parallel()
	return newTestQueue(cluster.New(t))
}

func requireErrorIs(t *testing.T, err, expected error) {
	t.Helper()
	if !errors.Is(err, expected) {
		t.Fatalf("the error is %v, expected %v", err, expected)
	}
}

func TestClientWorksWithoutInstance(t *testing.T) {
	q := newRealQueue(t)
	const unusualID = "对账/claimed \x00"
	future := time.Now().Add(time.Hour).Truncate(time.Second).UTC()
	q.RequireNoError(q.client.Create(q.Ctx, testTimer{ID: unusualID, At: future.Add(time.Nanosecond), Payload: "<first>"}))
	requireErrorIs(t, q.client.Create(q.Ctx, testTimer{ID: unusualID, At: future}), timer.ErrExists)
	if info := q.requireState(unusualID, timer.Pending); info.Payload != "<first>" || !info.Next.Equal(future.Add(time.Millisecond)) {
		t.Errorf("Get returned %+v, expected the first payload and a time that is rounded up", info)
	}
	if !q.Must(q.client.Replace(q.Ctx, testTimer{ID: unusualID, Cron: "0 9 * * MON", TimeZone: "Europe/Berlin"})) {
		t.Error("Replace of a pending timer returned false")
	}
	q.set(testTimer{ID: "a-1", At: future}, testTimer{ID: "a-2", At: future}, testTimer{ID: "a-2", At: time.Unix(0, 0), Payload: "last"})
	if info := q.requireState("a-2", timer.Pending); info.Payload != "last" {
		t.Errorf("the payload of a duplicate id is %q, expected the batch's last", info.Payload)
	}
	q.RequireNoError(q.client.Pause(q.Ctx, "a-1"))
	q.set(testTimer{ID: "a-1", At: future.Add(time.Hour)})
	q.requireState("a-1", timer.Paused)
	if ids := q.listIDs(timer.Query{Prefix: "a-"}); !slices.Equal(ids, []string{"a-1", "a-2"}) {
		t.Errorf("List returned %q", ids)
	}
	if stats := q.Must(q.client.GetStats(q.Ctx)); stats != (timer.Stats{Total: 3, Pending: 2, Overdue: 1}) {
		t.Errorf("GetStats returned %+v", stats)
	}
	requireErrorIs(t, q.client.Rerun(q.Ctx, "a-1"), timer.ErrNotFailed)
	q.requireCancel("a-1", true)
	q.requireCancel("a-1", false)
	q.requireCancel(unusualID, true)
	_, err := q.client.Get(q.Ctx, "a-1")
	requireErrorIs(t, err, timer.ErrNotFound)
	requireErrorIs(t, q.client.Pause(q.Ctx, "a-1"), timer.ErrNotFound)

	q.start(testConfig{})
	q.waitUntilEmpty()
	if c := q.requireCalls("", 1)[0]; c.ID != "a-2" || c.Payload != "last" || c.Attempt != 1 || c.Recovered {
		t.Errorf("the call is %+v", c)
	}
}

func TestInvalidTimerRefusesWholeBatch(t *testing.T) {
	q := newRealQueue(t)
	now := time.Now()
	for expectedText, invalid := range map[string]testTimer{
		"ID has 0 bytes":   {At: now},
		"ID has 257 bytes": {ID: strings.Repeat("x", 257), At: now},
		"valid UTF-8":      {ID: "\xff", At: now},
		"limit is 65536":   {ID: "x", At: now, Payload: strings.Repeat("x", timer.MaxPayload)},
		"one of At":        {ID: "x"},
		"exactly one":      {ID: "x", At: now, Cron: "@daily"},
		"only to Cron":     {ID: "x", At: now, TimeZone: "UTC"},
		"year 9999":        {ID: "x", At: now.AddDate(10_000, 0, 0)},
		`Cron "61 * * *`:   {ID: "x", Cron: "61 * * * *"},
		`"Berlin"`:         {ID: "x", Cron: "@daily", TimeZone: "Berlin"},
		"no future fire":   {ID: "x", Cron: "@daily", End: now.Add(-time.Hour)},
	} {
		err := q.client.SetBatch(q.Ctx, []testTimer{{ID: "valid", At: now}, invalid})
		if !errors.Is(err, timer.ErrInvalid) || !strings.Contains(err.Error(), expectedText) || !strings.Contains(err.Error(), "index 1") {
			t.Errorf("the error is %v, expected ErrInvalid with %q", err, expectedText)
		}
	}
	if count := q.CountKeys("timers/"); count != 0 {
		t.Errorf("refused batches wrote %d keys", count)
	}
}

func TestValidateNamesEachInvalidField(t *testing.T) {
	err := testConfig{Name: "a b", Shards: 65, Concurrency: -1, MaxFailed: -1, Misfire: "never", Retry: shardjob.Retry{Max: -1}}.Validate()
	for _, field := range []string{"Name", "Handler", "Shards", "Concurrency", "MaxFailed", "Misfire", "Retry"} {
		if err == nil || !strings.Contains(err.Error(), field) {
			t.Errorf("the error %v does not name %s", err, field)
		}
	}
}

func TestCancelRacesWithFireOnRealEtcd(t *testing.T) {
	q := newRealQueue(t)
	q.startInstance(shardjob.Config{InstanceID: "a"}, testConfig{})
	q.startInstance(shardjob.Config{InstanceID: "b"}, testConfig{})
	q.WaitForHolders(queueName, "a", "b")
	results := make([]bool, 300)
	var callers sync.WaitGroup
	for i := range results {
		callers.Go(func() {
			id, at := fmt.Sprint(i), time.Now().Add(100*time.Millisecond)
			err := q.client.Set(q.Ctx, testTimer{ID: id, At: at})
			if time.Sleep(time.Until(at) + time.Duration(i-150)*100*time.Microsecond); err == nil {
				results[i], err = q.client.Cancel(q.Ctx, id)
			}
			if err != nil {
				t.Error(err)
			}
		})
	}
	callers.Wait()
	q.waitUntilEmpty()
	for i, cancelled := range results {
		if count := len(q.getCalls(fmt.Sprint(i))); cancelled && count != 0 || !cancelled && count != 1 {
			t.Errorf("timer %d has %d calls, and Cancel returned %v", i, count, cancelled)
		}
	}
}

func TestFailureReachesAlertsAndHistory(t *testing.T) {
	q := newRealQueue(t)
	db := q.Must(sql.Open("sqlite", filepath.Join(t.TempDir(), "history.db")+"?_pragma=busy_timeout(30000)"))
	t.Cleanup(func() { db.Close() })
	var received atomic.Pointer[alert.Alert]
	route := alert.Route{Name: "oncall", On: []alert.Kind{alert.Failure}, To: alert.ReceiverFunc(func(_ context.Context, alerts []alert.Alert) error {
		received.Store(&alerts[0])
		return nil
	})}
	q.RunInBackground(func(ctx context.Context) error {
		return alert.Run(ctx, q.Admin, alert.Config{Routes: []alert.Route{route}, Logger: q.Log.Logger})
	})
	q.RunInBackground(func(ctx context.Context) error {
		return history.Run(ctx, q.Admin, history.Config{DB: db, Dialect: history.SQLite, Logger: q.Log.Logger})
	})
	testbed.WaitUntil(t, "both followers have a position", func() bool { return q.CountKeys("followers/") == 2 })
	q.start(testConfig{Handler: func(context.Context, testEvent) error { return errors.New("card declined") }})
	q.set(testTimer{ID: "order-42", At: time.Now()})

	const expectedMessage = `timer "order-42": card declined`
	var runID, message string
	testbed.WaitUntilNoError(t, "the history has the failure", func() error {
		return db.QueryRow("SELECT run_id, message FROM shardjob_runs WHERE state = 'failed'").Scan(&runID, &message)
	})
	if expectedID := q.requireCalls("", 1)[0].RunID; runID != expectedID || message != expectedMessage {
		t.Errorf("the history has run %q with %q, expected run %q", runID, message, expectedID)
	}
	testbed.WaitUntil(t, "the alert is sent", func() bool { return received.Load() != nil })
	if a := received.Load(); a.Job != queueName || !strings.HasSuffix(a.Message, expectedMessage) {
		t.Errorf("the alert is %+v", a)
	}
	if job := q.Must(q.Admin.Status(q.Ctx, queueName)); job.Name != queueName {
		t.Errorf("the status is %+v", job)
	}
}

func TestDeletingJobDeletesTimers(t *testing.T) {
	q := newRealQueue(t)
	causes := make(chan error, 1)
	instance := q.start(testConfig{Handler: func(ctx context.Context, _ testEvent) error {
		<-ctx.Done()
		causes <- context.Cause(ctx)
		return ctx.Err()
	}})
	q.set(testTimer{ID: "running", At: time.Now()}, testTimer{ID: "pending", Cron: "@yearly", Start: time.Now().Add(time.Hour)})
	testbed.WaitUntil(t, "the handler has started", func() bool { return len(q.getCalls("")) > 0 })
	q.RequireNoError(q.Admin.Delete(q.Ctx, queueName))
	requireErrorIs(t, <-causes, shardjob.ErrStopped)
	if count := q.CountKeys("timers/"); count != 0 {
		t.Errorf("%d keys remain", count)
	}
	q.RequireNoError(instance.Stop()) // a leader would complete the deletion
	q.PutConfig(queueName, "deleted", "true")
	requireErrorIs(t, q.client.Set(q.Ctx, testTimer{ID: "late", At: time.Now()}), timer.ErrQueueDeleted)
}

func TestEqualSetWritesNothing(t *testing.T) {
	q := newRealQueue(t)
	client := q.Must(timer.NewClient[*string](q.Etcd, q.Namespace, queueName))
	for i, payload := range []*string{nil, new("<对账>\u2028")} {
		schedule := timer.Timer[*string]{ID: fmt.Sprint(i), Cron: "@daily", Payload: payload}
		q.RequireNoError(errors.Join(client.Set(q.Ctx, schedule), client.Set(q.Ctx, schedule)))
		if kv := q.GetKeys(timerstore.Keys("timers/orders/").GetTimerKey(schedule.ID)).Kvs[0]; kv.Version != 1 {
			t.Errorf("the record %s was written %d times", kv.Value, kv.Version)
		}
	}
}

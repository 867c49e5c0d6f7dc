package task_test

import (
	"database/sql"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/task"
	"github.com/shardjob/shardjob/task/httptask"
	"github.com/shardjob/shardjob/task/internal/tasktest"
	"github.com/shardjob/shardjob/task/shell"
	"github.com/shardjob/shardjob/task/sqltask"
)

func TestEveryTaskTypeReceivesDatesAndAddedFacts(t *testing.T) {
	t.Parallel()
	ctx := task.WithRunID(task.WithFacts(t.Context(), map[string]string{"task": `{"id": "a'b"}`}), "run-7")
	runTask := func(config task.Task) string {
		s := &shardjob.Shard{
			Job: "job", Count: 1, FireTime: time.Date(2027, 3, 31, 23, 0, 0, 0, time.UTC), TimeZone: "Europe/Berlin",
			Dates: map[string]shardjob.Date{"last_day": {Offset: "yesterday", Format: "yyyy/MM/dd HH"}},
		}
		if err := config.Handler()(ctx, s); err != nil {
			t.Fatalf("%T: %v", config, err)
		}
		return string(s.Output())
	}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		for _, name := range []string{"Shardjob-Date-Last-Day", "Shardjob-Fire-Date", "Shardjob-Time-Zone", "Idempotency-Key"} {
			fmt.Fprint(w, r.Header.Get(name), "|")
		}
		body, _ := io.ReadAll(r.Body)
		fmt.Fprint(w, r.Header.Get("Shardjob-Task"), string(body))
	}))
	defer server.Close()
	got := map[string]string{
		"shell": runTask(shell.Config{Script: `"$SHARDJOB_CTL" output "$SHARDJOB_DATE_LAST_DAY|$SHARDJOB_FIRE_DATE|$SHARDJOB_TIME_ZONE|$SHARDJOB_RUN_ID|$SHARDJOB_TASK"`}),
		"http":  runTask(httptask.Config{URL: server.URL, BodyFrom: "task", Output: true}),
	}
	path := filepath.Join(t.TempDir(), "facts.db")
	runTask(sqltask.Config{
		Driver: "sqlite", File: path, Query: "CREATE TABLE facts AS SELECT concat_ws('|', ?, ?, ?, ?, ?) AS text",
		Args: []string{"date_last_day", "fire_date", "time_zone", "run_id", "task"},
	})
	db, err := sql.Open("sqlite", path)
	if err != nil {
		t.Fatal(err)
	}
	defer db.Close()
	var row string
	if err := db.QueryRow("SELECT text FROM facts").Scan(&row); err != nil {
		t.Fatal(err)
	}
	got["sql"] = row
	for taskType, text := range got {
		if want := `2027/03/31 00|2027-04-01|Europe/Berlin|run-7|{"id": "a'b"}`; text != want {
			t.Errorf("the %s task got %q, want %q", taskType, text, want)
		}
	}
}

func TestATaskThatNamesAnUndefinedDateIsRefused(t *testing.T) {
	t.Parallel()
	server := httptest.NewServer(http.NotFoundHandler())
	defer server.Close()
	dates := map[string]shardjob.Date{"day": {}}
	for _, config := range []task.Task{
		sqltask.Config{Driver: "sqlite", File: filepath.Join(t.TempDir(), "unused.db"), Query: "SELECT ?, ?", Args: []string{"date_day", "date_dya"}},
		httptask.Config{URL: server.URL, BodyFrom: "date_dya"},
	} {
		tasktest.AssertError(t, task.CheckDates(config, dates), `do not define "dya"`)
		tasktest.AssertError(t, config.Handler()(t.Context(), &shardjob.Shard{Dates: dates}), "date_dya")
	}
}

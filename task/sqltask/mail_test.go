package sqltask_test

import (
	"database/sql"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/task/internal/tasktest"
	"github.com/shardjob/shardjob/task/sqltask"
)

func TestCommittedStatementsAreNotRepeatedForMail(t *testing.T) {
	t.Parallel()
	dsn := testbed.StartPostgres(t)
	db, err := sql.Open("pgx", dsn)
	if err == nil {
		t.Cleanup(func() { db.Close() })
		_, err = db.Exec("CREATE TABLE payouts (job text)")
	}
	if err != nil {
		t.Fatal(err)
	}
	var deferred atomic.Bool
	blocked, testDone := make(chan struct{}, 10), t.Context().Done()
	server := testbed.StartSMTPMock(t, func(line string) string {
		switch {
		case strings.Contains(line, "rejected@"):
			return "550 no such user"
		case strings.Contains(line, "deferred@") && !deferred.Swap(true):
			return "451 try again later"
		case strings.Contains(line, "drained@"):
			blocked <- struct{}{}
			fallthrough
		case strings.Contains(line, "timeout@"):
			<-testDone
		}
		return ""
	})
	for name, want := range map[string]struct {
		state     admin.State
		message   string
		mailCount int
	}{
		"rejected": {admin.Failed, "rejected@example.com", 1},
		"deferred": {admin.Succeeded, "", 1},
		"timeout":  {admin.TimedOut, "committed", 0},
		"drained":  {admin.Failed, "committed", 0},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			accepted := name + "-other@example.com"
			config := sqltask.Config{
				Driver: "postgres", DSN: tasktest.NewSecret(t, dsn), Query: "INSERT INTO payouts VALUES ($1) RETURNING job", Args: []string{"job"},
				Mail: &sqltask.Mail{
					SMTP: sqltask.SMTP{Host: server.Host, Port: server.Port, TLS: "none", From: "jobs@example.com"},
					To:   []string{name + "@example.com", accepted},
				},
			}
			job := shardjob.Job{Name: name, Retry: shardjob.Retry{Max: 1, Delay: time.Millisecond}, Handler: config.Handler()}
			if name == "timeout" {
				job.Timeout = 5 * time.Second
			}
			c := cluster.New(t)
			instanceConfig := shardjob.Config{LeaseTTL: time.Minute, DrainTimeout: time.Millisecond, Logger: testbed.NewLog(t).Logger}
			instance := c.Start(instanceConfig, job)
			if _, err := c.Admin.Trigger(t.Context(), name, admin.TriggerOptions{}); err != nil {
				t.Fatal(err)
			}
			if name == "drained" {
				<-blocked
				if err := instance.Stop(); err != nil {
					t.Fatal(err)
				}
				c.Start(instanceConfig, job)
			}
			var run admin.Run
			var rowCount int
			testbed.WaitUntil(t, "the run's result", func() bool {
				runs, err := c.Admin.Runs(t.Context(), name, admin.Query{})
				if err != nil || len(runs) == 0 {
					return false
				}
				run = runs[0]
				return db.QueryRow("SELECT count(*) FROM payouts WHERE job = $1", name).Scan(&rowCount) == nil && (rowCount > 1 || !run.Ended.IsZero())
			})
			if mailCount := len(server.Messages(accepted)); rowCount != 1 || mailCount != want.mailCount || run.State != want.state || !strings.Contains(run.Message, want.message) {
				t.Errorf("got %d rows, %d mails and the result %s %q, want 1 row and %+v", rowCount, mailCount, run.State, run.Message, want)
			}
		})
	}
}

func TestMailKeepsTheCheckpointOfACallingHandler(t *testing.T) {
	t.Parallel()
	server := testbed.StartSMTPMock(t, func(string) string { return "" })
	config := sqltask.Config{Driver: "sqlite", File: filepath.Join(t.TempDir(), "report.db"), Query: "SELECT 1", Mail: &sqltask.Mail{
		SMTP: sqltask.SMTP{Host: server.Host, Port: server.Port, TLS: "none", From: "jobs@example.com"}, To: []string{"ops@example.com"},
	}}
	for _, expected := range [][]byte{nil, []byte("offset 42")} {
		shard := tasktest.NewShard()
		if err := shard.SaveCheckpoint(t.Context(), expected); err != nil {
			t.Fatal(err)
		}
		if _, err := tasktest.Run(t, config, shard); err != nil || string(shard.Checkpoint()) != string(expected) {
			t.Errorf("got the checkpoint %q and %v, expected %q", shard.Checkpoint(), err, expected)
		}
	}
}

package history_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	_ "github.com/go-sql-driver/mysql"
	_ "github.com/jackc/pgx/v5/stdlib"
	_ "modernc.org/sqlite"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/history"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

const specialCharacters = "对账 😀 '); DROP TABLE shardjob_runs; -- \\ \x00"

// testCluster is a namespace and a database.
type testCluster struct {
	*cluster.Cluster
	db          *sql.DB // for the test's queries
	config      history.Config
	startOutage func() (end func())
	invoice     shardjob.Job
}

func newTestCluster(t *testing.T, dialect history.Dialect) *testCluster {
	t.Parallel()
	c := &testCluster{Cluster: cluster.New(t)}
	c.config = history.Config{Dialect: dialect, LeaseTTL: 4 * time.Second, Logger: c.Log.Logger}
	c.invoice = shardjob.Job{Name: "invoice", Shards: 3, Handler: func(_ context.Context, s *shardjob.Shard) error {
		if s.Item == 1 {
			return errors.New(specialCharacters)
		}
		return nil
	}}
	open := func(driver, dsn string) *sql.DB {
		db, err := sql.Open(driver, dsn)
		c.RequireNoError(err)
		t.Cleanup(func() { db.Close() })
		return db
	}
	server := func(driver, dsn string) {
		address := regexp.MustCompile(`127\.0\.0\.1:\d+`).FindString(dsn)
		proxy := testbed.NewProxy(t, address)
		c.db, c.config.DB = open(driver, dsn), open(driver, strings.Replace(dsn, address, proxy.Addr(), 1))
		c.startOutage = func() func() { proxy.Disconnect(); return proxy.Restore }
	}
	switch dialect {
	case history.Postgres:
		server("pgx", testbed.StartPostgres(t)+"&timezone=Asia/Shanghai")
	case history.MySQL:
		server("mysql", testbed.StartMariaDB(t)+"?parseTime=true")
	case history.SQLite:
		file := filepath.Join(t.TempDir(), "history.db")
		c.db, c.config.DB = open("sqlite", file+"?_pragma=busy_timeout(30000)&_txlock=exclusive"), open("sqlite", file)
		c.startOutage = func() func() {
			tx, err := c.db.Begin()
			c.RequireNoError(err)
			return func() { c.RequireNoError(tx.Rollback()) }
		}
	}
	return c
}

func (c *testCluster) startArchive(client *admin.Client) (stop func()) {
	config := c.config
	return c.RunInBackground(func(ctx context.Context) error { return history.Run(ctx, client, config) })
}

func formatRun(r admin.Run) string {
	r.Message = strings.ReplaceAll(r.Message, "\x00", "\uFFFD")
	r.FireTime, r.Started, r.Ended, r.Through = r.FireTime.UTC(), r.Started.UTC(), r.Ended.UTC(), r.Through.UTC()
	return fmt.Sprintf("%+v", r)
}

func (c *testCluster) readArchivedRuns() (lines []string, err error) {
	rows, err := c.db.Query(`SELECT run_id, job, item, shards, fire_time, request, state, reason, message, instance, attempts, recovered,
		started_at, ended_at, last_fire_time, fires FROM shardjob_runs`)
	if err != nil {
		return nil, err
	}
	defer rows.Close()
	for rows.Next() {
		var r admin.Run
		var started, through sql.NullTime
		if err := rows.Scan(&r.ID, &r.Job, &r.Item, &r.Count, &r.FireTime, &r.Request, &r.State, &r.Reason, &r.Message, &r.Instance,
			&r.Attempts, &r.Recovered, &started, &r.Ended, &through, &r.Fires); err != nil {
			return nil, err
		}
		if r.Started, r.Through = started.Time, through.Time; !through.Valid {
			r.Fires-- // the table counts a run as one fire
		}
		lines = append(lines, formatRun(r))
	}
	return slices.Sorted(slices.Values(lines)), rows.Err()
}

// waitForRows waits until the table equals the ledger's runs of jobs, of which there must be n.
func (c *testCluster) waitForRows(n int, jobs ...string) {
	c.T.Helper()
	var want []string
	for _, job := range jobs {
		runs, err := c.Admin.Runs(c.T.Context(), job, admin.Query{Limit: 10_000})
		c.RequireNoError(err)
		for _, run := range runs {
			want = append(want, formatRun(run))
		}
	}
	if slices.Sort(want); len(want) != n {
		c.T.Fatalf("the ledger has %d runs, want %d", len(want), n)
	}
	testbed.WaitUntilNoError(c.T, "the table to match the ledger", func() error {
		got, err := c.readArchivedRuns()
		if err == nil && !slices.Equal(got, want) {
			err = fmt.Errorf("it has %d rows from %q, want %d from %q", len(got), got[:min(2, len(got))], n, want[:2])
		}
		return err
	})
}

func TestNoGapOrDuplicateAcrossAnOutageAndACrash(t *testing.T) {
	for _, dialect := range []history.Dialect{history.Postgres, history.MySQL, history.SQLite} {
		t.Run(string(dialect), func(t *testing.T) {
			c := newTestCluster(t, dialect)
			c.checkGapIsRecorded()
			wide := c.invoice
			wide.Name, wide.Shards, wide.Cron, wide.End = "Invoice", 300, "@daily", time.Now() // names differ by case
			c.Start(shardjob.Config{}, c.invoice, wide)
			same := admin.TriggerOptions{ID: "before", FireTime: time.Date(2026, 3, 29, 2, 30, 0, 123e6, time.UTC)}
			c.Trigger("invoice", same)
			c.Trigger("Invoice", same)

			proxy := testbed.NewProxy(t, testbed.GetSharedEtcd(t).Endpoint())
			disconnectedClient, err := admin.New(admin.Config{Etcd: testbed.NewClient(t, proxy.Addr()), Namespace: c.Namespace})
			c.RequireNoError(err)
			c.startArchive(disconnectedClient)
			c.waitForRows(303, "invoice", "Invoice")
			stop := c.startArchive(c.Admin)

			logged := c.Log.Count("the follower's reader fails")
			end := c.startOutage()
			c.Trigger("invoice", admin.TriggerOptions{})
			testbed.WaitUntil(t, "the outage to be logged", func() bool { return c.Log.Count("the follower's reader fails") > logged })
			c.Trigger("invoice", admin.TriggerOptions{})
			c.RequireNoError(c.Admin.Pause(admin.WithReason(c.Ctx, specialCharacters), "invoice"))
			end()
			c.waitForRows(309, "invoice", "Invoice")

			proxy.Disconnect()
			c.Trigger("invoice", admin.TriggerOptions{})
			c.waitForRows(312, "invoice", "Invoice")
			stop()

			// Under a new name every row is written again, as after a crash before any position was stored.
			c.config.Name = "again"
			c.startArchive(c.Admin)
			c.Trigger("invoice", admin.TriggerOptions{})
			c.waitForRows(315, "invoice", "Invoice")
			c.waitForAuditRows()

			_, err = c.db.Exec("DROP INDEX shardjob_runs_failures" + map[history.Dialect]string{history.MySQL: " ON shardjob_runs"}[dialect])
			c.RequireNoError(err) // proves that the index existed
		})
	}
}

// checkGapIsRecorded lets the leader trim past an archive that has been offline for eight days.
func (c *testCluster) checkGapIsRecorded() {
	ctx, job := c.T.Context(), c.invoice
	job.Name, job.Shards, job.History = "trimmed", 1, 1
	defer func(config history.Config) { c.config = config }(c.config)
	c.config.Name, c.config.Table = "offline", "late"
	offline := record.Follower{Rev: 1, Updated: record.At(time.Now().AddDate(0, 0, -8))}
	_, err := c.Etcd.Put(ctx, c.Key("followers/offline"), record.Encode(&offline))
	c.RequireNoError(err)
	in := c.Start(shardjob.Config{}, job)
	startTime := time.Now().Truncate(time.Millisecond)
	for range 5 {
		c.Trigger(job.Name, admin.TriggerOptions{})
	}
	testbed.WaitUntil(c.T, "the leader to trim", func() bool {
		runs, err := c.Admin.Runs(ctx, job.Name, admin.Query{})
		return err == nil && len(runs) < 5
	})
	stop := c.startArchive(c.Admin)
	testbed.WaitUntilNoError(c.T, "the gap's row", func() error {
		var name string
		var from, through time.Time
		err := c.db.QueryRow("SELECT job, from_time, through_time FROM late_gaps").Scan(&name, &from, &through)
		if err == nil && (name != job.Name || record.At(from) != offline.Updated || through.Before(startTime) || through.After(time.Now())) {
			err = fmt.Errorf("it is of %s from %v through %v", name, from, through)
		}
		return err
	})
	if stop(); !c.Log.Contains("the follower has missed results", job.Name) {
		c.T.Error("the gap was not logged")
	}
	c.RequireNoError(errors.Join(c.Admin.Delete(ctx, job.Name), in.Stop(), c.Admin.Unfollow(ctx, "", "offline")))
}

func TestASpanOfSkipsIsOneRowForEachItem(t *testing.T) {
	c := newTestCluster(t, history.SQLite)
	c.invoice.Cron = "* * * * * *"
	c.invoice.Handler = func(_ context.Context, s *shardjob.Shard) error {
		if s.LastSuccess.IsZero() {
			time.Sleep(3500 * time.Millisecond) // past three more fires
		}
		return nil
	}
	in := c.Start(shardjob.Config{}, c.invoice)
	c.startArchive(c.Admin)
	testbed.WaitUntil(t, "three spans", func() bool {
		var spans int
		err := c.db.QueryRow("SELECT count(*) FROM shardjob_runs WHERE fires > 1 AND last_fire_time > fire_time AND started_at IS NULL").Scan(&spans)
		return err == nil && spans >= 3
	})
	c.RequireNoError(in.Stop())
	runs, err := c.Admin.Runs(t.Context(), "invoice", admin.Query{})
	c.RequireNoError(err)
	c.waitForRows(len(runs), "invoice")
}

func TestABroadcastRunIsStoredUnderItsMember(t *testing.T) {
	c := newTestCluster(t, history.SQLite)
	c.invoice.Shards, c.invoice.Broadcast, c.invoice.Cron = 0, true, "* * * * * *"
	c.Start(shardjob.Config{InstanceID: "survivor"}, c.invoice)
	crashed := c.Start(shardjob.Config{InstanceID: "crashed", LeaseTTL: 4 * time.Second}, c.invoice)
	c.WaitForHolders("invoice", "crashed", "survivor")
	crashed.Crash()
	c.startArchive(c.Admin)
	var instance string
	testbed.WaitUntilNoError(t, "a run of the absent member", func() error {
		return c.db.QueryRow("SELECT instance FROM shardjob_runs WHERE reason = 'member_absent'").Scan(&instance)
	})
	if instance != "crashed" {
		t.Errorf("the row has the instance %q, expected the absent member", instance)
	}
}

func TestConfigAndTableErrorsAreReported(t *testing.T) {
	c := newTestCluster(t, history.SQLite)
	err := history.Run(t.Context(), c.Admin, history.Config{Dialect: "oracle", Table: `runs"; --`, Name: "a/b"})
	for _, want := range []string{"DB is nil", `"oracle"`, "the table", "contains '/'"} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q is missing from %v", want, err)
		}
	}
	_, err = c.db.Exec("CREATE TABLE orders (id integer)")
	c.RequireNoError(err)
	c.config.Table = "orders"
	c.startArchive(c.Admin)
	testbed.WaitUntil(t, "the table's error in the log", func() bool { return c.Log.Contains("exists, and cannot be used") })
}

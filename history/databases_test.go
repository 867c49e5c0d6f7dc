package history_test

import (
	"database/sql"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/history"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

// useDatabase makes the following calls of startArchive and waitForRows use another database.
func (c *testCluster) useDatabase(driver, dsn string) *sql.DB {
	db, err := sql.Open(driver, dsn)
	c.RequireNoError(err)
	c.T.Cleanup(func() { db.Close() })
	c.db, c.config.DB = db, db
	return db
}

func (c *testCluster) waitForPositions(count int64) {
	c.T.Helper()
	testbed.WaitUntil(c.T, "the number of positions", func() bool { return c.CountKeys("followers/") == count })
}

func TestEachDatabaseUnderOneNameGetsTheWholeHistory(t *testing.T) {
	for _, dialect := range []history.Dialect{history.Postgres, history.MySQL, history.SQLite} {
		t.Run(string(dialect), func(t *testing.T) {
			c := newTestCluster(t, history.SQLite)
			c.config.Dialect = dialect
			directory := t.TempDir()
			driver, dsn := "sqlite", filepath.Join(directory, "first.db")+"?_pragma=busy_timeout(30000)"
			secondDSN := strings.Replace(dsn, "first.db", "second.db", 1)
			switch dialect {
			case history.Postgres:
				driver, dsn = "pgx", testbed.StartPostgres(t)
				secondDSN = strings.Replace(dsn, "/postgres?", "/second?", 1)
			case history.MySQL:
				driver, dsn = "mysql", testbed.StartMariaDB(t)+"?parseTime=true"
				secondDSN = strings.Replace(dsn, "/test?", "/second?", 1)
			}
			first := c.useDatabase(driver, dsn)
			if dialect != history.SQLite {
				_, err := first.Exec("CREATE DATABASE second")
				c.RequireNoError(err)
			}
			c.Start(shardjob.Config{}, c.invoice)
			c.startArchive(c.Admin)
			c.useDatabase(driver, dsn)
			c.startArchive(c.Admin)
			c.Trigger("invoice", admin.TriggerOptions{})
			c.waitForRows(3, "invoice")

			c.useDatabase(driver, secondDSN)
			c.startArchive(c.Admin)
			c.Trigger("invoice", admin.TriggerOptions{})
			c.waitForRows(6, "invoice")
			c.db = first
			c.waitForRows(6, "invoice")
			c.waitForPositions(2)
		})
	}
}

// Format version 1 does not record which database a position belongs to.
func TestAPositionWithoutADatabaseIsRewound(t *testing.T) {
	c := newTestCluster(t, history.SQLite)
	c.Start(shardjob.Config{}, c.invoice)
	c.Trigger("invoice", admin.TriggerOptions{})
	key := "/shardjob/" + c.Namespace + "/followers/history"
	resp, err := c.Etcd.Get(t.Context(), key)
	c.RequireNoError(err)
	_, err = c.Etcd.Put(t.Context(), key, record.Encode(&record.Follower{Rev: resp.Header.Revision, Updated: record.At(time.Now())}))
	c.RequireNoError(err)
	c.startArchive(c.Admin)
	c.waitForRows(3, "invoice")
	c.waitForPositions(1)
}

func TestRecreatedTablesGetTheWholeHistory(t *testing.T) {
	c := newTestCluster(t, history.SQLite)
	c.Start(shardjob.Config{}, c.invoice)
	c.startArchive(c.Admin)
	c.Trigger("invoice", admin.TriggerOptions{})
	c.waitForRows(3, "invoice")
	_, err := c.db.Exec("DROP TABLE IF EXISTS shardjob_runs_id; DROP TABLE shardjob_runs")
	c.RequireNoError(err)
	c.Trigger("invoice", admin.TriggerOptions{})
	c.waitForRows(6, "invoice")
}

func TestAUserWhoCannotCreateTablesKeepsArchiving(t *testing.T) {
	c := newTestCluster(t, history.SQLite)
	dsn := testbed.StartPostgres(t)
	c.config.Dialect = history.Postgres
	owner := c.useDatabase("pgx", dsn)
	c.Start(shardjob.Config{}, c.invoice)
	stop := c.startArchive(c.Admin)
	c.Trigger("invoice", admin.TriggerOptions{})
	c.waitForRows(3, "invoice")
	stop()
	_, err := owner.Exec(`DROP TABLE IF EXISTS shardjob_runs_id, shardjob_runs_audit; CREATE USER writer; REVOKE CREATE ON SCHEMA public FROM PUBLIC;
		GRANT SELECT, INSERT ON shardjob_runs, shardjob_runs_gaps TO writer`)
	c.RequireNoError(err)
	c.useDatabase("pgx", strings.Replace(dsn, "postgres@", "writer@", 1))
	c.startArchive(c.Admin)
	c.Trigger("invoice", admin.TriggerOptions{})
	c.waitForRows(6, "invoice")

	testbed.WaitUntil(t, "the missing table to be logged", func() bool { return c.Log.Contains("cannot archive the audit log", "CREATE TABLE") })
	c.Must(owner.Exec("GRANT CREATE ON SCHEMA public TO writer"))
	c.waitForAuditRows()
}

func TestACopiedSQLiteFileGetsTheWholeHistory(t *testing.T) {
	c := newTestCluster(t, history.SQLite)
	const options = "?_pragma=busy_timeout(30000)"
	originalPath, copyPath := filepath.Join(t.TempDir(), "history.db"), filepath.Join(t.TempDir(), "history.db")
	c.Start(shardjob.Config{}, c.invoice)
	c.useDatabase("sqlite", originalPath+options)
	stop := c.startArchive(c.Admin)
	c.Trigger("invoice", admin.TriggerOptions{})
	c.waitForRows(3, "invoice")
	stop()
	c.RequireNoError(c.db.Close())
	content, err := os.ReadFile(originalPath)
	c.RequireNoError(err)
	c.RequireNoError(os.WriteFile(copyPath, content, 0o600))
	renamedPath := originalPath + ".renamed"
	c.RequireNoError(os.Rename(originalPath, renamedPath))

	renamed := c.useDatabase("sqlite", renamedPath+options)
	c.startArchive(c.Admin)
	c.useDatabase("sqlite", copyPath+options)
	c.startArchive(c.Admin)
	c.Trigger("invoice", admin.TriggerOptions{})
	c.waitForRows(6, "invoice")
	c.db = renamed
	c.waitForRows(6, "invoice")
	c.waitForPositions(2) // the renamed file keeps its position
}

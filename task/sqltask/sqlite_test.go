package sqltask_test

import (
	"context"
	"database/sql"
	"errors"
	"path/filepath"
	"testing"
	"time"

	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/task/internal/tasktest"
	"github.com/shardjob/shardjob/task/sqltask"
)

func TestSQLite(t *testing.T) {
	t.Parallel()
	d := database{driver: "sqlite", insert: `INSERT INTO runs VALUES (?, ?, ?, ?, ?)`, duplicate: "SQLite error 1555"}
	path := filepath.Join(t.TempDir(), "billing 1.db")
	d.base = sqltask.Config{Driver: d.driver, File: path}
	var err error
	if d.db, err = sql.Open("sqlite", path); err == nil {
		defer d.db.Close()
		_, err = d.db.Exec(`CREATE TABLE runs (item integer PRIMARY KEY, note text, fire datetime, last datetime, again bool)`)
	}
	if err != nil {
		t.Fatal(err)
	}
	t.Run("facts are bound", d.testFacts)
	t.Run("a transaction is atomic", d.testTransaction)
	t.Run("cells keep their text", func(t *testing.T) {
		mail := d.mailQueryResult(t, testbed.StartMailpit(t), `SELECT item, fire, last, 1.5 AS rate FROM runs WHERE item = 2`, sqltask.Mail{Format: "csv"})
		if got, want := string(mail.Attachments[0].Data), "\ufeffitem,fire,last,rate\n2,2027-03-04 05:06:07,,1.5\n"; got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	})
	t.Run("a timeout interrupts the statement", func(t *testing.T) {
		const endless = `WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers) `
		for _, query := range []string{`SELECT count(*) FROM numbers`, `SELECT n FROM numbers`} {
			config := sqltask.Config{Driver: d.driver, DSN: tasktest.NewSecret(t, path), Query: endless + query}
			ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
			if err := config.Handler()(ctx, tasktest.NewShard()); !errors.Is(err, context.DeadlineExceeded) {
				t.Errorf("%s: got %v", query, err)
			}
			cancel()
		}
	})
	tasktest.AssertInvalidFields(t, sqltask.Config{Driver: "sqlite", Procedure: "close_day"}, "file", "procedure")
	tasktest.AssertInvalidFields(t, sqltask.Config{Driver: "mysql", File: path, Query: "SELECT 1"}, "file")
}

func TestSeveralStatementsInOneSQLiteQueryAreRefused(t *testing.T) {
	t.Parallel()
	for query, expectedValid := range map[string]bool{
		"UPDATE a SET n = ?; UPDATE b SET n = ?":                              false,
		"SELECT 'it''s'; -- comment\nCOMMIT":                                  false,
		"SELECT 1;\n-- it's done; really\n":                                   true,
		"SELECT 'a;b', \"c;d\", [e;f], `g;h` /* i;j */ FROM t;":               true,
		"CREATE TRIGGER t AFTER INSERT ON a BEGIN SELECT 1; SELECT 2; END;\n": true,
	} {
		for _, config := range []sqltask.Config{{Query: query}, {Transaction: []sqltask.Statement{{Query: query}}}} {
			config.Driver, config.File = "sqlite", "unused.db"
			if err := config.Validate(); (err == nil) != expectedValid {
				t.Errorf("%q: got %v, expected valid = %v", query, err, expectedValid)
			}
		}
	}
}

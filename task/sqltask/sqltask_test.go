package sqltask_test

import (
	"database/sql"
	"encoding/csv"
	"errors"
	"fmt"
	"net/url"
	"strings"
	"testing"

	_ "github.com/jackc/pgx/v5/stdlib"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/task"
	"github.com/shardjob/shardjob/task/internal/tasktest"
	"github.com/shardjob/shardjob/task/sqltask"
)

// database is a server and its dialect-specific SQL.
type database struct {
	driver, sqlDriver string
	start             func(*testing.T) string
	dsnOptions        string // as a service's own DSN may have
	setup             []string
	insert, series    string
	slow, slowCount   string
	duplicate         string
	badDSNs           func(dsn string) []string

	db   *sql.DB
	dsn  string
	base sqltask.Config
}

var databases = []database{{
	driver: "postgres", sqlDriver: "pgx", start: func(t *testing.T) string { return testbed.StartPostgres(t) },
	setup: []string{
		`CREATE TABLE runs (item int PRIMARY KEY, note text, fire timestamptz, last timestamptz, again bool)`,
		`CREATE PROCEDURE note(i int, n text) LANGUAGE plpgsql AS $$BEGIN INSERT INTO runs (item, note) VALUES (i, n); COMMIT; END$$`,
	},
	insert: `INSERT INTO runs VALUES ($1, $2, $3, $4, $5)`, series: `SELECT n, repeat('x', %d) FROM generate_series(1, 3000) n`,
	slow: `SELECT pg_sleep(600)`, slowCount: `SELECT count(*) FROM pg_stat_activity WHERE state = 'active' AND query = 'SELECT pg_sleep(600)'`,
	duplicate: "SQLSTATE 23505", dsnOptions: "&pool_max_conns=2&default_query_exec_mode=simple_protocol",
	badDSNs: func(dsn string) []string {
		as := func(user string) string { return strings.Replace(dsn, "postgres@", user+"@", 1) }
		return []string{as("absent:hunter2"), as("app:hunter2%"), as("app:p@hunter2")}
	},
}, {
	driver: "MariaDB", sqlDriver: "mysql", start: func(t *testing.T) string { return testbed.StartMariaDB(t) },
	setup: []string{
		`CREATE TABLE runs (item int PRIMARY KEY, note text, fire datetime, last datetime, again bool)`,
		`CREATE PROCEDURE note(i int, n text) BEGIN SELECT 1; SELECT 2; INSERT INTO runs (item, note) VALUES (i, n); END`,
	},
	insert: `INSERT INTO runs VALUES (?, ?, ?, ?, ?)`, series: `SELECT seq, repeat('x', %d) FROM seq_1_to_3000`,
	slow:      `SELECT BENCHMARK(1e12, MD5('x'))`, // unlike SLEEP, it does not detect a disconnected client
	slowCount: `SELECT count(*) FROM information_schema.processlist WHERE info LIKE 'SELECT BENCH%'`,
	duplicate: "MySQL error 1062", dsnOptions: "?parseTime=true&interpolateParams=true&autocommit=0",
	badDSNs: func(dsn string) []string {
		return []string{strings.Replace(dsn, "root@", "absent:hunter2@", 1), "app:hunter2"}
	},
}}

func TestDatabases(t *testing.T) {
	t.Parallel()
	for _, d := range databases {
		t.Run(d.driver, func(t *testing.T) {
			t.Parallel()
			d.dsn = d.start(t)
			d.base = sqltask.Config{Driver: d.driver, DSN: tasktest.NewSecret(t, d.dsn+d.dsnOptions)}
			var err error
			if d.db, err = sql.Open(d.sqlDriver, d.dsn); err != nil {
				t.Fatal(err)
			}
			defer d.db.Close()
			for _, statement := range d.setup {
				if _, err := d.db.Exec(statement); err != nil {
					t.Fatal(err)
				}
			}
			t.Run("facts are bound", d.testFacts)
			t.Run("a procedure", d.testProcedure)
			t.Run("a transaction is atomic", d.testTransaction)
			t.Run("a stop ends the statement", d.testStop)
			if d.driver == "postgres" {
				t.Run("a disconnect ends the statement", d.testDisconnect)
			}
			t.Run("the password stays out of errors", d.testBadDSN)
			t.Run("mailed cells stay text", d.testMail)
			t.Run("a mailed result is bounded", d.testBounds)
		})
	}
}

func (d database) queryValue(t *testing.T, query string) (value string) {
	t.Helper()
	if err := d.db.QueryRow(query).Scan(&value); err != nil {
		t.Fatalf("%s: %v", query, err)
	}
	return value
}

var insertArgs = []string{"item", "parameter", "fire_time", "last_success", "recovered"}

func (d database) testFacts(t *testing.T) {
	config, s := d.base, tasktest.NewShard()
	config.Query, config.Args, s.Parameter = d.insert, insertArgs, `'); DROP TABLE runs; -- \ ü😀 ? $1`
	if log, err := tasktest.Run(t, config, s); err != nil || log != "statement 1: 1 row changed\n" {
		t.Fatalf("got %q, %v", log, err)
	}
	zone := map[string]string{"postgres": "+00"}[d.driver]
	if got := d.queryValue(t, `SELECT note FROM runs WHERE item = 2 AND fire = '2027-03-04 05:06:07`+zone+`' AND last IS NULL AND NOT again`); got != s.Parameter {
		t.Errorf("got %q", got)
	}
	config.Args = []string{"count", "time_zone", "fire_date", "last_success", "recovered"}
	s.TimeZone = "America/Denver"
	if _, err := tasktest.Run(t, config, s); err != nil {
		t.Fatal(err)
	}
	if got := d.queryValue(t, `SELECT note FROM runs WHERE item = 4 AND date(fire) = '2027-03-03'`); got != s.TimeZone {
		t.Errorf("got time_zone %q", got)
	}
}

func (d database) testProcedure(t *testing.T) {
	config := d.base
	config.Procedure, config.Args = "note", []string{"token", "parameter"}
	if log, err := tasktest.Run(t, config, tasktest.NewShard()); err != nil || d.queryValue(t, `SELECT note FROM runs WHERE item = 77`) != "" {
		t.Fatalf("got %q, %v", log, err)
	}
	// On MySQL, this error comes after two result sets.
	log, err := tasktest.Run(t, config, tasktest.NewShard())
	if tasktest.AssertError(t, err, d.duplicate); strings.Contains(fmt.Sprint(err), "77") || !strings.Contains(log, "77") {
		t.Errorf("the row belongs in the log %q, and not in the error %v", log, err)
	}
}

func (d database) testTransaction(t *testing.T) {
	config, s, insert := d.base, tasktest.NewShard(), sqltask.Statement{Query: d.insert, Args: insertArgs}
	s.Item, config.Transaction = 3, []sqltask.Statement{insert, insert}
	_, err := tasktest.Run(t, config, s)
	tasktest.AssertError(t, err, "statement 2: "+d.duplicate)

	config.Transaction[1] = sqltask.Statement{Query: `UPDATE runs SET note = 'both' WHERE item = 3`}
	if log, err := tasktest.Run(t, config, s); err != nil || d.queryValue(t, `SELECT note FROM runs WHERE item = 3`) != "both" {
		t.Errorf("got %q, %v", log, err)
	}
}

func (d database) testStop(t *testing.T) {
	config := d.base
	config.Query = d.slow
	attempt := tasktest.Start(t, config, tasktest.NewShard())
	testbed.WaitUntil(t, "the statement", func() bool { return d.queryValue(t, d.slowCount) == "1" })
	attempt.Cancel(shardjob.ErrStopped)
	if _, err := attempt.Wait(); !errors.Is(err, shardjob.ErrStopped) {
		t.Errorf("got %v", err)
	}
	testbed.WaitUntil(t, "its end", func() bool { return d.queryValue(t, d.slowCount) == "0" })
}

func (d database) testDisconnect(t *testing.T) {
	address, err := url.Parse(d.dsn)
	if err != nil {
		t.Fatal(err)
	}
	proxy := testbed.NewProxy(t, address.Host)
	address.Host = proxy.Addr()
	tasktest.Start(t, sqltask.Config{Driver: d.driver, DSN: tasktest.NewSecret(t, address.String()), Query: d.slow}, tasktest.NewShard())
	testbed.WaitUntil(t, "the statement", func() bool { return d.queryValue(t, d.slowCount) == "1" })
	proxy.Disconnect() // also blocks the cancel request
	testbed.WaitUntil(t, "its end", func() bool { return d.queryValue(t, d.slowCount) == "0" })
}

func (d database) testBadDSN(t *testing.T) {
	for _, dsn := range d.badDSNs(d.dsn) {
		log, err := tasktest.Run(t, sqltask.Config{Driver: d.driver, DSN: tasktest.NewSecret(t, dsn), Query: "SELECT 1"}, tasktest.NewShard())
		if tasktest.AssertError(t, err, "connecting to"); strings.Contains(fmt.Sprint(log, err), "hunter2") {
			t.Errorf("got %q, %v", log, err)
		}
	}
}

// mailQueryResult runs query and returns the mail that it sends.
func (d database) mailQueryResult(t *testing.T, server *testbed.Mailpit, query string, mail sqltask.Mail) testbed.Mail {
	t.Helper()
	config, s := d.base, tasktest.NewShard()
	mail.SMTP, mail.To = sqltask.SMTP{Host: server.Host, Port: server.Port, TLS: "none", From: "jobs@example.com"}, []string{"ops@example.com"}
	config.Query, config.Mail, s.Request = query, &mail, fmt.Sprint(len(server.Messages()))
	if log, err := tasktest.Run(t, config, s); err != nil {
		t.Fatalf("got %q, %v", log, err)
	}
	all := server.Messages()
	return all[len(all)-1]
}

func (d database) testMail(t *testing.T) {
	server := testbed.StartMailpit(t)
	const query = `SELECT '<script>a</script>' AS "=h", '=1+1' AS b, -12.50 AS c, NULL AS d, 'ü,"x"' AS e, DATE '2027-03-04' AS f, ' @x' AS g`
	got := d.mailQueryResult(t, server, query, sqltask.Mail{})
	if !strings.Contains(got.HTML, "<td>&lt;script&gt;a&lt;/script&gt;</td>") || got.Subject != "report at 2027-03-04 05:06:07 UTC, item 2 of 4" {
		t.Errorf("got %+v", got)
	}
	got = d.mailQueryResult(t, server, query, sqltask.Mail{Format: "CSV"})
	if want := "\ufeff'=h,b,c,d,e,f,g\n<script>a</script>,'=1+1,-12.50,,\"ü,\"\"x\"\"\",2027-03-04,' @x\n"; string(got.Attachments[0].Data) != want {
		t.Errorf("got %q, want %q", got.Attachments[0].Data, want)
	}
	const empty = `SELECT note FROM runs WHERE item < 0`
	if d.mailQueryResult(t, server, empty, sqltask.Mail{SkipEmpty: true}).ID != got.ID {
		t.Error("an empty result was mailed")
	}
	if got := d.mailQueryResult(t, server, empty, sqltask.Mail{}); !strings.Contains(got.Text, ": 0 rows.") || !strings.Contains(got.HTML, "<th>note</th>") {
		t.Errorf("got %+v", got)
	}
}

func (d database) testBounds(t *testing.T) {
	server := testbed.StartMailpit(t)
	got := d.mailQueryResult(t, server, fmt.Sprintf(d.series, 1), sqltask.Mail{})
	if strings.Count(got.HTML, "<tr>") != 1001 || !strings.Contains(got.HTML, "3000 rows. The result is cut: this mail has only the first 1000.") {
		t.Errorf("got %q", got.Text)
	}
	got = d.mailQueryResult(t, server, fmt.Sprintf(d.series, 10_000), sqltask.Mail{Format: "csv"})
	data := string(got.Attachments[0].Data)
	rows, err := csv.NewReader(strings.NewReader(strings.TrimPrefix(data, "\ufeff"))).ReadAll()
	if err != nil || len(data) > 10<<20 || !strings.Contains(got.Text, fmt.Sprintf("only the first %d.", len(rows)-1)) {
		t.Errorf("got %d bytes, %d rows, %v and %q", len(data), len(rows), err, got.Text)
	}
}

func TestValidate(t *testing.T) {
	t.Parallel()
	tasktest.AssertInvalidFields(t, sqltask.Config{Driver: "oracle", Procedure: "a(); DROP TABLE b"}, "driver", "dsn", "procedure")
	tasktest.AssertInvalidFields(t, sqltask.Config{
		Driver: "mysql", DSN: task.Secret{Env: "DSN"}, Transaction: []sqltask.Statement{{Query: "SELECT ?", Args: []string{"shard"}}, {}},
		Mail: &sqltask.Mail{Format: "xls", MaxRows: 1 << 20},
	}, "transaction.0.args", "transaction.1.query", "mail.smtp.host", "mail.smtp.from", "mail.to", "mail.format", "mail.max_rows")
}

func TestAFactThatTheRunLacksIsNotBound(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"output_extract", "item_2_output_extract", "failed_step"} {
		config := sqltask.Config{Driver: "postgres", DSN: task.Secret{Env: "UNSET"}, Query: "SELECT $1", Args: []string{name}}
		if _, err := tasktest.Run(t, config, tasktest.NewShard()); !strings.HasSuffix(fmt.Sprint(err), name) {
			t.Errorf("%s gave %v", name, err)
		}
	}
}

package sqltask_test

import (
	"database/sql"
	"testing"

	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/task"
	"github.com/shardjob/shardjob/task/internal/tasktest"
	"github.com/shardjob/shardjob/task/sqltask"
)

func TestMySQLBindsUTCAndKeepsTransactionsAtomic(t *testing.T) {
	t.Parallel()
	dsn := testbed.StartMariaDB(t)
	db, err := sql.Open("mysql", dsn+"?multiStatements=true")
	if err == nil {
		defer db.Close()
		_, err = db.Exec(`CREATE TABLE fires (fire datetime); CREATE TABLE staging (n int);
			CREATE PROCEDURE clear_staging() TRUNCATE staging; CREATE PROCEDURE fill_staging() INSERT INTO staging VALUES (1)`)
	}
	if err != nil {
		t.Fatal(err)
	}
	insert := sqltask.Statement{Query: "INSERT INTO fires VALUES (?)", Args: []string{"fire_time"}}
	config := sqltask.Config{Driver: "mysql", DSN: tasktest.NewSecret(t, dsn+"?loc=Asia%2FShanghai&multiStatements=true")}
	for _, query := range []string{"CALL clear_staging()", "EXECUTE IMMEDIATE 'TRUNCATE staging'", "/*!50000 TRUNCATE staging */", "SELECT 1; TRUNCATE staging"} {
		config.Transaction = []sqltask.Statement{insert, {Query: query}}
		_, err := tasktest.Run(t, config, tasktest.NewShard())
		tasktest.AssertError(t, err, "statement 2: MySQL error 1399")
	}
	config.Transaction = []sqltask.Statement{insert, {Query: "CALL fill_staging()"}}
	if _, err := tasktest.Run(t, config, tasktest.NewShard()); err != nil {
		t.Fatal(err)
	}
	if got, want := (database{db: db}).queryValue(t, "SELECT GROUP_CONCAT(fire) FROM fires, staging"), "2027-03-04 05:06:07"; got != want {
		t.Errorf("got the rows %q, want %q", got, want)
	}
}

func TestAStatementThatEndsTheTransactionIsRefused(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		driver, query string
		wantValid     bool
	}{
		{"mysql", "TRUNCATE staging", false},
		{"mysql", "-- reset\n/* it */ # now\n  alter\ttable t add c int", false},
		{"mysql", "CREATE TABLE t2 AS SELECT 1", false},
		{"mysql", "LOCK TABLES t WRITE", false},
		{"mysql", "CREATE TEMPORARY TABLE t2 (n int)", true},
		{"mysql", "DROP TEMPORARY TABLE t2", true},
		{"mysql", "UPDATE t SET note = 'TRUNCATE'", true},
		{"mysql", "/** reset **/ /**/ TRUNCATE staging", false},
		{"mysql", "/* sum */ SELECT CASE WHEN n > 0 THEN n /* else NULL */ END FROM t", true},
		{"mysql", "ROLLBACK TO SAVEPOINT s", true},
		{"postgres", "TRUNCATE staging", true},
		{"postgres", "commit;", false},
		{"postgres", "ROLLBACK", false},
	} {
		config := sqltask.Config{Driver: c.driver, DSN: task.Secret{Env: "DSN"}, Transaction: []sqltask.Statement{{Query: "SELECT 1"}, {Query: c.query}}}
		if err := config.Validate(); (err == nil) != c.wantValid {
			t.Errorf("%s %q: got %v, want valid = %v", c.driver, c.query, err, c.wantValid)
		}
	}
}

// MariaDB allows temporary tables in XA, so require_no_xa raises MySQL's error for them.
func TestATransactionThatMySQLRefusesUnderXARunsWithoutIt(t *testing.T) {
	t.Parallel()
	dsn := testbed.StartMariaDB(t)
	db, err := sql.Open("mysql", dsn+"?multiStatements=true")
	if err == nil {
		defer db.Close()
		_, err = db.Exec(`CREATE TABLE payouts (n int); CREATE TABLE staging (n int); CREATE PROCEDURE clear_staging() TRUNCATE staging;
			CREATE PROCEDURE require_no_xa() IF EXISTS (SELECT 1 FROM information_schema.session_status
					WHERE variable_name = 'COM_XA_START' AND variable_value > 0) THEN
				SIGNAL SQLSTATE 'HY000' SET MYSQL_ERRNO = 4091,
					MESSAGE_TEXT = 'XA: Temporary tables cannot be accessed inside XA transactions when xa_detach_on_prepare=ON';
			END IF`)
	}
	if err != nil {
		t.Fatal(err)
	}
	config := sqltask.Config{Driver: "mysql", DSN: tasktest.NewSecret(t, dsn), Transaction: []sqltask.Statement{
		{Query: "INSERT INTO payouts VALUES (1)"}, {Query: "CALL require_no_xa()"},
	}}
	if _, err := tasktest.Run(t, config, tasktest.NewShard()); err != nil {
		t.Fatal(err)
	}
	if rowCount := (database{db: db}).queryValue(t, "SELECT count(*) FROM payouts"); rowCount != "1" {
		t.Errorf("got %s rows, expected 1", rowCount)
	}
	config.Transaction = append(config.Transaction, sqltask.Statement{Query: "CALL clear_staging()"})
	_, err = tasktest.Run(t, config, tasktest.NewShard())
	tasktest.AssertError(t, err, "committed implicitly")
}

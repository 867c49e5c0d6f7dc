package main

import (
	"os/exec"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/shardjob/shardjob/internal/testing/testbed"
)

// writeDelayTriggers blocks each write while the test holds the advisory lock of the write's token. It logs the
// attempted writes, and those that changed a row.
const writeDelayTriggers = `
	CREATE TABLE log (id serial, event text, token bigint);
	CREATE FUNCTION log_write() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
		PERFORM pg_advisory_xact_lock_shared(NEW.token);
		INSERT INTO log (event, token) VALUES (TG_ARGV[0], NEW.token);
		RETURN NEW;
	END $$;
	CREATE TRIGGER tried BEFORE INSERT ON balances FOR EACH ROW EXECUTE FUNCTION log_write('tried');
	CREATE TRIGGER written AFTER INSERT OR UPDATE ON balances FOR EACH ROW EXECUTE FUNCTION log_write('written')`

func TestFrozenProcessCannotOverwriteItsSuccessor(t *testing.T) {
	url, etcd, program := testbed.StartPostgres(t), testbed.GetSharedEtcd(t), testbed.BuildProgram(t, ".")
	db, err := pgx.Connect(t.Context(), url)
	if err != nil {
		t.Fatal(err)
	}
	defer db.Close(t.Context())
	start := func() *testbed.Process {
		return testbed.StartProcess(t, exec.Command(program, "-etcd", etcd.Endpoint(), "-postgres", url, "-lease-ttl", "3s"))
	}
	execSQL := func(sql string, args ...any) {
		t.Helper()
		if _, err := db.Exec(t.Context(), sql, args...); err != nil {
			t.Fatal(err)
		}
	}
	waitForValue := func(description, query string, args ...any) (value int64) {
		t.Helper()
		testbed.WaitUntilNoError(t, description, func() error { return db.QueryRow(t.Context(), query, args...).Scan(&value) })
		return value
	}
	execSQL(schema)
	execSQL(writeDelayTriggers)
	execSQL(`INSERT INTO entries VALUES ('alice', 100)`)

	// The first process freezes while its write of 100 cents is in flight.
	first := start()
	var stale int64
	testbed.WaitUntilNoError(t, "a write to be blocked", func() error {
		if _, err := db.Exec(t.Context(), `SELECT pg_advisory_lock(token) FROM balances`); err != nil {
			return err
		}
		return db.QueryRow(t.Context(), `SELECT objid::bigint FROM pg_locks WHERE locktype = 'advisory' AND NOT granted`).Scan(&stale)
	})
	first.Freeze()

	execSQL(`INSERT INTO entries VALUES ('alice', 50)`)
	second := start()
	newer := waitForValue("the second process to write", `SELECT token FROM balances WHERE cents = 150`)
	since := waitForValue("that write's id in the log", `SELECT min(id) FROM log WHERE token = $1`, newer)

	execSQL(`SELECT pg_advisory_unlock_all()`)
	waitForValue("the stale write to arrive", `SELECT id FROM log WHERE event = 'tried' AND token = $1 AND id > $2`, stale, since)

	// The first process resumes, rejoins by itself, and takes over with a new token.
	first.Thaw()
	second.Terminate()
	if code := second.Wait(); code != 0 {
		t.Fatalf("the second process ended with exit code %d", code)
	}
	execSQL(`INSERT INTO entries VALUES ('alice', 25)`)
	last := waitForValue("the first process to write again", `SELECT token FROM balances WHERE cents = 175`)

	if newer <= stale || last <= newer {
		t.Errorf("the tokens are %d, %d and %d, and should grow", stale, newer, last)
	}
	if n := waitForValue("the log", `SELECT count(*) FROM log WHERE event = 'written' AND token = $1 AND id > $2`, stale, since); n > 0 {
		t.Errorf("the frozen process overwrote its successor's balance %d times", n)
	}
}

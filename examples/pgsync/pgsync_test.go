package main

import (
	"context"
	_ "embed"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

//go:embed schema.sql
var schema string

// differencesQuery counts the rows that differ between the tables.
const differencesQuery = `
	SELECT count(*) FROM entries e FULL JOIN entries_copy c USING (id)
	WHERE (e.account, e.cents, e.txid) IS DISTINCT FROM (c.account, c.cents, c.txid)`

type database struct {
	t    *testing.T
	url  string
	pool *pgxpool.Pool
}

func newDatabase(t *testing.T) database {
	db := database{t: t, url: testbed.StartPostgres(t)}
	var err error
	db.pool, err = pgxpool.New(t.Context(), db.url)
	must(t, err)
	t.Cleanup(db.pool.Close)
	db.exec(schema)
	return db
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func (db database) exec(sql string) {
	db.t.Helper()
	_, err := db.pool.Exec(db.t.Context(), sql)
	must(db.t, err)
}

func (db database) queryInt(sql string) (n int) {
	db.t.Helper()
	must(db.t, db.pool.QueryRow(db.t.Context(), sql).Scan(&n))
	return n
}

func (db database) assertNoRows(description, sql string) {
	db.t.Helper()
	if n := db.queryInt(sql); n != 0 {
		db.t.Errorf("%d rows %s", n, description)
	}
}

func TestRowsThatCommitOutOfOrderAreNotMissed(t *testing.T) {
	t.Parallel()
	db := newDatabase(t)
	y := syncer{source: db.pool, target: db.pool, batchSize: 2}
	handler, err := y.newHandler()
	must(t, err)
	shards := []*shardjob.Shard{{Item: 0, Count: 2}, {Item: 1, Count: 2}}
	// A fire reads only up to the oldest open transaction, which may be autovacuum's.
	catchUp := func(done func() bool) {
		t.Helper()
		testbed.WaitUntil(t, "the copy to catch up", func() bool {
			for _, s := range shards {
				must(t, handler(t.Context(), s))
			}
			return done()
		})
	}
	tablesMatch := func() bool { return db.queryInt(differencesQuery) == 0 }

	db.exec(`INSERT INTO entries (account, cents) SELECT n, 100 FROM generate_series(-3, 3) n`)
	slow, err := db.pool.Begin(t.Context())
	must(t, err)
	defer func() { _ = slow.Rollback(context.Background()) }() // it has been committed, unless the test failed
	_, err = slow.Exec(t.Context(), `INSERT INTO entries (account, cents) VALUES (1, 1)`)
	must(t, err)
	db.exec(`INSERT INTO entries (account, cents) VALUES (1, 2)`)
	db.exec(`UPDATE entries SET cents = 200 WHERE account = 2`)
	catchUp(func() bool { return db.queryInt(`SELECT count(*) FROM entries_copy`) >= 6 })

	// The older transaction writes account 2 last.
	_, err = slow.Exec(t.Context(), `UPDATE entries SET cents = 300 WHERE account = 2`)
	must(t, err)
	must(t, slow.Commit(t.Context()))
	catchUp(tablesMatch)

	stale, err := y.fetch(t.Context(), shards[0], position{})
	must(t, err)
	db.exec(`UPDATE entries SET cents = cents + 1`)
	catchUp(tablesMatch)
	must(t, y.process(t.Context(), shards[0], stale.Records))
	db.assertNoRows("differ after an old batch was written again", differencesQuery)
}

// testCluster runs processes of the example on a database.
type testCluster struct {
	*cluster.Cluster
	database
}

func (c testCluster) startProcess() {
	c.StartWorker(cluster.WorkerConfig{ID: fmt.Sprint("sync-", len(c.Workers)), NewCommand: func(w *cluster.Worker) *exec.Cmd {
		cmd := exec.Command(testbed.BuildProgram(c.T, "."), "-endpoints", w.Endpoints[0], "-namespace", c.Namespace, "-id", w.ID, "-lease-ttl", "3s")
		cmd.Env = append(os.Environ(), "SOURCE_URL="+c.url, "TARGET_URL="+c.url)
		return cmd
	}})
}

// waitForItem returns the first item that is held by a live process and satisfies predicate.
func (c testCluster) waitForItem(description string, predicate func(admin.Item) bool) (found admin.Item) {
	c.T.Helper()
	testbed.WaitUntil(c.T, description, func() bool {
		items, _ := c.Admin.Items(c.T.Context(), "pgsync") // none until a process has registered the job
		i := slices.IndexFunc(items, func(it admin.Item) bool { return it.Holder != "" && !c.FindWorker(it.Holder).Exited() && predicate(it) })
		if i >= 0 {
			found = items[i]
		}
		return i >= 0
	})
	return found
}

// waitForWrites waits until the processes have written rows rows, including repeats.
func (c testCluster) waitForWrites(rows int) {
	c.T.Helper()
	testbed.WaitUntil(c.T, fmt.Sprint(rows, " rows"), func() bool { return c.queryInt(`SELECT last_value FROM arrivals`) >= rows })
}

// killStreamingProcess kills a process in the middle of a stream, and returns that stream's item.
func (c testCluster) killStreamingProcess() admin.Item {
	c.T.Helper()
	item := c.waitForItem("a stream", func(it admin.Item) bool {
		return it.LastSuccess.IsZero() && it.Holder == it.Assigned && len(it.Open) > 0 && it.Open[0].State == admin.Running
	})
	c.FindWorker(item.Holder).Kill()
	return item
}

func TestAMillionRowsSurviveKillsAndAJoin(t *testing.T) {
	t.Parallel()
	const rows = 1_000_000
	c := testCluster{cluster.New(t), newDatabase(t)}
	c.exec(`CREATE SEQUENCE arrivals; ALTER TABLE entries_copy ADD arrival bigint DEFAULT nextval('arrivals')`)
	for range 10 {
		c.exec(fmt.Sprintf(`INSERT INTO entries (account, cents) SELECT n %% 997, n FROM generate_series(1, %d) n`, rows/10))
	}
	c.exec(`ANALYZE entries`)

	for range 3 {
		c.startProcess()
	}
	c.waitForWrites(rows / 10)
	killed := []admin.Item{c.killStreamingProcess()}
	c.waitForWrites(rows / 5)
	killed = append(killed, c.killStreamingProcess())
	c.startProcess()
	c.waitForItem("the new process to take an item", func(it admin.Item) bool { return it.Holder == "sync-3" })
	for tenths := 3; tenths <= 10; tenths++ {
		c.waitForWrites(rows * tenths / 10)
	}
	testbed.WaitUntil(t, "every row", func() bool { return c.queryInt(`SELECT count(*) FROM entries_copy`) == rows })

	c.assertNoRows("differ", differencesQuery)
	c.assertNoRows("arrived before an earlier row of their account", `
		SELECT count(*) FROM (
			SELECT arrival < lag(arrival) OVER (PARTITION BY account ORDER BY id) AS early FROM entries_copy
		) rows WHERE early`)
	for _, item := range killed {
		testbed.WaitUntil(t, fmt.Sprintf("a recovered run of item %d", item.Item), func() bool {
			runs, err := c.Admin.Runs(t.Context(), "pgsync", admin.Query{FireTime: item.Open[0].FireTime})
			must(t, err)
			return slices.ContainsFunc(runs, func(r admin.Run) bool { return r.Item == item.Item && r.Recovered && r.Instance != item.Holder })
		})
	}
	t.Logf("%d rows were written again", c.queryInt(`SELECT last_value FROM arrivals`)-rows)
}

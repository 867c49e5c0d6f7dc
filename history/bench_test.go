package history_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log/slog"
	"path/filepath"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/history"
	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

const (
	benchShards = 100

	// lastFailures is the query of docs/history.md.
	lastFailures = `SELECT job, fire_time, item, message FROM %s
		WHERE namespace = '%s' AND state IN ('failed', 'timed_out', 'interrupted') ORDER BY fire_time DESC LIMIT 20`
	lastRuns = `SELECT fire_time, item, state FROM %s WHERE namespace = '%s' AND job = 'invoice' ORDER BY fire_time DESC LIMIT 20`
)

// ledger is a namespace with runs results of one job, of which 1% have failed.
type ledger struct {
	*admin.Client
	runs, readers int
}

// BenchmarkLedger has new followers and archives read a ledger from its start, and queries the tables.
func BenchmarkLedger(b *testing.B) {
	etcd := testbed.StartCluster(b, testbed.Options{Fsync: true}).NewClient(b)
	postgres := testbed.StartPostgres(b, "--fsync=on", "--full_page_writes=on", "--shared_buffers=128MB")
	for _, runs := range []int{10_000, 100_000} {
		l := fillLedger(b, cluster.NewOn(b, etcd, testbed.NewNamespace(b)), runs)
		b.Run(fmt.Sprint(runs, "/FollowRuns"), l.followRuns)
		b.Run(fmt.Sprint(runs, "/FollowFires"), l.followFires)
		b.Run(fmt.Sprint(runs, "/postgres"), func(b *testing.B) { l.archive(b, history.Postgres, "pgx", postgres) })
		b.Run(fmt.Sprint(runs, "/sqlite"), func(b *testing.B) {
			l.archive(b, history.SQLite, "sqlite", filepath.Join(b.TempDir(), "history.db")+"?_pragma=busy_timeout(30000)")
		})
	}
}

func must(b *testing.B, err error) {
	b.Helper()
	if err != nil {
		b.Fatal(err)
	}
}

func fillLedger(b *testing.B, c *cluster.Cluster, runs int) *ledger {
	through := time.Now().Truncate(time.Hour)
	instance := c.Start(shardjob.Config{LeaseTTL: time.Minute, Logger: slog.New(slog.DiscardHandler)}, shardjob.Job{
		Name: "invoice", Cron: "@hourly", Shards: benchShards, History: runs,
		Handler: func(_ context.Context, s *shardjob.Shard) error {
			if s.Item == 0 {
				return errors.New("the bank is closed")
			}
			return nil
		},
	})
	from := through.Add(-time.Duration(runs/benchShards-1) * time.Hour)
	request, err := c.Admin.Backfill(b.Context(), "invoice", admin.BackfillOptions{From: from, Through: through})
	must(b, err)
	_, err = c.Admin.Wait(b.Context(), "invoice", request.ID)
	must(b, errors.Join(err, instance.Stop()))
	return &ledger{Client: c.Admin, runs: runs}
}

// measureReader times reader under a new follower name, until it has counted all the runs.
func (l *ledger) measureReader(b *testing.B, reader func(ctx context.Context, name string, count func(runs int)) error) {
	for b.Loop() {
		ctx, cancel := context.WithCancel(b.Context())
		l.readers++
		seen := 0
		must(b, reader(ctx, fmt.Sprint("reader_", l.runs, "_", l.readers), func(runs int) {
			if seen += runs; seen >= l.runs {
				cancel()
			}
		}))
		cancel()
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(float64(b.N*l.runs)/b.Elapsed().Seconds(), "runs/s")
}

func (l *ledger) followRuns(b *testing.B) {
	l.measureReader(b, func(ctx context.Context, name string, count func(int)) error {
		return l.FollowRuns(ctx, admin.FollowOptions{Name: name, FromStart: true}, func(_ context.Context, runs []admin.Run) error {
			count(len(runs))
			return nil
		})
	})
}

func (l *ledger) followFires(b *testing.B) {
	l.measureReader(b, func(ctx context.Context, name string, count func(int)) error {
		return l.FollowFires(ctx, admin.FollowOptions{Name: name, FromStart: true}, func(_ context.Context, fire admin.Fire) error {
			count(fire.Count)
			return nil
		})
	})
}

func (l *ledger) archive(b *testing.B, dialect history.Dialect, driver, dsn string) {
	db, err := sql.Open(driver, dsn)
	must(b, err)
	defer db.Close()
	db.SetMaxOpenConns(1) // so that counting does not compete with writing
	var table string
	l.measureReader(b, func(ctx context.Context, name string, count func(int)) error {
		table = name
		go func() {
			for rows, seen := 0, 0; backoff.Sleep(ctx, time.Duration(l.runs)*time.Microsecond); seen = rows {
				_ = db.QueryRow("SELECT count(*) FROM " + name).Scan(&rows) // at first there is no table
				count(rows - seen)
			}
		}()
		return history.Run(ctx, l.Client, history.Config{DB: db, Dialect: dialect, Name: name, Table: name})
	})
	_, err = db.Exec("ANALYZE")
	must(b, err)
	for unit, query := range map[string]string{"failures-µs": lastFailures, "job-µs": lastRuns} {
		const times = 20
		startTime := time.Now()
		for range times {
			_, err := db.Exec(fmt.Sprintf(query, table, l.Namespace()))
			must(b, err)
		}
		b.ReportMetric(float64(time.Since(startTime).Microseconds())/times, unit)
	}
}

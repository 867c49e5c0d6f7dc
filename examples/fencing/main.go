// Command fencing keeps account balances in PostgreSQL up to date, and uses Shard.Token to refuse
// the writes of a process that has lost its items without knowing it.
//
// Shardjob cancels a handler before another process takes its item over. That cannot stop a
// process that is frozen, or a write that is already in flight. So each row stores the token
// that last wrote it, and refuses a lower one.
//
// Start it twice, add rows to the table entries, and stop one process with kill -STOP:
//
//	go run ./examples/fencing -etcd localhost:2379 -postgres postgres://localhost/bank
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob"
)

// The advisory lock serializes the schema creation of concurrent processes.
const schema = `
	SELECT pg_advisory_xact_lock(0);
	CREATE TABLE IF NOT EXISTS entries  (account text NOT NULL, cents bigint NOT NULL);
	CREATE TABLE IF NOT EXISTS balances (account text PRIMARY KEY, cents bigint NOT NULL, token bigint NOT NULL)`

// The check and the write are one atomic statement, so a frozen client holds no lock. The token is stored per row
// and not per item, because a new shard count moves accounts between items.
const fencedWrite = `
	INSERT INTO balances (account, cents, token) VALUES ($1, $2, $3)
	ON CONFLICT (account) DO UPDATE SET cents = excluded.cents, token = excluded.token
	WHERE balances.token <= excluded.token`

type balance struct {
	Account string
	Cents   int64
}

// updateBalances sums the entries of the accounts that belong to one item.
func updateBalances(ctx context.Context, db *pgxpool.Pool, s *shardjob.Shard) error {
	rows, _ := db.Query(ctx, `SELECT account, sum(cents) FROM entries GROUP BY account`) // CollectRows returns the error
	balances, err := pgx.CollectRows(rows, pgx.RowToStructByPos[balance])
	if err != nil {
		return err
	}
	for _, b := range balances {
		if !s.Owns(b.Account) {
			continue
		}
		written, err := db.Exec(ctx, fencedWrite, b.Account, b.Cents, s.Token)
		if err != nil {
			return err
		}
		if written.RowsAffected() == 0 {
			return shardjob.NoRetry(fmt.Errorf("account %q was written by a newer holder than token %d", b.Account, s.Token))
		}
	}
	return nil
}

func main() {
	endpoints := flag.String("etcd", "localhost:2379", "etcd's endpoints, separated by commas")
	database := flag.String("postgres", "", "the database's URL; the PG variables fill in what it leaves out")
	leaseTTL := flag.Duration("lease-ttl", 10*time.Second, "how long a frozen process keeps its items")
	flag.Parse()

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, strings.Split(*endpoints, ","), *database, *leaseTTL)
	if stop(); err != nil && !errors.Is(err, context.Canceled) {
		log.Fatal(err)
	}
}

func run(ctx context.Context, endpoints []string, database string, leaseTTL time.Duration) error {
	db, err := pgxpool.New(ctx, database)
	if err != nil {
		return err
	}
	defer db.Close()
	if _, err := db.Exec(ctx, schema); err != nil {
		return fmt.Errorf("creating the tables: %w", err)
	}
	etcd, err := clientv3.New(clientv3.Config{Endpoints: endpoints})
	if err != nil {
		return err
	}
	defer etcd.Close()

	sched, err := shardjob.New(shardjob.Config{Etcd: etcd, Namespace: "bank", LeaseTTL: leaseTTL})
	if err != nil {
		return err
	}
	err = sched.Register(shardjob.Job{
		Name:    "balances",
		Cron:    "@every 1s",
		Shards:  4,
		Handler: func(ctx context.Context, s *shardjob.Shard) error { return updateBalances(ctx, db, s) },
	})
	if err != nil {
		return err
	}
	return sched.Run(ctx)
}

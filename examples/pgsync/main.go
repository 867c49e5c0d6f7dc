// Pgsync keeps a copy of a PostgreSQL table up to date. Start any number of processes: they
// share the accounts, and take over from one that stops or crashes.
//
//	psql "$SOURCE_URL" -f schema.sql
//	SOURCE_URL=postgres://... TARGET_URL=postgres://... pgsync -endpoints 127.0.0.1:2379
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

	"github.com/jackc/pgx/v5/pgxpool"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob"
)

func main() {
	if err := run(); err != nil {
		log.Fatal(err)
	}
}

func run() error {
	var config shardjob.Config
	endpoints := flag.String("endpoints", "127.0.0.1:2379", "etcd's addresses, separated by commas")
	flag.StringVar(&config.Namespace, "namespace", "default", "the application's namespace in etcd")
	flag.StringVar(&config.InstanceID, "id", "", "this instance's name (default: unique to the process)")
	flag.DurationVar(&config.LeaseTTL, "lease-ttl", 10*time.Second, "how long after a crash the others take over")
	shards := flag.Int("shards", 6, "the number of items")
	flag.Parse()

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()

	source, err := connect(ctx, "SOURCE_URL")
	if err != nil {
		return err
	}
	defer source.Close()
	target, err := connect(ctx, "TARGET_URL")
	if err != nil {
		return err
	}
	defer target.Close()
	handler, err := syncer{source: source, target: target, batchSize: 2000}.newHandler()
	if err != nil {
		return err
	}

	if config.Etcd, err = clientv3.New(clientv3.Config{Endpoints: strings.Split(*endpoints, ",")}); err != nil {
		return err
	}
	defer config.Etcd.Close()
	scheduler, err := shardjob.New(config)
	if err != nil {
		return err
	}
	if err := scheduler.Register(shardjob.Job{Name: "pgsync", Cron: "@every 1s", Shards: *shards, Handler: handler}); err != nil {
		return err
	}
	return scheduler.Run(ctx)
}

// connect reads the URL from the environment, which keeps its password out of the process list.
func connect(ctx context.Context, variable string) (*pgxpool.Pool, error) {
	url := os.Getenv(variable)
	if url == "" {
		return nil, errors.New("set " + variable + " to a PostgreSQL URL")
	}
	pool, err := pgxpool.New(ctx, url)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", variable, err)
	}
	return pool, nil
}

// Service is a process of a service with one sharded job. Start it several times against an etcd,
// and stop, kill or add some:
//
//	go run ./examples/service -endpoints localhost:2379
//
// It prints a line of JSON as each run starts and ends. Operate it with etcdctl:
//
//	etcdctl put /shardjob/billing/config/invoices/shards 6
package main

import (
	"context"
	"flag"
	"log"
	"log/slog"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/shardjob/shardjob"
)

func main() {
	if err := run(); err != nil {
		log.Fatal(err)
	}
}

func run() error {
	endpoints := flag.String("endpoints", "localhost:2379", "etcd's addresses, separated by commas")
	namespace := flag.String("namespace", "billing", "the application's namespace in etcd")
	id := flag.String("id", "", "this instance's name (default: a unique one)")
	host := flag.String("host", "", "this machine's name (default: the system's)")
	cron := flag.String("cron", "*/2 * * * * *", "the job's schedule")
	work := flag.Duration("work", 100*time.Millisecond, "how long each run takes")
	flag.Parse()

	etcd, err := clientv3.New(clientv3.Config{
		Endpoints: strings.Split(*endpoints, ","),
		// Keepalive pings let the client fail over from an unresponsive member.
		DialKeepAliveTime: 10 * time.Second, DialKeepAliveTimeout: 3 * time.Second,
		Logger: zap.NewNop(), // the scheduler logs etcd errors itself
	})
	if err != nil {
		return err
	}
	defer etcd.Close()

	sched, err := shardjob.New(shardjob.Config{Etcd: etcd, Namespace: *namespace, InstanceID: *id, Host: *host})
	if err != nil {
		return err
	}
	runs := slog.New(slog.NewJSONHandler(os.Stdout, nil))
	err = sched.Register(shardjob.Job{
		Name: "invoices", Description: "Sends the invoices of the customers that each item owns.",
		Cron: *cron, Shards: 12, Misfire: shardjob.MisfireRunAll,
		Handler: func(ctx context.Context, s *shardjob.Shard) error {
			run := runs.With("instance", s.Instance, "fire", s.FireTime, "item", s.Item, "count", s.Count,
				"request", s.Request, "recovered", s.Recovered)
			run.Info("start")
			defer run.Info("end")
			select {
			case <-time.After(*work):
				return nil
			case <-ctx.Done():
				return context.Cause(ctx)
			}
		},
	})
	if err != nil {
		return err
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	return sched.Run(ctx)
}

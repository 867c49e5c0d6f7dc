// Timers is a shop that expires unpaid orders and sends each customer's report on that customer's schedule. Start it
// several times against an etcd, and send each request to any of the processes:
//
//	go run ./examples/timers -endpoints localhost:2379 -listen localhost:8080
//
//	curl -X PUT localhost:8080/orders/42 -d '{"customer": "acme", "timeout": "30s"}'
//	curl localhost:8080/orders/42
//	curl -X POST localhost:8080/orders/42/payment
//	curl -X PUT localhost:8080/reports/acme -d '{"cron": "0 9 * * MON", "time_zone": "Europe/Berlin", "email": "ops@example.com"}'
//	curl -X DELETE localhost:8080/reports/acme
//
// It prints a line of JSON for each expired order and each report.
package main

import (
	"context"
	"flag"
	"log"
	"log/slog"
	"net/http"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"

	"github.com/shardjob/shardjob"
)

func main() {
	if err := run(); err != nil {
		log.Fatal(err)
	}
}

func run() error {
	endpoints := flag.String("endpoints", "localhost:2379", "etcd's addresses, separated by commas")
	address := flag.String("listen", "localhost:8080", "the address of the HTTP API, which has no authentication")
	flag.Parse()

	etcd, err := clientv3.New(clientv3.Config{
		Endpoints:         strings.Split(*endpoints, ","),
		DialKeepAliveTime: 10 * time.Second, DialKeepAliveTimeout: 3 * time.Second, Logger: zap.NewNop(),
	})
	if err != nil {
		return err
	}
	defer etcd.Close()
	sched, err := shardjob.New(shardjob.Config{Etcd: etcd, Namespace: "shop"})
	if err != nil {
		return err
	}
	handler, err := newShopHandler(sched, slog.New(slog.NewJSONHandler(os.Stdout, nil)))
	if err != nil {
		return err
	}

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	server := &http.Server{Addr: *address, Handler: handler, ReadTimeout: 10 * time.Second}
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error {
		if err := server.ListenAndServe(); ctx.Err() == nil {
			return err
		}
		return nil
	})
	group.Go(func() error {
		defer server.Close()
		return sched.Run(ctx)
	})
	return group.Wait()
}

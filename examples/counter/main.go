// Counter is a sharded in-memory counter service. Any process accepts any request, and forwards it to the process that
// holds the key. Start it several times against an etcd, and stop, kill or add some:
//
//	go run ./examples/counter -endpoints localhost:2379 -listen 127.0.0.1:8001
//	curl -X POST 127.0.0.1:8001/counters/tenant-42
//
// The counters are only in memory, so they restart from zero when their item moves, as a rate limiter's may.
package main

import (
	"context"
	"errors"
	"flag"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
)

func main() {
	if err := run(); err != nil {
		log.Fatal(err)
	}
}

func run() error {
	endpoints := flag.String("endpoints", "localhost:2379", "etcd's addresses, separated by commas")
	namespace := flag.String("namespace", "counter", "the application's namespace in etcd")
	id := flag.String("id", "", "this instance's name (default: a unique one)")
	listen := flag.String("listen", "127.0.0.1:0", "the address to serve, which the other instances must be able to reach")
	leaseTTL := flag.Duration("lease", 10*time.Second, "how long after a crash the other instances take over")
	flag.Parse()

	etcd, err := clientv3.New(clientv3.Config{Endpoints: strings.Split(*endpoints, ","), Logger: zap.NewNop()})
	if err != nil {
		return err
	}
	defer etcd.Close()
	listener, err := net.Listen("tcp", *listen)
	if err != nil {
		return err
	}

	service := &counterService{}
	service.scheduler, err = shardjob.New(shardjob.Config{
		Etcd: etcd, Namespace: *namespace, InstanceID: *id, LeaseTTL: *leaseTTL, Address: listener.Addr().String(),
	})
	if err != nil {
		return err
	}
	if err := service.scheduler.Register(shardjob.Job{Name: jobName, Shards: 64, Continuous: true, Handler: service.holdItem}); err != nil {
		return err
	}
	client, err := admin.New(admin.Config{Etcd: etcd, Namespace: *namespace})
	if err != nil {
		return err
	}
	// The router outlives the drain, during which this process still forwards requests.
	if service.router, err = client.NewRouter(context.Background(), jobName); err != nil {
		return err
	}
	defer service.router.Close()

	server := &http.Server{Handler: service.newHandler(), ReadHeaderTimeout: 5 * time.Second}
	go server.Serve(listener) //nolint:errcheck // it returns http.ErrServerClosed after Shutdown
	log.Printf("serving on http://%s", listener.Addr())

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	err = service.scheduler.Run(ctx)
	return errors.Join(err, server.Shutdown(context.Background()))
}

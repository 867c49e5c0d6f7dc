// Command worker is the service that the chaos tests kill, freeze and partition. It runs a workload and appends its
// handler calls to a journal.
//
// SIGTERM drains it. SIGUSR1 stalls its watches while its other requests succeed, and SIGUSR2 resumes them.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"log"
	"log/slog"
	"os"
	"os/signal"
	"sync"
	"syscall"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/testing/chaos"
	"github.com/shardjob/shardjob/internal/testing/journal"
	"github.com/shardjob/shardjob/internal/testing/watchstall"
	"github.com/shardjob/shardjob/internal/testing/workload"
)

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: worker SETTINGS_AS_JSON")
	}
	var config chaos.WorkerSettings
	if err := json.Unmarshal([]byte(os.Args[1]), &config); err != nil {
		log.Fatal("reading the settings: ", err)
	}
	if err := run(config); err != nil {
		log.Fatal(err)
	}
}

func run(config chaos.WorkerSettings) error {
	term := make(chan os.Signal, 1)
	signal.Notify(term, syscall.SIGTERM)
	stall := stallWatchesOnSignal()
	recorder, err := journal.OpenFile(config.JournalPath) // the file's existence tells the test that the signal handlers are installed
	if err != nil {
		return err
	}

	client, err := clientv3.New(clientv3.Config{
		Endpoints: config.Endpoints, Logger: zap.NewNop(),
		DialKeepAliveTime: 10 * time.Second, DialKeepAliveTimeout: 5 * time.Second,
		DialOptions: []grpc.DialOption{
			grpc.WithChainStreamInterceptor(stall),
			grpc.WithConnectParams(grpc.ConnectParams{
				Backoff:           backoff.Config{BaseDelay: 100 * time.Millisecond, Multiplier: 1.6, Jitter: 0.2, MaxDelay: 500 * time.Millisecond},
				MinConnectTimeout: 5 * time.Second,
			}),
		},
	})
	if err != nil {
		return err
	}
	defer client.Close()
	expiry := sync.OnceValue(func() time.Time { return time.Now().Add(config.DrainTimeout) }) // first called as the drain begins
	detectShutdown := func(_ []string, attr slog.Attr) slog.Attr {
		if attr.Key == slog.MessageKey && attr.Value.String() == "an operator is shutting this instance down" {
			expiry()
		}
		return attr
	}
	sched, err := shardjob.New(shardjob.Config{
		Etcd: client, Namespace: config.Namespace, InstanceID: config.ID,
		LeaseTTL: config.LeaseTTL, DrainTimeout: config.DrainTimeout, MaxConcurrent: config.Slots, Pools: config.Pools,
		History: 1 << 30, // the checker reads the whole ledger
		Logger:  slog.New(slog.NewMultiHandler(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{ReplaceAttr: detectShutdown}), recorder.NewLogHandler())),
	})
	if err != nil {
		return err
	}
	host := workload.Host{Recorder: recorder, Sleep: workload.Sleep, Crash: func() { os.Exit(chaos.CrashExitCode) }, GatePath: config.GatePath}
	for _, job := range config.Jobs {
		if err := host.Register(sched, job); err != nil {
			return err
		}
	}

	ctx, drain := context.WithCancel(context.Background())
	defer drain()
	go func() {
		<-term
		expiry()
		drain()
	}()
	if err := sched.Run(ctx); err != nil && !errors.Is(err, shardjob.ErrShutdown) {
		return err
	}
	if at := expiry(); time.Now().After(at) {
		recorder.Record(ctx, journal.Event{Kind: journal.DrainExpired, Since: at})
	}
	return nil
}

// stallWatchesOnSignal returns an interceptor that delays all watch responses from each SIGUSR1 until the next SIGUSR2.
func stallWatchesOnSignal() grpc.StreamClientInterceptor {
	var staller watchstall.Staller
	signals := make(chan os.Signal, 8)
	signal.Notify(signals, syscall.SIGUSR1, syscall.SIGUSR2)
	go func() {
		var resumed chan struct{} // nil unless the watches are stalled
		for received := range signals {
			if received == syscall.SIGUSR1 && resumed == nil {
				resumed = make(chan struct{})
				staller.StallUntil(resumed)
			} else if received == syscall.SIGUSR2 && resumed != nil {
				close(resumed)
				resumed = nil
			}
			log.Print("watches stalled: ", resumed != nil)
		}
	}()
	return staller.Intercept
}

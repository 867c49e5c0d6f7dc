package queue

import (
	"context"
	"log"
	"log/slog"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/timer"
)

// Namespace is the Shardjob namespace of the benchmarks.
const Namespace = "bench"

// DialEtcd returns a client that does not log.
func DialEtcd(endpoints []string) (*clientv3.Client, error) {
	return clientv3.New(clientv3.Config{Endpoints: endpoints, Logger: zap.NewNop()})
}

// StartScheduler runs a scheduler with the jobs that register adds, and returns once it is ready. It has the default
// settings, except for a History that is short enough to be trimmed within a trial.
func StartScheduler(ctx context.Context, endpoints []string, register func(*shardjob.Scheduler) error) (stop func(), err error) {
	etcd, err := DialEtcd(endpoints)
	if err != nil {
		return nil, err
	}
	sched, err := shardjob.New(shardjob.Config{Etcd: etcd, Namespace: Namespace, History: 10, Logger: NewLogger(slog.LevelWarn)})
	if err != nil {
		return nil, err
	}
	if err := register(sched); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(ctx)
	stopped := make(chan struct{})
	go func() {
		defer close(stopped)
		defer etcd.Close()
		if err := sched.Run(ctx); ctx.Err() == nil {
			log.Fatal(err)
		}
	}()
	for sched.Ready() != nil {
		time.Sleep(100 * time.Millisecond)
	}
	return func() { cancel(); <-stopped }, nil
}

func startShardjob(ctx context.Context, config Config) (Queue, error) {
	var queue *timer.Queue[Timer]
	stop, err := StartScheduler(ctx, config.Endpoints, func(sched *shardjob.Scheduler) (err error) {
		queue, err = timer.NewQueue(sched, timer.Config[Timer]{Name: "orders", Handler: func(_ context.Context, event timer.Event[Timer]) error {
			config.Handler(event.Payload)
			return nil
		}})
		return err
	})
	convert := func(t Timer) timer.Timer[Timer] { return timer.Timer[Timer]{ID: t.formatID(), At: t.At, Payload: t} }
	return Queue{
		Set: func(ctx context.Context, t Timer) error { return queue.Set(ctx, convert(t)) },
		SetBatch: func(ctx context.Context, timers []Timer) error {
			return queue.SetBatch(ctx, convertAll(timers, convert))
		},
		Close: stop,
	}, err
}

func convertAll[T any](timers []Timer, convert func(Timer) T) []T {
	converted := make([]T, len(timers))
	for i, t := range timers {
		converted[i] = convert(t)
	}
	return converted
}

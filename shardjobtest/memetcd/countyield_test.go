package memetcd_test

import (
	"context"
	"log/slog"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/shardjobtest/memetcd"
)

// A goroutine that waited for a mutex during another's slow read would stop the fake clock, and the test would time out.
func TestRunsThatShareASlowProgressReadYieldUnderAFakeClock(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const itemCount = 4
		etcd := memetcd.NewServer(t).NewClient(grpc.WithChainUnaryInterceptor(
			func(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
				time.Sleep(10 * time.Millisecond)
				return invoke(ctx, method, request, reply, conn, options...)
			}))
		scheduler, err := shardjob.New(shardjob.Config{Etcd: etcd, Namespace: "test", Logger: slog.New(slog.DiscardHandler)})
		requireNoError(t, err)
		var yieldCount atomic.Int64
		requireNoError(t, scheduler.Register(shardjob.Job{Name: "job", Cron: "@every 1m", Shards: itemCount, Handler: func(_ context.Context, s *shardjob.Shard) error {
			if s.Count != itemCount {
				return nil
			}
			<-s.Yield()
			yieldCount.Add(1)
			return shardjob.ErrYield
		}}))
		result := make(chan error)
		go func() { result <- scheduler.Run(t.Context()) }()
		t.Cleanup(func() { requireNoError(t, <-result) })
		client, err := admin.New(admin.Config{Etcd: etcd, Namespace: "test"})
		requireNoError(t, err)

		synctest.Sleep(90 * time.Second)
		requireNoError(t, client.SetShards(t.Context(), "job", 1))
		synctest.Sleep(10 * time.Second)
		if got := yieldCount.Load(); got != itemCount {
			t.Errorf("%d runs yielded, want %d", got, itemCount)
		}
	})
}

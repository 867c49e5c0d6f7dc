package timer_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/timerstore"
	"github.com/shardjob/shardjob/shardjobtest/memetcd"
	"github.com/shardjob/shardjob/timer"
)

// newInterceptedClient returns a client of q's memetcd that passes each unary RPC to intercept.
func (q *testQueue) newInterceptedClient(intercept func(request, reply any, send func() error) error) *clientv3.Client {
	server, _ := memetcd.LookupServer(q.Etcd)
	return server.NewClient(grpc.WithChainUnaryInterceptor(
		func(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
			return intercept(request, reply, func() error { return invoke(ctx, method, request, reply, conn, options...) })
		}))
}

func TestSetsShareTransactionsAndIdleQueueSendsNone(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, q *testQueue) {
		var requestCount atomic.Int64
		etcd := q.newInterceptedClient(func(request, _ any, send func() error) error {
			if strings.Contains(fmt.Sprint(request), "/timers/") {
				requestCount.Add(1)
				time.Sleep(time.Millisecond)
			}
			return send()
		})
		sched := q.Must(shardjob.New(shardjob.Config{Etcd: etcd, Namespace: q.Namespace, Logger: slog.New(slog.DiscardHandler)}))
		queue := q.Must(timer.NewQueue(sched, testConfig{Name: queueName, Handler: func(context.Context, testEvent) error { return nil }}))
		var callers sync.WaitGroup
		for i := range 256 {
			callers.Go(func() {
				if err := queue.Set(q.Ctx, testTimer{ID: fmt.Sprint(i), At: midnight.Add(time.Hour)}); err != nil {
					t.Error(err)
				}
			})
		}
		if callers.Wait(); requestCount.Load() > 6 {
			t.Errorf("256 concurrent calls of Set sent %d requests", requestCount.Load())
		}
		q.RunInBackground(sched.Run)
		sleepUntil(time.Minute)
		requestCount.Store(0)
		if sleepUntil(59 * time.Minute); requestCount.Load() != 0 {
			t.Errorf("the idle queue sent %d requests", requestCount.Load())
		}
		sleepUntil(61 * time.Minute)
		q.waitUntilEmpty()
	})
}

func TestSetIsRefusedBeforeEtcdIsFull(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, q *testQueue) {
		const quotaBytes = 2 << 20
		etcd := q.newInterceptedClient(func(_, reply any, send func() error) error {
			err := send()
			if status, isStatus := reply.(*pb.StatusResponse); isStatus {
				status.DbSizeQuota = quotaBytes
			}
			return err
		})
		q.client = q.Must(timer.NewClient[string](etcd, q.Namespace, queueName))
		future, payload := midnight.Add(time.Hour), strings.Repeat("x", 10_000)
		q.set(testTimer{ID: "first", At: future})
		fillUntilRefused := func(getID func(int) string, minPercent int64) {
			var err error
			for i := 0; err == nil && i < 1000; i++ {
				err = q.client.Set(q.Ctx, testTimer{ID: getID(i), At: future.Add(time.Duration(i) * time.Second), Payload: payload})
			}
			requireErrorIs(t, err, timer.ErrQuota)
			// The store adds etcd's overhead for each key, which memetcd does not have.
			if percent := q.Must(q.Etcd.Status(q.Ctx, q.Etcd.Endpoints()[0])).DbSizeInUse * 100 / quotaBytes; percent < minPercent-1 || percent > minPercent+1 {
				t.Errorf("Set was refused at %d%% of the quota, expected %d%%", percent, minPercent)
			}
		}
		fillUntilRefused(func(i int) string { return fmt.Sprint(i) }, 70)
		fillUntilRefused(func(int) string { return "1" }, 85)
		q.requireCancel("0", true)
		q.start(testConfig{})
		sleepUntil(61 * time.Minute)
		q.requireCalls("first", 1)
	})
}

func TestCancelDoesNotWaitForALargeBatch(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, q *testQueue) {
		etcd := q.newInterceptedClient(func(_, _ any, send func() error) error {
			time.Sleep(10 * time.Millisecond)
			return send()
		})
		q.client = q.Must(timer.NewClient[string](etcd, q.Namespace, queueName))
		q.set(testTimer{ID: "paid", At: midnight.Add(time.Hour)})
		batchResult := make(chan error, 1)
		go func() {
			batchResult <- q.client.SetBatch(q.Ctx, buildTimers(0, 15_000, testTimer{At: midnight.Add(time.Hour)}))
		}()
		synctest.Wait()
		q.requireCancel("paid", true)
		if storedCount := q.CountKeys("timers/"); storedCount > 12_000 {
			t.Errorf("Cancel returned only after %d of the batch's 15000 timers were stored", storedCount)
		}
		q.RequireNoError(<-batchResult)
	})
}

func TestStatsSampleEveryPartitionAndFewLargePayloads(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, q *testQueue) {
		var timers []testTimer
		for i := 0; len(timers) < 40; i++ {
			if id := fmt.Sprint(i); timerstore.FindPartition(id) == 0 {
				timers = append(timers, testTimer{ID: id, At: midnight.Add(time.Hour), Payload: strings.Repeat("x", 60<<10)})
			}
		}
		q.set(append(timers, testTimer{ID: getScheduleID(1), At: midnight.Add(-time.Hour)})...)
		if stats := q.Must(q.client.GetStats(q.Ctx)); stats != (timer.Stats{Total: 41, Pending: 41, Overdue: 1, IsEstimate: true}) {
			t.Errorf("GetStats returned %+v", stats)
		}
	})
}

// An instance that has yet to notice the end of its lease can see the claims of its successor.
func TestHolderStartsNothingOnAnotherHoldersClaim(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, q *testQueue) {
		etcd := q.newInterceptedClient(func(request, _ any, send func() error) error {
			if strings.Contains(fmt.Sprint(request), "/claimed") {
				return errors.New("injected: the claim fails")
			}
			return send()
		})
		sched := q.Must(shardjob.New(shardjob.Config{Etcd: etcd, Namespace: q.Namespace, Logger: q.Log.Logger}))
		q.Must(timer.NewQueue(sched, testConfig{Name: queueName, Shards: 1, Handler: func(_ context.Context, event testEvent) error {
			t.Errorf("timer %q started without its holder's claim", event.ID)
			return nil
		}}))
		q.RunInBackground(sched.Run)
		id := getScheduleID(0)
		q.set(testTimer{ID: id, At: midnight})
		sleepUntil(10 * time.Second)
		q.PutKey("timers/orders/00/claimed", fmt.Sprintf("%015d", midnight.UnixMilli()))
		sleepUntil(20 * time.Second)
		q.requireCancel(id, false) // this copies the claim into the record
		sleepUntil(30 * time.Second)
	})
}

package shardjob_test

import (
	"context"
	"errors"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/registry"
)

func TestMaxConcurrentAppliesAcrossInstances(t *testing.T) {
	c := newTestCluster(t)
	var running, excessCount atomic.Int64
	release := c.NewGate()
	job := c.NewManualJob("job", 90, func(ctx context.Context, s *shardjob.Shard) error {
		defer running.Add(-1)
		if running.Add(1) > 3 {
			excessCount.Add(1)
		}
		if err := release.Wait(ctx, s); err != nil || s.Item%10 != 0 {
			return err
		}
		panic("a panic must also release the permit")
	})
	job.MaxConcurrent = 3
	other := c.NewManualJob("other", 6, nil)
	for _, id := range []string{"a", "b", "c"} {
		c.Start(shardjob.Config{InstanceID: id, MaxConcurrent: 4}, job, other)
	}
	c.WaitForHolders("job", "a", "b", "c")
	request := c.SendTrigger("job", admin.TriggerOptions{})
	testbed.WaitUntil(t, "3 runs and 87 that wait", func() bool {
		return running.Load() == 3 && len(c.Must(c.Admin.Runs(c.Ctx, "job", newStateQuery(admin.Waiting)))) == 87
	})
	if n := c.CountKeys("execution/job/permits/"); n > 3+3*3 {
		t.Errorf("3 instances have %d semaphore keys", n)
	}
	c.RequireOutcome(c.SendTrigger("other", admin.TriggerOptions{}), admin.Succeeded) // waiting runs hold no slot
	release.Open()
	if outcome := c.RequireOutcome(request, admin.Failed); outcome.Tally[admin.Succeeded] != 81 || excessCount.Load() > 0 {
		t.Errorf("the state counts are %v, and %d runs were over the limit", outcome.Tally, excessCount.Load())
	}
	testbed.WaitUntil(t, "the permits to be released", func() bool { return c.CountKeys("execution/job/permits/") == 0 })
}

func TestAPermitIsReleasedAfterAStopAndAfterACrash(t *testing.T) {
	c := newTestCluster(t)
	holder := make(chan string, 8)
	job := c.NewManualJob("job", 2, func(ctx context.Context, s *shardjob.Shard) error {
		if s.Parameter == "" || s.Recovered || len(holder) > 0 {
			return nil
		}
		holder <- s.Instance
		<-ctx.Done()
		return ctx.Err()
	})
	job.MaxConcurrent = 1
	crashes := map[string]func(){}
	for _, id := range []string{"a", "b"} {
		crashes[id] = c.Start(shardjob.Config{InstanceID: id, LeaseTTL: 4 * time.Second}, job).Crash
	}
	c.WaitForHolders("job", "a", "b")
	hang := func() admin.Request {
		request := c.SendTrigger("job", admin.TriggerOptions{Parameter: "hang"})
		testbed.WaitUntil(t, "one run to hang and one to wait", func() bool {
			return len(holder) == 1 && len(c.Must(c.Admin.Runs(c.Ctx, "job", newStateQuery(admin.Waiting)))) == 1
		})
		return request
	}
	request := hang()
	c.Must(c.Admin.Stop(c.Ctx, "job", admin.StopOptions{}))
	c.RequireOutcome(request, admin.Stopped)
	<-holder

	request = hang()
	id := <-holder
	holder <- id
	crashes[id]()
	c.RequireOutcome(request, admin.Succeeded)
}

func TestTheWaitForAPermitIsOutsideTheTimeout(t *testing.T) {
	c := newTestCluster(t)
	job := c.NewManualJob("job", 3, func(ctx context.Context, _ *shardjob.Shard) error {
		deadline, _ := ctx.Deadline()
		<-ctx.Done()
		return shardjob.Skip(deadline.Format(time.RFC3339Nano))
	})
	job.MaxConcurrent, job.Timeout = 1, 200*time.Millisecond
	c.StartInstance("a", job)
	c.RequireOutcome(c.SendTrigger("job", admin.TriggerOptions{}), admin.Skipped)
	var deadlines []time.Time
	for _, run := range c.WaitForRuns("job", newStateQuery(admin.Skipped), 3) {
		deadline := c.Must(time.Parse(time.RFC3339Nano, run.Message[strings.LastIndexByte(run.Message, ' ')+1:]))
		for _, other := range deadlines {
			if gap := deadline.Sub(other).Abs(); gap < job.Timeout {
				t.Errorf("two deadlines are %v apart, so one began during the wait", gap)
			}
		}
		deadlines = append(deadlines, deadline)
	}
}

func TestASemaphoreLeaksNoKeyWhenRepliesAreLostOrWritesAreDelayed(t *testing.T) {
	c := newTestCluster(t)
	late := make(chan func() error, 1)
	var writes atomic.Int64
	lossy := func(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, call grpc.UnaryInvoker, opts ...grpc.CallOption) error {
		if _, isTxn := request.(*pb.TxnRequest); !isTxn {
			return call(ctx, method, request, reply, conn, opts...)
		}
		switch n := writes.Add(1); {
		case n == 1:
			late <- func() error { return call(c.Ctx, method, request, new(pb.TxnResponse), conn) }
		case n%3 == 0:
			return call(ctx, method, request, reply, conn, opts...)
		case n%3 == 1:
			_ = call(ctx, method, request, reply, conn, opts...)
		}
		return errors.New("the connection broke")
	}
	reg := c.Must(registry.New(testbed.GetSharedEtcd(t).NewClient(t, grpc.WithChainUnaryInterceptor(lossy)), c.Namespace, 0))
	line := c.Must(reg.Grant(c.Ctx, "a", time.Hour)).Permits(c.Ctx, "job", func(error) {})
	line.SetLimit(1)
	var tickets []*etcdkv.Waiter
	for range 10 {
		tickets = append(tickets, line.Enqueue(0))
	}
	granted := func(ticket *etcdkv.Waiter) bool {
		select {
		case <-ticket.Granted:
			return true
		default:
			return false
		}
	}
	for i, ticket := range tickets {
		testbed.WaitUntil(t, "the oldest waiter to be granted", func() bool { return granted(ticket) })
		if i < 9 && granted(tickets[i+1]) {
			t.Fatalf("waiters %d and %d hold one permit", i, i+1)
		}
		ticket.Release()
	}
	testbed.WaitUntil(t, "the keys to be deleted", func() bool { return c.CountKeys("execution/job/permits/") == 0 })
	c.RequireNoError((<-late)())
	testbed.WaitUntil(t, "the delayed key to be deleted", func() bool { return c.CountKeys("execution/job/permits/") == 0 })
}

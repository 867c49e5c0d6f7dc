package timer_test

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/internal/timerstore"
	"github.com/shardjob/shardjob/shardjobtest"
	"github.com/shardjob/shardjob/shardjobtest/memetcd"
	"github.com/shardjob/shardjob/timer"
)

const queueName = "orders"

type (
	testTimer  = timer.Timer[string]
	testEvent  = timer.Event[string]
	testConfig = timer.Config[string]
)

// call is one call of a handler.
type call struct {
	testEvent
	startedAt time.Time
}

// testQueue is a cluster, a client of its queue, and the handler calls of all its instances.
type testQueue struct {
	*cluster.Cluster
	client *timer.Client[string]

	mu    sync.Mutex
	calls []call
}

func newTestQueue(c *cluster.Cluster) *testQueue {
	return &testQueue{Cluster: c, client: c.Must(timer.NewClient[string](c.Etcd, c.Namespace, queueName))}
}

// runOnFakeClock runs test on memetcd. The clock starts at midnight UTC on Saturday, 1 January 2000.
func runOnFakeClock(t *testing.T, test func(t *testing.T, q *testQueue)) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		q := newTestQueue(cluster.NewOn(t, memetcd.NewClient(t), "test"))
		q.Ctx = t.Context()
		test(t, q)
	})
}

// startInstance runs an instance with the queue. A nil config.Handler succeeds.
func (q *testQueue) startInstance(instanceConfig shardjob.Config, config testConfig) *shardjobtest.Instance {
	q.T.Helper()
	instance, handler := q.Prepare(instanceConfig), config.Handler
	config.Name = queueName
	if config.Shards == 0 {
		config.Shards = 2
	}
	config.Handler = func(ctx context.Context, event testEvent) error {
		q.mu.Lock()
		q.calls = append(q.calls, call{event, time.Now()})
		q.mu.Unlock()
		if time.Now().Before(event.FireTime) {
			q.T.Errorf("timer %q started before its fire time %v", event.ID, event.FireTime)
		}
		if handler == nil {
			return nil
		}
		return handler(ctx, event)
	}
	q.Must(timer.NewQueue(instance.Scheduler, config))
	instance.Start(context.Background())
	return instance
}

func (q *testQueue) start(config testConfig) *shardjobtest.Instance {
	q.T.Helper()
	return q.startInstance(shardjob.Config{}, config)
}

func (q *testQueue) set(timers ...testTimer) {
	q.T.Helper()
	q.RequireNoError(q.client.SetBatch(q.Ctx, timers))
}

// getCalls returns the calls for the timer id, or all calls if id is empty.
func (q *testQueue) getCalls(id string) []call {
	q.mu.Lock()
	defer q.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(q.calls), func(c call) bool { return id != "" && c.ID != id })
}

// requireCalls returns the calls for the timer id, and fails the test unless there are expectedCount.
func (q *testQueue) requireCalls(id string, expectedCount int) []call {
	q.T.Helper()
	calls := q.getCalls(id)
	if len(calls) != expectedCount {
		q.T.Fatalf("timer %q has %d calls, expected %d: %+v", id, len(calls), expectedCount, calls[:min(len(calls), 10)])
	}
	return calls
}

func (q *testQueue) requireState(id string, expected timer.State) timer.Info[string] {
	q.T.Helper()
	info := q.Must(q.client.Get(q.Ctx, id))
	if info.State != expected {
		q.T.Fatalf("timer %q is %+v, expected the state %q", id, info, expected)
	}
	return info
}

func (q *testQueue) requireCancel(id string, expected bool) {
	q.T.Helper()
	if cancelled := q.Must(q.client.Cancel(q.Ctx, id)); cancelled != expected {
		q.T.Fatalf("Cancel(%q) returned %v, expected %v", id, cancelled, expected)
	}
}

func (q *testQueue) waitUntilEmpty() {
	q.T.Helper()
	testbed.WaitUntil(q.T, "the queue is empty", func() bool { return q.Must(q.client.GetStats(q.Ctx)).Total == 0 })
}

func (q *testQueue) listIDs(query timer.Query) (ids []string) {
	q.T.Helper()
	for info, err := range q.client.List(q.Ctx, query) {
		q.RequireNoError(err)
		ids = append(ids, info.ID)
	}
	slices.Sort(ids)
	return ids
}

// sleep returns the cause of ctx if that ends before duration has passed.
func sleep(ctx context.Context, duration time.Duration) error {
	select {
	case <-time.After(duration):
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// getScheduleID returns ids that share two partitions, so that the results of recurring timers share watermarks.
func getScheduleID(index int) string {
	for suffix := 0; ; suffix++ {
		if id := fmt.Sprintf("schedule-%d-%d", index, suffix); timerstore.FindPartition(id) == index%2*40 {
			return id
		}
	}
}

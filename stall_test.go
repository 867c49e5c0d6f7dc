package shardjob_test

import (
	"bytes"
	"context"
	"log/slog"
	"runtime/debug"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

func TestAnInstanceWithAPermanentEtcdErrorReleasesItsItems(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct {
		match func(any) bool
		err   error
	}{
		"commits are too large":  {isCommit, rpctypes.ErrGRPCRequestTooLarge},
		"all calls are rejected": {nil, rpctypes.ErrGRPCRequestTooManyRequests},
		"all access is denied":   {nil, rpctypes.ErrGRPCPermissionDenied},
	} {
		t.Run(name, func(t *testing.T) {
			c := newTestCluster(t)
			job, faults := c.NewJob("tick", 2, nil), &faultInjector{match: test.match}
			c.StartInstance("healthy", job)
			stalled := c.startWithFaults("stalled", faults, job)
			c.WaitForItemCounts("tick", map[string]int{"healthy": 1, "stalled": 1})

			faults.err.Store(&test.err)
			c.WaitForError(stalled.Health, "etcdserver")
			c.WaitForItemCounts("tick", map[string]int{"healthy": 2})
			if !c.Log.Contains("instance=stalled", "no progress") {
				t.Error("the log does not report the stall")
			}
			faults.err.Store(nil)
			c.WaitForItemCounts("tick", map[string]int{"healthy": 1, "stalled": 1})
			c.RequireNoError(c.Attempts().CheckNoOverlap())
		})
	}
}

func TestAnInstanceWithABlockedEventLoopReleasesItsItems(t *testing.T) {
	c := newTestCluster(t)
	job, unblock := c.NewJob("tick", 2, nil), c.NewGate()
	defer unblock.Open()
	c.StartInstance("healthy", job)
	var blocked atomic.Bool
	c.StartFaulty(cluster.FaultyConfig{InstanceID: "stalled", LeaseTTL: stallTestTTL, Now: func() time.Time {
		if blocked.Load() && isCalledFrom("(*holder).runEventLoop") {
			<-unblock.Opened
		}
		return time.Now()
	}}, job)
	c.WaitForItemCounts("tick", map[string]int{"healthy": 1, "stalled": 1})

	blocked.Store(true)
	c.WaitForItemCounts("tick", map[string]int{"healthy": 2})
	unblock.Open()
	c.WaitForItemCounts("tick", map[string]int{"healthy": 1, "stalled": 1})
}

func isCalledFrom(function string) bool { return bytes.Contains(debug.Stack(), []byte(function)) }

// Releasing the items would cancel the run, and no other instance could store its result.
func TestAnInstanceKeepsItsItemsIfNoOtherCanMakeProgress(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct {
		instanceIDs []string
		err         error
	}{
		"etcd is full":           {[]string{"a", "b"}, rpctypes.ErrGRPCNoSpace},
		"there is one instance":  {[]string{"a"}, rpctypes.ErrGRPCRequestTooLarge},
		"etcd rejects all calls": {[]string{"a", "b"}, rpctypes.ErrGRPCRequestTooManyRequests},
	} {
		t.Run(name, func(t *testing.T) {
			c := newTestCluster(t)
			finish, faults := c.NewGate(), &faultInjector{match: isCommit}
			if name == "etcd rejects all calls" {
				faults.match = nil
			}
			var scheduler *cluster.FaultyInstance
			for _, id := range test.instanceIDs {
				scheduler = c.startWithFaults(id, faults, c.NewJob("tick", 2, nil), c.NewManualJob("long", 2, finish.Wait))
			}
			c.WaitForHolders("tick", test.instanceIDs...)
			c.WaitForHolders("long", test.instanceIDs...)
			request := c.SendTrigger("long", admin.TriggerOptions{})
			c.WaitForAttempts("long", 2)

			faults.err.Store(&test.err)
			c.WaitForError(scheduler.Health, "storing runs")
			time.Sleep(22 * time.Second) // the stall timeout, and then one heartbeat interval
			faults.err.Store(nil)
			finish.Open()
			c.RequireOutcome(request, admin.Succeeded)
			if c.Log.Contains("no progress") {
				t.Error("an instance released its items")
			}
		})
	}
}

// blockingHandler blocks in Handle until unblocked is closed.
type blockingHandler struct {
	slog.Handler
	unblocked <-chan struct{}
}

func (h blockingHandler) Handle(ctx context.Context, record slog.Record) error {
	<-h.unblocked
	return h.Handler.Handle(ctx, record)
}

func (h blockingHandler) WithAttrs(attrs []slog.Attr) slog.Handler {
	return blockingHandler{h.Handler.WithAttrs(attrs), h.unblocked}
}

func TestABlockedLoggerStopsNoRun(t *testing.T) {
	c := newTestCluster(t)
	unblock := c.NewGate()
	defer unblock.Open()
	config := shardjob.Config{Logger: slog.New(blockingHandler{c.Log.Handler(), unblock.Opened})}
	in := c.Start(config, c.NewManualJob("verbose", 1, func(_ context.Context, shard *shardjob.Shard) error {
		for range 1000 {
			shard.Logger().Info(strings.Repeat("x", 8<<10))
		}
		return nil
	}))
	c.RequireOutcome(c.SendTrigger("verbose", admin.TriggerOptions{}), admin.Succeeded)
	c.WaitForError(in.Health, "log output is blocked")

	unblock.Open()
	testbed.WaitUntil(t, "the report of dropped records", func() bool { return c.Log.Contains("log records were dropped", "dropped_count=") })
	testbed.WaitUntilNoError(t, "Health to recover", in.Health)
}

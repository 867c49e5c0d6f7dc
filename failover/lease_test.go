package failover_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/journal"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

func TestInstancesRejoinAfterEveryOutage(t *testing.T) {
	t.Parallel()
	c := newTestCluster(t)
	var jobs []shardjob.Job
	for i := range 10 {
		jobs = append(jobs, newEverySecondJob(fmt.Sprint("job", i), 1))
	}
	a := c.StartFaulty(cluster.FaultyConfig{InstanceID: "a", LeaseTTL: cluster.ShortTTL}, jobs...)
	b := c.StartFaulty(cluster.FaultyConfig{InstanceID: "b", LeaseTTL: cluster.ShortTTL}, jobs...)
	c.waitForEachItem(jobs...)
	for _, fail := range []func(*testbed.Proxy){(*testbed.Proxy).Disconnect, (*testbed.Proxy).Blackhole, (*testbed.Proxy).Disconnect} {
		fail(a.Proxy)
		fail(b.Proxy)
		c.waitForLeaseExpiry(a, b)
		a.Proxy.Restore()
		b.Proxy.Restore()
		c.waitForEachItem(jobs...)
		c.waitForAttemptOn(a, b)
	}
	a.WaitUntilHealthy()
	b.WaitUntilHealthy()
}

func TestAHandlerIsCancelledBeforeItsSuccessorStartsAndItsLateResultIsDropped(t *testing.T) {
	t.Parallel()
	c := newTestCluster(t)
	job := shardjob.Job{Name: "long", Handler: func(ctx context.Context, s *shardjob.Shard) error {
		if s.Instance == "b" {
			return errors.New("the successor's result")
		}
		<-ctx.Done()
		return nil
	}}
	a := c.StartFaulty(cluster.FaultyConfig{InstanceID: "a", LeaseTTL: cluster.ShortTTL}, job)
	request := c.triggerWithRetry("long")
	c.WaitForAttempts("long", 1)
	c.StartFaulty(cluster.FaultyConfig{InstanceID: "b"}, job)

	a.Proxy.Blackhole()
	c.RequireOutcome(request, admin.Failed)
	a.Proxy.Restore()
	testbed.WaitUntil(t, "a to rejoin", func() bool { return a.CountLeases() > 1 })

	got := c.Attempts().ForJob("long")
	if len(got) != 2 || !errors.Is(got[0].Cause, shardjob.ErrLeaseLost) || !got[0].End.Before(got[1].Start) {
		t.Fatalf("got %v, want a's attempt cancelled for its lease, and then b's", got)
	}
	if next := got[1]; !next.Recovered || next.RunID != got[0].RunID || next.Token <= got[0].Token || next.Number != 1 {
		t.Errorf("%v does not recover %v", next, got[0])
	}
	if runs := c.ReadLedger("long"); len(runs) != 1 || runs[0].Message != "the successor's result" {
		t.Errorf("the ledger has %+v, want only b's result", runs)
	}
}

func TestAResultThatFinishedAsTheLeaseWasLostIsKept(t *testing.T) {
	t.Parallel()
	c := newTestCluster(t)
	const items = 6
	a := c.StartFaulty(cluster.FaultyConfig{InstanceID: "a", LeaseTTL: cluster.ShortTTL}, shardjob.Job{Name: "late", Shards: items, Handler: func(ctx context.Context, s *shardjob.Shard) error {
		_ = blockUntilCancelled(ctx, s)
		return nil
	}})
	request := c.triggerWithRetry("late")
	c.WaitForAttempts("late", items)
	a.Proxy.Disconnect()
	c.waitForLeaseExpiry(a)
	a.Proxy.Restore()

	c.RequireOutcome(request, admin.Succeeded)
	if got, runs := c.Attempts().ForJob("late"), c.ReadLedger("late"); len(got) != items || len(runs) != items {
		t.Errorf("got the attempts %v and %d results, want %d of each", got, len(runs), items)
	}
}

func TestAHandlerThatIgnoresCancellationBlocksItsItemOnThatInstance(t *testing.T) {
	t.Parallel()
	c := newTestCluster(t)
	returnAllowed, allowReturn := context.WithCancel(t.Context())
	defer allowReturn()
	tick := newEverySecondJob("tick", 1)
	a := c.StartFaulty(cluster.FaultyConfig{InstanceID: "a", LeaseTTL: cluster.ShortTTL}, tick, shardjob.Job{Name: "stuck", Handler: func(ctx context.Context, s *shardjob.Shard) error {
		<-returnAllowed.Done()
		return ctx.Err()
	}})
	request := c.triggerWithRetry("stuck")
	c.WaitForAttempts("stuck", 1)
	c.revokeLeases(a)()

	c.WaitForError(a.Health, `job "stuck": the handlers of items 0 were cancelled and have not returned`)
	testbed.WaitUntil(t, "operators to see the item as stuck", func() bool {
		items, err := c.Admin.Items(t.Context(), "stuck")
		return err == nil && items[0].Stuck == "a"
	})
	c.waitForEachItem(tick)
	c.waitForEachItem(tick)
	if got := c.Attempts().ForJob("stuck"); len(got) != 1 {
		t.Fatalf("the item restarted before its cancelled handler returned: %v", got)
	}

	allowReturn()
	c.RequireOutcome(request, admin.Succeeded)
	if got := c.Attempts().ForJob("stuck"); len(got) != 2 || !got[1].Recovered {
		t.Errorf("got %v, want one recovery", got)
	}
	a.WaitUntilHealthy()
}

func TestAllInstancesSurviveLosingTheirLeasesAtOnce(t *testing.T) {
	t.Parallel()
	c := newTestCluster(t)
	c.allowOverlap = true
	job := newEverySecondJob("tick", 15)
	var instances []*cluster.FaultyInstance
	for _, id := range []string{"a", "b", "c"} {
		instances = append(instances, c.StartFaulty(cluster.FaultyConfig{InstanceID: id}, job))
	}
	const faults = 3
	for lost := 1; lost <= faults; lost++ {
		c.waitForAttemptOn(instances...)
		c.revokeLeases(instances...)()
		for _, in := range instances {
			testbed.WaitUntil(t, in.ID+" to rejoin", func() bool { return in.CountLeases() > lost })
		}
		c.waitForEachItem(job)
	}
	for item := range job.Shards {
		if n := c.countAttempts("tick", func(a *journal.Attempt) bool { return a.Item == item && a.Recovered }); n > faults {
			t.Errorf("item %d has %d recoveries after %d faults", item, n, faults)
		}
	}
}

func TestAPartitionedAtMostOnceRunIsInterruptedAndNotRepeated(t *testing.T) {
	t.Parallel()
	c := newTestCluster(t)
	job := newEverySecondJob("once", 1)
	job.AtMostOnce = true
	job.Handler = func(ctx context.Context, s *shardjob.Shard) error {
		if s.Instance == "b" {
			return nil
		}
		return blockUntilCancelled(ctx, s)
	}
	a := c.StartFaulty(cluster.FaultyConfig{InstanceID: "a", LeaseTTL: cluster.ShortTTL}, job)
	interrupted := c.WaitForAttempts("once", 1)[0]
	c.StartFaulty(cluster.FaultyConfig{InstanceID: "b"}, job)
	a.Proxy.Disconnect()
	c.waitForEachItem(job)
	a.Proxy.Restore()

	if n := c.countAttempts("once", func(a *journal.Attempt) bool { return a.RunID == interrupted.RunID }); n != 1 {
		t.Errorf("%v ran %d times", interrupted, n)
	}
	runs := c.ReadLedger("once")
	if !slices.ContainsFunc(runs, func(r admin.Run) bool { return r.ID == interrupted.RunID && r.State == admin.Interrupted }) {
		t.Errorf("the ledger does not show %v as interrupted: %+v", interrupted, runs)
	}
}

// The holder's watches are stalled when its lease is revoked, so only etcd can refuse its checkpoint.
func TestAStaleHolderCannotSaveACheckpoint(t *testing.T) {
	t.Parallel()
	c := newTestCluster(t)
	c.allowOverlap = true
	saved := make(chan error, 2)
	replaced, replace := context.WithCancel(t.Context())
	defer replace()
	job := shardjob.Job{Name: "copy", Handler: func(ctx context.Context, s *shardjob.Shard) error {
		switch {
		case s.Recovered:
			return s.SaveCheckpoint(ctx, []byte("successor"))
		case s.Checkpoint() == nil:
			saved <- s.SaveCheckpoint(ctx, []byte("first"))
			<-replaced.Done()
			saved <- s.SaveCheckpoint(context.WithoutCancel(ctx), []byte("stale"))
		}
		return nil
	}}
	a := c.StartFaulty(cluster.FaultyConfig{InstanceID: "a"}, job)
	request := c.triggerWithRetry("copy")
	c.RequireNoError(receiveValue(t, "the first checkpoint", saved))
	c.StartFaulty(cluster.FaultyConfig{InstanceID: "b"}, job)

	release := c.revokeLeases(a)
	c.RequireOutcome(request, admin.Succeeded)
	replace()
	if err := receiveValue(t, "the stale checkpoint", saved); !errors.Is(err, shardjob.ErrLeaseLost) {
		t.Errorf("the stale holder's save returned %v, want ErrLeaseLost", err)
	}
	release()
	testbed.WaitUntil(t, "a to rejoin", func() bool { return a.CountLeases() > 1 })

	c.RequireOutcome(c.triggerWithRetry("copy"), admin.Succeeded)
	var seen []string
	for _, a := range c.Attempts().ForJob("copy") {
		seen = append(seen, a.Checkpoint)
	}
	if want := []string{"", "first", "successor"}; !slices.Equal(seen, want) {
		t.Errorf("the attempts started from %q, want %q", seen, want)
	}
	if stored := c.GetKeys("execution/copy/checkpoints/", clientv3.WithPrefix()).Kvs; len(stored) != 1 || !bytes.Contains(stored[0].Value, []byte("successor")) {
		t.Errorf("etcd has %v, want the successor's checkpoint", stored)
	}
}

func TestASecondProcessWithTheSameIDWaitsAndReportsIt(t *testing.T) {
	t.Parallel()
	c := newTestCluster(t)
	job := newEverySecondJob("tick", 2)
	first := c.StartFaulty(cluster.FaultyConfig{InstanceID: "same"}, job)
	second := c.PrepareFaulty(cluster.FaultyConfig{InstanceID: "same"}, job)
	second.Start()
	c.WaitForError(second.Ready, "the instance id is in use by process")
	second.WaitForLog("level=WARN", "waiting until it stops")
	c.waitForEachItem(job)
	if second.CountLeases() != 0 {
		t.Fatal("two processes have joined under one id")
	}

	first.Stop()
	second.WaitUntilHealthy()
	c.waitForEachItem(job)
	c.requireUninterrupted(first, second)
}

func TestALeaseSurvivesASlowEtcd(t *testing.T) {
	t.Parallel()
	c := newTestCluster(t)
	job := newEverySecondJob("tick", 1)
	a := c.StartFaulty(cluster.FaultyConfig{InstanceID: "a", LeaseTTL: 10 * time.Second}, job)
	a.Proxy.Delay(1100 * time.Millisecond) // a round trip exceeds the renewal interval
	slowed := time.Now()
	testbed.WaitUntil(t, "a run more than a TTL later", func() bool {
		return c.countAttempts("tick", func(a *journal.Attempt) bool { return a.Start.Sub(slowed) > 10*time.Second }) > 0
	})
	a.Proxy.Restore()
	c.requireUninterrupted(a)
}

package failover_test

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/journal"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

func TestARunIsNotRepeatedWhenTheWriteOfItsResultFails(t *testing.T) {
	t.Parallel()
	c := newTestCluster(t)
	var failures atomic.Int64
	job := newEverySecondJob("tick", 1)
	job.Handler = func(context.Context, *shardjob.Shard) error {
		if len(c.Attempts().ForJob("tick")) == 1 {
			failures.Store(7) // about a second of retries
		}
		return nil
	}
	a := c.PrepareFaulty(cluster.FaultyConfig{InstanceID: "a"}, job)
	a.Intercept(func(call cluster.RPC, send func() error) error {
		if call.Puts("/commits/") && failures.Add(-1) >= 0 {
			return errInjected
		}
		return send()
	})
	a.Start()
	c.WaitForAttempts("tick", 3)
	a.WaitForLog("storing runs", "injected fault")
	a.WaitUntilHealthy()
	c.requireUninterrupted(a)
}

func TestARunIsNotRepeatedWhenEveryWriteLosesItsFirstReply(t *testing.T) {
	t.Parallel()
	c := newTestCluster(t)
	few, many := newEverySecondJob("few", 1), newEverySecondJob("many", 8)
	a := c.PrepareFaulty(cluster.FaultyConfig{InstanceID: "a"}, few, many)
	var commits atomic.Int64
	a.Intercept(func(call cluster.RPC, send func() error) error {
		if err := send(); err != nil || !call.Puts("/commits/") || commits.Add(1)%2 == 0 {
			return err
		}
		return errInjected
	})
	a.Start()
	for range 3 {
		c.waitForEachItem(few, many)
	}
	c.RequireOutcome(c.triggerWithRetry("many"), admin.Succeeded)
	if n := c.countAttempts("many", func(a *journal.Attempt) bool { return a.Request != "" }); n != many.Shards {
		t.Errorf("the trigger made %d attempts, want %d", n, many.Shards)
	}
	c.requireUninterrupted(a)
}

func TestAStalledWatchStartsOnlyWhatWasClaimedAndCatchesUpAfterCompaction(t *testing.T) {
	t.Parallel()
	c, _ := newTestClusterWithEtcd(t, testbed.Options{})
	paused, deleted, added := newEverySecondJob("paused", 1), newEverySecondJob("deleted", 1), newEverySecondJob("added", 1)
	a := c.StartFaulty(cluster.FaultyConfig{InstanceID: "a"}, paused, deleted)
	c.waitForEachItem(paused, deleted)

	release := cluster.StallWatches(a)
	c.Must(c.Etcd.Put(t.Context(), c.Key("config/paused/paused"), "true"))
	edit := c.Must(c.Etcd.Put(t.Context(), c.Key("config/deleted/deleted"), "true"))
	edited := time.Now()
	c.RequireNoError(a.Register(added))
	c.Must(c.Etcd.Compact(t.Context(), edit.Header.Revision))
	c.WaitForError(a.Health, "watch: ")
	release()

	c.waitForEachItem(added)
	testbed.WaitUntil(t, "the job to be deleted", func() bool { return c.GetKeys("config/deleted/", clientv3.WithPrefix()).Count == 0 })
	for _, job := range []string{"paused", "deleted"} {
		if n := c.countAttempts(job, func(a *journal.Attempt) bool { return a.Start.After(edited) }); n > 1 {
			t.Errorf("%s started %d times after its edit", job, n)
		}
	}
	a.WaitUntilHealthy()
	if a.CountLeases() != 1 {
		t.Error("the instance lost its lease")
	}
}

func TestAWatchRecoversWhenItsRevisionWasCompacted(t *testing.T) {
	t.Parallel()
	c, _ := newTestClusterWithEtcd(t, testbed.Options{})
	job := newEverySecondJob("tick", 1)
	c.Must(c.Etcd.Put(t.Context(), c.Key("config/tick/paused"), "true"))
	a := c.StartFaulty(cluster.FaultyConfig{InstanceID: "a"}, job)

	a.Proxy.Disconnect()
	c.Must(c.Etcd.Delete(t.Context(), c.Key("config/tick/paused")))
	later := c.Must(c.Etcd.Put(t.Context(), "another tenant's key", ""))
	c.Must(c.Etcd.Compact(t.Context(), later.Header.Revision))
	a.Proxy.Restore()

	c.waitForEachItem(job)
	a.WaitUntilHealthy()
	c.requireUninterrupted(a)
}

func TestASuccessorLeadsThoughItsFirstReadsFail(t *testing.T) {
	t.Parallel()
	c := newTestCluster(t)
	job := newEverySecondJob("tick", 6)
	a := c.StartFaulty(cluster.FaultyConfig{InstanceID: "a", LeaseTTL: cluster.ShortTTL}, job)
	c.waitForCandidates("a")
	b := c.StartFaulty(cluster.FaultyConfig{InstanceID: "b"}, job)
	c.waitForCandidates("a", "b")
	instanceC := c.StartFaulty(cluster.FaultyConfig{InstanceID: "c"}, job)
	c.waitForAttemptOn(a, b, instanceC)

	failures := map[string]*atomic.Int64{"/leader/": {}, "/parts/": {}, "/items/": {}}
	b.Intercept(func(call cluster.RPC, send func() error) error {
		for keys, n := range failures {
			if call.Reads(keys) && n.Add(1) <= 2 {
				return errInjected
			}
		}
		return send()
	})
	a.Proxy.Disconnect()
	c.waitForLeaseExpiry(a)

	c.waitForEachItem(job)
	c.RequireOutcome(c.triggerWithRetry("tick"), admin.Succeeded)
	b.WaitForLog("election", "injected fault")
	b.WaitUntilHealthy()
	a.Proxy.Restore()
}

func TestACampaignThatTimesOutIsRetried(t *testing.T) {
	t.Parallel()
	c := newTestCluster(t)
	job := newEverySecondJob("tick", 1)
	a := c.PrepareFaulty(cluster.FaultyConfig{InstanceID: "a"}, job)
	var campaigns atomic.Int64
	a.Intercept(func(call cluster.RPC, send func() error) error {
		if call.Puts("/leader/") && campaigns.Add(1) == 1 {
			return call.Block()
		}
		return send()
	})
	a.Start()
	c.waitForEachItem(job)
	a.WaitForLog("election", "does not answer")
}

func TestADelayedCatalogWriteDoesNotOverwriteANewerOne(t *testing.T) {
	t.Parallel()
	c := newTestCluster(t)
	a := c.StartFaulty(cluster.FaultyConfig{InstanceID: "a"})
	a.WaitUntilHealthy()
	// Both names hash to one catalog, so a late write of the first declaration would remove the second job.
	first, second := newEverySecondJob("job-1", 1), newEverySecondJob("job-14", 1)
	delayed := make(chan func() error, 1)
	var isDelayed atomic.Bool
	a.Intercept(func(call cluster.RPC, send func() error) error {
		if call.Puts("/servers/jobs/") && !isDelayed.Swap(true) {
			delayed <- call.SendDelayed
			return errInjected
		}
		return send()
	})
	c.RequireNoError(a.Register(first))
	deliver := receiveValue(t, "the first declaration", delayed)
	c.RequireNoError(a.Register(second))
	c.waitForEachItem(first, second)
	before := c.GetKeys("servers/jobs/", clientv3.WithPrefix()).Kvs
	if len(before) != 1 {
		t.Fatalf("the jobs are in %d catalogs, and the test needs them in one", len(before))
	}

	c.RequireNoError(deliver())
	if after := c.GetKeys("servers/jobs/", clientv3.WithPrefix()).Kvs[0]; after.ModRevision != before[0].ModRevision {
		t.Errorf("the catalog went from %s to %s", before[0].Value, after.Value)
	}
}

func TestManuallyChangedKeysAreRestored(t *testing.T) {
	t.Parallel()
	for name, newOp := range map[string]func(*testCluster) clientv3.Op{
		"live key deleted":      func(c *testCluster) clientv3.Op { return clientv3.OpDelete(c.Key("servers/live/a")) },
		"live key overwritten":  func(c *testCluster) clientv3.Op { return clientv3.OpPut(c.Key("servers/live/a"), "manual") },
		"commit count deleted":  func(c *testCluster) clientv3.Op { return clientv3.OpDelete(c.Key("commits/a")) },
		"election keys deleted": func(c *testCluster) clientv3.Op { return clientv3.OpDelete(c.Key("leader/"), clientv3.WithPrefix()) },
		"leader's key deleted": func(c *testCluster) clientv3.Op {
			return clientv3.OpDelete(string(c.GetKeys("leader/", clientv3.WithFirstCreate()...).Kvs[0].Key))
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := newTestCluster(t)
			c.allowOverlap = true
			job := newEverySecondJob("tick", 6)
			a := c.StartFaulty(cluster.FaultyConfig{InstanceID: "a"}, job)
			c.waitForCandidates("a")
			b := c.StartFaulty(cluster.FaultyConfig{InstanceID: "b"}, job)
			c.waitForAttemptOn(a, b)

			c.Must(c.Etcd.Do(t.Context(), newOp(c)))
			instanceC := c.StartFaulty(cluster.FaultyConfig{InstanceID: "c"}, job)
			c.waitForEachItem(job)
			c.waitForAttemptOn(a, b, instanceC)
			c.RequireOutcome(c.triggerWithRetry("tick"), admin.Succeeded)
			testbed.WaitUntil(t, "three candidates", func() bool { return c.GetKeys("leader/", clientv3.WithPrefix()).Count == 3 })
			a.WaitUntilHealthy()
			b.WaitUntilHealthy()
		})
	}
}

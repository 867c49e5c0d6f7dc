package failover_test

import (
	"context"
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

// newBlockingJob returns a job whose runs block until done ends or they are cancelled.
func newBlockingJob(done context.Context) shardjob.Job {
	return shardjob.Job{Name: "open", Handler: func(ctx context.Context, _ *shardjob.Shard) error {
		select {
		case <-done.Done():
		case <-ctx.Done():
		}
		return ctx.Err()
	}}
}

func TestAChangeOfEtcdsLeaderCancelsNothing(t *testing.T) {
	t.Parallel()
	c, etcd := newTestClusterWithEtcd(t, testbed.Options{Members: 3})
	done, finish := context.WithCancel(t.Context())
	defer finish()
	tick, config := newEverySecondJob("tick", 4), etcd.ClientConfig()
	const ttl = 12 * time.Second
	a := c.StartFaulty(cluster.FaultyConfig{InstanceID: "a", LeaseTTL: ttl, Client: &config}, tick, newBlockingJob(done))
	request := c.triggerWithRetry("open")
	c.WaitForAttempts("open", 1)

	etcd.MoveLeader()
	c.waitForEachItem(tick)
	etcd.WaitForLeader().Kill()
	for killed := time.Now(); time.Since(killed) < ttl; {
		c.waitForEachItem(tick)
	}
	finish()
	c.RequireOutcome(request, admin.Succeeded)
	c.requireUninterrupted(a)
}

// The instance's watches, lease renewals and campaign all use the member that fails.
func TestAnInstanceFailsOverToAnotherEtcdMember(t *testing.T) {
	t.Parallel()
	for name, fail := range map[string]func(*testbed.Member){
		"partitioned": (*testbed.Member).Isolate,
		"frozen":      (*testbed.Member).Freeze,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			etcd := testbed.StartCluster(t, testbed.Options{Members: 3, PeerProxies: true})
			healthy := etcd.WaitForLeader()
			failing := etcd.Members[(slices.Index(etcd.Members, healthy)+1)%3]
			c := dialTestCluster(t, etcd.ClientConfig(healthy.Endpoint), testbed.NewNamespace(t))
			leader := c.StartFaulty(cluster.FaultyConfig{InstanceID: "leader"})
			c.waitForCandidates("leader")

			config := etcd.ClientConfig(failing.Endpoint)
			config.DialKeepAliveTime = 0 // the client's default, with which gRPC never disconnects from an unresponsive member
			tick := newEverySecondJob("tick", 2)
			b := c.StartFaulty(cluster.FaultyConfig{InstanceID: "b", LeaseTTL: 12 * time.Second, Client: &config}, tick)
			c.waitForCandidates("leader", "b")
			c.waitForEachItem(tick)
			b.Etcd.SetEndpoints(etcd.Endpoints()...)

			fail(failing)
			leader.Stop()
			b.WaitForLog("leading the namespace")
			c.RequireOutcome(c.triggerWithRetry("tick"), admin.Succeeded)
			c.waitForEachItem(tick)
			c.requireUninterrupted(b)
			failing.Kill()
		})
	}
}

func TestInstancesRejoinAfterAllOfEtcdRestarts(t *testing.T) {
	t.Parallel()
	c, etcd := newTestClusterWithEtcd(t, testbed.Options{})
	tick, long := newEverySecondJob("tick", 8), shardjob.Job{Name: "long", Handler: blockUntilCancelled}
	short := c.StartFaulty(cluster.FaultyConfig{InstanceID: "short", LeaseTTL: cluster.ShortTTL}, tick, long)
	longLease := c.StartFaulty(cluster.FaultyConfig{InstanceID: "patient"}, tick)
	request := c.triggerWithRetry("long")
	c.WaitForAttempts("long", 1)
	c.waitForAttemptOn(short, longLease)

	etcd.Kill()
	c.WaitForError(short.Health, shardjob.ErrLeaseLost.Error())
	etcd.Restart()

	c.RequireOutcome(request, admin.Succeeded)
	c.waitForEachItem(tick)
	c.waitForAttemptOn(short, longLease)
	if short.CountLeases() < 2 || longLease.CountLeases() != 1 {
		t.Errorf("the short lease joined %d times and the long one %d, want only the short one to rejoin", short.CountLeases(), longLease.CountLeases())
	}
	short.WaitUntilHealthy()
	longLease.WaitUntilHealthy()
}

func TestInstancesDetectARestoredSnapshotAndApplyLaterEdits(t *testing.T) {
	t.Parallel()
	for name, ttl := range map[string]time.Duration{"within the lease": longTTL, "after the lease": cluster.ShortTTL} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c, etcd := newTestClusterWithEtcd(t, testbed.Options{})
			c.allowOverlap, c.allowLedgerMismatch = true, true
			job, clock := newEverySecondJob("job", 4), newEverySecondJob("clock", 1)
			a := c.StartFaulty(cluster.FaultyConfig{InstanceID: "a", LeaseTTL: ttl}, job, clock)
			b := c.StartFaulty(cluster.FaultyConfig{InstanceID: "b", LeaseTTL: ttl}, job, clock)
			c.waitForAttemptOn(a, b)
			snapshot := etcd.SaveSnapshot()
			c.WaitForAttempts("clock", len(c.Attempts().ForJob("clock"))+10)
			c.RequireNoError(c.Admin.SetCron(t.Context(), "job", "0 0 1 1 *"))

			etcd.Kill()
			if ttl == cluster.ShortTTL {
				c.WaitForError(a.Health, shardjob.ErrLeaseLost.Error())
				c.WaitForError(b.Health, shardjob.ErrLeaseLost.Error())
			}
			restored := time.Now()
			etcd.Restore(snapshot)
			a.WaitForLog("revision went backwards")
			b.WaitForLog("revision went backwards")
			c.waitForEachItem(job) // the restore has reverted the edit
			c.waitForAttemptOn(a, b)

			c.RetryCall("a pause", func(ctx context.Context) error { return c.Admin.Pause(ctx, "job") })
			paused := time.Now()
			c.WaitForAttempts("clock", len(c.Attempts().ForJob("clock"))+4)
			for item := range job.Shards {
				late := c.countAttempts("job", func(a *journal.Attempt) bool { return a.Item == item && a.Fire.After(paused) })
				old := c.countAttempts("job", func(a *journal.Attempt) bool {
					return a.Item == item && a.Start.After(restored) && a.Fire.Before(restored)
				})
				if late > 1 || old > 2 {
					t.Errorf("item %d ran %d fires from after the pause, and replayed %d from before the restore", item, late, old)
				}
			}
		})
	}
}

// This runs only on the etcd in go.mod: with 3.4.23, clientv3 cannot refresh a token.
func TestWatchesAndLeasesSurviveAnExpiredAuthToken(t *testing.T) {
	t.Parallel()
	etcd := testbed.StartCluster(t, testbed.Options{})
	etcd.EnableAuth("root's password")
	c := dialTestCluster(t, etcd.ClientConfig(), "billing")
	c.ClientConfig.Username, c.ClientConfig.Password = "billing", "a password"
	c.Must(c.Etcd.UserAdd(t.Context(), c.ClientConfig.Username, c.ClientConfig.Password))
	c.Must(c.Etcd.RoleAdd(t.Context(), "billing"))
	c.Must(c.Etcd.RoleGrantPermission(t.Context(), "billing", c.Key(""), clientv3.GetPrefixRangeEnd(c.Key("")), clientv3.PermissionType(clientv3.PermReadWrite)))
	c.Must(c.Etcd.UserGrantRole(t.Context(), "billing", "billing"))

	tick := newEverySecondJob("tick", 2)
	a := c.StartFaulty(cluster.FaultyConfig{InstanceID: "a"}, tick)
	c.waitForCandidates("a")
	const ttl = 6 * time.Second
	b := c.StartFaulty(cluster.FaultyConfig{InstanceID: "b", LeaseTTL: ttl}, tick)
	c.waitForAttemptOn(a, b)

	// Setting a password, even the same one, invalidates the user's tokens.
	c.Must(c.Etcd.UserChangePassword(t.Context(), c.ClientConfig.Username, c.ClientConfig.Password))
	expired := time.Now()
	a.Stop() // as the leader, b needs new watches
	c.RequireOutcome(c.triggerWithRetry("tick"), admin.Succeeded)
	for time.Since(expired) < ttl {
		c.waitForEachItem(tick)
	}
	b.WaitUntilHealthy()
	c.requireUninterrupted(a, b)
}

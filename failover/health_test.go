package failover_test

import (
	"context"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

func TestReadyAndHealthReportTheCause(t *testing.T) {
	t.Parallel()
	c := newTestCluster(t)
	done, finish := context.WithCancel(t.Context())
	defer finish()
	tick := newEverySecondJob("tick", 1)
	a := c.PrepareFaulty(cluster.FaultyConfig{InstanceID: "a"}, tick, newBlockingJob(done))
	c.WaitForError(a.Ready, "Run has not been called")
	a.Start()
	a.WaitUntilHealthy()
	c.waitForEachItem(tick)

	a.Proxy.Blackhole()
	c.WaitForError(a.Ready, "etcd at "+a.Proxy.Addr()+" does not answer")
	c.WaitForError(a.Health, "storing runs: etcd at "+a.Proxy.Addr()+" does not answer")
	a.Proxy.Restore()
	a.WaitUntilHealthy()

	damaged := c.Key("config/damaged/active")
	c.Must(c.Etcd.Put(t.Context(), damaged, "not JSON"))
	c.RequireNoError(a.Register(newEverySecondJob("damaged", 1)))
	c.WaitForError(a.Ready, `job "damaged" is not stored yet`)
	c.WaitForError(a.Health, "cannot read "+damaged)
	c.RequireNoError(a.Unregister("damaged"))
	a.WaitUntilHealthy()

	c.triggerWithRetry("open")
	c.WaitForAttempts("open", 1)
	go a.Stop()
	c.WaitForError(a.Ready, "draining")
	finish()
	a.Stop()
	c.WaitForError(a.Health, "the instance has stopped")
}

func TestAnInstanceThatCannotRenewItsLeaseIsNotReady(t *testing.T) {
	t.Parallel()
	c := newTestCluster(t)
	job := newEverySecondJob("tick", 1)
	a := c.StartFaulty(cluster.FaultyConfig{InstanceID: "a", LeaseTTL: cluster.ShortTTL}, job)
	c.waitForEachItem(job)
	a.Proxy.Blackhole()
	c.WaitForError(a.Health, "lease: "+shardjob.ErrLeaseLost.Error())
	testbed.WaitUntil(t, "the instance not to be ready", func() bool { return a.Ready() != nil })
	a.Proxy.Restore()
	a.WaitUntilHealthy()
}

func TestAnUnreachableEtcdIsLoggedAndDoesNotBlockRun(t *testing.T) {
	t.Parallel()
	t.Run("from the start", func(t *testing.T) {
		t.Parallel()
		c := newTestCluster(t)
		a := c.PrepareFaulty(cluster.FaultyConfig{InstanceID: "a"}, newEverySecondJob("tick", 1))
		a.Proxy.Disconnect()
		a.Start()
		a.WaitForLog("level=WARN", "etcd at "+a.Proxy.Addr()+" does not answer", "connection refused")
		c.WaitForError(a.Ready, "not a member")
		a.Stop()
	})
	t.Run("while it holds items", func(t *testing.T) {
		t.Parallel()
		c := newTestCluster(t)
		c.allowLedgerMismatch = true // its last results are never stored
		job := newEverySecondJob("tick", 2)
		// The lease TTL exceeds WaitTimeout, so the test fails if Run waits for the lease to expire.
		a := c.StartFaulty(cluster.FaultyConfig{InstanceID: "a", LeaseTTL: 5 * testbed.WaitTimeout}, job)
		c.waitForEachItem(job)
		a.Proxy.Blackhole()
		a.Stop()
		a.WaitForLog("level=WARN", "does not answer")
	})
}

func TestAnInstanceReconnectsDespiteAOneHourClientBackoff(t *testing.T) {
	t.Parallel()
	c := newTestCluster(t)
	proxy := testbed.NewProxy(t, c.ClientConfig.Endpoints[0])
	proxy.Disconnect()
	config := clientv3.Config{Endpoints: []string{proxy.Addr()}, Logger: zap.NewNop(), DialOptions: []grpc.DialOption{
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: backoff.Config{BaseDelay: time.Hour, MaxDelay: time.Hour}, MinConnectTimeout: time.Minute}),
	}}
	a := c.PrepareFaulty(cluster.FaultyConfig{InstanceID: "a", Client: &config}, newEverySecondJob("tick", 1))
	a.Start()
	a.WaitForLog("does not answer", "connection refused")
	proxy.Restore()
	a.WaitUntilReady()
}

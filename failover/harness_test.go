package failover_test

import (
	"context"
	"flag"
	"fmt"
	"os"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/journal"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

// longTTL is the default, for an instance that must keep its lease.
const longTTL = 30 * time.Second

// errInjected is an error that clientv3 does not retry.
var errInjected = status.Error(codes.Internal, "injected fault")

func TestMain(m *testing.M) {
	// These tests mostly wait for leases and fires, so more can run in parallel than there are cores.
	if err := flag.Set("test.parallel", "12"); err != nil {
		panic(err)
	}
	os.Exit(m.Run())
}

// testCluster records every handler call, and checks the journal after its instances have stopped.
type testCluster struct {
	*cluster.Cluster
	// allowOverlap accepts what a lease that is revoked without notice can cause: an overlap, in either token order.
	allowOverlap bool
	// allowLedgerMismatch accepts what a restored etcd, a skewed clock or a trimmed ledger can cause.
	allowLedgerMismatch bool
}

func newTestCluster(t *testing.T) *testCluster {
	return dialTestCluster(t, testbed.NewClientConfig(testbed.GetSharedEtcd(t).Endpoint()), testbed.NewNamespace(t))
}

func newTestClusterWithEtcd(t *testing.T, options testbed.Options) (*testCluster, *testbed.Cluster) {
	etcd := testbed.StartCluster(t, options)
	return dialTestCluster(t, etcd.ClientConfig(), testbed.NewNamespace(t)), etcd
}

func dialTestCluster(t *testing.T, config clientv3.Config, namespace string) *testCluster {
	c := &testCluster{Cluster: cluster.Dial(t, config, namespace)}
	c.Defaults = shardjob.Config{LeaseTTL: longTTL, DrainTimeout: 2 * time.Second, Middleware: []shardjob.Middleware{c.Recorder.WrapHandler}}
	t.Cleanup(c.checkJournal)
	return c
}

// checkJournal checks the guarantees that hold after any fault. Every scheduled job here fires each second.
func (c *testCluster) checkJournal() {
	jobs := map[string]bool{}
	for _, a := range c.Attempts() {
		jobs[a.Job] = true
	}
	for job := range jobs {
		var violations []journal.Violation
		var ledger []admin.Run
		if !c.allowOverlap {
			violations = append(violations, journal.Overlap, journal.StaleToken)
		}
		if !c.allowLedgerMismatch {
			violations = append(violations, journal.RepeatWithoutRecovered, journal.WrongAttemptNumber)
			if !c.T.Failed() && c.GetKeys("config/"+job+"/active").Count > 0 {
				violations, ledger = append(violations, journal.LostRun, journal.MissingResult, journal.WrongResult), c.ReadLedger(job)
			}
		}
		if err := c.Attempts().ForJob(job).CheckInferred(time.Second, ledger).Err(violations...); len(violations) > 0 && err != nil {
			c.T.Error(err)
		}
	}
}

// requireUninterrupted fails the test if a handler was cancelled or recovered, or one of instances lost its lease.
func (c *testCluster) requireUninterrupted(instances ...*cluster.FaultyInstance) {
	c.T.Helper()
	for _, a := range c.Attempts() {
		if a.Cause != nil || a.Recovered {
			c.T.Errorf("%v was interrupted", a)
		}
	}
	for _, in := range instances {
		if in.CountLeases() != 1 || in.Log.Contains(shardjob.ErrLeaseLost.Error()) {
			c.T.Errorf("%s lost its lease", in.ID)
		}
	}
}

func (c *testCluster) countAttempts(job string, match func(*journal.Attempt) bool) int {
	return len(c.Attempts().ForJob(job).Filter(match))
}

// waitForEachItem waits until every item of jobs has run a scheduled fire that is in the future now.
func (c *testCluster) waitForEachItem(jobs ...shardjob.Job) {
	c.T.Helper()
	now := time.Now()
	for _, job := range jobs {
		for item := range job.Shards {
			c.WaitForMatches(fmt.Sprintf("item %d of %s to fire", item, job.Name), 1, func(a *journal.Attempt) bool {
				return a.Job == job.Name && a.Item == item && a.Request == "" && a.Fire.After(now)
			})
		}
	}
}

// waitForAttemptOn waits until each of instances has started another attempt.
func (c *testCluster) waitForAttemptOn(instances ...*cluster.FaultyInstance) {
	c.T.Helper()
	now := time.Now()
	for _, in := range instances {
		c.WaitForMatches("an attempt on "+in.ID, 1, func(a *journal.Attempt) bool { return a.Instance == in.ID && a.Start.After(now) })
	}
}

func (c *testCluster) waitForLeaseExpiry(instances ...*cluster.FaultyInstance) {
	c.T.Helper()
	for _, in := range instances {
		testbed.WaitUntil(c.T, "the lease of "+in.ID+" to expire", func() bool { return c.GetKeys("servers/live/"+in.ID).Count == 0 })
	}
}

// revokeLeases revokes the leases of instances. Their watches are stalled until resume is called, so that none takes
// over from another in between.
func (c *testCluster) revokeLeases(instances ...*cluster.FaultyInstance) (resume func()) {
	c.T.Helper()
	resume = cluster.StallWatches(instances...)
	for _, in := range instances {
		for _, kv := range c.GetKeys("servers/live/" + in.ID).Kvs {
			c.Must(c.Etcd.Revoke(c.T.Context(), clientv3.LeaseID(kv.Lease)))
		}
	}
	return resume
}

// waitForCandidates waits until the election has exactly the candidates ids, the leader first.
func (c *testCluster) waitForCandidates(ids ...string) {
	c.T.Helper()
	testbed.WaitUntil(c.T, fmt.Sprint("the candidates ", ids), func() bool {
		var candidates []string
		for _, kv := range c.GetKeys("leader/", clientv3.WithPrefix(), clientv3.WithSort(clientv3.SortByCreateRevision, clientv3.SortAscend)).Kvs {
			candidates = append(candidates, string(kv.Value))
		}
		return slices.Equal(candidates, ids)
	})
}

var lastRequestID atomic.Int64

// triggerWithRetry is SendTrigger for an etcd that may be unreachable.
func (c *testCluster) triggerWithRetry(job string) (request admin.Request) {
	c.T.Helper()
	options := admin.TriggerOptions{ID: fmt.Sprint("r", lastRequestID.Add(1))}
	c.RetryCall("a trigger of "+job, func(ctx context.Context) (err error) {
		request, err = c.Admin.Trigger(ctx, job, options)
		return err
	})
	return request
}

func receiveValue[T any](t *testing.T, description string, from <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-from:
	case <-time.After(testbed.WaitTimeout):
		t.Fatalf("receiving %s timed out after %v", description, testbed.WaitTimeout)
	}
	return value
}

func newEverySecondJob(name string, shards int) shardjob.Job {
	return shardjob.Job{Name: name, Cron: cluster.EverySecond, Shards: shards, Handler: cluster.Succeed}
}

// blockUntilCancelled is a handler that blocks until ctx ends, unless its run is recovered.
func blockUntilCancelled(ctx context.Context, s *shardjob.Shard) error {
	if !s.Recovered {
		<-ctx.Done()
	}
	return ctx.Err()
}

package shardjob_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/shardjobtest"
)

func TestAFollowerGetsTheBufferedResultsOfACrashedHolder(t *testing.T) {
	t.Parallel()
	for _, scenario := range []string{"no instance is left", "the job is deleted"} {
		t.Run(scenario, func(t *testing.T) {
			c := newTestCluster(t)
			var mu sync.Mutex
			deliveryCounts := map[string]int{}
			follow := func(ctx context.Context) error {
				return c.Admin.FollowRuns(ctx, admin.FollowOptions{Name: "audit", Logger: c.Log.Logger}, func(_ context.Context, runs []admin.Run) error {
					mu.Lock()
					defer mu.Unlock()
					for _, run := range runs {
						deliveryCounts[run.ID]++
					}
					return nil
				})
			}
			stopFollower := c.RunInBackground(follow)
			c.WaitForFollower("audit")
			if scenario == "the job is deleted" {
				stopFollower() // so that only Delete can flush the results
			}

			// The crash happens in the first run that starts while results are buffered.
			crashed := make(chan struct{})
			var in *shardjobtest.Instance
			in = c.Prepare(shardjob.Config{LeaseTTL: cluster.ShortTTL}, c.NewJob("tick", 1, func(ctx context.Context, _ *shardjob.Shard) error {
				sheets, err := c.Etcd.Get(ctx, c.Key("sheets/"), clientv3.WithPrefix())
				if err != nil {
					return err
				}
				for _, kv := range sheets.Kvs {
					if kv.ModRevision == getMaxModRevision(c, kv.ModRevision) && strings.Contains(string(kv.Value), `"recent"`) {
						in.Crash()
						close(crashed)
						<-ctx.Done()
						return context.Cause(ctx)
					}
				}
				return nil
			}))
			in.Start(context.Background())
			<-crashed
			succeeded := c.Must(c.Admin.Runs(c.Ctx, "tick", newStateQuery(admin.Succeeded)))
			if len(succeeded) == 0 {
				t.Fatal("no result is stored")
			}
			if scenario == "the job is deleted" {
				testbed.WaitUntil(t, "the lease to expire", func() bool { return len(c.Must(c.Admin.Instances(c.Ctx))) == 0 })
				ctx, cancel := context.WithTimeout(c.Ctx, 3*time.Second)
				defer cancel()
				if err := c.Admin.Delete(ctx, "tick"); !errors.Is(err, context.DeadlineExceeded) {
					t.Fatalf("got %v from Delete, want it to wait for the follower", err)
				}
				c.RunInBackground(follow)
				c.RequireNoError(c.Admin.Delete(c.Ctx, "tick"))
			}
			testbed.WaitUntilNoError(t, "the follower to get each result once", func() error {
				mu.Lock()
				defer mu.Unlock()
				if i := slices.IndexFunc(succeeded, func(run admin.Run) bool { return deliveryCounts[run.ID] != 1 }); i >= 0 {
					return fmt.Errorf("run %s was delivered %d times", succeeded[i].ID, deliveryCounts[succeeded[i].ID])
				}
				return nil
			})
		})
	}
}

// getMaxModRevision returns the maximum of rev and the revisions of the namespace's item records and sheets.
func getMaxModRevision(c *testCluster, rev int64) int64 {
	for _, prefix := range []string{"/execution/tick/items/", "/sheets/"} {
		if response, err := c.Etcd.Get(c.Ctx, "/shardjob/"+c.Namespace+prefix, clientv3.WithPrefix()); err == nil {
			for _, kv := range response.Kvs {
				rev = max(rev, kv.ModRevision)
			}
		}
	}
	return rev
}

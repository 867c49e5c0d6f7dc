package shardjob_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/sharding"
	"github.com/shardjob/shardjob/shardjobtest"
)

func blockUntilCancelled(ctx context.Context, _ *shardjob.Shard) error {
	<-ctx.Done()
	return context.Cause(ctx)
}

func openRouter(c *cluster.Cluster, job string) *admin.Router {
	router := c.Must(c.Admin.NewRouter(c.Ctx, job))
	c.T.Cleanup(router.Close)
	return router
}

// findItemKeys returns one key of each item.
func findItemKeys(count int) []string {
	keys := make([]string, count)
	for index, found := 0, 0; found < count; index++ {
		key := "tenant-" + strconv.Itoa(index)
		if item := sharding.FindItem(key, count); keys[item] == "" {
			keys[item] = key
			found++
		}
	}
	return keys
}

// waitForRoutes waits until router and Holds agree on each of count items, and every instance has an equal share.
func waitForRoutes(t testing.TB, router *admin.Router, job string, count int, instances ...*shardjobtest.Instance) {
	keys := findItemKeys(count)
	testbed.WaitUntilNoError(t, "the routes", func() error {
		itemCounts := map[string]int{}
		for item, key := range keys {
			owner, exists := router.Lookup(key)
			if !exists || owner.Item != item {
				return fmt.Errorf("item %d has the owner %+v", item, owner)
			}
			for _, instance := range instances {
				token, isHeld := instance.Holds(job, key)
				if isHeld != (instance.ID == owner.Instance) || isHeld && (token != owner.Token || owner.Address != instance.Config().Address) {
					return fmt.Errorf("item %d has the owner %+v, and Holds of %s returned %d, %t", item, owner, instance.ID, token, isHeld)
				}
			}
			itemCounts[owner.Instance]++
		}
		if slices.ContainsFunc(instances, func(instance *shardjobtest.Instance) bool { return itemCounts[instance.ID] != count/len(instances) }) {
			return fmt.Errorf("the item counts are %v", itemCounts)
		}
		return nil
	})
}

func waitForNoOwner(t testing.TB, router *admin.Router, key string) {
	testbed.WaitUntil(t, "the key to have no owner", func() bool { _, exists := router.Lookup(key); return !exists })
}

func TestARouterFollowsJoinsCountChangesCrashesAndDeletion(t *testing.T) {
	for name, job := range map[string]shardjob.Job{
		"continuous": {Name: "job", Shards: 6, Continuous: true, Handler: blockUntilCancelled},
		"scheduled":  {Name: "job", Shards: 6, Cron: cluster.EverySecond, Handler: cluster.Succeed},
	} {
		t.Run(name, func(t *testing.T) {
			c := newTestCluster(t)
			router := openRouter(c.Cluster, "job") // before the job exists
			a := c.Start(shardjob.Config{InstanceID: "a", Address: "10.0.0.1:80"}, job)
			waitForRoutes(t, router, "job", 6, a)
			b := c.Start(shardjob.Config{InstanceID: "b", Address: "10.0.0.2:80", LeaseTTL: cluster.ShortTTL}, job)
			waitForRoutes(t, router, "job", 6, a, b)
			c.PutConfig("job", "shards", "4")
			waitForRoutes(t, router, "job", 4, a, b)
			b.Crash()
			waitForRoutes(t, router, "job", 4, a)
			waitForRoutes(t, openRouter(c.Cluster, "job"), "job", 4, a)

			c.RequireNoError(a.Unregister("job"))
			waitForNoOwner(t, router, "tenant-0")
			testbed.WaitUntil(t, "the owner records to be deleted", func() bool { return c.CountKeys("owners/job/") == 0 })
		})
	}
}

func TestARouterHasNoOwnerDuringAHandoverAndWaitReturnsTheSuccessor(t *testing.T) {
	c := newTestCluster(t)
	cleanup := c.NewGate()
	var lastToken atomic.Int64
	job := shardjob.Job{Name: "job", Continuous: true, Handler: func(ctx context.Context, s *shardjob.Shard) error {
		lastToken.Store(s.Token)
		<-ctx.Done()
		<-cleanup.Opened
		return nil
	}}
	a, router := c.StartInstance("a", job), openRouter(c.Cluster, "job")
	first := c.Must(router.Wait(c.Ctx, "key"))
	testbed.WaitUntil(t, "the handler to start", func() bool { return lastToken.Load() == first.Token })
	c.StartInstance("b", job)
	c.PutKey("servers/disabled/a", "maintenance")
	waitForNoOwner(t, router, "key")
	if _, isHeld := a.Holds("job", "key"); isHeld {
		t.Error("Holds is true for a handler that is cancelled")
	}
	expired, cancel := context.WithTimeout(c.Ctx, time.Millisecond)
	defer cancel()
	if owner, err := router.Wait(expired, "key"); !errors.Is(err, context.DeadlineExceeded) || !strings.Contains(err.Error(), `job "job" has no owner`) {
		t.Errorf("Wait returned %+v, %v while the old handler had not returned", owner, err)
	}
	cleanup.Open()
	if owner := c.Must(router.Wait(c.Ctx, "key")); owner.Instance != "b" || owner.Token <= first.Token {
		t.Errorf("the owner after %+v is %+v", first, owner)
	}

	router.Close()
	if owner, err := router.Wait(c.Ctx, "key"); !errors.Is(err, admin.ErrRouterClosed) {
		t.Errorf("a closed router returned %+v, %v", owner, err)
	}
}

func TestHoldsIsFalseOnAPartitionedInstanceBeforeItsItemMoves(t *testing.T) {
	c := newTestCluster(t)
	job := shardjob.Job{Name: "job", Continuous: true, Handler: blockUntilCancelled}
	a, router := c.StartFaulty(cluster.FaultyConfig{InstanceID: "a", LeaseTTL: cluster.ShortTTL}, job), openRouter(c.Cluster, "job")
	c.Must(router.Wait(c.Ctx, "key"))
	a.Proxy.Blackhole()
	defer a.Proxy.Restore()
	b := c.StartInstance("b", job)
	testbed.WaitUntil(t, "the takeover", func() bool { _, isHeld := b.Holds("job", "key"); return isHeld })
	if _, isHeld := a.Holds("job", "key"); isHeld {
		t.Error("both instances hold the key")
	}
	waitForRoutes(t, router, "job", 1, b)
}

func TestRunsWriteNothingThatRoutersWatch(t *testing.T) {
	c := newTestCluster(t)
	const count = 600 // two partitions
	a := c.Start(shardjob.Config{Address: "10.0.0.1:80"}, shardjob.Job{Name: "job", Shards: count, Handler: cluster.Succeed})
	router := openRouter(c.Cluster, "job")
	waitForRoutes(t, router, "job", count, a)
	revision := c.PutKey("marker", "")
	c.Trigger("job", admin.TriggerOptions{Items: []int{0, count - 1}})
	if changed := c.GetKeys("owners/", clientv3.WithPrefix(), clientv3.WithMinModRev(revision)).Kvs; len(changed) > 0 {
		t.Errorf("a fire wrote %v", changed)
	}
}

func TestADelayedWriteDoesNotRestoreAnOldRoute(t *testing.T) {
	c := newTestCluster(t)
	a := c.PrepareFaulty(cluster.FaultyConfig{InstanceID: "a"}, shardjob.Job{Name: "job", Continuous: true, Handler: blockUntilCancelled})
	delayed, router := make(chan func() error, 1), openRouter(c.Cluster, "job")
	var hasDelayed atomic.Bool
	a.Intercept(func(call cluster.RPC, send func() error) error {
		if call.Puts("owners/job/") && !hasDelayed.Swap(true) {
			delayed <- call.SendDelayed
			return context.DeadlineExceeded
		}
		return send()
	})
	a.Start()
	c.Must(router.Wait(c.Ctx, "key"))
	c.PutConfig("job", "paused", "true")
	waitForNoOwner(t, router, "key")
	c.RequireNoError((<-delayed)())
	if count := c.CountKeys("owners/job/"); count != 0 {
		t.Errorf("the paused job has %d owner records", count)
	}
}

// The test is not parallel, since AllocsPerRun counts the allocations of all goroutines.
func TestLookupDoesNotAllocate(t *testing.T) {
	c := cluster.New(t)
	c.PutKey("owners/job/a/0", `{"v":1,"instance":"a","epoch":1,"count":2,"groups":[{"items":"0-1","token":7}]}`)
	c.PutKey("owners/job/b/0", `{"v":1,"instance":"b","epoch":1,"count":2,"groups":[{"items":"0-1","token":5}]}`)
	c.PutKey("owners/job/c/0", `{"v":1,"instance":"c","epoch":2,"count":0}`)
	router := openRouter(c, "job")
	var owner admin.Owner
	if count := testing.AllocsPerRun(10_000, func() { owner, _ = router.Lookup("tenant-42") }); count != 0 || owner.Token != 7 {
		t.Errorf("Lookup returned %+v with %v allocations, expected token 7 and none", owner, count)
	}
	if err := router.Health(); err == nil || !strings.Contains(err.Error(), "owners/job/c/0") {
		t.Errorf("Health returned %v for a damaged record", err)
	}
	c.Must(c.Etcd.Delete(c.Ctx, c.Key("owners/job/c/0")))
	testbed.WaitUntilNoError(t, "the router to recover", router.Health)
}

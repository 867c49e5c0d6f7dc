package shardjob_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/shardjobtest"
)

// deliveryLog records what the followers of one name received.
type deliveryLog struct {
	mu    sync.Mutex
	lines []string
}

func (h *deliveryLog) add(format string, values ...any) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.lines = append(h.lines, fmt.Sprintf(format, values...))
}

func (h *deliveryLog) waitForLines(c *testCluster, want ...string) {
	c.T.Helper()
	testbed.WaitUntilNoError(c.T, "the follower", func() error {
		h.mu.Lock()
		defer h.mu.Unlock()
		if !slices.Equal(h.lines, want) {
			return fmt.Errorf("got the deliveries %q, want %q", h.lines, want)
		}
		return nil
	})
}

func TestOneProcessFollowsAndTheNextResumesAfterCompaction(t *testing.T) {
	t.Parallel()
	c, h := &testCluster{cluster.NewOn(t, shardjobtest.NewCluster(t).Etcd, "test")}, &deliveryLog{} // a private etcd, since the test compacts it
	c.StartInstance("a", c.NewManualJob("one", 1, nil), c.NewManualJob("two", 1, nil))
	c.Trigger("one", admin.TriggerOptions{ID: "early"})
	var refusals atomic.Int64
	follow := func(process string) func() {
		return c.RunInBackground(func(ctx context.Context) error {
			return c.Admin.FollowRuns(ctx, admin.FollowOptions{Name: "audit", Logger: c.Log.Logger}, func(_ context.Context, runs []admin.Run) error {
				if refusals.Add(1) < 3 {
					return errors.New("not now")
				}
				for _, run := range runs {
					h.add("%s %s %s", process, run.Job, run.Request)
				}
				return nil
			})
		})
	}
	stopFirst := follow("first")
	c.WaitForFollower("audit")
	stopSecond := follow("second")
	c.Trigger("one", admin.TriggerOptions{ID: "1"})
	c.Trigger("two", admin.TriggerOptions{ID: "2"})
	h.waitForLines(c, "first one 1", "first two 2")
	if err := c.Admin.Unfollow(c.Ctx, "", "audit"); !errors.Is(err, admin.ErrFollowing) {
		t.Errorf("Unfollow returned %v while a process followed", err)
	}
	stopFirst()
	c.Trigger("two", admin.TriggerOptions{ID: "3"})
	h.waitForLines(c, "first one 1", "first two 2", "second two 3")
	stopSecond()

	c.Trigger("two", admin.TriggerOptions{ID: "4"})
	c.Trigger("one", admin.TriggerOptions{ID: "5"})
	c.Must(c.Etcd.Compact(c.Ctx, c.Must(c.Etcd.Get(c.Ctx, "x")).Header.Revision, clientv3.WithCompactPhysical()))
	stopThird := follow("third")
	h.waitForLines(c, "first one 1", "first two 2", "second two 3", "third two 4", "third one 5")
	stopThird()
	c.RequireNoError(c.Admin.Unfollow(c.Ctx, "", "audit"))
	if left := c.Must(c.Etcd.Get(c.Ctx, "/shardjob/test/follow", clientv3.WithPrefix())); left.Count > 0 {
		t.Errorf("Unfollow left %v", left.Kvs)
	}
}

func TestTheNextFollowerReceivesAllResultsOfAnInFlightFire(t *testing.T) {
	c, h := newTestCluster(t), &deliveryLog{}
	slow := c.NewGate()
	c.StartInstance("a", c.NewManualJob("quick", 1, nil), c.NewManualJob("job", 2, func(ctx context.Context, s *shardjob.Shard) error {
		if s.Item == 0 {
			return errors.New("boom")
		}
		return slow.Wait(ctx, s)
	}))
	follow := func() func() {
		return c.RunInBackground(func(ctx context.Context) error {
			return c.Admin.FollowFires(ctx, admin.FollowOptions{Name: "fires", Logger: c.Log.Logger}, func(_ context.Context, f admin.Fire) error {
				h.add("%s %v", f.Job, f.Tally)
				return nil
			})
		})
	}
	stop := follow()
	c.WaitForFollower("fires")
	c.SendTrigger("job", admin.TriggerOptions{})
	c.WaitForRuns("job", newStateQuery(admin.Failed), 1)
	c.Trigger("quick", admin.TriggerOptions{})
	h.waitForLines(c, "quick map[succeeded:1]")
	stop()
	follow()
	slow.Open()
	h.waitForLines(c, "quick map[succeeded:1]", "job map[failed:1 succeeded:1]")
}

func TestAFollowerThatHasLostItsLockStoresNoPosition(t *testing.T) {
	c, h := newTestCluster(t), &deliveryLog{}
	c.StartInstance("a", c.NewManualJob("job", 1, nil))
	c.Trigger("job", admin.TriggerOptions{ID: "1"})
	frozen := c.NewGate()
	c.RunInBackground(func(ctx context.Context) error {
		options := admin.FollowOptions{Name: "audit", Job: "job", FromStart: true, LeaseTTL: time.Minute, Logger: c.Log.Logger}
		return c.Admin.FollowRuns(ctx, options, func(ctx context.Context, runs []admin.Run) error {
			h.add("%s", runs[0].Request)
			return frozen.Wait(ctx, nil)
		})
	})
	h.waitForLines(c, "1")
	c.Must(c.Etcd.Delete(c.Ctx, c.Key("execution/job/following/"), clientv3.WithPrefix()))
	frozen.Open()
	h.waitForLines(c, "1", "1")
}

func TestASlowFollowerMissesNothingAndAnUnreadablePageIsAGap(t *testing.T) {
	c, h := newTestCluster(t), &deliveryLog{}
	slow := c.NewGate()
	c.RunInBackground(func(ctx context.Context) error {
		options := admin.FollowOptions{Name: "audit", LeaseTTL: time.Minute, Logger: c.Log.Logger, OnGap: func(_ context.Context, gap admin.Gap) error {
			h.add("gap in %s", gap.Job)
			return nil
		}}
		return c.Admin.FollowRuns(ctx, options, func(ctx context.Context, runs []admin.Run) error {
			for _, run := range runs {
				h.add("%d", run.Item)
			}
			return slow.Wait(ctx, nil)
		})
	})
	c.WaitForFollower("audit")
	put := func(name int, value string) {
		c.Must(c.Etcd.Put(c.Ctx, fmt.Sprintf("/shardjob/%s/execution/job/runs/%d", c.Namespace, name), value))
	}
	var want []string
	for item := range 20 { // more than a follower buffers
		page := record.Page{Count: 20}
		page.Add(record.Result{Item: item, Fire: 1, State: record.Failed})
		put(100-item, record.Encode(&page)+strings.Repeat(" ", 1<<20))
		want = append(want, fmt.Sprint(item))
	}
	slow.Open()
	h.waitForLines(c, want...)
	put(0, "damaged")
	h.waitForLines(c, append(want, "gap in job")...)
}

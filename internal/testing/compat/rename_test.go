package compat_test

import (
	"context"
	"strconv"
	"sync"
	"testing"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/journal"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

func TestRenameTakesOverFromTheReleaseAndStopsItsRollback(t *testing.T) {
	c := newMixedCluster(t)
	c.startWorker(c.released, "leader", "-no-jobs")
	c.waitForLeader("leader")
	c.startWorker(c.released, "old")

	var mu sync.Mutex
	calls := map[int][]journal.Call{} // by item
	renamed := shardjob.Job{Name: "tally", RenamedFrom: "counter", Cron: cluster.EverySecond, Shards: 4, Misfire: shardjob.MisfireRunAll}
	renamed.Handler = func(ctx context.Context, s *shardjob.Shard) error {
		mu.Lock()
		calls[s.Item] = append(calls[s.Item], journal.Call{Fire: s.FireTime, Token: s.Token, Checkpoint: string(s.Checkpoint())})
		mu.Unlock()
		return nil
	}
	waitForCalls := func(count int) {
		testbed.WaitUntil(t, strconv.Itoa(count)+" calls of each item under the new name", func() bool {
			mu.Lock()
			defer mu.Unlock()
			return min(len(calls[0]), len(calls[1]), len(calls[2]), len(calls[3])) >= count
		})
	}
	in := c.StartInstance("new", renamed)
	c.waitForFireOn("old")
	c.StopWorkers("old")
	waitForCalls(1)

	c.startWorker(c.released, "rollback")
	c.WaitForJob("counter", func(job admin.Job) bool { return job.State == admin.JobOrphaned })
	mu.Lock()
	count := len(calls[0])
	mu.Unlock()
	waitForCalls(count + 2)
	c.RequireNoError(in.Stop())
	c.StopWorkers("rollback")

	c.checkExactlyOnce()
	for item, itemCalls := range calls {
		attempts := c.Attempts().Filter(func(a *journal.Attempt) bool { return a.Item == item })
		last, first := attempts[len(attempts)-1], itemCalls[0]
		if last.Instance != "old" || first.Fire.Unix() != last.Fire.Unix()+1 || first.Token <= last.Token || first.Checkpoint != strconv.Itoa(len(attempts)) {
			t.Errorf("item %d: the first call under the new name is %+v, and the last of %d under the old name is %v", item, first, len(attempts), last)
		}
	}
}

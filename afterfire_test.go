package shardjob_test

import (
	"context"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/shardjobtest/memetcd"
)

func TestAfterFireWaitsForAnItemThatWasDisabledWhileBehind(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct {
		itemDuration time.Duration // of item 1, in the first fire
		restart      bool
	}{
		"it is running":           {itemDuration: 150 * time.Second},
		"it has a backlog":        {itemDuration: 80 * time.Second},
		"the follower is resumed": {itemDuration: 80 * time.Second, restart: true},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				c, log := cluster.NewOn(t, memetcd.NewClient(t), "test"), &hookLog{}
				firstFire := time.Now().Add(time.Minute)
				job := shardjob.Job{Name: "job", Shards: 2, Cron: "* * * * *", Misfire: shardjob.MisfireRunAll, AfterFire: log.recordAfterFire}
				job.Handler = func(_ context.Context, s *shardjob.Shard) error {
					if s.Item == 1 && s.FireTime.Equal(firstFire) {
						time.Sleep(test.itemDuration)
					}
					return nil
				}
				instance := c.StartInstance("a", job)
				synctest.Sleep(130 * time.Second) // item 0 has run two fires
				c.RequireNoError(c.Admin.DisableItems(t.Context(), "job", 1))
				for range 3 {
					synctest.Sleep(time.Minute)
					if test.restart {
						c.RequireNoError(instance.Stop())
						instance = c.StartInstance("a", job)
					}
				}
				c.RequireNoError(c.Admin.EnableItems(t.Context(), "job", 1))
				synctest.Sleep(2 * time.Minute)

				states := map[string]int{}
				for _, outcome := range log.getOutcomes() {
					states[outcome.State]++
				}
				if len(log.events) != 7 || len(states) != 2 || states["succeeded"] != 4 || states["skipped"] != 3 {
					t.Errorf("AfterFire had the states %v for %d fires, expected 4 succeeded and 3 skipped for 7", states, len(log.events))
				}
			})
		})
	}
}

func TestAfterFireListsTheInstancesOfABroadcast(t *testing.T) {
	runOnMemetcd(t, func(c *cluster.Cluster) {
		log := &hookLog{}
		job := shardjob.Job{Name: "job", Cron: "* * * * *", Broadcast: true, Handler: cluster.Succeed, AfterFire: log.recordAfterFire}
		for _, id := range []string{"a", "b", "c"} {
			c.StartInstance(id, job)
		}
		synctest.Sleep(90 * time.Second)
		outcomes := log.getOutcomes()
		if len(outcomes) != 1 || outcomes[0].Succeeded != 3 || !slices.Equal(outcomes[0].Instances(), []string{"a", "b", "c"}) {
			c.T.Errorf("the outcomes are %+v, expected one success on a, b and c", outcomes)
		}
	})
}

func TestAfterFireIsCalledOnceForEachOverlappingFire(t *testing.T) {
	runOnMemetcd(t, func(c *cluster.Cluster) {
		log, firstFire := &hookLog{}, time.Now().Add(time.Minute)
		job := shardjob.Job{Name: "job", Shards: 2, Cron: "* * * * *", Overlap: shardjob.OverlapAllow, AfterFire: log.recordAfterFire}
		job.Handler = func(_ context.Context, s *shardjob.Shard) error {
			if s.Item == 1 && s.FireTime.Equal(firstFire) {
				time.Sleep(190 * time.Second)
			}
			return nil
		}
		c.StartInstance("a", job)
		synctest.Sleep(330 * time.Second)
		outcomes := log.getOutcomes()
		if len(outcomes) != 5 || len(log.events) != 5 || slices.ContainsFunc(outcomes, func(o shardjob.Outcome) bool { return o.Succeeded != 2 }) {
			c.T.Errorf("the outcomes are %+v, expected 5 fires in which both items succeeded", outcomes)
		}
	})
}

func TestAfterFireIsCalledForEachRunOfAFixedDelayJob(t *testing.T) {
	runOnMemetcd(t, func(c *cluster.Cluster) {
		log := &hookLog{}
		c.StartInstance("a", shardjob.Job{Name: "job", Shards: 3, FixedDelay: time.Minute, Handler: cluster.Succeed, AfterFire: log.recordAfterFire})
		synctest.Sleep(90 * time.Second)
		outcomes := log.getOutcomes()
		if len(outcomes) != 6 || slices.ContainsFunc(outcomes, func(o shardjob.Outcome) bool { return o.State != "succeeded" || o.Succeeded != 1 }) {
			c.T.Errorf("the outcomes are %+v, expected 6 of one item each", outcomes)
		}
	})
}

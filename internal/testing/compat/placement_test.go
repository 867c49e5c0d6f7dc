package compat_test

import (
	"context"
	"slices"
	"testing"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/sharding"
)

func TestBroadcastAndLoadPlacementWorkUnderTheLeaderOfTheRelease(t *testing.T) {
	c := newMixedCluster(t)
	c.startWorker(c.released, "leader", "-no-jobs")
	c.waitForLeader("leader")
	handler := func(_ context.Context, s *shardjob.Shard) error { return s.SetOutput([]byte(s.Instance)) }
	broadcast := shardjob.Job{Name: "broadcast", Broadcast: true, Handler: handler}
	byLoad := shardjob.Job{Name: "by-load", Shards: 3, Placement: sharding.Placement{Strategy: sharding.Load}, Handler: handler}
	var ids []string
	for _, id := range []string{"c", "b", "a"} { // each join changes the item of every member
		c.StartInstance(id, broadcast, byLoad)
		ids = slices.Insert(ids, 0, id)
		outcome := c.RequireOutcome(c.SendTrigger(broadcast.Name, admin.TriggerOptions{}), admin.Succeeded)
		var got []string
		for item := range len(outcome.Outputs) {
			got = append(got, string(outcome.Outputs[item]))
		}
		if !slices.Equal(got, ids) {
			t.Fatalf("the trigger ran on %v, want %v", got, ids)
		}
	}
	c.WaitForHolders(byLoad.Name, ids...)
}

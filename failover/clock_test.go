package failover_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/shardjob/shardjob/failover"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/journal"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/registry"
)

func TestAClockIsSkewedOnlyRelativeToAMajority(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct {
		peers       []time.Duration // clock offset of each peer
		listed      bool
		wrong       bool
		wantMessage string
	}{
		"all agree":              {peers: []time.Duration{time.Second, -time.Second}, wantMessage: "<nil>"},
		"one other is off":       {peers: []time.Duration{0, time.Hour}, wantMessage: "<nil>"},
		"the others agree":       {peers: []time.Duration{time.Hour, time.Hour}, wrong: true, wantMessage: "1h0m0s behind 2 of the 2 others"},
		"one against one":        {peers: []time.Duration{time.Hour}, wantMessage: "no majority"},
		"no two agree":           {peers: []time.Duration{time.Hour, -time.Hour}, wantMessage: "no majority"},
		"heartbeats not yet due": {peers: []time.Duration{-35 * time.Second, -35 * time.Second}, listed: true, wantMessage: "<nil>"},
		"after an outage":        {peers: []time.Duration{-time.Hour, -time.Hour}, listed: true, wrong: true, wantMessage: "only disconnected from etcd"},
	} {
		now := time.Now()
		servers := &registry.Servers{}
		for i, ahead := range test.peers {
			servers.Instances = append(servers.Instances, &registry.Instance{
				ID: fmt.Sprint(i), Clock: record.At(now.Add(ahead)), ObservedAt: now, FromSnapshot: test.listed,
			})
		}
		wrong, err := failover.NewClock(time.Now).CheckSkew("self", servers)
		if wrong != test.wrong || !strings.Contains(fmt.Sprint(err), test.wantMessage) {
			t.Errorf("%s: got %t and %v, want %t and %q", name, wrong, err, test.wrong, test.wantMessage)
		}
	}
}

func isFutureFire(a *journal.Attempt) bool { return a.Fire.After(a.Start.Add(time.Minute)) }

func TestAClockThatJumpsAheadRunsNothingAndIsReported(t *testing.T) {
	t.Parallel()
	c := newTestCluster(t)
	job := newEverySecondJob("tick", 4)
	a := c.StartFaulty(cluster.FaultyConfig{InstanceID: "a"}, job)
	b := c.StartFaulty(cluster.FaultyConfig{InstanceID: "b"}, job)
	c.waitForAttemptOn(a, b)

	a.ClockSkew.Store(int64(2 * time.Hour))
	c.WaitForError(a.Health, "ahead of 1 of the 1 others, so it runs nothing")
	c.waitForEachItem(job)
	a.ClockSkew.Store(0)

	c.waitForAttemptOn(a, b)
	c.waitForEachItem(job)
	a.WaitUntilHealthy()
	b.WaitUntilHealthy()
	if n := c.countAttempts("tick", isFutureFire); n > 0 {
		t.Errorf("%d runs were for fires in the future", n)
	}
}

func TestAFutureCursorFromASkewedClockDoesNotStopTheJob(t *testing.T) {
	t.Parallel()
	c := newTestCluster(t)
	c.allowLedgerMismatch = true
	job := newEverySecondJob("tick", 1)
	a := c.StartFaulty(cluster.FaultyConfig{InstanceID: "a"}, job) // without peers, it cannot detect its clock skew
	c.waitForEachItem(job)

	a.ClockSkew.Store(int64(2 * time.Hour))
	testbed.WaitUntil(t, "runs in the future", func() bool { return c.countAttempts("tick", isFutureFire) > 1 })
	a.ClockSkew.Store(0)
	corrected := time.Now()

	testbed.WaitUntil(t, "runs in the present", func() bool {
		return c.countAttempts("tick", func(a *journal.Attempt) bool { return a.Fire.After(corrected) && !isFutureFire(a) }) > 1
	})
	a.WaitForLog("the wall clock jumped", "by=2h")
	ran := map[string]bool{}
	for _, a := range c.Attempts().ForJob("tick") {
		if ran[a.RunID] {
			t.Errorf("%v ran twice", a)
		}
		ran[a.RunID] = true
	}
}

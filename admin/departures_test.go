package admin_test

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/sharding"
	"github.com/shardjob/shardjob/shardjobtest"
)

// startSharedJob starts instances that share the six items of a job. The first one leads.
func startSharedJob(c *cluster.Cluster, strategy string, ids ...string) map[string]*shardjobtest.Instance {
	c.Defaults.LeaseTTL = 10 * time.Second
	instances := map[string]*shardjobtest.Instance{}
	for _, id := range ids {
		instances[id] = c.StartInstance(id, shardjob.Job{Name: "export", Shards: 6, Placement: sharding.Placement{Strategy: strategy}, Handler: cluster.Succeed})
		synctest.Sleep(time.Second)
	}
	return instances
}

// requireDepartures waits until any lease has expired, and requires the departures as "id cause: items", newest first.
func requireDepartures(c *cluster.Cluster, expected ...string) []admin.Departure {
	c.T.Helper()
	synctest.Sleep(15 * time.Second)
	departures := c.Must(c.Admin.Departures(c.Ctx))
	var got []string
	for _, d := range departures {
		got = append(got, fmt.Sprintf("%s %s: %s", d.ID, d.Cause, d.DescribeItems()))
	}
	if !slices.Equal(got, expected) {
		c.T.Fatalf("departures = %q, expected %q", got, expected)
	}
	return departures
}

func TestCrashIsRecordedWithTheMovesOfItsItems(t *testing.T) {
	for _, test := range []struct{ name, strategy, crashed, expected string }{
		{"follower", "", "c", "c lease_expired: 1 to a, 1 to b"},
		{"leader", "", "a", "a lease_expired: 1 to b, 1 to c"},
		{"assigner of a delegated job", sharding.Load, "a", "a lease_expired: 1 to b, 1 to c"},
	} {
		t.Run(test.name, func(t *testing.T) {
			runWithFakeClock(t, func(t *testing.T, c *cluster.Cluster) {
				instances := startSharedJob(c, test.strategy, "a", "b", "c")
				synctest.Sleep(time.Hour) // memetcd makes heartbeats rare
				requireDepartures(c)
				before, crashTime := c.Must(c.Admin.Items(c.Ctx, "export")), time.Now()
				instances[test.crashed].Crash()
				d := requireDepartures(c, test.expected)[0]
				if d.Time.After(crashTime) || !d.Time.After(d.Started) || d.Reassigned.Before(crashTime) || !strings.Contains(d.Why, "without a drain") {
					t.Errorf("departure = %+v, for a crash at %v", d, crashTime)
				}
				for i, it := range c.Must(c.Admin.Items(c.Ctx, "export")) {
					move := admin.Move{Job: "export", Items: fmt.Sprint(i), Count: 1, To: it.Holder}
					if slices.Contains(d.Moves, move) != (before[i].Holder == test.crashed) {
						t.Errorf("item %d went from %s to %s, but the moves are %+v", i, before[i].Holder, it.Holder, d.Moves)
					}
				}
			})
		})
	}
}

func TestCrashOfTheOnlyInstanceIsShownBeforeAnotherStarts(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, c *cluster.Cluster) {
		startSharedJob(c, "", "a")["a"].Crash()
		requireDepartures(c, "a lease_expired: 6 unassigned")
		c.StartInstance("other-service") // it leads, and does not have the job
		requireDepartures(c, "a lease_expired: 6 unassigned")
		startSharedJob(c, "", "b")
		requireDepartures(c, "a lease_expired: 6 to b")
	})
}

func TestDrainsAreRecordedWithTheirCauses(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, c *cluster.Cluster) {
		instances := startSharedJob(c, "", "a", "b", "c")
		c.RequireNoError(c.Admin.Disable(c.Ctx, "c")) // that is no departure
		requireDepartures(c)
		c.RequireNoError(c.Admin.Shutdown(c.Ctx, "b"))
		requireDepartures(c, "b shutdown: 3 to a")
		stopTime := time.Now()
		c.RequireNoError(instances["a"].Stop())
		if d := requireDepartures(c, "a stopped: 6 unassigned", "b shutdown: 3 to a")[0]; d.Time.Before(stopTime.Truncate(time.Millisecond)) || !d.Rejoined.IsZero() {
			t.Errorf("departure = %+v, for a stop at %v", d, stopTime)
		}
		startSharedJob(c, "", "a")
		if d := c.Must(c.Admin.Departures(c.Ctx))[0]; !d.Restarted || !d.Rejoined.After(d.Time) || d.Unassigned != 0 {
			t.Errorf("departure after a restart = %+v", d)
		}
	})
}

func TestCrashDuringADrainIsNoCleanStop(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, c *cluster.Cluster) {
		c.Defaults.LeaseTTL = 10 * time.Second
		gate := c.NewGate()
		in := c.StartInstance("a", shardjob.Job{Name: "slow", Handler: func(context.Context, *shardjob.Shard) error { <-gate.Opened; return nil }})
		c.SendTrigger("slow", admin.TriggerOptions{})
		synctest.Sleep(time.Second)
		c.RequireNoError(c.Admin.Shutdown(c.Ctx, "a"))
		synctest.Sleep(time.Second)
		in.Crash()
		if d := requireDepartures(c, "a lease_expired: 1 unassigned")[0]; !strings.Contains(d.Why, "did not finish its drain") {
			t.Errorf("Why = %q", d.Why)
		}
		gate.Open()
	})
}

func TestLostLeaseIsRecordedByTheProcessThatSurvives(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, c *cluster.Cluster) {
		startSharedJob(c, "", "a")
		c.Must(c.Etcd.Revoke(c.Ctx, clientv3.LeaseID(c.GetKeys("servers/live/a").Kvs[0].Lease)))
		synctest.Sleep(time.Minute)
		departures := c.Must(c.Admin.Departures(c.Ctx))
		if len(departures) != 1 {
			t.Fatalf("departures = %+v, expected one", departures)
		}
		if d := departures[0]; d.Cause != admin.DepartureLeaseLost || d.Restarted || d.Rejoined.IsZero() || !strings.Contains(d.Why, "cannot prove its lease") {
			t.Errorf("departure = %+v", d)
		}
	})
}

func TestJoinTrimsTheOldestDepartures(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, c *cluster.Cluster) {
		c.StartInstance("live")
		c.PutKey("sessions/mistyped", "x")
		for i := range 130 {
			key := fmt.Sprintf("sessions/old-%03d/1f", i)
			c.PutKey(key, fmt.Sprintf(`{"v":1,"last_seen":%q}`, time.Now().Add(time.Duration(i-200)*time.Hour).UTC().Format(time.RFC3339)))
			c.PutKey(key+"/moves", `{"v":1,"counts":{"b":1}}`)
		}
		c.StartInstance("joining")
		synctest.Sleep(time.Second)
		departures := c.Must(c.Admin.Departures(c.Ctx))
		if len(departures) != 100 || departures[0].ID != "old-129" || departures[99].ID != "old-030" || !maps.Equal(departures[99].MovedTo, map[string]int{"b": 1}) {
			t.Errorf("%d departures are left, from %+v to %+v", len(departures), departures[0], departures[len(departures)-1])
		}
		if keyCount, liveCount := c.CountKeys("sessions/old-"), c.CountKeys("sessions/live/"); keyCount != 200 || liveCount != 1 {
			t.Errorf("%d keys of departures and %d of the live session are left, expected 200 and 1", keyCount, liveCount)
		}
	})
}

func TestDescribeItemsNamesTheLargestRecipients(t *testing.T) {
	d := admin.Departure{MovedTo: map[string]int{"a": 1, "b": 9, "c": 2, "d": 5, "e": 5}, Unassigned: 4}
	if got, want := d.DescribeItems(), "9 to b, 5 to d, 5 to e, 3 to 2 others, 4 unassigned"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

package main

import (
	"encoding/json"
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/journal"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

// testCluster runs processes of the example. The tests observe only what their handlers print, and use etcdctl.
type testCluster struct{ *cluster.Cluster }

func (c *testCluster) startWorkers(ids ...string) {
	program := testbed.BuildProgram(c.T, "github.com/shardjob/shardjob/examples/service")
	for _, id := range ids {
		c.StartWorker(cluster.WorkerConfig{ID: id, ReadEvents: readEvents, NewCommand: func(w *cluster.Worker) *exec.Cmd {
			return exec.Command(program, "-endpoints", w.Endpoints[0], "-id", id, "-host", "host-"+id, "-cron", cluster.EverySecond)
		}})
	}
}

// readEvents converts the "start" and "end" lines that a worker has printed.
func readEvents(w *cluster.Worker) []journal.Event {
	type line struct {
		journal.Call
		Time time.Time
		Msg  string
	}
	events := []journal.Event{{Kind: journal.Joined}}
	for _, l := range w.DecodeStdout[line]() {
		// The example prints no token. The start time orders the attempts as tokens would.
		l.Job, l.Token = "invoices", l.Time.UnixNano()
		if l.Msg == "start" {
			events = append(events, journal.Event{Kind: journal.Started, At: l.Time, Serial: l.Item, Call: &l.Call})
		} else {
			events = append(events, journal.Event{Kind: journal.Ended, At: l.Time, Serial: l.Item, Status: journal.Succeeded})
		}
	}
	return append(events, journal.Event{Kind: journal.Alive, At: time.Now()})
}

func runOnEachEtcdVersion(t *testing.T, test func(*testCluster)) {
	t.Parallel()
	testbed.RequireProgram(t, "etcdctl")
	for name, binary := range map[string]func(testing.TB) string{"system": testbed.RequireSystemEtcd, "3.7": testbed.BuildModuleEtcd} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			etcd := testbed.StartCluster(t, testbed.Options{Binary: binary(t)})
			c := &testCluster{cluster.Dial(t, etcd.ClientConfig(), "billing")}
			c.startWorkers("a", "b", "c")
			c.WaitForItemCounts("invoices", map[string]int{"a": 4, "b": 4, "c": 4})
			test(c)
		})
	}
}

func (c *testCluster) runEtcdctl(verb, key string, value ...string) string {
	if !strings.Contains(key, "/") {
		key = "config/invoices/" + key
	}
	return testbed.RunEtcdctl(c.T, c.ClientConfig.Endpoints, append([]string{verb, c.Key(key)}, value...)...)
}

// checkExactlyOnce checks every fire that is due by now.
func (c *testCluster) checkExactlyOnce(interval time.Duration) {
	c.T.Helper()
	now := time.Now()
	c.WaitForFires("invoices", 1)
	if err := c.Attempts().Filter(func(r *journal.Attempt) bool { return !r.Fire.After(now) }).CheckExactlyOnce(interval); err != nil {
		c.T.Fatal(err)
	}
}

// sleepUntilFire sleeps until offset from the next whole second, when fires are due.
func sleepUntilFire(offset time.Duration) {
	time.Sleep(time.Until(time.Now().Add(time.Second - offset).Truncate(time.Second).Add(offset)))
}

func TestAFourthProcessTakesThreeItemsAndARollingRestartLosesNothing(t *testing.T) {
	runOnEachEtcdVersion(t, func(c *testCluster) {
		before := c.Attempts().GetHolders()
		c.startWorkers("d")
		for item, holder := range c.WaitForItemCounts("invoices", map[string]int{"a": 3, "b": 3, "c": 3, "d": 3}) {
			if holder != "d" && holder != before[item] {
				c.T.Errorf("item %d moved from %s to %s", item, before[item], holder)
			}
		}
		for i, id := range []string{"a", "b", "c", "d"} {
			sleepUntilFire(time.Duration(i-1) * 40 * time.Millisecond) // just before, at, and during a run
			c.StopWorkers(id)
			c.startWorkers(id)
			c.WaitForItemCounts("invoices", map[string]int{"a": 3, "b": 3, "c": 3, "d": 3})
		}
		c.checkExactlyOnce(time.Second)
	})
}

func TestCountChangesLeaveEveryFireWhole(t *testing.T) {
	runOnEachEtcdVersion(t, func(c *testCluster) {
		for i, count := range []int{6, 15, 3, 12} {
			if sleepUntilFire(time.Duration(i-3) * 15 * time.Millisecond); count == 12 {
				c.runEtcdctl("del", "shards")
			} else {
				c.runEtcdctl("put", "shards", fmt.Sprint(count))
			}
			c.WaitForItemCounts("invoices", map[string]int{"a": count / 3, "b": count / 3, "c": count / 3})
		}
		c.checkExactlyOnce(time.Second)
	})
}

func TestCronEditsMadeJustAsAFireIsDueLeaveEveryFireWhole(t *testing.T) {
	runOnEachEtcdVersion(t, func(c *testCluster) {
		for i := range 10 {
			sleepUntilFire(time.Duration(i-8) * 8 * time.Millisecond) // etcdctl takes some 30 ms to start
			c.runEtcdctl("put", "cron", []string{"@yearly", "* * * * * *"}[i%2])
		}
		c.runEtcdctl("put", "cron", "*/3 * * * * *")
		appliedAt := c.waitForSettings(func(a activeSettings) bool { return a.Cron == "*/3 * * * * *" }).Since
		testbed.WaitUntil(c.T, "two fires", func() bool { return len(c.Attempts().FiredAfter(appliedAt).GetCompleteFires()) >= 2 })
		c.checkExactlyOnce(0)
		for _, r := range c.Attempts().FiredAfter(appliedAt) {
			if r.Fire.Second()%3 != 0 {
				c.T.Fatalf("the old schedule fired at %v", r.Fire)
			}
		}
	})
}

type activeSettings struct {
	Cron     string
	Paused   bool
	Disabled string
	Since    time.Time
	Refused  []struct{ Key string }
}

// waitForSettings waits until the active settings, as etcdctl prints them, satisfy cond.
func (c *testCluster) waitForSettings(cond func(activeSettings) bool) (a activeSettings) {
	c.T.Helper()
	testbed.WaitUntil(c.T, "the edit to be applied", func() bool {
		a = activeSettings{}
		return json.Unmarshal([]byte(c.runEtcdctl("get", "active", "--print-value-only")), &a) == nil && cond(a)
	})
	return a
}

func TestAPauseOutlivesARestartAndATriggerRunsInsideIt(t *testing.T) {
	runOnEachEtcdVersion(t, func(c *testCluster) {
		c.runEtcdctl("put", "paused", "true")
		paused := c.waitForSettings(func(a activeSettings) bool { return a.Paused }).Since
		c.StopWorkers("a", "b", "c")
		sleepUntilFire(0)
		c.startWorkers("d", "e", "f")
		c.runEtcdctl("put", "trigger", "now")
		triggered := func(r *journal.Attempt) bool { return r.Request != "" }
		testbed.WaitUntil(c.T, "the trigger", func() bool { return len(c.Attempts().Filter(triggered)) == 12 })
		sleepUntilFire(time.Second / 2)
		if key := c.runEtcdctl("get", "trigger"); strings.TrimSpace(key) != "" {
			c.T.Errorf("the trigger key stays: %s", key)
		}

		resumed := time.Now()
		c.runEtcdctl("put", "paused", "off")
		c.WaitForItemCounts("invoices", map[string]int{"d": 4, "e": 4, "f": 4})
		if next := c.Attempts().FiredAfter(paused).GroupByFire()[0][0].Fire; next.Before(resumed) || len(c.Attempts().Filter(triggered)) != 12 {
			c.T.Errorf("the fire at %v ran inside the pause, or the trigger ran again", next)
		}
	})
}

func TestEtcdctlDisablesAnInstanceAHostAndAnItemAndAnInvalidValueIsReported(t *testing.T) {
	runOnEachEtcdVersion(t, func(c *testCluster) {
		c.runEtcdctl("put", "servers/disabled/a", "true")
		c.WaitForItemCounts("invoices", map[string]int{"b": 6, "c": 6})
		c.runEtcdctl("put", "servers/disabled/host-b", "kernel upgrade")
		c.WaitForItemCounts("invoices", map[string]int{"c": 12})
		c.runEtcdctl("del", "servers/disabled/", "--prefix")
		c.runEtcdctl("put", "shards", "many")
		c.waitForSettings(func(a activeSettings) bool { return len(a.Refused) == 1 && a.Refused[0].Key == "shards" })
		c.WaitForItemCounts("invoices", map[string]int{"a": 4, "b": 4, "c": 4})
		c.checkExactlyOnce(time.Second)
		if log := c.FindWorker("a").Output(); !strings.Contains(log, "an edit was refused") {
			c.T.Errorf("the log is %s", log)
		}

		c.runEtcdctl("put", "disabled", "7")
		since := c.waitForSettings(func(a activeSettings) bool { return a.Disabled == "7" }).Since
		testbed.WaitUntil(c.T, "two fires", func() bool { return len(c.Attempts().FiredAfter(since)) >= 22 })
		if slices.ContainsFunc(c.Attempts().FiredAfter(since), func(r *journal.Attempt) bool { return r.Item == 7 }) {
			c.T.Error("the disabled item ran")
		}
	})
}

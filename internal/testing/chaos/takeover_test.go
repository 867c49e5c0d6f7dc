package chaos

import (
	"fmt"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/journal"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

func newSingleMemberCluster(t testing.TB, jobs ...journal.Job) *testCluster {
	return newTestCluster(t, testbed.StartCluster(t, testbed.Options{}), testbed.BuildProgram(t, "./worker"), jobs...)
}

// waitUntilBalanced waits until the items of job are evenly distributed, each is held by its assigned instance, and
// every live worker has run one.
func (c *testCluster) waitUntilBalanced(job string) {
	c.T.Helper()
	testbed.WaitUntilNoError(c.T, job+" to be spread evenly", func() error {
		items, err := c.Admin.Items(c.T.Context(), job)
		share := map[string]int{}
		for _, item := range items {
			if item.Holder == item.Assigned {
				share[item.Holder]++
			}
		}
		for _, w := range c.ListLiveWorkers() {
			if share[w.ID] < c.findJob(job).Shards/len(c.ListLiveWorkers()) {
				return fmt.Errorf("the shares are %v (%w)", share, err)
			}
		}
		return nil
	})
	spread := time.Now()
	for _, w := range c.ListLiveWorkers() {
		c.WaitForMatches(w.Name+" to run "+job, 1, func(a *journal.Attempt) bool {
			return a.Job == job && a.Lease.Process.Name == w.Name && a.Start.After(spread)
		})
	}
}

// waitForBlockedAttempts waits until n attempts of a Gated job, in live processes, have saved their checkpoints and
// block at the closed gate.
func (c *testCluster) waitForBlockedAttempts(job string, n int) []*journal.Attempt {
	c.T.Helper()
	return c.WaitForMatches(job+" to reach the gate", n, func(a *journal.Attempt) bool {
		return a.Job == job && a.Saved > 0 && a.Status == "" && a.Lease.Aborted.IsZero()
	})
}

// waitForSuccessor waits until another process has restarted the run of blocked and saved a checkpoint.
func (c *testCluster) waitForSuccessor(blocked *journal.Attempt) *journal.Attempt {
	c.T.Helper()
	return c.WaitForMatches("a successor of "+blocked.String(), 1, func(a *journal.Attempt) bool {
		return a.Job == blocked.Job && a.RunID == blocked.RunID && a.Start.After(blocked.Start) && a.Saved > 0
	})[0]
}

func requireTakeover(t *testing.T, blocked, next *journal.Attempt) {
	t.Helper()
	want := blocked.Call
	want.Instance, want.Recovered, want.Checkpoint, want.Token = next.Instance, true, strconv.Itoa(blocked.Saved), next.Token
	if next.Call != want || next.Token <= blocked.Token {
		t.Errorf("the successor got\n%+v, want\n%+v with a token above %d", next.Call, want, blocked.Token)
	}
}

// requireResult requires that the ledger has the attempt's run as recovered, in the given state,
// and that no item is left with an open run.
func (c *testCluster) requireResult(a *journal.Attempt, state admin.State) admin.Run {
	c.T.Helper()
	ledger := c.findJob(a.Job).Ledger
	if i := slices.IndexFunc(ledger, func(run admin.Run) bool { return !run.State.Final() && run.FireTime.Before(c.history.Through) }); i >= 0 {
		c.T.Errorf("a run is left open: %+v", ledger[i])
	}
	i := slices.IndexFunc(ledger, func(run admin.Run) bool { return run.ID == a.RunID })
	if i < 0 || ledger[i].State != state || !ledger[i].Recovered {
		c.T.Fatalf("%s should be recovered and %s in the ledger: %+v", a.RunID, state, ledger)
	}
	return ledger[i]
}

// startBeforeSingleFire starts n workers whose first job has one fire, shortly after they have joined. The gate is
// closed.
func startBeforeSingleFire(t *testing.T, n int, jobs ...journal.Job) *testCluster {
	etcd, program := testbed.StartCluster(t, testbed.Options{}), testbed.BuildProgram(t, "./worker")
	for lead := 2 * time.Second; ; lead *= 2 {
		jobs[0].Every, jobs[0].OnlyFire = time.Second, time.Now().Add(lead).Truncate(time.Second)
		c := newTestCluster(t, etcd, program, jobs...)
		c.closeGate()
		if c.addWorkers(n); time.Now().Before(jobs[0].OnlyFire) {
			return c
		}
		for _, w := range c.Workers { // the fire was due before the workers had joined
			w.Kill()
		}
	}
}

func TestRunSurvivesTwoConsecutiveHolderCrashes(t *testing.T) {
	t.Parallel()
	c := newSingleMemberCluster(t, journal.Job{Name: "gated", Shards: 2, Every: time.Second, Behavior: journal.Gated})
	c.addWorkers(2)
	c.waitUntilBalanced("gated")
	c.closeGate()
	blocked := c.waitForBlockedAttempts("gated", 2)[0]
	for range 2 {
		c.checkExitAndKill(c.findWorkerOf(blocked))
		c.startWorker("", 0)
		next := c.waitForSuccessor(blocked)
		requireTakeover(t, blocked, next)
		blocked = next
	}
	c.openGate()
	c.WaitForMatches("a later fire", 1, func(a *journal.Attempt) bool {
		return a.Item == blocked.Item && a.Fire.After(blocked.Fire) && a.Status == journal.Succeeded
	})

	c.RequireNoError(c.stopAndCheck().Err())
	c.requireResult(blocked, admin.Succeeded)
}

func TestRecoveredRunsSpreadOverTheSurvivors(t *testing.T) {
	t.Parallel()
	c := newSingleMemberCluster(t, journal.Job{Name: "gated", Shards: 12, Every: time.Second, Behavior: journal.Gated})
	c.addWorkers(4)
	c.waitUntilBalanced("gated")
	c.closeGate()
	blocked := c.waitForBlockedAttempts("gated", 12)
	target := c.findWorkerOf(blocked[0])
	c.checkExitAndKill(target)
	runCountByWorker := map[string]int{}
	for _, a := range blocked {
		if c.findWorkerOf(a) == target {
			next := c.waitForSuccessor(a)
			requireTakeover(t, a, next)
			runCountByWorker[next.Lease.Process.Name]++
		}
	}
	c.openGate()

	if len(runCountByWorker) != 3 {
		t.Errorf("got the recovered runs %v, want one on each of 3 survivors", runCountByWorker)
	}
	c.RequireNoError(c.stopAndCheck(c.ListLiveWorkers()...).Err())
}

func TestSingleFireSurvivesAHolderCrash(t *testing.T) {
	t.Parallel()
	c := startBeforeSingleFire(t, 2, journal.Job{Name: "gated", Shards: 1, Behavior: journal.Gated})
	finishOnPeer(t, c)
}

func TestTriggerSurvivesAHolderCrash(t *testing.T) {
	t.Parallel()
	c := newSingleMemberCluster(t, journal.Job{Name: "gated", Shards: 1, Behavior: journal.Gated})
	c.addWorkers(2)
	c.closeGate()
	c.newOperator("gated", 0).trigger() // the checker compares the parameter of every attempt
	finishOnPeer(t, c)
}

// finishOnPeer kills the holder of the only run. The peer must finish it, and after the peer has stopped a new
// worker must not repeat it.
func finishOnPeer(t *testing.T, c *testCluster) {
	blocked := c.waitForBlockedAttempts("gated", 1)[0]
	c.checkExitAndKill(c.findWorkerOf(blocked))
	next := c.waitForSuccessor(blocked)
	requireTakeover(t, blocked, next)
	c.openGate()
	c.findWorkerOf(next).Drain()
	newWorker := c.startWorker("", 0)
	testbed.WaitUntil(t, "the new worker to hold the item", func() bool {
		items, _ := c.Admin.Items(t.Context(), "gated")
		return len(items) == 1 && items[0].Holder == newWorker.ID && len(items[0].Open) == 0
	})

	report := c.stopAndCheck()
	c.RequireNoError(report.Err())
	c.requireResult(blocked, admin.Succeeded)
	if report.RunCount != 1 {
		t.Errorf("got %d runs, want 1", report.RunCount)
	}
}

func TestRunThatCrashesItsHoldersFailsAtTheCrashLimit(t *testing.T) {
	t.Parallel()
	c := startBeforeSingleFire(t, 3,
		journal.Job{Name: "crashing", Shards: 1, Behavior: journal.Crashing},
		journal.Job{Name: "healthy", Shards: 6, Every: time.Second, Misfire: shardjob.MisfireRunAll, Work: 300 * time.Millisecond})
	testbed.WaitUntil(t, "the crashing run to end", func() bool {
		for _, w := range c.Workers {
			if w.Exited() && w.Killed.IsZero() && w.Wait() == CrashExitCode {
				w.Killed = c.findJob("crashing").OnlyFire // a lower bound; its journal has the exact time
				c.startWorker("", 0)
			}
		}
		runs, _ := c.Admin.Runs(t.Context(), "crashing", admin.Query{})
		return len(runs) > 0 && runs[0].State.Final()
	})

	c.RequireNoError(c.stopAndCheck(c.ListLiveWorkers()...).Err()) // so the healthy job has every fire
	attempts := c.Attempts().Filter(func(a *journal.Attempt) bool { return a.Job == "crashing" })
	if len(attempts) != 3 {
		t.Fatalf("the crashing run should start three times: %v", attempts)
	}
	if result := c.requireResult(attempts[0], admin.Failed); result.Reason != record.ReasonCrashLoop {
		t.Errorf("the reason is %q", result.Reason)
	}
}

// BenchmarkTakeover measures the time from kill -9 until the last of the worker's runs has started on another
// worker. The kills are evenly distributed over the lease renewal interval.
func BenchmarkTakeover(b *testing.B) {
	for _, role := range []string{"follower", "leader"} {
		b.Run(role, func(b *testing.B) {
			etcd := testbed.StartCluster(b, testbed.Options{Members: 3, Fsync: true})
			c := newTestCluster(b, etcd, testbed.BuildProgram(b, "./worker"),
				journal.Job{Name: "bulk", Shards: 120, Every: time.Second, Misfire: shardjob.MisfireRunAll, CrashLimit: unreachableCrashLimit})
			c.addWorkers(2)
			var kills []injectedFault
			for b.Loop() {
				c.addWorkers(1)
				c.waitUntilBalanced("bulk")
				var target *cluster.Worker
				testbed.WaitUntil(b, "a leader", func() bool { target = c.findLeader(); return target != nil })
				if role == "follower" {
					target = slices.DeleteFunc(c.ListLiveWorkers(), func(w *cluster.Worker) bool { return w == target })[0]
				}
				time.Sleep(time.Duration(len(kills)) * 370 * time.Millisecond % (leaseTTL / 5))
				c.checkExitAndKill(target)
				kills = append(kills, injectedFault{From: target.Killed, Killed: target.Name})
				c.waitUntilBalanced("bulk")
			}
			c.RequireNoError(c.stopAndCheck().Err())
			var times []time.Duration
			for _, kill := range kills {
				elapsed, _ := measureTakeover(&c.history, kill, "bulk")
				times = append(times, elapsed)
			}
			slices.Sort(times)
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(leaseTTL.Seconds(), "ttl-s")
			b.ReportMetric(times[len(times)/2].Seconds(), "median-s")
			b.ReportMetric(slices.Max(times).Seconds(), "max-s")
		})
	}
}

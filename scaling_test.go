package shardjob_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/status"
	"github.com/shardjob/shardjob/internal/testing/journal"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/sharding"
)

func TestInstancesWithOneHostAndProcessIDAreTwoMembers(t *testing.T) {
	c := newTestCluster(t)
	first, second := c.StartInstance("", c.NewJob("j", 4, nil)), c.StartInstance("", c.NewJob("j", 4, nil))
	c.WaitForItemCounts("j", map[string]int{first.ID: 2, second.ID: 2})
	c.WaitForFires("j", 4)
	c.RequireNoError(c.Attempts().CheckExactlyOnce(time.Second))
	instances := c.Must(c.Admin.Instances(c.Ctx))
	if len(instances) != 2 || instances[0].PID != instances[1].PID || instances[0].Leader == instances[1].Leader || instances[0].Items != 2 {
		t.Errorf("unexpected instances: %+v", instances)
	}
}

func TestSkewedClocksAgreeOnFireTimes(t *testing.T) {
	c := newTestCluster(t)
	rule, interval := c.NewJob("rule", 3, nil), c.NewJob("interval", 3, nil)
	rule.Cron, interval.Cron = "*/2 * * * * *", "@every 2s"
	for i, id := range []string{"a", "b", "c"} {
		c.startWithSkew(id, time.Duration(i-1)*2*time.Second, rule, interval)
	}
	for _, job := range []string{"rule", "interval"} {
		c.WaitForItemCounts(job, map[string]int{"a": 1, "b": 1, "c": 1})
	}
	c.WaitForFires("rule", 3)
	end := time.Now().Add(-3 * time.Second) // the slowest clock has passed it
	c.WaitForFires("rule", 1)
	c.WaitForFires("interval", 1)
	for _, job := range []string{"rule", "interval"} {
		runs := c.Attempts().ForJob(job).Filter(func(r *journal.Attempt) bool { return r.Fire.Before(end) })
		if c.RequireNoError(runs.CheckExactlyOnce(2 * time.Second)); runs[0].Fire.UnixMilli()%2000 != 0 {
			t.Errorf("%s fired at %v", job, runs[0].Fire)
		}
	}
}

func TestAFireStaysWholeWhenOneInstanceLeavesAndAnotherJoinsDuringIt(t *testing.T) {
	c := newTestCluster(t)
	job := c.NewJob("j", 9, nil)
	a := c.StartInstance("a", job)
	c.startWithSkew("b", -time.Second, job)
	c.startWithSkew("c", -time.Second, job)
	c.WaitForItemCounts("j", map[string]int{"a": 3, "b": 3, "c": 3})
	now := time.Now()
	testbed.WaitUntil(t, "a to run a fire first", func() bool { return len(c.Attempts().FiredAfter(now)) >= 3 })
	c.RequireNoError(a.Stop())
	c.StartInstance("d", job)
	c.WaitForItemCounts("j", map[string]int{"b": 3, "c": 3, "d": 3})
	last := c.Attempts().GetCompleteFires()
	c.RequireNoError(c.Attempts().Filter(func(r *journal.Attempt) bool { return !r.Fire.After(last[len(last)-1][0].Fire) }).CheckExactlyOnce(time.Second))
}

func TestASlowItemBlocksNoOtherAndCatchesUpOnce(t *testing.T) {
	c := newTestCluster(t)
	slow := c.NewGate()
	job := c.NewJob("j", 5, func(ctx context.Context, s *shardjob.Shard) error {
		if s.Item == 0 {
			return slow.Wait(ctx, s)
		}
		return nil
	})
	job.Misfire = shardjob.MisfireRunOnce
	c.StartInstance("a", job)
	c.WaitForAttempts("j", 5)
	c.StartInstance("b", job)
	ofItem := func(item int) journal.Attempts {
		return c.Attempts().Filter(func(r *journal.Attempt) bool { return r.Item == item })
	}
	testbed.WaitUntil(t, "the other items to run", func() bool {
		return min(len(ofItem(1)), len(ofItem(2)), len(ofItem(3)), len(ofItem(4))) >= 5 &&
			slices.ContainsFunc(c.Attempts(), func(r *journal.Attempt) bool { return r.Instance == "b" })
	})
	if runs := ofItem(0); len(runs) != 1 || runs[0].HasEnded() {
		t.Fatalf("the slow run was interrupted: %+v", runs)
	}
	slow.Open()
	testbed.WaitUntil(t, "item 0 to continue", func() bool { return len(ofItem(0)) >= 3 })
	c.RequireNoError(c.Attempts().CheckNoOverlap())

	runs := ofItem(0)
	skips := c.WaitForRuns("j", admin.Query{Items: []int{0}, States: []admin.State{admin.Skipped}, FireTime: runs[0].Fire.Add(time.Second)}, 1)
	if s := skips[0]; s.Reason != "misfire" || s.Fires < 3 || !s.Through.Equal(runs[1].Fire.Add(-time.Second)) {
		t.Errorf("item 0 ran %v and then %v, and the skip between is %+v", runs[0].Fire, runs[1].Fire, s)
	}
}

func TestAMonthWithNoInstanceIsOneSkipAndOneCatchUpRun(t *testing.T) {
	c := newTestCluster(t)
	job := c.NewJob("j", 2, nil)
	job.Misfire = shardjob.MisfireRunOnce
	in := c.StartInstance("a", job)
	c.WaitForFires("j", 1)
	c.RequireNoError(in.Stop())
	before, stopped := len(c.Attempts()), time.Now()

	const month = 30 * 24 * time.Hour
	c.ClockOffset.Store(int64(month))
	c.StartInstance("b", job)
	c.StartInstance("c", job)
	c.WaitForFires("j", 2)
	if old := c.Attempts()[before:].Filter(func(r *journal.Attempt) bool { return r.Fire.Before(stopped.Add(month - 2*time.Second)) }); len(old) > 0 {
		t.Errorf("fires inside the gap ran: %+v", old)
	}
	skips := c.WaitForRuns("j", admin.Query{FireTime: stopped.Add(month / 2)}, 2)
	if len(skips) != 2 || skips[0].Reason != "misfire" || skips[0].Fires < int64(month/time.Second)-2 {
		t.Errorf("the gap is recorded as %+v", skips)
	}
}

func TestTheMisfirePolicies(t *testing.T) {
	c := newTestCluster(t)
	// A yearly schedule makes the result independent of the test's speed.
	job := func(name string, misfire shardjob.Misfire, backlog int, grace time.Duration) shardjob.Job {
		return shardjob.Job{Name: name, Cron: "@every 8760h", Misfire: misfire, MisfireBacklog: backlog, MisfireGrace: grace, Handler: c.Recorder.WrapHandler(nil)}
	}
	const year = 8760 * time.Hour
	jobs := []shardjob.Job{
		job("once", "", 0, 0), job("all", shardjob.MisfireRunAll, 0, 0), job("newest-3", shardjob.MisfireRunAll, 3, 0),
		job("skip", shardjob.MisfireSkip, 0, 0), job("in-grace", shardjob.MisfireSkip, 0, 2*time.Hour),
	}
	c.RequireNoError(c.StartInstance("a", jobs...).Stop())
	first := c.Must(c.Admin.Job(c.Ctx, "once")).Next
	c.ClockOffset.Store(int64(time.Until(first.Add(4*year + time.Hour))))
	c.StartInstance("a", jobs...)

	for name, want := range map[string][]int{"once": {4}, "all": {0, 1, 2, 3, 4}, "newest-3": {2, 3, 4}, "skip": nil, "in-grace": {4}} {
		testbed.WaitUntil(t, name+" to catch up", func() bool { return c.Must(c.Admin.Items(c.Ctx, name))[0].Cursor.Equal(first.Add(4 * year)) })
		var ran []int
		for _, r := range c.Attempts().ForJob(name) {
			ran = append(ran, int(r.Fire.Sub(first)/year))
		}
		skipped := int64(0)
		for _, r := range c.Must(c.Admin.Runs(c.Ctx, name, newStateQuery(admin.Skipped))) {
			skipped += max(r.Fires, 1)
		}
		if !slices.Equal(ran, want) || skipped != int64(5-len(want)) {
			t.Errorf("%s ran fires %v and skipped %d, want %v and the rest", name, ran, skipped, want)
		}
	}
}

func TestStartEndAndJitterApplyToTheSchedule(t *testing.T) {
	c := newTestCluster(t)
	job := c.NewJob("j", 2, nil)
	c.RequireNoError(c.StartInstance("a", job).Stop()) // the job is stored before Job.Start, even on a slow machine
	job.Start = time.Now().Add(2 * time.Minute).Truncate(time.Second)
	job.End, job.Jitter = job.Start.Add(2*time.Second), time.Hour
	c.StartInstance("a", job)
	c.WaitForJob("j", func(j admin.Job) bool { return j.Settings.Jitter != 0 && j.State == admin.JobScheduled })
	if next := c.Must(c.Admin.Job(c.Ctx, "j")).Next; !next.Equal(job.Start) {
		t.Errorf("the next fire is %v, want %v", next, job.Start)
	}
	inWindow := func() journal.Attempts { return c.Attempts().FiredAfter(job.Start.Add(-time.Minute)) }
	c.ClockOffset.Store(int64(2 * time.Hour))
	testbed.WaitUntil(t, "the window's fires", func() bool { return len(inWindow().GetCompleteFires()) == 3 })
	c.RequireNoError(c.Admin.Pause(c.Ctx, "j"))
	c.WaitForJob("j", func(j admin.Job) bool { return j.Paused })
	if runs := inWindow(); len(runs) != 6 || !runs[0].Fire.Equal(job.Start) || !runs[5].Fire.Equal(job.End) {
		t.Errorf("unexpected runs: %+v", runs)
	}
}

func TestADrainLetsARunFinishAndTakesNoNewWork(t *testing.T) {
	c := newTestCluster(t)
	long := c.NewGate()
	jobs := []shardjob.Job{c.NewManualJob("long", 1, long.Wait), c.NewJob("quick", 2, nil)}
	a := c.Start(shardjob.Config{InstanceID: "a", LeaseTTL: 5 * time.Second, DrainTimeout: time.Hour}, jobs...)
	request := c.SendTrigger("long", admin.TriggerOptions{})
	c.WaitForAttempts("long", 1)
	c.StartInstance("b", jobs...)
	var stopping sync.WaitGroup
	stopping.Go(func() { _ = a.Stop() }) // checked below
	c.WaitForItemCounts("quick", map[string]int{"b": 2})
	c.WaitForFires("quick", 6) // longer than the lease
	if a.Ready() == nil {
		t.Error("a draining instance is ready")
	}
	long.Open()
	c.RequireNoError(a.Stop())
	stopping.Wait()
	c.RequireOutcome(request, admin.Succeeded)
	if runs := c.Attempts().ForJob("long"); len(runs) != 1 || runs[0].Cause != nil {
		t.Errorf("the long run was %+v", runs)
	}
	c.RequireNoError(c.Attempts().ForJob("quick").CheckExactlyOnce(time.Second))
}

func TestARequestThatEndsDuringTheLastDrainGetsItsOutcome(t *testing.T) {
	c := newTestCluster(t)
	a := c.StartInstance("a", c.NewManualJob("j", 3, func(_ context.Context, s *shardjob.Shard) error {
		<-s.Yield()
		return nil
	}))
	request := c.SendTrigger("j", admin.TriggerOptions{})
	c.WaitForAttempts("j", 3)
	c.RequireNoError(a.Stop())
	if outcome := c.Must(c.Admin.Progress(c.Ctx, "j", request.ID)); outcome.State != admin.Succeeded {
		t.Errorf("unexpected outcome: %+v", outcome)
	}
}

func TestCrashIsolationTimesOut(t *testing.T) {
	c := newTestCluster(t)
	long := c.NewGate()
	job := c.NewManualJob("j", 2, long.Wait)
	for crash := range 2 {
		in := c.Start(shardjob.Config{LeaseTTL: 5 * time.Second}, job)
		c.SendTrigger("j", admin.TriggerOptions{ID: "once"})
		c.WaitForAttempts("j", 2*crash+2)
		in.Crash()
	}
	c.StartInstance("last", job)
	c.WaitForAttempts("j", 5)
	if runs := c.Must(c.Admin.Runs(c.Ctx, "j", newStateQuery(admin.Running))); len(runs) != 1 {
		t.Errorf("the crash-isolated runs did not start sequentially: %+v", runs)
	}
	testbed.WaitUntil(t, "the second run to start while the first runs", func() bool {
		c.ClockOffset.Add(int64(200 * time.Millisecond))
		return len(c.Attempts()) == 6
	})
}

func TestADrainThatTimesOutHandsOverOnlyOnceTheHandlerHasReturned(t *testing.T) {
	c := newTestCluster(t)
	job := c.NewManualJob("j", 1, func(ctx context.Context, s *shardjob.Shard) error {
		if s.Recovered {
			return nil
		}
		<-ctx.Done()
		time.Sleep(500 * time.Millisecond) // simulates cleanup after cancellation
		return ctx.Err()
	})
	a := c.Start(shardjob.Config{InstanceID: "a", DrainTimeout: 200 * time.Millisecond}, job)
	request := c.SendTrigger("j", admin.TriggerOptions{Parameter: "p"})
	c.WaitForAttempts("j", 1)
	c.StartInstance("b", job)
	c.RequireNoError(a.Stop())
	c.RequireOutcome(request, admin.Succeeded)
	runs := c.Attempts()
	c.RequireNoError(runs.CheckNoOverlap())
	if len(runs) != 2 || !errors.Is(runs[0].Cause, shardjob.ErrDrained) || runs[1].Instance != "b" || runs[1].Number != 1 ||
		runs[1].Token <= runs[0].Token || !runs[1].Fire.Equal(runs[0].Fire) || runs[1].Parameter != "p" {
		t.Errorf("unexpected runs: %+v", runs)
	}
}

func TestPlacementFollowsWeightsLabelsPinsAndAStrategyThatTheLeaderLacks(t *testing.T) {
	c := newTestCluster(t)
	c.StartInstance("leader")
	testbed.WaitUntil(t, "a leader", func() bool { return c.Must(c.Admin.Instances(c.Ctx))[0].Leader })
	var jobs []shardjob.Job
	for name, placement := range map[string]sharding.Placement{
		"weighted": {}, "selected": {Selector: "zone=eu"}, "pinned": {Selector: "zone", Static: map[int]string{0: "eu-host", 1: "a", 2: "a", 3: "a"}},
		"blocks": {Strategy: sharding.Average}, "custom": {Strategy: "last"}, "nowhere": {Selector: "zone=mars"},
	} {
		job := c.NewJob(name, 4, nil)
		job.Placement = placement
		jobs = append(jobs, job)
	}
	strategies := map[string]sharding.Strategy{"last": func(job sharding.Job) []string {
		return slices.Repeat([]string{job.Instances[len(job.Instances)-1].ID}, job.Count)
	}}
	c.Start(shardjob.Config{InstanceID: "a", Host: "eu-host", Labels: map[string]string{"zone": "eu"}, Strategies: strategies}, jobs...)
	c.Start(shardjob.Config{InstanceID: "b", Weight: 3, Labels: map[string]string{"zone": "us"}, Strategies: strategies}, jobs...)

	c.WaitForItemCounts("weighted", map[string]int{"a": 1, "b": 3})
	c.WaitForItemCounts("selected", map[string]int{"a": 4})
	c.WaitForItemCounts("pinned", map[string]int{"a": 4})
	c.WaitForItemCounts("custom", map[string]int{"b": 4})
	c.WaitForItemCounts("blocks", map[string]int{"a": 2, "b": 2})
	if holders := c.Attempts().ForJob("blocks").GetHolders(); !maps.Equal(holders, map[int]string{0: "a", 1: "a", 2: "b", 3: "b"}) {
		t.Errorf("unexpected blocks: %v", holders)
	}
	if job := c.Must(c.Admin.Job(c.Ctx, "nowhere")); job.State != admin.JobOrphaned || len(c.Attempts().ForJob("nowhere")) > 0 {
		t.Errorf("a job that matches no instance is %q: %s", job.State, job.Why)
	}
}

func TestARotatingItemMovesAfterEachRun(t *testing.T) {
	c := newTestCluster(t)
	job := c.NewManualJob("j", 1, nil)
	job.Placement.Strategy = sharding.Rotate
	for _, id := range []string{"a", "b", "c"} {
		c.StartInstance(id, job)
	}
	testbed.WaitUntil(t, "all three to be in the rotation", func() bool {
		stored, _ := c.Must((*status.Reader)(c.Admin).Registry().Snapshot(c.Ctx, "j")).Job("j")
		return stored.Assignment != nil && len(stored.Assignment.Rotation) == 3
	})
	c.WaitForHolders("j", c.Must(c.Admin.Items(c.Ctx, "j"))[0].Assigned)
	var order []string
	for i := range 7 {
		c.RequireOutcome(c.SendTrigger("j", admin.TriggerOptions{}), admin.Succeeded)
		order = append(order, c.Attempts()[i].Instance)
	}
	if order = order[1:]; !slices.Equal(slices.Sorted(slices.Values(order[:3])), []string{"a", "b", "c"}) || !slices.Equal(order[:3], order[3:]) {
		t.Errorf("the item ran on %v", order)
	}
}

func TestOneItemJobsSpreadEvenly(t *testing.T) {
	c := newTestCluster(t)
	var jobs []shardjob.Job
	for i := range 300 {
		jobs = append(jobs, c.NewManualJob(fmt.Sprint("j", i), 1, nil))
	}
	for _, id := range []string{"a", "b", "c"} {
		c.StartInstance(id, jobs...)
	}
	testbed.WaitUntil(t, "100 jobs on each instance", func() bool {
		return !slices.ContainsFunc(c.Must(c.Admin.Instances(c.Ctx)), func(i admin.Instance) bool { return i.Items != 100 })
	})
}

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
	"testing/synctest"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/shardjobtest/memetcd"
)

// hookLog has each fire's events in order: "before", "item" and "after".
type hookLog struct {
	mu       sync.Mutex
	events   map[shardjob.Fire][]string
	outcomes []shardjob.Outcome
}

func (l *hookLog) add(fire shardjob.Fire, event string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.events == nil {
		l.events = map[shardjob.Fire][]string{}
	}
	l.events[fire] = append(l.events[fire], event)
}

func (l *hookLog) recordBeforeFire(_ context.Context, fire shardjob.Fire) error {
	l.add(fire, "before")
	return nil
}

func (l *hookLog) recordItem(_ context.Context, s *shardjob.Shard) error {
	l.add(shardjob.Fire{Job: s.Job, FireTime: s.FireTime, Request: s.Request, Count: s.Count, Parameter: s.Parameter}, "item")
	return nil
}

func (l *hookLog) recordAfterFire(_ context.Context, fire shardjob.Fire, outcome shardjob.Outcome) error {
	l.add(fire, "after")
	l.mu.Lock()
	defer l.mu.Unlock()
	l.outcomes = append(l.outcomes, outcome)
	return nil
}

func (l *hookLog) addHooks(job shardjob.Job) shardjob.Job {
	job.BeforeFire, job.AfterFire = l.recordBeforeFire, l.recordAfterFire
	return job
}

func (l *hookLog) getOutcomes() []shardjob.Outcome {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Clone(l.outcomes)
}

func (l *hookLog) waitForOutcomes(c *testCluster, n int) []shardjob.Outcome {
	c.T.Helper()
	testbed.WaitUntil(c.T, fmt.Sprintf("%d calls of AfterFire", n), func() bool { return len(l.getOutcomes()) >= n })
	return l.getOutcomes()
}

// waitForEvents waits until the events of every fire equal want. A duplicate event fails the test.
func (l *hookLog) waitForEvents(c *testCluster, want string) {
	c.T.Helper()
	var mismatch string
	defer func() {
		if mismatch != "" {
			c.T.Errorf("%s, want %q", mismatch, want)
		}
	}()
	testbed.WaitUntil(c.T, "every fire's events", func() bool {
		l.mu.Lock()
		defer l.mu.Unlock()
		mismatch = ""
		for fire, events := range l.events {
			if actual := strings.Join(events, " "); actual != want {
				mismatch = fmt.Sprintf("%+v has %q", fire, actual)
			}
		}
		return mismatch == "" && len(l.events) > 0
	})
}

func TestHooksRunOnceForEachFireThroughJoinsAndStops(t *testing.T) {
	c, log := newTestCluster(t), &hookLog{}
	job := log.addHooks(c.NewJob("job", 4, log.recordItem))
	first := c.StartInstance("a", job)
	log.waitForOutcomes(c, 1)
	second := c.StartInstance("b", job)
	c.StartInstance("c", job)
	c.WaitForHolders("job", "a", "b", "c")
	c.Trigger("job", admin.TriggerOptions{Parameter: "manual"})
	for _, in := range []interface{ Stop() error }{first, second} {
		log.waitForOutcomes(c, len(log.getOutcomes())+2)
		c.RequireNoError(in.Stop())
	}
	log.waitForOutcomes(c, len(log.getOutcomes())+2)
	c.RequireNoError(c.Admin.SetCron(c.Ctx, "job", "0 0 1 1 *"))
	log.waitForEvents(c, "before item item item item after")
}

func TestAfterFireReceivesTheAggregateOutcome(t *testing.T) {
	c, log := newTestCluster(t), &hookLog{}
	job := c.NewManualJob("job", 4, func(_ context.Context, s *shardjob.Shard) error {
		return []error{nil, errors.New("boom"), shardjob.Skip("nothing to do"), nil}[s.Item]
	})
	job.AfterFire = log.recordAfterFire
	c.StartInstance("a", job)
	c.StartInstance("b", job)
	c.WaitForHolders("job", "a", "b")
	whole := c.Trigger("job", admin.TriggerOptions{})
	log.waitForOutcomes(c, 1)
	c.Trigger("job", admin.TriggerOptions{Items: []int{0, 3}})
	log.waitForOutcomes(c, 2)
	c.RequireOutcome(c.Must(c.Admin.Rerun(c.Ctx, "job", admin.RerunOptions{Request: whole.ID})), admin.Failed)
	outcomes := log.waitForOutcomes(c, 3)
	for i, want := range []shardjob.Outcome{
		{State: "failed", Message: "item 1: boom", Succeeded: 2, Failed: 1, Skipped: 1},
		{State: "succeeded", Succeeded: 2},
		{State: "failed", Message: "item 1: boom", Failed: 1, Skipped: 1},
	} {
		actual := outcomes[i]
		if want.Started, want.Ended = actual.Started, actual.Ended; actual != want || actual.Started.IsZero() || actual.Ended.Before(actual.Started) {
			t.Errorf("outcome %d is %+v, want %+v", i, actual, want)
		}
	}
}

func TestAfterFireOmitsSkippedFiresAndDoesNotWaitForADisabledItem(t *testing.T) {
	c, log := newTestCluster(t), &hookLog{}
	job := c.NewJob("job", 3, nil)
	job.AfterFire = log.recordAfterFire
	c.StartInstance("a", job)
	c.RequireNoError(c.Admin.DisableItems(c.Ctx, "job", 1))
	testbed.WaitUntil(t, "a fire without item 1", func() bool {
		return slices.ContainsFunc(log.getOutcomes(), func(o shardjob.Outcome) bool { return o.Succeeded == 2 && o.Skipped == 1 })
	})
	c.RequireNoError(c.Admin.Pause(c.Ctx, "job"))
	c.RequireNoError(c.Admin.EnableItems(c.Ctx, "job", 1))
	c.WaitForJob("job", func(j admin.Job) bool { return j.Paused && len(j.Disabled) == 0 })
	c.ClockOffset.Store(int64(5 * time.Second))
	c.RequireNoError(c.Admin.Resume(c.Ctx, "job"))
	c.WaitForRuns("job", newStateQuery(admin.Skipped), 3)
	c.WaitForFires("job", 1)
	c.RequireNoError(c.Admin.SetCron(c.Ctx, "job", "0 0 1 1 *"))
	c.Trigger("job", admin.TriggerOptions{Items: []int{0}})
	testbed.WaitUntil(t, "the trigger's call", func() bool {
		return slices.ContainsFunc(log.getOutcomes(), func(o shardjob.Outcome) bool { return o.Succeeded+o.Skipped == 1 })
	})
	log.waitForEvents(c, "after")
	for _, outcome := range log.getOutcomes() {
		if outcome.Succeeded == 0 || outcome.Failed > 0 {
			t.Errorf("AfterFire was called with %+v", outcome)
		}
	}
}

func TestABeforeFireErrorFailsEveryItemAndIsRetried(t *testing.T) {
	c := newTestCluster(t)
	var calls atomic.Int64
	job := c.NewManualJob("job", 6, nil)
	job.Retry, job.Timeout = shardjob.Retry{Max: 1, Delay: time.Millisecond}, 2*time.Second
	job.BeforeFire = func(ctx context.Context, fire shardjob.Fire) error {
		switch n := calls.Add(1); {
		case fire.Parameter == "skip":
			return shardjob.Skip("a holiday")
		case fire.Parameter == "slow":
			<-ctx.Done()
			return shardjob.NoRetry(ctx.Err())
		case fire.Parameter == "panic" || n == 1:
			panic("boom")
		}
		return nil
	}
	c.StartInstance("a", job)
	c.StartInstance("b", job)
	c.WaitForHolders("job", "a", "b")
	for _, test := range []struct {
		parameter, message string
		state              admin.State
		calls              int64
	}{
		{"", "", admin.Succeeded, 2},
		{"panic", "BeforeFire: panic: boom", admin.Failed, 4},
		{"skip", "a holiday", admin.Skipped, 5},
		{"slow", "BeforeFire: timed out", admin.TimedOut, 6},
	} {
		outcome := c.Trigger("job", admin.TriggerOptions{Parameter: test.parameter})
		if outcome.Tally[test.state] != 6 || !strings.Contains(outcome.Message, test.message) || calls.Load() != test.calls || len(c.Attempts()) != 6 {
			t.Errorf("%q: the outcome is %+v after %d calls and %d runs", test.parameter, outcome, calls.Load(), len(c.Attempts()))
		}
	}
}

func TestAHookIsCalledAgainWhenItsInstanceCrashes(t *testing.T) {
	for hook, want := range map[string]string{"before": "before before item item after", "after": "before item item after after"} {
		t.Run(hook, func(t *testing.T) {
			c, log := newTestCluster(t), &hookLog{}
			stuck := make(chan string, 1)
			var once atomic.Bool
			crashes := map[string]func(){}
			for _, id := range []string{"a", "b"} {
				hang := func(ctx context.Context, in string) error {
					if in != hook || once.Swap(true) {
						return nil
					}
					stuck <- id
					<-ctx.Done()
					return ctx.Err()
				}
				job := c.NewManualJob("job", 2, log.recordItem)
				job.BeforeFire = func(ctx context.Context, f shardjob.Fire) error {
					return errors.Join(log.recordBeforeFire(ctx, f), hang(ctx, "before"))
				}
				job.AfterFire = func(ctx context.Context, f shardjob.Fire, o shardjob.Outcome) error {
					return errors.Join(log.recordAfterFire(ctx, f, o), hang(ctx, "after"))
				}
				crashes[id] = c.Start(shardjob.Config{InstanceID: id, LeaseTTL: 4 * time.Second}, job).Crash
			}
			c.WaitForHolders("job", "a", "b")
			request := c.SendTrigger("job", admin.TriggerOptions{})
			testbed.WaitUntil(t, "the hook's first call", func() bool { return len(stuck) > 0 })
			crashes[<-stuck]()
			c.RequireOutcome(request, admin.Succeeded)
			log.waitForEvents(c, want)
		})
	}
}

func TestADrainingInstanceFinishesAfterFireExactlyOnce(t *testing.T) {
	c, log := newTestCluster(t), &hookLog{}
	slow := c.NewGate()
	job := c.NewManualJob("job", 1, nil)
	job.AfterFire = func(ctx context.Context, f shardjob.Fire, o shardjob.Outcome) error {
		return errors.Join(log.recordAfterFire(ctx, f, o), slow.Wait(ctx, nil))
	}
	first := c.StartInstance("a", job)
	c.Trigger("job", admin.TriggerOptions{})
	c.Trigger("job", admin.TriggerOptions{})
	log.waitForOutcomes(c, 1)
	c.RequireNoError(c.Admin.Shutdown(c.Ctx, "a"))
	testbed.WaitUntil(t, "the item's release", func() bool { return c.Must(c.Admin.Items(c.Ctx, "job"))[0].Holder == "" })
	slow.Open()
	<-first.Done()
	if n := len(log.getOutcomes()); n != 2 {
		t.Errorf("the instance stopped after %d calls, want 2", n)
	}
	c.StartInstance("b", job)
	c.Trigger("job", admin.TriggerOptions{})
	log.waitForOutcomes(c, 3)
	log.waitForEvents(c, "after")
}

func TestABackfillCallsBothHooksForEachFireWithBoundedBarrierKeys(t *testing.T) {
	c, log := newTestCluster(t), &hookLog{}
	job := log.addHooks(c.NewManualJob("job", 2, log.recordItem))
	job.Cron, job.End = "@hourly", time.Now().Add(-time.Minute)
	c.StartInstance("a", job)
	c.StartInstance("b", job)
	c.WaitForHolders("job", "a", "b")
	from := time.Now().Add(-300 * time.Hour).Truncate(time.Hour)
	c.RequireOutcome(c.Must(c.Admin.Backfill(c.Ctx, "job", admin.BackfillOptions{From: from, Through: from.Add(49 * time.Hour), Parallel: 4})), admin.Succeeded)
	for range 16 {
		c.Trigger("job", admin.TriggerOptions{})
	}
	log.waitForOutcomes(c, 66)
	log.waitForEvents(c, "before item item after")
	if n := c.CountKeys("execution/job/gates/"); n == 0 || n > 17 {
		t.Errorf("66 fires left %d barrier keys", n)
	}
}

func TestBarrierKeysStayBoundedWhileAnItemIsBlocked(t *testing.T) {
	c := newTestCluster(t)
	stuck := c.NewGate()
	var calls atomic.Int64
	var first atomic.Pointer[time.Time]
	job := c.NewJob("job", 2, func(ctx context.Context, s *shardjob.Shard) error {
		if s.Item == 1 && s.Attempt == 1 && first.CompareAndSwap(nil, &s.FireTime) {
			return errors.Join(stuck.Wait(ctx, s), errors.New("try again"))
		}
		return nil
	})
	job.MisfireBacklog, job.Retry = 10, shardjob.Retry{Max: 1, Delay: time.Millisecond}
	job.BeforeFire = func(_ context.Context, fire shardjob.Fire) error {
		if calls.Add(1); first.Load() != nil && fire.FireTime.Equal(*first.Load()) {
			t.Error("the barrier key of an open run was deleted")
		}
		return nil
	}
	c.StartInstance("a", job)
	testbed.WaitUntil(t, "item 1 to be stuck", func() bool { return first.Load() != nil })
	for n := calls.Load(); n < 70; n = calls.Load() {
		c.ClockOffset.Add(int64(10 * time.Second))
		testbed.WaitUntil(t, "more fires", func() bool { return calls.Load() >= n+9 })
	}
	if n := c.CountKeys("execution/job/gates/"); n > 48 {
		t.Errorf("70 fires left %d barrier keys", n)
	}
	stuck.Open()
	c.WaitForRuns("job", admin.Query{FireTime: *first.Load(), States: []admin.State{admin.Succeeded}}, 2)
}

// The 200 fires before the wait are sequential, so the test uses a fake clock: their real duration depends on the load.
func TestABackfillsItemWaitsWhenItIsFarAheadOfTheSlowest(t *testing.T) {
	t.Parallel()
	synctest.Test(t, checkBackfillLeadIsBounded)
}

func checkBackfillLeadIsBounded(t *testing.T) {
	c, log := &testCluster{cluster.NewOn(t, memetcd.NewClient(t), "test")}, &hookLog{}
	slow := c.NewGate()
	job := log.addHooks(shardjob.Job{Name: "job", Shards: 2, Cron: "@hourly", End: time.Now().Add(-time.Minute)})
	job.Handler = func(ctx context.Context, s *shardjob.Shard) error {
		if _ = log.recordItem(ctx, s); s.Item == 1 {
			return slow.Wait(ctx, s)
		}
		return nil
	}
	c.StartInstance("a", job)
	from := time.Now().Add(-2000 * time.Hour).Truncate(time.Hour)
	request := c.Must(c.Admin.Backfill(c.Ctx, "job", admin.BackfillOptions{From: from, Through: from.Add(219 * time.Hour)}))
	testbed.WaitUntil(t, "item 0 to wait", func() bool {
		return slices.ContainsFunc(c.Must(c.Admin.Items(c.Ctx, "job"))[0].Open, func(r admin.Run) bool { return strings.Contains(r.Message, "slowest item") })
	})
	if n := c.CountKeys("execution/job/gates/"); n != 200 {
		t.Errorf("item 0 waits with %d barrier keys", n)
	}
	slow.Open()
	c.RequireOutcome(request, admin.Succeeded)
	log.waitForOutcomes(c, 220)
	log.waitForEvents(c, "before item item after")
}

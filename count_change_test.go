package shardjob_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/status"
	"github.com/shardjob/shardjob/internal/testing/journal"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/registry"
)

// waitForCount waits until shards is the running count of job "j" and no change is pending.
func (c *testCluster) waitForCount(shards int) {
	c.T.Helper()
	c.WaitForJob("j", func(j admin.Job) bool {
		return j.Count == shards && j.Settings.Shards == shards && j.State != admin.JobChanging
	})
}

// waitForRefusal waits until job "j" reports a refused count whose reason contains reason, and keeps shards items.
func (c *testCluster) waitForRefusal(shards int, reason string) {
	c.T.Helper()
	c.WaitForJob("j", func(j admin.Job) bool {
		return len(j.Refused) == 1 && j.Refused[0].Key == "shards" && strings.Contains(j.Refused[0].Reason, reason) &&
			j.Count == shards && j.Settings.Shards == shards && j.State != admin.JobChanging
	})
}

func (c *testCluster) readStoredJob() *registry.Job {
	c.T.Helper()
	stored, _ := c.Must((*status.Reader)(c.Admin).Registry().Snapshot(c.Ctx, "j")).Job("j")
	return stored
}

// yieldUnderCount returns a handler that blocks until Yield under the given count, and calls next under any other.
func yieldUnderCount(count int, next shardjob.Handler) shardjob.Handler {
	return func(ctx context.Context, s *shardjob.Shard) error {
		if s.Count != count {
			return next(ctx, s)
		}
		select {
		case <-s.Yield():
			return shardjob.ErrYield
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

func TestATriggerAfterSetShardsUsesTheNewCount(t *testing.T) {
	c := newTestCluster(t)
	c.StartInstance("a", c.NewManualJob("j", 1, nil))
	for count := 2; count < 12; count++ {
		c.RequireNoError(c.Admin.SetShards(c.Ctx, "j", count))
		if outcome := c.RequireOutcome(c.SendTrigger("j", admin.TriggerOptions{}), admin.Succeeded); outcome.Count != count || outcome.Runs != int64(count) {
			t.Fatalf("after SetShards(%d) the outcome is %+v", count, outcome)
		}
	}
	c.PutConfig("j", "shards", "3")
	c.PutConfig("j", "trigger", "")
	testbed.WaitUntil(t, "the trigger key to run 3 items", func() bool {
		return len(c.Attempts().Filter(func(r *journal.Attempt) bool { return r.Count == 3 })) == 6
	})
}

func TestCommandsSeeEditsWithNoLiveInstance(t *testing.T) {
	c := newTestCluster(t)
	job := c.NewManualJob("j", 2, nil)
	c.RequireNoError(c.StartInstance("a", job).Stop())
	c.RequireNoError(c.Admin.SetShards(c.Ctx, "j", 5))
	c.RequireNoError(c.Admin.DisableItems(c.Ctx, "j", 4))
	c.RequireNoError(c.Admin.SetCron(c.Ctx, "j", "0 0 1 1 *"))
	trigger := c.SendTrigger("j", admin.TriggerOptions{Items: []int{3, 4}})
	backfill := c.Must(c.Admin.Backfill(c.Ctx, "j", admin.BackfillOptions{
		From: time.Date(2020, 1, 1, 0, 0, 0, 0, time.UTC), Through: time.Date(2021, 6, 1, 0, 0, 0, 0, time.UTC), Items: []int{0},
	}))
	c.StartInstance("b", job)
	if outcome := c.RequireOutcome(trigger, admin.Skipped); outcome.Count != 5 || outcome.Tally[admin.Succeeded] != 1 {
		t.Errorf("the trigger's outcome is %+v, want item 3 of 5 succeeded and item 4 skipped", outcome)
	}
	if outcome := c.RequireOutcome(backfill, admin.Succeeded); outcome.Count != 5 || outcome.Runs != 2 {
		t.Errorf("the backfill's outcome is %+v, want 2 runs under count 5", outcome)
	}
}

func TestATriggerAfterADeferredCountChangeWaitsForTheNewCount(t *testing.T) {
	c := newTestCluster(t)
	backfillGate := c.NewGate()
	job := c.NewManualJob("j", 2, backfillGate.Wait)
	job.Cron = "0 0 1 1 *"
	c.StartInstance("a", job)
	backfill := c.Must(c.Admin.Backfill(c.Ctx, "j", admin.BackfillOptions{From: time.Now().AddDate(-2, 0, 0), Through: time.Now()}))
	c.RequireNoError(c.Admin.SetShards(c.Ctx, "j", 3))
	trigger, stopped := c.SendTrigger("j", admin.TriggerOptions{}), c.SendTrigger("j", admin.TriggerOptions{})
	if trigger.Count != 3 {
		t.Fatalf("the trigger has count %d, want 3", trigger.Count)
	}
	c.RequireOutcome(c.Must(c.Admin.Stop(c.Ctx, "j", admin.StopOptions{Request: stopped.ID})), admin.Succeeded)
	c.RequireOutcome(stopped, admin.Stopped)
	backfillGate.Open()
	c.RequireOutcome(backfill, admin.Succeeded)
	if outcome := c.RequireOutcome(trigger, admin.Succeeded); outcome.Tally[admin.Succeeded] != 3 {
		t.Errorf("the outcome is %+v, want 3 runs", outcome)
	}
}

func TestATimedTriggerForSomeItemsRefusesACountChange(t *testing.T) {
	c := newTestCluster(t)
	job := c.NewManualJob("j", 8, nil)
	instance := c.StartInstance("a", job)
	request := c.SendTrigger("j", admin.TriggerOptions{ID: "tomorrow", Items: []int{3}, At: time.Now().Add(24 * time.Hour)})
	if err := c.Admin.SetShards(c.Ctx, "j", 16); err == nil || !strings.Contains(err.Error(), `"tomorrow"`) {
		t.Fatalf("SetShards returned %v, want an error that names the request", err)
	}
	c.PutConfig("j", "shards", "16")
	c.waitForRefusal(8, `"tomorrow"`)
	c.RequireNoError(c.Admin.Unset(c.Ctx, "j", "shards"))
	c.WaitForJob("j", func(j admin.Job) bool { return len(j.Refused) == 0 })

	job.Shards = 12
	c.RequireNoError(instance.Replace(job))
	c.waitForRefusal(8, `"tomorrow"`)
	if progress := c.Must(c.Admin.Progress(c.Ctx, "j", request.ID)); progress.State != admin.Pending || progress.Count != 8 {
		t.Errorf("the request is %+v, want pending under count 8", progress)
	}
	c.Must(c.Admin.Stop(c.Ctx, "j", admin.StopOptions{Request: request.ID}))
	c.waitForCount(12)
}

func TestATimedTriggerMovesToTheNewCountBeforeItIsDue(t *testing.T) {
	c := newTestCluster(t)
	c.StartInstance("a", c.NewJob("j", 2, nil))
	request := c.SendTrigger("j", admin.TriggerOptions{At: time.Now().Add(25 * time.Second)})
	c.RequireNoError(c.Admin.SetShards(c.Ctx, "j", 3))
	c.waitForCount(3)
	c.WaitForFires("j", 1)
	if progress := c.Must(c.Admin.Progress(c.Ctx, "j", request.ID)); progress.State != admin.Pending || progress.Count != 3 {
		t.Errorf("after the first fire of the new count the request is %+v, want pending under count 3", progress)
	}
}

func TestAPausedJobsTimedTriggerMovesToTheNewCount(t *testing.T) {
	c := newTestCluster(t)
	job := c.NewManualJob("j", 2, nil)
	c.RequireNoError(c.StartInstance("a", job).Stop())
	request := c.SendTrigger("j", admin.TriggerOptions{At: time.Now()})
	c.RequireNoError(c.Admin.Pause(c.Ctx, "j"))
	c.RequireNoError(c.Admin.SetShards(c.Ctx, "j", 3))
	c.StartInstance("b", job)
	c.waitForCount(3)
	c.RequireNoError(c.Admin.Resume(c.Ctx, "j"))
	if outcome := c.RequireOutcome(request, admin.Succeeded); outcome.Runs != 3 {
		t.Errorf("the outcome is %+v, want 3 runs", outcome)
	}
}

func TestAStaleLeaderCannotCloseAMigratedRequest(t *testing.T) {
	c := newTestCluster(t)
	c.StartInstance("a", c.NewManualJob("j", 2, nil))
	request := c.SendTrigger("j", admin.TriggerOptions{At: time.Now().Add(time.Hour)})
	stale := c.readStoredJob().Request(request.ID)
	c.RequireNoError(c.Admin.SetShards(c.Ctx, "j", 3))
	c.waitForCount(3)

	session := c.Must((*status.Reader)(c.Admin).Registry().Grant(c.Ctx, "stale", time.Minute))
	c.RequireNoError(session.Join(c.Ctx, &record.Instance{}))
	c.RequireNoError(session.NewSessionFencedTerm().CompleteRequests(c.Ctx, []registry.RequestCompletion{
		{Job: "j", Request: request.ID, Outcome: &record.Outcome{Request: *stale, State: record.Interrupted}},
	}))
	if progress := c.Must(c.Admin.Progress(c.Ctx, "j", request.ID)); progress.State != admin.Pending {
		t.Errorf("the request is %s, want pending", progress.State)
	}
}

func TestATriggeredRunYieldsAndContinuesUnderTheNewCount(t *testing.T) {
	c := newTestCluster(t)
	newCountGate := c.NewGate()
	seen, outcomes := make(chan string, 100), make(chan string, 100)
	job := c.NewManualJob("j", 2, func(ctx context.Context, s *shardjob.Shard) error {
		if s.Count == 2 {
			if err := s.SaveCheckpoint(ctx, fmt.Append(nil, s.Item)); err != nil || s.Item == 0 {
				return err
			}
		}
		return yieldUnderCount(2, func(ctx context.Context, s *shardjob.Shard) error {
			previous, err := s.PreviousCheckpoints(ctx)
			if seen <- fmt.Sprintf("%s %d %v %q", s.Parameter, s.FireTime.Year(), s.Recovered, previous); err != nil {
				return err
			}
			return newCountGate.Wait(ctx, s)
		})(ctx, s)
	})
	job.Handler = shardjob.WithCountPolicy(shardjob.CountMerge, job.Handler)
	job.AfterFire = func(_ context.Context, fire shardjob.Fire, outcome shardjob.Outcome) error {
		outcomes <- fmt.Sprint(fire.Count, " ", outcome.State)
		return nil
	}
	c.StartInstance("a", job)
	request := c.SendTrigger("j", admin.TriggerOptions{Parameter: "march", FireTime: time.Date(2020, 3, 1, 0, 0, 0, 0, time.UTC)})
	c.WaitForAttempts("j", 2)
	c.RequireNoError(c.Admin.SetShards(c.Ctx, "j", 3))
	c.WaitForAttempts("j", 5)
	for range 3 {
		if got, want := <-seen, `march 2020 true ["0" "1"]`; got != want {
			t.Errorf("a new item saw %s, want %s", got, want)
		}
	}
	if progress := c.Must(c.Admin.Progress(c.Ctx, "j", request.ID)); progress.State != admin.Running {
		t.Errorf("the request is %s while its continuation runs, want running", progress.State)
	}
	if succeeded := c.Must(c.Admin.Fires(c.Ctx, "j", newStateQuery(admin.Succeeded))); len(succeeded) > 0 {
		t.Errorf("a fire succeeded before the work was complete: %+v", succeeded)
	}
	newCountGate.Open()
	if outcome := c.RequireOutcome(request, admin.Succeeded); outcome.Count != 3 {
		t.Errorf("the outcome is %+v, want count 3", outcome)
	}
	if got, want := <-outcomes, "3 succeeded"; got != want {
		t.Errorf("the first AfterFire call got %q, want %q", got, want)
	}
	if skips := c.WaitForRuns("j", newStateQuery(admin.Skipped), 1); len(skips) != 1 || skips[0].Item != 1 || skips[0].Reason != "count_change" {
		t.Errorf("the skips are %+v, want item 1 with reason count_change", skips)
	}
}

func TestAScheduledRunYieldsAndContinuesUnderTheNewCount(t *testing.T) {
	c := newTestCluster(t)
	job := c.NewJob("j", 2, yieldUnderCount(2, func(context.Context, *shardjob.Shard) error { return nil }))
	c.StartInstance("a", job)
	c.WaitForAttempts("j", 2)
	c.RequireNoError(c.Admin.SetShards(c.Ctx, "j", 3))
	c.waitForCount(3)
	for _, yielded := range c.Attempts().Filter(func(r *journal.Attempt) bool { return r.Count == 2 }) {
		testbed.WaitUntil(t, fmt.Sprintf("fire %v to succeed under count 3", yielded.Fire), func() bool {
			return slices.ContainsFunc(c.Must(c.Admin.Fires(c.Ctx, "j", newStateQuery(admin.Succeeded))), func(f admin.Fire) bool {
				return f.FireTime.Equal(yielded.Fire) && f.Count == 3
			})
		})
	}
}

func TestStopEndsTheContinuationOfARequest(t *testing.T) {
	c := newTestCluster(t)
	c.StartInstance("a", c.NewManualJob("j", 2, yieldUnderCount(2, yieldUnderCount(3, c.NewGate().Wait))))
	request := c.SendTrigger("j", admin.TriggerOptions{})
	c.WaitForAttempts("j", 2)
	c.RequireNoError(c.Admin.SetShards(c.Ctx, "j", 3))
	c.WaitForAttempts("j", 2+3)
	c.RequireNoError(c.Admin.SetShards(c.Ctx, "j", 4))
	c.WaitForAttempts("j", 2+3+4)
	c.Must(c.Admin.Stop(c.Ctx, "j", admin.StopOptions{Request: request.ID}))
	if outcome := c.RequireOutcome(request, admin.Stopped); outcome.Count != 4 {
		t.Errorf("the outcome is %+v, want count 4", outcome)
	}
}

func TestRunsThatWaitForAPermitFinishUnderTheOldCount(t *testing.T) {
	c := newTestCluster(t)
	permitGate := c.NewGate()
	job := c.NewManualJob("j", 4, permitGate.Wait)
	job.MaxConcurrent = 1
	c.StartInstance("a", job)
	request := c.SendTrigger("j", admin.TriggerOptions{})
	c.WaitForRuns("j", newStateQuery(admin.Waiting), 3)
	c.RequireNoError(c.Admin.SetShards(c.Ctx, "j", 6))
	c.WaitForJob("j", func(j admin.Job) bool { return j.Settings.Shards == 6 })
	permitGate.Open()
	c.RequireOutcome(request, admin.Succeeded)
	c.waitForCount(6)
	if runs := c.Attempts(); len(runs) != 4 {
		t.Errorf("the handler was called %d times, want 4", len(runs))
	}
}

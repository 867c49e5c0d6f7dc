package shardjob_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/model/timeline"
	"github.com/shardjob/shardjob/internal/status"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/journal"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

func TestEditsPersistAcrossRestarts(t *testing.T) {
	c := newTestCluster(t)
	edited := c.NewJob("edited", 2, nil)
	edited.Cron = "@yearly"
	jobs := []shardjob.Job{c.NewJob("paused", 2, nil), edited}
	a, instanceC := c.StartInstance("a", jobs...), c.StartInstance("c", jobs...)
	c.PutConfig("paused", "paused", ` "Yes"`+"\r\n")
	c.PutConfig("edited", "cron", "'*/1 * * * * *'")
	paused := c.WaitForJob("paused", func(j admin.Job) bool { return j.State == admin.JobPaused })
	c.WaitForFires("edited", 1)

	c.RequireNoError(a.Stop())
	d := c.StartInstance("d", jobs...)
	c.RequireNoError(instanceC.Stop())
	e := c.StartInstance("e", jobs...)
	c.WaitForFires("edited", 1)
	c.RequireNoError(errors.Join(d.Stop(), e.Stop()))
	c.StartInstance("f", jobs...)
	c.StartInstance("g", jobs...)
	c.WaitForFires("edited", 2)
	c.RequireNoError(c.Attempts().ForJob("edited").CheckExactlyOnce(time.Second))
	if runs := c.Attempts().ForJob("paused").FiredAfter(paused.Since); len(runs) > 0 {
		t.Errorf("the paused job ran: %+v", runs)
	}
}

func TestADeployChangesTheScheduleOnceAndKeepsTheOperatorsCount(t *testing.T) {
	c := newTestCluster(t)
	old, next := c.NewJob("j", 2, nil), c.NewJob("j", 2, nil)
	old.Cron, next.Cron = "*/10 * * * * *", "*/20 * * * * *"
	a, instanceC, d := c.StartInstance("a", old), c.StartInstance("c", old), c.StartInstance("d", old)
	c.RequireNoError(c.Admin.SetShards(c.Ctx, "j", 5))
	c.WaitForJob("j", func(j admin.Job) bool { return j.Count == 5 })
	spec := c.Must(c.Etcd.Get(c.Ctx, c.ConfigKey("j", "spec"))).Kvs[0]

	canary := c.StartInstance("new-1", next)
	c.WaitForHolders("j", "a", "c", "d", "new-1")
	if now := c.Must(c.Etcd.Get(c.Ctx, c.ConfigKey("j", "spec"))).Kvs[0]; now.Version != spec.Version {
		t.Errorf("a canary changed the spec to %s", now.Value)
	}
	c.RequireNoError(a.Stop())
	second := c.StartInstance("new-2", next)
	c.RequireNoError(instanceC.Stop())
	c.WaitForJob("j", func(j admin.Job) bool { return j.Settings.Cron == next.Cron })
	instanceC = c.StartInstance("c", old) // an old instance restarts during the deploy
	c.WaitForHolders("j", "c", "d", "new-1", "new-2")
	c.RequireNoError(errors.Join(instanceC.Stop(), d.Stop()))

	job := c.WaitForJob("j", func(j admin.Job) bool { return j.Instances == 2 })
	if now := c.Must(c.Etcd.Get(c.Ctx, c.ConfigKey("j", "spec"))).Kvs[0]; now.Version != spec.Version+1 {
		t.Errorf("the spec was written %d times", now.Version-spec.Version)
	}
	if job.Settings.Cron != next.Cron || job.Count != 5 || !slices.Equal(job.Overridden, []string{"shards"}) {
		t.Errorf("unexpected job: %+v", job)
	}

	c.StartInstance("back", old)
	c.RequireNoError(errors.Join(canary.Stop(), second.Stop()))
	c.WaitForJob("j", func(j admin.Job) bool { return j.Settings.Cron == old.Cron && j.Count == 5 })
}

func TestPausedFiresAreSkippedAfterAResumeWithNoLiveInstance(t *testing.T) {
	c := newTestCluster(t)
	jobs := []shardjob.Job{c.NewJob("j", 2, nil), c.NewJob("clock", 1, nil)}
	a := c.StartInstance("a", jobs...)
	c.WaitForFires("j", 1)
	c.RequireNoError(c.Admin.Pause(c.Ctx, "j"))
	paused := c.WaitForJob("j", func(j admin.Job) bool { return j.Paused })
	c.WaitForFires("clock", 4)
	c.RequireNoError(a.Stop())
	c.RequireNoError(c.Admin.Resume(c.Ctx, "j"))
	resumed := time.Now()

	c.StartInstance("b", jobs...)
	c.WaitForFires("j", 2)
	if runs := c.Attempts().ForJob("j").FiredAfter(paused.Since); runs[0].Fire.Before(resumed) {
		t.Errorf("a paused fire ran: %+v", runs[0])
	}
	skips := c.WaitForRuns("j", newStateQuery(admin.Skipped), 2)
	if len(skips) != 2 || skips[0].Reason != "paused" || skips[0].Fires < 3 {
		t.Errorf("the pause is recorded as %+v", skips)
	}
	fires := c.Must(c.Admin.Fires(c.Ctx, "j", newStateQuery(admin.Skipped)))
	if len(fires) != 1 || fires[0].Reason != "paused" || fires[0].Tally[admin.Skipped] != 2 {
		t.Errorf("the pause's outcome is %+v", fires)
	}
}

func TestAnInvalidEditChangesNothingAndIsReported(t *testing.T) {
	c := newTestCluster(t)
	c.StartInstance("a", c.NewJob("j", 2, nil))
	c.PutConfig("j", "shards", "3")
	c.WaitForJob("j", func(j admin.Job) bool { return j.Count == 3 })
	bad := map[string]string{"shards": "0", "cron": "every day", "paused": "maybe", "disabled": "first", "pasued": "true"}
	for key, value := range bad {
		if err := c.Admin.Set(c.Ctx, "j", key, value); err == nil || !strings.Contains(err.Error(), key) {
			t.Errorf("Set(%s, %q) returned %v", key, value, err)
		}
		c.PutConfig("j", key, value)
	}
	job := c.WaitForJob("j", func(j admin.Job) bool { return len(j.Refused) == len(bad) })
	c.WaitForFires("j", 2)
	for _, refusal := range job.Refused {
		if refusal.Value != bad[refusal.Key] || refusal.Reason == "" || !c.Log.Contains("refused", c.ConfigKey("j", refusal.Key)) {
			t.Errorf("the refusal is %+v, and the log is %s", refusal, c.Log)
		}
	}
	if job.Count != 3 || job.Paused || job.Settings.Cron != cluster.EverySecond {
		t.Errorf("unexpected job: %+v", job)
	}
	c.RequireNoError(c.Attempts().CheckExactlyOnce(time.Second))
	for key := range bad {
		c.RequireNoError(c.Admin.Unset(c.Ctx, "j", key))
	}
	c.WaitForJob("j", func(j admin.Job) bool { return len(j.Refused) == 0 && j.Count == 2 })
}

func TestAJobRecreatedDuringARunInheritsNoState(t *testing.T) {
	c := newTestCluster(t)
	old := c.NewJob("pay", 1, func(ctx context.Context, s *shardjob.Shard) error {
		err := s.SaveCheckpoint(ctx, []byte("old"))
		<-ctx.Done()
		time.Sleep(300 * time.Millisecond) // simulates cleanup after cancellation
		return errors.Join(err, errors.New("old"))
	})
	a := c.StartInstance("a", old, c.NewJob("payroll", 2, nil))
	c.WaitForAttempts("pay", 1)
	for i := range 5 {
		old.Cron = fmt.Sprintf("*/%d * * * * *", i+2)
		c.RequireNoError(a.Replace(old))
	}
	c.RequireNoError(c.Admin.Delete(c.Ctx, "pay"))
	c.RequireNoError(a.Register(c.NewJob("pay", 1, func(_ context.Context, s *shardjob.Shard) error {
		if s.Checkpoint() != nil || s.Recovered {
			return errors.New("the state of the deleted job is visible")
		}
		return nil
	})))
	c.WaitForFires("pay", 3)
	runs := c.Attempts().ForJob("pay")
	c.RequireNoError(errors.Join(runs.CheckNoOverlap(), runs[1:].CheckExactlyOnce(time.Second), c.Attempts().ForJob("payroll").CheckExactlyOnce(time.Second)))
	if !errors.Is(runs[0].Cause, shardjob.ErrStopped) {
		t.Errorf("the old run ended with %v", runs[0].Cause)
	}
	for _, run := range c.Must(c.Admin.Runs(c.Ctx, "pay", admin.Query{})) {
		if run.State != admin.Succeeded && run.State != admin.Running || run.FireTime.Equal(runs[0].Fire) {
			t.Errorf("the new job's ledger has %+v", run)
		}
	}
}

func TestALaggingItemLosesNoFireAfterManyEdits(t *testing.T) {
	c := newTestCluster(t)
	slow := c.NewGate()
	c.StartInstance("a", c.NewJob("j", 1, slow.Wait))
	c.WaitForAttempts("j", 1)
	for i := range 40 { // equivalent cron expressions
		if i%10 == 0 {
			time.Sleep(time.Second) // so that fires become due between the edits
		}
		expr := []string{"*/1 * * * * *", "0-59 * * * * *"}[i%2]
		c.RequireNoError(c.Admin.SetCron(c.Ctx, "j", expr))
		c.WaitForJob("j", func(j admin.Job) bool { return j.Settings.Cron == expr })
	}
	slow.Open()
	c.WaitForFires("j", 1)
	c.RequireNoError(c.Attempts().CheckExactlyOnce(time.Second))

	c.RequireNoError(c.Admin.Unset(c.Ctx, "j", "cron"))
	testbed.WaitUntil(t, "past schedule periods to be trimmed", func() bool {
		stored, _ := c.Must((*status.Reader)(c.Admin).Registry().Snapshot(c.Ctx, "j")).Job("j")
		return len(stored.Active.Past) < 20
	})
}

func TestAPauseDefersFiresThatJitterDelaysIntoIt(t *testing.T) {
	c := newTestCluster(t)
	job := c.NewJob("j", 1, nil)
	var offset time.Duration
	for job.Jitter = 2 * time.Minute; offset < 90*time.Second; {
		job.Jitter += time.Second
		offset = timeline.Offset(c.Namespace, "j", &record.Active{Jitter: record.Duration(job.Jitter)})
	}
	c.StartInstance("a", job, c.NewJob("clock", 1, nil))
	c.WaitForFires("clock", 3)
	c.RequireNoError(c.Admin.Pause(c.Ctx, "j"))
	paused := c.WaitForJob("j", func(j admin.Job) bool { return j.Paused })
	c.ClockOffset.Store(int64(time.Until(paused.Since.Add(offset - 4*time.Second))))
	c.WaitForFires("clock", 5)
	if runs := c.Attempts().ForJob("j"); len(runs) > 0 {
		t.Errorf("the paused job ran: %+v", runs)
	}
	c.RequireNoError(c.Admin.Resume(c.Ctx, "j"))
	c.WaitForAttempts("j", 3) // the fires from before the pause
}

func TestALongRetryDelayDefersACountChangeButNotTheSchedule(t *testing.T) {
	c := newTestCluster(t)
	job := c.NewJob("j", 2, func(_ context.Context, s *shardjob.Shard) error {
		if s.Request != "" {
			return errDown
		}
		return nil
	})
	job.Retry = shardjob.Retry{Max: 1, Delay: time.Hour}
	c.StartInstance("a", job)
	request := c.SendTrigger("j", admin.TriggerOptions{Items: []int{0}})
	testbed.WaitUntil(t, "the retry to be set", func() bool {
		return slices.ContainsFunc(c.Must(c.Admin.Runs(c.Ctx, "j", newStateQuery(admin.Pending))), func(r admin.Run) bool { return !r.RetryAt.IsZero() })
	})
	c.RequireNoError(c.Admin.SetShards(c.Ctx, "j", 3))
	c.WaitForJob("j", func(j admin.Job) bool { return strings.Contains(j.Why, "changes to 3 once") })
	c.WaitForFires("j", 3)
	c.PutConfig("j", "trigger", "")
	testbed.WaitUntil(t, "the trigger key to work meanwhile", func() bool { return len(c.Must(c.Admin.Job(c.Ctx, "j")).Requests) == 2 })
	c.Must(c.Admin.Stop(c.Ctx, "j", admin.StopOptions{}))
	c.RequireOutcome(request, admin.Stopped)
	c.WaitForJob("j", func(j admin.Job) bool { return j.Count == 3 })
}

func TestDeleteWaitsForALaggingFollower(t *testing.T) {
	c := newTestCluster(t)
	c.StartInstance("a", c.NewManualJob("j", 1, nil))
	c.RequireOutcome(c.SendTrigger("j", admin.TriggerOptions{}), admin.Succeeded)
	database, seen := c.NewGate(), make(chan admin.Run, 1)
	ctx, stop := context.WithCancel(c.Ctx)
	done := make(chan error)
	go func() {
		done <- c.Admin.FollowRuns(ctx, admin.FollowOptions{Name: "archive", FromStart: true}, func(ctx context.Context, runs []admin.Run) error {
			seen <- runs[0]
			return database.Wait(ctx, nil)
		})
	}()
	defer func() { stop(); c.RequireNoError(<-done) }()
	<-seen
	testbed.WaitUntil(t, "Delete to name the follower", func() bool {
		timeoutCtx, cancel := context.WithTimeout(c.Ctx, time.Second)
		defer cancel()
		err := c.Admin.Delete(timeoutCtx, "j")
		if err == nil {
			t.Fatal("the job was deleted before the follower read its results")
		}
		return strings.Contains(err.Error(), `"archive"`)
	})
	database.Open()
	testbed.WaitUntil(t, "the leader to finish the deletion", func() bool { return len(c.Must(c.Admin.JobNames(c.Ctx))) == 0 })
}

func TestADisabledItemIsSkippedWithItsReason(t *testing.T) {
	c := newTestCluster(t)
	c.StartInstance("a", c.NewJob("j", 3, nil))
	c.RequireNoError(c.Admin.DisableItems(c.Ctx, "j", 1))
	since := c.WaitForJob("j", func(j admin.Job) bool { return slices.Equal(j.Disabled, []int{1}) }).Since
	testbed.WaitUntil(t, "the other items to run", func() bool { return len(c.Attempts().FiredAfter(since)) >= 6 })
	if outcome := c.RequireOutcome(c.SendTrigger("j", admin.TriggerOptions{}), admin.Skipped); outcome.Tally[admin.Succeeded] != 2 {
		t.Errorf("unexpected outcome: %+v", outcome)
	}
	if runs := c.Attempts().FiredAfter(since).Filter(func(r *journal.Attempt) bool { return r.Item == 1 }); len(runs) > 0 {
		t.Errorf("the disabled item ran: %+v", runs)
	}
	c.RequireNoError(c.Admin.EnableItems(c.Ctx, "j", 1))
	c.WaitForFires("j", 1)
	for _, skip := range c.WaitForRuns("j", newStateQuery(admin.Skipped), 2) {
		if skip.Item != 1 || skip.Reason != "disabled" {
			t.Errorf("the ledger has %+v", skip)
		}
	}
}

func TestInstancesAndHostsAreDisabledAndShutDownRemotely(t *testing.T) {
	c := newTestCluster(t)
	job := c.NewJob("j", 6, nil)
	a := c.Start(shardjob.Config{InstanceID: "a", Host: "One.example"}, job)
	c.Start(shardjob.Config{InstanceID: "b", Host: "One.example"}, job)
	c.Start(shardjob.Config{InstanceID: "c", Host: "two"}, job)
	c.RequireNoError(c.Admin.Disable(c.Ctx, "one.example"))
	c.WaitForItemCounts("j", map[string]int{"c": 6})
	c.RequireNoError(errors.Join(c.Admin.Enable(c.Ctx, "ONE.example"), c.Admin.Disable(c.Ctx, "c")))
	c.WaitForItemCounts("j", map[string]int{"a": 3, "b": 3})

	c.RequireNoError(c.Admin.Shutdown(c.Ctx, "a"))
	<-a.Done()
	if err := a.Stop(); !errors.Is(err, shardjob.ErrShutdown) {
		t.Errorf("Run returned %v", err)
	}
	if err := c.Admin.Shutdown(c.Ctx, "a"); !errors.Is(err, admin.ErrNoInstance) {
		t.Errorf("a second Shutdown returned %v", err)
	}
	c.StartInstance("a", job)
	c.WaitForItemCounts("j", map[string]int{"a": 3, "b": 3})
	c.RequireNoError(c.Attempts().CheckExactlyOnce(time.Second))
}

func TestANewCountWaitsForTheOldRunsAndCanReadTheirCheckpoints(t *testing.T) {
	c := newTestCluster(t)
	slow := c.NewGate()
	previous := make(chan string, 100)
	job := c.NewManualJob("j", 2, func(ctx context.Context, s *shardjob.Shard) error {
		if s.Count == 2 {
			return errors.Join(s.SaveCheckpoint(ctx, fmt.Appendf(nil, "at %d\xff", s.Item)), slow.Wait(ctx, s))
		}
		all, err := s.PreviousCheckpoints(ctx)
		previous <- fmt.Sprintf("%d %q %q", s.Count, s.Checkpoint(), all)
		return err
	})
	c.StartInstance("a", job)
	c.StartInstance("b", job)
	first := c.SendTrigger("j", admin.TriggerOptions{})
	later := c.SendTrigger("j", admin.TriggerOptions{At: time.Now().Add(time.Hour)})
	c.WaitForAttempts("j", 2)
	for _, count := range []int{7, 3} { // count 7 is replaced before it starts
		c.RequireNoError(c.Admin.SetShards(c.Ctx, "j", count))
		c.WaitForJob("j", func(j admin.Job) bool { return j.Settings.Shards == count })
	}
	second := c.SendTrigger("j", admin.TriggerOptions{})
	if job := c.Must(c.Admin.Status(c.Ctx, "j")); job.Count != 2 || !strings.Contains(job.Why, "changing from 2 to 3") {
		t.Errorf("during the change the job has %d items: %s", job.Count, job.Why)
	}
	slow.Open()
	c.RequireOutcome(first, admin.Succeeded)
	c.RequireOutcome(second, admin.Succeeded)
	c.RequireNoError(c.Attempts().CheckNoOverlap())
	for range 3 {
		if actual, want := <-previous, `3 "" ["at 0\xff" "at 1\xff"]`; actual != want {
			t.Errorf("a new item saw %s, want %s", actual, want)
		}
	}
	if moved := c.Must(c.Admin.Progress(c.Ctx, "j", later.ID)); moved.State != admin.Pending || moved.Count != 3 {
		t.Errorf("the run set for later is %+v", moved)
	}
}

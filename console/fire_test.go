package console

import (
	"context"
	"errors"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/workflow"
	"github.com/shardjob/shardjob/workflow/depend"
)

// The fake clock starts at 2000-01-01 00:00 UTC.

// sleepFor returns a handler that succeeds after duration.
func sleepFor(duration time.Duration) shardjob.Handler {
	return func(ctx context.Context, _ *shardjob.Shard) error {
		select {
		case <-time.After(duration):
			return nil
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

func requireAbsent(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if strings.Contains(text, part) {
			t.Errorf("%q is in %s", part, text)
		}
	}
}

func TestASuccessfulRerunReplacesTheFailure(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, s *fakeClockSite) {
		var isFixed atomic.Bool
		s.Start(newConfig("a"), shardjob.Job{Name: "job", Cron: "1 0 * * *", Shards: 8, Handler: func(ctx context.Context, shard *shardjob.Shard) error {
			if err := sleepFor(2*time.Second)(ctx, shard); isFixed.Load() || shard.Item != 3 && shard.Item != 6 {
				return err
			}
			return errors.New("the bank is closed")
		}})
		synctest.Sleep(2 * time.Minute)
		const firePath, runPath = "fire?job=job&fire=2000-01-01T00:01:00Z", "run?id=job:20000101T000100Z:3"
		s.requirePage(firePath, "2 failed 6 succeeded", "shardjob rerun job --fire 2000-01-01T00:01:00Z --namespace")
		s.RequireNoError(s.Admin.Pause(s.Ctx, "job"))
		s.requirePage("jobs", "failing paused", "2 of 8 items are failing (3, 6)")

		isFixed.Store(true)
		rerun := s.Must(s.Admin.Rerun(s.Ctx, "job", admin.RerunOptions{}))
		requireAbsent(t, s.requirePage(firePath, "A rerun of items 3, 6 is in progress", "shardjob wait job "+rerun.ID), "shardjob rerun")
		s.RequireOutcome(rerun, admin.Succeeded)
		rerunPath := "run?id=" + url.QueryEscape("job:20000101T000100Z:3:"+rerun.ID)
		for _, path := range []string{firePath, "fire?job=job&request=" + rerun.ID} {
			requireAbsent(t, s.requirePage(path, "8 succeeded", "A rerun of items 3, 6 succeeded", rerunPath), "2 failed", "shardjob rerun")
		}
		requireAbsent(t, s.requirePage(runPath, "A rerun of this item succeeded", rerunPath), "shardjob rerun")
		s.requirePage(rerunPath, "This is a rerun of a run that failed", "fire=2000-01-01T00%3A01%3A00Z&amp;job=job\"")
		s.requirePage("job?job=job", "longest 2 s")
		s.requirePage("fires?job=job", "succeeded 8 succeeded 2 s")
	})
}

func TestAnItemThatFailsWhileOthersRunMakesTheJobFailing(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, s *fakeClockSite) {
		s.Start(newConfig("a"), shardjob.Job{Name: "job", Cron: "* * * * *", Shards: 3, Handler: func(ctx context.Context, shard *shardjob.Shard) error {
			switch {
			case shard.FireTime.Minute() == 1:
				return nil
			case shard.Item == 1:
				return errors.New("no route to the bank")
			}
			return sleepFor(150*time.Second)(ctx, shard)
		}})
		synctest.Sleep(3*time.Minute + 10*time.Second)
		s.requirePage("jobs", "failing running", "1 of 3 items is failing", "no route to the bank", "shardjob rerun job --fire 2000-01-01T00:03:00Z")
		if job := s.getData[overview]("jobs").Jobs[0]; job.Last.State != admin.Failed || job.FailedItems != 1 {
			t.Errorf("got the last fire %+v and %d failed items", job.Last, job.FailedItems)
		}
		s.requirePage("run?id=job:20000101T000200Z:0", "Attempt started about 2000-01-01 00:02:00 UTC", "Elapsed 1 min 1")
		synctest.Sleep(2 * time.Minute) // the next run starts late, when this one has ended
		s.requirePage("fire?job=job&fire=2000-01-01T00:04:00Z", "about 00:04:30 UTC", "so far")
	})
}

func TestSkippedFiresHaveAReasonAndABackfill(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, s *fakeClockSite) {
		s.PutConfig("job", "paused", "true")
		s.Start(newConfig("a"), shardjob.Job{Name: "job", Cron: "1-5 0 * * *", Handler: cluster.Succeed})
		synctest.Sleep(6 * time.Minute)
		s.RequireNoError(s.Admin.Resume(s.Ctx, "job"))
		const path = "fire?job=job&fire=2000-01-01T00:01:00Z"
		text := s.requirePage(path, "The job was paused.", "backfill job --from 2000-01-01T00:01:00Z --through 2000-01-01T00:05:00Z")
		requireAbsent(t, text, "shardjob rerun", "shardjob logs")
		s.requirePage("fires?job=job&state=skipped", "5 fires to", "The job was paused.")

		third := time.Date(2000, 1, 1, 0, 3, 0, 0, time.UTC)
		s.RequireOutcome(s.Must(s.Admin.Backfill(s.Ctx, "job", admin.BackfillOptions{From: third, Through: third})), admin.Succeeded)
		s.requirePage(path, "1 of 5 skipped fires", "--from 2000-01-01T00:01:00Z --through 2000-01-01T00:02:00Z")
		s.RequireNoError(s.Admin.SetCron(s.Ctx, "job", "@daily"))
		synctest.Sleep(5 * time.Second)
		requireAbsent(t, s.requirePage(path, "trigger job --fire-time 2000-01-01T00:01:00Z"), "shardjob backfill")
	})
}

func TestSkippedFiresLinkToTheirFailedBackfill(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, s *fakeClockSite) {
		s.PutConfig("job", "paused", "true")
		s.Start(newConfig("a"), shardjob.Job{Name: "job", Cron: "1-3 0 * * *", Handler: func(_ context.Context, shard *shardjob.Shard) error {
			if shard.FireTime.Minute() == 2 {
				return errors.New("the bank is closed")
			}
			return nil
		}})
		synctest.Sleep(4 * time.Minute)
		s.RequireNoError(s.Admin.Resume(s.Ctx, "job"))
		first := time.Date(2000, 1, 1, 0, 1, 0, 0, time.UTC)
		s.RequireOutcome(s.Must(s.Admin.Backfill(s.Ctx, "job", admin.BackfillOptions{ID: "repair", From: first, Through: first.Add(2 * time.Minute)})), admin.Failed)
		for _, fireTime := range []string{"2000-01-01T00:01:00Z", "2000-01-01T00:02:00Z"} {
			s.requirePage("fire?job=job&fire="+fireTime, "The request repair has 3 of these fires: 1 failed, 2 succeeded.", "fire?job=job&amp;request=repair")
		}
		s.requirePage("fire?job=job&request=repair", "the bank is closed")
	})
}

func TestDurationsExcludeTheWaitForAPermit(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, s *fakeClockSite) {
		s.Start(newConfig("a"), shardjob.Job{Name: "job", Cron: "1 0 * * *", Shards: 2, MaxConcurrent: 1, Handler: sleepFor(20 * time.Second)})
		synctest.Sleep(90 * time.Second)
		const path = "fire?job=job&fire=2000-01-01T00:01:00Z"
		if run := s.getData[firePage](path).Runs[0]; run.State != admin.Running || run.IsStartEstimate || run.AttemptStarted.Second() != 20 {
			t.Errorf("got %+v, want a run that started after the other's 20 s", run)
		}
		synctest.Sleep(time.Minute)
		for _, run := range s.getData[firePage](path).Runs {
			if duration := run.Ended.Sub(run.Started); duration != 20*time.Second {
				t.Errorf("item %d took %v, want 20s", run.Item, duration)
			}
		}
	})
}

func TestAWaitAndItsTimeoutAreExplainedInTheChosenZone(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, s *fakeClockSite) {
		instance := s.Prepare(newConfig("a"), shardjob.Job{Name: "extract", Handler: cluster.Succeed})
		report := shardjob.Job{Name: "report", Cron: "1 0 * * *", Handler: cluster.Succeed}
		s.RequireNoError(instance.Register(s.Must(depend.Apply(instance.Scheduler, report, depend.Rule{Condition: depend.On("extract"), Timeout: time.Minute}))))
		instance.Start(s.Ctx)
		const zone = "&zone=Asia/Tokyo"
		s.requirePage("job?job=report"+zone, "fires next at 2000-01-01 09:01:00 JST")
		synctest.Sleep(70 * time.Second)
		paths := []string{"run?id=report:20000101T000100Z:0", "fire?job=report&fire=2000-01-01T00:01:00Z", "fires?job=report", "job?job=report"}
		for _, path := range paths {
			requireAbsent(t, s.requirePage(path+zone, "the success of extract at 2000-01-01 09:01:00 JST, until 2000-01-01 09:02:00 JST"), "UTC")
		}
		synctest.Sleep(time.Minute)
		for _, path := range paths {
			s.requirePage(path+zone, "timed out after 1m0s of waiting for the success of extract at 2000-01-01 09:01:00 JST")
		}
	})
}

func TestAWorkflowsDependencyTimeoutIsInTheChosenZone(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, s *fakeClockSite) {
		instance := s.Prepare(newConfig("a"), shardjob.Job{Name: "extract", Handler: cluster.Succeed})
		addRule := func(job shardjob.Job) shardjob.Job {
			return s.Must(depend.Apply(instance.Scheduler, job, depend.Rule{Condition: depend.On("extract"), Timeout: time.Minute}))
		}
		const cron = "1 0 * * *"
		step := shardjob.Job{Name: "load", Handler: cluster.Succeed}
		s.RequireNoError(workflow.Register(instance.Scheduler, workflow.Workflow{Job: addRule(shardjob.Job{Name: "own", Cron: cron}), Steps: []workflow.Step{{Job: step}}}))
		s.RequireNoError(workflow.Register(instance.Scheduler, workflow.Workflow{Name: "step", Cron: cron, Steps: []workflow.Step{{Job: addRule(step)}}}))
		instance.Start(s.Ctx)
		synctest.Sleep(3 * time.Minute)
		for _, path := range []string{"workflow?job=own", "workflow?job=step", "fires?job=step", "job?job=step"} {
			text := s.requirePage(path+"&zone=Asia/Tokyo", "of waiting for the success of extract at 2000-01-01 09:01:00 JST")
			requireAbsent(t, text, "extract at 2000-01-01T")
		}
	})
}

func TestAStepsPagesLinkToItsWorkflowRun(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, s *fakeClockSite) {
		instance := s.Prepare(newConfig("a"))
		s.RequireNoError(workflow.Register(instance.Scheduler, workflow.Workflow{Name: "flow", Steps: []workflow.Step{{Name: "load", Handler: cluster.Succeed}}}))
		instance.Start(s.Ctx)
		s.Trigger("flow", admin.TriggerOptions{ID: "first"})
		run := s.WaitForRuns("flow.load", admin.Query{}, 1)[0]
		for _, path := range []string{"job?job=flow.load", "fire?job=flow.load&request=" + run.Request, "run?id=" + run.ID} {
			s.requirePage(path, "flow, step load", "job=flow&amp;request=first")
		}
	})
}

func TestARequestThatHasNotStartedHasAPage(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, s *fakeClockSite) {
		s.Start(newConfig("a"), shardjob.Job{Name: "job", Handler: cluster.Succeed})
		s.SendTrigger("job", admin.TriggerOptions{ID: "later", At: time.Now().Add(time.Hour)})
		s.requirePage("fire?job=job&request=later", "no run of it has started", "shardjob stop job --request later")
	})
}

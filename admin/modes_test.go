package admin_test

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/sharding"
	"github.com/shardjob/shardjob/shardjobtest/memetcd"
)

var errInjected = errors.New("injected failure")

func runWithFakeClock(t *testing.T, test func(t *testing.T, c *cluster.Cluster)) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := cluster.NewOn(t, memetcd.NewClient(t), "test")
		c.Ctx, c.Defaults.Middleware = t.Context(), []shardjob.Middleware{c.Recorder.WrapHandler}
		test(t, c)
	})
}

// requireStatus returns the status of job, which must have expectedState and a Why that contains expectedWhy.
func requireStatus(c *cluster.Cluster, job string, expectedState admin.JobState, expectedWhy string) admin.Status {
	c.T.Helper()
	status := c.Must(c.Admin.Status(c.Ctx, job))
	if status.State != expectedState || !strings.Contains(status.Why, expectedWhy) {
		c.T.Fatalf("job %q is %s: %q; expected %s: %q", job, status.State, status.Why, expectedState, expectedWhy)
	}
	return status
}

func TestStatusOfAContinuousJobShowsItsBackoffAndRecovery(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, c *cluster.Cluster) {
		var failureCount atomic.Int64
		in := c.StartInstance("a", shardjob.Job{Name: "consumer", Shards: 2, Continuous: true, Handler: func(ctx context.Context, s *shardjob.Shard) error {
			if s.Item == 1 && failureCount.Add(1) <= 3 {
				return errInjected
			}
			<-ctx.Done()
			return nil
		}})
		synctest.Sleep(5 * time.Second)
		status := requireStatus(c, "consumer", admin.JobContinuous, "Item 1 restarts at 2000-01-01 00:00:07 UTC, after consecutive failure 3: injected failure.")
		if !status.Settings.Continuous || status.Next != status.Items[1].Next || status.Items[0].IsFailing() || !status.Items[1].IsFailing() {
			t.Errorf("the status is %+v; expected only item 1 to be failing, and its restart as Next", status)
		}
		fires := c.Must(c.Admin.Fires(c.Ctx, "consumer", admin.Query{}))
		if running := slices.IndexFunc(fires, func(f admin.Fire) bool { return f.State == admin.Running }); len(fires) != 4 || running < 0 || *fires[running].Item != 0 {
			t.Errorf("the fires are %+v; expected three failed ones, and a running one of item 0", fires)
		}

		synctest.Sleep(2 * time.Minute)
		if status = requireStatus(c, "consumer", admin.JobContinuous, "It is running on 2 of 2 items."); status.Items[1].IsFailing() || !status.Next.IsZero() {
			t.Errorf("the status is %+v; expected no failing item and no Next", status)
		}
		c.RequireNoError(in.Stop())
		synctest.Sleep(time.Minute)
		if status = requireStatus(c, "consumer", admin.JobOrphaned, "no live instance"); !status.Overdue.IsZero() {
			t.Errorf("Overdue = %v, expected none", status.Overdue)
		}
	})
}

func TestContinuousJobRefusesEveryRequestButAStop(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, c *cluster.Cluster) {
		c.StartInstance("a", shardjob.Job{Name: "consumer", Continuous: true, Handler: c.NewGate().Wait})
		first := c.WaitForAttempts("consumer", 1)[0]
		_, triggerErr := c.Admin.Trigger(c.Ctx, "consumer", admin.TriggerOptions{})
		_, rerunErr := c.Admin.Rerun(c.Ctx, "consumer", admin.RerunOptions{All: true})
		_, backfillErr := c.Admin.Backfill(c.Ctx, "consumer", admin.BackfillOptions{From: first.Fire, Through: first.Fire})
		for call, err := range map[string]error{"Trigger": triggerErr, "Rerun": rerunErr, "Backfill": backfillErr} {
			if !errors.Is(err, admin.ErrContinuous) {
				t.Errorf("%s returned %v, expected ErrContinuous", call, err)
			}
		}
		c.WaitForOutcome(c.Must(c.Admin.Stop(c.Ctx, "consumer", admin.StopOptions{FireTime: first.Fire})))
		if cause := c.WaitForAttempts("consumer", 2)[0].Cause; !errors.Is(cause, shardjob.ErrStopped) {
			t.Errorf("the first attempt has the cause %v, expected ErrStopped", cause)
		}
	})
}

func TestFixedDelayJobShowsItsNextRunAndRerunsItsFailedItems(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, c *cluster.Cluster) {
		in := c.StartInstance("a", shardjob.Job{Name: "poll", Shards: 3, FixedDelay: time.Minute, Handler: func(_ context.Context, s *shardjob.Shard) error {
			if time.Sleep(time.Duration(s.Item) * time.Second); s.Item > 0 && s.Request == "" {
				return errInjected
			}
			return nil
		}})
		synctest.Sleep(10 * time.Second)
		status := requireStatus(c, "poll", admin.JobScheduled, "Each item runs 1m0s after each run ends.")
		if status.Next != status.Items[0].Next || status.Items[2].Next.Sub(status.Next) != 2*time.Second {
			t.Errorf("the status is %+v; expected each item to be due a minute after its own run", status)
		}
		if _, err := c.Admin.Backfill(c.Ctx, "poll", admin.BackfillOptions{}); err == nil || !strings.Contains(err.Error(), "FixedDelay") {
			t.Errorf("Backfill returned %v, expected an error that names FixedDelay", err)
		}

		rerun := c.Must(c.Admin.Rerun(c.Ctx, "poll", admin.RerunOptions{}))
		if c.RequireOutcome(rerun, admin.Succeeded); !slices.Equal(rerun.Items, []int{1, 2}) {
			t.Errorf("the rerun has the items %v, expected [1 2]", rerun.Items)
		}
		fires := c.Must(c.Admin.Fires(c.Ctx, "poll", admin.Query{}))
		if len(fires) != 3 || slices.ContainsFunc(fires, func(f admin.Fire) bool { return f.State != admin.Succeeded || f.Item == nil }) {
			t.Errorf("the fires are %+v; expected one success for each item", fires)
		}

		c.RequireNoError(in.Stop())
		synctest.Sleep(2 * time.Minute)
		if overdue := c.Must(c.Admin.Status(c.Ctx, "poll")).Overdue; overdue != status.Next {
			t.Errorf("Overdue = %v, expected %v", overdue, status.Next)
		}
	})
}

func TestBroadcastRerunFollowsTheMembers(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, c *cluster.Cluster) {
		job := shardjob.Job{Name: "refresh", Broadcast: true, Handler: func(_ context.Context, s *shardjob.Shard) error {
			if s.Instance == "c" {
				return errInjected
			}
			return nil
		}}
		c.StartInstance("b", job)
		c.StartInstance("c", job)
		trigger := c.SendTrigger(job.Name, admin.TriggerOptions{})
		c.RequireOutcome(trigger, admin.Failed)
		if fires := c.Must(c.Admin.Fires(c.Ctx, job.Name, admin.Query{})); !slices.Equal(fires[0].Members, []string{"b", "c"}) {
			t.Errorf("Members = %q, expected b and c", fires[0].Members)
		}
		rerun := c.Must(c.Admin.Rerun(c.Ctx, job.Name, admin.RerunOptions{Request: trigger.ID}))
		c.RequireOutcome(rerun, admin.Failed)
		if runs := c.Must(c.Admin.Runs(c.Ctx, job.Name, admin.Query{Request: rerun.ID})); len(runs) != 1 || runs[0].Member != "c" {
			t.Errorf("the rerun has the runs %+v, expected one of member c", runs)
		}

		joined := c.StartInstance("a", job)
		c.WaitForHolders(job.Name, "a", "b", "c")
		if member := c.Must(c.Admin.Items(c.Ctx, job.Name))[1].Member; member != "b" {
			t.Errorf("item 1 has the member %q, expected b", member)
		}
		for _, all := range []bool{false, true} {
			if _, err := c.Admin.Rerun(c.Ctx, job.Name, admin.RerunOptions{Request: trigger.ID, All: all}); err == nil || !strings.Contains(err.Error(), "instances have changed") {
				t.Errorf("Rerun with All = %t returned %v; expected a refusal, since item 1 was member c", all, err)
			}
		}

		c.RequireNoError(joined.Stop())
		synctest.Sleep(time.Second)
		rerun = c.Must(c.Admin.Rerun(c.Ctx, job.Name, admin.RerunOptions{Request: trigger.ID}))
		c.RequireOutcome(rerun, admin.Failed)
		if runs := c.Must(c.Admin.Runs(c.Ctx, job.Name, admin.Query{Request: rerun.ID})); len(runs) != 1 || runs[0].Member != "c" {
			t.Errorf("under the original members, the rerun has the runs %+v; expected one of member c", runs)
		}
	})
}

func TestFireThatTheCursorHasPassedStaysOpenWhileItRuns(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, c *cluster.Cluster) {
		gate := c.NewGate()
		defer gate.Open()
		c.StartInstance("a", shardjob.Job{Name: "export", Shards: 2, Cron: "* * * * *", Overlap: shardjob.OverlapAllow, Handler: func(ctx context.Context, s *shardjob.Shard) error {
			if s.FireTime.Minute() == 1 && s.Item == 0 {
				return gate.Wait(ctx, s)
			}
			return nil
		}})
		synctest.Sleep(150 * time.Second)
		requireStatus(c, "export", admin.JobScheduled, "the oldest of the 1 in progress is for the fire at 2000-01-01 00:01:00 UTC")
		if fires := c.Must(c.Admin.Fires(c.Ctx, "export", admin.Query{})); len(fires) != 2 || fires[0].State != admin.Succeeded || fires[1].State != admin.Running {
			t.Errorf("the fires are %+v; expected a success, and an older fire that is running", fires)
		}
	})
}

func TestStatusShowsWhyFailuresPausedAJob(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, c *cluster.Cluster) {
		c.StartInstance("a", shardjob.Job{Name: "settle", Cron: "@every 10s", PauseAfterFailures: 2, Handler: func(context.Context, *shardjob.Shard) error { return errInjected }})
		synctest.Sleep(time.Minute)
		status := requireStatus(c, "settle", admin.JobPaused, "because 2 consecutive fires failed; the last error was: injected failure.")
		if job, listed := c.Must(c.Admin.Job(c.Ctx, "settle")), c.Must(c.Admin.Jobs(c.Ctx))[0]; job.Why != status.Why || listed.Why != status.Why {
			t.Errorf("Job says %q and Jobs says %q, expected %q", job.Why, listed.Why, status.Why)
		}
		c.RequireNoError(c.Admin.Resume(c.Ctx, "settle"))
		c.RequireNoError(c.Admin.Pause(c.Ctx, "settle"))
		synctest.Sleep(time.Second)
		requireStatus(c, "settle", admin.JobPaused, "An operator paused it")
	})
}

func TestItemsShowTheirLoads(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, c *cluster.Cluster) {
		c.StartInstance("a", shardjob.Job{Name: "consumer", Shards: 2, Continuous: true, Placement: sharding.Placement{Strategy: sharding.Load},
			Handler: func(ctx context.Context, s *shardjob.Shard) error {
				s.ReportLoad(float64(10 + s.Item))
				<-ctx.Done()
				return nil
			}})
		synctest.Sleep(10 * time.Second)
		if items := c.Must(c.Admin.Items(c.Ctx, "consumer")); items[0].Load != 10 || items[1].Load != 11 {
			t.Errorf("the items are %+v, expected the loads 10 and 11", items)
		}
	})
}

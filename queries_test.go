package shardjob_test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/model/record"
)

// storeJob registers job and stops its instance, so that nothing runs, reconciles or trims.
func (c *testCluster) storeJob(job shardjob.Job) {
	c.T.Helper()
	c.RequireNoError(c.StartInstance("once", job).Stop())
}

// putResult stores one result of a job with two items, in a ledger page that is dated ended.
func (c *testCluster) putResult(job string, item int, status record.RunStatus, ended time.Time) {
	c.T.Helper()
	page := &record.Page{Epoch: 1, Count: 2}
	page.Add(record.Result{RunStatus: status, Item: item, Ended: record.At(ended)})
	key := fmt.Sprintf("/shardjob/%s/execution/%s/runs/%013d-%d-0-1-1", c.Namespace, job, ended.UnixMilli(), item)
	c.Must(c.Etcd.Put(c.Ctx, key, record.Encode(page)))
}

func failOddItems(_ context.Context, s *shardjob.Shard) error {
	if s.Item%2 == 1 {
		return errors.New("odd")
	}
	return nil
}

func TestFiresAreCompleteAndNewestFirstAcrossDistantPages(t *testing.T) {
	c := newTestCluster(t)
	c.storeJob(c.NewManualJob("pay", 2, nil))
	slow := time.Now().Add(-2 * time.Hour).Truncate(time.Second)
	c.putResult("pay", 0, record.RunStatus{Fire: record.At(slow), State: record.Succeeded}, slow.Add(time.Second))
	for i := range 40 { // a backfill of last year, while item 1 is still running
		old := record.RunStatus{Fire: record.At(slow.AddDate(-1, 0, i)), Request: "old", Kind: record.KindBackfill, Total: 1, State: record.Succeeded}
		c.putResult("pay", 0, old, slow.Add(time.Duration(i+1)*time.Minute))
	}
	c.putResult("pay", 1, record.RunStatus{Fire: record.At(slow), State: record.Failed}, slow.Add(time.Hour))

	for name, test := range map[string]struct {
		query admin.Query
		fires int
	}{
		"the newest":  {admin.Query{Limit: 1}, 1},
		"all":         {admin.Query{Limit: math.MaxInt}, 41},
		"ended since": {admin.Query{Since: slow.Add(50 * time.Minute)}, 1},
	} {
		fires := c.Must(c.Admin.Fires(c.Ctx, "pay", test.query))
		if len(fires) != test.fires || !fires[0].FireTime.Equal(slow) || fires[0].State != admin.Failed || fires[0].Tally[admin.Succeeded] != 1 {
			t.Errorf("%s: got %d fires, want %d that start with the slow one: %+v", name, len(fires), test.fires, fires[:min(1, len(fires))])
		}
	}
}

func TestAFireEndsThoughAnItemIsDisabled(t *testing.T) {
	c := newTestCluster(t)
	c.PutConfig("pay", "disabled", "0")
	c.StartInstance("a", c.NewJob("pay", 2, failOddItems))
	failed := c.WaitForRuns("pay", newStateQuery(admin.Failed), 1)[0]
	fires := c.Must(c.Admin.Fires(c.Ctx, "pay", admin.Query{FireTime: failed.FireTime}))
	if len(fires) != 1 || fires[0].State != admin.Failed || fires[0].Tally[admin.Skipped] != 1 {
		t.Errorf("the fires are %+v, want one that failed with a skipped item", fires)
	}
}

func TestAPendingRerunIsNotDuplicated(t *testing.T) {
	c := newTestCluster(t)
	in := c.StartInstance("a", c.NewManualJob("pay", 2, failOddItems))
	first := c.SendTrigger("pay", admin.TriggerOptions{})
	c.RequireOutcome(first, admin.Failed)
	c.RequireNoError(in.Stop())
	var callers sync.WaitGroup
	for range 4 {
		callers.Go(func() { _, _ = c.Admin.Rerun(c.Ctx, "pay", admin.RerunOptions{Request: first.ID}) }) // all but the first are refused
	}
	callers.Wait()
	open := c.Must(c.Admin.Job(c.Ctx, "pay")).Requests
	if len(open) != 1 {
		t.Fatalf("the open requests are %+v, want one rerun", open)
	}
	rerun := open[0]
	for _, options := range []admin.RerunOptions{{Request: first.ID}, {}} {
		if again, err := c.Admin.Rerun(c.Ctx, "pay", options); err == nil || !strings.Contains(err.Error(), rerun.ID) {
			t.Errorf("a second rerun returned %+v and %v, want an error that names the first", again, err)
		}
	}
}

func TestARerunsIDNamesItsFire(t *testing.T) {
	c := newTestCluster(t)
	c.StartInstance("a", c.NewManualJob("pay", 2, failOddItems))
	first := c.SendTrigger("pay", admin.TriggerOptions{Parameter: "p"})
	c.RequireOutcome(first, admin.Failed)
	rerun := c.Must(c.Admin.Rerun(c.Ctx, "pay", admin.RerunOptions{}))
	c.RequireOutcome(rerun, admin.Failed)
	if fires := c.Must(c.Admin.Fires(c.Ctx, "pay", admin.Query{Request: rerun.ID})); len(fires) != 1 || fires[0].Request != first.ID {
		t.Errorf("the rerun's fires are %+v, want the trigger's", fires)
	}
	if again := c.Must(c.Admin.Rerun(c.Ctx, "pay", admin.RerunOptions{Request: rerun.ID})); again.Parameter != "p" || len(again.Items) != 1 {
		t.Errorf("unexpected next rerun: %+v", again)
	}
}

func TestRerunFindsTheFailedFireOfABackfill(t *testing.T) {
	c := newTestCluster(t)
	from := time.Date(2020, 1, 1, 0, 0, 0, 0, time.UTC)
	job := c.NewManualJob("pay", 1, func(_ context.Context, s *shardjob.Shard) error {
		if s.FireTime.Equal(from) {
			return errors.New("down")
		}
		return nil
	})
	job.Cron = "@yearly"
	c.StartInstance("a", job)
	backfill := c.Must(c.Admin.Backfill(c.Ctx, "pay", admin.BackfillOptions{From: from, Through: from.AddDate(2, 0, 0)}))
	c.RequireOutcome(backfill, admin.Failed)
	if rerun := c.Must(c.Admin.Rerun(c.Ctx, "pay", admin.RerunOptions{Request: backfill.ID})); !rerun.FireTime.Equal(from) {
		t.Errorf("the rerun is %+v, want the fire at %v", rerun, from)
	}
}

func TestProgressReportsRunningOnceAHandlerHasStarted(t *testing.T) {
	c := newTestCluster(t)
	c.StartInstance("a", c.NewManualJob("pay", 1, c.NewGate().Wait))
	first := c.SendTrigger("pay", admin.TriggerOptions{})
	c.WaitForAttempts("pay", 1)
	second := c.SendTrigger("pay", admin.TriggerOptions{})
	for id, want := range map[string]admin.State{first.ID: admin.Running, second.ID: admin.Pending} {
		if state := c.Must(c.Admin.Progress(c.Ctx, "pay", id)).State; state != want {
			t.Errorf("a request is %s, want %s", state, want)
		}
	}
}

func TestAnOutOfRangeTimeIsRefusedAndCorruptsNothing(t *testing.T) {
	c := newTestCluster(t)
	c.storeJob(c.NewManualJob("pay", 1, nil))
	invalidTime := time.Unix(time.Now().UnixMilli(), 0) // milliseconds passed as seconds
	for _, options := range []admin.TriggerOptions{{At: invalidTime}, {FireTime: invalidTime}, {At: invalidTime, FireTime: time.Now()}} {
		if _, err := c.Admin.Trigger(c.Ctx, "pay", options); err == nil || !strings.Contains(err.Error(), "9999") {
			t.Errorf("%+v returned %v, want a refusal", options, err)
		}
	}
	if job := c.Must(c.Admin.Job(c.Ctx, "pay")); len(job.Unreadable)+len(job.Requests) > 0 {
		t.Errorf("unexpected job: %+v", job)
	}
}

func TestABackfillUsesAScheduleThatWasJustSet(t *testing.T) {
	c := newTestCluster(t)
	job := c.NewManualJob("pay", 1, nil)
	job.Cron = "@hourly"
	c.storeJob(job)
	c.RequireNoError(c.Admin.SetCron(c.Ctx, "pay", "@daily"))
	from := time.Date(2020, 1, 1, 0, 0, 0, 0, time.UTC)
	backfill := c.Must(c.Admin.Backfill(c.Ctx, "pay", admin.BackfillOptions{From: from, Through: from.AddDate(0, 0, 2)}))
	if runs := c.Must(c.Admin.Progress(c.Ctx, "pay", backfill.ID)).Runs; runs != 3 {
		t.Errorf("the backfill has %d runs, want 3", runs)
	}
}

func TestAnUnprocessedTriggerKeyCanBeUnset(t *testing.T) {
	c := newTestCluster(t)
	c.storeJob(c.NewManualJob("pay", 1, nil))
	if err := c.Admin.Set(c.Ctx, "pay", "trigger", "now"); err == nil || strings.Contains(err.Error(), "unknown key") {
		t.Errorf("setting the trigger key returned %v", err)
	}
	c.PutConfig("pay", "trigger", "now")
	c.RequireNoError(c.Admin.Unset(c.Ctx, "pay", "trigger"))
	if c.Must(c.Etcd.Get(c.Ctx, c.ConfigKey("pay", "trigger"))).Count != 0 {
		t.Error("the key is still there")
	}
}

func TestConcurrentWaitsReturnAndALateWaitReasonIsIgnored(t *testing.T) {
	c := newTestCluster(t)
	release, waited := c.NewGate(), make(chan error, 1)
	c.Start(shardjob.Config{MaxConcurrent: 1}, c.NewManualJob("pay", 1, func(ctx context.Context, s *shardjob.Shard) error {
		timeoutCtx, cancel := context.WithTimeout(ctx, 20*time.Second)
		defer cancel()
		var waits sync.WaitGroup
		errs := make([]error, 16)
		for i := range errs {
			waits.Go(func() {
				errs[i] = s.Wait(timeoutCtx, func(_ context.Context, setWaitReason func(string)) error { setWaitReason("a file"); return nil })
			})
		}
		waits.Wait()
		var late func(string)
		err := s.Wait(ctx, func(_ context.Context, setWaitReason func(string)) error { late = setWaitReason; return nil })
		late("nothing")
		waited <- errors.Join(append(errs, err, s.SaveCheckpoint(ctx, nil))...) // the checkpoint is stored after the late reason
		return release.Wait(ctx, s)
	}))
	c.SendTrigger("pay", admin.TriggerOptions{})
	if err := <-waited; err != nil {
		t.Error(err)
	}
	if runs := c.WaitForRuns("pay", admin.Query{}, 1); runs[0].State != admin.Running {
		t.Errorf("the run is %s, but its handler is running", runs[0].State)
	}
}

func TestAStopForATimeThatIsNoScheduledFireIsRefused(t *testing.T) {
	c := newTestCluster(t)
	job := c.NewManualJob("pay", 1, nil)
	job.Cron = "@yearly"
	c.storeJob(job)
	request := c.SendTrigger("pay", admin.TriggerOptions{FireTime: time.Date(2020, 5, 5, 0, 0, 0, 0, time.UTC)})
	if _, err := c.Admin.Stop(c.Ctx, "pay", admin.StopOptions{FireTime: request.FireTime}); err == nil || !strings.Contains(err.Error(), "name its request") {
		t.Errorf("a stop that could end nothing returned %v", err)
	}
}

func TestAnUnreadablePageIsReportedWithTheReadableResults(t *testing.T) {
	c := newTestCluster(t)
	c.storeJob(c.NewManualJob("pay", 2, nil))
	fire := time.Now().Add(-time.Hour).Truncate(time.Second)
	for item := range 2 {
		c.putResult("pay", item, record.RunStatus{Fire: record.At(fire), State: record.Failed}, fire)
	}
	key := fmt.Sprintf("/shardjob/%s/execution/pay/runs/%013d-0-0-1-1", c.Namespace, time.Now().UnixMilli())
	c.Must(c.Etcd.Put(c.Ctx, key, "damaged"))
	isReported := func(err error) bool { return errors.Is(err, admin.ErrUnreadable) && strings.Contains(err.Error(), key) }

	if runs, err := c.Admin.Runs(c.Ctx, "pay", admin.Query{}); len(runs) != 2 || !isReported(err) {
		t.Errorf("got %d runs and %v", len(runs), err)
	}
	if fires, err := c.Admin.Fires(c.Ctx, "pay", admin.Query{}); len(fires) != 1 || !isReported(err) {
		t.Errorf("got %d fires and %v", len(fires), err)
	}
	if _, err := c.Admin.Rerun(c.Ctx, "pay", admin.RerunOptions{}); !isReported(err) {
		t.Errorf("a rerun of the newest failure, which that page may hold, returned %v", err)
	}
	if rerun := c.Must(c.Admin.Rerun(c.Ctx, "pay", admin.RerunOptions{FireTime: fire})); len(rerun.Items) != 2 {
		t.Errorf("unexpected rerun: %+v", rerun)
	}
}

func TestAStopIgnoresTheCallersClock(t *testing.T) {
	for name, shift := range map[string]time.Duration{"behind": time.Hour, "a little behind": 25 * time.Second, "ahead": -time.Hour} {
		t.Run(name, func(t *testing.T) {
			c := newTestCluster(t)
			c.ClockOffset.Store(int64(shift))
			var once sync.Once
			c.StartInstance("a", c.NewJob("pay", 1, func(ctx context.Context, _ *shardjob.Shard) error {
				once.Do(func() { <-ctx.Done() })
				return context.Cause(ctx)
			}), c.NewManualJob("once", 1, c.NewGate().Wait))
			now := time.Now().Add(shift)
			due, later := c.SendTrigger("once", admin.TriggerOptions{At: now}), c.SendTrigger("once", admin.TriggerOptions{At: now.Add(30 * time.Minute)})
			for _, job := range []string{"pay", "once"} {
				c.WaitForAttempts(job, 1)
				c.Must(c.Admin.Wait(c.Ctx, job, c.Must(c.Admin.Stop(c.Ctx, job, admin.StopOptions{})).ID))
				if stopped := c.Must(c.Admin.Runs(c.Ctx, job, newStateQuery(admin.Stopped))); len(stopped) == 0 {
					t.Fatalf("the stop has missed the run of %s", job)
				}
			}
			c.RequireOutcome(due, admin.Stopped)
			c.WaitForRuns("pay", newStateQuery(admin.Succeeded), 1)
			if state := c.Must(c.Admin.Progress(c.Ctx, "once", later.ID)).State; state != admin.Pending {
				t.Errorf("a trigger that is not due is %s", state)
			}
		})
	}
}

func TestAStopIgnoresAClaimedFutureFire(t *testing.T) {
	c := newTestCluster(t)
	c.StartInstance("a", c.NewJob("pay", 1, nil))
	for range 3 {
		c.WaitForFires("pay", 1)
		if stop := c.Must(c.Admin.Stop(c.Ctx, "pay", admin.StopOptions{})); stop.Created.After(time.Now()) {
			t.Errorf("the stop ends the fires up to %v, which is in the future", stop.Created)
		}
	}
}

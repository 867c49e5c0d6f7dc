package rename_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/model/record"
)

func TestRollingDeployRunsEachFireUnderOneName(t *testing.T) {
	runInBubble(t, func(c *testCluster) {
		var followed followers
		c.startFollowers(&followed)
		oldJob, newJob := c.newJob("old", "", 6, nil), c.newJob("new", "old", 6, nil)
		first, second := c.startInstance("old-1", oldJob), c.startInstance("old-2", oldJob)
		time.Sleep(20 * time.Second)
		upgraded := c.startInstance("new-1", newJob)
		first.stop()
		c.startInstance("new-2", newJob)
		time.Sleep(20 * time.Second)
		c.requireState("new", admin.JobChanging, `job "old" is still registered on`, "old-2")
		c.requireNoError(errors.Join(upgraded.Ready(), upgraded.Health()))
		if calls := c.listCalls("new"); len(calls) > 0 {
			c.Fatalf("the new name has run %+v beside the old one", calls)
		}

		second.stop()
		time.Sleep(20 * time.Second)
		c.requireEachFireOnce(6)
		c.requireFollowed(&followed, "new")
		c.requireState("new", admin.JobScheduled)
		c.requireState("old", admin.JobRenamed, `renamed to "new"`)
		c.requireNoError(errors.Join(upgraded.Ready(), upgraded.Health()))
		if keys := slices.DeleteFunc(c.listKeys(""), func(key string) bool { return !strings.Contains(key+"/", "/old/") || strings.HasPrefix(key, "audit/") }); !slices.Equal(keys, []string{"config/old/active"}) {
			c.Errorf("the old name has the keys %q, want only its active key", keys)
		}
	})
}

func TestReloadCarriesOperatorKeys(t *testing.T) {
	runInBubble(t, func(c *testCluster) {
		in, ctx := c.startInstance("a", c.newJob("old", "", 2, nil)), c.Context()
		for key, value := range map[string]string{"cron": "*/20 * * * * *", "shards": "3", "disabled": "1"} {
			c.must(c.etcd.Put(ctx, getKey("config/old/"+key), value))
		}
		time.Sleep(30 * time.Second)
		c.requireNoError(c.admin.Pause(admin.WithReason(ctx, "month end"), "old"))
		time.Sleep(time.Second)
		c.requireNoError(errors.Join(in.Register(c.newJob("new", "old", 2, nil)), in.Unregister("old")))
		time.Sleep(30 * time.Second)

		job := c.requireState("new", admin.JobPaused)
		if job.Settings.Cron != "*/20 * * * * *" || job.Count != 3 || !slices.Equal(job.Disabled, []int{1}) || len(job.Refused)+len(c.listCalls("new")) > 0 {
			c.Errorf("got the job %+v and the calls %+v, want the old name's overrides and no call", job, c.listCalls("new"))
		}
		if edit := c.must(c.admin.Edits(ctx, "new"))["paused"]; edit.Reason != "month end" {
			c.Errorf("the last edit of the pause is %+v, want the operator's", edit)
		}
		_, err := c.admin.Trigger(ctx, "old", admin.TriggerOptions{})
		c.requireError(err, `job "old" was renamed to "new"`)
	})
}

// interruptedJob is a job of three items whose instance crashes while a scheduled fire and a trigger are incomplete.
type interruptedJob struct {
	*testCluster
	followed   followers
	afterFires recorder[string]
	trigger    admin.Request
}

var interruptedFire = time.Date(2000, 1, 1, 0, 0, 20, 0, time.UTC)

func (j *interruptedJob) declareJob(name, renamedFrom string) shardjob.Job {
	job := j.newJob(name, renamedFrom, 3, func(ctx context.Context, s *shardjob.Shard) error {
		switch {
		case !s.FireTime.Equal(interruptedFire):
			return nil
		case s.Item == 0:
			return errors.New("item 0 fails")
		case s.Item == 2 && s.Job == "old":
			return errors.Join(s.SaveCheckpoint(ctx, []byte("row 7")), blockUntilCancelled(ctx, s))
		case s.Item == 2 && (!s.Recovered || string(s.Checkpoint()) != "row 7" || s.CheckpointRunID() != s.RunID()):
			j.Errorf("run %s has Recovered %t and the checkpoint %q of run %s", s.RunID(), s.Recovered, s.Checkpoint(), s.CheckpointRunID())
		}
		return nil
	})
	job.AfterFire = func(_ context.Context, fire shardjob.Fire, outcome shardjob.Outcome) error {
		j.afterFires.add(fmt.Sprint(fire.FireTime.Format(time.TimeOnly), " ", fire.Request, " ", outcome.Succeeded, "/", outcome.Failed))
		return nil
	}
	return job
}

func (j *interruptedJob) runUntilCrash() {
	in := j.startInstance("old", j.declareJob("old", ""))
	time.Sleep(20 * time.Second)
	j.trigger = j.must(j.admin.Trigger(j.Context(), "old", admin.TriggerOptions{ID: "manual"}))
	time.Sleep(2 * time.Second)
	in.crash()
}

// requireCompleted is called between the third and the fourth fire.
func (j *interruptedJob) requireCompleted(name string) {
	j.Helper()
	j.requireEachFireOnce(3)
	if outcome := j.must(j.admin.Progress(j.Context(), name, j.trigger.ID)); outcome.State != admin.Succeeded {
		j.Errorf("the trigger is %s, want succeeded", outcome.State)
	}
	var got []string
	for _, k := range j.calls.list() {
		if k.request != "" || k.fire.Equal(interruptedFire) {
			got = append(got, k.job+" "+k.runID)
		}
	}
	requireSameElements(j.testCluster, "calls", got, []string{
		"old old:20000101T000020Z:0", "old old:20000101T000020Z:1", "old old:20000101T000020Z:2", name + " old:20000101T000020Z:2",
		"old old:20000101T000021Z:0:manual", "old old:20000101T000021Z:1:manual", name + " " + name + ":20000101T000021Z:2:manual",
	}, strings.Clone)
	requireSameElements(j.testCluster, "AfterFire", j.afterFires.list(), []string{"00:00:10  3/0", "00:00:20  2/1", "00:00:21 manual 3/0", "00:00:30  3/0"}, strings.Clone)
	j.requireFollowed(&j.followed, name)
}

func sleepUntilSecond(second int) {
	time.Sleep(time.Until(time.Date(2000, 1, 1, 0, 0, second, 0, time.UTC)))
}

func TestAnyInstanceResumesAfterACrashAtEachStep(t *testing.T) {
	t.Parallel()
	for step, hasCrashed := int64(1), true; hasCrashed; step++ {
		synctest.Test(t, func(t *testing.T) {
			j := &interruptedJob{testCluster: newTestCluster(t)}
			j.startFollowers(&j.followed)
			j.runUntilCrash()
			var writeCount atomic.Int64
			var mover *instance
			mover = j.prepareInstance("mover", afterRenameWrite("old", func() {
				if writeCount.Add(1) == step {
					mover.crash()
				}
			}), j.declareJob("new", "old"))
			mover.start()
			sleepUntilSecond(28)
			if hasCrashed = writeCount.Load() >= step; !hasCrashed && step < 6 {
				t.Fatalf("the rename has only %d transactions, so the test misses some", step-1)
			}
			j.startInstance("other-service")
			sleepUntilSecond(33)
			j.requireState("old", admin.JobRenamed)
			j.startInstance("new", j.declareJob("new", "old"))
			sleepUntilSecond(38)
			j.requireCompleted("new")
		})
	}
}

func TestTwoInstancesRenameAtOnce(t *testing.T) {
	runInBubble(t, func(c *testCluster) {
		j := &interruptedJob{testCluster: c}
		j.startFollowers(&j.followed)
		j.runUntilCrash()
		for _, id := range []string{"a", "b", "c"} {
			j.prepareInstance(id, afterRenameWrite("old", func() { time.Sleep(50 * time.Millisecond) }), j.declareJob("new", "old")).start()
		}
		sleepUntilSecond(38)
		j.requireCompleted("new")
	})
}

func TestStoppedFollowersContinueAcrossTwoRenames(t *testing.T) {
	for _, stopSecond := range []int{5, 22} {
		t.Run(fmt.Sprint("stopped at second ", stopSecond), func(t *testing.T) {
			runInBubble(t, func(c *testCluster) {
				j := &interruptedJob{testCluster: c}
				time.AfterFunc(time.Duration(stopSecond-1)*time.Second, j.startFollowers(&j.followed))
				j.runUntilCrash()
				// No instance matches the selector, so the interrupted runs stay open under the second name.
				idle := j.declareJob("middle", "old")
				idle.Placement.Selector = "missing"
				in := j.startInstance("a", idle)
				sleepUntilSecond(32)
				j.requireState("old", admin.JobRenamed)
				stopFollowers := j.startFollowers(&j.followed)
				sleepUntilSecond(33)
				stopFollowers()
				j.requireNoError(errors.Join(in.Unregister("middle"), in.Register(j.declareJob("new", "middle"))))
				sleepUntilSecond(36)
				j.startFollowers(&j.followed)
				sleepUntilSecond(39)
				j.requireCompleted("new")
			})
		})
	}
}

func TestBackupOfAnUnfinishedRenameIsRestored(t *testing.T) {
	runInBubble(t, func(c *testCluster) {
		j := &interruptedJob{testCluster: c}
		stopFollowers := j.startFollowers(&j.followed)
		j.runUntilCrash()
		var mover *instance
		mover = j.prepareInstance("mover", afterRenameWrite("old", func() {
			if len(j.listKeys("requests/new/")) > 0 {
				mover.crash()
			}
		}), j.declareJob("new", "old"))
		mover.start()
		sleepUntilSecond(32)
		stopFollowers()
		j.requireState("new", admin.JobOrphaned, "is unfinished")
		j.requireError(j.admin.Delete(j.Context(), "old"), "is moving to its new name")

		var file bytes.Buffer
		j.must(j.admin.Backup(j.Context(), &file))
		restored := newTestCluster(j.T)
		j.server, j.etcd, j.admin = restored.server, restored.etcd, restored.admin
		j.must(j.admin.Restore(j.Context(), bytes.NewReader(file.Bytes())))
		j.startFollowers(&j.followed)
		j.startInstance("new", j.declareJob("new", "old"))
		sleepUntilSecond(39)
		j.requireCompleted("new")
	})
}

func TestLedgerLargerThanATransactionMovesWithoutGrowing(t *testing.T) {
	runInBubble(t, func(c *testCluster) {
		const pageCount = 300
		c.startInstance("old", shardjob.Job{Name: "old", Handler: c.recordCalls(nil)}).stop()
		for i := range pageCount {
			page := &record.Page{Instance: "old", Count: 1}
			page.Add(record.Result{Fire: record.Time(i + 1), Ended: record.At(time.Now()), State: record.Failed, Message: strings.Repeat("x", 6000)})
			value := record.Encode(page)
			c.must(c.etcd.Put(c.Context(), getKey("execution/old/runs/"+record.FormatPageName(time.Now(), 1, int64(i), 1, len(value))), value))
		}
		c.prepareInstance("new", afterRenameWrite("old", func() {
			// The last transaction adds the page that marks the rename.
			if count := len(c.listKeys("execution/old/runs/")) + len(c.listKeys("execution/new/runs/")); count != pageCount && count != pageCount+1 {
				c.Errorf("the two names have %d pages, want %d", count, pageCount)
			}
		}), shardjob.Job{Name: "new", RenamedFrom: "old", Handler: c.recordCalls(nil)}).start()
		time.Sleep(time.Second)
		runs := c.must(c.admin.Runs(c.Context(), "new", admin.Query{Limit: 2 * pageCount}))
		if len(runs) != pageCount || runs[0].Job != "new" || !strings.HasPrefix(runs[0].ID, "old:") {
			c.Errorf("got %d runs, want %d under the new name with their old ids", len(runs), pageCount)
		}
	})
}

func TestCrashedHoldersBufferedResultsMove(t *testing.T) {
	for _, shards := range []int{1, 8} { // a progress batch, and a progress record
		t.Run(fmt.Sprint(shards, " items"), func(t *testing.T) {
			runInBubble(t, func(c *testCluster) {
				oldJob, newJob := c.newJob("old", "", shards, nil), c.newJob("new", "old", shards, nil)
				oldJob.Cron, newJob.Cron = "* * * * * *", "* * * * * *"
				in := c.startInstance("old", oldJob)
				time.Sleep(5500 * time.Millisecond)
				in.crash()
				in = c.startInstance("new", newJob)
				time.Sleep(6 * time.Second)
				in.stop()
				firstCalls := slices.DeleteFunc(c.calls.list(), func(k call) bool { return k.isRecovered })
				requireSameElements(c, "run ids", listRunIDs(c, "new"), firstCalls, func(k call) string { return k.runID })
			})
		})
	}
}

func listRunIDs(c *testCluster, job string) (calls []call) {
	for _, run := range c.must(c.admin.Runs(c.Context(), job, admin.Query{Limit: 1000})) {
		calls = append(calls, call{runID: run.ID})
	}
	return calls
}

package rename_test

import (
	"errors"
	"testing"
	"time"

	"context"
	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/timer"
	"github.com/shardjob/shardjob/workflow"
)

// renameJob runs the job "old" for one fire, and returns an instance that has run it as "new" for another.
func (c *testCluster) renameJob() *instance {
	in := c.startInstance("old", c.newJob("old", "", 1, nil))
	time.Sleep(10 * time.Second)
	in.stop()
	in = c.startInstance("new", c.newJob("new", "old", 1, nil))
	time.Sleep(10 * time.Second)
	return in
}

func TestMissingFormerNameHasNoEffect(t *testing.T) {
	runInBubble(t, func(c *testCluster) {
		in := c.startInstance("a", c.newJob("new", "old", 1, nil))
		time.Sleep(10 * time.Second)
		c.requireEachFireOnce(1)

		// A job that gets the name later is another job.
		other := c.startInstance("b", shardjob.Job{Name: "old", Handler: c.recordCalls(nil)})
		time.Sleep(time.Second)
		other.stop()
		in.stop()
		in = c.startInstance("a", c.newJob("new", "old", 1, nil))
		time.Sleep(10 * time.Second)
		c.requireEachFireOnce(1)
		c.requireState("old", admin.JobOrphaned)
		c.requireNoError(errors.Join(in.Ready(), in.Health()))
	})
}

func TestRollbackRepeatsNothingAndCanMoveTheStateBack(t *testing.T) {
	runInBubble(t, func(c *testCluster) {
		c.renameJob().stop()
		in := c.startInstance("rollback", c.newJob("old", "", 1, nil))
		time.Sleep(20 * time.Second)
		const advice = `declare "old" as renamed from "new"`
		c.requireState("old", admin.JobOrphaned, advice)
		c.requireError(in.Health(), advice)
		c.requireError(in.Ready(), advice)
		if calls := c.calls.list(); len(calls) != 2 {
			c.Fatalf("got the calls %+v, want only the two before the rollback", calls)
		}

		c.requireNoError(in.Replace(c.newJob("old", "new", 1, nil)))
		time.Sleep(20 * time.Second)
		c.requireEachFireOnce(1)
		c.requireState("new", admin.JobRenamed)
		c.requireNoError(errors.Join(in.Ready(), in.Health()))
	})
}

func TestDeletedFormerNameCanBeReused(t *testing.T) {
	runInBubble(t, func(c *testCluster) {
		in := c.renameJob()
		c.requireNoError(c.admin.Delete(c.Context(), "old"))
		c.startInstance("other", shardjob.Job{Name: "old", Handler: c.recordCalls(nil)})
		in.stop()
		c.startInstance("new", c.newJob("new", "old", 1, nil))
		time.Sleep(10 * time.Second)
		c.requireEachFireOnce(1)
		c.requireState("old", admin.JobManual)
		if runs := c.must(c.admin.Runs(c.Context(), "old", admin.Query{})); len(runs) > 0 {
			c.Errorf("the reused name has the runs %+v", runs)
		}
	})
}

func TestNewNameWithStateWaitsForAnOperator(t *testing.T) {
	runInBubble(t, func(c *testCluster) {
		c.startInstance("earlier", shardjob.Job{Name: "new", Handler: c.recordCalls(nil)}).stop()
		old := c.startInstance("old", c.newJob("old", "", 1, nil))
		in := c.startInstance("new", c.newJob("new", "old", 1, nil))
		time.Sleep(10 * time.Second)
		old.stop()
		time.Sleep(10 * time.Second)
		const reason = `both "new" and its former name "old" have state`
		c.requireState("new", admin.JobOrphaned, reason)
		c.requireError(in.Health(), reason)
		c.requireError(in.Ready(), reason)

		c.requireNoError(c.admin.Delete(c.Context(), "new"))
		time.Sleep(10 * time.Second)
		c.requireEachFireOnce(1)
		c.requireNoError(errors.Join(in.Ready(), in.Health()))
	})
}

func TestOnlyOneOfTwoJobsTakesAFormerName(t *testing.T) {
	runInBubble(t, func(c *testCluster) {
		old := c.startInstance("old", c.newJob("old", "", 1, nil))
		instances := map[string]*instance{"x": c.startInstance("x", c.newJob("x", "old", 1, nil)), "y": c.startInstance("y", c.newJob("y", "old", 1, nil))}
		time.Sleep(10 * time.Second)
		old.stop()
		time.Sleep(20 * time.Second)
		c.requireEachFireOnce(1)
		winner, loser := "x", "y"
		if len(c.listCalls(winner)) == 0 {
			winner, loser = loser, winner
		}
		c.requireState(loser, admin.JobOrphaned, `has moved to job "`+winner)
		c.requireError(instances[loser].Health(), "has moved to job")
	})
}

func TestTimerQueueIsNotRenamed(t *testing.T) {
	runInBubble(t, func(c *testCluster) {
		in := c.prepareInstance("old", nil)
		c.must(timer.NewQueue(in.Scheduler, timer.Config[int]{Name: "old", Shards: 1, Handler: func(context.Context, timer.Event[int]) error { return nil }}))
		in.start().stop()
		c.startInstance("new", c.newJob("new", "old", 1, nil))
		c.requireState("new", admin.JobOrphaned, "is a timer queue")
	})
}

func TestRegisterRefusesInvalidFormerNames(t *testing.T) {
	runInBubble(t, func(c *testCluster) {
		in := c.prepareInstance("a", nil, c.newJob("b", "a", 1, nil))
		for _, test := range []struct{ name, renamedFrom, want string }{
			{"c", "c", "RenamedFrom: it is the job's own name"},
			{"c", "a/b", "RenamedFrom: the name contains"},
			{"c", "a", `RenamedFrom: "a" is also that of job "b"`},
			{"c", "b", `RenamedFrom: job "b" is registered too`},
			{"a", "b", `RenamedFrom: job "b" is registered too`},
			{"a", "", `Name: it is the RenamedFrom of job "b"`},
		} {
			c.requireError(in.Register(c.newJob(test.name, test.renamedFrom, 1, nil)), test.want)
		}
		step := shardjob.Job{Name: "load", RenamedFrom: "import", Handler: c.recordCalls(nil)}
		c.requireError(workflow.Register(in.Scheduler, workflow.Workflow{Name: "w", Steps: []workflow.Step{{Job: step}}}), "a step cannot be renamed")
		c.requireError(workflow.RegisterStep(in.Scheduler, "w", step), `use "<old workflow>.load"`)
	})
}

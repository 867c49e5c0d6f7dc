package rename_test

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
	"github.com/shardjob/shardjob/dataflow"
	"github.com/shardjob/shardjob/fanout"
	"github.com/shardjob/shardjob/workflow"
	"github.com/shardjob/shardjob/workflow/depend"
)

func (c *testCluster) requireOutcome(job, request string, want admin.State) {
	c.Helper()
	ctx, cancel := context.WithTimeout(c.Context(), time.Minute)
	defer cancel()
	if outcome := c.must(c.admin.Wait(ctx, job, request)); outcome.State != want {
		c.Fatalf("request %q of job %q is %s (%s), want %s", request, job, outcome.State, outcome.Message, want)
	}
}

func (c *testCluster) requireCalledJobs(want ...string) {
	c.Helper()
	var got []string
	for _, k := range c.calls.list() {
		got = append(got, k.job)
	}
	if !slices.Equal(got, want) {
		c.Fatalf("got calls of %q, want %q", got, want)
	}
}

// newWorkflow returns a chain of three steps. The last reads the output of the first, and then calls last.
func (c *testCluster) newWorkflow(name, renamedFrom string, last shardjob.Handler) workflow.Workflow {
	return workflow.Workflow{Name: name, RenamedFrom: renamedFrom, Steps: []workflow.Step{
		{Name: "extract", Handler: c.recordCalls(func(_ context.Context, s *shardjob.Shard) error { return s.SetOutput([]byte("rows")) })},
		{Name: "check", After: []string{"extract"}, Handler: c.recordCalls(nil)},
		{Name: "load", After: []string{"check"}, Handler: c.recordCalls(func(ctx context.Context, s *shardjob.Shard) error {
			if output, err := workflow.InputOf(ctx).Output("extract"); string(output) != "rows" {
				return errors.Join(fmt.Errorf("the output of extract is %q", output), err)
			}
			return last(ctx, s)
		})},
	}}
}

func (c *testCluster) startWorkflows(id string, workflows ...workflow.Workflow) *instance {
	in := c.prepareInstance(id, nil)
	for _, w := range workflows {
		c.requireNoError(workflow.Register(in.Scheduler, w))
	}
	return in.start()
}

func succeed(context.Context, *shardjob.Shard) error { return nil }

func TestWorkflowRunContinuesAfterACrashInEachJobsMove(t *testing.T) {
	for _, crashedMove := range []string{"none", "old", "old.extract", "old.load"} {
		t.Run(crashedMove, func(t *testing.T) {
			runInBubble(t, func(c *testCluster) {
				in := c.startWorkflows("old", c.newWorkflow("old", "", blockUntilCancelled))
				c.must(c.admin.Trigger(c.Context(), "old", admin.TriggerOptions{ID: "manual"}))
				time.Sleep(time.Second)
				if crashedMove != "none" {
					var mover *instance
					mover = c.prepareInstance("mover", afterRenameWrite(crashedMove, func() { mover.crash() }))
					c.requireNoError(workflow.Register(mover.Scheduler, c.newWorkflow("new", "old", succeed)))
					mover.start()
					c.requireState("new.load", admin.JobChanging, `moves with that of workflow "old"`)
				}
				in.crash()
				time.Sleep(2 * leaseTTL)
				c.startWorkflows("new", c.newWorkflow("new", "old", succeed))

				c.requireOutcome("old", "manual", admin.Succeeded)
				c.requireCalledJobs("old.extract", "old.check", "old.load", "new.load")
				if calls := c.calls.list(); calls[3].runID != calls[2].runID || !calls[3].isRecovered {
					c.Errorf("got the call %+v, want a recovery of %+v", calls[3], calls[2])
				}
				c.requireNoError(c.admin.Delete(c.Context(), "old"))
				if keys := c.listKeys("config/old"); len(keys) > 0 {
					c.Errorf("the deleted former name has left %q", keys)
				}
			})
		})
	}
}

func TestFailedWorkflowRunIsResumedUnderTheNewName(t *testing.T) {
	runInBubble(t, func(c *testCluster) {
		in := c.startWorkflows("old", c.newWorkflow("old", "", func(context.Context, *shardjob.Shard) error { return errors.New("the load fails") }))
		c.requireOutcome("old", c.must(c.admin.Trigger(c.Context(), "old", admin.TriggerOptions{ID: "first"})).ID, admin.Failed)
		c.requireOutcome("old", c.must(c.admin.Rerun(c.Context(), "old", admin.RerunOptions{Request: "first"})).ID, admin.Failed)
		in.stop()
		c.startWorkflows("new", c.newWorkflow("new", "old", succeed))
		time.Sleep(time.Second)
		c.requireOutcome("new", c.must(c.admin.Rerun(c.Context(), "new", admin.RerunOptions{Request: "first"})).ID, admin.Succeeded)
		c.requireCalledJobs("old.extract", "old.check", "old.load", "old.load", "new.load")
	})
}

func TestCallerFollowsARenamedWorkflow(t *testing.T) {
	runInBubble(t, func(c *testCluster) {
		c.startWorkflows("caller", workflow.Workflow{Name: "caller", Steps: []workflow.Step{{Name: "a", Workflow: "old"}, {Name: "b", Workflow: "old", After: []string{"a"}}}})
		in := c.startWorkflows("old", c.newWorkflow("old", "", blockUntilCancelled))
		c.must(c.admin.Trigger(c.Context(), "caller", admin.TriggerOptions{ID: "manual"}))
		time.Sleep(time.Second)
		in.stop()
		c.startWorkflows("new", c.newWorkflow("new", "old", succeed))
		c.requireOutcome("caller", "manual", admin.Succeeded)
		c.requireCalledJobs("old.extract", "old.check", "old.load", "new.load", "new.extract", "new.check", "new.load")
	})
}

func TestFanOutContinuesWithItsTaskIDs(t *testing.T) {
	runInBubble(t, func(c *testCluster) {
		var planned, completed, interrupted recorder[string]
		newJob := func(name, renamedFrom string) shardjob.Job {
			return shardjob.Job{Name: name, RenamedFrom: renamedFrom, Handler: c.must(fanout.Config[int, int]{
				Plan: func(context.Context, *shardjob.Shard) ([]int, error) { planned.add(name); return []int{0, 1, 2}, nil },
				Process: func(ctx context.Context, s *shardjob.Shard, task int) (int, error) {
					if task == 2 && name == "old" {
						interrupted.add(s.RunID())
						return 0, blockUntilCancelled(ctx, s)
					}
					completed.add(s.RunID())
					return task, nil
				},
			}.Handler())}
		}
		in := c.startInstance("old", newJob("old", ""))
		c.must(c.admin.Trigger(c.Context(), "old", admin.TriggerOptions{ID: "manual"}))
		time.Sleep(2 * time.Second)
		in.stop()
		c.startInstance("new", newJob("new", "old"))
		c.requireOutcome("old", "manual", admin.Succeeded)
		if got := completed.list(); len(planned.list()) != 1 || len(got) != 3 || !slices.Equal(got[2:], interrupted.list()) {
			c.Errorf("got the plans %q and the tasks %q, want one plan, and %q as the last of three tasks", planned.list(), got, interrupted.list())
		}
	})
}

func TestDataflowContinuesFromItsPosition(t *testing.T) {
	for _, scope := range []dataflow.Scope{dataflow.AcrossFires, dataflow.PerFire} {
		t.Run(fmt.Sprint(scope), func(t *testing.T) {
			runInBubble(t, func(c *testCluster) {
				var processed recorder[int]
				newJob := func(name, renamedFrom string) shardjob.Job {
					return shardjob.Job{Name: name, RenamedFrom: renamedFrom, Handler: c.must(dataflow.Flow[int, int]{
						Scope: scope, Stream: true,
						Fetch: func(ctx context.Context, s *shardjob.Shard, after int) (dataflow.Batch[int, int], error) {
							if after == 2 && name == "old" {
								return dataflow.Batch[int, int]{}, blockUntilCancelled(ctx, s)
							}
							return dataflow.Batch[int, int]{Records: []int{1, 2, 3, 4}[after:min(after+1, 4)], Next: min(after+1, 4)}, nil
						},
						Process: func(_ context.Context, _ *shardjob.Shard, records []int) error { processed.add(records...); return nil },
					}.Handler())}
				}
				in := c.startInstance("old", newJob("old", ""))
				c.must(c.admin.Trigger(c.Context(), "old", admin.TriggerOptions{ID: "manual"}))
				time.Sleep(2 * time.Second)
				in.crash()
				c.startInstance("new", newJob("new", "old"))
				c.requireOutcome("old", "manual", admin.Succeeded)
				if got := processed.list(); !slices.Equal(got, []int{1, 2, 3, 4}) {
					c.Errorf("processed the records %v, want each of 1 to 4 once", got)
				}
			})
		})
	}
}

func TestDependentSeesSuccessesUnderTheFormerName(t *testing.T) {
	runInBubble(t, func(c *testCluster) {
		c.renameJob()
		in := c.prepareInstance("dependent", nil)
		job := shardjob.Job{Name: "report", Handler: succeed}
		c.requireNoError(in.Register(c.must(depend.Apply(in.Scheduler, job, depend.Rule{Condition: depend.On("new"), Timeout: time.Second}))))
		in.start()
		for second, want := range map[int]admin.State{10: admin.Succeeded, 20: admin.Succeeded, 0: admin.TimedOut} {
			request := c.must(c.admin.Trigger(c.Context(), "report", admin.TriggerOptions{FireTime: time.Date(2000, 1, 1, 0, 0, second, 0, time.UTC)}))
			c.requireOutcome("report", request.ID, want)
		}
	})
}

func TestEachUpstreamSuccessStartsTheDependentOnce(t *testing.T) {
	// Each name is "name" or "name<former name". The instances stop in the order given, ten seconds apart.
	for description, test := range map[string]struct {
		upstream, dependent string
		stopOrder           []string
	}{
		"upstream renamed first":    {"u2<u", "d", []string{"u", "d"}},
		"upstream renamed last":     {"u2<u", "d", []string{"d", "u"}},
		"dependent renamed":         {"u", "d2<d", []string{"d", "u"}},
		"both, the upstream first":  {"u2<u", "d2<d", []string{"u", "d"}},
		"both, the dependent first": {"u2<u", "d2<d", []string{"d", "u"}},
	} {
		t.Run(description, func(t *testing.T) {
			runInBubble(t, func(c *testCluster) {
				var starts recorder[int]
				startDependent := func(id, names, upstream string) *instance {
					name, renamedFrom, _ := strings.Cut(names, "<")
					job := shardjob.Job{Name: name, RenamedFrom: renamedFrom, Handler: func(_ context.Context, s *shardjob.Shard) error {
						starts.add(s.FireTime.Second())
						return nil
					}}
					in := c.prepareInstance(id, nil)
					c.requireNoError(in.Register(c.must(depend.StartOn(in.Scheduler, job, upstream))))
					return in.start()
				}
				old := map[string]*instance{"u": c.startInstance("u", c.newJob("u", "", 2, nil)), "d": startDependent("d", "d", "u")}
				time.Sleep(10 * time.Second)
				upstream, renamedFrom, _ := strings.Cut(test.upstream, "<")
				c.startInstance("new-upstream", c.newJob(upstream, renamedFrom, 2, nil))
				for _, id := range test.stopOrder {
					old[id].stop()
					time.Sleep(10 * time.Second) // a success while no instance has the dependent
					if id == "d" {
						startDependent("new-dependent", test.dependent, upstream)
					}
				}
				time.Sleep(15 * time.Second)
				if got := starts.list(); !slices.Equal(got, []int{10, 20, 30, 40}) {
					c.Errorf("the dependent started for the seconds %v, want 10 to 40", got)
				}
			})
		})
	}
}

func TestDownstreamBackfillFollowsARename(t *testing.T) {
	runInBubble(t, func(c *testCluster) {
		newJob := func(name, renamedFrom string, handler shardjob.Handler) shardjob.Job {
			return shardjob.Job{Name: name, RenamedFrom: renamedFrom, Cron: "@daily", Handler: c.recordCalls(handler)}
		}
		in := c.startInstance("old", newJob("old", "", blockUntilCancelled))
		lastFire := time.Now().Truncate(24 * time.Hour)
		backfill := c.must(c.admin.BackfillDownstream(c.Context(), "old", admin.BackfillOptions{From: lastFire.AddDate(0, 0, -1), Through: lastFire}))
		time.Sleep(time.Second)
		in.stop()
		c.startInstance("new", newJob("new", "old", nil))
		time.Sleep(10 * time.Second)
		if got := c.must(c.admin.ReadDownstream(c.Context(), backfill.ID)); got.State != admin.Succeeded {
			c.Errorf("got the backfill %+v, want a succeeded one", got)
		}
		c.requireCalledJobs("old", "new", "new")
	})
}

func TestPausesKeepTheirEnds(t *testing.T) {
	for description, test := range map[string]struct {
		isPausedBefore bool
		want           admin.JobState
	}{"a timed pause ends": {false, admin.JobScheduled}, "an earlier pause stays": {true, admin.JobPaused}} {
		t.Run(description, func(t *testing.T) {
			runInBubble(t, func(c *testCluster) {
				old := c.startInstance("old", c.newJob("old", "", 1, nil))
				c.startInstance("new", c.newJob("new", "old", 1, nil))
				if test.isPausedBefore {
					c.requireNoError(c.admin.Pause(c.Context(), "old"))
				}
				c.must(c.admin.PauseJobs(c.Context(), []string{"*"}, admin.PauseOptions{For: 20 * time.Second}))
				old.stop()
				time.Sleep(10 * time.Second)
				c.requireState("new", admin.JobPaused)
				time.Sleep(15 * time.Second)
				c.requireState("new", test.want)
			})
		})
	}
}

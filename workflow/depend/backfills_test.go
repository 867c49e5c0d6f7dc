package depend_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"strings"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/workflow"
	"github.com/shardjob/shardjob/workflow/depend"
)

func (p *pipeline) startBackfill(job string, firstDay, lastDay int) string {
	p.T.Helper()
	return p.Must(p.Admin.BackfillDownstream(p.Ctx, job, admin.BackfillOptions{From: decemberDate(firstDay), Through: decemberDate(lastDay)})).ID
}

func (p *pipeline) requireBackfill(id string, want admin.State) admin.DownstreamBackfill {
	p.T.Helper()
	result, err := p.Admin.WaitDownstream(p.Ctx, id)
	if err != nil || result.State != want {
		current, _ := p.Admin.ReadDownstream(p.T.Context(), id)
		p.T.Fatalf("backfill = %+v, error %v; want the state %s", current, err, want)
	}
	return result
}

func TestDownstreamBackfillRunsADiamondOnceInOrder(t *testing.T) {
	runPipeline(t, func(t *testing.T, p *pipeline) {
		p.startOn = map[string]string{"left": "root", "join": "left", "export": "flow.load"}
		p.rules = rules{
			"flow.load": {Condition: depend.On("root")},
			"join":      {Condition: depend.On("flow")},
			"next":      {Condition: depend.On("join").AllIn(depend.Yesterday)},
			"manual":    {Condition: depend.On("root")},
		}
		p.startService(workflow.Workflow{Name: "root", Cron: dailyCron}, workflow.Workflow{Name: "unrelated", Cron: dailyCron})
		p.startService(workflow.Workflow{Name: "left"}, workflow.Workflow{Name: "join"}, workflow.Workflow{Name: "export"}, workflow.Workflow{Name: "manual"},
			workflow.Workflow{Name: "flow", Cron: dailyCron, Steps: []workflow.Step{{Name: "load"}}}, workflow.Workflow{Name: "next", Cron: dailyCron})
		options := admin.BackfillOptions{ID: "fix", From: decemberDate(30), Through: decemberDate(31)}
		plan := p.Must(p.Admin.PlanDownstream(p.Ctx, "root", options))
		var lines []string
		for _, job := range plan.Jobs {
			lines = append(lines, fmt.Sprint(job.Job, job.After, len(job.Fires)))
		}
		// The fire of next that follows day 31 is not due.
		if got, want := strings.Join(lines, ", "), "root[] 2, flow[root] 2, export[flow] 2, left[root] 2, join[left flow] 2, next[join] 1"; got != want || len(plan.Omitted) != 1 || plan.Omitted[0].Job != "manual" {
			t.Fatalf("plan = %q, omitted %v; want %q and manual", got, plan.Omitted, want)
		}
		p.requireCalls()

		p.requireBackfill(p.Must(p.Admin.BackfillDownstream(p.Ctx, "root", options)).ID, admin.Succeeded)
		if again := p.Must(p.Admin.BackfillDownstream(p.Ctx, "root", options)); !again.Existed || again.State != admin.Succeeded {
			t.Fatalf("repeated call = %+v, want the ended backfill", again)
		}
		calls := p.requireCalls("root 30", "root 31", "left 30", "left 31", "flow.load 30", "flow.load 31", "export 30", "export 31", "join 30", "join 31", "next 31")
		p.requireOrder(calls, "root 30", "left 30", "join 30", "next 31")
		p.requireOrder(calls, "root 31", "flow.load 31", "join 31")
		if runs := p.ReadLedger("export"); len(runs) != 2 {
			t.Fatalf("runs of export = %+v, want 2", runs)
		}
		p.runFire("root", 30, admin.Succeeded)
		p.requireCalls("root 30", "left 30", "join 30")
	})
}

func TestDownstreamBackfillBlocksTheDependentsOfAFailureAndResumes(t *testing.T) {
	runPipeline(t, func(t *testing.T, p *pipeline) {
		p.startOn = map[string]string{"flow": "root"}
		// The other branch of the Or is met, and must not let the fire run early.
		p.rules = rules{"sum": {Condition: depend.Or(depend.On("flow"), depend.On("other").AnyIn(depend.Last(30*24*time.Hour)))}}
		p.startService(workflow.Workflow{Name: "root", Cron: dailyCron, Shards: 2}, workflow.Workflow{Name: "other"}, workflow.Workflow{Name: "sum", Cron: dailyCron},
			workflow.Workflow{Name: "flow", Steps: []workflow.Step{{Name: "a"}, {Name: "b", After: []string{"a"}}}})
		p.runFire("other", 1, admin.Succeeded)
		p.setHandler("root 2/1", failRun)
		p.setHandler("flow.b 3", failRun)
		id := p.startBackfill("root", 2, 4)
		result := p.requireBackfill(id, admin.Failed)
		if want := (map[admin.State]int64{admin.Succeeded: 1, admin.Interrupted: 2}); !maps.Equal(result.Jobs[2].Tally, want) || !strings.Contains(result.Message, `"root" at 1999-12-02`) {
			t.Fatalf("backfill = %+v, want the tally %v for sum, and the failure of root", result, want)
		}
		p.requireCalls("other 1", "root 2/0", "root 2/1", "root 3/0", "root 3/1", "root 4/0", "root 4/1", "flow.a 3", "flow.b 3", "flow.a 4", "flow.b 4", "sum 4")

		p.setHandler("root 2/1", nil)
		p.Must(p.Admin.ResumeDownstream(p.Ctx, id))
		p.requireBackfill(id, admin.Failed)
		p.requireOrder(p.requireCalls("root 2/1", "flow.a 2", "flow.b 2", "sum 2", "flow.b 3"), "root 2/1", "flow.b 2", "sum 2")

		p.setHandler("flow.b 3", nil)
		p.RequireOutcome(p.Must(p.Admin.Rerun(p.Ctx, "flow", admin.RerunOptions{FireTime: decemberDate(3)})), admin.Succeeded)
		p.Must(p.Admin.ResumeDownstream(p.Ctx, id))
		p.requireBackfill(id, admin.Succeeded)
		p.Must(p.Admin.ResumeDownstream(p.Ctx, id))
		p.requireCalls("flow.b 3", "sum 3")
	})
}

func TestDownstreamBackfillStopsAndResumes(t *testing.T) {
	runPipeline(t, func(t *testing.T, p *pipeline) {
		p.startOn = map[string]string{"down": "root"}
		p.startService(workflow.Workflow{Name: "root", Cron: dailyCron}, workflow.Workflow{Name: "down"})
		p.RequireNoError(p.Admin.Pause(p.Ctx, "down"))
		p.setHandler("root 3", p.NewGate().Wait)
		id := p.startBackfill("root", 1, 4)
		p.requireCalls("root 1", "root 2", "root 3")
		if listed := p.Must(p.Admin.ListDownstream(p.Ctx)); len(listed) != 1 || !strings.Contains(listed[0].Message, `"down" is paused`) {
			t.Fatalf("backfills = %+v, want one that names the pause", listed)
		}
		p.Must(p.Admin.StopDownstream(p.Ctx, id))
		p.requireBackfill(id, admin.Stopped)
		p.RequireNoError(p.Admin.Resume(p.Ctx, "down"))
		p.requireCalls()

		p.setHandler("root 3", nil)
		p.Must(p.Admin.ResumeDownstream(p.Ctx, id))
		p.requireBackfill(id, admin.Succeeded)
		p.requireCalls("root 3", "root 4", "down 1", "down 2", "down 3", "down 4")
	})
}

func TestDownstreamBackfillSurvivesALeaderCrashAndALaggingFollower(t *testing.T) {
	runPipeline(t, func(t *testing.T, p *pipeline) {
		p.startOn = map[string]string{"down": "root"}
		leader := p.startService(workflow.Workflow{Name: "idle"})
		p.takeCalls()
		p.startService(workflow.Workflow{Name: "root", Cron: dailyCron})
		p.RequireNoError(p.startService(workflow.Workflow{Name: "down"}).Stop())
		p.setHandler("root 2", func(context.Context, *shardjob.Shard) error { leader.Crash(); return nil })
		id := p.startBackfill("root", 1, 3)
		time.Sleep(time.Minute)
		p.requireCalls("root 1", "root 2", "root 3")
		p.startService(workflow.Workflow{Name: "down"})
		p.requireBackfill(id, admin.Succeeded)
		p.requireCalls("down 1", "down 2", "down 3")
	})
}

func TestDownstreamBackfillFollowsItsOwnPastAndCalledWorkflows(t *testing.T) {
	runPipeline(t, func(t *testing.T, p *pipeline) {
		p.rules = rules{
			"balance":   {Condition: depend.Or(depend.On("balance").AllIn(depend.Yesterday), depend.On("opening"))},
			"inner.sum": {Condition: depend.On("balance")},
			"audit":     {Condition: depend.On("inner.sum")},
		}
		p.startService(workflow.Workflow{Name: "balance", Cron: dailyCron}, workflow.Workflow{Name: "opening"}, workflow.Workflow{Name: "audit", Cron: dailyCron},
			workflow.Workflow{Name: "inner", Steps: []workflow.Step{{Name: "sum"}}},
			workflow.Workflow{Name: "outer", Cron: dailyCron, Steps: []workflow.Step{{Name: "call", Workflow: "inner"}}})
		p.runFire("opening", 30, admin.Succeeded)
		options := admin.BackfillOptions{From: decemberDate(30), Through: decemberDate(30), Parallel: 4}
		if plan := p.Must(p.Admin.PlanDownstream(p.Ctx, "balance", options)); len(plan.Omitted) > 0 {
			t.Fatalf("omitted = %v, want none: its caller runs inner", plan.Omitted)
		}
		p.requireBackfill(p.Must(p.Admin.BackfillDownstream(p.Ctx, "balance", options)).ID, admin.Succeeded)
		calls := p.requireCalls("opening 30", "balance 30", "balance 31", "inner.sum 30", "inner.sum 31", "audit 30", "audit 31")
		p.requireOrder(calls, "balance 30", "balance 31", "inner.sum 31", "audit 31")
	})
}

func TestDownstreamBackfillRunsAJobBetweenTwoSteps(t *testing.T) {
	runPipeline(t, func(t *testing.T, p *pipeline) {
		p.startOn = map[string]string{"middle": "flow.a"}
		p.rules = rules{"flow.b": {Condition: depend.On("middle")}}
		p.startService(workflow.Workflow{Name: "middle"}, workflow.Workflow{Name: "flow", Cron: dailyCron, Steps: []workflow.Step{{Name: "a"}, {Name: "b", After: []string{"a"}}}})
		for range 2 { // the second finds earlier successes
			p.requireBackfill(p.startBackfill("flow", 1, 1), admin.Succeeded)
			p.requireOrder(p.requireCalls("flow.a 1", "middle 1", "flow.b 1"), "flow.a 1", "middle 1", "flow.b 1")
		}
	})
}

func TestDownstreamBackfillReplacesAWaitingScheduledRun(t *testing.T) {
	runPipeline(t, func(t *testing.T, p *pipeline) {
		const cron = "5 0 0 * * *"
		p.rules = rules{"down": {Condition: depend.On("root")}, "flow.send": {Condition: depend.On("root")}}
		p.setHandler("root 1", failRun)
		p.startService(workflow.Workflow{Name: "root", Cron: cron}, workflow.Workflow{Name: "down", Cron: cron}, workflow.Workflow{Name: "flow", Cron: cron, Steps: []workflow.Step{{Name: "send"}}})
		p.requireCalls("root 1")
		p.setHandler("root 1", nil)
		p.requireBackfill(p.Must(p.Admin.BackfillDownstream(p.Ctx, "root", admin.BackfillOptions{ID: "fix", From: decemberDate(31), Through: time.Now()})).ID, admin.Succeeded)
		p.requireCalls("root 1", "down 1", "flow.send 1")
		p.requireRun("down", admin.Skipped, `the downstream backfill "fix" runs this fire`)
	})
}

func TestARunOutsideThePlanWaitsForFiresThatAreNotRequestedYet(t *testing.T) {
	runPipeline(t, func(t *testing.T, p *pipeline) {
		p.startOn = map[string]string{"middle": "root"}
		p.rules = rules{"report": {Condition: depend.On("middle")}}
		p.startService(workflow.Workflow{Name: "root", Cron: dailyCron}, workflow.Workflow{Name: "middle"}, workflow.Workflow{Name: "report"})
		p.runFire("root", 1, admin.Succeeded)
		p.requireCalls("root 1", "middle 1")
		gate := p.NewGate()
		p.setHandler("root 1", gate.Wait)
		p.startBackfill("root", 1, 1)
		p.submitTrigger("report", decemberDate(1))
		p.waitForWaitReason("report", 1, "will run it")
		gate.Open()
		p.requireOrder(p.requireCalls("root 1", "middle 1", "report 1"), "middle 1", "report 1")
	})
}

func TestAnUpstreamRerunDuringABackfilledRunStartsTheJobAgain(t *testing.T) {
	runPipeline(t, func(t *testing.T, p *pipeline) {
		p.startOn = map[string]string{"down": "root"}
		p.startService(workflow.Workflow{Name: "root", Cron: dailyCron}, workflow.Workflow{Name: "down", Shards: 2})
		gates := []cluster.Gate{p.NewGate(), p.NewGate()}
		p.setHandler("down 1/0", gates[0].Wait)
		p.setHandler("down 1/1", gates[1].Wait)
		p.startBackfill("root", 1, 1)
		p.requireCalls("root 1", "down 1/0", "down 1/1")
		p.runFire("root", 1, admin.Succeeded)
		p.requireCalls("root 1")
		gates[0].Open()
		p.requireCalls("down 1/0")
		gates[1].Open()
		p.requireCalls("down 1/1")
	})
}

func TestABackfillOfAStartedJobSkipsFiresWithoutAnUpstreamSuccess(t *testing.T) {
	runPipeline(t, func(t *testing.T, p *pipeline) {
		p.startOn = map[string]string{"down": "up"}
		p.startService(workflow.Workflow{Name: "up", Cron: dailyCron})
		p.runFire("up", 1, admin.Succeeded)
		p.startService(workflow.Workflow{Name: "down"})
		p.RequireOutcome(p.Must(p.Admin.Backfill(p.Ctx, "down", admin.BackfillOptions{From: decemberDate(1), Through: decemberDate(2)})), admin.Skipped)
		p.requireCalls("up 1", "down 1")
	})
}

func TestDownstreamBackfillRefusals(t *testing.T) {
	runPipeline(t, func(t *testing.T, p *pipeline) {
		p.startService(workflow.Workflow{Name: "root", Cron: "* * * * *"}, workflow.Workflow{Name: "manual"})
		day := decemberDate(1)
		start := func(job string, options admin.BackfillOptions) error {
			options.From = day
			options.Through = cmp.Or(options.Through, day)
			_, err := p.Admin.BackfillDownstream(p.Ctx, job, options)
			return err
		}
		p.RequireNoError(start("root", admin.BackfillOptions{ID: "used"}))
		for want, err := range map[string]error{
			"over 10000 fires":         start("root", admin.BackfillOptions{Through: decemberDate(31)}),
			"are not all among":        start("root", admin.BackfillOptions{Items: []int{1}}),
			"priority is 3":            start("root", admin.BackfillOptions{Priority: 3}),
			"the limit is 150":         start("root", admin.BackfillOptions{ID: strings.Repeat("x", 151)}),
			"no schedule to backfill":  start("manual", admin.BackfillOptions{}),
			`is in use for job "root"`: start("manual", admin.BackfillOptions{ID: "used"}),
			"no such job":              start("missing", admin.BackfillOptions{}),
		} {
			if err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("error = %v, want %q in it", err, want)
			}
		}
		if _, err := p.Admin.WaitDownstream(p.Ctx, "missing"); !errors.Is(err, admin.ErrNoRequest) {
			t.Errorf("WaitDownstream of an unknown id = %v, want ErrNoRequest", err)
		}
	})
}

func TestResumeCountsTheStartsThatAnUpstreamRerunCaused(t *testing.T) {
	runPipeline(t, func(t *testing.T, p *pipeline) {
		p.startOn = map[string]string{"middle": "root", "last": "middle"}
		p.startService(workflow.Workflow{Name: "root", Cron: dailyCron}, workflow.Workflow{Name: "middle"}, workflow.Workflow{Name: "last", Shards: 2})
		p.runFire("root", 2, admin.Succeeded) // its starts precede the backfill, and must not count
		p.requireCalls("root 2", "middle 2", "last 2/0", "last 2/1")
		p.setHandler("root 1", failRun)
		p.setHandler("root 2", failRun)
		id := p.startBackfill("root", 1, 2)
		p.requireBackfill(id, admin.Failed)
		p.requireCalls("root 1", "root 2")

		p.setHandler("root 1", nil)
		p.setHandler("root 2", nil)
		p.setHandler("last 1/1", failRun)
		p.RequireOutcome(p.Must(p.Admin.Rerun(p.Ctx, "root", admin.RerunOptions{FireTime: decemberDate(1)})), admin.Succeeded)
		p.requireCalls("root 1", "middle 1", "last 1/0", "last 1/1")

		p.setHandler("last 1/1", nil)
		p.Must(p.Admin.ResumeDownstream(p.Ctx, id))
		p.requireBackfill(id, admin.Succeeded)
		p.requireCalls("last 1/1", "root 2", "middle 2", "last 2/0", "last 2/1")
	})
}

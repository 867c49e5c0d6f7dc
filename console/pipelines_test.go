package console

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/workflow"
	"github.com/shardjob/shardjob/workflow/depend"
)

func TestPagesShowFanOutProgressBranchesAndAMissedDeadline(t *testing.T) {
	t.Parallel()
	c := cluster.New(t)
	gate := c.NewGate()
	defer gate.Open()
	instance := c.Prepare(newConfig("a"), shardjob.Job{Name: "late", Cron: cluster.EverySecond, Deadline: "1s", Handler: gate.Wait})
	checkNoError(t, workflow.Register(instance.Scheduler, workflow.Workflow{Name: "flow", Steps: []workflow.Step{
		{Name: "list", Handler: func(_ context.Context, s *shardjob.Shard) error { return s.SetOutput([]byte("[1, 2, 3]")) }},
		{Name: "idle", After: []string{"list"}, If: workflow.Condition{Step: "list", Output: "[]"}, Handler: cluster.Succeed},
		{Name: "load", After: []string{"list"}, ForEach: "list", Handler: func(ctx context.Context, _ *shardjob.Shard) error {
			if workflow.InputOf(ctx).Task.Index == 1 {
				return errors.New("<b>the warehouse is read-only</b>")
			}
			return nil
		}},
	}}))
	instance.Start(t.Context())
	c.Trigger("flow", admin.TriggerOptions{})
	s := serveCluster(t, c)

	b := newBrowser(t, s)
	b.open("workflow?job=flow")
	b.waitForText("#fan-outs", "2 of 3 tasks succeeded, 1 failed", "<b>the warehouse is read-only</b>")
	b.waitForText("#timeline", `if list outputs "[]"`, "for each element of list")
	b.checkLayout("workflow-fan-out")
	s.waitForBody("workflow?job=flow", "skipped · not taken", "failed · 2/3", "untaken")
	b.click("#fan-outs a")
	b.waitForText("h1", "Fire at")
	b.waitForText("#fan-outs", "2 of 3 tasks succeeded")
	s.waitForBody("job?job=flow.load", "2 of 3 tasks succeeded", "last changed")

	waitForGauges(t, s, map[string]float64{"job_deadline_missed late": 1})
	s.waitForBody("job?job=late", "deadline missed", "missed its deadline")
	gate.Open()
	waitForGauges(t, s, map[string]float64{"job_deadline_missed late": 0})
}

func TestJobPageShowsItsUpstreamAndItsDownstreamBackfill(t *testing.T) {
	t.Parallel()
	c := cluster.New(t)
	gate := c.NewGate()
	defer gate.Open()
	instance := c.Prepare(newConfig("a"), shardjob.Job{Name: "extract", Cron: "0 0 1 1 *", Handler: cluster.Succeed})
	checkNoError(t, instance.Register(must(depend.StartOn(instance.Scheduler, shardjob.Job{Name: "report", Handler: gate.Wait}, "extract"))))
	instance.Start(t.Context())
	s := serveCluster(t, c)
	s.waitForBody("jobs", "when extract succeeds", "No job has a problem")
	fireTime := time.Date(2020, 1, 1, 0, 0, 0, 0, time.UTC)
	must(c.Admin.BackfillDownstream(t.Context(), "extract", admin.BackfillOptions{ID: "b", From: fireTime, Through: fireTime}))
	s.waitForBody("job?job=report", "Downstream backfill", "1 succeeded", "shardjob stop extract --request b")
	must(c.Admin.StopDownstream(t.Context(), "b"))
	s.waitForBody("job?job=extract", "shardjob backfill extract --resume b")
}

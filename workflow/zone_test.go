package workflow_test

import (
	"context"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/task"
)

func TestStepsTakeTheTimeZoneOfTheOutermostWorkflow(t *testing.T) {
	c := newTestCluster(t)
	outputDate := func(ctx context.Context, s *shardjob.Shard) error {
		facts := task.Facts(ctx, s)
		return s.SetOutput([]byte(facts["fire_date"] + " " + facts["time_zone"]))
	}
	shanghai, utc := newWorkflow("shanghai", newCallStep("call", "middle")), newWorkflow("utc", newCallStep("call", "middle"))
	middle, denver := newWorkflow("middle", newCallStep("call", "denver")), newWorkflow("denver", newRemoteStep("date"))
	shanghai.Cron, denver.TimeZone = "CRON_TZ=Asia/Shanghai 0 1 29 2 *", "America/Denver"
	shanghai.Output, utc.Output, middle.Output, denver.Output = "call", "call", "call", "date"
	local := newWorkflow("local", c.newStep("date", outputDate))
	local.TimeZone = "Asia/Tokyo"
	in := c.prepareInstance(shardjob.Config{}, shanghai, utc, middle, denver, local)
	c.RequireNoError(in.Register(shardjob.Job{Name: "plain", Handler: outputDate}))
	in.Start(context.Background())
	c.startStepService("denver", c.newStep("date", outputDate))

	for job, want := range map[string]string{
		"plain":      "2026-03-04 UTC",
		"shanghai":   "2026-03-05 Asia/Shanghai",
		"utc":        "2026-03-04 America/Denver",
		"denver":     "2026-03-04 America/Denver",
		"local.date": "2026-03-05 Asia/Tokyo", // triggered without its workflow
	} {
		request := c.SendTrigger(job, admin.TriggerOptions{FireTime: time.Date(2026, 3, 4, 17, 0, 0, 0, time.UTC)})
		outcome, err := c.Admin.Wait(c.Ctx, job, request.ID)
		if got := string(outcome.Outputs[0]); err != nil || got != want {
			t.Errorf("%s: got %q, %v; want %q", job, got, err, want)
		}
	}
}

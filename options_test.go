package shardjob_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/workflow"
)

func getError[T any](_ T, err error) error { return err }

func TestAnEmptyNonNilSelectionIsRefused(t *testing.T) {
	c := newTestCluster(t)
	job := c.NewManualJob("pay", 2, nil)
	job.Cron = "@yearly"
	in := c.StartInstance("a", job)
	c.RequireNoError(workflow.Register(in.Scheduler, workflow.Workflow{Name: "w", Steps: []workflow.Step{{Job: c.NewManualJob("a", 1, nil)}}}))
	c.WaitForJob("w", func(j admin.Job) bool { return j.IsWorkflow() })

	fire, noItems := time.Date(2020, 1, 1, 0, 0, 0, 0, time.UTC), []int{}
	for name, err := range map[string]error{
		"Trigger":             getError(c.Admin.Trigger(c.Ctx, "pay", admin.TriggerOptions{Items: noItems})),
		"Backfill":            getError(c.Admin.Backfill(c.Ctx, "pay", admin.BackfillOptions{From: fire, Through: fire, Items: noItems})),
		"Stop":                getError(c.Admin.Stop(c.Ctx, "pay", admin.StopOptions{Items: noItems})),
		"Runs":                getError(c.Admin.Runs(c.Ctx, "pay", admin.Query{Items: noItems})),
		"StartWorkflow Items": getError(c.Admin.StartWorkflow(c.Ctx, "w", admin.StartOptions{Items: noItems})),
		"StartWorkflow From":  getError(c.Admin.StartWorkflow(c.Ctx, "w", admin.StartOptions{From: []string{}})),
	} {
		if !strings.Contains(fmt.Sprint(err), "is empty but not nil") {
			t.Errorf("%s returned %v", name, err)
		}
	}
}

package task_test

import (
	"strings"
	"testing"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/task"
	"github.com/shardjob/shardjob/task/httptask"
	"github.com/shardjob/shardjob/task/internal/tasktest"
	"github.com/shardjob/shardjob/task/shell"
	"github.com/shardjob/shardjob/workflow"
)

func TestAttachMakesValidateRefuseOversizedParameter(t *testing.T) {
	t.Parallel()
	oversized := strings.Repeat("x", 129<<10)
	job := task.Attach(shardjob.Job{Name: "export"}, shell.Config{Script: "true"})
	if err := job.Validate(); err != nil {
		t.Fatal(err)
	}
	w := workflow.Workflow{Name: "nightly", Parameter: oversized, Steps: []workflow.Step{{Job: job}}}
	tasktest.AssertError(t, w.Validate(), "Parameter: SHARDJOB_PARAMETER has 132096 bytes")
	job.Parameter = oversized
	tasktest.AssertError(t, job.Validate(), "Parameter: SHARDJOB_PARAMETER has 132096 bytes")
}

func TestAttachFailsTheRunsOfAnExcludedMode(t *testing.T) {
	t.Parallel()
	job := task.Attach(shardjob.Job{Name: "poll", Continuous: true}, httptask.Config{URL: "http://example.invalid"})
	tasktest.AssertError(t, job.Handler(t.Context(), tasktest.NewShard()), "the task is not valid: continuous: it cannot be combined with an http task")
}

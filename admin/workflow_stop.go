package admin

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/status"
	"github.com/shardjob/shardjob/internal/workflowstore"
	"github.com/shardjob/shardjob/registry"
)

// maxConcurrentStepStops limits the concurrent Stop calls for a workflow's steps.
const maxConcurrentStepStops = 32

// findStoppedRuns returns the open runs of a workflow that stop matches, and nil for a plain job. It must be called
// before the stop is stored, so that no later run is among them.
func (c *Client) findStoppedRuns(ctx context.Context, job *registry.Job, stop record.Request) ([]*workflowstore.Head, error) {
	if !workflowstore.IsWorkflow(job.Active) {
		return nil, nil
	}
	heads, _, err := c.workflows().ReadHeads(ctx, job.Name)
	return slices.DeleteFunc(heads, func(head *workflowstore.Head) bool { return head.State.Final() || !stopMatchesRun(stop, head, job) }), status.WrapJobError(job.Name, err)
}

// stopSteps stops the open steps of a workflow's runs. A driver does that too, but a run that is
// paused or between holders has none.
func (c *Client) stopSteps(ctx context.Context, workflow string, heads []*workflowstore.Head) (err error) {
	var calls errgroup.Group
	calls.SetLimit(maxConcurrentStepStops)
	for _, head := range heads {
		flow, readErr := c.workflows().ReadRun(ctx, workflow, head.RunID)
		if err = errors.Join(err, readErr); flow == nil {
			continue
		}
		for i, step := range flow.Plan.Graph.Steps {
			if run := flow.Steps[i]; run.State == Running {
				calls.Go(func() error {
					_, err := c.Stop(ctx, step.Job(workflow), StopOptions{Request: run.Request})
					if errors.Is(err, ErrNoRequest) || errors.Is(err, ErrNoJob) {
						return nil
					}
					return err
				})
			}
		}
	}
	if err = errors.Join(err, calls.Wait()); err != nil {
		return status.WrapJobError(workflow, fmt.Errorf("it is stopping, but some of its steps may still be running: %w", err))
	}
	return nil
}

// stopMatchesRun reports whether stop, which was created after job was read, ends run.
func stopMatchesRun(stop record.Request, run *workflowstore.Head, job *registry.Job) bool {
	if stop.Of != "" || stop.Fire != 0 {
		return stop.Of == run.Request && (stop.Fire == 0 || stop.Fire == run.Fire)
	}
	return run.Request == "" || job.Request(run.Request) != nil
}

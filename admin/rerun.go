package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/shardjob/shardjob/internal/model/fires"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/status"
	"github.com/shardjob/shardjob/internal/workflowstore"
	"github.com/shardjob/shardjob/registry"
)

// RerunOptions name a fire that has ended.
type RerunOptions struct {
	// FireTime and Request name the fire, as in [Fire]. Without FireTime, it is the request's one
	// fire, or the newest of a backfill that has an item to run again; with neither, the job's newest
	// that has. A rerun's id names the fire that it repeats. FireTime alone also finds a fire that
	// a backfill or a trigger ran. The runs of a fixed-delay job that have the same time count as one fire.
	FireTime time.Time
	Request  string
	// All runs every item again, and not only those that did not succeed.
	All bool
	// ID is as in TriggerOptions.
	ID string
}

// Rerun runs a fire's failed, timed-out, stopped, interrupted and skipped items again, with its
// fire time and parameter and with fresh retries. Their results replace the old in the fire's outcome.
// Unless options name a request, it omits items that a later request with the same fire time and
// parameter has completed.
//
// It refuses to repeat items that an earlier rerun has not finished. It fails with [ErrUnreadable] if an unreadable
// page may contain the selected fire.
func (c *Client) Rerun(ctx context.Context, job string, options RerunOptions) (Request, error) {
	if options.ID != "" {
		if existing, _, err := c.registry().ReadRequest(ctx, job, options.ID); err == nil {
			request := newRequest(job, existing)
			request.Existed = true
			return request, nil
		}
	}
	snapshot, err := c.reader().ReadActiveSnapshot(ctx, job)
	if err != nil {
		return Request{}, err
	}
	if snapshot.Modes.Continuous {
		return Request{}, status.WrapJobError(job, ErrContinuous)
	}
	fire, items, err := c.selectRerun(ctx, snapshot, options)
	if err != nil {
		return Request{}, err
	}
	request := record.Request{ID: options.ID, Kind: record.KindRerun, Fire: fire.Fire, Of: fire.Request, Count: fire.Count, Items: items, All: options.All}
	if options.All || !workflowstore.IsWorkflow(snapshot.Job.Active) { // a workflow keeps what succeeded meanwhile
		if err := checkNoRerun(snapshot.Job, fire); err != nil {
			return Request{}, status.WrapJobError(job, err)
		}
		// The ID is deterministic, so that concurrent callers with the same results create one rerun.
		request.ID = cmp.Or(request.ID, "rerun-"+record.Digest(fmt.Sprint(fire.Key, fire.Results)))
	}
	if len(items) == 0 {
		return Request{}, status.WrapJobError(job, fmt.Errorf("no item of the fire at %v has failed without succeeding since", fire.Fire))
	}
	if snapshot.HasOtherMembers(fire, items) {
		return Request{}, status.WrapJobError(job, fmt.Errorf(
			"its instances have changed since the broadcast fire at %v; backfill that time or trigger the job, to run it on the current instances", fire.Fire))
	} else if snapshot.Modes.Broadcast {
		request.Epoch = snapshot.Job.Active.Counts[0].Epoch
	}
	if fire.Request != "" {
		first, err := c.readFirstRequest(ctx, snapshot.Job, fire)
		if err != nil {
			return Request{}, status.WrapJobError(job, fmt.Errorf("the parameter of request %q is not known: %w", fire.Request, err))
		}
		request.Parameter, request.Priority, request.Partial = first.Parameter, first.Priority, first.Partial
	}
	return c.submitRequest(ctx, job, request)
}

// readFirstRequest returns the request that caused fire. If its outcome is trimmed, a workflow's stored run still has
// the parameter.
func (c *Client) readFirstRequest(ctx context.Context, job *registry.Job, fire *fires.Fire) (*record.Request, error) {
	first, _, err := c.registry().ReadRequest(ctx, job.Name, fire.Request)
	if !errors.Is(err, ErrNoRequest) || !workflowstore.IsWorkflow(job.Active) {
		return first, err
	}
	run, readErr := c.workflows().ReadPlan(ctx, job.Name, workflowstore.RunID{Fire: fire.Fire, Request: fire.Results[0].Request})
	if run == nil {
		return nil, cmp.Or(readErr, err)
	}
	// Whether a run from a step was declared to complete its fire is not stored, so it meets no dependency.
	return &record.Request{Parameter: record.Encode(&run.Plan.Call), Partial: len(run.Plan.Call.From) > 0}, nil
}

// checkNoRerun refuses a fire that an open rerun has yet to finish, since its items would run twice.
func checkNoRerun(job *registry.Job, fire *fires.Fire) error {
	if open := status.FindOpenRerun(job, fire); open != nil {
		return fmt.Errorf("request %q is already rerunning the fire at %v; wait for it, or stop it", open.ID, fire.Fire)
	}
	return nil
}

package admin

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/status"
	"github.com/shardjob/shardjob/internal/workflowstore"
)

// Caller is a fire of a workflow whose step has requested a job or another workflow.
type Caller struct {
	Workflow string `json:"workflow"`
	Step     string `json:"step"`
	// FireTime and Request name the fire, as in [RerunOptions].
	FireTime time.Time `json:"fire_time"`
	Request  string    `json:"request,omitzero"`
	// State is that of the fire's last run.
	State State `json:"state"`
}

// Callers returns the fires of workflows that led to a run of a step's job or of a called workflow, the outermost
// first. A resume of the outermost also resumes the others. request may be a rerun's id. The result is empty for a
// run that no workflow requested, and omits the callers above a run that was trimmed.
func (c *Client) Callers(ctx context.Context, job string, fireTime time.Time, request string) ([]Caller, error) {
	if request == "" {
		return nil, nil
	}
	stored, _, err := c.registry().ReadRequest(ctx, job, request)
	if err == nil && stored.Kind == record.KindRerun {
		request = stored.Of
	} else if errors.Is(err, ErrNoRequest) {
		err = nil
	}
	source := workflowstore.CallerSource{
		ListSites: func(job, request string) []workflowstore.CallSite {
			sites, readErr := c.readCallSites(ctx, job, workflowstore.RunID{Fire: record.At(fireTime), Request: request})
			err = cmp.Or(err, readErr)
			return sites
		},
		ListHeads: func(workflow string, _ record.Time) []*workflowstore.Head {
			heads, _, readErr := c.workflows().ReadHeads(ctx, workflow)
			err = cmp.Or(err, readErr)
			return heads
		},
	}
	var callers []Caller
	for _, found := range source.FindCallers(job, record.At(fireTime), request) {
		callers = append(callers, Caller{found.Workflow, found.Step, found.Head.Fire.Time(), found.Head.Origin, found.Head.State})
	}
	if err != nil {
		return nil, status.WrapJobError(job, err)
	}
	return callers, nil
}

// readCallSites returns the steps that may have requested run, which is a run of job.
func (c *Client) readCallSites(ctx context.Context, job string, run workflowstore.RunID) (sites []workflowstore.CallSite, err error) {
	stored, _, err := c.reader().ReadActiveJob(ctx, job)
	if err != nil {
		return nil, err
	} else if owner := stored.Active.Owner(); owner != "" {
		return []workflowstore.CallSite{workflowstore.GetOwnerSite(job, owner)}, nil
	}
	call, err := c.readCall(ctx, job, run)
	if len(call.Callers) == 0 {
		return nil, err
	}
	caller := call.Callers[len(call.Callers)-1]
	graph, _, err := c.readGraph(ctx, caller)
	if errors.Is(err, ErrNoJob) || errors.Is(err, ErrNoWorkflow) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	for _, step := range graph.Steps {
		if step.Workflow == job {
			sites = append(sites, workflowstore.CallSite{Workflow: caller, Step: step.Name})
		}
	}
	return sites, nil
}

// readCall returns the parameter of a workflow's run, from its request or else from its plan. It is zero if both were
// trimmed.
func (c *Client) readCall(ctx context.Context, workflow string, run workflowstore.RunID) (workflowstore.Call, error) {
	if request, _, err := c.registry().ReadRequest(ctx, workflow, run.Request); err == nil {
		return workflowstore.ParseCall(request.Parameter), nil
	} else if !errors.Is(err, ErrNoRequest) {
		return workflowstore.Call{}, err
	}
	stored, err := c.workflows().ReadPlan(ctx, workflow, run)
	if stored == nil {
		return workflowstore.Call{}, err
	}
	return stored.Plan.Call, nil
}

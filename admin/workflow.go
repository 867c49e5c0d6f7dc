package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/shardjob/shardjob/internal/model/jobconfig"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/status"
	"github.com/shardjob/shardjob/internal/workflowstore"
)

// A workflow is a job, so most of its commands are a job's: Trigger starts it, Pause and Resume apply to its open
// runs and its schedule, Stop ends a run with its steps, Rerun resumes a run from its failed steps or with All
// repeats it, Backfill fills a range, and Delete also deletes its step jobs.

// ErrNoWorkflow means that a job is not a workflow.
var ErrNoWorkflow = errors.New("it is not a workflow")

// IsWorkflow reports whether the job is a workflow.
func (j Job) IsWorkflow() bool { return j.Settings.Annotations[workflowstore.Annotation] != "" }

// StepOf returns the workflow of which the job is a step, or "".
func (j Job) StepOf() string { return j.Settings.Annotations[record.AnnotationOwner] }

// Workflow is the graph that a workflow's next run starts with.
type Workflow struct {
	Name string `json:"name"`
	// OnFailure is "continue" or "end".
	OnFailure string `json:"on_failure"`
	// Timeout applies to a whole run. Zero: none.
	Timeout Duration `json:"timeout,omitzero"`
	// Steps has each step after its parents.
	Steps []Step `json:"steps"`
}

// Step is a node of a workflow's graph.
type Step struct {
	Name  string   `json:"name"`
	After []string `json:"after,omitempty"`
	// AfterAll is set for a "failure" or "always" step that was declared without parents. After then has the rest of
	// the graph.
	AfterAll bool `json:"after_all,omitzero"`
	// When is "success", "failure" or "always".
	When string `json:"when"`
	// If is nil for a step that is no branch.
	If *Condition `json:"if,omitzero"`
	// ForEach is the step over whose output it fans out, or "".
	ForEach string `json:"for_each,omitzero"`
	// Job is the job that runs it. With Calls set, that is another workflow.
	Job   string `json:"job"`
	Calls bool   `json:"calls,omitzero"`
}

// Condition is the output that an earlier step must have for a step to run.
type Condition struct {
	Step   string `json:"step"`
	Output string `json:"output"`
}

func newSteps(workflow string, graph *workflowstore.Graph) []Step {
	steps, isFinalizer := make([]Step, len(graph.Steps)), graph.FindFinalizers()
	for i, s := range graph.Steps {
		steps[i] = Step{Name: s.Name, After: s.After, When: cmp.Or(s.When, "success"), ForEach: s.ForEach, Job: s.Job(workflow), Calls: s.Workflow != ""}
		if steps[i].AfterAll = isFinalizer[s.Name]; s.If.Step != "" {
			steps[i].If = new(Condition(s.If))
		}
	}
	return steps
}

// Workflow returns a workflow's graph.
func (c *Client) Workflow(ctx context.Context, name string) (Workflow, error) {
	graph, _, err := c.readGraph(ctx, name)
	if err != nil {
		return Workflow{}, err
	}
	return Workflow{Name: name, OnFailure: cmp.Or(graph.OnFailure, "continue"), Timeout: Duration(graph.Timeout), Steps: newSteps(name, graph)}, nil
}

func (c *Client) readGraph(ctx context.Context, name string) (*workflowstore.Graph, *record.Active, error) {
	job, _, err := c.reader().ReadActiveJob(ctx, name)
	if err != nil {
		return nil, nil, err
	}
	graph, err := workflowstore.DecodeGraph(job.Active.Annotations)
	if err == nil && graph == nil {
		err = ErrNoWorkflow
	}
	return graph, job.Active, status.WrapJobError(name, err)
}

// StartOptions customize the start of a workflow.
type StartOptions struct {
	TriggerOptions
	// From runs only these steps and all that come after them. The others are skipped, and have no
	// outputs. Nil: every step runs. An empty, non-nil slice is an error.
	//
	// A run that skips steps meets a dependency on the workflow only if FireTime is set, which
	// declares that the run completes that fire.
	From []string
}

// StartWorkflow is Trigger for a workflow, which can also start from a step.
func (c *Client) StartWorkflow(ctx context.Context, name string, options StartOptions) (Request, error) {
	if err := checkSelection(name, "From", options.From); err != nil {
		return Request{}, err
	}
	graph, active, err := c.readGraph(ctx, name)
	if err != nil {
		return Request{}, err
	}
	isPartial := false
	if len(options.From) > 0 {
		steps, err := graph.InitialStepRuns(options.From)
		if err != nil {
			return Request{}, status.WrapJobError(name, err)
		}
		isPartial = options.FireTime.IsZero() && slices.ContainsFunc(steps, func(step workflowstore.StepRun) bool { return step.State == Skipped })
		if err := jobconfig.CheckParameter(options.Parameter); err != nil {
			return Request{}, status.WrapJobError(name, fmt.Errorf("parameter: %w", err))
		}
		from := slices.Compact(slices.Sorted(slices.Values(options.From)))
		options.Parameter = record.Encode(&workflowstore.Call{Parameter: cmp.Or(options.Parameter, active.Parameter), From: from})
	}
	return c.submitTrigger(ctx, name, options.TriggerOptions, isPartial)
}

// checkWorkflowParameter returns an error if job is a workflow that cannot pass a request's parameter to its steps.
func (c *Client) checkWorkflowParameter(ctx context.Context, job, parameter string) error {
	call := workflowstore.ParseCall(parameter)
	sizeErr := workflowstore.CheckParameter(call.Parameter)
	if sizeErr == nil || len(call.Callers) > 0 {
		return nil
	}
	stored, _, err := c.reader().ReadActiveJob(ctx, job)
	if err == nil && workflowstore.IsWorkflow(stored.Active) {
		err = status.WrapJobError(job, fmt.Errorf("parameter: %w", sizeErr))
	}
	return err
}

func (c *Client) workflows() workflowstore.Store { return workflowstore.Store{Registry: c.registry()} }

// Package workflow runs graphs of sharded jobs, with no central scheduler.
//
// A workflow is a job, so it has a schedule, pause, misfire, history and failover, and package
// admin operates it. Its one item is a driver, which requests each step when the step's parents have
// ended and keeps its progress in etcd. A step is an ordinary job named "<workflow>.<step>", and
// runs wherever its handler is registered.
package workflow

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/model/jobconfig"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/model/timeline"
	"github.com/shardjob/shardjob/internal/workflowstore"
)

// Workflow is a graph of steps. Only Name and Steps are required.
type Workflow struct {
	// Job has the name, the schedule, the default parameter and the priority. Its Timeout is for a
	// whole run and counts from the run's start, across holders and pauses. Its Placement is the
	// driver's. Handler, Shards, ItemParameters, Retry, AtMostOnce, MaxConcurrent and Pool belong to steps.
	// It cannot be Continuous or Broadcast. Its RenamedFrom also renames the jobs of its steps.
	shardjob.Job
	// Steps may be in any order.
	Steps []Step
	// OnFailure says what a failed step does to the others. Zero: [Continue].
	OnFailure Policy
	// Output names the step whose output is the workflow's own, for a workflow that calls it. That is
	// the output of the step's item 0, or none if the step is on an untaken branch. Empty: it has none.
	Output string
}

// Step is one job in a graph. It needs a Name, and one of Handler, Remote and Workflow.
type Step struct {
	// Job has the step's name, which has no '.', its handler and its settings. It has no schedule and no
	// execution mode but Pool. Its Parameter applies in a run that has none.
	shardjob.Job
	// After names the step's parents. It starts when all have ended, and gets their outputs.
	After []string
	// When selects the results of its parents after which it runs. Zero: [OnSuccess].
	When When
	// If makes the step run only for one output of an earlier step. Otherwise it is skipped, and so are the
	// [OnSuccess] steps that follow only skipped branches. Zero: no condition.
	If Condition
	// ForEach names an ancestor whose output is a JSON array. The handler is then called once for each element, which
	// is in [Input.Task]. Shards is the number of workers, and Retry and Timeout apply to each element. The step's
	// output is the JSON array of the calls' outputs. It excludes Remote and Workflow.
	ForEach string
	// Remote is set if another service has the handler and the settings; see [RegisterStep].
	Remote bool
	// Workflow names another workflow, which the step runs with this run's time, zone and parameter.
	Workflow string
}

// Policy is what a failed step does to the others. Under either, the steps that needed it are
// interrupted, [OnFailure] and [Always] steps still run, and the workflow has failed.
type Policy string

const (
	// Continue lets the branches that do not need the failed step finish.
	Continue Policy = "continue"
	// End stops the running steps and starts no more.
	End Policy = workflowstore.FailureEnds
)

// When is a condition on the results of a step's parents. An [OnFailure] or [Always] step without parents runs last:
// after every step that does not itself follow such a step.
type When string

const (
	// OnSuccess runs the step if each parent succeeded or skipped itself.
	OnSuccess When = "success"
	// OnFailure runs the step if a parent failed or was interrupted. Otherwise it is skipped, and so
	// are the steps that follow only it.
	OnFailure When = workflowstore.WhenFailure
	// Always runs the step however its parents ended.
	Always When = workflowstore.WhenAlways
)

// Validate returns every error in the workflow and its steps. Register calls it.
func (w Workflow) Validate() error {
	_, err := w.buildJobs(&executor{})
	return err
}

// Register adds a workflow and the steps whose handlers it has, before or during Run. A workflow
// that is refused adds nothing.
func Register(sched *shardjob.Scheduler, w Workflow) error {
	jobs, err := w.buildJobsFor(sched)
	for i, job := range jobs {
		if err := sched.Register(job); err != nil {
			for _, added := range jobs[:i] {
				err = errors.Join(err, sched.Unregister(added.Name))
			}
			return fmt.Errorf("workflow %q: %w", w.Name, err)
		}
	}
	return err
}

// Replace is Register for a workflow that may be registered already. Open runs keep their graph, so
// a step that w no longer has stays registered for them, until [shardjob.Scheduler.Unregister].
func Replace(sched *shardjob.Scheduler, w Workflow) error {
	jobs, err := w.buildJobsFor(sched)
	for _, job := range jobs {
		if err := sched.Replace(job); err != nil {
			return fmt.Errorf("workflow %q: %w", w.Name, err)
		}
	}
	return err
}

// RegisterStep adds the handler and the settings of a step that its workflow declares as Remote.
// The job's Name is the step's. If the workflow is renamed, the job's RenamedFrom is "<old workflow>.<step>".
func RegisterStep(sched *shardjob.Scheduler, workflow string, step shardjob.Job) error {
	if err := record.CheckName(workflow); err != nil {
		return fmt.Errorf("the workflow's name %w", err)
	}
	e, err := attachExecutor(sched)
	if err != nil {
		return err
	}
	job, err := e.buildStepJob(workflow, step)
	if err = errors.Join(validateStepName(step.Name), validateFormerStepName(step), err); err != nil {
		return fmt.Errorf("workflow %q: step %q: %w", workflow, record.TruncateText(step.Name, record.MaxName), err)
	}
	return sched.Register(job)
}

func (e *executor) buildStepJob(workflow string, job shardjob.Job) (shardjob.Job, error) {
	job.Name = workflow + "." + job.Name
	job.Annotations = maps.Collect(maps.All(job.Annotations)) // unlike maps.Clone, it never returns nil
	job.Annotations[record.AnnotationOwner] = workflow
	job.Handler = shardjob.WithCountPolicy(shardjob.CountPolicyOf(job.Handler), e.wrapWithInput(job.Handler, job.Parameter))
	job.WaitFor = e.wrapWithInput(job.WaitFor, job.Parameter)
	if err := validateStepFields(job); err != nil {
		return job, err
	}
	return job, job.Validate()
}

func requireCapability(job *shardjob.Job, capability string) {
	settings := record.Settings{Annotations: job.Annotations}
	settings.RequireCapability(capability)
	job.Annotations = settings.Annotations
}

func (s *Step) isLocal() bool { return !s.Remote && s.Workflow == "" }

func (w Workflow) buildJobsFor(sched *shardjob.Scheduler) ([]shardjob.Job, error) {
	e, err := attachExecutor(sched)
	if err != nil {
		return nil, err
	}
	return w.buildJobs(e)
}

// buildJobs returns the jobs of the local steps, followed by the workflow's own job.
func (w Workflow) buildJobs(e *executor) ([]shardjob.Job, error) {
	graph, err := w.buildGraph()
	errs := []error{err, w.validateFields()}
	var jobs []shardjob.Job
	for _, step := range w.Steps {
		err := step.validate(w.Name)
		if err == nil && step.isLocal() && record.CheckName(w.Name) == nil {
			var job shardjob.Job
			step.TimeZone = cmp.Or(step.TimeZone, timeline.ZoneName(w.Cron, w.TimeZone)) // for a trigger of the step alone
			if len(w.Dates) > 0 {
				dates := maps.Clone(w.Dates)
				maps.Copy(dates, step.Dates)
				step.Dates = dates
			}
			if record.CheckName(w.RenamedFrom+"."+step.Name) == nil && w.RenamedFrom != "" && w.RenamedFrom != w.Name {
				step.RenamedFrom = w.RenamedFrom + "." + step.Name
			}
			job, err = e.buildStepJob(w.Name, step.Job)
			if err == nil && step.ForEach != "" { // the first call has validated the Retry and the Timeout
				hasReader := w.Output == step.Name || slices.ContainsFunc(w.Steps, func(s Step) bool { return slices.Contains(s.After, step.Name) })
				if job, err = buildForEachJob(step.Job, step.ForEach, hasReader); err == nil {
					job, err = e.buildStepJob(w.Name, job)
				}
			}
			jobs = append(jobs, job)
		}
		if err != nil {
			errs = append(errs, fmt.Errorf("step %q: %w", record.TruncateText(step.Name, record.MaxName), err))
		}
	}
	workflowJob := w.Job
	workflowJob.Handler, workflowJob.WaitFor, workflowJob.Timeout = e.handleRun, e.wrapWaitFor(workflowJob.WaitFor), min(workflowJob.Timeout, 0)
	workflowJob.Annotations = maps.Collect(maps.All(w.Annotations))
	workflowJob.Annotations[workflowstore.Annotation] = record.Encode(graph)
	if slices.ContainsFunc(w.Steps, func(s Step) bool { return s.If != Condition{} }) {
		requireCapability(&workflowJob, capabilityBranches)
	}
	if slices.ContainsFunc(w.Steps, func(s Step) bool { return s.ForEach != "" }) {
		requireCapability(&workflowJob, capabilityForEach)
	}
	for _, job := range jobs { // every step receives the workflow's parameter
		workflowJob.Annotations = jobconfig.AddTransports(workflowJob.Annotations, jobconfig.ListTransports(job.Annotations)...)
	}
	workflowJob.Annotations[jobconfig.AnnotationFixedCount] = "a workflow has one item; change the count of one of its steps"
	if err := workflowstore.CheckParameter(w.Parameter); err != nil {
		errs = append(errs, &jobconfig.FieldError{Field: "Parameter", Err: err})
	}
	if err := errors.Join(append(errs, workflowJob.Validate())...); err != nil {
		return nil, fmt.Errorf("workflow %q: %w", record.TruncateText(w.Name, record.MaxName), err)
	}
	return append(jobs, workflowJob), nil
}

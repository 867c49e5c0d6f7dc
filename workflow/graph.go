package workflow

import (
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/model/jobconfig"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/workflowstore"
)

// newFieldError has the type of Job.Validate's errors, so that it names the field.
func newFieldError(field, format string, args ...any) error {
	return &jobconfig.FieldError{Field: field, Err: fmt.Errorf(format, args...)}
}

// validateFields checks the workflow's fields that Job.Validate does not.
func (w Workflow) validateFields() error {
	var errs []error
	rejectStepField := func(field string, set bool) {
		if set {
			errs = append(errs, newFieldError(field, "a workflow has none; set it on a step"))
		}
	}
	rejectStepField("Handler", w.Handler != nil)
	rejectStepField("Shards", w.Shards > 1)
	rejectStepField("ItemParameters", len(w.ItemParameters) > 0)
	rejectStepField("Retry", w.Retry != shardjob.Retry{})
	rejectStepField("AtMostOnce", w.AtMostOnce)
	rejectStepField("MaxConcurrent", w.MaxConcurrent != 0)
	rejectStepField("Pool", w.Pool != "") // its driver would hold a permit that its steps wait for
	if w.Continuous {
		errs = append(errs, newFieldError("Continuous", "a workflow's run ends with its steps; use FixedDelay to repeat it"))
	}
	if w.Broadcast {
		errs = append(errs, newFieldError("Broadcast", "a workflow has one driver, and each of its steps runs once"))
	}
	if !slices.Contains([]Policy{"", Continue, End}, w.OnFailure) {
		errs = append(errs, newFieldError("OnFailure", "%q is unknown; use %q or %q", w.OnFailure, Continue, End))
	}
	if w.Output != "" && !slices.ContainsFunc(w.Steps, func(s Step) bool { return s.Name == w.Output }) {
		errs = append(errs, newFieldError("Output", "it has no step %q", w.Output))
	}
	return errors.Join(errs...)
}

// validateStepFields refuses the fields of job that have no meaning for a step.
func validateStepFields(job shardjob.Job) error {
	const scheduleReason = "a step runs when its workflow does; give the schedule to the workflow"
	var errs []error
	rejectField := func(field string, set bool, reason string) {
		if set {
			errs = append(errs, newFieldError(field, "%s", reason))
		}
	}
	rejectField("Cron", job.Cron != "", scheduleReason)
	rejectField("FixedDelay", job.FixedDelay != 0, scheduleReason)
	rejectField("Overlap", job.Overlap != "", scheduleReason)
	rejectField("MaxOverlap", job.MaxOverlap != 0, scheduleReason)
	rejectField("PauseAfterFailures", job.PauseAfterFailures != 0, "a paused step would block its workflow; set it on the workflow")
	rejectField("Continuous", job.Continuous, "a step must end, so that the next can start")
	rejectField("Broadcast", job.Broadcast, "a resumed step runs the items that failed, and a broadcast job's items change with its instances")
	return errors.Join(errs...)
}

func validateStepName(name string) error {
	if err := record.CheckName(name); err != nil {
		return newFieldError("Name", "the name %w", err)
	}
	if strings.Contains(name, ".") {
		return newFieldError("Name", "a step's name has no '.', which joins it to its workflow's")
	}
	return nil
}

const stepRenameReason = "a step cannot be renamed, since the stored runs of its workflow refer to it by name"

// validateFormerStepName accepts only the name that a remote step's job had before its workflow was renamed.
func validateFormerStepName(step shardjob.Job) error {
	if step.RenamedFrom != "" && !strings.HasSuffix(step.RenamedFrom, "."+step.Name) {
		return newFieldError("RenamedFrom", "%s; if the workflow is renamed, use %q", stepRenameReason, "<old workflow>."+step.Name)
	}
	return nil
}

func (s *Step) validate(workflow string) error {
	if s.RenamedFrom != "" {
		return newFieldError("RenamedFrom", "%s; to rename the workflow, set it there", stepRenameReason)
	}
	if err := errors.Join(validateStepName(s.Name), s.If.validate()); err != nil {
		return err
	}
	hasNoSettings := reflect.DeepEqual(s.Job, shardjob.Job{Name: s.Name, Description: s.Description})
	switch job := (workflowstore.Step{Name: s.Name, Workflow: s.Workflow}).Job(workflow); {
	case !slices.Contains([]When{"", OnSuccess, OnFailure, Always}, s.When):
		return newFieldError("When", "%q is unknown; use %q, %q or %q", s.When, OnSuccess, OnFailure, Always)
	case s.isLocal() && s.Handler == nil:
		return errors.New("it needs a Handler, or Remote if another service has that, or a Workflow to call")
	case s.isLocal():
	case s.ForEach != "":
		return newFieldError("ForEach", "it needs the step's Handler, so it excludes Remote and Workflow")
	case s.Remote && s.Workflow != "":
		return newFieldError("Remote", "a called workflow is found wherever it is registered; leave Remote out")
	case s.Remote && !hasNoSettings:
		return newFieldError("Remote", "its handler and settings come from the service that calls RegisterStep; set them there")
	case !hasNoSettings:
		return newFieldError("Workflow", "its handler and settings are those of workflow %q; set them there", s.Workflow)
	case s.Workflow == workflow:
		return newFieldError("Workflow", "it would call itself: %s -> %s", workflow, workflow)
	case record.CheckName(job) != nil:
		return fmt.Errorf("the name of its job, %q, %w", record.TruncateText(job, 50), record.CheckName(job))
	}
	return nil
}

// buildGraph returns the stored form of the graph, which has no steps after an error.
func (w Workflow) buildGraph() (*workflowstore.Graph, error) {
	graph := &workflowstore.Graph{Timeout: record.Duration(w.Timeout), Output: w.Output}
	if w.OnFailure == End {
		graph.OnFailure = workflowstore.FailureEnds
	}
	if n := len(w.Steps); n < 1 || n > workflowstore.MaxSteps {
		return graph, newFieldError("Steps", "it has %d, and must have from 1 to %d", n, workflowstore.MaxSteps)
	}
	var errs []error
	byName := make(map[string]*Step, len(w.Steps))
	for i, step := range w.Steps {
		if byName[step.Name] != nil {
			errs = append(errs, fmt.Errorf("step %q: Name: another step has it too", step.Name))
		}
		byName[step.Name] = &w.Steps[i]
	}
	for _, step := range w.Steps {
		for _, parent := range step.After {
			if byName[parent] == nil {
				errs = append(errs, fmt.Errorf("step %q: After: there is no step %q", step.Name, parent))
			}
		}
	}
	if len(errs) > 0 {
		return graph, errors.Join(errs...)
	}
	sorted, err := sortSteps(w.Steps, byName)
	graph.Steps = moveFinalizersLast(sorted)
	return graph, errors.Join(err, validateSources(graph))
}

// sortSteps returns a stable topological order of steps.
func sortSteps(steps []Step, byName map[string]*Step) (sorted []workflowstore.Step, err error) {
	var path []string
	finished := make(map[string]bool, len(steps)) // false while a step is on the path
	var visit func(name string)
	visit = func(name string) {
		done, seen := finished[name]
		if done || err != nil {
			return
		}
		if seen {
			cycle := slices.Concat(path[slices.Index(path, name):], []string{name})
			slices.Reverse(cycle)
			err = newFieldError("Steps", "they form a cycle: %s", strings.Join(cycle, " -> "))
			return
		}
		step := byName[name]
		finished[name], path = false, append(path, name)
		for _, parent := range step.After {
			visit(parent)
		}
		finished[name], path = true, path[:len(path)-1]
		stored := workflowstore.Step{Name: name, After: slices.Compact(slices.Sorted(slices.Values(step.After))), Workflow: step.Workflow, ForEach: step.ForEach}
		stored.If = workflowstore.Condition{Step: step.If.Step, Output: decodeText([]byte(step.If.Output))}
		if step.When != OnSuccess {
			stored.When = string(step.When)
		}
		sorted = append(sorted, stored)
	}
	for _, step := range steps {
		visit(step.Name)
	}
	if err != nil {
		return nil, err
	}
	return sorted, nil
}

// moveFinalizersLast makes each OnFailure or Always step without parents a child of the rest of the graph, and moves
// it and its descendants to the end.
func moveFinalizersLast(sorted []workflowstore.Step) []workflowstore.Step {
	var body, tail []workflowstore.Step
	var names []string
	isFinalizer := map[string]bool{}
	for _, step := range sorted {
		if step.When != "" && len(step.After) == 0 || slices.ContainsFunc(step.After, func(parent string) bool { return isFinalizer[parent] }) {
			isFinalizer[step.Name], tail = true, append(tail, step)
		} else {
			body, names = append(body, step), append(names, step.Name)
		}
	}
	for i := range tail {
		if len(tail[i].After) == 0 {
			tail[i].After = names
		}
	}
	return append(body, tail...)
}

// Package workflowstore has the stored form of workflows, and reads it. Package workflow, which alone writes it, shares
// it with the workflow methods of package admin.
package workflowstore

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"github.com/shardjob/shardjob/internal/model/record"
)

// Annotation marks a workflow's job; its value is a Graph. A step's job has record.AnnotationOwner.
const Annotation = record.AnnotationWorkflow

// IsWorkflow reports whether a job with active, which may be nil, is a workflow.
func IsWorkflow(active *record.Active) bool {
	return active != nil && active.Annotations[Annotation] != ""
}

// Limits of workflows.
const (
	MaxSteps = 5000      // steps in a graph
	MaxCall  = 250 << 10 // bytes of a Call as JSON
)

// Values of Step.When and Graph.OnFailure. The empty string is the default of each.
const (
	WhenFailure = "failure"
	WhenAlways  = "always"
	FailureEnds = "end"
)

// Reasons of a step that was skipped without a request.
const (
	ReasonNoFailure       = "no_failure"
	ReasonNotChosen       = "not_chosen"
	ReasonConditionNotMet = "condition_not_met"
	messageNotChosen      = "the run was started from another step"
)

// ReasonInvalidOutput is the reason of a step that failed because its output selects no branch.
const ReasonInvalidOutput = "invalid_output"

// Graph is a workflow's steps in topological order.
type Graph struct {
	record.Format
	Steps     []Step          `json:"steps"`
	OnFailure string          `json:"on_failure,omitzero"`
	Timeout   record.Duration `json:"timeout,omitzero"`
	Output    string          `json:"output,omitzero"` // the step whose output is the workflow's
}

// Step is a node of a Graph.
type Step struct {
	Name     string    `json:"name"`
	After    []string  `json:"after,omitempty"`
	When     string    `json:"when,omitzero"`
	Workflow string    `json:"workflow,omitzero"` // the workflow that it calls
	If       Condition `json:"if,omitzero"`
	ForEach  string    `json:"for_each,omitzero"` // the step whose output has its tasks

	Unknown record.UnknownMembers `json:",embed"`
}

// Condition is the output that an ancestor must have for a step to run.
type Condition struct {
	Step   string `json:"step"`
	Output string `json:"output"`
}

// Job returns the job that a workflow requests for the step.
func (s Step) Job(workflow string) string {
	if s.Workflow != "" {
		return s.Workflow
	}
	return workflow + "." + s.Name
}

// DecodeGraph returns the graph in a job's annotations, or nil if the job is not a workflow.
func DecodeGraph(annotations map[string]string) (*Graph, error) {
	text, has := annotations[Annotation]
	if !has {
		return nil, nil
	}
	graph, err := record.Decode[Graph]([]byte(text))
	if err == nil {
		err = graph.Check()
	}
	if err != nil {
		return nil, fmt.Errorf("cannot read its graph: %w", err)
	}
	return graph, nil
}

// Check returns an error if Steps has duplicates or is not in topological order.
func (g *Graph) Check() error {
	seen := make(map[string]bool, len(g.Steps))
	isUnseen := func(name string) bool { return name != "" && !seen[name] }
	for _, step := range g.Steps {
		if seen[step.Name] || slices.ContainsFunc(step.After, func(parent string) bool { return !seen[parent] }) ||
			isUnseen(step.If.Step) || isUnseen(step.ForEach) {
			return fmt.Errorf("step %q is a duplicate, or precedes one of its parents", record.TruncateText(step.Name, record.MaxName))
		}
		seen[step.Name] = true
	}
	return nil
}

// Ancestors returns the steps that the named step transitively depends on, in reverse topological order.
func (g *Graph) Ancestors(name string) (before []Step) {
	leads := map[string]bool{name: true}
	for _, step := range slices.Backward(g.Steps) {
		if !leads[step.Name] {
			continue
		}
		for _, parent := range step.After {
			leads[parent] = true
		}
		if step.Name != name {
			before = append(before, step)
		}
	}
	return before
}

// InitialStepRuns returns the initial states of a run that has only the named steps and their descendants.
func (g *Graph) InitialStepRuns(names []string) ([]StepRun, error) {
	chosen := make(map[string]bool, len(g.Steps))
	for _, name := range names {
		if chosen[name] = true; !slices.ContainsFunc(g.Steps, func(s Step) bool { return s.Name == name }) {
			return nil, fmt.Errorf("it has no step %q to start from", record.TruncateText(name, record.MaxName))
		}
	}
	steps := make([]StepRun, len(g.Steps))
	for i, step := range g.Steps {
		if len(names) == 0 || chosen[step.Name] || slices.ContainsFunc(step.After, func(parent string) bool { return chosen[parent] }) {
			chosen[step.Name] = true
			// A step in names overrides its own condition.
			if source := step.If.Step; source != "" && !chosen[source] && !slices.Contains(names, step.Name) {
				return nil, fmt.Errorf("the condition of step %q needs the output of step %q, which would not run; also start from one of the two", step.Name, source)
			}
			if step.ForEach != "" && !chosen[step.ForEach] {
				return nil, fmt.Errorf("step %q takes its tasks from the output of step %q, which would not run; start from that step", step.Name, step.ForEach)
			}
		} else {
			steps[i] = StepRun{State: record.Skipped, Reason: ReasonNotChosen, Message: messageNotChosen}
		}
	}
	return steps, nil
}

// Call is the parameter of a request for a step or a workflow.
type Call struct {
	record.Envelope
	From      []string          `json:"from,omitempty"` // the steps that a workflow starts from
	Parents   map[string]Parent `json:"parents,omitempty"`
	Ancestors *AncestorRef      `json:"earlier,omitempty"`
	// Zone is the time zone of the outermost caller that sets one. Empty: the requested job's own.
	Zone string `json:"zone,omitzero"`
	// Failed is an upstream step that failed, and Message its error.
	Failed  string `json:"failed,omitzero"`
	Message string `json:"message,omitzero"`
	// Origin is set in a trigger with which a resume repeats a step that it cannot rerun. A handler that stores
	// progress for each request continues that of Origin, or refuses.
	Origin StepOrigin `json:"origin,omitzero"`
}

// StepOrigin is the request with which a step began the work on its current input.
type StepOrigin struct {
	Request string `json:"request"`
	Count   int    `json:"count"`
}

// Parent is the result that a step passes to its children.
type Parent struct {
	State   record.State         `json:"state"`
	Outputs map[int]record.Bytes `json:"outputs,omitempty"`
}

// AncestorRef locates the stored ancestors of a Call's parents. Copying their outputs into each Call would make a
// chain's size quadratic in its length.
type AncestorRef struct {
	Workflow string `json:"workflow"`
	RunID
	Origin string `json:"origin,omitzero"` // as in Head
	Step   string `json:"step"`
	// Outputs is set if any of those steps has one.
	Outputs bool `json:"outputs,omitzero"`
}

// ParseCall parses a request's parameter. Any other text becomes the Parameter of an empty Call.
func ParseCall(parameter string) Call { return record.ParseEnvelope[Call](parameter) }

// CheckParameter returns an error if a workflow cannot pass parameter to its steps.
func CheckParameter(parameter string) error {
	if size := len(record.Encode(&Call{Parameter: parameter})); size > MaxCall {
		return fmt.Errorf("it has %d bytes as JSON, and the limit for a workflow is %d", size, MaxCall)
	}
	return nil
}

// RunID identifies a run of a workflow.
type RunID struct {
	Fire    record.Time `json:"fire"`
	Request string      `json:"request,omitzero"`
}

// Head is the head of a workflow run: the fields that listing and trimming need.
type Head struct {
	record.Format
	RunID
	Rev int64 `json:"-"` // of its key's last change

	Epoch      int64 `json:"epoch"`
	RequestRev int64 `json:"request_rev,omitzero"` // distinguishes the request from an older one with the same id
	// StepSeed replaces RequestRev in the steps' ids, so that they are the same after a restore. A driver of 4ef06df
	// ignores it, so it is set only where none can run.
	StepSeed int64  `json:"step_seed,omitzero"`
	Origin   string `json:"origin,omitzero"` // the original request of the fire
	// FormerJob is the workflow's name when the run started, if it was renamed since.
	FormerJob string `json:"former_job,omitzero"`

	// State is Pending until the steps' first states are stored, and then Running.
	State   record.State `json:"state"`
	Message string       `json:"message,omitzero"`
	Started record.Time  `json:"started"`
	Ended   record.Time  `json:"ended,omitzero"`
	Bytes   int          `json:"bytes,omitzero"` // of its plan and steps, once it has ended
}

// StepRequest returns the id under which the run requests a step. It is the same for every driver.
func (f *Head) StepRequest(workflow, step string) string {
	return record.DeriveChildRequestID(fmt.Sprintf("%s/%d/%d/%s/%d/%s", cmp.Or(f.FormerJob, workflow), f.Epoch, f.Fire, f.Request, cmp.Or(f.StepSeed, f.RequestRev), step))
}

// Plan is the immutable input of a workflow run.
type Plan struct {
	record.Format
	Graph   Graph  `json:"graph"`
	Call    Call   `json:"call"`
	Resumes *RunID `json:"resumes,omitempty"`
	// Trace is the span of the run's first driver. It is the parent of every step, which keeps a run in one trace
	// through a failover.
	Trace record.TraceContext `json:"trace,omitzero"`
}

// StepRun is one step in one run. Its zero value is a step that is not known to be requested.
type StepRun struct {
	record.Format
	State   record.State `json:"state,omitzero"`
	Reason  string       `json:"reason,omitzero"`
	Message string       `json:"message,omitzero"`
	Cause   string       `json:"cause,omitzero"` // the step whose failure interrupted or stopped it
	Kept    bool         `json:"kept,omitzero"`  // its result is from the run that this one resumes

	Request string `json:"request,omitzero"`
	// First is the trigger whose items a resumed step runs again where they did not succeed.
	First   string               `json:"first,omitzero"`
	Started record.Time          `json:"started,omitzero"`
	Ended   record.Time          `json:"ended,omitzero"`
	Outputs map[int]record.Bytes `json:"outputs,omitempty"`
	// Origin is the first of the triggers that First repeats, or First itself.
	Origin StepOrigin `json:"origin,omitzero"`
	// TasksDigest identifies the array that First was given, in a resumed step with ForEach.
	TasksDigest string `json:"tasks_digest,omitzero"`
}

// HasEnded reports whether the step is in a terminal state.
func (s *StepRun) HasEnded() bool { return s.State != "" && s.State.Final() }

// Passed reports whether the step succeeded or was skipped.
func (s *StepRun) Passed() bool { return s.State == record.Succeeded || s.State == record.Skipped }

// ApplyRequest updates the step from its request and outcome, which is nil while the request is open.
func (s *StepRun) ApplyRequest(request *record.Request, outcome *record.Outcome) {
	s.State, s.Request, s.Started, s.Cause = record.Running, request.ID, request.Created, ""
	if request.Kind != record.KindRerun {
		s.First, s.Outputs = request.ID, nil
		s.Origin = cmp.Or(ParseCall(request.Parameter).Origin, StepOrigin{Request: request.ID, Count: request.Count})
	}
	if outcome == nil {
		return
	}
	s.State, s.Message, s.Ended = outcome.State, outcome.Message, outcome.Ended
	if s.State == record.Skipped && (outcome.StateCounts[record.Succeeded] > 0 || request.Total() < request.Count) {
		s.State, s.Message = record.Succeeded, ""
	}
	outputs := make(map[int]record.Bytes, len(outcome.Outputs))
	for item, output := range s.Outputs {
		if !request.Covers(item) {
			outputs[item] = output
		}
	}
	maps.Copy(outputs, outcome.Outputs)
	s.Outputs = outputs
}

// TrimWatermark records how far a workflow's runs have been trimmed.
type TrimWatermark struct {
	record.Format
	Fire record.Time `json:"fire"` // the newest trimmed fire
}

// FormatNoInstanceReason returns the wait reason of a step whose job no instance has.
func FormatNoInstanceReason(job string) string {
	return fmt.Sprintf("an instance that has the job %q", job)
}

package workflow

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/workflowstore"
)

// runStateMachine derives the next steps of one workflow run from the ended ones. It has no I/O and no clock, and
// its total work is linear in the size of the graph.
type runStateMachine struct {
	*workflowstore.Run
	nodes          []stepNode
	remainingCount int // steps that have not ended
	// firstFailed is the step that failed first. A non-empty haltReason prevents all further starts.
	firstFailed *stepNode
	haltReason  string

	// The driver consumes these.
	stepsToStart, stepsToStop []int
	unsavedSteps              map[int]struct{}
}

type stepNode struct {
	workflowstore.Step
	index   int
	run     *workflowstore.StepRun
	parents []*stepNode
	// The steps that If and ForEach name, or nil. In a resume, they can end after the parents.
	conditionSource, taskSource *stepNode
	dependents                  []*stepNode         // the steps that have this one as a parent or a source
	testedValues                map[string]struct{} // the outputs that conditions compare this step's with

	openInputCount       int  // parents and sources that have not ended
	isFailureHandler     bool // runs only after a failure
	launched             bool // handed to the driver, which reports its end
	stopping             bool
	upstreamOutputsCache *bool // cache of hasUpstreamOutputs
}

func buildNodes(flow *workflowstore.Run) []stepNode {
	nodes := make([]stepNode, len(flow.Steps))
	byName := make(map[string]*stepNode, len(nodes))
	for i, step := range flow.Plan.Graph.Steps {
		n := &nodes[i]
		*n, byName[step.Name] = stepNode{Step: step, index: i, run: &flow.Steps[i]}, n
		for _, name := range step.After {
			n.parents = append(n.parents, byName[name])
		}
		n.conditionSource, n.taskSource = byName[step.If.Step], byName[step.ForEach]
		for _, input := range n.listInputs() {
			if input.dependents = append(input.dependents, n); !input.run.HasEnded() {
				n.openInputCount++
			}
		}
		if source := n.conditionSource; source != nil {
			if source.testedValues == nil {
				source.testedValues = map[string]struct{}{}
			}
			source.testedValues[step.If.Output] = struct{}{}
		}
		n.isFailureHandler = n.When == workflowstore.WhenFailure || n.When == "" && n.allParents(func(p *stepNode) bool { return p.isFailureHandler })
	}
	return nodes
}

// listInputs returns n's parents, followed by its sources. A source can occur twice.
func (n *stepNode) listInputs() []*stepNode {
	inputs := slices.Clip(n.parents)
	for _, source := range []*stepNode{n.conditionSource, n.taskSource} {
		if source != nil {
			inputs = append(inputs, source)
		}
	}
	return inputs
}

// allParents reports whether n has parents and each satisfies predicate.
func (n *stepNode) allParents(predicate func(*stepNode) bool) bool {
	return len(n.parents) > 0 && !slices.ContainsFunc(n.parents, func(p *stepNode) bool { return !predicate(p) })
}

// newRunStateMachine continues flow from its stored state. With a haltReason, it starts no new step.
func newRunStateMachine(flow *workflowstore.Run, haltReason string) *runStateMachine {
	b := &runStateMachine{Run: flow, nodes: buildNodes(flow), unsavedSteps: map[int]struct{}{}}
	var ready []*stepNode
	for i := range b.nodes {
		switch n := &b.nodes[i]; {
		case n.run.HasEnded():
			if n.failOnInvalidOutput() { // the state was rebuilt from the step's outcome
				b.unsavedSteps[i] = struct{}{}
			}
			if n.hasOwnFailure() && (b.firstFailed == nil || n.run.Ended < b.firstFailed.run.Ended) {
				b.firstFailed = n
			}
			continue
		case n.run.State == record.Running:
			b.launchStep(n)
		case n.openInputCount == 0:
			ready = append(ready, n)
		}
		b.remainingCount++
	}
	if haltReason != "" && b.remainingCount > 0 {
		b.haltRun(haltReason)
	} else if b.firstFailed != nil {
		ready = b.applyFailurePolicy(ready)
	}
	b.evaluateReadySteps(ready)
	return b
}

func (n *stepNode) hasOwnFailure() bool { return !n.run.Passed() && n.run.Cause == "" }

func (b *runStateMachine) launchStep(n *stepNode) {
	n.launched, b.stepsToStart = true, append(b.stepsToStart, n.index)
}

// handleRequested records that step i was requested.
func (b *runStateMachine) handleRequested(i int, run workflowstore.StepRun) {
	b.Steps[i], b.unsavedSteps[i] = run, struct{}{}
}

// handleEnded records the end of the launched step i. An empty run.State means that it was never requested.
func (b *runStateMachine) handleEnded(i int, run workflowstore.StepRun) {
	n := &b.nodes[i]
	if n.stopping && (run.State == "" || run.State == record.Stopped) {
		run.State = cmp.Or(run.State, record.Interrupted)
		run.Cause, run.Message = b.getCancellationCause()
	}
	*n.run = run
	n.failOnInvalidOutput()
	ready := b.markEnded(n, nil)
	if b.firstFailed == nil && b.haltReason == "" && n.hasOwnFailure() {
		b.firstFailed = n
		ready = b.applyFailurePolicy(ready)
	}
	b.evaluateReadySteps(ready)
}

// markEnded counts n as ended, and appends to ready each dependent whose inputs have now all ended.
func (b *runStateMachine) markEnded(n *stepNode, ready []*stepNode) []*stepNode {
	b.remainingCount--
	b.unsavedSteps[n.index] = struct{}{}
	for _, dependent := range n.dependents {
		if dependent.openInputCount--; dependent.openInputCount == 0 {
			ready = append(ready, dependent)
		}
	}
	return ready
}

// hasUpstreamOutputs reports whether an ancestor of n has an output, or may have one in a calling workflow.
func (b *runStateMachine) hasUpstreamOutputs(n *stepNode) bool {
	if n.upstreamOutputsCache == nil {
		n.upstreamOutputsCache = new(len(n.parents) == 0 && len(b.Plan.Call.Parents) > 0 ||
			slices.ContainsFunc(n.parents, func(p *stepNode) bool { return !p.run.HasEnded() || len(p.run.Outputs) > 0 || b.hasUpstreamOutputs(p) }))
	}
	return *n.upstreamOutputsCache
}

func (b *runStateMachine) evaluateReadySteps(ready []*stepNode) {
	for ; len(ready) > 0; ready = ready[1:] {
		n := ready[0]
		if n.launched || n.run.HasEnded() {
			continue
		}
		if b.endUnlessRunnable(n); n.run.HasEnded() {
			ready = b.markEnded(n, ready)
		} else {
			n.discardStaleProgress()
			b.launchStep(n)
		}
	}
}

// endUnlessRunnable skips or interrupts n, whose inputs have ended, if it must not run.
func (b *runStateMachine) endUnlessRunnable(n *stepNode) {
	skip := func(reason, message string) {
		*n.run = workflowstore.StepRun{State: record.Skipped, Reason: reason, Message: message}
	}
	interrupt := func(cause string) {
		n.run.State, n.run.Cause, n.run.Message = record.Interrupted, cause, formatUpstreamFailure(cause)
	}
	const noFailureMessage = "it runs only after a failure"
	failure, sourceFailure := findFailure(n.parents), findFailure(n.listInputs()[len(n.parents):])
	isStart := slices.Contains(b.Plan.Call.From, n.Name)
	switch {
	case n.When == "" && failure != "":
		interrupt(failure)
	case n.When == workflowstore.WhenFailure && failure == "" && !isStart:
		skip(workflowstore.ReasonNoFailure, noFailureMessage)
	case n.When == "" && !isStart && n.allParents((*stepNode).isUnneeded):
		if i := slices.IndexFunc(n.parents, func(p *stepNode) bool { return p.run.Reason == workflowstore.ReasonConditionNotMet }); i >= 0 {
			skip(workflowstore.ReasonConditionNotMet, n.parents[i].run.Message)
		} else {
			skip(workflowstore.ReasonNoFailure, noFailureMessage)
		}
	case sourceFailure != "":
		interrupt(sourceFailure)
	default:
		if message := n.describeUnmetCondition(); message != "" {
			skip(workflowstore.ReasonConditionNotMet, message)
		}
	}
}

// findFailure returns the step that kept one of nodes from passing, or "".
func findFailure(nodes []*stepNode) string {
	for _, n := range nodes {
		if !n.run.Passed() {
			return cmp.Or(n.run.Cause, n.Name)
		}
	}
	return ""
}

func formatUpstreamFailure(step string) string { return fmt.Sprintf("step %q did not succeed", step) }

// applyFailurePolicy applies Graph.OnFailure after the first failure.
func (b *runStateMachine) applyFailurePolicy(ready []*stepNode) []*stepNode {
	if b.Plan.Graph.OnFailure != workflowstore.FailureEnds {
		return ready
	}
	return b.cancelSteps(ready, func(n *stepNode) bool { return n.When == "" && !n.isFailureHandler })
}

// haltRun stops every step.
func (b *runStateMachine) haltRun(reason string) {
	if b.haltReason == "" {
		b.haltReason = reason
		b.cancelSteps(nil, func(*stepNode) bool { return true })
	}
}

// cancelSteps interrupts each selected step that is not launched, and queues the launched ones for stopping.
func (b *runStateMachine) cancelSteps(ready []*stepNode, isSelected func(*stepNode) bool) []*stepNode {
	for i := range b.nodes {
		switch n := &b.nodes[i]; {
		case n.run.HasEnded() || n.stopping || !isSelected(n):
		case n.launched:
			n.stopping, b.stepsToStop = true, append(b.stepsToStop, i)
		default:
			n.run.State = record.Interrupted
			n.run.Cause, n.run.Message = b.getCancellationCause()
			ready = b.markEnded(n, ready)
		}
	}
	return ready
}

func (b *runStateMachine) getCancellationCause() (cause, message string) {
	if b.haltReason != "" {
		return "", b.haltReason
	}
	return b.firstFailed.Name, formatUpstreamFailure(b.firstFailed.Name)
}

// describeFailure returns the message of a failed run, or "".
func (b *runStateMachine) describeFailure() string {
	if b.firstFailed == nil {
		return ""
	}
	verbs := map[record.State]string{record.TimedOut: "timed out", record.Stopped: "was stopped", record.Interrupted: "was interrupted"}
	text := fmt.Sprintf("step %q %s: %s", b.firstFailed.Name, cmp.Or(verbs[b.firstFailed.run.State], "failed"), b.firstFailed.run.Message)
	return record.TruncateText(strings.TrimSuffix(text, ": "), record.MaxMessage)
}

// buildCall returns the parameter of step i's request.
func (b *runStateMachine) buildCall(i int) *workflowstore.Call {
	n, runCall := &b.nodes[i], &b.Plan.Call
	call := &workflowstore.Call{Callers: slices.Concat(runCall.Callers, []string{b.Job}), Parameter: runCall.Parameter, Zone: runCall.Zone, AllowsOverlap: runCall.AllowsOverlap}
	call.Origin = n.run.Origin
	if len(n.parents) == 0 {
		call.Parents, call.Ancestors, call.Failed, call.Message = runCall.Parents, runCall.Ancestors, runCall.Failed, runCall.Message
		return call
	}
	call.Ancestors = &workflowstore.AncestorRef{Workflow: b.Job, RunID: b.Head.RunID, Origin: b.Head.Origin, Step: n.Name, Outputs: slices.ContainsFunc(n.parents, b.hasUpstreamOutputs)}
	call.Parents = make(map[string]workflowstore.Parent, len(n.parents))
	for _, parent := range n.parents {
		call.Parents[parent.Name] = getStepResult(parent.run)
	}
	if call.Failed = findFailure(n.parents); call.Failed != "" {
		call.Message = b.findStepRun(call.Failed).Message
	}
	return call
}

func getStepResult(run *workflowstore.StepRun) workflowstore.Parent {
	if run.Request == "" { // any outputs belong to the run that this one resumes
		return workflowstore.Parent{State: run.State}
	}
	return workflowstore.Parent{State: run.State, Outputs: run.Outputs}
}

func (b *runStateMachine) findStepRun(name string) workflowstore.StepRun {
	if i := slices.IndexFunc(b.nodes, func(n stepNode) bool { return n.Name == name }); i >= 0 {
		return b.Steps[i]
	}
	return workflowstore.StepRun{}
}

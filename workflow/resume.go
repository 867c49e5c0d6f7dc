package workflow

import (
	"slices"

	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/workflowstore"
)

// getResumedSteps returns the initial step states of a run that resumes previous. Passed steps are kept, but
// OnFailure and Always steps and untaken branches are evaluated again if an ancestor runs again. adopted[i] is true if
// an operator has rerun step i since.
func getResumedSteps(previous *workflowstore.Run, adopted []bool) []workflowstore.StepRun {
	steps := make([]workflowstore.StepRun, len(previous.Steps))
	// hasSwitched is set for a step whose condition has the opposite result after an adopted rerun, and for its descendants.
	hasSwitched := make([]bool, len(steps))
	isChanged := func(n *stepNode) bool { return !steps[n.index].Kept || adopted[n.index] }
	nodes := buildNodes(previous)
	for i := range nodes {
		n := &nodes[i]
		n.failOnInvalidOutput()
		isUntaken := n.run.Reason == workflowstore.ReasonConditionNotMet
		hasSwitched[i] = slices.ContainsFunc(n.parents, func(p *stepNode) bool { return hasSwitched[p.index] })
		if source := n.conditionSource; source != nil && adopted[source.index] && source.run.Passed() && n.run.Passed() {
			hasSwitched[i] = hasSwitched[i] || n.didConditionSwitch()
		}
		sameInput := !slices.ContainsFunc(n.parents, isChanged)
		switch {
		case hasSwitched[i], n.run.Reason == workflowstore.ReasonInvalidOutput:
		case isUntaken && (!sameInput || n.conditionSource != nil && isChanged(n.conditionSource)):
		case n.run.Passed() && (sameInput || n.When == "" && !n.isFailureHandler):
			steps[i] = *n.run
			steps[i].Kept = true
		case sameInput, n.hasSameOtherParents(isChanged):
			steps[i] = workflowstore.StepRun{First: n.run.First, Origin: n.run.Origin, Outputs: n.run.Outputs, TasksDigest: n.run.TasksDigest}
		}
	}
	return steps
}

// didConditionSwitch reports whether the passed step n ran although its condition no longer holds, or was skipped for
// its condition and would run now.
func (n *stepNode) didConditionSwitch() bool {
	if n.describeUnmetCondition() != "" {
		return !n.isUnneeded()
	}
	return n.run.Reason == workflowstore.ReasonConditionNotMet && (n.When != "" || !n.allParents((*stepNode).isUnneeded))
}

// recordTaskDigests sets TasksDigest in each ForEach step that flow has requested. It must be called before an
// operator's reruns change the outputs of flow.
func recordTaskDigests(flow *workflowstore.Run) {
	for _, n := range buildNodes(flow) {
		if n.taskSource != nil && n.run.Request != "" && !n.run.Kept {
			n.run.TasksDigest = n.computeTasksDigest()
		}
	}
}

func (n *stepNode) computeTasksDigest() string {
	return record.Digest(record.Encode(&workflowstore.StepRun{Outputs: n.taskSource.run.Outputs}))
}

// discardStaleProgress makes a resumed ForEach step start again if its source has another output.
func (n *stepNode) discardStaleProgress() {
	if n.taskSource != nil && n.run.TasksDigest != n.computeTasksDigest() {
		*n.run = workflowstore.StepRun{}
	}
}

// hasSameOtherParents reports whether n is a ForEach step that has not passed, and has no changed parent but its
// source. Its TasksDigest decides whether the source's output has changed.
func (n *stepNode) hasSameOtherParents(isChanged func(*stepNode) bool) bool {
	return n.taskSource != nil && !n.run.Passed() && n.allParents(func(p *stepNode) bool { return p == n.taskSource || !isChanged(p) })
}

package jobfile

import (
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/task"
	"github.com/shardjob/shardjob/task/httptask"
	"github.com/shardjob/shardjob/task/shell"
	"github.com/shardjob/shardjob/task/sqltask"
	"github.com/shardjob/shardjob/workflow"
)

var (
	// stepFactPattern matches the facts that withWorkflowInput adds to every step. Its group is the name of the output
	// fact of item 0.
	stepFactPattern = regexp.MustCompile(`^(?:workflow|failed_step|failed_error|(?:item_[1-9]\d*_)?(output_[a-z\d_]+))$`)
	elementFacts    = []string{"task", "task_index"}
	timerFacts      = []string{"timer_id", payloadFact}
	// dateVariablePattern matches a script's use of a date without a default, which would expand to "" if undefined.
	dateVariablePattern = regexp.MustCompile(`\$(?:SHARDJOB_(DATE_[A-Z\d_]+)|\{SHARDJOB_(DATE_[A-Z\d_]+)\})`)
)

// factScope describes which facts a task has in addition to those of every run.
type factScope struct {
	dates map[string]shardjob.Date
	// step is nil unless the task is a step's.
	step                *stepIndex
	isQueue, hasElement bool
}

// visitFactReferences calls yield with the path and the name of each fact that a task names.
func visitFactReferences(path string, spec taskSpec, yield func(path, name string)) {
	visitArgs := func(path string, args []string) {
		for i, name := range args {
			yield(indexPath(path+".args", i), name)
		}
	}
	path = joinPath(path, spec.Type)
	switch config := spec.Task.(type) {
	case *shell.Config:
		for _, match := range dateVariablePattern.FindAllStringSubmatch(config.Script, -1) {
			yield(path+".script", strings.ToLower(match[1]+match[2]))
		}
	case *httptask.Config:
		yield(path+".body_from", config.BodyFrom)
	case *sqltask.Config:
		visitArgs(path, config.Args)
		for i, statement := range config.Transaction {
			visitArgs(indexPath(path+".transaction", i), statement.Args)
		}
	}
}

// checkFactReferences reports each name of a fact that no run of the task at path can have.
func (b *builder) checkFactReferences(path string, spec taskSpec, scope factScope) {
	var outputs map[string]bool
	visitFactReferences(path, spec, func(path, name string) {
		date, isDate := strings.CutPrefix(name, task.DatePrefix)
		_, isDefined := scope.dates[date]
		switch match := stepFactPattern.FindStringSubmatch(name); {
		case isDate && !isDefined:
			b.addError(path, "the date %q is not defined (add it, as in dates: {%[1]s: yesterday})%s", date, b.suggestName(date, maps.Keys(scope.dates)))
		case slices.Contains(timerFacts, name) && !scope.isQueue:
			b.addError(path, "only the task of a timer queue has %s", name)
		case slices.Contains(elementFacts, name) && !scope.hasElement:
			b.addError(path, "only the task of a step with for_each has %s", name)
		case match != nil && scope.step == nil:
			b.addError(path, "only a workflow's step has %s", name)
		case match != nil && match[1] != "" && !b.containsInvalid[indexPath("workflows", scope.step.workflow)]:
			if outputs == nil {
				outputs = b.graph.collectAncestorOutputs(*scope.step)
			}
			if fact := match[1]; !outputs[fact] {
				b.addError(path, "no step before this one sets %s (add the step to after or, if a workflow of another file has it, to inputs)%s",
					fact, b.suggestName(fact, maps.Keys(outputs)))
			}
		}
	})
}

// stepIndex is the position of a step in the file.
type stepIndex struct{ workflow, step int }

func (i stepIndex) formatPath() string {
	return indexPath(indexPath("workflows", i.workflow)+".steps", i.step)
}

// stepGraph indexes the steps of a file, and the calls between its workflows.
type stepGraph struct {
	workflows []workflowSpec
	steps     map[[2]string]stepIndex // by workflow name and step name
	callers   map[string][]stepIndex
}

func newStepGraph(workflows []workflowSpec) stepGraph {
	g := stepGraph{workflows, map[[2]string]stepIndex{}, map[string][]stepIndex{}}
	for i, w := range workflows {
		for j, step := range w.Steps {
			if g.steps[[2]string{w.Name, step.Name}] = (stepIndex{i, j}); step.Workflow != "" {
				g.callers[step.Workflow] = append(g.callers[step.Workflow], stepIndex{i, j})
			}
		}
	}
	return g
}

func isFinalizerStep(step stepSpec) bool {
	return len(step.After) == 0 && slices.Contains([]workflow.When{workflow.OnFailure, workflow.Always}, workflow.When(step.When))
}

func (g stepGraph) listParents(child stepIndex) (parents []stepIndex) {
	w := &g.workflows[child.workflow]
	if isFinalizerStep(w.Steps[child.step]) {
		for j := range w.Steps {
			if !isFinalizerStep(w.Steps[j]) {
				parents = append(parents, stepIndex{child.workflow, j})
			}
		}
	}
	for _, name := range w.Steps[child.step].After {
		if parent, known := g.steps[[2]string{w.Name, name}]; known {
			parents = append(parents, parent)
		}
	}
	return parents
}

// collectAncestorOutputs returns the output facts that are available to the step at start.
func (g stepGraph) collectAncestorOutputs(start stepIndex) map[string]bool {
	outputs, seen, visitedWorkflows := map[string]bool{}, map[stepIndex]bool{}, map[int]bool{}
	for queue := []stepIndex{start}; len(queue) > 0; queue = queue[1:] {
		current := queue[0]
		if seen[current] {
			continue
		}
		seen[current] = true
		w := &g.workflows[current.workflow]
		for _, parent := range g.listParents(current) {
			outputs[formatOutputFact(w.Steps[parent.step].Name, 0)], queue = true, append(queue, parent)
		}
		if !visitedWorkflows[current.workflow] {
			visitedWorkflows[current.workflow], queue = true, append(queue, g.callers[w.Name]...)
			for _, name := range w.Inputs {
				outputs[formatOutputFact(name, 0)] = true
			}
		}
	}
	return outputs
}

package jobfile

import (
	"fmt"
	"slices"
	"strings"

	"github.com/shardjob/shardjob/task/container"
	"github.com/shardjob/shardjob/task/httptask"
	"github.com/shardjob/shardjob/task/shell"
	"github.com/shardjob/shardjob/task/sqltask"
	"github.com/shardjob/shardjob/workflow"
)

// addImpliedParents sets the parents of each step that has none to its sources: the steps that its if and for_each name.
// It changes no other step, because a further parent would turn a step of a branch into a join.
func addImpliedParents(workflows []workflowSpec) {
	for _, w := range workflows {
		names := map[string]bool{}
		for _, step := range w.Steps {
			names[step.Name] = step.Name != ""
		}
		for i, step := range w.Steps {
			if len(step.After) > 0 || isFinalizerStep(step) {
				continue
			}
			sources := []string{step.ForEach}
			if step.If != nil {
				sources = append(sources, step.If.Step)
			}
			w.Steps[i].After = slices.DeleteFunc(sources, func(name string) bool { return !names[name] || name == step.Name })
		}
	}
}

// setSources sets the step's If and ForEach, where they are valid. isKnown reports a name that is no step's.
func (b *builder) setSources(index stepIndex, step *workflow.Step, isKnown func(path, name string) bool) {
	w, path := &b.graph.workflows[index.workflow], index.formatPath()
	spec := &w.Steps[index.step]
	isValidSource := func(path, name string) bool {
		if !isKnown(path, name) {
			return false
		}
		if name == step.Name {
			b.addError(path, "a step cannot use its own output; name an earlier step")
			return false
		}
		if source, exists := b.graph.steps[[2]string{w.Name, name}]; exists {
			if sourceSpec := &b.graph.workflows[source.workflow].Steps[source.step]; sourceSpec.ForEach == "" {
				b.checkSetsOutput(path, fmt.Sprintf("step %q", name), sourceSpec.Task)
			}
		}
		return true
	}
	if spec.ForEach != "" && isValidSource(path+".for_each", spec.ForEach) && spec.Task.Task != nil {
		step.ForEach = spec.ForEach
		b.checkNeedsNoCheckpoint(path, "an element of for_each", spec.Task)
	}
	if spec.If == nil || b.containsInvalid[path+".if"] {
		return
	}
	if strings.TrimSpace(spec.If.Output) == "" {
		b.addError(path+".if.output", "the value is empty; write the output for which the step runs, and put null in quotes")
	} else if isValidSource(path+".if.step", spec.If.Step) {
		step.If = workflow.Condition(*spec.If)
	}
}

// checkSetsOutput reports an error at path if the task of owner never sets an output.
func (b *builder) checkSetsOutput(path, owner string, spec taskSpec) {
	switch config := spec.Task.(type) {
	case *sqltask.Config:
		b.addError(path, "%s has an sql task, which sets no output; use shell, exec or http there", owner)
	case *container.Config:
		b.addError(path, "%s has a container task, which sets no output; use shell, exec or http there", owner)
	case *httptask.Config:
		if !config.Output {
			b.addError(path, `%s sets no output; add "output: true" to its http task`, owner)
		}
	}
}

// checkNeedsNoCheckpoint reports a setting for checkpoints in the task at path, which runs for owner.
func (b *builder) checkNeedsNoCheckpoint(path, owner string, spec taskSpec) {
	if config, isShell := spec.Task.(*shell.Config); isShell && config.OnCountChange != "" {
		b.addError(joinPath(path, spec.Type)+".on_count_change", "%s has no checkpoint; remove the key", owner)
	}
}

// listArraySteps returns the parents of child whose output is the input or the result of a for_each.
func (g stepGraph) listArraySteps(child stepIndex) (names []string) {
	for _, parent := range g.listParents(child) {
		if step := &g.workflows[parent.workflow].Steps[parent.step]; step.ForEach != "" || step.Name == g.workflows[child.workflow].Steps[child.step].ForEach {
			names = append(names, step.Name)
		}
	}
	return names
}

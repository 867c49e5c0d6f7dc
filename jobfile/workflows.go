package jobfile

import (
	"iter"
	"maps"
	"reflect"
	"slices"
	"strings"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/task"
	"github.com/shardjob/shardjob/workflow"
)

func (b *builder) addWorkflow(workflowIndex int, spec workflowSpec) {
	path, errorCount := indexPath("workflows", workflowIndex), len(b.errors)
	w := workflow.Workflow{Job: b.newJob(path, spec.commonSpec, nil), OnFailure: workflow.Policy(spec.OnFailure), Output: spec.Output}
	w.RenamedFrom = spec.RenamedFrom
	b.reservePreviousName(path, w.Job)
	b.setSchedule(path, &w.Job, spec.scheduleSpec)
	b.checkJob(path, w.Job)
	steps, byFact := map[string]string{}, map[string]string{}
	for i, step := range spec.Steps {
		if step.Name == "" {
			continue
		}
		stepPath, fact := indexPath(path+".steps", i), formatOutputFact(step.Name, 0)
		if other := byFact[fact]; other != "" && other != step.Name {
			b.addError(stepPath, "its output variable collides with that of step %q; rename one of them", other)
		}
		steps[step.Name], byFact[fact] = stepPath, step.Name
	}
	// Validate the graph without the steps' settings, so that each error is reported once.
	graph := workflow.Workflow{Name: "w", Output: w.Output}
	for i, stepSpec := range spec.Steps {
		stepPath := indexPath(path+".steps", i)
		step := b.buildStep(stepIndex{workflowIndex, i}, &w, stepSpec)
		isKnown := func(path, name string) bool {
			if steps[name] == "" {
				b.addError(path, "there is no step %.60q%s", name, b.suggestName(name, maps.Keys(steps)))
			}
			return steps[name] != ""
		}
		for j, name := range stepSpec.After {
			if isKnown(indexPath(stepPath+".after", j), name) {
				step.After = append(step.After, name)
			}
		}
		b.setSources(stepIndex{workflowIndex, i}, &step, isKnown)
		w.Steps = append(w.Steps, step)
		if step.Name != "" && !b.invalid[stepPath+".name"] {
			graph.Steps = append(graph.Steps, workflow.Step{
				Name: step.Name, Handler: noopHandler, After: step.After, When: step.When, If: step.If, ForEach: step.ForEach,
			})
		}
	}
	if len(graph.Steps) > 0 || len(spec.Steps) == 0 {
		b.reportValidationErrors(path, graph.Validate(), steps)
	}
	if len(b.errors) == errorCount && !b.containsInvalid[path] {
		b.reportValidationErrors(path, w.Validate(), steps)
		b.encodedGraphs[w.Name] = encodeGraph(w)
	}
	b.file.workflows = append(b.file.workflows, w)
	b.file.Entries = append(b.file.Entries, Entry{Job: w.Job, Type: "workflow", StartOn: b.buildStartOn(path, spec.scheduleSpec), rule: b.buildRule(path, spec.commonSpec)})
}

func (b *builder) buildStep(index stepIndex, w *workflow.Workflow, spec stepSpec) workflow.Step {
	path := index.formatPath()
	step := workflow.Step{Name: spec.Name, Description: spec.Description, When: workflow.When(spec.When), Workflow: spec.Workflow, Remote: spec.Remote && spec.Workflow == ""}
	if spec.Remote || spec.Workflow != "" {
		bare := commonSpec{Name: spec.Name, Description: spec.Description}
		if !reflect.DeepEqual(spec.commonSpec, bare) || !reflect.DeepEqual(spec.executionSpec, executionSpec{}) || spec.ForEach != "" {
			b.addError(path, "its task and settings are defined elsewhere, so it accepts only name, description, after, when, if, workflow and remote")
		}
		return step
	}
	step.Job = b.newJob(path, spec.commonSpec, w.Dates)
	step.TimeZone = w.TimeZone // for the windows of its dependencies
	b.setExecution(path, &step.Job, spec.executionSpec)
	step.Handler = shardjob.WithCountPolicy(shardjob.CountPolicyOf(step.Handler), withWorkflowInput(step.Handler, spec.Task.Task, b.graph.listArraySteps(index)))
	job := step.Job
	job.Name = "step" // graph.Validate checks the real name
	b.checkJob(path, job)
	b.checkFactReferences(path, spec.Task, factScope{dates: job.Dates, step: &index, hasElement: spec.ForEach != ""})
	job.Name = w.Name + "." + spec.Name
	b.file.Entries = append(b.file.Entries, Entry{Job: job, Type: spec.Task.Type, Task: spec.Task.Task, Workflow: w.Name, rule: b.buildRule(path, spec.commonSpec)})
	return step
}

// checkWorkflowCalls reports steps that call an unknown workflow or that form a call cycle.
func (l *linker) checkWorkflowCalls() {
	// These are parallel: each workflow that is being visited, its file, and the YAML path of its current call.
	var names, callPaths []string
	var files []*builder
	visited, depths := map[workflowPosition]bool{}, map[string]int{}
	var visit func(position workflowPosition)
	visit = func(position workflowPosition) {
		if visited[position] {
			return
		}
		b, w, depth := position.owner, &position.owner.spec.Workflows[position.index], len(names)
		visited[position], depths[w.Name] = true, depth
		names, files, callPaths = append(names, w.Name), append(files, b), append(callPaths, "")
		for j, step := range w.Steps {
			callPaths[depth] = stepIndex{position.index, j}.formatPath() + ".workflow"
			called, isDefined := l.workflows[step.Workflow]
			switch start, isCycle := depths[step.Workflow]; {
			case step.Workflow == "" || !isDefined && (step.Remote || b.isUnverifiable(step.Workflow)):
			case !isDefined:
				b.reportUnknownName(callPaths[depth], "workflow", step.Workflow, maps.Keys(l.workflows))
			case isCycle:
				innermostFirst := slices.Clone(files[start:])
				slices.Reverse(innermostFirst)
				if i := findCulprit(innermostFirst); i >= 0 {
					files[depth-i].rejectValue(callPaths[depth-i], "workflow calls form a cycle: %s -> %s", strings.Join(names[start:], " -> "), step.Workflow)
				}
			default:
				visit(called)
			}
		}
		delete(depths, w.Name)
		names, files, callPaths = names[:depth], files[:depth], callPaths[:depth]
	}
	for _, b := range l.builders {
		for i := range b.spec.Workflows {
			visit(workflowPosition{b, i})
		}
	}
}

func (b *builder) reportUnknownName(path, noun, name string, names iter.Seq[string]) {
	b.addError(path, `%s has no %s %.60q (add "remote: true" if it is registered elsewhere)%s`, b.formatScope(), noun, name, b.suggestName(name, names))
}

// collectTransports returns, for each workflow, the transports by which its parameter reaches its
// steps and those of the workflows that it calls.
func (g stepGraph) collectTransports() map[string][]task.Transport {
	transports := map[string][]task.Transport{}
	var addTransport func(workflow string, transport task.Transport)
	addTransport = func(workflow string, transport task.Transport) {
		if !slices.Contains(transports[workflow], transport) {
			transports[workflow] = append(transports[workflow], transport)
			for _, caller := range g.callers[workflow] {
				addTransport(g.workflows[caller.workflow].Name, transport)
			}
		}
	}
	for _, w := range g.workflows {
		for _, step := range w.Steps {
			if limited, ok := step.Task.Task.(task.ParameterLimiter); ok {
				addTransport(w.Name, limited.ParameterTransport())
			}
		}
	}
	return transports
}

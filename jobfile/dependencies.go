package jobfile

import (
	"maps"
	"slices"
	"strings"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/dependency"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/workflowstore"
	"github.com/shardjob/shardjob/workflow"
	"github.com/shardjob/shardjob/workflow/depend"
)

// buildRule returns the dependency rule of spec, or nil if there is none or it is invalid.
func (b *builder) buildRule(path string, spec commonSpec) *depend.Rule {
	if len(spec.DependsOn) == 0 {
		if (spec.WaitTimeout != 0 || spec.Supersede) && !b.invalid[path+".depends_on"] {
			b.addError(path, "wait_timeout and supersede require depends_on")
		}
		return nil
	}
	errorCount := len(b.errors)
	conditions := b.buildConditions(path+".depends_on", spec.DependsOn)
	rule := &depend.Rule{Condition: depend.And(conditions...), Timeout: spec.WaitTimeout, Supersede: spec.Supersede}
	if len(conditions) == 1 {
		rule.Condition = conditions[0]
	}
	if len(b.errors) > errorCount || b.containsInvalid[path+".depends_on"] {
		return nil
	}
	if err := rule.Validate(); err != nil {
		b.addError(path+".depends_on", "%v", err)
		return nil
	}
	return rule
}

func (b *builder) buildConditions(path string, specs []conditionSpec) (conditions []depend.Condition) {
	for i, spec := range specs {
		conditionPath := indexPath(path, i)
		c := depend.Condition{Job: spec.Job, All: spec.All, And: b.buildConditions(conditionPath+".all_of", spec.AllOf), Or: b.buildConditions(conditionPath+".any_of", spec.AnyOf)}
		if spec.Window != "" {
			var err error
			if c.Window, err = depend.ParseWindow(spec.Window); err != nil {
				b.addError(conditionPath+".window", "%v", err)
			}
		}
		if spec.Job != "" && !spec.Remote && !b.isDefined(spec.Job) {
			b.reportUnknownName(conditionPath+".job", "job", spec.Job, maps.Keys(b.owners))
		}
		conditions = append(conditions, c)
	}
	return conditions
}

// encodeGraph returns the edges of w as the annotation from which [depend.CheckCycles] reads them.
func encodeGraph(w workflow.Workflow) string {
	var graph workflowstore.Graph
	for _, step := range w.Steps {
		graph.Steps = append(graph.Steps, workflowstore.Step{Name: step.Name, After: step.After, Workflow: step.Workflow})
	}
	return record.Encode(&graph)
}

// annotateEdges returns the entry's job with the annotations of its depends_on, its start_on and its steps.
func (b *builder) annotateEdges(entry Entry) shardjob.Job {
	job, path := entry.Job, b.paths[entry.Job.Name]
	if entry.StartOn != "" {
		probe, err := depend.AnnotateStartOn(job, entry.StartOn)
		if probe.Handler = noopHandler; err == nil {
			job, err = probe, probe.Validate() // the errors that checkJob has reported are deduplicated
		}
		b.reportValidationErrors(path, err, nil)
	}
	if entry.rule != nil {
		annotated, err := depend.Annotate(job, *entry.rule)
		if b.reportValidationErrors(path+".depends_on", err, nil); err == nil {
			job = annotated
		}
	}
	if graph := b.encodedGraphs[job.Name]; graph != "" {
		job.Annotations = maps.Collect(maps.All(job.Annotations))
		job.Annotations[workflowstore.Annotation] = graph
	}
	return job
}

// checkDependencies reports cycles, and each depends_on and start_on that the schedules in the files cannot satisfy.
func (l *linker) checkDependencies() {
	var dependents, otherWorkflows []shardjob.Job
	jobs, isCalled := map[string]dependency.Job{}, map[string]bool{}
	for _, b := range l.builders {
		for name := range b.graph.callers {
			isCalled[name] = true
		}
	}
	for _, b := range l.builders {
		for _, entry := range b.file.Entries {
			job := b.annotateEdges(entry)
			if entry.rule != nil || entry.StartOn != "" {
				dependents = append(dependents, job)
			} else if entry.Task == nil {
				otherWorkflows = append(otherWorkflows, job)
			}
			if isCalled[job.Name] {
				job.Cron = "" // it also runs at its callers' fire times
			}
			jobs[job.Name] = dependency.Job{
				Cron: job.Cron, Zone: job.TimeZone, Workflow: entry.Workflow, Condition: job.Annotations[dependency.Annotation],
				StartOn: job.Annotations[record.AnnotationStartOn], HasSingleItemFires: job.Continuous || job.FixedDelay != 0,
			}
		}
	}
	// addEdgeError reports err at the job's start_on if it has no depends_on or isStartOn is set.
	addEdgeError := func(b *builder, name string, isStartOn bool, err error) {
		path := b.paths[name]
		if isStartOn || jobs[name].Condition == "" && jobs[name].StartOn != "" {
			path = joinPath(path, "start_on")
		} else if jobs[name].Condition != "" {
			path = joinPath(path, "depends_on")
		}
		b.addError(path, "%v", err)
	}
	if len(dependents) > 0 {
		if err := depend.CheckCycles(slices.Concat(dependents, otherWorkflows)...); err != nil {
			_, pathText, _ := strings.Cut(err.Error(), ": ")
			cycle := strings.Split(pathText, " -> ")
			var files []*builder
			for _, name := range cycle {
				files = append(files, l.owners[name])
			}
			if i := findCulprit(files); i >= 0 {
				addEdgeError(files[i], cycle[i], slices.Contains(cycle, jobs[cycle[i]].StartOn), err)
			}
		}
	}
	for _, b := range l.builders {
		for _, entry := range b.file.Entries {
			if err := dependency.CheckSchedules(entry.Job.Name, func(name string) dependency.Job { return jobs[name] }); err != nil && !b.version.isRetained {
				addEdgeError(b, entry.Job.Name, jobs[entry.StartOn].HasSingleItemFires, err)
			}
		}
	}
}

package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/shardjob/shardjob/internal/dependency"
	"github.com/shardjob/shardjob/internal/model/jobconfig"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/status"
	"github.com/shardjob/shardjob/internal/workflowstore"
	"github.com/shardjob/shardjob/registry"
)

// DownstreamPlan is the fires that a downstream backfill runs.
type DownstreamPlan struct {
	// Jobs is in dependency order, and starts with the job that the caller named.
	Jobs []PlannedJob `json:"jobs"`
	// Omitted is the dependents that have no fire times to plan.
	Omitted []OmittedJob `json:"omitted,omitempty"`
}

// PlannedJob is a job or a whole workflow in a [DownstreamPlan].
type PlannedJob struct {
	Job      string `json:"job"`
	TimeZone string `json:"time_zone"`
	// After is the planned jobs whose fires it follows. It has Job if that depends on its own past.
	After []string    `json:"after,omitempty"`
	Fires []time.Time `json:"fires"`
	// Paused is set if the backfill would wait for the job to be resumed.
	Paused bool `json:"paused,omitzero"`
}

// OmittedJob is a dependent that a downstream backfill does not run.
type OmittedJob struct {
	Job    string `json:"job"`
	Reason string `json:"reason"`
}

// PlanDownstream returns the fires that [Client.BackfillDownstream] would run now. It stores nothing.
func (c *Client) PlanDownstream(ctx context.Context, job string, options BackfillOptions) (DownstreamPlan, error) {
	plan, omitted, actives, err := c.buildDownstreamPlan(ctx, job, options)
	if err != nil {
		return DownstreamPlan{}, err
	}
	out := DownstreamPlan{Omitted: omitted}
	for i, planned := range plan.Jobs {
		j := PlannedJob{Job: planned.Name, TimeZone: cmp.Or(dependency.FindZone(planned.Name, actives.lookup), "UTC"), Paused: actives[planned.Name].Paused && i > 0}
		for _, input := range planned.Inputs {
			if name := plan.Jobs[input.Job].Name; !slices.Contains(j.After, name) {
				j.After = append(j.After, name)
			}
		}
		for _, fire := range planned.Fires {
			j.Fires = append(j.Fires, fire.Time())
		}
		out.Jobs = append(out.Jobs, j)
	}
	return out, nil
}

// activeIndex has the settings of a namespace's jobs, by name.
type activeIndex map[string]*record.Active

// readActiveIndex returns the settings of all jobs, with each schedule as it is after the stored edits.
func (c *Client) readActiveIndex(ctx context.Context) (activeIndex, error) {
	cache, err := c.registry().Snapshot(ctx)
	if err != nil {
		return nil, err
	}
	actives := activeIndex{}
	for _, job := range cache.Jobs() {
		if job.Active == nil || job.Deleted() {
			continue
		}
		active := *job.Active
		if actives[job.Name] = &active; !job.Reconciled {
			active.Schedule = jobconfig.Preview(maps.Collect(job.Keys.All), job.Active).Schedule
		}
	}
	return actives, nil
}

func (actives activeIndex) lookup(job string) *record.Active { return actives[job] }

// getSchedule returns the schedule that gives a job its fire times.
func (actives activeIndex) getSchedule(job string) record.Schedule {
	return cmp.Or(record.FindScheduleSource(job, actives.lookup), &record.Active{}).Schedule
}

// listUnits returns the jobs and the workflows, each workflow with the conditions of its steps and its calls.
func (actives activeIndex) listUnits() map[string]dependency.Unit {
	getOwner := func(job string) string { return cmp.Or(cmp.Or(actives[job], &record.Active{}).Owner(), job) }
	inputs, calls := map[string][]dependency.Input{}, map[string][]string{}
	for name, active := range actives {
		zone := dependency.FindZone(name, actives.lookup)
		inputs[name] = dependency.ListInputs(active.Annotations[dependency.Annotation], zone)
		graph, _ := workflowstore.DecodeGraph(active.Annotations) // its driver reports a corrupt graph
		for _, step := range cmp.Or(graph, &workflowstore.Graph{}).Steps {
			if stepActive := actives[step.Job(name)]; step.Workflow != "" {
				calls[name] = append(calls[name], step.Workflow)
			} else if stepActive != nil {
				inputs[name] = append(inputs[name], dependency.ListInputs(stepActive.Annotations[dependency.Annotation], cmp.Or(stepActive.Zone, zone))...)
			}
		}
	}
	units := map[string]dependency.Unit{}
	for name, active := range actives {
		if active.Owner() != "" {
			continue
		}
		unit := dependency.Unit{Schedule: actives.getSchedule(name), StartOn: getOwner(active.StartOn())}
		workflows := []string{name}
		for i := 0; i < len(workflows); i++ {
			for _, input := range inputs[workflows[i]] {
				input.Job = getOwner(input.Job)
				unit.Inputs = append(unit.Inputs, input)
			}
			for _, called := range calls[workflows[i]] {
				if !slices.Contains(workflows, called) {
					workflows = append(workflows, called)
				}
			}
		}
		unit.Calls = workflows[1:]
		units[name] = unit
	}
	return units
}

func (c *Client) buildDownstreamPlan(ctx context.Context, job string, options BackfillOptions) (*dependency.Plan, []OmittedJob, activeIndex, error) {
	request, now, err := c.buildBackfill(ctx, job, options)
	if err != nil {
		return nil, nil, nil, err
	}
	if err := c.checkRequestOptions(ctx, job, request); err != nil {
		return nil, nil, nil, err
	}
	actives, err := c.readActiveIndex(ctx)
	if err != nil {
		return nil, nil, nil, status.WrapJobError(job, err)
	} else if actives[job] == nil {
		return nil, nil, nil, status.WrapJobError(job, ErrNoJob)
	}
	plan := &dependency.Plan{Parallel: options.Parallel, Priority: options.Priority, Parameter: options.Parameter, Items: request.Items, WhilePaused: actives[job].Paused}
	var unscheduled []string
	err = errors.Join(checkParameter(actives[job], options.Parameter), registry.SetRequestEpoch(&request, actives[job]))
	if err == nil {
		plan.Jobs, unscheduled, err = dependency.BuildPlan(actives.listUnits(), job, request.Fire, request.Through, now)
	}
	var graph *dependency.Graph
	if err == nil {
		graph, err = dependency.NewGraph(plan)
	}
	if err == nil {
		err = c.backfills().CheckGroups(graph)
	}
	if err != nil {
		return nil, nil, nil, status.WrapJobError(job, err)
	}
	var omitted []OmittedJob
	for _, name := range unscheduled {
		if !slices.ContainsFunc(plan.Jobs, func(planned dependency.PlanJob) bool { return planned.Runs(name) }) {
			omitted = append(omitted, OmittedJob{name, "it depends on a planned job, but has no schedule that gives it fire times"})
		}
	}
	return plan, omitted, actives, nil
}

func checkParameter(active *record.Active, parameter string) error {
	if err := cmp.Or(jobconfig.CheckParameter(parameter), jobconfig.CheckRequestParameter(&active.Settings, parameter)); err != nil {
		return fmt.Errorf("parameter: %w", err)
	}
	return nil
}

package deadlines

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/status"
	"github.com/shardjob/shardjob/internal/workflowstore"
	"github.com/shardjob/shardjob/registry"
)

// Miss converts to and from admin.MissedDeadline, which documents its fields.
type Miss struct {
	FireTime, Deadline time.Time
	Request            string
	State              record.State
	Why                string
}

// Report is the result of a check.
type Report struct {
	// Misses is ordered by fire time, oldest first.
	Misses []Miss
	// Newest is the last of Misses, or nil.
	Newest *Miss
	// NextCheck is when the deadline of the next known fire can be checked, or zero.
	NextCheck time.Time
	// NextFire is that fire, and NextDeadline its deadline. If a pause exempts the fire they are zero or, from
	// CheckCached, those of the first fire after a timed pause.
	NextFire, NextDeadline time.Time
}

// CheckCached checks the newest fire whose deadline has passed, with no I/O. lookup returns another job's cached
// snapshot, or nil. It cannot read workflow runs, so a step that a condition can skip counts only once it is requested.
func CheckCached(snapshot *status.Snapshot, lookup func(job string) *status.Snapshot) Report {
	snapshots := map[string]*status.Snapshot{snapshot.Job.Name: snapshot}
	plan := NewPlan(snapshot.Job, func(name string) *registry.Job {
		if snapshots[name] = lookup(name); snapshots[name] == nil {
			return &registry.Job{Name: name}
		}
		return snapshots[name].Job
	})
	if plan == nil {
		return Report{}
	}
	c := checker{Plan: plan, getSnapshot: func(job *registry.Job) (*status.Snapshot, error) { return snapshots[job.Name], nil }}
	report, _ := c.checkFires(context.Background(), record.Span{Through: plan.GetLastDueFire(record.At(snapshot.Time))}, 1) // only I/O fails
	if !report.NextCheck.IsZero() && report.NextFire.IsZero() {
		if next := findFireAfterPauses(plan, snapshots, record.At(snapshot.Time)); next != 0 {
			report.NextFire, report.NextDeadline = next.Time(), plan.Deadline.Apply(next).Time()
		}
	}
	return report
}

// findFireAfterPauses returns the first scheduled fire after now and after the pauses of plan's jobs, or zero if one
// has no end.
func findFireAfterPauses(plan *Plan, snapshots map[string]*status.Snapshot, now record.Time) record.Time {
	after := now
	for _, job := range plan.Chain {
		if job.Active.Paused {
			end := snapshots[job.Name].PauseScope.End()
			if end == 0 {
				return 0
			}
			after = max(after, end)
		}
	}
	return plan.GetNextScheduledFire(after)
}

// ReadNewestMiss returns the newest fire of snapshot's job whose deadline has passed, if it has missed it, or else nil.
func ReadNewestMiss(ctx context.Context, reader *status.Reader, snapshot *status.Snapshot) (*Miss, error) {
	var readErr error
	servers := map[string]*registry.Servers{snapshot.Job.Name: snapshot.Servers} // each lists the instances of only one job
	plan := NewPlan(snapshot.Job, func(name string) *registry.Job {
		job, jobServers, err := reader.ReadJob(ctx, name)
		if servers[name] = jobServers; !errors.Is(err, registry.ErrNoJob) {
			readErr = cmp.Or(readErr, err)
		}
		return cmp.Or(job, &registry.Job{Name: name})
	})
	if plan == nil || readErr != nil {
		return nil, readErr
	}
	getServers := func(job string) *registry.Servers { return servers[job] }
	report, err := plan.Check(ctx, reader, getServers, record.Span{Through: plan.GetLastDueFire(record.At(snapshot.Time))}, 1)
	return report.Newest, err
}

// Check reads from etcd whether the newest limit fires in span have met their deadlines, which must have passed.
func (p *Plan) Check(ctx context.Context, reader *status.Reader, getServers func(job string) *registry.Servers, span record.Span, limit int) (Report, error) {
	c := checker{Plan: p, reg: reader.Registry(), getSnapshot: func(job *registry.Job) (*status.Snapshot, error) {
		now := time.Now()
		items, _, err := reader.ReadItems(ctx, job)
		if err != nil {
			return nil, err
		}
		return status.NewSnapshot(reader.Registry(), job, getServers(job.Name), items, now), nil
	}}
	return c.checkFires(ctx, span, limit)
}

// checker performs one check.
type checker struct {
	*Plan
	reg         *registry.Registry // nil if the check must not read from etcd
	getSnapshot func(*registry.Job) (*status.Snapshot, error)
	// results is parallel to a prefix of Chain, and has the fires after resultsAfter.
	results      []*jobResults
	resultsAfter record.Time
}

// loadResults extends c.results to the job at index of Chain, and reports whether that job exists.
func (c *checker) loadResults(ctx context.Context, index int, stopsAtFire func(record.Result) bool) (bool, error) {
	for len(c.results) <= index {
		if len(c.results) == len(c.Chain) || c.Chain[len(c.results)].Active == nil {
			return false, nil
		}
		snapshot, err := c.getSnapshot(c.Chain[len(c.results)])
		if err != nil {
			return false, err
		}
		results, err := readResults(ctx, snapshot, c.resultsAfter, stopsAtFire)
		if err != nil {
			return false, err
		}
		c.results = append(c.results, results)
	}
	return true, nil
}

func (c *checker) checkFires(ctx context.Context, span record.Span, limit int) (report Report, err error) {
	var fires []record.Time
	next := c.GetNextScheduledFire(span.Through)
	if !c.IsScheduled() {
		if fires, next, err = c.listTriggeredFires(ctx, span, limit); err != nil {
			return Report{}, err
		}
	} else if fires = c.ListScheduledFires(span, limit); len(fires) > 0 {
		c.resultsAfter = fires[len(fires)-1] - 1
	}
	if next != 0 {
		report.NextCheck = c.GetCheckTime(next).Time()
		if !c.IsScheduled() || !c.isPausedAt(next) {
			report.NextFire, report.NextDeadline = next.Time(), c.Deadline.Apply(next).Time()
		}
	}
	for _, fire := range slices.Backward(fires) {
		miss, err := c.checkFire(ctx, fire)
		if err != nil {
			return Report{}, err
		}
		if miss != nil {
			report.Misses, report.Newest = append(report.Misses, *miss), miss
		}
	}
	return report, nil
}

// listTriggeredFires returns the newest limit fire times in span that triggers of the jobs in Chain have, newest
// first, and the first one after span, or zero.
func (c *checker) listTriggeredFires(ctx context.Context, span record.Span, limit int) (fires []record.Time, next record.Time, err error) {
	var stopsAtFire func(record.Result) bool
	if c.resultsAfter = span.After; limit == 1 {
		stopsAtFire = func(result record.Result) bool { return isWholeTrigger(result) && result.Fire <= span.Through }
	}
	if _, err := c.loadResults(ctx, len(c.Chain)-1, stopsAtFire); err != nil {
		return nil, 0, err
	}
	due := map[record.Time]bool{}
	for index, job := range c.results {
		addFire := func(fire record.Time) {
			switch {
			case index > 0 && fire <= c.created:
			case span.Has(fire):
				due[fire] = true
			case fire > span.Through:
				next = min(cmp.Or(next, fire), fire)
			}
		}
		for _, request := range job.Job.Requests {
			if c.AppliesToRequest(request) {
				addFire(request.Fire)
			}
		}
		for fire, results := range job.byFire {
			if slices.ContainsFunc(results, func(result epochResult) bool { return isWholeTrigger(result.Result) }) {
				addFire(fire)
			}
		}
	}
	fires = slices.SortedFunc(maps.Keys(due), func(a, b record.Time) int { return cmp.Compare(b, a) })
	return fires[:min(limit, len(fires))], next, nil
}

// checkFire returns nil if fire has met its deadline or has none.
func (c *checker) checkFire(ctx context.Context, fire record.Time) (*Miss, error) {
	if _, err := c.loadResults(ctx, 0, nil); err != nil {
		return nil, err
	}
	job, deadline := c.results[0], c.Deadline.Apply(fire)
	miss := &Miss{FireTime: fire.Time(), Deadline: deadline.Time()}
	if completed, isComplete := job.findCompletion(fire); isComplete && completed.time <= deadline {
		return nil, nil
	} else if isComplete {
		miss.State, miss.Why = record.Succeeded, "It succeeded "+completed.time.Sub(deadline).Round(time.Millisecond).String()+" after the deadline."
	} else if !job.isUnrequested(fire) || len(c.Chain) == 1 {
		miss.State, miss.Why = job.describeFire(fire)
	} else if isExcused, err := c.isExcusedBySource(ctx, 0, fire); isExcused || err != nil {
		return nil, err
	} else {
		miss.State, miss.Why = c.describeUnrequestedFire(fire)
	}
	if c.IsScheduled() {
		return miss, nil
	}
	var err error
	if miss.Request, err = c.findTrigger(ctx, fire); miss.Request == "" {
		return nil, err
	}
	return miss, nil
}

// findTrigger returns the id of a trigger that gives fire a deadline, or "".
func (c *checker) findTrigger(ctx context.Context, fire record.Time) (string, error) {
	for _, job := range c.results {
		if request := job.findOpenRequest(fire); request != nil && c.AppliesToRequest(request) {
			return request.ID, nil
		}
		isRead := map[string]bool{}
		for _, result := range job.byFire[fire] {
			if !isWholeTrigger(result.Result) || isRead[result.Request] {
				continue
			}
			// Without the request, a start before the deadline proves that it was created by then.
			applies := cmp.Or(result.Started, result.Ended) < c.Deadline.Apply(fire)
			if c.reg != nil {
				request, _, err := c.reg.ReadRequest(ctx, job.Job.Name, result.Request)
				if err == nil {
					applies, isRead[result.Request] = c.AppliesToRequest(request), true
				} else if !errors.Is(err, registry.ErrNoRequest) {
					return "", status.WrapJobError(job.Job.Name, err)
				}
			}
			if applies {
				return result.Request, nil
			}
		}
	}
	return "", nil
}

// isExcusedBySource reports whether the job at index of Chain, which has no run for fire, needs none: the job that
// starts it had no work or skipped it, or the run's results were trimmed.
func (c *checker) isExcusedBySource(ctx context.Context, index int, fire record.Time) (bool, error) {
	if exists, err := c.loadResults(ctx, index+1, nil); !exists {
		return false, err
	}
	job, source := c.results[index], c.results[index+1]
	isStep := job.Job.Active.Owner() != ""
	if completed, isComplete := source.findCompletion(fire); isComplete {
		return isStep || completed.isSkipped || job.hasSucceededSince(fire), nil
	}
	if source.isUnrequested(fire) && getSource(source.Job.Active) != "" {
		return c.isExcusedBySource(ctx, index+1, fire)
	}
	if !isStep {
		return false, nil
	}
	return c.isStepSkipped(ctx, source, job.Job.Name[min(len(source.Job.Name)+1, len(job.Job.Name)):], fire)
}

// isStepSkipped reports whether the run of workflow for fire does not need step.
func (c *checker) isStepSkipped(ctx context.Context, workflow *jobResults, step string, fire record.Time) (bool, error) {
	graph, _ := workflowstore.DecodeGraph(workflow.Job.Active.Annotations)
	if graph == nil {
		return false, nil
	}
	index := slices.IndexFunc(graph.Steps, func(s workflowstore.Step) bool { return s.Name == step })
	if index < 0 {
		return true, nil // it was removed from the workflow
	}
	isConditional := func(s workflowstore.Step) bool { return s.When == workflowstore.WhenFailure || s.If.Step != "" }
	if steps := append(graph.Ancestors(step), graph.Steps[index]); !slices.ContainsFunc(steps, isConditional) {
		return false, nil
	} else if c.reg == nil || slices.ContainsFunc(steps, func(s workflowstore.Step) bool { return s.Name == step && s.When == workflowstore.WhenFailure }) {
		return true, nil // a failure handler is not due before something has failed
	}
	store := workflowstore.Store{Registry: c.reg}
	for _, request := range workflow.listRequestIDs(fire) {
		run, err := store.ReadPlan(ctx, workflow.Job.Name, workflowstore.RunID{Fire: fire, Request: request})
		if err != nil {
			return false, err
		} else if run == nil {
			continue
		}
		if states, err := store.ReadSteps(ctx, run, graph.Steps[index:index+1]); err != nil {
			return false, err
		} else if states[0].State == record.Skipped && states[0].Reason != workflowstore.ReasonNotChosen {
			return true, nil
		}
	}
	return false, nil
}

package dependency

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"sort"
	"time"

	"github.com/shardjob/shardjob/internal/model/cron"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/model/timeline"
)

// MaxPlanFires limits the fires of a downstream backfill, over all its jobs.
const MaxPlanFires = 10_000

// Plan is the fires of a downstream backfill, and the options of their requests.
type Plan struct {
	record.Format
	// Nonce distinguishes the plan's request IDs from those of an earlier backfill with the same ID.
	Nonce string `json:"nonce"`
	// Jobs is in dependency order, as far as the jobs have one. The first is the job that the caller named.
	Jobs     []PlanJob `json:"jobs"`
	Parallel int       `json:"parallel,omitzero"`
	Priority int       `json:"priority,omitzero"`
	// Parameter, Items and WhilePaused apply only to the first job.
	Parameter   string       `json:"parameter,omitzero"`
	Items       record.Items `json:"items,omitempty"`
	WhilePaused bool         `json:"while_paused,omitzero"`
}

// PlanJob is a job or a workflow in a Plan.
type PlanJob struct {
	Name string `json:"name"`
	// Calls is the workflows that it calls, at any depth.
	Calls  []string      `json:"calls,omitempty"`
	Fires  []record.Time `json:"fires"` // sorted
	Inputs []PlanInput   `json:"inputs,omitempty"`
	// Reruns has, by index in Fires, the fires that a resumed backfill runs only in part.
	Reruns map[int]Rerun `json:"reruns,omitempty"`
}

// Runs reports whether a fire of j includes a fire of the named job or workflow.
func (j *PlanJob) Runs(job string) bool { return j.Name == job || slices.Contains(j.Calls, job) }

// PlanInput makes each fire of a PlanJob follow the fires of Plan.Jobs[Job] that are in its window.
type PlanInput struct {
	Job    int    `json:"job"`
	Window string `json:"window"`
	Zone   string `json:"zone,omitzero"`
}

// Rerun is the items of an earlier request's fire that have not succeeded.
type Rerun struct {
	Of    string       `json:"of"`
	Count int          `json:"count"`
	Items record.Items `json:"items"`
}

// Unit is a job or a workflow that a plan can include. A workflow is one unit with its steps and its calls.
type Unit struct {
	// Schedule is its own or, with StartOn, that of the upstream job.
	Schedule record.Schedule
	// Calls is as in PlanJob.
	Calls []string
	// StartOn and the jobs of Inputs name jobs and workflows, never steps.
	StartOn string
	Inputs  []Input
}

// Input is a single-job condition. Zone is the time zone of its window.
type Input struct{ Job, Window, Zone string }

// ListInputs returns the single-job conditions in text, a value of Annotation.
func ListInputs(text, zone string) (inputs []Input) {
	var root condition
	if json.Unmarshal([]byte(text), &root) != nil {
		return nil // package depend validates a condition before it stores it
	}
	for queue := []condition{root}; len(queue) > 0; queue = slices.Concat(queue[1:], queue[0].And, queue[0].Or) {
		if queue[0].Job != "" {
			inputs = append(inputs, Input{queue[0].Job, queue[0].Window, zone})
		}
	}
	return inputs
}

// zonedWindow is a window with the time zone of its bounds.
type zonedWindow struct {
	Window
	zone *time.Location
}

func parseZonedWindow(window, zone string) (w zonedWindow, err error) {
	if w.Window, err = ParseWindow(window); err == nil {
		w.zone, err = cron.LoadZone(zone)
	}
	return w, err
}

func (w zonedWindow) getBounds(fire record.Time) (first, last record.Time) {
	return w.GetBounds(fire.Time().In(w.zone))
}

// getDependentBounds returns the first and the last fire time whose window contains upstreamFire.
func (w zonedWindow) getDependentBounds(upstreamFire record.Time) (first, last record.Time) {
	switch {
	case w.Length > 0:
		return upstreamFire, upstreamFire.Add(w.Length) - 1
	case !w.IsPast():
		return w.getBounds(upstreamFire)
	}
	// The bounds of a past window never decrease with the fire time, and change only at the start of a day.
	const maxDays = 64 // the end of next month is nearer
	year, month, day := upstreamFire.Time().In(w.zone).Date()
	findFirstDay := func(matches func(first, last record.Time) bool) record.Time {
		offset := sort.Search(maxDays, func(i int) bool { return matches(w.getBounds(getDayStart(year, month, day+i, w.zone))) })
		return getDayStart(year, month, day+offset, w.zone)
	}
	first = findFirstDay(func(_, last record.Time) bool { return last >= upstreamFire })
	return first, findFirstDay(func(first, _ record.Time) bool { return first > upstreamFire }) - 1
}

// planner computes the closure of some fires under the dependencies between units.
type planner struct {
	units     map[string]Unit
	now       record.Time
	consumers map[string][]consumer // by the job that they name
	fires     map[string]map[record.Time]bool
	fireCount int
	// unexpanded has the fires whose dependents have not been added yet.
	unexpanded  map[string][]record.Time
	unscheduled map[string]bool
}

// consumer is one input of a unit.
type consumer struct {
	unit      string
	input     Input
	isStartOn bool
}

// BuildPlan returns the fires of root from first to last, with each fire up to now that transitively depends on or
// starts on one of them. unscheduled is the dependents that have no schedule, and so no fire to plan.
func BuildPlan(units map[string]Unit, root string, first, last, now record.Time) (jobs []PlanJob, unscheduled []string, err error) {
	p := &planner{
		units: units, now: now, consumers: map[string][]consumer{},
		fires: map[string]map[record.Time]bool{}, unexpanded: map[string][]record.Time{}, unscheduled: map[string]bool{},
	}
	for name, unit := range units {
		for _, input := range unit.Inputs {
			p.consumers[input.Job] = append(p.consumers[input.Job], consumer{unit: name, input: input})
		}
		if unit.StartOn != "" {
			p.consumers[unit.StartOn] = append(p.consumers[unit.StartOn], consumer{unit: name, isStartOn: true})
		}
	}
	err = p.addScheduledFires(root, first, last)
	for err == nil && len(p.unexpanded) > 0 {
		err = p.expandFires(slices.Min(slices.Collect(maps.Keys(p.unexpanded))))
	}
	if err != nil {
		return nil, nil, err
	}
	maps.DeleteFunc(p.unscheduled, func(name string, _ bool) bool { return p.fires[name] != nil })
	return p.listJobs(root), slices.Sorted(maps.Keys(p.unscheduled)), nil
}

func (p *planner) addFire(unit string, fire record.Time) error {
	if p.fires[unit][fire] {
		return nil
	}
	if p.fireCount++; p.fireCount > MaxPlanFires {
		return fmt.Errorf("the plan has over %d fires, which is the limit; job %q has %d of them, and a shorter or later range has fewer",
			MaxPlanFires, unit, len(p.fires[unit]))
	}
	if p.fires[unit] == nil {
		p.fires[unit] = map[record.Time]bool{}
	}
	p.fires[unit][fire], p.unexpanded[unit] = true, append(p.unexpanded[unit], fire)
	return nil
}

func (p *planner) addScheduledFires(unit string, first, last record.Time) error {
	schedule, err := timeline.Compile(p.units[unit].Schedule)
	if err != nil {
		return fmt.Errorf("the schedule of job %q: %w", unit, err)
	}
	if schedule == nil {
		p.unscheduled[unit] = true
		return nil
	}
	for fire := first - 1; err == nil; err = p.addFire(unit, fire) {
		if fire = record.At(schedule.Next(fire.Time())); fire == 0 || fire > min(last, p.now) {
			break
		}
	}
	return err
}

// expandFires adds the direct dependents of the unexpanded fires of unit.
func (p *planner) expandFires(unit string) error {
	fires := slices.Sorted(slices.Values(p.unexpanded[unit]))
	delete(p.unexpanded, unit)
	for _, job := range append([]string{unit}, p.units[unit].Calls...) {
		for _, c := range p.consumers[job] {
			if err := p.addDependentFires(c, fires); err != nil {
				return err
			}
		}
	}
	return nil
}

func (p *planner) addDependentFires(c consumer, upstreamFires []record.Time) error {
	window, err := parseZonedWindow(c.input.Window, c.input.Zone)
	if err != nil {
		return fmt.Errorf("the dependency of job %q: %w", c.unit, err)
	}
	var addedThrough record.Time // the ranges of consecutive fires overlap
	for _, fire := range upstreamFires {
		if c.isStartOn {
			err = p.addFire(c.unit, fire)
		} else if first, last := window.getDependentBounds(fire); last > addedThrough {
			err, addedThrough = p.addScheduledFires(c.unit, max(first, addedThrough+1), last), last
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// listJobs returns the units that have fires: root, and then each after those that it depends on.
func (p *planner) listJobs(root string) (jobs []PlanJob) {
	names := slices.Sorted(maps.Keys(p.fires))
	producers := map[string][]string{} // the units that run each job
	for _, name := range names {
		for _, job := range append([]string{name}, p.units[name].Calls...) {
			producers[job] = append(producers[job], name)
		}
	}
	listInputs := func(name string) []Input {
		return append([]Input{{Job: p.units[name].StartOn, Window: SameFire}}, p.units[name].Inputs...)
	}
	indexes := map[string]int{}
	var visit func(string)
	visit = func(name string) {
		if _, isVisited := indexes[name]; isVisited {
			return
		}
		if indexes[name] = 0; name != root {
			for _, input := range listInputs(name) {
				for _, producer := range producers[input.Job] {
					visit(producer)
				}
			}
		}
		indexes[name] = len(jobs)
		jobs = append(jobs, PlanJob{Name: name, Calls: p.units[name].Calls, Fires: slices.Sorted(maps.Keys(p.fires[name]))})
	}
	for _, name := range append([]string{root}, names...) {
		visit(name)
	}
	for i := range jobs {
		for _, input := range listInputs(jobs[i].Name) {
			for _, producer := range producers[input.Job] {
				if planned := (PlanInput{indexes[producer], input.Window, input.Zone}); !slices.Contains(jobs[i].Inputs, planned) {
					jobs[i].Inputs = append(jobs[i].Inputs, planned)
				}
			}
		}
	}
	return jobs
}

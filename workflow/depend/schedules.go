package depend

import (
	"cmp"
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/shardjob/shardjob/internal/dependency"
	"github.com/shardjob/shardjob/internal/engine"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/workflowstore"
)

// scheduleChecker rejects a registration after which the schedules in one scheduler cannot meet a condition.
type scheduleChecker struct {
	host *engine.Host

	mu          sync.Mutex
	dependents  map[string]bool // a superset of the registered jobs that have a rule or StartOn
	startedJobs map[string]bool // a superset of those with StartOn
	hasCallers  bool            // a workflow that calls another was registered beside them
}

// checkJob is an engine.JobCheck.
func (c *scheduleChecker) checkJob(name string, settings *record.Settings, replace bool) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	added := newScheduledJob(settings)
	if added.Condition+added.StartOn != "" {
		defer func() { c.dependents[name] = true }()
	}
	if added.StartOn != "" {
		c.startedJobs[name] = true
	}
	if replace { // replacing two jobs in turn passes through schedules that do not match, and through cycles
		return nil
	}
	if err := c.checkStartCycles(name, settings); err != nil || added.Cron+added.Condition+added.StartOn == "" && !added.HasSingleItemFires {
		return err
	}
	jobs := map[string]dependency.Job{name: added}
	getJob := func(name string) dependency.Job {
		if _, decoded := jobs[name]; !decoded {
			jobs[name] = dependency.Job{}
			if settings := c.lookupSettings(name); settings != nil {
				jobs[name] = newScheduledJob(settings)
			}
		}
		return jobs[name]
	}
	affected := map[string]bool{name: true}
	for dependent := range c.dependents {
		if spec := c.host.LookupSpec(dependent); spec == "" {
			delete(c.dependents, dependent)
		} else if strings.Contains(spec, `\"`+name+`\"`) || strings.Contains(spec, `:"`+name+`"`) { // a false match costs only time
			affected[dependent] = true
		}
	}
	for _, job := range slices.Sorted(maps.Keys(affected)) {
		if err := dependency.CheckSchedules(job, getJob); err != nil {
			return err
		}
	}
	return nil
}

// lookupSettings returns the settings with which the scheduler has registered a job, or nil.
func (c *scheduleChecker) lookupSettings(name string) *record.Settings {
	spec, err := record.Decode[record.Spec]([]byte(c.host.LookupSpec(name)))
	if err != nil {
		return nil
	}
	return &spec.Settings
}

// checkStartCycles returns a cycle through a job with StartOn, if adding the named job to the scheduler makes one.
func (c *scheduleChecker) checkStartCycles(name string, settings *record.Settings) error {
	if len(c.startedJobs) == 0 {
		return nil
	}
	added := decodeRules(settings.Annotations)
	// A new cycle of waits is among the jobs that the added one waits for. A cycle of starts can also lead from it
	// into a workflow that it calls, so a workflow needs all jobs with StartOn.
	jobs, queue := map[string]*jobRules{}, []string{name}
	if len(added.steps) > 0 || added.startOn != "" && c.hasCallers {
		queue = slices.AppendSeq(queue, maps.Keys(c.startedJobs))
	}
	c.hasCallers = c.hasCallers || slices.ContainsFunc(added.steps, func(step workflowstore.Step) bool { return step.Workflow != "" })
	var started []string
	for ; len(queue) > 0; queue = queue[1:] {
		job := queue[0]
		if jobs[job] != nil {
			continue
		} else if jobs[job] = added; job != name {
			stored := cmp.Or(c.lookupSettings(job), &record.Settings{})
			jobs[job], queue = decodeRules(stored.Annotations), append(queue, stored.Owner())
		}
		if queue = append(queue, jobs[job].condition.ListJobs()...); jobs[job].startOn != "" {
			started = append(started, job)
		}
		for _, step := range jobs[job].steps {
			queue = append(queue, step.Job(job))
		}
	}
	return newRuleIndex(jobs).findAnyCycle(started...)
}

// newScheduledJob omits the cron of a workflow: a caller, which may be registered later or in another service, adds
// its own fire times.
func newScheduledJob(settings *record.Settings) dependency.Job {
	job := dependency.Job{Cron: settings.Cron, Zone: settings.Zone, Condition: settings.Annotations[dependency.Annotation]}
	job.StartOn, job.HasSingleItemFires = settings.StartOn(), settings.Modes().HasSingleItemFires()
	if settings.Annotations[workflowstore.Annotation] != "" {
		job.Cron = ""
	}
	return job
}

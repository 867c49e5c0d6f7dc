// Package depend makes a job or a step wait until other jobs, workflows or steps have succeeded in a
// window of scheduled time, or start whenever one has succeeded. docs/dependencies.md is its manual.
//
// A waiting run holds no slot and does not poll. Its status says what it waits for.
package depend

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/dependency"
	"github.com/shardjob/shardjob/internal/engine"
	"github.com/shardjob/shardjob/internal/model/cron"
	"github.com/shardjob/shardjob/internal/model/record"
)

// Rule is a condition, and how long a run waits for it.
type Rule struct {
	// Condition is required.
	Condition Condition `json:"condition"`
	// Timeout ends the run as timed out, with no retry. It counts from when the fire's first item
	// began to wait, through restarts and failovers. Zero: 24 hours.
	Timeout time.Duration `json:"timeout,omitzero"`
	// Supersede ends a waiting run as skipped once a newer fire of its job is due. Without it, the newer fire is
	// queued under the job's misfire policy.
	Supersede bool `json:"supersede,omitzero"`
}

const defaultTimeout = 24 * time.Hour

// Validate returns the rule's first error. [Apply] calls it.
func (r Rule) Validate() error {
	_, err := r.normalize()
	return err
}

func (r Rule) normalize() (_ Rule, err error) {
	if r.Timeout < 0 {
		return r, fmt.Errorf("the timeout %v is negative; use zero for the default", r.Timeout)
	}
	remainingParts := maxParts
	r.Timeout = cmp.Or(r.Timeout, defaultTimeout)
	r.Condition, err = r.Condition.normalize(&remainingParts)
	return r, err
}

// Apply returns the job with a rule that each of its runs waits for; register that with sched. A
// WaitFor that the job has already is called once the rule is met. It also takes the Job of a
// workflow or of a step; a step with no TimeZone has its workflow's.
func Apply(sched *shardjob.Scheduler, job shardjob.Job, rule Rule) (shardjob.Job, error) {
	job, err := Annotate(job, rule)
	if err != nil {
		return job, err
	}
	d, err := newDependent(sched, job, rule)
	if err != nil {
		return job, err
	}
	originalWaitFor := job.WaitFor
	job.WaitFor = func(ctx context.Context, s *shardjob.Shard) error {
		if err := d.waitForRule(ctx, s); err != nil || originalWaitFor == nil {
			return err
		}
		return originalWaitFor(ctx, s)
	}
	return job, nil
}

// newDependent returns the state of a valid rule of job.
func newDependent(sched *shardjob.Scheduler, job shardjob.Job, rule Rule) (*dependent, error) {
	zone, err := loadZone(job.Cron, job.TimeZone)
	if err != nil {
		return nil, fmt.Errorf("job %q: %w", job.Name, err)
	}
	e, err := engine.Attach(sched.ExtensionHost(), &extension{})
	if err != nil {
		return nil, err
	}
	d := &dependent{
		extension: e, ownRules: decodeRules(job.Annotations), zone: zone, inheritsZone: job.Cron+job.TimeZone == "",
		upstream: map[string]*jobView{}, waits: map[waitKey]*fireWait{},
	}
	d.Rule, _ = rule.normalize()
	for _, name := range d.Condition.ListJobs() {
		d.upstream[name] = e.getView(name)
	}
	return d, nil
}

// Annotate is the part of [Apply] that needs no scheduler. The job that it returns does not wait, and is valid only
// for [CheckCycles].
func Annotate(job shardjob.Job, rule Rule) (shardjob.Job, error) {
	rule, err := rule.normalize()
	if err == nil && job.Annotations[dependency.Annotation] != "" {
		err = errors.New("the job already has a rule; combine conditions with And")
	}
	if err == nil && job.Cron != "" { // a job without a cron may be a step, whose full name is not known yet
		err = graph{job.Name: rule.Condition}.findBlocked().findCycle(job.Name)
	}
	if err != nil {
		return job, fmt.Errorf("job %q: dependency: %w", record.TruncateText(job.Name, record.MaxName), err)
	}
	text, _ := json.Marshal(rule.Condition) // it holds only plain data
	job.Annotations = maps.Collect(maps.All(job.Annotations))
	job.Annotations[dependency.Annotation] = string(text)
	annotateUpstream(&job, rule.Condition.ListJobs()...)
	return job, nil
}

// annotateUpstream adds names to the job's record.AnnotationUpstream. The caller owns job.Annotations.
func annotateUpstream(job *shardjob.Job, names ...string) {
	names = slices.Concat(names, (&record.Settings{Annotations: job.Annotations}).Upstream())
	slices.Sort(names)
	job.Annotations[record.AnnotationUpstream] = strings.Join(slices.Compact(names), ",")
}

// loadZone returns the location of a CRON_TZ prefix in expr, or else of zone.
func loadZone(expr, zone string) (*time.Location, error) {
	if expr == "" {
		return cron.LoadZone(zone)
	}
	schedule, err := cron.Parse(expr, zone)
	if err != nil {
		return nil, err
	}
	return schedule.Location(), nil
}

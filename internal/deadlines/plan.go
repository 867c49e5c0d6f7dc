// Package deadlines determines which fires of a job have missed its deadline, for admin, console and alert.
package deadlines

import (
	"cmp"
	"slices"
	"time"

	"github.com/shardjob/shardjob/internal/dependency"
	"github.com/shardjob/shardjob/internal/model/dates"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/model/timeline"
	"github.com/shardjob/shardjob/registry"
)

const (
	// storageDelay is how long after a deadline it is checked, so that a result from just before it has been stored.
	storageDelay = 2 * time.Second
	// MaxFires is how many fires one check covers. Older ones are ignored.
	MaxFires = 1000
	// maxChainLength also ends a cycle in stored settings.
	maxChainLength = 32
)

// Plan has the fires of a job that have a deadline, according to its settings. It is not safe for concurrent use.
type Plan struct {
	// Chain is the job, followed by the job whose fires start it, and so on. The last one can lack Active.
	Chain    []*registry.Job
	Deadline dates.Deadline
	// Key changes when Deadline does.
	Key string

	// schedule is that of the last job of Chain. It is nil if that has none, and triggers then create the fires.
	schedule *timeline.Timeline
	// created is when the newest job of Chain was created.
	created record.Time
}

// HasDeadline reports whether job exists and has a deadline.
func HasDeadline(job *registry.Job) bool {
	return job.Active != nil && job.Active.Deadline() != "" && !job.Deleted()
}

// getSource returns the workflow of a step, the upstream of a job that starts on its success, or "".
func getSource(active *record.Active) string {
	if active == nil || active.Cron != "" {
		return ""
	}
	return cmp.Or(active.Owner(), active.StartOn())
}

// NewPlan returns nil if job has no valid deadline. For a job that does not exist, getJob returns one without Active.
func NewPlan(job *registry.Job, getJob func(name string) *registry.Job) *Plan {
	if !HasDeadline(job) {
		return nil
	}
	p := &Plan{Chain: []*registry.Job{job}}
	root := job.Active
	for p.created = getCreationTime(root); getSource(root) != "" && len(p.Chain) < maxChainLength; {
		source := getJob(getSource(root))
		if p.Chain = append(p.Chain, source); source.Active == nil || source.Deleted() {
			break
		}
		root, p.created = source.Active, max(p.created, getCreationTime(source.Active))
	}
	zone := timeline.ZoneName(job.Active.Cron, job.Active.Zone)
	if job.Active.Owner() != "" && len(p.Chain) > 1 && p.Chain[1].Active != nil {
		zone = cmp.Or(timeline.ZoneName(p.Chain[1].Active.Cron, p.Chain[1].Active.Zone), zone)
	}
	zone = cmp.Or(zone, dependency.FindZone(job.Name, func(name string) *record.Active { return getJob(name).Active }))
	var err error
	if p.Deadline, err = dates.ParseDeadline(job.Active.Deadline(), zone); err != nil {
		return nil
	}
	if p.Key = job.Active.Deadline() + " " + zone; root.Cron != "" {
		allCounts := *root
		allCounts.Counts = []record.ShardEpoch{{Shards: 1}}
		if p.schedule, err = timeline.New(&allCounts); err != nil {
			return nil // the job's status reports it as damaged
		}
	}
	return p
}

// getCreationTime returns the start of the oldest stored period, which is later for a job with many edits.
func getCreationTime(active *record.Active) record.Time { return active.Periods()[0].After }

// getPeriod returns the settings that applied to fire.
func getPeriod(active *record.Active, fire record.Time) record.Period {
	for _, period := range slices.Backward(active.Periods()) {
		if period.After < fire {
			return period
		}
	}
	return record.Period{}
}

// Created returns when the newest job of Chain was created.
func (p *Plan) Created() record.Time { return p.created }

// IsScheduled reports whether a schedule creates the fires. Otherwise the triggers of the jobs in Chain do.
func (p *Plan) IsScheduled() bool { return p.schedule != nil }

// GetLastDueFire returns the latest fire time whose deadline can be checked at now.
func (p *Plan) GetLastDueFire(now record.Time) record.Time {
	return p.Deadline.GetLastDueFire(now.Add(-storageDelay))
}

// GetCheckTime returns when the deadline of fire can be checked.
func (p *Plan) GetCheckTime(fire record.Time) record.Time {
	return p.Deadline.Apply(fire).Add(storageDelay)
}

// GetNextScheduledFire returns the first scheduled fire after the given time, or zero.
func (p *Plan) GetNextScheduledFire(after record.Time) record.Time {
	if p.schedule == nil {
		return 0
	}
	return p.schedule.Next(max(after, p.created))
}

// ListScheduledFires returns the newest limit fires in span, newest first, less those at which a job of Chain was
// paused.
func (p *Plan) ListScheduledFires(span record.Span, limit int) (fires []record.Time) {
	for fire := p.schedule.Prev(span.Through); fire > max(span.After, p.created) && limit > 0; fire, limit = p.schedule.Prev(fire-1), limit-1 {
		if !p.isPausedAt(fire) {
			fires = append(fires, fire)
		}
	}
	return fires
}

func (p *Plan) isPausedAt(fire record.Time) bool {
	return slices.ContainsFunc(p.Chain, func(job *registry.Job) bool { return getPeriod(job.Active, fire).Paused })
}

// AppliesToRequest reports whether request creates a fire with a deadline: it is a trigger of the whole job, and could
// start before that deadline.
func (p *Plan) AppliesToRequest(request *record.Request) bool {
	return p.schedule == nil && request.Kind == record.KindTrigger && !request.Partial && request.Total() == request.Count &&
		max(request.Created, request.NotBefore) < p.Deadline.Apply(request.Fire)
}

package admin

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/model/timeline"
	"github.com/shardjob/shardjob/registry"
)

// JobState summarizes whether a job fires.
type JobState string

// The states of a job.
const (
	JobScheduled  JobState = "scheduled"  // it fires on its schedule, at a fixed delay, or when its upstream job succeeds
	JobContinuous JobState = "continuous" // its handlers run until they are cancelled
	JobManual     JobState = "manual"     // it has no schedule, and runs when triggered
	JobEnded      JobState = "ended"      // its schedule has no more fires
	JobPaused     JobState = "paused"
	JobChanging   JobState = "changing" // an edit or a new count is being applied
	JobOrphaned   JobState = "orphaned" // no instance can run it, or some of its items
	JobDamaged    JobState = "damaged"  // a record of it cannot be read
	JobDeleting   JobState = "deleting"
	JobBlocked    JobState = "blocked" // etcd is full, so no run can start or store its result
)

// Job is a job's settings and placement.
type Job struct {
	Name  string   `json:"name"`
	State JobState `json:"state"`
	// Why is one sentence on why the job is or is not running.
	Why string `json:"why"`
	// Settings has the code's values, but for the keys in Overridden, which have an operator's.
	Settings   Settings  `json:"settings"`
	Overridden []string  `json:"overridden,omitempty"`
	Refused    []Refusal `json:"refused,omitempty"`
	Paused     bool      `json:"paused"`
	Disabled   []int     `json:"disabled,omitempty"`
	// PauseReason is set if Settings.PauseAfterFailures, and not an operator, paused the job.
	PauseReason string `json:"pause_reason,omitzero"`
	// PausedUntil is set if the pause ends by itself, and PausedByAll if PauseAll covers the job.
	PausedUntil time.Time `json:"paused_until,omitzero"`
	PausedByAll bool      `json:"paused_by_all,omitzero"`
	// SilencedUntil and SilencePattern are those of the job's active silence that ends last.
	SilencedUntil  time.Time `json:"silenced_until,omitzero"`
	SilencePattern string    `json:"silence_pattern,omitzero"`
	// Since is the time from which the schedule, Paused and Disabled apply.
	Since time.Time `json:"since,omitzero"`
	// Schedule describes the cron in English, and Next is its next fire, unless the job is paused. For a
	// continuous or fixed-delay job only Status sets Next, to the earliest of its items.
	Schedule string    `json:"schedule"`
	Next     time.Time `json:"next,omitzero"`
	// Count is the number of items that run now. It differs from Settings.Shards during a change.
	Count int `json:"count"`
	// Instances is how many live instances have the job.
	Instances int       `json:"instances"`
	Requests  []Request `json:"requests,omitempty"` // the open ones, oldest first
	// Unreadable says which of its records cannot be read, and why.
	Unreadable []string `json:"unreadable,omitempty"`
	// Outvoted lists the instances whose settings are not in force. They run the job with Settings.
	Outvoted []string `json:"outvoted,omitempty"`
	// Excluded lists the runners that do not run the job, because their file has a different task for it.
	Excluded []string `json:"excluded,omitempty"`
	// Conflict describes Excluded and Outvoted. It is also set during a rolling deploy that changes the job.
	Conflict string `json:"conflict,omitzero"`
}

// JobNames returns the name of every job, sorted.
func (c *Client) JobNames(ctx context.Context) ([]string, error) { return c.registry().JobNames(ctx) }

// Jobs returns every job, sorted by name. It does not read items; Status does.
func (c *Client) Jobs(ctx context.Context) ([]Job, error) {
	cache, err := c.registry().Snapshot(ctx)
	if err != nil {
		return nil, err
	}
	stored, servers, now := cache.Jobs(), cache.Servers(), time.Now()
	c.reader().ReadEtcdAlarm(ctx, servers)
	pauses, err := c.registry().ReadPauses(ctx, stored...)
	if err != nil {
		return nil, err
	}
	silences, err := c.reader().ReadSilences(ctx)
	if err != nil {
		return nil, err
	}
	jobs := make([]Job, 0, len(stored))
	for _, job := range stored {
		if job.Rev != 0 {
			jobs = append(jobs, newJob(job, servers, pauses[job.Name], silences, now))
		}
	}
	return jobs, nil
}

// Job returns one job.
func (c *Client) Job(ctx context.Context, name string) (Job, error) {
	job, servers, err := c.reader().ReadJob(ctx, name)
	if err != nil {
		return Job{}, err
	}
	pause, err := c.reader().ReadPause(ctx, job)
	if err != nil {
		return Job{}, err
	}
	silences, err := c.reader().ReadSilences(ctx)
	if err != nil {
		return Job{}, err
	}
	c.reader().ReadEtcdAlarm(ctx, servers)
	return newJob(job, servers, pause, silences, time.Now()), nil
}

func newJob(stored *registry.Job, servers *registry.Servers, pause registry.Pause, silences registry.Silences, now time.Time) Job {
	job := Job{Name: stored.Name, PausedUntil: pause.Scope.End().Time(), PausedByAll: pause.Scope != nil && pause.Scope.All}
	if pause.Reason != nil && stored.Active != nil && stored.Active.Paused {
		job.PauseReason = pause.Reason.String()
	}
	if silence := silences.Find(stored, record.At(now)); silence != nil {
		job.SilencedUntil, job.SilencePattern = silence.End.Time(), silence.Pattern
	}
	unreadable := stored.Unreadable()
	inService := 0
	for _, instance := range servers.Instances {
		if digest, _ := instance.LookupJob(stored.Name); digest != "" {
			job.Instances++
			if instance.InService() {
				inService++
			}
		}
	}
	for _, request := range stored.Requests {
		job.Requests = append(job.Requests, newRequest(stored.Name, request))
	}
	if a := stored.Active; a != nil {
		job.Settings, job.Overridden, job.Paused, job.Disabled = newSettings(&a.Settings), a.Overridden, a.Paused, a.Disabled
		job.Since, job.Count, job.Schedule = a.Since.Time(), a.Counts[0].Shards, "when triggered"
		for _, refusal := range a.Refused {
			job.Refused = append(job.Refused, newRefusal(stored, refusal))
		}
		if schedule, err := timeline.Compile(a.Schedule); err != nil {
			unreadable = append(unreadable, err)
		} else if schedule != nil {
			if job.Schedule = schedule.Describe() + " (" + schedule.Location().String() + ")"; !a.Paused {
				job.Next = schedule.Next(now).UTC()
			}
		}
		switch s := &job.Settings; {
		case job.IsQueue():
			job.Schedule = "when its timers are due"
		case s.Continuous:
			job.Schedule = "continuously"
		case s.FixedDelay != 0:
			job.Schedule = s.FixedDelay.String() + " after each run ends"
		case s.StartOn != "":
			job.Schedule = "when " + s.StartOn + " succeeds"
		}
		if job.Settings.Broadcast && !job.Settings.Continuous && job.Settings.FixedDelay == 0 {
			job.Schedule += ", on every instance"
		}
	} else if spec, has := stored.Keys.Lookup(record.KeySpec); has {
		if _, err := record.Decode[record.Spec]([]byte(spec)); err != nil {
			unreadable = append(unreadable, fmt.Errorf("cannot read its spec: %w", err))
		}
	}
	for _, err := range unreadable {
		job.Unreadable = append(job.Unreadable, err.Error())
	}
	declarations := stored.CompareDeclarations(servers)
	job.Outvoted, job.Excluded, job.Conflict = declarations.Outvoted, declarations.Conflicting, describeConflict(declarations)
	job.State, job.Why = getJobState(&job, stored, inService, now)
	applyRenameState(&job, stored, servers)
	if servers.EtcdFull && job.State != JobPaused && job.State != JobDamaged {
		job.State, job.Why = JobBlocked, "No run can start or store its result, because etcd is full; compact it, defragment it and disarm its alarm."
	}
	return job
}

func describeConflict(d registry.Declarations) string {
	var sentences []string
	if len(d.Conflicting) > 0 {
		sentences = append(sentences, fmt.Sprintf("A different task with this name does not run on %s; unless a deploy is in progress, rename one of the two jobs.",
			record.FormatInstances(d.Conflicting)))
	}
	if len(d.Outvoted) > 0 {
		sentences = append(sentences, fmt.Sprintf("The settings declared by %s are outvoted, and are not in force.", record.FormatInstances(d.Outvoted)))
	}
	return strings.Join(sentences, " ")
}

func getJobState(job *Job, stored *registry.Job, inService int, now time.Time) (JobState, string) {
	a := stored.Active
	switch {
	case stored.Deleted():
		return JobDeleting, "It is being deleted, and is purged once its instances have released it and followers have read its results."
	case len(job.Unreadable) > 0:
		return JobDamaged, fmt.Sprintf("It is damaged (%s); delete that key to have it rewritten, or delete the job.", job.Unreadable[0])
	case a == nil && job.Instances == 0:
		return JobOrphaned, "It has keys, but no instance has ever registered it; check the spelling of its name."
	case a == nil:
		return JobChanging, "It is being stored for the first time."
	case a.Paused && stored.Reconciled && job.PauseReason != "":
		return JobPaused, ensurePeriod(fmt.Sprintf("It was paused at %s until an operator resumes it, because %s", formatTime(job.Since), job.PauseReason))
	case a.Paused && stored.Reconciled && job.PausedUntil.After(now):
		return JobPaused, fmt.Sprintf("An operator paused it at %s, until %s.", formatTime(job.Since), formatTime(job.PausedUntil))
	case !job.PausedUntil.IsZero() && !job.PausedUntil.After(now) && job.Instances == 0:
		return JobOrphaned, fmt.Sprintf("Its pause ended at %s, but it is not running, because no live instance has it.", formatTime(job.PausedUntil))
	case !job.PausedUntil.IsZero() && !job.PausedUntil.After(now):
		return JobChanging, fmt.Sprintf("Its pause ended at %s, and no instance has resumed it yet; if that persists, upgrade the instances or resume it.", formatTime(job.PausedUntil))
	case a.Paused && stored.Reconciled && job.PausedByAll:
		return JobPaused, fmt.Sprintf("An operator paused all jobs, and this one at %s; it fires again once they are resumed.", formatTime(job.Since))
	case a.Paused && stored.Reconciled:
		return JobPaused, fmt.Sprintf("An operator paused it at %s; it fires again once it is resumed.", formatTime(job.Since))
	case job.Instances == 0:
		return JobOrphaned, "It is not running, because no live instance has it."
	case !stored.Reconciled:
		return JobChanging, "An edit is being applied, and nothing starts until it has been."
	case inService == 0:
		return JobOrphaned, "It is not running, because each instance that has it is disabled, is draining or has a wrong clock."
	case stored.Assignment == nil || stored.Assignment.Epoch != a.Counts[0].Epoch:
		return JobChanging, "It is waiting for the leader to assign its items."
	case stored.Assignment.Problem != "" && slices.Contains(stored.Assignment.Owners(), ""):
		return JobOrphaned, ensurePeriod("Some items have no instance: " + stored.Assignment.Problem)
	case len(a.Counts) > 1 && job.Settings.Broadcast:
		return JobChanging, "Its instances change once the open runs and requests have ended; until then the old ones run each fire."
	case len(a.Counts) > 1:
		return JobChanging, fmt.Sprintf("Its count is changing from %d to %d, which waits for the old count's runs and requests to end.", job.Count, a.Shards)
	case a.NextShards != 0 && (job.StepOf() != "" || job.Next.IsZero()):
		return JobChanging, ensurePeriod("Its " + describeDeferredCount(a))
	case job.StepOf() != "":
		return JobManual, fmt.Sprintf("It is a step of the workflow %s, and runs when the workflow reaches it.", job.StepOf())
	case job.IsQueue():
		return JobContinuous, "It is a timer queue, and fires its timers when they are due."
	case job.Settings.Continuous:
		return JobContinuous, "It runs continuously."
	case job.Settings.FixedDelay != 0:
		return JobScheduled, fmt.Sprintf("Each item runs %s.", job.Schedule)
	case job.Settings.StartOn != "":
		return JobScheduled, fmt.Sprintf("It runs when %s succeeds, with that fire's time.", job.Settings.StartOn)
	case a.Cron == "":
		return JobManual, "It has no schedule, and runs when it is triggered."
	case job.Next.IsZero():
		return JobEnded, "Its schedule has no more fires; it still runs when it is triggered."
	case a.NextShards != 0:
		return JobScheduled, fmt.Sprintf("It fires next at %s; its %s.", formatTime(job.Next), describeDeferredCount(a))
	}
	return JobScheduled, fmt.Sprintf("It is scheduled %s, and fires next at %s.", job.Schedule, formatTime(job.Next))
}

func describeDeferredCount(a *record.Active) string {
	return fmt.Sprintf("count changes to %d once its backfills, retries and waits have ended, and new requests wait for that", a.NextShards)
}

func formatTime(t time.Time) string { return t.UTC().Format("2006-01-02 15:04:05 MST") }

func ensurePeriod(text string) string { return strings.TrimSuffix(text, ".") + "." }

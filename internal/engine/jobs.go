package engine

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"

	"github.com/shardjob/shardjob/internal/model/item"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/wake"
	"github.com/shardjob/shardjob/registry"
)

// Job is one registration. It is immutable once added.
type Job struct {
	Name   string
	Spec   string // encoded as stored
	Digest string
	// TaskDigest, RenamedFrom and RequiredLabels come from the spec's annotations.
	RenamedFrom    string
	TaskDigest     string
	RequiredLabels []string
	// Prepare returns the function that executes an attempt. The attempt's fields are set only by the time of that
	// call. The engine sets the start and end times of its result.
	Prepare func(*Attempt) func(context.Context) item.AttemptResult
	// Loads is the instance's if the job uses sharding.Load, and otherwise nil.
	Loads *LoadTable
	// RunBackground, if set, runs while the instance has the job on one lease. After ctx is cancelled it may finish
	// its current work until leaseCtx is cancelled too.
	RunBackground func(ctx, leaseCtx context.Context, session *registry.Session)
	// Continuous is set if the handler runs until it is cancelled.
	Continuous bool
	// FlushResultsImmediately disables the buffering of the job's results.
	FlushResultsImmediately bool

	declared bool // to the cluster; a deletion removes only such a registration. The holder owns this.
	// queue carries the job's admission state from one lease to the next. The holder owns this.
	queue *jobQueue
}

func (j *Job) declaration() record.Declaration {
	return record.Declaration{SpecDigest: j.Digest, TaskDigest: j.TaskDigest}
}

// ErrAlreadyRegistered is the error of Jobs.Add for a duplicate name.
var ErrAlreadyRegistered = errors.New("it is registered already; use Replace to change it")

// Jobs is an instance's registrations. It is safe for concurrent use.
type Jobs struct {
	signal wake.Signal

	mu      sync.Mutex
	byName  map[string]*Job
	changed map[string]struct{}
	sizes   registry.CatalogSizes
	// formerNames has each nonempty Job.RenamedFrom, by name.
	formerNames map[string]string
}

// Add registers job. It fails if the name is registered and replace is false.
func (js *Jobs) Add(job *Job, replace bool) error {
	js.mu.Lock()
	defer js.mu.Unlock()
	sizes := js.sizes
	if old := js.byName[job.Name]; old != nil && !replace {
		return ErrAlreadyRegistered
	} else if old != nil {
		sizes.Remove(old.Name, old.declaration())
	}
	if err := sizes.Add(job.Name, job.declaration()); err != nil {
		return err
	}
	js.sizes = sizes
	js.byName[job.Name] = job
	js.setFormerName(job.Name, job.RenamedFrom)
	js.markChanged(job.Name)
	return nil
}

// Remove reports whether there was a job to unregister.
func (js *Jobs) Remove(name string) bool { return js.removeIfCurrent(js.get(name)) }

// removeIfCurrent removes job unless another registration has replaced it.
func (js *Jobs) removeIfCurrent(job *Job) bool {
	js.mu.Lock()
	defer js.mu.Unlock()
	if job == nil || js.byName[job.Name] != job {
		return false
	}
	delete(js.byName, job.Name)
	js.setFormerName(job.Name, "")
	js.sizes.Remove(job.Name, job.declaration())
	js.markChanged(job.Name)
	return true
}

func (js *Jobs) markChanged(name string) {
	js.changed[name] = struct{}{}
	js.signal.Send()
}

func (js *Jobs) get(name string) *Job {
	js.mu.Lock()
	defer js.mu.Unlock()
	return js.byName[name]
}

func (js *Jobs) has(name string) bool { return js.get(name) != nil }

func (js *Jobs) list() []*Job {
	js.mu.Lock()
	defer js.mu.Unlock()
	return slices.Collect(maps.Values(js.byName))
}

// listAffected returns the names of the changed jobs and, if the members have changed, of all registered jobs.
func (js *Jobs) listAffected(changes registry.Changes) []string {
	names := slices.Collect(maps.Keys(changes.Jobs))
	if changes.Members {
		js.mu.Lock()
		defer js.mu.Unlock()
		names = slices.AppendSeq(names, maps.Keys(js.byName))
	}
	return names
}

func (js *Jobs) takeChanged() map[string]struct{} {
	js.mu.Lock()
	defer js.mu.Unlock()
	changed := js.changed
	js.changed = map[string]struct{}{}
	return changed
}

package engine

import (
	"errors"
	"fmt"
	"maps"

	"github.com/shardjob/shardjob/registry"
)

// setFormerName requires js.mu.
func (js *Jobs) setFormerName(name, from string) {
	if from == "" {
		delete(js.formerNames, name)
		return
	}
	if js.formerNames == nil {
		js.formerNames = map[string]string{}
	}
	js.formerNames[name] = from
}

// ListFormerNames returns the RenamedFrom of each registered job that has one, by name.
func (js *Jobs) ListFormerNames() map[string]string {
	js.mu.Lock()
	defer js.mu.Unlock()
	return maps.Clone(js.formerNames)
}

// listRenamedFrom returns the registered jobs whose RenamedFrom is among sources.
func (js *Jobs) listRenamedFrom(sources map[string]struct{}) (names []string) {
	js.mu.Lock()
	defer js.mu.Unlock()
	for name, from := range js.formerNames {
		if _, isListed := sources[from]; isListed {
			names = append(names, name)
		}
	}
	return names
}

// CheckFormerName returns an error if job and a registered job would wait for each other, or claim one state. During
// Run that can be an intermediate state of a reload, so Health reports it instead.
func (in *Instance) CheckFormerName(job *Job) error {
	if in.started.Load() {
		return nil
	}
	const advice = "a name can be reused only in a later deploy, once its state has moved"
	js := in.Jobs
	js.mu.Lock()
	defer js.mu.Unlock()
	if js.byName[job.RenamedFrom] != nil {
		return fmt.Errorf("job %q: RenamedFrom: job %q is registered too; %s", job.Name, job.RenamedFrom, advice)
	}
	for name, from := range js.formerNames {
		switch {
		case from == job.Name:
			return fmt.Errorf("job %q: Name: it is the RenamedFrom of job %q; %s", job.Name, name, advice)
		case from == job.RenamedFrom && name != job.Name:
			return fmt.Errorf("job %q: RenamedFrom: %q is also that of job %q, and only one job can take its state", job.Name, from, name)
		}
	}
	return nil
}

// IsSameJob reports whether two names are equal, or are the old and the new name of one job, whether or not its state
// has moved yet.
func (in *Instance) IsSameJob(cache *registry.Cache, a, b string) bool {
	isRenamed := func(from, to string) bool {
		source, _ := cache.Job(from)
		target, _ := cache.Job(to)
		if source.Rename != nil {
			return source.Rename.From == from && source.Rename.To == to
		}
		if target.Active != nil { // a rename has ended, or has no effect
			return source.ActiveRev == 0 && target.Active.RenamedFrom() == from
		}
		registration, wait := in.Jobs.get(to), target.GetRenameWait()
		return registration != nil && registration.RenamedFrom == from || wait != nil && wait.From == from
	}
	return a == b || a != "" && b != "" && (isRenamed(a, b) || isRenamed(b, a) || cache.ResolveJob(a).Name == cache.ResolveJob(b).Name)
}

// checkRenameProgress returns nil if a job that a rename holds will run without an operator. A rolling deploy must then
// proceed, or the instances that have the old name would never stop.
func checkRenameProgress(job *registry.Job) error {
	switch wait := job.GetRenameWait(); {
	case job.Rename.IsMoving() && job.Rename.To == job.Name, wait != nil && !wait.IsConflict:
		return nil
	case wait != nil:
		return fmt.Errorf("job %q does not run, because %s", job.Name, wait.Reason)
	}
	return errors.Join(append([]error{fmt.Errorf("job %q is not stored yet", job.Name)}, job.Unreadable()...)...)
}

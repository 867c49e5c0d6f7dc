package engine

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
)

// conflictsWith reports whether the registration's handler must not run under the job's active settings: it has
// another task, or only one of the two is continuous. A continuous handler would never end a fire, and any other
// would be restarted without end.
func (j *Job) conflictsWith(job *registry.Job) bool {
	return job.ConflictsWith(j.TaskDigest) || job.Active != nil && job.Active.Modes().Continuous != j.Continuous
}

// findIncumbents returns the other instances that run the job with settings that conflict with registration.
func (in *Instance) findIncumbents(registration *Job, job *registry.Job, servers *registry.Servers) []string {
	if !registration.conflictsWith(job) {
		return nil
	}
	declarations := job.CompareDeclarations(servers)
	ids := declarations.Agreeing
	if job.ConflictsWith(registration.TaskDigest) {
		ids = declarations.Incumbents
	}
	// After Replace, this instance's catalog still has its previous declaration.
	return slices.DeleteFunc(ids, func(id string) bool { return id == in.ID })
}

// findIncapable returns the other instances that declare the job and lack a capability that registration adds. Its
// spec must not be stored while there are any: they may hold items, and an older release would run those under
// settings that it cannot interpret.
func (in *Instance) findIncapable(registration *Job, job *registry.Job, servers *registry.Servers) (ids []string) {
	if len(registration.RequiredLabels) == 0 || job.Active == nil {
		return nil
	}
	activeLabels := job.Active.RequiredLabels()
	added := slices.DeleteFunc(slices.Clone(registration.RequiredLabels), func(label string) bool { return slices.Contains(activeLabels, label) })
	for _, instance := range servers.Instances {
		if _, has := instance.LookupJob(job.Name); has && instance.ID != in.ID && !instance.HasLabels(added) {
			ids = append(ids, instance.ID)
		}
	}
	return ids
}

// isSpecBlocked reports whether registration's spec cannot be stored, however many instances declare it.
func (in *Instance) isSpecBlocked(registration *Job, job *registry.Job, servers *registry.Servers) bool {
	return len(in.findIncumbents(registration, job, servers)) > 0 || len(in.findIncapable(registration, job, servers)) > 0
}

// shouldStoreSpec reports whether registration's spec must replace the stored one.
func (in *Instance) shouldStoreSpec(registration *Job, job *registry.Job, servers *registry.Servers) bool {
	stored, exists := job.Keys.Lookup(record.KeySpec)
	return stored != registration.Spec && hasSpecPlurality(registration, stored, exists, servers) && !in.isSpecBlocked(registration, job, servers)
}

// isExcluded reports whether the job's active settings conflict with registration and cannot be replaced. The
// instance then declares no spec, so no leader assigns items to it.
func (in *Instance) isExcluded(registration *Job, job *registry.Job, servers *registry.Servers) bool {
	return registration.conflictsWith(job) && in.isSpecBlocked(registration, job, servers)
}

// canRun reports whether this instance has the task, the mode and the capabilities of the active settings. An
// assignment does not prove that, since it can be older than the settings.
func (in *Instance) canRun(registration *Job, job *registry.Job) bool {
	if registration != nil && registration.conflictsWith(job) {
		return false
	}
	labels := job.Active.RequiredLabels()
	return labels == nil || new(in.liveRecord.getRecord()).HasLabels(labels)
}

// declareCapabilities adds registration's required labels to the live record. A build that registers a job with a
// capability implements it.
func (in *Instance) declareCapabilities(registration *Job) {
	for _, label := range registration.RequiredLabels {
		in.liveRecord.update(func(r *record.Instance) {
			labels := map[string]string{label: "true"}
			maps.Copy(labels, r.Labels)
			r.Labels = labels
		})
	}
}

// reportConflicts reports each registration that conflicts with etcd to Health and the log.
func (in *Instance) reportConflicts(ctx context.Context, cache *registry.Cache) {
	reported := map[string]struct{}{}
	cache.Reconcile(ctx, func(error) {}, func(changes registry.Changes) (time.Duration, error) {
		servers := cache.Servers()
		for _, name := range slices.AppendSeq(in.Jobs.listAffected(changes), maps.Keys(reported)) {
			job, _ := cache.Job(name)
			err := in.checkConflicts(job, servers)
			if _, wasReported := reported[name]; err != nil || wasReported {
				in.health.set("registration of job "+name, err)
			}
			if reported[name] = struct{}{}; err == nil {
				delete(reported, name)
			}
		}
		return 0, nil
	})
}

// checkConflicts returns an error if the job does not run as this instance registered it.
func (in *Instance) checkConflicts(job *registry.Job, servers *registry.Servers) error {
	registration, self := in.Jobs.get(job.Name), servers.Instance(in.ID)
	stored, exists := job.Keys.Lookup(record.KeySpec)
	if registration == nil || self == nil || self.Draining || !exists || job.Deleted() || stored == registration.Spec && registration.TaskDigest == "" {
		return nil
	}
	const advice = "unless a deploy is in progress, rename one of the two jobs"
	if ids := in.findIncumbents(registration, job, servers); len(ids) > 0 {
		if !job.ConflictsWith(registration.TaskDigest) {
			return fmt.Errorf("this instance does not run the job, because Continuous is %t here and %t on %s; %s",
				registration.Continuous, !registration.Continuous, record.FormatInstances(ids), advice)
		}
		return fmt.Errorf("this instance does not run the job, because a different task has that name on %s; %s", record.FormatInstances(ids), advice)
	}
	var errs []error
	declarations := job.CompareDeclarations(servers)
	if ids := declarations.Conflicting; len(ids) > 0 && registration.TaskDigest == job.TaskDigest() && !slices.Contains(ids, in.ID) {
		errs = append(errs, fmt.Errorf("a different task with the job's name does not run on %s; %s", record.FormatInstances(ids), advice))
	}
	specDigest, _ := self.LookupJob(job.Name)
	if ids := in.findIncapable(registration, job, servers); len(ids) > 0 {
		errs = append(errs, fmt.Errorf("its settings are not active, because they require %s, which is missing on %s",
			strings.Join(registration.RequiredLabels, ", "), record.FormatInstances(ids)))
	} else if stored != registration.Spec && specDigest == registration.Digest && len(declarations.Agreeing) > 0 && !hasSpecPlurality(registration, stored, exists, servers) {
		errs = append(errs, fmt.Errorf("its settings are outvoted: the job runs with the %s declared by %s, until more instances declare this one's",
			strings.Join(listChangedSettings(stored, registration.Spec), ", "), record.FormatInstances(declarations.Agreeing)))
	}
	return errors.Join(errs...)
}

// listChangedSettings returns the names of the members in which two specs differ.
func listChangedSettings(storedSpec, ownSpec string) (names []string) {
	var stored, own map[string]json.RawMessage
	_, _ = json.Unmarshal([]byte(storedSpec), &stored), json.Unmarshal([]byte(ownSpec), &own) // instances encoded both
	for _, name := range slices.Compact(slices.Sorted(slices.Values(slices.AppendSeq(slices.Collect(maps.Keys(stored)), maps.Keys(own))))) {
		if string(stored[name]) != string(own[name]) {
			names = append(names, name)
		}
	}
	return names
}

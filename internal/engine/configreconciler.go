package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"maps"
	"time"

	"github.com/shardjob/shardjob/internal/model/jobconfig"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
	"github.com/shardjob/shardjob/registry/itemstore"
)

const (
	// reconcileFallbackDelay is how long an instance waits for a job's primary reconciler before it reconciles the
	// job itself.
	reconcileFallbackDelay = 200 * time.Millisecond
	// reshardRecheckInterval is how often a count change that is in progress, deferred or refused is merged again.
	reshardRecheckInterval = 2 * time.Second
)

// configReconciler merges the spec and the operator keys of each registered job into its active key, and converts
// trigger keys into requests.
type configReconciler struct {
	*Instance
	session *registry.Session
	cache   *registry.Cache
	// pending maps each job to check to the time since which it has needed reconciling. A future time is when its
	// pending count change is merged again.
	pending map[string]time.Time
}

func (in *Instance) runConfigReconciler(ctx context.Context, session *registry.Session, cache *registry.Cache) {
	reconciler := configReconciler{Instance: in, session: session, cache: cache, pending: map[string]time.Time{}}
	report := in.health.newReporter("reconciling job configs")
	cache.Reconcile(ctx, report, func(changes registry.Changes) (time.Duration, error) { return reconciler.reconcile(ctx, changes) })
}

func (r *configReconciler) reconcile(ctx context.Context, changes registry.Changes) (requeueAfter time.Duration, err error) {
	for _, name := range r.Jobs.listAffected(changes) {
		if since, isPending := r.pending[name]; !isPending || time.Until(since) > 0 && r.isBroadcast(name) {
			r.pending[name] = time.Now()
		}
	}
	servers := r.cache.Servers()
	var updates []registry.ConfigUpdate
	for name, since := range r.pending {
		job, _ := r.cache.Job(name)
		spec, needed := r.needsUpdate(job, servers)
		if !needed {
			delete(r.pending, name)
			continue
		}
		if requeueAfter = cmp.Or(requeueAfter, reconcileFallbackDelay); time.Until(since) > 0 {
			requeueAfter = min(requeueAfter, max(time.Until(since), time.Millisecond))
		}
		isDeferred := job.Reconciled && spec == "" && job.TriggerRev == 0 && time.Until(since) > 0
		if isDeferred || time.Since(since) < reconcileFallbackDelay && !r.isPrimary(name, servers) {
			continue
		}
		update, updateErr := r.buildUpdate(ctx, job, spec)
		if updateErr != nil {
			delete(r.pending, name) // until it changes, or the failed pass is retried
			err = errors.Join(err, fmt.Errorf("job %q: %w", name, updateErr))
		} else if update.Spec != "" || update.Active != nil || update.Trigger != nil {
			updates = append(updates, update)
		}
	}
	if len(r.pending) == 0 {
		r.pending = map[string]time.Time{} // a map never shrinks, and this one has held every job
	}
	rev, updateErr := r.session.UpdateConfigs(ctx, updates)
	r.cache.AwaitConfig(ctx, rev)
	return requeueAfter, errors.Join(err, updateErr)
}

// needsUpdate reports whether this instance can and should update a job's config. It returns the instance's spec if
// that must replace the stored one.
func (r *configReconciler) needsUpdate(job *registry.Job, servers *registry.Servers) (spec string, needed bool) {
	registration, self := r.Jobs.get(job.Name), servers.Instance(r.ID)
	if registration == nil || self == nil || self.Skewed || job.Deleted() || job.Active == nil && job.ActiveRev != 0 {
		return "", false
	}
	if digest, _ := self.LookupJob(job.Name); digest != registration.Digest || !self.HasLabels(registration.RequiredLabels) {
		return "", false
	}
	if r.shouldStoreSpec(registration, job, servers) {
		return registration.Spec, true
	}
	return "", r.isActiveStale(job) || servers.HasOtherMembers(job) || job.TriggerRev != 0 && len(job.Requests) < record.MaxRequests
}

// isActiveStale reports whether the job's active key must be merged again.
func (r *configReconciler) isActiveStale(job *registry.Job) bool {
	return !job.Reconciled || jobconfig.IsFutureDated(job.Active, r.nowMillis()) || jobconfig.HasPendingCount(job.Active)
}

// hasSpecPlurality reports whether more instances declare registration's spec than the stored one, and no other spec
// has more. A canary thus changes nothing, and a rollback works.
func hasSpecPlurality(registration *Job, stored string, exists bool, servers *registry.Servers) bool {
	if exists {
		if _, err := record.Decode[record.Spec]([]byte(stored)); err != nil {
			return false // it may be a newer release's
		}
	}
	votes := map[string]int{}
	for _, instance := range servers.Instances {
		if digest, _ := instance.LookupJob(registration.Name); digest != "" && !instance.Draining {
			votes[digest]++
		}
	}
	for digest, voteCount := range votes {
		if voteCount > votes[registration.Digest] || voteCount == votes[registration.Digest] && digest < registration.Digest {
			return false
		}
	}
	return votes[registration.Digest] > votes[record.Digest(stored)]
}

// isPrimary reports whether this instance is the first to reconcile the named job, which avoids contention between
// instances.
func (r *configReconciler) isPrimary(name string, servers *registry.Servers) bool {
	instances, registration := servers.Instances, r.Jobs.get(name)
	start := int(crc32.ChecksumIEEE([]byte(name)) % uint32(len(instances)))
	for i := range instances {
		instance := instances[(start+i)%len(instances)]
		if digest, _ := instance.LookupJob(name); registration != nil && digest == registration.Digest && instance.InService() {
			return instance.ID == r.ID
		}
	}
	return true
}

func (r *configReconciler) buildUpdate(ctx context.Context, job *registry.Job, spec string) (registry.ConfigUpdate, error) {
	change := registry.ConfigUpdate{Job: job, Spec: spec}
	keys := maps.Collect(job.Keys.All)
	if spec != "" {
		if change.Pause = jobconfig.NeedsDeclaredPause(spec, keys, job.Active); change.Pause {
			keys[record.KeyPaused] = "true"
		}
		keys[record.KeySpec] = spec
	}
	in, err := itemstore.ReadMergeInput(ctx, r.Registry, job, keys, r.cache.ConfigRev(), r.nowMillis)
	if err == nil {
		err = r.addMembers(ctx, &in, job)
	}
	if err != nil {
		return change, err
	}
	active, err := jobconfig.MergeConfig(in)
	switch {
	case err != nil:
		r.Log.Error("a job cannot start", "job", job.Name, "key", r.Registry.ConfigKey(job.Name, record.KeySpec), "error", err)
		delete(r.pending, job.Name) // only an edit can fix it
	case spec != "" || !job.Reconciled || !jobconfig.HasSameCounts(active, job.Active):
		change.Active = active
		change.KeepsStartOn = job.Active != nil && r.IsSameJob(r.cache, job.Active.StartOn(), active.StartOn())
	case job.TriggerRev == 0 || len(job.Requests) >= record.MaxRequests:
		r.pending[job.Name] = time.Now().Add(r.getRecheckDelay(job, in.Now))
	default:
		change.Trigger = &record.Request{Kind: record.KindTrigger, Created: in.Now, Fire: in.Now, WhilePaused: job.Active.Paused}
		return change, registry.SetRequestEpoch(change.Trigger, job.Active)
	}
	return change, nil
}

// Package rename moves a job's state to its new name, for shardjob.Job.RenamedFrom.
//
// Once no live instance has the old name, one transaction replaces the active key of both names with a record.Rename,
// which stops every release from running either. The keys then move in the order of their revisions, each deleted in
// the transaction that copies it, so any instance can resume. The last transaction stores the new name's settings,
// and leaves the record under the old name, where it stops an instance that was rolled back.
package rename

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/shardjob/shardjob/election"
	"github.com/shardjob/shardjob/internal/engine"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
)

// pollInterval is how often a move that waits checks its condition.
const pollInterval = 250 * time.Millisecond

// Controller starts the renames of an instance's jobs, reports why they wait, and resumes those of any job whose
// instance has left.
type Controller struct{ Instance *engine.Instance }

// reconciler is the state of a Controller in one session.
type reconciler struct {
	election.Env
	instance *engine.Instance
	reg      *registry.Registry

	renamed  map[string]struct{} // the names that have a record.Rename
	reported map[string]struct{} // the names for which the last pass had a record.RenameWait
	// mustFence is set after an error, when a write of the failed attempt can still apply.
	mustFence bool
	// ownedJobs is by owner. listOwnedJobs fills it at most once in a pass.
	ownedJobs map[string][]*registry.Job
}

// Run implements [election.Controller].
func (c Controller) Run(ctx context.Context, env election.Env) {
	r := &reconciler{Env: env, instance: c.Instance, reg: env.Term.Registry(), renamed: map[string]struct{}{}, reported: map[string]struct{}{}}
	report := env.NewReporter("renaming a job")
	env.Cache.Reconcile(ctx, func(err error) {
		if r.mustFence = err != nil; !errors.Is(err, errChanged) {
			report(err)
		}
	}, func(changes registry.Changes) (time.Duration, error) { return r.reconcile(ctx, changes) })
}

func (r *reconciler) reconcile(ctx context.Context, changes registry.Changes) (requeueAfter time.Duration, err error) {
	for name := range changes.Jobs {
		if job, _ := r.Cache.Job(name); job.Rename != nil {
			r.renamed[name] = struct{}{}
		} else {
			delete(r.renamed, name)
		}
	}
	formerNames := r.instance.Jobs.ListFormerNames()
	if len(formerNames)+len(r.renamed)+len(r.reported) == 0 {
		return 0, nil
	}
	defer func() { r.ownedJobs = nil }()
	servers := r.Cache.Servers()
	if err := r.startRenames(ctx, formerNames, servers); err != nil {
		return 0, err
	}
	for _, name := range slices.Sorted(maps.Keys(r.renamed)) {
		job, _ := r.Cache.Job(name)
		if rename := job.Rename; rename.IsMoving() && rename.To == name && rename.Owner == "" && r.isMover(rename, servers) {
			isDone, moveErr := r.moveJob(ctx, rename.From, rename.To)
			if err = errors.Join(err, moveErr); !isDone {
				requeueAfter = pollInterval
			}
		}
	}
	return requeueAfter, err
}

// isMover reports whether this instance moves the keys of rename, or the one that did has left.
func (r *reconciler) isMover(rename *record.Rename, servers *registry.Servers) bool {
	if rename.Lease == r.Session.Lease {
		return true
	}
	return !slices.ContainsFunc(servers.Instances, func(i *registry.Instance) bool { return i.Lease == rename.Lease })
}

// startRenames starts each rename that nothing blocks, and reports why the instance's other held jobs wait.
func (r *reconciler) startRenames(ctx context.Context, formerNames map[string]string, servers *registry.Servers) error {
	self := servers.Instance(r.Session.ID)
	if self == nil || self.Draining {
		return nil
	}
	var writes []*etcdkv.Write
	reported := map[string]struct{}{}
	names := slices.AppendSeq(slices.AppendSeq(slices.Collect(maps.Keys(formerNames)), maps.Keys(r.renamed)), maps.Keys(r.reported))
	slices.Sort(names)
	for _, name := range slices.Compact(names) {
		job, _ := r.Cache.Job(name)
		spec, from := r.instance.Host.LookupSpec(name), formerNames[name]
		var wait *record.RenameWait
		if spec != "" && !job.Rename.IsMoving() && !job.Deleted() && r.Cache.IsHeldByRename(job, from, servers) {
			source, _ := r.Cache.Job(from)
			if wait = r.findBlocker(source, job, spec, servers); wait == nil {
				writes = append(writes, r.buildStart(source, job, spec, record.NewRename(from, name, r.Now()), servers))
				continue
			}
			reported[name] = struct{}{}
		}
		if write := r.reportWait(job, wait); write != nil {
			writes = append(writes, write)
		}
	}
	maps.Copy(r.reported, reported)
	_, rev, err := r.Term.Apply(ctx, writes...)
	if err == nil {
		r.reported = reported
		r.Cache.AwaitConfig(ctx, rev)
	}
	return err
}

// reportWait passes a conflict to Health, and returns the write that makes wait, which may be nil, the job's stored
// one. It returns nil if that is stored already, or another instance has stored its own.
func (r *reconciler) reportWait(job *registry.Job, wait *record.RenameWait) *etcdkv.Write {
	var conflict error
	if wait != nil && wait.IsConflict {
		conflict = fmt.Errorf("this instance does not run the job, because %s", wait.Reason)
	}
	r.instance.ReportError("name of job "+job.Name, conflict)

	write, key, stored := &etcdkv.Write{}, r.reg.ConfigKey(job.Name, record.KeyRenameWait), job.GetRenameWait()
	switch {
	case wait == nil && stored == nil, stored != nil && (stored.Instance != r.Session.ID || wait != nil && *wait == *stored):
		return nil
	case wait == nil:
		write.Delete(key)
	default:
		write.Put(key, record.Encode(wait), r.Session.WithLease())
		r.Log.Info("a job waits for its rename", "job", job.Name, "reason", wait.Reason)
	}
	write.Guard(r.reg.ConfigUnchanged(job)...)
	return write
}

// listOwnedJobs returns the jobs that owner has under its name, including those whose keys are moving with it.
func (r *reconciler) listOwnedJobs(owner string) []*registry.Job {
	if r.ownedJobs == nil {
		r.ownedJobs = map[string][]*registry.Job{}
		for _, job := range r.Cache.Jobs() {
			if owner := getOwner(job); owner != "" {
				r.ownedJobs[owner] = append(r.ownedJobs[owner], job)
			}
		}
	}
	return r.ownedJobs[owner]
}

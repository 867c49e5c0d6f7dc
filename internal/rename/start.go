package rename

import (
	"errors"
	"fmt"
	"strings"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/timerstore"
	"github.com/shardjob/shardjob/registry"
)

// getOwner returns the job that owns job and prefixes its name, or "". A job whose keys are moving away keeps its owner.
func getOwner(job *registry.Job) (owner string) {
	if job.Active != nil {
		owner = job.Active.Owner()
	} else if job.Rename.IsMoving() && job.Rename.From == job.Name {
		owner = job.Rename.Owner
	}
	if !strings.HasPrefix(job.Name, owner+".") {
		return ""
	}
	return owner
}

// getOwnedName returns the new name of the job called owned, when its owner is renamed.
func getOwnedName(owned, from, to string) string { return to + strings.TrimPrefix(owned, from) }

// decodeSettings returns the settings in a spec, which are zero if it is unreadable.
func decodeSettings(spec string) *record.Settings {
	if decoded, err := record.Decode[record.Spec]([]byte(spec)); err == nil {
		return &decoded.Settings
	}
	return &record.Settings{}
}

// findBlocker returns why the state of source cannot move to target, which a rename holds, or nil if it can. spec is
// the instance's for target.
func (r *reconciler) findBlocker(source, target *registry.Job, spec string, servers *registry.Servers) *record.RenameWait {
	wait := &record.RenameWait{From: source.Name, Instance: r.Session.ID}
	if wait.Reason = describeConflict(source, target); wait.Reason != "" {
		wait.IsConflict = true
		return wait
	}
	if owner := getOwner(source); owner != "" && decodeSettings(spec).Owner() != "" {
		if ownerJob, _ := r.Cache.Job(owner); ownerJob.Active != nil || ownerJob.Rename.IsMoving() {
			wait.Reason = fmt.Sprintf("its state moves with that of workflow %q, which has not been renamed yet", owner)
			return wait
		}
	}
	if wait.Reason = describeDelay(source, servers); wait.Reason != "" {
		return wait
	}
	for _, owned := range r.listOwnedJobs(source.Name) {
		if wait.Reason, wait.IsConflict = r.describeOwnedBlocker(owned, source.Name, target.Name, servers); wait.Reason != "" {
			return wait
		}
	}
	return nil
}

// describeOwnedBlocker returns why owned cannot move with its owner from one name to another, or "".
func (r *reconciler) describeOwnedBlocker(owned *registry.Job, from, to string, servers *registry.Servers) (reason string, isConflict bool) {
	target, _ := r.Cache.Job(getOwnedName(owned.Name, from, to))
	if err := record.CheckName(target.Name); err != nil {
		return fmt.Sprintf("the new name of job %q %v; delete that job, or choose a shorter name", owned.Name, err), true
	}
	if conflict := describeConflict(owned, target); conflict != "" {
		return conflict, true
	}
	if target.Deleted() || target.Rename.IsMoving() {
		return fmt.Sprintf("job %q is being deleted or renamed", target.Name), false
	}
	return describeDelay(owned, servers), false
}

// describeConflict returns why only an operator or another declaration can let target run, or "".
func describeConflict(source, target *registry.Job) string {
	isSourceGone := source.Rename != nil && !source.Rename.IsMoving()
	switch {
	case target.Rename != nil && !target.Rename.IsMoving() && (source.ActiveRev == 0 || isSourceGone):
		return registry.DescribeFormerName(target.Rename)
	case isSourceGone:
		return fmt.Sprintf("the state of its former name %q has moved to job %q; rename it from that job, or remove its former name to start a new job", source.Name, source.Rename.To)
	case source.Deleted() || source.Rename != nil || source.ActiveRev == 0:
		return ""
	case source.Active == nil:
		return fmt.Sprintf("job %q is damaged (%v); repair or delete it", source.Name, errors.Join(source.Unreadable()...))
	case timerstore.IsQueue(source.Active):
		return fmt.Sprintf("its former name %q is a timer queue, which cannot be renamed, since its clients address it by name", source.Name)
	case target.ActiveRev != 0 && target.Rename == nil:
		return fmt.Sprintf("both %[1]q and its former name %[2]q have state; delete the job whose state is not needed, or remove the former name to run both", target.Name, source.Name)
	}
	return ""
}

// describeDelay returns what must end before the state of source can move, or "".
func describeDelay(source *registry.Job, servers *registry.Servers) string {
	var ids []string
	for _, instance := range servers.Instances {
		if _, hasJob := instance.LookupJob(source.Name); hasJob {
			ids = append(ids, instance.ID)
		}
	}
	switch {
	case len(ids) > 0:
		return fmt.Sprintf("job %q is still registered on %s; its state moves once no instance has that name", source.Name, record.FormatInstances(ids))
	case source.Deleted() || source.Active == nil:
		return fmt.Sprintf("job %q is being deleted or renamed", source.Name)
	}
	return ""
}

// buildStart returns the write that starts rename, unless either job or any instance's catalog has changed. No
// instance holds an item of a job that is not in its catalog, and the write fails the guard of every later claim.
func (r *reconciler) buildStart(source, target *registry.Job, spec string, rename record.Rename, servers *registry.Servers) *etcdkv.Write {
	reg, write := r.reg, &etcdkv.Write{}
	write.Guard(reg.ConfigUnchanged(source)...)
	write.Guard(reg.ConfigUnchanged(target)...)
	write.Guard(etcdkv.UnchangedSince(reg.CatalogsKey(), etcdkv.PrefixEnd(reg.CatalogsKey()), servers.Rev))
	rename.KeepsStartOn = r.instance.IsSameJob(r.Cache, source.Active.StartOn(), decodeSettings(spec).StartOn())

	atSource, atTarget := rename, rename
	atSource.Active, atTarget.Lease = source.Active, r.Session.Lease
	write.Put(reg.ConfigKey(source.Name, record.KeyActive), record.Encode(&atSource))
	write.Put(reg.ConfigKey(target.Name, record.KeyActive), record.Encode(&atTarget))
	write.Put(reg.ConfigKey(target.Name, record.KeySpec), spec)
	write.Delete(reg.ConfigKey(target.Name, record.KeyRenameWait))
	reg.PrepareRename(write, source.Name, target.Name)
	return write
}

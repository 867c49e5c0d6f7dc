package registry

import (
	"context"
	"fmt"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
)

// ConfigUpdate is a change to a job's config that was computed from the cached Job.
type ConfigUpdate struct {
	Job *Job
	// Spec and Active replace the stored ones if they are set.
	Spec   string
	Active *record.Active
	// Pause sets the operator key "paused", for a Spec that declares a pause.
	Pause bool
	// KeepsStartOn is set if Active starts on the same job as the stored one, possibly under another name.
	KeepsStartOn bool
	// Trigger, if set, replaces the trigger key.
	Trigger *record.Request
}

// ConfigUnchanged holds while no key under config/<job>/ is newer than the cached job.
func (r *Registry) ConfigUnchanged(job *Job) []clientv3.Cmp {
	prefix := r.ConfigKey(job.Name, "")
	return []clientv3.Cmp{etcdkv.UnchangedSince(prefix, etcdkv.PrefixEnd(prefix), job.Rev), etcdkv.ModifiedAt(prefix+record.KeyActive, job.ActiveRev)}
}

// UpdateConfigs applies each update whose job is unchanged in etcd. It returns the revision of the last applied
// update, or zero.
func (s *Session) UpdateConfigs(ctx context.Context, updates []ConfigUpdate) (int64, error) {
	reg := s.reg
	restores, err := s.planPauseRestores(ctx, updates)
	if err != nil {
		return 0, err
	}
	writes := make([]*etcdkv.Write, len(updates))
	for i, change := range updates {
		if writes[i] = restores[change.Job.Name]; writes[i] != nil {
			continue // the next pass updates the job from the restored keys
		}
		u, name := &etcdkv.Write{}, change.Job.Name
		u.Guard(reg.ConfigUnchanged(change.Job)...)
		if change.Spec != "" {
			u.Put(reg.ConfigKey(name, record.KeySpec), change.Spec)
		}
		if change.Pause {
			reg.PutDeclaredPause(u, name, s.ID)
		}
		if change.Active != nil {
			u.Put(reg.ConfigKey(name, record.KeyActive), record.Encode(change.Active))
			if err := reg.updateStartOn(ctx, u, change.Job, change.Active, change.KeepsStartOn); err != nil {
				return 0, err
			}
		}
		if change.Trigger != nil {
			u.Guard(etcdkv.ModifiedAt(reg.ConfigKey(name, record.KeyTrigger), change.Job.TriggerRev))
			u.Delete(reg.ConfigKey(name, record.KeyTrigger))
			change.Trigger.MayRepeat = change.Job.TriggerRev <= s.Restoration.Rev
			u.Put(reg.RequestKey(name, fmt.Sprint("key-", change.Job.TriggerRev+s.Restoration.TokenOffset)), record.Encode(change.Trigger))
		}
		writes[i] = u
	}
	_, rev, err := reg.KV.Apply(ctx, []clientv3.Cmp{s.LiveGuard()}, writes...)
	return rev, err
}

// PutDeclaredPause adds to write the pause of a job whose spec declares one, and its audit entry.
func (r *Registry) PutDeclaredPause(write *etcdkv.Write, job, instanceID string) {
	write.Put(r.ConfigKey(job, record.KeyPaused), "true")
	r.AddAuditEntry(write, record.AuditEntry{
		Source: record.SourceInstance, Actor: instanceID, Action: "pause", Job: job, Target: record.KeyPaused, Reason: "the job is declared as paused",
	})
}

// MarkDeleted starts the deletion of jobs, in order, and stores a tombstone for each that is paused or has disabled
// items. Their instances release them, and DeleteJobKeys then deletes their keys.
func (r *Registry) MarkDeleted(ctx context.Context, jobs ...*Job) error {
	pauses, err := r.ReadPauses(ctx, jobs...)
	if err != nil {
		return err
	}
	commands := make([]Command, len(jobs))
	hasTombstone := false
	for i, job := range jobs {
		write, key := &etcdkv.Write{}, r.ConfigKey(job.Name, record.KeyDeleted)
		commands[i] = Command{write, record.AuditEntry{Action: "delete", Job: job.Name}}
		write.Guard(etcdkv.CreatedAt(key, 0))
		write.Put(key, "true")
		if tombstone := newTombstone(job); tombstone != nil {
			hasTombstone, tombstone.PauseScope = true, pauses[job.Name].Scope
			write.Put(r.tombstoneKey(job.Name), record.Encode(tombstone))
		} else {
			write.Delete(r.tombstoneKey(job.Name))
		}
	}
	if _, _, err := r.Commit(ctx, commands...); err != nil || !hasTombstone {
		return err
	}
	return r.trimTombstones(ctx, record.MaxTombstones)
}

// DeleteJobKeys deletes every key of each job, if it is marked as deleted and neither its config nor any instance's
// catalog has changed since job and servers were read. ledger.Purge decides when that is safe.
func (r *Registry) DeleteJobKeys(ctx context.Context, servers *Servers, jobs ...*Job) error {
	var writes []*etcdkv.Write
	for _, job := range jobs {
		u := &etcdkv.Write{}
		u.Guard(r.ConfigUnchanged(job)...)
		u.Guard(clientv3.Compare(clientv3.Version(r.ConfigKey(job.Name, record.KeyDeleted)), ">", 0))
		u.Guard(etcdkv.UnchangedSince(r.CatalogsKey(), etcdkv.PrefixEnd(r.CatalogsKey()), servers.Rev))
		for _, prefix := range append(r.ListStatePrefixes(job.Name), r.ConfigKey(job.Name, "")) {
			u.Delete(prefix, clientv3.WithPrefix())
		}
		u.Delete(r.assignmentKey(job.Name))
		u.Delete(r.LastEditKey(r.ConfigKey(job.Name, "")), clientv3.WithPrefix())
		writes = append(writes, u)
	}
	_, _, err := r.KV.Apply(ctx, nil, writes...)
	return err
}

// ReadActives returns the active settings of jobs, by name. It omits missing and unreadable ones.
func (r *Registry) ReadActives(ctx context.Context, jobs []string) (map[string]*record.Active, error) {
	actives, fetches := map[string]*record.Active{}, make([]etcdkv.Fetch, len(jobs))
	for i, job := range jobs {
		fetches[i] = etcdkv.Fetch{Key: r.ConfigKey(job, record.KeyActive), Found: func(kv *mvccpb.KeyValue) {
			if active, err := etcdkv.Decode[record.Active](kv); err == nil {
				actives[job] = active
			}
		}}
	}
	return actives, r.KV.Fetch(ctx, fetches)
}

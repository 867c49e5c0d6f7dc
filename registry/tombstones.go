package registry

import (
	"cmp"
	"context"
	"slices"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/jobconfig"
	"github.com/shardjob/shardjob/internal/model/record"
)

// newTombstone returns the pause state in the job's operator keys, which can be ahead of Active, or
// nil if neither the job nor an item is paused.
func newTombstone(job *Job) *record.Tombstone {
	lastValid := cmp.Or(job.Active, &record.Active{})
	tombstone := &record.Tombstone{}
	var err error
	if value, exists := job.Keys.Lookup(record.KeyPaused); exists {
		if tombstone.Paused, err = jobconfig.ParseBool(value); err != nil {
			tombstone.Paused = lastValid.Paused
		}
	}
	if tombstone.Disabled, err = record.ParseItems(jobconfig.TrimValue(job.Keys.Get(record.KeyDisabled))); err != nil {
		tombstone.Disabled = lastValid.Disabled
	}
	if !tombstone.Paused && len(tombstone.Disabled) == 0 {
		return nil
	}
	return tombstone
}

// trimTombstones deletes all but the newest limit tombstones.
func (r *Registry) trimTombstones(ctx context.Context, limit int) error {
	var kvs []*mvccpb.KeyValue
	if _, err := r.KV.Scan(ctx, etcdkv.Prefix(r.tombstoneKey("")), 0, func(kv *mvccpb.KeyValue) { kvs = append(kvs, kv) }, clientv3.WithKeysOnly()); err != nil {
		return err
	}
	slices.SortFunc(kvs, func(a, b *mvccpb.KeyValue) int { return cmp.Compare(a.ModRevision, b.ModRevision) })
	var writes []*etcdkv.Write
	for _, kv := range kvs[:max(0, len(kvs)-limit)] {
		writes = append(writes, etcdkv.DeleteUnchanged(string(kv.Key), kv.ModRevision))
	}
	_, _, err := r.KV.Apply(ctx, nil, writes...)
	return err
}

// planPauseRestores returns, by job name, a write for each new job in updates that has a tombstone. The write
// converts the tombstone to operator keys, and must precede the job's first Active.
func (s *Session) planPauseRestores(ctx context.Context, updates []ConfigUpdate) (map[string]*etcdkv.Write, error) {
	r, restores := s.reg, map[string]*etcdkv.Write{}
	var fetches []etcdkv.Fetch
	for _, change := range updates {
		if job := change.Job; job.ActiveRev == 0 {
			fetches = append(fetches, etcdkv.Fetch{Key: r.tombstoneKey(job.Name), Found: func(kv *mvccpb.KeyValue) { restores[job.Name] = r.newPauseRestore(s.ID, job, kv) }})
		}
	}
	return restores, r.KV.Fetch(ctx, fetches)
}

func (r *Registry) newPauseRestore(instance string, job *Job, kv *mvccpb.KeyValue) *etcdkv.Write {
	tombstone, err := etcdkv.Decode[record.Tombstone](kv)
	if err != nil {
		tombstone = &record.Tombstone{Paused: true} // a tombstone exists only if something was paused
	}
	u := etcdkv.DeleteUnchanged(string(kv.Key), kv.ModRevision)
	u.Guard(r.ConfigUnchanged(job)...)
	// A key that an operator has written since the deletion takes precedence.
	if _, exists := job.Keys.Lookup(record.KeyPaused); tombstone.Paused && !exists {
		r.PutPause(u, job.Name, tombstone.PauseScope)
	}
	if _, exists := job.Keys.Lookup(record.KeyDisabled); len(tombstone.Disabled) > 0 && !exists {
		u.Put(r.ConfigKey(job.Name, record.KeyDisabled), tombstone.Disabled.String())
	}
	if len(u.Ops) > 1 {
		entry := record.AuditEntry{Source: record.SourceInstance, Actor: instance, Action: "pause", Job: job.Name, Reason: "it was paused when the job was deleted"}
		if !tombstone.Paused {
			entry.Detail = "items " + tombstone.Disabled.String()
		}
		r.AddAuditEntry(u, entry)
	}
	return u
}

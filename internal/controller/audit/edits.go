package audit

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
)

// edit is a put or a delete of an operator key.
type edit struct {
	key, value string
	isDelete   bool
	rev        int64
	// isAudited is set if it needs no entry: it has one, or is not an operator's.
	isAudited bool
	// netChangeRev is set if it was found by comparing the keys at that revision with their last recorded edits.
	netChangeRev int64
}

// splitConfigKey returns the job and the setting of key. Both are empty unless key is under a valid job's config.
func (r *recorder) splitConfigKey(key string) (job, name string) {
	path, isConfig := strings.CutPrefix(key, r.reg.Prefixes.Config)
	if job, name, hasName := strings.Cut(path, "/"); isConfig && hasName && record.CheckName(job) == nil {
		return job, name
	}
	return "", ""
}

// isShutdownKey reports whether key asks an instance to stop. The instance or the leader deletes such a key.
func (r *recorder) isShutdownKey(key string) bool {
	return strings.HasPrefix(key, r.reg.ShutdownKey(""))
}

// selectEdits returns the edits among events, which consist of whole revisions.
func (r *recorder) selectEdits(events []*clientv3.Event) (edits []edit) {
	type purge struct {
		job string
		rev int64
	}
	isPurged := map[purge]bool{}
	for _, event := range events {
		key := string(event.Kv.Key)
		if r.reg.IsOperatorKey(key) {
			edits = append(edits, edit{key: key, value: string(event.Kv.Value), isDelete: etcdkv.IsDelete(event), rev: event.Kv.ModRevision})
		} else if job, name := r.splitConfigKey(key); name == record.KeyDeleted && etcdkv.IsDelete(event) {
			isPurged[purge{job, event.Kv.ModRevision}] = true
		}
	}
	for i, e := range edits {
		job, _ := r.splitConfigKey(e.key)
		edits[i].isAudited = e.isDelete && (isPurged[purge{job, e.rev}] || r.isShutdownKey(e.key))
	}
	return edits
}

// markAuditedEdits sets isAudited for each edit whose transaction also stored an entry, or turned a trigger key into a
// request.
func (r *recorder) markAuditedEdits(ctx context.Context, edits []edit) error {
	for len(edits) > 0 {
		rev := edits[0].rev
		var ranges []etcdkv.Range
		var owners []*edit
		for ; len(edits) > 0 && edits[0].rev == rev; edits = edits[1:] {
			e := &edits[0]
			if !e.isAudited && r.reg.HasLastEdit(e.key) {
				ranges, owners = append(ranges, etcdkv.Key(r.reg.LastEditKey(e.key))), append(owners, e)
			}
			if job, name := r.splitConfigKey(e.key); name == record.KeyTrigger && e.isDelete {
				ranges, owners = append(ranges, etcdkv.Prefix(r.reg.RequestKey(job, triggerKeyRequestPrefix))), append(owners, e)
			}
		}
		found, _, err := r.reg.KV.ReadAt(ctx, rev, ranges...)
		if err != nil {
			return err
		}
		for i, e := range owners {
			e.isAudited = e.isAudited || slices.ContainsFunc(found[i], func(kv *mvccpb.KeyValue) bool { return kv.ModRevision == rev })
		}
	}
	return nil
}

// recordNetChanges moves the cursor to rev without etcd's history. It records each key that was put since the cursor
// or deleted since its last recorded edit.
func (r *recorder) recordNetChanges(ctx context.Context, rev int64) error {
	// The last edits must include those that were stored with the cursor.
	rev = max(rev, r.cursorRev)
	edits, err := r.findNetChanges(ctx, rev)
	if err != nil {
		return err
	}
	// Until the last write the cursor keeps its value, and the stored last edits prevent a repetition.
	for ; len(edits) > maxEditsPerWrite; edits = edits[maxEditsPerWrite:] {
		if err := r.storeEdits(ctx, edits[:maxEditsPerWrite], r.cursor.Rev, 0); err != nil {
			return err
		}
	}
	return r.storeEdits(ctx, edits, rev, 0)
}

func (r *recorder) findNetChanges(ctx context.Context, rev int64) (edits []edit, err error) {
	lastEditPrefix, lastEdits := r.reg.LastEditKey(r.prefix), map[string]*mvccpb.KeyValue{}
	if _, err := r.reg.KV.Scan(ctx, etcdkv.Prefix(lastEditPrefix), rev, func(kv *mvccpb.KeyValue) {
		lastEdits[r.prefix+string(kv.Key[len(lastEditPrefix):])] = kv
	}); err != nil {
		return nil, err
	}
	var changedKeys []etcdkv.Range
	if _, err := r.reg.KV.Scan(ctx, etcdkv.Prefix(r.prefix), rev, func(kv *mvccpb.KeyValue) {
		key := string(kv.Key)
		if r.reg.IsOperatorKey(key) && kv.ModRevision > r.cursor.Rev && kv.ModRevision > lastEdits[key].GetModRevision() {
			changedKeys = append(changedKeys, etcdkv.Key(key))
		}
		delete(lastEdits, key)
	}, clientv3.WithKeysOnly()); err != nil {
		return nil, err
	}
	changed, _, err := r.reg.KV.ReadAt(ctx, rev, changedKeys...)
	if err != nil {
		return nil, err
	}
	for _, kv := range slices.Concat(changed...) {
		edits = append(edits, edit{key: string(kv.Key), value: string(kv.Value), rev: kv.ModRevision, netChangeRev: rev})
	}
	for key, lastEdit := range lastEdits {
		// A command's delete leaves an empty last edit, and an instance may have consumed a trigger key.
		_, name := r.splitConfigKey(key)
		isAudited := len(lastEdit.Value) == 0 || name == record.KeyTrigger || r.isShutdownKey(key)
		edits = append(edits, edit{key: key, isDelete: true, rev: rev, isAudited: isAudited, netChangeRev: rev})
	}
	slices.SortFunc(edits, func(a, b edit) int { return cmp.Or(cmp.Compare(a.rev, b.rev), strings.Compare(a.key, b.key)) })
	return edits, nil
}

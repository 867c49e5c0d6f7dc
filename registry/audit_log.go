package registry

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
)

// auditLimits bound each class of the audit log.
type auditLimits struct {
	perJob int
	// The namespace retains base entries, and perRegisteredJob more for each job, so that a command on all jobs fits.
	base, perRegisteredJob int
}

var defaultAuditLimits = auditLimits{perJob: 1000, base: 10_000, perRegisteredJob: 4}

// auditTrimInterval is the number of entries between two trims by one writer.
const auditTrimInterval = 100

// editRevSeparator precedes the revision of the edit in the ID of an entry that was stored after its edit.
const editRevSeparator = "-r"

// auditKey is the decoded key of an entry.
type auditKey struct {
	kv      *mvccpb.KeyValue
	job, id string
	rev     int64 // of the change
}

// getTime returns the time in the entry's ID.
func (k auditKey) getTime() record.Time {
	digits, _, _ := strings.Cut(k.id, "-")
	milliseconds, _ := strconv.ParseInt(digits, 10, 64)
	return record.Time(milliseconds)
}

// parseAuditKey decodes the key of an entry. restorationRev is that of the namespace's last restore, or zero.
func (r *Registry) parseAuditKey(kv *mvccpb.KeyValue, restorationRev int64) auditKey {
	key := auditKey{kv: kv, rev: kv.ModRevision}
	_, path, _ := strings.Cut(string(kv.Key[len(r.AuditLogKey()):]), "/")
	key.job, key.id, _ = strings.Cut(path, "/")
	// A restored ID has a revision of another etcd.
	if _, digits, isLate := strings.Cut(key.id, editRevSeparator); isLate && kv.ModRevision > restorationRev {
		key.rev, _ = strconv.ParseInt(digits, 10, 64)
	}
	return key
}

// compareAuditKeys puts the older entry first. The order is etcd's, so it does not depend on the writers' clocks.
func compareAuditKeys(a, b *auditKey) int {
	return cmp.Or(cmp.Compare(a.rev, b.rev), strings.Compare(a.id, b.id))
}

// listAuditKeys returns the entries under prefixes, newest first.
func (r *Registry) listAuditKeys(ctx context.Context, prefixes []string, opts ...clientv3.OpOption) (keys []auditKey, err error) {
	// An unreadable restoration only affects the order, and is reported by the instances.
	restoration, _, err := r.ReadRestoration(ctx)
	if err != nil && !etcdkv.IsDecodeError(err) {
		return nil, err
	}
	visit := func(kv *mvccpb.KeyValue) { keys = append(keys, r.parseAuditKey(kv, restoration.Rev)) }
	var rev int64
	for _, prefix := range prefixes {
		if rev, err = r.KV.Scan(ctx, etcdkv.Prefix(prefix), rev, visit, opts...); err != nil {
			return nil, err
		}
	}
	slices.SortFunc(keys, func(a, b auditKey) int { return compareAuditKeys(&b, &a) })
	return keys, nil
}

// AuditQuery is admin.AuditQuery, with a positive Limit.
type AuditQuery struct {
	Job, Target, Before string
	Since               record.Time
	Limit               int
}

// ReadAuditLog returns the entries that match query, newest first. If some cannot be decoded, it returns the others
// with an error for which etcdkv.IsDecodeError holds.
func (r *Registry) ReadAuditLog(ctx context.Context, query AuditQuery) (entries []*record.AuditEntry, err error) {
	prefixes := []string{r.AuditLogKey()}
	if query.Job != "" {
		prefixes = nil
		for _, class := range auditClasses {
			prefixes = append(prefixes, r.AuditLogKey()+class+"/"+query.Job+"/")
		}
	}
	var opts []clientv3.OpOption
	if query.Target == "" { // the keys then select the entries
		opts = append(opts, clientv3.WithKeysOnly())
	}
	keys, err := r.listAuditKeys(ctx, prefixes, opts...)
	if err != nil {
		return nil, err
	}
	if query.Before != "" {
		if index := slices.IndexFunc(keys, func(key auditKey) bool { return key.id == query.Before }); index >= 0 {
			keys = keys[index+1:]
		} else { // that entry is trimmed
			keys = slices.DeleteFunc(keys, func(key auditKey) bool { return key.id >= query.Before })
		}
	}
	keys = slices.DeleteFunc(keys, func(key auditKey) bool { return key.getTime() < query.Since })
	var decodeErr error
	collect := func(kv *mvccpb.KeyValue) {
		if entry, err := etcdkv.Decode[record.AuditEntry](kv); err != nil {
			decodeErr = cmp.Or(decodeErr, err)
		} else if query.Target == "" || entry.Target == query.Target {
			entries = append(entries, entry)
		}
	}
	var fetches []etcdkv.Fetch
	for _, key := range keys {
		if len(entries)+len(fetches) == query.Limit {
			break
		} else if query.Target != "" {
			collect(key.kv)
		} else {
			fetches = append(fetches, etcdkv.Fetch{Key: string(key.kv.Key), Found: collect})
		}
	}
	if err := r.KV.Fetch(ctx, fetches); err != nil {
		return nil, err
	}
	return entries, decodeErr
}

// ReadLastEdits returns the entry of the write that each of a job's operator keys has its value from, by the key's
// name. It omits a key whose write is not recorded yet, or whose entry is unreadable.
func (r *Registry) ReadLastEdits(ctx context.Context, job string) (map[string]*record.AuditEntry, error) {
	prefix := r.LastEditKey(r.ConfigKey(job, ""))
	found, _, err := r.KV.Read(ctx, etcdkv.Prefix(prefix))
	if err != nil {
		return nil, err
	}
	entries := map[string]*record.AuditEntry{}
	var fetches []etcdkv.Fetch
	for _, lastEdit := range found[0] {
		name := string(lastEdit.Key[len(prefix):])
		fetches = append(fetches, etcdkv.Fetch{Key: r.ConfigKey(job, name), Found: func(kv *mvccpb.KeyValue) {
			if entry, err := etcdkv.Decode[record.AuditEntry](lastEdit); err == nil && lastEdit.ModRevision >= kv.ModRevision {
				entries[name] = entry
			}
		}})
	}
	return entries, r.KV.Fetch(ctx, fetches)
}

// TrimAuditLogIfDue counts entries that the caller has stored, and trims the log once in auditTrimInterval. Writers
// trim, since there may be no leader, or one of a release without the log. The count starts at a random value, so
// short-lived processes trim at the same rate.
func (r *Registry) TrimAuditLogIfDue(ctx context.Context, entryCount int) {
	if r.entriesUntilTrim.Add(-int64(entryCount)) <= 0 {
		r.entriesUntilTrim.Store(auditTrimInterval)
		_ = r.trimAuditLog(ctx, defaultAuditLimits) // the caller's write has applied, and the next trim repeats this one
	}
}

func (r *Registry) trimAuditLog(ctx context.Context, limits auditLimits) error {
	var errs []error
	for _, class := range auditClasses {
		if err := r.trimAuditClass(ctx, r.AuditLogKey()+class+"/", limits); err != nil {
			errs = append(errs, fmt.Errorf("trimming the audit log's %s: %w", class, err))
		}
	}
	return errors.Join(errs...)
}

func (r *Registry) trimAuditClass(ctx context.Context, prefix string, limits auditLimits) error {
	count, err := r.KV.Get(ctx, prefix, clientv3.WithPrefix(), clientv3.WithCountOnly())
	if err != nil || count.Count <= int64(limits.perJob) {
		return err
	}
	limit := limits.base
	if count.Count > int64(limit) {
		jobs, err := r.KV.Get(ctx, r.assignmentKey(""), clientv3.WithPrefix(), clientv3.WithCountOnly())
		if err != nil {
			return err
		}
		limit += limits.perRegisteredJob * int(jobs.Count)
	}
	keys, err := r.listAuditKeys(ctx, []string{prefix}, clientv3.WithKeysOnly())
	if err != nil {
		return err
	}
	var writes []*etcdkv.Write
	retainedByJob := map[string]int{}
	for i, key := range keys {
		if retainedByJob[key.job] < limits.perJob && i-len(writes) < limit {
			retainedByJob[key.job]++
			continue
		}
		write := &etcdkv.Write{Mergeable: true}
		write.Delete(string(key.kv.Key))
		writes = append(writes, write)
	}
	_, _, err = r.KV.Apply(ctx, nil, writes...)
	return err
}

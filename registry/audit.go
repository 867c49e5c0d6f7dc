package registry

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
)

// The classes of audit entries. Each has its own limits, so a frequent action evicts no entry of a rarer class.
const (
	auditClassEdits    = "edits"
	auditClassRuns     = "runs"
	auditClassTriggers = "triggers"
)

var auditClasses = []string{auditClassEdits, auditClassRuns, auditClassTriggers}

func getAuditClass(entry *record.AuditEntry) string {
	switch record.Kind(entry.Action) {
	case record.KindTrigger:
		return auditClassTriggers
	case record.KindRerun, record.KindBackfill, record.KindStop:
		return auditClassRuns
	}
	if strings.HasPrefix(entry.Action, "timer ") {
		return auditClassRuns
	}
	return auditClassEdits
}

// noJob replaces the job in the key of an entry without one. It is not a valid name.
const noJob = "@"

// AuditLogKey returns the prefix of the audit entries. Each is under <class>/<job>/<id>.
func (r *Registry) AuditLogKey() string { return r.Prefixes.Namespace + "audit/log/" }

// AuditCursorKey returns the key of the record.AuditCursor called name.
func (r *Registry) AuditCursorKey(name string) string {
	return r.Prefixes.Namespace + "audit/cursors/" + name
}

// LastEditKey returns the key with the entry of the last change of an operator key, or for a prefix, their prefix.
// Its revision equals that of the change if the entry was stored in the same transaction. After a delete it
// is empty, until the leader deletes it.
func (r *Registry) LastEditKey(operatorKey string) string {
	return r.Prefixes.Namespace + "audit/last/" + operatorKey[len(r.Prefixes.Namespace):]
}

// maxTrackedKeyBytes limits the operator keys that get a LastEditKey, so that an oversized key cannot make its entry's
// transaction too large.
const maxTrackedKeyBytes = 1 << 10

// HasLastEdit reports whether changes of key are stored under its LastEditKey.
func (r *Registry) HasLastEdit(key string) bool {
	return len(key) <= maxTrackedKeyBytes && r.IsOperatorKey(key)
}

// IsOperatorKey reports whether key is one that operators write, or a mistyped one beside those.
func (r *Registry) IsOperatorKey(key string) bool {
	if path, isConfig := strings.CutPrefix(key, r.Prefixes.Config); isConfig {
		_, name, _ := strings.Cut(path, "/")
		return name != record.KeySpec && name != record.KeyActive && name != record.KeyDeleted && name != record.KeyRenameWait
	}
	if path, isPool := strings.CutPrefix(key, r.PoolsKey()); isPool {
		_, name, _ := strings.Cut(path, "/")
		return name != poolValidSizeKey
	}
	return strings.HasPrefix(key, r.DisabledKey("")) || strings.HasPrefix(key, r.ShutdownKey(""))
}

// auditSequence orders the entries that a process creates in one millisecond. Its random start separates processes.
var auditSequence atomic.Uint64

func init() { auditSequence.Store(rand.Uint64N(1 << 47)) }

// assignAuditID sets the Time and the ID of an entry that has none. An ID starts with the time in Unix milliseconds.
func assignAuditID(entry *record.AuditEntry) {
	if entry.ID == "" {
		entry.Time = record.At(time.Now())
		entry.ID = fmt.Sprintf("%013d-%012x", max(int64(entry.Time), 0), auditSequence.Add(1))
	}
}

// AddAuditEntry adds entry to write, and makes it the last edit of each operator key that write changes. Call it after
// adding those changes. A change of an operator key without it is recorded as made with etcdctl.
//
// A LastEditKey that write already puts keeps that value, so a moved key can keep the entry of its original writer.
func (r *Registry) AddAuditEntry(write *etcdkv.Write, entry record.AuditEntry) {
	changes := write.Ops
	isWritten := func(key string) bool {
		return slices.ContainsFunc(changes, func(op clientv3.Op) bool { return string(op.KeyBytes()) == key })
	}
	value := r.putAuditEntry(write, entry)
	for _, op := range changes {
		switch key := string(op.KeyBytes()); {
		case len(op.RangeBytes()) > 0 || !r.HasLastEdit(key) || isWritten(r.LastEditKey(key)):
		case op.IsDelete():
			write.Put(r.LastEditKey(key), "")
		case op.IsPut():
			write.Put(r.LastEditKey(key), value)
		}
	}
}

// AddLateAuditEntry adds to write the entry of a change that was made at editRev, and returns the entry's value.
func (r *Registry) AddLateAuditEntry(write *etcdkv.Write, entry record.AuditEntry, editRev int64) string {
	assignAuditID(&entry)
	entry.ID += editRevSeparator + strconv.FormatInt(editRev, 10)
	return r.putAuditEntry(write, entry)
}

// putAuditEntry adds the put of entry to write, and returns its value.
func (r *Registry) putAuditEntry(write *etcdkv.Write, entry record.AuditEntry) string {
	assignAuditID(&entry)
	for _, text := range []*string{&entry.Actor, &entry.EtcdUser, &entry.Target, &entry.Detail} {
		*text = record.TruncateText(*text, record.MaxAuditText)
	}
	entry.Reason = record.TruncateText(entry.Reason, record.MaxReason)
	job, value := entry.Job, record.Encode(&entry)
	if record.CheckName(job) != nil {
		job = noJob
	}
	write.Put(r.AuditLogKey()+getAuditClass(&entry)+"/"+job+"/"+entry.ID, value)
	return value
}

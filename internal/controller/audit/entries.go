package audit

import (
	"cmp"
	"context"
	"strconv"
	"strings"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/jobconfig"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
)

const (
	// triggerKeyRequestPrefix and the revision of a trigger key form the id of its request.
	triggerKeyRequestPrefix = "key-"
	// maxValueBytes leaves space in an entry's Detail for the reason of a refusal.
	maxValueBytes = 200
)

// describeEdit returns the entry of e, with the action of the command that has the same effect. It omits the value of
// a trigger or an unknown key, which may be a parameter.
func (r *recorder) describeEdit(ctx context.Context, e edit) (entry record.AuditEntry, err error) {
	value := record.TruncateText(e.value, maxValueBytes)
	job, name := r.splitConfigKey(e.key)
	poolPath, isPool := strings.CutPrefix(e.key, r.reg.PoolsKey())
	pool, poolSetting, _ := strings.Cut(poolPath, "/")
	disabledName, isDisabled := strings.CutPrefix(e.key, r.reg.DisabledKey(""))
	flag, flagErr := jobconfig.ParseBool(e.value)
	isFalse := e.isDelete || flagErr == nil && !flag
	switch {
	case job != "":
		entry, err = r.describeConfigEdit(ctx, e, job, name)
	case isPool && poolSetting == "size" && e.isDelete:
		entry = record.AuditEntry{Action: "pool", Target: pool, Detail: "reset"}
	case isPool && poolSetting == "size":
		_, refusal := registry.ParsePoolSize(e.value)
		entry = record.AuditEntry{Action: "pool", Target: pool, Detail: "size " + value + formatRefusal(refusal)}
	case isDisabled && isFalse:
		entry = record.AuditEntry{Action: "enable", Target: disabledName}
	case isDisabled:
		entry = record.AuditEntry{Action: "disable", Target: disabledName}
	case r.isShutdownKey(e.key):
		if entry = (record.AuditEntry{Action: "shutdown", Target: e.key[len(r.prefix):]}); isFalse {
			entry.Detail = "withdrawn"
		}
	default:
		entry = describeUnknownKey(e, e.key[len(r.reg.Prefixes.Namespace):])
	}
	if (isDisabled || r.isShutdownKey(e.key)) && !e.isDelete && flagErr != nil {
		entry.Reason = e.value // these keys take a reason as their value
	}
	if e.netChangeRev != 0 {
		entry.Detail = strings.TrimSpace(entry.Detail + " (net change)")
	}
	entry.Source, entry.Job = record.SourceEtcdctl, job
	return entry, err
}

func describeUnknownKey(e edit, name string) record.AuditEntry {
	if e.isDelete {
		return record.AuditEntry{Action: "unset", Target: name}
	}
	return record.AuditEntry{Action: "set", Target: name, Detail: "(refused: unknown key)"}
}

func (r *recorder) describeConfigEdit(ctx context.Context, e edit, job, name string) (record.AuditEntry, error) {
	isPaused, parseErr := jobconfig.ParseBool(e.value)
	switch {
	case name == record.KeyPaused && (e.isDelete || parseErr == nil && !isPaused):
		return record.AuditEntry{Action: "resume", Target: name}, nil
	case name == record.KeyPaused && isPaused:
		return record.AuditEntry{Action: "pause", Target: name}, nil
	case name == record.KeyTrigger && !e.isDelete:
		return record.AuditEntry{Action: string(record.KindTrigger), Target: triggerKeyRequestPrefix + strconv.FormatInt(e.rev, 10)}, nil
	case e.isDelete, name != record.KeyPaused && name != record.KeyCron && name != record.KeyShards && name != record.KeyDisabled:
		return describeUnknownKey(e, name), nil
	}
	found, _, err := r.reg.KV.ReadAt(ctx, cmp.Or(e.netChangeRev, e.rev), etcdkv.Key(r.reg.ConfigKey(job, record.KeyActive)))
	if err != nil {
		return record.AuditEntry{}, err
	}
	var candidate record.Active
	for _, kv := range found[0] {
		if active, err := etcdkv.Decode[record.Active](kv); err == nil {
			candidate.Settings = active.Settings
		}
	}
	detail := record.TruncateText(e.value, maxValueBytes) + formatRefusal(jobconfig.Apply(&candidate, name, e.value))
	return record.AuditEntry{Action: "set", Target: name, Detail: detail}, nil
}

func formatRefusal(err error) string {
	if err == nil {
		return ""
	}
	return " (refused: " + record.TruncateText(err.Error(), maxValueBytes) + ")"
}

package record

// Limits of an AuditEntry, in bytes.
const (
	MaxReason = 1000
	// MaxAuditText applies to each other member.
	MaxAuditText = 500
)

// The sources of an AuditEntry.
const (
	// SourceCommand is the shardjob command, or a call of package admin.
	SourceCommand = "command"
	// SourceEtcdctl is any client that changes an operator key and stores no entry.
	SourceEtcdctl = "etcdctl"
	// SourceInstance is an instance that changes an operator key by itself.
	SourceInstance = "instance"
)

// AuditEntry records one change. It contains no parameter or payload, since it outlives them.
type AuditEntry struct {
	Format
	ID     string `json:"id"`
	Time   Time   `json:"time"`
	Source string `json:"source"`
	// Actor is self-reported. EtcdUser is the name under which etcd authenticated the writer.
	Actor    string `json:"actor,omitzero"`
	EtcdUser string `json:"etcd_user,omitzero"`
	Action   string `json:"action"`
	// Job is empty for a change that is not of one job.
	Job string `json:"job,omitzero"`
	// Target is the key, request, timer, pool or instance that was changed.
	Target string `json:"target,omitzero"`
	Detail string `json:"detail,omitzero"`
	Reason string `json:"reason,omitzero"`
}

// AuditCursor is how far the leader has recorded the edits of a range of operator keys.
type AuditCursor struct {
	Format
	Rev int64 `json:"rev"`
	// Skip is the number of edits of the next revision that are also recorded.
	Skip int `json:"skip,omitzero"`
}

package admin

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"os/user"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/status"
	"github.com/shardjob/shardjob/registry"
)

// WithReason returns a context whose commands record reason in their audit entries. They fail if it has over 1,000
// bytes.
func WithReason(ctx context.Context, reason string) context.Context {
	return registry.WithReason(ctx, reason)
}

// getDefaultActor returns the process's user@host, with the user who ran sudo.
var getDefaultActor = sync.OnceValue(func() string {
	name := "uid " + strconv.Itoa(os.Getuid())
	if current, err := user.Current(); err == nil {
		name = current.Username
	}
	if caller := os.Getenv("SUDO_USER"); caller != "" && caller != name {
		name = caller + " as " + name
	}
	host, _ := os.Hostname() // an actor without a host is still useful
	return name + "@" + cmp.Or(host, "unknown")
})

// AuditEntry records one change. Its text is the writer's, so escape it for display.
type AuditEntry struct {
	// ID is unique in the namespace.
	ID string `json:"id"`
	// Time is from the writer's clock. For an edit with etcdctl, it is when the leader recorded the edit.
	Time time.Time `json:"time"`
	// Source is "command" for the command and this package, "etcdctl" for any other client of etcd, or "instance".
	Source string `json:"source"`
	// Actor is [Config.Actor], or an instance's id. EtcdUser is the name under which etcd authenticated the client.
	Actor    string `json:"actor,omitzero"`
	EtcdUser string `json:"etcd_user,omitzero"`
	// Action is the name of the command, such as "pause" or "timer set".
	Action string `json:"action"`
	// Job is empty if the change is not of one job.
	Job string `json:"job,omitzero"`
	// Target is the key, request, timer, pool or instance that was changed.
	Target string `json:"target,omitzero"`
	// Detail describes the new value or the options. It omits parameters and payloads.
	Detail string `json:"detail,omitzero"`
	Reason string `json:"reason,omitzero"`
}

func newAuditEntry(e *record.AuditEntry) AuditEntry {
	return AuditEntry{e.ID, e.Time.Time(), e.Source, e.Actor, e.EtcdUser, e.Action, e.Job, e.Target, e.Detail, e.Reason}
}

// FormatActor returns who made the change, as "ana@laptop", "ana@laptop (etcd user ana)", "instance a" or "etcdctl".
func (e AuditEntry) FormatActor() string {
	switch {
	case e.Source == record.SourceInstance:
		return strings.TrimSpace("instance " + e.Actor)
	case e.EtcdUser != "":
		return fmt.Sprintf("%s (etcd user %s)", e.Actor, e.EtcdUser)
	}
	return cmp.Or(e.Actor, e.Source)
}

// AuditQuery selects audit entries. The zero value selects the namespace's newest 100.
type AuditQuery struct {
	// Job selects the entries of one job, which may have been deleted.
	Job string
	// Target selects the entries with that [AuditEntry.Target], such as a request's id.
	Target string
	// Since omits earlier entries.
	Since time.Time
	// Before is the ID of the last entry of the previous page.
	Before string
	// Limit is the maximum number of entries. Zero: 100.
	Limit int
}

// Audit returns entries of the audit log, newest first. If an entry cannot be decoded, it returns the others with
// [ErrUnreadable].
func (c *Client) Audit(ctx context.Context, query AuditQuery) ([]AuditEntry, error) {
	if query.Limit < 0 {
		return nil, fmt.Errorf("the limit is %d, and must not be negative", query.Limit)
	}
	if query.Job != "" && record.CheckName(query.Job) != nil {
		return nil, status.WrapJobError(query.Job, ErrNoJob)
	}
	stored, err := c.reader().ReadAuditLog(ctx, registry.AuditQuery{
		Job: query.Job, Target: query.Target, Before: query.Before, Since: record.At(query.Since), Limit: cmp.Or(query.Limit, 100),
	})
	if etcdkv.IsDecodeError(err) {
		err = fmt.Errorf("%w: %w", ErrUnreadable, err)
	}
	var entries []AuditEntry
	for _, entry := range stored {
		entries = append(entries, newAuditEntry(entry))
	}
	return entries, err
}

// Edits returns who wrote each operator key that a job has, by the key's name, such as "paused" or "cron". These
// entries last as long as their keys, even once the log has been trimmed.
func (c *Client) Edits(ctx context.Context, job string) (map[string]AuditEntry, error) {
	if record.CheckName(job) != nil {
		return nil, status.WrapJobError(job, ErrNoJob)
	}
	stored, err := c.registry().ReadLastEdits(ctx, job)
	if err != nil || len(stored) == 0 {
		return nil, status.WrapJobError(job, err)
	}
	edits := make(map[string]AuditEntry, len(stored))
	for key, entry := range stored {
		edits[key] = newAuditEntry(entry)
	}
	return edits, nil
}

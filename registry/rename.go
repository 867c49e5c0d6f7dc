package registry

import (
	"context"
	"fmt"
	"strings"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
)

// RenameError is the error for a name that has a record.Rename in place of its settings. It wraps ErrNoJob.
type RenameError struct{ Rename *record.Rename }

func (e *RenameError) Error() string {
	if e.Rename.IsMoving() {
		return fmt.Sprintf("the state of job %q is moving to its new name %q", e.Rename.From, e.Rename.To)
	}
	return fmt.Sprintf("job %q was renamed to %q", e.Rename.From, e.Rename.To)
}

func (e *RenameError) Unwrap() error { return ErrNoJob }

// GetRenameWait returns why a job that has a former name does not run yet, or nil.
func (j *Job) GetRenameWait() *record.RenameWait {
	value, exists := j.Keys.Lookup(record.KeyRenameWait)
	if !exists {
		return nil
	}
	wait, _ := record.Decode[record.RenameWait]([]byte(value)) // an unreadable one ends with its lease
	return wait
}

// IsHeldByRename reports whether an instance that registers job with the former name from, which may be empty, must
// not run it. It then declares no spec, and package rename decides what happens next.
func (c *Cache) IsHeldByRename(job *Job, from string, servers *Servers) bool {
	if job.Rename != nil {
		return true
	}
	if from == "" || job.Active != nil && job.Active.RenamedFrom() == from {
		return false
	}
	source, _ := c.Job(from)
	if rename := source.Rename; rename != nil && !rename.IsMoving() {
		return rename.To != job.Name && job.ActiveRev == 0 // it would repeat the fires of the job that has the state
	}
	return source.ActiveRev != 0 || servers.HasJob(from)
}

// ResolveJob returns the cached job that has the state of the one called name, after any renames that have ended.
func (c *Cache) ResolveJob(name string) *Job {
	job, _ := c.Job(name)
	for visited := map[string]bool{}; job.Rename != nil && !job.Rename.IsMoving() && !visited[job.Name]; {
		visited[job.Name] = true
		job, _ = c.Job(job.Rename.To)
	}
	return job
}

// ResolveName returns the name to which the keys of the job called name have moved, or are moving. That is name
// itself unless the job was renamed.
func (r *Registry) ResolveName(ctx context.Context, name string) (string, error) {
	for visited := map[string]bool{}; !visited[name]; {
		visited[name] = true
		rename, _, err := r.ReadRename(ctx, name)
		if rename == nil {
			return name, err
		}
		name = rename.To
	}
	return name, nil
}

// ReadRename returns the record.Rename that is stored under a name, or nil, and the revision of its active key.
func (r *Registry) ReadRename(ctx context.Context, name string) (rename *record.Rename, activeRev int64, err error) {
	found, _, err := r.KV.Read(ctx, etcdkv.Key(r.ConfigKey(name, record.KeyActive)))
	if err != nil || len(found[0]) == 0 {
		return nil, 0, err
	}
	return record.DecodeRename(found[0][0].Value), found[0][0].ModRevision, nil
}

// DescribeFormerName says what has become of the old name of an ended rename, and how to use it again.
func DescribeFormerName(rename *record.Rename) string {
	return fmt.Sprintf("job %[1]q was renamed to %[2]q at %[3]v; to move its state back, declare %[1]q as renamed from %[2]q, and to reuse the name for a new job, delete %[1]q and register it again",
		rename.From, rename.To, rename.Ended.Time().Format(time.RFC3339))
}

// IsMovingWith reports whether j and target are the old and the new name of one unfinished rename.
func (j *Job) IsMovingWith(target *Job) bool {
	return j.Rename.IsMoving() && target.Rename.IsMoving() && !j.Deleted() && !target.Deleted() && j.Rename.To == target.Name && target.Rename.From == j.Name
}

// PrepareRename adds to write the deletion of the old name's assignment, and of whatever an earlier job has left under
// the new name outside config/. It keeps the scope of a pause, which an operator can have stored while the job waited.
func (r *Registry) PrepareRename(write *etcdkv.Write, from, to string) {
	for _, prefix := range r.ListStatePrefixes(to) {
		if kept := r.PauseScopeKey(to); strings.HasPrefix(kept, prefix) {
			write.Delete(prefix, clientv3.WithRange(kept))
			write.Delete(kept+"\x00", clientv3.WithRange(etcdkv.PrefixEnd(prefix)))
		} else {
			write.Delete(prefix, clientv3.WithPrefix())
		}
	}
	write.Delete(r.assignmentKey(from))
	write.Delete(r.assignmentKey(to))
	write.Delete(r.tombstoneKey(to))
}

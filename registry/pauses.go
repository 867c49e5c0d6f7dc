package registry

import (
	"context"
	"maps"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/jobconfig"
	"github.com/shardjob/shardjob/internal/model/record"
)

// Pause is a job's paused key, with the records that were written in the same transaction.
type Pause struct {
	// Rev is the revision of the paused key, or zero if there is none.
	Rev      int64
	IsPaused bool
	// Reason is set if PauseAfterFailures made the pause, and Scope if it is timed or "pause --all" made it.
	Reason *record.PauseReason
	Scope  *record.PauseScope
}

// PauseScopeKey returns the key of a job's record.PauseScope.
func (r *Registry) PauseScopeKey(job string) string { return r.ExecutionKey(job) + "pause-scope" }

// ReadPauses returns the pause of each of jobs that has a paused key, by name. It reads nothing for the others.
func (r *Registry) ReadPauses(ctx context.Context, jobs ...*Job) (map[string]Pause, error) {
	var jobsWithKey []*Job
	var ranges []etcdkv.Range
	for _, job := range jobs {
		if _, exists := job.Keys.Lookup(record.KeyPaused); exists {
			jobsWithKey = append(jobsWithKey, job)
			ranges = append(ranges, etcdkv.Key(r.ConfigKey(job.Name, record.KeyPaused)), etcdkv.Between(r.pauseReasonKey(job.Name), r.PauseScopeKey(job.Name)+"\x00"))
		}
	}
	found, _, err := r.KV.Read(ctx, ranges...)
	if err != nil {
		return nil, err
	}
	pauses := make(map[string]Pause, len(jobsWithKey))
	for i, job := range jobsWithKey {
		if len(found[2*i]) == 0 {
			continue
		}
		key := found[2*i][0]
		pause := Pause{Rev: key.ModRevision}
		if pause.IsPaused, err = jobconfig.ParseBool(string(key.Value)); err != nil { // the last valid value applies
			pause.IsPaused = job.Active != nil && job.Active.Paused
		}
		for _, kv := range found[2*i+1] {
			// With an unreadable record, the pause counts as an operator's indefinite one.
			switch name := string(kv.Key); {
			case kv.ModRevision != pause.Rev:
			case name == r.pauseReasonKey(job.Name):
				pause.Reason, _ = etcdkv.Decode[record.PauseReason](kv)
			case name == r.PauseScopeKey(job.Name):
				pause.Scope, _ = etcdkv.Decode[record.PauseScope](kv)
			}
		}
		pauses[job.Name] = pause
	}
	return pauses, nil
}

// PutPause adds the operations that pause job to write. A nil scope makes the pause indefinite.
func (r *Registry) PutPause(write *etcdkv.Write, job string, scope *record.PauseScope) {
	write.Put(r.ConfigKey(job, record.KeyPaused), "true")
	if scope != nil {
		write.Put(r.PauseScopeKey(job), record.Encode(scope))
	}
}

// NewPauseWrite returns the write that replaces old with next, unless the job's config has changed since job was read,
// or its paused key since old was. ConfigUnchanged alone would miss a resume, which deletes that key.
func (r *Registry) NewPauseWrite(job *Job, old, next Pause) *etcdkv.Write {
	write, key := &etcdkv.Write{}, r.ConfigKey(job.Name, record.KeyPaused)
	write.Guard(append(r.ConfigUnchanged(job), etcdkv.ModifiedAt(key, old.Rev))...)
	if next.IsPaused {
		r.PutPause(write, job.Name, next.Scope)
	} else {
		write.Delete(key)
	}
	if old.Scope != nil && next.Scope == nil {
		write.Delete(r.PauseScopeKey(job.Name))
	}
	return write
}

// EndPause returns a copy of the job as it is once its pause has ended at end.
func (j *Job) EndPause(end, now record.Time) *Job {
	resumed := j.clone(j.Name, configKeys)
	resumed.Keys.Delete(record.KeyPaused)
	if j.Active != nil && j.Active.Paused {
		resumed.Active = jobconfig.EndPause(j.Active, maps.Collect(j.Keys.All), end, now)
	}
	resumed.finishUpdate(configKeys)
	return resumed
}

// NewPauseExpiry returns the write that ends a timed pause as of its end time.
func (s *Session) NewPauseExpiry(job *Job, pause Pause, now record.Time) *etcdkv.Write {
	write, end := s.reg.NewPauseWrite(job, pause, Pause{}), pause.Scope.End()
	if resumed := job.EndPause(end, now); resumed.Active != job.Active {
		write.Put(s.reg.ConfigKey(job.Name, record.KeyActive), record.Encode(resumed.Active))
	}
	s.reg.AddAuditEntry(write, record.AuditEntry{
		Source: record.SourceInstance, Actor: s.ID, Action: "resume", Job: job.Name, Reason: "the pause expired at " + end.String(),
	})
	return write
}

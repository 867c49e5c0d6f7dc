package timerstore

import (
	"cmp"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/cron"
	"github.com/shardjob/shardjob/internal/model/record"
)

// Snapshot is a timer's record at one revision. Only a copy from Resolve may be modified.
type Snapshot struct {
	Record
	ID string
	// Rev is the revision of the record's last write, or zero if the timer does not exist.
	Rev int64
	// Fires is nil unless the timer is recurring.
	Fires *cron.Schedule
}

// Decode decodes the record of the timer id. Its error is an [etcdkv.DecodeError].
func Decode(id string, kv *mvccpb.KeyValue) (*Snapshot, error) {
	stored, err := decodeRecord(kv)
	if err != nil {
		return nil, err
	}
	s := &Snapshot{Record: stored, ID: id, Rev: kv.ModRevision}
	if s.Cron != "" {
		if s.Fires, err = s.parseCron(); err != nil {
			return nil, &etcdkv.DecodeError{Key: string(kv.Key), Err: err}
		}
	}
	return s, nil
}

// GetFireAfter returns the timer's first fire after cursor, or zero.
func (s *Snapshot) GetFireAfter(cursor record.Time) record.Time {
	switch {
	case s.Fires != nil:
		if next := record.At(s.Fires.Next(cursor.Time())); !s.Early.Has(next) {
			return next
		}
		return record.At(s.Fires.Next(s.Early.Through.Time()))
	case s.At > cursor:
		return s.At
	}
	return 0
}

// GetLastFire returns the newest fire at or before t, which must not precede the timer's first.
func (s *Snapshot) GetLastFire(t record.Time) record.Time {
	if s.Fires == nil {
		return s.At
	}
	if last := record.At(s.Fires.Prev(t.Time())); !s.Early.Has(last) {
		return last
	}
	return record.At(s.Fires.Prev(s.Early.After.Time()))
}

// UsesCompletedWatermark reports whether [Watermarks.Completed] advances the timer's cursor.
func (s *Snapshot) UsesCompletedWatermark() bool { return s.Fires != nil && s.Run == nil && !s.Paused }

// GetCursor returns the time up to which every fire has ended or is the stored Run.
func (s *Snapshot) GetCursor(w *Watermarks) record.Time {
	if s.UsesCompletedWatermark() && s.Rev <= w.Completed.Rev {
		return max(s.Cursor, w.Completed.Through)
	}
	return s.Cursor
}

// GetNextRun returns the timer's open run or, if it has none, that of its next fire. A paused timer has one only if
// its record has a claim.
func (s *Snapshot) GetNextRun(w *Watermarks) (run Run, exists bool) {
	if s.Run != nil {
		run = *s.Run
	} else {
		run.AttemptID = AttemptID{Version: s.Version, Fire: s.GetFireAfter(s.GetCursor(w))}
	}
	if run.Fire == 0 || s.Paused && !run.Claimed {
		return Run{}, false
	}
	run.Claimed = run.Claimed || w.Claimed.Covers(run.GetDueTime(), s.Rev)
	return run, true
}

// Resolve returns a copy that has the cursor and the claim that w implies. A write takes a record out of the
// watermarks' scope, so every write must start from this copy.
func (s *Snapshot) Resolve(w *Watermarks) *Snapshot {
	resolved := *s
	resolved.Cursor = s.GetCursor(w)
	if run, exists := s.GetNextRun(w); exists && run.Claimed {
		if resolved.Run = &run; s.Run == nil { // a stored run can belong to an older version than Cursor
			resolved.Cursor = run.Fire
		}
	}
	return &resolved
}

// WithdrawClaim is Resolve without the claim of the stored Run, whose attempt has not started. A fire that has had no
// attempt is pending again, so that Cancel reports that it prevented it. It returns nil if the claim must stay.
func (s *Snapshot) WithdrawClaim(w *Watermarks) *Snapshot {
	next := s.Resolve(w)
	switch run := next.Run; {
	case run.Input != nil: // the caller that cancelled or replaced it was told that it runs
		return nil
	case run.RetryAt != 0 || run.Recovered:
		run.Claimed = false
	case s.Fires == nil:
		next.Run, next.Cursor = nil, 0
	case s.Cursor == run.Fire:
		next.Run, next.Cursor = nil, run.Fire-1
	default: // a resume has skipped later fires
		return nil
	}
	return next
}

// BuildWrite returns the write that replaces current with next, which is derived from current.Resolve(w). Its guards
// hold while that result is unchanged. It deletes a record that has nothing left to run or to report.
func (k Keys) BuildWrite(current *Snapshot, w *Watermarks, next *Snapshot) *etcdkv.Write {
	write, key, partition := &etcdkv.Write{}, k.GetTimerKey(current.ID), FindPartition(current.ID)
	write.Guard(etcdkv.ModifiedAt(key, current.Rev))
	if run, exists := current.GetNextRun(w); exists {
		if !run.Claimed {
			write.Guard(w.Claimed.buildGuard(k.getPartitionKey(partition, claimedName), run.GetDueTime()))
		}
		if current.UsesCompletedWatermark() {
			write.Guard(w.Completed.buildGuard(k.getPartitionKey(partition, completedName), run.Fire))
		}
	}
	if next.Run == nil && next.Failure == nil && next.GetFireAfter(next.Cursor) == 0 {
		write.Delete(key)
	} else {
		write.PutBytes([]byte(key), encodeRecord(&next.Record))
	}
	switch {
	case current.Failure == nil && next.Failure != nil:
		write.Put(k.getFailureKey(current.ID), "")
	case current.Failure != nil && next.Failure == nil:
		write.Delete(k.getFailureKey(current.ID))
	}
	return write
}

// supersede ends the current version of a resolved timer. It keeps a claimed run, which a crash must not lose, and
// reports whether it prevented a fire of a timer that had no run open. A handler that sets its own timer continues a
// series, so with isOwnHandler the run keeps its retries, and the timer its failure.
func (s *Snapshot) supersede(isOwnHandler bool) (isCancelled bool) {
	isCancelled = s.Run == nil && s.GetFireAfter(s.Cursor) != 0
	if s.Run == nil || !s.Run.Claimed {
		s.Run = nil
	} else {
		run := *s.Run
		run.Input, run.IsLastAttempt = cmp.Or(run.Input, new(s.GetInput())), run.IsLastAttempt || !isOwnHandler
		s.Run = &run
	}
	if s.Failure == nil || !isOwnHandler {
		s.Failure = nil
	} else {
		failure := *s.Failure
		failure.Input = cmp.Or(failure.Input, new(s.GetInput()))
		s.Failure = &failure
	}
	s.Version, s.Schedule, s.Fires, s.Payload = "", Schedule{}, nil, nil
	return isCancelled
}

// GetInput returns the input of the current version. Its zone, which a prefix of Cron can set, is empty for a one-off
// timer.
func (s *Snapshot) GetInput() Input {
	if s.Fires == nil {
		return Input{Payload: s.Payload}
	}
	return Input{s.Payload, s.Fires.Location().String()}
}

package timerstore

import (
	"context"

	"github.com/shardjob/shardjob/internal/model/record"
)

// HasFutureTimes reports whether a clock that was ahead has left times in the timer that CorrectTimes would change.
func (s *Snapshot) HasFutureTimes(w *Watermarks, now record.Time) bool {
	return (s.Fires != nil || s.Run != nil) && s.Resolve(w).correctTimes(now)
}

// correctTimes moves the cursor of a resolved timer back into its Gap, so no fire runs twice, and makes its open run
// due. It reports whether it changed anything.
func (s *Snapshot) correctTimes(now record.Time) bool {
	future := now.Add(record.MaxSkew)
	mustRewind := s.Fires != nil && s.Cursor > future && s.Gap.After < future && now <= s.Gap.Through
	if mustRewind {
		if through := max(s.Cursor, s.Early.Through); through > s.Gap.Through {
			s.Early = record.Span{After: s.Gap.Through, Through: through}
		}
		s.Cursor, s.Gap = max(s.Gap.After, now), record.Span{}
	}
	if s.Run == nil || s.Run.DelayedAt <= future && (!mustRewind || s.Run.GetDueTime() <= future) {
		return mustRewind
	}
	run := *s.Run
	run.RetryAt, run.DelayedAt = now, now
	s.Run = &run
	return true
}

// CorrectTimes undoes the effect of a clock that was ahead on the timers ids, which are distinct. Until real time
// caught up, they would not fire.
func (s *Store) CorrectTimes(ctx context.Context, ids []string, now record.Time) error {
	apply := func(timer *Snapshot) error {
		if !timer.correctTimes(now) {
			return errUnchanged
		}
		return nil
	}
	mutations := make([]*mutation, len(ids))
	for i, id := range ids {
		mutations[i] = &mutation{id: id, apply: apply}
	}
	return s.mutate(ctx, "repair", "", mutations...)
}

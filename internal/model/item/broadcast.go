package item

import (
	"fmt"

	"github.com/shardjob/shardjob/internal/model/record"
)

// getMemberID returns the instance that item of a broadcast job belongs to, and "" for another job.
func (e *Env) getMemberID(item int) (id string) {
	if e.GetMember != nil {
		id, _ = e.GetMember(item)
	}
	return id
}

// isChangingMembers reports whether a broadcast job's count is closing. The count gains fires for as long as any
// item is busy, so it would never end if a long run were followed by a catch-up.
func (e *Env) isChangingMembers() bool { return e.GetMember != nil && e.Timeline.Closing() }

// isMemberAbsent reports whether the item belongs to another instance. Its holder then ends its runs, and never
// calls the handler.
func (s *step) isMemberAbsent() bool {
	if s.env.GetMember == nil {
		return false
	}
	_, isLocal := s.env.GetMember(s.item)
	return !isLocal
}

func (s *step) getAbsentMemberStatus(r *Run) record.RunStatus {
	state, format := record.Skipped, "instance %q left before it started the run"
	if !r.IsFirstAttempt() {
		state, format = record.Interrupted, "instance %q left or crashed before the run had a result"
	} else if s.holderCrashed {
		state, format = record.Interrupted, "instance %q crashed before it started the run"
	}
	return record.RunStatus{State: state, Reason: record.ReasonMemberAbsent, Message: fmt.Sprintf(format, s.env.getMemberID(s.item))}
}

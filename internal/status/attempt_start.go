package status

import (
	"time"

	"github.com/shardjob/shardjob/internal/model/record"
)

// GetAttemptStart returns when the current attempt of an open run started, or zero unless it is running. h must be
// from NewCachedHistory.
//
// The first claim of a scheduled fire stores no start, so that items can share one record. For such a run the result
// is an estimate: the latest of the times before which it cannot have started.
func (h *History) GetAttemptStart(run Run) (start time.Time, isEstimate bool) {
	s := h.snapshot
	if run.State != record.Running || s.Items[run.Item] == nil {
		return time.Time{}, false
	}
	it, earliest := s.Items[run.Item], record.At(run.FireTime).Add(s.getStartOffset())
	for _, open := range it.Open {
		if open.Fire == record.At(run.FireTime) && open.Request == run.Request && open.AttemptStarted != 0 {
			return min(open.AttemptStarted, record.At(s.Time)).Time(), false
		}
	}
	if request := s.Job.Request(run.Request); request != nil { // its holder is of an older release
		earliest = max(request.Created, request.NotBefore)
	}
	if holder := s.Servers.Instance(it.Holder); holder != nil {
		earliest = max(earliest, holder.Started)
	}
	for _, f := range h.CachedFires() {
		if previous := f.Results[run.Item]; previous.State.Final() && previous.Request == "" && s.Modes.MaxOverlap == 0 { // a request can overlap run
			earliest = max(earliest, previous.Ended)
		}
	}
	return min(earliest, record.At(s.Time)).Time(), true
}

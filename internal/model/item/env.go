package item

import (
	"cmp"
	"slices"
	"time"

	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/model/timeline"
)

// Cause is why a handler is cancelled.
type Cause uint8

// A run that is cancelled for Fence, Drain or Delete has no result and runs again. Only a continuous run ends on
// Drain.
const (
	NoCause Cause = iota
	Stop
	Fence
	Drain
	Delete
	// Superseded means that the next fire is due, under record.OverlapCancel.
	Superseded
	// The rest end only continuous runs. JobChanged is a new handler, parameter or mode.
	JobChanged
	Moved
	Paused
	Disabled
	CountChanged
)

// Env is an instance's view of a job. All of the job's machines share it.
type Env struct {
	Active   *record.Active
	Timeline *timeline.Timeline
	Offset   time.Duration // the job's jitter
	// Restoration is the namespace's last restore, or nil.
	Restoration *record.Restoration

	requests    []*record.Request
	stops       []*record.Request
	requestsRev int64

	// Ready is false while nothing may be claimed or started: the settings are stale, the store has rejected a
	// claim, or the clock is skewed.
	Ready bool
	// Limited is set if runs must be queued before they are claimed.
	Limited bool
	// Rotates is set if the item moves to the next instance after each run.
	Rotates bool
	// Draining is set from the start of the instance's drain.
	Draining bool
	// Cancel, if set, cancels every handler and releases every item.
	Cancel Cause
	// IsAssigned reports whether the instance should keep item, which has completed turn runs.
	IsAssigned func(item int, turn int64) bool
	// GetMember returns the instance that item of a broadcast job belongs to, and whether it is this one. It is nil
	// for other jobs.
	GetMember func(item int) (id string, isLocal bool)
}

// SetRequests sets the job's open requests as of rev, oldest first. Active must be set.
func (e *Env) SetRequests(all []*record.Request, rev int64) {
	e.requests, e.stops, e.requestsRev = nil, nil, rev
	for _, r := range all {
		if r.Epoch == e.Active.Counts[0].Epoch {
			e.requests = append(e.requests, r)
			if r.Kind == record.KindStop {
				e.stops = append(e.stops, r)
			}
		}
	}
}

func (e *Env) findRequest(id string, rev int64) *record.Request {
	i, _ := slices.BinarySearchFunc(e.requests, rev, func(r *record.Request, rev int64) int { return cmp.Compare(r.Rev, rev) })
	for ; i < len(e.requests) && e.requests[i].Rev == rev; i++ {
		if e.requests[i].ID == id {
			return e.requests[i]
		}
	}
	return nil
}

func (e *Env) getCrashLimit() int { return cmp.Or(e.Active.CrashLimit, defaultCrashLimit) }

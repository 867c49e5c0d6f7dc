package item

import (
	"slices"

	"github.com/shardjob/shardjob/internal/model/record"
)

// isRunStopped reports whether a stop matches r, or its request was deleted.
func (s *step) isRunStopped(r *Run) bool {
	request := s.env.findRequest(r.Request, r.RequestRev)
	if r.Request != "" && request == nil {
		return !s.isRequestUnobserved(r) && s.env.Cancel != Delete
	}
	return slices.ContainsFunc(s.env.stops, func(stop *record.Request) bool {
		return stop.Covers(s.item) && s.stopMatches(stop, request, r)
	})
}

// stopMatches is StopMatchesRun for an open run. A stop ends only the single-item run that is open when the item
// sees it: successors can have a fire before its cutoff too, and a continuous run can start before its fire.
func (m *Machine) stopMatches(stop, request *record.Request, r *Run) bool {
	if r.SingleItem && !m.hasPendingPart(stop) {
		return false
	}
	return StopMatchesRun(stop, request, r.Fire) || r.Continuous && stop.Of == "" && stop.Fire == 0
}

// isRequestStopped reports whether a stop matches all remaining fires of request on item.
func (e *Env) isRequestStopped(request *record.Request, item int) bool {
	return slices.ContainsFunc(e.stops, func(stop *record.Request) bool {
		return stop.Covers(item) && stopMatchesAllFires(stop, request)
	})
}

// StopMatchesRun reports whether stop ends a fire of request, which is nil for the schedule.
func StopMatchesRun(stop, request *record.Request, fire record.Time) bool {
	switch {
	case request != nil:
		return stopMatchesAllFires(stop, request) || stop.Of == request.ID && stop.Fire == fire && request.Rev < stop.Rev
	case stop.Fire != 0:
		return stop.Of == "" && stop.Fire == fire
	}
	return stop.Of == "" && fire <= stop.Created
}

func stopMatchesAllFires(stop, request *record.Request) bool {
	if request.Rev > stop.Rev || request.Kind == record.KindStop {
		return false
	}
	if stop.Of == "" {
		return stop.Fire == 0 && request.NotBefore <= stop.Created
	}
	return stop.Of == request.ID && (stop.Fire == 0 || stop.Fire == request.Fire && request.Through == 0)
}

func (s *step) hasRunsToStop(stop *record.Request) bool {
	if _, first := s.getNextFire(); s.pauseReason == "" && first != 0 && first <= s.getDueTime() && StopMatchesRun(stop, nil, first) {
		return true // the item lags, and has not reached the fire
	}
	if stop.Of == "" && stop.Fire > s.rec.Cursor && s.env.Timeline.Prev(stop.Fire) == stop.Fire && s.env.Timeline.SkipReason(stop.Fire, s.item) == "" {
		return true // the fire is still to run, and must then end as stopped
	}
	matchesStop := func(r *Run) bool {
		request := s.env.findRequest(r.Request, r.RequestRev)
		return (r.Request == "" || request != nil) && s.stopMatches(stop, request, r)
	}
	return slices.ContainsFunc(s.runs, matchesStop) ||
		slices.ContainsFunc(s.getInFlightOpens(), matchesStop) ||
		slices.ContainsFunc(s.env.requests, func(request *record.Request) bool {
			return s.hasPendingPart(request) && (stopMatchesAllFires(stop, request) || StopMatchesRun(stop, request, stop.Fire) && s.mayBeUnopened(request, stop.Fire))
		})
}

// mayBeUnopened reports whether fire may be among the request's fires that have no run yet.
func (s *step) mayBeUnopened(request *record.Request, fire record.Time) bool {
	next, _ := s.getPendingFire(request, nil)
	return next != 0 && next <= fire && fire <= request.Through
}

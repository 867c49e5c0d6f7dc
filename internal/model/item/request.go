package item

import (
	"cmp"
	"slices"
	"time"

	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/model/timeline"
)

// priorityAgingStep is subtracted from a request's creation time for each priority level, which bounds how long a
// low priority is overtaken.
const priorityAgingStep = time.Minute

// getPart returns the item's progress in a request, and creates it if there is none.
func (m *Machine) getPart(id string, rev int64) *part {
	p := m.parts[id]
	if p == nil || p.RequestRev != rev {
		if m.parts == nil {
			m.parts = map[string]*part{}
		}
		p = &part{RequestRev: rev}
		m.parts[id] = p
	}
	return p
}

// hasPendingPart reports whether the item has not completed its part of request.
func (m *Machine) hasPendingPart(request *record.Request) bool {
	p := m.parts[request.ID]
	return request.Covers(m.item) && (p == nil || p.RequestRev < request.Rev || p.RequestRev == request.Rev && !p.Done)
}

// getPendingFire returns the request's next fire that has no run, and the number of its open runs.
func (m *Machine) getPendingFire(request *record.Request, planned []*Run) (fire record.Time, openCount int) {
	var newest record.Time
	if p := m.parts[request.ID]; p != nil && p.RequestRev == request.Rev {
		newest = p.Cursor
	}
	for _, runs := range [][]*Run{m.runs, planned} {
		for _, r := range runs {
			if r.Request == request.ID && r.RequestRev == request.Rev {
				newest = max(newest, r.Fire)
				openCount++
			}
		}
	}
	return timeline.GetRequestFireAfter(request, newest), openCount
}

// getStartableFire returns the request's next fire if a run for it may be opened now, or zero.
func (s *step) getStartableFire(request *record.Request) record.Time {
	if request.Kind == record.KindStop || !s.hasPendingPart(request) || len(s.runs)+len(s.plan.opens) >= maxOpenRuns {
		return 0
	}
	if !s.env.isRequestStopped(request, s.item) && (s.isRequestPaused(request) || !s.hasReached(request.NotBefore)) {
		return 0
	}
	fire, openCount := s.getPendingFire(request, s.plan.opens)
	if openCount >= max(request.Parallel, 1) {
		return 0
	}
	return fire
}

// allowsOverlap reports whether the request's next run need not wait for the item to be idle: it is parallel, or it
// will never start.
func (s *step) allowsOverlap(request *record.Request) bool {
	return request.Parallel > 1 || s.modes.Continuous || s.env.isRequestStopped(request, s.item)
}

// selectRequest returns the request to run when the item is idle. Backfills come last.
func (s *step) selectRequest() (best *record.Request, fire record.Time) {
	rank := func(r *record.Request) record.Time {
		created := max(r.Created, r.NotBefore)
		if r.Kind == record.KindBackfill {
			created = s.now.Add(priorityAgingStep)
		}
		return created.Add(-time.Duration(r.Priority) * priorityAgingStep)
	}
	before := func(a, b *record.Request) bool { // a is the newer one
		if a.Priority == b.Priority && b.Kind != record.KindBackfill && a.NotBefore == 0 && b.NotBefore == 0 {
			return false // revision order applies, regardless of the senders' clocks
		}
		return rank(a) < rank(b)
	}
	for _, request := range s.env.requests {
		if best != nil && !before(request, best) {
			continue
		}
		if next := s.getStartableFire(request); next != 0 && !s.allowsOverlap(request) {
			best, fire = request, next
		}
	}
	return best, fire
}

// openOverlappingRuns opens the runs that do not wait for the item to be idle.
func (s *step) openOverlappingRuns() {
	const maxRequests = 8 // each adds a compare to the write
	requests := 0
	for _, request := range s.env.requests {
		if requests == maxRequests || !s.hasPendingPart(request) || !s.allowsOverlap(request) || s.atParallelRequestLimit(request) {
			continue
		}
		opened := len(s.plan.opens)
		for fire := s.getStartableFire(request); fire != 0; fire = s.getStartableFire(request) {
			s.openRequestRun(request, fire)
		}
		requests += min(1, len(s.plan.opens)-opened)
	}
}

// atParallelRequestLimit reports whether maxParallelRequests other requests have overlapping runs.
func (s *step) atParallelRequestLimit(request *record.Request) bool {
	others := make([]string, 0, maxParallelRequests)
	for _, runs := range [][]*Run{s.runs, s.plan.opens} {
		for _, r := range runs {
			if r.AllowOverlap && r.Request != "" && r.Request != request.ID && !slices.Contains(others, r.Request) {
				others = append(others, r.Request)
			}
		}
	}
	return len(others) >= maxParallelRequests && !s.env.isRequestStopped(request, s.item)
}

func (s *step) openRequestRun(request *record.Request, fire record.Time) {
	s.plan.urgent = true
	s.openRun(&Run{Fire: fire, Request: request.ID, RequestRev: request.Rev, AllowOverlap: request.Parallel > 1, Source: request})
}

// reconcileRequestParts completes each stop that has no run left to end, and drops the parts of closed requests.
func (s *step) reconcileRequestParts() {
	const maxStops = 32 // in one write
	for _, stop := range s.env.stops {
		if s.hasPendingPart(stop) && s.env.Cancel == NoCause && !s.hasRunsToStop(stop) {
			if s.countChangedParts() >= maxStops {
				break
			}
			p := s.getPart(stop.ID, stop.Rev)
			p.Done, p.changed = true, true
			s.markUrgent()
		}
	}
	if len(s.parts) <= len(s.env.requests) {
		return // the number of open requests is a sufficient bound
	}
	for id, p := range s.parts {
		if !p.changed && !s.inFlight.active && s.env.requestsRev >= p.RequestRev && s.env.findRequest(id, p.RequestRev) == nil {
			delete(s.parts, id)
		}
	}
}

func (m *Machine) countChangedParts() (n int) {
	for _, p := range m.parts {
		if p.changed {
			n++
		}
	}
	return n
}

// recordRequestResult adds a run's result to its request's part. Whatever ends all of its runs unstarted, such as a
// stop or a disabled item, also ends the unopened fires of a backfill.
func (m *Machine) recordRequestResult(env *Env, request *record.Request, result *record.Result, output []byte) {
	result.Kind, result.Of, result.Total = request.Kind, request.Of, len(request.Items)
	if request.Partial && result.State == record.Succeeded {
		result.Reason = record.ReasonPartial
	}
	p := m.getPart(request.ID, request.Rev)
	if p.StateCounts == nil {
		p.StateCounts = record.StateCounts{}
	}
	if result.Reason == record.ReasonCountChange {
		p.StateCounts[record.Interrupted]++ // a caller treats a partly skipped request as a success
	} else {
		p.StateCounts[result.State]++
	}
	p.Cursor, p.Output, p.changed = max(p.Cursor, result.Fire), output, true
	if p.Message == "" && result.State != record.Succeeded {
		p.Message = cmp.Or(result.Message, result.Reason)
	}
	m.results = append(m.results, *result)

	next, openCount := m.getPendingFire(request, m.getInFlightOpens())
	remainder := record.RunStatus{Fire: next, Request: request.ID, Kind: request.Kind, Total: result.Total, Member: result.Member}
	switch {
	case openCount > 0:
		return
	case next == 0:
		p.Done = true
		return
	case env.isRequestStopped(request, m.item):
		remainder.State = record.Stopped
	case result.Reason == record.ReasonDisabled:
		remainder.State, remainder.Reason = record.Skipped, record.ReasonDisabled
	case result.Reason == record.ReasonMemberAbsent, result.Reason == record.ReasonJobChanged && env.Timeline.Modes().Continuous:
		remainder.State, remainder.Reason, remainder.Message = record.Skipped, result.Reason, result.Message
	default:
		return
	}
	schedule, _ := timeline.Compile(request.Schedule) // getPendingFire has just compiled it
	remainder.Through, remainder.Fires = request.Through, 1+schedule.Count(next.Time(), request.Through.Time())
	p.StateCounts[remainder.State] += remainder.Fires
	p.Done, p.Cursor = true, request.Through
	m.results = append(m.results, record.Result{RunStatus: remainder, Item: m.item, Ended: result.Ended})
}

func (m *Machine) getInFlightOpens() []*Run {
	if !m.inFlight.active {
		return nil
	}
	return m.plan.opens
}

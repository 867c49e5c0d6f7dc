package item

import (
	"maps"
	"slices"

	"github.com/shardjob/shardjob/internal/model/record"
)

// inFlightWrite is the content of the write that the store has not responded to, kept for a retry.
type inFlightWrite struct {
	active     bool
	checkpoint bool
	results    []record.Result // without the plan's skips
	parts      map[string]record.Part
}

// Dirty reports whether the machine has unstored changes and no write in flight. A write that is not urgent can be
// delayed for batching.
func (m *Machine) Dirty() (dirty, urgent bool) {
	if m.inFlight.active || m.released {
		return false, false
	}
	return m.changed || m.releasing || !m.plan.isEmpty(), m.urgent || m.releasing || m.plan.urgent
}

// Write returns the machine's next write, which must be applied atomically. The caller must have called Step since
// the last change.
func (m *Machine) Write() record.Change {
	w := record.Change{
		Item: m.item, Record: m.rec, Results: append(m.results, m.plan.skips...),
		Guarded: !m.plan.isEmpty(), SaveCheckpoint: m.checkpointChanged, Checkpoint: m.checkpoint,
	}
	m.applySkips(&w.Record)
	for _, r := range m.runs {
		run := r.Run
		if m.plan.hasClaim(r) {
			run.Claimed, run.Queued = true, ""
		}
		w.Record.Open = append(w.Record.Open, run)
	}
	for _, r := range m.plan.opens {
		w.Record.Open = append(w.Record.Open, r.Run)
		if r.Request != "" {
			if w.Requests == nil {
				w.Requests = map[string]int64{}
			}
			w.Requests[r.Request] = r.Source.ModRev
		}
	}
	if m.releasing {
		w.Record.Holder, w.Record.Lease = "", 0
	}
	for id, p := range m.parts {
		if p.changed {
			if w.Parts == nil {
				w.Parts = map[string]record.Part{}
			}
			copied := p.Part
			copied.StateCounts = maps.Clone(p.StateCounts)
			w.Parts[id], p.changed = copied, false
		}
	}
	m.inFlight = inFlightWrite{active: true, checkpoint: m.checkpointChanged, results: m.results, parts: w.Parts}
	m.results, m.changed, m.urgent, m.checkpointChanged = nil, false, false, false
	return w
}

// applySkips advances rec's cursor past the plan's skips.
func (m *Machine) applySkips(rec *record.Item) {
	cursor := m.plan.cursor
	if cursor <= rec.Cursor {
		return
	}
	if after := m.getNewestFire(); len(m.plan.skips) > 0 && cursor.Sub(after) > record.MaxSkew {
		rec.Gap = record.Span{After: after, Through: cursor}
	}
	rec.Cursor = cursor
}

// CompleteWrite applies the store's response to Write. A rejected write changed nothing: its plan is dropped, and
// the rest goes into the next write.
func (m *Machine) CompleteWrite(applied bool) {
	w := m.inFlight
	m.inFlight = inFlightWrite{}
	defer m.plan.clear()
	if !applied {
		m.results = slices.Concat(w.results, m.results)
		m.checkpointChanged = m.checkpointChanged || w.checkpoint
		for id, part := range w.parts {
			if p := m.parts[id]; p != nil && p.RequestRev == part.RequestRev {
				p.changed = true
			}
		}
		m.markUrgent()
		return
	}
	m.released = m.releasing
	m.applySkips(&m.rec)
	m.advanceCursor(0)
	for _, r := range m.plan.claims {
		r.Claimed, r.Queued, r.phase = true, "", ready
	}
	for _, r := range m.plan.opens {
		if r.Claimed {
			r.phase = ready
		}
		m.runs = append(m.runs, r)
	}
}

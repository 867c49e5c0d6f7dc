package status

import (
	"cmp"
	"context"
	"slices"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
)

// Departure is a session that has ended.
type Departure struct {
	Instance string
	record.Session
	Moves record.Moves
	// Next is the next session with the same id, or nil.
	Next *record.Session
	// UnassignedCount counts its items that have no live instance yet.
	UnassignedCount int
}

// IsRestarted reports whether a new process has joined with the same id.
func (d *Departure) IsRestarted() bool {
	return d.Next != nil && (d.Next.Started != d.Started || d.Next.PID != d.PID || d.Next.Host != d.Host)
}

// ReadDepartures returns the newest departures first. It skips a record that it cannot decode.
func (r *Reader) ReadDepartures(ctx context.Context) (departures []Departure, err error) {
	cache := r.cache
	if cache == nil {
		if cache, err = r.reg.ServersSnapshot(ctx); err != nil {
			return nil, err
		}
	}
	servers := cache.Servers()
	kvs, err := r.ReadPrefix(ctx, r.reg.Prefixes.Sessions)
	if err != nil {
		return nil, err
	}
	unassignedCounts, nextSessions := countUnassignedItems(servers, cache.Jobs()), map[string]*record.Session{}
	for _, stored := range slices.Backward(r.reg.GroupSessions(kvs, servers)) {
		session, err := etcdkv.Decode[record.Session](stored.Record)
		if err != nil {
			continue
		}
		departure := Departure{Instance: stored.Instance, Session: *session, Next: nextSessions[stored.Instance]}
		if nextSessions[stored.Instance] = session; stored.IsLive(servers) {
			continue
		}
		if stored.Moves != nil {
			if moves, err := etcdkv.Decode[record.Moves](stored.Moves); err == nil {
				departure.Moves = *moves
			}
		}
		departure.UnassignedCount = unassignedCounts[stored.Instance]
		delete(unassignedCounts, stored.Instance) // they are the newest departure's
		departures = append(departures, departure)
	}
	slices.SortStableFunc(departures, func(a, b Departure) int { return cmp.Compare(b.LastSeen, a.LastSeen) })
	return departures[:min(len(departures), registry.MaxDepartures)], nil
}

// countUnassignedItems counts the items that have no live instance, by the departed instance that had them.
func countUnassignedItems(servers *registry.Servers, jobs []*registry.Job) map[string]int {
	counts := map[string]int{}
	for _, job := range jobs {
		if job.Assignment == nil {
			continue
		}
		for id, items := range job.Assignment.Orphaned {
			counts[id] += len(items)
		}
		for id, items := range job.Assignment.Items.All {
			if servers.Instance(id) == nil {
				counts[id] += len(items)
			}
		}
	}
	return counts
}

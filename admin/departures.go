package admin

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/status"
)

// DepartureCause is why an instance left its namespace.
type DepartureCause string

// The causes of a departure.
const (
	DepartureStopped  = DepartureCause(record.EndStopped)  // it drained when its context ended, as on SIGTERM
	DepartureShutdown = DepartureCause(record.EndShutdown) // it drained at an operator's request
	// DepartureLeaseLost means that its process lost or abandoned the lease, and survived to report that.
	DepartureLeaseLost = DepartureCause(record.EndLeaseLost)
	// DepartureLeaseExpired means that it reported no cause: it was killed, has crashed, or cannot reach etcd.
	DepartureLeaseExpired DepartureCause = "lease_expired"
)

// Departure is an instance that has left the namespace. It may have joined again since.
type Departure struct {
	ID      string    `json:"id"`
	Host    string    `json:"host"`
	PID     int       `json:"pid"`
	Started time.Time `json:"started"`
	// Time is when it left, by its own clock. With DepartureLeaseExpired it is that of its last heartbeat.
	Time  time.Time      `json:"time"`
	Cause DepartureCause `json:"cause"`
	// Why explains Cause in a sentence.
	Why string `json:"why"`
	// Rejoined is when its id next joined, or zero. Restarted is set if that was a new process.
	Rejoined  time.Time `json:"rejoined,omitzero"`
	Restarted bool      `json:"restarted,omitzero"`

	// Reassigned is when the first of its items was assigned again, and MovedTo counts them by their next instance.
	Reassigned time.Time      `json:"reassigned,omitzero"`
	MovedTo    map[string]int `json:"moved_to,omitempty"`
	// Moves has the first 20 moves of MovedTo.
	Moves []Move `json:"moves,omitempty"`
	// Unassigned counts its items that have no live instance yet.
	Unassigned int `json:"unassigned,omitzero"`
}

// Move is the items of one job that went from a departed instance to another.
type Move struct {
	Job string `json:"job"`
	// Items is a list such as "0,5-7". A long one is truncated.
	Items string `json:"items"`
	Count int    `json:"count"`
	To    string `json:"to"`
}

// Departures returns the last 100 departures, the newest first. Instances of the first release record none.
func (c *Client) Departures(ctx context.Context) ([]Departure, error) {
	stored, err := c.reader().ReadDepartures(ctx)
	if err != nil {
		return nil, err
	}
	departures := make([]Departure, len(stored))
	for i := range stored {
		departures[i] = newDeparture(&stored[i])
	}
	return departures, nil
}

func newDeparture(stored *status.Departure) Departure {
	d := Departure{
		ID: stored.Instance, Host: stored.Host, PID: stored.PID, Started: stored.Started.Time(), Time: stored.LastSeen.Time(),
		Cause: cmp.Or(DepartureCause(stored.Cause), DepartureLeaseExpired), Why: describeDeparture(stored),
		Reassigned: stored.Moves.First.Time(), MovedTo: stored.Moves.Counts, Unassigned: stored.UnassignedCount,
	}
	if stored.Next != nil {
		d.Rejoined, d.Restarted = stored.Next.Joined.Time(), stored.IsRestarted()
	}
	for _, move := range stored.Moves.Examples {
		d.Moves = append(d.Moves, Move(move))
	}
	return d
}

func describeDeparture(stored *status.Departure) string {
	switch {
	case stored.Cause == record.EndStopped:
		return "It drained and stopped at its process's request, as on SIGTERM."
	case stored.Cause == record.EndShutdown:
		return "It drained and stopped at an operator's request."
	case stored.Cause != "":
		return ensurePeriod("Its process survived, but " + stored.Message)
	case stored.Next != nil && !stored.IsRestarted():
		return "Its lease expired while its process was frozen or could not reach etcd."
	case stored.Draining:
		return "It did not finish its drain: it was killed, crashed or could not reach etcd."
	}
	return "It stopped without a drain: it was killed, crashed or could not reach etcd."
}

// DescribeItems says where the items went, as in "4 to b, 3 to c, 1 unassigned". It names the three instances that got
// the most.
func (d Departure) DescribeItems() string {
	const maxNamedInstances = 3
	ids := slices.SortedFunc(maps.Keys(d.MovedTo), func(a, b string) int { return cmp.Or(d.MovedTo[b]-d.MovedTo[a], strings.Compare(a, b)) })
	var parts []string
	otherCount := 0
	for i, id := range ids {
		if i < maxNamedInstances || len(ids) == maxNamedInstances+1 {
			parts = append(parts, fmt.Sprintf("%d to %s", d.MovedTo[id], id))
		} else {
			otherCount += d.MovedTo[id]
		}
	}
	if otherCount > 0 {
		parts = append(parts, fmt.Sprintf("%d to %d others", otherCount, len(ids)-maxNamedInstances))
	}
	if d.Unassigned > 0 {
		parts = append(parts, fmt.Sprintf("%d unassigned", d.Unassigned))
	}
	return cmp.Or(strings.Join(parts, ", "), "none moved")
}

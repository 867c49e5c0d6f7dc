package journal

import (
	"cmp"
	"fmt"
	"slices"
	"time"
)

// Process is the journal of one worker process, or of one simulated instance.
type Process struct {
	Name     string
	Slots    int // its Config.MaxConcurrent
	MaxQueue int // its Config.MaxQueue
	Leases   []*Lease
	Attempts Attempts
	Hooks    []Hook
	Stalls   []Interval // in which it was frozen or not scheduled
	Drained  time.Time  // when its drain began, or zero
	Killed   time.Time  // zero unless it was killed or crashed

	// These are the calls of timer handlers, and of the functions of fan-outs. Attempts has the runs of their items.
	TimerAttempts, FanOutAttempts Attempts
}

// Lease is one lease of a process.
type Lease struct {
	Process *Process
	Joined  time.Time
	// Aborted is when a crash, the loss of the lease or a drain timeout ended it, or zero.
	Aborted time.Time
	Lost    bool
}

// Hook is one call of BeforeFire or AfterFire.
type Hook struct {
	Kind EventKind
	Call
	Interval
	Lease *Lease
}

// Interval is a range of time.
type Interval struct{ From, To time.Time }

// Overlaps reports whether the two open intervals intersect.
func (i Interval) Overlaps(other Interval) bool {
	return i.From.Before(other.To) && other.From.Before(i.To)
}

// Replay fills in p from its events. If p.Killed is set, it is raised to the time of the last event.
func (p *Process) Replay(events []Event) error {
	running := map[int]*Attempt{}
	var lease *Lease
	var lastEventTime time.Time
	for _, e := range events {
		lastEventTime = e.At
		attempt := running[e.Serial]
		switch {
		case e.Kind == Joined:
			lease = &Lease{Process: p, Joined: e.At}
			p.Leases = append(p.Leases, lease)
		case e.Kind == Stalled:
			p.Stalls = append(p.Stalls, Interval{e.Since, e.At})
		case e.Kind == Draining:
			p.Drained = e.At
		case lease == nil && e.Kind == Started:
			return fmt.Errorf("process %s started %s before its first Joined event", p.Name, e.Call.RunID)
		case lease == nil:
		case e.Kind == LeaseLost:
			lease.Lost = true
			lease.abort(e.At)
		case e.Kind == DrainExpired:
			lease.abort(cmp.Or(e.Since, e.At))
		case e.Kind == Started:
			running[e.Serial] = &Attempt{Call: *e.Call, Lease: lease, Start: e.At}
			p.addAttempt(running[e.Serial])
		case e.Kind == Saved:
			attempt.Saved = e.Saved
		case e.Kind == Processed:
			attempt.Records = append(attempt.Records, e.Records...)
		case e.Kind == BeforeFire, e.Kind == AfterFire:
			p.Hooks = append(p.Hooks, Hook{e.Kind, *e.Call, Interval{e.Since, e.At}, p.findLease(e.Since)})
		case e.Kind == Ended:
			attempt.End, attempt.Status, attempt.Cause = e.At, e.Status, e.Cause
			delete(running, e.Serial)
		}
	}
	if !p.Killed.IsZero() && lease != nil {
		p.Killed = maxTime(p.Killed, lastEventTime)
		lease.abort(p.Killed)
	}
	for _, attempt := range running {
		attempt.End = maxTime(p.Killed, lastEventTime)
	}
	return nil
}

func (p *Process) addAttempt(a *Attempt) {
	switch {
	case a.Timer != "":
		p.TimerAttempts = append(p.TimerAttempts, a)
	case a.Phase != "":
		p.FanOutAttempts = append(p.FanOutAttempts, a)
	default:
		p.Attempts = append(p.Attempts, a)
	}
}

// findLease returns the lease that was current at t, which must be after the first Joined event.
func (p *Process) findLease(t time.Time) *Lease {
	i := len(p.Leases) - 1
	for i > 0 && p.Leases[i].Joined.After(t) {
		i--
	}
	return p.Leases[i]
}

// HasAttemptAfter reports whether p started an attempt after t.
func (p *Process) HasAttemptAfter(t time.Time) bool {
	return slices.ContainsFunc(p.Attempts, func(a *Attempt) bool { return a.Start.After(t) })
}

// GetScheduledTime returns how much of interval is outside p.Stalls.
func (p *Process) GetScheduledTime(interval Interval) time.Duration {
	var scheduled time.Duration
	from := interval.From
	for _, stall := range slices.SortedFunc(slices.Values(p.Stalls), func(a, b Interval) int { return a.From.Compare(b.From) }) {
		if stall.Overlaps(interval) {
			scheduled += max(stall.From.Sub(from), 0)
			from = maxTime(from, stall.To)
		}
	}
	return scheduled + max(interval.To.Sub(from), 0)
}

// isInServiceAt reports whether a lease that began before t certainly was valid at t, in a process that did not drain.
func (l *Lease) isInServiceAt(t time.Time, leaseTTL time.Duration) bool {
	p := l.Process
	return (p.Drained.IsZero() || p.Drained.After(t)) && (l.Aborted.IsZero() || p.GetScheduledTime(Interval{t, l.Aborted}) > leaseTTL)
}

func (l *Lease) abort(t time.Time) {
	if l.Aborted.IsZero() || t.Before(l.Aborted) {
		l.Aborted = t
	}
}

func maxTime(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}

package journal

import (
	"fmt"
	"iter"
	"slices"
	"time"
)

// TimerHistory is the client calls for one timer id. They may be concurrent.
type TimerHistory struct {
	ID string
	// Every is the interval of a recurring timer, in all its versions. It is zero for a one-off timer.
	Every time.Duration
	Calls []TimerCall
}

// TimerMethod is a method of timer.Client.
type TimerMethod string

// The values of TimerMethod.
const (
	SetTimer    TimerMethod = "Set"
	CancelTimer TimerMethod = "Cancel"
	PauseTimer  TimerMethod = "Pause"
	ResumeTimer TimerMethod = "Resume"
)

// TimerCall is one call of a timer client.
type TimerCall struct {
	Method TimerMethod
	Interval
	Version int       // the payload of a Set, which is unique for the id
	At      time.Time // the due time that a Set gives a one-off timer, in whole milliseconds
	// IsCancelled is the result of a Cancel or a Set.
	IsCancelled bool
	// Err means that the outcome is unknown: the call may have applied at any time after From, or never.
	Err error
}

func (c TimerCall) String() string {
	return fmt.Sprintf("[%s of version %d at %s, from %s to %s, cancelled %t, error %v]", c.Method, c.Version,
		formatTime(c.At), formatTime(c.From), formatTime(c.To), c.IsCancelled, c.Err)
}

// endOfTime is after every event.
var endOfTime = time.Date(9999, 1, 1, 0, 0, 0, 0, time.UTC)

// getDeadline returns the latest time at which the call can have applied.
func (c TimerCall) getDeadline() time.Time {
	if c.Err != nil {
		return endOfTime
	}
	return c.To
}

// listLinearizations yields each order in which etcd can have applied calls. Each has all the acknowledged calls, and any
// subset of the others. The slice is valid until the next iteration.
func listLinearizations(calls []TimerCall) iter.Seq[[]TimerCall] {
	return func(yield func([]TimerCall) bool) {
		var extend func(order, remaining []TimerCall) bool
		extend = func(order, remaining []TimerCall) bool {
			if !slices.ContainsFunc(remaining, func(c TimerCall) bool { return c.Err == nil }) && !yield(order) {
				return false
			}
			for i, next := range remaining {
				hasPredecessor := slices.ContainsFunc(remaining, func(c TimerCall) bool { return c.getDeadline().Before(next.From) })
				if !hasPredecessor && !extend(append(order, next), slices.Concat(remaining[:i], remaining[i+1:])) {
					return false
				}
			}
			return true
		}
		extend(nil, calls)
	}
}

// timerVersion is what one linearization implies for a Set.
type timerVersion struct {
	set   TimerCall
	index int
	end   *TimerCall // the Set or Cancel that ended it, or nil
	// isNew means that the timer can have been absent before set, which then does not continue a cursor.
	isNew bool
	// pauses are the intervals in which nothing of the version can have been claimed.
	pauses []Interval
}

// timerModel is the state of a timer after the calls of one linearization.
type timerModel struct {
	versions []*timerVersion
	// starts are the intervals in which a recurring timer's cursor was moved to the client's clock.
	starts []Interval
	// isActive means that the timer was neither cancelled nor paused after the last call.
	isActive bool
	// invalidCall returned true while the timer had no version.
	invalidCall *TimerCall
}

func (t *TimerHistory) buildModel(order []TimerCall) (m timerModel) {
	var current *timerVersion
	var pause *TimerCall
	// A one-off timer's pause ends with its record, so only the version that it found is certainly paused.
	var pausedVersions []*timerVersion
	endPause := func(at time.Time) {
		for _, v := range pausedVersions {
			v.pauses = append(v.pauses, Interval{pause.getDeadline(), at})
		}
		pause, pausedVersions = nil, nil
	}
	for _, call := range order {
		wasActive := current != nil && pause == nil
		previous := current
		if call.Method == SetTimer || call.Method == CancelTimer {
			if current = nil; previous != nil {
				previous.end = &call
			} else if call.IsCancelled {
				m.invalidCall = &call
			}
		}
		switch call.Method {
		case SetTimer:
			current = &timerVersion{set: call, index: len(m.versions), isNew: previous == nil}
			if m.versions = append(m.versions, current); pause != nil && t.Every > 0 {
				pausedVersions = append(pausedVersions, current)
			}
		case CancelTimer:
			endPause(endOfTime)
		case PauseTimer:
			if wasActive {
				pause, pausedVersions = &call, []*timerVersion{current}
			}
		case ResumeTimer:
			endPause(call.From)
		}
		if m.isActive = current != nil && pause == nil; m.isActive && !wasActive {
			m.starts = append(m.starts, Interval{call.From, call.getDeadline()})
		}
	}
	endPause(endOfTime)
	return m
}

func (m timerModel) findVersion(number int) *timerVersion {
	if i := slices.IndexFunc(m.versions, func(v *timerVersion) bool { return v.set.Version == number }); i >= 0 {
		return m.versions[i]
	}
	return nil
}

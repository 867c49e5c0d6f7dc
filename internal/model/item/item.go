// Package item is the state machine of one held item. It does no I/O and has no clock: its caller passes in the time
// and the job's state, and applies the effects and writes that it returns.
//
// The caller's loop is: apply an event (Finish, Admit, CompleteWrite, a new Env), call Step, apply the effects, and
// if Dirty, store the result of Write and call CompleteWrite.
package item

import (
	"cmp"
	"slices"
	"time"

	"github.com/shardjob/shardjob/internal/model/record"
)

// Defaults for the settings that a job leaves at zero.
const (
	defaultCrashLimit = 3
	DefaultBacklog    = 1000
	DefaultGrace      = time.Minute
	defaultRetryDelay = time.Second
	defaultMaxDelay   = time.Hour
)

const (
	// claimLeadTime is how long before its start a scheduled fire is claimed.
	claimLeadTime = time.Second
	// yieldRetryDelay prevents a busy loop with a handler that yields without a request.
	yieldRetryDelay = 100 * time.Millisecond
	// maxPausedStartDelay is how late a fire from just before a pause may start. A later start is a catch-up.
	maxPausedStartDelay = 2 * time.Second
	// maxOpenRuns bounds an item's open runs of requests, and thus the size of its record.
	maxOpenRuns = 2 * record.MaxParallel
	// maxParallelRequests bounds the requests whose runs overlap, since each adds its output to one write.
	maxParallelRequests = 12
	// maxRunTextBytes bounds each text field of an open run, for the same reason.
	maxRunTextBytes = 500
)

type phase int

const (
	idle     phase = iota // open, with no claim
	queued                // waiting for a slot
	admitted              // has a slot, and needs a claim
	ready                 // its claim is stored
	running
)

// Run is an open run. Callers read it and never change it.
type Run struct {
	record.Run
	// Source is the run's request. It is set once the run is planned, queued or started.
	Source *record.Request

	permitTime     record.Time // under record.OverlapCancel, the newest due time when its wait for a permit ended
	phase          phase
	enqueued       bool // it had an Enqueue effect and needs a Dequeue
	cancelled      Cause
	yieldRequested bool
	yielded        bool
	rejected       bool
	outdated       bool // see Machine.Restart
}

// IsFirstAttempt reports whether no attempt of the run can have started.
func (r *Run) IsFirstAttempt() bool { return !r.Recovered && r.Failures == 0 }

// Action is an operation that the caller must perform for a run.
type Action int

// Actions.
const (
	// Enqueue requests a slot. The caller responds with Admit or Reject.
	Enqueue Action = iota
	// EnqueueIsolated is Enqueue for a run that is suspected of crashing its holders. The caller admits one such run
	// at a time.
	EnqueueIsolated
	// Dequeue releases the run's slot, or removes it from the queue.
	Dequeue
	// Start calls the handler. The caller responds with Finish.
	Start
	// RequestYield asks the handler to return early.
	RequestYield
	// Cancel cancels the handler's context.
	Cancel
)

// Effect is an action on a run.
type Effect struct {
	Action Action
	Run    *Run
	Cause  Cause // for Cancel
}

// Machine is the state of one item under one holder. It is not safe for concurrent use.
type Machine struct {
	item       int
	rec        record.Item // Open is unused; see runs
	runs       []*Run
	parts      map[string]*part
	checkpoint *record.Checkpoint

	// Changes that are not stored yet.
	results           []record.Result
	changed           bool
	urgent            bool // a run or a caller waits for the change
	checkpointChanged bool
	plan              plan
	inFlight          inFlightWrite
	releasing         bool // the next write, or the one in flight, releases the item
	released          bool

	servedRequest bool // the last run was for a request, so a due fire goes first
	holderCrashed bool // see Stored
}

type part struct {
	record.Part
	changed bool
}

// Stored is an item's stored state.
type Stored struct {
	Item       record.Item
	Parts      map[string]record.Part // by request id
	Checkpoint *record.Checkpoint
	// HolderCrashed is set if the previous holder did not release the item.
	HolderCrashed bool
}

// NewRecord returns the record of an item that has never been held.
func NewRecord(count record.ShardEpoch) record.Item {
	return record.Item{Cursor: count.After, Gap: record.Span{Through: count.After}}
}

// Acquire returns an item's record under a new holder. The previous holder must have released the item or lost its
// lease, so a remaining claim means that it crashed.
func Acquire(last record.Item, holder string, lease int64) record.Item {
	next := last
	next.Holder, next.Lease, next.Token = holder, lease, 0
	next.Open = make([]record.Run, len(last.Open))
	for i, run := range last.Open {
		if run.Claimed {
			if run.Waiting == "" { // a run that only waited had no side effect
				run.CutOff = true
				if !run.Continuous { // it is open during every crash, so the count would not implicate it
					run.Crashes++
				}
			}
			run.Claimed, run.Waiting, run.Recovered = false, "", true
		}
		run.Queued = ""
		next.Open[i] = run
	}
	return next
}

// New returns the machine for an item whose record, from Acquire, was stored at revision token.
func New(item int, stored Stored, token int64) *Machine {
	m := &Machine{item: item, rec: stored.Item, checkpoint: stored.Checkpoint, holderCrashed: stored.HolderCrashed}
	m.rec.Token, m.rec.Open = cmp.Or(m.rec.Token, token), nil
	for _, run := range stored.Item.Open {
		m.runs = append(m.runs, &Run{Run: run})
	}
	for id, p := range stored.Parts {
		m.getPart(id, p.RequestRev).Part = p
	}
	return m
}

// Token returns the revision at which this holder acquired the item.
func (m *Machine) Token() int64 { return m.rec.Token }

// LastSuccess returns the fire time of the item's last run that succeeded.
func (m *Machine) LastSuccess() record.Time { return m.rec.LastSuccess }

// Checkpoint returns the item's checkpoint, or nil.
func (m *Machine) Checkpoint() *record.Checkpoint { return m.checkpoint }

// Released reports whether the item's release is stored. The machine is then inactive.
func (m *Machine) Released() bool { return m.released }

// MayCallHandler reports whether the handler of r, which has had its Start effect, may still be called
// at now. It may not if the item is to be released, or if a pause would keep r from starting.
func (m *Machine) MayCallHandler(env *Env, now record.Time, r *Run) bool {
	s := m.newStep(env, now, nil)
	return s.assigned && !s.isRunPaused(r)
}

// IsAssigned reports whether the instance should keep the item.
func (m *Machine) IsAssigned(env *Env) bool {
	return env.Cancel == NoCause && env.IsAssigned(m.item, m.rec.Turn)
}

// Running reports whether a handler of the item has not returned.
func (m *Machine) Running() bool { return m.hasRunInPhase(running) }

// Ready reports whether a run's claim is stored, so that it waits only for its start time.
func (m *Machine) Ready() bool { return m.hasRunInPhase(ready) }

func (m *Machine) hasRunInPhase(p phase) bool {
	return slices.ContainsFunc(m.runs, func(r *Run) bool { return r.phase == p })
}

// Step reconciles the machine with env at now. It appends the caller's actions to effects, and returns the time of
// the next step, or zero if only an event needs one.
func (m *Machine) Step(env *Env, now record.Time, effects []Effect) ([]Effect, record.Time) {
	if m.released || m.inFlight.active && m.releasing {
		return effects, 0
	}
	s := m.newStep(env, now, effects)
	s.reconcileRuns()
	s.reconcileRequestParts()
	if !m.inFlight.active { // the plan in flight is immutable until the store responds
		m.plan.clear()
		m.releasing = !s.assigned && !m.Running()
		if s.assigned && env.Ready {
			s.rewindCursor()
			s.makePlan()
		}
	}
	return s.effects, s.wakeTime
}

// step is the context of one call of Step.
type step struct {
	*Machine
	env         *Env
	modes       *record.Modes
	now         record.Time
	assigned    bool
	pauseReason string

	effects  []Effect
	wakeTime record.Time
}

func (m *Machine) newStep(env *Env, now record.Time, effects []Effect) step {
	return step{
		Machine: m, env: env, now: now, effects: effects,
		modes: env.Timeline.Modes(), assigned: m.IsAssigned(env), pauseReason: env.Timeline.CurrentSkipReason(m.item),
	}
}

func (s *step) emitEffect(action Action, r *Run) {
	s.effects = append(s.effects, Effect{Action: action, Run: r, Cause: r.cancelled})
}

// hasReached reports whether now is at or after t. If not, it schedules a step at t.
func (s *step) hasReached(t record.Time) bool {
	if t > s.now && (s.wakeTime == 0 || t < s.wakeTime) {
		s.wakeTime = t
	}
	return t <= s.now
}

// markUrgent records a change that a run or a caller waits for.
func (m *Machine) markUrgent() { m.changed, m.urgent = true, true }

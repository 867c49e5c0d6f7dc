package dependency

import (
	"fmt"
	"iter"
	"slices"

	"github.com/shardjob/shardjob/internal/model/record"
)

// FireState is the state of one fire of a downstream backfill. It is stored as one character.
type FireState byte

// The states that are not the outcome of a request.
const (
	FirePending FireState = '.'
	FireRunning FireState = 'r'
	// FireBlocked was not requested, because a fire that it follows did not succeed.
	FireBlocked FireState = 'b'
	// FireCancelled was not requested, because the backfill was stopped.
	FireCancelled FireState = 'c'
)

// FireSucceeded is the only state that lets a fire's dependents run.
const FireSucceeded FireState = 's'

var outcomeStates = map[FireState]record.State{
	FireSucceeded: record.Succeeded, 'f': record.Failed, 't': record.TimedOut, 'i': record.Interrupted, 'x': record.Stopped, 'k': record.Skipped,
}

// HasOutcome reports whether the fire's request has ended.
func (s FireState) HasOutcome() bool { return outcomeStates[s] != "" }

// RunState returns the state that operators see.
func (s FireState) RunState() record.State {
	switch {
	case s == FirePending:
		return record.Pending
	case s == FireRunning:
		return record.Running
	case s == FireCancelled:
		return record.Stopped
	case s.HasOutcome():
		return outcomeStates[s]
	}
	return record.Interrupted
}

// FireStates is parallel to PlanJob.Fires.
type FireStates []FireState

// MarshalText implements encoding.TextMarshaler.
func (s FireStates) MarshalText() ([]byte, error) { return []byte(string(s)), nil }

// UnmarshalText implements encoding.TextUnmarshaler.
func (s *FireStates) UnmarshalText(text []byte) error {
	*s = FireStates(string(text))
	return nil
}

// Progress is the mutable state of a downstream backfill.
type Progress struct {
	record.Format
	// PlanDigest identifies the stored Plan, which a resume replaces.
	PlanDigest string       `json:"plan"`
	Created    record.Time  `json:"created"`
	Ended      record.Time  `json:"ended,omitzero"`
	Resumes    int          `json:"resumes,omitzero"`
	Stopping   bool         `json:"stopping,omitzero"`
	Message    string       `json:"message,omitzero"` // of the first fire that did not succeed
	Jobs       []FireStates `json:"jobs"`             // parallel to Plan.Jobs
}

// NewProgress returns the state in which every fire of plan is pending.
func NewProgress(plan *Plan, now record.Time) *Progress {
	p := &Progress{Created: now}
	for _, job := range plan.Jobs {
		p.Jobs = append(p.Jobs, slices.Repeat(FireStates{FirePending}, len(job.Fires)))
	}
	return p
}

// Matches reports whether p has one state for each fire of plan.
func (p *Progress) Matches(plan *Plan) bool {
	return slices.EqualFunc(p.Jobs, plan.Jobs, func(states FireStates, job PlanJob) bool { return len(states) == len(job.Fires) })
}

// Clone returns a copy whose fires' states can be modified.
func (p *Progress) Clone() *Progress {
	clone := *p
	clone.Jobs = nil
	for _, states := range p.Jobs {
		clone.Jobs = append(clone.Jobs, slices.Clone(states))
	}
	return &clone
}

// GetState returns the state of node.
func (p *Progress) GetState(node Node) FireState { return p.Jobs[node.Job][node.Fire] }

// SetState sets the state of nodes.
func (p *Progress) SetState(state FireState, nodes ...Node) {
	for _, node := range nodes {
		p.Jobs[node.Job][node.Fire] = state
	}
}

// ListNodes returns the fires that are in state.
func (p *Progress) ListNodes(state FireState) (nodes []Node) {
	for job, states := range p.Jobs {
		for fire := range states {
			if states[fire] == state {
				nodes = append(nodes, Node{job, fire})
			}
		}
	}
	return nodes
}

// SetOutcome ends node in state, which is final.
func (p *Progress) SetOutcome(g *Graph, node Node, state record.State, message string) {
	p.SetState('i', node) // for a state that a newer release has added
	for fireState, outcomeState := range outcomeStates {
		if outcomeState == state {
			p.SetState(fireState, node)
		}
	}
	if state != record.Succeeded && p.Message == "" {
		p.Message = fmt.Sprintf("the fire of job %q at %v ended as %s", g.Jobs[node.Job].Name, g.GetFireTime(node), state)
		if message != "" {
			p.Message = record.TruncateText(p.Message+": "+message, record.MaxMessage)
		}
	}
}

// ListReadyGroups yields each pending group that can be requested: all fires that it follows have succeeded, the
// earlier fires of its jobs are not pending, and those jobs have fewer than Parallel running fires. The caller sets the
// state of each group that it requests. It marks a group that follows an unsuccessful fire as blocked.
func (p *Progress) ListReadyGroups(g *Graph) iter.Seq[[]Node] {
	return func(yield func([]Node) bool) {
		runningCounts := make([]int, len(p.Jobs))
		for _, node := range p.ListNodes(FireRunning) {
			runningCounts[node.Job]++
		}
		isAtLimit := func(node Node) bool { return runningCounts[node.Job] >= max(g.Parallel, 1) }
		for _, group := range g.Groups {
			if !slices.ContainsFunc(group, func(node Node) bool { return p.GetState(node) == FirePending }) {
				continue
			}
			pending := slices.DeleteFunc(slices.Clone(group), func(node Node) bool { return p.GetState(node) != FirePending })
			switch state := p.evaluateUpstream(g, pending); {
			case state == FireBlocked:
				p.SetState(FireBlocked, pending...)
			case state == FirePending || slices.ContainsFunc(pending, isAtLimit):
			case !yield(pending):
				return
			default:
				for _, node := range pending {
					if p.GetState(node) == FireRunning {
						runningCounts[node.Job]++
					}
				}
			}
		}
	}
}

// evaluateUpstream returns FireSucceeded, FireBlocked or FirePending for the fires that nodes, which are of one group,
// follow outside that group.
func (p *Progress) evaluateUpstream(g *Graph, nodes []Node) FireState {
	isExternal := func(node Node) bool { return g.getGroupIndex(node) != g.getGroupIndex(nodes[0]) }
	for _, node := range nodes {
		if previous := (Node{node.Job, node.Fire - 1}); node.Fire > 0 && isExternal(previous) && p.GetState(previous) == FirePending {
			return FirePending
		}
	}
	result := FireSucceeded
	for _, node := range nodes {
		for upstream := range g.listUpstream(node) {
			switch state := p.GetState(upstream); {
			case state == FireSucceeded || !isExternal(upstream):
			case state == FirePending || state == FireRunning:
				result = FirePending
			default:
				return FireBlocked
			}
		}
	}
	return result
}

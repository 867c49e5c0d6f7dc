package record

import (
	"fmt"
	"maps"
	"slices"
)

// Kind is the type of a request.
type Kind string

// A trigger and a rerun are one fire; a backfill is many; a stop ends other runs.
const (
	KindTrigger  Kind = "trigger"
	KindRerun    Kind = "rerun"
	KindBackfill Kind = "backfill"
	KindStop     Kind = "stop"
)

// Request is an operation on a job's items outside the schedule. Only its count can change, and only before any item
// has started it.
type Request struct {
	Format
	ID  string `json:"-"` // from its key
	Rev int64  `json:"-"` // the revision that created its key
	// ModRev is the revision of its key's last write, which is after Rev once it has moved to another count.
	ModRev int64 `json:"-"`

	Kind    Kind  `json:"kind"`
	Created Time  `json:"created"`
	Epoch   int64 `json:"epoch"`
	Count   int   `json:"count"`
	Items   Items `json:"items,omitempty"` // empty: all

	// Fire is the fire time that handlers see. A backfill has the fires of Schedule from Fire to
	// Through. A stop ends only runs of this fire, if it is set.
	Fire     Time     `json:"fire,omitzero"`
	Through  Time     `json:"through,omitzero"`
	Schedule Schedule `json:"schedule,omitzero"`

	// Of is the request that a stop ends, or the original request of a rerun's fire. A stop with neither Of nor Fire
	// ends every run that was due when it was created.
	Of string `json:"of,omitzero"`
	// MinCutoff and MaxCutoff bound the time up to which such a stop ends fires; see GetCutoff.
	MinCutoff Time `json:"min_cutoff,omitzero"`
	MaxCutoff Time `json:"max_cutoff,omitzero"`
	// All is set for a rerun of every item. The handler then reuses no earlier result.
	All bool `json:"all,omitzero"`

	// Partial is set for a run that omits part of the job's work, and whose success meets no dependency.
	Partial bool `json:"partial,omitzero"`

	// Continued is set for a trigger that continues a fire which yielded for a count change.
	Continued bool `json:"continued,omitzero"`

	// MayRepeat is set if it follows from work that the source of a restored backup may have done.
	MayRepeat bool `json:"may_repeat,omitzero"`
	// SourceRevision is the value of Rev before the first restore that changed it.
	SourceRevision int64 `json:"source_revision,omitzero"`

	// WhilePaused is set if the job was paused when the request was created. No pause blocks such a request.
	WhilePaused bool `json:"while_paused,omitzero"`

	NotBefore Time   `json:"not_before,omitzero"`
	Parameter string `json:"parameter,omitzero"` // replaces the job's
	Priority  int    `json:"priority,omitzero"`  // takes precedence over the job's priority
	// Parallel above 1 lets that many of its fires run on an item concurrently, overlapping other runs.
	Parallel int `json:"parallel,omitzero"`

	// UpstreamRev is set by a downstream backfill. The request was stored after every result up to that revision.
	UpstreamRev int64 `json:"upstream_rev,omitzero"`

	// Trace is the caller's span, which is the parent of the runs' spans.
	Trace TraceContext `json:"trace,omitzero"`
}

// TraceContext holds the values of the W3C headers traceparent and tracestate.
type TraceContext struct {
	Parent string `json:"parent"`
	State  string `json:"state,omitzero"`
}

// Covers reports whether the request is for item.
func (r *Request) Covers(item int) bool { return len(r.Items) == 0 || r.Items.Has(item) }

// GetCutoff returns the time up to which a stop ends fires on an instance that first saw it at
// observedAt. The bounds keep an instance that joins later from stopping later fires.
func (r *Request) GetCutoff(observedAt Time) Time {
	return min(max(observedAt, r.MinCutoff), r.MaxCutoff)
}

// Total returns how many items the request is for.
func (r *Request) Total() int {
	if len(r.Items) > 0 {
		return len(r.Items)
	}
	return r.Count
}

// Part is one item's progress in a request.
type Part struct {
	Format
	RequestRev  int64       `json:"request_rev"`
	Done        bool        `json:"done,omitzero"`
	Cursor      Time        `json:"cursor,omitzero"` // the newest fire that has ended
	StateCounts StateCounts `json:"tally,omitempty"`
	Message     string      `json:"message,omitzero"` // of the first run that did not succeed
	Output      Bytes       `json:"output,omitempty"`
}

// Outcome is how a request ended. It replaces the request, and reserves its id.
type Outcome struct {
	Format
	Request     Request       `json:"request"`
	Ended       Time          `json:"ended"`
	State       State         `json:"state"`
	StateCounts StateCounts   `json:"tally,omitempty"`
	Message     string        `json:"message,omitzero"`
	Outputs     map[int]Bytes `json:"outputs,omitempty"`
}

// BuildOutcome aggregates the parts of request, which are keyed by item.
func BuildOutcome(request *Request, parts map[int]*Part, now Time) *Outcome {
	out := &Outcome{Request: *request, Ended: now, StateCounts: StateCounts{}, Outputs: map[int]Bytes{}}
	size := 0
	for _, part := range parts {
		for state, n := range part.StateCounts {
			out.StateCounts[state] += n
		}
		size += len(part.Output)
	}
	out.State = out.StateCounts.State()
	for _, item := range slices.Sorted(maps.Keys(parts)) {
		part := parts[item]
		if out.Message == "" && part.Message != "" && part.StateCounts[out.State] > 0 {
			out.Message = fmt.Sprintf("item %d: %s", item, part.Message)
		}
		if len(part.Output) > 0 {
			out.Outputs[item] = part.Output
		}
	}
	if size > MaxOutputs {
		out.State, out.Outputs = Failed, nil
		out.Message = fmt.Sprintf("the items' outputs have %d bytes together, and the limit is %d", size, MaxOutputs)
	}
	return out
}

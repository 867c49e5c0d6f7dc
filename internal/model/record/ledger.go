package record

import (
	"iter"
	"slices"
	"strings"
	"time"
)

// State is the state of a run or a fire.
type State string

// The first four states are those of open runs; the ledger holds only the others.
const (
	Pending     State = "pending"
	Waiting     State = "waiting"
	Running     State = "running"
	Unknown     State = "unknown" // stored as running while etcd rejects writes
	Succeeded   State = "succeeded"
	Failed      State = "failed"
	TimedOut    State = "timed_out"
	Stopped     State = "stopped"
	Interrupted State = "interrupted"
	Skipped     State = "skipped"
)

// Final reports whether s is a terminal state.
func (s State) Final() bool { return s != Pending && s != Waiting && s != Running && s != Unknown }

// Reasons that qualify a state.
const (
	ReasonMisfire   = "misfire"
	ReasonPaused    = "paused"
	ReasonDisabled  = "disabled"
	ReasonQueueFull = "queue_full"
	ReasonHandler   = "handler" // the handler skipped its own run
	ReasonCrashLoop = "crash_loop"
	ReasonCutOff    = "cut_off" // an at-most-once run lost its holder
	ReasonPartial   = "partial" // the success of a request with Request.Partial

	ReasonOverlap      = "overlap"       // the next fire became due, under OverlapCancel
	ReasonMemberAbsent = "member_absent" // the instance that a broadcast item belongs to has left or crashed

	// A continuous run is stopped for one of these, ReasonPaused, ReasonDisabled or ReasonCountChange.
	ReasonMoved      = "moved"
	ReasonDrained    = "drained"
	ReasonJobChanged = "job_changed"
)

// StateCounts counts runs by state.
type StateCounts map[State]int64

// State returns the worst state among the counted runs. It is Succeeded only if all of them succeeded.
func (t StateCounts) State() State {
	for _, state := range []State{Unknown, Running, Waiting, Pending, Failed, TimedOut, Interrupted, Stopped, Skipped} {
		if t[state] > 0 {
			return state
		}
	}
	return Succeeded
}

// RunStatus is how a run ended, or why a span of fires was skipped. Items with equal statuses share a ledger entry.
type RunStatus struct {
	Fire    Time  `json:"fire"`
	Through Time  `json:"through,omitzero"` // the last fire of a span that starts at Fire
	Fires   int64 `json:"fires,omitzero"`   // how many fires that span has; zero if unknown

	Request string `json:"request,omitzero"` // empty for a scheduled fire
	Kind    Kind   `json:"kind,omitzero"`
	Of      string `json:"of,omitzero"`     // for a rerun: the original request of the fire
	Total   int    `json:"total,omitzero"`  // how many items the request covers, if not all; see IsSingleItemFire
	Member  string `json:"member,omitzero"` // for a broadcast job: the instance that the item belongs to

	State     State  `json:"state"`
	Reason    string `json:"reason,omitzero"`
	Message   string `json:"message,omitzero"`
	Attempts  int    `json:"attempts,omitzero"`
	Recovered bool   `json:"recovered,omitzero"`
	CutOff    bool   `json:"cut_off,omitzero"` // an attempt ended by a failover, not by a yield
	// OutOfOrder is set if an older scheduled run of the item was still open, under OverlapAllow.
	OutOfOrder bool `json:"out_of_order,omitzero"`
	// FormerJob is as in Run. Decode sets it for the results of a moved page.
	FormerJob string `json:"former_job,omitzero"`
}

// IsSingleItemFire reports whether the status is of a continuous or fixed-delay run. Such a run is a complete fire,
// and another item's run with the same Fire is a different one.
func (v RunStatus) IsSingleItemFire() bool { return v.Request == "" && v.Total == 1 }

// Covers reports whether the status includes the fire at t.
func (v RunStatus) Covers(t Time) bool { return v.Fire <= t && t <= max(v.Fire, v.Through) }

// Result is one item's RunStatus, with its times.
type Result struct {
	RunStatus
	Item    int
	Started Time // of the first attempt; zero if none is known to have started
	Ended   Time
}

// Page is one key of the ledger: results of one job that one holder committed together.
type Page struct {
	Format
	Instance string `json:"instance"`
	Epoch    int64  `json:"epoch"`
	Count    int    `json:"count"`
	// Buffered is set only on a page that is being written. Decode prepends its results to Entries.
	Buffered []BufferedResults `json:"gathered,omitempty"`
	Entries  []Entry           `json:"entries,omitempty"`

	// Moved is set if a rename has moved the page. Decode leaves only its Job.
	Moved *MovedPage `json:"moved,omitzero"`
	// RenamedFrom is set on the page that ends a rename, which has no results.
	RenamedFrom string `json:"renamed_from,omitzero"`
}

func (p *Page) expandBuffered() {
	all, others := p.Buffered, p.Entries
	if len(all) == 0 {
		return
	}
	p.Buffered, p.Entries = nil, make([]Entry, 0, len(all[0].Results)+len(others))
	for _, buffered := range all {
		for _, compacted := range buffered.Results {
			p.Add(compacted.Result(buffered.Item))
		}
	}
	p.Entries = append(p.Entries, others...)
}

// Entry is a RunStatus and the items that have it.
type Entry struct {
	RunStatus
	Items []int `json:"items"`
	// Ended and Elapsed are parallel to Items: the milliseconds from Fire to the end, and from the start to the end,
	// or -1 for a run that did not start.
	Ended   []int64 `json:"ended_ms"`
	Elapsed []int64 `json:"took_ms"`
}

// Add appends r to the page. It reuses the spare capacity of Entries, including their slices.
func (p *Page) Add(r Result) {
	const lookBack = 8 // results are ordered by fire, so a match is near the end
	var entry *Entry
	for i := len(p.Entries) - 1; i >= max(0, len(p.Entries)-lookBack) && entry == nil; i-- {
		if p.Entries[i].RunStatus == r.RunStatus {
			entry = &p.Entries[i]
		}
	}
	if entry == nil {
		p.Entries = slices.Grow(p.Entries, 1)[:len(p.Entries)+1]
		entry = &p.Entries[len(p.Entries)-1]
		*entry = Entry{r.RunStatus, entry.Items[:0], entry.Ended[:0], entry.Elapsed[:0]}
	}
	elapsed := int64(-1)
	if r.Started != 0 {
		elapsed = max(0, int64(r.Ended-r.Started))
	}
	entry.Items = append(entry.Items, r.Item)
	entry.Ended = append(entry.Ended, int64(r.Ended-r.Fire))
	entry.Elapsed = append(entry.Elapsed, elapsed)
}

// Results returns each item's result on the page.
func (p *Page) Results() iter.Seq[Result] {
	return func(yield func(Result) bool) {
		for _, entry := range p.Entries {
			for i := range min(len(entry.Items), len(entry.Ended), len(entry.Elapsed)) {
				r := Result{RunStatus: entry.RunStatus, Item: entry.Items[i], Ended: entry.Fire + Time(entry.Ended[i])}
				if entry.Elapsed[i] >= 0 {
					r.Started = r.Ended.Add(-time.Duration(entry.Elapsed[i]) * time.Millisecond)
				}
				if !yield(r) {
					return
				}
			}
		}
	}
}

// AnnotationUpstream lists, separated by commas, the jobs whose success this job waits for. The leader keeps their
// Successes.
const AnnotationUpstream = "shardjob/upstream"

// Upstream returns the jobs in AnnotationUpstream.
func (s *Settings) Upstream() []string {
	return strings.FieldsFunc(s.Annotations[AnnotationUpstream], func(c rune) bool { return c == ',' })
}

// Successes summarizes a job's succeeded fires in all pages up to Rev. The leader writes it before it trims the
// ledger of a job in any AnnotationUpstream.
type Successes struct {
	Format
	Rev int64 `json:"rev"`
	// Scheduled is ranges of the schedule in which every fire has succeeded, and Extra the succeeded fires outside
	// the schedule. Both are sorted.
	Scheduled  []FireRange  `json:"scheduled,omitempty"`
	Extra      []FireRange  `json:"extra,omitempty"`
	Unfinished []Unfinished `json:"unfinished,omitempty"`
}

// FireRange is a first and a last fire, in Unix milliseconds.
type FireRange [2]int64

// Unfinished is fires for which exactly Items, of Count items, have succeeded so far.
type Unfinished struct {
	Count int     `json:"count"`
	Items Items   `json:"items,omitempty"`
	Fires []int64 `json:"fires"`
}

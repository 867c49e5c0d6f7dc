// Package fanoutstore has the records of fan-outs, their keys, and their retention. Package fanout writes the
// records, and package admin reads them.
//
// Each fire has one [State]. Every write to a fire's data also replaces its State by compare-and-swap, so the State
// and the pages are always consistent. Each task of a stored plan is in exactly one location: at or after State.Next,
// in a [Claim], in a queue page, in a failure page, or among the completed tasks.
package fanoutstore

import (
	"cmp"
	"encoding/json/jsontext"
	"fmt"
	"slices"

	"github.com/shardjob/shardjob/internal/model/record"
)

// ID identifies the fan-out of one fire of a job.
type ID struct {
	Fire record.Time `json:"fire"`
	// Request is the fire's first request, which its reruns name. It is empty for a scheduled fire.
	Request string `json:"request,omitzero"`
}

// Phase is how far a fan-out has come.
type Phase string

// The phases. A rerun or a retry of an item leaves Failed and Skipped.
const (
	Planning   Phase = "planning"
	Processing Phase = "processing"
	Reducing   Phase = "reducing"
	Succeeded  Phase = "succeeded"
	Failed     Phase = "failed"
	Skipped    Phase = "skipped"
)

// IsFinal reports whether the fan-out has a result.
func (p Phase) IsFinal() bool { return p == Succeeded || p == Failed || p == Skipped }

// Round is the attempts of a fire's items that have the same request and number. Each round retries the failed tasks
// once, however many items it has.
type Round struct {
	Request    string `json:"request,omitzero"`
	RequestRev int64  `json:"request_rev,omitzero"` // zero for a scheduled fire
	Attempt    int    `json:"attempt"`
}

// IsAfter reports whether r is a later round than other.
func (r Round) IsAfter(other Round) bool {
	return cmp.Or(cmp.Compare(r.RequestRev, other.RequestRev), cmp.Compare(r.Attempt, other.Attempt)) > 0
}

// State is the progress of one fan-out. Its size depends on the number of items, and not on the number of tasks.
type State struct {
	record.Format
	ID
	// Start is the round that created the state, and Round the newest one.
	Start Round `json:"start"`
	Round Round `json:"round"`
	// FormerJob is the job's name when the request of Round started, if it was renamed since. Its tasks' ids keep it.
	FormerJob string `json:"former_job,omitzero"`
	// RequestCreated is the creation time of ID.Request. It distinguishes requests that reuse an id.
	RequestCreated record.Time `json:"request_created,omitzero"`
	Started        record.Time `json:"started"`
	Updated        record.Time `json:"updated"`

	Phase Phase `json:"phase"`
	// Error is the result in the phases Failed and Skipped. Before that it stops new claims.
	Error *Error `json:"error,omitzero"`
	// Step has the attempts of Plan or Reduce, whichever is next.
	Step   Attempts `json:"step,omitzero"`
	Claims []Claim  `json:"claims,omitempty"`

	// IsPlanned is set once all pages of the plan are stored. HasReduce is set if results are stored.
	IsPlanned bool `json:"planned,omitzero"`
	HasReduce bool `json:"has_reduce,omitzero"`
	Total     int  `json:"total,omitzero"`
	// Next is the index of the first task that was never claimed.
	Next           int `json:"next,omitzero"`
	SucceededCount int `json:"succeeded,omitzero"`
	SkippedCount   int `json:"skipped,omitzero"`

	// QueuedCount is the number of tasks in queue pages, and NextDue the due time of the first page.
	QueuedCount int         `json:"queued,omitzero"`
	NextDue     record.Time `json:"next_due,omitzero"`
	// FailedCount is the number of tasks in failure pages, and Failures summarizes those of this round.
	FailedCount int            `json:"failed,omitzero"`
	Failures    FailureSummary `json:"failures,omitzero"`
	// The failure pages with a number below RequeueBefore have yet to move to the queue. Permanent failures move only
	// if RequeueAll is set.
	RequeueBefore int64 `json:"requeue_before,omitzero"`
	RequeueAll    bool  `json:"requeue_all,omitzero"`
	// NextPage is the number of the next result, queue or failure page.
	NextPage int64 `json:"next_page,omitzero"`

	// DataBytes estimates the size of all pages. ResultBytes is the size of the results alone.
	DataBytes   int64 `json:"data_bytes,omitzero"`
	ResultBytes int64 `json:"result_bytes,omitzero"`
	// Deadline and DeadlineBytes copy the data's record.Expiration. Deadline is zero if there is no data.
	Deadline      record.Time `json:"deadline,omitzero"`
	DeadlineBytes int64       `json:"deadline_bytes,omitzero"`

	// Output is the output of Reduce, and OutputItem the item that returns it.
	Output     record.Bytes `json:"output,omitzero"`
	OutputItem int          `json:"output_item,omitzero"`
}

// Clone returns a copy of s in which any field can be assigned, and any claim replaced or removed.
func (s *State) Clone() *State {
	clone := *s
	clone.Claims = slices.Clone(s.Claims)
	return &clone
}

// FindClaim returns the claim of the session with lease, or nil.
func (s *State) FindClaim(lease int64) *Claim {
	if i := slices.IndexFunc(s.Claims, func(claim Claim) bool { return claim.Lease == lease }); i >= 0 {
		return &s.Claims[i]
	}
	return nil
}

// Error is what each item of a fan-out returns.
type Error struct {
	Message    string          `json:"message"`
	Permanent  bool            `json:"permanent,omitzero"`
	TimedOut   bool            `json:"timed_out,omitzero"`
	RetryAfter record.Duration `json:"retry_after,omitzero"`
}

// FailureSummary describes a round's failed tasks.
type FailureSummary struct {
	Count int `json:"count"`
	// Index and Message are those of the first task that failed.
	Index   int    `json:"index"`
	Message string `json:"message"`
	// HasRetryable is set if the failure of any task is not permanent.
	HasRetryable bool `json:"retryable,omitzero"`
	// CrashedCount is the number of tasks that reached the crash limit.
	CrashedCount int `json:"crashed,omitzero"`
}

// Claim is the tasks that one instance may run. They are claimed again once its lease has ended.
type Claim struct {
	Instance string `json:"instance"`
	Lease    int64  `json:"lease"`
	// BaseRev is the revision of the state that the claim's last commit replaced. It tells the writer whether a commit
	// with an unknown outcome has applied.
	BaseRev int64  `json:"base_rev"`
	Spans   []Span `json:"spans"`
}

// StepIndex is the index under which Plan and Reduce are claimed.
const StepIndex = -1

// Attempts is the history of a task that has not completed.
type Attempts struct {
	FailureCount int  `json:"failures,omitzero"`
	CrashCount   int  `json:"crashes,omitzero"`
	Recovered    bool `json:"recovered,omitzero"`
}

// Span is consecutive tasks with the same history.
type Span struct {
	First int `json:"first"`
	Count int `json:"count"`
	Attempts
	// Permanent and Message are set only in a failure page. Only a fire's first failures have a message.
	Permanent bool   `json:"permanent,omitzero"`
	Message   string `json:"message,omitzero"`
}

// AppendSpan appends span to spans, or extends the last one with it.
func AppendSpan(spans []Span, span Span) []Span {
	if len(spans) > 0 {
		last := &spans[len(spans)-1]
		if last.First+last.Count == span.First && last.Attempts == span.Attempts && last.Permanent == span.Permanent && last.Message == span.Message {
			last.Count += span.Count
			return spans
		}
	}
	return append(spans, span)
}

// CountTasks returns the number of tasks in spans, without Plan and Reduce.
func CountTasks(spans []Span) (count int) {
	for _, span := range spans {
		if span.First != StepIndex {
			count += span.Count
		}
	}
	return count
}

// PlanPage is consecutive tasks of a plan.
type PlanPage struct {
	record.Format
	First int              `json:"first"`
	Tasks []jsontext.Value `json:"tasks"`
}

// ResultPage has the result of each task in Indexes.
type ResultPage struct {
	record.Format
	Indexes []int            `json:"indexes"`
	Results []jsontext.Value `json:"results"`
}

// SpanPage is a page of the queue, whose tasks can be claimed from Due, or a page of failed tasks.
type SpanPage struct {
	record.Format
	Key   string      `json:"-"`
	Rev   int64       `json:"-"` // of its key's last write
	Due   record.Time `json:"due,omitzero"`
	Spans []Span      `json:"spans"`
}

// TrimWatermark describes the states that were trimmed, so that a late item does not run their fires again.
type TrimWatermark struct {
	record.Format
	// ScheduledThrough is the newest scheduled fire.
	ScheduledThrough record.Time `json:"scheduled_through,omitzero"`
	// CreatedThrough is the newest State.RequestCreated.
	CreatedThrough record.Time `json:"created_through,omitzero"`
	// OpenRequests has the newest fire of each open request, by the request's revision.
	OpenRequests map[int64]record.Time `json:"open_requests,omitempty"`
}

// formatName returns the part of the keys that identifies id. The names sort by fire.
func (id ID) formatName() string { return fmt.Sprintf("%015d-%s", id.Fire, id.Request) }

package record

import (
	"fmt"
	"path"
	"slices"
	"time"
)

// Follower is the position of a ledger reader. It is stored at followers/<name> or, for the follower of one job, at
// execution/<job>/followers/<name>.
type Follower struct {
	Format
	// Rev is the revision up to which it has processed every page.
	Rev     int64 `json:"rev"`
	Updated Time  `json:"updated"`
	// Began is the revision at which it first started. Pages trimmed before that are not a gap.
	Began int64 `json:"began,omitzero"`

	// Read is the revision up to which a follower of fires has read. Of the pages between Rev and Read it needs only
	// the fires in Open or, if Unlisted is set, every fire that those pages do not complete.
	Read     int64       `json:"read,omitzero"`
	Open     []OpenFires `json:"open,omitempty"`
	Unlisted bool        `json:"unlisted,omitzero"`

	// Failures is the state of the follower for Modes.PauseAfterFailures at this position.
	Failures FailureCounts `json:"failures,omitzero"`
}

// IsExpired reports whether the position is too old for retention and deletion to wait for it.
func (f *Follower) IsExpired(now Time) bool { return f.Updated < now.Add(-7*24*time.Hour) }

// OpenFires is the fires of a job's schedule, or of one request, that a follower has not delivered.
type OpenFires struct {
	Job     string `json:"job"`
	Request string `json:"request,omitzero"`
	// Item is set for the single-item fires of one item.
	Item  *int   `json:"item,omitzero"`
	Since int64  `json:"since"` // the revision of their oldest page
	Spans []Span `json:"spans,omitempty"`
	// Passed is the newest scheduled fire that was delivered.
	Passed Time `json:"passed,omitzero"`
	// FormerJobs is the earlier names of Job under which some of their pages were written.
	FormerJobs []string `json:"former_jobs,omitempty"`
}

// Trimmed identifies the newest deleted page of a job. A follower whose position is below Rev has a gap.
type Trimmed struct {
	Format
	Rev     int64 `json:"rev"`
	Through Time  `json:"through"` // when that page was written
}

// Note is a follower's own state for one subject.
type Note[T any] struct {
	Format
	Value T `json:"value"`
}

// FollowerVariants lists the definitions that are in use under one follower name. Each has its own
// position and notes. It is stored at following/<name>/variants.
type FollowerVariants struct {
	Format
	Variants []FollowerVariant `json:"variants"`
}

// FollowerVariant is one definition of a follower.
type FollowerVariant struct {
	// Name keys its position: the follower's name, alone or with "@" and a suffix.
	Name string `json:"name"`
	// Definition is nil for a position whose writer declared none.
	Definition *FollowerDefinition `json:"definition,omitzero"`
	// Source names the variant from which its first position and notes are copied.
	Source string `json:"source,omitzero"`
	// ReplacesUntil is set if it is an edit of Source, which is deleted if its processes stop before then.
	ReplacesUntil Time `json:"replaces_until,omitzero"`
}

// FollowerDefinition is what must be equal for two processes to share a position.
type FollowerDefinition struct {
	Jobs        []string `json:"jobs,omitempty"`  // sorted patterns; empty matches all jobs
	Kinds       []string `json:"kinds,omitempty"` // sorted
	Destination string   `json:"destination,omitzero"`
}

// Equal reports whether two definitions are the same. A nil other equals none.
func (d *FollowerDefinition) Equal(other *FollowerDefinition) bool {
	return other != nil && d.Destination == other.Destination && slices.Equal(d.Jobs, other.Jobs) && slices.Equal(d.Kinds, other.Kinds)
}

// Covers reports whether a pattern in Jobs matches job.
func (d *FollowerDefinition) Covers(job string) bool {
	return len(d.Jobs) == 0 || slices.ContainsFunc(d.Jobs, func(pattern string) bool {
		matches, _ := path.Match(pattern, job) // an invalid pattern matches nothing
		return matches
	})
}

// IsEditOf reports whether d counts as a new version of old: it has the same Jobs, or the same Destination and
// overlapping Jobs.
func (d *FollowerDefinition) IsEditOf(old *FollowerDefinition) bool {
	overlaps := slices.ContainsFunc(d.Jobs, old.Covers) || slices.ContainsFunc(old.Jobs, d.Covers)
	return slices.Equal(d.Jobs, old.Jobs) || overlaps && d.Destination == old.Destination
}

// FailureCounts is a job's consecutive failures, for Modes.PauseAfterFailures.
type FailureCounts struct {
	// Fires counts the fires that items share, and Items the single-item fires of each item.
	Fires int         `json:"fires,omitzero"`
	Items map[int]int `json:"items,omitempty"`
	// Epoch is the count to which Items belongs, and Last is when the newest failure ended.
	Epoch int64 `json:"epoch,omitzero"`
	Last  Time  `json:"last,omitzero"`
}

// PauseReason explains a pause that Modes.PauseAfterFailures caused. It is stored at execution/<job>/pause-reason, in
// the transaction that puts config/<job>/paused, and applies only while both keys have the same revision.
type PauseReason struct {
	Format
	Time     Time `json:"time"`
	Failures int  `json:"failures"`
	// Fire, Request, State and Message describe the last failed fire.
	Fire    Time   `json:"fire"`
	Request string `json:"request,omitzero"`
	State   State  `json:"state"`
	Message string `json:"message,omitzero"`
}

// String returns the reason as one clause.
func (r *PauseReason) String() string {
	text := fmt.Sprintf("%d consecutive fires failed", r.Failures)
	if r.Failures == 1 {
		text = "a fire failed"
	}
	if r.Message != "" {
		text += "; the last error was: " + r.Message
	}
	return text
}

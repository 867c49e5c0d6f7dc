package depend

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/shardjob/shardjob/internal/dependency"
	"github.com/shardjob/shardjob/internal/model/record"
)

// A condition has at most maxParts parts, counting each And and Or.
const maxParts = 200

// Condition is what a run waits for: the success of one job, or several conditions together. Build
// it with [On], [And] and [Or], or decode it from JSON. Exactly one of Job, And and Or is set.
type Condition struct {
	// Job is the name of a job, of a workflow, or of a step as "<workflow>.<step>".
	Job string `json:"job,omitzero"`
	// Window is the range of fire times that count. Zero: [SameFire].
	Window Window `json:"window,omitzero"`
	// All asks for every fire in the window. Without it, one is enough.
	All bool `json:"all,omitzero"`

	// And is met when all its conditions are, and Or when one is.
	And []Condition `json:"and,omitempty"`
	Or  []Condition `json:"or,omitempty"`
}

// On is met when all items of a job have succeeded for the same fire time as the waiting run's.
func On(job string) Condition { return Condition{Job: job} }

// AnyIn changes a condition from [On] to be met by any one fire in a window.
func (c Condition) AnyIn(window Window) Condition {
	c.Window, c.All = window, false
	return c
}

// AllIn changes a condition from [On] to need every fire that the job's schedule has in a window.
// Where it has none, the condition needs one success, and no other fire there that has failed.
func (c Condition) AllIn(window Window) Condition {
	c.Window, c.All = window, true
	return c
}

// And is met when all of the conditions are.
func And(conditions ...Condition) Condition { return Condition{And: conditions} }

// Or is met when one of the conditions is.
func Or(conditions ...Condition) Condition { return Condition{Or: conditions} }

func (c Condition) getParts() []Condition {
	if len(c.And) > 0 {
		return c.And
	}
	return c.Or
}

// normalize validates c and returns a copy with canonical window names. It decrements remainingParts for each part.
func (c Condition) normalize(remainingParts *int) (n Condition, err error) {
	if *remainingParts--; *remainingParts < 0 {
		return n, fmt.Errorf("the condition has over %d parts, which is the limit", maxParts)
	}
	switch kinds := min(len(c.Job), 1) + min(len(c.And), 1) + min(len(c.Or), 1); {
	case kinds == 0:
		return n, errors.New("a condition is empty; it needs a job, or conditions to combine")
	case kinds > 1:
		return n, errors.New(`a condition may have only one of "job", "and" and "or"`)
	case c.Job == "" && (c.Window != "" || c.All):
		return n, errors.New(`a window belongs to one job, not to an "and" or an "or"`)
	case c.Job != "":
		if err := record.CheckName(c.Job); err != nil {
			return n, fmt.Errorf("the name %q %w", record.TruncateText(c.Job, 50), err)
		}
		c.Window, err = ParseWindow(string(c.Window))
		return c, err
	}
	n = Condition{And: slices.Clone(c.And), Or: slices.Clone(c.Or)}
	for i, part := range n.getParts() {
		if n.getParts()[i], err = part.normalize(remainingParts); err != nil {
			break
		}
	}
	return n, err
}

// listLeaves returns the single-job conditions in c.
func (c Condition) listLeaves() (leaves []Condition) {
	if c.Job != "" {
		return []Condition{c}
	}
	for _, part := range c.getParts() {
		leaves = append(leaves, part.listLeaves()...)
	}
	return leaves
}

// ListJobs returns the distinct job names in c, sorted.
func (c Condition) ListJobs() (names []string) {
	for _, leaf := range c.listLeaves() {
		names = append(names, leaf.Job)
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// getUnmet returns the part of c that is not met, given isMet for its single-job conditions, and whether there is
// one.
func (c Condition) getUnmet(isMet func(Condition) bool) (rest Condition, unmet bool) {
	if c.Job != "" {
		return c, !isMet(c)
	}
	var unmetParts []Condition
	for _, part := range c.getParts() {
		if part, unmet := part.getUnmet(isMet); unmet {
			unmetParts = append(unmetParts, part)
		} else if len(c.Or) > 0 {
			return Condition{}, false
		}
	}
	switch {
	case len(unmetParts) == 1:
		return unmetParts[0], true
	case len(c.Or) > 0:
		return Or(unmetParts...), true
	}
	return And(unmetParts...), len(unmetParts) > 0
}

// String returns a readable form of the condition.
func (c Condition) String() string {
	return c.formatTree(func(c Condition) string {
		if w, _ := ParseWindow(string(c.Window)); w == SameFire {
			return c.Job
		}
		return fmt.Sprintf("%s of %s (%s)", c.getQuantifier(), c.Job, c.Window)
	})
}

// describe formats a single-job condition with its window's bounds for fire.
func (c Condition) describe(fire time.Time) string {
	if c.Window == SameFire {
		return c.Job + " at " + formatTime(fire)
	}
	first, last := c.Window.getBounds(fire)
	if length := c.Window.parse().Length; length > 0 {
		return fmt.Sprintf("%s of %s after %s up to %s", c.getQuantifier(), c.Job, formatTime(fire.Add(-length)), formatTime(fire))
	}
	return fmt.Sprintf("%s of %s from %s to before %s", c.getQuantifier(), c.Job, formatTime(first.Time().In(fire.Location())), formatTime((last + 1).Time().In(fire.Location())))
}

func formatTime(t time.Time) string { return t.Format(time.RFC3339Nano) }

func (c Condition) getQuantifier() string {
	if c.All {
		return "all fires"
	}
	return "a fire"
}

func (c Condition) formatTree(formatLeaf func(Condition) string) string {
	if c.Job != "" {
		return formatLeaf(c)
	}
	var texts []string
	for _, part := range c.getParts() {
		if text := part.formatTree(formatLeaf); part.Job != "" {
			texts = append(texts, text)
		} else {
			texts = append(texts, "("+text+")")
		}
	}
	if len(c.And) > 0 {
		return strings.Join(texts, " and ")
	}
	return strings.Join(texts, " or ")
}

// Window is a span of scheduled time, relative to the waiting run's [shardjob.Shard.FireTime] and
// in the waiting job's time zone. It is never relative to the clock, so a late run, a rerun and a
// backfill all ask about their own date. The zero value is [SameFire].
type Window string

// The fixed windows. [Last] makes the others.
const (
	SameFire  Window = "same fire" // the fire time itself
	ThisHour  Window = "this hour" // its whole hour on the clock, also the part after it
	Today     Window = "today"     // its whole day, also the part after it
	Yesterday Window = "yesterday"
	LastWeek  Window = "last week" // Monday to Sunday of the week before
	LastMonth Window = "last month"
)

// Last returns the window of length d that ends with the fire time. It leaves out its first
// instant, so the last hour has one fire of an hourly job.
func Last(d time.Duration) Window { return Window("last " + d.String()) }

// ParseWindow parses a window in any accepted spelling: "today", "Last_Week", "last 30 minutes", "last 90m".
func ParseWindow(text string) (Window, error) {
	parsed, err := dependency.ParseWindow(text)
	return Window(parsed.Name), err
}

// parse returns the parsed form of a valid window.
func (w Window) parse() dependency.Window {
	parsed, _ := dependency.ParseWindow(string(w))
	return parsed
}

// isPast reports whether a valid window ends before the fire time.
func (w Window) isPast() bool { return w.parse().IsPast() }

// getBounds returns a valid window's first and last millisecond. fire is in the job's zone.
func (w Window) getBounds(fire time.Time) (first, last record.Time) { return w.parse().GetBounds(fire) }

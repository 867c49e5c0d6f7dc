package console

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/model/fires"
	"github.com/shardjob/shardjob/internal/model/record"
)

// maxNoteLinks bounds the runs that a note links to, and the requests that have a note.
const maxNoteLinks = 10

// fireNote is a sentence about a fire.
type fireNote struct {
	State admin.State `json:"state"`
	Text  string      `json:"text"`
	// Runs is some of the runs that Text is about.
	Runs []runReference `json:"runs,omitempty"`
	// Request is set if Text is about the runs of another request.
	Request string `json:"request,omitzero"`
}

var reasonSentences = map[string]string{
	record.ReasonMisfire:      "It was too late to start, and the job's misfire policy skipped it.",
	record.ReasonPaused:       "The job was paused.",
	record.ReasonDisabled:     "An operator had disabled the item.",
	record.ReasonQueueFull:    "The instance's queue of runs was full.",
	record.ReasonHandler:      "The handler skipped it.",
	record.ReasonCrashLoop:    "Its holders crashed too often while they ran it.",
	record.ReasonCutOff:       "Its holder was lost, and the job runs at most once.",
	record.ReasonPartial:      "It ran only some steps, so it satisfies no dependency.",
	record.ReasonOverlap:      "The next fire became due and replaced it.",
	record.ReasonMemberAbsent: "The instance that it belongs to had left.",
	record.ReasonMoved:        "The item moved to another instance.",
	record.ReasonDrained:      "Its instance was draining.",
	record.ReasonJobChanged:   "The job's settings changed.",
	record.ReasonCountChange:  "The job's shard count changed.",
}

// DescribeReason returns a sentence for a run's or a fire's Reason, or "".
func (*page) DescribeReason(reason string) string { return cmp.Or(reasonSentences[reason], reason) }

// FormatMessage returns the message of a run in state. Its times are in the page's zone if Shardjob wrote it.
func (p *page) FormatMessage(state admin.State, message string) string {
	if state == admin.Waiting || isDependencyTimeout(state, message) {
		return p.ConvertTimes(message)
	}
	return message
}

// isDependencyTimeout is also true for a workflow that has failed because a step's wait timed out.
func isDependencyTimeout(state admin.State, message string) bool {
	return (state == admin.TimedOut || state == admin.Failed) && strings.Contains(message, " of waiting for the success of ")
}

// formatItems returns "item 3" or "items 3, 6". It sorts items.
func formatItems(items []int) string {
	slices.Sort(items)
	if items = slices.Compact(items); len(items) == 1 {
		return fmt.Sprint("item ", items[0])
	}
	return "items " + strings.ReplaceAll(record.TruncateText(record.Items(items).String(), 80), ",", ", ")
}

func (f *fireState) listNotes(rows []runRow) (notes []fireNote) {
	if len(rows) == 0 {
		return []fireNote{{State: admin.Pending, Text: "The request is stored, and no run of it has started."}}
	}
	skipped, replacements := map[string][]int{}, map[admin.State][]runReference{}
	isListed := map[string]bool{}
	for _, row := range rows {
		if r := row.ReplacedBy; r != nil && !isListed[r.ID] {
			replacements[r.State], isListed[r.ID] = append(replacements[r.State], *r), true
		} else if r == nil && row.State == admin.Skipped {
			skipped[row.Reason] = append(skipped[row.Reason], row.Item)
		}
	}
	for _, reason := range slices.Sorted(maps.Keys(skipped)) {
		notes = append(notes, fireNote{State: admin.Skipped, Text: fmt.Sprintf("Skipped on %s. %s", formatItems(skipped[reason]), f.page.DescribeReason(reason))})
	}
	for _, state := range statesBySeverity {
		if runs := replacements[state]; len(runs) > 0 {
			items := make([]int, len(runs))
			for i, run := range runs {
				items[i] = run.Item
			}
			notes = append(notes, fireNote{State: state, Text: fmt.Sprintf("A rerun of %s %s.", formatItems(items), describeRerunState(state)), Runs: runs[:min(len(runs), maxNoteLinks)]})
		}
	}
	return slices.Concat(notes, f.listRepeatNotes(), f.listSpanRequestNotes())
}

// describeRerunState completes "a rerun …".
func describeRerunState(state admin.State) string {
	switch {
	case !state.Final():
		return "is in progress"
	case state == admin.Stopped, state == admin.Skipped:
		return "was " + string(state)
	}
	return cmp.Or(pastTense[state], string(state))
}

// listRepeatNotes describes the backfills of the fire's spans, and a rerun that is no longer possible.
func (f *fireState) listRepeatNotes() (notes []fireNote) {
	for _, fire := range f.Fires {
		if fire.Through != 0 {
			if completed := f.listCompletedTimes(fire); len(completed) > 0 {
				notes = append(notes, fireNote{State: admin.Succeeded, Text: fmt.Sprintf("%d of %d skipped fires have run and succeeded since.", len(completed), max(fire.Fires, int64(len(completed))))})
			}
		} else if items := f.listRerunItems(fire); len(items) > 0 && !f.FireTime.IsZero() {
			if obstacle := f.findRerunObstacle(fire, items); obstacle != "" {
				notes = append(notes, fireNote{State: admin.Unknown, Text: "It cannot be rerun, because " + obstacle + "."})
			}
		}
	}
	return notes
}

// listSpanRequestNotes has a note for each request, such as a backfill, that has run fires of a span of skips.
func (f *fireState) listSpanRequestNotes() (notes []fireNote) {
	var requests []string
	tallies, fireCounts := map[string]record.StateCounts{}, map[string]int{}
	for _, other := range f.Others {
		isInSpan := slices.ContainsFunc(f.Fires, func(span *fires.Fire) bool { return span.Fire <= other.Fire && other.Fire <= span.Through })
		if !isInSpan || other.Request == "" || other.Through != 0 {
			continue
		}
		if tallies[other.Request] == nil {
			requests, tallies[other.Request] = append(requests, other.Request), record.StateCounts{}
		}
		tallies[other.Request][other.Summary().State]++
		fireCounts[other.Request]++
	}
	for _, request := range requests[:min(len(requests), maxNoteLinks)] {
		tally := tallies[request]
		var counts []string
		for _, state := range slices.Sorted(maps.Keys(tally)) {
			counts = append(counts, fmt.Sprint(tally[state], " ", formatEnum(state)))
		}
		text := fmt.Sprintf("The request %s has %d of these fires: %s.", request, fireCounts[request], strings.Join(counts, ", "))
		notes = append(notes, fireNote{State: tally.State(), Text: text, Request: request})
	}
	return notes
}

package console

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/workflowstore"
)

const maxDrawnSteps, stepsPerPage = 150, 100

// hasOwnFailure reports whether step has ended without success, and not because of another step.
func hasOwnFailure(step admin.StepRun) bool {
	isUnsuccessful := isFailure(step.State) || step.State == admin.Stopped
	return isUnsuccessful && step.Cause == "" && (step.State != admin.Interrupted || step.Request != "")
}

// findFocusStep returns the step that failed first, or else one that is running or waiting, or nil.
func findFocusStep(steps []admin.StepRun) (focus *admin.StepRun) {
	for i, step := range steps {
		if hasOwnFailure(step) && (focus == nil || step.Ended.Before(focus.Ended)) {
			focus = &steps[i]
		}
	}
	for _, state := range []admin.State{admin.Running, admin.Waiting} {
		if i := slices.IndexFunc(steps, func(step admin.StepRun) bool { return step.State == state }); focus == nil && i >= 0 {
			focus = &steps[i]
		}
	}
	return focus
}

// selectDrawnSteps returns the maxDrawnSteps that are nearest to the step named focus, in their order.
func selectDrawnSteps(steps []admin.StepRun, focus string) []admin.StepRun {
	if len(steps) <= maxDrawnSteps {
		return steps
	}
	neighbors := make(map[string][]string, len(steps))
	for _, step := range steps {
		if step.AfterAll {
			continue
		}
		neighbors[step.Name] = slices.Clip(step.After)
		for _, parent := range step.After {
			neighbors[parent] = append(neighbors[parent], step.Name)
		}
	}
	drawn := newNeighborhood(maxDrawnSteps)
	listNeighbors := func(name string) []string { return neighbors[name] }
	drawn.expand(cmp.Or(focus, steps[0].Name), listNeighbors)
	for _, step := range steps {
		drawn.expand(step.Name, listNeighbors)
	}
	return slices.DeleteFunc(slices.Clone(steps), func(step admin.StepRun) bool { return !drawn.contains[step.Name] })
}

// DrawSteps returns the graph of w. A step that follows the whole graph has no edge from the other steps.
func (p *page) DrawSteps(w *workflowPage) drawing {
	var nodes []node
	var edges []edge
	isUntaken := map[string]bool{}
	steps := selectDrawnSteps(w.Steps, w.focus)
	for _, step := range steps {
		isUntaken[step.Name] = step.Reason == workflowstore.ReasonConditionNotMet
		progress := p.getStepProgress(w, step)
		n := node{Name: step.Name, Subtitle: describeStep(step, progress), URL: p.StepLink(step), Class: getStepClass(step), IsFocus: step.Name == w.focus, IsLast: step.AfterAll}
		if progress.Total > 0 && step.State != admin.Succeeded {
			n.Progress = float64(progress.Completed) / float64(progress.Total)
		}
		if nodes = append(nodes, n); step.AfterAll {
			continue
		}
		for _, parent := range step.After {
			e := edge{From: parent, To: step.Name, Class: "when-" + step.When}
			if isUntaken[parent] || isUntaken[step.Name] {
				e.Class += " untaken"
			}
			edges = append(edges, e)
		}
	}
	d := layOutGraph("The steps; the timeline has the same", nodes, edges)
	d.OmittedNodes = len(w.Steps) - len(steps)
	return d
}

// getStepClass returns the CSS classes of a step. Only a step with its own failure has the class "failure-source".
func getStepClass(step admin.StepRun) string {
	if hasOwnFailure(step) && isFailure(step.State) {
		return string(step.State) + " failure-source"
	}
	return string(step.State)
}

// stepProgress counts a step's items, or the tasks of a step with ForEach. It is zero if they are not known, and for a
// single item.
type stepProgress struct {
	Completed, Failed, Total int
	Unit                     string
}

// getStepProgress reads only the cache and the fan-outs of w.
func (p *page) getStepProgress(w *workflowPage, step admin.StepRun) stepProgress {
	if i := slices.IndexFunc(w.FanOuts, func(f fanOut) bool { return f.Step == step.Name }); i >= 0 {
		f := w.FanOuts[i]
		return stepProgress{f.Succeeded + f.Skipped, f.Failed, f.Total, "tasks"}
	}
	j := p.snapshot.byName[step.Job]
	if j == nil || j.Count < 2 || step.Request == "" || step.ForEach != "" {
		return stepProgress{}
	}
	for _, fire := range j.Recent() {
		if fire.FireTime.Equal(w.Run.FireTime) {
			if progress, isMatch := countItems(fire, step); isMatch {
				return progress
			}
		}
	}
	return stepProgress{}
}

// countItems returns the progress of step in fire, and whether fire has the step's request. It ignores the successes
// of reruns that followed the step.
func countItems(fire recentFire, step admin.StepRun) (progress stepProgress, isMatch bool) {
	progress, isMatch = stepProgress{Total: fire.Count, Unit: "items"}, fire.Request == step.Request
	for _, r := range fire.Results {
		isOwn := r.Request == step.Request
		isLater := !isOwn && r.Request != fire.Request && step.State.Final() && r.Ended > record.At(step.Ended)
		switch isMatch = isMatch || isOwn; {
		case step.State == admin.Succeeded, !isLater && (r.State == admin.Succeeded || r.State == admin.Skipped):
			progress.Completed++
		case isOwn && isFailure(r.State):
			progress.Failed++
		}
	}
	return progress, isMatch
}

// describeStep returns the second line of a step's node.
func describeStep(step admin.StepRun, progress stepProgress) string {
	detail := ""
	switch {
	case progress.Total > 0:
		if detail = fmt.Sprintf("%d/%d %s", progress.Completed, progress.Total, progress.Unit); progress.Failed > 0 && !step.State.Final() {
			detail += fmt.Sprintf(", %d failed", progress.Failed)
		}
	case step.Reason == workflowstore.ReasonConditionNotMet:
		detail = "not taken"
	case step.State == admin.Interrupted && step.Request == "":
		detail = "not started"
	case step.When == workflowstore.WhenFailure && step.AfterAll:
		detail = "on any failure"
	case step.When == workflowstore.WhenFailure:
		detail = "on failure"
	case step.When == workflowstore.WhenAlways:
		detail = "always"
	case step.If != nil:
		detail = "conditional"
	case step.ForEach != "":
		detail = "for each"
	case step.Calls:
		detail = "workflow"
	}
	if step.State == "" || detail == "" {
		return cmp.Or(formatEnum(step.State), detail, "–")
	}
	return formatEnum(step.State) + " · " + detail
}

// chart is one page of a run's timeline.
type chart struct {
	From, To time.Time
	Rows     []chartRow
}

type chartRow struct {
	Step     admin.StepRun
	Class    string
	Progress stepProgress
	X, Width string // empty for a step that has not run in this run
	Elapsed  string
}

// BuildTimeline places the steps between the run's first start and its last end, or now.
func (p *page) BuildTimeline(w *workflowPage) (t chart) {
	now := p.AsOf()
	hasRun := func(step admin.StepRun) bool { return !step.Started.IsZero() && !step.Kept }
	for _, step := range w.Steps {
		if hasRun(step) {
			t.From = min(record.At(cmp.Or(t.From, step.Started)), record.At(step.Started)).Time()
			t.To = max(record.At(t.To), record.At(cmp.Or(step.Ended, now))).Time()
		}
	}
	totalDuration := float64(max(t.To.Sub(t.From), time.Millisecond))
	for _, step := range w.timelineSteps {
		row := chartRow{Step: step, Class: getStepClass(step), Progress: p.getStepProgress(w, step), Elapsed: formatElapsed(step.Started, cmp.Or(step.Ended, now))}
		if hasRun(step) {
			width := max(0.008, float64(cmp.Or(step.Ended, now).Sub(step.Started))/totalDuration)
			row.X, row.Width = formatPercent(min(float64(step.Started.Sub(t.From))/totalDuration, 1-width)), formatPercent(width)
		}
		t.Rows = append(t.Rows, row)
	}
	return t
}

// sortTimelineSteps keeps the graph's order, but if the steps span several pages, those that have failed or are open
// come first.
func sortTimelineSteps(steps []admin.StepRun) []admin.StepRun {
	if len(steps) <= stepsPerPage {
		return steps
	}
	var failed, open, others []admin.StepRun
	for _, step := range steps {
		switch {
		case hasOwnFailure(step):
			failed = append(failed, step)
		case step.State == admin.Running || step.State == admin.Waiting:
			open = append(open, step)
		default:
			others = append(others, step)
		}
	}
	return slices.Concat(failed, open, others)
}

// Parents describes what the row's step follows.
func (r chartRow) Parents() string {
	const maxListed = 8
	switch after := r.Step.After; {
	case r.Step.AfterAll:
		return "the rest of the graph"
	case len(after) > maxListed:
		return fmt.Sprintf("%s and %d more", strings.Join(after[:maxListed], ", "), len(after)-maxListed)
	default:
		return strings.Join(after, ", ")
	}
}

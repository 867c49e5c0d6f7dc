package console

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/human"
	"github.com/shardjob/shardjob/internal/model/record"
)

// problemKind classifies what is wrong with a job.
type problemKind string

const (
	problemBlocked  problemKind = "blocked"
	problemDamaged  problemKind = "damaged"
	problemOrphaned problemKind = "orphaned"
	problemStuck    problemKind = "stuck"
	problemOverdue  problemKind = "overdue"
	problemFailing  problemKind = "failing"
	problemDeadline problemKind = "deadline_missed"
	problemUnheld   problemKind = "unheld"
	problemRetrying problemKind = "retrying"
	problemRefused  problemKind = "refused_edit"
	problemConflict problemKind = "conflict"
)

// problemsBySeverity has the most severe first.
var problemsBySeverity = []problemKind{problemBlocked, problemDamaged, problemOrphaned, problemStuck, problemOverdue, problemFailing, problemDeadline, problemUnheld, problemRetrying, problemConflict, problemRefused, ""}

// job is a jobSnapshot with the values that the console derives from it.
type job struct {
	*jobSnapshot
	ProblemKind problemKind
	// Problem describes ProblemKind in one sentence.
	Problem      string
	timers       timerReading
	deadline     deadlineCheck
	running      bool
	waiting      bool
	held         map[string]int // items, by holder
	unheld       int
	severityRank int
	searchText   string
	// These cache lookups in the annotations, which the job list needs for every job.
	stepOf              string
	isWorkflow, isQueue bool
}

func newJob(g *jobSnapshot, timers timerReading) *job {
	j := &job{jobSnapshot: g, timers: timers, held: map[string]int{}}
	j.searchText = strings.ToLower(j.Name + "\n" + j.Settings.Description)
	j.stepOf, j.isWorkflow, j.isQueue = j.StepOf(), j.IsWorkflow(), j.IsQueue()
	found := map[problemKind]string{}
	for _, it := range j.Items {
		if it.Holder != "" {
			j.held[it.Holder]++
		} else if j.unheld++; !j.Paused && !it.Disabled && j.State != admin.JobChanging && j.State != admin.JobDeleting {
			found[problemUnheld] = j.Why
		}
		if it.Unreadable != "" {
			found[problemDamaged] = j.Why
		}
		if it.Stuck != "" {
			found[problemStuck] = fmt.Sprintf("The cancelled handler of item %d on %s has not returned.", it.Item, it.Stuck)
		}
		for _, run := range it.Open {
			j.running, j.waiting = j.running || run.State == admin.Running, j.waiting || run.State == admin.Waiting
			if !run.RetryAt.IsZero() {
				found[problemRetrying] = fmt.Sprintf("Attempt %d of item %d failed: %s", run.Attempts, it.Item, run.Message)
			}
		}
	}
	j.addJobProblems(found)
	j.addTimerProblems(found)
	j.severityRank = slices.IndexFunc(problemsBySeverity, func(t problemKind) bool { return t == "" || found[t] != "" })
	j.ProblemKind = problemsBySeverity[j.severityRank]
	j.Problem = found[j.ProblemKind]
	return j
}

func (j *job) addJobProblems(found map[problemKind]string) {
	switch {
	case j.State == admin.JobBlocked:
		found[problemBlocked] = j.Why
	case j.State == admin.JobDamaged:
		found[problemDamaged] = j.Why
	case j.State == admin.JobOrphaned:
		found[problemOrphaned] = j.Why
	case !j.Overdue.IsZero():
		found[problemOverdue] = j.Why
	}
	if j.IsFailing {
		found[problemFailing] = j.describeFailure()
	}
	if j.isPastDeadline() {
		found[problemDeadline] = describeMissedDeadline(j.MissedDeadline)
	}
	found[problemConflict] = j.Conflict
	if len(j.Refused) > 0 {
		found[problemRefused] = fmt.Sprintf("The edit of %q changed nothing: %s", j.Refused[0].Key, j.Refused[0].Reason)
	}
}

// describeFailure counts the failed items, and has the error of one.
func (j *job) describeFailure() string {
	subject, count, items := "Its last fire", len(j.FailedItems), record.TruncateText(j.FailedItems.String(), 60)
	if j.Last.Item != nil {
		subject = fmt.Sprintf("A run of item %d", *j.Last.Item)
	}
	failure := strings.TrimSuffix(fmt.Sprintf("%s %s: %s", subject, pastTense[j.Last.State], j.Last.Message), ": ")
	if total := max(j.Count, j.Last.Count); count > 1 {
		return fmt.Sprintf("%d of %d items are failing (%s). %s", count, total, strings.ReplaceAll(items, ",", ", "), failure)
	} else if total > 1 {
		return fmt.Sprintf("1 of %d items is failing. %s", total, failure)
	}
	return failure
}

var pastTense = map[admin.State]string{admin.Failed: "failed", admin.TimedOut: "timed out", admin.Interrupted: "was interrupted"}

// jobSummary is a job's row in the overview, and the header of its own pages.
type jobSummary struct {
	Name        string         `json:"name"`
	Description string         `json:"description,omitzero"`
	State       admin.JobState `json:"state"`
	Running     bool           `json:"running"`
	Waiting     bool           `json:"waiting,omitzero"`
	Paused      bool           `json:"paused,omitzero"`
	Silenced    bool           `json:"silenced,omitzero"`
	FailedItems int            `json:"failed_items,omitzero"`
	Why         string         `json:"why"`
	ProblemKind problemKind    `json:"trouble,omitzero"`
	Problem     string         `json:"problem,omitzero"`
	Suggestion  *command       `json:"remedy,omitzero"`
	Schedule    string         `json:"schedule"`
	Next        time.Time      `json:"next,omitzero"`
	Count       int            `json:"count"`
	Workflow    bool           `json:"workflow,omitzero"`
	StepOf      string         `json:"step_of,omitzero"`
	Last        *admin.Fire    `json:"last,omitzero"`
	Queue       bool           `json:"queue,omitzero"`
	// MissedDeadline is also set after a late success, which is not a problem.
	MissedDeadline *admin.MissedDeadline `json:"missed_deadline,omitzero"`
	// Timers is nil until a queue's timers have been counted. TimersError is set if the last count failed.
	Timers      *admin.TimerCounts `json:"timers,omitzero"`
	TimersError string             `json:"timers_error,omitzero"`
	// Fires has the oldest first.
	Fires []recentFire `json:"fires"`
}

func (p *page) buildSummary(j *job, fires int) jobSummary {
	s := jobSummary{
		Name: j.Name, Description: j.Settings.Description, State: j.State, Running: j.running, Why: j.ConvertTimes(j.Why, p.Zone), ProblemKind: j.ProblemKind, Problem: j.Problem,
		Suggestion: p.suggestCommand(j), Schedule: j.Schedule, Next: j.Next, Count: j.Count, Workflow: j.IsWorkflow(), StepOf: j.StepOf(), Last: j.Last,
		Waiting: j.waiting, Paused: j.Paused, Silenced: p.snapshot.findSilence(j) != nil, FailedItems: len(j.FailedItems),
	}
	if j.Problem == j.Why || j.ProblemKind == problemDeadline { // the other problems have no time, and can quote a user's text
		s.Problem = j.ConvertTimes(j.Problem, p.Zone)
	}
	if j.ProblemKind == problemFailing && j.IsFailing && isDependencyTimeout(j.Last.State, j.Last.Message) {
		s.Problem = p.ConvertTimes(j.Problem)
	}
	if j.MissedDeadline != nil {
		s.MissedDeadline = new(*j.MissedDeadline)
		s.MissedDeadline.Why = j.ConvertTimes(j.MissedDeadline.Why, p.Zone)
	}
	if s.Queue, s.TimersError = j.IsQueue(), j.timers.errorText; j.timers.isRead {
		s.Timers = &j.timers.counts
	}
	p.recordPageErrors(j)
	getFires := j.Recent
	if fires <= firesPerStrip {
		getFires = j.getStripFires
	}
	recent := getFires()
	s.Fires = slices.Clone(recent[:min(fires, len(recent))])
	slices.Reverse(s.Fires)
	return s
}

// Badges returns the job's one-word labels, which are also CSS classes: its problem, its pause and its activity, or
// else its state.
func (s jobSummary) Badges() (badges []admin.State) {
	if s.ProblemKind != "" {
		badges = append(badges, admin.State(s.ProblemKind))
	}
	if s.Paused {
		badges = append(badges, admin.State(admin.JobPaused))
	}
	if s.Silenced {
		badges = append(badges, "silenced")
	}
	switch {
	case s.Running:
		return append(badges, admin.Running)
	case s.Waiting:
		return append(badges, admin.Waiting)
	case badges != nil:
		return badges
	case s.StepOf != "" && s.State == admin.JobManual:
		return []admin.State{"step"}
	}
	return []admin.State{admin.State(s.State)}
}

// ConvertTimes rewrites the times in a sentence of Shardjob's, such as a wait reason, to the page's zone.
func (p *page) ConvertTimes(sentence string) string { return human.ConvertTimes(sentence, p.Zone) }

package console

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/status"
	"github.com/shardjob/shardjob/internal/workflowstore"
)

type workflowPage struct {
	Job jobSummary `json:"job"`
	// Run is nil before the first. Steps are that run's, or else those that the next starts with.
	Run   *admin.WorkflowRun `json:"run,omitzero"`
	Steps []admin.StepRun    `json:"steps"`
	// RunError says why the run cannot be read.
	RunError string `json:"run_error,omitzero"`
	// Suggestion is the next command after a Run that did not succeed, unless a later run of its fire has.
	Suggestion *command `json:"remedy,omitzero"`
	Callers    []caller `json:"callers,omitempty"`
	// FireRuns has the runs of Run's fire, oldest first, if there are several.
	FireRuns     []fireRun            `json:"fire_runs,omitempty"`
	Dependencies *dependencySection   `json:"dependencies,omitzero"`
	Commands     []command            `json:"commands"`
	Sections     jobSections          `json:"sections"`
	FanOuts      []fanOut             `json:"fan_outs,omitempty"`
	Backfills    []downstreamBackfill `json:"downstream_backfills,omitempty"`
	// Paging is that of the timeline. Steps has all steps.
	Paging paging `json:"-"`

	origin        string // the original request of Run's fire
	focus         string // the step that is scrolled into view
	timelineSteps []admin.StepRun
}

// fireRun is the first run of a fire, or one of its reruns.
type fireRun struct {
	ID      string      `json:"id"`
	State   admin.State `json:"state"`
	Started time.Time   `json:"started"`
	// IsShown is set for the run on the page.
	IsShown bool `json:"-"`
}

func (w *workflowPage) title() string { return w.Job.Name }

func buildWorkflowPage(p *page) (pageModel, error) {
	j, err := p.findJob(p.param("job"))
	if err != nil {
		return nil, err
	}
	if !j.IsWorkflow() {
		return nil, status.WrapJobError(j.Name, admin.ErrNoWorkflow)
	}
	w := &workflowPage{
		Job: p.buildSummary(j, firesPerGrid), Commands: p.buildJobCommands(j)[:2], Backfills: p.getDownstreamBackfills(j),
		Sections:     p.buildJobSections(j),
		Dependencies: p.buildDependencySection(j),
	}
	if w.Run, err = p.getWorkflowRun(j); err != nil {
		if getHTTPStatus(err) < http.StatusInternalServerError {
			return nil, err
		}
		w.Run, w.RunError = nil, err.Error()
	}
	if w.Run != nil {
		p.addRunDetails(w, j)
	}
	if len(w.Steps) == 0 {
		graph, err := j.client().Workflow(p.request.Context(), j.Name)
		if err != nil {
			return nil, err
		}
		for _, step := range graph.Steps {
			w.Steps = append(w.Steps, admin.StepRun{Step: step})
		}
	}
	if w.focus = p.param("step"); !slices.ContainsFunc(w.Steps, func(step admin.StepRun) bool { return step.Name == w.focus }) {
		w.focus = cmp.Or(findFocusStep(w.Steps), &admin.StepRun{}).Name
	}
	w.timelineSteps, w.Paging, err = paginate(p, sortTimelineSteps(w.Steps), stepsPerPage)
	return w, err
}

// addRunDetails sets the fields of w that depend on w.Run.
func (p *page) addRunDetails(w *workflowPage, j *job) {
	run := w.Run
	w.FanOuts = p.getStepFanOuts(*run)
	w.Steps, run.Steps = run.Steps, nil
	heads := p.listHeads(j.Name, record.At(run.FireTime))
	w.origin = findOrigin(j, run.Run, heads)
	w.Callers = p.findCallers(j, run.FireTime, w.origin)
	heads = slices.DeleteFunc(heads, func(head *workflowstore.Head) bool { return head.Origin != w.origin })
	slices.SortFunc(heads, func(a, b *workflowstore.Head) int { return cmp.Compare(a.Started, b.Started) })
	if len(heads) > 1 {
		for _, head := range heads {
			w.FireRuns = append(w.FireRuns, fireRun{record.RunID(j.Name, head.Fire, 0, head.Request), head.State, head.Started.Time(), head.Request == run.Request})
		}
	}
	commands, suggestion := p.buildWorkflowRunCommands(w, j)
	w.Commands, w.Suggestion = append(commands, w.Commands...), suggestion
}

// findOrigin returns the original request of the fire that run belongs to.
func findOrigin(j *job, run admin.Run, heads []*workflowstore.Head) string {
	for _, head := range heads {
		if head.Request == run.Request {
			return head.Origin
		}
	}
	for _, fire := range j.Recent() { // a run that has not reached its steps has no head
		if r, has := fire.Results[0]; has && r.Request == run.Request && fire.FireTime.Equal(run.FireTime) {
			return fire.Request
		}
	}
	return run.Request
}

// getWorkflowRun returns the requested run, or else the last run of the newest fire that was not skipped, or nil.
func (p *page) getWorkflowRun(j *job) (*admin.WorkflowRun, error) {
	query, err := p.parseWorkflowQuery(j)
	if err != nil {
		return nil, err
	}
	isNamed, state, ttl := query != admin.WorkflowQuery{}, admin.Pending, time.Second
	if run, isCached := findCachedRun(j, query); isCached {
		if query, state = (admin.WorkflowQuery{ID: run.ID, Request: run.Request}), run.State; state.Final() {
			ttl = 10 * time.Minute
		}
	} else if !isNamed && !j.execution.Truncated {
		return nil, nil
	}
	key := fmt.Sprint(j.Name, " ", query, state)
	run, err := p.view.workflows.get(p.request.Context(), p.view, key, ttl, func(ctx context.Context) (admin.WorkflowRun, error) {
		return p.view.client.WorkflowRun(ctx, j.Name, query)
	})
	if err = p.ignoreUnreadable(err); err == nil && run.ID == "" || !isNamed && errors.Is(err, admin.ErrNoFire) {
		return nil, nil
	}
	return &run, err
}

// parseWorkflowQuery reads the parameter "run", or else "fire" and "request".
func (p *page) parseWorkflowQuery(j *job) (admin.WorkflowQuery, error) {
	id := p.param("run")
	if id == "" {
		query, err := p.parseFireQuery()
		return admin.WorkflowQuery{FireTime: query.FireTime, Request: query.Request}, err
	}
	name, query, isValid := status.ParseRunID(id)
	if !isValid || p.view.cache.ResolveJob(name).Name != j.Name {
		return admin.WorkflowQuery{}, newHTTPError(http.StatusBadRequest, "%.200q is not the id of a run of %s, such as %[2]s:20270131T060000Z:0.", id, j.Name)
	}
	return admin.WorkflowQuery{ID: id, FireTime: query.FireTime, Request: query.Request}, nil
}

// findCachedRun returns the cached run that query names. Of several, it is the last run of the newest fire time. A
// time alone names the scheduled fire, if a trigger or a backfill has the same time.
func findCachedRun(j *job, query admin.WorkflowQuery) (run admin.Run, isCached bool) {
	if scheduled := j.findRecentFire(query.FireTime, ""); scheduled != nil && query.ID == "" && query.Request == "" {
		if r, has := scheduled.Results[0]; has {
			query.ID = record.RunID(j.Name, r.Fire, 0, r.Request)
		}
	}
	runs := slices.DeleteFunc(j.findRuns(admin.Query{FireTime: query.FireTime, Request: query.Request}), func(run admin.Run) bool {
		return query.ID != "" && !status.IsSameRun(run.ID, query.ID) || query == admin.WorkflowQuery{} && run.State == admin.Skipped
	})
	if len(runs) == 0 {
		return admin.Run{}, false
	}
	return slices.MaxFunc(runs, func(a, b admin.Run) int {
		return cmp.Or(a.FireTime.Compare(b.FireTime), cmp.Or(a.Ended, j.cached.Time).Compare(cmp.Or(b.Ended, j.cached.Time)))
	}), true
}

// FailedStep returns the step that failed first, or nil.
func (w *workflowPage) FailedStep() *admin.StepRun {
	if step := findFocusStep(w.Steps); step != nil && hasOwnFailure(*step) {
		return step
	}
	return nil
}

// OtherFailure returns the fire because of which the workflow is failing, unless the page shows that fire.
func (w *workflowPage) OtherFailure() *admin.Fire {
	if w.Job.ProblemKind != problemFailing || w.isShown(*w.Job.Last) {
		return nil
	}
	return w.Job.Last
}

// JobStatus returns the summary without its failure if the page shows a run, which has its own error and command.
func (w *workflowPage) JobStatus() jobSummary {
	s := w.Job
	if s.ProblemKind == problemFailing && w.Run != nil {
		s.ProblemKind, s.Problem, s.Suggestion = "", "", nil
	}
	return s
}

// StepLink returns the URL of a step's runs, or of its job while it has none.
func (p *page) StepLink(step admin.StepRun) string {
	switch {
	case step.Request == "":
		return p.JobLink(step.Job)
	case step.Calls:
		return p.Link("workflow", "job", step.Job, "request", step.Request)
	}
	return p.Link("fire", "job", step.Job, "request", step.Request)
}

// IsSelected reports whether f is the fire of the run on the page.
func (w *workflowPage) IsSelected(f recentFire) bool { return w.isShown(f.Fire) }

func (w *workflowPage) isShown(f admin.Fire) bool {
	return w.Run != nil && w.Run.FireTime.Equal(f.FireTime) && w.origin == f.Request
}

// DescribeOutcome completes "the run …" for a Run that has ended without success.
func (w *workflowPage) DescribeOutcome() string {
	verb := cmp.Or(pastTense[w.Run.State], "was "+formatEnum(w.Run.State))
	if detail := cmp.Or(w.Run.Message, formatEnum(w.Run.Reason)); detail != "" {
		return verb + ": " + detail
	}
	return verb + "."
}

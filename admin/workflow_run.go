package admin

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/status"
	"github.com/shardjob/shardjob/internal/workflowstore"
	"github.com/shardjob/shardjob/registry/itemstore"
)

// WorkflowRun is one run of a workflow. Runs lists them all, without their steps.
type WorkflowRun struct {
	Run
	Parameter string `json:"parameter,omitzero"`
	// From is the steps that it was started from, if not from the beginning.
	From []string `json:"from,omitempty"`
	// Resumes is the id of the run whose succeeded steps it kept.
	Resumes string `json:"resumes,omitzero"`
	// Steps is the graph that it started with, in topological order. It is empty for a run that has not reached its
	// steps, or whose steps were trimmed.
	Steps []StepRun `json:"steps"`
}

// StepRun is one step in one run.
type StepRun struct {
	Step
	// State is Pending before its parents have ended, Waiting while something else blocks it, and Interrupted if it
	// can no longer run.
	State State `json:"state"`
	// Reason is set for a step that was skipped without running: "no_failure", "not_chosen" or "condition_not_met".
	// It is "invalid_output" for a step that failed because its output selects no branch.
	Reason string `json:"reason,omitzero"`
	// Message is its error, or why it did not run.
	Message string `json:"message,omitzero"`
	// WaitsFor completes "it waits for …", for a step that is Pending or Waiting.
	WaitsFor string `json:"waits_for,omitzero"`
	// Cause is the step whose failure interrupted or stopped it.
	Cause string `json:"cause,omitzero"`
	// Kept is set if it ended in an earlier run, which this one resumes.
	Kept bool `json:"kept,omitzero"`
	// Request is the id of its request to Job, by which Runs finds its items and WorkflowRun a called
	// workflow's run. Started is when that was made.
	Request string    `json:"request,omitzero"`
	Started time.Time `json:"started,omitzero"`
	Ended   time.Time `json:"ended,omitzero"`
	// Outputs has what each item's handler passed to SetOutput.
	Outputs map[int][]byte `json:"outputs,omitempty"`
}

// WorkflowQuery names a run of a workflow. Where several match, as a fire and its reruns do, it is
// the most recent. The zero value names the newest fire time that was not skipped, also after an older one has
// been resumed.
type WorkflowQuery struct {
	// ID is a Run's.
	ID string
	// FireTime and Request are as in [Query].
	FireTime time.Time
	Request  string
}

// WorkflowRun returns a run with the state of each of its steps. With [ErrUnreadable] it returns the most recent
// readable run; its ID is empty if there is none.
func (c *Client) WorkflowRun(ctx context.Context, name string, query WorkflowQuery) (WorkflowRun, error) {
	// The run has its own graph, so the current one, which can be large, is not decoded.
	if job, _, err := c.reader().ReadActiveJob(ctx, name); err != nil {
		return WorkflowRun{}, err
	} else if _, isWorkflow := job.Active.Annotations[workflowstore.Annotation]; !isWorkflow {
		return WorkflowRun{}, status.WrapJobError(name, ErrNoWorkflow)
	}
	run, unreadable := c.findWorkflowRun(ctx, name, query)
	if run.ID == "" {
		return WorkflowRun{}, unreadable
	}
	flow, err := c.workflows().ReadRun(ctx, name, workflowstore.RunID{Fire: record.At(run.FireTime), Request: run.Request})
	w := WorkflowRun{Run: run, Steps: []StepRun{}}
	if err != nil || flow == nil {
		return w, cmp.Or(status.WrapJobError(name, err), unreadable)
	}
	w.Parameter, w.From = flow.Plan.Call.Parameter, flow.Plan.Call.From
	if id := flow.Plan.Resumes; id != nil {
		w.Resumes = record.RunID(name, id.Fire, 0, id.Request)
	}
	w.Steps = slices.Grow(w.Steps, len(flow.Steps))
	for i, step := range newSteps(name, &flow.Plan.Graph) {
		w.Steps = append(w.Steps, newStepRun(step, &flow.Steps[i]))
	}
	return w, cmp.Or(status.WrapJobError(name, c.setWaitReasons(ctx, &w)), unreadable)
}

func (c *Client) findWorkflowRun(ctx context.Context, name string, q WorkflowQuery) (Run, error) {
	query := Query{FireTime: q.FireTime, Request: q.Request}
	if _, byID, ok := status.ParseRunID(q.ID); ok { // an invalid ID matches no run below
		query.FireTime = byID.FireTime
	}
	if q == (WorkflowQuery{}) {
		query.States = []State{Pending, Waiting, Running, Succeeded, Failed, TimedOut, Stopped, Interrupted}
		newest, err := c.Fires(ctx, name, Query{States: query.States, Limit: 1})
		if isFatalReadError(err) {
			return Run{}, err
		} else if len(newest) > 0 {
			query.FireTime = newest[0].FireTime
		}
	}
	runs, err := c.Runs(ctx, name, query)
	if isFatalReadError(err) {
		return Run{}, err
	}
	isSelected := func(r Run) bool { return q.ID == "" || status.IsSameRun(r.ID, q.ID) }
	if i := slices.IndexFunc(runs, isSelected); i >= 0 {
		return runs[i], err
	}
	if request, outcome, err := c.registry().ReadRequest(ctx, name, q.Request); err == nil && outcome == nil && q.FireTime.IsZero() {
		id := record.RunID(name, request.Fire, 0, request.ID)
		return Run{ID: id, Job: name, Count: 1, FireTime: request.Fire.Time(), Request: request.ID, State: Pending}, nil
	}
	if err != nil {
		return Run{}, err
	}
	page, err := c.readStoredRuns(ctx, name, query.FireTime, query.Request)
	var newest Run
	for result := range page.Results() {
		if run := Run(status.NewRun(name, page, result)); isSelected(run) && !run.Ended.Before(newest.Ended) {
			newest = run
		}
	}
	if err == nil && newest.ID == "" {
		err = status.WrapJobError(name, ErrNoFire)
	}
	return newest, err
}

// readStoredRuns returns, as a ledger page, the ended runs of a workflow that match fireTime and request and whose
// steps are kept. Those can outlast their ledger pages. The page is empty if both arguments are zero.
func (c *Client) readStoredRuns(ctx context.Context, name string, fireTime time.Time, request string) (*record.Page, error) {
	page := &record.Page{Count: 1}
	if fireTime.IsZero() && request == "" {
		return page, nil
	}
	heads, _, err := c.workflows().ReadHeads(ctx, name)
	if err != nil {
		return page, status.WrapJobError(name, err)
	}
	for _, head := range heads {
		result := record.Result{Fire: head.Fire, Request: head.Request, State: head.State, Message: head.Message, Started: head.Started, Ended: head.Ended}
		if head.Request != head.Origin {
			result.Kind, result.Of = record.KindRerun, head.Origin
		}
		if head.State.Final() && (fireTime.IsZero() || head.Fire == record.At(fireTime)) && (request == "" || request == head.Request || request == head.Origin) {
			page.Add(result)
		}
	}
	return page, nil
}

func newStepRun(step Step, s *workflowstore.StepRun) StepRun {
	return StepRun{
		Step: step, State: cmp.Or(s.State, Pending), Reason: s.Reason, Message: s.Message, Cause: s.Cause, Kept: s.Kept,
		Request: s.Request, Started: s.Started.Time(), Ended: s.Ended.Time(), Outputs: newOutputs(s.Outputs),
	}
}

// setWaitReasons sets WaitsFor on each open step of w.
func (c *Client) setWaitReasons(ctx context.Context, w *WorkflowRun) error {
	ended := make(map[string]bool, len(w.Steps))
	var due []*StepRun
	for i := range w.Steps {
		step := &w.Steps[i]
		open := slices.DeleteFunc(slices.Clone(step.After), func(parent string) bool { return ended[parent] })
		switch {
		case step.State.Final():
			ended[step.Name] = true
		case step.State == Pending && w.State.Final(): // no driver saw the run's end
			step.State, step.Message = Interrupted, "the run ended before this step started"
		case step.State == Pending && len(open) > 0:
			step.WaitsFor = record.FormatNames("step", open)
		default:
			due = append(due, step)
		}
	}
	if len(due) == 0 {
		return nil
	}
	return c.setDueWaitReasons(ctx, w.Job, due)
}

// setDueWaitReasons reads the jobs and items of the steps whose parents have ended.
func (c *Client) setDueWaitReasons(ctx context.Context, workflow string, due []*StepRun) error {
	names := []string{workflow}
	for _, step := range due {
		names = append(names, step.Job)
	}
	jobs, servers, err := c.reader().ReadJobs(ctx, names)
	if err != nil {
		return err
	}
	workflowJob := jobs[workflow]
	var queries []itemstore.Query
	var requested []*StepRun
	for _, step := range due {
		job := jobs[step.Job]
		switch {
		case job.Active == nil || !servers.HasJob(step.Job):
			step.State, step.WaitsFor = Waiting, workflowstore.FormatNoInstanceReason(step.Job)
		case step.State == Pending && workflowJob.Active != nil && workflowJob.Active.Paused:
			step.State, step.WaitsFor = Waiting, "the workflow to be resumed"
		case step.State == Pending:
			step.WaitsFor = "the workflow to request it"
		default:
			queries, requested = append(queries, itemstore.Query{Job: step.Job, Count: job.Active.Counts[0]}), append(requested, step)
		}
	}
	itemsByJob, _, err := itemstore.Read(ctx, c.registry(), queries...)
	for i, items := range itemsByJob {
		step, job := requested[i], jobs[requested[i].Job]
		pause, err := c.workflows().ReadStepPause(ctx, job.Name, job.Active, step.Request)
		if err != nil {
			return err
		}
		setRequestedWaitReason(step, status.NewSnapshot(c.registry(), job, servers, items, time.Now()), pause)
	}
	return err
}

// setRequestedWaitReason leaves step Running if any of its items is. A non-empty pause takes precedence over any
// other wait reason.
func setRequestedWaitReason(step *StepRun, snapshot *status.Snapshot, pause string) {
	waitsFor, runs := "", snapshot.OpenRuns
	for index := range len(snapshot.Items) {
		for ; len(runs) > 0 && runs[0].Item == index; runs = runs[1:] {
			switch run := runs[0]; {
			case run.Request != step.Request:
				waitsFor = cmp.Or(waitsFor, fmt.Sprintf("another run of item %d to end", index))
			case run.State == Running:
				return
			case run.State == Waiting:
				waitsFor = run.Message
			case !run.RetryAt.IsZero():
				waitsFor, step.Message = fmt.Sprintf("a retry of item %d at %s", index, formatTime(run.RetryAt)), run.Message
			case run.Instance != "":
				waitsFor = cmp.Or(run.QueuedFor, "a slot") + " on " + run.Instance
			}
		}
		if !snapshot.Items[index].Alive {
			waitsFor = cmp.Or(waitsFor, fmt.Sprintf("a holder of item %d", index))
		}
	}
	if waitsFor = cmp.Or(pause, waitsFor); waitsFor != "" {
		step.State, step.WaitsFor = Waiting, waitsFor
	}
}

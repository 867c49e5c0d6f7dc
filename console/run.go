package console

import (
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"time"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/status"
)

type runPage struct {
	Run admin.Run `json:"run"`
	runProgress
	// Replaces is the earlier runs of the same item and fire, if Run is their rerun.
	Replaces []runReference `json:"replaces,omitempty"`
	Callers  []caller       `json:"callers,omitempty"`
	Logs     []attemptLog   `json:"logs"`
	// LogProblems says which instances' logs could not be listed, and why.
	LogProblems []string  `json:"log_problems,omitempty"`
	Commands    []command `json:"commands"`
	// Shown is the log on the page: the chosen one, or the newest.
	Shown *attemptLog `json:"-"`
	// Fire has the identifying fields of the run's fire.
	Fire admin.Fire `json:"-"`
}

// runProgress is what has become of a run, beyond its own record.
type runProgress struct {
	// ReplacedBy is the later run whose result counts for the item in place of this one's.
	ReplacedBy *runReference `json:"replaced_by,omitzero"`
	// AttemptStarted is set while it is running. With IsStartEstimate, the attempt can have started later.
	AttemptStarted  time.Time `json:"attempt_started,omitzero"`
	IsStartEstimate bool      `json:"attempt_started_is_estimate,omitzero"`
}

type runReference struct {
	ID    string      `json:"id"`
	Item  int         `json:"item"`
	State admin.State `json:"state"`
}

// DescribeState completes "a rerun …".
func (r runReference) DescribeState() string { return describeRerunState(r.State) }

// findReplacingRun returns the later run whose result counts for the item of run, or nil.
func (f *fireState) findReplacingRun(run status.Run) *runReference {
	if result, isReplaced := f.FindReplacement(run, f.isSameWork); isReplaced {
		return &runReference{result.GetRunID(run.Job), run.Item, result.State}
	}
	return nil
}

func (r *runPage) title() string { return fmt.Sprintf("%s, item %d", r.Run.Job, r.Run.Item) }

func buildRunPage(p *page) (pageModel, error) {
	name, query, ok := status.ParseRunID(p.param("id"))
	if !ok {
		return nil, newHTTPError(http.StatusBadRequest, "%.200q is not a run id, such as invoices:20270131T060000Z:3.", p.param("id"))
	}
	name = p.view.cache.ResolveJob(name).Name // a run keeps a former name of its job in its id
	j, err := p.findJob(name)
	if err != nil {
		return nil, err
	}
	detail, err := p.getFire(j, query)
	if err != nil {
		return nil, err
	}
	index := slices.IndexFunc(detail.Runs, func(run status.Run) bool { return run.Request == query.Request })
	if index < 0 {
		return nil, newHTTPError(http.StatusNotFound, "Job %q has no such run: it has not started, or was trimmed from the ledger.", name)
	}
	fire, run := p.newFireState(j, detail), detail.Runs[index]
	r := &runPage{
		Run: admin.Run(run), ReplacedBy: fire.findReplacingRun(run), Callers: p.findCallers(j, fire.FireTime, fire.Request),
		Fire: admin.Fire{Job: name, FireTime: fire.FireTime, Request: fire.Request}, Commands: []command{},
	}
	r.AttemptStarted, r.IsStartEstimate = j.history.GetAttemptStart(run)
	for _, earlier := range fire.Runs {
		if run.Request != fire.Request && earlier.Request != run.Request && earlier.State.Final() && (!run.State.Final() || !earlier.Ended.After(run.Ended)) {
			r.Replaces = append(r.Replaces, runReference{earlier.ID, earlier.Item, earlier.State})
		}
	}
	if r.ReplacedBy == nil || r.ReplacedBy.State != admin.Succeeded {
		r.Commands = fire.buildCommands(&run.Item)
	}
	own := fireState{FireDetail: status.FireDetail{FireTime: fire.FireTime, Request: run.Request, Runs: []status.Run{run}}, page: p, job: j}
	r.Commands = append(r.Commands, own.buildDetailCommands("--items", strconv.Itoa(run.Item))...)
	r.Logs, r.LogProblems = p.listLogs(r.Run)
	r.Shown = selectLog(r.Logs, p.param("log"))
	if count := len(r.Logs); r.IsStartEstimate && count > 0 && r.Logs[count-1].Running {
		r.AttemptStarted, r.IsStartEstimate = r.Logs[count-1].Started, false
	}
	return r, nil
}

// IsWorkflow reports whether the job with that name is a workflow.
func (p *page) IsWorkflow(name string) bool { return p.snapshot.byName[name].IsWorkflow() }

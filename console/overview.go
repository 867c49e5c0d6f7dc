package console

import (
	"cmp"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"

	"github.com/shardjob/shardjob/internal/model/record"
)

const jobsPerPage, firesPerStrip, maxStepLinks = 50, 14, 20

type filter struct {
	Name  string `json:"name"`
	Jobs  int    `json:"jobs"`
	match func(*job) bool
}

func newFilters() []filter {
	return []filter{
		{Name: "all", match: func(*job) bool { return true }},
		{Name: "trouble", match: func(j *job) bool { return j.ProblemKind != "" }},
		{Name: "running", match: func(j *job) bool { return j.running }},
		{Name: "waiting", match: func(j *job) bool { return j.waiting }},
		{Name: "paused", match: func(j *job) bool { return j.Paused }},
		{Name: "workflows", match: func(j *job) bool { return j.isWorkflow }},
		{Name: "queues", match: func(j *job) bool { return j.isQueue }},
	}
}

type overview struct {
	// Jobs has each step after its workflow, or after the workflow's other steps.
	Jobs []jobRow `json:"jobs"`
	// Paging.Total also counts the collapsed steps, which are on no page.
	Paging paging `json:"paging"`
	// Filters counts the jobs that match the search.
	Filters      []filter `json:"filters"`
	Show         string   `json:"show"`
	Total        int      `json:"total"`
	ProblemCount int      `json:"troubled"`
	Instances    int      `json:"instances"`
	Warnings     []string `json:"warnings,omitempty"`

	HasSteps, ShowsAllSteps, HasRelations bool `json:"-"`
}

// jobRow is a job in the list.
type jobRow struct {
	jobSummary
	// CollapsedSteps counts the steps of a workflow that match, but have no row. StepLinks has the first few.
	CollapsedSteps int          `json:"collapsed_steps,omitzero"`
	StepLinks      []jobSummary `json:"-"`
	// StartsGroup is set for a step that follows neither its workflow nor a sibling on its page.
	StartsGroup bool `json:"-"`
}

func (o *overview) title() string {
	if o.ProblemCount > 0 {
		return fmt.Sprintf("(%d) Jobs", o.ProblemCount)
	}
	return "Jobs"
}

func buildOverviewPage(p *page) (pageModel, error) {
	o := &overview{
		Jobs: []jobRow{}, Filters: newFilters(), Total: len(p.snapshot.jobs), Instances: len(p.snapshot.instances), Warnings: p.getWarnings(),
		HasRelations: len(p.snapshot.relations.all) > 0,
	}
	o.Show = cmp.Or(strings.ToLower(p.param("show")), "all")
	if !slices.ContainsFunc(o.Filters, func(f filter) bool { return f.Name == o.Show }) {
		return nil, newHTTPError(http.StatusBadRequest, "There is no filter %.40q; show takes all, trouble, running, waiting, paused, workflows or queues.", o.Show)
	}
	switch steps := p.param("steps"); steps {
	case "": // the API's clients expect every job
		o.ShowsAllSteps = strings.HasPrefix(strings.TrimPrefix(p.request.URL.Path, "/"), "api/")
	case "all", "collapsed":
		o.ShowsAllSteps = steps == "all"
	default:
		return nil, newHTTPError(http.StatusBadRequest, "steps is %.40q; it takes all or collapsed.", steps)
	}
	matching := o.selectJobs(p.snapshot.jobs, strings.Fields(strings.ToLower(p.param("q"))))
	entries, at, err := paginate(p, groupSteps(matching, o.Show == "all" && !o.ShowsAllSteps), jobsPerPage)
	o.Paging, o.Paging.Total = at, len(matching)
	// Most of this page's time is spent on the fires of the jobs that have changed, so they are aggregated in parallel.
	var aggregations sync.WaitGroup
	for _, entry := range entries {
		aggregations.Go(func() { entry.job.getStripFires() })
	}
	aggregations.Wait()
	previousGroup := ""
	for _, entry := range entries {
		row := jobRow{jobSummary: p.buildSummary(entry.job, firesPerStrip), CollapsedSteps: len(entry.collapsed)}
		row.Description, row.Problem = record.TruncateText(row.Description, 300), record.TruncateText(row.Problem, 300)
		row.StartsGroup, previousGroup = row.StepOf != "" && row.StepOf != previousGroup, cmp.Or(row.StepOf, row.Name)
		for _, step := range entry.collapsed[:min(len(entry.collapsed), maxStepLinks)] {
			row.StepLinks = append(row.StepLinks, step.getBriefSummary())
		}
		o.Jobs = append(o.Jobs, row)
	}
	return o, err
}

// selectJobs returns the jobs that match terms and o.Show, and sets the counts of o.
func (o *overview) selectJobs(jobs []*job, terms []string) (matching []*job) {
	for _, j := range jobs {
		if j.ProblemKind != "" {
			o.ProblemCount++
		}
		if slices.ContainsFunc(terms, func(term string) bool { return !strings.Contains(j.searchText, term) }) {
			continue
		}
		o.HasSteps = o.HasSteps || j.stepOf != ""
		for i := range o.Filters {
			if f := &o.Filters[i]; f.match(j) {
				if f.Jobs++; f.Name == o.Show {
					matching = append(matching, j)
				}
			}
		}
	}
	return matching
}

// listEntry is a job that has a row, with its steps that have none.
type listEntry struct {
	job       *job
	collapsed []*job
}

// groupSteps moves each workflow and its steps to the position of the first of them in jobs. With mayCollapse, a step
// whose workflow is in jobs has a row only if it has a problem, is paused or waits.
func groupSteps(jobs []*job, mayCollapse bool) []listEntry {
	type group struct {
		workflow *job
		steps    []*job
	}
	groups := map[string]*group{}
	for _, j := range jobs {
		if j.stepOf == "" && !j.isWorkflow {
			continue
		}
		name := cmp.Or(j.stepOf, j.Name)
		if groups[name] == nil {
			groups[name] = &group{}
		}
		if g := groups[name]; name == j.Name {
			g.workflow = j
		} else {
			g.steps = append(g.steps, j)
		}
	}
	entries := make([]listEntry, 0, len(jobs))
	for _, j := range jobs {
		g := groups[cmp.Or(j.stepOf, j.Name)]
		if g == nil || j.stepOf == "" && !j.isWorkflow {
			entries = append(entries, listEntry{job: j})
			continue
		}
		workflowIndex := len(entries)
		if g.workflow != nil {
			entries = append(entries, listEntry{job: g.workflow})
		}
		for _, step := range g.steps {
			if mayCollapse && g.workflow != nil && step.ProblemKind == "" && !step.Paused && !step.waiting {
				entries[workflowIndex].collapsed = append(entries[workflowIndex].collapsed, step)
			} else {
				entries = append(entries, listEntry{job: step})
			}
		}
		*g = group{} // its other members add nothing
	}
	return entries
}

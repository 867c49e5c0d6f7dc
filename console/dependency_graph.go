package console

import (
	"slices"
	"strings"

	"github.com/dustin/go-humanize"

	"github.com/shardjob/shardjob/admin"
)

// maxJobsPerDirection limits the upstream and the downstream part of a dependency graph, each with its center.
const maxJobsPerDirection, relationsPerPage = 30, 50

// dependenciesPage is the graph around one job, or that of the whole namespace.
type dependenciesPage struct {
	// Job is the center of the graph, or "". For a step it is the workflow.
	Job string `json:"job,omitzero"`
	// Nodes and Edges are the drawn part of the graph. An edge keeps the names of steps.
	Nodes []dependencyNode `json:"nodes"`
	Edges []relation       `json:"edges"`
	// Relations is one page of the direct relations of Job, or of all relations.
	Relations []relationEnds `json:"relations"`
	Paging    paging         `json:"paging"`
	// IsPartial is set if the limit of nodes was reached.
	IsPartial bool `json:"partial,omitzero"`
}

type dependencyNode struct {
	relatedJob
	// Undrawn counts its relations whose other end is not in the graph.
	Undrawn int `json:"undrawn,omitzero"`
}

// relationEnds is a relation with the states of both its jobs.
type relationEnds struct {
	relation
	UpstreamJob   relatedJob `json:"upstream_job"`
	DownstreamJob relatedJob `json:"downstream_job"`
}

func (d *dependenciesPage) title() string {
	return strings.TrimSuffix("Dependencies of "+d.Job, " of ")
}

func buildDependenciesPage(p *page) (pageModel, error) {
	index := p.snapshot.relations
	d := &dependenciesPage{Job: index.getNode(p.param("job")), Nodes: []dependencyNode{}, Edges: []relation{}, Relations: []relationEnds{}}
	var names []string
	var listed []relation
	if d.Job == "" {
		names, d.IsPartial = p.selectRelatedJobs()
		listed = sortBySeverity(p.snapshot, index.all, getUpstream)
	} else {
		if len(index.incoming[d.Job])+len(index.outgoing[d.Job]) == 0 { // a job that is only named by others has a graph too
			if _, err := p.findJob(d.Job); err != nil {
				return nil, err
			}
		}
		names, d.IsPartial = p.selectAncestorsAndDescendants(d.Job)
		outgoing := slices.DeleteFunc(slices.Clone(index.outgoing[d.Job]), func(r relation) bool { return index.getNode(r.Downstream) == d.Job })
		listed = append(sortBySeverity(p.snapshot, index.incoming[d.Job], getUpstream), sortBySeverity(p.snapshot, outgoing, getDownstream)...)
	}
	p.addNodes(d, names)
	listed, at, err := paginate(p, listed, relationsPerPage)
	for _, r := range listed {
		d.Relations = append(d.Relations, relationEnds{r, p.describeRelatedJob(r.Upstream), p.describeRelatedJob(r.Downstream)})
	}
	d.Paging = at
	return d, err
}

// listNodes returns the node at one end of each relation, those with a problem first.
func (p *page) listNodes(relations []relation, getEnd func(relation) string) []string {
	names := make([]string, len(relations))
	for i, r := range sortBySeverity(p.snapshot, relations, getEnd) {
		names[i] = p.snapshot.relations.getNode(getEnd(r))
	}
	return names
}

// selectAncestorsAndDescendants returns center with the nearest nodes in each direction.
func (p *page) selectAncestorsAndDescendants(center string) (names []string, isPartial bool) {
	index := p.snapshot.relations
	ancestors, descendants := newNeighborhood(maxJobsPerDirection), newNeighborhood(maxJobsPerDirection)
	ancestors.expand(center, func(name string) []string { return p.listNodes(index.incoming[name], getUpstream) })
	descendants.expand(center, func(name string) []string { return p.listNodes(index.outgoing[name], getDownstream) })
	names = append(ancestors.names, slices.DeleteFunc(descendants.names, func(name string) bool { return ancestors.contains[name] })...)
	return names, ancestors.isPartial || descendants.isPartial
}

// selectRelatedJobs returns connected groups of nodes, first the groups of the jobs that have a problem.
func (p *page) selectRelatedJobs() (names []string, isPartial bool) {
	index, selected := p.snapshot.relations, newNeighborhood(2*maxJobsPerDirection)
	for _, j := range p.snapshot.jobs {
		if len(index.incoming[j.Name])+len(index.outgoing[j.Name]) > 0 {
			selected.expand(j.Name, func(name string) []string {
				return append(p.listNodes(index.incoming[name], getUpstream), p.listNodes(index.outgoing[name], getDownstream)...)
			})
		}
	}
	return selected.names, selected.isPartial
}

// addNodes sets the nodes of d, and the edges between them.
func (p *page) addNodes(d *dependenciesPage, names []string) {
	index, isDrawn := p.snapshot.relations, map[string]bool{}
	for _, name := range names {
		isDrawn[name] = true
	}
	for _, name := range names {
		n := dependencyNode{relatedJob: p.describeRelatedJob(name)}
		for _, r := range index.incoming[name] {
			switch from := index.getNode(r.Upstream); {
			case !isDrawn[from]:
				n.Undrawn++
			case from != name || r.Upstream == r.Downstream: // a workflow's own graph orders its steps
				d.Edges = append(d.Edges, r)
			}
		}
		for _, r := range index.outgoing[name] {
			if !isDrawn[index.getNode(r.Downstream)] {
				n.Undrawn++
			}
		}
		d.Nodes = append(d.Nodes, n)
	}
}

// DrawDependencies returns the graph of d. A node leads to its own graph, and the center to its job.
func (p *page) DrawDependencies(d *dependenciesPage) drawing {
	var nodes []node
	for _, job := range d.Nodes {
		n := node{Name: job.Name, URL: p.Link("dependencies", "job", job.Name), IsFocus: job.Name == d.Job}
		if n.Class, n.Subtitle = job.describe(); n.IsFocus {
			n.Class += " center"
			if len(job.Badges) > 0 {
				n.URL = p.JobLink(job.Name)
			}
		}
		nodes = append(nodes, n)
	}
	var edges []edge
	for _, r := range d.Edges {
		edges = append(edges, edge{From: p.snapshot.relations.getNode(r.Upstream), To: p.snapshot.relations.getNode(r.Downstream), Class: "relation-" + string(r.Kind), Title: r.Describe()})
	}
	return layOutGraph("The dependencies; the table has the direct ones", nodes, edges)
}

// describe returns the node's CSS class and its second line. An idle job without a problem shows its last outcome.
func (n dependencyNode) describe() (class, subtitle string) {
	states := n.Badges
	if len(states) == 1 && n.Last != nil && (states[0] == admin.State(admin.JobScheduled) || states[0] == admin.State(admin.JobManual)) {
		states = []admin.State{n.Last.State}
	}
	class, subtitle = "unknown", "not registered"
	for i, state := range states {
		if i == 0 {
			class, subtitle = string(state), formatEnum(state)
		} else {
			subtitle += ", " + formatEnum(state)
		}
	}
	if class == string(problemFailing) {
		class += " failure-source"
	}
	if n.Undrawn > 0 {
		subtitle += " · " + humanize.Comma(int64(n.Undrawn)) + " more"
	}
	return class, subtitle
}

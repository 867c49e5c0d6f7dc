package dependency

import (
	"cmp"
	"errors"
	"fmt"
	"iter"
	"slices"

	"github.com/shardjob/shardjob/internal/model/record"
)

// Node is one fire of a Plan: Plan.Jobs[Job].Fires[Fire].
type Node struct {
	Job  int `json:"job"`
	Fire int `json:"fire"`
}

// Graph is a Plan with the order of its fires. It is immutable.
type Graph struct {
	*Plan
	// Groups is the strongly connected components of the fires, each after those that it follows. A group of several
	// fires is requested at once, and the jobs' own rules order its runs. That is the case for a job that both waits
	// for one step of a workflow and is awaited by a later step.
	Groups [][]Node

	windows      [][]zonedWindow // parallel to each job's Inputs
	groupIndexes [][]int         // parallel to each job's Fires
}

// NewGraph validates plan and orders its fires.
func NewGraph(plan *Plan) (*Graph, error) {
	if len(plan.Jobs) == 0 {
		return nil, errors.New("the plan has no job")
	}
	g := &Graph{Plan: plan, windows: make([][]zonedWindow, len(plan.Jobs))}
	for i, job := range plan.Jobs {
		for _, input := range job.Inputs {
			window, err := parseZonedWindow(input.Window, input.Zone)
			if err == nil && (input.Job < 0 || input.Job >= len(plan.Jobs)) {
				err = fmt.Errorf("the plan has no job with index %d", input.Job)
			}
			if err != nil {
				return nil, fmt.Errorf("the dependency of job %q: %w", job.Name, err)
			}
			g.windows[i] = append(g.windows[i], window)
		}
		g.groupIndexes = append(g.groupIndexes, slices.Repeat([]int{-1}, len(job.Fires)))
	}
	g.findGroups()
	return g, nil
}

// GetFireTime returns the fire time of node.
func (g *Graph) GetFireTime(node Node) record.Time { return g.Jobs[node.Job].Fires[node.Fire] }

// FindFires returns the half-open range of indexes of the fires of Jobs[job] from first to last.
func (g *Graph) FindFires(job int, first, last record.Time) (from, to int) {
	from, _ = slices.BinarySearch(g.Jobs[job].Fires, first)
	to, _ = slices.BinarySearch(g.Jobs[job].Fires, last+1)
	return from, to
}

// FindNode returns the fire of the named job at fire, and whether the plan has it.
func (g *Graph) FindNode(job string, fire record.Time) (node Node, found bool) {
	if node.Job = slices.IndexFunc(g.Jobs, func(j PlanJob) bool { return j.Name == job }); node.Job >= 0 {
		node.Fire, found = slices.BinarySearch(g.Jobs[node.Job].Fires, fire)
	}
	return node, found
}

// GetGroup returns the group that contains node.
func (g *Graph) GetGroup(node Node) []Node { return g.Groups[g.getGroupIndex(node)] }

func (g *Graph) getGroupIndex(node Node) int { return g.groupIndexes[node.Job][node.Fire] }

// DependsOn reports whether Jobs[job], or a job that it transitively follows, runs the named job or workflow.
func (g *Graph) DependsOn(job int, name string) bool {
	visited := map[int]bool{job: true}
	for queue := []int{job}; len(queue) > 0; queue = queue[1:] {
		if g.Jobs[queue[0]].Runs(name) {
			return true
		}
		for _, input := range g.Jobs[queue[0]].Inputs {
			if !visited[input.Job] {
				visited[input.Job], queue = true, append(queue, input.Job)
			}
		}
	}
	return false
}

// listUpstream yields the fires in the windows of node.
func (g *Graph) listUpstream(node Node) iter.Seq[Node] {
	return func(yield func(Node) bool) {
		for i, input := range g.Jobs[node.Job].Inputs {
			first, last := g.windows[node.Job][i].getBounds(g.GetFireTime(node))
			for fire, to := g.FindFires(input.Job, first, last); fire < to; fire++ {
				if !yield(Node{input.Job, fire}) {
					return
				}
			}
		}
	}
}

// findGroups is Tarjan's algorithm. A fire also follows the previous fire of its job.
func (g *Graph) findGroups() {
	var stack []Node
	depths := make([][]int, len(g.Jobs)) // one more than the index on stack; zero for an unvisited node
	for i, job := range g.Jobs {
		depths[i] = make([]int, len(job.Fires))
	}
	// visit returns the least depth on the stack that is reachable from node.
	var visit func(node Node) int
	visit = func(node Node) int {
		if g.getGroupIndex(node) >= 0 {
			return len(stack) + 1
		} else if depth := depths[node.Job][node.Fire]; depth > 0 {
			return depth
		}
		stack = append(stack, node)
		depth, leastDepth := len(stack), len(stack)
		if depths[node.Job][node.Fire] = depth; node.Fire > 0 {
			leastDepth = min(leastDepth, visit(Node{node.Job, node.Fire - 1}))
		}
		for upstream := range g.listUpstream(node) {
			leastDepth = min(leastDepth, visit(upstream))
		}
		if leastDepth == depth {
			group := slices.SortedFunc(slices.Values(stack[depth-1:]), func(a, b Node) int { return cmp.Or(a.Job-b.Job, a.Fire-b.Fire) })
			for _, member := range group {
				g.groupIndexes[member.Job][member.Fire] = len(g.Groups)
			}
			g.Groups, stack = append(g.Groups, group), stack[:depth-1]
		}
		return leastDepth
	}
	for job := range g.Jobs {
		for fire := range g.Jobs[job].Fires {
			visit(Node{job, fire})
		}
	}
}

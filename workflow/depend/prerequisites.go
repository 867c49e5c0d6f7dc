package depend

import (
	"slices"
	"time"

	"github.com/shardjob/shardjob/internal/model/record"
)

// prerequisiteGraph maps each job to the single-job conditions that it may wait for. Unlike graph, it
// treats Or as And, and it has a node "<workflow>.<step>" for the start of each call.
type prerequisiteGraph map[string][]Condition

func newPrerequisiteGraph(jobs map[string]*jobRules) prerequisiteGraph {
	g := prerequisiteGraph{}
	for job, rules := range jobs {
		leaves := rules.condition.listLeaves()
		g[job] = append(g[job], leaves...)
		completions := map[string][]Condition{}
		for _, step := range rules.steps {
			node := job + "." + step.Name
			completions[step.Name] = []Condition{On(node).AnyIn(SameFire), On(step.Job(job)).AnyIn(SameFire)}
			g[job] = append(g[job], completions[step.Name]...)
			for _, parent := range step.After {
				g[node] = append(g[node], completions[parent]...)
			}
			if len(step.After) == 0 {
				g[node] = append(g[node], leaves...)
			}
		}
	}
	return g
}

// mayWaitFor reports whether any of nodes, at fire, may wait, directly or not, for target's fire at
// targetFire or a later one. A later one counts because it can be queued behind targetFire. All
// windows are evaluated in targetFire's zone.
func (g prerequisiteGraph) mayWaitFor(nodes []string, fire record.Time, target string, targetFire time.Time) bool {
	latestVisited := map[string]record.Time{}
	earliestRelevant, _ := Today.getBounds(targetFire) // no window of an earlier fire reaches targetFire
	var visit func(job string, fire record.Time) bool
	visit = func(job string, fire record.Time) bool {
		if fire < earliestRelevant || fire <= latestVisited[job] {
			return false
		}
		if latestVisited[job] = fire; job == target && fire >= record.At(targetFire) {
			return true
		}
		for _, leaf := range g[job] {
			if _, last := leaf.Window.getBounds(fire.Time().In(targetFire.Location())); visit(leaf.Job, last) {
				return true
			}
		}
		return false
	}
	return slices.ContainsFunc(nodes, func(node string) bool { return visit(node, fire) })
}

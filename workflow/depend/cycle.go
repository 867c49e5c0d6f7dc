package depend

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/shardjob/shardjob"
)

// ErrCycle means that jobs wait for each other. The error that wraps it has the path.
var ErrCycle = errors.New("the dependencies form a cycle")

// CheckCycles returns an error with the path if some of jobs, which are results of [Apply], [StartOn] or their
// Annotate functions, wait for or start each other. A cycle through another service's jobs is detected only when a run waits in it, and fails that run.
//
// A window that ends before the fire, such as yesterday, makes no cycle. Nor does an [Or] with a branch outside the
// cycle.
func CheckCycles(jobs ...shardjob.Job) error {
	rules := map[string]*jobRules{}
	var names []string
	for _, job := range jobs {
		rules[job.Name], names = decodeRules(job.Annotations), append(names, job.Name)
	}
	return newRuleIndex(rules).findAnyCycle(names...)
}

// findAnyCycle returns a cycle of waits or of starts through one of jobs.
func (index *ruleIndex) findAnyCycle(jobs ...string) error {
	err := index.getBlocked().findCycle(jobs...)
	for i := 0; err == nil && i < len(jobs); i++ {
		err = index.findStartCycle(jobs[i])
	}
	return err
}

// findStartCycle returns the path by which a run of job would start job again. It can pass through a called workflow,
// which a cycle of waits cannot.
func (index *ruleIndex) findStartCycle(job string) error {
	if rules := index.jobs[job]; rules == nil || rules.startOn == "" {
		return nil
	}
	causes := map[string]string{} // by job: the job whose run leads to its run
	for queue := []string{job}; len(queue) > 0 && causes[job] == ""; queue = queue[1:] {
		effects := slices.Clone(index.startedJobs[queue[0]])
		for _, step := range cmp.Or(index.jobs[queue[0]], &jobRules{}).steps {
			effects = append(effects, step.Job(queue[0]))
		}
		for _, effect := range effects {
			if causes[effect] == "" {
				causes[effect], queue = queue[0], append(queue, effect)
			}
		}
	}
	if causes[job] == "" {
		return nil
	}
	path := []string{job}
	for cause := causes[job]; cause != job; cause = causes[cause] {
		path = append(path, cause)
	}
	return fmt.Errorf("%w: %s", ErrCycle, strings.Join(append(path, job), " -> "))
}

// graph maps each job to the condition that must be met before it can succeed.
type graph map[string]Condition

func (g graph) addCondition(job string, c Condition) {
	if c.Job != "" || len(c.getParts()) > 0 {
		g[job] = And(append(g[job].And, c)...)
	}
}

// newGraph returns the edges of each job's rule and of each workflow's steps.
func newGraph(jobs map[string]*jobRules) graph {
	g := graph{}
	for job, rules := range jobs {
		g.addCondition(job, rules.condition)
		jobOf := map[string]string{}
		for _, step := range rules.steps {
			stepJob := step.Job(job)
			jobOf[step.Name] = stepJob
			if g.addCondition(job, On(stepJob)); step.Workflow != "" {
				continue // the called workflow can also run without this one
			}
			for _, parent := range step.After {
				g.addCondition(stepJob, On(jobOf[parent]))
			}
			if len(step.After) == 0 {
				g.addCondition(stepJob, rules.condition)
			}
		}
	}
	return g
}

// conditionNode is an And, an Or or a whole job. It is satisfied once remainingCount of its children are.
type conditionNode struct {
	remainingCount int
	parent         *conditionNode // nil for a job
	job            string
}

// findBlocked repeatedly removes each job that can succeed once the removed ones have. It returns the other jobs,
// each with the unmet part of its condition.
func (g graph) findBlocked() graph {
	blocked := maps.Clone(g)
	isSatisfiable := func(c Condition) bool { _, is := blocked[c.Job]; return !is || c.Window.isPast() }
	var queue []*conditionNode // one entry for each satisfied child
	dependents := map[string][]*conditionNode{}
	var addNodes func(c Condition, parent *conditionNode)
	addNodes = func(c Condition, parent *conditionNode) {
		switch {
		case c.Job == "":
			node := &conditionNode{remainingCount: max(len(c.And), 1), parent: parent}
			for _, part := range c.getParts() {
				addNodes(part, node)
			}
		case isSatisfiable(c):
			queue = append(queue, parent)
		default:
			dependents[c.Job] = append(dependents[c.Job], parent)
		}
	}
	for job, c := range g {
		addNodes(c, &conditionNode{remainingCount: 1, job: job})
	}
	for ; len(queue) > 0; queue = queue[1:] {
		node := queue[0]
		switch node.remainingCount--; {
		case node.remainingCount != 0:
		case node.parent != nil:
			queue = append(queue, node.parent)
		default:
			delete(blocked, node.job)
			queue = append(queue, dependents[node.job]...)
		}
	}
	for job, c := range blocked {
		blocked[job], _ = c.getUnmet(isSatisfiable)
	}
	return blocked
}

// findCycle returns a cycle through one of jobs. g must be a result of findBlocked.
func (g graph) findCycle(jobs ...string) error {
	for _, job := range jobs {
		if path := g.findPath(job, job, map[string]bool{}); path != nil {
			slices.Reverse(path)
			return fmt.Errorf("%w: %s", ErrCycle, strings.Join(path, " -> "))
		}
	}
	return nil
}

// findPath returns a non-empty path between two jobs in reverse order, or nil.
func (g graph) findPath(from, to string, seen map[string]bool) []string {
	for _, next := range g[from].ListJobs() {
		if next == to {
			return []string{to, from}
		}
		if !seen[next] {
			seen[next] = true
			if path := g.findPath(next, to, seen); path != nil {
				return append(path, from)
			}
		}
	}
	return nil
}

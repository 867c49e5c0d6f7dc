package depend

import (
	"encoding/json"
	"maps"
	"slices"
	"sync"

	"github.com/shardjob/shardjob/internal/dependency"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/workflowstore"
	"github.com/shardjob/shardjob/registry"
)

// jobRules is the decoded annotations of a job that has a rule or is a workflow. It is immutable.
type jobRules struct {
	conditionText, graphText, startOn string
	condition                         Condition            // includes startOn; empty if it is missing or invalid
	steps                             []workflowstore.Step // likewise
	// hasRenamedUpstream is set if condition has a job's new name in place of the one that was declared.
	hasRenamedUpstream bool
}

func decodeRules(annotations map[string]string) *jobRules {
	rules := &jobRules{conditionText: annotations[dependency.Annotation], graphText: annotations[workflowstore.Annotation], startOn: annotations[record.AnnotationStartOn]}
	var rule Rule
	if json.Unmarshal([]byte(rules.conditionText), &rule.Condition) == nil && rule.Validate() == nil {
		rules.condition = rule.Condition
	}
	if rules.startOn != "" {
		rules.condition = And(On(rules.startOn), rules.condition)
		rules.condition.And = slices.DeleteFunc(rules.condition.And, func(c Condition) bool { return len(c.listLeaves()) == 0 })
	}
	if graph, _ := workflowstore.DecodeGraph(annotations); graph != nil { // its driver reports a corrupt graph
		rules.steps = graph.Steps
	}
	return rules
}

// ruleIndex is the rules and workflow graphs of a namespace. It is immutable.
type ruleIndex struct {
	jobs             map[string]*jobRules
	callers          map[string][]string // by called workflow
	startedJobs      map[string][]string // by the job that they start on
	getBlocked       func() graph
	getPrerequisites func() prerequisiteGraph
}

func newRuleIndex(jobs map[string]*jobRules) *ruleIndex {
	index := &ruleIndex{
		jobs: jobs, callers: map[string][]string{}, startedJobs: map[string][]string{},
		getPrerequisites: sync.OnceValue(func() prerequisiteGraph { return newPrerequisiteGraph(jobs) }),
		getBlocked:       sync.OnceValue(func() graph { return newGraph(jobs).findBlocked() }),
	}
	for job, rules := range jobs {
		if rules.startOn != "" {
			index.startedJobs[rules.startOn] = append(index.startedJobs[rules.startOn], job)
		}
		for _, step := range rules.steps {
			if step.Workflow != "" {
				index.callers[step.Workflow] = append(index.callers[step.Workflow], job)
			}
		}
	}
	return index
}

// findCycle returns a cycle through job, whose own annotations may be newer than the stored ones.
func (index *ruleIndex) findCycle(job string, own *jobRules) error {
	stored := index.jobs[job]
	if stored != nil && stored.conditionText == own.conditionText {
		return index.getBlocked().findCycle(job)
	}
	jobs := maps.Clone(index.jobs)
	if jobs[job] = own; stored != nil {
		jobs[job] = &jobRules{condition: own.condition, steps: stored.steps}
	}
	return newGraph(jobs).findBlocked().findCycle(job)
}

// listCallChain returns workflow and its transitive callers, each before the workflows that it calls.
func (index *ruleIndex) listCallChain(workflow string) (chain []string) {
	visited := map[string]bool{}
	var visit func(string)
	visit = func(job string) {
		if visited[job] {
			return
		}
		visited[job] = true
		for _, caller := range index.callers[job] {
			visit(caller)
		}
		chain = append(chain, job)
	}
	visit(workflow)
	return chain
}

// listCallNodes returns, for each workflow in chain, the prerequisiteGraph nodes of all calls that lead from it to
// the last one.
func (index *ruleIndex) listCallNodes(chain []string) map[string][]string {
	nodes := map[string][]string{chain[len(chain)-1]: nil}
	for _, caller := range slices.Backward(chain[:len(chain)-1]) {
		var own []string
		for _, step := range index.jobs[caller].steps {
			if inner, inChain := nodes[step.Workflow]; inChain {
				own = append(append(own, caller+"."+step.Name), inner...)
			}
		}
		slices.Sort(own)
		nodes[caller] = slices.Compact(own)
	}
	return nodes
}

// ruleCache keeps the ruleIndex of the latest config revision.
type ruleCache struct {
	mu    sync.Mutex
	rev   int64
	index *ruleIndex
}

// getIndex returns the index of cache. It decodes only the annotations that have changed.
func (c *ruleCache) getIndex(cache *registry.Cache) *ruleIndex {
	c.mu.Lock()
	defer c.mu.Unlock()
	rev := cache.ConfigRev()
	if c.index == nil {
		c.index = newRuleIndex(map[string]*jobRules{})
	} else if rev == c.rev {
		return c.index
	}
	jobs := map[string]*jobRules{}
	for _, job := range cache.Jobs() {
		if job.Active == nil {
			continue
		}
		conditionText, graphText := job.Active.Annotations[dependency.Annotation], job.Active.Annotations[workflowstore.Annotation]
		if old := c.index.jobs[job.Name]; old != nil && !old.hasRenamedUpstream && old.conditionText == conditionText && old.graphText == graphText && old.startOn == job.Active.StartOn() {
			jobs[job.Name] = old.resolveNames(cache)
		} else if conditionText != "" || graphText != "" || job.Active.StartOn() != "" {
			jobs[job.Name] = decodeRules(job.Active.Annotations).resolveNames(cache)
		}
	}
	if c.rev = rev; !maps.Equal(jobs, c.index.jobs) {
		c.index = newRuleIndex(jobs)
	}
	return c.index
}

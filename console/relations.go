package console

import (
	"cmp"
	"encoding/json"
	"maps"
	"slices"

	"github.com/shardjob/shardjob/internal/dependency"
	"github.com/shardjob/shardjob/internal/workflowstore"
	"github.com/shardjob/shardjob/workflow/depend"
)

// relationKind is the setting that joins two jobs, under its name in a job file.
type relationKind string

const (
	relationDependsOn relationKind = "depends_on"
	relationStartOn   relationKind = "start_on"
	relationCall      relationKind = "workflow"
)

// relation is an edge between two jobs. In a call, Upstream is the calling workflow and Step is its step.
type relation struct {
	Kind       relationKind `json:"kind"`
	Upstream   string       `json:"upstream"`
	Downstream string       `json:"downstream"`
	Step       string       `json:"step,omitzero"`
}

// ruleText is the settings of a job from which its relations are decoded.
type ruleText struct{ condition, graph, startOn, owner string }

// jobRules is a decoded ruleText. It is immutable.
type jobRules struct {
	ruleText
	// parsedCondition is zero if the job has none, or an invalid one.
	parsedCondition depend.Condition
	relations       []relation
}

// relationIndex has the relations of a namespace. It is immutable. Its nodes are the jobs other than steps: a workflow
// has the relations of its steps.
type relationIndex struct {
	rules              map[string]*jobRules // by job, unless its ruleText is empty
	all                []relation
	incoming, outgoing map[string][]relation // by node
}

func getRuleText(j *job) ruleText {
	annotations := j.Settings.Annotations
	return ruleText{annotations[dependency.Annotation], annotations[workflowstore.Annotation], j.Settings.StartOn, j.StepOf()}
}

func decodeRules(name string, text ruleText) *jobRules {
	rules := &jobRules{ruleText: text}
	if text.startOn != "" {
		rules.relations = append(rules.relations, relation{Kind: relationStartOn, Upstream: text.startOn, Downstream: name})
	}
	var rule depend.Rule
	if json.Unmarshal([]byte(text.condition), &rule.Condition) == nil && rule.Validate() == nil {
		rules.parsedCondition = rule.Condition
		for _, upstream := range rule.Condition.ListJobs() {
			rules.relations = append(rules.relations, relation{Kind: relationDependsOn, Upstream: upstream, Downstream: name})
		}
	}
	if text.graph == "" {
		return rules
	}
	if graph, _ := workflowstore.DecodeGraph(map[string]string{workflowstore.Annotation: text.graph}); graph != nil { // its page reports the error
		for _, step := range graph.Steps {
			if step.Workflow != "" {
				rules.relations = append(rules.relations, relation{relationCall, name, step.Workflow, step.Name})
			}
		}
	}
	return rules
}

// updateRelations returns the index of jobs, which is previous if no rule has changed. previous may be nil.
func updateRelations(previous *relationIndex, jobs []*job) *relationIndex {
	if previous = cmp.Or(previous, &relationIndex{}); previous.isCurrent(jobs) {
		return previous
	}
	rules := make(map[string]*jobRules, len(previous.rules))
	for _, j := range jobs {
		text := getRuleText(j)
		if old := previous.rules[j.Name]; old != nil && old.ruleText == text {
			rules[j.Name] = old
		} else if text != (ruleText{}) {
			rules[j.Name] = decodeRules(j.Name, text)
		}
	}
	index := &relationIndex{rules: rules, incoming: map[string][]relation{}, outgoing: map[string][]relation{}}
	for _, name := range slices.Sorted(maps.Keys(rules)) {
		for _, r := range rules[name].relations {
			from, to := index.getNode(r.Upstream), index.getNode(r.Downstream)
			index.all, index.outgoing[from], index.incoming[to] = append(index.all, r), append(index.outgoing[from], r), append(index.incoming[to], r)
		}
	}
	return index
}

// isCurrent reports whether the index has exactly the rules of jobs.
func (index *relationIndex) isCurrent(jobs []*job) bool {
	ruleCount := 0
	for _, j := range jobs {
		if text := getRuleText(j); text != (ruleText{}) {
			if rules := index.rules[j.Name]; rules == nil || rules.ruleText != text {
				return false
			}
			ruleCount++
		}
	}
	return ruleCount == len(index.rules)
}

// getNode returns the workflow of a step, and any other job itself.
func (index *relationIndex) getNode(name string) string {
	if rules := index.rules[name]; rules != nil && rules.owner != "" {
		return rules.owner
	}
	return name
}

// listCallSites returns the steps that request the named job.
func (index *relationIndex) listCallSites(name string) (sites []workflowstore.CallSite) {
	if owner := index.getNode(name); owner != name {
		return []workflowstore.CallSite{workflowstore.GetOwnerSite(name, owner)}
	}
	for _, r := range index.incoming[name] {
		if r.Kind == relationCall {
			sites = append(sites, workflowstore.CallSite{Workflow: r.Upstream, Step: r.Step})
		}
	}
	return sites
}

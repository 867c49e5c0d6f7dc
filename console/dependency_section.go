package console

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/dependency"
	"github.com/shardjob/shardjob/workflow/depend"
)

// maxSectionRows limits each list of a dependencySection. The page "dependencies" has all rows.
const maxSectionRows = 12

// dependencySection is a job's rule and its direct relations.
type dependencySection struct {
	Job string `json:"-"`
	// Rule is what each run waits for.
	Rule    *ruleNode   `json:"rule,omitzero"`
	StartOn *relatedJob `json:"start_on,omitzero"`
	// Upstream has the workflows that call it and what its steps wait for. Downstream has the workflows that it calls,
	// and the jobs that wait for it or its steps.
	Upstream   []relationRow `json:"upstream,omitempty"`
	Downstream []relationRow `json:"downstream,omitempty"`
	// Omitted counts the rows that are over the limit.
	Omitted int `json:"omitted,omitzero"`
}

// ruleNode is a part of a condition: one job with its Text, or Parts that Text introduces.
type ruleNode struct {
	Text  string      `json:"text"`
	Job   *relatedJob `json:"job,omitzero"`
	Parts []ruleNode  `json:"parts,omitempty"`
}

// relatedJob is the state of a job that another job's page names.
type relatedJob struct {
	Name string `json:"name"`
	// Badges is empty if no such job exists.
	Badges []admin.State `json:"states"`
	Last   *admin.Fire   `json:"last,omitzero"`
	Next   time.Time     `json:"next,omitzero"`
}

// relationRow is a relation, with the state of the job at its other end.
type relationRow struct {
	relation
	Job relatedJob `json:"job"`
	// Text follows the name of Job.
	Text string `json:"text"`
}

// Describe returns the relation as a sentence without its period.
func (r relation) Describe() string { return r.Downstream + " " + r.describeDownstream() }

// describeDownstream returns the words that follow the name of r.Downstream.
func (r relation) describeDownstream() string {
	switch {
	case r.Kind == relationStartOn:
		return "starts when " + r.Upstream + " succeeds"
	case r.Kind == relationCall:
		return fmt.Sprintf("is called by step %s of %s", r.Step, r.Upstream)
	case r.Upstream == r.Downstream:
		return "waits for its own earlier fires"
	}
	return "waits for " + r.Upstream
}

// describeUpstream returns the words that follow the name of r.Upstream.
func (r relation) describeUpstream() string {
	if r.Kind == relationCall {
		return fmt.Sprintf("calls %s in its step %s", r.Downstream, r.Step)
	}
	return "is needed by " + r.Downstream
}

// getBriefSummary returns the fields of a summary that its Badges need. It decodes no fire.
func (j *job) getBriefSummary() jobSummary {
	return jobSummary{Name: j.Name, State: j.State, Running: j.running, Waiting: j.waiting, Paused: j.Paused, ProblemKind: j.ProblemKind, StepOf: j.StepOf()}
}

func (p *page) describeRelatedJob(name string) relatedJob {
	j := p.snapshot.byName[name]
	if j == nil {
		return relatedJob{Name: name}
	}
	return relatedJob{name, j.getBriefSummary().Badges(), j.Last, j.Next}
}

// buildDependencySection returns nil for a job that has no relation.
func (p *page) buildDependencySection(j *job) *dependencySection {
	index := p.snapshot.relations
	s := &dependencySection{Job: j.Name}
	if rules := index.rules[j.Name]; rules != nil && len(rules.parsedCondition.ListJobs()) > 0 {
		s.Rule = new(p.describeCondition(rules.parsedCondition))
	}
	if j.Settings.StartOn != "" {
		s.StartOn = new(p.describeRelatedJob(j.Settings.StartOn))
	}
	node := index.getNode(j.Name)
	// Rule and StartOn have the job's own conditions.
	upstream := slices.DeleteFunc(slices.Clone(index.incoming[j.Name]), func(r relation) bool { return r.Downstream == j.Name && r.Kind != relationCall })
	downstream := slices.DeleteFunc(slices.Clone(index.outgoing[node]), func(r relation) bool {
		return node != j.Name && r.Upstream != j.Name || index.getNode(r.Downstream) == j.Name
	})
	if s.Rule == nil && s.StartOn == nil && len(upstream)+len(downstream) == 0 {
		return nil
	}
	buildRows := func(relations []relation, getName, describe func(relation) string) (rows []relationRow) {
		s.Omitted += max(0, len(relations)-maxSectionRows)
		for _, r := range sortBySeverity(p.snapshot, relations, getName)[:min(len(relations), maxSectionRows)] {
			rows = append(rows, relationRow{r, p.describeRelatedJob(getName(r)), describe(r)})
		}
		return rows
	}
	s.Upstream = buildRows(upstream, getUpstream, relation.describeUpstream)
	s.Downstream = buildRows(downstream, getDownstream, relation.describeDownstream)
	return s
}

func getUpstream(r relation) string   { return r.Upstream }
func getDownstream(r relation) string { return r.Downstream }

// sortBySeverity returns a copy of list that is stably sorted by the problem of each element's job. Jobs that do not
// exist come first, and waiting jobs follow those with a problem.
func sortBySeverity[T any](s *snapshot, list []T, getName func(T) string) []T {
	buckets := make([][]T, len(problemsBySeverity)+1)
	for _, element := range list {
		rank := 0
		if j := s.byName[getName(element)]; j != nil {
			if rank = j.severityRank; j.ProblemKind == "" && !j.waiting {
				rank++
			}
		}
		buckets[rank] = append(buckets[rank], element)
	}
	return slices.Concat(buckets...)
}

// describeCondition puts a valid condition into words.
func (p *page) describeCondition(c depend.Condition) ruleNode {
	if c.Job != "" {
		return ruleNode{Text: describeWindow(c), Job: new(p.describeRelatedJob(c.Job))}
	}
	parts, text := c.And, "all of these hold"
	if len(parts) == 0 {
		parts, text = c.Or, "one of these holds"
	}
	if len(parts) == 1 {
		return p.describeCondition(parts[0])
	}
	node := ruleNode{Text: text}
	for _, part := range parts {
		node.Parts = append(node.Parts, p.describeCondition(part))
	}
	return node
}

// windowPhrases are relative to the waiting run's fire time.
var windowPhrases = map[string]string{
	dependency.ThisHour: "in the same hour", dependency.Today: "on the same day", dependency.Yesterday: "on the day before",
	dependency.LastWeek: "in the week before", dependency.LastMonth: "in the month before",
}

// describeWindow returns the words that follow the name of a single-job condition's job.
func describeWindow(c depend.Condition) string {
	window, _ := dependency.ParseWindow(string(c.Window)) // decodeRules has validated it
	if window.Name == dependency.SameFire {
		return "has succeeded for the same fire time"
	}
	phrase := cmp.Or(windowPhrases[window.Name], "in the "+formatWindowLength(window.Length)+" up to the fire time")
	if c.All {
		return "has succeeded for every fire " + phrase
	}
	return "has succeeded for at least one fire " + phrase
}

// formatWindowLength formats length exactly, without the units that are zero.
func formatWindowLength(length time.Duration) string {
	var parts []string
	for _, unit := range []struct {
		size time.Duration
		name string
	}{{24 * time.Hour, "d"}, {time.Hour, "h"}, {time.Minute, "min"}, {time.Second, "s"}, {time.Millisecond, "ms"}} {
		if count := length / unit.size; count > 0 {
			parts, length = append(parts, fmt.Sprintf("%d %s", count, unit.name)), length%unit.size
		}
	}
	return strings.Join(parts, " ")
}

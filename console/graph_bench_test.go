package console

import (
	"fmt"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/workflowstore"
	"github.com/shardjob/shardjob/workflow"
	"github.com/shardjob/shardjob/workflow/depend"
)

// startLargeWorkflows starts one instance with jobs and workflows, and waits until it holds itemCount items.
func startLargeWorkflows(b *testing.B, itemCount int, jobs []shardjob.Job, workflows ...workflow.Workflow) (*cluster.Cluster, *site) {
	c, config := cluster.New(b), newConfig("a")
	config.LeaseTTL = 30 * time.Second
	instance := c.Prepare(config, jobs...)
	for _, w := range workflows {
		checkNoError(b, workflow.Register(instance.Scheduler, w))
	}
	instance.Start(b.Context())
	s := serveCluster(b, c)
	s.waitForBody("api/instances", fmt.Sprintf(`"held":%d`, itemCount))
	return c, s
}

// BenchmarkDependencyPages has 10,000 jobs: a hub, 4,999 jobs that each wait for it and for two others, and 500 workflows
// with 9 steps each.
func BenchmarkDependencyPages(b *testing.B) {
	jobs := []shardjob.Job{{Name: "hub", Handler: cluster.Succeed}}
	for i := 1; i < scaleCount(5000); i++ {
		condition := depend.And(depend.On("hub"), depend.On(jobs[i-1].Name), depend.On(jobs[i/2].Name))
		jobs = append(jobs, must(depend.Annotate(shardjob.Job{Name: fmt.Sprintf("job-%04d", i), Handler: cluster.Succeed}, depend.Rule{Condition: condition})))
	}
	workflows := make([]workflow.Workflow, scaleCount(500))
	for i := range workflows {
		workflows[i].Name = fmt.Sprintf("flow-%03d", i)
		for step := range 9 {
			workflows[i].Steps = append(workflows[i].Steps, workflow.Step{Name: fmt.Sprint("step-", step), Handler: cluster.Succeed})
		}
		if i > 0 {
			workflows[i].Steps = append(workflows[i].Steps, workflow.Step{Name: "call", Workflow: workflows[i/2].Name})
		}
	}
	c, _ := startLargeWorkflows(b, len(jobs)+10*len(workflows), jobs, workflows...)
	middle := jobs[len(jobs)/2].Name
	measurePages(b, c, map[string]benchmarkPage{
		"grouped-jobs":    {"jobs", `id="collapsed-flow-001"`},
		"all-steps":       {"jobs?steps=all", `id="job-flow-001.step-0"`},
		"namespace-graph": {"dependencies", "<svg"},
		"hub-graph":       {"dependencies?job=hub", "job-0001"},
		"job-graph":       {"dependencies?job=" + middle, "job?job=hub"},
		"hub":             {"job?job=hub", "job-0001"},
		"workflow":        {"workflow?job=flow-001", "step-8"},
	})
}

// BenchmarkWorkflowPage has a failed run of the largest graph, whose steps have two items each.
func BenchmarkWorkflowPage(b *testing.B) {
	w := workflow.Workflow{Name: "flow", Steps: []workflow.Step{{Name: "s0", Shards: 2, Handler: cluster.Succeed}}}
	for i := 1; i < scaleCount(workflowstore.MaxSteps); i++ {
		w.Steps = append(w.Steps, workflow.Step{Name: fmt.Sprint("s", i), After: []string{fmt.Sprint("s", (i-1)/8)}, Shards: 2, Handler: cluster.Succeed})
	}
	w.Steps[1].Handler = failWith("no input")
	c, s := startLargeWorkflows(b, 2*len(w.Steps)+1, nil, w)
	c.RequireOutcome(c.SendTrigger("flow", admin.TriggerOptions{}), admin.Failed)
	s.waitForBody("api/jobs", `"troubled":2,`)
	measurePages(b, c, map[string]benchmarkPage{
		"workflow":   {"workflow?job=flow", "failure-source"},
		"other-part": {"workflow?job=flow&page=20&step=" + w.Steps[len(w.Steps)-1].Name, "job=flow." + w.Steps[len(w.Steps)-1].Name},
		"jobs":       {"jobs", "no input"},
	})
}

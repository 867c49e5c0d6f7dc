package console

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/workflow"
	"github.com/shardjob/shardjob/workflow/depend"
)

// startDependentJobs starts a job "report" that waits for the failed job "import", and a relation of each other kind.
func startDependentJobs(t *testing.T) *cluster.Cluster {
	c := cluster.New(t)
	instance := c.Prepare(newConfig("a"), shardjob.Job{Name: "import", Handler: failWith("the bank's file is missing")},
		shardjob.Job{Name: "rates", Cron: "0 0 29 2 *", Handler: cluster.Succeed}, shardjob.Job{Name: "unrelated", Handler: cluster.Succeed})
	checkNoError(t, instance.Register(must(depend.Apply(instance.Scheduler, shardjob.Job{Name: "report", Handler: cluster.Succeed}, depend.Rule{Condition: depend.And(
		depend.On("import").AllIn(depend.Today),
		depend.Or(depend.On("rates").AnyIn(depend.Last(90*time.Minute)), depend.On("nightly.rates"), depend.On("absent"), depend.On("report").AnyIn(depend.Yesterday)),
	)}))))
	checkNoError(t, instance.Register(must(depend.StartOn(instance.Scheduler, shardjob.Job{Name: "mail", Handler: cluster.Succeed}, "report"))))
	checkNoError(t, workflow.Register(instance.Scheduler, workflow.Workflow{Name: "nightly", Steps: []workflow.Step{{Name: "rates", Handler: cluster.Succeed}}}))
	checkNoError(t, workflow.Register(instance.Scheduler, workflow.Workflow{Name: "close", Steps: []workflow.Step{{Name: "call", Workflow: "nightly"}}}))
	instance.Start(t.Context())
	c.RequireOutcome(c.SendTrigger("import", admin.TriggerOptions{}), admin.Failed)
	c.SendTrigger("report", admin.TriggerOptions{})
	return c
}

func TestAWaitingJobShowsItsRuleAndItsUpstreamJobs(t *testing.T) {
	t.Parallel()
	s := serveCluster(t, startDependentJobs(t))
	checkElement(t, s.waitForBody("jobs?show=waiting", `id="job-report"`, `href="dependencies"`), "job-report", `badge waiting`)
	body := s.waitForBody("job?job=report", "badge failing")
	checkElement(t, body, "dependencies", "all of these hold", "one of these holds",
		`<a href="job?job=import">import</a> has succeeded for every fire on the same day`, "badge failing", `href="fire?fire=`,
		"has succeeded for at least one fire in the 1 h 30 min up to the fire time",
		`<a href="job?job=nightly.rates">nightly.rates</a> has succeeded for the same fire time`,
		"<b>absent</b>", "not registered", "mail</a> starts when report succeeds")
	checkElement(t, body, "main", `!shardjob/depends`)
	checkElement(t, s.waitForBody("job?job=mail"), "dependencies", "It starts each time that", `href="job?job=report"`, "badge waiting")
	checkElement(t, s.waitForBody("workflow?job=nightly"), "dependencies", "close</a> calls nightly in its step call", "report</a> waits for nightly.rates")
	checkElement(t, s.waitForBody("job?job=nightly.rates"), "dependencies", "report</a> waits for nightly.rates", "!calls")
	checkElement(t, s.waitForBody("job?job=unrelated"), "main", `!id="dependencies"`)

	for job, want := range map[string]string{
		"report": "[absent close import mail nightly rates report]", "": "[absent close import mail nightly rates report]",
		"nightly.rates": "[close mail nightly report]", "absent": "[absent mail report]", "unrelated": "[unrelated]",
	} {
		var names []string
		for _, n := range decodeData[dependenciesPage](t, s.waitForBody("api/dependencies?job="+job)).Nodes {
			names = append(names, n.Name)
		}
		if slices.Sort(names); fmt.Sprint(names) != want {
			t.Errorf("the graph of %q has %v, want %s", job, names, want)
		}
		s.waitForBody("dependencies?job="+job, "<h1>Dependencies")
	}
	body = s.waitForBody("dependencies?job=report")
	checkElement(t, body, "graph", "relation-depends_on", "<title>mail starts when report succeeds", "<title>nightly is called by step call of close")
	checkElement(t, body, "node-report", "data-focus", "waiting", `href="job?job=report"`)
	checkElement(t, body, "node-import", "failing", `href="dependencies?job=import"`)
	if status, _ := s.get("dependencies?job=misspelled"); status != 404 {
		t.Errorf("an unknown job: got status %d, want 404", status)
	}
	if *screenshots != "" {
		b := newBrowser(t, s)
		for name, path := range map[string]string{"job-waiting": "job?job=report", "dependencies": "dependencies?job=report"} {
			b.open(path)
			b.checkLayout(name)
		}
	}
}

func TestALimitedDependencyGraphKeepsTheJobsWithAProblem(t *testing.T) {
	t.Parallel()
	const dependentCount = relationsPerPage + 5
	c := cluster.New(t)
	jobs := []shardjob.Job{{Name: "hub", Handler: cluster.Succeed}}
	for i := range dependentCount {
		jobs = append(jobs, must(depend.Annotate(shardjob.Job{Name: fmt.Sprintf("job-%02d", i), Handler: failWith("no input")}, depend.Rule{Condition: depend.On("hub")})))
	}
	c.Start(newConfig("a"), jobs...)
	c.RequireOutcome(c.SendTrigger("job-54", admin.TriggerOptions{}), admin.Failed)
	s := serveCluster(t, c)
	s.waitForBody("api/jobs", `"troubled":1,`)
	body := s.waitForBody("dependencies?job=hub", `id="partial"`, "55 in all")
	checkElement(t, body, "node-hub", fmt.Sprintf("%d more", dependentCount-maxJobsPerDirection+1))
	checkElement(t, body, "node-job-54", "failing")
	checkElement(t, s.waitForBody("dependencies?job=hub&page=2"), "relations", "job-53 waits for hub")
	checkElement(t, s.waitForBody("job?job=hub"), "dependencies", "job-54", fmt.Sprintf("lists %d more", dependentCount-maxSectionRows))
}

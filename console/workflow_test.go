package console

import (
	"context"
	"errors"
	"fmt"
	"html"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/chromedp/chromedp"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/workflow"
	"github.com/shardjob/shardjob/workflow/depend"
)

// startWorkflows starts one instance with workflows, and a console.
func startWorkflows(t testing.TB, workflows ...workflow.Workflow) (*cluster.Cluster, *site) {
	c := cluster.New(t)
	instance := c.Prepare(newConfig("a"))
	for _, w := range workflows {
		checkNoError(t, workflow.Register(instance.Scheduler, w))
	}
	instance.Start(t.Context())
	return c, serveCluster(t, c)
}

// findElement returns the HTML of the element with id, which must not contain another with its tag, or "".
func findElement(body, id string) string {
	match := regexp.MustCompile(`<(\w+)[^>]* id="` + regexp.QuoteMeta(id) + `"`).FindStringSubmatchIndex(body)
	if match == nil {
		return ""
	}
	element, _, _ := strings.Cut(body[match[0]:], "</"+body[match[2]:match[3]]+">")
	return html.UnescapeString(element)
}

// checkElement checks that the element with id contains each of parts, and no part that starts with "!".
func checkElement(t *testing.T, body, id string, parts ...string) {
	t.Helper()
	element := findElement(body, id)
	for _, part := range parts {
		if text, isExcluded := strings.CutPrefix(part, "!"); element == "" || strings.Contains(element, text) == isExcluded {
			t.Errorf("the element %q does not match %q: %s", id, part, element)
		}
	}
}

func TestAFailureInACalledWorkflowLeadsToTheOutermostCaller(t *testing.T) {
	t.Parallel()
	var isFixed atomic.Bool
	load := func(_ context.Context, s *shardjob.Shard) error {
		if s.Item == 2 && !isFixed.Load() {
			return errors.New("the disk is full")
		}
		return nil
	}
	c, s := startWorkflows(t,
		workflow.Workflow{Name: "inner", Steps: []workflow.Step{{Name: "load", Shards: 4, Handler: load}}},
		workflow.Workflow{Name: "middle", Steps: []workflow.Step{{Name: "call-inner", Workflow: "inner"}}},
		workflow.Workflow{Name: "outer", Steps: []workflow.Step{{Name: "call-middle", Workflow: "middle"}}},
		workflow.Workflow{Name: "other", Steps: []workflow.Step{{Name: "call-inner", Workflow: "inner"}}})
	fireTime := time.Date(2020, 1, 1, 0, 0, 0, 0, time.UTC)
	for _, name := range []string{"other", "outer"} { // both call inner with the same fire time
		c.RequireOutcome(c.SendTrigger(name, admin.TriggerOptions{ID: "by-" + name, FireTime: fireTime}), admin.Failed)
	}
	const resume = "shardjob rerun outer --fire 2020-01-01T00:00:00Z --request by-outer "
	s.waitForBody("api/jobs", `"troubled":5`)
	body := s.waitForBody("workflow?job=inner", resume)
	checkElement(t, body, "outcome", "the disk is full", resume)
	checkElement(t, body, "callers", "job=outer&request=by-outer", "outer, step call-middle", "middle, step call-inner", "!other")
	checkElement(t, body, "node-load", "failed · 3/4 items")
	checkElement(t, body, "commands", resume)
	list := s.waitForBody("jobs")
	for _, name := range []string{"outer", "middle", "inner", "inner.load"} {
		checkElement(t, list, "job-"+name, resume)
	}
	stepLink := regexp.MustCompile(`href="([^"]+)"`).FindStringSubmatch(findElement(body, "failed-step"))[1]
	stepPage := s.waitForBody(stepLink, resume)
	checkElement(t, stepPage, "callers", "outer, step call-middle", "inner, step load")

	call := must(c.Admin.WorkflowRun(t.Context(), "other", admin.WorkflowQuery{})).Steps[0].Request
	checkElement(t, s.waitForBody("workflow?job=inner&request="+call), "outcome", "shardjob rerun other ", "!outer")

	firstRun := decodeData[workflowPage](t, s.waitForBody("api/workflow?job=inner")).Run
	isFixed.Store(true)
	c.RequireOutcome(must(c.Admin.Rerun(t.Context(), "outer", admin.RerunOptions{FireTime: fireTime, Request: "by-outer"})), admin.Succeeded)
	checkElement(t, s.waitForBody("workflow?job=inner", "succeeded · 4/4 items"), "fire-runs", "First run", "Rerun 1")
	body = s.waitForBody("workflow?job=inner&run=" + firstRun.ID)
	checkElement(t, body, "node-load", "failed · 3/4 items")
	checkElement(t, body, "outcome", "the disk is full", "!shardjob rerun")
}

func TestEachRunHasItsOwnErrorAndTheNewestIsTheDefault(t *testing.T) {
	t.Parallel()
	var isFixed atomic.Bool
	c, s := startWorkflows(t, workflow.Workflow{Name: "flow", Steps: []workflow.Step{{Name: "load", Handler: func(_ context.Context, s *shardjob.Shard) error {
		if isFixed.Load() {
			return nil
		}
		return fmt.Errorf("no file for day %d", s.FireTime.Day())
	}}}})
	for day, id := range []string{"older", "newer"} {
		c.RequireOutcome(c.SendTrigger("flow", admin.TriggerOptions{ID: id, FireTime: time.Date(2020, 1, day+1, 0, 0, 0, 0, time.UTC)}), admin.Failed)
	}
	s.waitForBody("workflow?job=flow", "no file for day 2")
	body := s.waitForBody("workflow?job=flow&request=older", "no file for day 1")
	checkElement(t, body, "outcome", "no file for day 1", "--request older")
	checkElement(t, body, "main", "!no file for day 2", "!--request newer")
	checkElement(t, body, "other-failure", "request=newer")

	isFixed.Store(true)
	c.RequireOutcome(must(c.Admin.Rerun(t.Context(), "flow", admin.RerunOptions{Request: "older"})), admin.Succeeded)
	s.waitForBody("workflow?job=flow&request=older", `class="node succeeded"`, `id="fire-runs"`)
	body = s.waitForBody("workflow?job=flow")
	checkElement(t, body, "graph", "Run of 2020-01-02", `class="node failed`)
	checkElement(t, body, "outcome", "no file for day 2", "--request newer")
	for _, id := range []string{"x", "other:20200101T000000Z:0"} {
		if status, _ := s.get("workflow?job=flow&run=" + id); status != 400 {
			t.Errorf("run=%s: got status %d, want 400", id, status)
		}
	}
}

func TestARunThatTimedOutOnADependencyHasItsReason(t *testing.T) {
	t.Parallel()
	c := cluster.New(t)
	instance := c.Prepare(newConfig("a"))
	job := must(depend.Apply(instance.Scheduler, shardjob.Job{Name: "flow"}, depend.Rule{Condition: depend.On("absent"), Timeout: time.Millisecond}))
	checkNoError(t, workflow.Register(instance.Scheduler, workflow.Workflow{Job: job, Steps: []workflow.Step{{Name: "load", Handler: cluster.Succeed}}}))
	instance.Start(t.Context())
	c.RequireOutcome(c.SendTrigger("flow", admin.TriggerOptions{}), admin.TimedOut)
	body := serveCluster(t, c).waitForBody("workflow?job=flow", `id="outcome"`)
	checkElement(t, body, "outcome", "waiting for the success of absent", "shardjob rerun flow")
	checkElement(t, body, "rule", "absent", "not registered")
}

// newWideWorkflow returns a workflow whose step "load" is far to the right of the first step, and far below it.
func newWideWorkflow(load shardjob.Handler) workflow.Workflow {
	w := workflow.Workflow{Name: "flow", Steps: []workflow.Step{{Name: "alert", When: workflow.OnFailure, Handler: cluster.Succeed}}}
	var parent []string
	for i := range 5 {
		name := fmt.Sprintf("reconcile-the-ledger-of-region-%d-with-its-bank-statement", i)
		w.Steps, parent = append(w.Steps, workflow.Step{Name: name, After: parent, Handler: cluster.Succeed}), []string{name}
	}
	for i := range 7 {
		w.Steps = append(w.Steps, workflow.Step{Name: fmt.Sprint("export-", i), After: parent, Handler: cluster.Succeed})
	}
	w.Steps = append(w.Steps, workflow.Step{Name: "load", After: parent, Shards: 4, Handler: load},
		workflow.Step{Name: "publish", After: []string{"load"}, Handler: cluster.Succeed})
	return w
}

func TestTheGraphOpensOnTheFailedStepWhosePagesLeadBackToTheRun(t *testing.T) {
	t.Parallel()
	gate := make(chan struct{})
	c, s := startWorkflows(t, newWideWorkflow(func(ctx context.Context, s *shardjob.Shard) error {
		if s.Item != 2 {
			return nil
		}
		select {
		case <-gate:
		case <-ctx.Done():
		}
		return errors.New("the warehouse is read-only")
	}))
	c.SendTrigger("flow", admin.TriggerOptions{})
	body := s.waitForBody("workflow?job=flow", "data-focus><title>load: running · 3/4 items", `UTC <span class="badge running">`)
	checkElement(t, body, "node-load", `class="progress"`)
	close(gate)
	body = s.waitForBody("workflow?job=flow", `id="failed-step"`, "3 of 4 items, 1 failed")
	checkElement(t, body, "node-alert", "succeeded · on any failure")
	checkElement(t, body, "node-publish", "interrupted · not started", "!failure-source")
	checkElement(t, body, "timeline", "after the rest of the graph")
	if got, want := strings.Count(body, `<path class="edge`), 13; got != want {
		t.Errorf("the graph has %d edges, want %d: none leads to the step alert", got, want)
	}

	b := newBrowser(t, s)
	b.open("jobs")
	b.checkLayout("jobs-steps")
	b.runActions(chromedp.EmulateViewport(375, 700))
	b.click("#job-flow th a")
	checkScript := func(description, expression string) {
		t.Helper()
		if got := b.evaluate(expression); got != "true" {
			t.Errorf("%s: got %s", description, got)
		}
	}
	const isInView = `(({left, top, right, bottom}) => [[left + 9, top + 9], [right - 9, bottom - 9]].every(
		(point) => document.elementFromPoint(...point)?.closest("#node-load")))(document.getElementById("node-load").getBoundingClientRect())`
	checkScript("the failed step is in view on a phone", isInView)
	b.checkLayout("workflow-failed")
	b.runActions(chromedp.EmulateViewport(1280, 700))
	b.open("workflow?job=flow")
	checkScript("the failed step is in view", isInView)
	checkScript("an interrupted step has another outline", `["load", "publish"].map((name) =>
		getComputedStyle(document.querySelector("#node-" + name + " .box")).strokeDasharray).join() === "none,4px, 3px"`)
	checkScript("each text fits its node", `[...document.querySelectorAll(".node text")].every((text) =>
		text.getBoundingClientRect().right < text.parentNode.querySelector(".box").getBoundingClientRect().right)`)
	b.evaluate(`document.getElementById("graph-view").scrollLeft = 40`)
	b.waitForUpdate()
	checkScript("an update keeps the user's position", `document.getElementById("graph-view").scrollLeft === 40`)
	b.runActions(chromedp.EmulateViewport(1000, 700))
	testbed.WaitUntil(t, "the failed step to be in view after a resize", func() bool { return b.evaluate(isInView) == "true" })
	b.click("#node-load")
	b.waitForText("h1", "Fire at")
	b.click("#callers a")
	b.waitForText("#outcome", "the warehouse is read-only")
}

func TestALargeGraphIsDrawnAroundItsFocus(t *testing.T) {
	t.Parallel()
	w := workflow.Workflow{Name: "flow"}
	var parent []string
	for i := range 2 * maxDrawnSteps {
		name := fmt.Sprint("s", i)
		w.Steps, parent = append(w.Steps, workflow.Step{Name: name, After: parent, Remote: true}), []string{name}
	}
	_, s := startWorkflows(t, w)
	body := s.waitForBody("workflow?job=flow&step=s290&page=3", "150 more steps are not drawn")
	checkElement(t, body, "graph", `id="node-s150"`, `id="node-s299"`, `!id="node-s149"`)
	checkElement(t, body, "node-s290", "data-focus")
	checkElement(t, body, "timeline", ">s200<", "step=s299", "!>s199<")
}

package console

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"strings"
	"testing"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/workflow"
)

func failWith(message string) shardjob.Handler {
	return func(context.Context, *shardjob.Shard) error { return errors.New(message) }
}

func TestTheJobListGroupsStepsUnderTheirWorkflow(t *testing.T) {
	t.Parallel()
	many := workflow.Workflow{Name: "many"}
	for i := range jobsPerPage {
		many.Steps = append(many.Steps, workflow.Step{Name: fmt.Sprintf("s%02d", i), Handler: cluster.Succeed})
	}
	c, s := startWorkflows(t, many,
		workflow.Workflow{Name: "many-b", Steps: []workflow.Step{{Name: "one", Handler: cluster.Succeed}}}, // sorts between many and its steps
		workflow.Workflow{Name: "zone", Steps: []workflow.Step{{Name: "extract", Handler: cluster.Succeed}, {Name: "load", Handler: failWith("the disk is full")}}})
	c.RequireOutcome(c.SendTrigger("zone.load", admin.TriggerOptions{}), admin.Failed) // its workflow has no problem
	checkNoError(t, c.Admin.Pause(t.Context(), "zone.load"))
	checkNoError(t, c.Admin.Pause(t.Context(), "many.s07"))
	s.waitForBody("api/jobs", `"total":56,"troubled":1,`, `{"name":"paused","jobs":2}`)

	rowPattern := regexp.MustCompile(`<tbody id="(?:job-)?([^"]+)"`)
	for query, want := range map[string]string{
		"":                 "zone zone.load many many.s07 many-b",
		"show=trouble":     "steps-zone zone.load",
		"show=paused":      "steps-zone zone.load steps-many many.s07",
		"show=workflows":   "many many-b zone",
		"q=zone":           "zone zone.load",
		"q=extract":        "steps-zone zone.extract",
		"q=zone&steps=all": "zone zone.load zone.extract",
		"steps=all&page=2": "steps-many many.s46 many.s47 many.s48 many.s49 many-b many-b.one",
	} {
		var rows []string
		for _, match := range rowPattern.FindAllStringSubmatch(s.waitForBody("jobs?"+query), -1) {
			rows = append(rows, match[1])
		}
		if got := strings.Join(rows, " "); got != want {
			t.Errorf("%q has the rows %s, want %s", query, got, want)
		}
	}
	body := s.waitForBody("jobs", "1 of 56 jobs")
	checkElement(t, body, "job-zone.load", "badge failing", "badge paused", "the disk is full")
	checkElement(t, body, "collapsed-many", "49 steps without a problem", `href="job?job=many.s00"`, "q=many.&steps=all")
	for query, want := range map[string]string{"": "50 of 56", "page=2": "6 of 56", "steps=collapsed": "5 of 56"} {
		if o := decodeData[overview](t, s.waitForBody("api/jobs?"+query)); fmt.Sprint(len(o.Jobs), " of ", o.Paging.Total) != want {
			t.Errorf("api/jobs?%s has %d of %d jobs, want %s", query, len(o.Jobs), o.Paging.Total, want)
		}
	}
	if status, _ := s.get("jobs?steps=none"); status != 400 {
		t.Errorf("steps=none: got status %d, want 400", status)
	}
}

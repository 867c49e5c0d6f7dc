//go:build unix

package main

import (
	"strings"
	"testing"

	"github.com/shardjob/shardjob/admin"
)

func TestStatusShowsBranchesFailedTasksAndAMissedDeadline(t *testing.T) {
	term, _ := startClusterRunner(t, `
jobs: [{name: late, cron: "@every 1s", deadline: 1s, shell: sleep 600}]
workflows:
  - name: flow
    steps:
      - {name: list, shell: '"$SHARDJOB_CTL" output "[1, 2, 3]"'}
      - {name: load, after: list, for_each: list, shell: 'test "$SHARDJOB_TASK" != 2 -o -e fixed || exit 9'}
      - {name: idle, after: list, if: {step: list, output: "[]"}, shell: "true"}`)
	term.requireSuccess("workflow", "graph", "flow").requireOutput(`if list outputs "[]"`, "for each element of list")
	term.requireExitCode(1, "trigger", "flow", "--wait")
	term.requireSuccess("workflow", "status", "flow").requireOutput("2 of 3 tasks succeeded, 1 failed", "Failed tasks of step load", "exit status 9")
	term.requireSuccess("status", "flow.load").requireOutput("2 of 3 tasks succeeded, 1 failed", "Failed tasks of the fire at", "exit status 9")
	term.writeFile("fixed", "")
	term.requireSuccess("rerun", "flow", "--wait")
	term.requireSuccess("workflow", "status", "flow").requireOutput("3 of 3 tasks succeeded", "condition_not_met")

	term.waitForCommandOutput("missed its deadline", "jobs", "late")
	term.requireSuccess("status", "late").requireOutput("Missed deadline")
}

func TestDownstreamBackfillIsPlannedStoppedAndResumed(t *testing.T) {
	term, _ := startClusterRunner(t, `
jobs:
  - {name: extract, cron: "0 0 1 1 *", shell: 'echo "extract $SHARDJOB_FIRE_DATE" >>starts'}
  - {name: report, start_on: extract, shell: 'until [ -e go ]; do sleep 0.1; done; echo "report $SHARDJOB_FIRE_DATE" >>starts'}
  - {name: unrelated, shell: "true"}`)
	backfill := func(flags ...string) []string {
		return append([]string{"backfill", "extract", "--from", "2020-01-01", "--through", "2021-01-01"}, flags...)
	}
	term.requireSuccess("status", "report").requireOutput("when extract succeeds")
	term.requireSuccess("check", "jobs.yaml").requireOutput("after extract")
	term.requireSuccess("jobs", "report").requireOutput("after extract")
	term.requireSuccess(backfill("--dry-run")...).requireOutput("2021-01-01 00:00:00 UTC", "--downstream adds 1 job")
	plan := decodeJSON[admin.DownstreamPlan](term.requireSuccess(backfill("--downstream", "--dry-run", "--json")...))
	if len(plan.Jobs) != 2 || len(plan.Jobs[1].Fires) != 2 || term.readFile("starts") != "" {
		t.Fatalf("plan = %+v with the starts %q, expected 2 fires of 2 jobs and no start", plan, term.readFile("starts"))
	}

	term.requireExitCode(5, backfill("--downstream", "--id", "b", "--timeout", "1ms")...).requireOutput("4 fires of 2 jobs", "shardjob wait extract b")
	term.waitForCommandOutput("b, from extract: 2 of 4 fires succeeded", "status", "report")
	term.requireExitCode(3, "stop", "unrelated", "--request", "b")
	term.requireSuccess("stop", "extract", "--request", "b", "--wait").requireOutput("extract: stopped")
	term.requireExitCode(1, "wait", "extract", "b").requireOutput("shardjob backfill extract --resume b")
	term.writeFile("go", "")
	term.requireSuccess("backfill", "extract", "--resume", "b").requireOutput("4/4 fires", "extract: succeeded")
	if got := strings.Fields(term.readFile("starts")); strings.Join(got, " ") != "extract 2020-01-01 extract 2021-01-01 report 2020-01-01 report 2021-01-01" {
		t.Errorf("the runs were %q, expected each fire once, in dependency order", got)
	}
}

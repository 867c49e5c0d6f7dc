//go:build unix

package main

import (
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/shardjob/shardjob/internal/testing/testbed"
)

// TestAnUpgradeAndARollbackKeepTheDataDirectory follows "Upgrade" in docs/operations.md, from the last release.
func TestAnUpgradeAndARollbackKeepTheDataDirectory(t *testing.T) {
	t.Parallel()
	current := newTerminal(t)
	released := current.withEnv()
	released.binary = testbed.BuildReleasedProgram(t, "./cmd/shardjob")
	current.writeFile("jobs.yaml", `jobs:
  - {name: tick, cron: "* * * * * *", misfire: run-all, shell: 'echo "$SHARDJOB_FIRE_UNIX" >>starts'}
  - {name: report, cron: "@daily", shell: "echo the report"}`)
	waitForNextStart := func() {
		before := current.readFile("starts")
		testbed.WaitUntil(t, "another start", func() bool { return current.readFile("starts") != before })
	}

	runner := released.startProcess("run", "jobs.yaml")
	waitForNextStart()
	released.requireSuccess("trigger", "report", "--wait")
	released.requireSuccess("pause", "report")
	current.requireSuccess("check", "jobs.yaml")
	current.requireSuccess("backup", "before-upgrade.backup")
	for _, term := range []*terminal{current, released} {
		stopRunner(t, runner)
		runner = term.startProcess("run", "jobs.yaml")
		waitForNextStart()
		term.requireSuccess("status", "report").requireOutput("paused")
		term.requireSuccess("runs", "report").requireOutput("succeeded")
		term.requireSuccess("trigger", "report", "--wait")
		term.requireSuccess("logs", "report").requireOutput("the report")
	}
	stopRunner(t, runner)

	fires := strings.Fields(current.readFile("starts"))
	first, _ := strconv.Atoi(fires[0]) // an invalid one fails the comparison
	var expected []string
	for i := range fires {
		expected = append(expected, strconv.Itoa(first+i))
	}
	if !slices.Equal(fires, expected) {
		t.Errorf("the started fires are %q, want each second once", fires)
	}
	current.requireSuccess("restore", "before-upgrade.backup", "--data-dir", "restored")
	current.startRunner("jobs.yaml", "--data-dir", "restored", "--previous-state", "ignore")
	current.requireSuccess("status", "report").requireOutput("paused")
}

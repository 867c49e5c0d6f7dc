//go:build unix

package main

import (
	"strings"
	"testing"
)

func TestTwoFilesWithDifferentScriptsUnderOneJobName(t *testing.T) {
	t.Parallel()
	term := newTerminal(t, newClusterEnv(t)...)
	term.writeFile("a.yaml", "jobs:\n- {name: cleanup, shards: 4, shell: echo team-a >> output}\n")
	term.writeFile("b.yaml", "jobs:\n- {name: cleanup, shards: 4, shell: echo team-b >> output}\n")
	incumbent := term.startRunner("a.yaml", "--instance-id", "a")
	term.waitForCommandOutput("manual", "jobs")
	challenger := term.startRunner("b.yaml", "--instance-id", "b")

	waitForProcessOutput(t, incumbent, "does not run on instance b")
	waitForProcessOutput(t, challenger, "a different task has that name on instance a")
	term.requireSuccess("status", "cleanup").requireOutput("Conflict", "instance b")
	term.requireSuccess("jobs").requireOutput("conflict")
	term.requireSuccess("trigger", "cleanup", "--wait")
	if dump := term.requireSuccess("dump", "cleanup").String(); strings.Contains(dump, "team-") {
		t.Errorf("etcd holds script text: %s", dump)
	}

	// To the runners this is also a rolling deploy of a changed script.
	stopRunner(t, incumbent)
	term.requireSuccess("trigger", "cleanup", "--wait")
	if got, want := term.readFile("output"), strings.Repeat("team-a\n", 4)+strings.Repeat("team-b\n", 4); got != want {
		t.Errorf("output = %q, want %q", got, want)
	}
}

//go:build unix

package main

import (
	"fmt"
	"testing"
)

// A supervisor resolves its working directory, so the runner is given the release's own path.
func TestStateFollowsTheCurrentReleaseLink(t *testing.T) {
	t.Parallel()
	term := newTerminal(t)
	deployRelease := func(number int) (file string) {
		term.runScript(fmt.Sprintf("mkdir -p releases/%d/config; ln -sfn releases/%[1]d current", number))
		file = fmt.Sprintf("releases/%d/config/jobs.yaml", number)
		term.writeFile(file, fmt.Sprintf("jobs: [{name: purge, shell: echo %d}]", number))
		return file
	}
	runner := term.startRunner(deployRelease(1))
	term.requireSuccess("pause", "purge")
	stopRunner(t, runner)
	checkPurgeState(term, "paused", deployRelease(2))
	term.runScript("rm -r releases/1 releases/2")
	checkPurgeState(term, "paused", deployRelease(3))

	// A project with other jobs does not share the data directory when the link points to it.
	term.startRunner("releases/3/config/jobs.yaml")
	file := deployRelease(4)
	term.writeFile(file, "jobs: [{name: report, shell: echo}]")
	waitForProcessOutput(t, term.startProcess("run", file), "joined the namespace")
}

func TestUnrelatedProjectWithASharedJobNameIsNotRefused(t *testing.T) {
	term, dataDirectory := createPausedProject(t)
	term.writeFile("same-task.yaml", "jobs: [{name: purge, shell: echo purged}, {name: report, shell: echo}]")
	term.requireExitCode(1, "run", "same-task.yaml").requireOutput(dataDirectory, "paused=true")
	term.writeFile("same-names.yaml", "jobs: [{name: purge, shell: echo edited}]")
	term.requireExitCode(1, "run", "same-names.yaml").requireOutput(dataDirectory, "paused=true")

	term.writeFile("unrelated.yaml", "jobs: [{name: purge, shell: echo other}, {name: report, shell: echo}]")
	checkPurgeState(term, "manual", "unrelated.yaml")
}

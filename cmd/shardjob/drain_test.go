//go:build unix

package main

import (
	"testing"

	"github.com/shardjob/shardjob/internal/testing/testbed"
)

// drainJobs has an at-most-once job that runs until the file "go" exists, and a repeatable job that
// runs until it is cancelled.
const drainJobs = `
jobs:
  - {name: backup, at_most_once: true, shell: '` + blockingScript + `'}
  - {name: repeatable, shell: 'sleep 600'}`

// startDrain starts a runner of drainJobs, triggers both jobs as request "r", and sends SIGTERM.
func startDrain(term *terminal, flags ...string) *testbed.Process {
	term.writeFile("jobs.yaml", drainJobs)
	runner := term.startRunner("jobs.yaml", flags...)
	term.requireSuccess("trigger", "backup", "--id", "r")
	term.requireSuccess("trigger", "repeatable", "--id", "r")
	term.waitForStarts("false\n")
	term.waitForCommandOutput("running", "runs", "repeatable")
	runner.Terminate()
	return runner
}

// The default drain timeout of 20 s elapses once, for both runners.
func TestDefaultDrainWaitsForAtMostOnceRunsUntilASecondSignal(t *testing.T) {
	t.Parallel()
	completing, cancelled := newTerminal(t, newClusterEnv(t)...), newTerminal(t, newClusterEnv(t)...)
	completingRunner, cancelledRunner := startDrain(completing), startDrain(cancelled)
	for _, term := range []*terminal{completing, cancelled} {
		term.waitForCommandOutput("pending", "runs", "repeatable")
		term.requireSuccess("runs", "backup").requireOutput("running")
	}
	waitForProcessOutput(t, completingRunner, "waiting for at-most-once runs")

	if completing.writeFile("go", ""); completingRunner.Wait() != 0 {
		t.Errorf("the runner exited with %d, want 0", completingRunner.Wait())
	}
	completing.requireSuccess("runs", "backup").requireOutput("succeeded")

	stopRunner(t, cancelledRunner)
	cancelled.requireSuccess("runs", "backup").requireOutput("interrupted")
}

func TestExplicitDrainTimeoutCancelsAtMostOnceRuns(t *testing.T) {
	t.Parallel()
	term := newTerminal(t, newClusterEnv(t)...)
	if runner := startDrain(term, "--drain-timeout", "100ms"); runner.Wait() != 0 {
		t.Errorf("the runner exited with %d, want 0", runner.Wait())
	}
	term.requireSuccess("runs", "backup").requireOutput("interrupted")
}

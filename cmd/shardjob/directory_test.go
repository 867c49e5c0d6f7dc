//go:build unix

package main

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/shardjob/shardjob/internal/testing/testbed"
)

func reloadRunner(t *testing.T, runner *testbed.Process) {
	t.Helper()
	previousCount := strings.Count(runner.Output(), "msg=reloaded")
	runner.Signal(syscall.SIGHUP)
	testbed.WaitUntil(t, "the reload", func() bool { return strings.Count(runner.Output(), "msg=reloaded") > previousCount })
}

// waitForHealth waits until the metric shardjob_healthy of the runner at address is want.
func waitForHealth(t *testing.T, address, token, want string) {
	t.Helper()
	testbed.WaitUntilNoError(t, "shardjob_healthy "+want, func() error {
		request, _ := http.NewRequestWithContext(t.Context(), http.MethodGet, "http://"+address+"/metrics", nil)
		request.Header.Set("Authorization", "Bearer "+token)
		response, err := http.DefaultClient.Do(request)
		if err != nil {
			return err
		}
		defer response.Body.Close()
		body, _ := io.ReadAll(response.Body)
		for line := range strings.Lines(string(body)) {
			if strings.HasPrefix(line, "shardjob_healthy") && strings.HasSuffix(line, " "+want+"\n") {
				return nil
			}
		}
		return fmt.Errorf("the metric has another value, or is missing from the response with status %s", response.Status)
	})
}

func TestDirectoryRunsThroughMovesErrorsAndRestarts(t *testing.T) {
	t.Parallel()
	const (
		token = "a-token-of-over-16-characters"
		tick  = `jobs: [{name: tick, cron: "* * * * * *", misfire: run-all, shell: 'echo "$SHARDJOB_FIRE_TIME" >>fires'}]`
	)
	term, address := newTerminal(t, append(newClusterEnv(t), "SHARDJOB_HTTP_TOKEN="+token)...), testbed.ReserveAddr(t)
	listFires := func() []string { return strings.Fields(term.readFile("jobs.d/fires")) }
	waitForNextFire := func() {
		count := len(listFires())
		testbed.WaitUntil(t, "the next fire", func() bool { return len(listFires()) > count })
	}
	term.runScript("mkdir jobs.d")
	term.requireExitCode(1, "run", "jobs.d").requireOutput("has no .yaml or .yml file")
	term.writeFile("jobs.d/a.yaml", tick)
	term.writeFile("jobs.d/b.yaml", "\n"+tick)
	term.requireExitCode(1, "run", "jobs.d").requireOutput("jobs.d/b.yaml:2: ", "already used at jobs.d/a.yaml:1")

	term.writeFile("jobs.d/b.yaml", "jobs: [{name: settle, start_on: tick, paused: true, shell: echo}]")
	runner := term.startRunner("jobs.d", "--listen", address)
	term.requireSuccess("jobs", "settle").requireOutput("paused")
	term.requireSuccess("resume", "settle")
	term.waitForCommandOutput("succeeded", "runs", "settle")

	term.runScript("mv jobs.d/a.yaml jobs.d/c.yaml")
	reloadRunner(t, runner)
	waitForNextFire()
	term.writeFile("jobs.d/c.yaml", tick+"\n]")
	term.writeFile("jobs.d/d.yaml", "jobs: [{name: added, shell: echo}]")
	reloadRunner(t, runner)
	waitForProcessOutput(t, runner, `its last valid version stays in effect" file=jobs.d/c.yaml`)
	waitForHealth(t, address, token, "0")
	term.waitForCommandOutput("manual", "jobs", "added")

	stopRunner(t, runner)
	runner = term.startProcess("run", "jobs.d", "--listen", address)
	waitForNextFire()
	waitForHealth(t, address, token, "0")
	term.requireSuccess("jobs", "--state", "paused", "--json").requireOutput("[]")

	// A new machine has no last valid version, and must not take a duplicate for the job that runs.
	term.writeFile("jobs.d/c.yaml", tick)
	term.writeFile("jobs.d/a.yaml", "jobs: [{name: tick, shell: echo duplicate}]")
	other := term.startProcess("run", "jobs.d", "--data-dir", "other")
	waitForProcessOutput(t, other, `runs none of its jobs" file=jobs.d/a.yaml`)
	term.waitForCommandOutput(`"instances":2`, "status", "added", "--json")

	term.runScript("rm jobs.d/a.yaml")
	reloadRunner(t, runner)
	waitForHealth(t, address, token, "1")
	fires := listFires()
	first, _ := time.Parse(time.RFC3339, fires[0])
	for i, fire := range fires {
		if got, err := time.Parse(time.RFC3339, fire); err != nil || got.Sub(first) != time.Duration(i)*time.Second {
			t.Fatalf("a fire was lost or doubled: %s", fires)
		}
	}
}

func TestStateFollowsAFileIntoItsDirectoryAndBack(t *testing.T) {
	term, _ := createPausedProject(t)
	term.runScript("echo 'jobs: [{name: other, shell: echo}]' >proj/other.yaml; echo 'jobs: [' >proj/invalid.yaml")
	term.requireExitCode(1, "run", "proj").requireOutput("proj/invalid.yaml has 1 error")
	term.runScript("rm proj/invalid.yaml; mkdir jobs.d; mv proj/*.yaml jobs.d")
	checkPurgeState(term, "paused", "jobs.d")
	checkPurgeState(term, "paused", "jobs.d/jobs.yaml")
}

func TestDirectoryOfFilesWithSeparateStatesIsRefused(t *testing.T) {
	term, dataDirectory := createPausedProject(t)
	term.writeFile("proj/other.yaml", "jobs: [{name: other, shell: echo}]")
	stopRunner(t, term.startRunner("proj/other.yaml"))
	term.requireExitCode(1, "run", "proj").requireOutput(dataDirectory, "paused=true", "continues with", "other.yaml-")
	term.requireExitCode(1, "run", "proj", "--data-dir", dataDirectory).requireOutput("other.yaml-", "--previous-state")
	checkPurgeState(term, "paused", "proj", "--previous-state", "import")
	checkPurgeState(term, "paused", "proj")
}

func TestImportKeepsAResumeAndATimedPause(t *testing.T) {
	t.Parallel()
	term := newTerminal(t)
	term.writeFile("jobs.yaml", "jobs: [{name: resumed, paused: true, shell: echo}, {name: timed, shell: echo}]")
	runner := term.startRunner("jobs.yaml")
	term.requireSuccess("resume", "resumed")
	term.requireSuccess("pause", "timed", "--for", "1h")
	stopRunner(t, runner)

	cluster := term.withEnv(newClusterEnv(t)...)
	cluster.startRunner("jobs.yaml", "--previous-state", "import")
	cluster.requireSuccess("jobs", "resumed").requireOutput("manual")
	cluster.requireSuccess("status", "timed").requireOutput("paused", "until")
}

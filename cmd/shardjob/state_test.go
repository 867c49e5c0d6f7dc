//go:build unix

package main

import (
	"crypto/sha256"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/shardjob/shardjob/internal/testing/testbed"
)

// runScript runs a shell script in the terminal's home directory.
func (term *terminal) runScript(script string) {
	term.t.Helper()
	cmd := exec.Command("/bin/sh", "-ec", script)
	cmd.Dir = term.home
	testbed.RunProcess(term.t, cmd)
}

// createProject writes proj/jobs.yaml and returns its default data directory, which does not exist yet.
func createProject(term *terminal) (dataDirectory string) {
	term.runScript("mkdir proj")
	term.writeFile("proj/jobs.yaml", "jobs: [{name: purge, shell: echo purged}]\n")
	home, err := filepath.EvalSymlinks(term.home)
	if err != nil {
		term.t.Fatal(err)
	}
	digest := sha256.Sum256([]byte(filepath.Join(home, "proj/jobs.yaml")))
	return filepath.Join(term.home, fmt.Sprintf(".local/state/shardjob/data/jobs.yaml-%x", digest[:4]))
}

// createPausedProject is createProject followed by a run in which the job "purge" is paused.
func createPausedProject(t *testing.T) (term *terminal, dataDirectory string) {
	t.Parallel()
	term = newTerminal(t)
	dataDirectory = createProject(term)
	runner := term.startRunner("proj/jobs.yaml")
	term.requireSuccess("pause", "purge")
	stopRunner(t, runner)
	return term, dataDirectory
}

// checkPurgeState starts a runner, checks the state of the job "purge" and stops the runner.
func checkPurgeState(term *terminal, want, file string, flags ...string) {
	term.t.Helper()
	runner := term.startRunner(file, flags...)
	term.requireSuccess("jobs", "purge").requireOutput(want)
	stopRunner(term.t, runner)
}

func TestStateFollowsTheJobFile(t *testing.T) {
	term, _ := createPausedProject(t)
	for _, step := range []struct{ script, file string }{
		{"mv proj proj2", "proj2/jobs.yaml"},
		{"mv proj2/jobs.yaml 'proj2/my jobs.yml'", "proj2/my jobs.yml"},
		{"ln -s proj2 current", "current/my jobs.yml"},
		{"rm current; echo '# edited' >>'proj2/my jobs.yml'", "proj2/my jobs.yml"},
		{"chmod a-w proj2", "proj2/my jobs.yml"},
	} {
		term.runScript(step.script)
		checkPurgeState(term, "paused", step.file)
	}
	term.runScript(`chmod u+w proj2; test "$(ls -A proj2)" = 'my jobs.yml'`)

	// Another project at the original path does not get the data directory that is named after it.
	term.runScript("mkdir proj; echo 'jobs: [{name: report, shell: echo}]' >proj/jobs.yaml")
	term.startRunner("proj/jobs.yaml")
	term.requireExitCode(3, "status", "purge")
}

func TestMovedAndEditedFileIsRefusedUntilItsDataDirectoryIsGiven(t *testing.T) {
	term, dataDirectory := createPausedProject(t)
	term.runScript("mv proj proj2; echo '# edited' >>proj2/jobs.yaml")
	term.requireExitCode(1, "run", "proj2/jobs.yaml").requireOutput("--data-dir "+dataDirectory, `job "purge" has paused=true`)
	checkPurgeState(term, "paused", "proj2/jobs.yaml", "--data-dir", dataDirectory)
	checkPurgeState(term, "paused", "proj2/jobs.yaml")
}

func TestCopiedProjectDoesNotDropOrShareAPause(t *testing.T) {
	term, dataDirectory := createPausedProject(t)
	term.runScript("cp -pR proj copy; cp -pR proj third")
	term.requireExitCode(1, "run", "copy/jobs.yaml").requireOutput(dataDirectory, "--previous-state")
	original := term.startRunner("proj/jobs.yaml")
	term.requireExitCode(1, "run", "copy/jobs.yaml").requireOutput(dataDirectory, "paused=true")
	stopRunner(t, original)

	checkPurgeState(term, "manual", "copy/jobs.yaml", "--previous-state", "ignore")
	checkPurgeState(term, "manual", "copy/jobs.yaml")
	checkPurgeState(term, "paused", "third/jobs.yaml", "--previous-state", "import")
	checkPurgeState(term, "paused", "proj/jobs.yaml")
}

func TestProjectsWithTheSameJobNamesRunSideBySide(t *testing.T) {
	t.Parallel()
	term := newTerminal(t)
	createProject(term)
	term.startRunner("proj/jobs.yaml")
	term.runScript("cp -pR proj copy")
	waitForProcessOutput(t, term.startProcess("run", "copy/jobs.yaml"), "joined the namespace")
}

func TestAddingOrRemovingEndpointsDoesNotDropAPause(t *testing.T) {
	term, dataDirectory := createPausedProject(t)
	cluster := term.withEnv(newClusterEnv(t)...)
	cluster.requireExitCode(1, "run", "proj/jobs.yaml").requireOutput(dataDirectory, "paused=true", "--previous-state import")
	cluster.requireExitCode(1, "run", "proj/jobs.yaml", "--data-dir", dataDirectory).requireOutput("paused=true")
	cluster.requireExitCode(1, "run", "proj/jobs.yaml", "--data-dir", "new").requireOutput(dataDirectory)
	term.requireExitCode(1, "run", "proj/jobs.yaml", "--data-dir", "new").requireOutput(dataDirectory)
	checkPurgeState(cluster, "paused", "proj/jobs.yaml", "--previous-state", "import")

	// The import happens once, also if the flag stays in a service definition.
	cluster.requireSuccess("resume", "purge")
	checkPurgeState(cluster, "manual", "proj/jobs.yaml", "--previous-state", "import")
	checkPurgeState(cluster, "manual", "proj/jobs.yaml")

	term.requireExitCode(1, "run", "proj/jobs.yaml").requireOutput("--endpoints " + testbed.GetSharedEtcd(t).Endpoint())
	checkPurgeState(term, "paused", "proj/jobs.yaml", "--previous-state", "ignore")
	cluster.requireExitCode(1, "run", "proj/jobs.yaml").requireOutput("paused=true")
	cluster.requireExitCode(2, "run", "proj/jobs.yaml", "--previous-state", "keep").requireOutput(`"keep"`, "import")
}

func TestAddingEndpointsIsRefusedOnlyForStateThatAffectsRuns(t *testing.T) {
	t.Parallel()
	term := newTerminal(t)
	term.writeFile("plain.yaml", "jobs: [{name: plain, shell: echo}]")
	term.writeFile("sync.yaml", `jobs: [{name: sync, shell: '"$SHARDJOB_CTL" checkpoint 5'}]`)
	for _, job := range []string{"plain", "sync"} {
		runner := term.startRunner(job + ".yaml")
		term.requireSuccess("trigger", job, "--wait")
		if job == "sync" {
			term.requireSuccess("trigger", job, "--at", "in 1h")
			term.requireSuccess("disable", "spare-host", "--force")
		}
		stopRunner(t, runner)
	}
	cluster := term.withEnv(newClusterEnv(t)...)
	cluster.requireExitCode(1, "run", "sync.yaml").requireOutput("checkpoints", "open requests", "spare-host is disabled")
	if output := cluster.startRunner("plain.yaml").Output(); !strings.Contains(output, "previous_data_dir=") {
		t.Errorf("the log does not name the previous data directory:\n%s", output)
	}
}

// extractReleasedDataDirectory is createProject with a data directory that commit 4ef06df wrote.
// In it, the job "purge" has run once and is paused.
func extractReleasedDataDirectory(t *testing.T) (term *terminal, dataDirectory string) {
	t.Parallel()
	term = newTerminal(t)
	dataDirectory = createProject(term)
	if err := os.MkdirAll(dataDirectory, 0o700); err != nil {
		t.Fatal(err)
	}
	testbed.RunProcess(t, exec.Command(testbed.RequireProgram(t, "tar"), "-xzmf", "testdata/data-4ef06df.tar.gz", "-C", dataDirectory))
	return term, dataDirectory
}

func TestReleasedDataDirectoryIsFoundAndThenFollowsTheFile(t *testing.T) {
	term, _ := extractReleasedDataDirectory(t)
	runner := term.startRunner("proj/jobs.yaml")
	term.requireSuccess("jobs").requireOutput("paused")
	if endpoint := endpointPattern.FindStringSubmatch(runner.Output())[1]; !strings.HasPrefix(endpoint, "unix://") {
		t.Errorf("the endpoint is %s, want a Unix socket", endpoint)
	}
	stopRunner(t, runner)
	term.runScript("mv proj proj2")
	checkPurgeState(term, "paused", "proj2/jobs.yaml")
}

func TestReleasedDataDirectoryIsNamedAfterAMoveOrWithEndpoints(t *testing.T) {
	term, dataDirectory := extractReleasedDataDirectory(t)
	term.withEnv(newClusterEnv(t)...).requireExitCode(1, "run", "proj/jobs.yaml").requireOutput(dataDirectory, "paused=true")
	term.runScript("mv proj proj2; mv proj2/jobs.yaml proj2/renamed.yaml")
	term.requireExitCode(1, "run", "proj2/renamed.yaml").requireOutput("--data-dir "+dataDirectory, "paused=true")

	term.writeFile("unrelated.yaml", "jobs: [{name: report, shell: echo}]")
	term.startRunner("unrelated.yaml")
}

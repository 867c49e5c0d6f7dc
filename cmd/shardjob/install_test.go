//go:build unix

package main

import (
	"flag"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/shardjob/shardjob/internal/testing/testbed"
)

var install = flag.Bool("install", false, "also test go install, which compiles every dependency anew")

func runExample(t *testing.T, term *terminal) {
	example, err := os.ReadFile("../../examples/jobs.yaml")
	if err != nil {
		t.Fatal(err)
	}
	term.writeFile("jobs.yaml", string(example))
	runner := term.startRunner("jobs.yaml")
	term.requireSuccess("trigger", "nightly", "--wait")
	term.requireSuccess("logs", "nightly.extract").requireOutput("[item 3] extracting part 3 of batch-")
	term.requireSuccess("trigger", "flaky", "--wait")
	term.requireSuccess("logs", "flaky").requireOutput("attempt 1\n", "[attempt 2] attempt 2\n")
	term.waitForCommandOutput("item 3 of 4", "logs", "report")

	// The summary for a past time waits until the report for that time is backfilled.
	const past = "2020-01-01 00:00"
	waiting := term.startProcess("trigger", "summary", "--fire-time", past, "--beside", "--wait")
	term.waitForCommandOutput("waiting", "runs", "summary", "--fire", past)
	term.requireSuccess("backfill", "report", "--from", past, "--through", past)
	if waiting.Wait() != 0 {
		t.Error("the summary did not succeed")
	}
	stopRunner(t, runner)
}

func TestTheExampleRunsWithNoFlags(t *testing.T) {
	t.Parallel()
	runExample(t, newTerminal(t))
}

func TestInstalledFromAGitURL(t *testing.T) {
	if !*install {
		t.Skip("it takes minutes; give -install")
	}
	git, scratch := testbed.RequireProgram(t, "git"), t.TempDir()
	repo := filepath.Join(scratch, "shardjob.git")
	downloads := filepath.Join(strings.TrimSpace(testbed.RunProcess(t, exec.Command("go", "env", "GOMODCACHE"))), "cache", "download")
	env := append(os.Environ(),
		"GOMODCACHE="+filepath.Join(scratch, "modules"), "GOBIN="+scratch, "GOFLAGS=-modcacherw", "GOTOOLCHAIN=local",
		"GOPROXY=file://"+downloads, "GONOPROXY=github.com/shardjob", "GOSUMDB=off", "GOVCS=*:git",
		"GIT_ALLOW_PROTOCOL=file", "GIT_CONFIG_COUNT=1",
		"GIT_CONFIG_KEY_0=url.file://"+repo+".insteadOf", "GIT_CONFIG_VALUE_0=https://github.com/shardjob/shardjob")
	run := func(dir string, args ...string) {
		cmd := exec.Command(args[0], args[1:]...)
		cmd.Dir, cmd.Env = dir, env
		if output, err := cmd.CombinedOutput(); err != nil {
			t.Fatalf("%q: %v\n%s", args, err, output)
		}
	}
	// Snapshot the working tree, including uncommitted changes.
	run(scratch, git, "init", "--bare", repo)
	run("../..", git, "--git-dir", repo, "--work-tree", ".", "add", ".")
	run("../..", git, "--git-dir", repo, "--work-tree", ".", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "Snapshot")
	run(scratch, "go", "install", "github.com/shardjob/shardjob/cmd/shardjob@latest")

	term := newTerminal(t)
	term.binary = filepath.Join(scratch, "shardjob")
	term.requireSuccess("--version").requireOutput("v0.0.0-")
	runExample(t, term)
}

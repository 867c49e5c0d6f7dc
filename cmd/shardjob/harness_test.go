//go:build unix

package main

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

// terminal simulates one user's shell. Its private home directory is also the commands' working directory.
type terminal struct {
	t            testing.TB
	binary, home string
	env          []string
	input        string // the commands' standard input
}

func newTerminal(t testing.TB, env ...string) *terminal {
	home := t.TempDir()
	return &terminal{t, testbed.BuildProgram(t, "."), home, append([]string{"HOME=" + home, "PATH=/usr/bin:/bin", "TZ=Asia/Tokyo"}, env...), ""}
}

// newClusterEnv returns the environment variables for a new namespace of the shared etcd.
func newClusterEnv(t testing.TB) []string {
	return []string{"SHARDJOB_ENDPOINTS=" + testbed.GetSharedEtcd(t).Endpoint(), "SHARDJOB_NAMESPACE=" + testbed.NewNamespace(t)}
}

func (term *terminal) withEnv(env ...string) *terminal {
	return &terminal{term.t, term.binary, term.home, slices.Concat(term.env, env), term.input}
}

func (term *terminal) withInput(input string) *terminal {
	return &terminal{term.t, term.binary, term.home, term.env, input}
}

func (term *terminal) writeFile(name, text string) {
	term.t.Helper()
	if err := os.WriteFile(filepath.Join(term.home, name), []byte(text), 0o600); err != nil {
		term.t.Fatal(err)
	}
}

// readFile returns "" if the file does not exist.
func (term *terminal) readFile(name string) string {
	data, _ := os.ReadFile(filepath.Join(term.home, name))
	return string(data)
}

func (term *terminal) newCommand(ctx context.Context, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, term.binary, args...)
	cmd.Dir, cmd.Env = term.home, term.env
	if term.input != "" {
		cmd.Stdin = strings.NewReader(term.input)
	}
	return cmd
}

func (term *terminal) startProcess(args ...string) *testbed.Process {
	return testbed.StartProcess(term.t, term.newCommand(context.Background(), args...))
}

type commandResult struct {
	t              testing.TB
	args           []string
	stdout, stderr string
	code           int
}

func (r commandResult) String() string {
	return fmt.Sprintf("shardjob %q exited with %d:\n%s%s", r.args, r.code, r.stdout, r.stderr)
}

func (term *terminal) runCommand(args ...string) commandResult {
	term.t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), testbed.WaitTimeout)
	defer cancel()
	var stdout, stderr strings.Builder
	cmd := term.newCommand(ctx, args...)
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := cmd.Run(); cmd.ProcessState == nil {
		term.t.Fatal(err)
	}
	return commandResult{term.t, args, stdout.String(), stderr.String(), cmd.ProcessState.ExitCode()}
}

func (term *terminal) requireExitCode(code int, args ...string) commandResult {
	term.t.Helper()
	r := term.runCommand(args...)
	if r.code != code {
		term.t.Fatalf("want exit code %d, but %v", code, r)
	}
	return r
}

func (term *terminal) requireSuccess(args ...string) commandResult {
	term.t.Helper()
	return term.requireExitCode(0, args...)
}

func (r commandResult) requireOutput(substrings ...string) commandResult {
	r.t.Helper()
	for _, substring := range substrings {
		if !strings.Contains(r.stdout+r.stderr, substring) {
			r.t.Fatalf("want %q, but %v", substring, r)
		}
	}
	return r
}

func decodeJSON[T any](r commandResult) (value T) {
	r.t.Helper()
	if err := json.Unmarshal([]byte(r.stdout), &value); err != nil {
		r.t.Fatalf("%v, from %v", err, r)
	}
	return value
}

// waitForCommandOutput repeats a command until it succeeds and prints substring.
func (term *terminal) waitForCommandOutput(substring string, args ...string) {
	term.t.Helper()
	testbed.WaitUntilNoError(term.t, substring, func() error {
		if r := term.runCommand(args...); r.code != 0 || !strings.Contains(r.stdout, substring) {
			return fmt.Errorf("%v", r)
		}
		return nil
	})
}

func waitForProcessOutput(t testing.TB, p *testbed.Process, substring string) {
	t.Helper()
	testbed.WaitUntil(t, "the output "+substring, func() bool { return p.Exited() || strings.Contains(p.Output(), substring) })
	if !strings.Contains(p.Output(), substring) {
		t.Fatalf("%v has ended without %q", p, substring)
	}
}

// startRunner starts a runner and waits until all its jobs are assigned.
func (term *terminal) startRunner(file string, flags ...string) *testbed.Process {
	term.t.Helper()
	p := term.startProcess(append([]string{"run", file, "--lease-ttl", "5s"}, flags...)...)
	waitForProcessOutput(term.t, p, "joined the namespace")
	want := len(decodeJSON[struct{ Jobs []struct{} }](term.requireSuccess("check", file, "--json")).Jobs)
	testbed.WaitUntilNoError(term.t, "the jobs", func() error {
		r := term.requireSuccess("jobs", "--json", "--state", "scheduled,continuous,manual,paused")
		if len(decodeJSON[[]admin.Job](r)) < want {
			return fmt.Errorf("%v", r)
		}
		return nil
	})
	return p
}

func stopRunner(t testing.TB, p *testbed.Process) {
	t.Helper()
	if p.Terminate(); p.Wait() != 0 {
		t.Fatalf("the runner exited with %d", p.Wait())
	}
}

// blockingScript runs until the file "go" exists.
const blockingScript = `echo started; echo "$SHARDJOB_RECOVERED" >>starts; until [ -e go ]; do sleep 0.1; done; echo finished`

func (term *terminal) waitForStarts(want string) {
	term.t.Helper()
	testbed.WaitUntil(term.t, fmt.Sprintf("the starts %q", want), func() bool { return term.readFile("starts") == want })
}

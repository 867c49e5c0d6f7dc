//go:build linux || darwin

package shell_test

import (
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/task"
	"github.com/shardjob/shardjob/task/internal/tasktest"
	"github.com/shardjob/shardjob/task/shell"
)

func TestFactsArriveAsText(t *testing.T) {
	t.Parallel()
	s, dir := tasktest.NewShard(), t.TempDir()
	s.Parameter = "$(touch pasted); `touch pasted` \"ü\"\n'"
	log, err := tasktest.Run(t, shell.Config{
		Script: `echo "$SHARDJOB_ITEM/$SHARDJOB_COUNT $SHARDJOB_FIRE_TIME $SHARDJOB_RUN_ID $SHARDJOB_TOKEN $REGION $PWD"
			printf %s "$SHARDJOB_PARAMETER" >&2; ls; cat`,
		Dir: dir, Env: map[string]string{"REGION": "eu"},
	}, s)
	if want := "2/4 2027-03-04T05:06:07Z " + s.RunID() + " 77 eu " + dir + "\n" + s.Parameter; err != nil || log != want {
		t.Errorf("got %q, %v; want %q", log, err, want)
	}
}

func TestACommandIsNotReadByAShell(t *testing.T) {
	t.Parallel()
	log, err := tasktest.Run(t, shell.Config{Command: []string{"echo", "$HOME", "*; exit 1"}}, tasktest.NewShard())
	if err != nil || log != "$HOME *; exit 1\n" {
		t.Errorf("got %q, %v", log, err)
	}
}

func TestFailuresNameTheirCause(t *testing.T) {
	t.Parallel()
	for want, config := range map[string]shell.Config{
		"signal: killed":        {Script: "kill -9 $$"},
		`"echo" is not in PATH`: {Command: []string{"echo"}, Environment: task.Environment{Env: map[string]string{"PATH": t.TempDir()}}},
		"./absent":              {Command: []string{"./absent"}},
		"the working directory": {Script: "true", Dir: filepath.Join(t.TempDir(), "absent")},
		"unknown user":          {Script: "true", User: "no-such-user"},
		"SHELL_TEST_UNSET":      {Script: "true", Environment: task.Environment{Secrets: map[string]task.Secret{"A": {Env: "SHELL_TEST_UNSET"}}}},
	} {
		_, err := tasktest.Run(t, config, tasktest.NewShard())
		tasktest.AssertError(t, err, want)
	}
}

func TestSecretsAndOutputStayOutOfErrorsLogsAndCheckpoints(t *testing.T) {
	t.Setenv("OTHER_JOBS_SECRET", "inherited-value")
	t.Setenv("SAME_VALUE", "inherited-value")
	shell.Config{Script: "true", Secrets: map[string]task.Secret{"A": {Env: "OTHER_JOBS_SECRET"}}}.Handler()
	s := tasktest.NewShard()
	log, err := tasktest.Run(t, shell.Config{
		Script:  `env; set -x; "$SHARDJOB_CTL" checkpoint "at $KEY"; "$SHARDJOB_CTL" output "$SAME_VALUE"; exit 3`,
		Secrets: map[string]task.Secret{"KEY": tasktest.NewSecret(t, "s3cr3t-value")},
	}, s)
	const refusal = " contains a secret, which etcd would store unencrypted"
	const want = "exit status 3; SHARDJOB_CTL: the checkpoint" + refusal + "\nthe output" + refusal
	if err == nil || err.Error() != want || s.Checkpoint() != nil || s.Output() != nil {
		t.Errorf("got %v, the checkpoint %q and the output %q", err, s.Checkpoint(), s.Output())
	}
	if strings.Contains(log, "s3cr3t") || strings.Contains(log, "inherited-value") || strings.Contains(log, "OTHER_JOBS_SECRET") ||
		!strings.Contains(log, "KEY=[secret]") || !strings.Contains(log, "the checkpoint contains a secret") {
		t.Error("the log shows a secret, or lacks the mask or the refusal")
	}
}

func TestAScriptSavesACheckpointWhileItRunsAndWhenStopped(t *testing.T) {
	t.Parallel()
	s := tasktest.NewShard()
	attempt := tasktest.Start(t, shell.Config{Grace: time.Hour, Script: `
		trap '"$SHARDJOB_CTL" checkpoint "row 2"; exit 0' TERM
		echo "row 1" | "$SHARDJOB_CTL" checkpoint
		echo saved; while :; do sleep 0.05; done`}, s)
	attempt.WaitForLog("saved")
	if got := string(s.Checkpoint()); got != "row 1" {
		t.Errorf("the checkpoint is %q", got)
	}
	attempt.Cancel(shardjob.ErrDrained)
	if _, err := attempt.Wait(); !errors.Is(err, shardjob.ErrDrained) {
		t.Errorf("a stopped script that exits with 0 gave %v", err)
	}

	log, err := tasktest.Run(t, shell.Config{Script: `set -e; dirname "$SHARDJOB_CTL"
		for i in 1 2 3 4 5; do "$SHARDJOB_CTL" checkpoint $i & done; wait
		"$SHARDJOB_CTL" output "$SHARDJOB_CHECKPOINT of $SHARDJOB_CHECKPOINT_RUN_ID"; "$SHARDJOB_CTL" checkpoint ""`}, s)
	if err != nil || string(s.Output()) != "row 2 of "+s.RunID() || s.Checkpoint() != nil {
		t.Errorf("got %v, the output %q and the checkpoint %q", err, s.Output(), s.Checkpoint())
	}
	if _, err := os.Stat(strings.TrimSpace(log)); !errors.Is(err, os.ErrNotExist) {
		t.Errorf("the attempt's directory %q remains: %v", log, err)
	}
}

func TestARefusedValueFailsAScriptThatIgnoresIt(t *testing.T) {
	t.Parallel()
	_, err := tasktest.Run(t, shell.Config{Script: `yes | head -c 40000 | "$SHARDJOB_CTL" output; true`}, tasktest.NewShard())
	tasktest.AssertError(t, err, "the output is over the limit of 32768 bytes")
}

func TestFailedScriptReportsRefusedValue(t *testing.T) {
	t.Parallel()
	_, err := tasktest.Run(t, shell.Config{Script: `yes | head -c 40000 | "$SHARDJOB_CTL" output`}, tasktest.NewShard())
	tasktest.AssertError(t, err, "exit status 1; SHARDJOB_CTL: the output is over the limit of 32768 bytes")
}

func TestRunningAsAnotherUser(t *testing.T) {
	t.Parallel()
	s := tasktest.NewShard()
	config := shell.Config{User: "nobody", Dir: "/", Script: `set -e; echo "$(id -un) $USER" >/dev/stderr; "$SHARDJOB_CTL" output hello`}
	if os.Geteuid() != 0 {
		config.User = "root"
		_, err := tasktest.Run(t, config, s)
		tasktest.AssertError(t, err, "only root can change the user")
		return
	}
	if log, err := tasktest.Run(t, config, s); err != nil || log != "nobody nobody\n" || string(s.Output()) != "hello" {
		t.Errorf("got %q, %v and the output %q", log, err, s.Output())
	}
}

// buildProcessTreeScript starts processes that ignore SIGTERM and writes their pids to the file "pids": a child, a
// grandchild and, on Linux, a daemon, a child with no environment in its own session, and an orphan with none in the
// group.
func buildProcessTreeScript() (script string, size int) {
	script = `trap '' TERM; echo $$ >>pids
		sh -c 'sleep 600 & echo $! >>pids; echo $$ >>pids; wait' &
	`
	if runtime.GOOS != "linux" {
		return script, 3
	}
	return script + `(setsid sleep 600 & echo $! >>pids)
		setsid env -i sh -c 'echo $$ >>pids; exec sleep 600' &
		(env -i sleep 600 & echo $! >>pids)
	`, 6
}

func waitForPIDs(t testing.TB, dir string, n int) (pids []string) {
	t.Helper()
	testbed.WaitUntil(t, "the script's processes", func() bool {
		pids = strings.Fields(tasktest.ReadFile(filepath.Join(dir, "pids")))
		return len(pids) == n
	})
	return pids
}

func TestAStopEndsTheWholeTree(t *testing.T) {
	t.Parallel()
	for cause, grace := range map[error]time.Duration{shardjob.ErrStopped: time.Second, shardjob.ErrLeaseLost: time.Hour} {
		t.Run(cause.Error(), func(t *testing.T) {
			t.Parallel()
			dir := t.TempDir()
			script, size := buildProcessTreeScript()
			attempt := tasktest.Start(t, shell.Config{Script: script + "wait", Dir: dir, Grace: grace}, tasktest.NewShard())
			pids, startTime := waitForPIDs(t, dir, size), time.Now()
			attempt.Cancel(cause)
			if _, err := attempt.Wait(); !errors.Is(err, cause) {
				t.Errorf("got %v", err)
			}
			if remaining := filterAlive(pids); len(remaining) > 0 {
				t.Errorf("%v of %v outlived the attempt", remaining, pids)
			}
			if elapsed := time.Since(startTime); grace == time.Second && elapsed < grace {
				t.Errorf("they were killed after %v, within their grace", elapsed)
			}
		})
	}
}

func TestAScriptEndsThoughAChildHoldsItsOutput(t *testing.T) {
	t.Parallel()
	dir, script := t.TempDir(), "sleep 600 & echo $! >>pids; echo bye;"
	if runtime.GOOS == "linux" {
		script += "setsid sleep 600 & echo $! >>pids;" // it is in the middle of its exec at the exit
	}
	for range 20 {
		log, err := tasktest.Run(t, shell.Config{Script: script + "exit 7", Dir: dir, Grace: 50 * time.Millisecond}, tasktest.NewShard())
		if err == nil || err.Error() != "exit status 7" || !strings.Contains(log, "bye\n") {
			t.Fatalf("got %q, %v", log, err)
		}
	}
	if remaining := filterAlive(strings.Fields(tasktest.ReadFile(filepath.Join(dir, "pids")))); len(remaining) > 0 {
		t.Errorf("%v outlived their attempts", remaining)
	}
}

func TestAnEscapedProcessDoesNotBlockTheAttempt(t *testing.T) {
	t.Parallel()
	if runtime.GOOS != "linux" {
		t.Skip("this test needs setsid")
	}
	// The escaped process exits when the pipe is closed.
	log, err := tasktest.Run(t, shell.Config{Dir: t.TempDir(), Script: `
		(setsid env -i sh -c ': >free; while echo .; do sleep 0.01; done' &)
		until [ -e free ]; do sleep 0.01; done; echo last words`}, tasktest.NewShard())
	if err != nil || !strings.Contains(log, "last words") {
		t.Errorf("got %q, %v", log, err)
	}
}

func TestValidate(t *testing.T) {
	t.Parallel()
	tasktest.AssertInvalidFields(t, shell.Config{Script: " "}, "script")
	tasktest.AssertInvalidFields(t, shell.Config{
		Script: "true", Command: []string{"true"}, Grace: -1,
		Env: map[string]string{"A B": ""}, Secrets: map[string]task.Secret{"KEY": {}},
		Skip: []int{0, 3}, NoRetry: []int{3},
	}, "command", "grace", "env.A B", "secrets.KEY", "skip_codes", "no_retry_codes")
}

//go:build linux || darwin

package shell_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/task/internal/tasktest"
	"github.com/shardjob/shardjob/task/shell"
)

func TestMultiLineScriptExitsAtFirstFailure(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct {
		config       shell.Config
		wantContinue bool
	}{
		"multi-line":           {shell.Config{Script: "false\necho continued\n"}, false},
		"set +e":               {shell.Config{Script: "set +e\nfalse\necho continued"}, true},
		"explicit interpreter": {shell.Config{Script: "false\necho continued", Interpreter: []string{"/bin/sh", "-c"}}, true},
		"one-line YAML block":  {shell.Config{Script: "false; echo continued\n"}, true},
	} {
		log, err := tasktest.Run(t, test.config, tasktest.NewShard())
		if (err == nil) != test.wantContinue || strings.Contains(log, "continued") != test.wantContinue {
			t.Errorf("%s: got log %q and error %v", name, log, err)
		}
	}
}

func TestLogReportsTerminatedBackgroundProcesses(t *testing.T) {
	t.Parallel()
	log, err := tasktest.Run(t, shell.Config{Script: "sleep 1000 &"}, tasktest.NewShard())
	if err != nil || !strings.Contains(log, "wait_for_processes") {
		t.Errorf("got log %q and error %v, want a warning that names wait_for_processes", log, err)
	}
}

func TestArgumentsThatExecRejectsAreInvalid(t *testing.T) {
	t.Parallel()
	longestScript := "#" + strings.Repeat("x", 128<<10-2)
	if _, err := tasktest.Run(t, shell.Config{Script: longestScript}, tasktest.NewShard()); err != nil {
		t.Errorf("script of %d bytes: %v", len(longestScript), err)
	}
	tasktest.AssertInvalidFields(t, shell.Config{Script: longestScript + "x"}, "script")
	tasktest.AssertInvalidFields(t, shell.Config{Script: "echo \x00"}, "script")
	tasktest.AssertInvalidFields(t, shell.Config{Script: "true", Interpreter: []string{"sh", "\x00"}}, "interpreter.1")
	tasktest.AssertInvalidFields(t, shell.Config{Command: []string{"echo", longestScript + "x"}}, "command.1")
	tasktest.AssertInvalidFields(t, shell.Config{Script: "true", Dir: "a\x00", User: "b\x00"}, "dir", "user")
	variables := map[string]string{}
	for i := range 21 {
		variables[fmt.Sprint("VALUE_", i)] = strings.Repeat("x", 100<<10)
	}
	tasktest.AssertInvalidFields(t, shell.Config{Script: "true", Env: variables}, "env")
}

func TestWaitForProcessesLetsBackgroundProcessesFinish(t *testing.T) {
	t.Parallel()
	// The subshell writes only after the shell that started it has been reaped.
	script := `(while kill -0 $$ 2>/dev/null; do sleep 0.05; done; sleep 0.2; echo finished) & exit 3`
	log, err := tasktest.Run(t, shell.Config{Script: script, WaitForProcesses: true}, tasktest.NewShard())
	if log != "finished\n" || err == nil || err.Error() != "exit status 3" {
		t.Errorf("got log %q and error %v, want the subshell's output and the shell's exit status", log, err)
	}
}

func TestStopTerminatesAwaitedBackgroundProcesses(t *testing.T) {
	t.Parallel()
	script := `(trap 'echo terminated; exit' TERM; while kill -0 $$ 2>/dev/null; do sleep 0.05; done; echo orphaned; while :; do sleep 0.05; done) &`
	attempt := tasktest.Start(t, shell.Config{Script: script, WaitForProcesses: true, Grace: time.Hour}, tasktest.NewShard())
	attempt.WaitForLog("orphaned")
	attempt.Cancel(shardjob.ErrStopped)
	if log, err := attempt.Wait(); !errors.Is(err, shardjob.ErrStopped) || !strings.Contains(log, "terminated") {
		t.Errorf("got log %q and error %v, want SIGTERM and ErrStopped", log, err)
	}
}

func TestAnInvalidLoadIsRefusedWithoutFailingTheAttempt(t *testing.T) {
	t.Parallel()
	const script = `"$SHARDJOB_CTL" load 12.5 && echo accepted; for load in -1 NaN Inf 1,5 ""; do "$SHARDJOB_CTL" load "$load"; done; true`
	log, err := tasktest.Run(t, shell.Config{Script: script}, tasktest.NewShard())
	if err != nil || !strings.Contains(log, "accepted") || strings.Count(log, "is not a non-negative number") != 5 {
		t.Errorf("expected no error, one accepted load and 5 refusals; got %v and the log:\n%s", err, log)
	}
}

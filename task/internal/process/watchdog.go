//go:build linux || darwin

package process

import (
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"sync"
	"syscall"

	"github.com/shardjob/shardjob/internal/processlock"
	"github.com/shardjob/shardjob/task"
)

var (
	runnerID = rand.Text()
	// markerPrefix starts the variable that marks each command's processes.
	markerPrefix = "SHARDJOB_MARK_" + runnerID + "_"
	// watchdogMarker is the variable that marks every watchdog.
	watchdogMarker = "SHARDJOB_WATCHDOG_" + runnerID + "=1"
)

// Watchdog is a shell that runs a script when this process exits or is killed. It leads its own process group.
type Watchdog struct{ cmd *exec.Cmd }

// StartWatchdog starts a watchdog. script gets args as $1 and up, and runs after sweepScript.
func StartWatchdog(script string, args ...string) (*Watchdog, error) {
	return startWatchdog(&exec.Cmd{Env: task.InheritedEnvironment()}, script, args...)
}

// getHelperEnvironment is for a shell that outlives attempts, which would keep a variable that becomes a secret later.
func getHelperEnvironment() []string { return []string{"PATH=/usr/bin:/bin:" + os.Getenv("PATH")} }

func startWatchdog(cmd *exec.Cmd, script string, args ...string) (*Watchdog, error) {
	sweepDone, err := sweeper.ensureRunning()
	if err != nil {
		return nil, fmt.Errorf("starting the sweeper of commands: %w", err)
	}
	cmd.Stdin, cmd.Env, cmd.ExtraFiles = sweepDone, append(cmd.Env, watchdogMarker), processlock.ListInheritedFiles()
	if err := startShell(cmd, "shardjob-watchdog", script, args...); err != nil {
		return nil, fmt.Errorf("starting the command's watchdog: %w", err)
	}
	return &Watchdog{cmd}, nil
}

// Stop kills the watchdog and its group, without running the script.
func (w *Watchdog) Stop() { killShell(w.cmd) }

// sweeper is the one shell that runs sweepScript when this process exits. A sweep reads the whole process table, so
// one for each command would take quadratic time.
var sweeper sweeperShell

type sweeperShell struct {
	mu  sync.Mutex
	cmd *exec.Cmd
	// Only this process can write to runnerExited. The sweeper can also write to sweepDone, so that pipe reaches EOF
	// once both have exited.
	runnerExited, sweepDone pipe
}

type pipe struct{ read, write *os.File }

func (p *pipe) open() (err error) {
	if p.read == nil {
		p.read, p.write, err = os.Pipe()
	}
	return err
}

// ensureRunning starts the sweeper unless it runs, and returns the pipe that watchdogs wait on.
func (s *sweeperShell) ensureRunning() (*os.File, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.cmd != nil {
		if pid, _ := syscall.Wait4(s.cmd.Process.Pid, nil, syscall.WNOHANG, nil); pid == 0 {
			return s.sweepDone.read, nil
		}
		_ = s.cmd.Process.Release() // it was killed externally
		s.cmd = nil
	}
	if err := errors.Join(s.runnerExited.open(), s.sweepDone.open()); err != nil {
		return nil, err
	}
	cmd := &exec.Cmd{Stdin: s.runnerExited.read, Env: getHelperEnvironment(), Dir: "/", ExtraFiles: append([]*os.File{s.sweepDone.write}, processlock.ListInheritedFiles()...)}
	if err := startShell(cmd, "shardjob-sweeper", sweepScript, markerPrefix, watchdogMarker); err != nil {
		return nil, err
	}
	s.cmd = cmd
	return s.sweepDone.read, nil
}

// waitScript ignores the signals sent to the group, reports readiness, and blocks.
const waitScript = "trap '' HUP INT QUIT TERM PIPE ALRM USR1 USR2 TSTP TTIN TTOU; echo; read -r line\n"

// startShell starts cmd as a shell that runs script once its Stdin reaches EOF. It returns once the shell is ready.
func startShell(cmd *exec.Cmd, name, script string, args ...string) error {
	cmd.Path, cmd.Args = "/bin/sh", append([]string{"/bin/sh", "-c", waitScript + script, name}, args...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	ready, err := cmd.StdoutPipe()
	if err != nil {
		return err
	}
	defer ready.Close()
	if err := cmd.Start(); err != nil {
		return err
	}
	if _, err = ready.Read(make([]byte, 1)); err != nil {
		killShell(cmd)
	}
	return err
}

func killShell(cmd *exec.Cmd) {
	_ = syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) // it may be dead already
	_ = cmd.Wait()                                      // it was killed
}

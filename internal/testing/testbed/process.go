package testbed

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"syscall"
	"testing"
	"time"
)

// Process is a child process that does not outlive its test. Signals go to the
// process alone, not to its children.
type Process struct {
	t      testing.TB
	cmd    *exec.Cmd
	output syncBuffer
	stdout syncBuffer
	done   chan struct{}
}

// StartProcess starts cmd and captures its output, unless cmd has other writers. If it still runs when the test
// ends, its process group is killed. On Linux it is also killed if the test binary crashes.
func StartProcess(t testing.TB, cmd *exec.Cmd) *Process {
	t.Helper()
	p := spawn(t, cmd)
	t.Cleanup(p.cleanUp)
	return p
}

// spawn is StartProcess for a caller that calls cleanUp itself.
func spawn(t testing.TB, cmd *exec.Cmd) *Process {
	t.Helper()
	p := &Process{t: t, cmd: cmd, done: make(chan struct{})}
	if cmd.Stdout == nil {
		cmd.Stdout = io.MultiWriter(&p.stdout, &p.output)
	}
	if cmd.Stderr == nil {
		cmd.Stderr = &p.output
	}
	if cmd.SysProcAttr == nil {
		cmd.SysProcAttr = &syscall.SysProcAttr{}
	}
	cmd.SysProcAttr.Setpgid = true
	setParentDeathSignal(cmd.SysProcAttr)
	cmd.WaitDelay = 2 * time.Second // an orphan may hold the output pipes open

	started := make(chan error)
	go func() {
		// Linux sends Pdeathsig when the thread that forked exits.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		err := cmd.Start()
		started <- err
		if err == nil {
			_ = cmd.Wait() // the result is in cmd.ProcessState
			close(p.done)
		}
	}()
	requireNoError(t, "start "+cmd.Path, <-started)
	return p
}

func (p *Process) cleanUp() {
	if !p.Exited() {
		_ = syscall.Kill(-p.PID(), syscall.SIGKILL) // it may have just exited
		<-p.done
	}
	p.output.printOnFailure(p.t, fmt.Sprintf("output of %v (%v)", p, p.cmd.ProcessState))
}

// String returns the program name and the process id.
func (p *Process) String() string {
	return fmt.Sprintf("%s[%d]", filepath.Base(p.cmd.Path), p.PID())
}

// PID returns the process id.
func (p *Process) PID() int { return p.cmd.Process.Pid }

// Output returns standard output and standard error so far, interleaved.
func (p *Process) Output() string { return p.output.String() }

// Stdout returns standard output so far.
func (p *Process) Stdout() string { return p.stdout.String() }

// Signal sends a signal, unless the process has exited.
func (p *Process) Signal(signal os.Signal) {
	p.t.Helper()
	if err := p.cmd.Process.Signal(signal); err != nil && !errors.Is(err, os.ErrProcessDone) {
		p.t.Errorf("signal %v: %v", p, err)
	}
}

// Kill sends SIGKILL and waits until the process has exited.
func (p *Process) Kill() {
	p.t.Helper()
	p.Signal(syscall.SIGKILL)
	p.Wait()
}

// Terminate sends SIGTERM and does not wait.
func (p *Process) Terminate() { p.Signal(syscall.SIGTERM) }

// Freeze sends SIGSTOP.
func (p *Process) Freeze() { p.Signal(syscall.SIGSTOP) }

// Thaw sends SIGCONT.
func (p *Process) Thaw() { p.Signal(syscall.SIGCONT) }

// Exited reports whether the process has ended.
func (p *Process) Exited() bool {
	select {
	case <-p.done:
		return true
	default:
		return false
	}
}

// Wait returns the exit code, or -1 if a signal ended the process. It fails the test after WaitTimeout.
func (p *Process) Wait() int {
	p.t.Helper()
	select {
	case <-p.done:
	case <-time.After(WaitTimeout):
		p.t.Fatalf("%v did not exit within %v", p, WaitTimeout)
	}
	return p.cmd.ProcessState.ExitCode()
}

// waitUntilReady waits until check returns nil. It fails the test immediately if the process exits.
func (p *Process) waitUntilReady(check func() error) {
	p.t.Helper()
	WaitUntilNoError(p.t, p.String()+" to be ready", func() error {
		if p.Exited() {
			p.t.Fatalf("%v ended before it was ready: %v", p, p.cmd.ProcessState)
		}
		return check()
	})
}

// RunProcess runs cmd to completion and returns its standard output. It fails the test unless the exit code is 0.
func RunProcess(t testing.TB, cmd *exec.Cmd) string {
	t.Helper()
	p := spawn(t, cmd)
	defer p.cleanUp()
	if code := p.Wait(); code != 0 {
		t.Fatalf("%v: exit code %d", cmd, code)
	}
	return p.Stdout()
}

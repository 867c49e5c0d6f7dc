//go:build linux || darwin

package process

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/model/admission"
	"github.com/shardjob/shardjob/internal/pressure"
)

const (
	defaultGrace = 5 * time.Second
	// leaseLossGrace fits in the margin between a lost lease and a successor's start.
	leaseLossGrace = 100 * time.Millisecond
	// exitGrace applies to the processes that outlive a command, unless Grace is shorter.
	exitGrace = time.Second
)

// Command is a program to run.
type Command struct {
	Path string
	Args []string // including the program's name
	Env  []string
	Dir  string
	User *syscall.Credential // nil for the current one
	// Output gets standard output and standard error, in the order in which they were written.
	Output io.Writer
	// Grace is the time from SIGTERM to SIGKILL. Zero: 5 s.
	Grace time.Duration
	// OpenScratch, if set, prepares a private directory for the command, and returns variables to add to Env. Unless
	// isNew is set, the directory is as an earlier call of closeScratch that returned true has left it. closeScratch is
	// called once the command's processes have exited.
	OpenScratch func(directory string, isNew bool) (env []string, closeScratch func() (isReusable bool), err error)
	// ExcludeDaemons does not terminate a process that has left both the group and its parent. It is for a container
	// engine, whose containers are then included in the CPU demand of the command.
	ExcludeDaemons bool
	// WaitForProcesses lets the processes that outlive the command finish, instead of terminating them.
	WaitForProcesses bool
}

// Run runs the command and returns once all its processes have exited. If ctx is done first, it terminates them and
// returns the cause, whatever their exit status: a stopped command is incomplete.
func (c Command) Run(ctx context.Context, s *shardjob.Shard) error {
	if err := checkMayStart(ctx, s); err != nil {
		return err
	}
	defer pressure.Reserve(pressure.Cost{Descriptors: admission.DescriptorsPerRun, Processes: admission.ProcessesPerRun})()
	var demand *pressure.Command
	if !s.Continuous { // a busy worker never ends, so admission must not wait for its CPU
		demand = pressure.TrackCommand(c.ExcludeDaemons)
		defer demand.Untrack()
	}
	isShared := c.User == nil && !c.ExcludeDaemons
	group, err := acquireGroup(isShared)
	if err != nil {
		return err
	}
	tree := &tree{group: group.id, marker: markerPrefix + rand.Text() + "=1", log: s.Logger()}
	defer func() {
		if isShared && tree.isKnownEmpty {
			group.keepIdle(s.LeaseLost())
		} else {
			group.close()
		}
	}()
	if c.OpenScratch != nil {
		isNew, err := group.prepareScratch()
		if err != nil {
			return fmt.Errorf("creating the command's temporary directory: %w", err)
		}
		env, closeScratch, err := c.OpenScratch(group.scratchPath, isNew)
		if err != nil {
			return err
		}
		c.Env = slices.Concat(c.Env, env)
		defer func() {
			if closeScratch() {
				group.renameScratch()
			} else {
				group.removeScratch()
			}
		}()
	}

	startedAt := time.Now()
	cmd, finishOutput, err := c.start(ctx, s, tree)
	if err != nil {
		return err
	}
	defer finishOutput()
	tree.root = cmd.Process
	if demand != nil {
		demand.SetPID(cmd.Process.Pid)
	}
	exited := make(chan error, 1)
	go func() { exited <- cmd.Wait() }()

	grace := cmp.Or(c.Grace, defaultGrace)
	select {
	case err := <-exited:
		if tree.isKnownEmpty = hasLeftNoProcess(cmd.Process.Pid, tree.group, startedAt); tree.isKnownEmpty {
			return err
		}
		return c.finishProcesses(ctx, s, tree, grace, err)
	case <-ctx.Done():
	}
	if len(exited) > 0 { // it had already exited
		return c.finishProcesses(ctx, s, tree, grace, <-exited)
	}
	tree.terminate(ctx, s, grace)
	_ = cmd.Process.Kill() // in case the processes could not be listed
	<-exited               //nolint:errcheck // the exit status of a stopped command is not its result
	return fmt.Errorf("the command was stopped: %w", context.Cause(ctx))
}

// finishProcesses waits for or terminates the processes that remain after the command has exited
// with exitErr, and returns the result of the attempt.
func (c Command) finishProcesses(ctx context.Context, s *shardjob.Shard, tree *tree, grace time.Duration, exitErr error) error {
	if c.WaitForProcesses {
		if err := tree.waitUntilEmpty(ctx); err != nil {
			tree.terminate(ctx, s, grace)
			return fmt.Errorf("the command's background processes were stopped: %w", err)
		}
		return exitErr
	}
	if count := tree.terminate(ctx, s, min(grace, exitGrace)); count > 0 && !c.ExcludeDaemons {
		s.Logger().Warn("the command exited before its background processes, which were killed; set wait_for_processes to let them finish", "process_count", count)
	}
	return exitErr
}

// checkMayStart returns an error if ctx has ended or the lease deadline has passed.
func checkMayStart(ctx context.Context, s *shardjob.Shard) error {
	if isLeaseLost(ctx, s) { // unlike ctx.Err, it reads the clock
		return cmp.Or(context.Cause(ctx), shardjob.ErrLeaseLost)
	}
	return context.Cause(ctx)
}

// start starts the command in the watchdog's group, so that the watchdog covers it from the start.
func (c Command) start(ctx context.Context, s *shardjob.Shard, tree *tree) (cmd *exec.Cmd, finishOutput func(), err error) {
	// An explicit pipe, since exec's own would block Wait for as long as a background child runs.
	read, write, err := os.Pipe()
	if err != nil {
		return nil, nil, err
	}
	defer write.Close()
	if c.User != nil {
		_ = write.Chown(int(c.User.Uid), int(c.User.Gid)) // Linux checks it on "> /dev/stderr"
	}
	cmd = &exec.Cmd{
		Path: c.Path, Args: c.Args, Env: c.Env, Dir: c.Dir, Stdout: write, Stderr: write,
		SysProcAttr: &syscall.SysProcAttr{Setpgid: true, Pgid: tree.group, Credential: c.User},
	}
	if !c.ExcludeDaemons {
		cmd.Env = slices.Concat([]string{tree.marker}, c.Env)
	}
	if err := checkMayStart(ctx, s); err != nil { // starting the watchdog can take seconds under load
		read.Close()
		return nil, nil, err
	}
	if err := cmd.Start(); err != nil {
		read.Close()
		return nil, nil, fmt.Errorf("starting the command: %w", err)
	}
	copied := make(chan struct{})
	go func() {
		defer close(copied)
		defer read.Close()
		copyOutput(c.Output, read)
	}()
	return cmd, func() {
		_ = read.SetReadDeadline(time.Now()) // it is closed if the copy has ended
		<-copied
	}, nil
}

type outputBuffer [32 << 10]byte

var outputBufferPool = sync.Pool{New: func() any { return new(outputBuffer) }}

// copyOutput copies until EOF or, after pipe's deadline, until pipe is empty. A process that escaped the tree may
// keep it open, and may write indefinitely.
func copyOutput(to io.Writer, pipe *os.File) {
	buffer := outputBufferPool.Get().(*outputBuffer)
	defer outputBufferPool.Put(buffer)
	// The wrapper hides File.WriteTo, which would allocate its own buffer.
	if _, err := io.CopyBuffer(to, struct{ io.Reader }{pipe}, buffer[:]); !errors.Is(err, os.ErrDeadlineExceeded) {
		return
	}
	raw, err := pipe.SyscallConn()
	if err != nil {
		return
	}
	_ = raw.Control(func(fd uintptr) { // the descriptor does not block
		const largestPipe = 1 << 20
		for remaining := largestPipe; remaining > 0; {
			n, _ := syscall.Read(int(fd), buffer[:])
			if n <= 0 {
				return
			}
			_, _ = to.Write(buffer[:n]) // best effort
			remaining -= n
		}
	})
}

//go:build linux || darwin

package shell

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/runlog"
	"github.com/shardjob/shardjob/task"
	"github.com/shardjob/shardjob/task/internal/process"
)

func (c Config) run(ctx context.Context, s *shardjob.Shard) error {
	redactor := task.NewRedactor()
	command, err := c.buildCommand(ctx, s, redactor)
	if err != nil {
		return redactor.Error(err)
	}
	control := &controlServer{shard: s, redactor: redactor, lastErrors: map[string]error{}}
	if c.OnCountChange == shardjob.CountCarry && s.Checkpoint() == nil {
		if control.previous, err = s.PreviousCheckpoints(ctx); err != nil {
			return fmt.Errorf("setting up SHARDJOB_PREVIOUS_CHECKPOINTS: %w", err)
		}
	}
	output := redactor.Writer(runlog.Output(ctx, s))
	defer output.Close()
	command.Output = output
	command.OpenScratch = func(directory string, isNew bool) ([]string, func() bool, error) {
		stop, err := control.open(ctx, directory, isNew, command.User)
		if err != nil {
			return nil, nil, fmt.Errorf("setting up SHARDJOB_CTL: %w", err)
		}
		return control.listVariables(), stop, nil
	}

	if err := command.Run(ctx, s); err != nil {
		if controlErr := control.joinErrors(); controlErr != nil && ctx.Err() == nil {
			// controlErr is not wrapped, so that only the exit status classifies the attempt.
			err = fmt.Errorf("%w; SHARDJOB_CTL: %s", err, controlErr.Error())
		}
		return redactor.Error(c.ClassifyError(err))
	}
	// A script without "set -e" would otherwise succeed with its checkpoint or output lost.
	return control.joinErrors()
}

func (c Config) buildCommand(ctx context.Context, s *shardjob.Shard, redactor *task.Redactor) (process.Command, error) {
	command := process.Command{Args: c.buildArguments(), Env: task.InheritedEnvironment(), Grace: c.Grace, WaitForProcesses: c.WaitForProcesses}
	if c.User != "" {
		if err := setUser(&command, c.User); err != nil {
			return command, fmt.Errorf("running as %q: %w", c.User, err)
		}
	}
	var err error
	if c.Dir != "" {
		if command.Dir, err = filepath.Abs(c.Dir); err != nil {
			return command, err
		}
		// exec's error would name the program, and not the directory.
		if _, err := os.Stat(command.Dir + "/"); err != nil {
			return command, fmt.Errorf("the working directory: %w", err)
		}
		command.Env = append(command.Env, "PWD="+command.Dir)
	}
	variables, err := c.Variables(ctx, s, redactor)
	if err != nil {
		return command, err
	}
	checkpoint := s.Checkpoint()
	if bytes.IndexByte(checkpoint, 0) >= 0 {
		return command, shardjob.NoRetry(fmt.Errorf("the checkpoint of run %s contains a NUL byte, which is invalid in SHARDJOB_CHECKPOINT", s.CheckpointRunID()))
	}
	command.Env = slices.Concat(command.Env, variables,
		[]string{"SHARDJOB_CHECKPOINT=" + string(checkpoint), "SHARDJOB_CHECKPOINT_RUN_ID=" + s.CheckpointRunID()})
	command.Path, err = findProgram(command)
	return command, err
}

// findProgram searches the command's PATH, which need not be this process's.
func findProgram(command process.Command) (string, error) {
	name, path := command.Args[0], ""
	if strings.Contains(name, "/") {
		return name, nil
	}
	for _, variable := range command.Env {
		if value, ok := strings.CutPrefix(variable, "PATH="); ok {
			path = value
		}
	}
	for _, dir := range filepath.SplitList(path) {
		if program, err := exec.LookPath(filepath.Join(dir, name)); err == nil && filepath.IsAbs(dir) {
			return program, nil
		}
	}
	return "", fmt.Errorf("the program %q is not in PATH; for one in the working directory, write ./%s", name, name)
}

func setUser(command *process.Command, name string) error {
	lookup := user.Lookup
	if _, err := strconv.Atoi(name); err == nil {
		lookup = user.LookupId
	}
	account, err := lookup(name)
	if err != nil {
		return err
	}
	identity := []string{"HOME=" + account.HomeDir, "USER=" + account.Username, "LOGNAME=" + account.Username}
	if account.Uid == strconv.Itoa(os.Geteuid()) {
		command.Env = append(command.Env, identity...)
		return nil
	}
	// Any variable of this process may be a secret that no task has declared.
	command.Env = append(identity, "PATH=/usr/local/bin:/usr/bin:/bin")
	if os.Geteuid() != 0 {
		return fmt.Errorf("only root can change the user, and this process is user %d", os.Geteuid())
	}
	groups, err := account.GroupIds()
	if err != nil {
		return err
	}
	var ids []uint32
	for _, text := range append([]string{account.Uid, account.Gid}, groups...) {
		id, err := strconv.ParseInt(text, 10, 64) // the user "nobody" is -2 on macOS
		if err != nil {
			return err
		}
		ids = append(ids, uint32(id))
	}
	command.User = &syscall.Credential{Uid: ids[0], Gid: ids[1], Groups: ids[2:]}
	return nil
}

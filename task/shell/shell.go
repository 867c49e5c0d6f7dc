// Package shell runs a script or a program as a job's handler, on Linux and macOS.
//
// No process outlives its attempt, even if this one is killed. docs/tasks.md has the details.
package shell

import (
	"cmp"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/task"
	"github.com/shardjob/shardjob/task/internal/process"
)

// Config is a script or a program. Set either Script or Command.
//
// The command inherits this process's environment, except for the variables that any task names as a
// secret or that are given to [task.Protect]. It gets the run's facts as SHARDJOB_* variables.
// It saves a checkpoint with `"$SHARDJOB_CTL" checkpoint VALUE`, and sets the run's output with
// `"$SHARDJOB_CTL" output VALUE`. `"$SHARDJOB_CTL" load NUMBER` calls [shardjob.Shard.ReportLoad].
type Config struct {
	// Script is text for the interpreter.
	Script string `yaml:"script,omitempty"`
	// Interpreter is the program and arguments that come before Script. Empty: /bin/sh -c, or
	// /bin/sh -e -c if Script has several lines, so that it exits at the first command that fails.
	Interpreter []string `yaml:"interpreter,omitempty"`
	// Command is a program and its arguments, which are executed without a shell.
	Command []string `yaml:"command,omitempty"`

	// Dir is the working directory. Empty: this process's.
	Dir string `yaml:"dir,omitempty" is:"working-directory"`
	// User is the name or id of the OS user to run as, which requires root. Another user inherits no variable, and
	// starts from HOME, USER, LOGNAME and a default PATH. Empty: this process's.
	User string `yaml:"user,omitempty"`
	// Grace is the time from SIGTERM to SIGKILL. Zero: 5 s. A lost lease shortens it.
	Grace time.Duration `yaml:"grace,omitempty" is:"positive"`
	// WaitForProcesses makes the attempt last until the command's background processes have exited.
	// False: they are terminated when the command exits.
	WaitForProcesses bool `yaml:"wait_for_processes,omitempty"`
	// OnCountChange is the policy for a change of the shard count once the command has saved checkpoints. With
	// "carry", an item that has no checkpoint finds the old ones in the directory $SHARDJOB_PREVIOUS_CHECKPOINTS.
	// "start-over" deletes them. Empty: "refuse".
	OnCountChange shardjob.CountPolicy `yaml:"on_count_change,omitempty" enum:"refuse start-over carry" doc:"What a new shard count does with saved checkpoints. Default: refuse."`

	task.Environment `yaml:",inline"`
	task.ExitCodes   `yaml:",inline"`
}

// Validate returns all errors, each as a [task.FieldError].
func (c Config) Validate() error {
	var m task.Mistakes
	switch script := strings.TrimSpace(c.Script) != ""; {
	case script && len(c.Command) > 0:
		m.Addf("command", "set a script or a command, not both")
	case !script && len(c.Command) == 0:
		m.Addf("script", "the script or command is missing")
	case !script && len(c.Interpreter) > 0:
		m.Addf("interpreter", "an interpreter is for a script; put it at the start of the command")
	case c.buildArguments()[0] == "":
		m.Addf("command", "the program's name is empty")
	}
	m.Add("script", process.CheckArgument(c.Script))
	m.Add("interpreter", process.CheckArguments(c.Interpreter))
	m.Add("command", process.CheckArguments(c.Command))
	m.Add("dir", process.CheckArgument(c.Dir))
	m.Add("user", process.CheckArgument(c.User))
	if !slices.Contains([]shardjob.CountPolicy{"", shardjob.CountRefuse, shardjob.CountStartOver, shardjob.CountCarry}, c.OnCountChange) {
		m.Addf("on_count_change", "%q is unknown; use refuse, start-over or carry", c.OnCountChange)
	}
	m.Add("", process.CheckCommon(c.buildArguments(), c.Grace, c.Environment, c.ExitCodes))
	return m.Err()
}

// ValidateJob implements [task.JobValidator].
func (c Config) ValidateJob(job shardjob.Job) error {
	return c.ExitCodes.ValidateJob(job)
}

// Handler returns the handler. Its error contains the exit status, and none of the output.
func (c Config) Handler() shardjob.Handler {
	task.Protect(slices.Collect(maps.Values(c.Secrets))...)
	return task.Checked(c, shardjob.WithCountPolicy(cmp.Or(c.OnCountChange, shardjob.CountRefuse), c.run))
}

func (c Config) buildArguments() []string {
	switch {
	case len(c.Command) > 0:
		return c.Command
	case len(c.Interpreter) > 0:
		return slices.Concat(c.Interpreter, []string{c.Script})
	case strings.Contains(strings.TrimSpace(c.Script), "\n"):
		return []string{"/bin/sh", "-e", "-c", c.Script}
	}
	return []string{"/bin/sh", "-c", c.Script}
}

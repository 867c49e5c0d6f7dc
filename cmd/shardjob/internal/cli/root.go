// Package cli implements the shardjob command.
package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"runtime/debug"
	"strings"
	"syscall"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/timerstore"
	"github.com/shardjob/shardjob/registry"
)

// The exit codes, which docs/command.md lists.
const (
	exitFailed        = 1
	exitUsage         = 2
	exitNotFound      = 3
	exitUnreachable   = 4
	exitStillOpen     = 5
	exitTimerConflict = 6
	exitInterrupted   = 130
)

// exitError is an error with an exit code other than exitFailed.
type exitError struct {
	error
	code int
}

func (e exitError) Unwrap() error { return e.error }

func newExitError(code int, format string, args ...any) error {
	return exitError{fmt.Errorf(format, args...), code}
}

// app holds the global flags and the output, which all commands share.
type app struct {
	connectionFlags
	out    *output
	zone   string
	reason string
}

// Main runs the command line and returns its exit code.
func Main() int {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	a := &app{out: newOutput()}
	root, parsed := a.newRootCommand(), false
	root.PersistentPreRunE = func(cmd *cobra.Command, _ []string) error {
		err := errors.Join(rejectEmptyFlags(cmd), readEnvironment(cmd), cmd.ValidateRequiredFlags(), cmd.ValidateFlagGroups(), registry.CheckReason(a.reason))
		cmd.SetContext(admin.WithReason(cmd.Context(), a.reason))
		parsed = err == nil
		return err
	}
	cmd, err := root.ExecuteContextC(ctx)
	isInterrupted := ctx.Err() != nil
	stop() // the writes below block on an unread pipe, and a signal must then terminate the process
	if err = errors.Join(err, a.out.Flush()); err == nil {
		return 0
	}
	if isInterrupted && errors.Is(err, context.Canceled) {
		return exitInterrupted // the error would only repeat that
	}
	for line := range strings.SplitSeq("shardjob: "+strings.TrimSpace(err.Error()), "\n") {
		a.out.printDiagnostic("%s", strings.ReplaceAll(line, "\t", "  "))
	}
	switch {
	case !parsed:
		a.out.printDiagnostic("Usage: %s\nSee \"%s --help\".", cmd.UseLine(), cmd.CommandPath())
		return exitUsage
	case isInterrupted:
		return exitInterrupted
	}
	return getExitCode(err)
}

func getExitCode(err error) int {
	if exit, ok := errors.AsType[exitError](err); ok {
		return exit.code
	}
	for _, notFound := range []error{admin.ErrNoJob, admin.ErrNoRequest, admin.ErrNoInstance, admin.ErrNoFire, admin.ErrNoPool, admin.ErrNoQueue, admin.ErrNoTimer, admin.ErrNoSilence} {
		if errors.Is(err, notFound) {
			return exitNotFound
		}
	}
	switch {
	case errors.Is(err, timerstore.ErrInvalid), errors.Is(err, admin.ErrInvalidArgument):
		return exitUsage
	case errors.Is(err, timerstore.ErrExists):
		return exitTimerConflict
	case isUnavailableError(err):
		return exitUnreachable
	}
	return exitFailed
}

func (a *app) newRootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:   "shardjob",
		Short: "Run and operate sharded, scheduled jobs",
		Long: `Run and operate sharded, scheduled jobs.

Without --endpoints, commands use the "shardjob run" on this machine.
Global flags can also be set in the environment: --endpoints is SHARDJOB_ENDPOINTS.

Exit codes: 0 success, 1 failed or rejected, 2 usage error, 3 not found,
4 etcd unreachable, 5 still open after --timeout, 6 timer not cancelled or not new,
130 interrupted.`,
		SilenceErrors: true, SilenceUsage: true,
	}
	root.Version = readBuildInfo().Version
	flags := root.PersistentFlags()
	a.addFlags(flags)
	flags.BoolVar(&a.out.json, "json", false, "print JSON")
	flags.StringVar(&a.zone, "zone", "", `time zone in which times are parsed and printed, or "local" (default: the job's)`)
	bindEnvironment(flags)

	cobra.EnableCommandSorting = false
	addGroup := func(title string, commands ...*cobra.Command) {
		root.AddGroup(&cobra.Group{ID: title, Title: title + ":"})
		for _, cmd := range commands {
			cmd.GroupID = title
			root.AddCommand(cmd)
		}
	}
	addGroup("Run a file", a.newRunCommand(), a.newCheckCommand(), a.newCrontabCommand(), a.newSchemaCommand())
	addGroup("Inspect", a.newJobsCommand(), a.newStatusCommand(), a.newFiresCommand(), a.newRunsCommand(), a.newLogsCommand(), a.newWorkflowCommand(),
		a.newAuditCommand(), a.newSilencesCommand(), a.newInstancesCommand(), a.newOwnerCommand(), a.newPoolsCommand(), a.newNamespacesCommand(), a.newCronCommand(), a.newDumpCommand(), a.newConsoleCommand())
	addGroup("Start and stop runs", append(a.withAuditFlags(a.newTriggerCommand(), a.newRerunCommand(), a.newBackfillCommand(), a.newStopCommand()), a.newWaitCommand())...)
	addGroup("Timers", a.newTimersCommand(), a.newTimerCommand())
	addGroup("Maintain", a.newBackupCommand(), a.newRestoreCommand(), a.newMemberCommand(), a.newVersionCommand())
	addGroup("Edit", a.withAuditFlags(a.newPauseCommand(), a.newResumeCommand(), a.newSilenceCommand(), a.newUnsilenceCommand(),
		a.newSetCommand(), a.newUnsetCommand(), a.newPoolCommand(), a.newDeleteCommand(),
		a.newDisableCommand(), a.newEnableCommand(), a.newShutdownCommand(), a.newUnfollowCommand())...)
	return root
}

// newCommand returns a command that takes the arguments which use names. One in brackets is optional.
func newCommand(use, short string, run func(cmd *cobra.Command, args []string) error) *cobra.Command {
	cmd, names := &cobra.Command{Use: use, Short: short, RunE: run}, strings.Fields(use)[1:]
	if !strings.Contains(use, " FILE") {
		cmd.ValidArgsFunction = cobra.NoFileCompletions
	}
	cmd.Args = func(_ *cobra.Command, args []string) error {
		switch {
		case len(args) > len(names):
			return fmt.Errorf("unexpected argument %q; put quotes around a value that contains spaces or *", args[len(names)])
		case len(args) < len(names) && !strings.HasPrefix(names[len(args)], "["):
			return fmt.Errorf("%s is missing", names[len(args)])
		}
		return nil
	}
	return cmd
}

// rejectEmptyFlags prevents a script's unset variable from selecting a default: --request "" would stop every run,
// and --endpoints "" would run a cluster's jobs again on an embedded etcd.
func rejectEmptyFlags(cmd *cobra.Command) (err error) {
	cmd.Flags().Visit(func(flag *pflag.Flag) {
		list, isList := flag.Value.(pflag.SliceValue)
		if isList && len(list.GetSlice()) == 0 || flag.Value.Type() == "string" && flag.Value.String() == "" && flag.Name != "parameter" {
			err = fmt.Errorf("--%s is empty; set a value, or omit the flag", flag.Name)
		}
	})
	return err
}

// reduceGCFrequency trades memory for speed in a short-lived command that allocates heavily.
func reduceGCFrequency() { debug.SetGCPercent(800) }

const environmentKey = "environment"

// bindEnvironment lets SHARDJOB_<FLAG> set each flag that is already in flags. Flags that select a job's runs are
// not bound: a task's own SHARDJOB_ITEM must not narrow its commands.
func bindEnvironment(flags *pflag.FlagSet) {
	flags.VisitAll(func(flag *pflag.Flag) {
		flag.Annotations = map[string][]string{environmentKey: {"SHARDJOB_" + strings.ToUpper(strings.ReplaceAll(flag.Name, "-", "_"))}}
	})
}

func readEnvironment(cmd *cobra.Command) error {
	var errs []error
	cmd.Flags().VisitAll(func(flag *pflag.Flag) {
		for _, name := range flag.Annotations[environmentKey] {
			if value := os.Getenv(name); value != "" && !flag.Changed {
				if err := cmd.Flags().Set(flag.Name, value); err != nil {
					errs = append(errs, fmt.Errorf("%s: %w", name, err))
				}
			}
		}
	})
	return errors.Join(errs...)
}

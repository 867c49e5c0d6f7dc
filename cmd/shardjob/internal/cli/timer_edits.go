package cli

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/status"
	"github.com/shardjob/shardjob/internal/timerstore"
)

func (a *app) newTimerCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "timer", Short: "Set, show, cancel, pause or rerun a timer of a queue", Args: cobra.NoArgs,
		Long: `Set, show, cancel, pause or rerun a timer of a queue.

"timers" lists them. A queue is also a job: "pause", "resume" and "status" apply to all its timers,
and "runs" lists their failures. Put -- before an ID that may start with a dash.`,
		RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	cmd.AddCommand(a.withAuditFlags(a.newTimerSetCommand(), a.newTimerImportCommand(), a.newTimerCancelCommand(),
		a.newTimerPauseCommand("pause", "Hold a timer until it is resumed, also if it is set again", true),
		a.newTimerPauseCommand("resume", "Resume a timer; a recurring one continues with its next future fire", false),
		a.newTimerRerunCommand())...)
	cmd.AddCommand(a.newTimerGetCommand(), a.newTimerLogsCommand())
	return cmd
}

// timerTarget is the timer that a command's arguments name. Its queue is registered.
type timerTarget struct {
	client *admin.Client
	store  *timerstore.Store
	queue  admin.Job
	id     string
}

func (t timerTarget) String() string { return fmt.Sprintf("%s: timer %q", t.queue.Name, t.id) }

func newTimerStore(client *admin.Client, queue admin.Job) (*timerstore.Store, error) {
	return timerstore.New((*status.Reader)(client).Registry(), queue.Name)
}

// newTimerIDCommand returns the command "verb QUEUE ID".
func (a *app) newTimerIDCommand(verb, short string, run func(ctx context.Context, target timerTarget) error) *cobra.Command {
	var isQuoted bool
	cmd := a.newQueueCommand(verb+" QUEUE ID", short, func(ctx context.Context, client *admin.Client, queue admin.Job, args []string) (err error) {
		target := timerTarget{client: client, queue: queue, id: args[1]}
		if isQuoted {
			if target.id, err = strconv.Unquote(args[1]); err != nil || !strings.HasPrefix(args[1], `"`) {
				return newExitError(exitUsage, `ID is %.300s, and --quoted requires a string literal such as "a\tb", with its double quotes`, args[1])
			}
		}
		if target.id == "" {
			return newExitError(exitUsage, "ID is empty")
		}
		if target.store, err = newTimerStore(client, queue); err != nil {
			return err
		}
		return run(ctx, target)
	})
	cmd.Flags().BoolVar(&isQuoted, "quoted", false, `ID is a string literal with escapes, as "timers" prints an id that has control characters`)
	return cmd
}

// warnIfQueueIsStopped reports that the timers which a command has stored cannot fire yet.
func (a *app) warnIfQueueIsStopped(queue admin.Job) {
	if queue.State != admin.JobContinuous && queue.State != admin.JobChanging {
		a.out.printDiagnostic("The queue %s is %s, so its timers may wait. %s", queue.Name, string(queue.State), queue.Why)
	}
}

func (a *app) newTimerCancelCommand() *cobra.Command {
	return a.newTimerIDCommand("cancel", "Delete a timer, and exit 0 only if that prevented its fire", func(ctx context.Context, target timerTarget) error {
		// This read only selects the message. Cancel also deletes a timer that cannot be read.
		previous, getErr := target.store.Get(ctx, target.id)
		isCancelled, err := target.store.Cancel(ctx, target.id)
		if err != nil {
			return err
		}
		err = a.out.printValue(map[string]bool{"cancelled": isCancelled}, func() {
			if isCancelled {
				a.out.printResult("%s is cancelled.", target.String())
			}
		})
		switch {
		case err != nil || isCancelled:
			return err
		case errors.Is(getErr, admin.ErrNoTimer):
			return newExitError(exitTimerConflict, "%v does not exist: it has fired, was cancelled, or was never set", target)
		case getErr != nil:
			return newExitError(exitTimerConflict, "%v is deleted, but its handler may have started", target)
		case previous.State == timerstore.Failed || previous.State == timerstore.Retrying:
			return newExitError(exitTimerConflict, "%v is deleted, but its handler has already run and failed", target)
		}
		return newExitError(exitTimerConflict, "%v is deleted, but its fire was already claimed; that attempt runs to its end", target)
	})
}

func (a *app) newTimerPauseCommand(verb, short string, isPaused bool) *cobra.Command {
	return a.newTimerIDCommand(verb, short, func(ctx context.Context, target timerTarget) error {
		err := target.store.SetPaused(ctx, target.id, isPaused)
		if err == nil && !isPaused {
			a.warnIfQueueIsStopped(target.queue)
		}
		return a.reportEdit(err, "%s is %sd.", target.String(), verb)
	})
}

func (a *app) newTimerRerunCommand() *cobra.Command {
	return a.newTimerIDCommand("rerun", "Run a timer's failed fire again", func(ctx context.Context, target timerTarget) error {
		if err := target.store.Rerun(ctx, target.id); err != nil {
			return err
		}
		a.warnIfQueueIsStopped(target.queue)
		if info, err := target.store.Get(ctx, target.id); err == nil && info.State == timerstore.Paused {
			return a.out.printConfirmation("%s runs again once it is resumed.", target.String())
		}
		return a.out.printConfirmation("%s runs again.", target.String())
	})
}

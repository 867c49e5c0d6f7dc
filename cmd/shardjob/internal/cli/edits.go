package cli

import (
	"bufio"
	"context"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/model/record"
)

// reportEdit returns err if it is non-nil, and otherwise prints a confirmation.
func (a *app) reportEdit(err error, format string, args ...any) error {
	if err != nil {
		return err
	}
	return a.out.printConfirmation(format, args...)
}

// addKeyCompletion makes cmd complete an operator key after the job name.
func addKeyCompletion(cmd *cobra.Command) *cobra.Command {
	completeJob := cmd.ValidArgsFunction
	cmd.ValidArgsFunction = func(cmd *cobra.Command, args []string, prefix string) ([]string, cobra.ShellCompDirective) {
		if len(args) == 1 {
			return []string{record.KeyCron, record.KeyShards, record.KeyPaused, record.KeyDisabled}, cobra.ShellCompDirectiveNoFileComp
		}
		return completeJob(cmd, args, prefix)
	}
	return cmd
}

func (a *app) newSetCommand() *cobra.Command {
	cmd := a.newJobCommand("set JOB KEY VALUE", "Override a job's cron or shards; the override survives restarts and deploys", func(ctx context.Context, client *admin.Client, args []string) error {
		if args[1] == record.KeyCron {
			if job, err := client.Job(ctx, args[0]); err == nil && job.IsQueue() {
				return newQueueUsageError(job.Name, `each timer has its own schedule, which "shardjob timer set %s ID --cron EXPR" changes`)
			}
		}
		return a.reportEdit(client.Set(ctx, args[0], args[1], args[2]), "%s: %s is %s, until \"shardjob unset %[1]s %[2]s\".", args[0], args[1], args[2])
	})
	cmd.Example = "  shardjob set report cron \"0 6 * * *\"\n  shardjob set report shards 8"
	return addKeyCompletion(cmd)
}

func (a *app) newUnsetCommand() *cobra.Command {
	return addKeyCompletion(a.newJobCommand("unset JOB KEY", "Remove an override", func(ctx context.Context, client *admin.Client, args []string) error {
		return a.reportEdit(client.Unset(ctx, args[0], args[1]), "%s: %s is no longer overridden.", args[0], args[1])
	}))
}

func (a *app) newDeleteCommand() *cobra.Command {
	var yes bool
	cmd := a.newJobCommand("delete JOB", "Delete a job with its edits, checkpoints and ledger", func(ctx context.Context, client *admin.Client, args []string) error {
		job, err := client.Job(ctx, args[0])
		if err != nil {
			return err
		}
		if !yes {
			if err := a.confirm(ctx, fmt.Sprintf("This cancels the runs of %s and deletes %sits edits, checkpoints and ledger", args[0], textIf(job.IsQueue(), "all its timers, "))); err != nil {
				return err
			}
		}
		return a.reportEdit(client.Delete(ctx, args[0]), "%s is deleted. An instance that still declares it registers it again at its next start or reload; a pause is preserved.", args[0])
	})
	cmd.Flags().BoolVarP(&yes, "yes", "y", false, "skip the confirmation prompt")
	return cmd
}

func (a *app) confirm(ctx context.Context, warning string) error {
	if !isTerminal(os.Stdin) {
		return newExitError(exitUsage, "%s; add --yes to confirm", warning)
	}
	fmt.Fprintf(os.Stderr, "%s. Continue? [y/N] ", warning)
	answer := make(chan string, 1)
	go func() {
		text, _ := bufio.NewReader(os.Stdin).ReadString('\n')
		answer <- strings.ToLower(strings.TrimSpace(text))
	}()
	select {
	case text := <-answer:
		if text == "y" || text == "yes" {
			return nil
		}
	case <-ctx.Done():
	}
	return newExitError(exitFailed, "nothing was changed")
}

func (a *app) newUnfollowCommand() *cobra.Command {
	var job string
	cmd := a.newEtcdCommand("unfollow NAME", "Delete the ledger position of a removed alert route or history", func(ctx context.Context, client *admin.Client, args []string) error {
		return a.reportEdit(client.Unfollow(ctx, job, args[0]), "The ledger no longer retains results for %s.", args[0])
	})
	cmd.Example = "  shardjob unfollow alert-ops\n  shardjob unfollow history"
	cmd.Flags().StringVar(&job, "job", "", "the job that it followed, if it followed only one")
	return cmd
}

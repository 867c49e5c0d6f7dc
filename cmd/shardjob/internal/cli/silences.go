package cli

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/shardjob/shardjob/admin"
)

func (a *app) newSilenceCommand() *cobra.Command {
	var duration time.Duration
	cmd := a.newJobCommand("silence PATTERN", "Drop the alerts of the matching jobs for a duration", func(ctx context.Context, client *admin.Client, args []string) error {
		c, err := a.newTimeCodec("")
		if err != nil {
			return err
		}
		silence, err := client.Silence(ctx, args[0], duration)
		if err != nil {
			return err
		}
		return a.out.printValue(silence, func() {
			a.out.printResult("The alerts of %s are dropped%s.", silence.Pattern, formatUntil(silence.End, c))
		})
	})
	cmd.Example = "  shardjob silence 'payout-*' --for 2h --reason \"the bank is down\"\n  shardjob silence '*' --for 30m"
	addDurationFlag(cmd.Flags(), &duration, "for", 0, "how long the silence lasts")
	_ = cmd.MarkFlagRequired("for") // the flag exists
	return cmd
}

func (a *app) newSilencesCommand() *cobra.Command {
	return a.newEtcdCommand("silences", "List the active silences", func(ctx context.Context, client *admin.Client, _ []string) error {
		c, err := a.newTimeCodec("")
		if err != nil {
			return err
		}
		silences, err := client.Silences(ctx)
		if err != nil {
			return err
		}
		return a.out.printValue(silences, func() {
			if len(silences) == 0 {
				a.out.printDiagnostic("No active silences in namespace %q.", client.Namespace())
				return
			}
			rows := [][]string{{"PATTERN", "SINCE", "UNTIL", "ACTOR", "REASON"}}
			for _, s := range silences {
				rows = append(rows, []string{s.Pattern, c.format(s.Start.Truncate(time.Second)), c.format(s.End.Truncate(time.Second)), s.Actor, truncateCell(s.Reason)})
			}
			a.out.printTable(rows)
		})
	})
}

func (a *app) newUnsilenceCommand() *cobra.Command {
	cmd := a.newEtcdCommand("unsilence PATTERN", "End a silence early", func(ctx context.Context, client *admin.Client, args []string) error {
		err := client.Unsilence(ctx, args[0])
		if errors.Is(err, admin.ErrNoSilence) {
			return fmt.Errorf(`%w; "shardjob silences" lists the patterns`, err)
		}
		return a.reportEdit(err, "The silence of %s has ended.", args[0])
	})
	cmd.ValidArgsFunction = a.completeNames(func(client *admin.Client, ctx context.Context) (patterns []string, err error) {
		silences, err := client.Silences(ctx)
		for _, silence := range silences {
			patterns = append(patterns, silence.Pattern)
		}
		return patterns, err
	})
	return cmd
}

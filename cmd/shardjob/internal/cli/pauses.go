package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/human"
	"github.com/shardjob/shardjob/internal/model/record"
)

// pauseFlags are the flags that pause and resume share.
type pauseFlags struct {
	all   bool
	items []int
}

// pauseReport is the JSON result of "pause" and "resume".
type pauseReport struct {
	Message string              `json:"message"`
	Jobs    []admin.PauseResult `json:"jobs"`
}

// newSelectionCommand returns a command that takes names and patterns, --all, or one job with --items.
func (a *app) newSelectionCommand(name, short, allUsage string, flags *pauseFlags, run commandFunc) *cobra.Command {
	cmd := a.newEtcdCommand(name+" JOB|PATTERN...", short, func(ctx context.Context, client *admin.Client, args []string) error {
		err := run(ctx, client, args)
		if !errors.Is(err, admin.ErrNoJob) {
			return err
		}
		return fmt.Errorf("%w\nNothing was changed in namespace %q%s", err, client.Namespace(), suggestJobName(ctx, client, args))
	})
	cmd.Args = func(_ *cobra.Command, args []string) error {
		switch {
		case flags.all && len(args) > 0:
			return fmt.Errorf("--all takes no job, but %q is given", args[0])
		case !flags.all && len(args) == 0:
			return errors.New("JOB is missing; give names, patterns or --all")
		case flags.items != nil && len(args) != 1:
			return errors.New("--items takes exactly one job")
		}
		return nil
	}
	completeFirst := a.completeNames((*admin.Client).JobNames)
	cmd.ValidArgsFunction = func(cmd *cobra.Command, _ []string, prefix string) ([]string, cobra.ShellCompDirective) {
		return completeFirst(cmd, nil, prefix)
	}
	cmd.Flags().BoolVar(&flags.all, "all", false, allUsage)
	addItemsFlag(cmd.Flags(), &flags.items)
	return cmd
}

// suggestJobName returns a hint for the first of args that looks like a misspelled name.
func suggestJobName(ctx context.Context, client *admin.Client, args []string) string {
	names, err := client.JobNames(ctx)
	if err == nil && len(names) == 0 {
		return emptyNamespaceHint
	}
	for _, arg := range args {
		if _, exists := slices.BinarySearch(names, arg); !exists && record.CheckName(arg) == nil {
			if suggestion := human.FormatSuggestion(arg, names); suggestion != "" {
				return suggestion
			}
		}
	}
	return `; "shardjob jobs" lists its jobs`
}

func (a *app) newPauseCommand() (cmd *cobra.Command) {
	var flags pauseFlags
	var options admin.PauseOptions
	run := func(ctx context.Context, client *admin.Client, args []string) error {
		if flags.items != nil {
			return a.reportEdit(client.DisableItems(ctx, args[0], flags.items...), "%s: items %s are paused.", args[0], record.Items(flags.items).String())
		}
		if cmd.Flags().Changed("for") && options.For == 0 {
			return newExitError(exitUsage, "--for is 0; omit it for a pause with no end time")
		}
		c, err := a.newTimeCodec("")
		if err != nil {
			return err
		}
		var results []admin.PauseResult
		if reduceGCFrequency(); flags.all {
			results, err = client.PauseAll(ctx, options)
		} else {
			results, err = client.PauseJobs(ctx, args, options)
		}
		if err != nil {
			return err
		}
		return a.printPaused(results, flags.all, c)
	}
	cmd = a.newSelectionCommand("pause", "Skip the scheduled fires of jobs until they are resumed", `every job; "resume --all" undoes it`, &flags, run)
	cmd.Example = "  shardjob pause report\n  shardjob pause 'payout-*' invoices --for 1h\n  shardjob pause --all --reason \"database failover\""
	addDurationFlag(cmd.Flags(), &options.For, "for", 0, "resume after this long, unless a job has a longer pause")
	cmd.MarkFlagsMutuallyExclusive("for", "items")
	return cmd
}

// printPaused lists the jobs of a pause. For --all, it lists only those whose pause differs from the requested one.
func (a *app) printPaused(results []admin.PauseResult, isAll bool, c *timeCodec) error {
	if only := results[0]; len(results) == 1 {
		message := fmt.Sprint(only.Job, " is ", textIf(!only.Changed, "already "), "paused", formatUntil(only.Until, c), textIf(!only.Changed, ": "+only.Why), ".")
		return a.printPauseReport(pauseReport{message, results}, nil, c)
	}
	// No job's pause ends before the requested one.
	earliest := slices.MinFunc(results, func(a, b admin.PauseResult) int {
		if a.Until.IsZero() || b.Until.IsZero() {
			return b.Until.Compare(a.Until)
		}
		return a.Until.Compare(b.Until)
	})
	longer := slices.DeleteFunc(slices.Clone(results), func(result admin.PauseResult) bool { return result.Until.Equal(earliest.Until) })
	message := fmt.Sprintf("%d jobs are paused%s%s.", len(results), formatUntil(earliest.Until, c), textIf(len(longer) > 0, fmt.Sprintf(", and %d of them for longer", len(longer))))
	if !isAll {
		longer = results
	}
	return a.printPauseReport(pauseReport{message, results}, longer, c)
}

func formatUntil(end time.Time, c *timeCodec) string {
	if end.IsZero() {
		return ""
	}
	return " until " + c.format(end.Truncate(time.Second))
}

func (a *app) newResumeCommand() *cobra.Command {
	var flags pauseFlags
	run := func(ctx context.Context, client *admin.Client, args []string) error {
		if flags.items != nil {
			return a.reportEdit(client.EnableItems(ctx, args[0], flags.items...), "%s: items %s are resumed.", args[0], record.Items(flags.items).String())
		}
		c, err := a.newTimeCodec("")
		if err != nil {
			return err
		}
		var results []admin.PauseResult
		if reduceGCFrequency(); flags.all {
			results, err = client.ResumeAll(ctx)
		} else {
			results, err = client.ResumeJobs(ctx, args)
		}
		if err != nil {
			return err
		}
		return a.printResumed(results, flags.all, c)
	}
	cmd := a.newSelectionCommand("resume", "Resume paused jobs; skipped fires are not run", `undo "pause --all", and leave other pauses in place`, &flags, run)
	cmd.Example = "  shardjob resume report\n  shardjob resume 'payout-*'\n  shardjob resume --all"
	return cmd
}

// printResumed lists the jobs that were resumed or, for --all, those that stay paused.
func (a *app) printResumed(results []admin.PauseResult, isAll bool, c *timeCodec) error {
	resumed := slices.DeleteFunc(slices.Clone(results), func(result admin.PauseResult) bool { return !result.Changed || result.Paused })
	paused := slices.DeleteFunc(slices.Clone(results), func(result admin.PauseResult) bool { return !result.Paused })
	report := pauseReport{"Resumed " + formatCount(len(resumed), "job") + ".", results}
	switch {
	case isAll && len(paused) > 0:
		report.Message += fmt.Sprintf(" Still paused: %d; \"shardjob resume JOB\" ends any pause.", len(paused))
		return a.printPauseReport(report, paused, c)
	case isAll:
		resumed = nil
	case len(results) == 1:
		report.Message, resumed = results[0].Job+" is resumed.", nil
	}
	return a.printPauseReport(report, resumed, c)
}

// printPauseReport prints the report's message and, as text, a table of listed.
func (a *app) printPauseReport(report pauseReport, listed []admin.PauseResult, c *timeCodec) error {
	return a.out.printValue(report, func() {
		if a.out.printResult("%s", report.Message); len(listed) == 0 {
			return
		}
		rows := [][]string{{"JOB", "STATE", "UNTIL", "WHY"}}
		for _, result := range listed {
			state := "resumed"
			if result.Paused {
				state = "paused"
			}
			rows = append(rows, []string{result.Job, state, c.format(result.Until.Truncate(time.Second)), truncateCell(result.Why)})
		}
		a.out.printResult("")
		a.out.printTable(rows)
	})
}

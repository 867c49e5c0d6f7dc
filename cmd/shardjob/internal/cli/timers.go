package cli

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"

	"github.com/spf13/cobra"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/model/timeline"
	"github.com/shardjob/shardjob/internal/timerstore"
)

// newQueueCommand returns a command whose first argument must name a registered timer queue.
func (a *app) newQueueCommand(use, short string, run func(ctx context.Context, client *admin.Client, queue admin.Job, args []string) error) *cobra.Command {
	cmd := a.newJobCommand(use, short, func(ctx context.Context, client *admin.Client, args []string) error {
		job, err := client.Job(ctx, args[0])
		if err != nil {
			return err
		}
		if !job.IsQueue() {
			return fmt.Errorf("job %q: %w", job.Name, admin.ErrNoQueue)
		}
		return run(ctx, client, job, args)
	})
	cmd.ValidArgsFunction = a.completeNames(listQueueNames)
	return cmd
}

func listQueueNames(client *admin.Client, ctx context.Context) (names []string, err error) {
	jobs, err := client.Jobs(ctx)
	for _, job := range slices.DeleteFunc(jobs, func(job admin.Job) bool { return !job.IsQueue() }) {
		names = append(names, job.Name)
	}
	return names, err
}

// newQueueUsageError refuses a command that does not apply to a timer queue. alternative has the queue's name as its
// only verb.
func newQueueUsageError(queue, alternative string) error {
	return newExitError(exitUsage, "%s is a timer queue, to which this command does not apply; %s", queue, fmt.Sprintf(alternative, queue))
}

// timerList is the JSON result of "timers".
type timerList struct {
	Counts admin.TimerCounts `json:"counts"`
	Timers []admin.Timer     `json:"timers"`
	// HasMore is set if further timers match.
	HasMore bool `json:"more"`
}

func (a *app) newTimersCommand() *cobra.Command {
	var query admin.TimerQuery
	var limit int
	var onlyCounts bool
	cmd := a.newQueueCommand("timers QUEUE", "Count a queue's timers, and list them by id", func(ctx context.Context, client *admin.Client, queue admin.Job, _ []string) error {
		if limit < 1 {
			return newExitError(exitUsage, "--limit must be 1 or more; use --counts to list no timer")
		}
		c, err := a.newTimeCodec("")
		if err != nil {
			return err
		}
		reduceGCFrequency()
		var list timerList
		if list.Counts, err = client.CountTimers(ctx, queue.Name); err != nil {
			return err
		}
		printCounts := func() { a.out.printResult("%s: %s", queue.Name, formatTimerCounts(list.Counts)) }
		if onlyCounts {
			return a.out.printValue(list.Counts, printCounts)
		}
		query.Limit = min(limit, math.MaxInt-1) + 1
		if list.Timers, err = client.Timers(ctx, queue.Name, query); err != nil {
			return err
		}
		list.Timers, list.HasMore = list.Timers[:min(limit, len(list.Timers))], len(list.Timers) > limit
		return a.out.printValue(list, func() {
			printCounts()
			a.printTimers(list, c)
		})
	})
	f := cmd.Flags()
	f.StringVar(&query.Prefix, "prefix", "", "only the ids that start with this `text`")
	f.StringVar(&query.After, "after", "", "only the ids after this `id`, for the next page")
	f.BoolVar(&query.Failed, "failed", false, "only the timers that have a failed run")
	f.IntVar(&limit, "limit", 50, "maximum number of rows")
	f.BoolVar(&onlyCounts, "counts", false, "print only the whole queue's counts")
	for _, filter := range []string{"prefix", "after", "failed", "limit"} {
		cmd.MarkFlagsMutuallyExclusive("counts", filter)
	}
	return cmd
}

func formatTimerCounts(counts admin.TimerCounts) string {
	about := textIf(counts.IsEstimate, "about ")
	return fmt.Sprintf("%s, %s%d pending, %[2]s%[4]d overdue, %d failed", formatCount(int(counts.Total), "timer"), about, counts.Pending, counts.Overdue, counts.Failed)
}

func (a *app) printTimers(list timerList, c *timeCodec) {
	if len(list.Timers) == 0 {
		if list.Counts.Total > 0 {
			a.out.printDiagnostic("No timer matches.")
		}
		return
	}
	rows := [][]string{{"ID", "STATE", "NEXT", "CRON", "NOTE"}}
	for _, t := range list.Timers {
		note := joinNonEmpty("; ", textIf(t.IsOverdue, "overdue"), cmp.Or(formatTimerError(t), formatTimerFailure(t.Failure, c)))
		rows = append(rows, []string{timerstore.FormatID(t.ID), string(t.State), c.format(t.Next), formatTimerCron(t.TimerSpec), truncateCell(note)})
	}
	a.out.printResult("")
	if a.out.printTable(rows); list.HasMore {
		a.out.printDiagnostic("Showing the first %d by id; increase --limit, or continue with --after and the last id.", len(list.Timers))
	}
}

func formatTimerCron(spec admin.TimerSpec) string {
	return spec.Cron + textIf(spec.TimeZone != "", " ("+spec.TimeZone+")")
}

func formatTimerError(t admin.Timer) string {
	return textIf(t.Attempts > 0, fmt.Sprintf("attempt %d failed: ", t.Attempts)) + t.LastError
}

func formatTimerFailure(failure *admin.TimerFailure, c *timeCodec) string {
	if failure == nil {
		return ""
	}
	return fmt.Sprintf("the fire at %s failed after %s: %s", c.format(failure.FireTime), formatCount(failure.Attempts, "attempt"), failure.Message)
}

func (a *app) newTimerGetCommand() *cobra.Command {
	return a.newTimerIDCommand("get", "Show a timer with its state and its payload", func(ctx context.Context, target timerTarget) error {
		t, err := target.client.Timer(ctx, target.queue.Name, target.id)
		if err != nil {
			return err
		}
		c, err := a.newTimeCodec(timeline.ZoneName(t.Cron, t.TimeZone))
		if err != nil {
			return err
		}
		return a.out.printValue(t, func() {
			a.out.printProperties([][]string{
				{"ID", timerstore.FormatID(t.ID)},
				{"State", string(t.State) + textIf(t.IsOverdue, ", overdue")},
				{"At", c.format(t.At)},
				{"Cron", formatTimerCron(t.TimerSpec)},
				{"Start", c.format(t.Start)},
				{"End", c.format(t.End)},
				{"Next", c.format(t.Next)},
				{"Last error", formatTimerError(t)},
				{"Failure", formatTimerFailure(t.Failure, c)},
				{"Payload", string(t.Payload)},
			})
		})
	})
}

package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/shardjob/shardjob/admin"
)

func (a *app) newBackfillCommand() *cobra.Command {
	var o admin.BackfillOptions
	var isDownstream, isDryRun bool
	var resumeID string
	wait := waitFlags{wait: true}
	cmd := a.newZonedCommand("backfill JOB", "Run each scheduled fire of a past range, and show the progress", func(ctx context.Context, client *admin.Client, job admin.Job, c *timeCodec) error {
		switch {
		case job.IsQueue():
			return newQueueUsageError(job.Name, `set a timer for a past time with "shardjob timer set %s ID --at TIME"`)
		case o.From.After(o.Through):
			return newExitError(exitUsage, "--from is %s, which is after --through, %s", c.format(o.From), c.format(o.Through))
		case isDryRun:
			return a.printBackfillPlan(ctx, client, job.Name, o, isDownstream)
		case resumeID != "":
			previous, err := readDownstream(ctx, client, job.Name, resumeID)
			if err != nil {
				return err
			}
			backfill, err := client.ResumeDownstream(withTraceContext(ctx), resumeID)
			if err != nil {
				return err
			}
			return a.reportDownstream(ctx, client, backfill, wait, cmp.Or(textIf(previous.State == admin.Succeeded, "has already succeeded"),
				textIf(!previous.State.Final(), "is still open"), "is resumed"))
		case isDownstream:
			backfill, err := client.BackfillDownstream(withTraceContext(ctx), job.Name, o)
			if err != nil {
				return err
			}
			return a.reportDownstream(ctx, client, backfill, wait, "is "+textIf(backfill.Existed, "already ")+"stored")
		}
		request, err := client.Backfill(withTraceContext(ctx), job.Name, o)
		if err != nil {
			return err
		}
		return a.reportRequest(ctx, client, job, request, wait, c)
	})
	cmd.Example = `  shardjob backfill report --from 2027-01-01 --through 2027-01-31 --parallel 4
  shardjob backfill extract --from 2027-01-01 --downstream --dry-run`
	f := cmd.Flags()
	wait.addFlags(f)
	addRequestFlags(f, &o.ID, &o.Parameter, &o.Items, &o.Priority)
	f.Var(&timeFlag{&o.From, parsePastTime, ""}, "from", "the range's first `time`")
	f.Var(&timeFlag{&o.Through, parseLastTime, "now"}, "through", "the range's last `time`; a date includes its whole day")
	f.IntVar(&o.Parallel, "parallel", 1, "maximum number of concurrent fires per item")
	f.BoolVar(&isDownstream, "downstream", false, "also run every job that depends on it or starts on it, in dependency order")
	f.BoolVar(&isDryRun, "dry-run", false, "print the fires that would run, and change nothing")
	f.StringVar(&resumeID, "resume", "", "continue the failed or stopped downstream backfill with this `id`")
	cmd.MarkFlagsOneRequired("from", "resume")
	for _, name := range []string{"from", "through", "parallel", "dry-run", "id", "parameter", "items", "priority"} {
		cmd.MarkFlagsMutuallyExclusive("resume", name)
	}
	return cmd
}

func (a *app) printBackfillPlan(ctx context.Context, client *admin.Client, job string, options admin.BackfillOptions, isDownstream bool) error {
	plan, err := client.PlanDownstream(ctx, job, options)
	if err != nil {
		return err
	}
	downstreamCount := len(plan.Jobs) - 1
	if !isDownstream {
		plan = admin.DownstreamPlan{Jobs: plan.Jobs[:1]}
	}
	rows := [][]string{{"JOB", "FIRES", "FIRST", "LAST", "AFTER", "NOTE"}}
	for _, planned := range plan.Jobs {
		c, err := a.newTimeCodec(planned.TimeZone)
		if err != nil {
			return err
		}
		var first, last time.Time
		if count := len(planned.Fires); count > 0 {
			first, last = planned.Fires[0], planned.Fires[count-1]
		}
		rows = append(rows, []string{planned.Job, strconv.Itoa(len(planned.Fires)), c.format(first), c.format(last), strings.Join(planned.After, ", "), textIf(planned.Paused, "paused")})
	}
	for _, omitted := range plan.Omitted {
		rows = append(rows, []string{omitted.Job, "0", "", "", "", "omitted: " + omitted.Reason})
	}
	return a.out.printValue(plan, func() {
		a.out.printTable(rows)
		a.out.printDiagnostic("This is a dry run, so nothing was stored.%s",
			textIf(!isDownstream && downstreamCount > 0, " --downstream adds "+formatCount(downstreamCount, "job")+"."))
	})
}

func includesJob(backfill admin.DownstreamBackfill, job string) bool {
	return backfill.Job == job || slices.ContainsFunc(backfill.Jobs, func(p admin.DownstreamProgress) bool { return p.Job == job })
}

// readDownstream returns the downstream backfill id, or an [admin.ErrNoRequest] if it does not include job.
func readDownstream(ctx context.Context, client *admin.Client, job, id string) (admin.DownstreamBackfill, error) {
	backfill, err := client.ReadDownstream(ctx, id)
	if err == nil && !includesJob(backfill, job) {
		err = fmt.Errorf("job %q: %w: the downstream backfill %s is one of job %q", job, admin.ErrNoRequest, id, backfill.Job)
	}
	return backfill, err
}

// readOpenDownstreams returns the downstream backfills that include job and have not ended.
func readOpenDownstreams(ctx context.Context, client *admin.Client, job string) ([]admin.DownstreamBackfill, error) {
	backfills, err := client.ListDownstream(ctx)
	return slices.DeleteFunc(backfills, func(b admin.DownstreamBackfill) bool { return b.State.Final() || !includesJob(b, job) }), err
}

// summarizeDownstream returns the progress of all jobs, with one run for each fire.
func summarizeDownstream(backfill admin.DownstreamBackfill) admin.Outcome {
	summary := admin.Outcome{Tally: map[admin.State]int64{}}
	for _, job := range backfill.Jobs {
		summary.Runs += int64(job.Fires)
		for state, count := range job.Tally {
			if state.Final() {
				summary.Tally[state] += count
			}
		}
	}
	return summary
}

func formatDownstreamProgress(backfill admin.DownstreamBackfill) string {
	summary := summarizeDownstream(backfill)
	return joinNonEmpty("; ", fmt.Sprintf("%s, from %s: %d of %d fires succeeded", backfill.ID, backfill.Job, summary.Tally[admin.Succeeded], summary.Runs), truncateCell(backfill.Message))
}

// reportDownstream confirms that backfill has changed as predicate says, and waits for it if flags say so.
func (a *app) reportDownstream(ctx context.Context, client *admin.Client, backfill admin.DownstreamBackfill, flags waitFlags, predicate string) error {
	text := fmt.Sprintf("%s: downstream backfill %s %s; it has %s of %s.", backfill.Job, backfill.ID, predicate,
		formatCount(int(summarizeDownstream(backfill).Runs), "fire"), formatCount(len(backfill.Jobs), "job"))
	if !flags.isWaiting() {
		return a.out.printValue(backfill, func() { a.out.printResult("%s", text) })
	}
	a.out.printDiagnostic("%s", text)
	return a.waitForDownstream(ctx, client, backfill, flags.timeout)
}

// waitForDownstream prints the outcome of backfill, and returns an error unless it succeeded.
func (a *app) waitForDownstream(ctx context.Context, client *admin.Client, backfill admin.DownstreamBackfill, timeout time.Duration) error {
	ended, err := a.printDownstreamOutcome(ctx, client, backfill, timeout)
	if err == nil && ended.State != admin.Succeeded {
		return fmt.Errorf("the backfill did not succeed; continue it with \"shardjob backfill %s --resume %s\"", backfill.Job, backfill.ID)
	}
	return err
}

// printDownstreamOutcome waits until backfill has ended, and prints the result of each job.
func (a *app) printDownstreamOutcome(ctx context.Context, client *admin.Client, backfill admin.DownstreamBackfill, timeout time.Duration) (admin.DownstreamBackfill, error) {
	waitCtx, cancel := withOptionalTimeout(ctx, timeout)
	defer cancel()
	stopProgress := a.startProgressReporter(waitCtx, "fires", func(ctx context.Context) (admin.Outcome, error) {
		current, err := client.ReadDownstream(ctx, backfill.ID)
		return summarizeDownstream(current), err
	})
	ended, err := client.WaitDownstream(waitCtx, backfill.ID)
	stopProgress(summarizeDownstream(ended))
	switch {
	case err != nil && waitCtx.Err() != nil:
		return ended, newStillOpenError(admin.Request{Kind: "backfill", Job: backfill.Job, ID: backfill.ID})
	case err != nil:
		return ended, err
	}
	return ended, a.out.printValue(ended, func() {
		a.out.printResult("%s: %s\n", ended.Job, joinNonEmpty("; ", string(ended.State), ended.Message))
		rows := [][]string{{"JOB", "FIRES", "RESULTS"}}
		for _, job := range ended.Jobs {
			rows = append(rows, []string{job.Job, strconv.Itoa(job.Fires), formatStateCounts(job.Tally)})
		}
		a.out.printTable(rows)
	})
}

// stopDownstream stops the downstream backfill id. It returns notFound if job is in no such backfill.
func (a *app) stopDownstream(ctx context.Context, client *admin.Client, job, id string, flags waitFlags, notFound error) error {
	if _, err := readDownstream(ctx, client, job, id); errors.Is(err, admin.ErrNoRequest) {
		return notFound
	} else if err != nil {
		return err
	}
	backfill, err := client.StopDownstream(ctx, id)
	if err != nil {
		return err
	}
	if flags.isWaiting() {
		_, err = a.printDownstreamOutcome(ctx, client, backfill, flags.timeout)
		return err
	}
	return a.reportDownstream(ctx, client, backfill, flags, cmp.Or(textIf(backfill.State.Final(), "has ended"), "is being stopped"))
}

package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/human"
	"github.com/shardjob/shardjob/internal/model/record"
)

// defaultItemLimit is the number of items that status lists and logs reads without --items.
const defaultItemLimit = 50

// jobStatus is the JSON result of "status".
type jobStatus struct {
	admin.Status
	Timers  *admin.TimerCounts `json:"timers,omitzero"`
	FanOuts []admin.FanOut     `json:"fan_outs,omitempty"`
	// Backfills are the open downstream backfills that include the job.
	Backfills []admin.DownstreamBackfill `json:"downstream_backfills,omitempty"`
	// Edits has who wrote each operator key.
	Edits map[string]admin.AuditEntry `json:"edits,omitempty"`
}

func (a *app) newStatusCommand() *cobra.Command {
	var items []int
	cmd := a.newJobCommand("status JOB", "Show a job's state with its reason, its settings and its items", func(ctx context.Context, client *admin.Client, args []string) error {
		var status jobStatus
		var err error
		if status.Status, err = client.Status(ctx, args[0]); err != nil {
			return err
		}
		if status.Timers, err = readTimerCounts(ctx, client, status.Job); err != nil {
			return err
		}
		if status.Edits, err = client.Edits(ctx, status.Name); err != nil {
			return err
		}
		var fanOutErr, backfillErr error
		if status.Backfills, backfillErr = readOpenDownstreams(ctx, client, status.Name); isFatalReadError(backfillErr) {
			return backfillErr
		}
		if status.FanOuts, fanOutErr = readCurrentFanOuts(ctx, client, status.Job); isFatalReadError(fanOutErr) {
			return fanOutErr
		}
		c, err := a.newTimeCodec(getJobZone(status.Job))
		if err != nil {
			return err
		}
		if slices.Sort(items); items != nil {
			status.Items = slices.DeleteFunc(status.Items, func(it admin.Item) bool { return !record.Items(items).Has(it.Item) })
		}
		return errors.Join(backfillErr, fanOutErr, a.out.printValue(status, func() {
			a.out.printResult("%s: %s\n", status.Name, status.ConvertTimes(status.Why, c.zone))
			a.printSettings(status, c)
			a.printFanOuts(status.FanOuts, c)
			a.printItems(status.Items, max(defaultItemLimit, len(items)), c)
		}))
	})
	addItemsFlag(cmd.Flags(), &items)
	return cmd
}

func (a *app) printSettings(job jobStatus, c *timeCodec) {
	s, timers := job.Settings, ""
	if job.Timers != nil {
		timers = "a queue of " + formatTimerCounts(*job.Timers)
	}
	formatOverride := func(key string) string { return textIf(slices.Contains(job.Overridden, key), ", set by an operator") }
	shards := fmt.Sprint(job.Count, textIf(job.Count != s.Shards, fmt.Sprint(", changing to ", s.Shards)), formatOverride(record.KeyShards))
	if s.Broadcast {
		shards = fmt.Sprint(job.Count, ", one for each instance (broadcast)")
	}
	rows := [][]string{
		{"State", string(job.State)},
		{"Paused until", c.format(job.PausedUntil.Truncate(time.Second))},
		{"Alerts", textIf(job.SilencePattern != "", "silenced"+formatUntil(job.SilencedUntil, c)+", by the pattern "+job.SilencePattern)},
		{"Description", s.Description},
		{"Timers", timers},
		{"Step of", job.StepOf()},
		{"Schedule", joinNonEmpty("  ", s.Cron, job.Schedule) + formatOverride(record.KeyCron)},
		{"Next fire", c.format(job.Next)},
		{"Deadline", s.Deadline},
		{"Missed deadline", formatMissedDeadline(job.MissedDeadline, c)},
		{"Shards", shards},
		{"Placement", textIf(!s.Broadcast, s.Placement.Strategy)},
		{"Disabled items", record.Items(job.Disabled).String()},
		{"Instances", strconv.Itoa(job.Instances)},
		{"Conflict", job.Conflict},
		{"Parameter", truncateCell(s.Parameter)},
		{"Misfire", s.Misfire},
		{"Overlap", s.Overlap + textIf(s.MaxOverlap > 0, fmt.Sprintf(", up to %d runs of an item", s.MaxOverlap))},
		{"Pool", s.Pool},
		{"Pause after", textIf(s.PauseAfterFailures > 0, formatCount(s.PauseAfterFailures, "consecutive failed fire"))},
		{"Timeout", textIf(s.Timeout != 0, s.Timeout.String())},
		{"Retries", textIf(s.Retry.Max > 0, fmt.Sprintf("%d, the first after %v", s.Retry.Max, cmp.Or(time.Duration(s.Retry.Delay), time.Second)))},
	}
	rows = append(rows, formatEdits(job.Edits, c)...)
	for _, r := range job.Refused {
		rows = append(rows, []string{"Refused edit", formatRefusal(r)}, []string{"Withdraw it with", formatRevertCommand(job.Name, r)})
	}
	for _, text := range job.Unreadable {
		rows = append(rows, []string{"Unreadable", text})
	}
	for _, r := range job.Requests {
		rows = append(rows, []string{"Open " + r.Kind, joinNonEmpty("  ", r.ID, joinNonEmpty(" to ", c.format(r.FireTime), c.format(r.Through)))})
	}
	for _, backfill := range job.Backfills {
		rows = append(rows, []string{"Downstream backfill", formatDownstreamProgress(backfill)})
	}
	a.out.printProperties(rows)
}

func formatMissedDeadline(m *admin.MissedDeadline, c *timeCodec) string {
	if m == nil {
		return ""
	}
	return fmt.Sprintf("%s, of the fire at %s. %s", c.format(m.Deadline), c.format(m.FireTime), truncateCell(m.Why))
}

func formatRefusal(r admin.Refusal) string {
	return fmt.Sprintf("%s = %q: %s", r.Key, truncateCell(r.Value), r.Reason)
}

// formatRevertCommand returns the command that withdraws a refused edit of job and keeps the value in force.
func formatRevertCommand(job string, r admin.Refusal) string {
	verb, arguments := "unset", []string{job, r.Key}
	if r.InForce != "" {
		verb, arguments = "set", append(arguments, r.InForce)
	}
	if strings.HasPrefix(job, "-") || strings.HasPrefix(r.Key, "-") {
		arguments = slices.Insert(arguments, 0, "--")
	}
	return "shardjob " + verb + " " + human.JoinShellWords(arguments)
}

// printItems prints up to limit items. If there are more, unhealthy items come first.
func (a *app) printItems(items []admin.Item, limit int, c *timeCodec) {
	if len(items) == 0 {
		return
	}
	shown := items
	if len(items) > limit {
		isHealthy := func(it admin.Item) bool { return it.Holder != "" && it.Stuck+it.Unreadable == "" && !it.IsFailing() }
		unhealthy := slices.DeleteFunc(slices.Clone(items), isHealthy)
		shown = append(unhealthy, slices.DeleteFunc(slices.Clone(items), func(it admin.Item) bool { return !isHealthy(it) })...)[:limit]
	}
	rows := [][]string{{"ITEM", "HOLDER", "STATE", "LAST SUCCESS", "LAST FAILURE", "NOTE"}}
	for _, it := range shown {
		state, failed, note := cmp.Or(textIf(it.Stuck != "", "stuck on "+it.Stuck), textIf(it.Disabled, "disabled"), "idle"), "", it.Unreadable
		if len(it.Open) > 0 {
			state, note = string(it.Open[0].State), cmp.Or(note, it.Open[0].Message)
			if it.Open[0].State == admin.Waiting {
				note = human.ConvertTimes(note, c.zone)
			}
		}
		if it.LastFailure != nil {
			failed, note = c.format(it.LastFailure.FireTime), cmp.Or(note, textIf(it.IsFailing(), it.LastFailure.Message))
		}
		note = joinNonEmpty("; ", textIf(it.Member != "" && it.Member != it.Holder, "for instance "+it.Member), textIf(it.Load > 0, fmt.Sprintf("load %.4g", it.Load)),
			textIf(it.ConsecutiveFailures > 0, formatCount(it.ConsecutiveFailures, "consecutive failure")), textIf(!it.Next.IsZero(), "next run at "+c.format(it.Next)), note)
		rows = append(rows, []string{strconv.Itoa(it.Item), it.Holder, state, c.format(it.LastSuccess), failed, truncateCell(note)})
	}
	a.out.printResult("")
	a.out.printTable(rows)
	if len(shown) < len(items) {
		a.out.printResult("… and %d more; select some with --items, or use --json.", len(items)-len(shown))
	}
}

func (a *app) newDumpCommand() *cobra.Command {
	return a.newJobCommand("dump JOB", "Print a job's keys for a bug report, with parameters and errors", func(ctx context.Context, client *admin.Client, args []string) error {
		values := map[string]string{}
		if err := client.Dump(ctx, args[0], func(key, value string) { values[key] = value }); err != nil {
			return err
		}
		return a.out.printValue(values, func() {
			for _, key := range slices.Sorted(maps.Keys(values)) {
				a.out.printResult("%s\n  %s", key, values[key])
			}
		})
	})
}

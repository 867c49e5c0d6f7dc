package cli

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/shardjob/shardjob/admin"
)

// withAuditFlags adds --reason and --actor to each of commands, which write to etcd, and returns them.
func (a *app) withAuditFlags(commands ...*cobra.Command) []*cobra.Command {
	for _, cmd := range commands {
		cmd.Flags().StringVar(&a.reason, "reason", "", "`text` that says why, for the audit log")
		cmd.Flags().StringVar(&a.actor, "actor", "", "`name` for the audit log; or set SHARDJOB_ACTOR (default user@host)")
		cmd.Flags().Lookup("actor").Annotations = map[string][]string{environmentKey: {"SHARDJOB_ACTOR"}}
	}
	return commands
}

func (a *app) newAuditCommand() (cmd *cobra.Command) {
	var query admin.AuditQuery
	cmd = a.newJobCommand("audit [JOB]", "List who changed what and why, newest first", func(ctx context.Context, client *admin.Client, args []string) error {
		if query.Limit < 1 {
			return newExitError(exitUsage, "--limit is %d, and must be positive", query.Limit)
		}
		var job admin.Job
		var jobErr error
		if len(args) > 0 {
			query.Job = args[0]
			if job, jobErr = client.Job(ctx, args[0]); jobErr != nil && !errors.Is(jobErr, admin.ErrNoJob) {
				return jobErr
			}
		}
		c, err := a.newTimeCodec(getJobZone(job))
		if err != nil {
			return err
		}
		if err := c.parseFlags(cmd.Flags()); err != nil {
			return err
		}
		limit := query.Limit
		query.Limit = max(limit, limit+1) // the extra entry shows that there are more
		entries, readErr := client.Audit(ctx, query)
		if readErr != nil && !errors.Is(readErr, admin.ErrUnreadable) {
			return readErr
		}
		if jobErr != nil && len(entries) == 0 { // a deleted job has entries, and a mistyped name has none
			if older, _ := client.Audit(ctx, admin.AuditQuery{Job: query.Job, Limit: 1}); len(older) == 0 {
				return jobErr
			}
		}
		shown := append([]admin.AuditEntry{}, entries[:min(len(entries), limit)]...)
		err = a.out.printValue(shown, func() { a.printAuditEntries(shown, c) })
		if len(entries) > limit {
			a.out.printDiagnostic("There are older entries; raise --limit to list them.")
		}
		return errors.Join(err, readErr)
	})
	cmd.Flags().Var(&timeFlag{&query.Since, parsePastTime, ""}, "since", "omit entries before this `time`, such as 2h or yesterday")
	cmd.Flags().IntVar(&query.Limit, "limit", 50, "maximum number of rows")
	return cmd
}

func (a *app) printAuditEntries(entries []admin.AuditEntry, c *timeCodec) {
	if len(entries) == 0 {
		a.out.printDiagnostic("No audit entries.")
		return
	}
	rows := [][]string{{"TIME", "ACTOR", "JOB", "ACTION", "DETAIL", "REASON"}}
	for _, e := range entries {
		target := textIf(e.Target != "paused" && e.Target != "disabled" || e.Action != "pause" && e.Action != "resume", e.Target)
		rows = append(rows, []string{
			c.format(e.Time.Truncate(time.Second)), truncateCell(e.FormatActor()), e.Job, truncateCell(joinNonEmpty(" ", e.Action, target)), truncateCell(e.Detail), e.Reason,
		})
	}
	a.out.printTable(rows)
}

// formatEdits returns a property for each of edits, which are from admin.Client.Edits.
func formatEdits(edits map[string]admin.AuditEntry, c *timeCodec) (rows [][]string) {
	for _, key := range slices.Sorted(maps.Keys(edits)) {
		e := edits[key]
		name, text := "Edited", key+" by "
		if e.Action == "pause" && key == "paused" {
			name, text = "Paused", "by "
		}
		rows = append(rows, []string{name, text + e.FormatActor() + " at " + c.format(e.Time.Truncate(time.Second)) + textIf(e.Reason != "", ": "+e.Reason)})
	}
	return rows
}

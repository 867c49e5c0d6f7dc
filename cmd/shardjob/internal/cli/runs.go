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
	"github.com/shardjob/shardjob/internal/human"
)

// newLedgerCommand returns a command that lists runs or fires.
func (a *app) newLedgerCommand[T any](use, short string, query *admin.Query,
	read func(*admin.Client, context.Context, string, admin.Query) ([]T, error), header []string, formatRow func(T, *timeCodec) []string,
) *cobra.Command {
	cmd := a.newZonedCommand(use, short, func(ctx context.Context, client *admin.Client, job admin.Job, c *timeCodec) error {
		if query.Limit < 1 {
			return newExitError(exitUsage, "--limit must be 1 or more")
		}
		if job.IsQueue() && len(query.States) == 0 && query.Request == "" { // the runs of its items would fill the list
			query.States = []admin.State{admin.Failed, admin.TimedOut, admin.Skipped}
		}
		list, err := read(client, ctx, job.Name, *query)
		if isFatalReadError(err) {
			return err
		}
		return errors.Join(err, a.out.printValue(append([]T{}, list...), func() {
			rows := [][]string{header}
			for _, element := range list {
				rows = append(rows, formatRow(element, c))
			}
			if a.out.printTable(rows); len(list) == query.Limit {
				a.out.printDiagnostic("Showing the latest %d; increase --limit for more.", query.Limit)
			}
		}))
	})
	addFireFlags(cmd.Flags(), &query.FireTime, &query.Request)
	cmd.Flags().Var(&timeFlag{&query.Since, parsePastTime, ""}, "since", "omit entries that ended before this `time`, such as 2h or yesterday")
	cmd.Flags().IntVar(&query.Limit, "limit", 50, "maximum number of rows")
	addStateFlag(cmd.Flags(), &query.States, runStates)
	return cmd
}

// isFatalReadError reports whether a read that returned err has no partial result.
func isFatalReadError(err error) bool { return err != nil && !errors.Is(err, admin.ErrUnreadable) }

func formatFireRange(fires int64, through time.Time, c *timeCodec) string {
	return textIf(fires > 1, fmt.Sprintf("%d fires, through %s", fires, c.format(through)))
}

func (a *app) newRunsCommand() *cobra.Command {
	var query admin.Query
	header := []string{"FIRE", "ITEM", "STATE", "ATTEMPTS", "DURATION", "INSTANCE", "REQUEST", "NOTE"}
	cmd := a.newLedgerCommand("runs JOB", "List a job's runs, one for each item of each fire", &query, (*admin.Client).Runs, header,
		func(r admin.Run, c *timeCodec) []string {
			note := joinNonEmpty("; ", r.Reason, formatFireRange(r.Fires, r.Through, c), textIf(r.Recovered, "recovered"),
				textIf(!r.RetryAt.IsZero(), "retry at "+c.format(r.RetryAt)), truncateCell(r.Message))
			return []string{c.format(r.FireTime), strconv.Itoa(r.Item), string(r.State), strconv.Itoa(r.Attempts), formatElapsed(r.Started, r.Ended), cmp.Or(r.Member, r.Instance), r.Request, note}
		})
	addItemsFlag(cmd.Flags(), &query.Items)
	return cmd
}

func (a *app) newFiresCommand() *cobra.Command {
	header := []string{"FIRE", "STATE", "ITEMS", "DURATION", "REQUEST", "NOTE"}
	return a.newLedgerCommand("fires JOB", "List a job's fires, each with the outcome of all its items", &admin.Query{}, (*admin.Client).Fires, header,
		func(f admin.Fire, c *timeCodec) []string {
			scope := textIf(len(f.Members) > 0, truncateCell("on "+strings.Join(f.Members, ", ")))
			if f.Item != nil && !strings.HasPrefix(f.Message, fmt.Sprintf("item %d:", *f.Item)) {
				scope = fmt.Sprint("item ", *f.Item)
			}
			note := joinNonEmpty("; ", scope, f.Reason, formatFireRange(f.Fires, f.Through, c), textIf(f.Recovered, "recovered"), truncateCell(f.Message))
			if !f.Ended.IsZero() && !f.Started.IsZero() { // without its reruns
				f.Ended = f.Started.Add(time.Duration(f.DurationMS) * time.Millisecond)
			}
			return []string{c.format(f.FireTime), string(f.State), formatStateCounts(f.Tally), formatElapsed(f.Started, f.Ended), f.Request, note}
		})
}

func (a *app) newWorkflowCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "workflow", Short: "Show a workflow's graph, or one run step by step", Args: cobra.NoArgs,
		Long: `Show a workflow's graph, or one run step by step.

A workflow is also a job: "trigger" starts it, with --from at some steps, "stop" ends a run,
"rerun" resumes one from its failed steps, and "fires" lists them.`,
		RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	cmd.AddCommand(a.newWorkflowGraphCommand(), a.newWorkflowStatusCommand())
	return cmd
}

func (a *app) newWorkflowGraphCommand() *cobra.Command {
	return a.newJobCommand("graph WORKFLOW", "List a workflow's steps in topological order", func(ctx context.Context, client *admin.Client, args []string) error {
		graph, err := client.Workflow(ctx, args[0])
		if err != nil {
			return err
		}
		return a.out.printValue(graph, func() {
			rows := [][]string{{"STEP", "JOB", "WHEN", "AFTER"}}
			for _, step := range graph.Steps {
				after := cmp.Or(textIf(step.AfterAll, "(the rest of the graph)"), strings.Join(step.After, ", "))
				rows = append(rows, []string{step.Name, step.Job + textIf(step.Calls, " (workflow)"), formatStepCondition(step), after})
			}
			a.out.printTable(rows)
		})
	})
}

// formatStepCondition returns a step's cell in the column WHEN.
func formatStepCondition(step admin.Step) string {
	condition := ""
	if step.If != nil {
		condition = fmt.Sprintf("if %s outputs %q", step.If.Step, truncateCell(step.If.Output))
	}
	return joinNonEmpty(", ", step.When, condition, textIf(step.ForEach != "", "for each element of "+step.ForEach))
}

// workflowStatus is the JSON result of "workflow status".
type workflowStatus struct {
	admin.WorkflowRun
	// FanOuts is by step.
	FanOuts map[string]*admin.FanOut `json:"fan_outs,omitempty"`
	Callers []admin.Caller           `json:"callers,omitempty"`
}

func (a *app) newWorkflowStatusCommand() *cobra.Command {
	var query admin.WorkflowQuery
	cmd := a.newZonedCommand("status WORKFLOW", "Show each step of a run, by default of the newest fire", func(ctx context.Context, client *admin.Client, job admin.Job, c *timeCodec) error {
		run, err := client.WorkflowRun(ctx, job.Name, query)
		if err != nil && (run.ID == "" || !errors.Is(err, admin.ErrUnreadable)) {
			return err
		}
		fanOuts, fanOutErr := client.StepFanOuts(ctx, run)
		if isFatalReadError(fanOutErr) {
			return fanOutErr
		}
		callers, callersErr := client.Callers(ctx, job.Name, run.FireTime, run.Request)
		status := workflowStatus{run, fanOuts, callers}
		return errors.Join(err, fanOutErr, callersErr, a.out.printValue(status, func() { a.printWorkflowRun(job, status, c) }))
	})
	addFireFlags(cmd.Flags(), &query.FireTime, &query.Request)
	return cmd
}

func (a *app) printWorkflowRun(job admin.Job, run workflowStatus, c *timeCodec) {
	message := cmp.Or(run.Message, textIf(run.State == admin.Pending && job.State == admin.JobPaused, "the workflow is paused"))
	a.out.printResult("%s, the run for %s: %s", run.Job, c.format(run.FireTime), joinNonEmpty(": ", string(run.State), message))
	for _, caller := range slices.Backward(run.Callers) {
		a.out.printResult("Called by step %q of %s: %s", caller.Step, caller.Workflow, caller.State)
	}
	a.out.printResult("")
	rows := [][]string{{"STEP", "STATE", "STARTED", "DURATION", "NOTE"}}
	for _, s := range run.Steps {
		progress := ""
		if fanOut := run.FanOuts[s.Name]; fanOut != nil {
			progress = formatFanOutProgress(fanOut)
		}
		note := joinNonEmpty("; ", textIf(s.Kept, "reused from an earlier run"), progress, s.Reason, textIf(s.WaitsFor != "", "waits for "+human.ConvertTimes(s.WaitsFor, c.zone)), truncateCell(s.Message))
		rows = append(rows, []string{s.Name, string(s.State), c.format(s.Started), formatElapsed(s.Started, s.Ended), note})
	}
	a.out.printTable(rows)
	for _, s := range run.Steps {
		if fanOut := run.FanOuts[s.Name]; fanOut != nil {
			a.printTaskFailures("step "+s.Name, fanOut)
		}
	}
	a.printCallerResume(run.Callers)
}

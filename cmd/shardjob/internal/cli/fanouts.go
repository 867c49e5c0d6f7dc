package cli

import (
	"context"
	"fmt"
	"slices"
	"strconv"

	"github.com/shardjob/shardjob/admin"
)

// readCurrentFanOuts returns the newest fan-out of a job, and its other recent ones that have not succeeded or been skipped.
func readCurrentFanOuts(ctx context.Context, client *admin.Client, job admin.Job) ([]admin.FanOut, error) {
	if job.IsWorkflow() || job.Settings.Continuous {
		return nil, nil
	}
	fanOuts, err := client.FanOuts(ctx, job.Name, admin.FanOutQuery{})
	if len(fanOuts) > 1 {
		fanOuts = slices.Concat(fanOuts[:1], slices.DeleteFunc(fanOuts[1:], func(f admin.FanOut) bool {
			return admin.State(f.Phase) == admin.Succeeded || admin.State(f.Phase) == admin.Skipped
		}))
	}
	return fanOuts, err
}

func formatFanOutProgress(f *admin.FanOut) string {
	return f.String() + textIf(f.Claimed > 0, fmt.Sprintf(", %d claimed", f.Claimed)) + textIf(f.Pending > 0, fmt.Sprintf(", %d pending", f.Pending))
}

// printFanOuts prints the progress of each fan-out, and the failed tasks of the first that has any.
func (a *app) printFanOuts(fanOuts []admin.FanOut, c *timeCodec) {
	if len(fanOuts) == 0 {
		return
	}
	rows := [][]string{{"FAN-OUT", "PHASE", "REQUEST", "PROGRESS"}}
	for _, f := range fanOuts {
		progress := joinNonEmpty("; ", formatFanOutProgress(&f), textIf(f.Expired, "its plan has expired, so only rerun --all repeats it"), textIf(f.Failed == 0, truncateCell(f.Message)))
		rows = append(rows, []string{c.format(f.FireTime), f.Phase, f.Request, progress})
	}
	a.out.printResult("")
	a.out.printTable(rows)
	if i := slices.IndexFunc(fanOuts, func(f admin.FanOut) bool { return len(f.Failures) > 0 }); i >= 0 {
		a.printTaskFailures("the fire at "+c.format(fanOuts[i].FireTime), &fanOuts[i])
	}
}

// printTaskFailures prints the failed tasks of f, if it has any. subject names f.
func (a *app) printTaskFailures(subject string, f *admin.FanOut) {
	if len(f.Failures) == 0 {
		return
	}
	rows := [][]string{{"TASK", "ATTEMPTS", "ERROR"}}
	for _, failure := range f.Failures {
		rows = append(rows, []string{strconv.Itoa(failure.Index), strconv.Itoa(failure.Attempts), truncateCell(failure.Message)})
	}
	a.out.printResult("\nFailed tasks of %s%s:", subject, textIf(len(f.Failures) < f.Failed, fmt.Sprintf(", %d of %d", len(f.Failures), f.Failed)))
	a.out.printTable(rows)
}

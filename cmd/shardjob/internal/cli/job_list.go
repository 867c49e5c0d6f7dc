package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"strconv"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	"github.com/shardjob/shardjob/admin"
)

var jobStates = []admin.JobState{
	admin.JobScheduled, admin.JobContinuous, admin.JobManual, admin.JobEnded, admin.JobPaused, admin.JobChanging, admin.JobOrphaned, admin.JobDamaged, admin.JobDeleting,
	admin.JobBlocked, admin.JobRenamed,
}

// jobRow is a job with the details that admin.Client.Jobs does not read.
type jobRow struct {
	admin.Job
	// FailingItems is set only for a continuous or fixed-delay job.
	FailingItems   []int                 `json:"failing_items,omitempty"`
	Timers         *admin.TimerCounts    `json:"timers,omitzero"`
	MissedDeadline *admin.MissedDeadline `json:"missed_deadline,omitzero"`

	failureMessage string // of the first of FailingItems
}

func (a *app) newJobsCommand() *cobra.Command {
	var stateFilter []admin.JobState
	cmd := a.newJobCommand("jobs [PATTERN]", "List jobs, workflows and timer queues; * in PATTERN is a wildcard", func(ctx context.Context, client *admin.Client, args []string) error {
		pattern := append(args, "*")[0]
		if _, err := path.Match(pattern, ""); err != nil {
			return newExitError(exitUsage, "%q: %w", pattern, err)
		}
		reduceGCFrequency()
		jobs, err := client.Jobs(ctx)
		if err != nil {
			return err
		}
		hint := textIf(len(jobs) == 0, emptyNamespaceHint)
		rows, err := readJobRows(ctx, client, slices.DeleteFunc(jobs, func(job admin.Job) bool {
			matches, _ := path.Match(pattern, job.Name)
			return !matches || stateFilter != nil && !slices.Contains(stateFilter, job.State)
		}))
		if err != nil {
			return err
		}
		codecs := map[string]*timeCodec{}
		for _, row := range rows {
			hasTime := !row.Next.IsZero() || !row.PausedUntil.IsZero() || !row.SilencedUntil.IsZero()
			if zone := getJobZone(row.Job); hasTime && codecs[zone] == nil {
				if codecs[zone], err = a.newTimeCodec(zone); err != nil {
					return err
				}
			}
		}
		return a.out.printValue(rows, func() {
			if len(rows) == 0 {
				a.out.printDiagnostic("No jobs found in namespace %q%s.", a.namespace, hint)
			} else {
				a.printJobs(rows, codecs)
			}
		})
	})
	addStateFlag(cmd.Flags(), &stateFilter, jobStates)
	return cmd
}

// readJobRows reads etcd only for the jobs whose settings do not determine their row.
func readJobRows(ctx context.Context, client *admin.Client, jobs []admin.Job) ([]jobRow, error) {
	rows := make([]jobRow, len(jobs))
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(16)
	for i, job := range jobs {
		if rows[i].Job = job; job.Settings.Continuous || job.Settings.FixedDelay != 0 || job.Settings.Deadline != "" {
			group.Go(func() error {
				if err := rows[i].readDetails(ctx, client); !errors.Is(err, admin.ErrNoJob) { // else it has just been deleted
					return err
				}
				return nil
			})
		}
	}
	return rows, group.Wait()
}

func (r *jobRow) readDetails(ctx context.Context, client *admin.Client) error {
	status, err := client.Status(ctx, r.Name)
	if err != nil {
		return err
	}
	if r.Next, r.MissedDeadline = status.Next, status.MissedDeadline; !r.Settings.Continuous && r.Settings.FixedDelay == 0 {
		return nil
	}
	for _, it := range status.Items {
		if it.IsFailing() && !it.Disabled {
			r.FailingItems, r.failureMessage = append(r.FailingItems, it.Item), cmp.Or(r.failureMessage, it.LastFailure.Message)
		}
	}
	r.Timers, err = readTimerCounts(ctx, client, r.Job)
	return err
}

// readTimerCounts returns nil unless job is a timer queue.
func readTimerCounts(ctx context.Context, client *admin.Client, job admin.Job) (*admin.TimerCounts, error) {
	if !job.IsQueue() {
		return nil, nil
	}
	counts, err := client.CountTimers(ctx, job.Name)
	return &counts, err
}

func (a *app) printJobs(jobs []jobRow, codecs map[string]*timeCodec) {
	rows := [][]string{{"NAME", "STATE", "CRON", "SHARDS", "INSTANCES", "NEXT", "NOTE"}}
	for _, job := range jobs {
		s, next := job.Settings, ""
		if !job.Next.IsZero() {
			next = codecs[getJobZone(job.Job)].format(job.Next)
		}
		schedule := cmp.Or(textIf(job.IsQueue(), queueSchedule), formatStartOn(s.StartOn), formatSchedule(truncateCell(s.Cron), s.Continuous, time.Duration(s.FixedDelay)))
		rows = append(rows, []string{job.Name, string(job.State), schedule, strconv.Itoa(job.Count), strconv.Itoa(job.Instances), next, job.formatNote(codecs[getJobZone(job.Job)])})
	}
	a.out.printTable(rows)
}

func (r *jobRow) formatNote(c *timeCodec) string {
	var counts, failure string
	if r.Timers != nil {
		counts = formatTimerCounts(*r.Timers)
	}
	if len(r.FailingItems) > 0 {
		failure = truncateCell(joinNonEmpty(": ", formatCount(len(r.FailingItems), "failing item"), r.failureMessage))
	}
	s, isPastDeadline := r.Settings, r.MissedDeadline != nil && !r.MissedDeadline.IsResolved()
	pause := joinNonEmpty("; ", textIf(r.PausedByAll, "under pause --all"), textIf(!r.PausedUntil.IsZero(), "paused"+formatUntil(r.PausedUntil, c)))
	silence := textIf(!r.SilencedUntil.IsZero(), "silenced"+formatUntil(r.SilencedUntil, c))
	return joinNonEmpty("; ", pause, silence, counts, failure, textIf(isPastDeadline, "missed its deadline"), textIf(r.IsWorkflow(), "workflow"), textIf(r.StepOf() != "", "step"), textIf(s.Broadcast, "broadcast"),
		textIf(s.Pool != "", "pool "+s.Pool), textIf(r.PauseReason != "", "paused after failures"), textIf(len(r.Refused) > 0, "an edit was refused"),
		textIf(r.Conflict != "", "instances conflict"), textIf(len(r.Disabled) > 0, "has disabled items"), truncateCell(s.Description))
}

// queueSchedule is a timer queue's cell in the column CRON.
const queueSchedule = "timer queue"

// formatStartOn returns the cell in the column CRON of a job that starts on upstream, or "" if that is empty.
func formatStartOn(upstream string) string { return textIf(upstream != "", "after "+upstream) }

// formatSchedule returns a job's cell in the column CRON: its cron, or the mode that replaces it.
func formatSchedule(cron string, continuous bool, fixedDelay time.Duration) string {
	return cmp.Or(cron, textIf(continuous, "continuous"), textIf(fixedDelay != 0, fmt.Sprint(fixedDelay, " after each run")))
}

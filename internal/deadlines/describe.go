package deadlines

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/status"
)

func formatSentence(format string, args ...any) string {
	return strings.TrimSuffix(fmt.Sprintf(format, args...), ".") + "."
}

// describeFire returns the state of a fire that is not complete, and the reason.
func (r *jobResults) describeFire(fire record.Time) (record.State, string) {
	open := map[record.State][]status.Run{}
	for _, run := range r.OpenRuns {
		if record.At(run.FireTime) == fire {
			open[run.State] = append(open[run.State], run)
		}
	}
	// A failure outranks the other items' runs, because the fire needs a rerun however they end.
	failure, hasFailure := r.findFailure(fire)
	if request := r.findOpenRequest(fire); hasFailure && (request == nil || request.ID == failure.Request || !request.Covers(failure.Item)) {
		return failure.State, describeFailure(failure)
	}
	switch running := slices.Concat(open[record.Running], open[record.Unknown]); {
	case !r.Servers.HasJob(r.Job.Name):
		return record.Pending, "It is unassigned, because no live instance has the job."
	case len(running) > 0 && r.Job.Active.IsRunningSteps(running[0].Message):
		return record.Running, formatSentence("It is still running %s", running[0].Message)
	case len(running) > 0:
		return record.Running, formatSentence("It is still running, on %d of %d items", len(running), len(r.Items))
	case len(open[record.Waiting]) > 0:
		return record.Waiting, formatSentence("It is waiting for %s", open[record.Waiting][0].Message)
	case r.Job.Active.Paused:
		return record.Pending, "It has not ended, and the job is paused."
	}
	for _, run := range open[record.Pending] {
		if !run.RetryAt.IsZero() {
			return record.Waiting, formatSentence("Item %d is waiting for a retry at %s, after attempt %d failed: %s",
				run.Item, run.RetryAt.Format(time.DateTime+" MST"), run.Attempts, run.Message)
		} else if run.Instance != "" {
			return record.Waiting, formatSentence("Item %d is waiting for %s on %s", run.Item, cmp.Or(run.QueuedFor, "a slot"), run.Instance)
		}
	}
	for item := range len(r.Items) {
		if r.Job.Active.Disabled.Has(item) && r.Job.Active.Cron == "" {
			return record.Pending, formatSentence("Item %d is disabled", item)
		} else if !r.Items[item].Alive {
			return record.Pending, formatSentence("Item %d is unassigned: no live instance holds it", item)
		}
	}
	if len(r.OpenRuns) > 0 {
		return record.Waiting, formatSentence("It is waiting for the end of the run for the fire at %s", r.OpenRuns[0].FireTime.Format(time.DateTime+" MST"))
	}
	return record.Pending, "It has not started."
}

func describeFailure(failure epochResult) string {
	subject := "It"
	if failure.count > 1 {
		subject = fmt.Sprint("Item ", failure.Item)
	}
	verb := strings.ReplaceAll(string(failure.State), "_", " ")
	if failure.State != record.Failed && failure.State != record.TimedOut {
		verb = "was " + verb
	}
	if detail := cmp.Or(failure.Message, failure.Reason); detail != "" {
		verb += ": " + detail
	}
	return formatSentence("%s %s", subject, verb)
}

// describeUnrequestedFire is describeFire for a job that the next job of Chain has not started.
func (c *checker) describeUnrequestedFire(fire record.Time) (record.State, string) {
	job, source := c.results[0], c.Chain[1].Name
	if !job.Servers.HasJob(job.Job.Name) {
		return job.describeFire(fire)
	}
	condition := "job " + source + " to succeed"
	if job.Job.Active.Owner() != "" {
		condition = "workflow " + source + " to reach it"
	}
	if len(c.results) == 1 {
		return record.Waiting, formatSentence("It is waiting for %s", condition)
	}
	index := 1 // of the nearest job that has been asked to run the fire
	for index < len(c.results)-1 && c.results[index].isUnrequested(fire) {
		index++
	}
	cause := c.results[index]
	if _, isComplete := cause.findCompletion(fire); isComplete {
		return record.Pending, formatSentence("Job %s has succeeded, but has not started %s", cause.Job.Name, c.Chain[index-1].Name)
	}
	state, why := cause.describeFire(fire)
	return record.Waiting, formatSentence("It is waiting for %s. The fire of %s has the state %s. %s", condition, cause.Job.Name, state, why)
}

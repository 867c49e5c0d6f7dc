package alert

import (
	"context"
	"fmt"
	"time"

	"github.com/shardjob/shardjob/internal/errorlog"
	"github.com/shardjob/shardjob/internal/model/jobconfig"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
)

// watchPauses raises an alert for each job that Job.PauseAfterFailures has paused, until ctx ends.
func (e *alertEvaluator) watchPauses(ctx context.Context) {
	if !e.route.includesKind(Paused) {
		return
	}
	errorLog := errorlog.Reporter{Log: e.outbox.log, Message: "cannot read why a job is paused"}
	e.cache.Reconcile(ctx, errorLog.Report, func(changes registry.Changes) (time.Duration, error) {
		for name := range changes.Jobs {
			job, _ := e.cache.Job(name)
			if job.Active == nil || job.Active.Modes().PauseAfterFailures == 0 || !isPauseRequested(job) || !e.route.coversJob(name) {
				continue
			}
			if err := e.reportPause(ctx, name, false); err != nil {
				return 0, err
			}
		}
		return 0, nil
	})
}

// isPauseRequested reads the operator's paused key, which only a live instance merges into job.Active.
func isPauseRequested(job *registry.Job) bool {
	paused, _ := jobconfig.ParseBool(job.Keys.Get(record.KeyPaused)) // an invalid value is ignored
	return paused
}

// reportPause raises one alert for each automatic pause of job. isAfterSilence raises a dropped one again.
func (e *alertEvaluator) reportPause(ctx context.Context, job string, isAfterSilence bool) error {
	reason, rev, err := e.reg.ReadPauseReason(ctx, job)
	if err != nil {
		return err
	}
	e.outbox.updateState(job, func(n *jobAlertState) bool {
		if isAfterSilence {
			n.Silence.Paused = false
		}
		if reason == nil || (n.PauseRev == rev || n.PauseTime == reason.Time) && !isAfterSilence {
			return isAfterSilence
		}
		if n.PauseTime = reason.Time; isAfterSilence {
			reason.Time = record.At(time.Now()) // the silence still covers the time of the pause
		}
		n.PauseRev, n.Failing = rev, true
		n.addAlert(e.completeAlert(Alert{
			Kind: Paused, Job: job, ID: fmt.Sprintf("%s/%s:paused:%d", e.reg.Namespace(), job, rev), Time: reason.Time.Time(),
			FireTime: reason.Fire.Time(), Request: reason.Request, State: reason.State, Message: "It stays paused until it is resumed: " + reason.String(),
		}))
		return true
	})
	return nil
}

// listJobsWithoutExpiredPauses returns the cached jobs, also with an error. While no instance is live to end timed
// pauses, it ends them in its result, so that those jobs can be overdue.
func (e *alertEvaluator) listJobsWithoutExpiredPauses(ctx context.Context, now record.Time) ([]*registry.Job, error) {
	jobs := e.cache.Jobs()
	if e.hasExpiredPause = nil; len(e.cache.Servers().Instances) > 0 || !e.route.includesKind(Missed) {
		return jobs, nil
	}
	pauses, err := e.reg.ReadPauses(ctx, jobs...)
	e.hasExpiredPause = map[string]bool{}
	for i, job := range jobs {
		if end := pauses[job.Name].Scope.End(); end != 0 && end <= now {
			jobs[i], e.hasExpiredPause[job.Name] = job.EndPause(end, now), true
		}
	}
	return jobs, err
}

package alert

import (
	"context"
	"slices"
	"time"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/errorlog"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/status"
	"github.com/shardjob/shardjob/registry"
	"github.com/shardjob/shardjob/registry/itemstore"
	"github.com/shardjob/shardjob/registry/ledger"
)

// jobsPerRead bounds how many jobs' items are in memory at once.
const jobsPerRead = 32

// overdueCheck is the earliest time at which a job can be overdue, under the settings of activeRev.
type overdueCheck struct {
	activeRev int64
	checkTime record.Time   // zero: never
	stalls    map[int]stall // by item, of a job with single-item fires
}

// pollOverdueJobs detects overdue fires, which have no ledger record until the job runs again. It reads a job's
// items only when its overdueCheck is due.
func (e *alertEvaluator) pollOverdueJobs(ctx context.Context) {
	if e.cache.Wait(ctx, func() bool { return true }) != nil {
		return
	}
	errorLog := errorlog.Reporter{Log: e.outbox.log, Message: "cannot check for overdue jobs"}
	checks := map[string]overdueCheck{}
	for pollInterval := min(max(e.route.Late/10, 100*time.Millisecond), 30*time.Second); ; {
		e.outbox.pruneStates()
		var due []*registry.Job
		now, retained := record.At(time.Now()), make(map[string]overdueCheck, len(checks))
		jobs, err := e.listJobsWithoutExpiredPauses(ctx, now)
		if err != nil && ctx.Err() == nil {
			errorLog.Report(err)
		}
		for _, job := range jobs {
			if !e.route.coversJob(job.Name) || !isScheduled(job) || !e.route.includesKind(Missed) && !job.Active.Modes().Continuous {
				continue
			}
			check := checks[job.Name]
			if retained[job.Name] = check; check.activeRev != job.ActiveRev || check.checkTime != 0 && check.checkTime <= now {
				due = append(due, job)
			}
		}
		checks = retained
		for jobs := range slices.Chunk(due, jobsPerRead) {
			err := e.checkJobs(ctx, jobs, checks)
			if ctx.Err() != nil {
				return
			}
			if errorLog.Report(err); err != nil {
				break
			}
		}
		if !backoff.Sleep(ctx, pollInterval) {
			return
		}
		// After the sleep, so that a route that has just started first reads the recoveries that it has missed.
		if err := e.recheckSilencedJobs(ctx, checks); err != nil && ctx.Err() == nil {
			errorLog.Report(err)
		}
	}
}

// isScheduled reports whether job is expected to run without a request.
func isScheduled(job *registry.Job) bool {
	if job.Active == nil || job.Active.Cron == "" && !job.Active.Modes().HasSingleItemFires() || job.Deleted() {
		return false
	}
	return !isPauseRequested(job) && !job.Active.Paused
}

func (e *alertEvaluator) checkJobs(ctx context.Context, jobs []*registry.Job, checks map[string]overdueCheck) error {
	queries := make([]itemstore.Query, len(jobs))
	for i, job := range jobs {
		queries[i] = itemstore.Query{Job: job.Name, Count: job.Active.Counts[0]}
	}
	now := time.Now()
	items, _, err := itemstore.Read(ctx, e.reg, queries...)
	if err != nil {
		return err
	}
	for i, job := range jobs {
		snapshot := status.NewSnapshot(e.reg, job, e.cache.Servers(), items[i], now)
		if job.Active.Modes().HasSingleItemFires() {
			if checks[job.Name], err = e.checkSingleItemJob(ctx, snapshot, checks[job.Name]); err != nil {
				return err
			}
			continue
		}
		fire := snapshot.OldestUnattemptedFire()
		next := overdueCheck{activeRev: job.ActiveRev, checkTime: fire.Add(e.route.Late + job.Active.Jitter.D())}
		if fire == 0 {
			next.checkTime = 0
		} else if next.checkTime <= record.At(now) {
			next.checkTime = record.At(now.Add(e.route.Late))
			if err := e.reportOverdue(ctx, snapshot, fire, func(n *jobAlertState) bool { return n.Overdue == fire }); err != nil {
				return err
			}
		}
		checks[job.Name] = next
	}
	return nil
}

// reportOverdue raises an alert for fire, unless isReported holds for the job's state.
func (e *alertEvaluator) reportOverdue(ctx context.Context, snapshot *status.Snapshot, fire record.Time, isReported func(*jobAlertState) bool) error {
	job := snapshot.Job
	// The items of a count that has just ended are deleted, and would appear never to have run.
	states, _, err := ledger.ReadSources(ctx, e.reg, []ledger.Source{{Job: job.Name}})
	if err != nil || states[0].Active == nil || states[0].Active.Counts[0] != job.Active.Counts[0] || states[0].Active.Paused && !e.hasExpiredPause[job.Name] {
		return err
	}
	jobStatus, err := (*admin.Client)(snapshot.Reader()).Status(ctx, job.Name)
	if err != nil {
		return err
	}
	e.outbox.updateState(job.Name, func(n *jobAlertState) bool {
		if isReported(n) {
			return false
		}
		n.Overdue, n.Failing = fire, true
		n.addAlert(e.completeAlert(Alert{Kind: Missed, Job: job.Name, FireTime: fire.Time(), State: admin.Pending, Message: jobStatus.Why}))
		return true
	})
	return nil
}

package alert

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/errorlog"
	"github.com/shardjob/shardjob/internal/follow"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/wake"
	"github.com/shardjob/shardjob/internal/workflowstore"
	"github.com/shardjob/shardjob/registry"
	"github.com/shardjob/shardjob/registry/ledger"
)

// alertEvaluator derives a route's alerts while this process is the route's elected follower.
type alertEvaluator struct {
	route  *Route
	reg    *registry.Registry
	cache  *registry.Cache
	outbox *outbox
	// deadlines is nil unless the route includes Deadline.
	deadlines *deadlineMonitor
	// hasExpiredPause has the jobs whose timed pause no instance has ended. Only pollOverdueJobs's goroutine uses it.
	hasExpiredPause map[string]bool
}

func startEvaluator(session *follow.Session, follower *follow.Follower, route *Route, logs *logFetcher) (follow.Reader, error) {
	states, unreadable, err := ledger.ReadNotes[jobAlertState](session.Context(), follower.Feed)
	if err != nil {
		return follow.Reader{}, err
	}
	for job, err := range unreadable {
		follower.Log.Error("a job's pending alerts are kept only in memory until this key is deleted", "job", job, "error", err)
	}
	reg := follower.Feed.Registry()
	cache := reg.NewCache()
	e := &alertEvaluator{route: route, reg: reg, cache: cache, outbox: &outbox{
		route: route, feed: follower.Feed, cache: cache, waiter: session.Ticket, log: follower.Log, logs: logs,
		wake: wake.New(), unreadable: unreadable, isolated: map[string]time.Time{}, states: states, dirty: map[string]bool{},
		silenceErrors: errorlog.Reporter{Log: follower.Log, Message: "cannot read the silences"},
	}}
	if route.includesKind(Deadline) {
		if e.deadlines, err = startDeadlineMonitor(session, e); err != nil {
			return follow.Reader{}, err
		}
	}
	session.Go(func(ctx context.Context) { e.cache.Run(ctx, nil) })
	session.Go(e.outbox.runDelivery)
	session.Go(e.pollOverdueJobs)
	session.Go(e.watchPauses)
	return follow.Reader{Fire: e.handleFire, Gap: e.handleGap, Flush: e.outbox.flush}, nil
}

// getSettings reads from etcd if the cache does not have the job yet. The settings of a deleted job are zero.
func (e *alertEvaluator) getSettings(ctx context.Context, name string) (*record.Active, error) {
	if job, _ := e.cache.Job(name); job.Active != nil {
		return job.Active, nil
	}
	states, _, err := ledger.ReadSources(ctx, e.reg, []ledger.Source{{Job: name}})
	if err != nil {
		return nil, err
	}
	return cmp.Or(states[0].Active, &record.Active{}), nil
}

// handleFire raises at most one alert for fire: the first applicable kind that the route includes.
func (e *alertEvaluator) handleFire(ctx context.Context, fire *follow.Fire) error {
	if e.deadlines != nil { // also for a job that the route does not cover, since it can start one that it does
		e.deadlines.recordFire(fire)
	}
	if !e.route.coversJob(fire.Job) {
		return nil
	}
	active, err := e.getSettings(ctx, fire.Job)
	if err != nil {
		return err
	}
	// A continuous run is expected to be stopped, and its failover can be long past when it ends.
	if fire.SingleItem && active.Modes().Continuous && (!fire.HasFailed() || fire.Results[fire.Item].Attempts < minContinuousFailures) {
		return nil
	}
	_, workflow := active.Annotations[workflowstore.Annotation]
	_, step := active.Annotations[record.AnnotationOwner]
	summary := fire.Summary()
	alert := Alert{
		Job: fire.Job, Time: summary.Ended.Time(), FireTime: fire.Key.Fire.Time(), Request: fire.Request,
		State: summary.State, Tally: summary.Tally, Message: summary.Message,
	}
	var missed string
	for _, r := range fire.Results {
		if r.CutOff {
			alert.FailedOver++
		}
		if isSuperseded(r) {
			alert.Message = cmp.Or(alert.Message, "The run was cancelled, because its next fire was due.")
		}
		if r.Reason == record.ReasonMisfire || r.Reason == record.ReasonQueueFull {
			missed = max(missed, r.Reason)
		}
	}
	fireID := fmt.Sprintf("%d:%s", alert.FireTime.UnixMilli(), fire.Request)
	if fire.SingleItem {
		fireID += fmt.Sprintf(":%d", fire.Item)
	}
	e.outbox.updateState(fire.Job, func(n *jobAlertState) (changed bool) {
		if fire.Rev != 0 && (fire.Rev < n.FireRev || fire.Rev == n.FireRev && fireID == n.FireID) {
			return false
		}
		wasFailing, failingCount := n.Failing, len(n.FailingItems)
		var kinds []Kind
		if !step { // a step's failure is reported by its workflow
			kinds = n.updateFailureState(fire, summary.Tally, active)
		}
		if workflow && fire.Ran() {
			kinds = append(kinds, Workflow)
		}
		if alert.FailedOver > 0 {
			kinds = append(kinds, Failover)
		}
		if missed != "" && fire.Key.Fire > n.Overdue {
			kinds = append(kinds, Missed)
		}
		i := slices.IndexFunc(kinds, e.route.includesKind)
		if i >= 0 {
			if alert.Kind = kinds[i]; alert.Kind == Missed && !isTimerResult(fire, active) {
				alert.Message = formatMissedMessage(fire, missed)
			}
			alert.ID = fmt.Sprintf("%s/%s:%s:%s", e.reg.Namespace(), fire.Job, alert.Kind, fireID)
			if alert.Kind == Failure || alert.Kind == Timeout || alert.Kind == Workflow {
				alert.RunID = findFailedRunID(fire, summary.State)
			}
			n.addAlert(e.completeAlert(alert))
		}
		if changed = i >= 0 || n.Failing != wasFailing || len(n.FailingItems) != failingCount; changed && fire.Rev != 0 {
			n.FireRev, n.FireID = fire.Rev, fireID
		}
		return changed
	})
	return nil
}

// updateFailureState sets n.Failing from fire, and returns the applicable failure or recovery kinds.
func (n *jobAlertState) updateFailureState(fire *follow.Fire, stateCounts record.StateCounts, active *record.Active) []Kind {
	hasFailure, hasTimeout := stateCounts[admin.Failed]+stateCounts[admin.Interrupted] > 0, stateCounts[admin.TimedOut] > 0
	for _, r := range fire.Results {
		hasTimeout = hasTimeout || isSuperseded(r)
	}
	haveItemsRecovered := !fire.SingleItem || n.updateItemState(fire, active.Disabled)
	switch {
	case hasFailure || hasTimeout:
		// A failed timer does not make its queue's job failing, or the running items would report its recovery.
		if n.Failing = n.Failing || !isTimerResult(fire, active); !hasTimeout {
			return []Kind{Failure}
		}
		if hasFailure {
			return []Kind{Failure, Timeout}
		}
		return []Kind{Timeout, Failure}
	case n.Failing && haveItemsRecovered && fire.HasRecovered():
		if active.Modes().HasSingleItemFires() {
			n.Overdue = 0
		}
		if n.markRecovered() {
			return []Kind{Recovery}
		}
	}
	return nil
}

// isTimerResult reports whether fire is one timer's, since a continuous job has no other run with a request.
func isTimerResult(fire *follow.Fire, active *record.Active) bool {
	return fire.Request != "" && active.Modes().Continuous
}

// isSuperseded reports whether OverlapCancel stopped r. That counts as a timeout, or a job whose every run is too
// slow would raise no alert.
func isSuperseded(r record.Result) bool {
	return r.State == record.Stopped && r.Reason == record.ReasonOverlap
}

func formatMissedMessage(fire *follow.Fire, reason string) string {
	explanation := "the last run was still going on, or no instance was there"
	if reason == record.ReasonQueueFull {
		explanation = "an instance's queue of runs was full"
	}
	if fire.Through != 0 {
		return fmt.Sprintf("The fires up to %v were skipped: %s.", fire.Through, explanation)
	}
	return fmt.Sprintf("It was skipped: %s.", explanation)
}

func (e *alertEvaluator) handleGap(_ context.Context, gap follow.Gap) error {
	if e.route.coversJob(gap.Job) && e.route.includesKind(Gap) {
		e.outbox.updateState(gap.Job, func(n *jobAlertState) bool {
			n.addAlert(e.completeAlert(Alert{
				Kind: Gap, Job: gap.Job, ID: fmt.Sprintf("%s/%s:gap:%d", e.reg.Namespace(), gap.Job, gap.Rev),
				Message: fmt.Sprintf("Some results after %v are unknown: %s.", gap.From, gap.Reason),
			}))
			return true
		})
	}
	return nil
}

// completeAlert sets the fields that are common to all kinds.
func (e *alertEvaluator) completeAlert(a Alert) Alert {
	a.Namespace, a.Time = e.reg.Namespace(), cmp.Or(a.Time, record.At(time.Now()).Time())
	a.ID = cmp.Or(a.ID, fmt.Sprintf("%s/%s:%s:%d:%s", a.Namespace, a.Job, a.Kind, cmp.Or(a.FireTime, a.Time).UnixMilli(), a.Request))
	a.Count, a.First = 1, a.Time
	return a
}

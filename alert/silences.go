package alert

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/model/record"
)

// silenceState is what silences have withheld of a job's current failure.
type silenceState struct {
	// Announced is set if the receiver has got an alert of the failure, and Dropped if a silence has dropped one.
	Announced bool `json:"announced,omitzero"`
	Dropped   bool `json:"dropped,omitzero"`
	// Overdue and Paused are set if a dropped alert was of a condition that is raised only once. It is checked again
	// when the silence has ended.
	Overdue bool `json:"overdue,omitzero"`
	Paused  bool `json:"paused,omitzero"`
	// Failures has the newest dropped alert of each other kind. They are raised again if the job is still failing when
	// the silence has ended, since its next fire may be far off. The slice is immutable.
	Failures []Alert `json:"failures,omitempty"`
}

// reportsFailure reports whether a Recovery can follow a.
func (a *Alert) reportsFailure() bool {
	return slices.Contains([]Kind{Failure, Timeout, Paused, Deadline}, a.Kind) || a.reportsOverdue() || a.Kind == Workflow && a.State != admin.Succeeded
}

func (a *Alert) reportsOverdue() bool { return a.Kind == Missed && a.State == admin.Pending }

// recordDelivery updates s for a delivered alert.
func (s *silenceState) recordDelivery(a *Alert) {
	if a.Kind == Recovery {
		s.Announced, s.Dropped = false, false
	} else if a.reportsFailure() {
		s.Announced = true
		s.removeFailure(a.Kind)
	}
}

// removeFailure removes the alert of kind from s.Failures, and returns it.
func (s *silenceState) removeFailure(kind Kind) (removed Alert, exists bool) {
	index := slices.IndexFunc(s.Failures, func(a Alert) bool { return a.Kind == kind })
	if index >= 0 {
		removed, s.Failures = s.Failures[index], slices.Concat(s.Failures[:index], s.Failures[index+1:])
	}
	return removed, index >= 0
}

// recordDrop updates s for a dropped alert of a job that isFailing now, or is not.
func (s *silenceState) recordDrop(a Alert, isFailing bool) {
	switch {
	case a.Kind == Recovery:
		*s = silenceState{}
		return
	case !a.reportsFailure():
		return
	case a.reportsOverdue():
		s.Overdue = true
	case a.Kind == Paused:
		s.Paused = true
	case isFailing:
		if earlier, exists := s.removeFailure(a.Kind); exists {
			a.Count, a.First = a.Count+earlier.Count, earlier.First
		}
		s.Failures = append(slices.Clip(s.Failures), a)
	}
	s.Dropped = true
}

// raiseDroppedFailures makes n.Silence.Failures pending alerts of job, unless a newer one of their kind is pending.
func (n *jobAlertState) raiseDroppedFailures(job string, now record.Time) {
	for _, a := range n.Silence.Failures {
		if group := n.getGroup(&a); n.Failing && group.Pending == nil {
			a.Job, a.Time = job, now.Time() // the job may have been renamed, and the silence still covers a.Time
			group.Pending = &a
		}
	}
	n.Silence.Failures = nil
}

// isFailureUnannounced reports whether silences have dropped every alert of the job's failure up to the given time.
func (n *jobAlertState) isFailureUnannounced(through time.Time) bool {
	return n.Silence.Dropped && !n.Silence.Announced && !slices.ContainsFunc(n.Groups, func(g alertGroup) bool {
		return g.Pending != nil && g.Pending.reportsFailure() && !g.Pending.First.After(through)
	})
}

// listPendingAlerts returns the job's undelivered alerts, oldest first.
func (n *jobAlertState) listPendingAlerts() (alerts []*Alert) {
	for _, g := range n.Groups {
		if g.Pending != nil {
			alerts = append(alerts, g.Pending)
		}
	}
	slices.SortStableFunc(alerts, func(a, b *Alert) int { return a.Time.Compare(b.Time) })
	return alerts
}

// listJobs returns the jobs whose state matches.
func (o *outbox) listJobs(match func(*jobAlertState) bool) []string {
	o.mu.Lock()
	defer o.mu.Unlock()
	return slices.DeleteFunc(slices.Collect(maps.Keys(o.states)), func(job string) bool { return !match(o.states[job]) })
}

// getUnsilencedAlerts drops the silenced alerts, and returns the due ones and the next due time. It reads the silences
// whenever an alert is pending, because a watch could lag: an alert would be sent after a silence was stored, or
// dropped after it had ended.
func (o *outbox) getUnsilencedAlerts(ctx context.Context) (alerts []Alert, next time.Time) {
	if len(o.listJobs((*jobAlertState).hasPendingAlert)) == 0 {
		return nil, time.Now().Add(time.Hour)
	}
	silences, err := o.feed.Registry().ReadSilences(ctx)
	if err == nil { // otherwise the last silences that were read apply
		o.silences, err = silences, errors.Join(slices.Collect(maps.Values(silences.Unreadable))...)
	}
	if len(o.silences.List) > 0 {
		_ = o.cache.Wait(ctx, func() bool { return true }) // for the workflows of steps; only ctx ends it
	}
	if ctx.Err() != nil {
		return nil, time.Now()
	}
	o.silenceErrors.Report(err)
	o.mu.Lock()
	defer o.mu.Unlock()
	now := time.Now()
	for job, n := range o.states {
		o.dropSilencedAlerts(job, n, now)
	}
	return o.getDueAlerts(now)
}

// dropSilencedAlerts drops the pending alerts of a job that were raised before the end of one of its silences, and
// the Recovery of a failure that is then unannounced. The caller must hold o.mu.
func (o *outbox) dropSilencedAlerts(name string, n *jobAlertState, now time.Time) {
	for _, a := range n.listPendingAlerts() {
		job, _ := o.cache.Job(name)
		if silence := o.silences.Find(job, min(record.At(now), record.At(a.Time))); silence != nil {
			o.log.Info("dropped a silenced alert", "job", name, "kind", a.Kind, "count", a.Count, "id", a.ID, "silence", silence.Pattern, "until", silence.End.Time())
		} else if a.Kind != Recovery || !n.isFailureUnannounced(a.Time) {
			continue
		}
		n.Silence.recordDrop(*a, n.Failing)
		n.getGroup(a).Pending, o.dirty[name] = nil, true
	}
}

func (n *jobAlertState) hasPendingAlert() bool {
	return slices.ContainsFunc(n.Groups, func(g alertGroup) bool { return g.Pending != nil })
}

// recheckSilencedJobs raises the dropped alerts of a job that is still failing or paused again, and makes the overdue
// check of a job with a dropped Missed alert due, once the job is no longer silenced.
func (e *alertEvaluator) recheckSilencedJobs(ctx context.Context, checks map[string]overdueCheck) error {
	names := e.outbox.listJobs(func(n *jobAlertState) bool {
		return n.Silence.Overdue || n.Silence.Paused || len(n.Silence.Failures) > 0
	})
	if len(names) == 0 {
		return nil
	}
	silences, err := e.reg.ReadSilences(ctx)
	if err != nil {
		return err
	}
	now := record.At(time.Now())
	for _, name := range names {
		if job, _ := e.cache.Job(name); silences.Find(job, now) != nil {
			continue
		}
		isPauseDropped := false
		e.outbox.updateState(name, func(n *jobAlertState) bool {
			isChanged := n.Silence.Overdue || len(n.Silence.Failures) > 0
			n.raiseDroppedFailures(name, now)
			if isPauseDropped = n.Silence.Paused; n.Silence.Overdue {
				check := checks[name]
				n.Overdue, n.Silence.Overdue, check.checkTime = 0, false, now
				checks[name] = check
			}
			return isChanged
		})
		if isPauseDropped {
			if err := e.reportPause(ctx, name, true); err != nil {
				return err
			}
		}
	}
	return nil
}

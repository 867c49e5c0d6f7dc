package console

import (
	"fmt"
	"time"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/deadlines"
	"github.com/shardjob/shardjob/internal/status"
)

// deadlineCheck has the inputs of a job's MissedDeadline, which include its workflow and its upstream jobs.
type deadlineCheck struct {
	inputs map[string]*status.Snapshot // nil before the first check
	// expires is the next deadline, or zero.
	expires time.Time
	// nextFire and nextDeadline are as in deadlines.Report.
	nextFire, nextDeadline time.Time
}

func (s *snapshot) lookupCached(name string) *status.Snapshot {
	if j := s.byName[name]; j != nil {
		return j.cached
	}
	return nil
}

func (c deadlineCheck) isCurrent(s *snapshot, now time.Time) bool {
	for name, input := range c.inputs {
		if s.lookupCached(name) != input {
			return false
		}
	}
	return c.inputs != nil && (c.expires.IsZero() || now.Before(c.expires))
}

// checkDeadlines replaces each job whose MissedDeadline may have changed. s is not published yet, and has all its jobs.
func (s *snapshot) checkDeadlines(now time.Time) {
	for i, j := range s.jobs {
		if j.Settings.Deadline == "" || j.deadline.isCurrent(s, now) {
			continue
		}
		inputs := map[string]*status.Snapshot{}
		report := deadlines.CheckCached(j.cached, func(name string) *status.Snapshot {
			inputs[name] = s.lookupCached(name)
			return inputs[name]
		})
		checked := *j.jobSnapshot
		checked.MissedDeadline = (*admin.MissedDeadline)(report.Newest)
		j = newJob(&checked, j.timers)
		j.deadline = deadlineCheck{inputs, report.NextCheck, report.NextFire, report.NextDeadline}
		s.jobs[i], s.byName[j.Name] = j, j
	}
}

// isPastDeadline reports whether the newest fire whose deadline has passed has not succeeded.
func (j *job) isPastDeadline() bool { return j.MissedDeadline != nil && !j.MissedDeadline.IsResolved() }

func describeMissedDeadline(m *admin.MissedDeadline) string {
	const layout = "2006-01-02 15:04:05 MST"
	return fmt.Sprintf("The fire at %s missed its deadline, %s. %s", m.FireTime.UTC().Format(layout), m.Deadline.UTC().Format(layout), m.Why)
}

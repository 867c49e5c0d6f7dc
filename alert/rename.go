package alert

import "cmp"

// inheritState moves what the route has reported of a renamed job from the state of its former name to that of job, so
// that no alert repeats and a recovery is still reported. Pending alerts stay under the former name, which they carry.
// The caller must hold o.mu.
func (o *outbox) inheritState(job string) {
	cached, _ := o.cache.Job(job)
	if cached.Active == nil {
		return
	}
	from := cached.Active.RenamedFrom()
	former := o.states[from]
	if former == nil || !former.hasReports() || o.cache.ResolveJob(from).Name != job {
		return
	}
	n := o.states[job]
	if n == nil {
		n = &jobAlertState{}
		for _, group := range former.Groups {
			n.Groups = append(n.Groups, alertGroup{Kind: group.Kind, Succeeded: group.Succeeded, Sent: group.Sent})
		}
	}
	if former.Failing && !n.Failing {
		n.Failing, n.FailingItems, n.Epoch, n.Silence = true, former.FailingItems, former.Epoch, former.Silence
	}
	n.Overdue, n.Deadline = max(n.Overdue, former.Overdue), cmp.Or(n.Deadline, former.Deadline)
	n.PauseRev, n.PauseTime = cmp.Or(n.PauseRev, former.PauseRev), cmp.Or(n.PauseTime, former.PauseTime)
	*former = jobAlertState{Groups: former.Groups, Silence: former.Silence, FireRev: former.FireRev, FireID: former.FireID}
	o.states[job], o.dirty[job], o.dirty[from] = n, true, true
	o.wake.Send()
}

// hasReports reports whether n has anything that inheritState moves.
func (n *jobAlertState) hasReports() bool {
	return n.Failing || n.Overdue != 0 || n.PauseRev != 0 || n.Deadline.Key != ""
}

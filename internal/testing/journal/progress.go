package journal

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/shardjob/shardjob/admin"
)

// CheckCaughtUp returns nil once job, whose current status is given, has ended every scheduled run that was due by
// h.Through. By then each item of a continuous job must also have run on one of the live processes, and a broadcast on
// all of them. live must have been read before status. The text of the error changes only with
// progress.
func (h *History) CheckCaughtUp(job *JobHistory, status admin.Status, live []*Process) error {
	through := cmp.Or(job.OnlyFire, h.Through)
	hasRun := func(p *Process, match func(*Attempt) bool) bool {
		return slices.ContainsFunc(p.Attempts, func(a *Attempt) bool { return a.Job == job.Name && a.End.After(through) && match(a) })
	}
	// The requests are created in the order of the upstream's fires.
	isLater := func(a *Attempt) bool { return a.Fire.After(through) }
	if job.StartOn != "" && !slices.ContainsFunc(live, func(p *Process) bool { return hasRun(p, isLater) }) {
		return fmt.Errorf("%s has not been started for a fire after %v", job.Name, through)
	}
	var lag time.Duration
	for _, request := range status.Requests {
		if job.StartOn != "" && !request.FireTime.After(through) {
			lag += time.Second
		}
	}
	for _, item := range status.Items {
		switch {
		case job.Continuous:
			isOfItem := func(a *Attempt) bool { return a.Item == item.Item && a.Count == status.Count }
			if !slices.ContainsFunc(live, func(p *Process) bool { return hasRun(p, isOfItem) }) {
				return fmt.Errorf("item %d of %s does not run", item.Item, job.Name)
			}
		case job.Every > 0 || job.FixedDelay > 0:
			oldest := item.Cursor
			for _, run := range item.Open { // under OverlapAllow, the cursor passes open runs
				if run.Request == "" && !run.FireTime.After(oldest) {
					oldest = run.FireTime.Add(-time.Millisecond)
				}
			}
			lag += min(max(0, through.Sub(oldest)), 24*time.Hour)
		}
	}
	if lag > 0 {
		return fmt.Errorf("the %d items of %s are %v behind in all", status.Count, job.Name, lag)
	}
	for _, p := range live {
		if job.Broadcast && !hasRun(p, func(*Attempt) bool { return true }) {
			return fmt.Errorf("%s has not run the broadcast %s", p.Name, job.Name)
		}
	}
	return nil
}

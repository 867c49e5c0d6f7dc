package depend

import (
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/model/timeline"
	"github.com/shardjob/shardjob/internal/successes"
)

// findSupersedingFire returns the first newer fire that would queue behind the waiting one, or zero, and when it is
// due. since is when the wait began.
func (w *fireWait) findSupersedingFire(since record.Time) (fire, due record.Time) {
	cache := w.host.Env().Cache
	job, _ := cache.Job(w.job)
	if origin, _ := cache.Job(w.workflow); origin.Active != nil && !origin.Active.Paused {
		after := w.fire
		if w.request != "" { // the scheduled fires after a backfilled one have already run
			after = max(after, since)
		}
		if fire = findScheduledFire(origin.Active, after); fire != 0 {
			due = fire.Add(timeline.Offset(w.host.Registry.Namespace(), origin.Name, origin.Active))
		}
	}
	for _, request := range job.Requests {
		at := max(request.NotBefore, request.Created)
		if request.Kind == record.KindTrigger && len(request.Items) == 0 && request.Fire > w.fire && (fire == 0 || at < due) {
			fire, due = request.Fire, at
		}
	}
	return fire, due
}

// findScheduledFire returns active's first fire after the given one that is not skipped, or zero.
func findScheduledFire(active *record.Active, after record.Time) record.Time {
	schedule, err := successes.BuildTimeline(active)
	if err != nil {
		return 0
	}
	for _, period := range active.Periods() {
		if fire := schedule.Next(max(after, period.After)); fire != 0 && schedule.SkipReason(fire, -1) == "" {
			return fire
		}
	}
	return 0
}

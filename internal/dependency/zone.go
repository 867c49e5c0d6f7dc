package dependency

import (
	"cmp"

	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/model/timeline"
)

// FindZone returns the name of a job's time zone. A job that sets none has that of its workflow, or of the job that it
// starts on. The result is empty for UTC by default.
func FindZone(job string, lookup func(job string) *record.Active) (zone string) {
	record.FindScheduleSource(job, func(job string) *record.Active {
		active := lookup(job)
		if active != nil {
			zone = cmp.Or(zone, timeline.ZoneName(active.Cron, active.Zone))
		}
		return active
	})
	return zone
}

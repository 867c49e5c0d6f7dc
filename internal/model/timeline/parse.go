package timeline

import (
	"strings"
	"sync"

	"github.com/shardjob/shardjob/internal/model/cron"
)

// maxCachedSchedules bounds scheduleCache.
const maxCachedSchedules = 4096

// scheduleCache shares one immutable Schedule between the jobs with the same cron and zone.
var scheduleCache = struct {
	sync.Mutex
	byText map[[2]string]*cron.Schedule
}{byText: map[[2]string]*cron.Schedule{}}

func parseCached(expr, zone string) (*cron.Schedule, error) {
	scheduleCache.Lock()
	defer scheduleCache.Unlock()
	key := [2]string{expr, zone}
	if schedule := scheduleCache.byText[key]; schedule != nil {
		return schedule, nil
	}
	schedule, err := cron.Parse(expr, zone)
	if err == nil {
		if len(scheduleCache.byText) == maxCachedSchedules {
			clear(scheduleCache.byText)
		}
		scheduleCache.byText[key] = schedule
	}
	return schedule, err
}

// ZoneName returns the IANA name that zone or a TZ= prefix in expr sets. It returns "" if neither
// sets a valid one.
func ZoneName(expr, zone string) string {
	switch {
	case zone != "":
		if location, err := cron.LoadZone(zone); err == nil {
			return location.String()
		}
	case strings.Contains(expr, "="):
		if schedule, err := parseCached(expr, zone); err == nil {
			return schedule.Location().String()
		}
	}
	return ""
}

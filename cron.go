package shardjob

import (
	robfig "github.com/robfig/cron/v3"

	"github.com/shardjob/shardjob/internal/model/cron"
)

// ParseCron parses expr in a time zone; an empty zone is UTC. Five fields are crontab's, six put seconds first, and
// a seventh is the year; Quartz's ?, L, W and # work, as do descriptors such as @daily and @every. docs/cron.md has
// the rules. Next returns the zero time if it never fires again.
func ParseCron(expr, zone string) (robfig.Schedule, error) {
	schedule, err := cron.Parse(expr, zone)
	if err != nil {
		return nil, err
	}
	return schedule, nil
}

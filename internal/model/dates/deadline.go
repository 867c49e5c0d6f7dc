package dates

import (
	"cmp"
	"fmt"
	"strings"
	"time"

	"github.com/shardjob/shardjob/internal/model/cron"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/model/timeline"
)

// The limits of a deadline that is a duration.
const minDeadline, maxDeadline = time.Second, 366 * 24 * time.Hour

// Deadline maps a fire time to the time by which the fire must have succeeded. A later fire never has an earlier
// deadline.
type Deadline struct {
	// Exactly one of these is set.
	duration  time.Duration
	timeOfDay *cron.Schedule
}

// ParseDeadline parses a time of day in zone, such as "06:00", or a duration, such as "90m".
func ParseDeadline(text, zone string) (Deadline, error) {
	text = strings.TrimSpace(text)
	for _, layout := range []string{"15:04", time.TimeOnly} {
		if t, err := time.Parse(layout, text); err == nil && t.Nanosecond() == 0 {
			schedule, err := timeline.Compile(record.Schedule{Cron: fmt.Sprintf("%d %d %d * * *", t.Second(), t.Minute(), t.Hour()), Zone: zone})
			return Deadline{timeOfDay: schedule}, err
		}
	}
	duration, err := time.ParseDuration(text)
	if err != nil {
		return Deadline{}, fmt.Errorf(`%.60q is neither a time of day from "00:00" to "23:59:59" nor a duration such as "90m" or "48h"`, text)
	}
	if duration < minDeadline || duration > maxDeadline {
		return Deadline{}, fmt.Errorf("the duration %v is not from 1s to 366 days", duration)
	}
	return Deadline{duration: duration}, nil
}

// Apply returns the deadline of fire. A time of day occurs once on each date, as in a schedule.
func (d Deadline) Apply(fire record.Time) record.Time {
	if d.timeOfDay == nil {
		return fire.Add(d.duration)
	}
	return record.At(d.timeOfDay.Next(fire.Time()))
}

// MaxDelay returns the longest time from a fire to its deadline, in any zone.
func (d Deadline) MaxDelay() time.Duration {
	const longestDay = 26 * time.Hour
	return cmp.Or(d.duration, longestDay)
}

// GetLastDueFire returns the latest fire time whose deadline is at or before now.
func (d Deadline) GetLastDueFire(now record.Time) record.Time {
	if d.timeOfDay == nil {
		return now.Add(-d.duration)
	}
	return record.At(d.timeOfDay.Prev(now.Time())) - 1
}

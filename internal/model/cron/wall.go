package cron

import "time"

// FindInstant returns the first instant at which the clocks of location show wall or a later time, which is when a
// schedule for that wall time fires. wall is a local time that is represented in UTC.
func FindInstant(wall time.Time, location *time.Location) time.Time {
	z, err := loadZone(location.String())
	if seconds := wall.Unix(); err == nil && seconds > secondsPerDay && seconds < horizon-secondsPerDay {
		instant := time.Unix(z.firstSecondAtWall(seconds), 0).In(location)
		if _, offset := instant.Zone(); instant.Unix()+int64(offset) == seconds {
			return instant.Add(time.Duration(wall.Nanosecond()))
		}
		return instant
	}
	return time.Date(wall.Year(), wall.Month(), wall.Day(), wall.Hour(), wall.Minute(), wall.Second(), wall.Nanosecond(), location)
}

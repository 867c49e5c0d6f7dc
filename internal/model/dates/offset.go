// Package dates computes business dates and deadlines from a fire time. docs/dates.md has the syntax.
package dates

import (
	"time"

	"github.com/shardjob/shardjob/internal/model/cron"
)

// unit is a length of time. Those from day upward are calendar units, whose real length varies.
type unit int

const (
	minute unit = iota + 1
	hour
	day
	weekday // a day from Monday to Friday
	week
	month
	quarter
	year
)

// Offset is a sequence of calendar operations. The zero value changes nothing.
type Offset struct{ operations []operation }

type operation func(*position)

// Apply returns the offset of fire, in fire's location.
func (o Offset) Apply(fire time.Time) time.Time {
	p := position{fire: fire}
	p.setInstant(fire)
	for _, apply := range o.operations {
		apply(&p)
	}
	return p.resolveInstant()
}

// position is an intermediate result. Calendar operations change only its wall time, so that a time which a clock
// change skips does not affect the operations after it.
type position struct {
	fire time.Time
	// wall is the local time, represented in UTC.
	wall time.Time
	// instant is zero after a calendar operation.
	instant time.Time
}

func getWallTime(t time.Time) time.Time {
	_, offset := t.Zone()
	return t.UTC().Add(time.Duration(offset) * time.Second)
}

func truncateToDay(wall time.Time) time.Time { return wall.Truncate(24 * time.Hour) }

func (p *position) setInstant(t time.Time) { p.instant, p.wall = t, getWallTime(t) }

func (p *position) setWall(wall time.Time) { p.instant, p.wall = time.Time{}, wall }

// resolveInstant returns the first occurrence of the wall time. For a skipped one it returns the end of the gap or,
// if that is on another date, the last second before the gap.
func (p *position) resolveInstant() time.Time {
	if !p.instant.IsZero() {
		return p.instant
	}
	instant, date := cron.FindInstant(p.wall, p.fire.Location()), truncateToDay(p.wall)
	if truncateToDay(getWallTime(instant)).Equal(date) {
		return instant
	}
	// If the whole date was skipped, the result is the adjacent date that is further from the fire.
	if before := instant.Add(-time.Second); truncateToDay(getWallTime(before)).Equal(date) || before.Before(p.fire) {
		return before
	}
	return instant
}

// shift adds count units. Minutes and hours are elapsed time, and the other units keep the time of day.
func (p *position) shift(count int, u unit) {
	if count == 0 {
		return
	}
	switch u {
	case minute:
		p.setInstant(p.resolveInstant().Add(time.Duration(count) * time.Minute))
	case hour:
		p.setInstant(p.resolveInstant().Add(time.Duration(count) * time.Hour))
	case day:
		p.setWall(p.wall.AddDate(0, 0, count))
	case weekday:
		for step := max(-1, min(count, 1)); count != 0; count -= step {
			p.shift(step, day)
			p.skipWeekend(step)
		}
	case week:
		p.shift(7*count, day)
	case month:
		dayOfMonth := p.wall.Day()
		p.setWall(p.wall.AddDate(0, 0, 1-dayOfMonth).AddDate(0, count, 0))
		p.setDayOfMonth(dayOfMonth)
	case quarter:
		p.shift(3*count, month)
	case year:
		p.shift(12*count, month)
	}
}

// setDayOfMonth clamps dayOfMonth to the length of the month.
func (p *position) setDayOfMonth(dayOfMonth int) {
	length := time.Date(p.wall.Year(), p.wall.Month()+1, 0, 0, 0, 0, 0, time.UTC).Day()
	p.shift(min(dayOfMonth, length)-p.wall.Day(), day)
}

// skipWeekend moves by step days until the date is from Monday to Friday.
func (p *position) skipWeekend(step int) {
	for p.wall.Weekday() == time.Saturday || p.wall.Weekday() == time.Sunday {
		p.shift(step, day)
	}
}

// seekDayOfWeek moves by step days until the date is a target.
func (p *position) seekDayOfWeek(target time.Weekday, step int) {
	for p.wall.Weekday() != target {
		p.shift(step, day)
	}
}

// truncate moves to the start of the period that contains the position. A week starts on Monday.
func (p *position) truncate(u unit) {
	switch u {
	case minute:
		p.setInstant(p.resolveInstant().Truncate(time.Minute))
	case hour:
		p.setInstant(truncateToHour(p.resolveInstant()))
	case day, weekday:
		p.setWall(truncateToDay(p.wall))
	case week:
		p.truncate(day)
		p.seekDayOfWeek(time.Monday, -1)
	case month:
		p.setWall(time.Date(p.wall.Year(), p.wall.Month(), 1, 0, 0, 0, 0, time.UTC))
	case quarter:
		p.setWall(time.Date(p.wall.Year(), (p.wall.Month()-1)/3*3+1, 1, 0, 0, 0, 0, time.UTC))
	case year:
		p.setWall(time.Date(p.wall.Year(), time.January, 1, 0, 0, 0, 0, time.UTC))
	}
}

// truncateToHour returns the start of t's local hour. A clock change of 30 minutes starts an hour of its own, so that
// hours never overlap.
func truncateToHour(t time.Time) time.Time {
	wall := getWallTime(t)
	start := t.Add(-wall.Sub(wall.Truncate(time.Hour)))
	if !getWallTime(start).Equal(wall.Truncate(time.Hour)) {
		start, _ = t.ZoneBounds()
	}
	return start
}

// moveToPeriod moves to the start of the previous (-1), current (0) or next (1) period.
func (p *position) moveToPeriod(direction int, u unit) {
	if p.truncate(u); u != hour {
		p.shift(direction, u)
		return
	}
	// An hour next to a clock change can be shorter than 60 minutes.
	for start, t := p.instant, p.instant; direction != 0 && p.instant.Equal(start); {
		t = t.Add(time.Duration(direction) * time.Minute)
		p.setInstant(truncateToHour(t))
	}
}

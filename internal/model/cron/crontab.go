package cron

import (
	"fmt"
	"slices"
	"strings"
	"time"
)

// DescribeClockChange describes the first clock change in the year after t at which the schedule
// gains or loses fires because its minute field starts with '*' although its hours are fixed. It
// returns "" if there is none.
func (s *Schedule) DescribeClockChange(t time.Time) string {
	realTime, isCalendar := s.rule.(*zonedRule)
	if !isCalendar || !realTime.realTimeByMinute {
		return ""
	}
	fixedRule := *realTime
	fixedRule.fixedHour = true
	fixed := Schedule{rule: &fixedRule, zone: s.zone, blocked: s.blocked}
	for _, span := range s.zone.spans[s.zone.spanIndex(t.Unix())+1:] {
		change := time.Unix(span.start, 0).In(s.Location())
		if change.After(t.AddDate(1, 0, 0)) {
			break
		}
		from, through := change.Add(-time.Second), change.Add(24*time.Hour)
		const cause = "because its minute field starts with *; start that field with 0-59 to fire each local time once"
		switch difference := s.Count(from, through) - fixed.Count(from, through); {
		case difference > 0:
			return fmt.Sprintf("on %s it fires in both passes of the repeated hour, %s", change.Format(time.DateOnly), cause)
		case difference < 0:
			return fmt.Sprintf("on %s it does not fire for the skipped hour, %s", change.Format(time.DateOnly), cause)
		}
	}
	return ""
}

// FindDescendingRanges returns the ranges of a valid five-field expression that end before they
// start, such as "FRI-MON". [Parse] wraps them around, but in Debian's cron they match no value.
// neverMatches reports whether the whole expression then matches no time.
func FindDescendingRanges(expr string) (ranges []string, neverMatches bool) {
	columns := strings.Fields(strings.ToUpper(expr))
	fields := []field{minuteField, hourField, monthDayField, monthField, crontabWeekdayField}
	if len(columns) != len(fields) {
		return nil, false
	}
	isEmpty := make([]bool, len(fields))
	for i, f := range fields {
		entries := strings.Split(columns[i], ",")
		descending := slices.DeleteFunc(slices.Clone(entries), func(entry string) bool { return !f.isDescendingRange(entry) })
		ranges, isEmpty[i] = append(ranges, descending...), len(descending) == len(entries)
	}
	const monthDay, weekday = 2, 4
	if columns[monthDay][0] != '*' && columns[weekday][0] != '*' { // either day field can match
		bothEmpty := isEmpty[monthDay] && isEmpty[weekday]
		isEmpty[monthDay], isEmpty[weekday] = bothEmpty, bothEmpty
	}
	return ranges, slices.Contains(isEmpty, true)
}

func (f field) isDescendingRange(entry string) bool {
	match := rangeEntryPattern.FindStringSubmatch(entry)
	if match == nil {
		return false
	}
	from, fromErr := f.parseValue(match[1])
	to, toErr := f.parseValue(match[2])
	return fromErr == nil && toErr == nil && to < from
}

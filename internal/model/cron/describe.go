package cron

import (
	"cmp"
	"slices"
	"strconv"
	"strings"
	"time"
)

func (d interval) describe() string {
	length := time.Duration(d) * time.Millisecond
	switch {
	case length%time.Hour == 0:
		return formatEvery(length.Hours(), "hour")
	case length%time.Minute == 0:
		return formatEvery(length.Minutes(), "minute")
	}
	return formatEvery(float64(d)/1000, "second")
}

func (c *calendar) describe() string {
	dates := c.describeDates()
	if times, ok := c.listTimes(); ok {
		return "at " + times + " " + cmp.Or(dates, "every day")
	}
	return strings.TrimSpace(c.describePattern() + " " + dates)
}

// listTimes enumerates the times of day if there are at most four.
func (c *timesOfDay) listTimes() (string, bool) {
	if c.countPerDay() > 4 {
		return "", false
	}
	layout := "15:04:05"
	if c.seconds.hasOnlyZero() {
		layout = "15:04"
	}
	times := make([]string, c.countPerDay())
	for n := range times {
		times[n] = time.Unix(int64(c.secondAt(n)), 0).UTC().Format(layout)
	}
	return joinWords(times), true
}

// describePattern describes the fields from second to hour, omitting those that are implied.
func (c *timesOfDay) describePattern() string {
	units := []struct {
		field
		valueSet
	}{{secondField, c.seconds}, {minuteField, c.minutes}, {hourField, c.hours}}
	if c.seconds.hasOnlyZero() {
		units = units[1:]
		if c.minutes.hasOnlyZero() && c.hours.step(hourField) > 0 {
			units = units[1:]
		}
	}
	var text string
	connector := "at "
	for _, unit := range units {
		switch step := unit.step(unit.field); {
		case step == 0:
			text += connector + formatUnitValues(unit.name, unit.values)
			connector = " of "
		case text == "":
			text = formatEvery(float64(step), unit.name)
			connector = " during "
		case step > 1:
			text += connector + "every " + formatOrdinal(step) + " " + unit.name
			connector = " during "
		case connector == " of ":
			text += " of every " + unit.name
			connector = " during "
		}
	}
	return text
}

func (s *valueSet) hasOnlyZero() bool { return s.bits == 1 }

// step returns n if the set is every nth value from 0 with no shorter gap at the wrap, or else 0.
func (s *valueSet) step(f field) int {
	n := len(s.values)
	if n < 2 || f.cycleLength()%n != 0 {
		return 0
	}
	for i, v := range s.values {
		if v != i*f.cycleLength()/n {
			return 0
		}
	}
	return f.cycleLength() / n
}

// describeDates returns "" if every date matches.
func (c *calendar) describeDates() string {
	var parts []string
	if days := c.days.describe(); days != "" {
		parts = append(parts, days)
	}
	if len(c.months.values) < monthField.cycleLength() {
		parts = append(parts, "in "+joinWords(formatRanges(c.months.values, monthName)))
	}
	if n := len(c.years); n > 0 {
		years := formatRanges(c.years, strconv.Itoa)
		if len(years) > 6 {
			years = append(years[:3], "further years up to "+strconv.Itoa(c.years[n-1]))
		}
		parts = append(parts, "in "+joinWords(years))
	}
	return strings.Join(parts, " ")
}

func (d *dayFields) describe() string {
	allOfMonth := len(d.ofMonth.regular.values) == monthDayField.cycleLength()
	allOfWeek := len(d.ofWeek.regular.values) == crontabWeekdayField.cycleLength()
	switch {
	case allOfMonth && allOfWeek, d.matchEither && (allOfMonth || allOfWeek):
		return ""
	case allOfMonth:
		return "on " + d.ofWeek.describeWeekdays()
	case allOfWeek:
		return "on " + d.ofMonth.describeMonthDays()
	case d.matchEither:
		return "on " + d.ofMonth.describeMonthDays() + " and on " + d.ofWeek.describeWeekdays()
	default:
		return "on " + d.ofMonth.describeMonthDays() + " if that falls on " + d.ofWeek.describeWeekdays()
	}
}

func (f *dayField) describeMonthDays() string {
	var words []string
	if len(f.regular.values) > 0 {
		words = append(words, formatUnitValues("day", f.regular.values))
	}
	return joinWords(f.appendSpecials(words)) + " of the month"
}

func (f *dayField) describeWeekdays() string {
	values := f.regular.values
	if f.regular.has(int(time.Sunday)) && f.regular.has(int(time.Saturday)) {
		values = slices.Concat(values[1:], []int{7}) // keeps the weekend together
	}
	text := joinWords(f.appendSpecials(formatRanges(values, func(n int) string { return weekdayName(n % 7) })))
	if len(f.specials) > 0 {
		text += " of the month"
	}
	return text
}

func (f *dayField) appendSpecials(words []string) []string {
	for _, special := range f.specials {
		words = append(words, special.description)
	}
	return words
}

func formatEvery(n float64, unit string) string {
	if n == 1 {
		return "every " + unit
	}
	return "every " + strconv.FormatFloat(n, 'f', -1, 64) + " " + unit + "s"
}

// formatUnitValues returns, for example, "hour 9" or "hours 9 to 11 and 14".
func formatUnitValues(unit string, values []int) string {
	if len(values) > 1 {
		unit += "s"
	}
	return unit + " " + joinWords(formatRanges(values, strconv.Itoa))
}

// formatRanges formats sorted values, with three or more consecutive ones as "a to b".
func formatRanges(values []int, name func(int) string) []string {
	var words []string
	for len(values) > 0 {
		n := 1
		for n < len(values) && values[n] == values[0]+n {
			n++
		}
		if n >= 3 {
			words, values = append(words, name(values[0])+" to "+name(values[n-1])), values[n:]
		} else {
			words, values = append(words, name(values[0])), values[1:]
		}
	}
	return words
}

func joinWords(words []string) string {
	if n := len(words); n > 1 {
		return strings.Join(words[:n-1], ", ") + " and " + words[n-1]
	}
	return strings.Join(words, "")
}

func formatOrdinal(n int) string {
	if last := n % 10; last >= 1 && last <= 3 && n/10 != 1 {
		return strconv.Itoa(n) + [...]string{"st", "nd", "rd"}[last-1]
	}
	return strconv.Itoa(n) + "th"
}

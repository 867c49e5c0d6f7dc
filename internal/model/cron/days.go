package cron

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"
)

// dayFields holds the two day fields of an expression.
type dayFields struct {
	ofMonth, ofWeek dayField
	matchEither     bool // a day need match only one of them
}

// A dayField matches a day by its number or by its position in the month.
type dayField struct {
	regular  valueSet // days of the month from 1, or weekdays from Sunday as 0
	specials []specialDay
}

// A specialDay is an entry with L, W or #. It selects at most one day of each month.
type specialDay struct {
	description string
	selectDay   func(monthLayout) int // a day outside the month means none
}

// A monthLayout holds the properties of a month on which the day fields depend.
type monthLayout struct{ length, firstWeekday int }

func (m monthLayout) weekday(day int) int { return (m.firstWeekday + day - 1) % 7 }

func (m monthLayout) has(day int) bool { return day >= 1 && day <= m.length }

// nearestWorkday returns the Monday to Friday that is closest to day within the month.
func (m monthLayout) nearestWorkday(day int) int {
	if !m.has(day) {
		return 0
	}
	switch weekday := time.Weekday(m.weekday(day)); {
	case weekday == time.Saturday && day == 1:
		return day + 2
	case weekday == time.Saturday:
		return day - 1
	case weekday == time.Sunday && day == m.length:
		return day - 2
	case weekday == time.Sunday:
		return day + 1
	}
	return day
}

// matchMonth returns the matching days of m, as bit d for day d.
func (d *dayFields) matchMonth(m monthLayout) uint32 {
	ofMonth, ofWeek := d.ofMonth.matchSpecials(m), d.ofWeek.matchSpecials(m)
	for day := 1; day <= m.length; day++ {
		if d.ofMonth.regular.has(day) {
			ofMonth |= 1 << day
		}
		if d.ofWeek.regular.has(m.weekday(day)) {
			ofWeek |= 1 << day
		}
	}
	if d.matchEither {
		return ofMonth | ofWeek
	}
	return ofMonth & ofWeek
}

func (f *dayField) matchSpecials(m monthLayout) uint32 {
	var selected uint32
	for _, special := range f.specials {
		if day := special.selectDay(m); m.has(day) {
			selected |= 1 << day
		}
	}
	return selected
}

// parseDayField requires parseSpecial to return nil for an entry that is not special.
func parseDayField(f field, text string, parseSpecial func(f field, entry string) (*specialDay, error)) (dayField, error) {
	var parsed dayField
	var regular []string
	for entry := range strings.SplitSeq(text, ",") {
		switch special, err := parseSpecial(f, entry); {
		case err != nil:
			return dayField{}, f.wrapError(text, err)
		case special != nil:
			parsed.specials = append(parsed.specials, *special)
		case entry == "?":
			regular = append(regular, "*")
		case entry == "L": // alone in the day-of-week field, it is the last day of the week
			regular = append(regular, "SAT")
		default:
			regular = append(regular, entry)
		}
	}
	var err error
	parsed.regular, err = f.parseEntries(text, regular)
	return parsed, err
}

var (
	specialMonthDayPattern = regexp.MustCompile(`^(?:L(?:-(\d+))?W?|(\d+)W)$`)
	specialWeekdayPattern  = regexp.MustCompile(`^(\w+)(?:L|#(\d+))$`)
)

// parseSpecialMonthDay parses L, L-n, LW, L-nW and nW.
func parseSpecialMonthDay(f field, entry string) (*specialDay, error) {
	match := specialMonthDayPattern.FindStringSubmatch(entry)
	if match == nil {
		return nil, nil
	}
	day := specialDay{"the last day", func(m monthLayout) int { return m.length }}
	switch offset, number := match[1], match[2]; {
	case entry == "LW":
		return &specialDay{"the last weekday", func(m monthLayout) int { return m.nearestWorkday(m.length) }}, nil
	case offset != "":
		n, err := strconv.Atoi(offset)
		if err != nil || n > 30 {
			return nil, fmt.Errorf("%s is before the first day of every month; use an offset of at most 30", entry)
		}
		day = specialDay{"the " + formatOrdinal(n+1) + " last day", func(m monthLayout) int { return m.length - n }}
	case number != "":
		n, err := f.parseValue(number)
		if err != nil {
			return nil, err
		}
		day = specialDay{"day " + strconv.Itoa(n), func(monthLayout) int { return n }}
	}
	if strings.HasSuffix(entry, "W") {
		return &specialDay{"the weekday nearest " + day.description, func(m monthLayout) int { return m.nearestWorkday(day.selectDay(m)) }}, nil
	}
	return &day, nil
}

// parseSpecialWeekday parses nL and n#k.
func parseSpecialWeekday(f field, entry string) (*specialDay, error) {
	match := specialWeekdayPattern.FindStringSubmatch(entry)
	if match == nil {
		return nil, nil
	}
	value, err := f.parseValue(match[1])
	if err != nil {
		return nil, err
	}
	weekday := f.normalize(value)
	if match[2] == "" {
		return &specialDay{"the last " + weekdayName(weekday), func(m monthLayout) int {
			return m.length - (m.weekday(m.length)-weekday+7)%7
		}}, nil
	}
	week, err := strconv.Atoi(match[2])
	if err != nil || week < 1 || week > 5 {
		return nil, fmt.Errorf("a month has no week %s; write 1 to 5 after #", match[2])
	}
	return &specialDay{"the " + formatOrdinal(week) + " " + weekdayName(weekday), func(m monthLayout) int {
		return 1 + (weekday-m.firstWeekday+7)%7 + 7*(week-1)
	}}, nil
}

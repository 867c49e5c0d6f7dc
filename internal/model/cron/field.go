package cron

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	robfig "github.com/robfig/cron/v3"
)

// A field specifies the syntax of one column of an expression.
type field struct {
	name        string
	min, max    int // the accepted numbers
	first, last int // the range of *: one whole cycle
	base        int // the stored value of min

	// names returns the name of a stored value.
	names func(int) string
	// column is the field's option in robfig's parser, or 0 if that parser numbers it differently.
	column robfig.ParseOption
}

var (
	secondField   = field{name: "second", max: 59, last: 59, column: robfig.Second}
	minuteField   = field{name: "minute", max: 59, last: 59, column: robfig.Minute}
	hourField     = field{name: "hour", max: 23, last: 23, column: robfig.Hour}
	monthDayField = field{name: "day-of-month", min: 1, max: 31, first: 1, last: 31, base: 1, column: robfig.Dom}
	monthField    = field{name: "month", min: 1, max: 12, first: 1, last: 12, base: 1, names: monthName, column: robfig.Month}
	yearField     = field{name: "year", min: firstYear, max: lastYear, first: firstYear, last: lastYear, base: firstYear}

	crontabWeekdayField = field{name: "day-of-week", max: 7, last: 6, names: weekdayName}
	springWeekdayField  = field{name: "day-of-week", max: 7, first: 1, last: 7, names: weekdayName}
	quartzWeekdayField  = field{name: "day-of-week", min: 1, max: 7, first: 1, last: 7, names: weekdayName}

	// rangeEntryPattern captures the start, the end and the step.
	rangeEntryPattern = regexp.MustCompile(`^(?:\*|(\w+)(?:-(\w+))?)?(?:/(\d+))?$`)
)

func monthName(month int) string     { return time.Month(month).String() }
func weekdayName(weekday int) string { return time.Weekday(weekday).String() }

func (f field) cycleLength() int { return f.last - f.first + 1 }

// normalize converts an input number, which may exceed the cycle, to a stored value.
func (f field) normalize(n int) int { return (n-f.min)%f.cycleLength() + f.base }

func (f field) wrapError(text string, err error) error {
	return fmt.Errorf("%s field %q: %w", f.name, text, err)
}

// parseEntries returns the sorted values that entries list. text is the whole field, for an error.
func (f field) parseEntries(text string, entries []string) (valueSet, error) {
	var set valueSet
	for _, entry := range entries {
		values, err := f.parseEntry(entry)
		if err != nil {
			return valueSet{}, f.wrapError(text, err)
		}
		set.values = append(set.values, values...)
	}
	slices.Sort(set.values)
	set.values = slices.Compact(set.values)
	for _, value := range set.values {
		set.bits |= 1 << value
	}
	return set, nil
}

func (f field) parseEntry(entry string) ([]int, error) {
	match := rangeEntryPattern.FindStringSubmatch(entry)
	switch {
	case entry == "":
		return nil, errors.New("an entry is empty; remove the extra comma")
	case entry == "?":
		return nil, errors.New("? belongs in the day-of-month or day-of-week field; write *, and note that the first of six fields is the second")
	case match == nil:
		return nil, fmt.Errorf("%q is not a value, a range such as %d-%d or a step such as */2", entry, f.first, f.last)
	}
	step, err := strconv.Atoi(cmp.Or(match[3], "1"))
	if err != nil || step < 1 || step > f.cycleLength() {
		return nil, fmt.Errorf(`step %s is not in 1-%d; for a longer interval use @every, as in "@every 90m"`, match[3], f.cycleLength())
	}
	if values, ok := f.parseWithRobfig(entry); ok {
		return values, nil
	}
	from, to, err := f.parseBounds(match[1], match[2], match[3] != "")
	if err != nil {
		return nil, err
	}
	var values []int
	for n := from; n <= to; n += step {
		values = append(values, f.normalize(n))
	}
	return values, nil
}

// parseWithRobfig parses entry with robfig's parser. It returns false for weekdays, years, full names, wrapping
// ranges and invalid input, which parseEntry handles.
func (f field) parseWithRobfig(entry string) ([]int, bool) {
	if f.column == 0 {
		return nil, false
	}
	parsed, err := robfig.NewParser(f.column).Parse(entry)
	spec, ok := parsed.(*robfig.SpecSchedule)
	if err != nil || !ok {
		return nil, false
	}
	bits := map[robfig.ParseOption]uint64{
		robfig.Second: spec.Second, robfig.Minute: spec.Minute, robfig.Hour: spec.Hour,
		robfig.Dom: spec.Dom, robfig.Month: spec.Month,
	}[f.column]
	var values []int
	for n := f.min; n <= f.max; n++ {
		if bits>>n&1 != 0 {
			values = append(values, n)
		}
	}
	return values, true
}

// parseBounds parses the ends of a range. A wrapping range ends in the next cycle.
func (f field) parseBounds(start, end string, stepped bool) (from, to int, err error) {
	if start == "" {
		return f.first, f.last, nil
	}
	if from, err = f.parseValue(start); err != nil {
		return 0, 0, err
	}
	if end == "" && stepped {
		return from, max(from, f.last), nil
	}
	if to, err = f.parseValue(cmp.Or(end, start)); err != nil {
		return 0, 0, err
	}
	if to < from {
		if f.name == yearField.name {
			return 0, 0, errors.New("the range ends before it starts; put the earlier year first")
		}
		to += f.cycleLength()
	}
	return from, to, nil
}

// parseValue parses a number, or a name or its prefix of at least three letters.
func (f field) parseValue(text string) (int, error) {
	if n, err := strconv.Atoi(text); err == nil && n >= f.min && n <= f.max {
		return n, nil
	}
	if f.names == nil {
		return 0, fmt.Errorf("%q is not a number in %d-%d", text, f.min, f.max)
	}
	for i := range f.cycleLength() {
		if len(text) >= 3 && strings.HasPrefix(strings.ToUpper(f.names(f.base+i)), text) {
			return f.min + i, nil
		}
	}
	return 0, fmt.Errorf("%q is not a number in %d-%d or a name such as %.3s", text, f.min, f.max, strings.ToUpper(f.names(1)))
}

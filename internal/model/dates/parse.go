package dates

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
)

const (
	// maxTextLength limits an offset and a format, in bytes.
	maxTextLength = 200
	// maxCount limits a number in an offset.
	maxCount = 100_000

	offsetExamples = `"yesterday", "3 days ago", "previous hour", "first day of last month" or "monday of last week"`
)

var (
	tokenPattern = regexp.MustCompile(`[a-z]+|[0-9]+|\S`)

	units = map[string]unit{
		"minute": minute, "minutes": minute, "min": minute, "hour": hour, "hours": hour, "h": hour, "day": day, "days": day, "d": day,
		"weekday": weekday, "weekdays": weekday, "week": week, "weeks": week, "w": week, "month": month, "months": month, "mo": month,
		"quarter": quarter, "quarters": quarter, "year": year, "years": year, "y": year,
	}
	// maxCounts limits the large units to about 100 years.
	maxCounts  = map[unit]int{day: 36_600, weekday: 26_100, week: 5300, month: 1200, quarter: 400, year: 100}
	directions = map[string]int{"last": -1, "previous": -1, "this": 0, "current": 0, "next": 1}
	namedDays  = map[string]int{"yesterday": -1, "today": 0, "tomorrow": 1}

	// refusedWords has the reason for each word that is common in offsets and is not accepted.
	refusedWords = map[string]string{
		"m":        `"m" can mean minutes or months; write the unit in full`,
		"business": `holidays are unknown, so there are no business days; for Monday to Friday, write "previous weekday" or "2 weekdays ago"`,
		"end":      `a period has no last instant; write "last day of last month", or use "this month" as an exclusive bound`,
	}
)

// ParseOffset parses text such as "first day of last month". The empty text is the fire time.
func ParseOffset(text string) (Offset, error) {
	if len(text) > maxTextLength {
		return Offset{}, fmt.Errorf("the offset has %d bytes, and the limit is %d", len(text), maxTextLength)
	}
	tokens := tokenPattern.FindAllString(strings.ToLower(text), -1)
	p := offsetParser{tokens: slices.DeleteFunc(tokens, func(token string) bool { return token == "the" })}
	if err := p.parseOffset(); err != nil {
		return Offset{}, fmt.Errorf("the offset %q is invalid: %w", text, err)
	}
	return Offset{p.operations}, nil
}

// offsetParser is a recursive descent parser of this grammar:
//
//	offset    = [ selection | base ] { ("+" | "-") NUMBER UNIT }
//	selection = ( "start" | ("first" | "last") ("day" | "weekday" | DAY) | DAY | "day" NUMBER ) "of" ( base | UNIT )
//	base      = "now" | "yesterday" | "today" | "tomorrow" | DIRECTION (UNIT | DAY) | NUMBER UNIT "ago" | "in" NUMBER UNIT
type offsetParser struct {
	tokens     []string
	operations []operation
}

func (p *offsetParser) peekToken() string {
	if len(p.tokens) == 0 {
		return ""
	}
	return p.tokens[0]
}

// acceptToken consumes the next token if it is the expected one.
func (p *offsetParser) acceptToken(expected string) bool {
	isMatch := p.peekToken() == expected
	if isMatch {
		p.tokens = p.tokens[1:]
	}
	return isMatch
}

// acceptKey consumes the next token if it is a key of table.
func acceptKey[V any](p *offsetParser, table map[string]V) (V, bool) {
	value, exists := table[p.peekToken()]
	if exists {
		p.tokens = p.tokens[1:]
	}
	return value, exists
}

func (p *offsetParser) acceptDayOfWeek() (time.Weekday, bool) {
	for d := time.Sunday; d <= time.Saturday; d++ {
		if name := strings.ToLower(d.String()); p.acceptToken(name) || p.acceptToken(name[:3]) {
			return d, true
		}
	}
	return 0, false
}

func (p *offsetParser) addOperation(o operation) { p.operations = append(p.operations, o) }

func (p *offsetParser) newSyntaxError(expected string) error {
	if len(p.tokens) == 0 {
		return fmt.Errorf("expected %s at its end", expected)
	}
	return fmt.Errorf("expected %s, and found %q", expected, p.tokens[0])
}

func (p *offsetParser) parseOffset() (err error) {
	for _, token := range p.tokens {
		if reason := refusedWords[token]; reason != "" {
			return errors.New(reason)
		}
	}
	if slices.Contains(p.tokens, "of") {
		err = p.parseSelection()
	} else if !slices.Contains([]string{"", "+", "-"}, p.peekToken()) {
		_, err = p.parseBase()
	}
	for err == nil && len(p.tokens) > 0 {
		sign, hasSign := acceptKey(p, map[string]int{"+": 1, "plus": 1, "-": -1, "minus": -1})
		if !hasSign {
			return p.newSyntaxError(`the end, or a shift such as "- 1 day"`)
		}
		_, err = p.parseShift(sign)
	}
	return err
}

func (p *offsetParser) parseNumber(limit int) (int, error) {
	number, err := strconv.Atoi(p.peekToken())
	if err != nil || number > limit {
		return 0, p.newSyntaxError(fmt.Sprintf("a whole number up to %d", limit))
	}
	p.tokens = p.tokens[1:]
	return number, nil
}

func (p *offsetParser) parseUnit() (unit, error) {
	u, isUnit := acceptKey(p, units)
	if !isUnit {
		return 0, p.newSyntaxError("minute, hour, day, weekday, week, month, quarter or year")
	}
	return u, nil
}

func (p *offsetParser) parseShift(sign int) (unit, error) {
	count, err := p.parseNumber(maxCount)
	if err != nil {
		return 0, err
	}
	u, err := p.parseUnit()
	if limit, hasLimit := maxCounts[u]; hasLimit && count > limit {
		return 0, fmt.Errorf("%d is over the limit of %d for that unit", count, limit)
	}
	p.addOperation(func(at *position) { at.shift(sign*count, u) })
	return u, err
}

// parseBase returns the unit of the period that the base names.
func (p *offsetParser) parseBase() (unit, error) {
	if direction, isNamedDay := acceptKey(p, namedDays); isNamedDay {
		p.addOperation(func(at *position) { at.moveToPeriod(direction, day) })
		return day, nil
	}
	if direction, hasDirection := acceptKey(p, directions); hasDirection {
		return p.parsePeriod(direction)
	}
	switch next := p.peekToken(); {
	case p.acceptToken("now"):
		return minute, nil
	case p.acceptToken("in"):
		return p.parseShift(1)
	case next == "" || next[0] < '0' || next[0] > '9':
		return 0, p.newSyntaxError("an offset such as " + offsetExamples)
	}
	u, err := p.parseShift(-1)
	if err == nil && !p.acceptToken("ago") {
		err = errors.New(`it has no direction; write "3 days ago", "-3 days" or "+3 days"`)
	}
	return u, err
}

// parsePeriod parses what follows "last", "this" or "next".
func (p *offsetParser) parsePeriod(direction int) (unit, error) {
	if target, isDay := p.acceptDayOfWeek(); isDay {
		if direction == 0 {
			return 0, fmt.Errorf("it can be before or after the fire; write %q", strings.ToLower(target.String())+" of this week")
		}
		p.addOperation(func(at *position) {
			at.moveToPeriod(direction, day)
			at.seekDayOfWeek(target, direction)
		})
		return day, nil
	}
	u, err := p.parseUnit()
	if u == weekday && direction == 0 {
		return 0, errors.New(`it has no value on a weekend; write "today" or "previous weekday"`)
	}
	p.addOperation(func(at *position) { at.moveToPeriod(direction, u) })
	return u, err
}

// selector moves from the start of a period of one of its units to a day in it.
type selector struct {
	minUnit, maxUnit unit
	// requirement describes those units.
	requirement string
	apply       func(at *position, period unit)
}

func (p *offsetParser) parseSelection() error {
	s, err := p.parseSelector()
	if err != nil {
		return err
	}
	if !p.acceptToken("of") {
		return p.newSyntaxError(`"of"`)
	}
	period, isBareUnit := acceptKey(p, units)
	if !isBareUnit {
		if period, err = p.parseBase(); err != nil {
			return err
		}
	}
	if period < s.minUnit || period > s.maxUnit {
		return fmt.Errorf(`expected %s after "of"`, s.requirement)
	}
	p.addOperation(func(at *position) {
		at.truncate(period)
		s.apply(at, period)
	})
	return nil
}

func (p *offsetParser) parseSelector() (selector, error) {
	if target, isDay := p.acceptDayOfWeek(); isDay {
		return selector{week, week, `a week, such as "last week",`, func(at *position, _ unit) { at.seekDayOfWeek(target, 1) }}, nil
	}
	if p.acceptToken("start") || p.acceptToken("beginning") {
		return selector{minute, year, "a period", func(*position, unit) {}}, nil
	}
	if p.acceptToken("day") {
		number, err := p.parseNumber(31)
		if err == nil && number == 0 {
			err = errors.New("the days of a month count from 1")
		}
		return selector{month, month, `a month, such as "last month",`, func(at *position, _ unit) { at.setDayOfMonth(number) }}, err
	}
	step, hasStep := acceptKey(p, map[string]int{"first": 1, "last": -1})
	if !hasStep {
		return selector{}, p.newSyntaxError(`"first day", "last day", "start", "day 15" or a day of the week before "of"`)
	}
	target, isDayOfWeek := p.acceptDayOfWeek()
	isWeekday := !isDayOfWeek && p.acceptToken("weekday")
	if !isDayOfWeek && !isWeekday && !p.acceptToken("day") {
		return selector{}, p.newSyntaxError(`"day", "weekday" or a day of the week`)
	}
	return selector{week, year, "a week, a month, a quarter or a year", func(at *position, period unit) {
		if step < 0 {
			at.shift(1, period)
			at.shift(-1, day)
		}
		if isDayOfWeek {
			at.seekDayOfWeek(target, step)
		} else if isWeekday {
			at.skipWeekend(step)
		}
	}}, nil
}

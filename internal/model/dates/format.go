package dates

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"
)

// Format is a parsed date format.
type Format struct{ parts []part }

// part is literal text, or a field.
type part struct {
	literal   string
	component component
	render    func(time.Time) string
}

// component is what a field shows, as far as checkComponents distinguishes it.
type component int

const (
	otherComponent component = iota
	calendarYear
	weekYear
	monthOfYear
	weekOfYear
	dayOfMonth
	dayOfYear
	hourOfDay
	hourOfHalfDay
	halfDay
	minuteOfHour
)

func newLayoutField(c component, layout string) part {
	return part{component: c, render: func(t time.Time) string { return t.Format(layout) }}
}

func newNumberField(c component, width int, value func(time.Time) int) part {
	return part{component: c, render: func(t time.Time) string { return fmt.Sprintf("%0*d", width, value(t)) }}
}

var (
	// patternFields has the fields of Java's DateTimeFormatter, which Spark and Hive share.
	patternFields = map[string]part{
		"yyyy": newLayoutField(calendarYear, "2006"), "yy": newLayoutField(calendarYear, "06"),
		"YYYY": newNumberField(weekYear, 4, func(t time.Time) int { isoYear, _ := t.ISOWeek(); return isoYear }),
		"ww":   newNumberField(weekOfYear, 2, func(t time.Time) int { _, isoWeek := t.ISOWeek(); return isoWeek }),
		"Q":    newNumberField(otherComponent, 1, func(t time.Time) int { return (int(t.Month()) + 2) / 3 }),
		"MMMM": newLayoutField(monthOfYear, "January"), "MMM": newLayoutField(monthOfYear, "Jan"),
		"MM": newLayoutField(monthOfYear, "01"), "M": newLayoutField(monthOfYear, "1"),
		"dd": newLayoutField(dayOfMonth, "02"), "d": newLayoutField(dayOfMonth, "2"), "DDD": newLayoutField(dayOfYear, "002"),
		"EEEE": newLayoutField(otherComponent, "Monday"), "EEE": newLayoutField(otherComponent, "Mon"),
		"HH": newLayoutField(hourOfDay, "15"), "H": newNumberField(hourOfDay, 1, time.Time.Hour),
		"hh": newLayoutField(hourOfHalfDay, "03"), "h": newLayoutField(hourOfHalfDay, "3"), "a": newLayoutField(halfDay, "PM"),
		"mm": newLayoutField(minuteOfHour, "04"), "ss": newLayoutField(otherComponent, "05"),
		"SSS": newNumberField(otherComponent, 3, func(t time.Time) int { return t.Nanosecond() / 1e6 }),
		"XXX": newLayoutField(otherComponent, "Z07:00"), "xxx": newLayoutField(otherComponent, "-07:00"),
		"Z": newLayoutField(otherComponent, "-0700"), "z": newLayoutField(otherComponent, "MST"),
	}
	// strftimePatterns has the equivalent pattern of each strftime directive that has one.
	strftimePatterns = map[string]string{
		"Y": "yyyy", "y": "yy", "G": "YYYY", "V": "ww", "q": "Q", "B": "MMMM", "b": "MMM", "m": "MM", "-m": "M", "d": "dd", "-d": "d",
		"j": "DDD", "A": "EEEE", "a": "EEE", "H": "HH", "-H": "H", "I": "hh", "-I": "h", "p": "a", "M": "mm", "S": "ss",
		"z": "Z", ":z": "xxx", "Z": "z", "F": "yyyy-MM-dd", "T": "HH:mm:ss", "R": "HH:mm", "%": "'%'",
	}
	strftimeFields = map[string]part{
		"s": {render: func(t time.Time) string { return strconv.FormatInt(t.Unix(), 10) }},
		"u": newNumberField(otherComponent, 1, func(t time.Time) int { return (int(t.Weekday())+6)%7 + 1 }),
	}
	namedFormats = map[string]string{"": "%F", "rfc3339": "yyyy-MM-dd'T'HH:mm:ssXXX", "unix": "%s"}

	// refusedFields has the reason for each field whose meaning differs between common libraries.
	refusedFields = map[string]string{
		"DD": `DD is the day of the year in Java and the day of the month in SQL; write dd, as in "yyyy-MM-dd"`,
		"YY": "YY is the year of the week; write yy for the calendar year",
		"SS": "SS is a fraction of a second; write ss for seconds",
	}
)

// ParseFormat parses a strftime format, which is one that contains '%', a pattern such as "yyyy-MM-dd", or the name
// "rfc3339" or "unix". The empty text is "yyyy-MM-dd".
func ParseFormat(text string) (Format, error) {
	if len(text) > maxTextLength {
		return Format{}, fmt.Errorf("the format has %d bytes, and the limit is %d", len(text), maxTextLength)
	}
	source := text
	if named, isNamed := namedFormats[strings.ToLower(text)]; isNamed {
		source = named
	}
	var f Format
	var err error
	switch {
	case !utf8.ValidString(source) || strings.ContainsFunc(source, unicode.IsControl):
		err = errors.New("it has a control character or is not UTF-8")
	case strings.Contains(source, "%"):
		err = f.appendStrftime(source)
	case strings.Contains(source, "2006"):
		err = errors.New(`it is a Go layout; write a pattern such as "yyyy-MM-dd", or strftime's "%Y-%m-%d"`)
	default:
		err = f.appendPattern(source)
	}
	if err == nil {
		err = f.checkComponents()
	}
	if err != nil {
		return Format{}, fmt.Errorf("the format %q is invalid: %w", text, err)
	}
	return f, nil
}

func (f *Format) appendStrftime(text string) error {
	for {
		literal, rest, hasDirective := strings.Cut(text, "%")
		if f.parts = append(f.parts, part{literal: literal}); !hasDirective {
			return nil
		}
		length := min(1, len(rest))
		if strings.HasPrefix(rest, "-") || strings.HasPrefix(rest, ":") {
			length = min(2, len(rest))
		}
		directive := rest[:length]
		if field, isField := strftimeFields[directive]; isField {
			f.parts = append(f.parts, field)
		} else if pattern, isKnown := strftimePatterns[directive]; !isKnown {
			return fmt.Errorf("%q is not a supported directive; the common ones are %%Y, %%m, %%d, %%H, %%M and %%S", "%"+directive)
		} else if err := f.appendPattern(pattern); err != nil {
			return err
		}
		text = rest[length:]
	}
}

func (f *Format) appendPattern(text string) error {
	for text != "" {
		first, length := text[:1], 1
		for length < len(text) && text[length] == text[0] {
			length++
		}
		switch c := text[0]; {
		case c == '\'':
			literal, _, isClosed := strings.Cut(text[1:], "'")
			if !isClosed {
				return errors.New("a quote is not closed")
			}
			if length = len(literal) + 2; literal == "" {
				literal = "'"
			}
			f.parts = append(f.parts, part{literal: literal})
		case c == 'T' || (c < 'a' || c > 'z') && (c < 'A' || c > 'Z'): // T is no field, and separates the date from the time
			f.parts, length = append(f.parts, part{literal: first}), 1
		case refusedFields[text[:length]] != "":
			return errors.New(refusedFields[text[:length]])
		case strings.HasPrefix(text, "MI"):
			return errors.New("MI is not a field; write mm for minutes")
		case strings.HasPrefix(text, "HH24"):
			return errors.New("HH24 is not a field; write HH for the hour from 00 to 23")
		case patternFields[text[:length]].render == nil:
			return fmt.Errorf("%q is not a field; the common ones are yyyy, MM, dd, HH, mm and ss, and literal letters go in single quotes", text[:length])
		default:
			f.parts = append(f.parts, patternFields[text[:length]])
		}
		text = text[length:]
	}
	return nil
}

// checkComponents refuses the combinations of fields that result from confusing two of them.
func (f *Format) checkComponents() error {
	has := map[component]bool{}
	var previous component
	hasMonthAfterHour, monthCount := false, 0
	for _, p := range f.parts {
		if p.render == nil {
			continue
		}
		if p.component == monthOfYear {
			monthCount++
			hasMonthAfterHour = hasMonthAfterHour || previous == hourOfDay || previous == hourOfHalfDay
		}
		has[p.component], previous = true, p.component
	}
	switch {
	case hasMonthAfterHour && (monthCount > 1 || !has[dayOfMonth]):
		return errors.New("MM and %m are the month; write mm or %M for minutes")
	case len(has) == 0:
		return errors.New(`it has no field; write a pattern such as "yyyy-MM-dd", or strftime's "%Y-%m-%d"`)
	case has[minuteOfHour] && (!has[hourOfDay] && !has[hourOfHalfDay] && len(has) > 1 || has[calendarYear] && has[dayOfMonth] && !has[monthOfYear]):
		return errors.New("mm and %M are minutes; write MM or %m for the month")
	case has[weekYear] && !has[weekOfYear]:
		return errors.New("YYYY and %G are the year of the week, which differs around 1 January; write yyyy or %Y for the calendar year")
	case has[weekOfYear] && has[calendarYear] && !has[weekYear]:
		return errors.New("a week can belong to another year than its days; write YYYY or %G for the year of the week")
	case has[hourOfHalfDay] && !has[halfDay]:
		return errors.New("hh and %I count from 1 to 12; write HH or %H for 00 to 23, or add a or %p for AM and PM")
	}
	return nil
}

// Apply returns t as text.
func (f Format) Apply(t time.Time) string {
	var text strings.Builder
	for _, p := range f.parts {
		if text.WriteString(p.literal); p.render != nil {
			text.WriteString(p.render(t))
		}
	}
	return text.String()
}

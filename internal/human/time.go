package human

import (
	"fmt"
	"regexp"
	"strings"
	"time"
)

// dateTimePattern matches a date, an optional time of day, and an optional offset or zone abbreviation.
var dateTimePattern = regexp.MustCompile(`^(\d{4})[-/.](\d\d?)[-/.](\d\d?)(?:[T ](\d\d?:\d\d(?::\d\d(?:\.\d+)?)?) ?([A-Z]{1,5}|[+-]\d\d(?::?\d\d)?)?)?$`)

var (
	// namedMonthPattern matches a date with a month name before or after the day.
	namedMonthPattern = regexp.MustCompile(`^(?:(\d\d?)\.?[ -]([A-Z]{3,9})\.?|([A-Z]{3,9})\.? (\d\d?)),?[ -](\d{4}),?`)
	yearLastPattern   = regexp.MustCompile(`^\d\d?[-/.]\d\d?[-/.]\d\d`)
)

// normalizeNamedMonth rewrites a date with a month name as year-month-day, and returns other text unchanged.
func normalizeNamedMonth(text string) string {
	if parts := namedMonthPattern.FindStringSubmatch(text); parts != nil {
		for month := time.January; month <= time.December; month++ {
			if strings.HasPrefix(strings.ToUpper(month.String()), parts[2]+parts[3]) {
				return fmt.Sprintf("%s-%d-%s%s", parts[5], month, parts[1]+parts[4], text[len(parts[0]):])
			}
		}
	}
	return text
}

// Span is an inclusive time range: one instant or, for a date without a time, the whole day.
type Span struct{ First, Last time.Time }

func newInstantSpan(t time.Time) Span { return Span{t, t} }

// ParseDate parses a date, year first or with a month name, with an optional time of day and offset. Without an offset it
// is in zone, and a local time that zone skips or repeats is an error.
func ParseDate(text string, zone *time.Location) (Span, error) {
	normalized := strings.ToUpper(strings.Join(strings.Fields(text), " "))
	if yearLastPattern.MatchString(normalized) {
		return Span{}, fmt.Errorf("%.40q: the order of day and month is ambiguous; write the year first, as in 2027-03-31", text)
	}
	parts := dateTimePattern.FindStringSubmatch(normalizeNamedMonth(normalized))
	if parts == nil {
		return Span{}, fmt.Errorf("%.40q is not a time such as 2027-03-31, \"2027-03-31 14:30\" or 2027-03-31T14:30:00+02:00", text)
	}
	date, timeOfDay, zoneSuffix := strings.Join(parts[1:4], "-"), parts[4], parts[5]
	layout := "2006-1-2 " + []string{"", "15:04", "15:04:05"}[strings.Count(timeOfDay, ":")]
	wall, err := time.Parse(layout, date+" "+timeOfDay)
	switch {
	case err != nil:
		return Span{}, fmt.Errorf("%.40q is not a valid calendar date; the order is year, month, day", text)
	case timeOfDay == "":
		return Span{findDayStart(wall, zone), findDayStart(wall.Add(day), zone).Add(-time.Millisecond)}, nil
	case zoneSuffix == "Z" || zoneSuffix == "UTC" || zoneSuffix == "GMT":
		return newInstantSpan(wall), nil
	case strings.ContainsAny(zoneSuffix, "+-"):
		t, err := time.Parse(layout+"-0700", date+" "+timeOfDay+(strings.ReplaceAll(zoneSuffix, ":", "") + "00")[:5])
		return newInstantSpan(t), err
	}
	switch times := resolveWallTime(wall, zone, zoneSuffix); {
	case len(times) == 1:
		return newInstantSpan(times[0]), nil
	case len(times) > 1:
		return Span{}, fmt.Errorf("%q occurs twice in %v; add %s or %s", text, zone, times[0].Format("-07:00"), times[1].Format("-07:00"))
	case zoneSuffix != "":
		return Span{}, fmt.Errorf("%q: %v has no such time in %s; add an offset such as +02:00", text, zone, zoneSuffix)
	}
	return Span{}, fmt.Errorf("%q does not exist in %v, because a clock change skips it", text, zone)
}

// resolveWallTime returns each instant whose local time in zone is wall. A non-empty abbreviation filters them.
func resolveWallTime(wall time.Time, zone *time.Location, abbreviation string) []time.Time {
	var times []time.Time
	for _, probe := range []time.Time{wall.Add(-day), wall.Add(day)} {
		_, offset := probe.In(zone).Zone()
		t := wall.Add(-time.Duration(offset) * time.Second).In(zone)
		if actualAbbreviation, actualOffset := t.Zone(); actualOffset == offset && (abbreviation == "" || abbreviation == actualAbbreviation) && (times == nil || !times[0].Equal(t)) {
			times = append(times, t)
		}
	}
	return times
}

func findDayStart(midnight time.Time, zone *time.Location) time.Time {
	if times := resolveWallTime(midnight, zone, ""); times != nil {
		return times[0]
	}
	_, gapEnd := midnight.Add(-day).In(zone).ZoneBounds()
	return gapEnd
}

// ParseTime is like [ParseDate], but also parses "now", "yesterday", "today 14:30", "14:30", "2h ago" and "in 10m".
func ParseTime(text string, zone *time.Location, now time.Time) (Span, error) {
	text = strings.Join(strings.Fields(text), " ")
	lower := strings.ToLower(text)
	if lower == "now" {
		return newInstantSpan(now), nil
	}
	for _, form := range []struct {
		cut  func(s, affix string) (string, bool)
		word string
		sign int64
	}{{strings.CutSuffix, " ago", -1}, {strings.CutPrefix, "-", -1}, {strings.CutPrefix, "in ", 1}, {strings.CutPrefix, "+", 1}} {
		if duration, ok := form.cut(text, form.word); ok {
			d, err := ParseDuration(duration)
			return newInstantSpan(now.Add(time.Duration(form.sign * int64(d)))), err
		}
	}
	if _, err := ParseDuration(text); err == nil {
		return Span{}, fmt.Errorf("%.40q is a duration; write \"%.40[1]s ago\" or \"in %.40[1]s\"", text)
	}
	if colon := strings.Index(lower, ":"); colon == 1 || colon == 2 {
		lower = "today " + lower
	}
	year, month, today := now.In(zone).Date()
	for i, word := range []string{"yesterday", "today", "tomorrow"} {
		if timeOfDay, ok := strings.CutPrefix(lower, word); ok {
			text = time.Date(year, month, today+i-1, 0, 0, 0, 0, time.UTC).Format(time.DateOnly) + timeOfDay
		}
	}
	return ParseDate(text, zone)
}

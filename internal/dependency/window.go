// Package dependency has the parts of dependency rules that need no etcd: the arithmetic of windows,
// the check of a condition against schedules, and the plan and the state machine of a downstream backfill.
package dependency

import (
	"fmt"
	"regexp"
	"sort"
	"strconv"
	"strings"
	"time"

	"github.com/shardjob/shardjob/internal/model/record"
)

// Window is a parsed depend.Window.
type Window struct {
	// Name is its canonical text.
	Name string
	// Length is set only for a window that ends with the fire time, such as "last 30m0s".
	Length time.Duration
}

// The names of the fixed windows.
const (
	SameFire  = "same fire"
	ThisHour  = "this hour"
	Today     = "today"
	Yesterday = "yesterday"
	LastWeek  = "last week"
	LastMonth = "last month"
)

// maxLength is the limit of Window.Length.
const maxLength = 92 * 24 * time.Hour

var countAndUnitPattern = regexp.MustCompile(`^(\d{1,7}) ?(second|sec|minute|min|hour|day|d)s?$`)

var units = map[byte]time.Duration{'s': time.Second, 'm': time.Minute, 'h': time.Hour, 'd': 24 * time.Hour}

// ParseWindow parses a window in any accepted spelling. The empty text is SameFire.
func ParseWindow(input string) (Window, error) {
	text := strings.ToLower(input)
	if !strings.Contains(text, " -") { // there the hyphen is a sign
		text = strings.ReplaceAll(text, "-", " ")
	}
	text = strings.Join(strings.Fields(strings.ReplaceAll(text, "_", " ")), " ")
	switch text {
	case "":
		return Window{Name: SameFire}, nil
	case SameFire, ThisHour, Today, Yesterday, LastWeek, LastMonth:
		return Window{Name: text}, nil
	}
	text, isLast := strings.CutPrefix(text, "last ")
	length, err := time.ParseDuration(strings.ReplaceAll(text, " ", ""))
	if match := countAndUnitPattern.FindStringSubmatch(text); match != nil {
		n, _ := strconv.ParseInt(match[1], 10, 64) // the pattern allows at most 7 digits
		unit := units[match[2][0]]
		length, err = time.Duration(min(n, int64(maxLength/unit)+1))*unit, nil
	}
	switch {
	case !isLast || err != nil:
		return Window{}, fmt.Errorf(`window %q is unknown; use "same fire", "this hour", "today", "yesterday", "last week", "last month" or a length such as "last 30 minutes"`,
			record.TruncateText(input, 50))
	case length < time.Second || length > maxLength:
		return Window{}, fmt.Errorf("window %q must be from a second to 92 days long", record.TruncateText(input, 50))
	}
	return Window{Name: "last " + length.String(), Length: length}, nil
}

// IsPast reports whether the window ends before the fire time.
func (w Window) IsPast() bool {
	return w.Name == Yesterday || w.Name == LastWeek || w.Name == LastMonth
}

// GetBounds returns the window's first and last millisecond. fire is in the job's zone.
func (w Window) GetBounds(fire time.Time) (first, last record.Time) {
	year, month, day := fire.Date()
	days := func(month time.Month, day int, endMonth time.Month, endDay int) (record.Time, record.Time) {
		return getDayStart(year, month, day, fire.Location()), getDayStart(year, endMonth, endDay, fire.Location()) - 1
	}
	switch at := record.At(fire); w.Name {
	case SameFire:
		return at, at
	case ThisHour:
		first = record.At(fire.Truncate(time.Second)).Add(-time.Duration(60*fire.Minute()+fire.Second()) * time.Second)
		return first, first.Add(time.Hour) - 1
	case Today:
		return days(month, day, month, day+1)
	case Yesterday:
		return days(month, day-1, month, day)
	case LastWeek:
		monday := day - (int(fire.Weekday())+6)%7
		return days(month, monday-7, month, monday)
	case LastMonth:
		return days(month-1, 1, month, 1)
	default:
		return at.Add(-w.Length) + 1, at
	}
}

// getDayStart returns the first instant of a date. Some zones skip or repeat midnight, and time.Date's result is
// then unspecified.
func getDayStart(year int, month time.Month, day int, zone *time.Location) record.Time {
	const maxOffsetMinutes = 24 * 60 // minutes; no zone is that far from UTC
	midnight := time.Date(year, month, day, 0, 0, 0, 0, time.UTC)
	at := func(minute int) time.Time { return midnight.Add(time.Duration(minute-maxOffsetMinutes) * time.Minute) }
	return record.At(at(sort.Search(2*maxOffsetMinutes, func(minute int) bool {
		_, offset := at(minute).In(zone).Zone()
		return at(minute).Unix()+int64(offset) >= midnight.Unix()
	})))
}

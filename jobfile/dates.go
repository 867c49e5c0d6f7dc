package jobfile

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/human"
	"github.com/shardjob/shardjob/task"
)

// buildDates returns the inherited dates with those of the mapping at path. An invalid offset or format is reported
// and left empty, so that it causes no further error.
func (b *builder) buildDates(path string, specs map[string]dateSpec, inherited map[string]shardjob.Date) map[string]shardjob.Date {
	if len(specs) == 0 {
		return inherited
	}
	isValid := func(path, name string, date shardjob.Date) bool {
		err := shardjob.Job{Name: "job", Handler: noopHandler, Dates: map[string]shardjob.Date{name: date}}.Validate()
		if fieldError, ok := errors.AsType[*task.FieldError](err); ok {
			b.addError(path, "%v", fieldError.Err)
		}
		return err == nil
	}
	dates := maps.Collect(maps.All(inherited))
	for _, name := range slices.Sorted(maps.Keys(specs)) {
		datePath, date := path+".dates."+name, shardjob.Date(specs[name])
		if !isValid(datePath+".offset", "date", shardjob.Date{Offset: date.Offset}) {
			date.Offset = ""
		}
		if !isValid(datePath+".format", "date", shardjob.Date{Format: date.Format}) {
			date.Format = ""
		}
		if isValid(datePath, name, shardjob.Date{}) {
			dates[name] = date
		}
	}
	return dates
}

// buildDeadline returns "" if text is empty or invalid.
func (b *builder) buildDeadline(path, text string) string {
	deadline, err := normalizeDeadline(text)
	if err != nil && text != "" {
		b.addError(path+".deadline", "%v", err)
	}
	return deadline
}

// timeOfDayLayouts apply to text in upper case, after timeOfDayReplacer.
var timeOfDayLayouts = []string{"15:04", "15:04:05", "3PM", "3:04PM", "3:04:05PM"}

var timeOfDayReplacer = strings.NewReplacer(" ", "", "：", ":", "A.M.", "AM", "P.M.", "PM")

// normalizeDeadline converts a time of day or a duration to the syntax of [shardjob.Job.Deadline].
func normalizeDeadline(text string) (string, error) {
	compact := timeOfDayReplacer.Replace(strings.ToUpper(strings.Join(strings.Fields(text), " ")))
	for _, layout := range timeOfDayLayouts {
		if t, err := time.Parse(layout, compact); err == nil && t.Nanosecond() == 0 {
			return strings.TrimSuffix(t.Format(time.TimeOnly), ":00"), nil
		}
	}
	if duration, err := human.ParseDuration(text); err == nil && duration > 0 {
		return duration.String(), nil
	}
	return "", fmt.Errorf(`%.40q is neither a time of day in time_zone, such as "06:00" or 6am, nor a duration after the fire, such as 90m`, text)
}

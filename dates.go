package shardjob

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"time"

	"github.com/shardjob/shardjob/internal/model/dates"
	"github.com/shardjob/shardjob/internal/model/jobconfig"
	"github.com/shardjob/shardjob/internal/model/record"
)

// Date defines a business date, which each run computes from its fire time in the job's zone. docs/dates.md has the
// syntax.
type Date struct {
	// Offset is text such as "yesterday", "3 days ago", "previous hour", "first day of last month" or "monday of
	// last week". Empty: the fire time.
	Offset string
	// Format is a pattern such as "yyyyMMdd", a strftime format such as "%Y%m%d", "rfc3339" or "unix". Empty:
	// "yyyy-MM-dd".
	Format string
}

// Date returns the date that name has in [Job.Dates], in its Format. It fails with [NoRetry] if there is none.
func (s *Shard) Date(name string) (string, error) {
	t, err := s.DateTime(name)
	if err != nil {
		return "", err
	}
	format, err := dates.ParseFormat(s.Dates[name].Format)
	if err != nil {
		return "", NoRetry(fmt.Errorf("date %q: %w", name, err))
	}
	return format.Apply(t), nil
}

// DateTime is [Shard.Date] as a time in TimeZone.
func (s *Shard) DateTime(name string) (time.Time, error) {
	date, exists := s.Dates[name]
	if !exists {
		return time.Time{}, NoRetry(fmt.Errorf("date %.60q is not defined; the job's Dates are %q", name, slices.Sorted(maps.Keys(s.Dates))))
	}
	offset, err := dates.ParseOffset(date.Offset)
	if err != nil {
		return time.Time{}, NoRetry(fmt.Errorf("date %q: %w", name, err))
	}
	return offset.Apply(s.LocalFireTime()), nil
}

const maxDateCount = 64

// dateNamePattern admits the names that stay distinct as variables, headers and SQL arguments.
var dateNamePattern = regexp.MustCompile(`^[a-z][a-z0-9_]{0,63}$`)

// checkDates returns a FieldError for each invalid name, offset and format.
func checkDates(definitions map[string]Date) (errs []error) {
	if len(definitions) > maxDateCount {
		return []error{&jobconfig.FieldError{Field: "Dates", Err: fmt.Errorf("there are %d dates, and the limit is %d", len(definitions), maxDateCount)}}
	}
	for _, name := range slices.Sorted(maps.Keys(definitions)) {
		field := "Dates." + record.TruncateText(name, 80)
		if !dateNamePattern.MatchString(name) {
			errs = append(errs, &jobconfig.FieldError{Field: field, Err: fmt.Errorf("the name %.80q must be up to 64 lower-case letters, digits and '_', with a letter first", name)})
		}
		if _, err := dates.ParseOffset(definitions[name].Offset); err != nil {
			errs = append(errs, &jobconfig.FieldError{Field: field + ".Offset", Err: err})
		}
		if _, err := dates.ParseFormat(definitions[name].Format); err != nil {
			errs = append(errs, &jobconfig.FieldError{Field: field + ".Format", Err: err})
		}
	}
	return errs
}

package jobconfig

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"unicode/utf8"

	"github.com/shardjob/shardjob/internal/model/cron"
	"github.com/shardjob/shardjob/internal/model/dates"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/model/timeline"
	"github.com/shardjob/shardjob/sharding"
)

// Check returns a [FieldError] for every invalid setting, named by its field in shardjob.Job. setFields names the
// nonzero fields of shardjob.Job that s does not reveal.
func Check(s *record.Settings, setFields ...string) error {
	var errs []error
	addError := func(field string, err error) {
		if err != nil {
			errs = append(errs, &FieldError{field, err})
		}
	}
	checkRange := func(field string, value, low, high int) {
		if value < low || value > high {
			addError(field, fmt.Errorf("%d is not from %d to %d", value, low, high))
		}
	}
	checkNonNegative := func(field string, d record.Duration) {
		if d < 0 {
			addError(field, fmt.Errorf("%v is negative", d.D()))
		}
	}

	addError("Description", CheckUTF8(s.Description))
	addError("Annotations", CheckUTF8(slices.AppendSeq(slices.Collect(maps.Keys(s.Annotations)), maps.Values(s.Annotations))...))
	addError("Placement", CheckUTF8(slices.AppendSeq([]string{s.Placement.Selector}, maps.Values(s.Placement.Static))...))
	addError(checkSchedule(s.Schedule))
	checkRange("Shards", s.Shards, 1, record.MaxShards)
	addError("Parameter", CheckParameter(s.Parameter))
	if s.Shards > 0 {
		addError("Placement", sharding.Placement(s.Placement).Validate(s.Shards))
	}
	for _, item := range slices.Sorted(maps.Keys(s.ItemParameters)) {
		// Items past Shards are allowed: an operator may raise the count.
		checkRange("ItemParameters", item, 0, record.MaxShards-1)
		addError("ItemParameters", CheckParameter(s.ItemParameters[item]))
	}
	if !slices.Contains([]string{"", record.MisfireRunOnce, record.MisfireRunAll, record.MisfireSkip}, s.Misfire) {
		addError("Misfire", fmt.Errorf("%q is unknown; use %q, %q or %q", s.Misfire, record.MisfireRunOnce, record.MisfireRunAll, record.MisfireSkip))
	}
	const maxCount = 1 << 30
	checkNonNegative("Jitter", s.Jitter)
	checkNonNegative("MisfireGrace", s.MisfireGrace)
	checkRange("MisfireBacklog", s.MisfireBacklog, 0, record.MaxMisfireBacklog)
	checkNonNegative("Timeout", s.Timeout)
	addError("Deadline", checkDeadline(s))
	checkRange("Retry.Max", s.Retry.Max, 0, maxCount)
	checkNonNegative("Retry.Delay", s.Retry.Delay)
	checkNonNegative("Retry.MaxDelay", s.Retry.MaxDelay)
	if f := s.Retry.Factor; f != 0 && !(1 <= f && f <= 1000) {
		addError("Retry.Factor", fmt.Errorf("%v is not from 1 to 1000", f))
	}
	if j := s.Retry.Jitter; !(0 <= j && j <= 1) {
		addError("Retry.Jitter", fmt.Errorf("%v is not a fraction from 0 to 1", j))
	}
	checkRange("CrashLimit", s.CrashLimit, 0, maxCount)
	checkRange("Priority", s.Priority, -2, 2)
	checkRange("MaxConcurrent", s.MaxConcurrent, 0, maxCount)
	checkRange("History", s.History, 0, maxCount)
	return errors.Join(append(errs, checkModes(s, setFields)...)...)
}

func checkSchedule(s record.Schedule) (field string, err error) {
	if _, err := cron.LoadZone(s.Zone); err != nil {
		return "TimeZone", err
	}
	for field, t := range []record.Time{s.Start, s.End} {
		if year := t.Time().Year(); year < 1 || year > 9999 {
			return []string{"Start", "End"}[field], fmt.Errorf("the year %d is not from 1 to 9999; the zero time means no limit", year)
		}
	}
	if s.Start != 0 && s.End != 0 && s.End < s.Start {
		return "End", fmt.Errorf("%v is before Start, %v", s.End, s.Start)
	}
	if _, err := timeline.Compile(record.Schedule{Cron: s.Cron, Zone: s.Zone}); err != nil {
		return "Cron", err
	}
	if len(s.Exclude) > 0 {
		s.Cron = "@daily" // an operator may give a cron to a job that has none
		_, err = timeline.Compile(s)
	}
	return "Exclude", err
}

func checkDeadline(s *record.Settings) error {
	switch modes := s.Modes(); {
	case s.Deadline() == "":
		return nil
	case modes.Continuous:
		return &ConflictError{"Continuous", "a continuous handler never succeeds"}
	case modes.FixedDelay != 0:
		return &ConflictError{"FixedDelay", "the items of a fixed-delay job share no fire; use Timeout"}
	}
	_, err := dates.ParseDeadline(s.Deadline(), "") // checkSchedule reports an invalid zone
	return err
}

// CheckParameter returns an error if text cannot be stored as a parameter.
func CheckParameter(text string) error {
	if len(text) > record.MaxParameter {
		return fmt.Errorf("it has %d bytes, and the limit is %d", len(text), record.MaxParameter)
	}
	if !utf8.ValidString(text) {
		return errors.New("it is not UTF-8 text; encode binary data, as base64 for example")
	}
	return nil
}

// CheckUTF8 returns an error for the first text that is not valid UTF-8, which JSON would store changed.
func CheckUTF8(texts ...string) error {
	for _, text := range texts {
		if !utf8.ValidString(text) {
			return fmt.Errorf("%.60q is not valid UTF-8", text)
		}
	}
	return nil
}

// FieldError is a validation error of one field of a job.
type FieldError struct {
	Field string
	Err   error
}

func (e *FieldError) Error() string { return e.Field + ": " + e.Err.Error() }

func (e *FieldError) Unwrap() error { return e.Err }

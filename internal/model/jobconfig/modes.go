package jobconfig

import (
	"fmt"
	"slices"
	"time"

	"github.com/shardjob/shardjob/internal/model/record"
)

// ConflictError is the Err of a [FieldError] whose field contradicts the field Other.
type ConflictError struct{ Other, Reason string }

func (e *ConflictError) Error() string {
	return "it cannot be combined with " + e.Other + ": " + e.Reason
}

// modeConflicts lists the fields of shardjob.Job that each mode excludes.
var modeConflicts = []struct {
	mode   string
	fields []string
	reason string
}{
	{"Continuous", []string{"Cron", "FixedDelay", "Start", "End", "Exclude", "Jitter", "Misfire", "MisfireGrace", "MisfireBacklog", "Overlap"}, "a continuous job has no schedule"},
	{"Continuous", []string{"Timeout", "Retry.Max", "AtMostOnce", "CrashLimit"}, "a continuous handler runs and restarts without limit"},
	{"Continuous", []string{"MaxConcurrent", "Pool", "Priority"}, "all items of a continuous job run at all times"},
	{"Continuous", []string{"BeforeFire"}, "the items of a continuous job share no fire"},
	{"Continuous", []string{"Broadcast"}, "a change of the instances would restart every handler"},
	{"FixedDelay", []string{"Cron", "Start", "End", "Exclude", "Jitter", "Misfire", "MisfireGrace", "MisfireBacklog", "Overlap"}, "the end of each run alone schedules the next"},
	{"FixedDelay", []string{"BeforeFire", "Broadcast"}, "the items of a fixed-delay job share no fire"},
	{"Broadcast", []string{"Shards", "ItemParameters", "Placement.Strategy", "Placement.Static"}, "a broadcast job has one item for each instance"},
}

// MaxPoolSize is the largest size of a pool.
const MaxPoolSize = 1_000_000

// CheckPool returns an error if a pool cannot be declared with name and size.
func CheckPool(name string, size int) error {
	if err := record.CheckName(name); err != nil {
		return fmt.Errorf("the name %q %w", record.TruncateText(name, 50), err)
	}
	if size < 1 || size > MaxPoolSize {
		return fmt.Errorf("pool %q has size %d, which is not from 1 to %d", name, size, MaxPoolSize)
	}
	return nil
}

// checkModes returns a [FieldError] for each invalid mode, and for each field that contradicts a mode.
func checkModes(s *record.Settings, setFields []string) (errs []error) {
	m, errs := s.Modes(), checkStartOn(s)
	if m == (record.Modes{}) {
		return errs
	}
	addError := func(field, format string, args ...any) {
		errs = append(errs, &FieldError{field, fmt.Errorf(format, args...)})
	}
	const maxFixedDelay = 10 * 365 * 24 * time.Hour
	if m.FixedDelay != 0 && (m.FixedDelay < time.Millisecond || m.FixedDelay > maxFixedDelay) {
		addError("FixedDelay", "%v is not from 1ms to 10 years", m.FixedDelay)
	}
	switch {
	case !slices.Contains([]string{"", record.OverlapCancel, record.OverlapAllow}, m.Overlap):
		addError("Overlap", "%q is unknown; use %q, %q or %q", m.Overlap, record.OverlapWait, record.OverlapCancel, record.OverlapAllow)
	case m.Overlap == record.OverlapAllow && (m.MaxOverlap < 1 || m.MaxOverlap > record.MaxParallel):
		addError("MaxOverlap", "%d is not from 1 to %d", m.MaxOverlap, record.MaxParallel)
	case m.Overlap != record.OverlapAllow && m.MaxOverlap != 0:
		addError("MaxOverlap", "it applies only to the overlap policy %q", record.OverlapAllow)
	}
	if m.Overlap == record.OverlapCancel && s.Misfire == record.MisfireRunAll {
		errs = append(errs, &FieldError{"Misfire", &ConflictError{"Overlap", "each missed fire would be cancelled by the next one"}})
	}
	if err := record.CheckName(m.Pool); err != nil && m.Pool != "" {
		addError("Pool", "the name %w", err)
	}
	if m.PauseAfterFailures < 0 {
		addError("PauseAfterFailures", "%d is negative", m.PauseAfterFailures)
	}

	isSet := map[string]bool{
		"Continuous": m.Continuous, "Broadcast": m.Broadcast, "FixedDelay": m.FixedDelay != 0, "Overlap": m.Overlap != "", "Pool": m.Pool != "",
		"Cron": s.Cron != "", "Start": s.Start != 0, "End": s.End != 0, "Exclude": len(s.Exclude) > 0, "Jitter": s.Jitter != 0,
		"Misfire": s.Misfire != "", "MisfireGrace": s.MisfireGrace != 0, "MisfireBacklog": s.MisfireBacklog != 0,
		"Timeout": s.Timeout != 0, "Retry.Max": s.Retry.Max != 0, "AtMostOnce": s.AtMostOnce, "CrashLimit": s.CrashLimit != 0,
		"MaxConcurrent": s.MaxConcurrent != 0, "Priority": s.Priority != 0, "ItemParameters": len(s.ItemParameters) > 0,
		"Placement.Strategy": s.Placement.Strategy != "", "Placement.Static": len(s.Placement.Static) > 0,
	}
	for _, field := range setFields {
		isSet[field] = true
	}
	for _, conflict := range modeConflicts {
		for _, field := range conflict.fields {
			if isSet[conflict.mode] && isSet[field] {
				errs = append(errs, &FieldError{field, &ConflictError{conflict.mode, conflict.reason}})
			}
		}
	}
	return errs
}

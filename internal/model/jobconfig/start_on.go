package jobconfig

import (
	"errors"
	"fmt"

	"github.com/shardjob/shardjob/internal/model/record"
)

const startOnConflictReason = "the upstream job's successes give it its fire times; for a job with its own schedule, use a dependency"

// checkStartOn returns a [FieldError] for an invalid record.AnnotationStartOn, and for each field that contradicts it.
func checkStartOn(s *record.Settings) (errs []error) {
	upstream := s.StartOn()
	if upstream == "" {
		return nil
	}
	if err := record.CheckName(upstream); err != nil {
		errs = append(errs, &FieldError{"StartOn", fmt.Errorf("the name %q %w", record.TruncateText(upstream, 50), err)})
	}
	if s.Owner() != "" {
		errs = append(errs, &FieldError{"StartOn", errors.New("a step runs when its workflow does; set it on the workflow")})
	}
	rejectField := func(field string, isSet bool) {
		if isSet {
			errs = append(errs, &FieldError{field, &ConflictError{"StartOn", startOnConflictReason}})
		}
	}
	modes := s.Modes()
	rejectField("Cron", s.Cron != "")
	rejectField("FixedDelay", modes.FixedDelay != 0)
	rejectField("Continuous", modes.Continuous)
	rejectField("Start", s.Start != 0)
	rejectField("End", s.End != 0)
	rejectField("Exclude", len(s.Exclude) > 0)
	rejectField("Jitter", s.Jitter != 0)
	return errs
}

package admin

import (
	"fmt"

	"github.com/shardjob/shardjob/internal/status"
)

// checkSelection refuses an empty, non-nil value of the option field. A nil selection means all, so
// a filter that matched nothing would otherwise select everything.
func checkSelection[T any](job, field string, selection []T) error {
	if selection != nil && len(selection) == 0 {
		return status.WrapJobError(job, fmt.Errorf("%s is empty but not nil; list at least one, or pass nil for all", field))
	}
	return nil
}

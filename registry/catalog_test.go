package registry

import (
	"maps"
	"slices"
	"testing"

	"github.com/shardjob/shardjob/internal/model/record"
)

func TestAChangedCatalogNamesOnlyItsChangedJobs(t *testing.T) {
	old := &record.Catalog{Jobs: map[string]string{"kept": "a", "replaced": "a", "other-task": "a", "removed": "a"}, Tasks: map[string]string{"kept": "t"}}
	next := &record.Catalog{Jobs: map[string]string{"kept": "a", "replaced": "b", "other-task": "a", "excluded": ""}, Tasks: map[string]string{"kept": "t", "other-task": "t"}}
	jobs := map[string]struct{}{}
	addChangedDeclarations(jobs, old, next)
	if got, want := slices.Sorted(maps.Keys(jobs)), []string{"excluded", "other-task", "removed", "replaced"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

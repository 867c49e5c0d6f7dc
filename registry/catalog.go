package registry

import (
	"fmt"

	"github.com/shardjob/shardjob/internal/model/record"
)

// maxCatalogBytes limits one catalog record. The rest of etcd's request limit, 1.5 MiB, is left for jobs that are
// unregistered but still have items on the instance.
const maxCatalogBytes = 1 << 20

// CatalogSizes tracks the encoded size of an instance's catalogs. Its zero value is empty.
type CatalogSizes [catalogCount]int

func getCatalogEntryBytes(job string, declaration record.Declaration) int {
	keyBytes := len(job) + len(`"":"",`)
	if declaration.TaskDigest == "" {
		return keyBytes + len(declaration.SpecDigest)
	}
	return 2*keyBytes + len(declaration.SpecDigest) + len(declaration.TaskDigest)
}

// Add counts a job, or returns an error if its catalog would exceed maxCatalogBytes.
func (s *CatalogSizes) Add(job string, declaration record.Declaration) error {
	size := s[getCatalogIndex(job)] + getCatalogEntryBytes(job, declaration)
	if size > maxCatalogBytes {
		return fmt.Errorf("one of the instance's %d job catalogs would have %d bytes, and the limit is %d; use shorter job names, or spread the jobs over more instances",
			catalogCount, size, maxCatalogBytes)
	}
	s[getCatalogIndex(job)] = size
	return nil
}

// Remove undoes Add.
func (s *CatalogSizes) Remove(job string, declaration record.Declaration) {
	s[getCatalogIndex(job)] -= getCatalogEntryBytes(job, declaration)
}

// DeclarationSet is an instance's declarations by catalog, so that a change rewrites only its own. Its zero value is
// empty.
type DeclarationSet struct {
	byCatalog [catalogCount]map[string]record.Declaration
	isChanged [catalogCount]bool
}

// Set adds or replaces a job's declaration, or removes it if isDeclared is false. It reports whether that is a change.
func (d *DeclarationSet) Set(job string, declaration record.Declaration, isDeclared bool) bool {
	index := getCatalogIndex(job)
	if old, wasDeclared := d.byCatalog[index][job]; wasDeclared == isDeclared && old == declaration {
		return false
	}
	if d.byCatalog[index] == nil {
		d.byCatalog[index] = map[string]record.Declaration{}
	}
	if d.byCatalog[index][job] = declaration; !isDeclared {
		delete(d.byCatalog[index], job)
	}
	d.isChanged[index] = true
	return true
}

// Len returns the number of jobs.
func (d *DeclarationSet) Len() (jobCount int) {
	for _, declarations := range d.byCatalog {
		jobCount += len(declarations)
	}
	return jobCount
}

// TakeChanged returns, by index, the catalogs that have changed since its last call, or all with includeUnchanged.
func (d *DeclarationSet) TakeChanged(includeUnchanged bool) map[int]*record.Catalog {
	catalogs := map[int]*record.Catalog{}
	for index, declarations := range d.byCatalog {
		if !d.isChanged[index] && !includeUnchanged {
			continue
		}
		catalogs[index], d.isChanged[index] = &record.Catalog{}, false
		for job, declaration := range declarations {
			catalogs[index].Add(job, declaration)
		}
	}
	return catalogs
}

// addChangedDeclarations adds to jobs the names whose declarations differ between two catalogs.
func addChangedDeclarations(jobs map[string]struct{}, old, next *record.Catalog) {
	keptCount := 0
	for job, digest := range next.Jobs {
		oldDigest, wasDeclared := old.Jobs[job]
		if wasDeclared {
			keptCount++
		}
		if !wasDeclared || oldDigest != digest || old.Tasks[job] != next.Tasks[job] {
			jobs[job] = struct{}{}
		}
	}
	if keptCount == len(old.Jobs) {
		return
	}
	for job := range old.Jobs {
		if _, isDeclared := next.Jobs[job]; !isDeclared {
			jobs[job] = struct{}{}
		}
	}
}

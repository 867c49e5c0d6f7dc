package status

import (
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/shardjob/shardjob/internal/model/fires"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry/ledger"
)

// ErrNotCached means that a History from NewCachedHistory may lack results that the query needs.
var ErrNotCached = errors.New("the results are not in the watch cache")

// History finds a job's fires by time, without reading its whole ledger.
type History struct {
	snapshot *Snapshot
	index    *ledger.PageIndex // nil for a watch cache
	// getPages is Snapshot.decodeCachedPages, memoized.
	getPages func() ([]*record.Page, error)
	// CachedFires returns the fires that are cached in full, open ones too, oldest first. It is memoized, so callers must
	// not modify the result.
	CachedFires func() []*fires.Fire
}

// NewCachedHistory returns the history of a snapshot from NewCachedSnapshot. It does no I/O, and is safe for concurrent
// use.
func NewCachedHistory(s *Snapshot) *History {
	return newHistory(s, nil)
}

func newHistory(s *Snapshot, index *ledger.PageIndex) *History {
	h := &History{snapshot: s, index: index, getPages: sync.OnceValues(s.decodeCachedPages)}
	h.CachedFires = sync.OnceValue(func() []*fires.Fire { return s.aggregateFires(h.listReadablePages()) })
	return h
}

func (h *History) listReadablePages() []*record.Page {
	pages, _ := h.getPages() // CheckCachedPages returns the error
	return pages
}

// CheckCachedPages returns an ErrUnreadable for the pages that CachedFires skips, or nil.
func (h *History) CheckCachedPages() error {
	_, err := h.getPages()
	return err
}

// AggregateNewestFires returns a suffix of CachedFires that has at least count fires, or all of them. It aggregates
// only the results of that suffix. count must be positive.
func (h *History) AggregateNewestFires(count int) []*fires.Fire {
	var times []record.Time
	for entry := range h.entries {
		times = append(times, entry.Fire)
	}
	slices.Sort(times)
	if times = slices.Compact(times); len(times) <= count {
		return h.CachedFires()
	}
	first := times[len(times)-count]
	var pages []*record.Page
	for _, page := range h.listReadablePages() {
		filtered := &record.Page{Epoch: page.Epoch, Count: page.Count}
		for _, entry := range page.Entries {
			if max(entry.Fire, entry.Through) >= first {
				filtered.Entries = append(filtered.Entries, entry)
			}
		}
		pages = append(pages, filtered)
	}
	newest := slices.DeleteFunc(h.snapshot.aggregateFires(pages), func(f *fires.Fire) bool { return f.Fire < first })
	if len(newest) < count { // some of the times are of fires that are not cached in full
		return h.CachedFires()
	}
	return newest
}

// ReadHistory reads a job's items, and updates index, which belongs to that job. The result is valid until the next
// use of index.
func (r *Reader) ReadHistory(ctx context.Context, job string, index *ledger.PageIndex) (*History, error) {
	s, err := r.ReadActiveSnapshot(ctx, job)
	if err != nil {
		return nil, err
	}
	s.execution = &ledger.Execution{} // the Cached methods then have the open runs and the buffered results
	return newHistory(s, index), WrapJobError(job, index.Update(ctx, r.reg, job, s.rev))
}

// entries yields an entry for each known result and open run.
func (h *History) entries(yield func(ledger.IndexEntry) bool) {
	for _, run := range h.snapshot.OpenRuns {
		if !yield(ledger.NewIndexEntry(h.snapshot.getRunStatus(run))) {
			return
		}
	}
	for _, page := range h.listReadablePages() {
		for _, entry := range page.Entries {
			if !yield(ledger.NewIndexEntry(entry.RunStatus)) {
				return
			}
		}
	}
	if h.index != nil {
		h.index.Entries(yield)
	}
}

// isCachedFrom reports whether the watch cache has every result of the fires at and after first.
func (h *History) isCachedFrom(first record.Time) bool {
	return first > h.snapshot.execution.GetCompleteAfter()
}

// readPages returns a snapshot whose Cached methods have at least the results that match. h must have an index.
func (h *History) readPages(ctx context.Context, match func(ledger.IndexEntry) bool) (_ *Snapshot, err error) {
	s := *h.snapshot
	s.execution, err = h.index.Read(ctx, s.reg, s.rev, match)
	return &s, WrapJobError(s.Job.Name, err)
}

package retention

import (
	"cmp"
	"context"
	"slices"

	"github.com/shardjob/shardjob/internal/model/record"
)

// lastResults indexes the pages that hold the last result of each of a job's items. The keys do not show that: one
// item may be in a long run while the others fill many pages.
type lastResults struct {
	revs       []int64 // by item, its page's revision
	indexedRev int64   // the revision up to which revs is complete
}

// lastResultSearch scans one job's pages from the newest back to those already indexed.
type lastResultSearch struct {
	*lastResults
	job     *jobInventory
	unread  []*keyMetadata // newest first
	missing int            // items with no result on the pages so far
}

func newLastResultSearch(last *lastResults, job *jobInventory) *lastResultSearch {
	s := &lastResultSearch{lastResults: last, job: job}
	for i := range job.Ledger.Keys {
		if page := &job.Ledger.Keys[i]; page.Rev > last.indexedRev {
			s.unread = append(s.unread, page)
		}
	}
	slices.SortFunc(s.unread, func(a, b *keyMetadata) int { return cmp.Compare(b.Rev, a.Rev) })
	for _, rev := range last.revs {
		if rev <= last.indexedRev {
			s.missing++
		}
	}
	return s
}

// getNextReads returns the next pages, with about fires results for each item.
func (s *lastResultSearch) getNextReads(fires int) (reads []pageRead) {
	for results := 0; s.missing > 0 && len(s.unread) > 0 && results < fires*len(s.revs); s.unread = s.unread[1:] {
		key := s.unread[0]
		results += max(int(key.Results), 1)
		reads = append(reads, pageRead{Job: s.job, Page: key, Found: func(page *record.Page) { s.indexPage(page, key.Rev) }})
	}
	return reads
}

func (s *lastResultSearch) indexPage(page *record.Page, rev int64) {
	for result := range page.Results() {
		if item := result.Item; 0 <= item && item < len(s.revs) {
			if s.revs[item] <= s.indexedRev {
				s.missing--
			}
			s.revs[item] = max(s.revs[item], rev)
		}
	}
}

// retainLastResults unmarks the pages that hold an item's last result. It usually reads one fire of each multi-item
// job that loses pages, and never reads a page twice.
func (t *trimmer) retainLastResults(ctx context.Context, inventory *keyInventory) error {
	known := map[string]*lastResults{}
	var searches []*lastResultSearch
	for _, job := range inventory.Jobs {
		items, last := t.getItemCount(job.Name), t.lastResults[job.Name]
		if items == 1 {
			continue // the newest page is always retained
		}
		if last == nil || len(last.revs) != items {
			last = &lastResults{revs: make([]int64, items)}
		}
		if known[job.Name] = last; slices.ContainsFunc(job.Ledger.Keys, isEvicted) {
			searches = append(searches, newLastResultSearch(last, job))
		}
	}
	t.lastResults = known
	for fires := 1; ; fires *= 2 {
		var reads []pageRead
		for _, s := range searches {
			reads = append(reads, s.getNextReads(fires)...)
		}
		if len(reads) == 0 {
			break
		}
		if err := readPages(ctx, t.Term.Registry(), reads); err != nil {
			t.lastResults = nil
			return err
		}
	}
	for _, s := range searches {
		s.indexedRev = inventory.Rev
		retained := slices.Compact(slices.Sorted(slices.Values(s.revs)))
		for i, page := range s.job.Ledger.Keys {
			if _, found := slices.BinarySearch(retained, page.Rev); found {
				s.job.Ledger.Keys[i].Delete = false
			}
		}
	}
	return nil
}

func isEvicted(key keyMetadata) bool { return key.Delete }

package retention

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/successes"
	"github.com/shardjob/shardjob/registry/ledger"
)

// summarize updates the success summary of each job that others depend on, before any of its pages are deleted.
// Pages that it cannot summarize now are retained.
func (t *trimmer) summarize(ctx context.Context, inventory *keyInventory) (err error) {
	upstream := map[string]bool{}
	for _, job := range t.Cache.Jobs() {
		if job.Active != nil {
			for _, name := range job.Active.Upstream() {
				upstream[t.Cache.ResolveJob(name).Name] = true
			}
		}
	}
	summaryRevs := map[string]int64{}
	for _, job := range inventory.Jobs {
		if !upstream[job.Name] && !job.HasSuccesses { // an existing summary must not get a gap
			continue
		}
		var rev int64
		if job.HasSuccesses {
			rev = t.summaryRevs[job.Name]
		}
		if slices.ContainsFunc(job.Ledger.Keys, func(page keyMetadata) bool { return page.Delete && page.Rev > rev }) {
			var failure error
			if rev, failure = t.updateSummary(ctx, job, inventory.Rev, rev); failure != nil && err == nil {
				err = fmt.Errorf("summarizing job %q for its dependents: %w", job.Name, failure)
			}
			if etcdkv.IsDecodeError(failure) {
				continue // the error is permanent, and the ledger must stay bounded
			}
		}
		summaryRevs[job.Name] = rev
		for i, page := range job.Ledger.Keys {
			job.Ledger.Keys[i].Delete = page.Delete && page.Rev <= rev
		}
	}
	t.summaryRevs = summaryRevs
	return err
}

// updateSummary advances a job's summary from summaryRev to rev, and returns the revision that it has reached. It
// reads all pages, not only the evicted ones, so it runs once for each turnover of the ledger.
func (t *trimmer) updateSummary(ctx context.Context, job *jobInventory, rev, summaryRev int64) (int64, error) {
	reg := t.Term.Registry()
	summary, err := ledger.ReadSuccesses(ctx, reg, job.Name)
	if err != nil {
		return summaryRev, err
	}
	if summaryRev = 0; summary != nil {
		summaryRev = summary.Rev
	}
	origin, _, err := reg.ReadOrigin(ctx, job.Name)
	if err != nil {
		return summaryRev, err
	}
	jobTimeline, err := successes.BuildTimeline(origin.Active)
	if err != nil {
		return summaryRev, err
	}
	index := successes.NewIndex(jobTimeline, summary)
	var reads []pageRead
	for i := range job.Ledger.Keys {
		if page := &job.Ledger.Keys[i]; page.Rev > summaryRev {
			reads = append(reads, pageRead{Job: job, Page: page, Found: index.AddPage})
		}
	}
	slices.SortStableFunc(reads, func(a, b pageRead) int { return cmp.Compare(a.Page.Rev, b.Page.Rev) })
	if err := readPages(ctx, reg, reads); err != nil {
		return summaryRev, err
	}
	next := index.Summarize(rev)
	if summary != nil {
		next.Format = summary.Format
	}
	if stored, err := ledger.StoreSuccesses(ctx, t.Term, job.Name, origin, next); !stored {
		return summaryRev, err
	}
	return rev, nil
}

package ledger

import (
	"cmp"
	"context"
	"slices"
	"strconv"
	"strings"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
	"github.com/shardjob/shardjob/registry/itemstore"
)

// ResultUpdate is a job's results since the previous update.
type ResultUpdate struct {
	// With Reset, the update replaces all earlier ones and starts from Summary, which may be nil.
	Reset   bool
	Origin  registry.Origin
	Summary *record.Successes
	Pages   []*record.Page // in write order
	// Rev is the revision up to which the ledger has been delivered.
	Rev int64
}

// Results reads one job's results. It retains its revision, so another Follow reads only newer pages. It is not safe
// for concurrent use.
type Results struct {
	reg    *registry.Registry
	job    string
	origin registry.Origin
	rev    int64
	// itemRevs has, by key, the watched revision of each item's own record. Progress batches have a separate watch,
	// which can lag.
	itemRevs map[string]int64
}

// NewResults returns a reader at the start of the job's ledger.
func NewResults(reg *registry.Registry, job string) *Results { return &Results{reg: reg, job: job} }

// Follow calls apply immediately, even without new results, and then for each change until ctx ends. It includes
// buffered results and skips unreadable records.
func (s *Results) Follow(ctx context.Context, apply func(ResultUpdate), onError func(error)) {
	ranges := []etcdkv.Range{etcdkv.Between(s.reg.ExecutionKey(s.job)+"items/", etcdkv.PrefixEnd(s.reg.LedgerKey(s.job))), itemstore.BatchRange(s.reg, s.job)}
	s.reg.WatchJob(ctx, s.job, ranges, func(ctx context.Context, origin registry.Origin, rev int64) error {
		resultUpdate, err := s.list(ctx, origin, rev)
		if err == nil {
			apply(resultUpdate)
		}
		return err
	}, func(u etcdkv.Update) {
		resultUpdate, add := ResultUpdate{Origin: s.origin}, s.appendBuffered
		if u.RangeIndex == 0 {
			s.rev, add = u.Rev, s.appendPage
		}
		ledgerChanged := false
		for _, event := range u.Events {
			resultUpdate.Pages = add(resultUpdate.Pages, event.Kv)
			ledgerChanged = ledgerChanged || strings.HasPrefix(string(event.Kv.Key), s.reg.LedgerKey(s.job))
		}
		if resultUpdate.Rev = s.rev; ledgerChanged || len(resultUpdate.Pages) > 0 {
			apply(resultUpdate)
		}
	}, onError)
}

func (s *Results) list(ctx context.Context, origin registry.Origin, rev int64) (ResultUpdate, error) {
	resultUpdate := ResultUpdate{Origin: origin, Rev: rev, Reset: s.rev == 0 || rev < s.rev || origin.Rev != s.origin.Rev}
	_, err := s.reg.KV.Scan(ctx, etcdkv.Key(SuccessesKey(s.reg, s.job)), rev, func(kv *mvccpb.KeyValue) {
		resultUpdate.Summary, _ = etcdkv.Decode[record.Successes](kv) // the leader reports one that is unreadable
	})
	if err != nil {
		return resultUpdate, err
	}
	resultUpdate.Reset = resultUpdate.Reset || resultUpdate.Summary != nil && resultUpdate.Summary.Rev > s.rev
	after := s.rev
	if resultUpdate.Reset {
		if after = 0; resultUpdate.Summary != nil {
			after = resultUpdate.Summary.Rev
		}
	}
	kvs, err := s.reg.KV.Collect(ctx, etcdkv.Prefix(s.reg.LedgerKey(s.job)), rev, clientv3.WithMinModRev(after+1))
	if err != nil {
		return resultUpdate, err
	}
	buffered, err := s.listBuffered(ctx, origin, rev)
	if err != nil {
		return resultUpdate, err
	}
	slices.SortStableFunc(kvs, func(a, b *mvccpb.KeyValue) int { return cmp.Compare(a.ModRevision, b.ModRevision) })
	s.origin, s.rev, s.itemRevs = origin, rev, map[string]int64{}
	for _, kv := range kvs {
		resultUpdate.Pages = s.appendPage(resultUpdate.Pages, kv)
	}
	resultUpdate.Pages = append(resultUpdate.Pages, buffered...)
	return resultUpdate, nil
}

// listBuffered returns the buffered results at rev. Only scheduled runs are buffered, so a job that has any is its
// own origin.
func (s *Results) listBuffered(ctx context.Context, origin registry.Origin, rev int64) (pages []*record.Page, err error) {
	if origin.Active == nil || origin.Job != s.job {
		return nil, nil
	}
	count := origin.Active.Counts[0]
	items, _, err := itemstore.ReadAt(ctx, s.reg, rev, itemstore.Query{Job: s.job, Count: count})
	if err != nil {
		return nil, err
	}
	return listBufferedPages(count, items[0]), nil
}

// appendPage processes a key under the job's execution/, and appends it to pages if it is a page.
func (s *Results) appendPage(pages []*record.Page, kv *mvccpb.KeyValue) []*record.Page {
	switch key := string(kv.Key); {
	case strings.HasPrefix(key, s.reg.ExecutionKey(s.job)+"items/") && !strings.Contains(key[len(s.reg.ExecutionKey(s.job)):], itemstore.ProgressDir):
		s.itemRevs[key] = kv.ModRevision
	case strings.HasPrefix(key, s.reg.LedgerKey(s.job)):
		if page, err := etcdkv.Decode[record.Page](kv); err == nil && page.Moved == nil { // the summary covers a moved one
			return append(pages, page)
		}
	}
	return pages
}

// appendBuffered appends the job's buffered results in a progress batch.
func (s *Results) appendBuffered(pages []*record.Page, kv *mvccpb.KeyValue) []*record.Page {
	if s.origin.Active == nil {
		return pages
	}
	count := s.origin.Active.Counts[0]
	for _, row := range itemstore.DecodeJobRows(kv, s.job) {
		if row.Epoch == count.Epoch && len(row.Buffered) > 0 && s.itemRevs[s.reg.ItemsKey(s.job, row.Epoch)+strconv.Itoa(row.Item)] < row.Rev {
			pages = append(pages, newBufferedPage("", count, row.Item, row.Buffered))
		}
	}
	return pages
}

package ledger

import (
	"context"
	"fmt"
	"math"
	"path"
	"slices"
	"strings"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
)

// PageIndex maps the fires of one job to the pages that have their results. Pages are ordered by write time, and a
// rerun or a backfill can be in any later page, so without it a query for an old fire reads every page since.
//
// The zero value is empty. It is not safe for concurrent use.
type PageIndex struct {
	pages []indexedPage // by key
}

type indexedPage struct {
	key     string
	entries []IndexEntry // nil for an unreadable page
}

// IndexEntry is the fields of a ledger entry by which a PageIndex selects pages.
type IndexEntry struct {
	Fire, Through record.Time
	Request, Of   string
	IsRerun       bool
	State         record.State
}

// NewIndexEntry returns the index entry of status.
func NewIndexEntry(status record.RunStatus) IndexEntry {
	return IndexEntry{status.Fire, status.Through, status.Request, status.Of, status.Kind == record.KindRerun, status.State}
}

// Overlaps reports whether the entry has a fire from first through last.
func (e IndexEntry) Overlaps(first, last record.Time) bool {
	return e.Fire <= last && first <= max(e.Fire, e.Through)
}

// Update makes the index match the job's ledger at rev. It reads only the pages that it lacks.
func (x *PageIndex) Update(ctx context.Context, reg *registry.Registry, job string, rev int64) error {
	all := etcdkv.Prefix(reg.LedgerKey(job))
	oldest, err := reg.KV.Get(ctx, all.From, clientv3.WithRange(all.To), clientv3.WithRev(rev), clientv3.WithLimit(1), clientv3.WithKeysOnly())
	if err != nil || oldest.Count == 0 {
		if err == nil {
			x.pages = nil
		}
		return err
	}
	if x.pages = slices.Delete(x.pages, 0, x.findPage(string(oldest.Kvs[0].Key))); len(x.pages) == 0 {
		return x.readAllPages(ctx, reg, all, rev)
	}
	// The holders' clocks differ, so a new page can sort before the newest one.
	newest, _ := record.ParsePageName(path.Base(x.pages[len(x.pages)-1].key))
	tail := etcdkv.Between(all.From+fmt.Sprintf("%013d", max(newest.Written.Add(-record.MaxSkew), 0)), all.To)
	if err := x.syncSuffix(ctx, reg, tail, rev); err != nil || int64(len(x.pages)) == oldest.Count {
		return err
	}
	return x.syncSuffix(ctx, reg, all, rev) // retention has spared an older page, or a page was written late
}

// findPage returns the index of the first page whose key is not less than key.
func (x *PageIndex) findPage(key string) int {
	index, _ := slices.BinarySearchFunc(x.pages, key, func(page indexedPage, key string) int { return strings.Compare(page.key, key) })
	return index
}

func (x *PageIndex) readAllPages(ctx context.Context, reg *registry.Registry, keys etcdkv.Range, rev int64) error {
	var pages []indexedPage
	_, err := reg.KV.Scan(ctx, keys, rev, func(kv *mvccpb.KeyValue) { pages = append(pages, newIndexedPage(kv)) })
	if err == nil {
		x.pages = pages
	}
	return err
}

// syncSuffix updates the pages in keys, which extends to the end of the ledger.
func (x *PageIndex) syncSuffix(ctx context.Context, reg *registry.Registry, keys etcdkv.Range, rev int64) error {
	listed, err := reg.KV.Collect(ctx, keys, rev, clientv3.WithKeysOnly())
	if err != nil {
		return err
	}
	pages := make([]indexedPage, len(listed))
	for i, kv := range listed {
		pages[i].key = string(kv.Key)
		if index := x.findPage(pages[i].key); index < len(x.pages) && x.pages[index].key == pages[i].key {
			pages[i] = x.pages[index]
		}
	}
	suffix := PageIndex{pages}
	missing, err := suffix.readPages(ctx, reg, rev, func(page indexedPage) bool { return page.entries == nil })
	if err != nil {
		return err
	}
	for _, kv := range missing {
		pages[suffix.findPage(string(kv.Key))] = newIndexedPage(kv)
	}
	x.pages = append(x.pages[:x.findPage(keys.From)], pages...)
	return nil
}

func newIndexedPage(kv *mvccpb.KeyValue) indexedPage {
	indexed := indexedPage{key: string(kv.Key)}
	if page, err := etcdkv.Decode[record.Page](kv); err == nil {
		entries := make([]IndexEntry, len(page.Entries))
		for i, entry := range page.Entries {
			entries[i] = NewIndexEntry(entry.RunStatus)
		}
		indexed.entries = slices.Clone(slices.Compact(entries)) // entries that differ only in their message are equal here
	}
	return indexed
}

// readPages returns the pages that match, oldest first. Adjacent pages share a range.
func (x *PageIndex) readPages(ctx context.Context, reg *registry.Registry, rev int64, match func(indexedPage) bool) ([]*mvccpb.KeyValue, error) {
	var ranges []etcdkv.Range
	isAdjacent := false
	for _, page := range x.pages {
		isMatch := match(page)
		if isMatch && isAdjacent {
			ranges[len(ranges)-1].To = page.key + "\x00"
		} else if isMatch {
			ranges = append(ranges, etcdkv.Between(page.key, page.key+"\x00"))
		}
		isAdjacent = isMatch
	}
	if len(ranges) == 0 {
		return nil, nil
	}
	kvs, _, err := reg.KV.ReadAt(ctx, rev, ranges...)
	return slices.Concat(kvs...), err
}

// Entries yields the entries of all pages.
func (x *PageIndex) Entries(yield func(IndexEntry) bool) {
	for _, page := range x.pages {
		for _, entry := range page.entries {
			if !yield(entry) {
				return
			}
		}
	}
}

// Read returns, for Query.Cached, the pages that have an entry that matches, and the unreadable ones. rev is that of
// the last Update.
func (x *PageIndex) Read(ctx context.Context, reg *registry.Registry, rev int64, match func(IndexEntry) bool) (*Execution, error) {
	pages, err := x.readPages(ctx, reg, rev, func(page indexedPage) bool { return page.entries == nil || slices.ContainsFunc(page.entries, match) })
	return &Execution{pages: pages}, err
}

// GetCompleteAfter returns the time after which e has every result of each fire, since no page is written before its
// fire. The exception is a trigger with a future fire time.
func (e *Execution) GetCompleteAfter() record.Time {
	switch {
	case !e.Truncated:
		return math.MinInt64
	case len(e.pages) == 0:
		return math.MaxInt64
	}
	oldest, _ := record.ParsePageName(path.Base(string(e.pages[0].Key)))
	return oldest.Written
}

// Package ledger reads the results of runs: by query, from a watch cache, and as the feed of a follower. Holders buffer
// some results outside the ledger's pages, and no reader above this package needs to know how.
//
// It is not for services to import, and its API can change with any release.
package ledger

import (
	"cmp"
	"context"
	"fmt"
	"iter"
	"math"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
	"github.com/shardjob/shardjob/registry/itemstore"
)

// Page is results of one job, or a marker for results that are missing.
type Page struct {
	// Page is nil if Gap or Unreadable is set. Gap, which only a Feed sets, means that the pages up to Rev were trimmed.
	*record.Page
	Gap        *record.Trimmed
	Unreadable error

	// Only a Feed sets Job, Name and Rev. Name is unique within the job.
	Job, Name string
	Rev       int64

	// Only Pages sets Written and Unordered. Written is the maximum time for a page without a write time.
	Written record.Time
	// Unordered is set if later pages can have newer results, so that a limit must not count this page's.
	Unordered bool
}

// Query selects the results of one job.
type Query struct {
	Job string
	// Items is the items of Count at Rev, from itemstore.Read. Without them, their newest results can be missing.
	Count record.ShardEpoch
	Items map[int]*itemstore.Item
	Rev   int64
	// Cached, if set, is read in place of etcd. Items must then be from DecodeItems.
	Cached *Execution
	// Since allows the omission of pages that were written before it.
	Since record.Time
}

// Pages yields each result of query once: first the unordered pages, and then the others, newest first. An error
// is the last value.
func Pages(ctx context.Context, reg *registry.Registry, query Query) iter.Seq2[Page, error] {
	return func(yield func(Page, error) bool) {
		for _, page := range listBufferedPages(query.Count, query.Items) {
			if !yield(Page{Page: page, Written: math.MaxInt64, Unordered: true}, nil) {
				return
			}
		}
		prefix := reg.LedgerKey(query.Job)
		visit := func(kvs []*mvccpb.KeyValue) bool {
			for _, kv := range slices.Backward(kvs) {
				page := Page{Written: math.MaxInt64}
				if metadata, isValid := record.ParsePageName(string(kv.Key[len(prefix):])); isValid {
					page.Written = metadata.Written
				}
				if page.Page, page.Unreadable = etcdkv.Decode[record.Page](kv); !yield(page, nil) {
					return false
				}
			}
			return true
		}
		if query.Cached != nil {
			visit(query.Cached.pages)
		} else if err := scanBackward(ctx, reg, prefix, query, visit); err != nil {
			yield(Page{}, err)
		}
	}
}

// scanBackward passes sorted slices of the keys under prefix to visit, the last slice first, until visit returns false.
// It lists the keys in chunks, because etcd sorts in descending order only by loading the whole range. The clock
// affects only the chunk sizes, never the result.
func scanBackward(ctx context.Context, reg *registry.Registry, prefix string, query Query, visit func([]*mvccpb.KeyValue) bool) error {
	const chunkSize = 256
	keyAt := func(t record.Time) string { return prefix + fmt.Sprintf("%013d", max(t, query.Since, 0)) }
	rest := etcdkv.Between(keyAt(query.Since), etcdkv.PrefixEnd(prefix))
	oldest, err := reg.KV.Get(ctx, rest.From, clientv3.WithRange(rest.To), clientv3.WithRev(query.Rev), clientv3.WithLimit(chunkSize), clientv3.WithKeysOnly())
	if err != nil {
		return err
	}
	rev := cmp.Or(query.Rev, oldest.Header.Revision)
	if oldest.More {
		rest.From = string(oldest.Kvs[len(oldest.Kvs)-1].Key) + "\x00"
		first, _ := record.ParsePageName(string(oldest.Kvs[0].Key[len(prefix):]))
		now := record.At(time.Now())
		for back := max((now-first.Written)/record.Time(oldest.Count)*chunkSize, 1000); rest.From < rest.To; back *= 4 {
			chunk := etcdkv.Between(min(max(keyAt(now-back), rest.From), rest.To), rest.To)
			rest.To = chunk.From
			keys, err := reg.KV.Collect(ctx, chunk, rev, clientv3.WithKeysOnly())
			if err != nil {
				return err
			}
			if proceed, err := loadBackward(ctx, reg, keys, rev, visit); !proceed {
				return err
			}
		}
	}
	_, err = loadBackward(ctx, reg, oldest.Kvs, rev, visit)
	return err
}

// loadBackward passes the values of consecutive keys to visit, in growing slices from the end.
func loadBackward(ctx context.Context, reg *registry.Registry, keys []*mvccpb.KeyValue, rev int64, visit func([]*mvccpb.KeyValue) bool) (proceed bool, err error) {
	for size := 32; len(keys) > 0; size = min(4*size, 2048) {
		start := max(0, len(keys)-size)
		kvs, err := reg.KV.Collect(ctx, etcdkv.Between(string(keys[start].Key), string(keys[len(keys)-1].Key)+"\x00"), rev)
		if err != nil || !visit(kvs) {
			return false, err
		}
		keys = keys[:start]
	}
	return true, nil
}

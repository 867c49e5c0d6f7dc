package itemstore

import (
	"context"
	"maps"
	"slices"
	"strconv"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
)

// A result is orphaned if it is buffered in a progress batch and its holder's lease has expired. The item's next
// holder moves it to the ledger. If there is none, followers and Purge do.

// FlushOrphanedResults moves the orphaned results of job, or of all jobs if that is empty, to the ledger.
func FlushOrphanedResults(ctx context.Context, reg *registry.Registry, job string, now record.Time) error {
	queries, err := findOrphanedResults(ctx, reg, job)
	if err != nil || len(queries) == 0 {
		return err
	}
	answers, _, err := Read(ctx, reg, queries...)
	if err != nil {
		return err
	}
	var writes []*etcdkv.Write
	for i, query := range queries {
		for number, it := range answers[i] {
			if len(it.Buffered) > 0 && !it.Alive && it.Unreadable == nil {
				writes = append(writes, buildOrphanFlush(reg, query, number, it, now))
			}
		}
	}
	// A guard fails only if another writer has rewritten the item, which also moves its results.
	_, _, err = reg.KV.Apply(ctx, nil, writes...)
	return err
}

// buildOrphanFlush writes an item's buffered results as a page, and its state as its own record. That record
// supersedes the progress batch, and fails the guard of a takeover that has read the same results.
func buildOrphanFlush(reg *registry.Registry, query Query, number int, it *Item, now record.Time) *etcdkv.Write {
	page := record.Encode(&record.Page{
		Instance: it.Holder, Epoch: query.Count.Epoch, Count: query.Count.Shards,
		Buffered: []record.BufferedResults{{Item: number, Results: it.Buffered}},
	})
	u, itemKey := &etcdkv.Write{}, reg.ItemsKey(query.Job, query.Count.Epoch)+strconv.Itoa(number)
	u.Guard(etcdkv.ModifiedAt(itemKey, it.Rev))
	u.Put(itemKey, record.Encode(&it.Item))
	u.Put(reg.LedgerKey(query.Job)+record.FormatPageName(now.Time(), it.Lease, int64(number), len(it.Buffered), len(page)), page)
	return u
}

// findOrphanedResults returns the items with buffered results in a progress batch of an expired lease. Later writes
// may have superseded those batches.
func findOrphanedResults(ctx context.Context, reg *registry.Registry, job string) ([]Query, error) {
	isLive := map[int64]bool{}
	if _, err := reg.KV.Scan(ctx, etcdkv.Prefix(reg.LiveKey("")), 0, func(kv *mvccpb.KeyValue) { isLive[kv.Lease] = true }); err != nil {
		return nil, err
	}
	prefix := reg.Prefixes.ProgressBatches
	if job != "" {
		prefix = bucketKey(reg, getJobBucket(job))
	}
	kvs, err := readExpiredBatches(ctx, reg, prefix, isLive)
	if err != nil {
		return nil, err
	}
	itemsByJob := map[string][]int{}
	for name, rows := range DecodeBatches(kvs...).Rows {
		for _, row := range rows {
			if len(row.Buffered) > 0 && (job == "" || job == name) {
				itemsByJob[name] = append(itemsByJob[name], row.Item)
			}
		}
	}
	actives, err := reg.ReadActives(ctx, slices.Collect(maps.Keys(itemsByJob)))
	var queries []Query
	for name, active := range actives {
		if active.CheckCounts() == nil {
			queries = append(queries, Query{Job: name, Count: active.Counts[0], Items: slices.Compact(slices.Sorted(slices.Values(itemsByJob[name])))})
		}
	}
	return queries, err
}

// Package itemstore reads the state of items, and writes it in batched, idempotent transactions.
//
// It is not for services to import, and its API can change with any release.
package itemstore

import (
	"context"
	"errors"
	"slices"
	"strconv"
	"strings"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
)

// ProgressDir follows Registry.ItemsKey in the keys of progress records.
const ProgressDir = "progress/"

// Item is an item's own record merged with its holder's progress records.
type Item struct {
	record.Item
	// Rev is the revision of its own record, or zero if it has none.
	Rev int64
	// Buffered is the results in its row of a progress batch, which are not in the ledger yet. Read them through
	// package ledger.
	Buffered record.CompactResults
	// Alive is set if it has a holder, and that holder's lease is live.
	Alive bool
	// Parts and Checkpoint are set only for a Query with Full.
	Parts      map[string]record.Part
	Checkpoint *record.Checkpoint
	// Unreadable is set if any of its records cannot be decoded. Such an item must not be acquired.
	Unreadable error

	sharedRev int64 // of the progress record or progress batch that overrides its own record
}

// Query selects items of one count of a job.
type Query struct {
	Job   string
	Count record.ShardEpoch
	Items []int // nil: all
	Full  bool  // also read checkpoints and parts
}

// getQueryRanges returns the key ranges of the query's item records and, with Full, of its parts and checkpoints.
func getQueryRanges(reg *registry.Registry, q Query) []etcdkv.Range {
	items, checkpoints := reg.ItemsKey(q.Job, q.Count.Epoch), reg.CheckpointsKey(q.Job, q.Count.Epoch)
	whole := q.Items == nil || 4*len(q.Items) >= q.Count.Shards
	each := func(prefix string) (ranges []etcdkv.Range) {
		if whole {
			return []etcdkv.Range{etcdkv.Prefix(prefix)}
		}
		for _, item := range q.Items {
			ranges = append(ranges, etcdkv.Key(prefix+strconv.Itoa(item)))
		}
		return ranges
	}
	ranges := each(items)
	if !whole {
		ranges = append(ranges, etcdkv.Prefix(items+ProgressDir))
	}
	if q.Full {
		ranges = append(append(ranges, etcdkv.Prefix(reg.PartsKey(q.Job))), each(checkpoints)...)
	}
	return ranges
}

// Read returns for each query a map with every selected item, all at one revision.
func Read(ctx context.Context, reg *registry.Registry, queries ...Query) (answers []map[int]*Item, rev int64, err error) {
	return ReadAt(ctx, reg, 0, queries...)
}

// ReadAt is Read at the revision at, unless that is zero.
func ReadAt(ctx context.Context, reg *registry.Registry, at int64, queries ...Query) (answers []map[int]*Item, rev int64, err error) {
	ranges := []etcdkv.Range{etcdkv.Prefix(reg.LiveKey(""))}
	ends := make([]int, len(queries))
	for i, q := range queries {
		ranges = append(ranges, getQueryRanges(reg, q)...)
		ends[i] = len(ranges)
	}
	own := len(ranges)
	var isBucketRead [bucketCount]bool
	for _, q := range queries {
		if bucket := getJobBucket(q.Job); !isBucketRead[bucket] {
			isBucketRead[bucket], ranges = true, append(ranges, etcdkv.Prefix(bucketKey(reg, bucket)))
		}
	}
	kvs, rev, err := reg.KV.ReadAt(ctx, at, ranges...)
	if err != nil {
		return nil, 0, err
	}
	batches := DecodeBatches(slices.Concat(kvs[own:]...)...)
	live := map[int64]bool{}
	for _, kv := range kvs[0] {
		live[kv.Lease] = true
	}
	start := 1
	for i, q := range queries {
		items := Merge(reg, q, kvs[start:ends[i]], batches)
		for _, it := range items {
			it.Alive = it.Holder != "" && live[it.Lease]
		}
		answers, start = append(answers, items), ends[i]
	}
	return answers, rev, nil
}

// Merge returns the items of q from their keys and from batches. It does not set Item.Alive.
func Merge(reg *registry.Registry, q Query, lists [][]*mvccpb.KeyValue, batches Batches) map[int]*Item {
	items := make(map[int]*Item, len(q.Items))
	for _, item := range q.Items {
		items[item] = &Item{}
	}
	for item := 0; q.Items == nil && item < q.Count.Shards; item++ {
		items[item] = &Item{}
	}
	own, checkpoints, parts := reg.ItemsKey(q.Job, q.Count.Epoch), reg.CheckpointsKey(q.Job, q.Count.Epoch), reg.PartsKey(q.Job)
	for _, list := range lists { // progress records follow the items' own records in every list layout
		for _, kv := range list {
			key := string(kv.Key)
			if strings.HasPrefix(key, own+ProgressDir) {
				applyProgress(items, key[len(own+ProgressDir):], kv)
				continue
			}
			cut := strings.LastIndexByte(key, '/') + 1
			n, err := strconv.Atoi(key[cut:])
			it := items[n]
			switch dir := key[:cut]; {
			case err != nil || it == nil:
				continue
			case dir == own:
				err = it.setRecord(kv)
			case dir == checkpoints:
				it.Checkpoint, err = etcdkv.Decode[record.Checkpoint](kv)
			case strings.HasPrefix(dir, parts):
				err = it.setPart(strings.TrimSuffix(dir[len(parts):], "/"), kv)
			}
			it.Unreadable = errors.Join(it.Unreadable, err)
		}
	}
	mergeRows(reg, items, q.Job, q.Count.Epoch, batches)
	return items
}

// isOverriddenBy reports whether a shared record that lease wrote at rev takes precedence over the item's state.
func (it *Item) isOverriddenBy(lease, rev int64) bool {
	return it.Lease == lease && max(it.Rev, it.sharedRev) < rev
}

// override copies pos from a shared record if that takes precedence, and reports whether it did.
func (it *Item) override(pos *record.Position, lease, rev int64) bool {
	if !it.isOverriddenBy(lease, rev) {
		return false
	}
	it.Cursor, it.LastSuccess, it.Open, it.sharedRev = pos.Cursor, pos.LastSuccess, nil, rev
	if pos.Claim != 0 {
		it.Open = []record.Run{{Fire: pos.Claim, Claimed: true}}
	}
	return true
}

func (it *Item) setRecord(kv *mvccpb.KeyValue) error {
	it.Rev = kv.ModRevision
	rec, err := etcdkv.Decode[record.Item](kv)
	if err == nil {
		if it.Item = *rec; it.Token == 0 {
			it.Token = kv.ModRevision
		}
	}
	return err
}

func (it *Item) setPart(id string, kv *mvccpb.KeyValue) error {
	part, err := etcdkv.Decode[record.Part](kv)
	if err == nil {
		if it.Parts == nil {
			it.Parts = map[string]record.Part{}
		}
		it.Parts[id] = *part
	}
	return err
}

func applyProgress(items map[int]*Item, name string, kv *mvccpb.KeyValue) {
	progress, err := etcdkv.Decode[record.Progress](kv)
	if err != nil {
		for n, it := range items {
			if name == formatSharedName(it.Lease, n/blockSize) {
				it.Unreadable = err
			}
		}
		return
	}
	for _, group := range progress.Groups {
		for _, n := range group.Items {
			if it := items[n]; it != nil {
				it.override(&group.Position, progress.Lease, kv.ModRevision)
			}
		}
	}
}

package itemstore

import (
	"bytes"
	"context"
	"fmt"
	"hash/crc32"
	"strconv"
	"strings"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
)

// bucketCount is the number of key prefixes for progress batches. Job names are hashed to buckets, so a reader of
// one job reads one bucket.
const bucketCount = 64

func getJobBucket(job string) int { return int(crc32.ChecksumIEEE([]byte(job)) % bucketCount) }

func bucketKey(reg *registry.Registry, bucket int) string {
	return fmt.Sprintf("%s%02d/", reg.Prefixes.ProgressBatches, bucket)
}

// BatchRange returns the keys of the progress batches that can have rows of job.
func BatchRange(reg *registry.Registry, job string) etcdkv.Range {
	return etcdkv.Prefix(bucketKey(reg, getJobBucket(job)))
}

// formatSharedName returns the last key segment of a progress batch or a progress record.
func formatSharedName(lease int64, number int) string {
	return strconv.FormatInt(lease, 16) + "-" + strconv.Itoa(number)
}

// ParseLease returns the lease in a key that ends in a result of formatSharedName.
func ParseLease(key string) (lease int64, ok bool) {
	text, _, _ := strings.Cut(key[strings.LastIndexByte(key, '/')+1:], "-")
	lease, err := strconv.ParseInt(text, 16, 64)
	return lease, err == nil
}

// Row is one item's entry in a progress batch.
type Row struct {
	*record.ProgressRow
	position *record.Position
	lease    int64
	// Rev is the revision of the batch.
	Rev int64
}

// Batches is the decoded content of progress batches.
type Batches struct {
	Rows    map[string][]Row // by job
	Corrupt []CorruptBatch
}

// CorruptBatch is a progress batch that cannot be decoded.
type CorruptBatch struct {
	kv  *mvccpb.KeyValue
	err error
}

// DecodeBatches decodes the progress batches in kvs.
func DecodeBatches(kvs ...*mvccpb.KeyValue) Batches {
	s := Batches{Rows: map[string][]Row{}}
	for _, kv := range kvs {
		stored, err := etcdkv.Decode[record.ProgressBatch](kv)
		if err != nil {
			s.Corrupt = append(s.Corrupt, CorruptBatch{kv, err})
			continue
		}
		for i := range stored.Groups {
			group := &stored.Groups[i]
			for j := range group.Rows {
				r := &group.Rows[j]
				s.Rows[r.Job] = append(s.Rows[r.Job], Row{r, &group.Position, stored.Lease, kv.ModRevision})
			}
		}
	}
	return s
}

// DecodeJobRows returns the rows of job in a progress batch. It does not decode a batch without the job's name.
func DecodeJobRows(kv *mvccpb.KeyValue, job string) []Row {
	if !bytes.Contains(kv.Value, []byte(`"`+job+`"`)) {
		return nil
	}
	return DecodeBatches(kv).Rows[job]
}

// mergeRows applies to each of a count's items the newest row that overrides its own record.
func mergeRows(reg *registry.Registry, items map[int]*Item, job string, epoch int64, s Batches) {
	for _, row := range s.Rows[job] {
		if it := items[row.Item]; it != nil && row.Epoch == epoch && it.override(row.position, row.lease, row.Rev) {
			it.Buffered = row.Buffered
		}
	}
	for _, corrupt := range s.Corrupt {
		key := string(corrupt.kv.Key)
		if lease, ok := ParseLease(key); ok && strings.HasPrefix(key, bucketKey(reg, getJobBucket(job))) {
			for _, it := range items {
				if it.isOverriddenBy(lease, corrupt.kv.ModRevision) {
					it.Unreadable = corrupt.err
				}
			}
		}
	}
}

// readExpiredBatches returns the progress batches under prefix whose lease is not in isLive.
func readExpiredBatches(ctx context.Context, reg *registry.Registry, prefix string, isLive map[int64]bool) (kvs []*mvccpb.KeyValue, err error) {
	var dead []etcdkv.Fetch
	_, err = reg.KV.Scan(ctx, etcdkv.Prefix(prefix), 0, func(kv *mvccpb.KeyValue) {
		if lease, ok := ParseLease(string(kv.Key)); ok && !isLive[lease] {
			dead = append(dead, etcdkv.Fetch{Key: string(kv.Key), Found: func(kv *mvccpb.KeyValue) { kvs = append(kvs, kv) }})
		}
	}, clientv3.WithKeysOnly())
	if err == nil {
		err = reg.KV.Fetch(ctx, dead)
	}
	return kvs, err
}

// PlanStaleBatchDeletes deletes the progress batches of expired leases that override no item. That condition is
// permanent, since an item's record only gets newer, so a live lease that is missing from live is harmless.
func PlanStaleBatchDeletes(ctx context.Context, reg *registry.Registry, live map[int64]bool) (writes []*etcdkv.Write, err error) {
	kvs, err := readExpiredBatches(ctx, reg, reg.Prefixes.ProgressBatches, live)
	if err != nil {
		return nil, err
	}
	needed := make([]bool, len(kvs))
	var items []etcdkv.Fetch
	for i, kv := range kvs {
		s := DecodeBatches(kv)
		needed[i] = len(s.Corrupt) > 0
		for job, rows := range s.Rows {
			for _, row := range rows {
				items = append(items, etcdkv.Fetch{Key: reg.ItemsKey(job, row.Epoch) + strconv.Itoa(row.Item), Found: func(own *mvccpb.KeyValue) {
					var it Item
					needed[i] = needed[i] || it.setRecord(own) != nil || it.isOverriddenBy(row.lease, row.Rev)
				}})
			}
		}
	}
	if err := reg.KV.Fetch(ctx, items); err != nil {
		return nil, err
	}
	for i, kv := range kvs {
		if !needed[i] {
			writes = append(writes, etcdkv.DeleteUnchanged(string(kv.Key), kv.ModRevision))
		}
	}
	return writes, nil
}

// DumpBatches passes the progress batches that may have a row of job at rev to visit.
func DumpBatches(ctx context.Context, reg *registry.Registry, job string, rev int64, visit func(key, value string)) error {
	_, err := reg.KV.Scan(ctx, BatchRange(reg, job), rev, func(kv *mvccpb.KeyValue) {
		if batches := DecodeBatches(kv); len(batches.Rows[job])+len(batches.Corrupt) > 0 {
			visit(string(kv.Key), string(kv.Value))
		}
	})
	return err
}

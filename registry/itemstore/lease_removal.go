package itemstore

import (
	"context"
	"strconv"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
)

// PlanLeaseRemoval returns the writes that make each item of query independent of its lease, of shared records and of
// its own revision, so that its record can move to another key. No instance may have the job.
//
// An item keeps its Holder, from which the next one learns of a crash. Without the lease, a holder that has lost it can
// store no late result.
func PlanLeaseRemoval(ctx context.Context, reg *registry.Registry, query Query, restoration *record.Restoration, now record.Time) (writes []*etcdkv.Write, err error) {
	items, _, err := Read(ctx, reg, query)
	if err != nil {
		return nil, err
	}
	for index, it := range items[0] {
		isRestored := it.Rev <= restoration.Rev
		if it.Rev == 0 || it.Unreadable != nil || it.Lease == 0 && !isRestored {
			continue
		}
		for i := range it.Open {
			if run := &it.Open[i]; isRestored && restoration.MayRepeat(run, nil) {
				run.Recovered, run.CutOff = true, true
			}
		}
		if it.Lease = 0; len(it.Buffered) > 0 {
			writes = append(writes, buildOrphanFlush(reg, query, index, it, now))
			continue
		}
		write, key := &etcdkv.Write{}, reg.ItemsKey(query.Job, query.Count.Epoch)+strconv.Itoa(index)
		write.Guard(etcdkv.ModifiedAt(key, it.Rev))
		write.Put(key, record.Encode(&it.Item))
		writes = append(writes, write)
	}
	return writes, nil
}

package reshard

import (
	"context"
	"fmt"
	"slices"
	"strconv"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
)

// storeNextEpoch replaces a job's active with next, which is from jobconfig.AdvanceCount, and deletes the ended
// count's items. It does nothing if the job has changed or has a request newer than requestsRev.
func storeNextEpoch(ctx context.Context, term *registry.Term, job *registry.Job, next *record.Active, requestsRev int64) error {
	reg := term.Registry()
	ended := job.Active.Counts[0]
	write, requests := &etcdkv.Write{}, reg.RequestKey(job.Name, "")
	write.Guard(reg.ConfigUnchanged(job)...)
	write.Guard(etcdkv.UnchangedSince(requests, etcdkv.PrefixEnd(requests), requestsRev))
	write.Put(reg.ConfigKey(job.Name, record.KeyActive), record.Encode(next))
	write.Delete(reg.ItemsKey(job.Name, ended.Epoch), clientv3.WithPrefix())
	for _, count := range append(job.Active.RetainedCounts(), ended) {
		if !next.RetainsEpoch(count.Epoch) {
			write.Delete(reg.CheckpointsKey(job.Name, count.Epoch), clientv3.WithPrefix())
		}
	}
	_, _, err := term.Apply(ctx, write)
	return err
}

// copyMemberCheckpoints gives each instance of a broadcast job's next count the checkpoint that it has in the running
// one, which must have no open run. Nothing reads the copies before storeNextEpoch, so they need not be atomic with
// it. It returns false if the job has changed.
func copyMemberCheckpoints(ctx context.Context, term *registry.Term, job *registry.Job) (bool, error) {
	reg, ended, next := term.Registry(), job.Active.Counts[0], job.Active.Counts[1]
	oldMembers, newMembers := job.Active.GetMembers(ended.Epoch), job.Active.GetMembers(next.Epoch)
	if oldMembers == nil || newMembers == nil {
		return true, nil
	}
	stored, _, err := reg.KV.ReadAt(ctx, 0, etcdkv.Prefix(reg.CheckpointsKey(job.Name, ended.Epoch)), etcdkv.Prefix(reg.CheckpointsKey(job.Name, next.Epoch)))
	if err != nil {
		return false, err
	}
	values := map[string]string{}
	for _, kv := range slices.Concat(stored...) {
		values[string(kv.Key)] = string(kv.Value)
	}
	var writes []*etcdkv.Write
	for item, id := range newMembers {
		key, value := reg.CheckpointsKey(job.Name, next.Epoch)+strconv.Itoa(item), ""
		if oldItem, isOldMember := slices.BinarySearch(oldMembers, id); isOldMember {
			value = values[reg.CheckpointsKey(job.Name, ended.Epoch)+strconv.Itoa(oldItem)]
		}
		if value == values[key] {
			continue
		}
		write := &etcdkv.Write{}
		write.Guard(reg.ConfigUnchanged(job)...)
		if value == "" { // it was copied before the change was postponed, and has since been cleared
			write.Delete(key)
		} else {
			write.Put(key, value)
		}
		writes = append(writes, write)
	}
	if len(writes) == 0 {
		return true, nil
	}
	applied, _, err := term.Apply(ctx, writes...)
	return err == nil && applied == len(writes), err
}

// migrateRequests moves requests that no item has started to the target count. One for some items
// of a different number of shards, or of a broadcast job, ends as interrupted. Nothing moves if the job's active has changed, its
// requests have since requestsRev, or its items have since itemsRev, unless that is zero.
func migrateRequests(ctx context.Context, term *registry.Term, job *registry.Job, requests []*record.Request, target record.ShardEpoch, requestsRev, itemsRev int64, now record.Time) error {
	reg := term.Registry()
	all, items := reg.RequestKey(job.Name, ""), reg.ItemsKey(job.Name, job.Active.Counts[0].Epoch)
	var writes []*etcdkv.Write
	for _, request := range requests {
		write, key, parts := &etcdkv.Write{}, reg.RequestKey(job.Name, request.ID), reg.PartsKey(job.Name)+request.ID+"/"
		write.Guard(etcdkv.ModifiedAt(key, request.ModRev), etcdkv.UnchangedSince(parts, etcdkv.PrefixEnd(parts), 0), etcdkv.UnchangedSince(all, etcdkv.PrefixEnd(all), requestsRev))
		write.Guard(etcdkv.ModifiedAt(reg.ConfigKey(job.Name, record.KeyActive), job.ActiveRev))
		if itemsRev != 0 {
			write.Guard(etcdkv.UnchangedSince(items, etcdkv.PrefixEnd(items), itemsRev))
		}
		if migrated := *request; len(request.Items) == 0 || request.Count == target.Shards && !job.Active.HasMembers() {
			migrated.Epoch, migrated.Count = target.Epoch, target.Shards
			write.Put(key, record.Encode(&migrated))
		} else {
			write.Delete(key)
			write.Put(reg.OutcomeKey(job.Name, request.ID), record.Encode(&record.Outcome{
				Request: *request, Ended: now, State: record.Interrupted,
				Message: fmt.Sprintf("it is for some items of count %d, and the change to that count was refused, replaced or deferred", request.Count),
			}))
		}
		writes = append(writes, write)
	}
	_, _, err := term.Apply(ctx, writes...)
	return err
}

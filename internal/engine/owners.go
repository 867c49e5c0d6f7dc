package engine

import (
	"context"
	"maps"
	"strconv"
	"sync"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/failover"
	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/wake"
	"github.com/shardjob/shardjob/sharding"
)

// OwnerTable is the items that are routed to this instance. The event loop updates it, and runPublisher stores
// it apart from the items' writes, so routers see no event for a run.
type OwnerTable struct {
	mu     sync.RWMutex
	guard  *failover.Guard
	signal wake.Signal
	jobs   map[string]*ownedItems
	dirty  map[ownerPartition]struct{}
}

type ownedItems struct {
	count  record.ShardEpoch
	tokens map[int]int64
}

type ownerPartition struct {
	job   string
	index int
}

// reset empties the table for a new session.
func (t *OwnerTable) reset(guard *failover.Guard) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.guard, t.signal, t.jobs, t.dirty = guard, wake.New(), map[string]*ownedItems{}, map[ownerPartition]struct{}{}
}

// set routes an item of count to this instance under token, or stops routing it if token is zero.
func (t *OwnerTable) set(job string, count record.ShardEpoch, item int, token int64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	markDirty := func(item int) {
		t.dirty[ownerPartition{job, item / record.OwnersPartitionSize}] = struct{}{}
		t.signal.Send()
	}
	owned := t.jobs[job]
	if owned == nil || owned.count.Epoch != count.Epoch {
		if token == 0 {
			return
		}
		for item := 0; owned != nil && item < owned.count.Shards; item += record.OwnersPartitionSize {
			markDirty(item)
		}
		owned = &ownedItems{count, map[int]int64{}}
		t.jobs[job] = owned
	}
	if owned.tokens[item] == token {
		return
	}
	markDirty(item)
	if owned.tokens[item] = token; token == 0 {
		if delete(owned.tokens, item); len(owned.tokens) == 0 {
			delete(t.jobs, job)
		}
	}
}

// Holds returns the token of the item of key, if that item is routed to this instance and the lease is provably
// valid.
func (t *OwnerTable) Holds(job, key string) (token int64, isHeld bool) {
	t.mu.RLock()
	if owned := t.jobs[job]; owned != nil {
		token = owned.tokens[sharding.FindItem(key, owned.count.Shards)]
	}
	guard := t.guard
	t.mu.RUnlock()
	if token == 0 || !guard.Valid() {
		return 0, false
	}
	return token, true
}

// takeDirty moves the partitions that have changed into pending.
func (t *OwnerTable) takeDirty(pending map[ownerPartition]struct{}) {
	t.mu.Lock()
	defer t.mu.Unlock()
	maps.Copy(pending, t.dirty)
	t.dirty = map[ownerPartition]struct{}{}
}

// buildRecord returns the record of partition, without the instance's fields, or nil if it has no item.
func (t *OwnerTable) buildRecord(partition ownerPartition) *record.Owners {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.dirty, partition) // the record includes any change since takeDirty
	owned := t.jobs[partition.job]
	if owned == nil {
		return nil
	}
	owners := &record.Owners{Epoch: owned.count.Epoch, Count: owned.count.Shards, Partition: partition.index}
	groupIndexes := map[int64]int{}
	first := partition.index * record.OwnersPartitionSize
	for item := first; item < min(first+record.OwnersPartitionSize, owners.Count); item++ {
		token := owned.tokens[item]
		if token == 0 {
			continue
		}
		index, exists := groupIndexes[token]
		if !exists {
			index, groupIndexes[token] = len(owners.Groups), len(owners.Groups)
			owners.Groups = append(owners.Groups, record.OwnerGroup{Token: token})
		}
		owners.Groups[index].Items = append(owners.Groups[index].Items, item)
	}
	if len(owners.Groups) == 0 {
		return nil
	}
	return owners
}

// runPublisher stores each change of the owner table until ctx ends.
func (t *OwnerTable) runPublisher(ctx context.Context, h *holder) {
	retry := backoff.Retry{Report: func(err error) { h.health.set("publishing routes", err) }}
	defer retry.Report(nil)
	var fenceRev int64
	for {
		select {
		case <-ctx.Done():
			return
		case <-t.signal:
		}
		pending := map[ownerPartition]struct{}{}
		_ = retry.Do(ctx, func() (err error) { // it fails only when ctx ends
			t.takeDirty(pending)
			fenceRev, err = t.publish(ctx, h, pending, fenceRev)
			return err
		})
	}
}

// publish stores partitions, guarded by the fence key at fenceRev, and returns the fenceRev for the next call.
// That is zero after an error: the key is then put again, so the failed write cannot apply after a later one.
func (t *OwnerTable) publish(ctx context.Context, h *holder, partitions map[ownerPartition]struct{}, fenceRev int64) (int64, error) {
	fenceKey := h.session.OwnersFenceKey()
	if fenceRev == 0 {
		resp, err := h.Registry.KV.Txn(ctx, nil, []clientv3.Op{clientv3.OpPut(fenceKey, "", h.session.WithLease())}, nil)
		if err != nil {
			return 0, err
		}
		fenceRev = resp.Header.Revision
	}
	var writes []*etcdkv.Write
	for partition := range partitions {
		write, key := &etcdkv.Write{Mergeable: true}, h.Registry.OwnersKey(partition.job)+h.ID+"/"+strconv.Itoa(partition.index)
		if owners := t.buildRecord(partition); owners == nil {
			write.Delete(key)
		} else {
			owners.Instance, owners.Address = h.ID, h.Record.Address
			write.Put(key, record.Encode(owners), h.session.WithLease())
		}
		writes = append(writes, write)
	}
	if _, _, err := h.Registry.KV.Apply(ctx, []clientv3.Cmp{etcdkv.ModifiedAt(fenceKey, fenceRev)}, writes...); err != nil {
		return 0, err
	}
	return fenceRev, nil
}

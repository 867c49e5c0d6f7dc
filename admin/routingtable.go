package admin

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/sharding"
)

// routingTable is immutable. Consecutive tables share the partitions that did not change.
type routingTable struct {
	epoch      int64
	count      int
	partitions [][]*Owner // nil for an item with no owner; Owner.Item is unset
	replaced   chan struct{}
}

func (t *routingTable) findOwner(key string) (Owner, bool) {
	if t.count == 0 {
		return Owner{}, false
	}
	item := sharding.FindItem(key, t.count)
	partition := t.partitions[item/record.OwnersPartitionSize]
	if partition == nil || partition[item%record.OwnersPartitionSize] == nil {
		return Owner{}, false
	}
	owner := *partition[item%record.OwnersPartitionSize]
	owner.Item = item
	return owner, true
}

// applyUpdate replaces the table, and rebuilds only the partitions that update affects.
func (r *Router) applyUpdate(update etcdkv.Update) bool {
	next := *r.table.Load()
	if update.IsSnapshot {
		next, r.records, r.unreadable = routingTable{}, map[string]*record.Owners{}, map[string]error{}
	}
	changed := map[int]bool{}
	for _, event := range update.Events {
		key := string(event.Kv.Key)
		delete(r.unreadable, key)
		if old := r.records[key]; old != nil {
			changed[old.Partition] = true
			delete(r.records, key)
		}
		if etcdkv.IsDelete(event) {
			continue
		}
		owners, err := etcdkv.Decode[record.Owners](event.Kv)
		if err == nil && (owners.Count < 1 || owners.Count > record.MaxShards) {
			err = &etcdkv.DecodeError{Key: key, Err: fmt.Errorf("count %d is not from 1 to %d", owners.Count, record.MaxShards)}
		}
		if err != nil {
			r.unreadable[key] = err
			continue
		}
		r.records[key], changed[owners.Partition] = owners, true
		if owners.Epoch > next.epoch { // a count starts only after every run of the previous one has ended
			next = routingTable{epoch: owners.Epoch, count: owners.Count, partitions: make([][]*Owner, (owners.Count-1)/record.OwnersPartitionSize+1)}
		}
	}
	next.partitions = slices.Clone(next.partitions)
	for index := range next.partitions {
		if changed[index] {
			next.partitions[index] = make([]*Owner, min(record.OwnersPartitionSize, next.count-index*record.OwnersPartitionSize))
		}
	}
	for _, owners := range r.records {
		if index := owners.Partition; owners.Epoch == next.epoch && changed[index] && index >= 0 && index < len(next.partitions) {
			addOwners(next.partitions[index], owners)
		}
	}
	r.lastError.Store(new(errors.Join(slices.Collect(maps.Values(r.unreadable))...)))
	r.replaceTable(&next)
	return true
}

// addOwners sets the items of owners in partition, except those that have a newer owner.
func addOwners(partition []*Owner, owners *record.Owners) {
	for _, group := range owners.Groups {
		owner := &Owner{Instance: owners.Instance, Address: owners.Address, Token: group.Token}
		for _, item := range group.Items {
			offset := item - owners.Partition*record.OwnersPartitionSize
			if offset >= 0 && offset < len(partition) && (partition[offset] == nil || partition[offset].Token < owner.Token) {
				partition[offset] = owner
			}
		}
	}
}

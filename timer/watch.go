package timer

import (
	"context"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/timerstore"
)

// listAndWatch replaces the view of etcd and starts a watch from it. It retries, and returns false if ctx ends first.
func (h *holder) listAndWatch(ctx context.Context) bool {
	for {
		err := h.tryListAndWatch(ctx)
		if ctx.Err() != nil {
			return false
		}
		if h.readErrors.Report(err); err == nil {
			return true
		}
		if !h.listBackoff.Wait(ctx) {
			return false
		}
	}
}

// tryListAndWatch applies each page as it arrives. etcdkv.ListWatcher.Run would hold every payload in memory.
func (h *holder) tryListAndWatch(ctx context.Context) error {
	for len(h.updates) > 0 { // of the previous watch
		<-h.updates
	}
	select {
	case <-h.restartWatch: // this list satisfies it
	default:
	}
	watchCtx := h.ioCtx
	if h.generation != 0 {
		watchCtx = etcdkv.WithNewStream(watchCtx)
	}
	h.generation++
	watchCtx, cancel := context.WithCancel(clientv3.WithRequireLeader(watchCtx))
	keys := h.store.Keys.GetRange(h.firstPartition, h.endPartition)
	watcher := etcdkv.ListWatcher{Client: h.store.Registry.KV, Ranges: []etcdkv.Range{keys}, Restart: h.restartWatch, Apply: func(update etcdkv.Update) bool {
		select {
		case h.updates <- update:
			return true
		case <-watchCtx.Done():
			return false
		}
	}}
	watches, err := watcher.OpenWatches(watchCtx, cancel)
	var listRev int64
	if err == nil {
		clear(h.watermarks[:])
		listRev, err = h.store.Registry.KV.Scan(ctx, keys, 0, func(kv *mvccpb.KeyValue) { h.applyEvent(kv, false) })
	}
	if err != nil {
		cancel()
		for _, e := range h.entries { // so that generation cannot wrap around to an entry's
			e.generation = h.generation
		}
		return err
	}
	for _, e := range h.entries {
		if e.generation != h.generation {
			h.setSnapshot(e, nil, 0)
		}
	}
	if h.rev = listRev; h.firstListRev == 0 {
		h.firstListRev = listRev
	}
	h.goroutines.Go(func() {
		defer cancel()
		h.watchErrors <- watcher.DispatchEvents(watchCtx, watches, listRev)
	})
	return nil
}

func (h *holder) applyUpdate(update etcdkv.Update) {
	h.listBackoff.Reset()
	previous := h.watermarks
	for _, event := range update.Events {
		h.applyEvent(event.Kv, etcdkv.IsDelete(event))
	}
	h.rev = update.Rev
	var hasNewClaim, hasNewCompletion bool
	for partition := h.firstPartition; partition < h.endPartition; partition++ {
		hasNewClaim = hasNewClaim || h.watermarks[partition].Claimed != previous[partition].Claimed
		hasNewCompletion = hasNewCompletion || h.watermarks[partition].Completed != previous[partition].Completed
	}
	if hasNewClaim {
		h.promoteClaimedRuns()
	}
	if hasNewCompletion {
		for r := range h.runs {
			if r.phase == finished || r.phase == recovering {
				h.reconcile(r.entry)
			}
		}
	}
}

func (h *holder) applyEvent(kv *mvccpb.KeyValue, isDeleted bool) {
	partition, id := h.store.Keys.ParseKey(kv.Key)
	if id == nil {
		if partition >= 0 {
			h.logDecodeError(h.watermarks[partition].Update(kv, isDeleted))
		}
		return
	}
	e := h.entries[string(id)]
	if isDeleted {
		if e != nil {
			h.setSnapshot(e, nil, 0)
		}
		return
	}
	if e == nil {
		if h.hasReleasedPartitions {
			return
		}
		e = &entry{id: string(id), partition: uint8(partition)}
		h.entries[e.id] = e
	}
	e.generation = h.generation
	snapshot, err := timerstore.Decode(e.id, kv)
	if h.logDecodeError(err); err == nil && h.firstListRev == 0 {
		next, _ := snapshot.GetNextRun(&h.watermarks[partition])
		e.isRecovered = next.Claimed
	}
	if err == nil {
		h.checkTimes(snapshot, partition)
	}
	h.setSnapshot(e, snapshot, kv.ModRevision)
}

func (h *holder) logDecodeError(err error) {
	const maxKeysPerMinute = 10
	if err != nil && h.decodeErrors.Allow(err.Error(), time.Minute, maxKeysPerMinute) {
		h.log.Error("an unreadable key of the queue is ignored; cancel its timer, or delete the key", "error", err)
	}
}

// setSnapshot records a timer's new state. snapshot is nil if the timer is deleted or unreadable.
func (h *holder) setSnapshot(e *entry, snapshot *timerstore.Snapshot, rev int64) {
	h.unschedule(e)
	if e.snapshot, e.rev = snapshot, rev; snapshot != nil && snapshot.Failure != nil {
		h.failureTimes[e.id] = snapshot.Failure.FailedAt
	} else {
		delete(h.failureTimes, e.id)
	}
	h.reconcile(e)
}

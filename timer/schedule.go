package timer

import (
	"container/heap"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/timerstore"
)

const (
	// A record is cached from cacheLead before it is due. A fetch starts once an uncached one is due within fetchLead.
	cacheLead, fetchLead = 10 * time.Second, 5 * time.Second
	maxFetchSize         = 512
	// maxCachedBytesPerPartition limits a queue's cached records to 128 MiB, plus one fetch for each item.
	maxCachedBytesPerPartition = 2 << 20
	// snapshotOverhead is the approximate size of a cached record without its payload.
	snapshotOverhead = 300
)

// entry is one timer in memory. It has 64 bytes, and a snapshot only while it is nearly due or has a run.
type entry struct {
	id       string
	due      record.Time
	rev      int64
	snapshot *timerstore.Snapshot
	run      *run

	heapIndex  int32
	location   location
	partition  uint8
	generation uint8
	// isRecovered is set if the timer's claimed attempt may have started before.
	isRecovered bool
}

// location is the container of the holder that has an entry.
type location uint8

const (
	unscheduled location = iota
	inUncached
	inFetching
	inCached
	inRunningElsewhere
	inSuspected
)

// entryHeap implements heap.Interface, ordered by due time.
type entryHeap []*entry

func (h entryHeap) Len() int           { return len(h) }
func (h entryHeap) Less(i, j int) bool { return h[i].due < h[j].due }

func (h entryHeap) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].heapIndex, h[j].heapIndex = int32(i), int32(j)
}

func (h *entryHeap) Push(e any) {
	e.(*entry).heapIndex, *h = int32(len(*h)), append(*h, e.(*entry))
}

func (h *entryHeap) Pop() any {
	last := len(*h) - 1
	e := (*h)[last]
	(*h)[last], *h = nil, (*h)[:last]
	return e
}

func (h entryHeap) getEarliestDue() record.Time {
	if len(h) == 0 {
		return maxTime
	}
	return h[0].due
}

func (e *entry) getCachedBytes() int { return snapshotOverhead + len(e.snapshot.Payload) }

func (h *holder) isCacheFull() bool {
	return h.cachedBytes >= maxCachedBytesPerPartition*(h.endPartition-h.firstPartition)
}

// schedule inserts an unscheduled entry that has a snapshot.
func (h *holder) schedule(e *entry, due record.Time) {
	if e.due = due; due <= record.At(h.host.Now()).Add(cacheLead) && !h.isCacheFull() {
		h.pushCached(e)
	} else {
		h.pushUncached(e)
	}
}

func (h *holder) pushCached(e *entry) {
	e.location, h.cachedBytes = inCached, h.cachedBytes+e.getCachedBytes()
	heap.Push(&h.cached, e)
}

func (h *holder) pushUncached(e *entry) {
	e.location, e.snapshot = inUncached, nil
	heap.Push(&h.uncached, e)
}

func (h *holder) unschedule(e *entry) {
	switch e.location {
	case inUncached:
		heap.Remove(&h.uncached, int(e.heapIndex))
	case inCached:
		heap.Remove(&h.cached, int(e.heapIndex))
		h.cachedBytes -= e.getCachedBytes()
	case inRunningElsewhere:
		delete(h.runningElsewhere, e)
	}
	e.location = unscheduled
}

// getEarliestDue returns the first due time of the entries that have no run.
func (h *holder) getEarliestDue() record.Time {
	earliest := min(h.cached.getEarliestDue(), h.uncached.getEarliestDue())
	for _, e := range slices.Concat(h.fetching, h.suspected) {
		if e.location == inFetching || e.location == inSuspected {
			earliest = min(earliest, e.due)
		}
	}
	return earliest
}

// fetchResult has the records of holder.fetching, in its order. A deleted one is nil.
type fetchResult struct {
	snapshots []*timerstore.Snapshot
	err       error
}

// startFetch reads the records that are nearly due, and returns when to call it again, or zero.
func (h *holder) startFetch(now, wallTime time.Time) time.Time {
	// A full cache must not block a timer that is due before all cached ones.
	if h.fetching != nil || len(h.uncached) == 0 || h.isCacheFull() && h.uncached[0].due >= h.cached.getEarliestDue() {
		return time.Time{}
	}
	if now.Before(h.fetchAfter) {
		return h.fetchAfter
	}
	if startAt := h.uncached[0].due.Time().Add(-fetchLead); wallTime.Before(startAt) {
		return now.Add(min(startAt.Sub(wallTime), 24*time.Hour))
	}
	var ids []string
	for len(ids) < maxFetchSize && h.uncached.getEarliestDue() <= record.At(wallTime).Add(cacheLead) {
		e := heap.Pop(&h.uncached).(*entry)
		e.location, h.fetching, ids = inFetching, append(h.fetching, e), append(ids, e.id)
	}
	h.goroutines.Go(func() { h.fetchResults <- h.fetchSnapshots(ids) })
	return time.Time{}
}

func (h *holder) fetchSnapshots(ids []string) fetchResult {
	keys := make([]etcdkv.Range, len(ids))
	for i, id := range ids {
		keys[i] = etcdkv.Key(h.store.Keys.GetTimerKey(id))
	}
	var found [][]*mvccpb.KeyValue
	result := fetchResult{snapshots: make([]*timerstore.Snapshot, len(ids))}
	found, _, result.err = h.store.Registry.KV.Read(h.ioCtx, keys...)
	for i, kvs := range found {
		for _, kv := range kvs {
			result.snapshots[i], _ = timerstore.Decode(ids[i], kv) // only a newer write can fail, and its event is logged
		}
	}
	return result
}

func (h *holder) handleFetchResult(result fetchResult) {
	if h.readErrors.Report(result.err); result.err != nil {
		h.fetchAfter = time.Now().Add(h.fetchBackoff.Next())
	} else {
		h.fetchBackoff.Reset()
	}
	for i, e := range h.fetching {
		switch snapshot := result.snapshots[i]; {
		case e.location != inFetching, h.hasReleasedPartitions: // an event has rescheduled it, or it is dropped
		case result.err != nil:
			h.pushUncached(e)
		case snapshot != nil && snapshot.Rev == e.rev:
			e.snapshot = snapshot
			h.pushCached(e)
		default: // the event of the newer write reschedules it
			e.location = unscheduled
		}
	}
	h.fetching = nil
}

package engine

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/shardjob/shardjob/failover"
	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/model/item"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry/itemstore"
)

const (
	// rereadInterval bounds the wait for an item whose record an operator repairs, which no watch reports.
	rereadInterval = 10 * time.Second
	// maxItemsPerRead limits a batch, so that the first items can start while more are read.
	maxItemsPerRead = 8192
)

// itemReader is the holder's state for reading the items that it has not acquired.
type itemReader struct {
	responses chan *readBatch
	inFlight  bool

	unacquiredItems map[*assignedItem]struct{}
	stale           bool // some pending acquisition may need a read
	lastReread      time.Time
}

type readBatch struct {
	queries       []itemstore.Query
	assignedItems [][]*assignedItem
	storedItems   []map[int]*itemstore.Item
	rev           int64
}

// acquisition is the compare-and-swap that acquires an item.
type acquisition struct {
	previous *itemstore.Item
	next     item.Stored
}

func (r *itemReader) add(it *assignedItem) {
	it.pendingAcquisition = failover.PendingAcquisition{}
	r.unacquiredItems[it], r.stale = struct{}{}, true
}

func (r *itemReader) rereadIfDue() {
	if time.Since(r.lastReread) > rereadInterval {
		r.lastReread = time.Now()
		for it := range r.unacquiredItems {
			r.add(it)
		}
	}
}

func (h *holder) sendReads(ctx context.Context) {
	r := &h.reads
	if r.inFlight || !r.stale {
		return
	}
	r.stale = false
	batch, queryIndexes, itemCount := &readBatch{}, map[*job]int{}, 0
	for it := range r.unacquiredItems {
		if !it.pendingAcquisition.NeedsRead(h.servers) || h.isStuck(it) {
			continue
		}
		i, known := queryIndexes[it.job]
		if !known && itemCount >= maxItemsPerRead {
			continue // the response to this batch starts the next
		}
		if !known {
			i = len(batch.queries)
			queryIndexes[it.job] = i
			batch.queries = append(batch.queries, itemstore.Query{Job: it.job.name, Count: it.job.count, Full: true})
			batch.assignedItems = append(batch.assignedItems, nil)
		}
		batch.queries[i].Items, batch.assignedItems[i] = append(batch.queries[i].Items, it.index), append(batch.assignedItems[i], it)
		itemCount++
	}
	if r.inFlight = itemCount > 0; r.inFlight {
		h.workers.Go(func() { h.readItems(ctx, batch) })
	}
}

// isStuck reports whether an orphaned attempt of the item, or of another count of its job, is running.
func (h *holder) isStuck(it *assignedItem) bool {
	for a := range h.orphanedAttempts {
		if a.Job == it.job.name && (a.Item == it.index || a.Count.Epoch != it.job.count.Epoch) {
			return true
		}
	}
	return false
}

// readItems runs in its own goroutine, and retries until ctx is cancelled.
func (h *holder) readItems(ctx context.Context, batch *readBatch) {
	err := backoff.Retry{Report: h.health.newReporter(componentReads)}.Do(ctx, func() (err error) {
		batch.storedItems, batch.rev, err = itemstore.Read(ctx, h.Registry, batch.queries...)
		return err
	})
	if err == nil {
		h.reads.responses <- batch
	}
}

// acquireFreeItems queues the acquisition of each item of batch that has no live holder.
func (h *holder) acquireFreeItems(batch *readBatch) {
	h.reads.inFlight, h.reads.stale = false, true
	for i, assignedItems := range batch.assignedItems {
		var unreadable error
		for _, it := range assignedItems {
			if it.removed || it.acquisition != nil || it.machine != nil {
				continue
			}
			j, last := it.job, batch.storedItems[i][it.index]
			if last.Unreadable != nil {
				unreadable = fmt.Errorf("item %d does not run: %w", it.index, last.Unreadable)
			}
			next, free := it.pendingAcquisition.PrepareTakeover(last, batch.rev, j.count, h.session)
			if !free || !j.env.IsAssigned(it.index, last.Turn) {
				continue
			}
			if last.Cursor > h.loopTime.Add(record.MaxSkew) {
				h.Log.Warn("an item's cursor is in the future, which indicates clock skew", "job", j.name, "item", it.index, "cursor", last.Cursor)
			}
			it.acquisition = &acquisition{previous: last, next: next}
			h.heldCount++
			j.heldCount++
			delete(h.reads.unacquiredItems, it)
			h.writes.add(it, true)
		}
		if it := assignedItems[0]; !it.removed {
			h.setJobError(it.job, errors.Join(append(it.job.view.Unreadable(), unreadable)...))
		}
	}
}

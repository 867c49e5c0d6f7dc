package engine

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/shardjob/shardjob/internal/model/item"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
	"github.com/shardjob/shardjob/registry/itemstore"
)

// getFlushDelay returns how long writeCount non-urgent writes are delayed. The handlers of a burst then have the
// CPU, and their results share one commit.
func getFlushDelay(writeCount int) time.Duration {
	return min(40*time.Millisecond+time.Duration(writeCount)*2*time.Microsecond, 200*time.Millisecond)
}

// writeBufferPool reuses the memory of a batch, which is the largest allocation of a run.
var writeBufferPool = sync.Pool{New: func() any { return new([]itemstore.Write) }}

// itemWriter is the holder's state for the batch writer. One batch is in flight at a time, and the changes made
// meanwhile form the next.
type itemWriter struct {
	writer    *itemstore.Writer
	batches   chan []*itemstore.Write
	responses chan []*itemstore.Write

	dirtyItems []*assignedItem
	urgent     bool
	dirtySince time.Time

	inFlight      []inFlightWrite // indexed by Write.Tag
	inFlightCount int
	buffer        *[]itemstore.Write
	rejections    map[*job]*claimRejection
}

type inFlightWrite struct {
	assignedItem   *assignedItem
	view           *registry.Job
	pendingReplies []chan error
}

// claimRejection tracks a job whose claims etcd rejected although its cached state has not changed since.
type claimRejection struct {
	firstAt, lastAt time.Time
	blocked         bool
}

func (h *holder) newItemWriter() itemWriter {
	hooks := itemstore.WriterHooks{
		OnSessionLost: h.guard.Invalidate, IsFenced: func() bool { return h.guard.Context().Err() != nil },
		OnAttempt: func(duration time.Duration, bytes int, err error) {
			h.metrics.ObserveWrite(duration, bytes, err)
			h.health.set(componentWrites, err)
		},
	}
	return itemWriter{
		writer: itemstore.NewWriter(h.session, h.now, hooks), rejections: map[*job]*claimRejection{},
		batches: make(chan []*itemstore.Write, 1), responses: make(chan []*itemstore.Write, 16),
	}
}

func (w *itemWriter) add(it *assignedItem, urgent bool) {
	w.urgent = w.urgent || urgent
	if !it.queuedForWrite {
		if len(w.dirtyItems) == 0 {
			w.dirtySince = time.Now()
		}
		it.queuedForWrite, w.dirtyItems = true, append(w.dirtyItems, it)
	}
}

// runWriter runs in its own goroutine.
func (h *holder) runWriter(ctx context.Context) {
	for batch := range h.writes.batches {
		_ = h.writes.writer.Commit(ctx, batch, func(responses []*itemstore.Write) { // it fails only if ctx is cancelled
			select {
			case h.writes.responses <- responses:
			case <-ctx.Done():
			}
		})
	}
}

// flushWrites sends a batch if one is due, and returns the delay until it must be called again.
func (h *holder) flushWrites() time.Duration {
	h.loopCount.Add(1) // every iteration of the event loop ends with this call
	w := &h.writes
	if w.inFlightCount > 0 || len(w.dirtyItems) == 0 {
		return noDeadline
	}
	if delay := getFlushDelay(len(w.dirtyItems)) - time.Since(w.dirtySince); delay > 0 && !w.urgent {
		return delay
	}
	clear(w.inFlight)
	w.inFlight = w.inFlight[:0]
	w.buffer = writeBufferPool.Get().(*[]itemstore.Write)
	buffer := slices.Grow((*w.buffer)[:0], len(w.dirtyItems))
	batch := make([]*itemstore.Write, 0, len(w.dirtyItems))
	for _, it := range w.dirtyItems {
		it.queuedForWrite = false
		if change, ok := it.buildChange(); ok {
			j := it.job
			buffer = append(buffer, itemstore.Write{Change: change, JobState: j.writeState, ConfigRev: j.configRev, AllowBuffering: !j.flushResultsImmediately, Tag: len(batch)})
			write := &buffer[len(buffer)-1]
			if it.acquisition != nil {
				write.Acquire = it.acquisition.previous
			}
			batch, w.inFlight, it.pendingReplies = append(batch, write), append(w.inFlight, inFlightWrite{it, j.view, it.pendingReplies}), nil
		}
	}
	*w.buffer = buffer
	clear(w.dirtyItems)
	if w.dirtyItems, w.urgent, w.inFlightCount = w.dirtyItems[:0], false, len(batch); w.inFlightCount > 0 {
		w.batches <- batch
	}
	return noDeadline
}

func (it *assignedItem) buildChange() (record.Change, bool) {
	if it.acquisition != nil {
		return record.Change{Item: it.index, Record: it.acquisition.next.Item}, true
	}
	if it.machine != nil {
		if dirty, _ := it.machine.Dirty(); dirty {
			return it.machine.Write(), true
		}
	}
	return record.Change{}, false
}

// handleWriteResponses passes etcd's responses to the items' state machines.
func (h *holder) handleWriteResponses(responses []*itemstore.Write) {
	h.writes.inFlightCount -= len(responses)
	resync := map[*job]struct{}{}
	for _, write := range responses {
		sent := &h.writes.inFlight[write.Tag]
		it, j := sent.assignedItem, sent.assignedItem.job
		if h.metrics != nil && write.Applied {
			h.recordWrite(it, write)
		}
		switch {
		case it.removed:
			sendReplies(sent.pendingReplies, errAttemptEnded)
			continue
		case it.acquisition != nil && write.Applied:
			it.machine, it.acquisition = item.New(it.index, it.acquisition.next, write.Rev), nil
		case it.acquisition != nil: // another instance wrote the item first
		case write.Applied:
			if it.machine.CompleteWrite(true); it.machine.Ready() && h.preparedCount < maxPreparedAttempts {
				h.prepareAttempt(it)
			}
			sendReplies(sent.pendingReplies, context.Cause(h.guard.Context()))
			h.logResults(j, write.Results)
			if write.Guarded && len(h.writes.rejections) > 0 && j.env.Ready {
				delete(h.writes.rejections, j)
			}
		default:
			it.machine.CompleteWrite(false)
			it.pendingReplies = append(sent.pendingReplies, it.pendingReplies...)
			if write.Guarded && sent.view == j.view {
				h.blockClaims(j)
			}
		}
		if it.acquisition != nil || it.machine.Released() {
			h.removeItem(it)
			resync[j] = struct{}{}
		} else {
			h.step(it)
		}
	}
	for j := range resync {
		h.reconcileJob(j.name)
	}
	if w := &h.writes; w.inFlightCount == 0 {
		clear(*w.buffer)
		writeBufferPool.Put(w.buffer)
		w.buffer = nil
	}
}

// blockClaims stops a job's claims until the watch delivers the change that made etcd reject them.
func (h *holder) blockClaims(j *job) {
	r := h.writes.rejections[j]
	if r == nil {
		r = &claimRejection{firstAt: time.Now()}
		h.writes.rejections[j] = r
	}
	r.lastAt, r.blocked, j.env.Ready = time.Now(), true, false
}

// logResults logs the stored results that no handler produced.
func (h *holder) logResults(j *job, results []record.Result) {
	for _, r := range results {
		switch r.Reason {
		case record.ReasonCrashLoop, record.ReasonCutOff:
			h.Log.Error("a run was abandoned", "job", j.name, "item", r.Item, "fire", r.Fire, "reason", r.Reason, "message", r.Message)
		case record.ReasonMisfire, record.ReasonQueueFull:
			if time.Since(j.misfireLoggedAt) > logRepeatInterval {
				j.misfireLoggedAt = time.Now()
				h.Log.Warn("fires were skipped; the ledger lists them all", "job", j.name, "item", r.Item, "fire", r.Fire, "reason", r.Reason)
			}
		}
	}
}

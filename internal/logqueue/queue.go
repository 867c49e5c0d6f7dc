package logqueue

import (
	"container/list"
	"context"
	"fmt"
	"log/slog"
	"sync"
	"time"
)

const (
	// writeTimeout is how long a caller waits for its record to be dequeued, and then for it to be written.
	writeTimeout = 500 * time.Millisecond
	// maxBacklogBytes bounds the records whose callers have returned.
	maxBacklogBytes = 4 << 20
	flushTimeout    = time.Second
)

// entry is one queued record and its handler.
type entry struct {
	ctx     context.Context
	handler slog.Handler
	record  slog.Record

	written      chan struct{} // nil if no caller waits
	isDequeued   bool
	backlogBytes int // its share of queue.backlogBytes
}

// queue passes entries to their handlers in order, on a goroutine that exists only while there are any.
type queue struct {
	root slog.Handler // gets the report of dropped records

	mu               sync.Mutex
	entries          list.List     // of *entry
	drained          chan struct{} // nil unless the goroutine runs; closed when it ends
	blockedSince     time.Time     // when a caller timed out; zero again once the queue is empty
	backlogBytes     int
	droppedCount     int // since the last report
	bytesSinceReport int // of backlog that was written
}

// write queues e and, unless the output is blocked, waits for it to be written.
func (q *queue) write(e *entry) {
	q.mu.Lock()
	if !q.blockedSince.IsZero() {
		q.mu.Unlock()
		snapshot, sizeBytes := snapshotRecord(e.record) // it calls the caller's code, which may log
		q.mu.Lock()
		defer q.mu.Unlock()
		q.moveToBacklog(q.enqueue(e), snapshot, sizeBytes)
		return
	}
	record := e.record
	e.written = make(chan struct{})
	element := q.enqueue(e)
	q.mu.Unlock()
	if waitForClose(e.written, writeTimeout) {
		return
	}

	snapshot, sizeBytes := snapshotRecord(record)
	q.mu.Lock()
	defer q.mu.Unlock()
	if e.isDequeued { // the handler may only just have begun to read the caller's values
		q.mu.Unlock()
		isWritten := waitForClose(e.written, writeTimeout)
		if q.mu.Lock(); isWritten {
			return
		}
	} else {
		q.moveToBacklog(element, snapshot, sizeBytes)
	}
	if q.drained != nil && q.blockedSince.IsZero() {
		q.blockedSince = time.Now()
	}
}

func waitForClose(channel <-chan struct{}, timeout time.Duration) bool {
	select {
	case <-channel:
		return true
	case <-time.After(timeout):
		return false
	}
}

// enqueue requires q.mu.
func (q *queue) enqueue(e *entry) *list.Element {
	if q.drained == nil {
		q.drained = make(chan struct{})
		go q.drain()
	}
	return q.entries.PushBack(e)
}

// moveToBacklog detaches a queued entry from its caller, or drops it if the backlog is full. It requires q.mu.
func (q *queue) moveToBacklog(element *list.Element, snapshot slog.Record, sizeBytes int) {
	if q.backlogBytes+sizeBytes > maxBacklogBytes {
		q.entries.Remove(element)
		q.droppedCount++
		return
	}
	e := element.Value.(*entry)
	e.record, e.backlogBytes = snapshot, sizeBytes
	q.backlogBytes += sizeBytes
}

func (q *queue) drain() {
	for e := q.dequeue(); e != nil; e = q.dequeue() {
		e.callHandler()
	}
}

// dequeue returns the next entry to write, or nil if the goroutine must end.
func (q *queue) dequeue() *entry {
	q.mu.Lock()
	defer q.mu.Unlock()
	// An output that stays slow never empties the queue, so the report does not wait for that.
	if q.droppedCount > 0 && (q.entries.Len() == 0 || q.bytesSinceReport >= maxBacklogBytes) {
		report := slog.NewRecord(time.Now(), slog.LevelError, "log records were dropped because the log output was blocked", 0)
		report.Add("dropped_count", q.droppedCount)
		q.droppedCount, q.bytesSinceReport = 0, 0
		return &entry{ctx: context.Background(), handler: q.root, record: report}
	}
	if q.entries.Len() == 0 {
		close(q.drained)
		q.drained, q.blockedSince, q.bytesSinceReport = nil, time.Time{}, 0
		return nil
	}
	e := q.entries.Remove(q.entries.Front()).(*entry)
	e.isDequeued = true
	q.backlogBytes -= e.backlogBytes
	q.bytesSinceReport += e.backlogBytes
	return e
}

func (e *entry) callHandler() {
	if e.written != nil {
		defer close(e.written)
	}
	// The caller, which could have recovered a panic of the handler, is on another goroutine or has returned.
	defer func() { _ = recover() }()
	_ = e.handler.Handle(e.ctx, e.record) // slog.Logger ignores this error too
}

func (q *queue) checkOutput() error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.blockedSince.IsZero() {
		return nil
	}
	return fmt.Errorf("the log output is blocked or too slow since %s: %d records are queued and %d were dropped",
		q.blockedSince.Format(time.RFC3339), q.entries.Len(), q.droppedCount)
}

func (q *queue) flush() {
	q.mu.Lock()
	drained := q.drained
	q.mu.Unlock()
	if drained != nil {
		waitForClose(drained, flushTimeout)
	}
}

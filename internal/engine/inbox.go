package engine

import (
	"sync"

	"github.com/shardjob/shardjob/internal/model/item"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/wake"
)

type messageKind int

const (
	messageReturned messageKind = iota
	messageSaveCheckpoint
	messageWait
	messageResume
	messageReadmit
	messageStuck // from the timer of a cancelled continuous handler
	// The dispatcher sends these, with no attempt.
	messageRecall
	messageShortageChanged
)

// message is sent by a handler's goroutine or the dispatcher to the holder.
type message struct {
	attempt    *Attempt
	kind       messageKind
	checkpoint *record.Checkpoint
	reason     string
	reply      chan error
	queue      *jobQueue
	count      int // of runs to recall
}

// inbox is an unbounded message queue. It outlives sessions, because a handler can.
type inbox struct {
	signal wake.Signal

	mu       sync.Mutex
	messages []message
}

func (b *inbox) post(m message) {
	b.mu.Lock()
	b.messages = append(b.messages, m)
	first := len(b.messages) == 1
	b.mu.Unlock()
	if first {
		b.signal.Send()
	}
}

// take returns the queued messages, and reuses buffer for the next ones.
func (b *inbox) take(buffer []message) []message {
	clear(buffer)
	b.mu.Lock()
	defer b.mu.Unlock()
	messages := b.messages
	b.messages = buffer[:0]
	return messages
}

func (h *holder) receiveMessages() {
	for i := range h.messages {
		m := &h.messages[i]
		if m.attempt == nil {
			h.receiveFromDispatcher(m)
			continue
		}
		it := m.attempt.assignedItem
		if it == nil {
			h.receiveFromOrphan(m)
			continue
		}
		state := it.getRunState(m.attempt.run)
		switch m.kind {
		case messageReturned:
			h.finishAttempt(state, m)
		case messageSaveCheckpoint:
			h.slots.EndIsolation(state.ticket)
			it.machine.SaveCheckpoint(state.run, m.checkpoint)
			it.pendingReplies = append(it.pendingReplies, m.reply)
		case messageWait:
			h.dequeue(state)
			h.runners.suspend(m.attempt)
			it.machine.Wait(state.run, m.reason)
		case messageResume:
			h.dequeue(state)
			state.resumeReply, state.isolated = m.reply, false
			if m.attempt.Continuous {
				state.endWait(h.loopTime)
			} else {
				h.enqueue(state, m.reason)
			}
		case messageReadmit:
			h.runners.addResumed(m.attempt, m.reply)
			h.clearRecalled(state)
		case messageStuck:
			h.stuckAttempts[m.attempt] = struct{}{}
			h.publishStuckItems()
		}
		h.step(it)
	}
}

// finishAttempt passes the result in a messageReturned to the state machine.
func (h *holder) finishAttempt(state *runState, m *message) {
	it, a := state.assignedItem, m.attempt
	h.runningCount--
	a.assignedItem = nil
	h.dequeue(state)
	it.removeRunState(state)
	it.machine.Finish(&it.job.env, state.run, a.result)
	switch {
	case a.Continuous:
		h.handleContinuousReturn(it, a)
	case a.result.Status == item.Unstarted:
		it.machine.SetQueued(state.run, m.getUnstartedReason())
	case h.metrics != nil:
		it.job.counters.RecordAttempt(a.result.Ended.Sub(a.result.Started), state.run.Failures > a.Run.Failures)
	}
}

func (h *holder) receiveFromOrphan(m *message) {
	if m.reply != nil {
		m.reply <- errAttemptEnded
	}
	if m.kind == messageReturned {
		delete(h.orphanedAttempts, m.attempt)
		h.publishStuckItems()
		h.reads.stale = true
	}
}

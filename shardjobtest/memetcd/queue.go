package memetcd

import (
	"sync"

	"github.com/shardjob/shardjob/internal/wake"
)

// queue is an unbounded FIFO queue with one consumer, so that a slow client never blocks the server.
type queue[T any] struct {
	pushed wake.Signal

	mu     sync.Mutex
	values []T
}

func newQueue[T any]() *queue[T] { return &queue[T]{pushed: wake.New()} }

func (q *queue[T]) push(value T) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.values = append(q.values, value)
	q.pushed.Send()
}

// pop blocks until there is a value. It returns false if callDone or clientDone is closed first.
func (q *queue[T]) pop(callDone, clientDone <-chan struct{}) (value T, ok bool) {
	for {
		q.mu.Lock()
		if len(q.values) > 0 {
			defer q.mu.Unlock()
			value, q.values = q.values[0], q.values[1:]
			return value, true
		}
		q.mu.Unlock()
		select {
		case <-q.pushed:
		case <-callDone:
			return value, false
		case <-clientDone:
			return value, false
		}
	}
}

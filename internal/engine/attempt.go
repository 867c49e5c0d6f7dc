package engine

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/shardjob/shardjob/failover"
	"github.com/shardjob/shardjob/internal/engine/metrics"
	"github.com/shardjob/shardjob/internal/model/item"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
)

// Attempt is one call of a handler. Its exported fields do not change while the handler runs.
type Attempt struct {
	Job         string
	Item        int
	Count       record.ShardEpoch
	Run         record.Run
	Request     *record.Request // nil for a scheduled fire
	Active      *record.Active
	Token       int64
	LastSuccess record.Time
	Checkpoint  *record.Checkpoint
	Session     *registry.Session
	// Continuous is the mode in which the attempt started.
	Continuous bool

	registration *Job
	call         func(context.Context) item.AttemptResult
	now          func() time.Time
	ctx          context.Context
	result       item.AttemptResult // read by the holder after it receives messageReturned

	dispatch  dispatchState
	withdrawn atomic.Bool // prevents the handler call of an attempt that is still in its jobQueue

	// hasWaited is set by a Wait before MarkHandlerStart, which sets isHandlerCalled and, after a wait, handlerStarted.
	hasWaited, isHandlerCalled atomic.Bool
	handlerStarted             record.Time

	metrics *metrics.Set
	dueTime record.Time // zero if its start lag is not measured

	inbox  *inbox
	guard  *failover.Guard
	cancel context.CancelCauseFunc

	mu         sync.Mutex
	yield      latch
	countYield countYield

	// waitMu is held while a Wait queues for its slot, since another Wait's reason would dequeue it.
	waitMu sync.Mutex

	// The holder owns these.
	assignedItem *assignedItem // nil once the attempt has ended or is orphaned
	run          *item.Run
}

var errAttemptEnded = errors.New("the attempt has ended")

// LeaseContext returns a context that outlives the attempt and is cancelled with the lease guard. It checks the
// lease deadline itself, since a starved process may not have run the guard's timer.
func (a *Attempt) LeaseContext() context.Context {
	a.guard.Valid()
	return a.guard.Context()
}

// MarkHandlerStart ends the steps before the handler. If they waited, the run's start is now.
func (a *Attempt) MarkHandlerStart() {
	if a.isHandlerCalled.Store(true); a.hasWaited.Load() {
		a.handlerStarted = record.At(a.now())
	}
}

// SaveCheckpoint blocks until checkpoint is stored. The caller must not modify checkpoint.
func (a *Attempt) SaveCheckpoint(ctx context.Context, checkpoint *record.Checkpoint) error {
	return a.sendRequest(ctx, message{kind: messageSaveCheckpoint, checkpoint: checkpoint})
}

func (a *Attempt) sendRequest(ctx context.Context, m message) error {
	leaseCtx := a.guard.Context()
	if ctx.Err() == nil && a.guard.Valid() {
		m.attempt, m.reply = a, make(chan error, 1)
		a.inbox.post(m)
		select {
		case err := <-m.reply:
			return err
		case <-ctx.Done():
		case <-leaseCtx.Done():
		}
	}
	if leaseCtx.Err() != nil {
		return context.Cause(leaseCtx)
	}
	return context.Cause(ctx)
}

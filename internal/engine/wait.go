package engine

import (
	"cmp"
	"context"
	"errors"
	"sync"

	"github.com/shardjob/shardjob/failover"
)

// Wait implements shardjob.Shard.Wait.
func (a *Attempt) Wait(ctx context.Context, waitFunc func(ctx context.Context, setWaitReason func(string)) error) error {
	if !a.isHandlerCalled.Load() {
		a.hasWaited.Store(true)
	}
	waitCtx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	var watching sync.WaitGroup
	var waited, finished bool // guarded by a.waitMu
	err := waitFunc(waitCtx, func(reason string) {
		a.waitMu.Lock()
		defer a.waitMu.Unlock()
		if finished { // the run has resumed, and must not be stored as waiting
			return
		}
		if !waited {
			waited = true
			watching.Go(func() {
				select {
				case <-a.YieldRequested():
					cancel(ErrYield)
				case <-waitCtx.Done():
				}
			})
		}
		a.inbox.post(message{attempt: a, kind: messageWait, reason: cmp.Or(reason, "a condition")})
	})
	a.waitMu.Lock()
	if finished = true; err == nil && waited {
		err = a.resume(waitCtx)
	}
	a.waitMu.Unlock()
	cause := context.Cause(waitCtx)
	cancel(nil)
	watching.Wait()
	if err != nil && waited && isRestartable(cause) {
		return ErrYield
	}
	return err
}

// resume ends a wait. It returns once the run has a slot again, is stored as running, and is admitted.
func (a *Attempt) resume(ctx context.Context) error {
	var shortage shortageError
	for {
		err := a.sendRequest(ctx, message{kind: messageResume, reason: string(shortage.resource)})
		if err == nil && !a.Continuous {
			err = a.sendRequest(ctx, message{kind: messageReadmit})
		}
		if !errors.As(err, &shortage) {
			return err
		}
	}
}

// isRestartable reports whether a wait that was cancelled with cause must be restarted.
func isRestartable(cause error) bool {
	return errors.Is(cause, ErrYield) || errors.Is(cause, failover.ErrLeaseLost) || errors.Is(cause, ErrDrained)
}

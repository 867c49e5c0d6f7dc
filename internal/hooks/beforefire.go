package hooks

import (
	"context"
	"errors"
	"log/slog"
	"sync"

	"github.com/shardjob/shardjob/internal/engine"
	"github.com/shardjob/shardjob/internal/model/item"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
)

// maxBackfillLead is how many fires a backfill's item may be ahead of the slowest, since each needs a barrier key.
const maxBackfillLead = 200

// BeforeFire blocks a fire's items at a barrier in etcd until one of them has called the hook. Only one item
// of an instance accesses etcd, and the others wait for its result. The zero value is ready to use.
type BeforeFire struct {
	mu    sync.Mutex
	calls map[barrierCallKey]*barrierCall
}

type barrierCallKey struct {
	session    *registry.Session
	requestRev int64
	fire       record.Time
	attempt    int
}

// barrierCall is one item's access to the barrier. It ends without a hookResult if that item is cancelled.
type barrierCall struct {
	done       chan struct{}
	hookResult record.FireBarrier
}

// WaitForResult returns the hook's result for a. It calls hook unless another item of the fire does.
func (h *BeforeFire) WaitForResult(ctx context.Context, a *engine.Attempt, getLogger func() *slog.Logger, hook func(context.Context) error) error {
	key := barrierCallKey{a.Session, a.Run.RequestRev, a.Run.Fire, a.Run.Failures + 1}
	for {
		call, isOwner := h.joinCall(key)
		var err error
		if isOwner {
			err = h.resolveBarrier(ctx, a, getLogger(), key, call, hook)
		} else {
			err = a.Wait(ctx, func(ctx context.Context, setWaitReason func(string)) error {
				return waitWithCallback(ctx, call.done, slotReleaseDelay, func() { setWaitReason("BeforeFire") })
			})
		}
		if err != nil {
			return err
		}
		if call.hookResult.HasResult(key.attempt) {
			return toHookError(call.hookResult)
		}
	}
}

func (h *BeforeFire) joinCall(key barrierCallKey) (call *barrierCall, isOwner bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if call = h.calls[key]; call != nil {
		return call, false
	}
	if h.calls == nil {
		h.calls = map[barrierCallKey]*barrierCall{}
	}
	h.calls[key] = &barrierCall{done: make(chan struct{})}
	return h.calls[key], true
}

// resolveBarrier reads the result from the barrier, or calls the hook if no other item is calling it.
func (h *BeforeFire) resolveBarrier(ctx context.Context, a *engine.Attempt, log *slog.Logger, key barrierCallKey, call *barrierCall, hook func(context.Context) error) error {
	defer func() {
		h.mu.Lock()
		defer h.mu.Unlock()
		delete(h.calls, key)
		close(call.done)
	}()
	b := newBarrier(a, log)
	err := a.Wait(ctx, b.claimOrWait)
	if !b.isClaimed() {
		call.hookResult = b.FireBarrier
		return err
	}
	call.hookResult = b.previous
	defer func() { // ends the claim, also if the hook calls runtime.Goexit
		if b.swap(call.hookResult); b.jobCount%spareBarriers == 0 {
			b.sweep(ctx)
		}
	}()
	if err != nil {
		return err
	}
	err = callHook(ctx, "BeforeFire", a.Active.Timeout.D(), hook)
	result := engine.ClassifyError(err)
	if err != nil && (ctx.Err() != nil || result.Status == item.Yielded) {
		return err // ctx was cancelled or the hook yielded: store no hookResult, so that another item calls BeforeFire
	}
	call.hookResult = record.FireBarrier{
		Attempt: key.attempt, Passed: err == nil, Message: record.TruncateText(result.Message, record.MaxMessage), Permanent: result.Permanent,
		Skip: result.Status == item.Skipped, TimedOut: result.Status == item.TimedOut, RetryAfter: record.Duration(result.RetryAfter),
	}
	return nil
}

// toHookError returns the same error for the item that called the hook and for those that waited.
func toHookError(hookResult record.FireBarrier) error {
	if hookResult.Passed {
		return nil
	}
	err := errors.New(hookResult.Message)
	if hookResult.TimedOut {
		err = &engine.TimeoutError{Err: err}
	}
	return &engine.ClassifiedError{Err: err, Permanent: hookResult.Permanent, Skip: hookResult.Skip, RetryAfter: hookResult.RetryAfter.D()}
}

package engine

import (
	"context"
	"time"

	"github.com/shardjob/shardjob/internal/model/item"
	"github.com/shardjob/shardjob/registry"
)

// stuckTimeout is how long a cancelled continuous handler may take to return before its item is reported as stuck.
// The item stays held, since its successor must not start.
const stuckTimeout = 30 * time.Second

// startContinuous calls a continuous handler in its own goroutine. It takes no slot and no admission permit, since
// it would never return either.
func (h *holder) startContinuous(a *Attempt) {
	h.setRouted(a.assignedItem, true)
	h.runners.all.Go(a.execute)
}

// cancelAttempt cancels a handler's context, and prevents its call if that has not begun.
func (h *holder) cancelAttempt(a *Attempt, cause error) {
	a.withdrawn.Store(true)
	if a.Continuous {
		h.setRouted(a.assignedItem, false)
		time.AfterFunc(stuckTimeout, func() { a.inbox.post(message{attempt: a, kind: messageStuck}) })
	}
	a.cancel(cause)
}

func (h *holder) toCancelError(cause item.Cause) error {
	switch cause {
	case item.Fence:
		return context.Cause(h.guard.Context())
	case item.Drain:
		return ErrDrained
	case item.Moved:
		return ErrMoved
	case item.Paused, item.Disabled:
		return ErrPaused
	case item.CountChanged:
		return ErrCountChanged
	case item.JobChanged:
		return ErrJobChanged
	case item.Superseded:
		return ErrSuperseded
	}
	return ErrStopped
}

// handleContinuousReturn is called when a continuous handler has returned.
func (h *holder) handleContinuousReturn(it *assignedItem, a *Attempt) {
	h.setRouted(it, false)
	if _, wasStuck := h.stuckAttempts[a]; wasStuck {
		delete(h.stuckAttempts, a)
		h.publishStuckItems()
	}
	if isLogged := a.result.Status == item.Errored || a.result.Status == item.TimedOut; !isLogged && !a.withdrawn.Load() {
		h.Log.Error("a continuous handler returned before its context was cancelled", "job", a.Job, "item", a.Item)
	}
}

// restartOutdatedHandler restarts the item's continuous handler if it has an old registration or parameter.
func (it *assignedItem) restartOutdatedHandler() {
	j := it.job
	for _, state := range it.runStates {
		a := state.attempt
		if a == nil || !a.Continuous {
			continue
		}
		isReplaced := !j.registered && !j.view.Deleted() || a.registration != j.registration && !j.hasPendingSpec
		if isReplaced || a.Active.Parameter != j.env.Active.Parameter || a.Active.ItemParameters[a.Item] != j.env.Active.ItemParameters[a.Item] {
			it.machine.Restart(state.run)
		}
	}
}

// isSpecPending reports whether the spec of j's registration is unpublished or about to be stored. A replaced
// handler keeps running until then, or its successor would start with the old settings and restart again.
func (h *holder) isSpecPending(j *job, view *registry.Job) bool {
	return h.getPublishedDigest(j.name) != j.registration.Digest || h.shouldStoreSpec(j.registration, view, h.servers)
}

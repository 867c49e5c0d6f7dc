package engine

import "context"

// prepareAttempt preallocates an item's next attempt. For a scheduled fire it is called at the claim, so that a
// burst of starts allocates almost nothing and triggers no garbage collection.
func (h *holder) prepareAttempt(it *assignedItem) {
	if it.preparedAttempt != nil && it.preparedAttempt.registration == it.job.registration {
		return
	}
	h.discardPreparedAttempt(it)
	h.preparedCount++
	a := &Attempt{Job: it.job.name, Item: it.index, Session: h.session, registration: it.job.registration, now: h.now, inbox: h.inbox, guard: h.guard, assignedItem: it}
	a.ctx, a.cancel = context.WithCancelCause(h.guard.Context())
	a.call, it.preparedAttempt = a.registration.Prepare(a), a
}

// maxPreparedAttempts bounds that memory. A larger burst triggers a collection anyway.
const maxPreparedAttempts = 1 << 14

func (h *holder) discardPreparedAttempt(it *assignedItem) {
	if it.preparedAttempt != nil {
		h.takePreparedAttempt(it).cancel(nil)
	}
}

func (h *holder) takePreparedAttempt(it *assignedItem) *Attempt {
	a := it.preparedAttempt
	it.preparedAttempt, h.preparedCount = nil, h.preparedCount-1
	return a
}

func (h *holder) startAttempt(state *runState) {
	it, j := state.assignedItem, state.assignedItem.job
	h.prepareAttempt(it)
	a := h.takePreparedAttempt(it)
	a.Count, a.Active, a.Run, a.Request, a.run = j.count, j.env.Active, state.run.Run, state.run.Source, state.run
	a.Token, a.LastSuccess, a.Checkpoint = it.machine.Token(), it.machine.LastSuccess(), it.machine.Checkpoint()
	if a.Continuous = state.run.Continuous; h.metrics != nil && !a.Continuous {
		h.recordStart(a)
	}
	state.attempt = a
	h.runningCount++
	if a.Continuous {
		h.startContinuous(a)
	} else {
		h.runners.add(a, j.getQueue())
	}
	h.clearRecalled(state)
}

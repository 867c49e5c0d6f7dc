package engine

import (
	"slices"

	"github.com/shardjob/shardjob/failover"
	"github.com/shardjob/shardjob/internal/model/item"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/model/slots"
)

// assignedItem is an item that the instance holds or is waiting to acquire.
type assignedItem struct {
	job     *job
	index   int
	removed bool
	routed  bool // it is in Instance.Owners

	pendingAcquisition failover.PendingAcquisition
	acquisition        *acquisition // set from the decision to acquire the item until etcd's response
	machine            *item.Machine
	runStates          []*runState
	preparedAttempt    *Attempt
	lastStartedFire    record.Time // for metrics: the newest scheduled fire that has started or been skipped

	wakeTime       record.Time
	heapIndex      int          // in the timer heap, or -1
	queuedForWrite bool         // in itemWriter.dirtyItems
	pendingReplies []chan error // callers that wait for the next write
}

// runState is the state of a run outside its state machine.
type runState struct {
	assignedItem *assignedItem
	run          *item.Run
	ticket       *slots.Ticket[*runState]
	attempt      *Attempt
	resumeReply  chan error // set while a handler that ended its wait is queued

	backlogTicket *slots.Ticket[*runState]
	recalled      bool // it counts in backlog.recalledCount
	isolated      bool // it is suspected of crashing its holders
}

func (it *assignedItem) getRunState(run *item.Run) *runState {
	for _, state := range it.runStates {
		if state.run == run {
			return state
		}
	}
	it.runStates = append(it.runStates, &runState{assignedItem: it, run: run})
	return it.runStates[len(it.runStates)-1]
}

func (it *assignedItem) removeRunState(state *runState) {
	it.runStates = slices.DeleteFunc(it.runStates, func(other *runState) bool { return other == state })
}

// step advances an item's state machine to the current time, and applies its effects.
func (h *holder) step(it *assignedItem) {
	for repeat := true; repeat; {
		var wakeTime record.Time
		h.effects, wakeTime = it.machine.Step(&it.job.env, h.loopTime, h.effects[:0])
		h.timers.set(it, wakeTime)
		repeat = h.applyEffects(it)
	}
	it.requestCountYields()
	if j := it.job; j.routesHeldItems {
		h.setRouted(it, it.machine.IsAssigned(&j.env))
	}
	if dirty, urgent := it.machine.Dirty(); dirty {
		h.writes.add(it, urgent)
	}
}

// applyEffects reports whether it changed the machine, which must then be stepped again.
func (h *holder) applyEffects(it *assignedItem) (machineChanged bool) {
	for _, effect := range h.effects {
		state := it.getRunState(effect.Run)
		switch effect.Action {
		case item.Enqueue, item.EnqueueIsolated:
			if state.run.Request == "" && state.run.IsFirstAttempt() && state.run.Queued == "" && h.MaxConcurrent > 0 && h.slots.Waiting() >= h.MaxQueue+h.slots.Free() {
				it.machine.Reject(state.run)
				machineChanged = true
			} else {
				state.isolated = effect.Action == item.EnqueueIsolated
				h.enqueue(state, state.run.Queued)
			}
		case item.Dequeue:
			h.dequeue(state)
			it.removeRunState(state)
		case item.Start:
			h.startAttempt(state)
		case item.RequestYield:
			if state.attempt.requestYield(); !it.machine.MayCallHandler(&it.job.env, h.loopTime, state.run) {
				state.attempt.withdrawn.Store(true)
			}
		case item.Cancel:
			h.cancelAttempt(state.attempt, h.toCancelError(effect.Cause))
		}
	}
	return machineChanged
}

// setRouted adds a held item to the routing table, or removes it.
func (h *holder) setRouted(it *assignedItem, isRouted bool) {
	if it.routed == isRouted {
		return
	}
	var token int64
	if it.routed = isRouted; isRouted {
		token = it.machine.Token()
	}
	h.Owners.set(it.job.name, it.job.count, it.index, token)
}

func (h *holder) grantSlots() {
	for ticket := h.slots.Grant(); ticket != nil; ticket = h.slots.Grant() {
		state := ticket.Value
		if state.resumeReply != nil {
			state.endWait(h.loopTime)
		} else {
			state.assignedItem.machine.Admit(state.run)
		}
		h.step(state.assignedItem)
	}
}

// endWait marks a waiting run as running. Its handler resumes once that is stored.
func (state *runState) endWait(now record.Time) {
	it := state.assignedItem
	if !state.attempt.isHandlerCalled.Load() {
		it.machine.SetAttemptStarted(state.run, now)
	}
	it.machine.Wait(state.run, "")
	it.pendingReplies, state.resumeReply = append(it.pendingReplies, state.resumeReply), nil
}

// removeItem drops an item without a write. Its running handlers are cancelled and become orphaned attempts.
func (h *holder) removeItem(it *assignedItem) {
	if it.machine != nil || it.acquisition != nil {
		h.heldCount--
		it.job.heldCount--
	}
	h.setRouted(it, false)
	for _, state := range it.runStates {
		h.dequeue(state)
		if a := state.attempt; a != nil {
			if h.cancelAttempt(a, ErrStopped); a.Continuous {
				a.requestYield()
			}
			a.assignedItem = nil
			h.runningCount--
			h.orphanedAttempts[a] = struct{}{}
			delete(h.stuckAttempts, a)
			h.publishStuckItems()
		}
	}
	h.discardPreparedAttempt(it)
	sendReplies(it.pendingReplies, errAttemptEnded)
	it.removed, it.machine, it.acquisition, it.runStates, it.pendingReplies = true, nil, nil, nil, nil
	h.timers.set(it, 0)
	delete(h.reads.unacquiredItems, it)
	it.job.items.Delete(it.index)
}

func sendReplies(replies []chan error, err error) {
	for _, reply := range replies {
		reply <- err
	}
}

package engine

import (
	"cmp"

	"github.com/shardjob/shardjob/internal/model/admission"
	"github.com/shardjob/shardjob/internal/model/slots"
)

// slotShortage is what a run is queued for while all of Config.MaxConcurrent slots are in use.
const slotShortage = "a slot"

// backlog holds a job's deferred runs, which have no claim and no slot. See jobQueue.
type backlog struct {
	runs          slots.Queue[*runState] // with no limit; it only orders them
	recalledCount int                    // recalled runs that have not reached the jobQueue yet
	shortage      string                 // what the runs are queued for
}

// enqueue queues a run for its next attempt or for the end of its wait. shortage is the resource for
// which the run was deferred, or "". A run never overtakes its job's backlog.
func (h *holder) enqueue(state *runState, shortage string) {
	j := state.assignedItem.job
	if j.backlog == nil && (shortage == "" || shortage == slotShortage) {
		h.enqueueForSlot(state)
		return
	}
	if j.backlog == nil {
		j.backlog, j.env.Limited = &backlog{}, true
		h.backlogs[j.getQueue()] = j
		h.runners.setBacklog(j.queue, admission.Resource(shortage))
	}
	if shortage != slotShortage {
		j.backlog.shortage = cmp.Or(shortage, j.backlog.shortage)
	}
	state.backlogTicket = j.backlog.runs.Add(state, j.name, state.getRank(), false)
	state.setQueued(j.backlog.shortage)
}

func (h *holder) enqueueForSlot(state *runState) {
	state.ticket = h.slots.Add(state, state.assignedItem.job.name, state.getRank(), state.isolated)
	if h.MaxConcurrent > 0 && h.slots.Waiting() > h.slots.Free() {
		state.setQueued(slotShortage)
	}
}

// setQueued stores the resource that a run is queued for, which the job's status shows.
func (state *runState) setQueued(resource string) {
	if state.resumeReply == nil {
		state.assignedItem.machine.SetQueued(state.run, resource)
	} else if state.run.Waiting != resource {
		state.assignedItem.machine.Wait(state.run, resource)
	}
}

func (state *runState) getRank() int {
	jobPriority := state.assignedItem.job.env.Active.Priority
	priority := jobPriority
	if request := state.run.Source; request != nil {
		priority = cmp.Or(request.Priority, jobPriority)
		if state.assignedItem.job.env.Active.Owner() != "" {
			priority = request.Priority // the owner's priority takes precedence, even if it is normal
		}
	}
	return slots.Rank(priority, jobPriority)
}

// dequeue releases a run's slot, and removes it from the slot queue or the backlog.
func (h *holder) dequeue(state *runState) {
	h.slots.Release(state.ticket)
	if j := state.assignedItem.job; state.backlogTicket != nil {
		j.backlog.runs.Release(state.backlogTicket)
		if state.backlogTicket = nil; j.backlog.runs.Waiting() == 0 {
			h.endRecallIfComplete(j)
		}
	}
	h.clearRecalled(state)
}

func (h *holder) receiveFromDispatcher(m *message) {
	switch j := h.backlogs[m.queue]; {
	case j == nil: // the backlog was emptied after the message was sent
	case m.kind == messageRecall:
		h.recallRuns(j, m.count)
	default:
		h.updateShortage(j, m.reason)
	}
}

// recallRuns moves up to count runs of a backlog to the slot queue, from which they are claimed.
func (h *holder) recallRuns(j *job, count int) {
	for range min(count, j.backlog.runs.Waiting()) {
		ticket := j.backlog.runs.Grant()
		j.backlog.runs.Release(ticket)
		state := ticket.Value
		state.backlogTicket = nil
		// An isolated run can wait long for other isolated runs, which must not block the next recall.
		if state.recalled = !state.isolated; state.recalled {
			j.backlog.recalledCount++
		}
		h.enqueueForSlot(state)
	}
	h.endRecallIfComplete(j)
}

// updateShortage changes what the runs in the backlog of j are stored as queued for.
func (h *holder) updateShortage(j *job, shortage string) {
	j.backlog.shortage = shortage
	for _, it := range j.items.All {
		for _, state := range it.runStates {
			if state.backlogTicket != nil {
				state.setQueued(shortage)
			}
		}
		if it.machine != nil {
			h.step(it)
		}
	}
}

// clearRecalled is called when a recalled run has reached the jobQueue or has been dequeued.
func (h *holder) clearRecalled(state *runState) {
	if state.recalled {
		state.recalled = false
		state.assignedItem.job.backlog.recalledCount--
		h.endRecallIfComplete(state.assignedItem.job)
	}
}

func (h *holder) endRecallIfComplete(j *job) {
	if j.backlog.recalledCount > 0 {
		return
	}
	hasBacklog := j.backlog.runs.Waiting() > 0
	if h.runners.endRecall(j.queue, hasBacklog); !hasBacklog {
		j.backlog, j.env.Limited = nil, h.MaxConcurrent > 0
		delete(h.backlogs, j.queue)
	}
}

// countQueued returns the number of runs in the slot queue and in all backlogs.
func (h *holder) countQueued() int {
	count := h.slots.Waiting()
	for _, j := range h.backlogs {
		count += j.backlog.runs.Waiting()
	}
	return count
}

// getUnstartedReason returns the resource that an unstarted attempt was queued for, or "" if the lease guard was
// invalid.
func (m *message) getUnstartedReason() string {
	if m.reason == "" && m.attempt.withdrawn.Load() {
		return string(admission.CPU)
	}
	return m.reason
}

package engine

import (
	"cmp"
	"time"

	"github.com/shardjob/shardjob/internal/model/admission"
	"github.com/shardjob/shardjob/internal/model/item"
)

// jobQueue is one job's FIFO queue of claimed attempts, and its admission state. runners.mu guards it.
//
// A claim says that the run may have started, so an attempt stays here only briefly. One that would
// wait longer is deferred: the holder withdraws its claim and keeps it in the job's backlog. When the
// job is admitted again, the dispatcher recalls a batch of the backlog, which the holder claims anew.
type jobQueue struct {
	admission   admission.Job
	first, last *Attempt
	length      int
	atMostOnce  bool

	next   *jobQueue // in the queueRing
	inRing bool

	shortage       admission.Resource // of the last refusal in this deferralPeriod
	periodStarts   int
	waitingPeriods int // since length was zero

	recall *recallState // nil without a backlog
}

// recallState sizes the batches in which a backlog is recalled.
type recallState struct {
	batchSize   int
	inProgress  bool
	requestedAt time.Time
	arrivedAt   time.Time

	shortage   admission.Resource // as last reported to the holder
	reportedAt time.Time
}

func (q *jobQueue) push(a *Attempt) {
	if q.last == nil {
		q.first = a
	} else {
		q.last.dispatch.next = a
	}
	q.last, q.atMostOnce = a, a.Active.AtMostOnce
	q.length++
}

func (q *jobQueue) pop() *Attempt {
	a := q.first
	q.first, a.dispatch.next = a.dispatch.next, nil
	if q.length--; q.length == 0 {
		q.last, q.waitingPeriods = nil, 0
	}
	return a
}

// isPending reports whether the dispatcher has an attempt to start or a backlog to recall.
func (q *jobQueue) isPending() bool { return q.length > 0 || q.recall != nil && !q.recall.inProgress }

// queueRing is the round-robin order of the jobs.
type queueRing struct {
	first, last *jobQueue
	count       int
}

func (r *queueRing) pushIfPending(q *jobQueue) {
	if q.inRing || !q.isPending() {
		return
	}
	if r.last == nil {
		r.first = q
	} else {
		r.last.next = q
	}
	r.last, q.inRing = q, true
	r.count++
}

func (r *queueRing) pop() *jobQueue {
	q := r.first
	r.first, q.next, q.inRing = q.next, nil, false
	if r.count--; r.count == 0 {
		r.last = nil
	}
	return q
}

// Deferring a run costs two writes, so it must not happen to a burst of quick handlers that is only late.
const (
	deferralInterval = 250 * time.Millisecond
	// maxWaitPeriods is the expected wait, in deferral intervals, above which attempts are deferred.
	maxWaitPeriods = 4
	// maxQuickWaitPeriods replaces it while the instance starts quickStartCount handlers in an interval.
	maxQuickWaitPeriods, quickStartCount = 20, 1000
	// A job with at most shortQueueLength attempts is judged only after maxWaitPeriods.
	shortQueueLength = 64
)

// deferralPeriod is what the dispatcher has observed since deferStalled last acted.
type deferralPeriod struct {
	began      time.Time
	startCount int
	shortage   admission.Resource // of the last refusal of the instance
	// peakStarts is the starts in an interval, as a decaying maximum that outlasts a garbage collection.
	peakStarts int
}

// deferStalled defers the attempts that are not about to start, once in each deferralInterval.
func (r *runners) deferStalled() {
	now, period := r.controller.SampleTime(), r.period
	intervals := int(min(now.Sub(period.began), time.Hour) / deferralInterval)
	if intervals <= 0 {
		return
	}
	peakStarts := max(period.startCount/intervals, period.peakStarts>>intervals)
	r.period = deferralPeriod{began: now, peakStarts: peakStarts}
	totalLength, maxTotalLength := 0, maxWaitPeriods*peakStarts
	if peakStarts >= quickStartCount {
		maxTotalLength = maxQuickWaitPeriods * peakStarts
	}
	for q := r.queues.first; q != nil; q = q.next {
		totalLength += q.length
	}
	for range r.queues.count {
		q := r.queues.pop()
		if q.length > 0 {
			q.waitingPeriods++
		}
		// A crash would report a claimed attempt of an at-most-once job as interrupted.
		mustDefer := q.atMostOnce || q.length > maxWaitPeriods*q.periodStarts &&
			(totalLength > maxTotalLength || q.shortage != "" && (q.length > shortQueueLength || q.waitingPeriods > maxWaitPeriods))
		shortage := cmp.Or(q.shortage, period.shortage)
		if shortage != "" && q.recall != nil {
			r.reportShortage(q, shortage, now)
		}
		if shortage != "" && q.waitingPeriods > 1 && mustDefer {
			for q.length > 0 {
				q.pop().deferFor(shortage)
			}
		}
		q.shortage, q.periodStarts = "", 0
		r.queues.pushIfPending(q)
	}
}

// reportShortage tells the holder that the backlog of q is now queued for another resource. That
// takes a write for each run, so it is rate-limited.
func (r *runners) reportShortage(q *jobQueue, shortage admission.Resource, now time.Time) {
	const minReportInterval = 5 * time.Second
	if state := q.recall; shortage != state.shortage && now.Sub(state.reportedAt) >= minReportInterval {
		state.shortage, state.reportedAt = shortage, now
		r.inbox.post(message{kind: messageShortageChanged, queue: q, reason: string(shortage)})
	}
}

// shortageError is the reply to a resumed attempt that is deferred.
type shortageError struct{ resource admission.Resource }

func (e shortageError) Error() string { return "the run is queued for " + string(e.resource) }

// deferFor returns an attempt to the holder without calling or resuming its handler.
func (a *Attempt) deferFor(shortage admission.Resource) {
	if d := &a.dispatch; d.resumed != nil {
		d.resumed <- shortageError{shortage}
		d.resumed = nil
		return
	}
	a.cancel(nil)
	a.result = item.AttemptResult{Status: item.Unstarted}
	a.inbox.post(message{attempt: a, reason: string(shortage)})
}

// beginRecall asks the holder for the next batch of a backlog. The batch grows while it starts in
// little more time than its claims take, so that their round trip does not limit throughput.
func (r *runners) beginRecall(q *jobQueue) {
	const maxDrainTime, maxBatchSize = 100 * time.Millisecond, 4096
	state, now := q.recall, time.Now()
	roundTrip := state.arrivedAt.Sub(state.requestedAt)
	targetDrainTime := min(4*roundTrip, maxDrainTime)
	if q.atMostOnce {
		targetDrainTime /= 8
	}
	if now.Sub(state.arrivedAt) < targetDrainTime {
		state.batchSize *= 2
	} else {
		state.batchSize /= 2
	}
	state.batchSize = max(1, min(state.batchSize, maxBatchSize, r.controller.WindowRoom(&q.admission)))
	state.inProgress, state.requestedAt = true, now
	r.recallCount++
	r.inbox.post(message{kind: messageRecall, queue: q, count: state.batchSize})
}

// setBacklog says that the holder has a backlog for q, which is queued for shortage.
func (r *runners) setBacklog(q *jobQueue, shortage admission.Resource) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if q.recall == nil {
		q.recall = &recallState{shortage: shortage}
	}
	r.schedule(q)
}

// endRecall says that no recalled run of q is still being claimed, and whether q has a backlog.
func (r *runners) endRecall(q *jobQueue, hasBacklog bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if state := q.recall; state != nil && state.inProgress {
		state.inProgress, state.arrivedAt = false, time.Now()
		r.recallCount--
	}
	if !hasBacklog {
		q.recall = nil
	}
	r.schedule(q)
}

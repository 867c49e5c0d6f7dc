package engine

import (
	"context"
	"runtime"
	"sync"
	"time"

	"github.com/shardjob/shardjob/internal/model/admission"
	"github.com/shardjob/shardjob/internal/model/item"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/wake"
)

const (
	// maxSampleAge is the age at which the dispatcher replaces a sample before it decides on it.
	maxSampleAge = time.Millisecond
	// While nothing is admitted, the dispatcher polls with exponential backoff between these intervals.
	minPollInterval, maxPollInterval = 2 * time.Millisecond, 50 * time.Millisecond
	// maxTurnStarts is how many attempts of one job start in a row while it is admitted. Items that start
	// together return together and share one progress record; strict round-robin doubles the bytes written.
	maxTurnStarts = 128
)

// runners calls the handlers of claimed attempts as admission control allows, round-robin by job.
//
// A goroutine for each attempt would make a burst of quick handlers pay for thousands of stacks, so
// a runner goes on to the next attempt when its handler returns. No attempt waits for a handler:
// while any is queued, one runner is the dispatcher. Only the dispatcher takes samples and waits for
// resources. Once it has an attempt, it starts the next dispatcher and calls the handler.
type runners struct {
	all     sync.WaitGroup
	inbox   *inbox
	measure func(startCount int) admission.Sample
	wake    wake.Signal // for the dispatcher

	mu          sync.Mutex
	controller  admission.Controller
	queues      queueRing // of the jobs that have an attempt or a backlog
	dispatching bool
	sleeping    bool // the dispatcher
	startCount  int  // since the last sample
	turnStarts  int  // consecutive starts of the first job in queues
	recallCount int  // jobs with a recall in progress
	period      deferralPeriod
}

type meterKey struct{}

// WithMeter makes an instance that runs under the returned context take its samples from measure.
// Tests use it to simulate a shortage.
func WithMeter(ctx context.Context, measure func(startCount int) admission.Sample) context.Context {
	return context.WithValue(ctx, meterKey{}, measure)
}

// dispatchState is the part of an Attempt that runners.mu guards.
type dispatchState struct {
	queue     *jobQueue
	next      *Attempt   // in queue
	resumed   chan error // set if the handler has started, and waits in resume
	permit    admission.Permit
	executing bool // permit is valid
	finished  bool
}

// add queues an attempt whose handler is to be called.
func (r *runners) add(a *Attempt, q *jobQueue) {
	r.mu.Lock()
	defer r.mu.Unlock()
	a.dispatch.queue = q
	q.push(a)
	r.schedule(q)
}

// addResumed queues an attempt whose handler has ended a wait. resumed gets nil once the handler may
// continue, or a shortageError.
func (r *runners) addResumed(a *Attempt, resumed chan error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	d := &a.dispatch
	if d.resumed == nil { // otherwise it is still queued from a resume that was cancelled
		d.queue.push(a)
	}
	d.resumed = resumed
	r.schedule(d.queue)
}

// suspend stops counting an attempt whose handler has begun a wait.
func (r *runners) suspend(a *Attempt) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.releasePermit(a, false)
	r.notifyDispatcher()
}

func (r *runners) releasePermit(a *Attempt, returned bool) {
	if d := &a.dispatch; d.executing {
		d.executing = false
		r.controller.Finish(&d.queue.admission, d.permit, returned)
	}
}

func (r *runners) schedule(q *jobQueue) {
	r.queues.pushIfPending(q)
	r.notifyDispatcher()
}

// notifyDispatcher starts or wakes the dispatcher after a change that it may have to act on.
func (r *runners) notifyDispatcher() {
	switch pending, canOverload := r.queues.count > 0, r.controller.CanOverload(); {
	case !r.dispatching && (pending || canOverload):
		r.dispatching = true
		r.all.Go(r.run)
	case r.sleeping && (pending || !canOverload):
		r.sleeping = false
		r.wake.Send()
	}
}

func (r *runners) run() {
	a := r.dispatchNext()
	defer func() {
		if a != nil { // its handler has ended the goroutine
			r.finish(a, false)
		}
	}()
	for ; a != nil; a = r.finish(a, true) {
		a.execute()
	}
}

// finish accounts for a handler's return. If takeNext is set it returns the next attempt, provided
// that the last sample admits it.
func (r *runners) finish(a *Attempt, takeNext bool) (next *Attempt) {
	r.mu.Lock()
	defer r.mu.Unlock()
	a.dispatch.finished = true
	r.releasePermit(a, true)
	if takeNext {
		next, _ = r.admitNext(false)
	}
	r.notifyDispatcher()
	return next
}

// dispatchNext is the dispatcher. It returns an admitted attempt, or nil if there is nothing to wait for.
func (r *runners) dispatchNext() *Attempt {
	r.mu.Lock()
	defer r.mu.Unlock()
	defer func() {
		r.dispatching = false
		r.notifyDispatcher()
	}()
	var pollInterval time.Duration
	for refused := false; r.queues.count > 0 || r.controller.CanOverload(); {
		sampled := refused || !r.controller.IsIdle() && time.Since(r.controller.SampleTime()) > maxSampleAge
		if sampled {
			r.takeSample()
		}
		a, progressed := r.admitNext(sampled)
		if sampled {
			r.deferStalled()
		}
		if a != nil {
			return a
		}
		if refused = !progressed; progressed {
			pollInterval = 0
		} else if sampled {
			r.waitForChange(pollInterval)
			pollInterval = min(max(2*pollInterval, minPollInterval), maxPollInterval)
		}
	}
	return nil
}

func (r *runners) takeSample() {
	startCount := r.startCount
	r.startCount = 0
	r.mu.Unlock()
	sample := r.measure(startCount)
	r.mu.Lock()
	r.controller.Observe(sample)
}

// waitForChange sleeps until notifyDispatcher or for pollInterval. With zero it only yields to the
// runnable goroutines, most of which block at once if they are handlers that wait.
func (r *runners) waitForChange(pollInterval time.Duration) {
	if r.queues.count == 0 {
		if !r.controller.CanOverload() {
			return
		}
		pollInterval = tick
	}
	r.sleeping = pollInterval > 0
	r.mu.Unlock()
	if pollInterval == 0 {
		runtime.Gosched()
	} else {
		select {
		case <-r.wake:
		case <-time.After(pollInterval):
		}
	}
	r.mu.Lock()
	r.sleeping = false
}

// admitNext serves the first job that is admitted. It returns an attempt if the caller must call a handler, and
// reports whether it started or resumed one. Unless sampled is set, the controller has only an estimate: then only
// the job whose turn it is gets checked, and a refusal does not end that turn.
func (r *runners) admitNext(sampled bool) (a *Attempt, progressed bool) {
	if r.queues.count == 0 {
		return nil, false
	}
	if shortage := r.controller.CheckInstance(0); shortage != "" {
		r.period.shortage = shortage
		return nil, false
	}
	for remaining := r.queues.count; remaining > 0 && !progressed; remaining-- {
		q := r.queues.first
		switch shortage := r.controller.CheckJob(&q.admission); {
		case shortage != "":
			q.shortage = shortage
		case q.length > 0:
			a, progressed = r.admit(q), true
		case q.isPending() && r.controller.CheckInstance(r.recallCount) == "":
			r.beginRecall(q)
		}
		if !sampled && !progressed {
			break
		}
		if r.turnStarts++; !progressed || q.length == 0 || r.turnStarts >= maxTurnStarts {
			r.turnStarts = 0
			r.queues.pushIfPending(r.queues.pop())
		}
	}
	return a, progressed
}

// admit removes the first attempt of q and counts it as executing. It returns nil if the attempt's
// handler has started already.
func (r *runners) admit(q *jobQueue) *Attempt {
	a := q.pop()
	d := &a.dispatch
	if !d.executing && !d.finished {
		d.permit, d.executing = r.controller.Start(&q.admission), true
		r.startCount++
		q.periodStarts++
		r.period.startCount++
	}
	if d.resumed == nil {
		return a
	}
	d.resumed <- nil
	d.resumed = nil
	return nil
}

func (a *Attempt) execute() {
	// A handler that ends its goroutine, as t.Fatal does, leaves this in place.
	a.result = item.AttemptResult{Status: item.Errored, Message: "the handler's goroutine exited"}
	started := a.now()
	defer func() {
		a.cancel(nil)
		ended := a.now()
		a.result.HasWaited, a.result.HandlerStarted = a.hasWaited.Load(), a.handlerStarted
		if a.result.Started, a.result.Ended = record.At(started), record.At(ended); a.result.Status != item.Unstarted {
			a.metrics.ObserveAttempt(started, ended)
		}
		a.inbox.post(message{attempt: a})
	}()
	if a.guard.Valid() && !a.withdrawn.Load() {
		a.metrics.ObserveStart(started, a.dueTime)
		a.result = a.call(a.ctx)
	} else {
		a.result.Status = item.Unstarted
	}
}

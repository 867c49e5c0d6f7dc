package workflow

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/tracecontext"
	"github.com/shardjob/shardjob/internal/workflowstore"
)

const (
	// saveDelay is how long step changes are batched before they are stored. They can be rebuilt from the steps'
	// requests and outcomes, so no step waits for this write.
	saveDelay = 100 * time.Millisecond
	// stopGracePeriod is how long a stopped run waits for its steps to end.
	stopGracePeriod = 10 * time.Second
	// maxConcurrentCalls limits a run's concurrent etcd commands.
	maxConcurrentCalls = 32

	stoppedMessage = "the workflow was stopped"
)

// driver executes the decisions of a runStateMachine. Each open step has a goroutine, which sends events to the
// goroutine that owns the state machine.
type driver struct {
	*attempt
	*runStateMachine
	events         chan stepEvent
	openSteps      map[int]*openStep
	stepGoroutines sync.WaitGroup
	// First attempts and retries have separate semaphores, so that failing steps block no others.
	callSemaphore, retrySemaphore chan struct{}

	timeout        <-chan time.Time // nil without Graph.Timeout
	timeoutMessage string
	stopped        bool
	lastWaitReason string
}

type openStep struct {
	cancel     context.CancelFunc
	waitReason string
}

// stepEvent reports a step's wait reason, its request, or its end.
type stepEvent struct {
	step       int
	waitReason string
	run        *workflowstore.StepRun
	ended      bool
	adopted    bool // run has results of an operator's rerun
}

func newDriver(a *attempt, flow *workflowstore.Run) *driver {
	d := &driver{
		attempt: a, events: make(chan stepEvent), openSteps: map[int]*openStep{},
		callSemaphore: make(chan struct{}, maxConcurrentCalls), retrySemaphore: make(chan struct{}, maxConcurrentCalls),
	}
	haltReason := ""
	if timeout := flow.Plan.Graph.Timeout.D(); timeout > 0 {
		remaining := time.Until(flow.Head.Started.Add(timeout).Time())
		d.timeout, d.timeoutMessage = time.After(remaining), fmt.Sprintf("the workflow timed out after %v", timeout)
		if remaining <= 0 {
			haltReason = d.timeoutMessage
		}
	}
	d.runStateMachine = newRunStateMachine(flow, haltReason)
	for i, run := range flow.Steps { // persist the states that ReadRun rebuilt from outcomes
		if a.shard.Recovered && run.State != "" && !run.Kept {
			d.unsavedSteps[i] = struct{}{}
		}
	}
	return d
}

// run drives the workflow run to its end and stores the result. An error means that the run is still open.
func (d *driver) run(ctx context.Context) error {
	// A stop cancels ctx, but the steps must still be stopped and awaited.
	driverCtx, cancel := context.WithCancel(tracecontext.With(context.WithoutCancel(ctx), d.Plan.Trace))
	err := d.runEventLoop(ctx, driverCtx)
	cancel()
	d.stepGoroutines.Wait()
	if err != nil {
		if errors.Is(err, shardjob.ErrYield) {
			_ = d.saveSteps(context.WithoutCancel(ctx), false) // the next driver can rebuild the state
		}
		return err
	}
	head := &d.Head
	head.State, head.Message, head.Ended, head.Bytes = record.Succeeded, d.describeFailure(), record.At(time.Now()), d.Bytes()
	switch {
	case d.stopped:
		head.State, head.Message = record.Stopped, stoppedMessage
		_ = d.saveSteps(context.WithoutCancel(ctx), true) // on failure, the next run closes it
		return nil
	case d.haltReason != "":
		head.State, head.Message = record.TimedOut, d.haltReason
	case d.firstFailed != nil:
		head.State = record.Failed
	}
	return d.retryOperation(ctx, func() error { return d.saveSteps(ctx, true) })
}

func (d *driver) runEventLoop(ctx, driverCtx context.Context) error {
	var save, grace <-chan time.Time
	cancelled := ctx.Done()
	for d.remainingCount > 0 {
		if ctx.Err() != nil && !d.stopped {
			if cause := context.Cause(ctx); !errors.Is(cause, shardjob.ErrStopped) && !errors.Is(cause, shardjob.ErrSuperseded) {
				return cause
			}
			d.stopped, cancelled, grace = true, nil, time.After(stopGracePeriod)
			d.haltRun(stoppedMessage)
			continue
		}
		d.applyEffects(driverCtx)
		select {
		case e := <-d.events:
			if d.handleStepEvent(e); e.adopted {
				// No request of this run records the result, and later steps read it from the store.
				if err := d.retryOperation(ctx, func() error { return d.saveSteps(ctx, false) }); err != nil && ctx.Err() == nil {
					return err
				}
			}
			if save == nil && !d.stopped {
				save = time.After(saveDelay)
			}
		case <-save:
			d.updateWaitReason()
			if err := d.saveSteps(ctx, false); errors.Is(err, etcdkv.ErrFenced) && ctx.Err() == nil {
				return err
			}
			save = nil // after any other error, the next save includes these steps
		case <-d.timeout:
			d.haltRun(d.timeoutMessage)
		case <-cancelled:
		case <-grace:
			return nil
		}
	}
	return nil
}

// applyEffects starts and stops the steps that the state machine has queued.
func (d *driver) applyEffects(driverCtx context.Context) {
	for _, i := range d.stepsToStart {
		n := &d.nodes[i]
		stepCtx, cancel := context.WithCancel(driverCtx)
		d.openSteps[i] = &openStep{cancel: cancel}
		if n.stopping {
			cancel()
		}
		s := &stepRunner{driver: d, index: i, step: n.Step, job: n.Job(d.Job), requestID: d.Head.StepRequest(d.Job, n.Name), run: *n.run, call: d.buildCall(i)}
		d.stepGoroutines.Go(func() { s.runStep(driverCtx, stepCtx) })
	}
	for _, i := range d.stepsToStop {
		d.openSteps[i].cancel()
	}
	d.stepsToStart, d.stepsToStop = nil, nil
}

func (d *driver) handleStepEvent(e stepEvent) {
	open := d.openSteps[e.step]
	switch open.waitReason = e.waitReason; {
	case e.ended:
		open.cancel()
		delete(d.openSteps, e.step)
		d.handleEnded(e.step, *e.run)
	case e.run != nil:
		d.handleRequested(e.step, *e.run)
	}
}

func (d *driver) saveSteps(ctx context.Context, withHead bool) error {
	err := d.writer.saveSteps(ctx, d.Run, slices.Collect(maps.Keys(d.unsavedSteps)), withHead)
	if err == nil {
		clear(d.unsavedSteps)
	}
	return err
}

// updateWaitReason reports the open steps that are not blocked, and the first that is. Settings.IsRunningSteps in
// package record parses the text.
func (d *driver) updateWaitReason() {
	var names []string
	text := ""
	for _, i := range slices.Sorted(maps.Keys(d.openSteps)) {
		if reason := d.openSteps[i].waitReason; reason == "" {
			names = append(names, d.nodes[i].Name)
		} else if text == "" {
			text = fmt.Sprintf("step %s, which waits for %s", d.nodes[i].Name, reason)
		}
	}
	if text == "" {
		text = record.FormatNames("step", names)
	} else if len(names) > 0 {
		text = record.FormatNames("step", names) + ", and waiting for " + text
	}
	if text != d.lastWaitReason {
		d.lastWaitReason = text
		d.setWaitReason(text)
	}
}

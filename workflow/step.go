package workflow

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/workflowstore"
)

const (
	// A running step's wait reason is polled with a backoff from minPollInterval to maxPollInterval.
	minPollInterval = time.Second
	maxPollInterval = 30 * time.Second
	// stopPropagationTimeout is how long a stop of the workflow may take to reach its driver. The wait ends sooner
	// unless the instance stalls, or a stop of another run is open for that run's stopGracePeriod.
	stopPropagationTimeout = 2 * stopGracePeriod
)

// stepRunner executes one step, from its request to its outcome. It uses only the driver's attempt and channels.
type stepRunner struct {
	driver         *driver
	index          int
	step           workflowstore.Step
	job, requestID string
	run            workflowstore.StepRun
	call           *workflowstore.Call
	adopted        bool // run has results of an operator's rerun
}

// runStep reports the step's end unless driverCtx is done first. If only stepCtx is done, it stops the step.
func (s *stepRunner) runStep(driverCtx, stepCtx context.Context) {
	d := s.driver
	if s.followRename(); s.run.State != record.Running {
		s.requestStep(driverCtx, stepCtx)
	}
	if s.run.State == record.Running {
		s.sendEvent(driverCtx, stepEvent{run: new(s.run), adopted: s.adopted})
		s.waitForEnd(stepCtx, func(waitReason string) bool {
			s.sendEvent(driverCtx, stepEvent{waitReason: waitReason})
			return true
		})
	}
	if s.run.State == record.Stopped {
		d.waitForWorkflowStop(stepCtx)
	}
	if s.run.State == record.Running && driverCtx.Err() == nil {
		_ = d.retryOperation(driverCtx, func() error { // the step is awaited even if the stop fails
			return callWithSemaphore(driverCtx, d.callSemaphore, func() error {
				s.followRename()
				return d.stopStep(driverCtx, s.job, s.requestID)
			})
		})
		// Without an instance nothing runs, and the stop request remains for the next instance.
		if s.waitForEnd(driverCtx, func(waitReason string) bool { return waitReason != workflowstore.FormatNoInstanceReason(s.job) }); !s.run.HasEnded() {
			s.run.State, s.run.Ended = record.Stopped, record.At(time.Now())
		}
	}
	s.sendEvent(driverCtx, stepEvent{run: &s.run, ended: true, adopted: s.adopted})
}

// followRename replaces the name of the step's job if that job was renamed, and reports whether it has. A run keeps its
// graph, which can have the former name of a workflow that it calls.
func (s *stepRunner) followRename() bool {
	previous := s.job
	s.job = s.driver.host.Env().Cache.ResolveJob(previous).Name
	return s.job != previous
}

func (s *stepRunner) sendEvent(driverCtx context.Context, e stepEvent) {
	if e.step = s.index; driverCtx.Err() == nil {
		select {
		case s.driver.events <- e:
		case <-driverCtx.Done():
		}
	}
}

// callWithSemaphore calls operation while it holds a permit of semaphore.
func callWithSemaphore(ctx context.Context, semaphore chan struct{}, operation func() error) error {
	select {
	case semaphore <- struct{}{}:
		defer func() { <-semaphore }()
		if ctx.Err() == nil {
			return operation()
		}
	case <-ctx.Done():
	}
	return context.Cause(ctx)
}

// requestStep retries the step's request until it is stored or stepCtx is done.
func (s *stepRunner) requestStep(driverCtx, stepCtx context.Context) {
	d := s.driver
	parameter := record.Encode(s.call)
	if err := validateCall(s.step, s.call, parameter); err != nil {
		s.run.State, s.run.Message, s.run.Ended = record.Failed, err.Error(), record.At(time.Now())
		return
	}
	var retryDelay backoff.Backoff
	lastReason := ""
	for semaphore := d.callSemaphore; stepCtx.Err() == nil && s.run.State == ""; semaphore = d.retrySemaphore {
		_ = callWithSemaphore(stepCtx, semaphore, func() error { // the loop condition checks stepCtx
			err := s.adoptLateReruns(driverCtx, stepCtx)
			if err == nil && !s.run.Passed() {
				var request admin.Request
				if request, err = s.submitRequest(driverCtx, parameter); err == nil {
					s.run.ApplyRequest(toStoredRequest(request), nil)
				}
			}
			if err == nil {
				return nil
			}
			if s.followRename() {
				return nil
			}
			if reason := describeRequestError(s.job, err); reason != lastReason {
				lastReason = reason
				s.sendEvent(driverCtx, stepEvent{waitReason: reason})
			}
			if semaphore == d.retrySemaphore {
				retryDelay.Wait(stepCtx)
			}
			return nil
		})
	}
	if s.run.State == "" && lastReason != "" { // a failed request may still have been stored
		_ = d.retryOperation(driverCtx, func() error {
			request, outcome, err := d.store.ReadRequest(driverCtx, s.job, s.requestID)
			if err == nil {
				s.run.ApplyRequest(request, outcome)
			} else if !errors.Is(err, admin.ErrNoRequest) {
				return err
			}
			return nil
		})
	}
}

// adoptLateReruns adopts an operator's reruns from after the start of this run. The step has then
// either passed, or is still to be requested.
func (s *stepRunner) adoptLateReruns(driverCtx, stepCtx context.Context) error {
	run := s.run
	adopted, err := s.driver.adoptReruns(stepCtx, s.job, &run, func(reason string) { s.sendEvent(driverCtx, stepEvent{waitReason: reason}) })
	if s.adopted = s.adopted || adopted; run.Passed() {
		s.run = run
	} else {
		s.run.First, s.run.Outputs = run.First, run.Outputs
	}
	return err
}

func describeRequestError(job string, err error) string {
	if errors.Is(err, admin.ErrNoJob) {
		return workflowstore.FormatNoInstanceReason(job)
	}
	return fmt.Sprintf("its request to be accepted (%v)", err)
}

// submitRequest triggers the step. If the step ran in the run that this one resumes, only the items, or the called
// workflow's steps, that did not succeed run again.
func (s *stepRunner) submitRequest(ctx context.Context, parameter string) (admin.Request, error) {
	a := s.driver.attempt
	if s.run.First != "" {
		if can, err := a.canRerun(ctx, s.job, s.run.First); err != nil {
			return admin.Request{}, err
		} else if can {
			return a.client.Rerun(ctx, s.job, admin.RerunOptions{ID: s.requestID, Request: s.run.First})
		}
	}
	return a.client.Trigger(ctx, s.job, admin.TriggerOptions{
		ID: s.requestID, Parameter: parameter, FireTime: a.shard.FireTime,
		Priority: cmp.Or(a.request.Priority, a.job.Active.Priority), Beside: a.request.Parallel > 1 || s.call.AllowsOverlap,
	})
}

// canRerun reports whether a job still knows which items of a request did not succeed.
func (a *attempt) canRerun(ctx context.Context, job, request string) (bool, error) {
	_, outcome, err := a.store.ReadRequest(ctx, job, request)
	if outcome == nil {
		if errors.Is(err, admin.ErrNoRequest) {
			err = nil
		}
		return false, err
	}
	status, err := a.client.Job(ctx, job)
	if err != nil {
		return false, err
	}
	fires, err := a.client.Fires(ctx, job, admin.Query{Request: request, Limit: 1})
	if len(fires) == 0 || !fires[0].State.Final() {
		return false, err
	}
	// The fire is complete, so an unreadable page belongs to another fire.
	return fires[0].State != admin.Succeeded && fires[0].Count == status.Settings.Shards, nil
}

// waitForEnd records the step's outcome, unless ctx is done first. It passes each change of readWaitReason's result
// to shouldContinue, and returns early if that returns false.
func (s *stepRunner) waitForEnd(ctx context.Context, shouldContinue func(waitReason string) bool) {
	d := s.driver
	ctx, cancel := context.WithCancel(ctx)
	var poller sync.WaitGroup
	poller.Go(func() {
		lastReason := ""
		for interval := minPollInterval; backoff.Sleep(ctx, interval); interval = min(2*interval, maxPollInterval) {
			reason, err := s.readWaitReason(ctx)
			if err == nil && reason != lastReason { // an error is retried at the next poll
				if lastReason, interval = reason, minPollInterval; !shouldContinue(reason) {
					cancel()
				}
			}
		}
	})
	_ = d.waitForOutcome(ctx, s.job, &s.run) // it fails only when ctx is done
	cancel()
	poller.Wait()
}

// readWaitReason returns what keeps the step's request from running: no instance, a pause, or "".
func (s *stepRunner) readWaitReason(ctx context.Context) (string, error) {
	cache := s.driver.host.Env().Cache
	if !cache.Servers().HasJob(s.job) {
		return workflowstore.FormatNoInstanceReason(s.job), nil
	}
	job, _ := cache.Job(s.job)
	return s.driver.store.ReadStepPause(ctx, s.job, job.Active, s.requestID)
}

// waitForOutcome records in run the outcome of its request.
func (a *attempt) waitForOutcome(ctx context.Context, job string, run *workflowstore.StepRun) error {
	var ended admin.Outcome
	var err error
	_ = a.retryOperation(ctx, func() error { // the result is in err
		if ended, err = a.client.Wait(ctx, job, run.Request); etcdkv.IsAccessDenied(err) {
			return err
		}
		return nil
	})
	switch {
	case err == nil:
		outcome := &record.Outcome{State: ended.State, Ended: record.At(ended.Ended), StateCounts: ended.Tally, Message: ended.Message, Outputs: map[int]record.Bytes{}}
		for item, output := range ended.Outputs {
			outcome.Outputs[item] = output
		}
		run.ApplyRequest(toStoredRequest(ended.Request), outcome)
	case errors.Is(err, admin.ErrNoRequest):
		run.State, run.Message, run.Ended = record.Interrupted, "its request was deleted, or its outcome was trimmed before the workflow saw it", record.At(time.Now())
	case etcdkv.IsDecodeError(err):
		run.State, run.Message, run.Ended = record.Interrupted, err.Error(), record.At(time.Now())
	default:
		return err
	}
	return nil
}

func toStoredRequest(r admin.Request) *record.Request {
	return &record.Request{ID: r.ID, Kind: record.Kind(r.Kind), Created: record.At(r.Created), Count: r.Count, Items: r.Items, Parameter: r.Parameter}
}

// stopStep stops a step's request. An ended request is no error.
func (a *attempt) stopStep(ctx context.Context, job, request string) error {
	_, err := a.client.Stop(ctx, job, admin.StopOptions{Request: request})
	if errors.Is(err, admin.ErrNoRequest) || errors.Is(err, admin.ErrNoJob) {
		return nil
	}
	return err
}

// waitForWorkflowStop waits for an open stop of the workflow to cancel ctx. admin.Stop also stops the steps, and
// treating their end as a failure would start the OnFailure steps.
func (a *attempt) waitForWorkflowStop(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, stopPropagationTimeout)
	defer cancel()
	job, _ := a.client.Job(ctx, a.job.Name) // after an error, the step counts as stopped individually
	for _, request := range job.Requests {
		if request.Kind == string(record.KindStop) {
			_, _ = a.client.Wait(ctx, job.Name, request.ID) // likewise
		}
	}
}

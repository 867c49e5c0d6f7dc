package workflow

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/engine"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/status"
	"github.com/shardjob/shardjob/internal/workflowstore"
	"github.com/shardjob/shardjob/registry"
)

// executor is the extension that drives the runs of all workflows of one scheduler.
type executor struct {
	host       *engine.Host
	client     *admin.Client
	store      workflowstore.Store
	runs       engine.Prefix
	byteBudget atomic.Int64 // cache of getByteBudget
}

// attachExecutor returns the executor of sched.
func attachExecutor(sched *shardjob.Scheduler) (*executor, error) {
	config := sched.Config()
	client, err := admin.New(admin.Config{Etcd: config.Etcd, Namespace: config.Namespace, MaxTxnOps: config.MaxTxnOps, EtcdQuotaBytes: config.EtcdQuotaBytes})
	if err != nil {
		return nil, err
	}
	(*status.Reader)(client).Registry().Actor = nil // steps' requests are not commands, and get no audit entry
	return engine.Attach(sched.ExtensionHost(), &executor{client: client})
}

// Init implements engine.Extension. Each new run prunes the old ones, so the leader needs no retention rule.
func (e *executor) Init(host *engine.Host) error {
	e.host, e.store, e.runs = host, workflowstore.Store{Registry: host.Registry}, host.RegisterPrefix(workflowstore.KeyPrefix)
	return nil
}

// attempt is one holder's execution of one workflow run.
type attempt struct {
	*executor
	shard         *shardjob.Shard
	setWaitReason func(string)

	// Set by loadState.
	job            *registry.Job
	request        record.Request // zero for a scheduled fire
	writer         *runWriter
	heads          []*workflowstore.Head
	trimmedThrough record.Time
}

// permanentError is a failure that a retry cannot fix.
type permanentError struct{ error }

// errRunEnded makes Shard.Wait return without queueing for a slot, which an ended run does not need.
var errRunEnded = errors.New("the workflow run has ended")

func getRunID(s *shardjob.Shard) workflowstore.RunID {
	return workflowstore.RunID{Fire: record.At(s.FireTime), Request: s.Request}
}

// handleRun is the handler of a workflow's job.
func (e *executor) handleRun(ctx context.Context, s *shardjob.Shard) error {
	var endedRun *workflowstore.Run
	err := s.Wait(ctx, func(waitCtx context.Context, setWaitReason func(string)) error {
		setWaitReason("its steps")
		a := &attempt{executor: e, shard: s, setWaitReason: setWaitReason}
		var flow *workflowstore.Run
		err := a.retryOperation(waitCtx, func() (err error) {
			flow, err = a.openRun(waitCtx)
			return err
		})
		if err == nil && !flow.Head.State.Final() {
			err = newDriver(a, flow).run(waitCtx)
		}
		if err != nil {
			return err
		}
		endedRun = flow
		return errRunEnded
	})
	if endedRun != nil {
		return getHandlerResult(endedRun, s)
	}
	if errors.Is(err, etcdkv.ErrFenced) {
		return shardjob.ErrYield
	}
	return err
}

// getHandlerResult returns the handler's result for flow, which has ended.
func getHandlerResult(flow *workflowstore.Run, s *shardjob.Shard) error {
	switch flow.Head.State {
	case record.Succeeded:
		if i := slices.IndexFunc(flow.Plan.Graph.Steps, func(s workflowstore.Step) bool { return s.Name == flow.Plan.Graph.Output }); i >= 0 {
			return s.SetOutput(flow.Steps[i].Outputs[0])
		}
		return nil
	case record.TimedOut:
		return &engine.TimeoutError{Err: errors.New(flow.Head.Message)}
	}
	return errors.New(flow.Head.Message)
}

// wrapWaitFor skips waitFor for a run that has already begun. It returns nil for a nil waitFor.
func (e *executor) wrapWaitFor(waitFor shardjob.Handler) shardjob.Handler {
	if waitFor == nil {
		return nil
	}
	return func(ctx context.Context, s *shardjob.Shard) error {
		var heads []*workflowstore.Head
		if s.Recovered {
			err := (&attempt{shard: s}).retryOperation(ctx, func() (err error) {
				heads, _, err = e.store.ReadHeads(ctx, s.Job)
				return err
			})
			if err != nil {
				return err
			}
		}
		if slices.ContainsFunc(heads, func(head *workflowstore.Head) bool { return head.RunID == getRunID(s) }) {
			return nil
		}
		return e.wrapWithInput(waitFor, "")(ctx, s)
	}
}

// retryOperation repeats operation until it succeeds, fails permanently or ctx is done.
func (a *attempt) retryOperation(ctx context.Context, operation func() error) error {
	logged := false
	return backoff.Retry{IsPermanent: isPermanentError, Report: func(err error) {
		if err != nil && !logged {
			logged = true
			a.shard.Logger().Warn("workflow state operation failed; retrying", "error", err)
		}
	}}.Do(ctx, operation)
}

func isPermanentError(err error) bool {
	return errors.Is(err, etcdkv.ErrFenced) || errors.Is(err, shardjob.ErrYield) ||
		errors.As(err, new(permanentError)) || etcdkv.IsDecodeError(err)
}

// openRun returns the stored run, and creates it if it is new.
func (a *attempt) openRun(ctx context.Context) (*workflowstore.Run, error) {
	if err := a.loadState(ctx); err != nil {
		return nil, err
	}
	flow, err := a.store.ReadRun(ctx, a.job.Name, getRunID(a.shard))
	switch {
	case err != nil:
		return nil, err
	case flow == nil:
	case flow.Head.State != record.Pending && flow.Head.RequestRev == a.request.Rev && flow.Head.Epoch == a.job.Active.Counts[0].Epoch:
		return flow, nil
	default: // partially created, or left by an older request with the same ID
		if err := a.writer.deleteRuns(ctx, &flow.Head); err != nil {
			return nil, err
		}
	}
	if err := a.pruneRuns(ctx); err != nil {
		return nil, err
	}
	if flow, err = a.planRun(ctx); err != nil {
		return nil, err
	}
	flow.Plan.Trace.Parent, flow.Plan.Trace.State = a.shard.TraceContext()
	flow.Plan.Call.AllowsOverlap = a.shard.AllowsOverlap()
	return flow, a.createRun(ctx, flow)
}

// loadState reads the workflow's job. It reads the heads before the item, so that an open head whose run the item
// lacks is known to have no driver.
func (a *attempt) loadState(ctx context.Context) (err error) {
	reg, s := a.store, a.shard
	if a.heads, a.trimmedThrough, err = reg.ReadHeads(ctx, s.Job); err != nil {
		return err
	}
	cache, err := reg.Snapshot(ctx, s.Job)
	if err != nil {
		return err
	}
	a.job, _ = cache.Job(s.Job)
	if request := a.job.Request(s.Request); request != nil {
		a.request = *request
	}
	switch {
	case a.job.Active == nil || a.request.ID != s.Request:
		return fmt.Errorf("the settings of job %q or its request %q were deleted", s.Job, s.Request) // the engine is about to cancel the run
	case a.job.Active.Paused && a.job.Reconciled && !a.request.WhilePaused:
		return shardjob.ErrYield
	}
	a.writer, err = a.newRunWriter(ctx, a.job, s.Token)
	return err
}

// planRun builds a new run.
func (a *attempt) planRun(ctx context.Context) (*workflowstore.Run, error) {
	flow := &workflowstore.Run{Job: a.job.Name, Head: workflowstore.Head{
		RunID: getRunID(a.shard), Epoch: a.job.Active.Counts[0].Epoch, RequestRev: a.request.Rev, Origin: a.request.ID,
		StepSeed: a.request.SourceRevision,
	}}
	if record.IsStartOnRequest(a.request.ID) { // the ID is never reused, and a restored namespace stores it at another revision
		flow.Head.StepSeed = 1
	}
	flow.Plan.Call = workflowstore.ParseCall(a.shard.Parameter)
	flow.Plan.Call.Parameter = cmp.Or(flow.Plan.Call.Parameter, a.job.Active.Parameter)
	flow.Plan.Call.Zone = cmp.Or(flow.Plan.Call.Zone, a.shard.TimeZone)
	if a.request.Kind == record.KindRerun {
		flow.Head.Origin = a.request.Of
		previous, err := a.readPreviousRun(ctx, &flow.Head)
		switch {
		case err != nil:
			return nil, err
		case previous != nil && !a.request.All:
			recordTaskDigests(previous)
			adopted, err := a.adoptAllReruns(ctx, previous)
			if err != nil {
				return nil, err
			}
			flow.Plan, flow.Steps = previous.Plan, getResumedSteps(previous, adopted)
			flow.Plan.Resumes = &previous.Head.RunID
			return flow, nil
		case previous != nil:
			flow.Plan.Call = previous.Plan.Call
		case !a.request.All && flow.Head.Fire <= a.trimmedThrough:
			return nil, permanentError{errors.New("the run cannot be resumed, because its step results are no longer stored; rerun all steps, or start from a step")}
		}
	}
	graph, err := workflowstore.DecodeGraph(a.job.Active.Annotations)
	if err == nil && graph == nil {
		err = fmt.Errorf("job %q has no workflow graph: most of its instances register it as a plain job", a.job.Name)
	}
	if err == nil {
		flow.Plan.Graph = *graph
		flow.Steps, err = graph.InitialStepRuns(flow.Plan.Call.From)
	}
	if size := len(record.Encode(&flow.Plan.Call)); size > workflowstore.MaxCall {
		err = fmt.Errorf("the run's parameter has %d bytes as JSON, and the limit is %d", size, workflowstore.MaxCall)
	}
	if err != nil {
		return nil, permanentError{err}
	}
	return flow, nil
}

// readPreviousRun returns the last run of the fire that head repeats, or nil. It waits for that run's steps that are
// still stopping, because they can still succeed.
func (a *attempt) readPreviousRun(ctx context.Context, head *workflowstore.Head) (*workflowstore.Run, error) {
	last := findLastRun(a.heads, head)
	if last == nil {
		return nil, nil
	}
	flow, err := a.store.ReadRun(ctx, a.job.Name, last.RunID)
	for i := 0; err == nil && flow != nil && i < len(flow.Steps); i++ {
		if step, run := flow.Plan.Graph.Steps[i], &flow.Steps[i]; run.State == record.Running || run.State == record.Stopped {
			a.setWaitReason(fmt.Sprintf("step %s of the previous run to end", step.Name))
			err = a.waitForOutcome(ctx, step.Job(flow.Job), run)
		}
	}
	return flow, err
}

// findLastRun returns the last run of head's fire that has begun, other than head, or nil.
func findLastRun(heads []*workflowstore.Head, head *workflowstore.Head) (last *workflowstore.Head) {
	for _, h := range heads {
		if h.Fire == head.Fire && h.Origin == head.Origin && h.RunID != head.RunID && h.State != record.Pending && (last == nil || h.Started >= last.Started) {
			last = h
		}
	}
	return last
}

// createRun stores a new run. Its head stays Pending until the skipped and kept steps are stored.
func (a *attempt) createRun(ctx context.Context, flow *workflowstore.Run) error {
	var initializedSteps []int
	for i, run := range flow.Steps {
		if run.State != "" || run.First != "" || run.Origin.Request != "" {
			initializedSteps = append(initializedSteps, i)
		}
	}
	flow.Head.State, flow.Head.Started = record.Running, record.At(time.Now())
	if len(initializedSteps) == 0 {
		return a.writer.createRun(ctx, flow)
	}
	pending := *flow
	pending.Head.State = record.Pending
	if err := a.writer.createRun(ctx, &pending); err != nil {
		return err
	}
	return a.writer.saveSteps(ctx, flow, initializedSteps, true)
}

// validateCall returns an error if the step cannot be requested with call.
func validateCall(step workflowstore.Step, call *workflowstore.Call, parameter string) error {
	switch {
	case len(parameter) > workflowstore.MaxCall:
		return fmt.Errorf("the run's parameter and its parents' outputs have %d bytes as JSON, and the limit is %d", len(parameter), workflowstore.MaxCall)
	case step.Workflow == "":
	case slices.Contains(call.Callers, step.Workflow):
		return fmt.Errorf("workflows call each other in a cycle: %s -> %s", strings.Join(call.Callers, " -> "), step.Workflow)
	}
	return nil
}

package fanout

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/engine"
	"github.com/shardjob/shardjob/internal/errorlog"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/fanoutstore"
	"github.com/shardjob/shardjob/internal/model/item"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/wake"
	"github.com/shardjob/shardjob/internal/workflowstore"
	"github.com/shardjob/shardjob/registry"
)

const (
	// slotReleaseDelay is how long an item without a task keeps its slot.
	slotReleaseDelay = time.Second
	// yieldRetryDelay follows an ErrYield that nothing asked for.
	yieldRetryDelay = time.Second
	// maxCrashedTasks is how many tasks of a round may reach the crash limit before crashes also count for its items.
	maxCrashedTasks = 3
	// minStateCount is the number of fires whose state is kept, unless Job.History is larger.
	minStateCount = 1000
	// maxLoggedFailures is how many failed tasks an item logs in a minute.
	maxLoggedFailures = 100
	maxMessageBytes   = 1 << 10
	// skippedResult is stored for a skipped task.
	skippedResult = "null"
)

// errEnded ends a Shard.Wait without taking a slot again.
var errEnded = errors.New("the fan-out has ended")

var errSecondFanOut = shardjob.NoRetry(errors.New("the handler calls a second fan-out after or inside the first, but a fire has one plan; run each as its own job or step"))

// worker is one attempt of one item. It runs the tasks that its coordinator has claimed.
type worker struct {
	*handler
	shard   *shardjob.Shard
	attempt *engine.Attempt
	id      fanoutstore.ID
	round   fanoutstore.Round
	// isRestart is set if the worker's request discards the progress of an earlier one.
	isRestart bool

	coordinator *coordinator
	wakeup      wake.Signal
	isParked    bool   // set during Shard.Wait; coordinator.mu guards it
	result      status // set when the fan-out has ended for this worker
	failureLog  errorlog.Limiter
}

func (h *handler) handle(ctx context.Context, s *shardjob.Shard) error {
	scheduler, attempt := s.ExtensionAttempt()
	if attempt == nil {
		return h.runInMemory(ctx, s)
	}
	switch {
	case s.Continuous:
		return shardjob.NoRetry(errors.New("a fan-out cannot be a Continuous job; use Cron or FixedDelay"))
	case attempt.Active.Modes().FixedDelay != 0 && s.Count > 1:
		return shardjob.NoRetry(fmt.Errorf("under FixedDelay each of the %d items has its own fires, and would run the whole fan-out; use Cron, or one shard", s.Count))
	case s.Count > MaxShards:
		return shardjob.NoRetry(fmt.Errorf("the job has %d shards, and the limit for a fan-out is %d", s.Count, MaxShards))
	}
	e, err := engine.Attach(scheduler.ExtensionHost(), &extension{scheduler: scheduler})
	if err != nil {
		return err
	}
	return e.calls.Call(attempt, h, errSecondFanOut, func() error { return newWorker(h, s, attempt).run(ctx, e) })
}

// run does tasks until the fan-out has ended or the item must stop, and returns the item's result.
func (w *worker) run(ctx context.Context, e *extension) error {
	if err := w.resetCrashCount(ctx); err != nil {
		return err
	}
	e.attachWorker(w)
	defer w.coordinator.removeWorker(w)
	for finished := (*task)(nil); ; {
		next, err := w.takeTask(ctx, finished)
		if next == nil {
			return err
		}
		w.runTask(ctx, next)
		finished = next
	}
}

func newWorker(h *handler, s *shardjob.Shard, attempt *engine.Attempt) *worker {
	w := &worker{
		handler: h, shard: s, attempt: attempt, wakeup: wake.New(), id: fanoutstore.ID{Fire: attempt.Run.Fire, Request: s.Request},
		round: fanoutstore.Round{Request: s.Request, RequestRev: attempt.Run.RequestRev, Attempt: s.Attempt},
	}
	if request := attempt.Request; request != nil {
		if w.isRestart = true; request.Kind == record.KindRerun {
			w.id.Request, w.isRestart = request.Of, request.All
		}
		// A workflow resumes a step with a trigger if it cannot use a rerun.
		if attempt.Active.Annotations[record.AnnotationOwner] != "" {
			if origin := workflowstore.ParseCall(request.Parameter).Origin.Request; origin != "" {
				w.id.Request, w.isRestart = origin, request.All
			}
		}
	}
	return w
}

func (w *worker) getStore() fanoutstore.Store {
	return fanoutstore.Store{Registry: w.attempt.Session.Registry(), Job: w.attempt.Job}
}

// resetCrashCount keeps a crash from counting for the item, since it counts for the claimed tasks. One task that
// crashes its process then does not fail the items that the other tasks need.
func (w *worker) resetCrashCount(ctx context.Context) error {
	if w.attempt.Run.Crashes == 0 {
		return nil
	}
	var snapshot fanoutstore.Snapshot
	err := w.retryEtcdCall(ctx, func() (err error) {
		snapshot, err = w.getStore().ReadSnapshot(ctx, w.getStore().GetKeys(w.id))
		return err
	})
	if err != nil || snapshot.State == nil || snapshot.State.Failures.CrashedCount >= maxCrashedTasks {
		return err
	}
	return w.shard.SaveCheckpoint(ctx, nil)
}

// isPermanentError reports whether an error of the store will recur.
func isPermanentError(err error) bool {
	return etcdkv.IsDecodeError(err) || errors.Is(err, fanoutstore.ErrMissingPage) || errors.Is(err, fanoutstore.ErrQuota) || errors.Is(err, etcdkv.ErrFenced)
}

func (w *worker) retryEtcdCall(ctx context.Context, call func() error) error {
	reporter := errorlog.Reporter{Log: w.shard.Logger(), Message: "the fan-out cannot access etcd"}
	err := backoff.Retry{IsPermanent: isPermanentError, Report: reporter.Report}.Do(ctx, call)
	if errors.Is(err, etcdkv.ErrFenced) {
		return shardjob.ErrYield
	}
	return err
}

// checkMayContinue returns an error if the item must start no further task.
func (w *worker) checkMayContinue(ctx context.Context) error {
	if leaseCtx := w.attempt.LeaseContext(); leaseCtx.Err() != nil {
		return shardjob.ErrYield
	}
	select {
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-w.attempt.YieldRequested():
		return shardjob.ErrYield
	default:
		return nil
	}
}

// takeTask reports finished, unless that is nil, and blocks until there is a next task. Without one, it returns the
// item's result.
func (w *worker) takeTask(ctx context.Context, finished *task) (*task, error) {
	c := w.coordinator
	var idleTimeout <-chan time.Time
	for ; ; finished = nil {
		if err := w.checkMayContinue(ctx); err != nil {
			c.reportTask(finished)
			return nil, err
		}
		next, hasEnded := c.exchangeTask(w, finished)
		if next != nil {
			return next, nil
		} else if hasEnded {
			return nil, w.getResult()
		}
		if idleTimeout == nil {
			idleTimeout = time.After(slotReleaseDelay)
		}
		select {
		case <-w.wakeup:
		case <-ctx.Done():
		case <-w.attempt.YieldRequested():
		case <-idleTimeout:
			idleTimeout = nil
			if err := w.shard.Wait(ctx, w.waitForTasks); errors.Is(err, errEnded) {
				return nil, w.getResult()
			} else if err != nil {
				return nil, err
			}
		}
	}
}

// waitForTasks blocks, without a slot, until there are tasks to claim. It returns errEnded if the item has a result.
func (w *worker) waitForTasks(ctx context.Context, setWaitReason func(string)) error {
	c := w.coordinator
	if !c.parkWorker(w) {
		return nil
	}
	setWaitReason("the other tasks of the fan-out")
	for {
		select {
		case <-w.wakeup:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
		c.mu.Lock()
		isParked, hasEnded := w.isParked, c.setResult(w)
		c.mu.Unlock()
		if hasEnded {
			return errEnded
		} else if !isParked {
			return nil
		}
	}
}

// getResult returns the item's result once the fan-out has ended.
func (w *worker) getResult() error {
	state := w.result.state
	switch {
	case w.result.err != nil:
		return w.result.err
	case state.Phase == fanoutstore.Skipped:
		return shardjob.Skip(state.Error.Message)
	case state.Phase == fanoutstore.Failed:
		err := errors.New(state.Error.Message)
		if state.Error.TimedOut {
			err = &engine.TimeoutError{Err: err}
		}
		return &engine.ClassifiedError{Err: err, Permanent: state.Error.Permanent, RetryAfter: state.Error.RetryAfter.D()}
	case w.shard.Item == state.OutputItem:
		return w.shard.SetOutput(state.Output)
	}
	return nil
}

// runTask makes one attempt of t, and sets its result.
func (w *worker) runTask(ctx context.Context, t *task) {
	s := w.shard.NewTaskShard(t.runIDPrefix, t.step, t.index)
	s.Attempt, s.Recovered, s.Token = t.FailureCount+1, t.Recovered || registry.MayRepeat(ctx), t.token+w.attempt.Session.Restoration.TokenOffset
	startedAt, hasReturned := time.Now(), false
	defer func() {
		if !hasReturned {
			t.result = item.AttemptResult{Status: item.Errored, Message: "it called runtime.Goexit"}
			w.coordinator.reportTask(t)
		}
	}()
	var output []byte
	t.result = engine.ClassifyError(engine.CallWithRecovery(func() (err error) {
		switch t.step {
		case stepPlan:
			t.plan, err = w.runPlan(ctx, s)
		case stepReduce:
			err = w.runReduce(ctx, s, t.taskCount)
			output = s.Output()
		default:
			err = engine.CallWithTimeout(ctx, w.timeout, func(ctx context.Context) (err error) {
				output, err = w.process(ctx, s, t.payload, t.needsResult)
				return err
			})
		}
		return err
	}))
	hasReturned, t.duration, t.result.Output = true, time.Since(startedAt), output
	if status := t.result.Status; status == item.Errored || status == item.TimedOut {
		w.handleFailure(ctx, s, t)
	} else if status == item.Yielded && w.checkMayContinue(ctx) == nil {
		if t.result.RetryAfter = yieldRetryDelay; t.step != "" { // only tasks can wait in the queue
			backoff.Sleep(ctx, yieldRetryDelay)
		}
	}
	if t.step == "" {
		w.coordinator.metrics.attempts[t.result.Status].Inc()
		w.coordinator.metrics.duration.Observe(t.duration.Seconds())
	}
}

// handleFailure decides whether an attempt that returned an error has failed or was interrupted, and logs a failure.
func (w *worker) handleFailure(ctx context.Context, s *shardjob.Shard, t *task) {
	switch {
	case ctx.Err() == nil && w.attempt.LeaseContext().Err() == nil:
	case w.attempt.Active.AtMostOnce:
		t.result = item.AttemptResult{Status: item.Errored, Permanent: true, Message: "interrupted in an AtMostOnce job: " + t.result.Message}
	default:
		t.result = item.AttemptResult{Status: item.Yielded}
		return
	}
	if w.failureLog.Allow(s.RunID(), time.Minute, maxLoggedFailures) {
		s.Logger().Error("an attempt of a task failed", "error", record.TruncateText(t.result.Message, 16<<10))
	}
	t.result.Message = record.TruncateText(t.result.Message, maxMessageBytes)
}

// runPlan calls Plan, applies the job's retention, and checks that etcd has space for the plan.
func (w *worker) runPlan(ctx context.Context, s *shardjob.Shard) (*encodedPlan, error) {
	store, session := w.getStore(), w.attempt.Session
	err := w.retryEtcdCall(ctx, func() error { return store.TrimStates(ctx, session, max(minStateCount, w.attempt.Active.History)) })
	if err != nil {
		return nil, err
	}
	plan, err := w.plan(ctx, s)
	if err != nil || plan.taskCount == 0 {
		return plan, err
	}
	return plan, w.retryEtcdCall(ctx, func() error {
		quota, err := store.CheckSpace(ctx, 0, plan.totalBytes+int64(plan.taskCount))
		if quota == 0 {
			return err
		}
		return cmp.Or(store.EvictData(ctx, session, w.id, quota), err)
	})
}

func (w *worker) runReduce(ctx context.Context, s *shardjob.Shard, taskCount int) error {
	if w.reduce == nil { // the instance that planned has another version of the code
		return nil
	}
	var results [][]byte
	err := w.retryEtcdCall(ctx, func() (err error) {
		results, err = w.getStore().ReadResults(ctx, w.coordinator.keys, taskCount)
		return err
	})
	if err != nil {
		return err
	}
	return w.reduce(ctx, s, results)
}

// getFirstItem returns the lowest item of the worker's request.
func (w *worker) getFirstItem() int {
	if request := w.attempt.Request; request != nil && len(request.Items) > 0 {
		return slices.Min(request.Items)
	}
	return 0
}

package fanout

import (
	"cmp"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/shardjob/shardjob/internal/fanoutstore"
	"github.com/shardjob/shardjob/internal/model/item"
	"github.com/shardjob/shardjob/internal/wake"
)

const (
	// An instance claims the tasks that it expects to start within its prefetch horizon, which is horizonCommits commit
	// latencies and at least minHorizon. Tasks therefore start in about the order of greedy list scheduling.
	minHorizon     = 25 * time.Millisecond
	horizonCommits = 8
	// A claimed task that has not started after releaseHorizons horizons returns to the queue.
	releaseHorizons = 3
	// maxHeldTasks limits an instance's claim, and so the tasks that a crash repeats.
	maxHeldTasks = 4096
	// maxBatchBytes limits the results or plan pages in a commit. Workers pause at twice as many unstored result bytes.
	maxBatchBytes = 512 << 10

	defaultCrashLimit = 3

	stepPlan, stepReduce = "plan", "reduce"
)

// task is a claimed task, or a claimed call of Plan or Reduce. The worker that runs it sets duration, result and
// plan; no other field changes after the claim.
type task struct {
	fanoutstore.Attempts
	index int    // fanoutstore.StepIndex for Plan and Reduce
	step  string // stepPlan, stepReduce or ""

	payload     []byte
	needsResult bool
	taskCount   int // of the plan
	runIDPrefix string
	token       int64
	claimedAt   time.Time

	duration time.Duration
	result   item.AttemptResult // its status is Unstarted if the task is released
	plan     *encodedPlan
}

// status is what workers know of their fan-out.
type status struct {
	state *fanoutstore.State // is never modified; nil before the first read
	// err ends the workers whose round is not after errRound.
	err      error
	errRound fanoutstore.Round
}

// coordinator is one instance's part in one fire's fan-out. Its goroutine claims tasks for all of the instance's
// workers and stores their results, so contention in etcd grows with the instances and not with the items.
type coordinator struct {
	committer
	extension *extension
	key       coordinatorKey
	metrics   jobMetrics
	log       *slog.Logger
	wakeup    wake.Signal

	mu      sync.Mutex
	workers []*worker
	idle    []*worker // wait for a task
	parked  []*worker // wait for a task, without a slot
	// released is closed when the last worker to leave may return.
	released chan struct{}
	// Each claimed task is in held until the commit that stores its result. It is also in ready, or running, or in
	// finished.
	held            map[int]*task
	ready, finished []*task
	finishedBytes   int
	oldestFinishAt  time.Time
	// The loop is woken when ready shrinks to lowWatermark.
	lowWatermark int
	needsPoll    bool
	published    status

	// meanDuration estimates the duration of a task from sampleCount attempts.
	meanDuration time.Duration
	sampleCount  int
}

func newCoordinator(e *extension, key coordinatorKey, w *worker) *coordinator {
	c := &coordinator{
		extension: e, key: key, metrics: e.newJobMetrics(key.job), wakeup: wake.New(), held: map[int]*task{},
		log: e.scheduler.ExtensionHost().Log.With("job", key.job, "fire", key.id.Fire.Time()),
	}
	c.committer = committer{
		handler: w.handler, store: w.getStore(), keys: w.getStore().GetKeys(key.id), session: key.session, id: key.id,
		crashLimit: cmp.Or(w.attempt.Active.CrashLimit, defaultCrashLimit),
	}
	if w.attempt.Active.AtMostOnce {
		c.crashLimit = 1
	}
	return c
}

func (c *coordinator) addWorker(w *worker) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.workers = append(c.workers, w)
	c.needsPoll = c.needsPoll || w.shard.Recovered // its last holder's claim may have ended
	c.releaseLastWorker()
	c.wakeup.Send()
}

// removeWorker removes w. The last worker blocks until the instance's claim is released, so that a drain loses no
// result.
func (c *coordinator) removeWorker(w *worker) {
	c.mu.Lock()
	c.workers, c.idle, c.parked = deleteWorker(c.workers, w), deleteWorker(c.idle, w), deleteWorker(c.parked, w)
	c.wakeWorkers() // w may have consumed a wakeup
	var released chan struct{}
	if len(c.workers) == 0 {
		released = make(chan struct{})
		c.released = released
	}
	c.mu.Unlock()
	if c.wakeup.Send(); released != nil {
		<-released
	}
}

// releaseLastWorker ends the wait in removeWorker. The caller holds c.mu.
func (c *coordinator) releaseLastWorker() {
	if c.released != nil {
		close(c.released)
		c.released = nil
	}
}

func deleteWorker(workers []*worker, w *worker) []*worker {
	if i := slices.Index(workers, w); i >= 0 {
		return slices.Delete(workers, i, i+1)
	}
	return workers
}

// hasEnded reports whether w has a result. The caller holds c.mu.
func (c *coordinator) hasEnded(w *worker) bool {
	if c.published.err != nil && !w.round.IsAfter(c.published.errRound) {
		return true
	}
	state := c.published.state
	return state != nil && state.Phase.IsFinal() && !w.round.IsAfter(state.Round)
}

// setResult sets w.result, and reports true, if the fan-out has ended for w. The caller holds c.mu.
func (c *coordinator) setResult(w *worker) bool {
	if !c.hasEnded(w) {
		return false
	}
	if w.result = c.published; w.round.IsAfter(c.published.errRound) {
		w.result.err = nil
	}
	return true
}

// reportTask passes the result of t to the coordinator, unless t is nil.
func (c *coordinator) reportTask(t *task) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.addFinished(t)
	c.wakeup.Send()
}

// addFinished queues the result of t, unless t is nil or no longer claimed. The caller holds c.mu.
func (c *coordinator) addFinished(t *task) {
	if t == nil || c.held[t.index] != t {
		return
	}
	if len(c.finished) == 0 {
		c.oldestFinishAt = time.Now()
		c.wakeup.Send() // sets the timer for the commit
	}
	c.finished, c.finishedBytes = append(c.finished, t), c.finishedBytes+len(t.result.Output)
	if t.step == "" && t.result.Status != item.Unstarted {
		// The window of the moving average grows to 32 attempts.
		c.sampleCount++
		c.meanDuration += (t.duration - c.meanDuration) / time.Duration(min(c.sampleCount, 32))
	}
}

// exchangeTask queues the result of finished, which can be nil, and returns w's next task. If there is none, w is
// idle until its wakeup, or the fan-out has ended and w.result is set.
func (c *coordinator) exchangeTask(w *worker, finished *task) (next *task, hasEnded bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.addFinished(finished)
	c.idle = deleteWorker(c.idle, w)
	if c.setResult(w) {
		return nil, true
	}
	if len(c.ready) == 0 || c.finishedBytes >= 2*maxBatchBytes {
		c.idle = append(c.idle, w)
		c.wakeup.Send()
		return nil, false
	}
	next, c.ready = c.ready[0], c.ready[1:]
	if len(c.ready) <= c.lowWatermark || c.finishedBytes >= maxBatchBytes {
		c.wakeup.Send()
	}
	return next, false
}

// parkWorker stops claims on behalf of the idle worker w. It reports false if w has been woken.
func (c *coordinator) parkWorker(w *worker) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.ready) > 0 || c.hasEnded(w) {
		return false
	}
	c.idle, c.parked, w.isParked = deleteWorker(c.idle, w), append(c.parked, w), true
	c.wakeup.Send()
	return true
}

// wakeWorkers wakes the workers that have a task or a result. The caller holds c.mu.
func (c *coordinator) wakeWorkers() {
	if c.finishedBytes < 2*maxBatchBytes {
		for _, w := range c.idle[:min(len(c.idle), len(c.ready))] {
			w.wakeup.Send()
		}
	}
	if state := c.published.state; c.published.err != nil || state != nil && state.Phase.IsFinal() {
		for _, w := range c.workers {
			if c.hasEnded(w) {
				w.wakeup.Send()
			}
		}
	}
}

// unparkWorkers makes parked workers take a slot again, for availableCount tasks. The caller holds c.mu.
func (c *coordinator) unparkWorkers(availableCount int) {
	count := max(0, min(len(c.parked), availableCount+len(c.ready)-len(c.idle)))
	for _, w := range c.parked[:count] {
		w.isParked = false
		w.wakeup.Send()
	}
	c.parked = slices.Delete(c.parked, 0, count)
}

// getHorizon returns the prefetch horizon.
func (c *coordinator) getHorizon() time.Duration { return max(minHorizon, horizonCommits*c.latency) }

// computePrefetch returns how many tasks should be ready in addition to one for each idle worker. The caller holds c.mu.
func (c *coordinator) computePrefetch(state *fanoutstore.State) int {
	activeCount := len(c.workers) - len(c.parked)
	if activeCount == 0 || c.crashLimit == 1 { // a crash would fail tasks that had not started
		return 0
	}
	// The prefetch grows with the evidence for meanDuration. Toward the end it leaves tasks to other instances.
	count := int64(activeCount) * int64(c.getHorizon()) / int64(max(c.meanDuration, time.Microsecond))
	share := int64(state.Total-state.Next+state.QueuedCount) * int64(activeCount) / int64(2*c.workers[0].shard.Count)
	return int(min(count, 4*int64(c.sampleCount), share, maxHeldTasks/2))
}

// releaseReady returns the tasks that have not started to the queue. The caller holds c.mu.
func (c *coordinator) releaseReady() {
	for _, t := range c.ready {
		t.result.Status = item.Unstarted
		c.addFinished(t)
	}
	c.ready, c.sampleCount = nil, 0
}

// batch is the input of one commit.
type batch struct {
	// newestWorker is the worker with the newest round, or nil.
	newestWorker *worker
	finished     []*task
	// retained has the other held tasks.
	retained []*task
	// idleCount workers have no task, and claimCount tasks would fill the prefetch too.
	idleCount, claimCount int
}

// collectBatch returns the input of the next commit. If no commit is due, it returns nil and the time at which one is,
// or zero.
func (c *coordinator) collectBatch(now time.Time, hasChanges bool) (b *batch, dueAt time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	state, horizon := c.snapshot.State, c.getHorizon()
	b = &batch{}
	for _, w := range c.workers {
		if !c.hasEnded(w) && (b.newestWorker == nil || w.round.IsAfter(b.newestWorker.round)) {
			b.newestWorker = w
		}
	}
	if state == nil {
		if b.idleCount, b.claimCount = len(c.idle), len(c.idle); b.newestWorker == nil {
			return nil, dueAt
		}
		return b, dueAt
	}
	if len(c.ready) > 0 {
		// The tasks of a paused or drained item are released at once.
		if dueAt = c.ready[0].claimedAt.Add(releaseHorizons * horizon); len(c.workers) == 0 || state.Error != nil || !now.Before(dueAt) && len(c.idle) == 0 {
			c.releaseReady()
			dueAt = time.Time{}
		} else if !now.Before(dueAt) {
			dueAt = now.Add(horizon)
		}
	}
	availableCount := countAvailable(state, now)
	c.unparkWorkers(availableCount)
	prefetch := c.computePrefetch(state)
	c.lowWatermark = prefetch / 2
	b.idleCount = max(0, len(c.idle)-len(c.ready))
	b.claimCount = max(0, len(c.idle)+prefetch-len(c.ready))

	isLow := len(c.ready) <= c.lowWatermark+len(c.idle)
	if len(c.finished) > 0 {
		flushAt := c.oldestFinishAt.Add(horizon)
		hasChanges = hasChanges || isLow || c.finishedBytes >= maxBatchBytes || !now.Before(flushAt)
		dueAt = getEarlierTime(dueAt, flushAt)
	}
	hasNewRound := b.newestWorker != nil && b.newestWorker.round.IsAfter(state.Round)
	if needsClaim := isLow && b.claimCount > 0 && availableCount > 0; !hasChanges && !hasNewRound && !needsClaim {
		return nil, dueAt
	}
	isFinished, batchBytes := make(map[*task]bool, len(c.finished)), 0
	for _, t := range c.finished {
		if batchBytes >= maxBatchBytes {
			break
		}
		b.finished, isFinished[t], batchBytes = append(b.finished, t), true, batchBytes+len(t.result.Output)
	}
	for _, t := range c.held {
		if !isFinished[t] {
			b.retained = append(b.retained, t)
		}
	}
	b.claimCount = min(b.claimCount, maxHeldTasks-len(b.retained))
	return b, dueAt
}

// countAvailable returns the number of tasks that can be claimed now, or an upper bound if any are queued.
func countAvailable(state *fanoutstore.State, now time.Time) int {
	switch {
	case state.Phase.IsFinal() || state.Error != nil:
		return 0
	case state.Phase != fanoutstore.Processing:
		return max(0, 1-len(state.Claims))
	case state.QueuedCount > 0 && !now.Before(state.NextDue.Time()):
		return state.Total - state.Next + state.QueuedCount
	}
	return state.Total - state.Next
}

// getEarlierTime returns the earlier of a and b, ignoring a zero time.
func getEarlierTime(a, b time.Time) time.Time {
	if a.IsZero() || !b.IsZero() && b.Before(a) {
		return b
	}
	return a
}

// applyCommit updates the local tasks after a commit that stored the results of stored, which is a prefix of
// c.finished, and claimed the tasks in claimed.
func (c *coordinator) applyCommit(stored, claimed []*task) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, t := range stored {
		delete(c.held, t.index)
		c.finishedBytes -= len(t.result.Output)
	}
	c.finished = slices.Delete(c.finished, 0, len(stored))
	now := time.Now()
	for _, t := range claimed {
		t.claimedAt, c.held[t.index] = now, t
	}
	c.ready = append(c.ready, claimed...)
	c.published.state = c.snapshot.State
	c.wakeWorkers()
}

// publishState passes the newest state to the workers.
func (c *coordinator) publishState() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.published.state = c.snapshot.State
	c.wakeWorkers()
}

// publishError ends the workers up to round with err, and forgets the instance's claim.
func (c *coordinator) publishError(err error, round fanoutstore.Round) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.published.err, c.published.errRound = err, round
	clear(c.held)
	c.ready, c.finished, c.finishedBytes = nil, nil, 0
	c.wakeWorkers()
}

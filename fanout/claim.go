package fanout

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/fanoutstore"
	"github.com/shardjob/shardjob/internal/model/record"
)

const (
	// maxReadPages is the number of queue or failure pages that one commit consumes.
	maxReadPages = 8
	// maxHeldFromQueue limits the prefetch from the queue, whose tasks can each need a span in the state.
	maxHeldFromQueue = 256
	// maxHeldAfterCrash limits the prefetch of tasks that have seen a crash, so that few see a second one.
	maxHeldAfterCrash = 64
	// maxClaimBytes limits the plan pages that one commit reads.
	maxClaimBytes = 4 << 20
	// cachedPlanPages covers the page of State.Next and those of recent retries.
	cachedPlanPages = 8
)

// claimStep claims Plan or Reduce for an idle worker, if that is due.
func (t *transition) claimStep() {
	state, step := t.state, stepReduce
	if state.Phase != fanoutstore.Planning && state.Phase != fanoutstore.Reducing || len(state.Claims) > 0 || t.batch.idleCount == 0 {
		return
	}
	if state.Phase == fanoutstore.Planning {
		step = stepPlan
		t.deleteData() // the pages of an interrupted plan
	}
	t.claimed, t.isChanged = []*task{{index: fanoutstore.StepIndex, step: step, Attempts: state.Step}}, true
	t.updateClaim()
}

// claimTasks claims due tasks from the queue, and then new ones. After an error it has claimed none.
func (t *transition) claimTasks(ctx context.Context) error {
	state := t.state
	if state.Phase != fanoutstore.Processing || state.Error != nil || t.batch.claimCount <= 0 {
		return nil
	}
	if t.planStartRev != state.Start.RequestRev { // a restart has another plan
		t.planPages, t.planStartRev = nil, state.Start.RequestRev
	}
	c := claimer{transition: t}
	for _, held := range t.batch.retained {
		c.countHeld(held.Attempts)
	}
	var pages []*fanoutstore.SpanPage
	var err error
	if state.QueuedCount > 0 && state.NextDue <= t.now {
		if pages, err = t.readSpanPages(ctx, etcdkv.Prefix(t.keys.Queue), maxReadPages+1); err != nil {
			return err
		} else if len(pages) == 0 {
			return fmt.Errorf("%w: there is no key under %s", fanoutstore.ErrMissingPage, t.keys.Queue)
		}
	}
	emptyCount, isPartial, err := c.claimFromPages(ctx, pages[:min(len(pages), maxReadPages)])
	queuedCount := len(c.tasks)
	for next := state.Next; err == nil && next < state.Total && c.hasCapacity(); next++ {
		err = c.addTask(ctx, next, fanoutstore.Attempts{})
	}
	if err != nil || len(c.tasks) == 0 {
		return err
	}

	t.claimed, t.isChanged = c.tasks, true
	state.Next, state.QueuedCount = state.Next+len(c.tasks)-queuedCount, state.QueuedCount-queuedCount
	for _, page := range pages[:emptyCount] {
		t.pages.Delete(page.Key)
	}
	if emptyCount < len(pages) {
		if state.NextDue = pages[emptyCount].Due; isPartial {
			t.pages.Put(pages[emptyCount].Key, record.Encode(pages[emptyCount]))
		}
	}
	return nil
}

// claimer selects the tasks of one claim.
type claimer struct {
	*transition
	tasks     []*task
	readBytes int
	// These describe the tasks that the instance holds, including the selected ones.
	retriedCount, crashedCount int
	holdsIsolated              bool
}

func (c *claimer) hasCapacity() bool {
	return len(c.tasks) < c.batch.claimCount && c.readBytes < maxClaimBytes
}

// needsIsolation reports whether one more crash fails a task. An instance holds one such task at a time, so that a task
// which crashes its process does not fail those that were claimed with it.
func (c *claimer) needsIsolation(attempts fanoutstore.Attempts) bool {
	return attempts.CrashCount > 0 && attempts.CrashCount >= c.crashLimit-1
}

func (c *claimer) countHeld(attempts fanoutstore.Attempts) {
	if attempts != (fanoutstore.Attempts{}) {
		c.retriedCount++
	}
	if attempts.CrashCount > 0 {
		c.crashedCount++
	}
	c.holdsIsolated = c.holdsIsolated || c.needsIsolation(attempts)
}

// mayClaimQueued reports whether a queued task with attempts can be added.
func (c *claimer) mayClaimQueued(attempts fanoutstore.Attempts) bool {
	switch {
	case !c.hasCapacity():
		return false
	case c.needsIsolation(attempts):
		return !c.holdsIsolated && len(c.tasks) < c.batch.idleCount
	case len(c.tasks) < c.batch.idleCount:
		return true
	}
	return c.retriedCount < maxHeldFromQueue && (attempts.CrashCount == 0 || c.crashedCount < maxHeldAfterCrash)
}

// claimFromPages removes tasks from the start of pages. It returns how many pages it has emptied, and whether it has
// changed the next one.
func (c *claimer) claimFromPages(ctx context.Context, pages []*fanoutstore.SpanPage) (emptyCount int, isPartial bool, err error) {
	for _, page := range pages {
		for len(page.Spans) > 0 {
			span := &page.Spans[0]
			if page.Due > c.now || !c.mayClaimQueued(span.Attempts) {
				return emptyCount, isPartial, nil
			}
			if err := c.addTask(ctx, span.First, span.Attempts); err != nil {
				return 0, false, err
			}
			if span.First, span.Count, isPartial = span.First+1, span.Count-1, true; span.Count <= 0 {
				page.Spans = page.Spans[1:]
			}
		}
		emptyCount, isPartial = emptyCount+1, false
	}
	return emptyCount, false, nil
}

// addTask selects the task at index, and reads it from the plan.
func (c *claimer) addTask(ctx context.Context, index int, attempts fanoutstore.Attempts) error {
	var page *fanoutstore.PlanPage
	for _, cached := range slices.Backward(c.planPages) {
		if cached.Contains(index) {
			page = cached
			break
		}
	}
	if page == nil {
		var err error
		if page, err = c.store.ReadPlanPage(ctx, c.keys, index); err != nil {
			return err
		}
		c.planPages = append(c.planPages[max(0, len(c.planPages)+1-cachedPlanPages):], page)
		c.readBytes += targetPageBytes
	}
	c.tasks = append(c.tasks, &task{index: index, Attempts: attempts, payload: page.Tasks[index-page.First]})
	c.countHeld(attempts)
	return nil
}

// requeueFailures moves the first failure pages of earlier rounds to the queue.
func (t *transition) requeueFailures(ctx context.Context) error {
	state := t.state
	if state.RequeueBefore == 0 || state.Error != nil {
		return nil
	}
	pages, err := t.readSpanPages(ctx, etcdkv.Between(t.keys.Failures, fanoutstore.FormatPageKey(t.keys.Failures, state.RequeueBefore)), maxReadPages)
	if err != nil {
		return err
	}
	for _, page := range pages {
		t.pages.Delete(page.Key)
		for _, span := range page.Spans {
			state.FailedCount -= span.Count
			if state.RequeueAll {
				// Recovered stays set, since an earlier attempt may have had its effect without a result.
				span.Attempts = fanoutstore.Attempts{Recovered: span.Recovered}
			} else if span.Permanent {
				t.failed = append(t.failed, span)
				continue
			}
			span.Permanent, span.Message = false, ""
			t.enqueue(span, 0)
		}
	}
	if t.isChanged = true; len(pages) < maxReadPages {
		state.RequeueBefore, state.RequeueAll = 0, false
	}
	return nil
}

// readSpanPages returns errConflict if a page is newer than the snapshot. The transition could otherwise allocate that
// page's number again, and etcd rejects a transaction that writes a key twice before it evaluates the guards.
func (t *transition) readSpanPages(ctx context.Context, keys etcdkv.Range, limit int) ([]*fanoutstore.SpanPage, error) {
	pages, err := t.store.ReadSpanPages(ctx, keys, limit)
	if slices.ContainsFunc(pages, func(page *fanoutstore.SpanPage) bool { return page.Rev > t.snapshot.ReadRev }) {
		t.nextPollAt = time.Time{}
		return nil, errConflict
	}
	return pages, err
}

package fanout

import (
	"cmp"
	"encoding/json/jsontext"
	"fmt"
	"maps"
	"math/bits"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/shardjob/shardjob/internal/fanoutstore"
	"github.com/shardjob/shardjob/internal/model/item"
	"github.com/shardjob/shardjob/internal/model/record"
)

const (
	// A result page is rewritten with further results up to maxOpenPageBytes, so that slow tasks share keys.
	maxOpenPageBytes = 1 << 10
	// resultOverhead estimates the bytes of a result's index and separators.
	resultOverhead = 9
	// maxPageSpans limits a queue or failure page.
	maxPageSpans = 256
	// maxStoredMessages is the number of failed tasks whose message is stored.
	maxStoredMessages = 32
	// maxSummaryBytes limits the message in the state, which every commit rewrites.
	maxSummaryBytes = 400
)

// resultPage is a result page and its location.
type resultPage struct {
	fanoutstore.ResultPage
	number   int64 // zero for a page that is not stored
	bytes    int
	startRev int64 // of the state's Start round, since a restart deletes the page
}

// storeResults applies the results of the batch's finished tasks.
func (t *transition) storeResults() {
	var completed []*task
	for _, finished := range t.batch.finished {
		t.isChanged = true
		span, result := fanoutstore.Span{First: finished.index, Count: 1, Attempts: finished.Attempts}, &finished.result
		switch {
		case finished.step != "":
			t.storeStepResult(finished)
		case result.Status == item.Done:
			t.state.SucceededCount++
			completed = append(completed, finished)
		case result.Status == item.Skipped:
			t.state.SkippedCount++
			completed = append(completed, finished)
		case result.Status == item.Unstarted:
			t.enqueue(span, 0)
		case result.Status == item.Yielded:
			span.Recovered = true
			t.enqueue(span, result.RetryAfter)
		default:
			span.FailureCount++
			span.CrashCount = 0
			// Each round gives a task Retry.Max+1 attempts.
			if roundFailures := span.FailureCount % (t.retry.Max + 1); roundFailures > 0 && !result.Permanent {
				t.enqueue(span, cmp.Or(result.RetryAfter, item.ComputeRetryDelay(t.retry, roundFailures, rand.Float64())))
			} else {
				span.Permanent, span.Message = result.Permanent, result.Message
				t.failed = append(t.failed, span)
			}
		}
	}
	if t.state.HasReduce && len(completed) > 0 {
		t.putResultPages(completed)
	}
}

func (t *transition) putResultPages(completed []*task) {
	page := t.openResults
	if page.startRev != t.state.Start.RequestRev {
		page = resultPage{}
	}
	// The transition can be discarded, so it must not modify the open page.
	page.Indexes, page.Results = slices.Clip(page.Indexes), slices.Clip(page.Results)
	for i, task := range completed {
		result := jsontext.Value(task.result.Output)
		if task.result.Status == item.Skipped {
			result = jsontext.Value(skippedResult)
		}
		if t.state.ResultBytes += int64(len(result)); t.state.ResultBytes > MaxTotalBytes {
			t.halt(fmt.Errorf("with task %d the results have %d bytes as JSON, and the limit is %d", task.index, t.state.ResultBytes, MaxTotalBytes), true)
		}
		page.Indexes, page.Results = append(page.Indexes, task.index), append(page.Results, result)
		page.bytes += len(result) + resultOverhead
		t.state.DataBytes += int64(len(result) + resultOverhead)
		if page.bytes < targetPageBytes && i < len(completed)-1 {
			continue
		}
		if page.number == 0 {
			page.number, page.startRev = t.allocatePageNumber(), t.state.Start.RequestRev
			t.state.DataBytes += keyOverhead
		}
		t.pages.Put(fanoutstore.FormatPageKey(t.keys.Results, page.number), record.Encode(&page.ResultPage))
		if page.bytes >= maxOpenPageBytes {
			page = resultPage{}
		}
	}
	t.openResults = page
}

// storeStepResult applies the result of Plan or Reduce.
func (t *transition) storeStepResult(step *task) {
	state, result := t.state, &step.result
	switch {
	case result.Status == item.Unstarted:
	case result.Status == item.Yielded:
		state.Step.Recovered = true
	case result.Status == item.Done && step.step == stepReduce:
		state.Output = result.Output
		t.succeed()
	case result.Status == item.Done:
		t.putPlanPages(step.plan)
	case result.Status == item.Skipped:
		state.Phase, state.Error = fanoutstore.Skipped, &fanoutstore.Error{Message: record.TruncateText(result.Message, maxMessageBytes)}
	default:
		state.Step.FailureCount++
		state.Error = &fanoutstore.Error{
			Message: fmt.Sprintf("%s: %s", t.getStepName(), result.Message), Permanent: result.Permanent,
			TimedOut: result.Status == item.TimedOut, RetryAfter: record.Duration(result.RetryAfter),
		}
	}
}

// getStepName returns the name of the function that fanoutstore.StepIndex stands for.
func (t *transition) getStepName() string {
	if t.state.IsPlanned {
		return "Reduce"
	}
	return "Plan"
}

// putPlanPages stores the first pages of plan. With the last page, the plan becomes the fire's.
func (t *transition) putPlanPages(plan *encodedPlan) {
	state, remaining := t.state, *plan
	if state.Error != nil {
		return
	}
	for len(remaining.pages) > 0 && t.pages.Bytes < maxBatchBytes {
		page := remaining.pages[0]
		t.putPage(fanoutstore.FormatPageKey(t.keys.Plan, int64(page.lastIndex)), page.value)
		remaining.pages = remaining.pages[1:]
	}
	if len(remaining.pages) > 0 {
		t.remainingPlan = &remaining
		return
	}
	state.Phase, state.IsPlanned, state.Total, state.HasReduce = fanoutstore.Processing, true, plan.taskCount, t.reduce != nil
	state.Step, t.plannedCount = fanoutstore.Attempts{}, plan.taskCount
}

// releaseAbandonedClaims counts a crash for each task of the claims that isAbandoned selects, and requeues or fails it.
func (t *transition) releaseAbandonedClaims(isAbandoned func(fanoutstore.Claim) bool) {
	state := t.state
	message := fmt.Sprintf("it was claimed by an instance that crashed or lost its lease, and has reached the job's limit of %d such crashes", t.crashLimit)
	state.Claims = slices.DeleteFunc(state.Claims, func(claim fanoutstore.Claim) bool {
		if !isAbandoned(claim) {
			return false
		}
		t.isChanged = true
		for _, span := range claim.Spans {
			span.CrashCount++
			span.Recovered = true
			switch hasReachedLimit := span.CrashCount >= t.crashLimit; {
			case span.First == fanoutstore.StepIndex:
				if state.Step = span.Attempts; hasReachedLimit {
					t.halt(fmt.Errorf("%s: %s", t.getStepName(), message), true)
				}
			case hasReachedLimit:
				span.FailureCount++
				span.Permanent, span.Message = true, message
				t.failed = append(t.failed, span)
			default:
				t.enqueue(span, 0)
			}
		}
		return true
	})
}

// enqueue makes span claimable after delay. It rounds the due time up by at most a sixteenth of delay, so that tasks
// share pages.
func (t *transition) enqueue(span fanoutstore.Span, delay time.Duration) {
	var due record.Time
	if delay > 0 {
		granularity := record.Time(1) << max(0, bits.Len64(uint64(delay.Milliseconds()))-5)
		due = (t.now.Add(delay)/granularity + 1) * granularity
	}
	t.queued[due] = fanoutstore.AppendSpan(t.queued[due], span)
}

// putSpanPages stores t.queued and t.failed.
func (t *transition) putSpanPages() {
	state := t.state
	for _, due := range slices.Sorted(maps.Keys(t.queued)) {
		if state.QueuedCount == 0 || due < state.NextDue {
			state.NextDue = due
		}
		state.QueuedCount += fanoutstore.CountTasks(t.queued[due])
		for spans := range slices.Chunk(t.queued[due], maxPageSpans) {
			t.putPage(t.keys.FormatQueueKey(due, t.allocatePageNumber()), record.Encode(&fanoutstore.SpanPage{Due: due, Spans: spans}))
		}
	}
	var failed []fanoutstore.Span
	for _, span := range t.failed {
		summary := &state.Failures
		if summary.Count == 0 {
			summary.Index, summary.Message = span.First, record.TruncateText(span.Message, maxSummaryBytes)
		}
		if summary.Count >= maxStoredMessages {
			span.Message = ""
		}
		if span.CrashCount > 0 {
			summary.CrashedCount += span.Count
		}
		summary.Count, summary.HasRetryable = summary.Count+span.Count, summary.HasRetryable || !span.Permanent
		state.FailedCount += span.Count
		failed = fanoutstore.AppendSpan(failed, span)
	}
	for spans := range slices.Chunk(failed, maxPageSpans) {
		t.putPage(fanoutstore.FormatPageKey(t.keys.Failures, t.allocatePageNumber()), record.Encode(&fanoutstore.SpanPage{Spans: spans}))
	}
}

package console

import (
	"fmt"
	"maps"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/backoff"
)

// Timers are not in the watch cache, since a queue can have a million. The counts of all queues are polled, with a
// delay that grows with the cost of the last poll.
const (
	minTimerPollDelay, pollDelayPerQueue = 2 * time.Second, 200 * time.Millisecond
	// A queue's timers add pollDelayPerTimer each, up to maxChargedTimers, since a large queue is only sampled.
	pollDelayPerTimer, maxChargedTimers = time.Millisecond, 28_000
)

// timerReading is the result of counting a queue's timers. It is zero before the first one, and for other jobs.
type timerReading struct {
	counts admin.TimerCounts
	isRead bool
	// errorText is set if the last poll failed. counts is then from an earlier one, if isRead.
	errorText string
}

// pollTimerCounts makes no request while the namespace has no queue.
func (v *view) pollTimerCounts() {
	for delay := refreshInterval; backoff.Sleep(v.ctx, delay); {
		s := v.snapshot.Load()
		if s == nil || !v.getConnectionStatus().Connected {
			delay = refreshInterval
			continue
		}
		readings := map[string]timerReading{}
		delay = minTimerPollDelay
		for _, j := range s.jobs {
			if j.IsQueue() {
				readings[j.Name] = v.readTimerCounts(j.Name)
				delay += pollDelayPerQueue + time.Duration(min(readings[j.Name].counts.Total, maxChargedTimers))*pollDelayPerTimer
				// Each result is published at once, so that a large queue does not delay those before it.
				merged := maps.Clone(*v.timerReadings.Load())
				maps.Copy(merged, readings)
				v.timerReadings.Store(&merged)
			}
		}
		v.timerReadings.Store(&readings)
	}
}

func (v *view) getTimerReading(queue string) timerReading { return (*v.timerReadings.Load())[queue] }

func (v *view) readTimerCounts(queue string) timerReading {
	counts, err := v.client.CountTimers(v.ctx, queue)
	if err != nil {
		previous := v.getTimerReading(queue)
		previous.errorText = err.Error()
		return previous
	}
	return timerReading{counts: counts, isRead: true}
}

// addTimerProblems ignores the overdue timers of a queue that an operator has stopped.
func (j *job) addTimerProblems(found map[problemKind]string) {
	counts := j.timers.counts
	if counts.Overdue > 0 && !j.Paused && len(j.Disabled) == 0 {
		found[problemOverdue] = fmt.Sprintf("Overdue timers: %s. Check its instances' health, and its Concurrency.", formatEstimate(counts.Overdue, counts.IsEstimate))
	}
	if counts.Failed > 0 && !j.IsFailing {
		found[problemFailing] = fmt.Sprintf("Failed timers: %s. Each is kept until it is rerun, set again or cancelled.", humanize.Comma(counts.Failed))
	}
}

func formatEstimate(count int64, isEstimate bool) string {
	if isEstimate {
		return "about " + humanize.Comma(count)
	}
	return humanize.Comma(count)
}

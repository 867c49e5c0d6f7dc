package metrics

import (
	"maps"
	"sync"
	"time"

	"github.com/shardjob/shardjob/internal/model/record"
)

// Job is the counters of one job. It is safe for concurrent use.
type Job struct {
	mu sync.Mutex
	counts
}

type counts struct {
	runs, skips                map[string]int64 // by outcome, and by reason
	retries, failovers, cutOff int64
	busySeconds                float64
}

func newJob() *Job {
	return &Job{
		runs: map[string]int64{
			string(record.Succeeded): 0, string(record.Failed): 0, string(record.TimedOut): 0, string(record.Stopped): 0, string(record.Interrupted): 0,
		},
		skips: map[string]int64{
			record.ReasonMisfire: 0, record.ReasonPaused: 0, record.ReasonDisabled: 0, record.ReasonQueueFull: 0, record.ReasonHandler: 0,
			record.ReasonCountChange: 0,
		}}
}

// RecordResults counts stored results. A range counts once for each of its fires.
func (j *Job) RecordResults(results []record.Result) {
	if j == nil || len(results) == 0 {
		return
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	for i := range results {
		r := &results[i]
		if fires := max(r.Fires, 1); r.State == record.Skipped {
			j.skips[r.Reason] += fires
		} else {
			j.runs[string(r.State)] += fires
		}
		if r.CutOff {
			j.cutOff++
		}
	}
}

// RecordAttempt counts a finished attempt. retried is set if it failed and used a retry.
func (j *Job) RecordAttempt(duration time.Duration, retried bool) {
	if j == nil {
		return
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	j.busySeconds += max(0, duration).Seconds()
	if retried {
		j.retries++
	}
}

// RecordFailover counts an item that was acquired from a holder that never released it.
func (j *Job) RecordFailover() {
	if j != nil {
		j.mu.Lock()
		defer j.mu.Unlock()
		j.failovers++
	}
}

func (j *Job) snapshot() counts {
	j.mu.Lock()
	defer j.mu.Unlock()
	c := j.counts
	c.runs, c.skips = maps.Clone(c.runs), maps.Clone(c.skips)
	return c
}

package simulation

import (
	"context"
	"math/rand/v2"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/testing/journal"
	"github.com/shardjob/shardjob/internal/testing/workload"
	"github.com/shardjob/shardjob/timer"
)

// generateQueue returns editedJob as a timer queue.
func generateQueue(random *rand.Rand) journal.Job {
	return journal.Job{
		Name: editedJob, Shards: 1 + random.IntN(4), Continuous: true, Behavior: journal.TimerQueue,
		Misfire: choose(random, shardjob.MisfireRunOnce, shardjob.MisfireRunAll), Retries: random.IntN(3),
		TimerSlots: choose(random, 0, 2, 4), Work: drawDuration(random, time.Millisecond, 40*time.Millisecond),
	}
}

// runTimerUsers uses the queue throughout the fault phase. Each call goes through a process, and shares its faults.
func (c *cluster) runTimerUsers(queue *journal.JobHistory) {
	ctx, cancel := context.WithTimeout(c.t.Context(), faultPhase)
	defer cancel()
	first := c.listRunning()[0]
	timers := workload.TimerUsers{Seed: c.seed, OneOffCount: 3, RecurringCount: 2, SelectClient: func(selector int) *timer.Client[int] {
		if running := c.listRunning(); len(running) > 0 {
			return running[selector%len(running)].timers
		}
		return first.timers
	}}.Run(ctx)
	// A client's goroutine outlives a failed call until its RPC times out, and the bubble must not end before that.
	c.t.Cleanup(func() { time.Sleep(4 * etcdkv.CallTimeout) })
	c.mu.Lock()
	defer c.mu.Unlock()
	queue.Timers = timers
}

func countTimerResults(counts map[string]int, history *journal.History) {
	for _, t := range history.Jobs[0].Timers {
		for i, call := range t.Calls {
			switch {
			case call.Err != nil:
				counts["timer call failed"]++
			case call.IsCancelled:
				counts["timer cancelled"]++
			case i == 1 && call.Method == journal.CancelTimer && len(t.Calls) == 2:
				counts["timer too late to cancel"]++
			}
		}
	}
	for _, p := range history.Processes {
		for _, attempt := range p.TimerAttempts {
			switch {
			case attempt.Number > 1:
				counts["timer retry"]++
			case attempt.Recovered:
				counts["timer recovery"]++
			}
		}
	}
}

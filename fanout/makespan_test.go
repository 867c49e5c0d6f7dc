package fanout_test

import (
	"context"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
)

// generateHeavyTail returns count durations from a Pareto distribution with shape 1.2, from minimum to 500 times that.
func generateHeavyTail(seed uint64, count int, minimum time.Duration) []time.Duration {
	random, durations := rand.New(rand.NewPCG(seed, 0)), make([]time.Duration, count)
	for i := range durations {
		durations[i] = time.Duration(float64(minimum) * min(500, math.Pow(1-random.Float64(), -1/1.2)))
	}
	return durations
}

// computeGreedyMakespan returns the makespan if each task, in order, goes to the first free worker without delay.
func computeGreedyMakespan(durations []time.Duration, workerCount int) time.Duration {
	freeAt := make([]time.Duration, workerCount)
	for _, duration := range durations {
		freeAt[slices.Index(freeAt, slices.Min(freeAt))] += duration
	}
	return slices.Max(freeAt)
}

// measureMakespanRatio returns the time from the end of Plan to the start of Reduce, relative to greedy list scheduling
// of the measured task times. A real timer expires late, so those exceed durations.
func (f *testFanOut) measureMakespanRatio(durations []time.Duration, shards int, instanceIDs ...string) float64 {
	var makespan time.Duration
	var plannedAt time.Time
	measured := make([]time.Duration, len(durations))
	config := f.newConfig(0, func(ctx context.Context, _ *shardjob.Shard, task int) (int, error) {
		defer func(startedAt time.Time) {
			f.mu.Lock()
			defer f.mu.Unlock()
			measured[task] = time.Since(startedAt)
		}(time.Now())
		return sleepTask(ctx, task, durations[task])
	})
	config.Plan = func(context.Context, *shardjob.Shard) ([]int, error) {
		f.mu.Lock()
		defer f.mu.Unlock()
		plannedAt = time.Now()
		return newSequence(len(durations)), nil
	}
	config.Reduce = func(context.Context, *shardjob.Shard, []int) error {
		f.mu.Lock()
		defer f.mu.Unlock()
		makespan = time.Since(plannedAt)
		return nil
	}
	f.startInstances(f.newJob(shards, config), instanceIDs...)
	f.RequireOutcome(f.trigger(), admin.Succeeded)
	f.mu.Lock()
	defer f.mu.Unlock()
	return makespan.Seconds() / computeGreedyMakespan(measured, shards).Seconds()
}

// The clock is fake, so the ratio depends only on the scheduling decisions.
func TestMakespanIsCloseToGreedyListScheduling(t *testing.T) {
	descending := generateHeavyTail(3, 100, 20*time.Millisecond)
	slices.Sort(descending)
	slices.Reverse(descending)
	short := slices.Repeat([]time.Duration{100 * time.Microsecond}, 2000)
	for name, durations := range map[string][]time.Duration{
		"heavy tail":    generateHeavyTail(1, 600, 3*time.Millisecond),
		"longest first": descending,
		// The long tasks are prefetched together, and must return to the queue.
		"long after short": slices.Concat(short, slices.Repeat([]time.Duration{5 * time.Second}, 4), short),
	} {
		t.Run(name, func(t *testing.T) {
			runOnFakeClock(t, func(t *testing.T, f *testFanOut) {
				if ratio := f.measureMakespanRatio(durations, 4, "a", "b", "c", "d"); ratio > 1.1 {
					t.Errorf("the makespan is %.3f times that of greedy list scheduling, want at most 1.1", ratio)
				}
			})
		})
	}
}

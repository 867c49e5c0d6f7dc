package simulation

import (
	"bytes"
	"flag"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/journal"
)

var (
	seedCount = flag.Uint64("seeds", defaultSeedCount, "the number of seeds to simulate")
	onlySeed  = flag.Uint64("seed", 0, "simulate only this seed, and print its trace")
	onlyJob   = flag.String("job", "", "simulate only the seeds that have a job with this name or behavior, such as timers")
)

// minSeedsForCoverage is the number of seeds among which every result in requiredResults occurs many times.
const minSeedsForCoverage = 150

// requiredResults are the results that the simulation must reach, or it would check nothing about them.
var requiredResults = []string{
	"succeeded", "failed", "failed crash_loop", "timed_out", "stopped", "interrupted cut_off", "skipped misfire", "skipped paused",
	"skipped disabled", "skipped queue_full", "skipped handler", "recovery", "retry", "yield", "count change",
	"stopped moved", "stopped drained", "stopped overlap", "restart", "fixed delay", "overlap",
	"skipped member_absent", "interrupted member_absent", "pause after failures",
	"timer cancelled", "timer too late to cancel", "timer call failed", "timer recovery", "timer retry",
	"task recovery", "task retry", "ForEach task", "start on success",
}

// The seeds run one after the other, because the engine's detector of CPU starvation is global to the process, and
// would compare the clocks of different bubbles.
func TestPromisesHoldUnderFaults(t *testing.T) {
	if *onlySeed != 0 {
		checkSeed(t, *onlySeed, os.Stdout)
		return
	}
	const maxFailures = 10
	failureCount, resultCounts := 0, map[string]int{}
	for seed := uint64(1); seed <= *seedCount && failureCount < maxFailures; seed++ {
		isSelected := func(job journal.Job) bool { return job.Name == *onlyJob || string(job.Behavior) == *onlyJob }
		if *onlyJob != "" && !slices.ContainsFunc(generateScenario(seed).jobs, isSelected) {
			continue
		}
		var trace bytes.Buffer
		if t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) { countResults(resultCounts, checkSeed(t, seed, &trace)) }) {
			continue
		}
		failureCount++
		t.Logf("trace of seed %d:\n%s\nrepeat its scenario with: go test ./internal/testing/simulation -run TestPromises -seed %d -count 100 -failfast", seed, &trace, seed)
	}
	for _, result := range slices.Sorted(maps.Keys(resultCounts)) {
		t.Logf("%7d %s", resultCounts[result], result)
	}
	for _, result := range requiredResults {
		if resultCounts[result] == 0 && *seedCount >= minSeedsForCoverage && *onlyJob == "" && !t.Failed() {
			t.Errorf("no seed had the result %q", result)
		}
	}
}

func checkSeed(t *testing.T, seed uint64, trace io.Writer) *journal.History {
	history, report := simulate(t, generateScenario(seed), trace)
	if err := report.Err(); err != nil {
		t.Error(err)
	}
	return history
}

func countResults(counts map[string]int, history *journal.History) {
	countTimerResults(counts, history)
	countPipelineResults(counts, history)
	for _, job := range history.Jobs {
		for _, run := range job.Ledger {
			counts[strings.TrimSpace(string(run.State)+" "+run.Reason)]++
			if job.Continuous && run.State == admin.Failed {
				counts["restart"]++
			} else if job.FixedDelay > 0 {
				counts["fixed delay"]++
			}
		}
		if job.PauseAfterFailures > 0 && len(job.Periods) > 1 {
			counts["pause after failures"]++
		}
		if len(job.Ledger) > 0 && job.Ledger[0].Count != job.Ledger[len(job.Ledger)-1].Count {
			counts["count change"]++
		}
	}
	for _, p := range history.Processes {
		for i, attempt := range p.Attempts {
			switch {
			case slices.ContainsFunc(p.Attempts[max(i-4, 0):i], func(a *journal.Attempt) bool { return isScheduledOverlap(a, attempt) }):
				counts["overlap"]++
			case attempt.Status == journal.Yielded:
				counts["yield"]++
			case attempt.Number > 1:
				counts["retry"]++
			case attempt.Recovered:
				counts["recovery"]++
			}
		}
	}
}

func countPipelineResults(counts map[string]int, history *journal.History) {
	for _, p := range history.Processes {
		counts["start on success"] += len(p.Attempts.ForJob(startedJob))
		for _, attempt := range p.FanOutAttempts {
			switch {
			case attempt.Job != editedJob:
				counts["ForEach task"]++
			case attempt.Number > 1:
				counts["task retry"]++
			case attempt.Recovered:
				counts["task recovery"]++
			}
		}
	}
}

func isScheduledOverlap(a, next *journal.Attempt) bool {
	return a.Job == next.Job && a.Item == next.Item && a.Token == next.Token && a.Request == "" && next.Request == "" && a.End.After(next.Start)
}

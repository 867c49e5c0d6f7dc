package bench

import (
	"encoding/json"
	"fmt"
	"io"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/shardjob/shardjob/bench/load"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

const processes = 3

// cleanupScope is a benchmark whose cleanups can run early, so that trials do not overlap.
type cleanupScope struct {
	testing.TB
	cleanups []func()
}

func (s *cleanupScope) Cleanup(f func()) { s.cleanups = append(s.cleanups, f) }

func (s *cleanupScope) close() {
	for _, f := range slices.Backward(s.cleanups) {
		f()
	}
}

// deployment is the worker processes and the store of one system.
type deployment struct {
	store
	workers []*testbed.Process
	inputs  []io.WriteCloser
}

func startDeployment(b testing.TB, l load.Load) *deployment {
	worker, f := testbed.BuildProgram(b, "./worker"), &deployment{store: startStore(b, l.System)}
	l.Endpoints, l.Processes = f.endpoints, processes
	for l.Process = range processes {
		argument, err := json.Marshal(l)
		requireNoError(b, err)
		cmd := exec.Command(worker, string(argument))
		input, err := cmd.StdinPipe()
		requireNoError(b, err)
		f.workers, f.inputs = append(f.workers, testbed.StartProcess(b, cmd)), append(f.inputs, input)
		if l.System == "dbos" { // concurrent processes fail to create its schema
			f.waitUntilReady(b)
		}
	}
	f.waitUntilReady(b)
	return f
}

func (f *deployment) waitUntilReady(b testing.TB) {
	for _, w := range f.workers {
		testbed.WaitUntil(b, "a worker to start", func() bool { return strings.Contains(w.Stdout(), "ready\n") })
	}
}

// result is the measurements of one trial.
type result struct {
	ran, duplicated    float64 // fractions of the runs that were due
	p50, p99           time.Duration
	pollingInterval    time.Duration
	commits, bytes     float64 // for each run
	cores              float64
	trims, compactions float64 // in the window
	memory             int64   // sum of the peaks of the three processes
}

// isSustained defines when a system sustains a load.
func (r result) isSustained() bool { return r.ran >= 0.999 && r.p99 < time.Second+r.pollingInterval }

// estimateStartupPerJob returns the approximate startup time of a system for each job.
func estimateStartupPerJob(l load.Load) time.Duration {
	if l.System == "shardjob" || l.System == "gocron" {
		return 250 * time.Microsecond
	}
	return 25 * time.Microsecond
}

// runTrial runs a load on a new store, and measures the fires in a window after a warm-up.
func runTrial(tb testing.TB, l load.Load, length time.Duration) result {
	b := &cleanupScope{TB: tb}
	defer b.close()
	// A burst is scheduled just after the estimated startup, to avoid waiting for up to a minute.
	l.Second = time.Now().Add(*warmUp + 4*time.Second + time.Duration(l.Units/l.Items)*estimateStartupPerJob(l)).Second()
	f := startDeployment(b, l)
	window := load.Window{First: l.GetLastFire(time.Now().Add(*warmUp + l.Every)), Fires: max(1, int(length/l.Every))}
	for _, input := range f.inputs {
		requireNoError(b, json.NewEncoder(input).Encode(window))
	}
	last := window.First.Add(time.Duration(window.Fires-1) * l.Every)
	time.Sleep(time.Until(window.First.Add(-min(l.Every/20, 2*time.Second))))
	before := f.measureUsage(b)
	time.Sleep(time.Until(last.Add(min(l.Every-l.Every/20, 5*time.Second))))
	after := f.measureUsage(b)
	time.Sleep(time.Until(last.Add(2*time.Second + l.PollingInterval))) // for runs that are late

	stats := load.NewStats(l, window)
	for _, input := range f.inputs {
		requireNoError(b, input.Close())
	}
	for _, w := range f.workers {
		var workerStats load.Stats
		w.Wait()
		requireNoError(b, json.Unmarshal([]byte(strings.TrimPrefix(w.Stdout(), "ready\n")), &workerStats))
		stats.Merge(&workerStats)
		if lost := strings.Count(w.Output(), "cannot prove its lease"); lost > 0 {
			fmt.Printf("    a process of %s lost its lease\n", l.System)
		}
	}
	distinct, calls := stats.CountRuns()
	due, ran := float64(l.Units*window.Fires), float64(max(distinct, 1))
	return result{
		ran: float64(distinct) / due, duplicated: float64(calls-distinct) / due, p50: stats.GetLagQuantile(0.5), p99: stats.GetLagQuantile(0.99),
		commits: (after.commits - before.commits) / ran, bytes: (after.bytes - before.bytes) / ran,
		cores: (after.cpu - before.cpu) / after.at.Sub(before.at).Seconds(), memory: stats.PeakMemory,
		pollingInterval: l.PollingInterval, trims: after.trims - before.trims, compactions: after.compactions - before.compactions,
	}
}

// results is repeated trials of one load.
type results []result

// runTrials stops early once most trials have failed.
func runTrials(b testing.TB, l load.Load) results {
	var rs results
	for len(rs) < *repeats && rs.isSustained() {
		rs = append(rs, runTrial(b, l, *length))
	}
	return rs
}

// isSustained reports whether a majority of the trials has sustained the load, or still can.
func (rs results) isSustained() bool {
	return 2*len(slices.DeleteFunc(slices.Clone(rs), result.isSustained)) < *repeats
}

// formatRange formats the median, minimum and maximum of metric.
func (rs results) formatRange(format string, metric func(result) float64) string {
	values := make([]float64, len(rs))
	for i, r := range rs {
		values[i] = metric(r)
	}
	slices.Sort(values)
	if len(values) == 1 {
		return fmt.Sprintf(format, values[0])
	}
	return fmt.Sprintf(format+" ("+format+"–"+format+")", values[len(values)/2], values[0], values[len(values)-1])
}

const heading = "| system | work | units | ran, % | doubled, % | p50 lag, ms | p99 lag, ms | commits a run | log bytes a run | cores | MiB | ranges trimmed | compactions |"

func (rs results) print(work string, l load.Load) {
	ms := func(d time.Duration) float64 { return d.Seconds() * 1000 }
	fmt.Println("|", strings.Join([]string{
		l.System, work, fmt.Sprint(l.Units),
		rs.formatRange("%.2f", func(r result) float64 { return 100 * r.ran }),
		rs.formatRange("%.2g", func(r result) float64 { return 100 * r.duplicated }),
		rs.formatRange("%.1f", func(r result) float64 { return ms(r.p50) }),
		rs.formatRange("%.1f", func(r result) float64 { return ms(r.p99) }),
		rs.formatRange("%.2g", func(r result) float64 { return r.commits }),
		rs.formatRange("%.0f", func(r result) float64 { return r.bytes }),
		rs.formatRange("%.2f", func(r result) float64 { return r.cores }),
		rs.formatRange("%.0f", func(r result) float64 { return float64(r.memory >> 20) }),
		rs.formatRange("%.0f", func(r result) float64 { return r.trims }),
		rs.formatRange("%.0f", func(r result) float64 { return r.compactions }),
	}, " | "), "|")
}

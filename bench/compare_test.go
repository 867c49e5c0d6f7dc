package bench

import (
	"cmp"
	"flag"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/shardjob/shardjob/bench/load"
	"github.com/shardjob/shardjob/bench/queue"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

var (
	length  = flag.Duration("length", time.Minute, "of each trial's window")
	warmUp  = flag.Duration("warm-up", 15*time.Second, "before each window")
	repeats = flag.Int("repeats", 3, "trials of each load that is reported")
	units   = flag.Int("units", 10_000, "of the fixed load")
	from    = flag.Int("from", 0, "the load at which each search starts; zero: about where it ends on two cores")
	members = flag.Int("members", 1, "of etcd")
	delay   = flag.Duration("delay", 0, "added to each way between etcd's members, and to its clients")
)

// variant is a system with the item count of its jobs. Only Shardjob and River depend on the item count.
type variant struct {
	name, system string
	items        int
	initialLoad  int // the load at which the search starts
}

var variants = []variant{
	{"shardjob-sharded", "shardjob", 100, 250_000}, {"shardjob-single", "shardjob", 1, 50_000},
	{"river-sharded", "river", 100, 20_000}, {"river-single", "river", 1, 15_000},
	{"claim-batch", "claim-batch", 1, 100_000}, {"claim-each", "claim-each", 1, 4000},
	{"gocron", "gocron", 1, 20_000}, {"plain-robfig", "plain-robfig", 1, 300_000},
}

var initialTimerLoads = map[string]int{"shardjob": 10_000, "river": 3000, "dbos": 500}

var workloads = []struct {
	name        string
	every, work time.Duration
}{{"instant", time.Second, 0}, {"100ms", time.Second, 100 * time.Millisecond}, {"burst", time.Minute, 0}}

// forEachVariant calls measure for each workload and variant that -bench selects.
func forEachVariant(b *testing.B, measure func(b *testing.B, label string, l load.Load, from int)) {
	fmt.Println(heading)
	for _, w := range workloads {
		for _, c := range variants {
			b.Run(w.name+"/"+c.name, func(b *testing.B) {
				label := w.name + strings.TrimPrefix(strings.ReplaceAll(c.name, "-s", ", s"), c.system)
				measure(b, label, load.Load{System: c.system, Units: *units, Items: c.items, Every: w.every, Work: w.work}, cmp.Or(*from, c.initialLoad))
				b.ReportMetric(0, "ns/op")
			})
		}
	}
	for _, system := range queue.Systems {
		b.Run("timers/"+system.Name, func(b *testing.B) {
			l := load.Load{System: system.Name, Timers: true, PollingInterval: system.PollingInterval, Units: *units, Items: 1, Every: time.Second}
			measure(b, "timers", l, cmp.Or(*from, initialTimerLoads[system.Name]))
			b.ReportMetric(0, "ns/op")
		})
	}
}

// BenchmarkFixed gives every system the same load.
func BenchmarkFixed(b *testing.B) {
	forEachVariant(b, func(b *testing.B, label string, l load.Load, _ int) { runTrials(b, l).print(label, l) })
}

// loadSteps increases by about 25% in each step.
var loadSteps = []int{
	200, 250, 300, 400, 500, 600, 800, 1000, 1250, 1500, 2000, 2500, 3000, 4000, 5000, 6000, 8000, 10_000, 12_500, 15_000, 20_000, 25_000, 30_000, 40_000, 50_000, 60_000, 80_000,
	100_000, 125_000, 150_000, 200_000, 250_000, 300_000, 400_000, 500_000, 600_000,
}

// BenchmarkHighest finds the highest of loadSteps that a short trial sustains, and then decreases the load until
// full trials do. It also prints each step that fails.
func BenchmarkHighest(b *testing.B) {
	forEachVariant(b, func(b *testing.B, label string, l load.Load, from int) {
		runShortTrial := func(step int) bool {
			l.Units = loadSteps[step]
			r := runTrial(b, l, 5*time.Second)
			if !r.isSustained() {
				results{r}.print(label+", too high", l)
			}
			return r.isSustained()
		}
		step, _ := slices.BinarySearch(loadSteps, from)
		if runShortTrial(step) {
			for step+1 < len(loadSteps) && runShortTrial(step+1) {
				step++
			}
		} else {
			for step--; step >= 0 && !runShortTrial(step); step-- {
			}
		}
		for ; step >= 0; step-- {
			l.Units = loadSteps[step]
			rs := runTrials(b, l)
			if rs.isSustained() {
				rs.print(label, l)
				return
			}
			rs.print(label+", too high", l)
		}
		fmt.Printf("| %s | %s | under %d |\n", l.System, label, loadSteps[0])
	})
}

// BenchmarkRestart kills the process that runs a long unit, and measures the time until that run restarts. After 90
// s it reports "not restarted".
func BenchmarkRestart(b *testing.B) {
	for _, c := range slices.DeleteFunc(slices.Clone(variants), func(c variant) bool { return c.items > 1 || c.system == "plain-robfig" }) {
		b.Run(c.system, func(b *testing.B) {
			var times []string
			for range *repeats {
				times = append(times, measureRestart(b, load.Load{System: c.system, Units: 1, Items: 1, Every: time.Second, Work: time.Hour, LogStarts: true}))
			}
			fmt.Printf("| %s | restart after kill -9 | %s |\n", c.system, strings.Join(times, ", "))
			b.ReportMetric(0, "ns/op")
		})
	}
}

func measureRestart(tb testing.TB, l load.Load) string {
	b := &cleanupScope{TB: tb}
	defer b.close()
	f := startDeployment(b, l)
	time.Sleep(*warmUp)
	// findStart returns a worker's first start of wantFire, or of any fire if that is zero.
	findStart := func(w *testbed.Process, wantFire int64) (fire int64, at time.Time) {
		for line := range strings.Lines(w.Stdout()) {
			var nanos int64
			if n, _ := fmt.Sscanf(line, "start %d %d\n", &fire, &nanos); n == 2 && (wantFire == 0 || fire == wantFire) {
				return fire, time.Unix(0, nanos)
			}
		}
		return 0, time.Time{}
	}
	var fire int64
	var target *testbed.Process
	testbed.WaitUntil(b, "a run to start", func() bool {
		for i := 0; i < processes && fire == 0; i++ {
			target = f.workers[i]
			fire, _ = findStart(target, 0)
		}
		return fire != 0
	})
	target.Kill()
	for killed := time.Now(); time.Since(killed) < 90*time.Second; time.Sleep(100 * time.Millisecond) {
		for _, w := range f.workers {
			if _, at := findStart(w, fire); at.After(killed) {
				return at.Sub(killed).Round(10 * time.Millisecond).String()
			}
		}
	}
	return "not restarted"
}

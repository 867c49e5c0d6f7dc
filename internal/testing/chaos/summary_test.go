package chaos

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/shardjob/shardjob/internal/testing/journal"
)

// injectedFault is one fault of a test.
type injectedFault struct {
	Kind string
	journal.Interval
	Killed string // the name of the process, for kill -9
}

// measureTakeover returns the time from kill until the last of the killed process's items of job started on another
// process. ok is false if it held none. The job must fire often and use MisfireRunAll.
func measureTakeover(h *journal.History, kill injectedFault, job string) (elapsed time.Duration, ok bool) {
	before, after := map[int]*journal.Attempt{}, map[int]*journal.Attempt{}
	for _, p := range h.Processes {
		for _, a := range p.Attempts {
			switch {
			case a.Job != job:
			case p.Name == kill.Killed || a.Start.Before(kill.From):
				if last := before[a.Item]; last == nil || last.Token < a.Token {
					before[a.Item] = a
				}
			case after[a.Item] == nil || a.Start.Before(after[a.Item].Start):
				after[a.Item] = a
			}
		}
	}
	for item, last := range before {
		if next := after[item]; next != nil && last.Lease.Process.Name == kill.Killed && !last.Lease.Lost {
			elapsed, ok = max(elapsed, next.Start.Sub(kill.From)), true
		}
	}
	return elapsed, ok
}

// isIsolated reports whether no other fault was active from half a lease TTL before kill until its takeover.
func isIsolated(h *journal.History, faults []injectedFault, kill injectedFault, elapsed time.Duration) bool {
	interval := journal.Interval{From: kill.From.Add(-h.LeaseTTL / 2), To: kill.From.Add(elapsed)}
	return !slices.ContainsFunc(faults, func(other injectedFault) bool { return other != kill && other.Overlaps(interval) })
}

// countLostLeases counts the leases that workers logged as lost, and those among them that no injected
// fault explains. A starved machine causes those, and they count as faults too.
func countLostLeases(h *journal.History, faults []injectedFault) (all, unplanned int) {
	for _, p := range h.Processes {
		for _, lease := range p.Leases {
			if !lease.Lost {
				continue
			}
			all++
			lastTTL := journal.Interval{From: lease.Aborted.Add(-h.LeaseTTL), To: lease.Aborted}
			if !slices.ContainsFunc(faults, func(f injectedFault) bool { return f.Killed == "" && f.Overlaps(lastTTL) }) {
				unplanned++
			}
		}
	}
	return all, unplanned
}

// formatSummary describes a checked history. It measures takeovers on job.
func formatSummary(h *journal.History, faults []injectedFault, r *journal.Report, job string) string {
	var text strings.Builder
	kinds := map[string]int{}
	var all, isolated []time.Duration
	for _, fault := range faults {
		kinds[fault.Kind]++
		if fault.Killed == "" {
			continue
		}
		if elapsed, ok := measureTakeover(h, fault, job); ok {
			if all = append(all, elapsed); isIsolated(h, faults, fault, elapsed) {
				isolated = append(isolated, elapsed)
			}
		}
	}
	fmt.Fprintf(&text, "%d faults:\n", len(faults))
	for _, kind := range slices.Sorted(maps.Keys(kinds)) {
		fmt.Fprintf(&text, "  %4d %s\n", kinds[kind], kind)
	}
	losses, unplanned := countLostLeases(h, faults)
	fmt.Fprintf(&text, "%d processes lost %d leases, %d of them with no active fault\n", len(h.Processes), losses, unplanned)
	fmt.Fprintf(&text, "%d runs in %d attempts, and %d skipped by a policy or a pause\n", r.RunCount, r.AttemptCount, r.SkipCount)
	fmt.Fprintf(&text, "%d fires of timers, and %d tasks of fan-outs\n", r.TimerFireCount, r.TaskCount)
	fmt.Fprintf(&text, "%d lost\n", len(r.Violations[journal.LostRun]))
	fmt.Fprintf(&text, "%d overlaps on live processes, %d on frozen ones\n", len(r.Violations[journal.Overlap]), r.StalledOverlapCount)
	fmt.Fprintf(&text, "%d repeats: %d without a fault, %d without Recovered, %d beyond one an item a fault\n",
		r.RepeatCount, len(r.Violations[journal.RepeatWithoutFault]), len(r.Violations[journal.RepeatWithoutRecovered]), len(r.Violations[journal.MultipleRepeats]))
	fmt.Fprintf(&text, "takeover after kill -9, with a lease TTL of %v:\n  alone: %s\n  all:   %s", h.LeaseTTL, formatTakeovers(isolated), formatTakeovers(all))
	return text.String()
}

func formatTakeovers(times []time.Duration) string {
	if len(times) == 0 {
		return "no kills"
	}
	slices.Sort(times)
	return fmt.Sprintf("%d kills, median %v, max %v", len(times), times[len(times)/2].Round(time.Millisecond), slices.Max(times).Round(time.Millisecond))
}

func TestTakeoverIsMeasuredToTheSuccessorsStart(t *testing.T) {
	t.Parallel()
	killTime := time.Now()
	var h journal.History
	for i, offset := range []time.Duration{-time.Second, 4 * time.Second} {
		p := &journal.Process{Name: fmt.Sprint("w", i)}
		p.Attempts = journal.Attempts{{Job: "j", Token: int64(i + 1), Lease: &journal.Lease{Process: p}, Start: killTime.Add(offset)}}
		h.Processes = append(h.Processes, p)
	}
	if elapsed, ok := measureTakeover(&h, injectedFault{From: killTime, Killed: "w0"}, "j"); !ok || elapsed != 4*time.Second {
		t.Errorf("got %v, %t, want 4s", elapsed, ok)
	}
}

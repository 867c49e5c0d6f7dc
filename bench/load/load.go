// Package load defines the messages between the benchmark's driver and its workers.
package load

import (
	"fmt"
	"math/bits"
	"sync/atomic"
	"time"
)

// Load is the work that one system is given.
type Load struct {
	System    string
	Endpoints []string // of etcd, or PostgreSQL's URL
	Process   int      // index of this process, below Processes
	Processes int

	Units int           // due at each fire
	Items int           // of each job; 1 for one-item jobs
	Every time.Duration // a second or a minute
	// Second is the second of the minute at which a load of once a minute is due.
	Second int
	Work   time.Duration // duration of each handler call
	// Timers makes each unit a one-off timer, which the workers set. System is then one of queue.Systems.
	Timers bool
	// PollingInterval is the lag that the system has by design.
	PollingInterval time.Duration
	// LogStarts makes each handler print a line when it starts.
	LogStarts bool
}

// TimerCallers is the number of goroutines of a process that set timers.
const TimerCallers = 256

// Cron returns the load's schedule.
func (l *Load) Cron() string {
	if l.Every == time.Minute {
		return fmt.Sprintf("%d * * * * *", l.Second)
	}
	return "* * * * * *"
}

// GetLastFire returns the newest fire at or before t.
func (l *Load) GetLastFire(t time.Time) time.Time {
	offset := time.Duration(l.Second) * time.Second
	return t.Add(-offset).Truncate(l.Every).Add(offset)
}

// Window is the range of fires that is measured.
type Window struct {
	First time.Time
	Fires int
}

const (
	lagStep    = 100 * time.Microsecond
	lagBuckets = 200_000 // 20 s; the last bucket counts all larger lags
)

// Stats counts the handler calls in a window. RecordCall is safe for concurrent use.
type Stats struct {
	Ran  []uint64 // a bit for each unit at each fire
	Lags []uint32 // histogram of start lags
	// PeakMemory is the maximum resident set size, in bytes.
	PeakMemory int64
}

// NewStats returns empty stats.
func NewStats(l Load, w Window) *Stats {
	return &Stats{Ran: make([]uint64, (l.Units*w.Fires+63)/64), Lags: make([]uint32, lagBuckets)}
}

// RecordCall counts one handler call, if fire is in the window.
func (s *Stats) RecordCall(l *Load, w *Window, unit int, fire time.Time) {
	lag, n := time.Since(fire), int(fire.Sub(w.First)/l.Every)
	if fire.Before(w.First) || n >= w.Fires {
		return
	}
	bit := n*l.Units + unit
	atomic.OrUint64(&s.Ran[bit/64], 1<<(bit%64))
	atomic.AddUint32(&s.Lags[min(max(lag, 0)/lagStep, lagBuckets-1)], 1)
}

// Merge adds the stats of another process.
func (s *Stats) Merge(other *Stats) {
	for i, word := range other.Ran {
		s.Ran[i] |= word
	}
	for i, n := range other.Lags {
		s.Lags[i] += n
	}
	s.PeakMemory += other.PeakMemory
}

// CountRuns returns the number of distinct runs and the number of calls.
func (s *Stats) CountRuns() (distinct, calls int) {
	for _, word := range s.Ran {
		distinct += bits.OnesCount64(word)
	}
	for _, n := range s.Lags {
		calls += int(n)
	}
	return distinct, calls
}

// GetLagQuantile returns the given quantile of the start lag.
func (s *Stats) GetLagQuantile(quantile float64) time.Duration {
	_, calls := s.CountRuns()
	seen := 0
	for i, n := range s.Lags {
		if seen += int(n); float64(seen) >= quantile*float64(calls) {
			return time.Duration(i+1) * lagStep
		}
	}
	return 0
}

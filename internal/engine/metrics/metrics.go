// Package metrics is the Prometheus collector of one instance. Counters and histograms are updated on each event.
// Gauges are computed at each scrape, so they cost nothing in between.
//
// Every method that records a value is a no-op on a nil receiver.
package metrics

import (
	"maps"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/shardjob/shardjob/internal/model/record"
)

// State is an instance at the time of a scrape.
type State struct {
	Leader, Healthy bool
	LeaseMargin     time.Duration
	// Load is nil if the scrape of the holder timed out.
	Load *Load
	// Registered reports whether a job is registered.
	Registered func(job string) bool
}

// Load is the work that an instance has.
type Load struct {
	Queued, Running int
	// Jobs has the jobs with an item that is held or assigned here.
	Jobs map[string]JobLoad
}

// JobLoad summarizes an instance's items of one job.
type JobLoad struct {
	Held, Unheld int
	// LastSuccess is the oldest last success of the Enabled items, which are held and not disabled.
	Enabled     int
	LastSuccess record.Time
	// NextDue is when the oldest fire that has not started is due, or zero if there is none.
	NextDue record.Time
}

// Set is one instance's metrics. It is safe for concurrent use.
type Set struct {
	registerer prometheus.Registerer
	getState   func() State
	descs      descs

	// These have no label for the job, since each would be a dozen series for every job.
	duration, lag, writeDuration, writeSize prometheus.Histogram
	writeErrors, leaseLosses                prometheus.Counter

	mu   sync.Mutex
	jobs map[string]*Job
}

// Register adds an instance's metrics to registerer, labelled with namespace and id. Each scrape calls getState.
func Register(registerer prometheus.Registerer, namespace, id string, getState func() State) (*Set, error) {
	labels := prometheus.Labels{"namespace": namespace, "instance_id": id}
	histogram := func(name, help string, buckets ...float64) prometheus.Histogram {
		return prometheus.NewHistogram(prometheus.HistogramOpts{Name: name, Help: help, ConstLabels: labels, Buckets: buckets})
	}
	counter := func(name, help string) prometheus.Counter {
		return prometheus.NewCounter(prometheus.CounterOpts{Name: name, Help: help, ConstLabels: labels})
	}
	s := &Set{
		registerer: registerer, getState: getState, descs: newDescs(labels), jobs: map[string]*Job{},
		duration: histogram("shardjob_attempt_duration_seconds", "How long attempts took.",
			.001, .005, .025, .1, .25, 1, 2.5, 10, 30, 60, 300, 900, 3600, 4*3600, 24*3600),
		lag: histogram("shardjob_start_lag_seconds", "How long after they were due runs started.",
			.001, .0025, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 15, 60, 300, 3600),
		writeDuration: histogram("shardjob_etcd_write_duration_seconds", "Duration of each attempt to commit claims and results.",
			.001, .0025, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10),
		writeSize: histogram("shardjob_etcd_write_size_bytes", "The size of each commit of claims and results.",
			prometheus.ExponentialBuckets(256, 4, 7)...),
		writeErrors: counter("shardjob_etcd_write_errors_total", "Failed attempts to commit claims and results."),
		leaseLosses: counter("shardjob_lease_losses_total", "Times that the instance could not prove its lease and released its items."),
	}
	if err := registerer.Register(s); err != nil {
		return nil, err
	}
	return s, nil
}

// Unregister undoes Register.
func (s *Set) Unregister() {
	if s != nil {
		s.registerer.Unregister(s)
	}
}

// ObserveStart records the start lag of a run, unless due is zero.
func (s *Set) ObserveStart(at time.Time, due record.Time) {
	if s != nil && due != 0 {
		s.lag.Observe(max(0, at.Sub(due.Time())).Seconds())
	}
}

// ObserveAttempt records the duration of an attempt.
func (s *Set) ObserveAttempt(started, ended time.Time) {
	if s != nil {
		s.duration.Observe(max(0, ended.Sub(started)).Seconds())
	}
}

// ObserveWrite records one commit attempt.
func (s *Set) ObserveWrite(duration time.Duration, bytes int, err error) {
	if s == nil {
		return
	}
	s.writeDuration.Observe(duration.Seconds())
	if err != nil {
		s.writeErrors.Inc()
	} else {
		s.writeSize.Observe(float64(bytes))
	}
}

// RecordLeaseLoss records that the instance fenced itself.
func (s *Set) RecordLeaseLoss() {
	if s != nil {
		s.leaseLosses.Inc()
	}
}

// Job returns a job's counters, and creates them on first use. They outlive a lease.
func (s *Set) Job(name string) *Job {
	if s == nil {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.jobs[name] == nil {
		s.jobs[name] = newJob()
	}
	return s.jobs[name]
}

// DeleteJob removes a job's series.
func (s *Set) DeleteJob(name string) {
	if s != nil {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.jobs, name)
	}
}

// RetainJobs removes the series of every job for which registered returns false.
func (s *Set) RetainJobs(registered func(job string) bool) {
	if s != nil {
		s.mu.Lock()
		defer s.mu.Unlock()
		maps.DeleteFunc(s.jobs, func(name string, _ *Job) bool { return !registered(name) })
	}
}

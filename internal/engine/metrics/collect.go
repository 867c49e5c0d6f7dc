package metrics

import (
	"maps"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/shardjob/shardjob/internal/model/record"
)

// maxJobsWithZeroCounters is the job count up to which counters are exported at zero. A series that starts at zero
// lets rate() see its first event, but most of a job's counters stay zero.
const maxJobsWithZeroCounters = 200

type descs struct {
	all []*prometheus.Desc

	leader, healthy, margin, queued, running      *prometheus.Desc
	items, lastSuccess, nextDue                   *prometheus.Desc
	runs, skips, retries, failovers, cutOff, busy *prometheus.Desc
}

func newDescs(labels prometheus.Labels) (d descs) {
	desc := func(name, help string, variable ...string) *prometheus.Desc {
		d.all = append(d.all, prometheus.NewDesc(name, help, variable, labels))
		return d.all[len(d.all)-1]
	}
	const job = "job_name" // Prometheus reserves "job" for the scrape target
	d.leader = desc("shardjob_leader", "1 if the instance is its namespace's leader.")
	d.healthy = desc("shardjob_healthy", "1 if Scheduler.Health reports nothing.")
	d.margin = desc("shardjob_lease_margin_seconds", "How long the instance would keep running without another lease renewal.")
	d.queued = desc("shardjob_queue_depth", "Runs that are queued for a resource or a slot.")
	d.running = desc("shardjob_running_attempts", "Attempts that have started and not returned.")
	d.items = desc("shardjob_items", "Items that the instance holds, and items assigned to it that it does not hold yet.", job, "state")
	d.lastSuccess = desc("shardjob_last_success_timestamp_seconds", "The fire time of the last success of the held item that is furthest behind; 0 if it has had none.", job)
	d.nextDue = desc("shardjob_next_due_timestamp_seconds", "When the oldest fire that a held item has not started is due.", job)
	d.runs = desc("shardjob_runs_total", "Runs that ended, by outcome. Skips are not among them.", job, "outcome")
	d.skips = desc("shardjob_skips_total", "Fires that an item skipped, by reason.", job, "reason")
	d.retries = desc("shardjob_retries_total", "Attempts that failed and used a retry.", job)
	d.failovers = desc("shardjob_failovers_total", "Items taken over from a holder that never released them.", job)
	d.cutOff = desc("shardjob_cut_off_runs_total", "Runs that ended after a crash, a lost lease or a drain had cut off an attempt.", job)
	d.busy = desc("shardjob_busy_seconds_total", "Time taken by the attempts that have returned.", job)
	return d
}

func (s *Set) listCollectors() []prometheus.Collector {
	return []prometheus.Collector{s.duration, s.lag, s.writeDuration, s.writeSize, s.writeErrors, s.leaseLosses}
}

// Describe implements prometheus.Collector.
func (s *Set) Describe(out chan<- *prometheus.Desc) {
	for _, desc := range s.descs.all {
		out <- desc
	}
	for _, c := range s.listCollectors() {
		c.Describe(out)
	}
}

// Collect implements prometheus.Collector.
func (s *Set) Collect(out chan<- prometheus.Metric) {
	for _, c := range s.listCollectors() {
		c.Collect(out)
	}
	state, scrape := s.getState(), scrape{&s.descs, out}
	scrape.emitBool(s.descs.leader, state.Leader)
	scrape.emitBool(s.descs.healthy, state.Healthy)
	scrape.emitGauge(s.descs.margin, state.LeaseMargin.Seconds())
	var jobLoads map[string]JobLoad
	if state.Load != nil {
		scrape.emitLoad(state.Load)
		jobLoads = state.Load.Jobs
	}

	s.mu.Lock()
	jobs := maps.Clone(s.jobs)
	s.mu.Unlock()
	for name, job := range jobs {
		// Without a lease there is no holder to drop a job that was unregistered.
		if jobLoads[name].Held > 0 || state.Registered(name) {
			scrape.emitCounters(name, job.snapshot(), len(jobs) <= maxJobsWithZeroCounters)
		}
	}
}

type scrape struct {
	*descs
	out chan<- prometheus.Metric
}

func (s scrape) emitGauge(desc *prometheus.Desc, value float64, labels ...string) {
	s.out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, value, labels...)
}

func (s scrape) emitBool(desc *prometheus.Desc, set bool) {
	if set {
		s.emitGauge(desc, 1)
	} else {
		s.emitGauge(desc, 0)
	}
}

func (s scrape) emitLoad(load *Load) {
	seconds := func(t record.Time) float64 { return float64(t) / 1000 }
	s.emitGauge(s.queued, float64(load.Queued))
	s.emitGauge(s.running, float64(load.Running))
	for name, jobLoad := range load.Jobs {
		s.emitGauge(s.items, float64(jobLoad.Held), name, "held")
		s.emitGauge(s.items, float64(jobLoad.Unheld), name, "unheld")
		if jobLoad.Enabled > 0 {
			s.emitGauge(s.lastSuccess, seconds(jobLoad.LastSuccess), name)
		}
		if jobLoad.NextDue != 0 {
			s.emitGauge(s.nextDue, seconds(jobLoad.NextDue), name)
		}
	}
}

func (s scrape) emitCounters(name string, c counts, includeZeros bool) {
	counter := func(desc *prometheus.Desc, value float64, labels ...string) {
		if value > 0 || includeZeros {
			s.out <- prometheus.MustNewConstMetric(desc, prometheus.CounterValue, value, labels...)
		}
	}
	for outcome, n := range c.runs {
		counter(s.runs, float64(n), name, outcome)
	}
	for reason, n := range c.skips {
		counter(s.skips, float64(n), name, reason)
	}
	counter(s.retries, float64(c.retries), name)
	counter(s.failovers, float64(c.failovers), name)
	counter(s.cutOff, float64(c.cutOff), name)
	counter(s.busy, c.busySeconds, name)
}

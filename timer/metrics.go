package timer

import (
	"context"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/shardjob/shardjob/election"
	"github.com/shardjob/shardjob/internal/engine"
	"github.com/shardjob/shardjob/internal/model/item"
)

// metricsExtension has the metrics of one scheduler's queues.
type metricsExtension struct {
	registerer         prometheus.Registerer // nil without Config.Registerer
	timers             *prometheus.GaugeVec
	attempts           *prometheus.CounterVec
	startLag, duration *prometheus.HistogramVec
}

// Init implements engine.Extension.
func (m *metricsExtension) Init(host *engine.Host) error {
	labels := prometheus.Labels{"namespace": host.Registry.Namespace(), "instance_id": host.ID}
	newHistogram := func(name, help string) *prometheus.HistogramVec {
		buckets := []float64{.001, .0025, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 15, 60, 300, 3600}
		return prometheus.NewHistogramVec(prometheus.HistogramOpts{Name: name, Help: help, ConstLabels: labels, Buckets: buckets}, []string{"queue"})
	}
	m.timers = prometheus.NewGaugeVec(prometheus.GaugeOpts{
		Name: "shardjob_timers", ConstLabels: labels,
		Help: "Timers in the instance's partitions: all that are held, and of those the waiting, running and failed ones.",
	}, []string{"queue", "state"})
	m.attempts = prometheus.NewCounterVec(prometheus.CounterOpts{
		Name: "shardjob_timer_attempts_total", Help: "Attempts of timers, by outcome.", ConstLabels: labels,
	}, []string{"queue", "outcome"})
	m.startLag = newHistogram("shardjob_timer_start_lag_seconds", "How long after their fire time the runs of timers started.")
	m.duration = newHistogram("shardjob_timer_attempt_duration_seconds", "How long the attempts of timers took.")
	if m.registerer != nil {
		host.RegisterController(m)
	}
	return nil
}

// Run implements election.Controller. It registers the metrics during each session, so that none outlives
// Scheduler.Run. They keep their values between sessions.
func (m *metricsExtension) Run(ctx context.Context, env election.Env) {
	for _, collector := range []prometheus.Collector{m.timers, m.attempts, m.startLag, m.duration} {
		if err := m.registerer.Register(collector); err != nil {
			env.Log.Error("Registerer refused a metric of the timer queues", "error", err)
		} else {
			defer m.registerer.Unregister(collector)
		}
	}
	<-ctx.Done()
}

// queueMetrics is the series of one queue.
type queueMetrics struct {
	held, waiting, running, failed prometheus.Gauge
	attempts                       map[item.AttemptStatus]prometheus.Counter
	startLag, duration             prometheus.Observer
}

var outcomeLabels = map[item.AttemptStatus]string{
	item.Done: "succeeded", item.Errored: "failed", item.TimedOut: "timed_out", item.Skipped: "skipped", item.Yielded: "interrupted",
}

func (m *metricsExtension) newQueueMetrics(queue string) *queueMetrics {
	metrics := &queueMetrics{
		held: m.timers.WithLabelValues(queue, "held"), waiting: m.timers.WithLabelValues(queue, "waiting"),
		running: m.timers.WithLabelValues(queue, "running"), failed: m.timers.WithLabelValues(queue, "failed"),
		startLag: m.startLag.WithLabelValues(queue), duration: m.duration.WithLabelValues(queue),
		attempts: map[item.AttemptStatus]prometheus.Counter{},
	}
	for status, label := range outcomeLabels {
		metrics.attempts[status] = m.attempts.WithLabelValues(queue, label)
	}
	return metrics
}

func (m *queueMetrics) observeResult(status item.AttemptStatus, duration time.Duration) {
	m.attempts[status].Inc()
	m.duration.Observe(duration.Seconds())
}

// gaugeValues is one holder's part of its queue's gauges.
type gaugeValues struct{ held, waiting, running, failed int }

func (h *holder) publishGauges(values gaugeValues) {
	h.metrics.held.Add(float64(values.held - h.gauges.held))
	h.metrics.waiting.Add(float64(values.waiting - h.gauges.waiting))
	h.metrics.running.Add(float64(values.running - h.gauges.running))
	h.metrics.failed.Add(float64(values.failed - h.gauges.failed))
	h.gauges = values
}

package fanout

import (
	"context"
	"sync"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/election"
	"github.com/shardjob/shardjob/internal/engine"
	"github.com/shardjob/shardjob/internal/fanoutstore"
	"github.com/shardjob/shardjob/internal/model/item"
	"github.com/shardjob/shardjob/registry"
)

// extension has the coordinators and the metrics of one instance's fan-outs.
type extension struct {
	scheduler *shardjob.Scheduler
	calls     engine.CallGuard

	registerer prometheus.Registerer // nil without Config.Registerer
	planned    *prometheus.CounterVec
	attempts   *prometheus.CounterVec
	duration   *prometheus.HistogramVec

	mu           sync.Mutex // is locked before coordinator.mu
	coordinators map[coordinatorKey]*coordinator
}

type coordinatorKey struct {
	session *registry.Session
	job     string
	id      fanoutstore.ID
}

// Init implements engine.Extension.
func (e *extension) Init(host *engine.Host) error {
	e.coordinators, e.registerer = map[coordinatorKey]*coordinator{}, e.scheduler.Config().Registerer
	labels := prometheus.Labels{"namespace": host.Registry.Namespace(), "instance_id": host.ID}
	e.planned = prometheus.NewCounterVec(prometheus.CounterOpts{
		Name: "shardjob_fanout_planned_tasks_total", Help: "Tasks in the plans that the instance has stored.", ConstLabels: labels,
	}, []string{"job_name"})
	e.attempts = prometheus.NewCounterVec(prometheus.CounterOpts{
		Name: "shardjob_fanout_task_attempts_total", Help: "Attempts of fan-out tasks, by outcome.", ConstLabels: labels,
	}, []string{"job_name", "outcome"})
	e.duration = prometheus.NewHistogramVec(prometheus.HistogramOpts{
		Name: "shardjob_fanout_task_duration_seconds", Help: "How long the attempts of fan-out tasks took.", ConstLabels: labels,
		Buckets: []float64{.001, .005, .025, .1, .25, 1, 2.5, 5, 15, 60, 300, 3600},
	}, []string{"job_name"})
	if e.registerer != nil {
		host.RegisterController(e)
	}
	return nil
}

// Run implements election.Controller. It registers the metrics during each session, so that none outlives
// Scheduler.Run.
func (e *extension) Run(ctx context.Context, env election.Env) {
	for _, collector := range []prometheus.Collector{e.planned, e.attempts, e.duration} {
		if err := e.registerer.Register(collector); err != nil {
			env.Log.Error("Registerer refused a metric of the fan-outs", "error", err)
		} else {
			defer e.registerer.Unregister(collector)
		}
	}
	<-ctx.Done()
}

// jobMetrics is the series of one job.
type jobMetrics struct {
	planned  prometheus.Counter
	attempts map[item.AttemptStatus]prometheus.Counter
	duration prometheus.Observer
}

var outcomeLabels = map[item.AttemptStatus]string{
	item.Done: "succeeded", item.Errored: "failed", item.TimedOut: "timed_out", item.Skipped: "skipped", item.Yielded: "interrupted",
}

func (e *extension) newJobMetrics(job string) jobMetrics {
	metrics := jobMetrics{planned: e.planned.WithLabelValues(job), duration: e.duration.WithLabelValues(job), attempts: map[item.AttemptStatus]prometheus.Counter{}}
	for status, label := range outcomeLabels {
		metrics.attempts[status] = e.attempts.WithLabelValues(job, label)
	}
	return metrics
}

// attachWorker adds w to the instance's coordinator of its fire, which it starts if there is none.
func (e *extension) attachWorker(w *worker) {
	e.mu.Lock()
	defer e.mu.Unlock()
	key := coordinatorKey{w.attempt.Session, w.attempt.Job, w.id}
	w.coordinator = e.coordinators[key]
	isNew := w.coordinator == nil
	if isNew {
		w.coordinator = newCoordinator(e, key, w)
		e.coordinators[key] = w.coordinator
	}
	if w.coordinator.addWorker(w); isNew {
		go w.coordinator.run(w.attempt.LeaseContext())
	}
}

// removeCoordinator removes c if it has no worker and nothing to store, and reports whether it did.
func (e *extension) removeCoordinator(c *coordinator) bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.workers) > 0 || len(c.held) > 0 {
		return false
	}
	delete(e.coordinators, c.key)
	return true
}

package metrics

import (
	"fmt"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/shardjob/shardjob/internal/model/record"
)

var success = []record.Result{{State: record.Succeeded}}

func register(b *testing.B, load *Load) (*Set, *prometheus.Registry) {
	registry := prometheus.NewRegistry()
	set, err := Register(registry, "bench", "a", func() State { return State{Load: load} })
	if err != nil {
		b.Fatal(err)
	}
	return set, registry
}

// BenchmarkRun measures all metric updates of one successful run.
func BenchmarkRun(b *testing.B) {
	set, _ := register(b, nil)
	job, started := set.Job("invoices"), time.Now()
	due, ended := record.At(started), started.Add(time.Millisecond)
	b.ReportAllocs()
	for b.Loop() {
		set.ObserveStart(started, due)
		set.ObserveAttempt(started, ended)
		job.RecordAttempt(time.Millisecond, false)
		job.RecordResults(success)
	}
}

// BenchmarkScrape gathers an instance that holds 10,000 scheduled jobs, each of which has succeeded.
func BenchmarkScrape(b *testing.B) {
	load := &Load{Jobs: map[string]JobLoad{}}
	set, registry := register(b, load)
	for i := range 10_000 {
		name := fmt.Sprint("job-", i)
		load.Jobs[name] = JobLoad{Held: 1, Enabled: 1, LastSuccess: 1, NextDue: 2}
		set.Job(name).RecordAttempt(time.Millisecond, false)
		set.Job(name).RecordResults(success)
	}
	series := 0
	for b.Loop() {
		families, err := registry.Gather()
		if err != nil {
			b.Fatal(err)
		}
		series = 0
		for _, family := range families {
			series += len(family.Metric)
		}
	}
	b.ReportMetric(float64(series), "series")
}

// Package workload defines the jobs of the fixtures in ../testdata. It is compiled against both the
// release and this build, so it uses only the release's documented API.
package workload

import (
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/sharding"
	"github.com/shardjob/shardjob/workflow"
	"github.com/shardjob/shardjob/workflow/depend"
)

// Namespace is the namespace of the fixtures.
const Namespace = "fixture"

// EdgeCaseText has the characters that JSON encoders escape in different ways.
const EdgeCaseText = "<a href=\"x\">&amp;</a> \\ / \u2028\u2029 \x00\b\f\n\r\t\x1f\x7f \u00e9 \ufffd \U0001F600"

// BinaryValue is not valid UTF-8.
const BinaryValue = "\xff\xfe\x00binary"

// Register registers every job. With injectFaults, "import" blocks after a checkpoint, "daily" blocks
// from 2 January 2026 and step "etl.load" fails.
func Register(sched *shardjob.Scheduler, injectFaults bool) error {
	succeed := func(context.Context, *shardjob.Shard) error { return nil }
	block := func(ctx context.Context) error {
		<-ctx.Done()
		return context.Cause(ctx)
	}
	downstream, err := depend.Apply(sched, shardjob.Job{Name: "downstream", Handler: succeed},
		depend.Rule{Condition: depend.Condition{Job: "daily"}, Timeout: 90 * time.Minute})
	errs := []error{err}
	for _, job := range []shardjob.Job{
		downstream,
		{Name: "buffered", Cron: "* * * * * *", Handler: succeed},
		{Name: "wide", Cron: "* * * * * *", Shards: 8, Handler: succeed},
		{Name: "edited", Cron: "@yearly", Shards: 2, Handler: succeed},
		{Name: "import", Shards: 2, Handler: func(ctx context.Context, s *shardjob.Shard) error {
			s.Logger().Info("importing", "recovered", s.Recovered)
			if !injectFaults {
				return s.SetOutput(s.Checkpoint())
			}
			if err := s.SaveCheckpoint(ctx, []byte([]string{"row 41 \u2028", BinaryValue}[s.Item])); err != nil {
				return err
			}
			return block(ctx)
		}},
		{Name: "daily", Cron: "@daily", End: time.Date(2026, 2, 1, 0, 0, 0, 0, time.UTC), Handler: func(ctx context.Context, s *shardjob.Shard) error {
			if injectFaults && s.FireTime.Day() > 1 {
				return block(ctx)
			}
			return nil
		}},
		{
			Name: "report", Shards: 2,
			BeforeFire: func(context.Context, shardjob.Fire) error { return nil },
			AfterFire:  func(context.Context, shardjob.Fire, shardjob.Outcome) error { return nil },
			Handler:    func(_ context.Context, s *shardjob.Shard) error { return s.SetOutput([]byte(s.Parameter)) },
		},
		{
			Name: "all-settings", Description: EdgeCaseText, Cron: "0 0 1 1 *", TimeZone: "Europe/Berlin",
			Start: time.Date(2020, 1, 2, 3, 4, 5, 6e6, time.UTC), End: time.Date(2021, 1, 1, 0, 0, 0, 0, time.UTC),
			Exclude: []string{"2020-12-24..2020-12-26"}, Jitter: 1500 * time.Microsecond, Shards: 3,
			Placement: sharding.Placement{Strategy: sharding.Average, Selector: "!spot", Static: map[int]string{1: "h<&>"}},
			Parameter: EdgeCaseText, ItemParameters: map[int]string{1: "a", 2: "", 10: EdgeCaseText},
			Misfire: shardjob.MisfireSkip, MisfireGrace: time.Hour, MisfireBacklog: 7, Timeout: 90 * time.Second,
			Retry:      shardjob.Retry{Max: 3, Delay: time.Millisecond, Factor: 1.1, MaxDelay: time.Minute, Jitter: 1.0 / 3},
			AtMostOnce: true, CrashLimit: 5, Priority: shardjob.PriorityLow, MaxConcurrent: 2, History: 50,
			// U+FF5E and U+1F600 sort differently in UTF-8 and in UTF-16.
			Annotations: map[string]string{EdgeCaseText: EdgeCaseText, "\uff5e": "", "\U0001F600": "", "B": "", "a": ""},
			Handler:     succeed,
		},
		{Name: "empty-values", Exclude: []string{}, ItemParameters: map[int]string{}, Annotations: map[string]string{},
			Placement: sharding.Placement{Static: map[int]string{}}, Handler: succeed},
	} {
		errs = append(errs, sched.Register(job))
	}
	for i, jitter := range []float64{1e-6, 1e-7, 1.5e-10, math.SmallestNonzeroFloat64, math.Copysign(0, -1)} {
		errs = append(errs, sched.Register(shardjob.Job{Name: fmt.Sprint("float-", i), Retry: shardjob.Retry{Factor: 1000, Jitter: jitter}, Handler: succeed}))
	}
	return errors.Join(append(errs, registerWorkflow(sched, injectFaults))...)
}

func registerWorkflow(sched *shardjob.Scheduler, injectFaults bool) error {
	extract := func(_ context.Context, s *shardjob.Shard) error { return s.SetOutput([]byte(BinaryValue)) }
	load := func(ctx context.Context, s *shardjob.Shard) error {
		if injectFaults {
			return errors.New("load failed: " + EdgeCaseText)
		}
		rows, err := workflow.InputOf(ctx).Output("extract")
		return errors.Join(err, s.SetOutput(rows))
	}
	return workflow.Register(sched, workflow.Workflow{Job: shardjob.Job{Name: "etl"}, Output: "load", Steps: []workflow.Step{
		{Job: shardjob.Job{Name: "extract", Handler: extract}},
		{Job: shardjob.Job{Name: "load", Handler: load}, After: []string{"extract"}},
	}})
}

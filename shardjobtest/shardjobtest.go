// Package shardjobtest tests handlers, alone or in a cluster inside the test process. Package
// [github.com/shardjob/shardjob/shardjobtest/memetcd] runs schedulers on a fake clock.
package shardjobtest

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/model/timeline"
)

// NewShard returns the first attempt of one item of a job, with the job's parameters, its zone and a
// logger that writes to the test's output. Set its other fields as the test needs. Its checkpoint is kept
// in memory, so SaveCheckpoint also sets the one that a handler starts from.
func NewShard(t testing.TB, job shardjob.Job, item int, fire time.Time) *shardjob.Shard {
	s := &shardjob.Shard{
		Job: job.Name, Item: item, Count: max(job.Shards, 1), FireTime: fire.UTC(), Attempt: 1, Token: 1, Instance: "test",
		Continuous: job.Continuous,
		Parameter:  job.Parameter, ItemParameter: job.ItemParameters[item], TimeZone: timeline.ZoneName(job.Cron, job.TimeZone),
	}
	s.SetLogger(slog.New(slog.NewTextHandler(t.Output(), nil)).With("job", job.Name, "item", item))
	return s
}

// Fire calls a job's handler once for each item, in order and without etcd, and returns their
// errors joined. It applies the job's timeout, but no retries, hooks or middleware. A job that
// Register would reject fails the test, as does a continuous one. A broadcast job has one item.
//
// Fire keeps no checkpoints: each item starts without one, and what it saves is discarded, so a second
// call does not resume the first. To test resumption, reuse one [NewShard] or run a [Cluster].
func Fire(t testing.TB, job shardjob.Job, fire time.Time) error {
	t.Helper()
	if err := job.Validate(); err != nil {
		t.Fatal(err)
	}
	if job.Continuous {
		t.Fatalf("job %q is Continuous, so Fire would not return; call its handler with NewShard and a context that the test cancels", job.Name)
	}
	var errs []error
	for item := range max(job.Shards, 1) {
		ctx, cancel := t.Context(), func() {}
		if job.Timeout > 0 {
			ctx, cancel = context.WithTimeoutCause(ctx, job.Timeout, shardjob.ErrTimeout)
		}
		if err := job.Handler(ctx, NewShard(t, job, item, fire)); err != nil {
			errs = append(errs, fmt.Errorf("item %d: %w", item, err))
		}
		cancel()
	}
	return errors.Join(errs...)
}

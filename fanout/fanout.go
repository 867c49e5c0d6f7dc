// Package fanout builds a job's handler from a plan of tasks that is known only at run time.
//
// For each fire, one item calls Plan. All items then pull its tasks in plan order, so a long task delays no other,
// and one item passes the results to Reduce. Progress is stored in etcd: a crash repeats only the tasks that were
// running or whose results were not stored yet, and a rerun repeats only those that failed.
package fanout

import (
	"cmp"
	"context"
	jsonv2 "encoding/json/v2"
	"errors"
	"fmt"
	"reflect"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/model/jobconfig"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/typedjson"
)

// Limits of one fire. Sizes are those of the JSON encoding.
const (
	// MaxTasks is the maximum number of tasks in a plan.
	MaxTasks = 1_000_000
	// MaxTaskBytes and MaxResultBytes limit one task and one result.
	MaxTaskBytes, MaxResultBytes = 64 << 10, 64 << 10
	// MaxTotalBytes limits all tasks together, and all results together.
	MaxTotalBytes = 256 << 20
	// MaxShards is the maximum number of items.
	MaxShards = 1024
)

const (
	defaultRetention = 7 * 24 * time.Hour
	minRetention     = time.Minute
)

// Config is a fan-out over tasks of type T with results of type R. Only Plan and Process are required. Tasks and
// results are stored as unencrypted JSON, so their fields must be exported.
//
// The job's items are the workers, and each runs one task at a time. Every item ends with the result of the whole
// fan-out.
type Config[T, R any] struct {
	// Plan returns the fire's tasks. Once they are stored it is not called again for that fire, so it need not be
	// deterministic. [shardjob.Skip] skips the fire.
	Plan func(ctx context.Context, s *shardjob.Shard) ([]T, error)
	// Process does one task. In s, Attempt, Recovered, Token, RunID, TaskIndex and the logger are the task's.
	// [shardjob.NoRetry] and [shardjob.RetryAfter] apply to the task. [shardjob.Skip] completes it with the zero R.
	Process func(ctx context.Context, s *shardjob.Shard, task T) (R, error)
	// Reduce gets every result, in plan order, after all tasks have completed. It is called again only after it has
	// failed or was interrupted. What it passes to [shardjob.Shard.SetOutput] is the output of the fire's first item.
	// Nil: results are not stored.
	Reduce func(ctx context.Context, s *shardjob.Shard, results []R) error

	// Retry is the policy for each task's failed attempts. A task that waits for a retry occupies no item. Zero: no
	// retries.
	Retry shardjob.Retry
	// Timeout cancels the context of each attempt of a task. Zero: none.
	Timeout time.Duration
	// Retention is how long the plan and the results of a fire that has not succeeded are kept for a rerun, from
	// when its last item ends. It is at least a minute. Zero: 7 days.
	Retention time.Duration
}

// Handler returns the handler for [shardjob.Job], or all validation errors.
func (c Config[T, R]) Handler() (shardjob.Handler, error) {
	h := &handler{
		plan: c.encodePlan, process: c.processTask, timeout: c.Timeout, retention: cmp.Or(c.Retention, defaultRetention),
		retry: record.Retry{
			Max: c.Retry.Max, Delay: record.Duration(c.Retry.Delay), Factor: c.Retry.Factor,
			MaxDelay: record.Duration(c.Retry.MaxDelay), Jitter: c.Retry.Jitter,
		},
	}
	if c.Reduce != nil {
		h.reduce = c.reduceResults
	}
	marshalerTo := reflect.TypeFor[jsonv2.MarshalerTo]()
	errs := []error{jobconfig.Check(&record.Settings{Shards: 1, Retry: h.retry, Timeout: record.Duration(c.Timeout)}), typedjson.CheckFields[T](marshalerTo)}
	if c.Reduce != nil {
		errs = append(errs, typedjson.CheckFields[R](marshalerTo))
	}
	if c.Plan == nil {
		errs = append(errs, errors.New("the Plan function is missing"))
	}
	if c.Process == nil {
		errs = append(errs, errors.New("the Process function is missing"))
	}
	if h.retention < minRetention {
		errs = append(errs, fmt.Errorf("the Retention is %v, and must be at least %v", c.Retention, minRetention))
	}
	if err := errors.Join(errs...); err != nil {
		return nil, fmt.Errorf("fanout: %w", err)
	}
	// The handler saves no checkpoint, so a count change is never refused. It waits for the fires in progress.
	return shardjob.WithCountPolicy(shardjob.CountRefuse, h.handle), nil
}

// handler is a Config whose functions take and return JSON.
type handler struct {
	plan func(context.Context, *shardjob.Shard) (*encodedPlan, error)
	// process returns no result unless needsResult is set.
	process func(ctx context.Context, s *shardjob.Shard, task []byte, needsResult bool) ([]byte, error)
	reduce  func(ctx context.Context, s *shardjob.Shard, results [][]byte) error // can be nil

	retry              record.Retry
	timeout, retention time.Duration
}

func (c Config[T, R]) encodePlan(ctx context.Context, s *shardjob.Shard) (*encodedPlan, error) {
	tasks, err := c.Plan(ctx, s)
	if err != nil {
		return nil, err
	}
	if len(tasks) > MaxTasks {
		return nil, shardjob.NoRetry(fmt.Errorf("task %d exceeds the limit of %d tasks; the plan has %d", MaxTasks, MaxTasks, len(tasks)))
	}
	plan := &encodedPlan{}
	for index, task := range tasks {
		data, err := typedjson.Encode(task)
		if err == nil {
			err = plan.addTask(data)
		}
		if err != nil {
			return nil, shardjob.NoRetry(fmt.Errorf("task %d: %w", index, err))
		}
	}
	plan.closePage()
	return plan, nil
}

func (c Config[T, R]) processTask(ctx context.Context, s *shardjob.Shard, data []byte, needsResult bool) ([]byte, error) {
	task, err := typedjson.Decode[T](data)
	if err != nil {
		return nil, shardjob.NoRetry(fmt.Errorf("decoding the stored task as %T: %w", task, err))
	}
	result, err := c.Process(ctx, s, task)
	if err != nil || !needsResult {
		return nil, err
	}
	if data, err = typedjson.Encode(result); err == nil && len(data) > MaxResultBytes {
		err = fmt.Errorf("the result has %d bytes as JSON, and the limit is %d", len(data), MaxResultBytes)
	}
	return data, shardjob.NoRetry(err)
}

func (c Config[T, R]) reduceResults(ctx context.Context, s *shardjob.Shard, encoded [][]byte) (err error) {
	results := make([]R, len(encoded))
	for index, data := range encoded {
		if string(data) == skippedResult {
			continue
		}
		if results[index], err = typedjson.Decode[R](data); err != nil {
			return shardjob.NoRetry(fmt.Errorf("decoding the stored result of task %d as %T: %w", index, results[index], err))
		}
	}
	return c.Reduce(ctx, s, results)
}

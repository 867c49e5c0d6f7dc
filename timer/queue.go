package timer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/engine"
	"github.com/shardjob/shardjob/internal/model/item"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/timerstore"
	"github.com/shardjob/shardjob/sharding"
)

// Config sets up a [Queue]. Only Name and Handler are required. Each instance applies its own Timeout, Retry, misfire
// settings and limits to the timers that it fires.
type Config[T any] struct {
	// Name is also the name of the queue's job, by which operators pause it or change its count.
	Name string
	// Description is shown to operators.
	Description string
	// Handler is called for each fire. Its result means the same as that of a [shardjob.Handler], and
	// [shardjob.NoRetry], [shardjob.RetryAfter] and [shardjob.Skip] apply.
	Handler func(ctx context.Context, event Event[T]) error

	// Shards is the number of items, up to [MaxShards], and so of instances that share the timers. Zero: 16.
	Shards int
	// Placement selects which instances get which items.
	Placement sharding.Placement
	// Concurrency limits the queue's concurrent handlers on this instance. Zero: 1,000.
	Concurrency int

	// Timeout cancels the context of each attempt. Zero: none.
	Timeout time.Duration
	// Retry is the policy for failed attempts. A recurring timer's later fires wait for them. Zero: no retries.
	Retry shardjob.Retry
	// CrashLimit is how many holders may crash during one attempt before its run fails. It is at least 2, since
	// the first crash does not show which timers had started. Zero: 3.
	CrashLimit int
	// MaxFailed is how many failed timers the queue keeps. Each item keeps its share, and deletes the oldest beyond
	// it. Zero: 10,000.
	MaxFailed int

	// Misfire is the policy for fires that could not start on time. A late one-off timer runs, except under
	// [shardjob.MisfireSkip]. Zero: [shardjob.MisfireRunOnce].
	Misfire shardjob.Misfire
	// MisfireGrace and MisfireBacklog are as in [shardjob.Job].
	MisfireGrace   time.Duration
	MisfireBacklog int

	// Annotations are stored with the job's settings, for tools.
	Annotations map[string]string
}

// DefaultShards is the default of [Config.Shards].
const DefaultShards = 16

const (
	defaultConcurrency    = 1000
	defaultCrashLimit     = 3
	defaultMaxFailed      = 10_000
	defaultMisfireBacklog = 1000
)

// Validate returns every error in the config, each with the name of its field. NewQueue calls it.
func (c Config[T]) Validate() error {
	// The policies have the limits of a scheduled job's.
	job := shardjob.Job{
		Name: c.Name, Description: c.Description, Shards: c.Shards, Placement: c.Placement, Timeout: c.Timeout, Retry: c.Retry,
		Cron: "@daily", CrashLimit: c.CrashLimit, Misfire: c.Misfire, MisfireGrace: c.MisfireGrace, MisfireBacklog: c.MisfireBacklog, Annotations: c.Annotations,
	}
	if c.Handler != nil {
		job.Handler = func(context.Context, *shardjob.Shard) error { return nil }
	}
	errs := []error{job.Validate()}
	if c.Shards > MaxShards {
		errs = append(errs, fmt.Errorf("queue %q: Shards: %d is over the limit of %d", c.Name, c.Shards, MaxShards))
	}
	if c.CrashLimit == 1 {
		errs = append(errs, fmt.Errorf("queue %q: CrashLimit: 1 would fail timers that had not started; use at least 2", c.Name))
	}
	if c.Concurrency < 0 {
		errs = append(errs, fmt.Errorf("queue %q: Concurrency: %d is negative", c.Name, c.Concurrency))
	}
	if c.MaxFailed < 0 {
		errs = append(errs, fmt.Errorf("queue %q: MaxFailed: %d is negative", c.Name, c.MaxFailed))
	}
	return errors.Join(errs...)
}

// Queue fires this instance's share of a queue's timers, and has the methods of a [Client].
type Queue[T any] struct{ *Client[T] }

// NewQueue registers the queue's job with sched, before or during its Run. It does not contact etcd.
func NewQueue[T any](sched *shardjob.Scheduler, config Config[T]) (*Queue[T], error) {
	job, queue, err := NewJob(sched, config)
	if err == nil {
		err = sched.Register(job)
	}
	if err != nil {
		return nil, err
	}
	return queue, nil
}

// NewJob is NewQueue for a caller that passes the job to sched's Register or Replace itself.
func NewJob[T any](sched *shardjob.Scheduler, config Config[T]) (shardjob.Job, *Queue[T], error) {
	if err := config.Validate(); err != nil {
		return shardjob.Job{}, nil, err
	}
	host := sched.ExtensionHost()
	store, err := timerstore.New(host.Registry, config.Name)
	if err != nil {
		return shardjob.Job{}, nil, err
	}
	metrics, err := engine.Attach(host, &metricsExtension{registerer: sched.Config().Registerer})
	if err != nil {
		return shardjob.Job{}, nil, err
	}
	runner := &queueRunner{
		host: host, store: store, metrics: metrics.newQueueMetrics(config.Name), log: host.Log.With("job", config.Name),
		slots:     make(chan struct{}, cmp.Or(config.Concurrency, defaultConcurrency)),
		isolation: make(chan struct{}, 1), crashLimit: cmp.Or(config.CrashLimit, defaultCrashLimit),
		timeout: config.Timeout, maxFailed: cmp.Or(config.MaxFailed, defaultMaxFailed),
		retry: record.Retry{
			Max: config.Retry.Max, Delay: record.Duration(config.Retry.Delay), Factor: config.Retry.Factor,
			MaxDelay: record.Duration(config.Retry.MaxDelay), Jitter: config.Retry.Jitter,
		},
		misfire: misfirePolicy{
			policy: config.Misfire, backlog: cmp.Or(config.MisfireBacklog, defaultMisfireBacklog),
			grace: cmp.Or(config.MisfireGrace, max(item.DefaultGrace, 3*host.LeaseTTL)),
		},
		handler: wrapHandler(config.Handler, sched.Config().Middleware),
	}
	annotations := map[string]string{timerstore.Annotation: "true", engine.AnnotationOwnMiddleware: "true"}
	maps.Copy(annotations, config.Annotations)
	job := shardjob.Job{
		Name: config.Name, Description: config.Description, Continuous: true, Handler: runner.runItem,
		Shards: cmp.Or(config.Shards, DefaultShards), Placement: config.Placement, Annotations: annotations,
	}
	return job, &Queue[T]{&Client[T]{store}}, nil
}

// wrapHandler adapts handler to middleware, which sees a panic or an undecodable payload as the attempt's error.
func wrapHandler[T any](handler func(context.Context, Event[T]) error, middleware []shardjob.Middleware) shardjob.Handler {
	wrapped := func(ctx context.Context, s *shardjob.Shard) error {
		return engine.CallWithRecovery(func() error {
			attempt := timerstore.GetAttempt(ctx)
			if attempt == nil {
				return shardjob.NoRetry(errors.New("a Middleware passed a context that is not derived from the attempt's"))
			}
			payload, err := decodePayload[T](attempt.Payload)
			if err != nil {
				return shardjob.NoRetry(err)
			}
			return handler(ctx, Event[T]{
				ID: s.ItemParameter, Payload: payload, FireTime: s.FireTime, Attempt: s.Attempt, Recovered: s.Recovered, RunID: s.RunID(), Shard: s,
			})
		})
	}
	for _, wrap := range slices.Backward(middleware) {
		wrapped = wrap(wrapped)
	}
	return wrapped
}

package shardjob

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/shardjob/shardjob/internal/engine"
	"github.com/shardjob/shardjob/internal/follow"
	"github.com/shardjob/shardjob/internal/hooks"
	"github.com/shardjob/shardjob/internal/model/item"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/model/timeline"
	"github.com/shardjob/shardjob/registry"
	"github.com/shardjob/shardjob/sharding"
)

// attemptRunner executes each attempt of a job.
type attemptRunner struct {
	instance    *engine.Instance
	scheduler   *Scheduler
	dates       map[string]Date
	steps       []Handler // called before the handler
	handler     Handler   // wrapped in its middleware
	countPolicy CountPolicy
	progress    progressReader
}

// newRegistration returns the engine's registration of job, whose encoded spec is spec.
func (s *Scheduler) newRegistration(job Job, spec string) *engine.Job {
	// Middleware sees a panic of the handler as an error. Its own panics are recovered too.
	c := &attemptRunner{instance: s.instance, scheduler: s, dates: maps.Clone(job.Dates), handler: withPanicRecovery(job.Handler), countPolicy: CountPolicyOf(job.Handler)}
	c.progress.lock = make(chan struct{}, 1)
	if job.Annotations[engine.AnnotationOwnMiddleware] == "" {
		for _, wrap := range slices.Backward(s.config.Middleware) {
			c.handler = wrap(c.handler)
		}
	}
	registration := &engine.Job{Name: job.Name, Spec: spec, Digest: record.Digest(spec), Prepare: c.prepare}
	if job.Placement.Strategy == sharding.Load {
		if registration.Loads = s.instance.Loads; !job.Continuous {
			c.handler = withLoadMeasurement(c.handler)
		}
	}
	if job.Pool != "" {
		hooks.AttachPools(s.instance) // follows the pool's size from before the first run
	}
	var followers []*hooks.Follower
	if job.AfterFire != nil {
		followers = append(followers, hooks.NewAfterFire(s.instance, job.Name, bindAfterFire(job.Name, job.AfterFire)))
	}
	if job.PauseAfterFailures > 0 {
		followers = append(followers, hooks.NewPauseAfterFailures(s.instance, job.Name))
	}
	for _, follower := range followers {
		c.steps = append(c.steps, func(ctx context.Context, _ *Shard) error { return follower.WaitForPosition(ctx, nil) })
	}
	if len(followers) > 0 {
		registration.FlushResultsImmediately = true
		registration.RunBackground = func(ctx, leaseCtx context.Context, session *registry.Session) {
			var running sync.WaitGroup
			for _, follower := range followers {
				running.Go(func() { follower.Run(ctx, leaseCtx, session) })
			}
			running.Wait()
		}
	}
	if job.WaitFor != nil {
		c.steps = append(c.steps, job.WaitFor)
	}
	if job.BeforeFire != nil {
		c.steps = append(c.steps, newBeforeFireStep(job.BeforeFire))
	}
	return registration
}

func (c *attemptRunner) prepare(a *engine.Attempt) func(context.Context) item.AttemptResult {
	shard := &Shard{
		Job: a.Job, Item: a.Item, Instance: c.instance.ID, Dates: c.dates,
		attempt: a, baseLogger: c.instance.Log, scheduler: c.scheduler, countPolicy: c.countPolicy, progressReader: &c.progress,
	}
	return func(ctx context.Context) item.AttemptResult {
		if shard.initFromAttempt(a); a.Session.Restoration.MayRepeat(&a.Run, a.Request) {
			ctx = registry.WithMayRepeat(ctx)
		}
		result := engine.ClassifyError(engine.CallWithRecovery(func() error { return c.runAttempt(ctx, shard) }))
		if result.Status == item.Yielded && ctx.Err() == nil && a.YieldsForCountChange() {
			result = shard.continueUnderNewCount(ctx, result)
		}
		if result.Output = shard.Output(); (result.Status == item.Errored || result.Status == item.TimedOut) && ctx.Err() == nil {
			shard.addLogAttributes(shard.baseLogger).Error("an attempt failed", "error", record.TruncateText(result.Message, 16<<10)) // large enough for a panic's stack
		}
		return result
	}
}

// initFromAttempt sets the fields that are known only once the attempt starts.
func (s *Shard) initFromAttempt(a *engine.Attempt) {
	s.Count, s.FireTime, s.Request, s.Continuous = a.Count.Shards, a.Run.Fire.Time(), a.Run.Request, a.Continuous
	s.TimeZone = timeline.ZoneName(a.Active.Cron, a.Active.Zone)
	s.Attempt, s.Recovered, s.Token = a.Run.Failures+1, a.Run.Recovered, a.Token
	s.Parameter, s.ItemParameter = a.Active.Parameter, a.Active.ItemParameters[a.Item]
	s.LastSuccess, s.checkpoint = a.LastSuccess.Time(), a.Checkpoint
	s.readsPrevious.Store(a.Checkpoint != nil && a.Checkpoint.ReadsPrevious && a.Checkpoint.CountPolicy == "")
	if a.Request != nil {
		s.Parameter, s.Recovered = cmp.Or(a.Request.Parameter, s.Parameter), s.Recovered || a.Request.Continued
	}
}

func (c *attemptRunner) runAttempt(ctx context.Context, shard *Shard) error {
	for _, step := range c.steps {
		if err := step(ctx, shard); err != nil {
			return err
		}
	}
	pool := shard.attempt.Active.GetPool()
	needsPermit := pool != "" || shard.attempt.Active.MaxConcurrent > 0
	if needsPermit {
		permits, err := hooks.AcquirePermits(ctx, c.instance, shard.attempt, pool)
		defer permits.Release()
		if err != nil {
			return err
		}
	}
	// The steps can outlast the lease. The handler has not started, so the run only yields.
	if hasWaited := len(c.steps) > 0 || needsPermit; hasWaited && shard.attempt.LeaseContext().Err() != nil {
		return ErrYield
	}
	shard.attempt.MarkHandlerStart()
	return engine.CallWithTimeout(ctx, shard.attempt.Active.Timeout.D(), func(ctx context.Context) error { return c.handler(ctx, shard) })
}

func withPanicRecovery(handler Handler) Handler {
	return func(ctx context.Context, s *Shard) error {
		return engine.CallWithRecovery(func() error { return handler(ctx, s) })
	}
}

func newBeforeFireStep(hook func(context.Context, Fire) error) Handler {
	var beforeFire hooks.BeforeFire
	return func(ctx context.Context, s *Shard) error {
		return beforeFire.WaitForResult(ctx, s.attempt, s.Logger, func(ctx context.Context) error {
			return hook(ctx, Fire{Job: s.Job, FireTime: s.FireTime, Request: s.Request, Count: s.Count, Parameter: s.Parameter})
		})
	}
}

func bindAfterFire(job string, hook func(context.Context, Fire, Outcome) error) hooks.BindFunc {
	return func(ended *follow.Fire, parameter string) func(context.Context) error {
		fire := Fire{Job: job, FireTime: ended.Key.Fire.Time(), Request: ended.Request, Count: ended.Count, Parameter: parameter}
		outcome := newOutcome(ended)
		return func(ctx context.Context) error { return hook(ctx, fire, outcome) }
	}
}

func newOutcome(ended *follow.Fire) Outcome {
	s := ended.Summary()
	var members []string
	for _, item := range slices.Sorted(maps.Keys(ended.Results)) {
		if member := ended.Results[item].Member; member != "" {
			members = append(members, member)
		}
	}
	return Outcome{
		State: string(s.State), Message: s.Message, Started: s.Started.Time(), Ended: s.Ended.Time(),
		Succeeded: int(s.Tally[record.Succeeded]), Stopped: int(s.Tally[record.Stopped]), Skipped: int(s.Tally[record.Skipped]),
		Failed: int(s.Tally[record.Failed]+s.Tally[record.TimedOut]+s.Tally[record.Interrupted]) + ended.Missing,

		instances: strings.Join(members, " "),
	}
}

// Package shardjob runs sharded, scheduled jobs across the processes of a service, with etcd and no central
// scheduler.
//
// Each process creates a [Scheduler], registers the same [Job] values and calls [Scheduler.Run]. A job's items are
// distributed over the processes, and each process fires its own. When one joins, stops or crashes, items move; no
// run is lost, and none runs on two instances at once. docs/guarantees.md states the promises and their limits.
package shardjob

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/engine"
	"github.com/shardjob/shardjob/internal/model/item"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/rename"
	"github.com/shardjob/shardjob/registry"
	"github.com/shardjob/shardjob/sharding"
)

// Config sets up a [Scheduler]. Only Etcd and Namespace are required.
type Config struct {
	// Etcd is the client to use. The caller owns it, with its TLS and auth, and closes it after
	// Run has returned.
	Etcd *clientv3.Client
	// Namespace is the application's part of etcd: the keys under /shardjob/<Namespace>/.
	Namespace string
	// InstanceID names this instance. A second process with the same id waits until the first one's lease ends.
	// Empty: a name that is unique to this Scheduler.
	InstanceID string
	// Host is the name under which operators can disable this machine and pin items to it.
	// Empty: the operating system's host name.
	Host string
	// Address is where this instance receives requests for its items, in any form. Routers return it; see
	// docs/routing.md. Empty: only the items of continuous jobs are routed to this instance.
	Address string

	// LeaseTTL is how long after a crash other instances take over, and about how long this one keeps running
	// without etcd. It is from 1 s to 24 hours, and is rounded up to whole seconds and to etcd's minimum. Zero: 10
	// s.
	LeaseTTL time.Duration
	// DrainTimeout is how long runs may continue after Run's context is cancelled. Zero: 20 s, and no limit for the
	// runs of a job with [Job.AtMostOnce], which cannot be repeated.
	DrainTimeout time.Duration

	// Labels are matched by the selectors of [Job.Placement].
	Labels map[string]string
	// Weight is this instance's share of the items, relative to the others. Zero: 1.
	Weight int
	// Strategies are custom placement strategies, which jobs name in [Job.Placement].
	Strategies map[string]sharding.Strategy

	// MaxConcurrent is the number of slots: how many handlers run at once here. Zero: as many as
	// the CPU, file descriptors and processes allow; see docs/overload.md.
	MaxConcurrent int
	// MaxQueue is how many runs may wait for a slot. A scheduled run beyond it is recorded as
	// skipped. Zero: 100,000.
	MaxQueue int
	// Pools declares the size of each pool that [Job.Pool] names: how many handlers of its jobs run at once in the
	// namespace. The smallest size that a live instance declares applies, unless an operator has set one.
	Pools map[string]int

	// Middleware wraps every handler, but no hook or WaitFor; the first is the outermost.
	Middleware []Middleware
	// Logger receives the instance's log, and is the base of [Shard.Logger]. If it blocks, runs continue: up to 4
	// MiB of records are buffered, the rest are dropped and counted, and [Scheduler.Health] reports it. Nil:
	// [slog.Default].
	Logger *slog.Logger
	// Registerer gets the instance's metrics, from New until Run returns. Several schedulers may
	// share one. docs/metrics.md lists the metrics. Nil: there are none.
	Registerer prometheus.Registerer
	// LogURL is where this instance serves its attempts' logs, for the console and the command line.
	// Empty: it serves none.
	LogURL string

	// History is how many fires of each job the ledger keeps, and HistoryAge for how long. The largest values of the
	// instances that were live in the last 24 hours apply, and a budget of an eighth of etcd's quota overrides both.
	// Zero: 1,000 fires and 35 days.
	History    int
	HistoryAge time.Duration
	// NoCompaction stops the leader, while this instance is live, from compacting etcd's history when
	// etcd is half full. Set it only where etcd compacts by itself.
	NoCompaction bool

	// MaxTxnOps must match etcd's --max-txn-ops if that is set below its default. The minimum is 64. Zero: 128.
	MaxTxnOps int
	// EtcdQuotaBytes must match etcd's --quota-backend-bytes if etcd does not report it, as before 3.6. It sets
	// the ledger's budget and when the leader compacts. Zero: 2 GiB.
	EtcdQuotaBytes int64
}

// Scheduler is one instance: a member of a namespace that runs its share of the items.
// Its methods are safe for concurrent use.
type Scheduler struct {
	instance *engine.Instance
	config   Config
}

// New validates config and returns a scheduler. It does not contact etcd; Run does.
func New(config Config) (*Scheduler, error) {
	reg, err := registry.New(config.Etcd, config.Namespace, config.MaxTxnOps)
	if err == nil {
		err = reg.KV.SetQuota(config.EtcdQuotaBytes)
	}
	if err = errors.Join(err, config.validate()); err != nil {
		return nil, fmt.Errorf("shardjob: %w", err)
	}
	if config.Host == "" {
		if config.Host, err = os.Hostname(); err != nil {
			return nil, fmt.Errorf("shardjob: set Config.Host, since the host name is unknown: %w", err)
		}
	}
	id := cmp.Or(config.InstanceID, generateInstanceID(config.Host))
	config.InstanceID, config.Middleware = id, slices.Clone(config.Middleware)
	s := &Scheduler{config: config, instance: engine.New(engine.Config{
		Registry: reg, ID: id,
		Record: record.Instance{
			Host: config.Host, PID: os.Getpid(), Labels: maps.Clone(config.Labels), Weight: config.Weight, LogURL: config.LogURL,
			Address: config.Address, Pools: maps.Clone(config.Pools),
			Retention:    &record.Retention{History: config.History, HistoryAge: record.Duration(cmp.Or(config.HistoryAge, 35*24*time.Hour))},
			NoCompaction: config.NoCompaction,
		},
		LeaseTTL: cmp.Or(config.LeaseTTL, 10*time.Second), DrainTimeout: cmp.Or(config.DrainTimeout, 20*time.Second),
		WaitForAtMostOnce: config.DrainTimeout == 0, MaxConcurrent: config.MaxConcurrent, MaxQueue: cmp.Or(config.MaxQueue, 100_000),
		Strategies: maps.Clone(config.Strategies),
		Log:        cmp.Or(config.Logger, slog.Default()).With("namespace", config.Namespace, "instance", id),
	})}
	s.instance.Host.RegisterController(rename.Controller{Instance: s.instance})
	if config.Registerer != nil {
		if err := s.instance.RegisterMetrics(config.Registerer); err != nil {
			return nil, fmt.Errorf("shardjob: Registerer refused the metrics of instance %q: %w", id, err)
		}
	}
	return s, nil
}

// generateInstanceID adds a random suffix, since containers share host names and process ids.
func generateInstanceID(host string) string {
	host = strings.Map(func(c rune) rune {
		if record.IsNameRune(c) {
			return c
		}
		return '-'
	}, host)
	return fmt.Sprintf("%.63s-%s", host, strings.ToLower(rand.Text()[:8]))
}

// Config returns the scheduler's config, with its InstanceID and Host filled in. Other fields that
// were zero still are.
func (s *Scheduler) Config() Config {
	config := s.config
	config.Pools = maps.Clone(s.instance.GetPools())
	return config
}

// SetPools replaces [Config.Pools], before or during Run. A registered job whose pool no live instance declares waits
// until one does, or an operator sets its size.
func (s *Scheduler) SetPools(pools map[string]int) error {
	config := s.config
	config.Pools = maps.Clone(pools)
	if err := config.validate(); err != nil {
		return fmt.Errorf("shardjob: %w", err)
	}
	s.instance.SetPools(config.Pools)
	return nil
}

// ExtensionHost is for the job kinds of this module, such as package workflow. Services do not call it, and it can
// change with any release.
func (s *Scheduler) ExtensionHost() *engine.Host { return s.instance.Host }

// Register adds a job, before or during Run. It does not wait for etcd; [Scheduler.Ready] reports when the job is
// stored. A rejected job stores nothing. The error for a duplicate name wraps [ErrAlreadyRegistered].
func (s *Scheduler) Register(job Job) error { return s.register(job, false) }

// Replace is Register for a job that may be registered already. Runs in progress finish with the
// old handler. Unlike Register, it does not check dependencies against the other jobs' schedules.
//
// The new settings apply once more instances declare them than the stored ones. Replace does not wait
// for that; until then, [Scheduler.Health] and the log report them as outvoted.
func (s *Scheduler) Replace(job Job) error { return s.register(job, true) }

func (s *Scheduler) register(job Job, replace bool) error {
	if err := job.Validate(); err != nil {
		return err
	}
	if name := job.Placement.Strategy; !sharding.Builtin(name) && s.instance.Strategies[name] == nil {
		return fmt.Errorf("job %q: Placement: strategy %q is not built in and not in Config.Strategies", job.Name, name)
	}
	if pools := s.instance.GetPools(); job.Pool != "" && pools[job.Pool] == 0 {
		return fmt.Errorf("job %q: Pool: pool %q is not in Config.Pools, which has %q", job.Name, job.Pool, slices.Sorted(maps.Keys(pools)))
	}
	if grace := 3 * s.instance.LeaseTTL; job.Misfire == MisfireSkip && job.MisfireGrace == 0 && grace > item.DefaultGrace {
		job.MisfireGrace = grace
	}
	spec := job.buildSpec()
	spec.RestrictPlacement()
	if err := s.instance.Host.CheckJob(job.Name, &spec.Settings, replace); err != nil {
		return fmt.Errorf("job %q: %w", job.Name, err)
	}
	registration := s.newRegistration(job, record.Encode(spec))
	registration.TaskDigest, registration.RequiredLabels = spec.Annotations[record.AnnotationTask], spec.RequiredLabels()
	registration.Continuous, registration.RenamedFrom = job.Continuous, job.RenamedFrom
	if err := s.instance.CheckFormerName(registration); err != nil {
		return err
	}
	if err := s.instance.Jobs.Add(registration, replace); err != nil {
		return fmt.Errorf("job %q: Name: %w", job.Name, err)
	}
	return nil
}

// Unregister removes a job from this instance. Its runs in progress finish, and its items move to the instances that
// still have it. The job's state stays in etcd until an operator deletes it.
func (s *Scheduler) Unregister(name string) error {
	if !s.instance.Jobs.Remove(name) {
		return fmt.Errorf("job %q is not registered", name)
	}
	return nil
}

// Run joins the namespace and runs jobs until ctx is cancelled. It retries etcd indefinitely, and rejoins after any
// fault. Call it once.
//
// When ctx is cancelled, Run releases idle items immediately, lets runs finish for up to [Config.DrainTimeout],
// hands the rest over, and returns nil. An operator's shutdown does the same, and returns [ErrShutdown]. Handlers
// get ctx's values, but not its cancellation.
func (s *Scheduler) Run(ctx context.Context) error { return s.instance.Run(ctx) }

// Holds reports whether this instance holds the item of job that owns key, and can prove its lease. If so it returns
// the item's [Shard.Token]. The receiver of a routed request calls it, since a router can be outdated. It does no
// I/O. It is false for a job that is not continuous, unless [Config.Address] is set.
func (s *Scheduler) Holds(job, key string) (token int64, isHeld bool) {
	return s.instance.Owners.Holds(job, key)
}

// Hurry makes a drain cancel all its handlers now, including those of at-most-once jobs. It suits a
// second interrupt, and does not start a drain.
func (s *Scheduler) Hurry() { s.instance.Hurry() }

// Ready returns nil if the instance is a member of its namespace, is not stopping, has stored all its jobs and has
// not found etcd full. Otherwise it returns the unmet condition. It does not contact etcd.
func (s *Scheduler) Ready() error { return s.instance.Ready() }

// Health returns nil, or all current errors: an unreachable or full etcd, a skewed clock, a stuck handler, an
// unreadable record, outvoted settings. The instance keeps retrying, so alert on it, and do not use it as a
// readiness or liveness probe. It does not contact etcd.
func (s *Scheduler) Health() error { return s.instance.Health() }

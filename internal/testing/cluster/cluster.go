// Package cluster is the harness of every test that runs instances on a real etcd.
//
// A [Cluster] is one namespace. It runs three kinds of instance, which stop when the test ends:
//
//   - [Cluster.Start] runs one in the test's process, through shardjobtest.
//   - [Cluster.StartFaulty] runs one whose connection, RPCs and clock the test can manipulate.
//   - [Cluster.StartWorker] runs a child process.
//
// [Cluster.Attempts] returns the handler calls of all three, for package journal to check. The methods fail the test on
// an error, so call them from the test's goroutine.
package cluster

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/engine"
	"github.com/shardjob/shardjob/internal/testing/journal"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/shardjobtest"
)

// ShortTTL is a lease TTL for an instance that the test crashes or partitions.
const ShortTTL = 3 * time.Second

// callTimeout is the timeout of Cluster.Ctx, and of each wait for a request.
const callTimeout = 3 * testbed.WaitTimeout

// Cluster is one namespace of an etcd, and the instances that a test runs in it.
type Cluster struct {
	*shardjobtest.Cluster
	T testing.TB
	// Ctx ends after three minutes, so that a blocking call fails the test with a reason.
	Ctx context.Context
	// Log is the default logger of the instances.
	Log *testbed.Log
	// Recorder has the calls of the handlers that NewJob, NewManualJob or the test has wrapped.
	Recorder journal.Recorder
	// Defaults has the LeaseTTL, DrainTimeout, Logger and Registerer of an in-process instance whose config has none, and
	// middleware that precedes its own. The initial LeaseTTL is a minute, so that an overloaded machine expires no lease.
	Defaults shardjob.Config
	// ClockOffset is added to the clock of every in-process instance, in nanoseconds.
	ClockOffset atomic.Int64
	// ClientConfig has the endpoints and credentials of faulty instances, and the endpoints of workers.
	ClientConfig clientv3.Config
	// Workers has every worker that was started, oldest first.
	Workers []*Worker
}

// New returns a cluster in a new namespace of the shared etcd.
func New(t testing.TB) *Cluster {
	t.Helper()
	return NewOn(t, testbed.NewClient(t), testbed.NewNamespace(t))
}

// NewOn returns a cluster in namespace. Its Etcd and Admin use client, which no injected fault affects.
func NewOn(t testing.TB, client *clientv3.Client, namespace string) *Cluster {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), callTimeout)
	t.Cleanup(cancel)
	log := testbed.NewLog(t)
	return &Cluster{
		Cluster: shardjobtest.NewClusterOn(t, client, namespace), T: t, Ctx: ctx, Log: log,
		Defaults:     shardjob.Config{LeaseTTL: time.Minute, Logger: log.Logger},
		ClientConfig: testbed.NewClientConfig(client.Endpoints()...),
	}
}

// Dial is NewOn for a client config, whose TLS settings and credentials faulty instances also use.
func Dial(t testing.TB, config clientv3.Config, namespace string) *Cluster {
	t.Helper()
	c := NewOn(t, testbed.Dial(t, config), namespace)
	c.ClientConfig = config
	return c
}

// RequireNoError fails the test if err is not nil.
func (c *Cluster) RequireNoError(err error) {
	c.T.Helper()
	if err != nil {
		c.T.Fatal(err)
	}
}

// Must returns the result of a call that has to succeed: c.Must(c.Admin.Job(c.Ctx, name)).
func (c *Cluster) Must[T any](value T, err error) T {
	c.T.Helper()
	c.RequireNoError(err)
	return value
}

func (c *Cluster) applyDefaults(config shardjob.Config) shardjob.Config {
	config.LeaseTTL = cmp.Or(config.LeaseTTL, c.Defaults.LeaseTTL)
	config.DrainTimeout = cmp.Or(config.DrainTimeout, c.Defaults.DrainTimeout)
	config.Logger = cmp.Or(config.Logger, c.Defaults.Logger)
	config.Registerer = cmp.Or(config.Registerer, c.Defaults.Registerer)
	config.Middleware = slices.Concat(c.Defaults.Middleware, config.Middleware)
	return config
}

// Prepare returns an instance with Defaults applied and jobs registered, without starting it.
func (c *Cluster) Prepare(config shardjob.Config, jobs ...shardjob.Job) *shardjobtest.Instance {
	c.T.Helper()
	return c.Cluster.Prepare(c.applyDefaults(config), jobs...)
}

// Start runs an instance with Defaults applied, and returns once it is ready.
func (c *Cluster) Start(config shardjob.Config, jobs ...shardjob.Job) *shardjobtest.Instance {
	c.T.Helper()
	in := c.Prepare(config, jobs...)
	in.Start(c.NewClockContext(0))
	return in
}

// StartInstance is Start for a config that has only an instance id. An empty id selects the default one.
func (c *Cluster) StartInstance(id string, jobs ...shardjob.Job) *shardjobtest.Instance {
	c.T.Helper()
	return c.Start(shardjob.Config{InstanceID: id}, jobs...)
}

// Now returns the time of the in-process instances.
func (c *Cluster) Now() time.Time { return time.Now().Add(time.Duration(c.ClockOffset.Load())) }

// NewClockContext returns a context for Instance.Start, under which the instance's clock is skew ahead of Now.
func (c *Cluster) NewClockContext(skew time.Duration) context.Context {
	return engine.WithClock(context.Background(), func() time.Time { return c.Now().Add(skew) })
}

// RunInBackground calls run in a goroutine. The test's end, or stop, cancels its context and requires that it returns nil.
func (c *Cluster) RunInBackground(run func(context.Context) error) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	result := make(chan error, 1)
	go func() { result <- run(ctx) }()
	stop = sync.OnceFunc(func() {
		cancel()
		select {
		case err := <-result:
			if err != nil {
				c.T.Errorf("a background call returned %v", err)
			}
		case <-time.After(testbed.WaitTimeout):
			c.T.Errorf("a background call did not return within %v of its cancellation", testbed.WaitTimeout)
		}
	})
	c.T.Cleanup(stop)
	return stop
}

// Attempts returns the handler calls so far, of Recorder and of the workers that have a journal.
func (c *Cluster) Attempts() journal.Attempts {
	c.T.Helper()
	lists := []journal.Attempts{c.Recorder.Attempts()}
	for _, w := range c.Workers {
		if w.config.ReadEvents != nil {
			lists = append(lists, w.ReadJournal().Attempts)
		}
	}
	return journal.Merge(lists...)
}

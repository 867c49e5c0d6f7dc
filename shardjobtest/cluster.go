package shardjobtest

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"net"
	"strings"
	"sync"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/shardjobtest/memetcd"
	"github.com/shardjob/shardjob/standalone"
)

// waitTimeout bounds each wait, so that a blocked test fails with an error message.
const waitTimeout = time.Minute

// Cluster is one etcd namespace and the instances that a test starts in it. They stop
// when the test ends.
type Cluster struct {
	// Admin reads the cluster's state and sends it commands.
	Admin *admin.Client
	// Etcd and Namespace are what every instance uses.
	Etcd      *clientv3.Client
	Namespace string

	t testing.TB
}

// NewCluster starts an embedded etcd in a temporary directory, and returns a cluster with no instances.
func NewCluster(t testing.TB) *Cluster {
	t.Helper()
	server, err := standalone.Start(t.Context(), standalone.Config{Dir: t.TempDir(), UnsafeNoFsync: true, Logger: slog.New(slog.DiscardHandler)})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(server.Close)
	return NewClusterOn(t, server.Client(), "test")
}

// NewClusterOn uses a namespace of an existing etcd, so that tests can share one. Instances connect to
// the client's endpoints without TLS or a password. With a client from [memetcd.NewClient] they use no
// network, and the cluster can run under [testing/synctest].
func NewClusterOn(t testing.TB, etcd *clientv3.Client, namespace string) *Cluster {
	t.Helper()
	client, err := admin.New(admin.Config{Etcd: etcd, Namespace: namespace})
	if err != nil {
		t.Fatal(err)
	}
	return &Cluster{Admin: client, Etcd: etcd, Namespace: namespace, t: t}
}

// Instance is a scheduler in a Cluster.
type Instance struct {
	*shardjob.Scheduler
	// ID is its instance id.
	ID string

	cluster    *Cluster
	disconnect func()
	cancel     context.CancelFunc
	done       chan struct{}
	err        error
}

// Start runs an instance with the given jobs, and returns once it is ready. It fills in the config's
// Etcd and Namespace, and by default uses a lease of 3 s and logs to the test's output.
func (c *Cluster) Start(config shardjob.Config, jobs ...shardjob.Job) *Instance {
	c.t.Helper()
	in := c.Prepare(config, jobs...)
	in.Start(context.Background())
	return in
}

// Prepare creates an instance as Start does but does not run it, so that a test can first register a workflow.
func (c *Cluster) Prepare(config shardjob.Config, jobs ...shardjob.Job) *Instance {
	c.t.Helper()
	in := &Instance{cluster: c, done: make(chan struct{})}
	config.Etcd, in.disconnect = c.newClient()
	config.Namespace, config.LeaseTTL = c.Namespace, cmp.Or(config.LeaseTTL, 3*time.Second)
	if config.Logger == nil {
		config.Logger = slog.New(slog.NewTextHandler(c.t.Output(), nil))
	}
	var err error
	in.Scheduler, err = shardjob.New(config)
	c.requireNoError(err)
	in.ID = in.Config().InstanceID
	for _, job := range jobs {
		c.requireNoError(in.Register(job))
	}
	return in
}

// newClient returns an instance's own client, and a function that disconnects it permanently.
func (c *Cluster) newClient() (client *clientv3.Client, disconnect func()) {
	c.t.Helper()
	if server, ok := memetcd.LookupServer(c.Etcd); ok {
		client = server.NewClient()
		return client, func() { _ = client.Close() } // it may be closed already
	}
	dialer := &trackingDialer{}
	client, err := clientv3.New(clientv3.Config{
		Endpoints: c.Etcd.Endpoints(), Logger: zap.NewNop(), DialOptions: []grpc.DialOption{grpc.WithContextDialer(dialer.dial)},
	})
	c.requireNoError(err)
	c.t.Cleanup(func() { _ = client.Close() }) // it only reports its own cancelled context
	return client, dialer.close
}

func (c *Cluster) requireNoError(err error) {
	c.t.Helper()
	if err != nil {
		c.t.Fatal(err)
	}
}

// Start runs a prepared instance under ctx, and returns once it is ready. It fails the test if Run
// returns first.
func (in *Instance) Start(ctx context.Context) {
	c := in.cluster
	c.t.Helper()
	ctx, in.cancel = context.WithCancel(ctx)
	go func() {
		defer close(in.done)
		in.err = in.Run(ctx)
	}()
	c.t.Cleanup(func() {
		// An at-most-once handler that waits for its context would otherwise block the test's end.
		defer time.AfterFunc(cmp.Or(in.Config().DrainTimeout, 20*time.Second), in.Hurry).Stop()
		_ = in.Stop() // a test that checks the error calls Stop itself
	})
	for deadline := time.Now().Add(waitTimeout); in.Ready() != nil; time.Sleep(5 * time.Millisecond) {
		select {
		case <-in.done:
			c.t.Fatalf("Run returned %v before the instance was ready", in.err)
		default:
		}
		if time.Now().After(deadline) {
			c.requireNoError(in.Ready())
		}
	}
}

// Stop drains the instance, as a SIGTERM would, and returns Run's error. It does nothing to an
// instance that was never started.
func (in *Instance) Stop() error {
	if in.cancel == nil {
		return nil
	}
	in.cancel()
	<-in.done
	return in.err
}

// Done is closed once Run has returned.
func (in *Instance) Done() <-chan struct{} { return in.done }

// Crash disconnects the instance from etcd permanently, and returns without waiting. Its handlers are
// cancelled before its lease expires, and the other instances then take over its items.
func (in *Instance) Crash() {
	in.disconnect()
	if in.cancel != nil {
		in.cancel()
	}
}

// Trigger runs a job once, and returns the outcome of all its items.
func (c *Cluster) Trigger(job string, options admin.TriggerOptions) admin.Outcome {
	c.t.Helper()
	ctx, cancel := context.WithTimeout(c.t.Context(), waitTimeout)
	defer cancel()
	request, err := c.Admin.Trigger(ctx, job, options)
	c.requireNoError(err)
	outcome, err := c.Admin.Wait(ctx, job, request.ID)
	c.requireNoError(err)
	return outcome
}

// trackingDialer records an instance's connections to etcd, so that Crash can close them.
type trackingDialer struct {
	mu       sync.Mutex
	isClosed bool
	conns    []net.Conn
}

func (d *trackingDialer) dial(ctx context.Context, address string) (net.Conn, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.isClosed {
		return nil, errors.New("the instance has crashed")
	}
	network := "tcp"
	if path, isUnix := strings.CutPrefix(address, "unix:"); isUnix {
		network, address = "unix", strings.TrimPrefix(path, "//")
	}
	conn, err := new(net.Dialer).DialContext(ctx, network, address)
	if err == nil {
		d.conns = append(d.conns, conn)
	}
	return conn, err
}

func (d *trackingDialer) close() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.isClosed = true
	for _, conn := range d.conns {
		_ = conn.Close() // it may be closed already
	}
}

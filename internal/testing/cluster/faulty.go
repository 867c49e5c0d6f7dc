package cluster

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/status"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/engine"
	"github.com/shardjob/shardjob/internal/testing/journal"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/internal/testing/watchstall"
)

// FaultyConfig configures a FaultyInstance.
type FaultyConfig struct {
	shardjob.Config
	// Client is the config of the instance's etcd client. Nil: Cluster.ClientConfig, with one endpoint behind a proxy.
	Client *clientv3.Config
	// Now replaces Cluster.Now as the instance's clock.
	Now func() time.Time
}

// FaultyInstance is an in-process instance with its own etcd client, clock and log, into which a test injects faults.
type FaultyInstance struct {
	*shardjob.Scheduler
	ID    string
	Etcd  *clientv3.Client
	Proxy *testbed.Proxy // nil with FaultyConfig.Client
	Log   *testbed.Log   // empty with FaultyConfig.Logger
	// ClockSkew is added to the instance's clock, in nanoseconds.
	ClockSkew atomic.Int64
	// Stop drains the instance, and requires that Run returns nil. Start sets it.
	Stop func()

	cluster     *Cluster
	now         func() time.Time
	interceptor atomic.Pointer[Interceptor]
	watches     watchstall.Staller
}

// PrepareFaulty returns an instance with Defaults applied and jobs registered, without starting it.
func (c *Cluster) PrepareFaulty(config FaultyConfig, jobs ...shardjob.Job) *FaultyInstance {
	c.T.Helper()
	in := &FaultyInstance{ID: config.InstanceID, Log: testbed.NewLog(c.T), cluster: c, now: config.Now}
	if in.now == nil {
		in.now = c.Now
	}
	client := *cmp.Or(config.Client, &c.ClientConfig)
	if config.Client == nil {
		in.Proxy = testbed.NewProxy(c.T, client.Endpoints[0])
		client.Endpoints = []string{in.Proxy.Addr()}
	}
	in.Etcd = testbed.Dial(c.T, client, grpc.WithChainUnaryInterceptor(in.interceptUnary), grpc.WithChainStreamInterceptor(in.watches.Intercept))
	config.Etcd, config.Namespace, config.Logger = in.Etcd, c.Namespace, cmp.Or(config.Logger, in.Log.Logger)
	in.Scheduler = c.Must(shardjob.New(c.applyDefaults(config.Config)))
	for _, job := range jobs {
		c.RequireNoError(in.Register(job))
	}
	return in
}

// StartFaulty is PrepareFaulty and Start, and returns once the instance is ready.
func (c *Cluster) StartFaulty(config FaultyConfig, jobs ...shardjob.Job) *FaultyInstance {
	c.T.Helper()
	in := c.PrepareFaulty(config, jobs...)
	in.Start()
	in.WaitUntilReady()
	return in
}

// Start runs the instance, and does not wait until it is ready.
func (in *FaultyInstance) Start() {
	now := func() time.Time { return in.now().Add(time.Duration(in.ClockSkew.Load())) }
	in.Stop = in.cluster.RunInBackground(func(ctx context.Context) error { return in.Run(engine.WithClock(ctx, now)) })
}

// WaitUntilReady waits until Ready returns nil.
func (in *FaultyInstance) WaitUntilReady() {
	in.cluster.T.Helper()
	testbed.WaitUntilNoError(in.cluster.T, in.ID+" to be ready", in.Ready)
}

// WaitUntilHealthy waits until Ready and Health return nil.
func (in *FaultyInstance) WaitUntilHealthy() {
	in.cluster.T.Helper()
	testbed.WaitUntilNoError(in.cluster.T, in.ID+" to be ready and healthy", func() error { return cmp.Or(in.Ready(), in.Health()) })
}

// WaitForLog waits until one line of Log contains all substrings.
func (in *FaultyInstance) WaitForLog(substrings ...string) {
	in.cluster.T.Helper()
	testbed.WaitUntil(in.cluster.T, fmt.Sprintf("%s to log %q", in.ID, substrings), func() bool { return in.Log.Contains(substrings...) })
}

// CountLeases returns the number of leases on which the instance has joined.
func (in *FaultyInstance) CountLeases() int { return in.Log.Count(journal.JoinedMessage) }

// Interceptor handles a unary RPC. It may call send any number of times.
type Interceptor func(call RPC, send func() error) error

// RPC is one unary call of an etcd client.
type RPC struct {
	Request any
	// Block waits until the caller cancels the RPC, and returns its error.
	Block func() error
	// SendDelayed sends the RPC even if the caller has cancelled it.
	SendDelayed func() error

	readKeys, putKeys []string
}

func (r *RPC) collectKeys(ops []*pb.RequestOp) {
	for _, op := range ops {
		switch op := op.Request.(type) {
		case *pb.RequestOp_RequestRange:
			r.readKeys = append(r.readKeys, string(op.RequestRange.Key))
		case *pb.RequestOp_RequestPut:
			r.putKeys = append(r.putKeys, string(op.RequestPut.Key))
		case *pb.RequestOp_RequestTxn:
			r.collectKeys(op.RequestTxn.Success)
		}
	}
}

// Reads reports whether a range, or the success branch of a transaction, reads a key that contains substring.
func (r RPC) Reads(substring string) bool {
	return slices.ContainsFunc(r.readKeys, func(key string) bool { return strings.Contains(key, substring) })
}

// Puts reports whether the success branch of a transaction puts a key that contains substring.
func (r RPC) Puts(substring string) bool {
	return slices.ContainsFunc(r.putKeys, func(key string) bool { return strings.Contains(key, substring) })
}

// Intercept passes each later unary RPC to interceptor. Proxy, in contrast, affects all traffic.
func (in *FaultyInstance) Intercept(interceptor Interceptor) { in.interceptor.Store(&interceptor) }

func (in *FaultyInstance) interceptUnary(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
	send := func() error { return invoke(ctx, method, request, reply, conn, options...) }
	interceptor := in.interceptor.Load()
	if interceptor == nil {
		return send()
	}
	call := RPC{
		Request:     request,
		Block:       func() error { <-ctx.Done(); return status.FromContextError(ctx.Err()).Err() },
		SendDelayed: func() error { return invoke(context.WithoutCancel(ctx), method, request, reply, conn, options...) },
	}
	switch request := request.(type) {
	case *pb.RangeRequest:
		call.readKeys = []string{string(request.Key)}
	case *pb.TxnRequest:
		call.collectKeys(request.Success)
	}
	return (*interceptor)(call, send)
}

// StallWatches delays all watch responses to the instances until resume is called.
func StallWatches(instances ...*FaultyInstance) (resume func()) {
	resumed := make(chan struct{})
	for _, in := range instances {
		in.watches.StallUntil(resumed)
	}
	return func() { close(resumed) }
}

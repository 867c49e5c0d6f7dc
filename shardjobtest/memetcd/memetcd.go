// Package memetcd is an in-memory implementation of the etcd API that Shardjob uses, behind a real
// [clientv3.Client]. It opens no socket or file and imports no etcd server, so schedulers can run on
// it under the fake clock of [testing/synctest]. It is a test double, not a deployment option.
//
// It implements ranges, puts, deletes, nested transactions, compaction, watches, leases and Status,
// with the default limits of etcd 3.7: 128 operations in a transaction, 1.5 MiB in a write request,
// and a lease TTL of at least 2 s. It differs from etcd as follows:
//   - A call takes no time, and a lease expires exactly at its TTL.
//   - There is no space quota, authentication or cluster membership. Other RPCs fail with the gRPC
//     code Unimplemented.
//   - A watch gets a progress notification only after RequestProgress.
package memetcd

import (
	"context"
	"sync"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"

	"github.com/shardjob/shardjob/internal/etcdkv"
)

// endpoint is never dialed. It names a Unix socket so that a client built from
// [clientv3.Client.Endpoints] fails without using the network.
const endpoint = "unix:memetcd"

// idlePollScale is how many times less often a scheduler polls on a client from [NewClient]. At 1, a
// week on two schedulers takes minutes of CPU time.
const idlePollScale = 300

// NewClient returns a client of a new, empty [Server]. Several schedulers can share it. Under
// synctest, call NewClient inside the bubble.
//
// A cleanup function of t closes the client. Wait for each Scheduler.Run to return before that, in a
// cleanup function that is registered after this call.
//
// So that long tests are fast, schedulers on this client run their health checks, heartbeats and
// history trimming 300 times less often, and renew their leases at half the TTL. Fires, retries,
// timeouts, drains and lease expiry keep their times. For the usual intervals, use [NewServer].
func NewClient(t testing.TB) *clientv3.Client {
	t.Helper()
	server := NewServer(t)
	server.pollScale = idlePollScale
	return server.NewClient()
}

// Server is one in-memory keyspace with its leases and watches. It is safe for concurrent use.
type Server struct {
	t         testing.TB
	pollScale int

	mu          sync.Mutex
	store       store
	leases      map[int64]*lease
	lastLeaseID int64
	watches     []*watch // in order of creation
}

// NewServer returns an empty server, for a test that injects faults through a separate client for each scheduler.
func NewServer(t testing.TB) *Server {
	s := &Server{t: t, pollScale: 1, store: store{revision: 1}, leases: map[int64]*lease{}}
	t.Cleanup(s.stopLeaseTimers)
	return s
}

type serverKey struct{}

// LookupServer returns the server of a client that this package created.
func LookupServer(client *clientv3.Client) (server *Server, ok bool) {
	server, ok = client.Ctx().Value(serverKey{}).(*Server)
	return server, ok
}

// NewClient returns a new client of s, which a cleanup function of the server's test closes. Close it
// earlier to disconnect a scheduler as a crash would: its lease then expires and its items move.
//
// To inject faults, pass [grpc.WithChainUnaryInterceptor] for unary calls or
// [grpc.WithChainStreamInterceptor] for lease renewals, or wrap the client's Watcher field.
func (s *Server) NewClient(options ...grpc.DialOption) *clientv3.Client {
	s.t.Helper()
	conn := &connection{server: s}
	client, err := clientv3.New(clientv3.Config{
		Endpoints: []string{endpoint},
		Context:   etcdkv.WithPollScale(context.WithValue(context.Background(), serverKey{}, s), s.pollScale),
		Logger:    zap.NewNop(),
		// These interceptors are the innermost and never call gRPC, so the connection stays idle.
		DialOptions: append(options[:len(options):len(options)],
			grpc.WithChainUnaryInterceptor(conn.invoke), grpc.WithChainStreamInterceptor(conn.newStream)),
	})
	if err != nil {
		s.t.Fatalf("memetcd: creating a client: %v", err)
	}
	conn.ctx = client.Ctx()
	// clientv3's own Watcher receives from a package-level channel. synctest does not count that as
	// durably blocked, so the fake clock would never advance.
	client.Watcher = newWatcher(s)
	s.t.Cleanup(func() { _ = client.Close() }) // the only error is that of a second Close
	return client
}

// newHeader requires s.mu.
func (s *Server) newHeader() *pb.ResponseHeader {
	return &pb.ResponseHeader{ClusterId: 1, MemberId: 1, RaftTerm: 1, Revision: s.store.currentRevision()}
}

// commit ends a write, and sends its events to the watches. It requires s.mu.
func (s *Server) commit() {
	if events := s.store.commit(); len(events) > 0 {
		for _, w := range s.watches {
			w.sendEvents(events)
		}
	}
}

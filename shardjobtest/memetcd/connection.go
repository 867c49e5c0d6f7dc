package memetcd

import (
	"context"
	"io"
	"math"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/etcd/api/v3/version"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
)

const (
	// maxRequestBytes is etcd's default for --max-request-bytes. It applies to a write's raft entry.
	maxRequestBytes = 1536 << 10
	// maxMessageBytes is the gRPC message limit of clientv3 and of etcd. It applies to reads too.
	maxMessageBytes = 2 << 20
	// quotaBytes is etcd's default for --quota-backend-bytes. Status reports it; nothing enforces it.
	quotaBytes = 2 << 30
)

var errClientClosed = status.Error(codes.Canceled, "grpc: the client connection is closing")

// connection replaces the gRPC transport of one client.
type connection struct {
	server *Server
	ctx    context.Context // ends when the client is closed
}

// checkOpen returns the error that gRPC returns for a call under callCtx that cannot proceed.
func (c *connection) checkOpen(callCtx context.Context) error {
	if err := callCtx.Err(); err != nil {
		return status.FromContextError(err).Err()
	}
	if c.ctx.Err() != nil {
		return errClientClosed
	}
	return nil
}

// invoke is a [grpc.UnaryClientInterceptor].
func (c *connection) invoke(ctx context.Context, method string, request, reply any, _ *grpc.ClientConn, _ grpc.UnaryInvoker, _ ...grpc.CallOption) error {
	if err := c.checkOpen(ctx); err != nil {
		return err
	}
	message := request.(proto.Message)
	if size := proto.Size(message); size > maxMessageBytes {
		return status.Errorf(codes.ResourceExhausted, "trying to send message larger than max (%d vs. %d)", size, maxMessageBytes)
	}
	response, err := c.server.handleRequest(method, message)
	if err == nil {
		proto.Merge(reply.(proto.Message), response) // a deep copy, so the caller cannot modify the store
	}
	return err
}

func (s *Server) handleRequest(method string, request proto.Message) (proto.Message, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	defer s.commit()
	switch r := request.(type) {
	case *pb.RangeRequest:
		return s.handleRange(r)
	case *pb.PutRequest:
		return s.handlePut(r)
	case *pb.DeleteRangeRequest:
		return s.handleDeleteRange(r)
	case *pb.TxnRequest:
		return s.handleTxn(r)
	case *pb.CompactionRequest:
		return &pb.CompactionResponse{Header: s.newHeader()}, s.store.compact(r.Revision)
	case *pb.LeaseGrantRequest:
		return s.handleLeaseGrant(r)
	case *pb.LeaseRevokeRequest:
		return s.handleLeaseRevoke(r)
	case *pb.LeaseTimeToLiveRequest:
		return s.handleLeaseTimeToLive(r), nil
	case *pb.LeaseLeasesRequest:
		return s.handleLeaseLeases(), nil
	case *pb.StatusRequest:
		size := s.store.sizeBytes
		return &pb.StatusResponse{Header: s.newHeader(), Version: version.Version, Leader: 1, DbSize: size, DbSizeInUse: size, DbSizeQuota: quotaBytes}, nil
	}
	return nil, newUnimplementedError(method)
}

func newUnimplementedError(method string) error {
	return status.Errorf(codes.Unimplemented, "memetcd does not implement %s; use shardjobtest.NewCluster for a real etcd", method)
}

// checkEntrySize adds etcd's request header to entry, and applies maxRequestBytes to the result.
func checkEntrySize(entry *pb.InternalRaftRequest) error {
	entry.Header = &pb.RequestHeader{ID: math.MaxUint64}
	if proto.Size(entry) > maxRequestBytes {
		return rpctypes.ErrGRPCRequestTooLarge
	}
	return nil
}

// newStream is a [grpc.StreamClientInterceptor].
func (c *connection) newStream(ctx context.Context, _ *grpc.StreamDesc, _ *grpc.ClientConn, method string, _ grpc.Streamer, _ ...grpc.CallOption) (grpc.ClientStream, error) {
	if err := c.checkOpen(ctx); err != nil {
		return nil, err
	}
	if method != pb.Lease_LeaseKeepAlive_FullMethodName {
		return nil, newUnimplementedError(method)
	}
	return &keepAliveStream{conn: c, ctx: ctx, responses: newQueue[*pb.LeaseKeepAliveResponse]()}, nil
}

// keepAliveStream is the [grpc.ClientStream] of a LeaseKeepAlive call.
type keepAliveStream struct {
	conn      *connection
	ctx       context.Context
	responses *queue[*pb.LeaseKeepAliveResponse] // nil marks the end of the stream
}

func (s *keepAliveStream) SendMsg(message any) error {
	if s.conn.checkOpen(s.ctx) != nil {
		return io.EOF // as in gRPC, RecvMsg returns the cause
	}
	s.responses.push(s.conn.server.renewLease(message.(*pb.LeaseKeepAliveRequest).ID))
	return nil
}

func (s *keepAliveStream) RecvMsg(message any) error {
	response, ok := s.responses.pop(s.ctx.Done(), s.conn.ctx.Done())
	switch {
	case !ok:
		return s.conn.checkOpen(s.ctx)
	case response == nil:
		return io.EOF
	}
	reply := message.(*pb.LeaseKeepAliveResponse)
	reply.Header, reply.ID, reply.TTL = response.Header, response.ID, response.TTL
	return nil
}

func (s *keepAliveStream) CloseSend() error {
	s.responses.push(nil)
	return nil
}

func (s *keepAliveStream) Context() context.Context     { return s.ctx }
func (s *keepAliveStream) Header() (metadata.MD, error) { return nil, nil }
func (s *keepAliveStream) Trailer() metadata.MD         { return nil }

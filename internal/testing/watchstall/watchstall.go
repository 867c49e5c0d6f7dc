// Package watchstall delays the watch responses of an etcd client while its other RPCs succeed, as a lagging etcd
// member does.
package watchstall

import (
	"context"
	"sync/atomic"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/status"
)

// Staller controls the watch streams that pass through Intercept. Its zero value delays nothing.
type Staller struct {
	resumed atomic.Pointer[<-chan struct{}]
}

// StallUntil delays all watch responses until resumed is closed.
func (s *Staller) StallUntil(resumed <-chan struct{}) { s.resumed.Store(&resumed) }

// Intercept is a grpc.StreamClientInterceptor.
func (s *Staller) Intercept(ctx context.Context, desc *grpc.StreamDesc, conn *grpc.ClientConn, method string, open grpc.Streamer, options ...grpc.CallOption) (grpc.ClientStream, error) {
	stream, err := open(ctx, desc, conn, method, options...)
	if err != nil || method != pb.Watch_Watch_FullMethodName {
		return stream, err
	}
	return watchStream{stream, s}, nil
}

type watchStream struct {
	grpc.ClientStream
	staller *Staller
}

func (s watchStream) RecvMsg(message any) error {
	err := s.ClientStream.RecvMsg(message)
	if resumed := s.staller.resumed.Load(); resumed != nil && err == nil {
		select {
		case <-*resumed:
		case <-s.Context().Done():
			return status.FromContextError(s.Context().Err()).Err()
		}
	}
	return err
}

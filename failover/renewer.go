package failover

import (
	"context"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/shardjob/shardjob/registry"
)

// leaseRenewer renews a session's lease. clientv3's KeepAlive does not report when the acknowledged renewal was sent, and
// stays on an unresponsive member. KeepAliveOnce authenticates for each call.
type leaseRenewer struct {
	session *registry.Session
	stream  pb.Lease_LeaseKeepAliveClient
	cancel  context.CancelFunc
}

// newLeaseRenewer returns a renewer, which is not safe for concurrent use. The caller must close it.
func newLeaseRenewer(session *registry.Session) *leaseRenewer {
	return &leaseRenewer{session: session, cancel: func() {}}
}

// renew sends one renewal and waits for the response. It reuses its stream, which ends with ctx, until that fails;
// the next stream connects to another member.
func (r *leaseRenewer) renew(ctx context.Context, timeout time.Duration) (err error) {
	if r.stream == nil {
		ctx, r.cancel = context.WithCancel(clientv3.WithRequireLeader(ctx))
	}
	timer := time.AfterFunc(timeout, r.cancel)
	defer func() {
		late := !timer.Stop()
		if late && err != nil {
			err = context.DeadlineExceeded
		}
		if late || err != nil {
			r.close()
			err = r.session.Registry().KV.WrapRPCError(err)
		}
	}()
	if r.stream == nil {
		if r.stream, err = clientv3.RetryLeaseClient(r.session.Registry().KV.Etcd).LeaseKeepAlive(ctx, grpc.WaitForReady(true)); err != nil {
			return err
		}
	}
	_ = r.stream.Send(&pb.LeaseKeepAliveRequest{ID: r.session.Lease}) // Recv returns the stream's status
	resp, err := r.stream.Recv()
	if err == nil && resp.TTL <= 0 {
		return registry.ErrLeaseGone
	}
	return err
}

// close ends the renewer's stream.
func (r *leaseRenewer) close() {
	r.cancel()
	r.stream = nil
}

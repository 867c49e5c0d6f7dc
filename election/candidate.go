package election

import (
	"cmp"
	"context"
	"strings"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/registry"
)

// guardedLease replaces the client's lease API in a concurrency.Session. Only the lease guard may renew the lease; a
// second renewer would keep it alive after the guard has abandoned it.
type guardedLease struct{ clientv3.Lease }

func (guardedLease) KeepAlive(ctx context.Context, _ clientv3.LeaseID) (<-chan *clientv3.LeaseKeepAliveResponse, error) {
	responses := make(chan *clientv3.LeaseKeepAliveResponse)
	context.AfterFunc(ctx, func() { close(responses) })
	return responses, nil
}

// queueWatcher replaces the client's watch API in a concurrency.Election, which only waits for the deletion of one
// key. A plain watch could block forever on an unresponsive member.
type queueWatcher struct {
	clientv3.Watcher
	kv *etcdkv.Client
	// deadline is the timeout of the election's other calls. It is stopped during the wait.
	deadline *time.Timer
	onQueued func()
}

func (w queueWatcher) Watch(ctx context.Context, key string, opts ...clientv3.OpOption) clientv3.WatchChan {
	w.deadline.Stop()
	defer w.deadline.Reset(etcdkv.CallTimeout)
	w.onQueued()
	responses := make(chan clientv3.WatchResponse, 1)
	defer close(responses)
	if w.kv.AwaitDeletion(ctx, key, clientv3.OpGet(key, opts...).Rev()) == nil {
		responses <- clientv3.WatchResponse{Events: []*clientv3.Event{{Type: clientv3.EventTypeDelete}}}
	}
	return responses
}

// waitForTerm blocks until s leads its namespace, and calls onQueued when it starts to wait for another
// candidate. After an error its key may still exist, so the caller must campaign again or end the session.
func waitForTerm(ctx context.Context, s *registry.Session, onQueued func()) (*registry.Term, error) {
	reg := s.Registry()
	timeoutCtx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	deadline := time.AfterFunc(etcdkv.CallTimeout, func() { cancel(context.DeadlineExceeded) })
	defer deadline.Stop()
	// A cancelled campaign resigns with its client's context, so that context must end with ctx.
	client := clientv3.NewCtxClient(timeoutCtx)
	client.KV, client.Lease = etcdkv.HedgedKV{KV: reg.KV.Etcd.KV}, guardedLease{}
	client.Watcher = queueWatcher{kv: reg.KV, deadline: deadline, onQueued: onQueued}
	session, err := concurrency.NewSession(client, concurrency.WithLease(clientv3.LeaseID(s.Lease)))
	if err != nil {
		return nil, err
	}
	defer session.Orphan()
	election := concurrency.NewElection(session, strings.TrimSuffix(reg.Prefixes.Leader, "/"))
	if err := election.Campaign(timeoutCtx, s.ID); err != nil {
		return nil, reg.KV.WrapError(cmp.Or(context.Cause(timeoutCtx), err))
	}
	// Election.Campaign does not check that its own key still exists after the wait.
	return reg.NewTerm(ctx, election.Key(), election.Rev())
}

package simulation

import (
	"context"
	"math/rand/v2"
	"strings"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/shardjob/shardjob/internal/testing/workload"
	"github.com/shardjob/shardjob/shardjobtest/memetcd"
)

// outage is a condition that lasts until a deadline, which later faults can extend.
type outage struct {
	mu    sync.Mutex
	until time.Time
}

func (o *outage) extend(duration time.Duration) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if until := time.Now().Add(duration); until.After(o.until) {
		o.until = until
	}
}

func (o *outage) remaining() time.Duration {
	o.mu.Lock()
	defer o.mu.Unlock()
	return time.Until(o.until)
}

// wait blocks until the outage is over, or returns the cause with which ctx ended.
func (o *outage) wait(ctx context.Context) (err error) {
	for err == nil && o.remaining() > 0 {
		err = workload.Sleep(ctx, o.remaining())
	}
	return err
}

// link is the network between one process and etcd.
type link struct {
	ctx context.Context // ends with the process; it drops the messages that a partition holds

	partition   outage // holds all messages, in both directions
	replyLoss   outage // half of the calls are applied but fail
	lateWrites  outage // some transactions fail at once, and are applied up to two seconds later
	watchLoss   outage // half of the responses with events end their watch instead
	configStall outage // holds the events of watches on config/
	otherStall  outage // holds the events of all other watches

	mu        sync.Mutex
	random    *rand.Rand
	slowOneIn int // one message in this many is slow; zero: none
}

func (l *link) newClient(server *memetcd.Server, options ...grpc.DialOption) *clientv3.Client {
	client := server.NewClient(append(options, grpc.WithChainUnaryInterceptor(l.invoke), grpc.WithChainStreamInterceptor(l.newStream))...)
	client.Watcher = linkWatcher{client.Watcher, l}
	return client
}

func (l *link) oneIn(n int) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.random.IntN(n) == 0
}

func (l *link) setSlowOneIn(n int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.slowOneIn = n
}

// drawLatency is usually short, and sometimes long enough to reorder calls.
func (l *link) drawLatency() time.Duration {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.slowOneIn > 0 && l.random.IntN(l.slowOneIn) == 0 {
		return drawDuration(l.random, 20*time.Millisecond, 400*time.Millisecond)
	}
	return drawDuration(l.random, 200*time.Microsecond, 4*time.Millisecond)
}

// transmit blocks until one message has crossed the link. It fails with a gRPC status if ctx ends first.
func (l *link) transmit(ctx context.Context) error {
	if l.partition.wait(ctx) != nil || workload.Sleep(ctx, l.drawLatency()) != nil {
		return status.FromContextError(ctx.Err()).Err()
	}
	return nil
}

var errConnectionReset = status.Error(codes.Unavailable, "simulation: the connection was reset")

// invoke delivers a request even if its caller gives up first, so a write can apply after it timed out.
func (l *link) invoke(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, invoker grpc.UnaryInvoker, options ...grpc.CallOption) error {
	if err := ctx.Err(); err != nil {
		return status.FromContextError(err).Err()
	}
	// The caller may reuse both messages once invoke has returned.
	sent, received := proto.Clone(request.(proto.Message)), proto.Clone(reply.(proto.Message))
	result := make(chan error, 2)
	var delay time.Duration
	if _, isTxn := request.(*pb.TxnRequest); isTxn && l.lateWrites.remaining() > 0 && l.oneIn(4) {
		delay = l.drawLatency() % time.Millisecond * 2000
		time.AfterFunc(l.drawLatency(), func() { result <- errConnectionReset })
	}
	go func() {
		if workload.Sleep(l.ctx, delay) != nil || l.transmit(l.ctx) != nil {
			return
		}
		err := invoker(l.ctx, method, sent, received, conn, options...)
		if l.replyLoss.remaining() > 0 && l.oneIn(2) {
			if l.oneIn(4) {
				return // the caller times out
			}
			err = errConnectionReset
		}
		if l.transmit(ctx) == nil {
			result <- err
		}
	}()
	select {
	case err := <-result:
		if err == nil {
			proto.Merge(reply.(proto.Message), received)
		}
		return err
	case <-ctx.Done():
		return status.FromContextError(ctx.Err()).Err()
	}
}

func (l *link) newStream(ctx context.Context, description *grpc.StreamDesc, conn *grpc.ClientConn, method string, streamer grpc.Streamer, options ...grpc.CallOption) (grpc.ClientStream, error) {
	stream, err := streamer(ctx, description, conn, method, options...)
	return linkStream{stream, l}, err
}

// linkStream is a stream of lease renewals.
type linkStream struct {
	grpc.ClientStream
	link *link
}

func (s linkStream) SendMsg(message any) error {
	if err := s.link.transmit(s.Context()); err != nil {
		return err
	}
	return s.ClientStream.SendMsg(message)
}

func (s linkStream) RecvMsg(message any) error {
	if err := s.ClientStream.RecvMsg(message); err != nil {
		return err
	}
	return s.link.transmit(s.Context())
}

type linkWatcher struct {
	clientv3.Watcher
	link *link
}

// Watch still confirms new watches during a stall, so that the engine's health check cannot detect it.
func (w linkWatcher) Watch(ctx context.Context, key string, options ...clientv3.OpOption) clientv3.WatchChan {
	output := make(chan clientv3.WatchResponse)
	if w.link.transmit(ctx) != nil {
		close(output)
		return output
	}
	stall := &w.link.otherStall
	if strings.Contains(key, "/config/") {
		stall = &w.link.configStall
	}
	watchCtx, cancel := context.WithCancel(ctx)
	input := w.Watcher.Watch(watchCtx, key, options...)
	go func() {
		defer close(output)
		defer func() { cancel() }()
		for isResumed := false; ; {
			response, open := <-input
			switch {
			case !open, len(response.Events) > 0 && w.link.watchLoss.remaining() > 0 && w.link.oneIn(2):
				return
			case response.Created && isResumed:
				continue
			case len(response.Events) > 0 && max(stall.remaining(), w.link.partition.remaining()) > 0:
				// Resume from the first undelivered revision, as clientv3 does. It may be compacted by then.
				cancel()
				if stall.wait(ctx) != nil || w.link.transmit(ctx) != nil {
					return
				}
				watchCtx, cancel = context.WithCancel(ctx)
				input, isResumed = w.Watcher.Watch(watchCtx, key, append(options, clientv3.WithRev(response.Events[0].Kv.ModRevision))...), true
				continue
			case w.link.transmit(ctx) != nil:
				return
			}
			select {
			case output <- response:
			case <-ctx.Done():
				return
			}
		}
	}()
	return output
}

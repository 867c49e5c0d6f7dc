package memetcd

import (
	"bytes"
	"context"
	"slices"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/protobuf/proto"
)

// watcher is the [clientv3.Watcher] of one client.
type watcher struct {
	server *Server
	ctx    context.Context // ends at Close
	cancel context.CancelFunc
}

func newWatcher(server *Server) *watcher {
	ctx, cancel := context.WithCancel(context.Background())
	return &watcher{server: server, ctx: ctx, cancel: cancel}
}

// watch is one call of Watch.
type watch struct {
	owner     *watcher
	options   clientv3.Op
	keys      keyRange
	responses *queue[clientv3.WatchResponse]
}

func (c *watcher) Watch(ctx context.Context, key string, options ...clientv3.OpOption) clientv3.WatchChan {
	output := make(chan clientv3.WatchResponse)
	if ctx.Err() != nil || c.ctx.Err() != nil {
		close(output)
		return output
	}
	op := clientv3.OpWatch(key, options...)
	w := &watch{owner: c, options: op, keys: keyRange{op.KeyBytes(), op.RangeBytes()}, responses: newQueue[clientv3.WatchResponse]()}
	if len(w.keys.key) == 0 {
		w.keys.key = []byte{0}
	}
	c.server.addWatch(w)
	go func() {
		defer close(output)
		defer c.server.removeWatch(w)
		w.deliverResponses(ctx, output)
	}()
	return output
}

// RequestProgress notifies all watches of the client, whatever the metadata of their contexts.
func (c *watcher) RequestProgress(ctx context.Context) error {
	c.server.mu.Lock()
	defer c.server.mu.Unlock()
	for _, w := range c.server.watches {
		if w.owner == c {
			w.responses.push(clientv3.WatchResponse{Header: c.server.newHeader()})
		}
	}
	return ctx.Err()
}

func (c *watcher) Close() error {
	c.cancel()
	return nil
}

// addWatch queues the first responses of w, and subscribes it to later events unless it has failed.
func (s *Server) addWatch(w *watch) {
	s.mu.Lock()
	defer s.mu.Unlock()
	startRevision := w.options.Rev()
	failure := clientv3.WatchResponse{Header: s.newHeader(), Canceled: true}
	if startRevision < 0 {
		failure.CancelReason = rpctypes.ErrCompacted.Error()
	} else if len(w.keys.end) > 0 && !w.keys.isUnbounded() && bytes.Compare(w.keys.key, w.keys.end) >= 0 {
		failure.CancelReason = "mvcc: watcher range is empty"
	}
	if failure.CancelReason != "" {
		w.responses.push(failure)
		return
	}
	if w.options.IsCreatedNotify() {
		w.responses.push(clientv3.WatchResponse{Header: s.newHeader(), Created: true})
	}
	if startRevision > 0 && startRevision < s.store.compactRevision {
		failure.CompactRevision = s.store.compactRevision
		w.responses.push(failure)
		return
	}
	if startRevision > 0 {
		w.sendEvents(s.store.listEvents(startRevision))
	}
	s.watches = append(s.watches, w)
}

func (s *Server) removeWatch(w *watch) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.watches = slices.DeleteFunc(s.watches, func(other *watch) bool { return other == w })
}

// sendEvents queues copies of the events that w selects, as one response. It requires the server's mutex.
func (w *watch) sendEvents(events []*mvccpb.Event) {
	server := w.owner.server
	var selected []*mvccpb.Event
	for _, event := range events {
		isPut, kv := event.Type == mvccpb.Event_PUT, event.Kv
		if !w.keys.contains(kv.Key) || kv.ModRevision < w.options.Rev() || isPut && w.options.IsFilterPut() || !isPut && w.options.IsFilterDelete() {
			continue
		}
		event = proto.CloneOf(event)
		if w.options.IsPrevKV() && !event.IsCreate() && kv.ModRevision > server.store.compactRevision {
			event.PrevKv = proto.CloneOf(server.store.get(kv.Key, kv.ModRevision-1))
		}
		selected = append(selected, event)
	}
	if len(selected) > 0 {
		w.responses.push(clientv3.WatchResponse{Header: server.newHeader(), Events: selected})
	}
}

// deliverResponses returns when ctx ends, the client is closed or the watch has failed.
func (w *watch) deliverResponses(ctx context.Context, output chan<- clientv3.WatchResponse) {
	for {
		response, ok := w.responses.pop(ctx.Done(), w.owner.ctx.Done())
		if !ok {
			return
		}
		select {
		case output <- response:
			if response.Canceled {
				return
			}
		case <-ctx.Done():
			return
		case <-w.owner.ctx.Done():
			return
		}
	}
}

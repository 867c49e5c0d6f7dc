package memetcd_test

import (
	"context"
	"flag"
	"fmt"
	"log/slog"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protopath"
	"google.golang.org/protobuf/reflect/protorange"

	"github.com/shardjob/shardjob/shardjobtest/memetcd"
	"github.com/shardjob/shardjob/standalone"
)

var (
	seedCount = flag.Uint64("seeds", 4, "the number of seeds to compare with etcd")
	onlySeed  = flag.Uint64("seed", 0, "compare only this seed")
)

// clientPair is a new etcd and a new memetcd. Given the same requests, their revisions are equal too.
type clientPair struct {
	t            *testing.T
	etcd, memory *clientv3.Client
}

func newClientPair(t *testing.T) clientPair {
	server, err := standalone.Start(t.Context(), standalone.Config{Dir: t.TempDir(), UnsafeNoFsync: true, Logger: slog.New(slog.DiscardHandler)})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(server.Close)
	return clientPair{t, server.Client(), memetcd.NewClient(t)}
}

// compare calls send with each client, and requires equal responses or equal errors. It returns the error.
func (p clientPair) compare(description any, send func(context.Context, *clientv3.Client) (proto.Message, error)) error {
	p.t.Helper()
	ctx, cancel := context.WithTimeout(p.t.Context(), time.Minute)
	defer cancel()
	want, wantErr := send(ctx, p.etcd)
	got, gotErr := send(ctx, p.memory)
	if fmt.Sprint(gotErr) != fmt.Sprint(wantErr) || wantErr == nil && !proto.Equal(clearMemberFields(got), clearMemberFields(want)) {
		p.t.Fatalf("%.2000v\nmemetcd: %.2000v, error %v\netcd:    %.2000v, error %v", description, got, gotErr, want, wantErr)
	}
	return wantErr
}

// clearMemberFields leaves only the revision in each header of message.
func clearMemberFields(message proto.Message) proto.Message {
	_ = protorange.Range(message.ProtoReflect(), func(path protopath.Values) error { // the callback never fails
		if value, ok := path.Index(-1).Value.Interface().(interface{ Interface() proto.Message }); ok {
			if header, ok := value.Interface().(*pb.ResponseHeader); ok {
				header.ClusterId, header.MemberId, header.RaftTerm = 0, 0, 0
			}
		}
		return nil
	})
	return message
}

// compareRequest is compare for a unary RPC.
func (p clientPair) compareRequest(request proto.Message) error {
	p.t.Helper()
	return p.compare(request, func(ctx context.Context, client *clientv3.Client) (proto.Message, error) {
		kv, leases := clientv3.RetryKVClient(client), clientv3.RetryLeaseClient(client)
		switch r := request.(type) {
		case *pb.RangeRequest:
			return kv.Range(ctx, r)
		case *pb.PutRequest:
			return kv.Put(ctx, r)
		case *pb.DeleteRangeRequest:
			return kv.DeleteRange(ctx, r)
		case *pb.TxnRequest:
			return kv.Txn(ctx, r)
		case *pb.CompactionRequest:
			return kv.Compact(ctx, r)
		case *pb.LeaseGrantRequest:
			return leases.LeaseGrant(ctx, r)
		case *pb.LeaseRevokeRequest:
			return leases.LeaseRevoke(ctx, r)
		case *pb.LeaseKeepAliveRequest:
			response, err := client.KeepAliveOnce(ctx, clientv3.LeaseID(r.ID))
			if err != nil {
				return nil, err
			}
			return &pb.LeaseKeepAliveResponse{Header: response.ResponseHeader, ID: int64(response.ID), TTL: response.TTL}, nil
		default:
			response, err := leases.LeaseTimeToLive(ctx, r.(*pb.LeaseTimeToLiveRequest))
			if err == nil { // the remaining TTL depends on timing, and etcd lists keys in map order
				response.TTL = min(response.TTL, 1)
				slices.SortFunc(response.Keys, slices.Compare)
			}
			return response, err
		}
	})
}

func (p clientPair) getRevision() int64 {
	response, err := p.memory.Get(p.t.Context(), markerKey)
	if err != nil {
		p.t.Fatal(err)
	}
	return response.Header.Revision
}

// markerKey is inside every compared watch's range, and no generated request puts it.
const markerKey = "b/marker"

// compareWatch opens a watch on each client, calls write, and requires equal events or equal errors.
func (p clientPair) compareWatch(key string, options []clientv3.OpOption, write func()) (err error) {
	p.t.Helper()
	ctx, cancel := context.WithTimeout(p.t.Context(), time.Minute)
	defer cancel()
	options = append(options, clientv3.WithCreatedNotify())
	watches := map[*clientv3.Client]clientv3.WatchChan{}
	for _, client := range []*clientv3.Client{p.etcd, p.memory} {
		watches[client] = client.Watch(ctx, key, options...)
	}
	write()
	// A put and a delete, so that one of them passes either filter.
	_ = p.compareRequest(&pb.PutRequest{Key: []byte(markerKey)})
	markerRevision := p.getRevision()
	_ = p.compareRequest(&pb.DeleteRangeRequest{Key: []byte(markerKey)})
	return p.compare(fmt.Sprintf("watch %+v", clientv3.OpWatch(key, options...)), func(_ context.Context, client *clientv3.Client) (proto.Message, error) {
		all := &pb.WatchResponse{}
		for response := range watches[client] {
			if err := response.Err(); err != nil {
				// Only clientv3 can build a response whose error has no gRPC code, so the code is not compared.
				return nil, fmt.Errorf("%s (compact revision %d)", status.Convert(err).Message(), response.CompactRevision)
			}
			if response.Created {
				all.Header = response.Header
			}
			for index, event := range response.Events {
				if index == 0 && len(all.Events) > 0 && all.Events[len(all.Events)-1].Kv.ModRevision == event.Kv.ModRevision {
					p.t.Errorf("revision %d is split across two responses", event.Kv.ModRevision)
				}
				if all.Events = append(all.Events, event); event.Kv.ModRevision >= markerRevision {
					return all, nil
				}
			}
		}
		p.t.Fatalf("the watch on %v ended before revision %d, after %v", client.Endpoints(), markerRevision, all)
		return nil, nil
	})
}

func TestRandomRequestsMatchEtcd(t *testing.T) {
	t.Parallel()
	const roundCount, requestsPerRound = 25, 60
	first, last := uint64(1), *seedCount
	if *onlySeed != 0 {
		first, last = *onlySeed, *onlySeed
	}
	errorCounts := map[string]int{}
	for seed := first; seed <= last; seed++ {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			pair, g := newClientPair(t), &generator{Rand: rand.New(rand.NewPCG(seed, 0))}
			for range roundCount {
				// Compaction comes between watches: how far etcd's watch has caught up by then is a race.
				if g.revision = pair.getRevision(); g.oneIn(2) {
					errorCounts[status.Convert(pair.compareRequest(&pb.CompactionRequest{Revision: g.generateRevision(), Physical: true})).Message()]++
				}
				key, options := g.generateWatch()
				err := pair.compareWatch(key, options, func() {
					for range requestsPerRound {
						g.revision = pair.getRevision()
						errorCounts[status.Convert(pair.compareRequest(g.generateRequest())).Message()]++
					}
				})
				errorCounts[fmt.Sprint("watch: ", strings.Split(fmt.Sprint(err), " (")[0])]++
			}
		})
	}
	for _, message := range slices.Sorted(maps.Keys(errorCounts)) {
		t.Logf("%6d %q", errorCounts[message], message)
	}
	for _, message := range []string{
		"", "watch: <nil>", "watch: " + rpctypes.ErrCompacted.Error(), rpctypes.ErrCompacted.Error(), rpctypes.ErrFutureRev.Error(),
		rpctypes.ErrDuplicateKey.Error(), rpctypes.ErrLeaseNotFound.Error(), rpctypes.ErrLeaseExist.Error(), rpctypes.ErrKeyNotFound.Error(),
	} {
		if errorCounts[message] == 0 && *onlySeed == 0 && !t.Failed() {
			t.Errorf("no request had the result %q, so that case was not compared", message)
		}
	}
}

func TestLimitsMatchEtcd(t *testing.T) {
	t.Parallel()
	pair := newClientPair(t)
	newPuts := func(prefix string, count, valueBytes int) (ops []clientv3.Op) {
		for i := range count {
			ops = append(ops, clientv3.OpPut(fmt.Sprint(prefix, "/", i), strings.Repeat("x", valueBytes)))
		}
		return ops
	}
	newNested := func(count, size int) (ops []clientv3.Op) {
		for i := range count {
			ops = append(ops, clientv3.OpTxn(nil, newPuts(fmt.Sprint(i), size, 0), nil))
		}
		return ops
	}
	// The length of etcd's request id varies by one byte, so sizes stay slightly further from the limit.
	const maxValueBytes = 1536<<10 - 36
	largeGet := clientv3.OpGet(strings.Repeat("k", 1600<<10))
	for _, test := range []struct {
		name    string
		ops     []clientv3.Op
		wantErr string
	}{
		{"128 operations", newPuts("a", 128, 0), ""},
		{"129 operations", newPuts("a", 129, 0), "too many operations"},
		{"120 transactions of 8", newNested(120, 8), ""},
		{"120 transactions of 9", newNested(120, 9), "too many operations"},
		{"128 transactions of 1", newNested(128, 1), "too many operations"},
		{"a write just below 1.5 MiB", newPuts("a", 1, maxValueBytes-3), ""},
		{"a write just above 1.5 MiB", newPuts("a", 1, maxValueBytes+3), "request is too large"},
		{"two writes of 800 KiB", newPuts("a", 2, 800<<10), "request is too large"},
		{"a write above 2 MiB", newPuts("a", 1, 2<<20), "ResourceExhausted"},
		{"a read above 1.5 MiB", []clientv3.Op{largeGet}, ""},
		{"a nested read above 1.5 MiB", []clientv3.Op{clientv3.OpTxn(nil, []clientv3.Op{largeGet}, nil)}, "request is too large"},
	} {
		err := pair.compare(test.name, func(ctx context.Context, client *clientv3.Client) (proto.Message, error) {
			response, err := client.Txn(ctx).Then(test.ops...).Commit()
			return (*pb.TxnResponse)(response), err
		})
		if (err == nil) != (test.wantErr == "") || !strings.Contains(fmt.Sprint(err), test.wantErr) {
			t.Errorf("%s: error = %v, want %q", test.name, err, test.wantErr)
		}
	}
	for _, request := range []proto.Message{
		&pb.PutRequest{Key: []byte("a"), Value: make([]byte, 1536<<10)},
		&pb.DeleteRangeRequest{Key: make([]byte, 1536<<10)},
		&pb.LeaseGrantRequest{ID: 1, TTL: 9_000_000_001},
	} {
		if pair.compareRequest(request) == nil {
			t.Errorf("%T above its limit succeeded", request)
		}
	}
	for _, options := range [][]clientv3.OpOption{{clientv3.WithRange("a")}, {clientv3.WithRev(-1)}} {
		if pair.compareWatch("b", options, func() {}) == nil {
			t.Errorf("watch %+v succeeded", clientv3.OpWatch("b", options...))
		}
	}
}

func TestLeaseExpiryMatchesEtcd(t *testing.T) {
	t.Parallel()
	pair := newClientPair(t)
	err := pair.compareWatch("b", []clientv3.OpOption{clientv3.WithPrefix(), clientv3.WithPrevKV()}, func() {
		// Each server expires the lease at its own time, so they run one after the other.
		_ = pair.compare("expiry", func(ctx context.Context, client *clientv3.Client) (proto.Message, error) {
			if _, err := clientv3.RetryLeaseClient(client).LeaseGrant(ctx, &pb.LeaseGrantRequest{ID: 7, TTL: 2}); err != nil {
				t.Fatal(err)
			}
			deletes := client.Watch(ctx, "b/1", clientv3.WithFilterPut())
			if _, err := client.Txn(ctx).Then(clientv3.OpPut("b/2", "x", clientv3.WithLease(7)), clientv3.OpPut("b/1", "y", clientv3.WithLease(7))).Commit(); err != nil {
				t.Fatal(err)
			}
			return &pb.WatchResponse{Events: (<-deletes).Events}, ctx.Err()
		})
	})
	if err != nil {
		t.Fatal(err)
	}
	if pair.compareRequest(&pb.LeaseKeepAliveRequest{ID: 7}) == nil {
		t.Error("an expired lease was renewed")
	}
}

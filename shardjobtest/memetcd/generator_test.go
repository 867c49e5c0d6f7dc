package memetcd_test

import (
	"math/rand/v2"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/protobuf/proto"
)

// generator creates random requests over few keys, values and leases, so that they collide often.
type generator struct {
	*rand.Rand
	revision int64 // the current one
}

func (g *generator) oneIn(n int) bool { return g.IntN(n) == 0 }

func choose[T any](g *generator, values ...T) T { return values[g.IntN(len(values))] }

// generateKey keeps the keyspace within 12 keys, up to which etcd's sort.Sort is stable.
func (g *generator) generateKey() []byte {
	if g.oneIn(300) {
		return nil
	}
	return []byte(choose(g, "a", "a/1", "a/2", "a0", "b", "b/1", "b/2", "b/3", "c", "c/1", "\xff"))
}

func (g *generator) generateRangeEnd() []byte {
	return []byte(choose(g, "", "", "", "", "", "a0", "b0", "b/2", "d", "\x00"))
}

func (g *generator) generateValue() []byte { return []byte(choose(g, "", "x", "y", "z")) }

func (g *generator) generateLeaseID() int64 { return choose[int64](g, 101, 102, 103) }

// generateRevision returns a recent, old or future revision.
func (g *generator) generateRevision() int64 {
	return max(1, g.revision-choose(g, 0, 1, -1, g.Int64N(10), g.Int64N(100)))
}

// generateOptionalRevision usually returns zero.
func (g *generator) generateOptionalRevision() int64 {
	if g.oneIn(6) {
		return g.generateRevision()
	}
	return 0
}

func (g *generator) generateRequest() proto.Message {
	switch g.IntN(20) {
	case 0, 1, 2:
		return g.generateRange()
	case 3, 4, 5, 6:
		return g.generatePut()
	case 7:
		return g.generateDelete()
	case 8, 9:
		return &pb.LeaseGrantRequest{ID: g.generateLeaseID(), TTL: 3600 + g.Int64N(100)}
	case 10:
		return &pb.LeaseRevokeRequest{ID: g.generateLeaseID()}
	case 11:
		return choose[proto.Message](g, &pb.LeaseKeepAliveRequest{ID: g.generateLeaseID()}, &pb.LeaseTimeToLiveRequest{ID: g.generateLeaseID(), Keys: true})
	default:
		return g.generateTxn(2)
	}
}

func (g *generator) generateRange() *pb.RangeRequest {
	return &pb.RangeRequest{
		Key: g.generateKey(), RangeEnd: g.generateRangeEnd(), Revision: g.generateOptionalRevision(), Limit: choose[int64](g, 0, 0, 1, 3),
		// With a limit and a sort target but no order, etcd sorts only the first keys. clientv3 never needs that.
		SortOrder: choose(g, pb.RangeRequest_ASCEND, pb.RangeRequest_DESCEND), SortTarget: pb.RangeRequest_SortTarget(max(0, g.IntN(8)-3)),
		KeysOnly: g.oneIn(4), CountOnly: g.oneIn(8), Serializable: g.oneIn(4),
		MinModRevision: g.generateOptionalRevision(), MaxModRevision: g.generateOptionalRevision(),
		MinCreateRevision: g.generateOptionalRevision(), MaxCreateRevision: g.generateOptionalRevision(),
	}
}

func (g *generator) generatePut() *pb.PutRequest {
	request := &pb.PutRequest{Key: g.generateKey(), Value: g.generateValue(), PrevKv: g.oneIn(3)}
	if g.oneIn(3) {
		request.Lease = g.generateLeaseID()
	}
	request.IgnoreValue, request.IgnoreLease = g.oneIn(20), g.oneIn(20)
	return request
}

func (g *generator) generateDelete() *pb.DeleteRangeRequest {
	request := &pb.DeleteRangeRequest{Key: g.generateKey(), PrevKv: g.oneIn(2)}
	if g.oneIn(2) {
		request.RangeEnd = g.generateRangeEnd()
	}
	return request
}

func (g *generator) generateCompare() *pb.Compare {
	compare := &pb.Compare{Key: g.generateKey(), RangeEnd: g.generateRangeEnd(), Result: pb.Compare_CompareResult(g.IntN(4)), Target: pb.Compare_CompareTarget(g.IntN(5))}
	switch revision := choose(g, 0, g.generateRevision()); compare.Target {
	case pb.Compare_VERSION:
		compare.TargetUnion = &pb.Compare_Version{Version: g.Int64N(3)}
	case pb.Compare_CREATE:
		compare.TargetUnion = &pb.Compare_CreateRevision{CreateRevision: revision}
	case pb.Compare_MOD:
		compare.TargetUnion = &pb.Compare_ModRevision{ModRevision: revision}
	case pb.Compare_VALUE:
		compare.TargetUnion = &pb.Compare_Value{Value: g.generateValue()}
	case pb.Compare_LEASE:
		compare.TargetUnion = &pb.Compare_Lease{Lease: choose(g, 0, g.generateLeaseID())}
	}
	return compare
}

func (g *generator) generateTxn(maxDepth int) *pb.TxnRequest {
	request := &pb.TxnRequest{Success: g.generateOps(maxDepth), Failure: g.generateOps(maxDepth)}
	for range g.IntN(3) {
		request.Compare = append(request.Compare, g.generateCompare())
	}
	return request
}

func (g *generator) generateOps(maxDepth int) (ops []*pb.RequestOp) {
	for range g.IntN(4) {
		op := &pb.RequestOp{}
		switch kind := g.IntN(8); {
		case kind < 2 && maxDepth > 0:
			op.Request = &pb.RequestOp_RequestTxn{RequestTxn: g.generateTxn(maxDepth - 1)}
		case kind < 4:
			op.Request = &pb.RequestOp_RequestRange{RequestRange: g.generateRange()}
		case kind < 5:
			op.Request = &pb.RequestOp_RequestDeleteRange{RequestDeleteRange: g.generateDelete()}
		default:
			// etcd panics if a transaction deletes a key and then puts it with one of these options.
			put := g.generatePut()
			put.IgnoreValue, put.IgnoreLease = false, false
			op.Request = &pb.RequestOp_RequestPut{RequestPut: put}
		}
		ops = append(ops, op)
	}
	return ops
}

// generateWatch returns the arguments of a watch whose range contains markerKey.
func (g *generator) generateWatch() (key string, options []clientv3.OpOption) {
	options = append(options, choose(g, clientv3.WithRange("c"), clientv3.WithRange("b0"), clientv3.WithFromKey()))
	for _, option := range []clientv3.OpOption{clientv3.WithPrevKV(), clientv3.WithRev(g.generateRevision()), choose(g, clientv3.WithFilterPut(), clientv3.WithFilterDelete())} {
		if g.oneIn(2) {
			options = append(options, option)
		}
	}
	return choose(g, "", "a", "b/2"), options
}

package memetcd

import (
	"bytes"
	"cmp"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
)

// Each request passes three stages, in etcd's order: validate checks the request alone, check compares
// it with the state, and apply cannot fail. All methods in this file and in txn.go require s.mu.

func (s *Server) handleRange(r *pb.RangeRequest) (*pb.RangeResponse, error) {
	if err := cmp.Or(validateKey(r.Key), s.store.checkRevision(r.Revision)); err != nil {
		return nil, err
	}
	return s.applyRange(r), nil
}

func (s *Server) handlePut(r *pb.PutRequest) (*pb.PutResponse, error) {
	if err := cmp.Or(validatePut(r), checkEntrySize(&pb.InternalRaftRequest{Put: r}), s.checkPut(r)); err != nil {
		return nil, err
	}
	return s.applyPut(r), nil
}

func (s *Server) handleDeleteRange(r *pb.DeleteRangeRequest) (*pb.DeleteRangeResponse, error) {
	if err := cmp.Or(validateKey(r.Key), checkEntrySize(&pb.InternalRaftRequest{DeleteRange: r})); err != nil {
		return nil, err
	}
	return s.applyDeleteRange(r), nil
}

func validateKey(key []byte) error {
	if len(key) == 0 {
		return rpctypes.ErrGRPCEmptyKey
	}
	return nil
}

func validatePut(r *pb.PutRequest) error {
	switch {
	case len(r.Key) == 0:
		return rpctypes.ErrGRPCEmptyKey
	case r.IgnoreValue && len(r.Value) > 0:
		return rpctypes.ErrGRPCValueProvided
	case r.IgnoreLease && r.Lease != 0:
		return rpctypes.ErrGRPCLeaseProvided
	}
	return nil
}

func (s *Server) checkPut(r *pb.PutRequest) error {
	switch {
	case r.Lease != 0 && s.leases[r.Lease] == nil:
		return rpctypes.ErrGRPCLeaseNotFound
	case (r.IgnoreValue || r.IgnoreLease) && s.store.get(r.Key, s.store.revision) == nil:
		return rpctypes.ErrGRPCKeyNotFound
	}
	return nil
}

func (s *Server) applyPut(r *pb.PutRequest) *pb.PutResponse {
	previous := s.store.get(r.Key, s.store.currentRevision())
	value, leaseID := r.Value, r.Lease
	if r.IgnoreValue {
		value = previous.GetValue()
	}
	if r.IgnoreLease {
		leaseID = previous.GetLease()
	}
	s.store.put(r.Key, value, leaseID)
	response := &pb.PutResponse{Header: s.newHeader()}
	if r.PrevKv {
		response.PrevKv = previous
	}
	return response
}

func (s *Server) applyDeleteRange(r *pb.DeleteRangeRequest) *pb.DeleteRangeResponse {
	kvs := slices.Collect(s.store.scan(keyRange{r.Key, r.RangeEnd}, s.store.currentRevision()))
	s.store.deleteKeys(kvs)
	response := &pb.DeleteRangeResponse{Header: s.newHeader(), Deleted: int64(len(kvs))}
	if r.PrevKv {
		response.PrevKvs = kvs
	}
	return response
}

func (s *Server) applyRange(r *pb.RangeRequest) *pb.RangeResponse {
	revision := r.Revision
	if revision <= 0 {
		revision = s.store.currentRevision()
	}
	response := &pb.RangeResponse{Header: s.newHeader()}
	for kv := range s.store.scan(keyRange{r.Key, r.RangeEnd}, revision) {
		response.Count++ // etcd counts before it filters
		if !r.CountOnly && isWithinBounds(kv.ModRevision, r.MinModRevision, r.MaxModRevision) &&
			isWithinBounds(kv.CreateRevision, r.MinCreateRevision, r.MaxCreateRevision) {
			response.Kvs = append(response.Kvs, kv)
		}
	}
	if r.SortTarget != pb.RangeRequest_KEY || r.SortOrder == pb.RangeRequest_DESCEND {
		slices.SortStableFunc(response.Kvs, func(a, b *mvccpb.KeyValue) int {
			if r.SortOrder == pb.RangeRequest_DESCEND {
				a, b = b, a
			}
			return compareSortTarget(r.SortTarget, a, b)
		})
	}
	if r.Limit > 0 && int64(len(response.Kvs)) > r.Limit {
		response.Kvs, response.More = response.Kvs[:r.Limit], true
	}
	if r.KeysOnly {
		for i, kv := range response.Kvs {
			response.Kvs[i] = &mvccpb.KeyValue{Key: kv.Key, CreateRevision: kv.CreateRevision, ModRevision: kv.ModRevision, Version: kv.Version}
			if r.SortTarget == pb.RangeRequest_VALUE { // otherwise etcd 3.7 reads only its index, which has no leases
				response.Kvs[i].Lease = kv.Lease
			}
		}
	}
	return response
}

// isWithinBounds treats a zero bound as absent.
func isWithinBounds(revision, minRevision, maxRevision int64) bool {
	return revision >= minRevision && (maxRevision == 0 || revision <= maxRevision)
}

func compareSortTarget(target pb.RangeRequest_SortTarget, a, b *mvccpb.KeyValue) int {
	switch target {
	case pb.RangeRequest_VERSION:
		return cmp.Compare(a.Version, b.Version)
	case pb.RangeRequest_CREATE:
		return cmp.Compare(a.CreateRevision, b.CreateRevision)
	case pb.RangeRequest_MOD:
		return cmp.Compare(a.ModRevision, b.ModRevision)
	case pb.RangeRequest_VALUE:
		return bytes.Compare(a.Value, b.Value)
	default:
		return bytes.Compare(a.Key, b.Key)
	}
}

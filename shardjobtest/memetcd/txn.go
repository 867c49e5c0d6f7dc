package memetcd

import (
	"bytes"
	"cmp"
	"maps"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
)

// maxTxnOps is etcd's default for --max-txn-ops.
const maxTxnOps = 128

func (s *Server) handleTxn(r *pb.TxnRequest) (*pb.TxnResponse, error) {
	if err := validateTxn(r, maxTxnOps); err != nil {
		return nil, err
	}
	if _, err := collectTxnWrites(r); err != nil {
		return nil, err
	}
	// etcd sends a transaction through raft unless all its operations are ranges.
	if slices.ContainsFunc(slices.Concat(r.Success, r.Failure), func(op *pb.RequestOp) bool { return op.GetRequestRange() == nil }) {
		if err := checkEntrySize(&pb.InternalRaftRequest{Txn: r}); err != nil {
			return nil, err
		}
	}
	if err := s.checkTxn(r); err != nil {
		return nil, err
	}
	response := s.applyTxn(r)
	response.Header = s.newHeader()
	return response, nil
}

// validateTxn gives each nested transaction what r leaves of maxOps. Siblings do not add up.
func validateTxn(r *pb.TxnRequest, maxOps int) error {
	opCount := max(len(r.Compare), len(r.Success), len(r.Failure))
	if opCount > maxOps {
		return rpctypes.ErrGRPCTooManyOps
	}
	var err error
	for _, compare := range r.Compare {
		err = cmp.Or(err, validateKey(compare.Key))
	}
	for _, op := range slices.Concat(r.Success, r.Failure) {
		switch op := op.Request.(type) {
		case *pb.RequestOp_RequestRange:
			err = cmp.Or(err, validateKey(op.RequestRange.Key))
		case *pb.RequestOp_RequestPut:
			err = cmp.Or(err, validatePut(op.RequestPut))
		case *pb.RequestOp_RequestDeleteRange:
			err = cmp.Or(err, validateKey(op.RequestDeleteRange.Key))
		case *pb.RequestOp_RequestTxn:
			err = cmp.Or(err, validateTxn(op.RequestTxn, maxOps-opCount))
		default:
			err = cmp.Or(err, rpctypes.ErrGRPCKeyNotFound)
		}
	}
	return err
}

// writeSet is the keys that some operations can put, and the ranges that they can delete.
type writeSet struct {
	puts    map[string]bool
	deletes []keyRange
}

func (w *writeSet) addPut(key string) error {
	// etcd's check takes the range end "\x00" literally, so an unbounded delete conflicts with nothing.
	if w.puts[key] || slices.ContainsFunc(w.deletes, func(r keyRange) bool { return !r.isUnbounded() && r.contains([]byte(key)) }) {
		return rpctypes.ErrGRPCDuplicateKey
	}
	w.puts[key] = true
	return nil
}

// collectTxnWrites merges the two branches of r, which exclude each other and so may share keys.
func collectTxnWrites(r *pb.TxnRequest) (writeSet, error) {
	success, successErr := collectWrites(r.Success)
	failure, failureErr := collectWrites(r.Failure)
	maps.Copy(success.puts, failure.puts)
	return writeSet{success.puts, append(success.deletes, failure.deletes...)}, cmp.Or(successErr, failureErr)
}

// collectWrites fails if ops can write one key twice. It uses etcd's order, which does not detect a
// nested put whose key a later sibling deletes.
func collectWrites(ops []*pb.RequestOp) (writes writeSet, err error) {
	writes.puts = map[string]bool{}
	for _, op := range ops {
		if r := op.GetRequestDeleteRange(); r != nil {
			writes.deletes = append(writes.deletes, keyRange{r.Key, r.RangeEnd})
		}
	}
	for _, op := range ops {
		if r := op.GetRequestTxn(); r != nil {
			nested, nestedErr := collectTxnWrites(r)
			err = cmp.Or(err, nestedErr)
			for key := range nested.puts {
				err = cmp.Or(err, writes.addPut(key))
			}
			writes.deletes = append(writes.deletes, nested.deletes...)
		}
	}
	for _, op := range ops {
		if r := op.GetRequestPut(); r != nil {
			err = cmp.Or(err, writes.addPut(string(r.Key)))
		}
	}
	return writes, err
}

// selectBranch evaluates the compares of r against the last commit, even if r is nested after a write.
func (s *Server) selectBranch(r *pb.TxnRequest) (ops []*pb.RequestOp, succeeded bool) {
	for _, compare := range r.Compare {
		keyCount := 0
		for kv := range s.store.scan(keyRange{compare.Key, compare.RangeEnd}, s.store.revision) {
			if keyCount++; !evaluateCompare(compare, kv) {
				return r.Failure, false
			}
		}
		// A missing key compares as zero, except that no comparison of its value holds.
		if keyCount == 0 && (compare.Target == pb.Compare_VALUE || !evaluateCompare(compare, nil)) {
			return r.Failure, false
		}
	}
	return r.Success, true
}

func evaluateCompare(compare *pb.Compare, kv *mvccpb.KeyValue) bool {
	var order int
	switch compare.Target {
	case pb.Compare_VALUE:
		order = bytes.Compare(kv.GetValue(), compare.GetValue())
	case pb.Compare_CREATE:
		order = cmp.Compare(kv.GetCreateRevision(), compare.GetCreateRevision())
	case pb.Compare_MOD:
		order = cmp.Compare(kv.GetModRevision(), compare.GetModRevision())
	case pb.Compare_VERSION:
		order = cmp.Compare(kv.GetVersion(), compare.GetVersion())
	case pb.Compare_LEASE:
		order = cmp.Compare(kv.GetLease(), compare.GetLease())
	}
	switch compare.Result {
	case pb.Compare_EQUAL:
		return order == 0
	case pb.Compare_NOT_EQUAL:
		return order != 0
	case pb.Compare_GREATER:
		return order > 0
	default:
		return order < 0
	}
}

// checkTxn checks only the operations that r will apply.
func (s *Server) checkTxn(r *pb.TxnRequest) (err error) {
	ops, _ := s.selectBranch(r)
	for _, op := range ops {
		switch op := op.Request.(type) {
		case *pb.RequestOp_RequestRange:
			err = cmp.Or(err, s.store.checkRevision(op.RequestRange.Revision))
		case *pb.RequestOp_RequestPut:
			err = cmp.Or(err, s.checkPut(op.RequestPut))
		case *pb.RequestOp_RequestTxn:
			err = cmp.Or(err, s.checkTxn(op.RequestTxn))
		}
	}
	return err
}

// applyTxn leaves the response's header empty, as etcd does for a nested transaction.
func (s *Server) applyTxn(r *pb.TxnRequest) *pb.TxnResponse {
	ops, succeeded := s.selectBranch(r)
	response := &pb.TxnResponse{Header: &pb.ResponseHeader{}, Succeeded: succeeded}
	for _, op := range ops {
		result := &pb.ResponseOp{}
		switch op := op.Request.(type) {
		case *pb.RequestOp_RequestRange:
			result.Response = &pb.ResponseOp_ResponseRange{ResponseRange: s.applyRange(op.RequestRange)}
		case *pb.RequestOp_RequestPut:
			result.Response = &pb.ResponseOp_ResponsePut{ResponsePut: s.applyPut(op.RequestPut)}
		case *pb.RequestOp_RequestDeleteRange:
			result.Response = &pb.ResponseOp_ResponseDeleteRange{ResponseDeleteRange: s.applyDeleteRange(op.RequestDeleteRange)}
		case *pb.RequestOp_RequestTxn:
			result.Response = &pb.ResponseOp_ResponseTxn{ResponseTxn: s.applyTxn(op.RequestTxn)}
		}
		response.Responses = append(response.Responses, result)
	}
	return response
}

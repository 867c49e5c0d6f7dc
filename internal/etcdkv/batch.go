package etcdkv

import (
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
)

const (
	// maxTxnBytes keeps a request under etcd's default limit of 1.5 MiB, including its framing.
	maxTxnBytes = 1 << 20
	// OpOverhead estimates the encoding of one operation or guard, in bytes.
	OpOverhead = 32
)

// Write is a set of operations that apply atomically if all guards hold.
type Write struct {
	Guards []clientv3.Cmp
	Ops    []clientv3.Op
	Bytes  int
	// Mergeable allows the write to share a leaf transaction with other mergeable writes. That saves one nested
	// transaction each, but one failed guard then rejects them all.
	Mergeable bool
}

// Guard adds conditions to the write.
func (w *Write) Guard(guards ...clientv3.Cmp) {
	w.Guards = append(w.Guards, guards...)
	for i := range guards {
		w.Bytes += 2*len(guards[i].KeyBytes()) + OpOverhead
	}
}

// Put adds a put to the write.
func (w *Write) Put(key, value string, opts ...clientv3.OpOption) {
	w.Ops = append(w.Ops, clientv3.OpPut(key, value, opts...))
	w.Bytes += len(key) + len(value) + OpOverhead
}

var emptyPut = clientv3.OpPut("", "")

// PutBytes is Put without its three allocations. It retains key and value.
func (w *Write) PutBytes(key, value []byte) {
	w.Ops = append(w.Ops, emptyPut)
	op := &w.Ops[len(w.Ops)-1]
	op.WithKeyBytes(key)
	op.WithValueBytes(value)
	w.Bytes += len(key) + len(value) + OpOverhead
}

// Delete adds a delete to the write.
func (w *Write) Delete(key string, opts ...clientv3.OpOption) {
	w.Ops = append(w.Ops, clientv3.OpDelete(key, opts...))
	w.Bytes += 2*len(key) + OpOverhead
}

// CopyIfOnlyDeletes returns shallow copies of writes if all their operations are deletes, and otherwise nil. A full
// etcd still accepts such writes, so a caller that appends puts to them can fall back to the copies.
func CopyIfOnlyDeletes(writes []*Write) (copies []*Write) {
	for _, write := range writes {
		if slices.ContainsFunc(write.Ops, func(op clientv3.Op) bool { return !op.IsDelete() }) {
			return nil
		}
		copies = append(copies, new(*write))
	}
	return copies
}

// MaxLeafOps is the operation limit for each of the three levels of a nested transaction. etcd sums the levels along a
// path, but not siblings. Four operations are reserved for the top level.
func (c *Client) MaxLeafOps() int { return (c.MaxTxnOps - 4) / 3 }

// Batch packs guarded writes into one nested transaction.
type Batch struct {
	MaxLeafOps  int
	leaves      []Write // third-level transactions
	firstLeaves []int   // index of each write's first leaf
	Bytes       int
}

// Add appends write and reports true if it fits. An empty batch accepts any write.
func (b *Batch) Add(write *Write) bool {
	if len(b.firstLeaves) > 0 && b.Bytes+write.Bytes > maxTxnBytes {
		return false
	}
	if last := len(b.leaves) - 1; write.Mergeable && last >= 0 && b.leaves[last].canMerge(write, b.MaxLeafOps) {
		b.firstLeaves, b.Bytes = append(b.firstLeaves, last), b.Bytes+write.Bytes
		b.leaves[last].appendAll(write.Guards, write.Ops)
		return true
	}
	leaves := max(1, (len(write.Ops)+b.MaxLeafOps-1)/b.MaxLeafOps)
	if len(b.firstLeaves) > 0 && len(b.leaves)+leaves > b.MaxLeafOps*b.MaxLeafOps {
		return false
	}
	b.firstLeaves, b.Bytes = append(b.firstLeaves, len(b.leaves)), b.Bytes+write.Bytes
	// All guards are evaluated before any operation, so the leaves of one write all apply or all fail.
	for n := range leaves {
		b.leaves = slices.Grow(b.leaves, 1)[:len(b.leaves)+1] // reuses the buffers that Reset retained
		leaf := &b.leaves[len(b.leaves)-1]
		leaf.Mergeable = write.Mergeable && leaves == 1
		leaf.appendAll(write.Guards, write.Ops[n*b.MaxLeafOps:min((n+1)*b.MaxLeafOps, len(write.Ops))])
	}
	return true
}

func (w *Write) canMerge(other *Write, maxLeafOps int) bool {
	return w.Mergeable && len(w.Guards)+len(other.Guards) <= maxLeafOps && len(w.Ops)+len(other.Ops) <= maxLeafOps
}

func (w *Write) appendAll(guards []clientv3.Cmp, ops []clientv3.Op) {
	w.Guards, w.Ops = append(w.Guards, guards...), append(w.Ops, ops...)
}

// Reset clears the write and retains its buffers.
func (w *Write) Reset() {
	clear(w.Guards)
	clear(w.Ops)
	*w = Write{Guards: w.Guards[:0], Ops: w.Ops[:0]}
}

// Reset clears the batch and retains its buffers.
func (b *Batch) Reset() {
	for i := range b.leaves {
		b.leaves[i].Reset()
	}
	b.leaves, b.firstLeaves, b.Bytes = b.leaves[:0], b.firstLeaves[:0], 0
}

// Ops returns the top-level operations of the transaction.
func (b *Batch) Ops() []clientv3.Op {
	var branches []clientv3.Op
	for leaves := range slices.Chunk(b.leaves, b.MaxLeafOps) {
		ops := make([]clientv3.Op, len(leaves))
		for i := range leaves {
			ops[i] = clientv3.OpTxn(leaves[i].Guards, leaves[i].Ops, nil)
		}
		branches = append(branches, clientv3.OpTxn(nil, ops, nil))
	}
	return branches
}

// Applied reports whether the guards of the write at index held, given the responses to ops.
func (b *Batch) Applied(responses []*pb.ResponseOp, index int) bool {
	leaf := b.firstLeaves[index]
	return responses[leaf/b.MaxLeafOps].GetResponseTxn().GetResponses()[leaf%b.MaxLeafOps].GetResponseTxn().GetSucceeded()
}

// SharesLeaf reports whether the write at index shares its leaf with another write.
func (b *Batch) SharesLeaf(index int) bool {
	return index > 0 && b.firstLeaves[index-1] == b.firstLeaves[index] || index+1 < len(b.firstLeaves) && b.firstLeaves[index+1] == b.firstLeaves[index]
}

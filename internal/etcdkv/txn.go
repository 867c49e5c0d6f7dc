package etcdkv

import (
	"context"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
)

// Txn commits one transaction within CallTimeout.
func (c *Client) Txn(ctx context.Context, guards []clientv3.Cmp, then, otherwise []clientv3.Op) (*clientv3.TxnResponse, error) {
	return c.TxnWithTimeout(ctx, CallTimeout, guards, then, otherwise)
}

// TxnWithTimeout is Txn with another timeout.
func (c *Client) TxnWithTimeout(ctx context.Context, timeout time.Duration, guards []clientv3.Cmp, then, otherwise []clientv3.Op) (*clientv3.TxnResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	resp, err := c.Etcd.Txn(ctx).If(guards...).Then(then...).Else(otherwise...).Commit()
	return resp, c.WrapError(err)
}

// Apply commits writes in as few transactions as fit, each guarded by fence. It returns how many writes applied, and
// the revision of the last. After an error, any of them may have applied.
func (c *Client) Apply(ctx context.Context, fence []clientv3.Cmp, writes ...*Write) (applied int, rev int64, err error) {
	// Old servers check permissions only at the top level. This delete matches no key, and makes them reject a
	// read-only user.
	permissionCheck := []clientv3.Op{clientv3.OpDelete(c.prefix)}
	for len(writes) > 0 {
		b := Batch{MaxLeafOps: c.MaxLeafOps()}
		for len(writes) > 0 && b.Add(writes[0]) {
			writes = writes[1:]
		}
		resp, err := c.Txn(ctx, fence, b.Ops(), permissionCheck)
		if err != nil {
			return applied, rev, err
		}
		if !resp.Succeeded {
			return applied, rev, ErrFenced
		}
		for i := range b.firstLeaves {
			if b.Applied(resp.Responses, i) {
				applied, rev = applied+1, resp.Header.Revision
			}
		}
	}
	return applied, rev, nil
}

// ModifiedAt holds if the last write of key was at rev, or rev is zero and key does not exist.
func ModifiedAt(key string, rev int64) clientv3.Cmp {
	guard := clientv3.ModRevision(key) // its zero Result is equality; clientv3.Compare would clone it by reflection
	guard.GetCompare().TargetUnion = &pb.Compare_ModRevision{ModRevision: rev}
	return guard
}

// CreatedAt holds if key was created at rev, or rev is zero and key does not exist.
func CreatedAt(key string, rev int64) clientv3.Cmp {
	return clientv3.Compare(clientv3.CreateRevision(key), "=", rev)
}

// UnchangedSince holds if no key in [from, to) was put after rev. It does not detect deletes.
func UnchangedSince(from, to string, rev int64) clientv3.Cmp {
	return clientv3.Compare(clientv3.ModRevision(from), "<", rev+1).WithRange(to)
}

// DeleteUnchanged returns a write that deletes key if its last write was at rev.
func DeleteUnchanged(key string, rev int64) *Write {
	w := &Write{}
	w.Guard(ModifiedAt(key, rev))
	w.Delete(key)
	return w
}

package registry

import (
	"context"
	"errors"
	"math"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/etcdkv"
)

// Term performs a leader's writes. Each is fenced by the election key.
type Term struct {
	reg   *Registry
	key   string
	rev   int64 // create revision of key
	fence []clientv3.Cmp
}

// NewTerm returns the term of the election key that was created at rev, and etcdkv.ErrFenced if that key is gone.
func (r *Registry) NewTerm(ctx context.Context, key string, rev int64) (*Term, error) {
	term := &Term{reg: r, key: key, rev: rev, fence: []clientv3.Cmp{etcdkv.CreatedAt(key, rev)}}
	return term, term.checkKey(ctx)
}

// checkKey returns etcdkv.ErrFenced if the term's election key is gone.
func (t *Term) checkKey(ctx context.Context) error {
	found, _, err := t.reg.KV.Read(ctx, etcdkv.Key(t.key))
	if err == nil && (len(found[0]) == 0 || found[0][0].CreateRevision != t.rev) {
		return etcdkv.ErrFenced
	}
	return err
}

// NewSessionFencedTerm returns a term that is fenced by the session's live key. It assigns the jobs with a custom
// strategy, whose code the leader may lack.
func (s *Session) NewSessionFencedTerm() *Term {
	return &Term{reg: s.reg, fence: []clientv3.Cmp{s.LiveGuard()}}
}

// Registry returns the term's namespace.
func (t *Term) Registry() *Registry { return t.reg }

// AwaitEnd returns when the term's election key is gone, or ctx ends.
func (t *Term) AwaitEnd(ctx context.Context) {
	_ = t.reg.KV.AwaitDeletion(ctx, t.key, t.rev) // the term ends with ctx too
}

// Leader returns the id of the instance that leads the namespace, or "".
func (r *Registry) Leader(ctx context.Context) (string, error) {
	resp, err := r.KV.Get(ctx, r.Prefixes.Leader, clientv3.WithFirstCreate()...)
	if err != nil || len(resp.Kvs) == 0 {
		return "", err
	}
	return string(resp.Kvs[0].Value), nil
}

// Apply is etcdkv.Client.Apply, fenced by the term.
func (t *Term) Apply(ctx context.Context, writes ...*etcdkv.Write) (applied int, rev int64, err error) {
	return t.reg.KV.Apply(ctx, t.fence, writes...)
}

// Compact is etcdkv.Client.Compact, if the term has not ended.
func (t *Term) Compact(ctx context.Context, rev int64) error {
	// A compaction cannot be part of a transaction, so this check is not atomic with it.
	if err := t.checkKey(ctx); err != nil {
		return err
	}
	return t.reg.KV.Compact(ctx, rev)
}

// CheckCompactPermission returns the error of a denied Compact, by requesting an unreachable revision.
func (t *Term) CheckCompactPermission(ctx context.Context) error {
	if err := t.Compact(ctx, math.MaxInt64); !errors.Is(err, rpctypes.ErrFutureRev) {
		return err
	}
	return nil
}

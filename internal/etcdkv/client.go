// Package etcdkv is the transport layer over clientv3: batched transactions, paged and hedged reads,
// list-watch and a semaphore. It knows no Shardjob key.
package etcdkv

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/model/record"
)

const (
	// DefaultMaxTxnOps is etcd's default for --max-txn-ops.
	DefaultMaxTxnOps = 128
	// MinTxnOps is the lowest --max-txn-ops that fits the guards of one item's write.
	MinTxnOps = 64

	// CallTimeout is the timeout of each etcd RPC. Without it, clientv3 blocks while etcd is unreachable.
	CallTimeout = 5 * time.Second
)

// Client accesses the keys under one prefix. It is safe for concurrent use.
type Client struct {
	Etcd *clientv3.Client
	// MaxTxnOps is etcd's --max-txn-ops.
	MaxTxnOps int
	// PollScale is 1, unless Etcd's context is from [WithPollScale].
	PollScale  int
	prefix     string
	quotaBytes int64 // zero unless it is configured
}

// New returns a client whose etcd user needs permissions on prefix only. Its methods take full keys.
// A maxTxnOps of zero means DefaultMaxTxnOps.
func New(etcd *clientv3.Client, prefix string, maxTxnOps int) (*Client, error) {
	if etcd == nil {
		return nil, errors.New("the etcd client is nil")
	}
	maxTxnOps = cmp.Or(maxTxnOps, DefaultMaxTxnOps)
	if maxTxnOps < MinTxnOps {
		return nil, fmt.Errorf("MaxTxnOps is %d, and must be at least %d", maxTxnOps, MinTxnOps)
	}
	client := &Client{Etcd: etcd, MaxTxnOps: maxTxnOps, PollScale: 1, prefix: prefix}
	if ctx := etcd.Ctx(); ctx != nil && ctx.Value(pollScaleKey{}) != nil {
		client.PollScale = ctx.Value(pollScaleKey{}).(int)
	}
	return client, nil
}

type pollScaleKey struct{}

// WithPollScale returns a context for clientv3.Config that makes the client's users poll scale times less often.
// Only memetcd uses it: under a fake clock, idle polling is nearly all of a test's CPU time, and the faults that
// it detects cannot occur.
func WithPollScale(ctx context.Context, scale int) context.Context {
	return context.WithValue(ctx, pollScaleKey{}, scale)
}

// ScaleInterval applies PollScale to the interval of a health check or of housekeeping. No fire may depend on it.
func (c *Client) ScaleInterval(interval time.Duration) time.Duration {
	return interval * time.Duration(c.PollScale)
}

// Range is the keys in [From, To), or only From if To is empty.
type Range struct{ From, To string }

// Key returns the range that has only key.
func Key(key string) Range { return Range{From: key} }

// Prefix returns the range of the keys that start with prefix.
func Prefix(prefix string) Range { return Range{prefix, PrefixEnd(prefix)} }

// Between returns the range [from, to).
func Between(from, to string) Range { return Range{from, to} }

// PrefixEnd returns the first key after all keys that start with prefix.
func PrefixEnd(prefix string) string { return clientv3.GetPrefixRangeEnd(prefix) }

// Decode decodes the record in kv. Its error is a *DecodeError.
func Decode[R record.Record](kv *mvccpb.KeyValue) (*R, error) {
	r, err := record.Decode[R](kv.Value)
	if err != nil {
		return nil, &DecodeError{Key: string(kv.Key), Err: err}
	}
	return r, nil
}

// DecodeError identifies a record that cannot be decoded. Such a record is reported, and never overwritten.
type DecodeError struct {
	Key string
	Err error
}

func (e *DecodeError) Error() string { return fmt.Sprintf("cannot read %s: %v", e.Key, e.Err) }

func (e *DecodeError) Unwrap() error { return e.Err }

// IsDecodeError reports whether err wraps a [DecodeError]. Retrying cannot resolve one.
func IsDecodeError(err error) bool { return errors.As(err, new(*DecodeError)) }

package etcdkv

import (
	"context"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// callHedged runs a read-only call, repeats it concurrently while it is slow, and returns the first response.
// clientv3 balances calls round-robin, so without hedging any three consecutive reads would include a failure while
// one of three members is unresponsive.
func callHedged[T any](ctx context.Context, call func(context.Context) (T, error)) (T, error) {
	type answer struct {
		value T
		err   error
	}
	ctx, cancel := context.WithTimeout(ctx, CallTimeout)
	var calls sync.WaitGroup
	defer calls.Wait()
	defer cancel()
	answers := make(chan answer, 1)
	for wait := time.Second; ; wait *= 2 {
		calls.Go(func() {
			value, err := call(ctx)
			select {
			case answers <- answer{value, err}:
			default:
			}
		})
		select {
		case first := <-answers:
			return first.value, first.err
		case <-time.After(wait):
		}
	}
}

// HedgedKV is a client whose Get is hedged.
type HedgedKV struct{ clientv3.KV }

// Get implements clientv3.KV.
func (kv HedgedKV) Get(ctx context.Context, key string, opts ...clientv3.OpOption) (*clientv3.GetResponse, error) {
	return callHedged(ctx, func(ctx context.Context) (*clientv3.GetResponse, error) { return kv.KV.Get(ctx, key, opts...) })
}

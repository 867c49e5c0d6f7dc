package hooks

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"log/slog"
	"strings"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/engine"
	"github.com/shardjob/shardjob/internal/errorlog"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/item"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
)

func barriersKey(reg *registry.Registry, job string) string { return reg.ExecutionKey(job) + "gates/" }

// barrier is one attempt's copy of the key on which a fire's items wait for BeforeFire. It is not safe for
// concurrent use.
type barrier struct {
	record.FireBarrier
	previous   record.FireBarrier // the value before the claim
	olderCount int64              // how many older fires of the same schedule or request had a barrier at the last read
	jobCount   int64              // the job's number of barriers at the claim

	attempt  *engine.Attempt
	reg      *registry.Registry
	key      string
	rev      int64
	token    string
	errorLog errorlog.Reporter
}

// newBarrier returns the barrier of a's fire, which has not been read yet.
func newBarrier(a *engine.Attempt, log *slog.Logger) *barrier {
	reg := a.Session.Registry()
	return &barrier{
		attempt: a, reg: reg, key: barriersKey(reg, a.Job) + formatBarrierName(a.Run.RequestRev, a.Run.Fire),
		token: a.Session.ID + "/" + rand.Text()[:8], errorLog: errorlog.Reporter{Log: log, Message: "cannot access the BeforeFire key in etcd"},
	}
}

// formatBarrierName takes a requestRev of zero for a scheduled fire.
func formatBarrierName(requestRev int64, fire record.Time) string {
	return fmt.Sprintf("%d/%015d", requestRev, fire)
}

func (b *barrier) set(kvs []*mvccpb.KeyValue) error {
	b.FireBarrier, b.rev = record.FireBarrier{}, 0
	for _, kv := range kvs {
		stored, err := etcdkv.Decode[record.FireBarrier](kv)
		if err != nil {
			return err
		}
		b.FireBarrier, b.rev = *stored, kv.ModRevision
	}
	return nil
}

// read refreshes the barrier from etcd.
func (b *barrier) read(ctx context.Context) error {
	source := b.key[:strings.LastIndexByte(b.key, '/')+1]
	resp, err := b.reg.KV.Txn(ctx, nil,
		[]clientv3.Op{clientv3.OpGet(b.key), clientv3.OpGet(source, clientv3.WithRange(b.key), clientv3.WithCountOnly())}, nil)
	if err != nil {
		return err
	}
	b.olderCount = resp.Responses[1].GetResponseRange().GetCount()
	return b.set(resp.Responses[0].GetResponseRange().GetKvs())
}

// awaitChange returns once the stored barrier differs from the last read.
func (b *barrier) awaitChange(ctx context.Context) error {
	watcher := etcdkv.ListWatcher{Client: b.reg.KV, Ranges: []etcdkv.Range{etcdkv.Key(b.key)}}
	watcher.Apply = func(u etcdkv.Update) bool {
		return len(u.Events) > 0 && etcdkv.LiveRev(u.Events[len(u.Events)-1]) == b.rev
	}
	return watcher.Run(ctx)
}

// isClaimed reports whether this caller has claimed the hook call.
func (b *barrier) isClaimed() bool { return b.Runner == b.token }

// swap stores next, unless the barrier has changed since it was read, and returns the job's number of barriers. It
// retries while the lease is valid, even if the attempt is cancelled: a claim with an unknown outcome could block the
// fire's other items indefinitely.
func (b *barrier) swap(next record.FireBarrier, opts ...clientv3.OpOption) (jobCount int64) {
	leaseCtx := b.attempt.LeaseContext()
	next.Format = b.Format
	reads := []clientv3.Op{clientv3.OpGet(b.key), clientv3.OpGet(barriersKey(b.reg, b.attempt.Job), clientv3.WithPrefix(), clientv3.WithCountOnly())}
	_ = backoff.Retry{Report: b.errorLog.Report}.Do(leaseCtx, func() error { // fails only when the lease ends
		resp, err := b.reg.KV.Txn(leaseCtx, []clientv3.Cmp{etcdkv.ModifiedAt(b.key, b.rev), b.attempt.Session.LiveGuard()},
			append([]clientv3.Op{clientv3.OpPut(b.key, record.Encode(&next), opts...)}, reads...), reads)
		if err == nil {
			responses := resp.Responses[len(resp.Responses)-len(reads):]
			jobCount = responses[1].GetResponseRange().GetCount()
			_ = b.set(responses[0].GetResponseRange().GetKvs()) // the next read reports a decode error
		}
		return err
	})
	return jobCount
}

// claimOrWait returns nil once the barrier has a result for the attempt, or this item has claimed the hook call.
func (b *barrier) claimOrWait(ctx context.Context, setWaitReason func(string)) error {
	for retryBackoff := (backoff.Backoff{}); ctx.Err() == nil; {
		err := b.read(ctx)
		if ctx.Err() == nil {
			b.errorLog.Report(err)
		}
		switch {
		case etcdkv.IsDecodeError(err):
			return err
		case err != nil:
			setWaitReason("etcd, to pass BeforeFire")
			retryBackoff.Wait(ctx)
		case b.HasResult(b.attempt.Run.Failures + 1):
			return nil
		case b.Runner != "":
			delayCtx, cancel := context.WithTimeout(ctx, slotReleaseDelay)
			if b.awaitChange(delayCtx) != nil {
				setWaitReason("BeforeFire")
				_ = b.awaitChange(ctx) // the next read reports a denied access
			}
			cancel()
		case b.olderCount >= maxBackfillLead && b.attempt.Run.Request != "":
			setWaitReason("the backfill's slowest item")
			b.sweep(ctx)
			retryBackoff.Wait(ctx)
		default:
			b.previous = b.FireBarrier
			b.jobCount = b.swap(record.FireBarrier{Runner: b.token}, b.attempt.Session.WithLease())
			if b.isClaimed() {
				return nil
			}
			if b.FireBarrier == b.previous { // the lease has expired, and the guard has not detected it yet
				retryBackoff.Wait(ctx)
			}
		}
	}
	return context.Cause(ctx)
}

// sweep deletes the job's obsolete barriers.
func (b *barrier) sweep(ctx context.Context) {
	a, backlog := b.attempt, 1
	if a.Active.Misfire == record.MisfireRunAll {
		backlog = cmp.Or(a.Active.MisfireBacklog, item.DefaultBacklog)
	}
	if err := sweepBarriers(ctx, b.reg, a.Job, a.Count, backlog); err != nil && ctx.Err() == nil {
		b.errorLog.Log.Warn("cannot delete BeforeFire's old keys; a later fire retries", "error", err)
	}
}

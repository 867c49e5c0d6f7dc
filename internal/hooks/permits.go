package hooks

import (
	"context"
	"fmt"

	"github.com/shardjob/shardjob/internal/engine"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
)

// Permits is what one attempt holds.
type Permits struct{ job, pool *etcdkv.Waiter }

// Release returns the permits, or leaves their queues.
func (p *Permits) Release() {
	for _, waiter := range []*etcdkv.Waiter{p.pool, p.job} {
		if waiter != nil {
			waiter.Release()
		}
	}
}

// AcquirePermits blocks a until it has a permit of its job's MaxConcurrent and one of pool, where those are set. The
// caller must release the result, also after an error.
//
// The job's permit comes first. So no attempt waits for one permit while it holds a pool's, which excludes a deadlock
// and leaves that permit to other jobs.
func AcquirePermits(ctx context.Context, in *engine.Instance, a *engine.Attempt, pool string) (*Permits, error) {
	permits := &Permits{}
	return permits, a.Wait(ctx, func(ctx context.Context, setWaitReason func(string)) error {
		if limit := a.Active.MaxConcurrent; limit > 0 {
			permits.job = AttachPools(in).enqueueForJob(a)
			onDelay := func() {
				setWaitReason(fmt.Sprintf("%s; the job is limited to %d at a time", record.WaitingForPermit, limit))
			}
			if err := waitForGrant(ctx, permits.job, onDelay); err != nil {
				return err
			}
		}
		if pool == "" {
			return nil
		}
		permits.pool = AttachPools(in).enqueueForPool(a, pool)
		return waitForGrant(ctx, permits.pool, func() { setWaitReason(record.WaitingForPermit + record.WaitingForPool + pool) })
	})
}

func waitForGrant(ctx context.Context, waiter *etcdkv.Waiter, onDelay func()) error {
	delay := slotReleaseDelay
	if waiter.MustWait {
		delay = 0
	}
	return waitWithCallback(ctx, waiter.Granted, delay, onDelay)
}

// getPriority returns the request's priority if it has one, and otherwise the job's. For an owned job the request's
// applies even if it is normal, since it is the owner's.
func getPriority(a *engine.Attempt) int {
	if a.Request != nil && (a.Request.Priority != 0 || a.Active.Owner() != "") {
		return a.Request.Priority
	}
	return a.Active.Priority
}

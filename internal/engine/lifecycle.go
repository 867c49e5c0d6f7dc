package engine

import (
	"context"
	"time"

	"github.com/shardjob/shardjob/internal/model/item"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/model/slots"
)

// shutdownGracePeriod is how long a stopping or fenced instance waits for cancelled handlers, and a stopping one for
// etcd. With the default drain timeout the total is within Kubernetes' 30 s.
const shutdownGracePeriod = 5 * time.Second

// lifecycleState applies to all of an instance's items.
type lifecycleState struct {
	draining bool
	disabled bool
	skewed   bool
	cancel   item.Cause
	// waitingForAtMostOnce exempts the running at-most-once jobs from a cancel that is item.Drain.
	waitingForAtMostOnce bool
}

func (state lifecycleState) isServing() bool { return state == lifecycleState{} }

// periodicCheckState is the state of the holder's periodic checks.
type periodicCheckState struct {
	checkedAt      time.Time
	drainStartedAt time.Time
	cancelledAt    time.Time // when handlers were cancelled
	lastBusyAt     time.Time // when a handler last ran during the drain
	isolatedTicket *slots.Ticket[*runState]
	isolatedSince  record.Time // when isolatedTicket got its slot
	abandoned      bool
	shutdown       bool
	skewed         bool
}

// updateLifecycleState reads the clock and updates h.lifecycle. It precedes every decision of the event loop.
func (h *holder) updateLifecycleState(ctx context.Context) {
	checks := &h.checks
	h.loopTime = h.nowMillis()
	if jump := h.clock.DetectJump(); jump != 0 {
		h.Log.Warn("the wall clock jumped", "by", jump.Round(time.Second))
		h.checkClock()
		h.liveRecord.signal.Send()
	}
	if time.Since(checks.checkedAt) >= tick {
		checks.checkedAt = time.Now()
		h.checkClock()
		h.retryRejectedClaims()
		h.checkIsolationTimeout()
		h.reads.rereadIfDue()
		_, watchErr := h.cache.LastContact()
		h.health.set("watch", watchErr)
	}

	next := h.lifecycle
	self := h.servers.Instance(h.ID)
	next.skewed, next.disabled = checks.skewed, self != nil && self.Disabled
	if ctx.Err() != nil && !next.draining {
		next.draining, checks.drainStartedAt, checks.lastBusyAt = true, time.Now(), time.Now()
		h.Log.Info("draining", "running", h.runningCount, "timeout", h.DrainTimeout)
		if names := h.listAwaitedJobs(); len(names) > 0 {
			h.Log.Info("waiting for at-most-once runs with no drain timeout, since they cannot be repeated", "jobs", names)
		}
		h.liveRecord.update(func(r *record.Instance) { r.Draining = true })
	}
	if next.cancel != item.Fence && !h.guard.Valid() {
		next.cancel = item.Fence
		h.metrics.RecordLeaseLoss()
		h.health.set("lease", context.Cause(h.guard.Context()))
	} else if next.cancel == item.NoCause && next.draining && h.isDrainTimeoutExpired() {
		next.cancel = item.Drain
		h.Host.expireDrain()
	}
	next.waitingForAtMostOnce = next.cancel == item.Drain && len(h.listAwaitedJobs()) > 0
	if next != h.lifecycle {
		if h.lifecycle.cancel == item.NoCause || h.lifecycle.waitingForAtMostOnce {
			checks.cancelledAt = time.Now()
		}
		h.lifecycle = next
		for name := range h.jobs {
			h.reconcileJob(name)
		}
	}
}

// isFinished reports whether the session has no work left and nothing to wait for.
func (h *holder) isFinished() bool {
	checks, lifecycle := &h.checks, h.lifecycle
	if !lifecycle.draining && lifecycle.cancel == item.NoCause {
		return false
	}
	isRetained := h.retainCount.Load() > 0 && !checks.abandoned
	if (h.runningCount > 0 || isRetained) && lifecycle.cancel != item.NoCause && !lifecycle.waitingForAtMostOnce && time.Since(checks.cancelledAt) > shutdownGracePeriod {
		checks.abandoned, isRetained = true, false
		for _, j := range h.jobs {
			for _, it := range j.items.All {
				if it.machine != nil && it.machine.Running() {
					h.removeItem(it)
				}
			}
		}
		checks.lastBusyAt = time.Now().Add(time.Second - shutdownGracePeriod)
	}
	if h.runningCount > 0 || isRetained {
		checks.lastBusyAt = time.Now()
	}
	return h.heldCount == 0 && !isRetained || lifecycle.draining && time.Since(checks.lastBusyAt) > shutdownGracePeriod
}

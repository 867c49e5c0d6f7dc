package engine

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
)

// checkMembership applies the cached live record of this instance.
func (h *holder) checkMembership() {
	self := h.servers.Instance(h.ID)
	if self == nil || self.Lease != h.session.Lease {
		h.guard.Invalidate(etcdkv.ErrFenced)
		return
	}
	if self.Shutdown && !h.checks.shutdown {
		h.checks.shutdown = true
		h.Log.Warn("an operator is shutting this instance down")
		h.backgroundTasks.Go(func() {
			if err := h.session.AcceptShutdown(h.guard.Context()); err != nil {
				h.Log.Warn("deleting the shutdown key failed; it will stop the next process with this id", "error", err)
			}
		})
		h.shutdown()
	}
	h.checkClock()
}

func (h *holder) checkClock() {
	isSkewed, err := h.clock.CheckSkew(h.ID, h.servers)
	h.health.set("clock", err)
	h.checks.skewed = isSkewed
	h.liveRecord.update(func(r *record.Instance) { r.Skewed, r.Jumped = isSkewed, h.clock.HasJumped() })
}

// retryRejectedClaims unblocks the jobs whose claims etcd rejected. A rejection that no watch event follows means
// that the watch is stale.
func (h *holder) retryRejectedClaims() {
	for j, r := range h.writes.rejections {
		if !r.blocked || time.Since(r.lastAt) < time.Second {
			continue
		}
		if time.Since(r.firstAt) > 2*time.Second {
			h.cache.Resync()
			r.firstAt = time.Now()
		}
		r.blocked = false
		h.reconcileJob(j.name)
	}
}

// CrashIsolationTimeout limits how long one crash-isolated run blocks the other crash-isolated runs on this
// instance.
const CrashIsolationTimeout = 30 * time.Second

func (h *holder) checkIsolationTimeout() {
	if checks, ticket := &h.checks, h.slots.GetIsolatedTicket(); ticket != checks.isolatedTicket {
		checks.isolatedTicket, checks.isolatedSince = ticket, h.loopTime
	} else if ticket != nil && h.loopTime.Sub(checks.isolatedSince).Abs() > CrashIsolationTimeout {
		h.slots.EndIsolation(ticket)
	}
}

// publishStuckItems reports the items that cannot start here because a cancelled handler has not returned.
func (h *holder) publishStuckItems() {
	var stuck map[string]record.Items
	for _, a := range slices.AppendSeq(slices.Collect(maps.Keys(h.orphanedAttempts)), maps.Keys(h.stuckAttempts)) {
		if stuck == nil {
			stuck = map[string]record.Items{}
		}
		stuck[a.Job] = append(stuck[a.Job], a.Item)
	}
	var errs []error
	for _, name := range slices.Sorted(maps.Keys(stuck)) {
		slices.Sort(stuck[name])
		stuck[name] = slices.Compact(stuck[name])
		errs = append(errs, fmt.Errorf("job %q: the handlers of items %v were cancelled and have not returned", name, stuck[name]))
	}
	h.health.set(componentStuckItems, errors.Join(errs...))
	h.liveRecord.update(func(r *record.Instance) { r.Stuck = stuck })
}

const componentStuckItems = "stuck items"

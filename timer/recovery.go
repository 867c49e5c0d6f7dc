package timer

import (
	"fmt"
	"sync"
	"time"

	"github.com/shardjob/shardjob/internal/engine"
	"github.com/shardjob/shardjob/internal/model/item"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/timerstore"
	"github.com/shardjob/shardjob/registry"
)

// ownerCheckInterval is how often the cache is checked for the leases of attempts that run elsewhere.
const ownerCheckInterval = 250 * time.Millisecond

// mayBeLive reports whether the lease of owner, which e's record names, can still be live.
func mayBeLive(servers *registry.Servers, owner timerstore.Owner, e *entry) bool {
	instance := servers.Instance(owner.Instance)
	// A restore into another etcd can lower the record's revision below the one in it.
	return instance != nil && instance.Lease == owner.Lease || servers.Rev < owner.ServersRev && owner.ServersRev <= e.rev
}

// prepareRecovery counts the crash, if any, that interrupted next, which another holder has claimed. If the run must
// wait for that holder or for queueRunner.isolation, it schedules e and returns false.
func (h *holder) prepareRecovery(e *entry, next *timerstore.Run, isIsolated bool) bool {
	hasCrashed := !next.Recovered // a holder that yields sets Recovered, and removes its name
	if owner := next.Owner; owner.Lease != 0 {
		servers := h.cache.Servers()
		if mayBeLive(servers, owner, e) {
			e.location, h.runningElsewhere[e] = inRunningElsewhere, struct{}{}
			return false
		}
		instance := servers.Instance(owner.Instance)
		hasCrashed = instance == nil || instance.Started != owner.Started
	}
	if next.Recovered = true; hasCrashed {
		next.Crashes++
	}
	// The attempts that were merely running beside a faulty one must not reach the limit with it.
	if !isIsolated && next.Crashes >= min(2, h.crashLimit-1) && next.Crashes < h.crashLimit {
		e.location, h.suspected = inSuspected, append(h.suspected, e)
		return false
	}
	return true
}

func (h *holder) beginRecovery(r *run) {
	if r.Crashes < h.crashLimit {
		r.phase, r.needsRecovery, h.ready = ready, true, append(h.ready, r)
		return
	}
	h.finishUnstartedRun(r, item.AttemptResult{
		Status: item.Errored, Permanent: true, Ended: record.At(h.host.Now()),
		Message: fmt.Sprintf("abandoned after %d holders crashed while running it", r.Crashes),
	})
}

// releaseRecoverySlot must precede any change of r's phase other than its start.
func (h *holder) releaseRecoverySlot(r *run) {
	if r.phase == recovering {
		<-h.slots
	}
}

// checkOwners schedules the entries whose owner's lease has ended.
func (h *holder) checkOwners(now time.Time) {
	if len(h.runningElsewhere) == 0 || now.Sub(h.ownersCheckedAt) < ownerCheckInterval {
		return
	}
	h.ownersCheckedAt = now
	servers := h.cache.Servers()
	for e := range h.runningElsewhere {
		if !mayBeLive(servers, e.snapshot.Run.Owner, e) {
			h.unschedule(e)
			h.pushCached(e)
		}
	}
}

// openIsolatedRun opens the run of one suspected entry. The caller has acquired queueRunner.isolation.
func (h *holder) openIsolatedRun() {
	release, e := sync.OnceFunc(func() { <-h.isolation }), h.suspected[0]
	if h.suspected[0], h.suspected = nil, h.suspected[1:]; e.location == inSuspected {
		e.location = unscheduled
		if h.openRun(e, true, record.At(h.host.Now())); e.run != nil {
			e.run.releaseIsolation = release
			return
		}
	}
	release()
}

func (r *run) startIsolationTimeout() {
	if release := r.releaseIsolation; release != nil {
		timeout := time.AfterFunc(engine.CrashIsolationTimeout, release)
		r.releaseIsolation = func() { timeout.Stop(); release() }
	}
}

func (r *run) endIsolation() {
	if r.releaseIsolation != nil {
		r.releaseIsolation()
	}
}

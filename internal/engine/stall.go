package engine

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/starvation"
	"github.com/shardjob/shardjob/registry"
)

const (
	// The stall timeout is stallTimeoutTTLs lease TTLs, and at least minStallTimeout.
	stallTimeoutTTLs = 3
	minStallTimeout  = 10 * time.Second
	// maxRejoinDelay caps the delay of an instance that stalls in consecutive sessions.
	maxRejoinDelay = 5 * time.Minute

	stallCheckInterval = time.Second
)

// The components whose errors prevent an instance from running its items.
const (
	componentWrites    = "storing runs"
	componentReads     = "reading items"
	componentHeartbeat = "sending heartbeats"
)

func getStallTimeout(ttl time.Duration) time.Duration {
	return max(stallTimeoutTTLs*ttl, minStallTimeout)
}

// stallDetector finds a session that renews its lease but makes no progress. It counts its own checks instead of
// reading a clock, so time in which the process gets no CPU does not count.
type stallDetector struct {
	*holder
	lastLoopCount int64
	blockedFor    time.Duration // since the event loop last completed an iteration
	failingFor    time.Duration // since etcd began to fail calls for a reason that may be this instance's alone
	failingSince  time.Time
}

// detectStall invalidates the lease guard if the session stalls, so that the lease expires and other instances
// acquire the items. It returns true then, or false when ctx or the event loop ends.
func (h *holder) detectStall(ctx context.Context) bool {
	detector, timeout := stallDetector{holder: h}, getStallTimeout(h.session.TTL)
	for {
		select {
		case <-ctx.Done():
			return false
		case <-h.loopDone:
			return false
		case <-time.After(h.Registry.KV.ScaleInterval(stallCheckInterval)):
		}
		if cause := errors.Join(detector.checkEventLoop(timeout), detector.checkEtcdCalls(timeout)); cause != nil {
			err := fmt.Errorf("the instance made no progress for %v and releases its items: %w", timeout, cause)
			h.guard.Invalidate(err)
			h.health.set("lease", err)
			return true
		}
	}
}

func (d *stallDetector) checkEventLoop(timeout time.Duration) error {
	if loopCount := d.loopCount.Load(); loopCount != d.lastLoopCount {
		d.lastLoopCount, d.blockedFor = loopCount, 0
	} else if d.blockedFor += stallCheckInterval; d.blockedFor >= timeout {
		return errors.New("its event loop is blocked")
	}
	return nil
}

// checkEtcdCalls returns an error only if another instance is likely to reach etcd. Otherwise releasing the items
// would cancel runs and could repeat finished ones, for no gain.
func (d *stallDetector) checkEtcdCalls(timeout time.Duration) error {
	err := d.health.getErrors(componentWrites, componentReads, componentHeartbeat)
	_, cacheErr := d.cache.LastContact()
	isReadDenied := etcdkv.IsAccessDenied(cacheErr)
	// An etcd that is full, overloaded or without a quorum fails for all instances.
	isClusterWide := errors.Is(err, etcdkv.ErrNoSpace) || cacheErr != nil && !isReadDenied && !d.isOnlyOwnHeartbeatMissing()
	if err == nil || isClusterWide || errors.Is(err, starvation.ErrStarved) {
		d.failingFor = 0
		return nil
	}
	if d.failingFor == 0 {
		d.failingSince = time.Now()
	}
	// Without read access the cache shows no peer, whether or not there is one.
	if d.failingFor += stallCheckInterval; d.failingFor >= timeout && (isReadDenied || d.hasWorkingPeer()) {
		return err
	}
	return nil
}

// isOnlyOwnHeartbeatMissing reports whether the watch still delivers other instances' heartbeats but none of this
// instance's. etcd is then healthy, although this instance's reads fail.
func (d *stallDetector) isOnlyOwnHeartbeatMissing() bool {
	servers := d.cache.Servers()
	cutoff := time.Now().Add(-2 * servers.GetHeartbeatInterval())
	isRecent := func(instance *registry.Instance) bool {
		return !instance.FromSnapshot && instance.ObservedAt.After(cutoff)
	}
	self := servers.Instance(d.ID)
	return self != nil && !isRecent(self) && slices.ContainsFunc(servers.Instances, isRecent)
}

// hasWorkingPeer reports whether another instance has one of this instance's jobs, and has written to etcd since
// failingSince.
func (d *stallDetector) hasWorkingPeer() bool {
	jobs := d.Jobs.list()
	return slices.ContainsFunc(d.cache.Servers().Instances, func(peer *registry.Instance) bool {
		return peer.ID != d.ID && peer.InService() && !peer.FromSnapshot && peer.ObservedAt.After(d.failingSince) &&
			slices.ContainsFunc(jobs, func(job *Job) bool { digest, _ := peer.LookupJob(job.Name); return digest != "" })
	})
}

// getRejoinDelay returns the delay before the next session. It grows from the second consecutive stall, so that an
// instance with a permanent fault rarely acquires items.
func (in *Instance) getRejoinDelay() time.Duration {
	if in.stallCount < 2 {
		return 0
	}
	const maxDoublings = 5
	return min(getStallTimeout(in.LeaseTTL)<<min(in.stallCount-2, maxDoublings), maxRejoinDelay)
}

package retention

import (
	"slices"
	"time"

	"github.com/shardjob/shardjob/internal/etcdkv"
)

// The cooldown after an ineffective compaction doubles from minCooldown to maxCooldown.
const minCooldown, maxCooldown = 2 * time.Second, time.Hour

// compactionPolicy decides from a series of storage statuses when and how far to compact. It does no I/O.
type compactionPolicy struct {
	last         etcdkv.StorageStatus
	observedAt   time.Time
	growthRate   float64        // bytes per second; rises immediately and decays slowly
	bytesWritten int64          // the sum of all growth
	marks        []revisionMark // oldest first

	compactedRev     int64 // history before this revision is known to be compacted
	compacted        bool  // since the last status
	cooldown         time.Duration
	cooldownUntil    time.Time
	cooldownMaxBytes int64 // usage above this ends the cooldown
}

// revisionMark is a revision and the value of bytesWritten at that revision.
type revisionMark struct{ rev, bytesWritten int64 }

// observe records a status. It reports whether the preceding compaction was ineffective.
func (p *compactionPolicy) observe(status etcdkv.StorageStatus, now time.Time) (ineffective bool) {
	if !p.observedAt.IsZero() {
		grown := max(0, status.InUse-p.last.InUse)
		p.bytesWritten += grown
		p.growthRate = max(float64(grown)/max(now.Sub(p.observedAt), minPollInterval).Seconds(), p.growthRate*0.8)
	}
	if len(p.marks) == 0 || p.bytesWritten-p.marks[len(p.marks)-1].bytesWritten >= status.Quota/256 {
		p.marks = append(p.marks, revisionMark{status.Rev, p.bytesWritten})
	}
	for len(p.marks) > 1 && p.bytesWritten-p.marks[1].bytesWritten >= status.Quota/budgetDivisor {
		p.marks = slices.Delete(p.marks, 0, 1)
	}
	switch {
	case status.InUse <= status.Quota/2:
		p.cooldown, p.cooldownUntil = 0, time.Time{}
	case p.compacted && p.last.InUse-status.InUse < status.Quota/32:
		p.cooldown = min(max(2*p.cooldown, minCooldown), maxCooldown)
		p.cooldownUntil, p.cooldownMaxBytes = now.Add(p.cooldown), status.InUse+(status.Quota-status.InUse)/8
		ineffective = true
	}
	p.last, p.observedAt, p.compacted = status, now, false
	return ineffective
}

func (p *compactionPolicy) isCompactionDue() bool {
	inCooldown := p.observedAt.Before(p.cooldownUntil) && p.last.InUse <= p.cooldownMaxBytes
	return p.last.InUse > p.last.Quota/2 && !inCooldown
}

// getTargetRevision returns the revision to compact to, or zero if there is none. It covers the older half of the
// revisions, or more if the newer half is known to exceed an eighth of the quota.
func (p *compactionPolicy) getTargetRevision() int64 {
	target := p.compactedRev + (p.last.Rev-p.compactedRev)/2
	if oldest := p.marks[0]; p.bytesWritten-oldest.bytesWritten >= p.last.Quota/budgetDivisor {
		target = max(target, oldest.rev)
	}
	if target <= p.compactedRev {
		return 0
	}
	return target
}

// getPollInterval returns the time in which etcd grows by 1/32 of its quota.
func (p *compactionPolicy) getPollInterval() time.Duration {
	seconds := min(float64(p.last.Quota/32)/max(p.growthRate, 1), maxPollInterval.Seconds())
	return max(time.Duration(seconds*float64(time.Second)), minPollInterval)
}

package retention

import (
	"context"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/shardjob/shardjob/internal/errorlog"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
)

// lossWarningInterval is how often a continuing loss is logged again.
const lossWarningInterval = 10 * time.Minute

// isExpired reports whether a follower has been inactive too long to retain pages. One with an unreadable position
// is at the start, and is not expired.
func isExpired(follower followerPosition, now record.Time) bool {
	return follower.Unreadable == nil && follower.IsExpired(now)
}

// getFirstUnreadRevision returns the first revision that an unexpired follower has not read.
func getFirstUnreadRevision(followers []followerPosition, now record.Time) int64 {
	first := int64(maxRevision)
	for _, follower := range followers {
		if !isExpired(follower, now) {
			first = min(first, follower.Rev+1)
		}
	}
	return first
}

// lossTracker records the unread results that were trimmed.
type lossTracker struct {
	watermarks map[string]record.Trimmed // by job
	unstored   bool                      // etcd may lack some of the watermarks
	warnings   errorlog.Limiter          // by follower
}

// recordLosses logs and stores which pages are deleted before a follower has read them, so that it can report the
// gap. A failed write is retried in the next pass.
func (t *trimmer) recordLosses(ctx context.Context, inventory *keyInventory) error {
	l := &t.losses
	watermarks := map[string]record.Trimmed{}
	var writes []*etcdkv.Write
	for _, job := range inventory.Jobs {
		old := l.watermarks[job.Name]
		watermark := old
		for _, page := range job.Ledger.Keys {
			if page.Delete {
				watermark.Rev, watermark.Through = max(watermark.Rev, page.Rev), max(watermark.Through, page.At)
			}
		}
		isChanged := false
		for _, follower := range slices.Concat(inventory.Followers, job.Followers) {
			if follower.Rev >= watermark.Rev {
				continue
			}
			if watermarks[job.Name] = watermark; watermark != old || l.unstored {
				isChanged = true
				t.warnOfLoss(follower, job.Name)
			}
		}
		if isChanged {
			write := &etcdkv.Write{}
			write.Put(t.Term.Registry().TrimmedKey(job.Name), record.Encode(&watermark))
			writes = append(writes, write)
		}
	}
	_, _, err := t.Term.Apply(ctx, writes...)
	if l.watermarks, l.unstored = watermarks, err != nil; err != nil {
		return fmt.Errorf("storing the trim watermarks: %w", err)
	}
	return nil
}

func (t *trimmer) warnOfLoss(follower followerPosition, job string) {
	if !t.losses.warnings.Allow(follower.Name, lossWarningInterval, math.MaxInt) {
		return
	}
	reason := "the ledger is over its budget, an eighth of etcd's quota"
	if isExpired(follower, t.Now()) {
		reason = "the follower has been inactive for over 7 days"
	}
	t.Log.Warn("trimming results that a follower has not read", "follower", follower.Name, "job", job, "reason", reason)
}

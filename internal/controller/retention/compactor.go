package retention

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/shardjob/shardjob/election"
	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/wake"
)

const (
	// The range of the interval between polls of etcd's size.
	minPollInterval, maxPollInterval = 100 * time.Millisecond, 2 * time.Second
	// deniedRetryInterval is the delay before a call that etcd denied is retried.
	deniedRetryInterval = time.Minute
)

// storageGauge passes etcd's storage status from the compactor to the trimmer.
type storageGauge struct {
	// grown is signalled after the first poll, and whenever etcd has grown by one budget.
	grown         wake.Signal
	quota, rev    atomic.Int64 // zero while unknown
	fallbackQuota int64        // applies while quota is unknown
}

func (g *storageGauge) getBudget() int64 {
	return cmp.Or(g.quota.Load(), g.fallbackQuota) / budgetDivisor
}

// isUnchangedSince reports whether etcd is known to have had no write after rev.
func (g *storageGauge) isUnchangedSince(rev int64) bool { return rev != 0 && g.rev.Load() == rev }

// compactor is the state of runCompactor for one term.
type compactor struct {
	election.Env
	compactionPolicy
	gauge            *storageGauge
	signalledAtBytes int64     // bytesWritten when the trimmer was last signalled
	deniedAt         time.Time // when etcd last denied a compaction
}

// runCompactor polls etcd's size and compacts as a last resort. etcd does not compact by default, and rejects every
// put once it is full.
func runCompactor(ctx context.Context, env election.Env, gauge *storageGauge) {
	report := env.NewReporter("etcd's space")
	c := &compactor{Env: env, gauge: gauge}
	status, err := env.Term.Registry().KV.GetStorageStatus(ctx)
	gauge.quota.Store(status.Quota)
	gauge.grown.Send()
	if !isCompactionDisabled(env) && (errors.Is(err, etcdkv.ErrDenied) || errors.Is(env.Term.CheckCompactPermission(ctx), etcdkv.ErrDenied)) {
		env.Log.Warn("this etcd user may not compact, so etcd will fill up unless it compacts by itself; " +
			"start etcd with --auto-compaction-retention, then set NoCompaction")
	}
	for ; ctx.Err() == nil; status, err = env.Term.Registry().KV.GetStorageStatus(ctx) {
		delay := maxPollInterval
		switch {
		case err == nil:
			err, delay = c.handleStorageStatus(ctx, status), c.getPollInterval()
		case errors.Is(err, etcdkv.ErrDenied):
			err, delay = nil, deniedRetryInterval
			fallthrough
		default:
			gauge.rev.Store(0)
		}
		if ctx.Err() == nil {
			report(err)
		}
		backoff.Sleep(ctx, env.Term.Registry().KV.ScaleInterval(delay))
	}
}

// handleStorageStatus compacts if that is due, and returns the errors to report to Health.
func (c *compactor) handleStorageStatus(ctx context.Context, status etcdkv.StorageStatus) (err error) {
	if c.observe(status, time.Now()) && c.cooldown >= 4*minCooldown {
		c.Log.Warn("compacting frees little, since etcd is half full of live keys; delete some or raise its quota",
			"bytes_in_use", status.InUse, "quota_bytes", status.Quota, "next_try_in", c.cooldown)
	}
	c.gauge.quota.Store(status.Quota)
	c.gauge.rev.Store(status.Rev)
	if c.bytesWritten-c.signalledAtBytes >= c.gauge.getBudget() {
		c.signalledAtBytes = c.bytesWritten
		c.gauge.grown.Send()
	}
	if c.isCompactionDue() && !isCompactionDisabled(c.Env) {
		err = c.compact(ctx)
	}
	return errors.Join(status.FullError(), err)
}

func (c *compactor) compact(ctx context.Context) error {
	// etcd does not report its compacted revision. Each ErrCompacted halves the range that can contain it.
	for target := c.getTargetRevision(); target != 0 && time.Since(c.deniedAt) > deniedRetryInterval; target = c.getTargetRevision() {
		switch err := c.Term.Compact(ctx, target); {
		case errors.Is(err, etcdkv.ErrCompacted):
			c.compactedRev = target
		case errors.Is(err, etcdkv.ErrDenied):
			c.deniedAt = time.Now()
		case err != nil:
			return fmt.Errorf("compacting: %w", err)
		default:
			c.compactedRev, c.compacted = target, true
			c.Log.Warn("etcd was half full, so the older part of its history was compacted; set --auto-compaction-retention on etcd",
				"revision", target, "revisions_kept", c.last.Rev-target, "bytes_in_use", c.last.InUse, "quota_bytes", c.last.Quota)
			return nil
		}
	}
	if time.Since(c.deniedAt) <= deniedRetryInterval {
		return fmt.Errorf("etcd is over half full and cannot be compacted from here; compact it, and set --auto-compaction-retention: %w", etcdkv.ErrDenied)
	}
	c.compacted = true // nothing could be freed, which starts a cooldown
	return nil
}

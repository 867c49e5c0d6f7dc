package runlog

import (
	"cmp"
	"context"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/errorlog"
	"github.com/shardjob/shardjob/runlog/logstore"
)

const (
	maxSweepInterval = time.Hour
	sweepTimeout     = 10 * time.Minute
)

// runSweeper applies the retention limits to the shared store until ctx is done. Its first sweep also resumes the
// uploads of inherited, which are the logs that an earlier process has left.
func (u *uploader) runSweeper(ctx context.Context, inherited []*entry) {
	reporter := errorlog.Reporter{Log: u.store.config.Logger, Message: "cannot apply the log retention to the shared store"}
	retry := backoff.Retry{Report: func(err error) {
		if ctx.Err() == nil {
			reporter.Report(err)
		}
	}}
	for ctx.Err() == nil {
		_ = retry.Do(ctx, func() error { // it fails only if ctx is done
			ctx, cancel := context.WithTimeout(ctx, sweepTimeout)
			defer cancel()
			stored, err := u.store.config.Shared.List(ctx)
			if err != nil {
				return err
			}
			u.resumeUploads(inherited, stored)
			inherited = nil
			return u.deleteExpiredLogs(ctx, stored)
		})
		select {
		case <-ctx.Done():
		case <-u.sweepRequest:
		case <-time.After(min(maxSweepInterval, u.store.config.MaxAge)):
		}
	}
}

// resumeUploads enqueues each inherited log that has no complete copy in stored, unless it would expire at once.
func (u *uploader) resumeUploads(inherited []*entry, stored []logstore.Log) {
	if len(inherited) == 0 {
		return
	}
	type copyKey struct {
		runKey, id string
		isPartial  bool
	}
	isStored := map[copyKey]bool{}
	for _, log := range stored {
		isStored[copyKey{log.RunKey, log.ID, log.Partial}] = true
	}
	logs, missing := slices.Clone(stored), map[copyKey]*entry{}
	for _, e := range inherited { // it has ended, so the fields that describe reads are immutable
		if log := e.describe(); !isStored[copyKey{log.RunKey, log.ID, false}] {
			logs, missing[copyKey{log.RunKey, log.ID, false}] = append(logs, log), e
		}
	}
	retained, _ := u.store.config.partitionByRetention(logs)
	u.store.mu.Lock()
	defer u.store.mu.Unlock()
	for _, log := range retained {
		if e := missing[copyKey{log.RunKey, log.ID, log.Partial}]; e != nil && e.element != nil {
			e.upload.hasPartial = isStored[copyKey{log.RunKey, log.ID, true}]
			u.enqueue(e, false)
		}
	}
}

func (u *uploader) deleteExpiredLogs(ctx context.Context, stored []logstore.Log) error {
	_, expired := u.store.config.partitionByRetention(stored)
	deletes, ctx := errgroup.WithContext(ctx)
	deletes.SetLimit(uploadWorkerCount)
	for _, log := range expired {
		if ctx.Err() == nil {
			deletes.Go(func() error { return u.store.config.Shared.Delete(ctx, log) })
		}
	}
	return deletes.Wait()
}

// partitionByRetention reorders logs and splits them by the limits of c. The results have the newest first. The order
// is by the last write, because a long attempt's log is among the first to start.
func (c Config) partitionByRetention(logs []logstore.Log) (retained, expired []logstore.Log) {
	slices.SortFunc(logs, func(a, b logstore.Log) int {
		return cmp.Or(a.Modified.Compare(b.Modified), a.Started.Compare(b.Started))
	})
	var totalBytes int64
	for _, log := range slices.Backward(logs) {
		isTooOld := time.Since(log.Modified) >= c.MaxAge
		if !isTooOld {
			totalBytes += log.Size
		}
		if isTooOld || totalBytes > c.MaxTotal || len(retained) >= c.MaxFiles {
			expired = append(expired, log)
		} else {
			retained = append(retained, log)
		}
	}
	return retained, expired
}

package hooks

import (
	"context"
	"time"

	"github.com/shardjob/shardjob/internal/engine"
	"github.com/shardjob/shardjob/internal/follow"
	"github.com/shardjob/shardjob/internal/model/jobconfig"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
)

const (
	// maxFailingItems bounds the follower's position. Further items are counted once others have recovered.
	maxFailingItems = 10_000
	// maxFailureAge keeps a follower that resumes from an old position from pausing a job that has recovered since.
	maxFailureAge = time.Hour
)

// NewPauseAfterFailures returns the follower that pauses a job after consecutive failed fires. Its counts are stored
// in its position, so a successor that repeats fires counts none twice.
func NewPauseAfterFailures(in *engine.Instance, job string) *Follower {
	return newFollower(in, job, "pause-after-failures", "PauseAfterFailures", func(ctx context.Context, session *follow.Session, ended *follow.Fire) error {
		return countFire(ctx, in, session, ended)
	})
}

// countFire changes the session's counts only if it returns nil.
func countFire(ctx context.Context, in *engine.Instance, session *follow.Session, ended *follow.Fire) error {
	if ended.Kind == record.KindBackfill || ended.Kind == record.KindRerun { // old fires say nothing about the next one
		return nil
	}
	counts, summary := session.GetFailureCounts(), ended.Summary()
	if !ended.HasFailed() {
		if ended.HasRecovered() && ended.SingleItem {
			delete(counts.Items, ended.Item)
		} else if ended.HasRecovered() {
			*counts = record.FailureCounts{}
		}
		return nil
	}
	job, _ := in.Host.Env().Cache.Job(ended.Job)
	if job.Active == nil || isExemptFromCount(job, summary.Ended) {
		return nil
	}
	if counts.Last <= getResumeTime(job.Active) {
		*counts = record.FailureCounts{}
	}
	failures := counts.Fires + 1
	if ended.SingleItem {
		if counts.Epoch != ended.Epoch || counts.Items == nil {
			counts.Epoch, counts.Items = ended.Epoch, map[int]int{}
		}
		if failures = counts.Items[ended.Item] + 1; job.Active.Modes().Continuous {
			failures = min(failures, ended.Results[ended.Item].Attempts) // a stable run resets Attempts, and has no success
		}
	}
	if limit := job.Active.Modes().PauseAfterFailures; limit > 0 && failures >= limit && time.Since(summary.Ended.Time()) < maxFailureAge {
		reason := &record.PauseReason{
			Time: in.Host.Env().Now(), Failures: failures, Fire: ended.Key.Fire, Request: ended.Request, State: summary.State, Message: summary.Message,
		}
		if err := pauseJob(ctx, in, session, ended, reason); err != nil {
			return err
		}
		*counts = record.FailureCounts{}
		return nil
	}
	if counts.Last = max(counts.Last, summary.Ended); !ended.SingleItem {
		counts.Fires = failures
	} else if counts.Items[ended.Item] > 0 || len(counts.Items) < maxFailingItems {
		counts.Items[ended.Item] = failures
	}
	return nil
}

// isExemptFromCount reports whether job is paused, or was resumed after a fire failed at endTime.
func isExemptFromCount(job *registry.Job, endTime record.Time) bool {
	isPauseRequested, _ := jobconfig.ParseBool(job.Keys.Get(record.KeyPaused)) // Active reflects an invalid value
	return isPauseRequested || job.Active.Paused || job.Deleted() || endTime <= getResumeTime(job.Active)
}

// getResumeTime returns when the job's last pause ended, or zero.
func getResumeTime(active *record.Active) (resumeTime record.Time) {
	periods := active.Periods()
	for i := 1; i < len(periods); i++ {
		if periods[i-1].Paused {
			resumeTime = periods[i].After
		}
	}
	return resumeTime
}

// pauseJob pauses the job of ended, unless it has been paused since that fire ended. It reads from etcd, since the
// cache may lag.
func pauseJob(ctx context.Context, in *engine.Instance, session *follow.Session, ended *follow.Fire, reason *record.PauseReason) error {
	for {
		snapshot, err := in.Registry.Snapshot(ctx, ended.Job)
		if err != nil {
			return err
		}
		job, _ := snapshot.Job(ended.Job)
		if job.Active == nil || isExemptFromCount(job, ended.Summary().Ended) {
			return nil
		}
		// A pause that was resumed before an instance merged it has left no period.
		if _, pauseRev, err := in.Registry.ReadPauseReason(ctx, ended.Job); err != nil || ended.Rev != 0 && ended.Rev < pauseRev {
			return err
		}
		isPaused, err := in.Registry.PauseWithReason(ctx, session.Ticket.Guard(), job, reason)
		if isPaused {
			in.Log.Error("pausing the job until an operator resumes it", "job", ended.Job, "reason", reason.String())
		}
		if isPaused || err != nil {
			return err
		}
	}
}

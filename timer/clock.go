package timer

import (
	"maps"
	"slices"
	"time"

	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/timerstore"
)

// correctionDelay gives the engine time to end the item first, if it is this instance's clock that is wrong.
const correctionDelay = 5 * time.Second

// checkTimes adds a timer to the next correction if a clock that was ahead has written it.
func (h *holder) checkTimes(snapshot *timerstore.Snapshot, partition int) {
	if !h.isStopping && snapshot.HasFutureTimes(&h.watermarks[partition], record.At(h.host.Now())) {
		h.misdated[snapshot.ID] = struct{}{}
	}
}

// startCorrection corrects the timers in h.misdated. After a backward jump of the clock it lists all timers again,
// since the holder keeps only their due times.
func (h *holder) startCorrection() {
	if h.clock.DetectJump() < 0 {
		h.restartWatch.Send()
	}
	if len(h.misdated) == 0 {
		return
	}
	ids := slices.Collect(maps.Keys(h.misdated))
	h.misdated = map[string]struct{}{}
	h.goroutines.Go(func() {
		for backoff.Sleep(h.servingCtx, correctionDelay) {
			job, _ := h.cache.Job(h.store.Queue)
			now := record.At(h.host.Now())
			if job.Active == nil || now < job.Active.Counts[0].After { // a clock that precedes the job is the wrong one
				continue
			}
			if h.store.CorrectTimes(h.servingCtx, ids, now) == nil {
				h.log.Warn("corrected timers that were written by a clock that was ahead", "count", len(ids))
				return
			}
		}
	})
}

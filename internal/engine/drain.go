package engine

import (
	"slices"
	"time"

	"github.com/shardjob/shardjob/internal/model/item"
)

// isDrainTimeoutExpired reports whether a drain must cancel the runs that can be repeated.
func (h *holder) isDrainTimeoutExpired() bool {
	return h.hurried.Load() || time.Since(h.checks.drainStartedAt) >= h.DrainTimeout
}

// listAwaitedJobs returns the jobs whose at-most-once runs a drain leaves uncancelled now, sorted by name.
func (h *holder) listAwaitedJobs() (names []string) {
	if !h.WaitForAtMostOnce || h.hurried.Load() {
		return nil
	}
	for name, j := range h.jobs {
		if j.hasAtMostOnceRun() {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}

// getCancelCause returns why the instance cancels the handlers of j, or item.NoCause.
func (h *holder) getCancelCause(j *job) item.Cause {
	if h.lifecycle.waitingForAtMostOnce && j.env.Active.AtMostOnce {
		return item.NoCause
	}
	return h.lifecycle.cancel
}

func (j *job) hasAtMostOnceRun() bool {
	if j.heldCount > 0 && j.env.Active.AtMostOnce {
		for _, it := range j.items.All {
			if it.machine != nil && it.machine.Running() {
				return true
			}
		}
	}
	return false
}

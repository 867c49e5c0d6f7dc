package timer

import (
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/timerstore"
)

// beginHandover closes the runs that have not started, and writes the holder's name to the records of the running ones.
func (h *holder) beginHandover() {
	h.isStopping = true
	h.stopServing()
	for r := range h.runs {
		if r.phase.isUnstarted() {
			h.reconcile(r.entry)
		} else if r.phase == running {
			h.markDirty(r)
		}
	}
	h.unclaimed, h.ready = nil, nil
}

// mayRelease reports whether the holder is stopping, and no open run depends on its watermarks or on its item.
func (h *holder) mayRelease() bool {
	if !h.isStopping || h.hasReleasedPartitions {
		return false
	}
	for r := range h.runs {
		if s := r.entry.snapshot; s == nil || s.Run == nil || s.Run.Owner != h.owner {
			return false
		}
	}
	return true
}

// planRelease withdraws the claims of the runs that did not start, so that the next holder does not report them as
// recovered.
func (h *holder) planRelease() (writes []*etcdkv.Write) {
	var throughs [timerstore.PartitionCount]record.Time
	for _, e := range h.entries {
		switch s := e.snapshot; {
		case s == nil || s.Run == nil || !s.Run.Claimed:
			if e.isRecovered {
				throughs[e.partition] = max(throughs[e.partition], e.due)
			}
		case !e.isRecovered && s.Run.Owner.Lease == 0:
			watermarks := &h.watermarks[e.partition]
			if next := s.WithdrawClaim(watermarks); next != nil {
				writes = append(writes, h.store.Keys.BuildWrite(s, watermarks, next))
			}
		}
	}
	for partition := h.firstPartition; partition < h.endPartition; partition++ {
		if current := h.watermarks[partition].Claimed; throughs[partition] < current.Through {
			writes = append(writes, h.store.Keys.BuildClaim(partition, current, throughs[partition], h.owner.Lease))
		}
	}
	return writes
}

// releasePartitions lets the next holder start, and drops every entry that has no open run.
func (h *holder) releasePartitions() {
	h.hasReleasedPartitions, h.entries = true, map[string]*entry{}
	for r := range h.runs {
		h.entries[r.entry.id] = r.entry
	}
	h.cached, h.uncached, h.suspected, h.runningElsewhere = nil, nil, nil, nil
	clear(h.failureTimes)
	h.releaseItem()
}

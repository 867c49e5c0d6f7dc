package failover

import (
	"github.com/shardjob/shardjob/internal/model/item"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
	"github.com/shardjob/shardjob/registry/itemstore"
)

// PendingAcquisition is an item that is assigned to the instance and not held by it. It records the current holder,
// so that the item is read again only when that may have changed. The zero value is unread.
type PendingAcquisition struct {
	readRev int64
	holder  string
	lease   int64
}

// NeedsRead reports whether the item is unread, or its holder has since released an item or lost its lease.
func (v *PendingAcquisition) NeedsRead(servers *registry.Servers) bool {
	if v.readRev == 0 {
		return true
	}
	holder := servers.Instance(v.holder)
	if holder == nil || holder.Lease != v.lease {
		return servers.Rev > v.readRev
	}
	return holder.ReleasedRev > v.readRev
}

// PrepareTakeover records the item as read at rev. If it has no live holder, PrepareTakeover returns its state under
// session, to be written if its record is unchanged. An expired lease never returns, so no holder can write between
// the read and that write.
func (v *PendingAcquisition) PrepareTakeover(stored *itemstore.Item, rev int64, count record.ShardEpoch, session *registry.Session) (item.Stored, bool) {
	*v = PendingAcquisition{readRev: rev, holder: stored.Holder, lease: stored.Lease}
	if stored.Unreadable != nil || stored.Alive && stored.Lease != session.Lease {
		return item.Stored{}, false
	}
	last := stored.Item
	if stored.Rev == 0 {
		last = item.NewRecord(count)
	}
	next := item.Acquire(last, session.ID, session.Lease)
	restoration := &session.Restoration
	if last.Token > rev || restoration.TokenOffset != 0 { // a restore has lowered the revision, and tokens must increase
		next.Token = max(last.Token, rev+restoration.TokenOffset) + 1
	}
	for i := range next.Open {
		if run := &next.Open[i]; stored.Rev <= restoration.Rev && restoration.MayRepeat(run, nil) {
			run.Recovered, run.CutOff = true, true
		}
	}
	return item.Stored{Item: next, Parts: stored.Parts, Checkpoint: stored.Checkpoint, HolderCrashed: last.Holder != ""}, true
}

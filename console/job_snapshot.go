package console

import (
	"slices"
	"sync"
	"time"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/model/fires"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/status"
	"github.com/shardjob/shardjob/registry/ledger"
)

// jobSnapshot is a job's cached state. Its methods read nothing from etcd. It is immutable and safe for concurrent
// use.
type jobSnapshot struct {
	admin.Status
	// Due is when the oldest scheduled fire that some item has not started should start.
	Due time.Time
	// LastSuccess is the fire time up to which every enabled item has had a success.
	LastSuccess time.Time
	// Last and FailedItems are from status.Snapshot.CachedOutcome.
	Last        *admin.Fire
	FailedItems record.Items
	// IsFailing is set if Last is a failure from which the job has not recovered.
	IsFailing bool
	// Expires is when the snapshot may become stale without any write.
	Expires time.Time

	cached    *status.Snapshot
	history   *status.History
	execution *ledger.Execution
	idleDue   time.Time // Due, of the items that have no run open on a live holder
	// Recent returns the fires that are cached in full, open ones too, the newest first.
	Recent func() []recentFire
	// getStripFires returns a prefix of Recent that has at least firesPerStrip fires, or all of them.
	getStripFires func() []recentFire
}

// recentFire is a fire with its items' results.
type recentFire struct {
	admin.Fire
	// FailedOver counts the items whose run lost a holder.
	FailedOver int `json:"failed_over,omitzero"`
	// Results has, by item, the newest result or the open run.
	Results map[int]record.Result `json:"-"`

	firstStarted time.Time // without its reruns
}

func (v *view) newJobSnapshot(cached *status.Snapshot, execution *ledger.Execution) *jobSnapshot {
	job, now := cached.Job, cached.Time
	j := &jobSnapshot{cached: cached, history: status.NewCachedHistory(cached), execution: execution, Expires: now.Add(time.Minute)}
	j.Recent = sync.OnceValue(func() []recentFire { return j.summarizeFires(j.history.CachedFires()) })
	j.getStripFires = sync.OnceValue(j.listStripFires)
	j.Status, _ = j.client().Status(v.ctx, job.Name) // a snapshot's reader cannot fail
	if job.Active == nil {
		return j
	}
	j.Due, j.idleDue = cached.DueTimes()
	last, failedItems := cached.CachedOutcome()
	j.LastSuccess, j.Last, j.FailedItems, j.IsFailing = j.getLastSuccess(), (*admin.Fire)(last), failedItems, len(failedItems) > 0
	for _, t := range []time.Time{j.Next, j.Due, j.Due.Add(status.OverdueThreshold + time.Millisecond)} {
		if t.After(now) && t.Before(j.Expires) {
			j.Expires = t
		}
	}
	return j
}

// client returns a client that reads this job from the snapshot.
func (j *jobSnapshot) client() *admin.Client { return (*admin.Client)(j.cached.Reader()) }

// Overrunning reports whether a fire is late only because earlier runs have not ended.
func (j *jobSnapshot) Overrunning(now time.Time) bool {
	late := func(due time.Time) bool { return !due.IsZero() && now.Sub(due) > status.OverdueThreshold }
	return j.State != admin.JobBlocked && late(j.Due) && !late(j.idleDue)
}

func (j *jobSnapshot) getLastSuccess() (oldest time.Time) {
	first := true
	for _, it := range j.Items {
		if !it.Disabled && (first || it.LastSuccess.Before(oldest)) {
			oldest, first = it.LastSuccess, false
		}
	}
	return oldest
}

func (j *jobSnapshot) listStripFires() []recentFire {
	if j.Count >= precomputeMinShards || j.IsFailing { // all fires are aggregated anyway, by the view or for the suggested command
		return j.Recent()
	}
	return j.summarizeFires(j.history.AggregateNewestFires(firesPerStrip))
}

// summarizeFires reverses the order of all.
func (j *jobSnapshot) summarizeFires(all []*fires.Fire) []recentFire {
	list := []recentFire{}
	for _, f := range slices.Backward(all) {
		firstStarted, _ := f.GetFirstRunTimes()
		fire := recentFire{Fire: admin.Fire(status.NewFire(j.Name, f)), Results: f.Results, firstStarted: firstStarted.Time()}
		for _, r := range f.Results {
			if r.CutOff {
				fire.FailedOver++
			}
		}
		list = append(list, fire)
	}
	return list
}

// findRuns returns the cached runs that match query, the open ones first.
func (j *jobSnapshot) findRuns(query admin.Query) (runs []admin.Run) {
	for _, run := range j.cached.CachedRuns(status.Query(query)) {
		runs = append(runs, admin.Run(run))
	}
	return runs
}

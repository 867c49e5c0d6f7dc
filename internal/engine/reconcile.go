package engine

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/shardjob/shardjob/internal/engine/metrics"
	"github.com/shardjob/shardjob/internal/model/compact"
	"github.com/shardjob/shardjob/internal/model/item"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/model/timeline"
	"github.com/shardjob/shardjob/registry"
	"github.com/shardjob/shardjob/registry/itemstore"
)

// job is the holder's state for a job that is registered or still has held items.
type job struct {
	name         string
	registration *Job // the latest, kept after the job is unregistered
	registered   bool // and not excluded or being deleted
	published    bool // the cached catalog of this instance lists it
	excluded     bool // it is registered, but other instances run it with a different task or mode, or a rename holds it
	conflicts    bool // its registration has another task or mode than the active settings

	hasPendingSpec  bool // see isSpecPending; only for a continuous job
	routesHeldItems bool // its items are routed while they are held, not only while a continuous handler runs

	// keepsAllItems is set while every held item stays assigned here, which saves a lookup in each step.
	keepsAllItems bool

	// These copy fields of view and registration. With many jobs, each would be a CPU cache miss for each write.
	configRev               int64
	flushResultsImmediately bool

	view       *registry.Job
	env        item.Env
	count      record.ShardEpoch
	writeState *itemstore.JobWriteState
	items      compact.Map[int, *assignedItem]
	heldCount  int
	queue      *jobQueue // nil until getQueue, since most instances hold no item of a one-item job
	backlog    *backlog  // nil while no run is deferred
	cutoffs    stopCutoffs

	backgroundJob  *Job // the registration whose RunBackground is running
	stopBackground context.CancelFunc

	counters        *metrics.Job // nil until it has held an item, and without a registerer
	hasError        bool
	misfireLoggedAt time.Time // when a misfire was last logged
}

// reconcileJob applies the job's registration, its cached state and the instance's lifecycle state.
func (h *holder) reconcileJob(name string) {
	j, registration := h.jobs[name], h.Jobs.get(name)
	if j == nil && registration == nil {
		h.metrics.DeleteJob(name) // from an earlier lease
		return
	}
	view, requestsRev := h.cache.Job(name)
	if j == nil {
		j = h.newJob(name, registration.queue)
	}
	if registration != nil && registration.declared && view.Deleted() {
		h.Log.Warn("an operator deleted the job; it runs again only if it is registered again", "job", name)
		h.Jobs.removeIfCurrent(registration)
		registration = nil
	}
	isRegistered := registration != nil && !view.Deleted()
	isHeld := isRegistered && h.cache.IsHeldByRename(view, registration.RenamedFrom, h.servers)
	if j.excluded = isHeld || isRegistered && h.isExcluded(registration, view, h.servers); isRegistered {
		// Deleting an earlier job that has the new name lets the rename proceed, so it must not remove the registration.
		awaitsRename := isHeld && view.Rename == nil
		registration.declared, registration.queue = registration.declared || !awaitsRename, j.queue
		h.declareCapabilities(registration)
	}
	if j.registered = isRegistered && !j.excluded; j.registered {
		j.registration, j.flushResultsImmediately = registration, registration.FlushResultsImmediately
	}
	j.published = h.getPublishedDigest(name) != ""
	j.conflicts = j.registration != nil && j.registration.conflictsWith(view)
	j.hasPendingSpec = j.registered && registration.Continuous && h.isSpecPending(j, view)
	h.reconcileBackgroundTask(j)

	if view != j.view {
		delete(h.writes.rejections, j)
		h.loadView(j, view)
	}
	if j.env.Active != nil {
		rejection := h.writes.rejections[j]
		j.env.SetRequests(j.cutoffs.apply(view.Requests, h.nowMillis()), requestsRev)
		j.env.Ready = view.Reconciled && view.Active == j.env.Active && (rejection == nil || !rejection.blocked) && h.canRun(j.registration, view)
		j.env.Draining = h.lifecycle.draining
		j.env.Rotates = view.Assignment != nil && len(view.Assignment.Rotation) > 0
		if j.env.Cancel = h.getCancelCause(j); j.env.Cancel == item.NoCause && view.Deleted() {
			j.env.Cancel = item.Delete
		}
		h.reconcileItems(j)
	}
	h.declareJob(j, registration)
}

func (j *job) getQueue() *jobQueue {
	if j.queue == nil {
		j.queue = &jobQueue{}
		j.registration.queue = j.queue
	}
	return j.queue
}

// newJob reuses queue, which is the job's from an earlier lease, or nil.
func (h *holder) newJob(name string, queue *jobQueue) *job {
	j := &job{name: name, queue: queue}
	j.env.Limited = h.MaxConcurrent > 0
	j.env.IsAssigned = func(item int, turn int64) bool {
		return j.registered && h.lifecycle.isServing() && (j.keepsAllItems || j.view.Assignment.IsAssignedTo(h.ID, item, turn))
	}
	h.jobs[name] = j
	return j
}

// reconcileBackgroundTask starts and stops a registration's RunBackground. The task continues during a drain, so
// that it observes the last results.
func (h *holder) reconcileBackgroundTask(j *job) {
	if j.backgroundJob != nil && (j.backgroundJob != j.registration || !j.registered) {
		j.backgroundJob = nil
		j.stopBackground()
	}
	if registration := j.registration; j.backgroundJob == nil && j.registered && registration.RunBackground != nil {
		ctx, cancel := context.WithCancel(h.guard.Context())
		j.backgroundJob, j.stopBackground = registration, cancel
		h.backgroundTasks.Go(func() { registration.RunBackground(ctx, h.guard.Context(), h.session) })
	}
}

// getPublishedDigest returns the digest of the spec that the cached catalog of this instance lists, or "".
func (h *holder) getPublishedDigest(name string) (digest string) {
	if self := h.servers.Instance(h.ID); self != nil {
		digest, _ = self.LookupJob(name)
	}
	return digest
}

// declareJob updates the job's declaration. A job stays declared while an item is held, which prevents the purge of
// a deleted job during a run.
func (h *holder) declareJob(j *job, registration *Job) {
	if j.registered {
		h.liveRecord.setDeclaration(j.name, registration.declaration(), true)
		return
	}
	if j.excluded {
		h.liveRecord.setDeclaration(j.name, record.Declaration{TaskDigest: registration.TaskDigest}, true)
		return
	}
	h.liveRecord.setDeclaration(j.name, record.Declaration{}, j.heldCount > 0)
	if j.heldCount == 0 {
		h.removeAllItems(j)
		h.setJobError(j, nil)
		h.metrics.DeleteJob(j.name)
		delete(h.jobs, j.name)
		delete(h.writes.rejections, j)
	}
}

func (h *holder) setJobError(j *job, err error) {
	if err != nil || j.hasError {
		j.hasError = err != nil
		h.health.set("job "+j.name, err)
	}
}

// loadView applies a new cached state of j. With unusable settings the old ones remain, and Env.Ready is false.
func (h *holder) loadView(j *job, view *registry.Job) {
	if j.view != nil && j.view.Assignment != view.Assignment {
		for _, it := range j.items.All { // a rotation may have reached this instance
			if it.machine == nil && it.acquisition == nil {
				h.reads.add(it)
			}
		}
	}
	j.view, j.configRev = view, view.Rev
	var watchErr error
	if view.Rename == nil { // the rename controller reports that
		watchErr = errors.Join(view.Unreadable()...)
	}
	if active := view.Active; active != nil && active != j.env.Active {
		if jobTimeline, err := timeline.New(active); err != nil {
			watchErr = errors.Join(watchErr, err)
		} else {
			h.logRefusals(j, active)
			h.logClockChange(j, active)
			if count := active.Counts[0]; count.Epoch != j.count.Epoch {
				h.removeAllItems(j)
				j.writeState = h.writes.writer.NewJobState(j.name, count)
			}
			j.count, j.env.Active, j.env.Timeline = active.Counts[0], active, jobTimeline
			j.env.Offset = timeline.Offset(h.Registry.Namespace(), j.name, active)
			h.loadModes(j)
		}
	}
	h.setJobError(j, watchErr)
}

// loadModes applies the execution modes of j.env.Active.
func (h *holder) loadModes(j *job) {
	j.env.GetMember, j.env.Restoration = nil, &h.session.Restoration
	if members := j.env.Active.GetMembers(j.count.Epoch); members != nil {
		j.env.GetMember = func(item int) (string, bool) { return members[item], members[item] == h.ID }
	}
	wasRouting := j.routesHeldItems
	if j.routesHeldItems = h.Record.Address != "" && !j.env.Timeline.Modes().Continuous; wasRouting && !j.routesHeldItems {
		for _, it := range j.items.All {
			h.setRouted(it, false)
		}
	}
}

// logClockChange warns, once for each schedule, if a clock change will add or remove fires at fixed hours.
func (h *holder) logClockChange(j *job, active *record.Active) {
	if j.env.Active != nil && j.env.Active.Equal(active.Schedule) {
		return
	}
	if schedule, _ := timeline.Compile(active.Schedule); schedule != nil { // timeline.New has validated it
		if effect := schedule.DescribeClockChange(h.nowMillis().Time()); effect != "" {
			h.Log.Warn("a clock change affects the job's schedule", "job", j.name, "cron", active.Cron, "effect", effect)
		}
	}
}

func (h *holder) logRefusals(j *job, active *record.Active) {
	for _, refusal := range active.Refused {
		if j.env.Active == nil || !slices.Contains(j.env.Active.Refused, refusal) {
			h.Log.Error("an edit was refused and changes nothing", "job", j.name,
				"key", h.Registry.ConfigKey(j.name, refusal.Key), "value", refusal.Value, "reason", refusal.Reason)
		}
	}
}

// reconcileItems adds the newly assigned items, removes the unassigned ones that are not held, and steps the held
// ones.
func (h *holder) reconcileItems(j *job) {
	var assigned record.Items
	if a := j.view.Assignment; a != nil && a.Epoch == j.count.Epoch && j.registered && j.published && h.lifecycle.isServing() {
		if assigned = a.Items.Get(h.ID); slices.Contains(a.Rotation, h.ID) {
			assigned = record.Items{0}
		}
	}
	j.keepsAllItems = !j.env.Rotates
	for index := range j.items.All {
		j.keepsAllItems = j.keepsAllItems && assigned.Has(index)
	}
	j.keepsAllItems = j.keepsAllItems || j.view.Assignment == nil // without an assignment, every holder keeps its items
	for index, it := range j.items.All {
		switch {
		case it.machine != nil:
			it.restartOutdatedHandler()
			h.step(it)
		case !assigned.Has(index) && it.acquisition == nil:
			h.removeItem(it)
		}
	}
	for _, index := range assigned {
		if j.items.Get(index) == nil && index < j.count.Shards {
			it := &assignedItem{job: j, index: index, heapIndex: -1}
			j.items.Put(index, it)
			h.reads.add(it)
		}
	}
}

// removeAllItems drops a job's items without a write, at the end of its count or of the session.
func (h *holder) removeAllItems(j *job) {
	for _, it := range j.items.All {
		h.removeItem(it)
	}
}

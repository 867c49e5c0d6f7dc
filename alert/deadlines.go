package alert

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/deadlines"
	"github.com/shardjob/shardjob/internal/errorlog"
	"github.com/shardjob/shardjob/internal/follow"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/status"
	"github.com/shardjob/shardjob/registry"
)

const (
	// The deadlines in the cache are polled each minDeadlinePollInterval, or each pollIntervalPerJob for every job if
	// that is longer.
	minDeadlinePollInterval = time.Second
	pollIntervalPerJob      = 500 * time.Microsecond
	// minDeadlineReadInterval limits how often one job's results are read.
	minDeadlineReadInterval = 5 * time.Second
	maxConcurrentReads      = 8
	// watermarkInterval is how far a stored deadlineWatermark can lag while no deadline is missed.
	watermarkInterval = time.Hour
	// maxInheritedMissAge is the age up to which an unresolved miss is reported when a route first sees a deadline.
	maxInheritedMissAge = 24 * time.Hour
)

// deadlineWatermark is the fire time up to which a route has checked a job's deadline. It is stored in the same write
// as the alerts, so a successor raises none of them again.
type deadlineWatermark struct {
	Key     string      `json:"key"` // deadlines.Plan.Key
	Through record.Time `json:"through"`
}

// deadlineMonitor raises the Deadline alerts of a route. Only run's goroutine uses trackers and lastPoll.
type deadlineMonitor struct {
	*alertEvaluator
	trackers map[string]*deadlineTracker
	// lastPoll is when the route last examined the jobs, in this process or in another.
	lastPoll record.Time

	mu sync.Mutex
	// endedFires has, by job, the fires that the follower has delivered since the last poll.
	endedFires map[string][]endedFire
}

type endedFire struct {
	fire record.Time
	// succeeded is when all items had succeeded, or zero if some did not.
	succeeded record.Time
}

// deadlineTracker is the in-memory state of one job's deadline.
type deadlineTracker struct {
	plan *deadlines.Plan
	// through is the deadlineWatermark, which can be ahead of the stored one.
	through record.Time
	// inheritsMiss is set until the newest fire up to through has been checked.
	inheritsMiss bool
	// checkTime is when the next fire must be checked, or zero.
	checkTime record.Time
	readTime  record.Time // of the last read of results
	// metFires has fires after through that succeeded in time, which need no read.
	metFires map[record.Time]bool
}

// startDeadlineMonitor must be called before the session first stores its position.
func startDeadlineMonitor(session *follow.Session, e *alertEvaluator) (*deadlineMonitor, error) {
	set, err := e.outbox.feed.ReadVariants(session.Context())
	if err != nil {
		return nil, err
	}
	m := &deadlineMonitor{alertEvaluator: e, trackers: map[string]*deadlineTracker{}, endedFires: map[string][]endedFire{}}
	for _, variant := range set.Variants {
		if variant.Position != nil {
			m.lastPoll = max(m.lastPoll, variant.Position.Updated)
		}
	}
	m.lastPoll = cmp.Or(m.lastPoll, record.At(time.Now()))
	session.Go(m.run)
	return m, nil
}

// recordFire passes a fire from the follower to the next poll.
func (m *deadlineMonitor) recordFire(fire *follow.Fire) {
	if fire.SingleItem || fire.Through != 0 || fire.Kind == record.KindBackfill {
		return
	}
	ended := endedFire{fire: fire.Key.Fire}
	for _, result := range fire.Results {
		if result.State != record.Succeeded || result.Reason == record.ReasonPartial || len(fire.Results) != fire.Count {
			ended.succeeded = 0
			break
		}
		ended.succeeded = max(ended.succeeded, result.Ended)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if len(m.endedFires[fire.Job]) < deadlines.MaxFires {
		m.endedFires[fire.Job] = append(m.endedFires[fire.Job], ended)
	}
}

func (m *deadlineMonitor) run(ctx context.Context) {
	if m.cache.Wait(ctx, func() bool { return true }) != nil {
		return
	}
	errorLog := errorlog.Reporter{Log: m.outbox.log, Message: "cannot check deadlines"}
	for {
		now, jobs := record.At(time.Now()), m.cache.Jobs()
		var checks errgroup.Group
		checks.SetLimit(maxConcurrentReads)
		for _, tracker := range m.updateTrackers(jobs, now) {
			checks.Go(func() error { return m.checkDeadline(ctx, tracker, now) })
		}
		if err := checks.Wait(); ctx.Err() == nil {
			errorLog.Report(err)
		}
		if m.lastPoll = now; !backoff.Sleep(ctx, max(minDeadlinePollInterval, time.Duration(len(jobs))*pollIntervalPerJob)) {
			return
		}
	}
}

func (m *deadlineMonitor) getCachedJob(name string) *registry.Job {
	job, _ := m.cache.Job(name)
	return job
}

// coversDeadline reports whether the route reports job's deadline. A route for a workflow also covers its steps.
func (r *Route) coversDeadline(job *registry.Job) bool {
	return deadlines.HasDeadline(job) && r.includesKind(Deadline) && (r.coversJob(job.Name) || job.Active.Owner() != "" && r.coversJob(job.Active.Owner()))
}

// updateTrackers applies the cache and endedFires to the trackers, and returns those that are due.
func (m *deadlineMonitor) updateTrackers(jobs []*registry.Job, now record.Time) (due []*deadlineTracker) {
	m.mu.Lock()
	endedFires := m.endedFires
	m.endedFires = map[string][]endedFire{}
	m.mu.Unlock()

	maps.DeleteFunc(m.trackers, func(name string, _ *deadlineTracker) bool { return !m.route.coversDeadline(m.getCachedJob(name)) })
	for _, job := range jobs {
		if !m.route.coversDeadline(job) {
			continue
		}
		tracker := m.trackers[job.Name]
		if tracker == nil || !m.refreshChain(tracker.plan) {
			plan := deadlines.NewPlan(job, m.getCachedJob)
			if plan == nil {
				continue
			}
			if tracker == nil || tracker.plan.Key != plan.Key {
				tracker = m.newTracker(plan, now)
			}
			m.trackers[job.Name], tracker.plan, tracker.checkTime = tracker, plan, now
		}
		tracker.addFires(endedFires)
		if tracker.checkTime != 0 && tracker.checkTime <= now {
			due = append(due, tracker)
		}
	}
	return due
}

// refreshChain gives plan the jobs' current requests, and reports false if the settings of one have changed.
func (m *deadlineMonitor) refreshChain(plan *deadlines.Plan) bool {
	for i, old := range plan.Chain {
		job := m.getCachedJob(old.Name)
		if job.ActiveRev != old.ActiveRev {
			return false
		}
		plan.Chain[i] = job
	}
	return true
}

// newTracker continues from the stored watermark. Without one, it covers all fires of a job that was created since the
// last poll, and otherwise the deadlines from now on, so that a new route or deadline reports no history.
func (m *deadlineMonitor) newTracker(plan *deadlines.Plan, now record.Time) *deadlineTracker {
	tracker := &deadlineTracker{metFires: map[record.Time]bool{}}
	m.outbox.updateState(plan.Chain[0].Name, func(n *jobAlertState) bool {
		switch tracker.through = n.Deadline.Through; {
		case n.Deadline.Key == plan.Key:
		case n.Deadline.Key == "" && plan.Created() >= m.lastPoll:
			tracker.through = plan.GetLastDueFire(min(plan.Created(), now))
		default:
			tracker.inheritsMiss = true
		}
		return false
	})
	return tracker
}

// addFires records the job's fires that succeeded in time, and schedules a check for each other triggered fire.
func (t *deadlineTracker) addFires(endedFires map[string][]endedFire) {
	for _, ended := range endedFires[t.plan.Chain[0].Name] {
		if ended.fire > t.through && ended.succeeded != 0 && ended.succeeded <= t.plan.Deadline.Apply(ended.fire) && len(t.metFires) < deadlines.MaxFires {
			t.metFires[ended.fire] = true
		}
	}
	if t.plan.IsScheduled() {
		return
	}
	scheduleCheck := func(fire record.Time) {
		if fire > t.through {
			checkTime := t.plan.GetCheckTime(fire)
			t.checkTime = min(cmp.Or(t.checkTime, checkTime), checkTime)
		}
	}
	for _, job := range t.plan.Chain {
		for _, ended := range endedFires[job.Name] {
			scheduleCheck(ended.fire)
		}
		for _, request := range job.Requests {
			if t.plan.AppliesToRequest(request) {
				scheduleCheck(request.Fire)
			}
		}
	}
}

// checkDeadline raises an alert for each miss after t.through, and advances it. After an error t is still due.
func (m *deadlineMonitor) checkDeadline(ctx context.Context, t *deadlineTracker, now record.Time) error {
	plan := t.plan
	span, limit := record.Span{After: t.through, Through: max(t.through, plan.GetLastDueFire(now))}, deadlines.MaxFires
	if t.inheritsMiss {
		span.After, limit = max(span.After, plan.GetLastDueFire(now.Add(-maxInheritedMissAge))), 1
	}
	var report deadlines.Report
	if !plan.IsScheduled() || slices.ContainsFunc(plan.ListScheduledFires(span, limit), func(fire record.Time) bool { return !t.metFires[fire] }) {
		if now.Sub(t.readTime) < minDeadlineReadInterval {
			return nil
		}
		var err error
		t.readTime = now
		getServers := func(string) *registry.Servers { return m.cache.Servers() }
		if report, err = plan.Check(ctx, status.NewReader(m.reg), getServers, span, limit); err != nil {
			return err
		}
	} else if next := plan.GetNextScheduledFire(span.Through); next != 0 {
		report.NextCheck = plan.GetCheckTime(next).Time()
	}
	if t.inheritsMiss && report.Newest != nil && report.Newest.State == admin.Succeeded {
		report.Misses = nil
	}
	m.reportMisses(plan, report.Misses, span.Through)
	t.through, t.checkTime, t.inheritsMiss = span.Through, record.At(report.NextCheck), false
	maps.DeleteFunc(t.metFires, func(fire record.Time, _ bool) bool { return fire <= t.through })
	return nil
}

// reportMisses adds an alert for each of misses, and advances the stored watermark if it has to.
func (m *deadlineMonitor) reportMisses(plan *deadlines.Plan, misses []deadlines.Miss, through record.Time) {
	job := plan.Chain[0]
	m.outbox.updateState(job.Name, func(n *jobAlertState) bool {
		if len(misses) == 0 && n.Deadline.Key == plan.Key && through.Sub(n.Deadline.Through) < watermarkInterval {
			return false
		}
		n.Deadline = deadlineWatermark{plan.Key, through}
		for _, miss := range misses {
			n.addAlert(m.completeAlert(Alert{
				Kind: Deadline, Job: job.Name,
				Time: miss.Deadline, FireTime: miss.FireTime, Request: miss.Request, Deadline: miss.Deadline, State: miss.State, Message: miss.Why,
			}))
			// The fire's success then raises a Recovery, which a step leaves to its workflow.
			n.Failing = n.Failing || !miss.State.Final() && job.Active.Owner() == ""
		}
		return true
	})
}

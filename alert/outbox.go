package alert

import (
	"cmp"
	"context"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/errorlog"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/wake"
	"github.com/shardjob/shardjob/registry"
	"github.com/shardjob/shardjob/registry/ledger"
)

const (
	// batchDelay lets the alerts of jobs that fail together share a message.
	batchDelay = 250 * time.Millisecond
	// minSendInterval keeps a route within DingTalk's and WeCom's limit of 20 messages a minute.
	minSendInterval = 3 * time.Second
	maxRetryDelay   = time.Minute
	sendTimeout     = 30 * time.Second
	// sendGracePeriod is how long an in-flight Send may continue after the route stops.
	sendGracePeriod = 2 * time.Second
	// maxAlertsPerMessage is a soft limit: one job's alerts are never split.
	maxAlertsPerMessage = 200
)

// jobAlertState is a route's state for one job, stored under notes/ before the route's position advances. Its size
// is independent of the number of pending alerts.
type jobAlertState struct {
	Failing bool         `json:"failing,omitzero"`
	Overdue record.Time  `json:"overdue,omitzero"` // the last fire that was reported as overdue
	Groups  []alertGroup `json:"groups,omitempty"`

	// FailingItems is the items of Epoch whose last single-item fire failed or is overdue. It is immutable.
	FailingItems record.Items      `json:"failing_items,omitempty"`
	Epoch        int64             `json:"epoch,omitzero"`
	PauseRev     int64             `json:"pause_rev,omitzero"`  // of the last pause that was reported
	PauseTime    record.Time       `json:"pause_time,omitzero"` // of that pause, whose revision a rename changes
	Deadline     deadlineWatermark `json:"deadline,omitzero"`
	Silence      silenceState      `json:"silence,omitzero"`
	// FireRev and FireID identify the last fire that changed the state. The state can be stored before the position,
	// so a successor can get that fire, and earlier ones, again.
	FireRev int64  `json:"fire_rev,omitzero"`
	FireID  string `json:"fire_id,omitzero"`
}

// markRecovered ends the job's failure, and reports whether that raises a Recovery.
func (n *jobAlertState) markRecovered() bool {
	n.Failing, n.FailingItems = false, nil
	n.Silence.Overdue, n.Silence.Paused, n.Silence.Failures = false, false, nil
	if n.isFailureUnannounced(time.Now().Add(record.MaxSkew)) {
		n.Silence = silenceState{}
		return false
	}
	return true
}

// alertGroup is a job's alerts of one kind. A workflow's successes are a separate group.
type alertGroup struct {
	Kind      Kind        `json:"kind"`
	Succeeded bool        `json:"good,omitzero"`
	Sent      record.Time `json:"sent,omitzero"`
	Pending   *Alert      `json:"held,omitzero"` // immutable; replaced on change
}

func (n *jobAlertState) getGroup(a *Alert) *alertGroup {
	succeeded := a.Kind == Workflow && a.State == admin.Succeeded
	i := slices.IndexFunc(n.Groups, func(g alertGroup) bool { return g.Kind == a.Kind && g.Succeeded == succeeded })
	if i < 0 {
		i, n.Groups = len(n.Groups), append(n.Groups, alertGroup{Kind: a.Kind, Succeeded: succeeded})
	}
	return &n.Groups[i]
}

func (n *jobAlertState) addAlert(a Alert) {
	g := n.getGroup(&a)
	if g.Pending != nil {
		a.Count, a.First = g.Pending.Count+1, g.Pending.First
	}
	g.Pending = &a
}

// markSent subtracts the delivered alert a from its group, which may have grown since.
func (n *jobAlertState) markSent(a *Alert, now record.Time) {
	n.Silence.recordDelivery(a)
	g := n.getGroup(a)
	if g.Sent = now; g.Pending.Count == a.Count {
		g.Pending = nil
		return
	}
	remaining := *g.Pending
	remaining.Count, remaining.First = remaining.Count-a.Count, a.Time
	g.Pending = &remaining
}

// outbox buffers a route's alerts until they are delivered.
type outbox struct {
	route  *Route
	feed   *ledger.Feed
	cache  *registry.Cache
	waiter *etcdkv.Waiter
	log    *slog.Logger
	logs   *logFetcher // nil if the alerts have no logs
	wake   wake.Signal
	// unreadable has the jobs whose stored state must not be overwritten.
	unreadable map[string]error
	// isolated maps each job whose alerts were rejected to the time at which they are retried in a message of their
	// own. Only runDelivery's goroutine uses it, and the next two fields.
	isolated      map[string]time.Time
	silences      registry.Silences
	silenceErrors errorlog.Reporter

	flushMu sync.Mutex // serializes writes
	mu      sync.Mutex
	states  map[string]*jobAlertState
	dirty   map[string]bool
}

func (o *outbox) updateState(job string, change func(*jobAlertState) (changed bool)) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.inheritState(job)
	if n := cmp.Or(o.states[job], &jobAlertState{}); change(n) {
		o.states[job], o.dirty[job] = n, true
		o.wake.Send()
	}
}

// pruneStates deletes the states with no pending or recent alert, and no failure, reported pause or deadline of an
// existing job.
func (o *outbox) pruneStates() {
	o.mu.Lock()
	defer o.mu.Unlock()
	for job, n := range o.states {
		recent := func(g alertGroup) bool { return g.Pending != nil || time.Since(g.Sent.Time()) < o.route.Repeat }
		cached, _ := o.cache.Job(job)
		if cached.Rename != nil && n.hasReports() {
			continue // the new name inherits it
		}
		if n.Deadline.Key != "" && !o.route.coversDeadline(cached) { // a deadline that is set again must not report the interval
			n.Deadline, o.dirty[job] = deadlineWatermark{}, true
			o.wake.Send()
		}
		isCurrent := n.Failing && cached.Rev != 0 || n.PauseRev != 0 && isPauseRequested(cached) || n.Deadline.Key != ""
		if !isCurrent && !slices.ContainsFunc(n.Groups, recent) {
			delete(o.states, job)
			o.dirty[job] = true
			o.wake.Send()
		}
	}
}

// flush stores the dirty states.
func (o *outbox) flush(ctx context.Context) error {
	o.flushMu.Lock()
	defer o.flushMu.Unlock()
	o.mu.Lock()
	dirty, changed := o.dirty, map[string]*jobAlertState{}
	o.dirty = map[string]bool{}
	for job := range dirty {
		if o.unreadable[job] != nil {
			continue
		}
		if changed[job] = nil; o.states[job] != nil {
			copied := *o.states[job]
			copied.Groups = slices.Clone(copied.Groups)
			changed[job] = &copied
		}
	}
	o.mu.Unlock()
	err := ledger.WriteNotes(ctx, o.feed, o.waiter, changed)
	if err != nil {
		o.mu.Lock()
		defer o.mu.Unlock()
		maps.Copy(o.dirty, dirty)
	}
	return err
}

// getDueAlerts returns the alerts to send now, and the next due time. A job's alerts are sent together, so its
// newest always arrives last. An isolated job's are sent alone, when no others are due. The caller must hold o.mu.
func (o *outbox) getDueAlerts(now time.Time) (alerts []Alert, next time.Time) {
	next = now.Add(time.Hour)
	var isolatedAlerts []Alert
	for job, n := range o.states {
		retryTime, isolated := o.isolated[job]
		var pending []Alert
		isDue := false
		for _, g := range n.Groups {
			if g.Pending == nil {
				continue
			}
			pending = append(pending, *g.Pending)
			at := g.Sent.Time().Add(o.route.Repeat)
			if isolated {
				at = retryTime
			}
			if isDue = isDue || !at.After(now); at.Before(next) {
				next = at
			}
		}
		if isDue && isolated {
			isolatedAlerts = pending
		} else if isDue && len(alerts) < maxAlertsPerMessage {
			alerts = append(alerts, pending...)
		}
	}
	if len(alerts) == 0 {
		alerts = isolatedAlerts
	}
	slices.SortFunc(alerts, func(a, b Alert) int {
		return cmp.Or(a.Time.Compare(b.Time), a.FireTime.Compare(b.FireTime), cmp.Compare(a.ID, b.ID))
	})
	return alerts, next
}

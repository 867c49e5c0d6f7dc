package depend

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/background"
	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/dependency"
	"github.com/shardjob/shardjob/internal/engine"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/wake"
	"github.com/shardjob/shardjob/internal/workflowstore"
)

// loadGracePeriod is how long a run keeps its slot while its upstream jobs load. Most conditions are met by then, so
// the run is never stored as waiting.
const loadGracePeriod = 500 * time.Millisecond

// dependent applies one job's rule in one scheduler.
type dependent struct {
	Rule
	*extension
	ownRules     *jobRules
	zone         *time.Location
	inheritsZone bool // the job may be a step, which has its workflow's zone
	isStartOn    bool // Condition is the upstream job of StartOn
	upstream     map[string]*jobView

	mu    sync.Mutex
	waits map[waitKey]*fireWait
}

type waitKey struct {
	job, request string
	fire         record.Time
}

// fireWait is one fire's wait, shared by all its items on an instance.
type fireWait struct {
	*dependent
	waitKey
	// Condition and upstream are the dependent's, with the current names of the upstream jobs that were renamed.
	Condition Condition
	upstream  map[string]*jobView

	itemCount     int // guarded by the dependent's mutex
	stop          func()
	localFireTime time.Time // the fire time, in the zone of the windows
	// workflow is the workflow of which the waiting job is a step, or else the job itself.
	workflow string
	// callers is the workflows whose runs wait for this one.
	callers []string

	viewChanged wake.Signal
	// maxInitialRevs has, by upstream job, the newest rootRev in the wait's first snapshot of its requests.
	maxInitialRevs   map[string]int64
	watchedWorkflows map[string]bool
	cleanups         []func() // end the subscriptions and watches

	mu      sync.Mutex
	reason  string
	changed chan struct{} // closed and replaced when reason changes
	done    chan struct{}
	err     error
}

// waitForRule is the job's WaitFor.
func (d *dependent) waitForRule(ctx context.Context, s *shardjob.Shard) error {
	w := d.acquireWait(waitKey{s.Job, s.Request, record.At(s.FireTime)})
	release := sync.OnceFunc(func() { d.releaseWait(w) })
	defer release()
	return s.Wait(ctx, func(ctx context.Context, setWaitReason func(string)) error {
		defer release() // before Shard.Wait queues for a slot
		for {
			w.mu.Lock()
			reason, changed := w.reason, w.changed
			w.mu.Unlock()
			if reason != "" {
				setWaitReason(reason)
			}
			select {
			case <-w.done:
				return w.err
			case <-changed:
			case <-ctx.Done():
				return context.Cause(ctx)
			}
		}
	})
}

func (d *dependent) acquireWait(key waitKey) *fireWait {
	d.mu.Lock()
	defer d.mu.Unlock()
	w := d.waits[key]
	if w == nil {
		w = &fireWait{
			dependent: d, waitKey: key, Condition: d.Condition, upstream: d.upstream,
			viewChanged: wake.New(), changed: make(chan struct{}), done: make(chan struct{}),
			maxInitialRevs: map[string]int64{}, watchedWorkflows: map[string]bool{},
		}
		w.stop = background.Start(context.Background(), w.run)
		d.waits[key] = w
	}
	w.itemCount++
	return w
}

func (d *dependent) releaseWait(w *fireWait) {
	d.mu.Lock()
	w.itemCount--
	last := w.itemCount == 0
	if last {
		delete(d.waits, w.waitKey)
	}
	d.mu.Unlock()
	if last {
		w.stop()
	}
}

func (w *fireWait) setReason(reason string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if reason != w.reason {
		close(w.changed)
		w.reason, w.changed = reason, make(chan struct{})
	}
}

func (w *fireWait) run(ctx context.Context) {
	for _, view := range w.upstream {
		w.cleanups = append(w.cleanups, view.subscribe(w.viewChanged), view.watchResults())
	}
	w.err = w.waitForCondition(ctx)
	close(w.done)
	for _, cleanup := range w.cleanups {
		cleanup()
	}
}

func (w *fireWait) waitForCondition(ctx context.Context) error {
	if err := w.retryOperation(ctx, "its time zone", w.readRunContext); err != nil {
		return err
	}
	grace := time.After(loadGracePeriod)
	for graceExpired := false; ; {
		switch missing, loaded, err := w.checkCondition(ctx); {
		case err != nil || missing == "":
			return err
		case loaded || graceExpired:
			return w.waitUntilMet(ctx, missing)
		}
		select {
		case <-w.viewChanged:
		case <-grace:
			graceExpired = true
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// checkCondition describes the unmet part of the condition, and reports whether all upstream views were loaded.
func (w *fireWait) checkCondition(ctx context.Context) (missing string, loaded bool, err error) {
	w.followRenames()
	if err := w.yieldToBackfill(ctx, w.getOpenBackfills()); err != nil {
		return "", true, err
	} else if w.isStartOn {
		return w.checkUpstreamFire(ctx)
	}
	// Only a condition that the ledger meets costs a read of the open requests.
	missing, loaded = w.evaluate(func(c Condition, first, last record.Time) queryResult {
		return w.upstream[c.Job].queryWindow(first, last, c.All)
	})
	if missing != "" {
		return missing, loaded, nil
	}
	missing, loaded = w.evaluate(func(c Condition, first, last record.Time) queryResult {
		view := w.upstream[c.Job]
		if a := view.queryWindow(first, last, c.All); !a.met || err != nil {
			return a
		}
		var snapshot pendingSnapshot
		if snapshot, err = w.readCurrentPending(ctx, c.Job); err == nil {
			err = w.yieldToBackfill(ctx, snapshot.backfills)
		}
		a := view.queryWindow(first, last, c.All)
		if a.met && err == nil {
			a.note = w.findBlockingRequest(c, first, last, snapshot)
			a.met = a.note == ""
		}
		return a
	})
	return missing, loaded, err
}

// evaluate is checkCondition with query as the result of each single-job condition.
func (w *fireWait) evaluate(query func(c Condition, first, last record.Time) queryResult) (missing string, loaded bool) {
	fire, notes := w.localFireTime, map[string]string{}
	loaded = true
	rest, unmet := w.Condition.getUnmet(func(c Condition) bool {
		first, last := c.Window.getBounds(fire)
		a := query(c, first, last)
		notes[c.String()], loaded = a.note, loaded && (a.loaded || a.note != "")
		return a.met
	})
	if !unmet {
		return "", true
	}
	return "the success of " + rest.formatTree(func(c Condition) string {
		if note := notes[c.String()]; note != "" {
			return c.describe(fire) + " [" + note + "]"
		}
		return c.describe(fire)
	}), loaded
}

// waitUntilMet waits for a condition that the first check found unmet.
func (w *fireWait) waitUntilMet(ctx context.Context, missing string) error {
	since, err := w.recordStart(ctx, missing)
	if err != nil {
		return err
	}
	deadline := since.Time().Add(w.Timeout)
	if w.Supersede {
		defer w.getView(w.job).subscribe(w.viewChanged)()
		defer w.getView(w.workflow).subscribe(w.viewChanged)()
	}
	for {
		missing, loaded, err := w.checkCondition(ctx)
		if err != nil {
			return err
		}
		var newer, due record.Time
		if w.Supersede {
			newer, due = w.findSupersedingFire(since)
		}
		// The rules come from the cache, which may lag an edit, so each iteration checks them again.
		cycle := w.getRules().findCycle(w.job, w.ownRules)
		sleep := time.Minute // a timer ignores steps of the wall clock
		switch now := time.Now(); {
		case missing == "":
			return nil
		case !loaded: // after a takeover, load the results before applying the deadline
		case cycle != nil:
			return shardjob.NoRetry(cycle)
		case newer != 0 && !now.Before(due.Time()):
			reason := fmt.Sprintf("superseded by the fire at %s while it waited for %s", formatTime(newer.Time().In(w.localFireTime.Location())), missing)
			if record.IsChildRequest(w.request) { // a skipped step would let the later steps run without its work
				return shardjob.NoRetry(errors.New(reason))
			}
			return shardjob.Skip(reason)
		case !now.Before(deadline):
			return shardjob.NoRetry(&engine.TimeoutError{Err: fmt.Errorf("timed out after %v of waiting for %s", w.Timeout, missing)})
		case newer != 0:
			sleep = min(sleep, due.Time().Sub(now))
			fallthrough
		default:
			sleep = min(sleep, deadline.Sub(now))
		}
		w.setReason(missing + ", until " + deadline.In(w.localFireTime.Location()).Format(time.RFC3339))
		select {
		case <-w.viewChanged:
		case <-time.After(sleep):
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// readRunContext sets localFireTime, workflow and callers.
func (w *fireWait) readRunContext(ctx context.Context) error {
	w.localFireTime, w.workflow = w.fire.Time().In(w.zone), w.job
	job, _ := w.host.Env().Cache.Job(w.job)
	if request := job.Request(w.request); request != nil && record.IsChildRequest(w.request) {
		w.callers = workflowstore.ParseCall(request.Parameter).Callers
	}
	if !w.inheritsZone && job.Active != nil && job.Active.Owner() == "" {
		return nil
	}
	origin, _, err := w.host.Registry.ReadOrigin(ctx, w.job)
	if w.workflow = origin.Job; err != nil || origin.Active == nil || !w.inheritsZone {
		return err
	}
	zone, err := loadZone(origin.Active.Cron, cmp.Or(origin.Active.Zone, dependency.FindZone(origin.Active.StartOn(), w.lookupActive)))
	if err == nil {
		w.localFireTime = w.localFireTime.In(zone)
	}
	return err
}

// recordStart returns when the fire began to wait on any instance.
func (w *fireWait) recordStart(ctx context.Context, missing string) (since record.Time, err error) {
	now, name := record.At(time.Now()), fmt.Sprintf("%d-%s", int64(w.fire), w.request)
	err = w.retryOperation(ctx, missing, func(ctx context.Context) (err error) {
		since, err = w.waitStarts.GetOrCreate(ctx, w.host.Env().Session, w.job, name, now)
		return ignoreDecodeError(err)
	})
	return since, err
}

// retryOperation repeats operation until it succeeds. Meanwhile the wait reason is subject and the last error.
func (w *fireWait) retryOperation(ctx context.Context, subject string, operation func(context.Context) error) error {
	return backoff.Retry{IsPermanent: etcdkv.IsDecodeError, Report: func(err error) {
		if err != nil {
			w.setReason(subject + " [" + err.Error() + "]")
		}
	}}.Do(ctx, func() error { return operation(ctx) })
}

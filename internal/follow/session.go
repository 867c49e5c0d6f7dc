package follow

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/errorlog"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry/ledger"
)

// maxPositionBytes keeps a position well under etcd's request size limit.
const maxPositionBytes = 512 << 10

// Session is the period during which one process is the elected follower.
type Session struct {
	// Ticket fences the session's writes.
	Ticket *etcdkv.Waiter

	follower        *Follower
	reader          Reader
	stop            context.Context
	work            context.Context // ends Grace after stop, or with the lease
	backgroundTasks sync.WaitGroup

	position     *ledger.Position
	positionTime record.Time // when the position was last stored
	readRev      int64
	aggregator   *fireAggregator // nil for a reader of pages
	dirty        bool
	savedAt      time.Time
	saveErrors   errorlog.Reporter
}

// Context ends with the session.
func (t *Session) Context() context.Context { return t.work }

// GetFailureCounts returns the counts that are stored with the position. Only the Reader's callbacks may use them.
func (t *Session) GetFailureCounts() *record.FailureCounts { return &t.position.Failures }

// Go calls run in a goroutine. The session lasts until run has returned.
func (t *Session) Go(run func(context.Context)) { t.backgroundTasks.Go(func() { run(t.work) }) }

// runSession follows for as long as ticket is held.
func (f *Follower) runSession(stop, leased context.Context, ticket *etcdkv.Waiter) (err error) {
	work, cancel := context.WithCancel(leased)
	t := &Session{Ticket: ticket, follower: f, stop: stop, work: work, saveErrors: errorlog.Reporter{Log: f.Log, Message: "cannot store the follower's position"}}
	defer t.backgroundTasks.Wait()
	defer cancel()
	defer context.AfterFunc(stop, func() { backoff.Sleep(work, f.Grace); cancel() })()
	if !f.Unbuffered {
		flushErrors := errorlog.Reporter{Log: f.Log, Message: "cannot move a crashed holder's buffered results to the ledger"}
		t.Go(func(ctx context.Context) { f.Feed.RunOrphanFlusher(ctx, flushErrors.Report) })
	}
	if t.reader, err = f.Begin(t); err != nil {
		return err
	}
	fires := t.reader.Fire != nil
	if t.position, err = f.Feed.Open(work, func(rev int64) record.Follower { return newPosition(cmp.Or(f.AfterRev, rev), f.FromStart, fires) }); err != nil {
		return err
	}
	if t.readRev, t.positionTime = t.position.Rev, t.position.Updated; fires {
		for i, open := range t.position.Open { // the position of one job's follower moves with a rename
			t.position.Open[i].Job = cmp.Or(f.Feed.Job(), open.Job)
		}
		t.aggregator = newFireAggregator(t.position.Follower)
	}
	if err = t.readUntilStopped(); isSessionFatal(err) {
		return err
	}
	cancel()
	t.backgroundTasks.Wait()
	shutdownCtx, done := context.WithTimeout(leased, shutdownTimeout)
	defer done()
	t.dirty = t.dirty || t.reader.Flush != nil
	return t.savePosition(shutdownCtx)
}

// isSessionFatal reports whether err means that the session's state must not be stored or used further.
func isSessionFatal(err error) bool {
	return errors.Is(err, etcdkv.ErrFenced) || errors.Is(err, etcdkv.ErrRestored)
}

// readUntilStopped reads until stop ends or an error ends the session.
func (t *Session) readUntilStopped() error {
	errorLog := errorlog.Reporter{Log: t.follower.Log, Message: "cannot read the ledger"}
	for retryDelay := range backoff.Attempts(t.stop) {
		err := t.listAndWatch(func() { errorLog.Report(nil); retryDelay.Reset() })
		if isSessionFatal(err) {
			return err
		}
		if t.stop.Err() == nil && !errors.Is(err, ledger.ErrBehind) {
			errorLog.Report(err)
		}
	}
	if t.follower.Grace == 0 {
		return nil
	}
	// Grace is for the reader. An unreachable etcd gets only shutdownTimeout.
	listing, cancel := context.WithCancel(t.work)
	defer cancel()
	timeout := time.AfterFunc(shutdownTimeout, cancel)
	defer timeout.Stop()
	return t.follower.Feed.List(listing, t.readRev, func(batch ledger.Batch) error {
		timeout.Stop()
		return t.deliverBatch(batch)
	})
}

func (t *Session) listAndWatch(caughtUp func()) error {
	tail, err := t.follower.Feed.Tail(t.stop)
	if err != nil {
		return err
	}
	defer tail.Close()
	if err := t.follower.Feed.List(t.stop, t.readRev, t.deliverBatch); err != nil {
		return err
	}
	caughtUp()
	timer := time.NewTimer(0)
	defer timer.Stop()
	for {
		batch := ledger.Batch{Rev: t.readRev}
		select {
		case <-t.stop.Done():
			return nil
		case <-tail.C:
			batch, err = tail.Take(t.readRev)
		case <-timer.C:
			if t.aggregator != nil {
				err = t.aggregator.checkStreams(t.stop, t.follower.Feed.Registry(), time.Now())
			}
			t.dirty = t.dirty || time.Since(t.position.Updated.Time()) >= refreshInterval
		}
		if err == nil {
			err = t.deliverBatch(batch)
		}
		if err != nil {
			return err
		}
		timer.Reset(time.Until(t.getNextWakeTime()))
	}
}

func (t *Session) getNextWakeTime() time.Time {
	wake := t.position.Updated.Time().Add(refreshInterval)
	if t.dirty {
		wake = t.savedAt.Add(minSaveInterval)
	}
	if t.aggregator != nil && !t.aggregator.nextCheck.IsZero() && t.aggregator.nextCheck.Before(wake) {
		return t.aggregator.nextCheck
	}
	return wake
}

// deliverBatch passes batch to the reader.
func (t *Session) deliverBatch(batch ledger.Batch) error {
	var pages []ledger.Page
	for _, page := range batch.Pages {
		if page.Page != nil {
			pages = append(pages, page)
		} else if err := t.deliverGap(page); err != nil {
			return err
		}
	}
	if t.aggregator != nil {
		t.aggregator.addPages(pages, batch.Rev, time.Now())
	} else if len(pages) > 0 {
		if err := t.retryOperation(func() error { return t.reader.Pages(t.work, pages) }); err != nil {
			return err
		}
	}
	t.readRev, t.dirty = batch.Rev, t.dirty || len(batch.Pages) > 0
	for t.aggregator != nil && t.aggregator.peekReady() != nil {
		if err := t.retryOperation(func() error { return t.reader.Fire(t.work, t.aggregator.peekReady()) }); err != nil {
			return err
		}
		t.aggregator.popReady()
		t.dirty = true
		if err := t.saveIfDue(); err != nil {
			return err
		}
	}
	return t.saveIfDue()
}

func (t *Session) deliverGap(page ledger.Page) error {
	gap := Gap{Job: page.Job, Rev: page.Rev, From: t.positionTime}
	switch {
	case page.Rev <= t.position.Read:
		return nil // an earlier session has reported it
	case page.Gap == nil:
		gap.Reason = page.Unreadable.Error()
	case page.Rev <= t.position.Began:
		return nil
	default:
		gap.Through, gap.Reason = page.Gap.Through, "the ledger was trimmed before the follower had read it"
	}
	t.follower.Log.Error("the follower has missed results", "job", gap.Job, "from", gap.From, "reason", gap.Reason)
	if t.reader.Gap == nil {
		return nil
	}
	return t.retryOperation(func() error { return t.reader.Gap(t.work, gap) })
}

// retryOperation calls call until it succeeds or the session ends.
func (t *Session) retryOperation(call func() error) error {
	errorLog := errorlog.Reporter{Log: t.follower.Log, Message: "the follower's reader fails"}
	for range backoff.Attempts(t.work) {
		err := call()
		if err == nil || t.work.Err() == nil {
			errorLog.Report(err)
		}
		if err == nil || isSessionFatal(err) {
			return err
		}
		if err := t.saveIfDue(); err != nil {
			return err
		}
	}
	return context.Cause(t.work)
}

// saveIfDue returns only the errors that end the session. After any other, the save is retried later.
func (t *Session) saveIfDue() error {
	if !t.dirty || time.Since(t.savedAt) < minSaveInterval || t.stop.Err() != nil {
		return nil
	}
	err := t.savePosition(t.stop)
	if isSessionFatal(err) {
		return err
	}
	if t.stop.Err() == nil {
		t.saveErrors.Report(err)
	}
	return nil
}

func (t *Session) savePosition(ctx context.Context) error {
	if t.savedAt = time.Now(); !t.dirty {
		return nil
	}
	if t.reader.Flush != nil {
		if err := t.reader.Flush(ctx); err != nil {
			return err
		}
	}
	if t.aggregator != nil && t.aggregator.isReplaying() {
		return nil
	}
	next := record.Follower{Format: t.position.Format, Rev: t.readRev, Began: t.position.Began, Failures: t.position.Failures, Updated: record.At(time.Now())}
	if t.aggregator != nil {
		t.aggregator.fillPosition(&next)
		if len(record.Encode(&next)) > maxPositionBytes {
			if t.aggregator.peekReady() != nil {
				return nil // only the Open list can represent an ended, undelivered fire
			}
			next.Open, next.Unlisted = nil, true
		}
	}
	t.position.Follower = next
	if err := t.position.Save(ctx, t.Ticket); err != nil {
		return err
	}
	t.dirty, t.positionTime = false, next.Updated
	return nil
}

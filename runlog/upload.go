package runlog

import (
	"container/list"
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"sync"
	"time"

	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/errorlog"
	"github.com/shardjob/shardjob/internal/wake"
	"github.com/shardjob/shardjob/runlog/logstore"
)

const (
	uploadWorkerCount = 4
	// An upload times out after uploadTimeout, plus a second for each minUploadRate bytes.
	uploadTimeout = 30 * time.Second
	minUploadRate = 64 << 10
	// A running attempt's log is uploaded whole, every snapshotInterval plus a second for each snapshotRate bytes.
	snapshotInterval = 5 * time.Second
	snapshotRate     = 100 << 10
	// flushTimeout is how long Close waits for pending uploads.
	flushTimeout = 5 * time.Second
)

// uploadState is the state of an entry's copy in the shared store.
type uploadState struct {
	element    *list.Element // in uploader.queue, or nil
	isInFlight bool
	// hasPartial and hasComplete are set once such a copy may exist.
	hasPartial, hasComplete bool
	// isDiscarded is set if the log was rotated out, so that its copies must be deleted too.
	isDiscarded bool
	size        int64     // of the last successful upload
	time        time.Time // of the last successful upload
}

// uploader copies a Store's logs to Config.Shared. The local files are its only persistent state.
type uploader struct {
	store *Store
	wake  wake.Signal
	// sweepRequest is sent when the uploads since the last sweep amount to a tenth of a limit.
	sweepRequest wake.Signal
	closing      chan struct{} // closed by close
	cancel       func()
	workers      sync.WaitGroup
	periodic     sync.WaitGroup

	// Store.mu guards these.
	queue        list.List       // of *entry; the front is next
	running      map[*entry]bool // the logs of running attempts
	unsweptBytes int64
	unsweptFiles int

	reporterMu sync.Mutex
	reporter   errorlog.Reporter
}

// startUploader sets s.uploader.
func (s *Store) startUploader() {
	ctx, cancel := context.WithCancel(context.Background())
	u := &uploader{
		store: s, wake: wake.New(), sweepRequest: wake.New(), closing: make(chan struct{}), cancel: cancel, running: map[*entry]bool{},
		reporter: errorlog.Reporter{Log: s.config.Logger, Message: "cannot upload logs to the shared store"},
	}
	var inherited []*entry
	for element := s.finished.Front(); element != nil; element = element.Next() {
		inherited = append(inherited, element.Value.(*entry))
	}
	s.uploader = u
	for range uploadWorkerCount {
		u.workers.Go(func() { u.runWorker(ctx) })
	}
	u.periodic.Go(func() { u.runSweeper(ctx, inherited) })
	u.periodic.Go(func() {
		for backoff.Sleep(ctx, snapshotInterval) {
			u.enqueueSnapshots()
		}
	})
}

// close waits until the queue is empty, an upload of each worker has failed, or flushTimeout has passed.
func (u *uploader) close() {
	close(u.closing)
	stopped := make(chan struct{})
	go func() {
		defer close(stopped)
		u.workers.Wait()
		u.cancel()
		u.periodic.Wait()
	}()
	select {
	case <-stopped:
	case <-time.After(flushTimeout): // a call to an unresponsive NFS mount ignores cancellation
		u.cancel()
	}
	u.store.mu.Lock()
	defer u.store.mu.Unlock()
	if count := u.queue.Len(); count > 0 {
		u.store.config.Logger.Warn("some logs are not in the shared store; the next process on this directory uploads them", "count", count)
	}
}

// enqueue schedules the synchronization of e's copy. The caller holds Store.mu.
func (u *uploader) enqueue(e *entry, isUrgent bool) {
	switch {
	case e.upload.isInFlight: // finishUpload detects the change
	case e.upload.element != nil && isUrgent:
		u.queue.MoveToFront(e.upload.element)
	case e.upload.element != nil:
	case isUrgent:
		e.upload.element = u.queue.PushFront(e)
	default:
		e.upload.element = u.queue.PushBack(e)
	}
	u.wake.Send()
}

// handleRemoval keeps the queue within the local retention. The caller holds Store.mu.
func (u *uploader) handleRemoval(e *entry) {
	if e.upload.isDiscarded && (e.upload.hasPartial || e.upload.hasComplete) {
		u.enqueue(e, false)
	} else if e.upload.element != nil {
		u.queue.Remove(e.upload.element)
		e.upload.element = nil
	}
}

func (u *uploader) enqueueSnapshots() {
	u.store.mu.Lock()
	defer u.store.mu.Unlock()
	for e := range u.running {
		if e.size > e.upload.size && time.Since(e.upload.time) >= time.Duration(e.size/snapshotRate)*time.Second {
			u.enqueue(e, false)
		}
	}
}

func (u *uploader) runWorker(ctx context.Context) {
	var delay backoff.Backoff
	for isClosing := false; ctx.Err() == nil; {
		e, log, state := u.startUpload()
		if e == nil && isClosing {
			return
		} else if e == nil {
			select {
			case <-u.wake:
			case <-u.closing:
				isClosing = true
			}
			continue
		}
		err := u.synchronizeCopy(ctx, e, log, state)
		if u.finishUpload(e, log, state, err); ctx.Err() == nil {
			u.reporterMu.Lock()
			u.reporter.Report(err)
			u.reporterMu.Unlock()
		}
		if err == nil {
			delay.Reset()
			continue
		} else if isClosing {
			return
		}
		select {
		case <-time.After(delay.Next()):
		case <-u.closing:
			isClosing = true
		}
	}
}

// startUpload dequeues an entry, or returns nil. state is the entry's state before this upload.
func (u *uploader) startUpload() (e *entry, log logstore.Log, state uploadState) {
	u.store.mu.Lock()
	defer u.store.mu.Unlock()
	if u.queue.Len() == 0 {
		return nil, log, state
	}
	e = u.queue.Remove(u.queue.Front()).(*entry)
	log, state = e.describe(), e.upload
	e.upload.element, e.upload.isInFlight = nil, true
	e.upload.hasPartial, e.upload.hasComplete = state.hasPartial || log.Partial, state.hasComplete || !log.Partial
	if u.queue.Len() > 0 {
		u.wake.Send()
	}
	return e, log, state
}

func (u *uploader) synchronizeCopy(ctx context.Context, e *entry, log logstore.Log, state uploadState) error {
	ctx, cancel := context.WithTimeout(ctx, uploadTimeout+time.Duration(log.Size/minUploadRate)*time.Second)
	defer cancel()
	shared := u.store.config.Shared
	if state.isDiscarded {
		if err := shared.Delete(ctx, log); err != nil {
			return err
		}
	} else {
		file, err := os.Open(u.store.path(e))
		if errors.Is(err, fs.ErrNotExist) { // retention has removed it
			return nil
		} else if err != nil {
			return err
		}
		defer file.Close()
		info, err := file.Stat()
		if err != nil {
			return err
		}
		log.Size = min(log.Size, info.Size()) // or a file that was truncated externally would be retried forever
		if err := shared.Put(ctx, log, io.NewSectionReader(file, 0, log.Size)); err != nil {
			return err
		}
	}
	if log.Partial || !state.hasPartial {
		return nil
	}
	log.Partial = true
	return shared.Delete(ctx, log)
}

// finishUpload enqueues e again if the upload has failed or is outdated.
func (u *uploader) finishUpload(e *entry, log logstore.Log, state uploadState, err error) {
	u.store.mu.Lock()
	defer u.store.mu.Unlock()
	e.upload.isInFlight = false
	if hasEnded := log.Partial && !e.ended.IsZero(); err != nil || hasEnded || e.upload.isDiscarded != state.isDiscarded {
		// A failed upload is not urgent, so that it blocks no other.
		if isEvicted := !e.ended.IsZero() && e.element == nil; !isEvicted || e.upload.isDiscarded {
			u.enqueue(e, err == nil)
		}
	}
	if err != nil || state.isDiscarded {
		return
	}
	if state.time.IsZero() {
		u.unsweptFiles++
	}
	u.unsweptBytes += log.Size - state.size
	e.upload.size, e.upload.time = log.Size, time.Now()
	if config := &u.store.config; u.unsweptBytes > config.MaxTotal/10 || u.unsweptFiles > config.MaxFiles/10 {
		u.unsweptBytes, u.unsweptFiles = 0, 0
		u.sweepRequest.Send()
	}
}

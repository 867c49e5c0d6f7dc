// Package audit is the controller that records the edits of operator keys for which their writer stored no audit
// entry, as etcdctl does not. It replays etcd's history from a stored cursor, so an edit needs no leader at its time.
package audit

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/election"
	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
)

const (
	// maxCursorLag is how many revisions without an edit make a cursor advance. etcd scans all revisions after the
	// cursor, of any key, to start the next leader's watch.
	maxCursorLag = 1000
	// cursorInterval is how often an idle recorder checks that lag.
	cursorInterval = time.Minute
	// maxEditsPerWrite keeps a write within etcd's request limit.
	maxEditsPerWrite = 40
)

// Controller runs one recorder for each range of operator keys, since separate watches have no mutual order.
type Controller struct{}

// Run implements [election.Controller].
func (Controller) Run(ctx context.Context, env election.Env) {
	reg := env.Term.Registry()
	var recorders sync.WaitGroup
	for name, prefix := range map[string]string{
		"config": reg.Prefixes.Config, "pools": reg.PoolsKey(), "disabled": reg.DisabledKey(""), "shutdown": reg.ShutdownKey(""),
	} {
		r := &recorder{term: env.Term, reg: reg, prefix: prefix, cursorKey: reg.AuditCursorKey(name), report: env.NewReporter("audit of " + name + " keys")}
		recorders.Go(func() { r.run(ctx) })
	}
	recorders.Wait()
}

// recorder records the edits under one prefix. Each write also replaces its cursor by compare-and-swap, so an edit is
// recorded once whichever leader or attempt succeeds.
type recorder struct {
	term              *registry.Term
	reg               *registry.Registry
	prefix, cursorKey string
	report            func(error)

	cursor    record.AuditCursor
	cursorRev int64 // of cursorKey
}

func (r *recorder) run(ctx context.Context) {
	stream := ctx
	for delay := range backoff.Attempts(ctx) {
		start := time.Now()
		if err := r.recordEdits(stream); ctx.Err() == nil && !errors.Is(err, errCursorChanged) && !errors.Is(err, etcdkv.ErrFenced) {
			r.report(err)
		}
		if stream = etcdkv.WithNewStream(ctx); time.Since(start) > etcdkv.CallTimeout {
			delay.Reset()
		}
	}
}

// recordEdits returns only with an error.
func (r *recorder) recordEdits(ctx context.Context) error {
	if err := r.loadCursor(ctx); err != nil {
		return err
	}
	for {
		if err := r.followHistory(ctx); !errors.Is(err, etcdkv.ErrCompacted) {
			return err
		}
		compactRev, err := r.findCompactRevision(ctx)
		if err == nil {
			err = r.recordNetChanges(ctx, compactRev)
		}
		if err != nil {
			return err
		}
	}
}

// loadCursor reads the cursor, and creates it if there is none.
func (r *recorder) loadCursor(ctx context.Context) error {
	resp, err := r.reg.KV.Get(ctx, r.cursorKey)
	if err != nil {
		return err
	}
	r.cursor, r.cursorRev = record.AuditCursor{}, 0
	for _, kv := range resp.Kvs {
		stored, err := etcdkv.Decode[record.AuditCursor](kv)
		if err != nil {
			return fmt.Errorf("%w; delete the key", err)
		}
		if r.cursor, r.cursorRev = *stored, kv.ModRevision; stored.Rev >= kv.ModRevision { // copied from another etcd
			r.cursor.Rev = 0
		}
	}
	if r.cursor.Rev != 0 {
		return nil
	}
	// Start before the oldest instance joined, since it may have consumed a trigger key.
	oldest, err := r.reg.KV.Get(ctx, r.reg.LiveKey(""), clientv3.WithFirstCreate()...)
	if err != nil {
		return err
	}
	startRev := oldest.Header.Revision
	for _, kv := range oldest.Kvs {
		startRev = max(kv.CreateRevision, startRev-maxCursorLag)
	}
	if err = r.recordNetChanges(ctx, startRev); errors.Is(err, etcdkv.ErrCompacted) {
		err = r.recordNetChanges(ctx, oldest.Header.Revision)
	}
	return err
}

// findCompactRevision returns the oldest revision that etcd has, which must be after the cursor.
func (r *recorder) findCompactRevision(ctx context.Context) (int64, error) {
	ctx, cancel := context.WithTimeout(ctx, etcdkv.CallTimeout)
	defer cancel()
	resp := <-r.reg.KV.Etcd.Watch(ctx, r.cursorKey, clientv3.WithRev(r.cursor.Rev+1))
	if resp.CompactRevision == 0 {
		return 0, fmt.Errorf("reading etcd's compaction revision: %w", r.reg.KV.WrapError(cmp.Or(resp.Err(), ctx.Err(), etcdkv.ErrCompacted)))
	}
	return resp.CompactRevision, nil
}

// followHistory records the edits after the cursor, until an error.
func (r *recorder) followHistory(ctx context.Context) error {
	var dispatcher sync.WaitGroup
	defer dispatcher.Wait()
	ctx, cancel := context.WithCancel(clientv3.WithRequireLeader(ctx))
	defer cancel()
	startRev, skipCount := r.cursor.Rev, r.cursor.Skip
	events, err := r.reg.KV.Watch(ctx, cancel, etcdkv.Prefix(r.prefix), clientv3.WithRev(startRev+1))
	if err != nil {
		return err
	}
	updates, ended := make(chan etcdkv.Update), make(chan error, 1)
	watcher := etcdkv.ListWatcher{Client: r.reg.KV, Ranges: []etcdkv.Range{etcdkv.Prefix(r.prefix)}, Apply: func(update etcdkv.Update) bool {
		select {
		case updates <- update:
			return true
		case <-ctx.Done():
			return false
		}
	}}
	dispatcher.Go(func() { ended <- watcher.DispatchEvents(ctx, etcdkv.Watches{events}, startRev) })
	r.report(nil)

	ticker := time.NewTicker(r.reg.KV.ScaleInterval(cursorInterval))
	defer ticker.Stop()
	// idleRev is etcd's revision at the last tick, if no event has arrived since. A watch that stays silent for a
	// whole interval, and passes its health checks, has delivered that revision.
	var idleRev int64
	for err == nil {
		select {
		case err = <-ended:
		case update := <-updates:
			err = r.recordUpdate(ctx, update, skipCount)
			idleRev, skipCount = 0, 0
		case <-ticker.C:
			if err = r.advanceCursor(ctx, idleRev); err == nil {
				_, idleRev, err = r.reg.KV.Read(ctx, etcdkv.Key(r.cursorKey))
			}
		}
	}
	return err
}

// recordUpdate records the edits in update, except for the first skipCount.
func (r *recorder) recordUpdate(ctx context.Context, update etcdkv.Update, skipCount int) error {
	edits := r.selectEdits(update.Events)
	if len(edits) <= skipCount {
		return r.advanceCursor(ctx, update.Rev)
	}
	for start := skipCount; start < len(edits); start += maxEditsPerWrite {
		end := min(start+maxEditsPerWrite, len(edits))
		cursorRev, skip := update.Rev, 0
		if end < len(edits) { // the next edit may be of the same revision
			cursorRev = edits[end].rev - 1
			skip = end - slices.IndexFunc(edits, func(e edit) bool { return e.rev > cursorRev })
		}
		if err := r.markAuditedEdits(ctx, edits[start:end]); err != nil {
			return err
		}
		if err := r.storeEdits(ctx, edits[start:end], cursorRev, skip); err != nil {
			return err
		}
	}
	return nil
}

// advanceCursor moves the cursor to rev, if it lags by more than maxCursorLag.
func (r *recorder) advanceCursor(ctx context.Context, rev int64) error {
	if rev-r.cursor.Rev <= maxCursorLag {
		return nil
	}
	return r.storeEdits(ctx, nil, rev, 0)
}

// errCursorChanged follows a write whose outcome was unknown, or an operator's deletion of the cursor.
var errCursorChanged = errors.New("the cursor has changed since it was read")

// storeEdits stores the entries of the edits that have none, with a cursor of rev and skip.
func (r *recorder) storeEdits(ctx context.Context, edits []edit, rev int64, skip int) error {
	write, cursor := &etcdkv.Write{}, r.cursor
	cursor.Rev, cursor.Skip = rev, skip
	write.Guard(etcdkv.ModifiedAt(r.cursorKey, r.cursorRev))
	write.Put(r.cursorKey, record.Encode(&cursor))
	for i, e := range edits {
		var value string
		if !e.isAudited {
			entry, err := r.describeEdit(ctx, e)
			if err != nil {
				return err
			}
			value = r.reg.AddLateAuditEntry(write, entry, e.rev)
		}
		// A transaction can write a key only once.
		if !r.reg.HasLastEdit(e.key) || slices.ContainsFunc(edits[i+1:], func(later edit) bool { return later.key == e.key }) {
			continue
		}
		// The guards preserve the entry of a later command.
		if lastEditKey := r.reg.LastEditKey(e.key); e.isDelete {
			write.Ops = append(write.Ops, clientv3.OpTxn([]clientv3.Cmp{etcdkv.CreatedAt(e.key, 0)}, []clientv3.Op{clientv3.OpDelete(lastEditKey)}, nil))
		} else if !e.isAudited {
			write.Ops = append(write.Ops, clientv3.OpTxn([]clientv3.Cmp{etcdkv.ModifiedAt(e.key, e.rev)}, []clientv3.Op{clientv3.OpPut(lastEditKey, value)}, nil))
		}
	}
	applied, writeRev, err := r.term.Apply(ctx, write)
	if applied == 0 {
		return cmp.Or(err, errCursorChanged)
	}
	r.cursor, r.cursorRev = cursor, writeRev
	if len(edits) > 0 { // audited edits count too, since an instance that stores an entry does not trim
		r.reg.TrimAuditLogIfDue(ctx, len(edits))
	}
	return nil
}

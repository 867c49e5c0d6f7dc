package backup

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
)

// ErrNotEmpty means that the target of a restore has keys, and is not that of an unfinished restore.
var ErrNotEmpty = errors.New("the namespace is not empty")

const (
	// keyOverhead is the approximate number of bytes that etcd stores for a key in addition to the key and the value.
	keyOverhead = 100
	// maxTimerGroupBytes keeps a group of timers well within one transaction.
	maxTimerGroupBytes = 256 << 10
	// minTokenGap is more revisions than the source can have had since the backup.
	minTokenGap = 1_000_000_000_000
)

// restorer writes a backup's entries in their order.
type restorer struct {
	reg         *registry.Registry
	restoration record.Restoration
	// rev is that of the last transaction. Each one rewrites the restoration's key, if that is unchanged, so a
	// concurrent restore or a delayed write fails.
	rev int64

	boundaries []int64 // those that have not been reached
	newRevs    map[int64]int64

	batch etcdkv.Batch
	// group has the keys of one revision of the source, groupRev. They stay in one transaction.
	group    etcdkv.Write
	groupRev int64
}

// Restore verifies the whole file, and then loads it into the namespace of reg. It replaces what an unfinished
// restore has left there.
func Restore(ctx context.Context, reg *registry.Registry, file io.ReadSeeker) (Summary, error) {
	if err := registry.CheckReason(registry.GetReason(ctx)); err != nil {
		return Summary{}, err
	}
	var head *header
	summary, err := readFile(file, func(h *header) { head = h }, func(*entry) error { return context.Cause(ctx) })
	if err != nil {
		return summary, err
	}
	r := &restorer{reg: reg, boundaries: head.Boundaries, newRevs: map[int64]int64{}, batch: etcdkv.Batch{MaxLeafOps: reg.KV.MaxLeafOps()}}
	if err := r.begin(ctx, summary); err != nil {
		return summary, err
	}
	if _, err = file.Seek(0, io.SeekStart); err == nil {
		_, err = readFile(file, func(*header) {}, func(e *entry) error { return r.addEntry(ctx, e) })
	}
	if err == nil {
		err = r.finish(ctx, head.MaxToken, summary)
	}
	if err != nil {
		return summary, fmt.Errorf("the restore is unfinished, and no job runs until it is repeated: %w", err)
	}
	return summary, nil
}

// begin marks the namespace as being restored, and leaves no other key in it.
func (r *restorer) begin(ctx context.Context, summary Summary) error {
	previous, previousRev, err := r.reg.ReadRestoration(ctx)
	if err != nil {
		return err
	}
	key, all := r.reg.RestorationKey(), etcdkv.Prefix(r.reg.Prefixes.Namespace)
	guard := etcdkv.UnchangedSince(all.From, all.To, 0)
	isRepeat := registry.CheckRestored(previous) != nil
	if isRepeat {
		guard = etcdkv.ModifiedAt(key, previousRev)
	}
	// The check is advisory, so an etcd that does not report its size is accepted.
	neededBytes := summary.Bytes + summary.KeyCount*keyOverhead
	if status, err := r.reg.KV.GetStorageStatus(ctx); err == nil && !isRepeat && status.InUse+neededBytes > status.Quota/10*9 {
		return fmt.Errorf("the backup needs about %d bytes, and etcd uses %d of its quota of %d; raise the quota", neededBytes, status.InUse, status.Quota)
	}
	r.restoration = record.Restoration{Started: record.At(time.Now()), BackupTime: summary.Created}
	resp, err := r.reg.KV.TxnWithTimeout(ctx, time.Minute, []clientv3.Cmp{guard}, []clientv3.Op{
		clientv3.OpDelete(all.From, clientv3.WithRange(key)), clientv3.OpDelete(key+"\x00", clientv3.WithRange(all.To)),
		clientv3.OpPut(key, record.Encode(&r.restoration)),
	}, nil)
	if err != nil {
		return err
	}
	if !resp.Succeeded {
		return fmt.Errorf("namespace %q: %w; restore into a new namespace or a new etcd, before any instance starts there", r.reg.Namespace(), ErrNotEmpty)
	}
	r.rev = resp.Header.Revision
	return nil
}

func (r *restorer) addEntry(ctx context.Context, e *entry) error {
	if e.Rev != r.groupRev || e.Rev == 0 && (len(r.group.Ops) == r.batch.MaxLeafOps || r.group.Bytes > maxTimerGroupBytes) {
		if err := r.advance(ctx, e.Rev); err != nil {
			return err
		}
	}
	translated := *e
	if e.Rev != 0 {
		translated = translateEntry(*e, r.translateRevision)
	}
	r.group.PutBytes(append([]byte(r.reg.Prefixes.Namespace), translated.Key...), translated.Value)
	return nil
}

// translateRevision returns the new revision of a boundary. A value refers only to revisions before its own, except
// after an earlier restore of etcd itself has lowered them.
func (r *restorer) translateRevision(rev int64) int64 {
	if newRev, isReached := r.newRevs[rev]; isReached {
		return newRev
	}
	return r.rev
}

// advance ends the current group, and gives each boundary before nextRev its own transaction. Zero is after all.
func (r *restorer) advance(ctx context.Context, nextRev int64) error {
	if len(r.group.Ops) > 0 && !r.batch.Add(&r.group) {
		if err := r.commit(ctx); err != nil {
			return err
		}
		r.batch.Add(&r.group)
	}
	r.group.Reset()
	if r.groupRev = nextRev; nextRev == 0 {
		nextRev = math.MaxInt64
	}
	for len(r.boundaries) > 0 && r.boundaries[0] <= nextRev {
		if r.boundaries[0] == nextRev { // its keys come next, and must not join earlier ones
			if r.batch.Bytes == 0 {
				return nil
			}
			return r.commit(ctx)
		}
		if err := r.commit(ctx); err != nil {
			return err
		}
		r.newRevs[r.boundaries[0]], r.boundaries = r.rev, r.boundaries[1:]
	}
	return nil
}

func (r *restorer) commit(ctx context.Context) error {
	key := r.reg.RestorationKey()
	resp, err := r.reg.KV.Txn(ctx, []clientv3.Cmp{etcdkv.ModifiedAt(key, r.rev)}, append(r.batch.Ops(), clientv3.OpPut(key, record.Encode(&r.restoration))), nil)
	if err != nil {
		return err
	}
	if !resp.Succeeded {
		return errors.New("another restore has started in the namespace")
	}
	r.rev = resp.Header.Revision
	r.batch.Reset()
	return nil
}

func (r *restorer) finish(ctx context.Context, maxToken int64, summary Summary) error {
	if err := errors.Join(r.advance(ctx, 0), r.commit(ctx)); err != nil {
		return err
	}
	// The time orders the tokens of two restores of one backup, since no etcd commits once a microsecond.
	now := time.Now()
	r.restoration.Ended, r.restoration.Rev = record.At(now), r.rev
	r.restoration.TokenOffset = max(maxToken+minTokenGap, now.UnixMicro()) - r.rev
	if r.reg.Actor != nil {
		detail := fmt.Sprintf("backup of namespace %s at %v", summary.Namespace, summary.Created)
		entry, err := r.reg.NewCommandEntry(ctx, record.AuditEntry{Action: "restore", Detail: detail})
		if err != nil {
			return err
		}
		write := &etcdkv.Write{}
		r.reg.AddAuditEntry(write, entry)
		r.batch.Add(write)
	}
	return r.commit(ctx)
}

package itemstore

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
)

// Write is one item's pending change.
type Write struct {
	record.Change
	JobState *JobWriteState
	// ConfigRev is the Job.Rev from which a Guarded change was computed.
	ConfigRev int64
	// Acquire is set for the write that acquires an item. It applies only if the item's record is still at
	// Acquire.Rev.
	Acquire *Item
	// AllowBuffering allows the results to be buffered in a progress batch for a few fires.
	AllowBuffering bool
	// Tag is opaque to the writer.
	Tag int

	// Commit sets Applied and Rev.
	Applied bool
	Rev     int64

	buffered      record.CompactResults // the results in the item's row once the write has applied
	lateCommitRev int64
}

// WriterHooks report a writer's status to its owner.
type WriterHooks struct {
	// OnSessionLost is called once when the session has ended, before any further write is acknowledged.
	OnSessionLost func(error)
	// OnAttempt is called after each commit attempt.
	OnAttempt func(took time.Duration, bytes int, err error)
	// IsFenced, if set, reports whether the lease is no longer renewed. A commit that keeps failing is then
	// retried only until the lease has expired.
	IsFenced func() bool
}

// Writer commits an instance's changes in batched transactions. Each transaction compares the session's live key and
// its commit counter, so it applies at most once, and one with an unknown outcome can be resent. A Writer is not
// safe for concurrent use.
type Writer struct {
	reg           *registry.Registry
	session       *registry.Session
	hooks         WriterHooks
	now           func() time.Time
	encoder       record.Encoder
	progressBatch record.ProgressBatch // reused for encoding
	batchKeys     batchKeyPool

	commits int64
	rev     int64 // of the last commit
	pages   int64
	lost    bool
}

// NewWriter returns a writer. A session must have only one.
func NewWriter(session *registry.Session, now func() time.Time, hooks WriterHooks) *Writer {
	return &Writer{reg: session.Registry(), session: session, hooks: hooks, now: now}
}

// Commit stores writes, at most one for each item, and passes each to acknowledge once its outcome is known. It
// retries until ctx ends, after which the writer must not be used.
func (w *Writer) Commit(ctx context.Context, writes []*Write, acknowledge func([]*Write)) error {
	jobStates := groupByJob(writes)
	p := commitStatePool.Get().(*commitState)
	p.MaxLeafOps, p.acknowledge = w.reg.KV.MaxLeafOps(), acknowledge
	emit := func(g *group) error { return w.pack(ctx, p, g) }
	for _, h := range jobStates {
		h.pending = slices.DeleteFunc(h.pending, func(write *Write) bool {
			fits := h.fitsRow(write, len(jobStates) >= minJobsPerBatch)
			if fits {
				p.rows[h.bucket] = append(p.rows[h.bucket], write)
			}
			return fits
		})
		if err := w.encode(h, emit); err != nil {
			return err
		}
		h.pending = nil
	}
	for bucket, rows := range p.rows {
		for writes := range slices.Chunk(rows, p.MaxLeafOps) {
			if err := emit(w.newBatchGroup(bucket, writes)); err != nil {
				return err
			}
		}
		p.rows[bucket] = clearSlice(rows)
	}
	for len(p.groups) > 0 {
		if err := w.flush(ctx, p); err != nil {
			return err
		}
	}
	p.acknowledge = nil
	commitStatePool.Put(p)
	return nil
}

// groupByJob appends each write to its job's pending writes, and returns those jobs.
func groupByJob(writes []*Write) (jobStates []*JobWriteState) {
	for _, write := range writes {
		h := write.JobState
		if h.pending == nil {
			jobStates = append(jobStates, h)
		}
		h.pending = append(h.pending, write)
	}
	// etcd applies sorted keys much faster, since they share paths in its index.
	slices.SortFunc(jobStates, func(a, b *JobWriteState) int { return strings.Compare(a.job, b.job) })
	return jobStates
}

// commitState is the state of one Commit.
type commitState struct {
	etcdkv.Batch          // the transaction that is being filled
	groups       []*group // one for each write of the batch
	rows         [bucketCount][]*Write
	acknowledge  func([]*Write)
}

var commitStatePool = sync.Pool{New: func() any { return new(commitState) }}

func (w *Writer) pack(ctx context.Context, p *commitState, g *group) error {
	for !p.Add(&g.Write) {
		if err := w.flush(ctx, p); err != nil {
			return err
		}
	}
	p.groups = append(p.groups, g)
	return nil
}

// flush commits the current batch. A job that was rejected together with others is resent alone, since the failed
// guard may have been another job's.
func (w *Writer) flush(ctx context.Context, p *commitState) error {
	applied := make([]bool, len(p.groups))
	if !w.lost {
		if err := w.send(ctx, &p.Batch, p.groups, applied); err != nil {
			return err
		}
	}
	var resend []*group
	var acknowledged, orphans []*Write
	for i, g := range p.groups {
		if applied[i] {
			w.recordApplied(g)
		} else if !w.lost && (g.batchKey != nil || p.SharesLeaf(i)) {
			resend = append(resend, w.splitByJob(g)...)
			continue
		}
		for _, write := range g.writes {
			write.Applied, write.Rev = applied[i], w.rev
			if w.lost && !applied[i] && !write.Guarded && write.Acquire == nil {
				orphans = append(orphans, write)
			}
		}
		acknowledged = append(acknowledged, g.writes...)
		g.free()
	}
	p.Reset()
	p.groups = clearSlice(p.groups)
	if err := w.retry(ctx, 0, func(time.Duration) error { return w.commitAfterLeaseLoss(ctx, orphans) }); err != nil {
		return err
	}
	if len(acknowledged) > 0 {
		p.acknowledge(acknowledged)
	}
	for _, g := range resend {
		if err := w.pack(ctx, p, g); err != nil {
			return err
		}
	}
	return nil
}

// splitByJob returns the writes of g as groups whose guards belong to one job each.
func (w *Writer) splitByJob(g *group) (alone []*group) {
	if g.batchKey == nil {
		g.Mergeable = false
		return []*group{g}
	}
	w.batchKeys.release(g.batchKey, len(g.writes))
	for _, write := range g.writes {
		own := w.newGroup(write.JobState)
		w.addRecord(own, write)
		w.finishGroup(own).Mergeable = false
		alone = append(alone, own)
	}
	g.free()
	return alone
}

// retry calls attempt until it succeeds. The timeout starts short, to skip an unresponsive member, and grows, to let
// a slow etcd finish.
func (w *Writer) retry(ctx context.Context, bytes int, attempt func(timeout time.Duration) error) error {
	timeout := time.Second
	return backoff.Retry{}.Do(ctx, func() error {
		start := time.Now()
		err := attempt(timeout)
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		if err != nil || bytes > 0 {
			w.hooks.OnAttempt(time.Since(start), bytes, err)
		}
		timeout = min(2*timeout, 2*etcdkv.CallTimeout)
		return err
	})
}

// send commits a batch and sets applied for each of its groups.
func (w *Writer) send(ctx context.Context, b *etcdkv.Batch, groups []*group, applied []bool) error {
	s := w.session
	guards := []clientv3.Cmp{s.LiveGuard(), clientv3.Compare(clientv3.Version(s.CommitsKey()), "=", w.commits)}
	then := append(b.Ops(), clientv3.OpPut(s.CommitsKey(), strconv.FormatInt(w.commits+1, 10), s.WithLease()))
	if slices.ContainsFunc(groups, (*group).releases) {
		then = append(then, clientv3.OpPut(w.reg.ReleasedKey(s.ID), "", s.WithLease()))
	}
	otherwise := []clientv3.Op{clientv3.OpGet(w.reg.LiveKey(s.ID)), clientv3.OpGet(s.CommitsKey())}

	return w.retry(ctx, b.Bytes, func(timeout time.Duration) error {
		resp, err := w.reg.KV.TxnWithTimeout(ctx, timeout, guards, then, otherwise)
		switch {
		case errors.Is(err, rpctypes.ErrLeaseNotFound):
			w.markSessionLost(registry.ErrLeaseGone)
			return w.resolveUnknownCommit(ctx, groups, applied)
		case err != nil && w.isLeaseExpired(ctx):
			w.markSessionLost(etcdkv.ErrFenced)
			return w.resolveUnknownCommit(ctx, groups, applied)
		case err != nil:
			return err
		case resp.Succeeded:
			for i := range groups {
				applied[i] = b.Applied(resp.Responses, i)
			}
			w.recordCommit(resp.Header.Revision)
			return nil
		}
		live, commits := resp.Responses[0].GetResponseRange().GetKvs(), resp.Responses[1].GetResponseRange().GetKvs()
		switch {
		case len(live) == 0 || live[0].Lease != s.Lease:
			w.markSessionLost(etcdkv.ErrFenced)
		case len(commits) == 0 || commits[0].Version != w.commits+1:
			w.markSessionLost(etcdkv.ErrRestored)
		}
		if err := w.resolveUnknownCommit(ctx, groups, applied); err != nil || w.lost {
			return err
		}
		for i, g := range groups { // an earlier attempt has applied
			applied[i] = applied[i] || len(g.Guards) == 0
		}
		w.recordCommit(commits[0].ModRevision)
		return nil
	})
}

// isLeaseExpired reports whether the session is fenced and its live key is known to be gone.
func (w *Writer) isLeaseExpired(ctx context.Context) bool {
	if w.hooks.IsFenced == nil || !w.hooks.IsFenced() {
		return false
	}
	s := w.session
	live, err := w.reg.KV.Get(ctx, w.reg.LiveKey(s.ID))
	return err == nil && (len(live.Kvs) == 0 || live.Kvs[0].Lease != s.Lease)
}

func (w *Writer) recordCommit(rev int64) {
	w.commits, w.rev = w.commits+1, rev
	w.session.SetRevision(rev)
}

func (w *Writer) markSessionLost(err error) {
	if !w.lost {
		w.lost = true
		w.hooks.OnSessionLost(err)
	}
}

// resolveUnknownCommit sets applied for the groups of an unacknowledged commit, by reading their records.
func (w *Writer) resolveUnknownCommit(ctx context.Context, groups []*group, applied []bool) error {
	var keys []etcdkv.Range
	var values [][]byte
	var owner []int
	for i, g := range groups {
		for _, op := range g.verificationOpIndexes {
			keys, values, owner = append(keys, etcdkv.Key(string(g.Ops[op].KeyBytes()))), append(values, g.Ops[op].ValueBytes()), append(owner, i)
		}
	}
	found, _, err := w.reg.KV.Read(ctx, keys...)
	before := w.rev
	for i, kvs := range found {
		if len(kvs) > 0 && kvs[0].ModRevision > before && bytes.Equal(kvs[0].Value, values[i]) {
			applied[owner[i]], w.rev = true, kvs[0].ModRevision
		}
	}
	return err
}

// commitAfterLeaseLoss stores writes after the session has ended, for each item that has no new holder. Otherwise a
// run that finished as the lease expired would run again. It marks every write as applied, since the others cannot
// be retried.
func (w *Writer) commitAfterLeaseLoss(ctx context.Context, writes []*Write) error {
	if len(writes) == 0 {
		return nil
	}
	reg := w.reg
	var queries []Query
	queryOf := map[*JobWriteState]int{}
	for _, write := range writes {
		h := write.JobState
		if _, asked := queryOf[h]; !asked {
			queryOf[h], queries = len(queries), append(queries, Query{Job: h.job, Count: h.count})
		}
		queries[queryOf[h]].Items = append(queries[queryOf[h]].Items, write.Item)
	}
	found, _, err := Read(ctx, reg, queries...)
	if err != nil {
		return err
	}
	var guardedWrites []*etcdkv.Write
	for _, write := range writes {
		write.Applied = true
		stored := found[queryOf[write.JobState]][write.Item]
		if stored.Unreadable != nil || stored.Lease != w.session.Lease {
			continue
		}
		if write.lateCommitRev != 0 && write.lateCommitRev != stored.Rev {
			continue // an earlier attempt has applied
		}
		write.lateCommitRev = stored.Rev
		compared := *write
		compared.Acquire = stored
		// An unacknowledged commit may have stored these results in a progress batch that has been flushed and
		// deleted since.
		compared.Results = slices.DeleteFunc(slices.Clone(write.Results), func(result record.Result) bool {
			return result.Request == "" && stored.HasEnded(result.Fire)
		})
		g := w.newGroup(write.JobState)
		w.addRecord(g, &compared)
		guardedWrites = append(guardedWrites, &w.finishGroup(g).Write)
	}
	_, _, err = reg.KV.Apply(ctx, nil, guardedWrites...)
	return err
}

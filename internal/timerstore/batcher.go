package timerstore

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
)

const (
	// maxWorkers is the number of concurrent transactions. More would make each one smaller.
	maxWorkers = 3
	// A worker takes up to maxBatchSize mutations at once, or about maxBatchBytes.
	maxBatchSize, maxBatchBytes = 1024, 2 << 20
)

// errUnchanged is the result of a mutation that needs no write. Its caller gets nil.
var errUnchanged = errors.New("the timer is unchanged")

// mutation is a compare-and-swap of one timer.
type mutation struct {
	id        string
	partition int             // set only for a Set
	size      int             // the approximate number of bytes that a Set adds to etcd
	results   []record.Result // for the ledger; apply sets them
	// apply modifies the resolved timer, which is zero if it does not exist. It is called again after a conflict.
	apply func(*Snapshot) error
	// skipRead assumes that the timer does not exist, so that a new timer costs one round trip.
	skipRead    bool
	isSet       bool
	isCancelled bool
	// deletesUnreadable deletes a record that does not decode, in place of calling apply.
	deletesUnreadable bool
	// hasAuditEntry is set if the mutation's current write includes its call's entry.
	hasAuditEntry bool
	call          *call
}

// call is the mutations of one caller.
type call struct {
	ctx       context.Context
	isBulk    bool
	remaining atomic.Int64
	result    chan error // receives the first error, or nil once all mutations have applied
	// auditEntry is set for an operator's command, until a write has stored it.
	auditEntry atomic.Pointer[record.AuditEntry]
}

// batcher lets concurrent callers share transactions.
type batcher struct {
	mu sync.Mutex
	// queues has the mutations of single calls and of bulk calls, so that a Cancel does not wait for a SetBatch.
	queues      [2][]*mutation
	workerCount int
}

// mutate applies mutations, which have distinct ids. After an error, any of them may have applied. If the registry
// has an Actor, an audit entry for the command "timer <verb>" is stored with the first that changes a timer.
func (s *Store) mutate(ctx context.Context, verb, detail string, mutations ...*mutation) error {
	if len(mutations) == 0 {
		return nil
	}
	ctx, cancel := context.WithCancel(ctx) // after an error, the workers drop the remaining mutations
	defer cancel()
	c := &call{ctx: ctx, isBulk: len(mutations) > 1, result: make(chan error, 1)}
	c.remaining.Store(int64(len(mutations)))
	isAudited := s.Registry.Actor != nil
	if isAudited {
		entry, err := s.newAuditEntry(ctx, verb, detail, mutations)
		if err != nil {
			return err
		}
		c.auditEntry.Store(&entry)
	}
	for _, m := range mutations {
		// A write that skips the read fails if the timer exists, and must not be the one that has the entry.
		m.call, m.skipRead = c, m.skipRead && !isAudited
	}
	s.enqueue(mutations)
	select {
	case err := <-c.result:
		if isAudited && err == nil && c.auditEntry.Load() == nil {
			s.Registry.TrimAuditLogIfDue(ctx, 1)
		}
		return err
	case <-ctx.Done():
		return s.WrapError(mutations[0].id, context.Cause(ctx))
	}
}

func (s *Store) enqueue(mutations []*mutation) {
	b := &s.batcher
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, m := range mutations {
		if m.call.isBulk {
			b.queues[1] = append(b.queues[1], m)
		} else {
			b.queues[0] = append(b.queues[0], m)
		}
	}
	for n := 0; n < len(mutations) && b.workerCount < maxWorkers; n += maxBatchSize {
		b.workerCount++
		go func() {
			for batch := b.takeBatch(); batch != nil; batch = b.takeBatch() {
				s.enqueue(s.processBatch(batch))
			}
		}()
	}
}

// takeBatch alternates between the queues. It returns nil if both are empty, and the worker must then exit.
func (b *batcher) takeBatch() []*mutation {
	b.mu.Lock()
	defer b.mu.Unlock()
	size := min(len(b.queues[0])+len(b.queues[1]), maxBatchSize)
	if size == 0 {
		b.queues, b.workerCount = [2][]*mutation{}, b.workerCount-1
		return nil
	}
	batch := make([]*mutation, 0, size)
	for turn, byteCount := 0, 0; len(batch) < size && byteCount < maxBatchBytes; turn++ {
		if queue := b.queues[turn%2]; len(queue) > 0 {
			batch, byteCount = append(batch, queue[0]), byteCount+queue[0].size
			queue[0], b.queues[turn%2] = nil, queue[1:]
		}
	}
	return batch
}

func (s *Store) finishMutation(m *mutation, err error) {
	if errors.Is(err, errUnchanged) {
		m.isCancelled, err = false, nil
	}
	if err != nil || m.call.remaining.Add(-1) == 0 {
		select {
		case m.call.result <- s.WrapError(m.id, err):
		default:
		}
	}
}

// processBatch attempts each mutation once, and returns those that must be attempted again.
func (s *Store) processBatch(batch []*mutation) (retries []*mutation) {
	ctx := context.Background() // the batch has many callers, and each RPC has a timeout
	isTaken := make(map[string]bool, len(batch))
	var readIDs []string
	batch = slices.DeleteFunc(batch, func(m *mutation) bool {
		switch {
		case m.call.ctx.Err() != nil:
			return true
		case isTaken[m.id]: // a transaction can write a key only once
			retries = append(retries, m)
			return true
		case !m.skipRead:
			readIDs = append(readIDs, m.id)
		}
		isTaken[m.id] = true
		return false
	})
	found, readErr := s.readTimers(ctx, readIDs)
	if slices.ContainsFunc(batch, func(m *mutation) bool { return m.isSet }) {
		s.refreshUsage(ctx)
	}
	var writes []*etcdkv.Write
	var writers []*mutation
	for _, m := range batch {
		if !m.skipRead && readErr != nil {
			s.finishMutation(m, readErr)
			continue
		}
		switch write, err := s.buildMutationWrite(m, found); {
		case err == nil:
			writes, writers = append(writes, write), append(writers, m)
		case m.skipRead: // the error may not apply to an existing timer
			m.skipRead, retries = false, append(retries, m)
		default:
			s.finishMutation(m, err)
		}
	}
	applied, err := s.commitMutations(ctx, writers, writes)
	for i, m := range writers {
		s.quota.release(m.size, i >= len(applied) || applied[i])
		switch {
		case i >= len(applied):
			s.finishMutation(m, err)
		case applied[i]:
			if m.hasAuditEntry {
				m.call.auditEntry.Store(nil)
			}
			s.finishMutation(m, nil)
		default:
			m.skipRead, retries = false, append(retries, m)
		}
	}
	return retries
}

func (s *Store) buildMutationWrite(m *mutation, found *readResult) (*etcdkv.Write, error) {
	current, watermarks := &Snapshot{ID: m.id}, &Watermarks{}
	if !m.skipRead {
		var err error
		if current, watermarks, err = found.decodeTimer(m.id); err != nil {
			return s.buildUnreadableWrite(m, found.timers[m.id], err)
		}
	}
	next := current.Resolve(watermarks)
	if err := m.apply(next); err != nil {
		return nil, err
	}
	if m.isSet {
		if err := s.quota.reserve(m.size, current.Rev == 0); err != nil {
			return nil, err
		}
	}
	write := s.Keys.BuildWrite(current, watermarks, next)
	if write.Mergeable = m.skipRead; m.results != nil {
		s.AddLedgerPage(write, LedgerWriter{}, m.id, m.results, m.results[0].Ended)
	}
	return write, nil
}

// buildUnreadableWrite handles the error of decodeTimer for the record stored.
func (s *Store) buildUnreadableWrite(m *mutation, stored *mvccpb.KeyValue, err error) (*etcdkv.Write, error) {
	if decodeErr, ok := errors.AsType[*etcdkv.DecodeError](err); !ok || decodeErr.Key != string(stored.Key) {
		return nil, err
	}
	if !m.deletesUnreadable {
		return nil, fmt.Errorf("%w; cancel the timer to delete it", err)
	}
	write := etcdkv.DeleteUnchanged(string(stored.Key), stored.ModRevision)
	write.Delete(s.Keys.getFailureKey(m.id))
	return write, nil
}

// Commit sends writes in as few transactions as fit, under fence and only while the queue's job is not deleted. It
// returns whether each write passed its guards, and the revision of the last that did. After an error, applied omits
// the writes whose outcome is unknown. The error is etcdkv.ErrFenced if fence is set and a condition failed.
func (s *Store) Commit(ctx context.Context, fence []clientv3.Cmp, writes []*etcdkv.Write) (applied []bool, rev int64, err error) {
	kv := s.Registry.KV
	guards := append(slices.Clip(fence), etcdkv.CreatedAt(s.Registry.ConfigKey(s.Queue, record.KeyDeleted), 0))
	// Old servers check permissions only at the top level. This delete matches no key, and makes them reject a
	// read-only user.
	permissionCheck := []clientv3.Op{clientv3.OpDelete(string(s.Keys))}
	for len(applied) < len(writes) {
		batch, size := etcdkv.Batch{MaxLeafOps: kv.MaxLeafOps()}, 0
		for len(applied)+size < len(writes) && batch.Add(writes[len(applied)+size]) {
			size++
		}
		resp, err := kv.Txn(ctx, guards, batch.Ops(), permissionCheck)
		switch {
		case err != nil:
			return applied, rev, err
		case !resp.Succeeded && len(fence) > 0:
			return applied, rev, etcdkv.ErrFenced
		case !resp.Succeeded:
			return applied, rev, ErrQueueDeleted
		}
		s.quota.recordWrites(size, batch.Bytes)
		for i := range size {
			if applied = append(applied, batch.Applied(resp.Responses, i)); applied[len(applied)-1] {
				rev = resp.Header.Revision
			}
		}
	}
	return applied, rev, nil
}

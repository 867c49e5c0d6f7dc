package memetcd

import (
	"bytes"
	"cmp"
	"iter"
	"slices"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
)

// keyRange is etcd's pair of key and range_end. An empty end selects the one key, and an end of
// "\x00" selects every key from key on.
type keyRange struct{ key, end []byte }

func (r keyRange) isUnbounded() bool { return string(r.end) == "\x00" }

func (r keyRange) contains(key []byte) bool {
	if len(r.end) == 0 {
		return bytes.Equal(key, r.key)
	}
	return bytes.Compare(key, r.key) >= 0 && (r.isUnbounded() || bytes.Compare(key, r.end) < 0)
}

// keyHistory is the versions of one key, oldest first. It is never empty. A KeyValue is immutable,
// and one with a zero Version is a tombstone.
type keyHistory []*mvccpb.KeyValue

// findVersion returns the index of the newest version as of revision, or -1.
func (h keyHistory) findVersion(revision int64) int {
	index, _ := slices.BinarySearchFunc(h, revision+1, func(kv *mvccpb.KeyValue, revision int64) int {
		return cmp.Compare(kv.ModRevision, revision)
	})
	return index - 1
}

// store is a multi-version keyspace. All writes between two calls of commit share one revision.
type store struct {
	revision        int64 // of the last commit
	compactRevision int64
	hasCompacted    bool
	histories       []keyHistory    // sorted by key
	log             []*mvccpb.Event // since compactRevision, without PrevKv
	pendingCount    int             // of the events at the end of log that are not committed
	sizeBytes       int64           // of the keys and values in histories
}

// currentRevision includes the uncommitted writes.
func (s *store) currentRevision() int64 { return s.revision + int64(min(s.pendingCount, 1)) }

func (s *store) findKey(key []byte) (index int, found bool) {
	return slices.BinarySearchFunc(s.histories, key, func(h keyHistory, key []byte) int { return bytes.Compare(h[0].Key, key) })
}

// scan yields the keys that exist in keys as of revision, in ascending order.
func (s *store) scan(keys keyRange, revision int64) iter.Seq[*mvccpb.KeyValue] {
	return func(yield func(*mvccpb.KeyValue) bool) {
		first, _ := s.findKey(keys.key)
		for _, history := range s.histories[first:] {
			if !keys.contains(history[0].Key) {
				return
			}
			if index := history.findVersion(revision); index >= 0 && history[index].Version > 0 && !yield(history[index]) {
				return
			}
		}
	}
}

// get returns nil if key does not exist as of revision.
func (s *store) get(key []byte, revision int64) *mvccpb.KeyValue {
	for kv := range s.scan(keyRange{key: key}, revision) {
		return kv
	}
	return nil
}

// checkRevision returns an error if revision cannot be read.
func (s *store) checkRevision(revision int64) error {
	switch {
	case revision > s.revision:
		return rpctypes.ErrGRPCFutureRev
	case revision > 0 && revision < s.compactRevision:
		return rpctypes.ErrGRPCCompacted
	}
	return nil
}

func (s *store) put(key, value []byte, leaseID int64) {
	next := s.revision + 1
	kv := &mvccpb.KeyValue{Key: bytes.Clone(key), Value: bytes.Clone(value), Lease: leaseID, CreateRevision: next, ModRevision: next, Version: 1}
	if previous := s.get(key, next); previous != nil {
		kv.CreateRevision, kv.Version = previous.CreateRevision, previous.Version+1
	}
	s.appendEvent(mvccpb.Event_PUT, kv)
}

// deleteKeys takes the keys' current versions.
func (s *store) deleteKeys(kvs []*mvccpb.KeyValue) {
	for _, kv := range kvs {
		s.appendEvent(mvccpb.Event_DELETE, &mvccpb.KeyValue{Key: kv.Key, ModRevision: s.revision + 1})
	}
}

func (s *store) appendEvent(eventType mvccpb.Event_EventType, kv *mvccpb.KeyValue) {
	index, found := s.findKey(kv.Key)
	if !found {
		s.histories = slices.Insert(s.histories, index, nil)
	}
	s.histories[index] = append(s.histories[index], kv)
	s.log = append(s.log, &mvccpb.Event{Type: eventType, Kv: kv})
	s.pendingCount++
	s.sizeBytes += int64(len(kv.Key) + len(kv.Value))
}

// commit returns the events of the new revision. Without any, the revision does not advance.
func (s *store) commit() []*mvccpb.Event {
	events := s.log[len(s.log)-s.pendingCount:]
	s.revision, s.pendingCount = s.currentRevision(), 0
	return events
}

// listEvents returns the events of revision and of all later ones.
func (s *store) listEvents(revision int64) []*mvccpb.Event {
	first, _ := slices.BinarySearchFunc(s.log, revision, func(event *mvccpb.Event, revision int64) int {
		return cmp.Compare(event.Kv.ModRevision, revision)
	})
	return s.log[first:]
}

// compact discards what no read or watch at revision or later needs.
func (s *store) compact(revision int64) error {
	switch {
	case revision < 0, s.hasCompacted && revision <= s.compactRevision:
		return rpctypes.ErrGRPCCompacted
	case revision > s.revision:
		return rpctypes.ErrGRPCFutureRev
	}
	s.compactRevision, s.hasCompacted, s.log = revision, true, slices.Clone(s.listEvents(revision))
	for i, history := range s.histories {
		first := history.findVersion(revision)
		if first < 0 || history[first].Version == 0 {
			first++
		}
		for _, kv := range history[:first] {
			s.sizeBytes -= int64(len(kv.Key) + len(kv.Value))
		}
		s.histories[i] = slices.Delete(history, 0, first)
	}
	s.histories = slices.DeleteFunc(s.histories, func(h keyHistory) bool { return len(h) == 0 })
	return nil
}

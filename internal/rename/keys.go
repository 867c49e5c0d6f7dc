package rename

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strconv"
	"strings"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry/ledger"
)

// maxChunkKeys and maxChunkBytes bound the keys that are read and moved together.
const maxChunkKeys, maxChunkBytes = 256, 1 << 20

// boundariesDirectory is under the old name's ExecutionKey. It has a boundary for each revision that has been mapped.
const boundariesDirectory = "renaming/revisions/"

// boundary maps Rev to the revision of its own key. It is stored with the last of the keys that were written up to Rev.
//
// A request is identified by the revision of its key, to which other records refer. So each such revision gets its own
// transaction under the new name, and keeps its order relative to all other keys.
type boundary struct {
	record.Format
	Rev int64 `json:"rev"`
}

// indexEntry locates a key, so that sorting needs no value in memory.
type indexEntry struct {
	key, newKey string
	rev         int64
	bytes       int
}

// keyIndex is the keys of the old name that have yet to move.
type keyIndex struct {
	rev     int64        // of the read
	entries []indexEntry // sorted by rev
	// requests is by the revision that created them. They are copied, and deleted only by the commit, because the
	// leader deletes the parts of a missing request.
	requests map[int64][]*mvccpb.KeyValue
	// boundaries is the sorted revisions that are not in newRevs yet.
	boundaries []int64
	newRevs    map[int64]int64
}

// moveKeys moves every key but those that commit moves. It returns a revision at which no other was left.
func (m *mover) moveKeys(ctx context.Context) (emptyRev int64, err error) {
	for {
		index, err := m.readIndex(ctx)
		if err != nil {
			return 0, err
		}
		if len(index.entries)+len(index.boundaries) == 0 {
			return index.rev, nil
		}
		for len(index.entries)+len(index.boundaries) > 0 {
			if err := m.moveChunk(ctx, index); err != nil {
				return 0, err
			}
		}
	}
}

func (m *mover) readIndex(ctx context.Context) (*keyIndex, error) {
	reg := m.reg
	paused, rev, err := reg.KV.Read(ctx, etcdkv.Key(reg.ConfigKey(m.From, record.KeyPaused)))
	if err != nil {
		return nil, err
	}
	index := &keyIndex{rev: rev, requests: map[int64][]*mvccpb.KeyValue{}, newRevs: map[int64]int64{}}
	isBoundary := map[int64]bool{}
	newPrefixes := reg.ListStatePrefixes(m.To)
	for i, prefix := range reg.ListStatePrefixes(m.From) {
		if _, err := reg.KV.Scan(ctx, etcdkv.Prefix(prefix), rev, func(kv *mvccpb.KeyValue) {
			switch key := string(kv.Key); {
			case kv.Lease != 0 || m.isMovedByCommit(kv, paused[0]):
			case prefix == reg.RequestKey(m.From, ""):
				index.requests[kv.CreateRevision], isBoundary[kv.CreateRevision] = append(index.requests[kv.CreateRevision], kv), true
			case strings.HasPrefix(key, reg.ExecutionKey(m.From)+boundariesDirectory):
				if stored, err := etcdkv.Decode[boundary](kv); err == nil {
					index.newRevs[stored.Rev] = kv.ModRevision
				}
			default:
				m.translateRequestRevisions(m.From, key, kv.Value, func(rev int64) int64 { isBoundary[rev] = true; return rev })
				index.entries = append(index.entries, indexEntry{key, newPrefixes[i] + key[len(prefix):], kv.ModRevision, len(kv.Value)})
			}
		}); err != nil {
			return nil, err
		}
	}
	slices.SortStableFunc(index.entries, func(a, b indexEntry) int { return cmp.Compare(a.rev, b.rev) })
	index.boundaries = slices.DeleteFunc(slices.Sorted(maps.Keys(isBoundary)), func(rev int64) bool { return index.newRevs[rev] != 0 })
	return index, nil
}

// isMovedByCommit reports whether kv moves in the last transaction. paused has the old name's paused key, if that exists.
func (m *mover) isMovedByCommit(kv *mvccpb.KeyValue, paused []*mvccpb.KeyValue) bool {
	key := string(kv.Key)
	name, isExecution := strings.CutPrefix(key, m.reg.ExecutionKey(m.From))
	// The reason and the scope of a pause apply only while they have the revision of the paused key.
	describesPause := isExecution && !strings.Contains(name, "/") && len(paused) > 0 && paused[0].ModRevision == kv.ModRevision
	return describesPause || key == m.reg.StartOnKey(m.From) || key == ledger.SuccessesKey(m.reg, m.From)
}

// takeChunk removes and returns the next keys to move, and the boundary that follows them, or zero.
func (m *mover) takeChunk(index *keyIndex) (chunk []indexEntry, boundaryRev int64) {
	count := 0
	for bytes, isFull := 0, false; !isFull; count++ {
		if len(index.boundaries) > 0 && (count == len(index.entries) || index.entries[count].rev > index.boundaries[0]) {
			boundaryRev, index.boundaries = index.boundaries[0], index.boundaries[1:]
			break
		} else if count == len(index.entries) {
			break
		}
		bytes += index.entries[count].bytes
		// A workflow's runs are ordered by the revisions of their heads.
		isFull = count+1 == maxChunkKeys || bytes >= maxChunkBytes || isWorkflowHead(m.getPath(m.From, index.entries[count].key))
	}
	chunk, index.entries = index.entries[:count], index.entries[count:]
	return chunk, boundaryRev
}

func (m *mover) moveChunk(ctx context.Context, index *keyIndex) error {
	chunk, boundaryRev := m.takeChunk(index)
	keys := make([]etcdkv.Range, len(chunk))
	for i, entry := range chunk {
		keys[i] = etcdkv.Key(entry.key)
	}
	found, _, err := m.reg.KV.Read(ctx, keys...)
	if err != nil {
		return err
	}
	var writes []*etcdkv.Write
	for i, kvs := range found {
		// A key that has changed is in the next index.
		if len(kvs) > 0 && kvs[0].ModRevision == chunk[i].rev {
			writes = append(writes, m.buildMove(kvs[0], chunk[i].newKey, index.newRevs))
		}
	}
	if boundaryRev != 0 {
		writes = append(writes, m.buildBoundary(boundaryRev, index.requests[boundaryRev]))
	}
	rev, err := m.apply(ctx, writes...)
	if boundaryRev != 0 {
		index.newRevs[boundaryRev] = rev
	}
	return err
}

// buildMove returns the write that replaces kv with newKey. If that exists, kv is only deleted: an instance that
// started with the old name and a stale cache has then written it again, without its content.
func (m *mover) buildMove(kv *mvccpb.KeyValue, newKey string, newRevs map[int64]int64) *etcdkv.Write {
	newKey, value := m.translateRequestRevisions(m.To, newKey, kv.Value, func(rev int64) int64 { return cmp.Or(newRevs[rev], rev) })
	newKey, value = m.addFormerName(newKey, value, kv.ModRevision)
	write := etcdkv.DeleteUnchanged(string(kv.Key), kv.ModRevision)
	write.Ops = append(write.Ops, clientv3.OpTxn([]clientv3.Cmp{etcdkv.CreatedAt(newKey, 0)}, []clientv3.Op{clientv3.OpPut(newKey, string(value))}, nil))
	write.Bytes += 2*(len(newKey)+etcdkv.OpOverhead) + len(value)
	return write
}

// buildBoundary returns the write that maps rev, and copies the requests that were created at it.
func (m *mover) buildBoundary(rev int64, requests []*mvccpb.KeyValue) *etcdkv.Write {
	write, restoration := &etcdkv.Write{}, &m.Session.Restoration
	for _, kv := range requests {
		value := rewrite(kv.Value, func(request *record.Request) {
			request.MayRepeat = restoration.MayRepeat(&record.Run{Request: string(kv.Key), RequestRev: rev}, request)
		})
		write.Put(m.reg.RequestKey(m.To, strings.TrimPrefix(string(kv.Key), m.reg.RequestKey(m.From, ""))), string(value))
	}
	write.Put(m.reg.ExecutionKey(m.From)+boundariesDirectory+strconv.FormatInt(rev, 10), record.Encode(&boundary{Rev: rev}))
	return write
}

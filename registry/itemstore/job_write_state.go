package itemstore

import (
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/compact"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
)

const (
	// blockSize is how many consecutive items share a progress record.
	blockSize = 1024
	// minItemsPerProgressRecord is the number of held items below which a job uses progress batches, shared with
	// other jobs.
	minItemsPerProgressRecord = 4
	// maxBufferedResults is how many results such an item buffers before they are written to the ledger.
	maxBufferedResults = 8
)

// JobWriteState is a writer's state for the items that it holds under one count of a job. Only the goroutine that
// calls Commit accesses its fields.
type JobWriteState struct {
	job    string
	count  record.ShardEpoch
	prefix string // of its item keys
	bucket int
	items  compact.Map[int, *storedItemState]
	blocks map[int]map[int]record.Position // the content of each progress record

	pending   []*Write     // during a Commit
	config    clientv3.Cmp // the last guard on the job's config, cached because it allocates
	configRev int64
}

// NewJobState returns a state without items.
func (w *Writer) NewJobState(job string, count record.ShardEpoch) *JobWriteState {
	return &JobWriteState{
		job: job, count: count, prefix: w.reg.ItemsKey(job, count.Epoch), configRev: -1,
		bucket: getJobBucket(job),
	}
}

// storedItemState is the writer's copy of an item's state in etcd.
type storedItemState struct {
	fields   nonProgressFields
	batchKey *batchKey // has the item's current row; may be nil
	buffered record.CompactResults
}

// nonProgressFields is the part of an item's record that a Position cannot override.
type nonProgressFields struct {
	lease, turn int64
	lastFailure *record.Failure
	busyUntil   record.Time
	gap, early  record.Span
}

func getNonProgressFields(it *record.Item) nonProgressFields {
	return nonProgressFields{it.Lease, it.Turn, it.LastFailure, it.BusyUntil, it.Gap, it.Early}
}

func getPosition(it *record.Item) record.Position {
	pos := record.Position{Cursor: it.Cursor, LastSuccess: it.LastSuccess}
	if len(it.Open) > 0 {
		pos.Claim = it.Open[0].Fire
	}
	return pos
}

// partition splits the pending writes into those that fit a progress record, by block, and the others.
func (h *JobWriteState) partition() (progressWrites map[int][]*Write, others []*Write) {
	if h.items.Len() < minItemsPerProgressRecord {
		return nil, h.pending
	}
	progressWrites = map[int][]*Write{}
	for _, write := range h.pending {
		if it := h.items.Get(write.Item); it.changesOnlyProgress(write) && it.batchKey == nil {
			progressWrites[write.Item/blockSize] = append(progressWrites[write.Item/blockSize], write)
		} else {
			others = append(others, write)
		}
	}
	return progressWrites, others
}

// changesOnlyProgress reports whether a Position can represent every change of w to the item's record.
func (it *storedItemState) changesOnlyProgress(w *Write) bool {
	return w.Acquire == nil && it != nil && it.fields == getNonProgressFields(&w.Record) &&
		len(w.Parts)+len(w.Requests) == 0 && !w.SaveCheckpoint && (len(w.Record.Open) == 0 || hasOnlyFirstClaim(&w.Record))
}

// hasOnlyFirstClaim reports whether the item's only open run is the first claim of a scheduled fire.
func hasOnlyFirstClaim(it *record.Item) bool {
	return len(it.Open) == 1 && it.Open[0] == record.Run{Fire: it.Open[0].Fire, Claimed: true}
}

// configGuard holds while the job's config has no write after rev. Its range excludes spec and trigger, which take
// effect only through active.
func (h *JobWriteState) configGuard(reg *registry.Registry, rev int64) clientv3.Cmp {
	if h.configRev != rev {
		h.config, h.configRev = etcdkv.UnchangedSince(reg.ConfigKey(h.job, ""), reg.ConfigKey(h.job, record.KeySpec), rev), rev
	}
	return h.config
}

// recordApplied updates the writer's state with a group that has applied.
func (w *Writer) recordApplied(g *group) {
	if g.block != nil {
		g.jobState.recordProgress(g)
		return
	}
	for _, write := range g.writes {
		h := write.JobState
		it := h.items.Get(write.Item)
		if it == nil {
			it = &storedItemState{}
			h.items.Put(write.Item, it)
		} else if it.batchKey != nil {
			w.batchKeys.release(it.batchKey, 1)
		}
		*it = storedItemState{fields: getNonProgressFields(&write.Record), batchKey: g.batchKey, buffered: write.buffered}
		if delete(h.blocks[write.Item/blockSize], write.Item); write.Record.Holder == "" {
			h.items.Delete(write.Item)
		}
	}
}

func (h *JobWriteState) recordProgress(g *group) {
	if h.blocks == nil {
		h.blocks = map[int]map[int]record.Position{}
	}
	block := g.writes[0].Item / blockSize
	if h.blocks[block] == nil {
		h.blocks[block] = g.block
	}
	for _, write := range g.writes {
		h.blocks[block][write.Item] = g.block[write.Item]
	}
}

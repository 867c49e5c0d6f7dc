package itemstore

import (
	"slices"
	"time"

	"github.com/shardjob/shardjob/internal/model/record"
)

const (
	// minJobsPerBatch is how many jobs a commit needs before claims without results, and misfires, use progress
	// batches too. Below it the saving is small, and item records and the ledger are easier to inspect.
	minJobsPerBatch = 64
	// maxBufferedMisfireAge is the age up to which a misfire may be buffered. With one page for each misfire, a
	// lagging instance would increase its load on etcd and never catch up.
	maxBufferedMisfireAge = 10 * time.Second
)

// batchKey is the key of one of the writer's progress batches.
type batchKey struct {
	key         string
	bucket      int
	currentRows int // rows that no newer write has superseded
}

// batchKeyPool is a writer's progress batch keys. A put replaces the whole batch, so it needs a key without current
// rows. Reusing those keys bounds their number.
type batchKeyPool struct {
	free    [bucketCount][]*batchKey
	created [bucketCount]int
}

func (w *Writer) acquireBatchKey(bucket int) *batchKey {
	if spare := w.batchKeys.free[bucket]; len(spare) > 0 {
		w.batchKeys.free[bucket] = spare[:len(spare)-1]
		return spare[len(spare)-1]
	}
	w.batchKeys.created[bucket]++
	return &batchKey{key: bucketKey(w.reg, bucket) + formatSharedName(w.session.Lease, w.batchKeys.created[bucket]), bucket: bucket}
}

// release records that rowCount rows of key are superseded, or were never stored.
func (p *batchKeyPool) release(key *batchKey, rowCount int) {
	if key.currentRows -= rowCount; key.currentRows == 0 {
		p.free[key.bucket] = append(p.free[key.bucket], key)
	}
}

// fitsRow reports whether a row can represent every change of w. Its results can be buffered because the next fire
// is claimed, so another write follows soon.
func (h *JobWriteState) fitsRow(w *Write, hasManyJobs bool) bool {
	if h.items.Len() >= minItemsPerProgressRecord || !hasOnlyFirstClaim(&w.Record) {
		return false
	}
	it := h.items.Get(w.Item)
	if _, listed := h.blocks[w.Item/blockSize][w.Item]; listed || !it.changesOnlyProgress(w) {
		return false
	}
	if len(w.Results) == 0 {
		return hasManyJobs
	}
	for i := range w.Results {
		if !h.canBuffer(&w.Results[i], hasManyJobs) {
			return false
		}
	}
	return w.AllowBuffering && len(it.buffered)+len(w.Results) < maxBufferedResults
}

// canBuffer reports whether r may be buffered. Each bucket flushes at a different second, or all jobs would write
// their pages at the same fire.
func (h *JobWriteState) canBuffer(r *record.Result, hasManyJobs bool) bool {
	compacted, isLossless := r.Compact()
	return isLossless && (compacted.Skipped == 0 || hasManyJobs && r.Ended.Sub(r.Fire) < maxBufferedMisfireAge) &&
		(int64(r.Fire)/1000+int64(h.bucket))%maxBufferedResults != 0
}

// newBatchGroup encodes writes of one bucket as a progress batch. len(writes) must not exceed the guard limit of a
// leaf.
func (w *Writer) newBatchGroup(bucket int, writes []*Write) *group {
	g, stored := w.newGroup(nil), &w.progressBatch
	g.batchKey, g.writes = w.acquireBatchKey(bucket), append(g.writes, writes...)
	g.batchKey.currentRows = len(writes)
	stored.Lease, stored.Groups = w.session.Lease, stored.Groups[:0]
	for i, write := range writes {
		h := write.JobState
		write.buffered, _ = bufferResults(h.items.Get(write.Item).buffered, write.Results)
		stored.Add(getPosition(&write.Record), record.ProgressRow{Job: h.job, Epoch: h.count.Epoch, Item: write.Item, Buffered: write.buffered})
		if write.Guarded && (i == 0 || !writes[i-1].guards(h, write.ConfigRev)) {
			g.Guard(h.configGuard(w.reg, write.ConfigRev))
		}
	}
	g.addVerifiablePut(w.encoder.Encode(stored), g.batchKey.key)
	return g
}

func (w *Write) guards(h *JobWriteState, rev int64) bool {
	return w.Guarded && w.JobState == h && w.ConfigRev == rev
}

// bufferResults appends the leading compactable results to buffered, and returns the others. The stored item's slice
// is extended only after the write has applied.
func bufferResults(buffered record.CompactResults, results []record.Result) (record.CompactResults, []record.Result) {
	for ; len(results) > 0; results = results[1:] {
		compacted, isLossless := results[0].Compact()
		if !isLossless {
			break
		}
		buffered = append(slices.Grow(buffered, max(0, maxBufferedResults-len(buffered))), compacted)
	}
	return buffered, results
}

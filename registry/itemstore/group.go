package itemstore

import (
	"cmp"
	"maps"
	"slices"
	"strconv"
	"sync"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
)

// maxGroupBytes ends a group early enough that it fits a transaction after one more large change.
const maxGroupBytes = 200 << 10

// group is item writes that apply atomically: one progress batch, or writes of one job with one ledger page.
type group struct {
	etcdkv.Write
	batchKey              *batchKey
	jobState              *JobWriteState
	writes                []*Write
	page                  record.Page
	results               int
	requests              map[string]int64
	verificationOpIndexes []int // indexes of the ops that put its records and its page
	block                 map[int]record.Position
	buffer                []byte // backs the keys and values of those ops
}

// groupPool avoids most allocations per run of a one-item job.
var groupPool = sync.Pool{New: func() any { return new(group) }}

func (w *Writer) newGroup(h *JobWriteState) *group {
	g := groupPool.Get().(*group)
	if g.jobState = h; h != nil {
		g.page.Instance, g.page.Epoch, g.page.Count = w.session.ID, h.count.Epoch, h.count.Shards
	}
	return g
}

// free returns g to groupPool. Large groups are dropped, or eventually all pooled groups would be large.
func (g *group) free() {
	if cap(g.buffer) > 8<<10 {
		return
	}
	g.Reset()
	*g = group{
		Write: g.Write, writes: clearSlice(g.writes), page: record.Page{Buffered: clearSlice(g.page.Buffered), Entries: g.page.Entries[:0]},
		verificationOpIndexes: g.verificationOpIndexes[:0], buffer: g.buffer[:0],
	}
	groupPool.Put(g)
}

// encode converts the pending writes of a job to groups. It emits them one at a time, progress records first, so
// that none is built from state that an earlier commit may still change.
func (w *Writer) encode(h *JobWriteState, emit func(*group) error) error {
	progressWrites, others := h.partition()
	for block, writes := range progressWrites {
		g := w.newGroup(h)
		others = append(others, w.addProgress(g, block, writes)...)
		if err := emit(w.finishGroup(g)); err != nil {
			return err
		}
	}
	for len(others) > 0 {
		g := w.newGroup(h)
		for len(others) > 0 && w.fits(g, others[0]) {
			w.addRecord(g, others[0])
			others = others[1:]
		}
		if err := emit(w.finishGroup(g)); err != nil {
			return err
		}
	}
	return nil
}

// fits reports whether write can join g. A write that compares its item's record needs its own group.
func (w *Writer) fits(g *group, write *Write) bool {
	return len(g.writes) == 0 || write.Acquire == nil && g.writes[0].Acquire == nil &&
		g.Bytes < maxGroupBytes && len(g.Ops) < 4*w.reg.KV.MaxTxnOps && len(g.requests)+len(write.Requests) < w.reg.KV.MaxLeafOps()
}

// addProgress puts the writes into one progress record, and returns any that do not fit.
func (w *Writer) addProgress(g *group, block int, writes []*Write) []*Write {
	g.block = maps.Clone(g.jobState.blocks[block])
	if g.block == nil {
		g.block = make(map[int]record.Position, len(writes))
	}
	for len(writes) > 0 && g.Bytes < maxGroupBytes {
		g.block[writes[0].Item] = getPosition(&writes[0].Record)
		g.writes = append(g.writes, writes[0])
		g.addResults(writes[0].Results...)
		writes = writes[1:]
	}
	byPosition := map[record.Position]record.Items{}
	for item, pos := range g.block {
		byPosition[pos] = append(byPosition[pos], item)
	}
	progress := record.Progress{Lease: w.session.Lease}
	for pos, items := range byPosition {
		slices.Sort(items)
		progress.Groups = append(progress.Groups, record.ProgressGroup{Items: items, Position: pos})
	}
	slices.SortFunc(progress.Groups, func(a, b record.ProgressGroup) int { return cmp.Compare(a.Items[0], b.Items[0]) })
	g.addVerifiablePut(w.encoder.Encode(&progress), g.jobState.prefix, ProgressDir, formatSharedName(w.session.Lease, block))
	return writes
}

// addVerifiablePut puts a copy of value under the concatenation of key, for resolveUnknownCommit to compare.
func (g *group) addVerifiablePut(value []byte, key ...string) {
	start := len(g.buffer)
	for _, part := range key {
		g.buffer = append(g.buffer, part...)
	}
	middle := len(g.buffer)
	g.buffer = append(g.buffer, value...)
	g.verificationOpIndexes = append(g.verificationOpIndexes, len(g.Ops))
	g.PutBytes(g.buffer[start:middle:middle], slices.Clip(g.buffer[middle:]))
}

func (g *group) addResults(results ...record.Result) {
	for i := range results {
		entries := len(g.page.Entries)
		g.page.Add(results[i])
		g.results++
		// An upper bound, which finishGroup replaces with the exact size.
		g.Bytes += 40 + (len(g.page.Entries)-entries)*(300+2*record.MaxName+6*len(results[i].Message))
	}
}

func (g *group) addBuffered(item int, runs record.CompactResults) {
	if len(runs) > 0 {
		g.page.Buffered = append(g.page.Buffered, record.BufferedResults{Item: item, Results: runs})
		g.results, g.Bytes = g.results+len(runs), g.Bytes+90*(1+len(runs))
	}
}

// addRecord writes an item's own record, with its parts and checkpoint.
func (w *Writer) addRecord(g *group, write *Write) {
	reg, h, number := w.reg, g.jobState, strconv.Itoa(write.Item)
	g.writes = append(g.writes, write)
	var buffered record.CompactResults
	if write.Acquire != nil {
		g.Guard(etcdkv.ModifiedAt(h.prefix+number, write.Acquire.Rev))
		g.page.Instance, buffered = cmp.Or(write.Acquire.Holder, g.page.Instance), write.Acquire.Buffered
	} else if it := h.items.Get(write.Item); it != nil {
		buffered = it.buffered
	}
	results := write.Results
	if len(buffered) > 0 {
		buffered, results = bufferResults(buffered, results)
	}
	write.buffered = nil
	g.addBuffered(write.Item, buffered)
	g.addResults(results...)
	g.addVerifiablePut(w.encoder.Encode(&write.Record), h.prefix, number)

	for id, part := range write.Parts {
		g.Put(reg.PartsKey(h.job)+id+"/"+number, record.Encode(&part))
	}
	if write.SaveCheckpoint {
		if key := reg.CheckpointsKey(h.job, h.count.Epoch) + number; write.Checkpoint == nil {
			g.Delete(key)
		} else {
			g.Put(key, record.Encode(write.Checkpoint))
		}
	}
	if len(write.Requests) > 0 {
		if g.requests == nil {
			g.requests = map[string]int64{}
		}
		maps.Copy(g.requests, write.Requests)
	}
}

// finishGroup adds the guards and the ledger page to g.
func (w *Writer) finishGroup(g *group) *group {
	reg, h := w.reg, g.jobState
	seen := int64(-1)
	for _, write := range g.writes {
		if write.Guarded && (seen < 0 || write.ConfigRev < seen) {
			seen = write.ConfigRev
		}
	}
	if seen >= 0 {
		// A merged group may be resent after later groups, and a progress record must not be reordered with an
		// item's own record.
		g.Mergeable = len(g.Guards)+len(g.requests) == 0 && (g.block == nil || len(g.writes) == len(h.pending))
		g.Guard(h.configGuard(reg, seen))
	}
	for id, rev := range g.requests {
		g.Guard(etcdkv.ModifiedAt(reg.RequestKey(h.job, id), rev))
	}
	if g.results > 0 {
		w.pages++
		value := w.encoder.Encode(&g.page)
		g.addVerifiablePut(value, reg.LedgerKey(h.job), record.FormatPageName(w.now(), w.session.Lease, w.pages, g.results, len(value)))
	}
	g.Bytes = 0
	for i := range g.Ops {
		g.Bytes += len(g.Ops[i].KeyBytes()) + len(g.Ops[i].ValueBytes()) + etcdkv.OpOverhead
	}
	for i := range g.Guards {
		g.Bytes += (1 + len(g.Ops)/reg.KV.MaxLeafOps()) * (2*len(g.Guards[i].KeyBytes()) + etcdkv.OpOverhead)
	}
	return g
}

func (g *group) releases() bool {
	return slices.ContainsFunc(g.writes, func(w *Write) bool { return w.Record.Holder == "" })
}

// clearSlice zeroes the elements of s, so that they can be garbage collected, and returns s[:0].
func clearSlice[E any](s []E) []E {
	clear(s)
	return s[:0]
}

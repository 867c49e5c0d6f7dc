package follow

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/shardjob/shardjob/internal/model/fires"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry/ledger"
)

// maxOpenFires limits the open fires of one source. Above it, the oldest ends with missing results.
const maxOpenFires = 100_000

// Fire is a fire that has ended, or a span of fires that every item skipped. A rerun is a separate Fire, under its
// own request.
type Fire struct {
	Job string
	fires.Fire
	// Missing counts the items that will never have a result. Total excludes them.
	Missing int
	// Rev is the revision of the page that completed the fire, and never decreases between fires. It is zero if a
	// check ended the fire, which a replay can do at another revision.
	Rev int64
}

// HasFailed reports whether any item failed, timed out or was interrupted.
func (f *Fire) HasFailed() bool {
	tally := f.Summary().Tally
	return tally[record.Failed]+tally[record.TimedOut]+tally[record.Interrupted] > 0
}

// HasRecovered reports whether the fire ends a series of failures: some item succeeded, and the others were skipped.
// A trigger of only some items does not.
func (f *Fire) HasRecovered() bool {
	tally := f.Summary().Tally
	isWhole := f.Total == f.Count || f.SingleItem || f.Kind == record.KindRerun
	return isWhole && f.Missing == 0 && tally[record.Succeeded] > 0 && tally[record.Succeeded]+tally[record.Skipped] == int64(len(f.Results))
}

// Summary returns the fire's aggregate outcome. A fire with missing results has not succeeded.
func (f *Fire) Summary() fires.Summary {
	s := f.Fire.Summary()
	if f.Missing > 0 && (s.State == record.Succeeded || s.State == record.Skipped) {
		s.State, s.Reason, s.Message = record.Interrupted, "", fmt.Sprintf("%d of its %d items have no result", f.Missing, f.Missing+f.Total)
	}
	return s
}

// Ran reports whether any item made an attempt, or may have.
func (f *Fire) Ran() bool {
	for _, r := range f.Results {
		if r.Started != 0 || r.Attempts > 0 || r.Recovered {
			return true
		}
	}
	return false
}

// fireAggregator folds pages into ended fires. It keeps the open fires in memory, and lists them in the stored
// position so that a successor can rebuild them from the ledger.
type fireAggregator struct {
	streams         map[streamKey]*stream
	closeWatermarks map[*stream]closeWatermark
	ready           []*pendingFire // ended, but not yet delivered
	readRev         int64

	// Pages up to replayThroughRev are replayed for the fires in storedOpenFires or, if that is nil, for all open
	// fires.
	replayThroughRev int64
	storedOpenFires  map[streamKey]*record.OpenFires
	nextCheck        time.Time
}

// streamKey identifies a source's shared fires or, with isSingleItem, the fires of one item alone.
type streamKey struct {
	ledger.Source
	isSingleItem bool
	item         int
}

// stream is fires with distinct times.
type stream struct {
	streamKey
	fires            []*pendingFire // sorted by fire time
	spans            []span         // results that may cover later pendingFires
	openCount        int
	closedThrough    record.Time // no fire up to this time is open
	deliveredThrough record.Time // the scheduled fires up to this time are delivered

	formerJobs []string // as in record.OpenFires

	checkAt       time.Time
	checkInterval time.Duration
}

type span struct {
	rev     int64
	status  record.RunStatus
	results []record.Result
}

// pendingFire is a fire time at which some item's result starts. It extends as far as its shortest result.
type pendingFire struct {
	Fire
	stream            *stream
	firstRev, lastRev int64 // revisions of its pages
	ended             bool
	delivered         bool
	isOutOfOrder      bool // an item ended it before an older fire, which can still need the stream's spans
}

// closeWatermark states that a stream's fires up to through get no result after rev.
type closeWatermark struct {
	rev     int64
	through record.Time
}

func newFireAggregator(position record.Follower) *fireAggregator {
	b := &fireAggregator{streams: map[streamKey]*stream{}, closeWatermarks: map[*stream]closeWatermark{}, readRev: position.Rev, replayThroughRev: position.Read}
	if !position.Unlisted {
		b.storedOpenFires = map[streamKey]*record.OpenFires{}
		for i, open := range position.Open {
			key := streamKey{Source: ledger.Source{Job: open.Job, Request: open.Request}}
			if open.Item != nil {
				key.isSingleItem, key.item = true, *open.Item
			}
			b.storedOpenFires[key] = &position.Open[i]
			for _, key.Job = range open.FormerJobs {
				b.storedOpenFires[key] = cmp.Or(b.storedOpenFires[key], &position.Open[i])
			}
		}
	}
	return b
}

func (b *fireAggregator) isReplaying() bool { return b.readRev < b.replayThroughRev }

// addPages folds in pages, which must be all unread pages up to rev.
func (b *fireAggregator) addPages(pages []ledger.Page, rev int64, now time.Time) {
	start := 0
	for i, page := range pages {
		if page.RenamedFrom != "" {
			b.addEntries(pages[start:i], now)
			b.renameStreams(page.RenamedFrom, page.Job)
			start = i + 1
		}
	}
	b.addEntries(pages[start:], now)
	b.readRev = rev
	for s, c := range b.closeWatermarks {
		if c.rev <= rev {
			delete(b.closeWatermarks, s)
			b.endFiresThrough(s, c.through, rev)
			s.dropSpans(c.through)
		}
	}
}

// renameStreams lets the results under a job's new name complete the fires that are open under its old one.
func (b *fireAggregator) renameStreams(from, to string) {
	for key, s := range b.streams {
		if key.Job != from || from == to {
			continue
		}
		delete(b.streams, key)
		delete(b.closeWatermarks, s) // a check has taken the move for a deletion
		s.Job, s.formerJobs = to, append(s.formerJobs, from)
		b.streams[s.streamKey] = s
		for _, p := range s.fires {
			if !p.ended {
				p.Job = to
			}
		}
	}
}

// addEntries folds in the entries of pages.
func (b *fireAggregator) addEntries(pages []ledger.Page, now time.Time) {
	type pageEntry struct {
		page  *ledger.Page
		entry *record.Entry
	}
	var entries []pageEntry
	for i, page := range pages {
		for j := range page.Entries {
			entries = append(entries, pageEntry{&pages[i], &page.Entries[j]})
		}
	}
	// Items share entries, so within a revision an item's later fire can come before its earlier one.
	slices.SortStableFunc(entries, func(a, b pageEntry) int {
		return cmp.Or(cmp.Compare(a.page.Rev, b.page.Rev), cmp.Compare(a.entry.Fire, b.entry.Fire))
	})
	for _, e := range entries {
		key := streamKey{Source: ledger.Source{Job: e.page.Job, Request: e.entry.Request}, isSingleItem: e.entry.IsSingleItemFire()}
		results := slices.Collect((&record.Page{Entries: []record.Entry{*e.entry}}).Results())
		if key.isSingleItem {
			for i, result := range results {
				key.item = result.Item
				b.addEntry(key, *e.page, e.entry.RunStatus, results[i:i+1], now)
			}
		} else if len(results) > 0 {
			b.addEntry(key, *e.page, e.entry.RunStatus, results, now)
		}
	}
}

// addEntry folds in results, which all have the status entry.
func (b *fireAggregator) addEntry(key streamKey, page ledger.Page, entry record.RunStatus, results []record.Result, now time.Time) {
	isOpen, deliveredThrough := true, record.Time(0)
	if page.Rev <= b.replayThroughRev && b.storedOpenFires != nil {
		open := b.storedOpenFires[key]
		if open == nil || page.Rev < open.Since {
			return
		}
		isOpen, deliveredThrough = slices.ContainsFunc(open.Spans, func(s record.Span) bool { return s.Has(entry.Fire) }), open.Passed
	}
	s := b.streams[key]
	if s == nil {
		s = &stream{streamKey: key, deliveredThrough: deliveredThrough}
		b.streams[key] = s
	}
	if s.checkAt.IsZero() {
		b.scheduleCheck(s, now, minCheckInterval)
	}
	if isOpen {
		s.ensureFire(page, entry)
	} else {
		s.restoreTombstone(entry.Fire, page.Rev)
	}
	if entry.Through > max(entry.Fire, deliveredThrough) {
		s.spans = append(s.spans, span{page.Rev, entry, results})
	}
	from, _ := s.findFire(entry.Fire)
	for _, p := range s.fires[from:] {
		if !entry.Covers(p.fireTime()) {
			break
		}
		if p.addResults(page.Rev, results); b.endIfComplete(p, page.Rev) && !p.hasAssumedSkip() {
			p.Rev = page.Rev
		}
	}
	if s.openCount > maxOpenFires {
		b.endFiresThrough(s, s.getOpenSuffix()[0].fireTime(), page.Rev)
	}
}

func (p *pendingFire) fireTime() record.Time { return p.Key.Fire }

func (s *stream) findFire(fire record.Time) (int, bool) {
	return slices.BinarySearchFunc(s.fires, fire, func(p *pendingFire, t record.Time) int { return cmp.Compare(p.fireTime(), t) })
}

// getOpenSuffix returns the stream's fires, starting at the oldest open one.
func (s *stream) getOpenSuffix() []*pendingFire {
	i, _ := s.findFire(s.closedThrough + 1)
	for ; i < len(s.fires) && s.fires[i].ended; i++ {
		s.closedThrough = s.fires[i].fireTime()
	}
	return s.fires[i:]
}

// ensureFire adds a pendingFire at v.Fire unless one exists.
func (s *stream) ensureFire(page ledger.Page, v record.RunStatus) {
	i, found := s.findFire(v.Fire)
	if found {
		return
	}
	p := &pendingFire{stream: s, firstRev: page.Rev, Fire: Fire{Job: s.Job, Fire: fires.Fire{
		Key: fires.Key{Fire: v.Fire, Request: v.Request, SingleItem: s.isSingleItem, Item: s.item}, Kind: v.Kind,
		Epoch: page.Epoch, Count: page.Count, Total: cmp.Or(v.Total, page.Count), Results: map[int]record.Result{},
	}}}
	for _, span := range s.spans {
		if span.status.Covers(v.Fire) {
			p.addResults(span.rev, span.results)
		}
	}
	s.fires = slices.Insert(s.fires, i, p)
	s.openCount, s.closedThrough = s.openCount+1, min(s.closedThrough, v.Fire-1)
}

// restoreTombstone restores the tombstone of a fire that a predecessor has delivered.
func (s *stream) restoreTombstone(fire record.Time, rev int64) {
	i, found := s.findFire(fire)
	if !found {
		s.fires = slices.Insert(s.fires, i, &pendingFire{stream: s, ended: true, delivered: true})
	}
	s.fires[i].Key.Fire, s.fires[i].lastRev = fire, rev
}

func (p *pendingFire) addResults(rev int64, results []record.Result) {
	if p.ended {
		return
	}
	p.firstRev = min(p.firstRev, rev)
	for _, r := range results {
		p.Results[r.Item], p.isOutOfOrder = r, p.isOutOfOrder || r.OutOfOrder
	}
}

// endIfComplete ends p and reports true if it is open and has all its results.
func (b *fireAggregator) endIfComplete(p *pendingFire, rev int64) bool {
	if p.ended || len(p.Results) < p.Total {
		return false
	}
	if p.Request == "" { // an item that has run a scheduled fire in order adds no result to an older one
		for _, older := range p.stream.getOpenSuffix() {
			if older == p {
				break
			}
			if !older.ended && !older.awaitsItem(p) {
				b.endFire(older, rev)
			}
		}
	}
	b.endFire(p, rev)
	return true
}

// awaitsItem reports whether an item that has a result for the later fire can still add one to p. It can if it ran
// that fire out of order, or if it was disabled while behind, so that its skip of that fire is only assumed.
func (p *pendingFire) awaitsItem(later *pendingFire) bool {
	for item, r := range later.Results {
		if _, hasResult := p.Results[item]; !hasResult && (r.OutOfOrder || isAssumedSkip(r)) {
			return r.OutOfOrder || !p.hasOnlyPauseSkips()
		}
	}
	return false
}

func isAssumedSkip(r record.Result) bool { return r.Through == maxTime }

func (p *pendingFire) hasAssumedSkip() bool {
	return slices.ContainsFunc(slices.Collect(maps.Values(p.Results)), isAssumedSkip)
}

// hasOnlyPauseSkips reports whether p can consist of the late skips of items that were disabled.
func (p *pendingFire) hasOnlyPauseSkips() bool {
	for _, r := range p.Results {
		if r.Reason != record.ReasonDisabled && r.Reason != record.ReasonPaused {
			return false
		}
	}
	return true
}

// endFiresThrough ends the open fires of s up to through, with the results that they have.
func (b *fireAggregator) endFiresThrough(s *stream, through record.Time, rev int64) {
	for _, p := range s.getOpenSuffix() {
		if p.fireTime() > through {
			return
		}
		if !p.ended {
			b.endFire(p, rev)
		}
	}
}

func (b *fireAggregator) endFire(p *pendingFire, rev int64) {
	s := p.stream
	p.ended, p.lastRev = true, rev
	p.Missing, p.Total = max(0, p.Total-len(p.Results)), len(p.Results)
	shortest := slices.MinFunc(slices.Collect(maps.Values(p.Results)), func(a, b record.Result) int {
		return cmp.Or(cmp.Compare(max(a.Fire, a.Through), max(b.Fire, b.Through)), cmp.Compare(p.getFireCount(b), p.getFireCount(a)))
	})
	if shortest.Through > p.fireTime() {
		p.Through, p.Fires = shortest.Through, p.getFireCount(shortest)
	}
	if s.Request == "" && !p.isOutOfOrder {
		s.dropSpans(max(p.fireTime(), p.Through))
	}
	s.openCount--
	s.checkAt = time.Time{}
	if s.openCount > 0 || len(s.spans) > 0 {
		b.scheduleCheck(s, time.Now(), minCheckInterval)
	}
	// Skips without the other items' results were written late by an item that was disabled.
	isLateSkip := p.Missing > 0 && p.Fire.Fire.Summary().Tally[record.Skipped] == int64(p.Total)
	if isLateSkip || b.storedOpenFires == nil && rev <= b.replayThroughRev {
		p.markDelivered()
	} else {
		b.ready = append(b.ready, p)
	}
}

// getFireCount returns how many fires the span r has from p on, or zero if that is unknown.
func (p *pendingFire) getFireCount(r record.Result) int64 {
	if r.Fire == p.fireTime() {
		return r.Fires
	}
	return 0
}

func (s *stream) dropSpans(through record.Time) {
	s.spans = slices.DeleteFunc(s.spans, func(sp span) bool { return sp.status.Through <= through })
}

// markDelivered leaves a tombstone, so that a replay does not add the fire's results to an adjacent span. A scheduled
// fire needs one only while an older fire is open.
func (p *pendingFire) markDelivered() {
	s := p.stream
	p.delivered, p.Results = true, nil
	for s.Request == "" && len(s.fires) > 0 && s.fires[0].delivered {
		if first := s.fires[0]; !first.isOutOfOrder {
			s.deliveredThrough = max(first.fireTime(), first.Through)
		}
		s.fires = s.fires[1:]
	}
}

// peekReady returns the oldest ended fire that is not yet delivered, or nil.
func (b *fireAggregator) peekReady() *Fire {
	if len(b.ready) == 0 || b.isReplaying() {
		return nil
	}
	return &b.ready[0].Fire
}

// popReady marks the fire that peekReady returned as delivered.
func (b *fireAggregator) popReady() {
	b.ready[0].markDelivered()
	b.ready[0], b.ready = nil, b.ready[1:]
}

// fillPosition writes to position the state from which a new fireAggregator resumes.
func (b *fireAggregator) fillPosition(position *record.Follower) {
	position.Rev, position.Read = b.readRev, b.readRev
	for _, s := range b.streams {
		if b.pruneStream(s) {
			continue
		}
		open := record.OpenFires{Job: s.Job, Request: s.Request, Since: s.getOldestRev(), Passed: s.deliveredThrough, FormerJobs: s.formerJobs}
		if s.isSingleItem {
			open.Item = new(s.item)
		}
		for i, p := range s.fires {
			switch {
			case p.delivered:
			case i > 0 && !s.fires[i-1].delivered:
				open.Spans[len(open.Spans)-1].Through = p.fireTime()
			default:
				open.Spans = append(open.Spans, record.Span{After: p.fireTime() - 1, Through: p.fireTime()})
			}
		}
		position.Rev, position.Open = min(position.Rev, open.Since-1), append(position.Open, open)
	}
}

// getOldestRev returns the revision of the oldest page that the stream needs, or zero.
func (s *stream) getOldestRev() (rev int64) {
	for _, p := range s.fires {
		if !p.delivered {
			rev = min(cmp.Or(rev, p.firstRev), p.firstRev)
		}
	}
	for _, span := range s.spans {
		rev = min(cmp.Or(rev, span.rev), span.rev)
	}
	return rev
}

// pruneStream drops the tombstones whose pages will not be replayed, and reports whether it deleted s.
func (b *fireAggregator) pruneStream(s *stream) bool {
	since := s.getOldestRev()
	if since == 0 {
		delete(b.streams, s.streamKey)
		delete(b.closeWatermarks, s)
		return true
	}
	s.fires = slices.DeleteFunc(s.fires, func(p *pendingFire) bool { return p.delivered && p.lastRev < since })
	if s.Request == "" { // one tombstone separates two open spans
		s.fires = slices.CompactFunc(s.fires, func(a, b *pendingFire) bool { return a.delivered && b.delivered })
	}
	return false
}

package ledger

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"sync"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/background"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/wake"
	"github.com/shardjob/shardjob/registry"
)

const (
	// A batch ends at the first revision boundary after it reaches batchPages or batchBytes.
	batchPages, batchBytes = 500, 1 << 20
	// maxTailBytes limits the pages that a Tail buffers. A reader that exceeds it must list again.
	maxTailBytes = 16 << 20
)

// ErrBehind means that a reader must list the ledger again. No page is lost.
var ErrBehind = errors.New("the reader lags behind the ledger and must list it again")

// Feed is the ledger of one job, or of all, as one named follower reads it.
type Feed struct {
	reg    *registry.Registry
	name   string
	prefix string // the prefix of the follower's keys
	job    string
	keys   etcdkv.Range
}

// NewFeed returns the feed of the follower called name. An empty job selects all jobs.
func NewFeed(reg *registry.Registry, job, name string) *Feed {
	if job == "" {
		return &Feed{reg: reg, name: name, prefix: reg.Prefixes.Namespace, keys: etcdkv.Prefix(reg.Prefixes.Execution)}
	}
	return &Feed{reg: reg, name: name, prefix: reg.ExecutionKey(job), job: job, keys: etcdkv.Between(reg.LedgerKey(job), reg.TrimmedKey(job)+"\x00")}
}

// Registry returns the feed's namespace.
func (f *Feed) Registry() *registry.Registry { return f.reg }

// Job returns the feed's job, or "" if it has all jobs.
func (f *Feed) Job() string { return f.job }

// checkRename returns a registry.RenameError if the feed's job is being renamed, or has been. activeRev is the
// revision of its active key.
func (f *Feed) checkRename(ctx context.Context) (activeRev int64, err error) {
	if f.job == "" {
		return 0, nil
	}
	rename, activeRev, err := f.reg.ReadRename(ctx, f.job)
	if rename != nil {
		return 0, &registry.RenameError{Rename: rename}
	}
	return activeRev, err
}

// Batch is the pages after the previous batch, up to and including Rev.
type Batch struct {
	Pages []Page
	Rev   int64
}

// parseKey returns the job of a key under execution/ and, if it is a page's key, the page's name.
func (f *Feed) parseKey(key []byte) (job, name string, isPage bool) {
	job, _, _ = strings.Cut(string(key[len(f.reg.Prefixes.Execution):]), "/")
	name, isPage = strings.CutPrefix(string(key), f.reg.LedgerKey(job))
	return job, name, isPage
}

// decodePage gives a moved page the revision at which it was written and, in the feed of all jobs, the name that its
// job had then. So a page is the same to a follower before and after a rename.
func (f *Feed) decodePage(kv *mvccpb.KeyValue) Page {
	job, name, _ := f.parseKey(kv.Key)
	page := Page{Job: job, Name: name}
	page.Rev, _ = record.ParsePageRev(kv.Key, kv.ModRevision)
	if page.Page, page.Unreadable = etcdkv.Decode[record.Page](kv); f.job == "" && page.Page != nil && page.Moved != nil {
		page.Job = page.Moved.Job
	}
	return page
}

// List passes the pages newer than the revision after to handle, oldest first. It reads current keys, not etcd's
// history, so compaction does not affect it.
func (f *Feed) List(ctx context.Context, after int64, handle func(Batch) error) error {
	var pages []Page
	var watermarks []etcdkv.Fetch
	var now int64
	now, err := f.reg.KV.Scan(ctx, f.keys, 0, func(kv *mvccpb.KeyValue) {
		switch job, name, isPage := f.parseKey(kv.Key); {
		case kv.ModRevision <= after:
		case isPage:
			if rev, _ := record.ParsePageRev(kv.Key, kv.ModRevision); rev > after {
				pages = append(pages, Page{Job: job, Name: name, Rev: rev})
			}
		case string(kv.Key) == f.reg.TrimmedKey(job):
			watermarks = append(watermarks, etcdkv.Fetch{Key: string(kv.Key), Found: func(kv *mvccpb.KeyValue) {
				if mark, err := etcdkv.Decode[record.Trimmed](kv); err == nil && mark.Rev > after {
					pages = append(pages, Page{Job: job, Rev: min(mark.Rev, now), Gap: mark})
				}
			}})
		}
	}, clientv3.WithKeysOnly())
	if err != nil {
		return err
	}
	if now < after {
		return etcdkv.ErrRestored
	}
	if _, err := f.checkRename(ctx); err != nil { // the list may have only a part of the job's pages
		return err
	}
	if err := f.reg.KV.Fetch(ctx, watermarks); err != nil {
		return err
	}
	slices.SortStableFunc(pages, func(a, b Page) int { return cmp.Compare(a.Rev, b.Rev) })
	for len(pages) > 0 {
		n := batchSize(pages)
		batch := Batch{Pages: slices.Clone(pages[:n]), Rev: pages[n-1].Rev}
		if err := f.loadPages(ctx, batch.Pages); err != nil {
			return err
		}
		if err := handle(batch); err != nil {
			return err
		}
		pages = pages[n:]
	}
	return handle(Batch{Rev: now})
}

func batchSize(pages []Page) int {
	n, bytes := 0, int64(0)
	for n < len(pages) && (n < batchPages && bytes < batchBytes || pages[n].Rev == pages[n-1].Rev) {
		metadata, _ := record.ParsePageName(pages[n].Name)
		n, bytes = n+1, bytes+metadata.Bytes
	}
	return n
}

// loadPages reads the values of listed pages. Pages are immutable, so it reads at the current revision.
func (f *Feed) loadPages(ctx context.Context, pages []Page) error {
	var keys []etcdkv.Range
	for _, page := range pages {
		if page.Gap == nil {
			keys = append(keys, etcdkv.Key(f.reg.LedgerKey(page.Job)+page.Name))
		}
	}
	found, _, err := f.reg.KV.Read(ctx, keys...)
	for i := 0; err == nil && i < len(pages); i++ {
		if pages[i].Gap != nil {
			continue
		}
		if len(found[0]) == 0 {
			return ErrBehind // trimmed or moved since the list; the next list returns the gap or the page
		}
		pages[i], found = f.decodePage(found[0][0]), found[1:]
	}
	return err
}

// Tail buffers the pages that are written after it was opened.
type Tail struct {
	// C is signalled when Take may return pages or an error.
	C wake.Signal
	// Close stops the watch.
	Close func()
	feed  *Feed

	mu    sync.Mutex
	kvs   []*mvccpb.KeyValue
	bytes int
	err   error
}

// Tail starts a watch on the feed. The caller must close the result.
func (f *Feed) Tail(ctx context.Context) (*Tail, error) {
	ctx, cancel := context.WithCancel(clientv3.WithRequireLeader(ctx))
	if f.job == "" { // a busy watch must not delay other watches on a shared stream
		ctx = etcdkv.WithNewStream(ctx)
	}
	events, err := f.reg.KV.Watch(ctx, cancel, f.keys, clientv3.WithFilterDelete())
	if err != nil {
		cancel()
		return nil, err
	}
	t := &Tail{C: wake.New(), feed: f}
	watcher := etcdkv.ListWatcher{Client: f.reg.KV, Ranges: []etcdkv.Range{f.keys}, Apply: t.add}
	t.Close = background.Start(ctx, func(open context.Context) {
		context.AfterFunc(open, cancel)
		err := watcher.DispatchEvents(ctx, etcdkv.Watches{events}, 0)
		cancel()
		t.mu.Lock()
		defer t.mu.Unlock()
		if t.err = err; errors.Is(err, etcdkv.ErrWatchDone) {
			t.err = ErrBehind
		}
		t.C.Send()
	})
	return t, nil
}

// add buffers the new pages in update, and reports whether the buffer is below maxTailBytes.
func (t *Tail) add(update etcdkv.Update) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, event := range update.Events {
		_, _, isPage := t.feed.parseKey(event.Kv.Key)
		if _, isMoved := record.ParsePageRev(event.Kv.Key, 0); isPage && !isMoved {
			t.kvs = append(t.kvs, event.Kv)
			t.bytes += len(event.Kv.Key) + len(event.Kv.Value)
			t.C.Send()
		}
	}
	return t.bytes < maxTailBytes
}

// Take returns the next batch, which may be empty, of pages newer than the revision after. It returns an error once
// the watch has failed and the buffer is empty.
func (t *Tail) Take(after int64) (Batch, error) {
	t.mu.Lock()
	n, bytes := 0, 0
	for n < len(t.kvs) && (n < batchPages && bytes < batchBytes || t.kvs[n].ModRevision == t.kvs[n-1].ModRevision) {
		n, bytes = n+1, bytes+len(t.kvs[n].Key)+len(t.kvs[n].Value)
	}
	kvs, err := slices.Clone(t.kvs[:n]), t.err
	clear(t.kvs[:n])
	if t.kvs, t.bytes = t.kvs[n:], t.bytes-bytes; len(t.kvs) > 0 || err != nil {
		t.C.Send()
	}
	t.mu.Unlock()

	batch := Batch{Rev: after}
	if n == 0 {
		return batch, err
	}
	for _, kv := range kvs {
		if kv.ModRevision > after {
			batch.Pages, batch.Rev = append(batch.Pages, t.feed.decodePage(kv)), kv.ModRevision
		}
	}
	return batch, nil
}

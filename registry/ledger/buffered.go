package ledger

import (
	"context"
	"slices"
	"time"

	"github.com/shardjob/shardjob/internal/background"
	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/wake"
	"github.com/shardjob/shardjob/registry/itemstore"
)

// The holder of few items of a frequent job buffers their newest results in progress batches, and later writes them
// to the ledger in one page.

// listBufferedPages returns a page for each of a count's items that has buffered results.
func listBufferedPages(count record.ShardEpoch, items map[int]*itemstore.Item) (pages []*record.Page) {
	for index, it := range items {
		if !IsFlushed(it) {
			pages = append(pages, newBufferedPage(it.Holder, count, index, it.Buffered))
		}
	}
	return pages
}

func newBufferedPage(holder string, count record.ShardEpoch, item int, results record.CompactResults) *record.Page {
	page := &record.Page{Instance: holder, Epoch: count.Epoch, Count: count.Shards}
	for _, result := range results {
		page.Add(result.Result(item))
	}
	return page
}

// IsFlushed reports whether a Feed has all results of the item, so that deleting the item loses none.
func IsFlushed(it *itemstore.Item) bool { return len(it.Buffered) == 0 }

// GetFlushedThrough returns the newest scheduled fire up to which a Feed has all results of the item.
func GetFlushedThrough(it *itemstore.Item) record.Time {
	if IsFlushed(it) {
		return it.GetEndedThrough()
	}
	return min(it.GetEndedThrough(), it.Buffered[0].Fire-1)
}

// orphanFlushDelay lets a takeover, or the old holder's last write, commit first. A flush would make either retry.
const orphanFlushDelay = 2 * time.Second

// RunOrphanFlusher moves the feed's orphaned results to the ledger, at the start and whenever an instance has left,
// until ctx ends. report gets the result of each attempt.
func (f *Feed) RunOrphanFlusher(ctx context.Context, report func(error)) {
	instanceLeft := wake.New()
	watcher := etcdkv.ListWatcher{Client: f.reg.KV, Ranges: []etcdkv.Range{etcdkv.Prefix(f.reg.LiveKey(""))}}
	watcher.OnError = func(error) { instanceLeft.Send() } // the flush then reports the cause
	watcher.Apply = func(u etcdkv.Update) bool {
		if u.IsSnapshot || slices.ContainsFunc(u.Events, etcdkv.IsDelete) {
			instanceLeft.Send()
		}
		return true
	}
	defer background.Start(ctx, func(ctx context.Context) { _ = watcher.Run(ctx) })() // only ctx ends it
	for {
		select {
		case <-ctx.Done():
		case <-instanceLeft:
		}
		if !backoff.Sleep(ctx, orphanFlushDelay) {
			return
		}
		err := itemstore.FlushOrphanedResults(ctx, f.reg, f.job, record.At(time.Now()))
		if ctx.Err() == nil {
			report(err)
		}
		if err != nil {
			instanceLeft.Send()
		}
	}
}

package backup

import (
	"cmp"
	"compress/gzip"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/timerstore"
	"github.com/shardjob/shardjob/registry"
)

// maxReadBytes and maxReadKeys bound one read of ordered keys.
const maxReadBytes, maxReadKeys = 4 << 20, 1000

// indexEntry locates a key, so that sorting needs no value in memory.
type indexEntry struct {
	key   string
	rev   int64
	bytes int
}

// writer writes the keys of one revision.
type writer struct {
	reg     *registry.Registry
	rev     int64
	encoder *json.Encoder
	summary Summary
}

// Write writes the namespace as it is at one revision. It omits the keys that belong to a lease.
func Write(ctx context.Context, reg *registry.Registry, file io.Writer) (Summary, error) {
	created := record.At(time.Now())
	restoration, _, err := reg.ReadRestoration(ctx)
	if err = cmp.Or(err, registry.CheckRestored(restoration)); err != nil {
		return Summary{}, err
	}
	content, _ := gzip.NewWriterLevel(file, gzip.BestSpeed) // the level is valid
	w := &writer{reg: reg, encoder: json.NewEncoder(content), summary: Summary{Namespace: reg.Namespace(), Created: created}}
	index, boundaries, err := w.buildIndex(ctx)
	if err != nil {
		return Summary{}, err
	}
	head := header{formatName, record.Version, reg.Namespace(), created, w.rev + restoration.TokenOffset + 1, boundaries}
	for _, step := range []func() error{
		func() error { return w.encoder.Encode(head) },
		func() error { return w.writeOrderedKeys(ctx, index) },
		func() error { return w.writeTimers(ctx) },
		func() error { return w.encoder.Encode(entry{IsEnd: true}) },
		content.Close,
	} {
		if err := step(); err != nil {
			return Summary{}, err
		}
	}
	if w.summary.KeyCount == 0 {
		return Summary{}, fmt.Errorf("namespace %q is empty", reg.Namespace())
	}
	return w.summary, nil
}

// buildIndex sets w.rev, and returns every key but the timers in the order of their revisions.
func (w *writer) buildIndex(ctx context.Context) (index []indexEntry, boundaries []int64, err error) {
	prefixes, isBoundary := w.reg.Prefixes, map[int64]bool{}
	markBoundary := func(rev int64) int64 { isBoundary[rev] = true; return rev }
	visit := func(kv *mvccpb.KeyValue) {
		key, name, rev := string(kv.Key), kv.Key[len(prefixes.Namespace):], kv.ModRevision
		// A live session would be restored as a crash.
		if kv.Lease != 0 || key == w.reg.RestorationKey() || strings.HasPrefix(key, prefixes.Sessions) {
			return
		}
		if strings.HasPrefix(key, prefixes.Requests) {
			rev = kv.CreateRevision
		} else if pageKey.Match(name) {
			rev, _ = record.ParsePageRev(name, rev)
		}
		if orderedKeys.Match(name) {
			markBoundary(rev)
		}
		translateEntry(entry{Key: name, Value: kv.Value}, markBoundary)
		index = append(index, indexEntry{key, rev, len(kv.Value)})
	}
	if w.rev, err = w.reg.KV.Scan(ctx, etcdkv.Between(prefixes.Namespace, prefixes.Timers), 0, visit); err == nil {
		_, err = w.reg.KV.Scan(ctx, etcdkv.Between(etcdkv.PrefixEnd(prefixes.Timers), etcdkv.PrefixEnd(prefixes.Namespace)), w.rev, visit)
	}
	slices.SortStableFunc(index, func(a, b indexEntry) int { return cmp.Compare(a.rev, b.rev) })
	return index, slices.Sorted(maps.Keys(isBoundary)), err
}

func (w *writer) writeEntry(key, value []byte, rev int64) error {
	e := &entry{Key: key[len(w.reg.Prefixes.Namespace):], Value: value, Rev: rev}
	w.summary.add(e)
	return w.encoder.Encode(e)
}

func (w *writer) writeOrderedKeys(ctx context.Context, index []indexEntry) error {
	for len(index) > 0 {
		var keys []etcdkv.Range
		for bytes := 0; len(keys) < min(len(index), maxReadKeys) && bytes < maxReadBytes; {
			next := index[len(keys)]
			keys, bytes = append(keys, etcdkv.Key(next.key)), bytes+next.bytes
		}
		found, _, err := w.reg.KV.ReadAt(ctx, w.rev, keys...)
		if err != nil {
			return err
		}
		for i, kvs := range found {
			if err := w.writeEntry(kvs[0].Key, kvs[0].Value, index[i].rev); err != nil {
				return err
			}
		}
		index = index[len(keys):]
	}
	return nil
}

func (w *writer) writeTimers(ctx context.Context) error {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	exporter := timerstore.Exporter{Prefix: w.reg.Prefixes.Timers}
	_, err := w.reg.KV.Scan(ctx, etcdkv.Prefix(exporter.Prefix), w.rev, func(kv *mvccpb.KeyValue) {
		if value, isNeeded := exporter.Export(kv); isNeeded {
			if err := w.writeEntry(kv.Key, value, 0); err != nil {
				fail(err)
			}
		}
	})
	return cmp.Or(context.Cause(ctx), err)
}

package dataflow

import (
	"cmp"
	"context"
	"encoding/json/jsontext"
	"fmt"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/shardjob/shardjob/internal/engine"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
)

const (
	// keyPrefix is the directory of a job's PerFire positions, under its registry.ExecutionKey.
	keyPrefix = "positions/"

	// An item keeps the positions of up to maxKeptFires ended fires that are complete, and of as many that are not.
	// In a job with many items that is maxKeptPerJob divided by the count, but at least minKeptFires.
	minKeptFires, maxKeptFires = 10, 100
	maxKeptPerJob              = 10_000
	// maxKeptBytes limits an item's positions of either kind, except for the newest.
	maxKeptBytes = 256 << 10
	// removedItemRetention is how long positions are kept for an item that a lower count no longer has.
	removedItemRetention = 35 * 24 * time.Hour
)

// firePosition is the stored progress of one item in one fire.
type firePosition struct {
	record.Format
	Fire record.Time `json:"fire"`
	// Origin is the fire's first request, and Request that of the run that wrote the record. Both are empty for the
	// schedule. RequestRev distinguishes Request from an older request with the same id.
	Origin     string `json:"origin,omitzero"`
	Request    string `json:"request,omitzero"`
	RequestRev int64  `json:"request_rev,omitzero"`
	Count      int    `json:"count"`
	// Token, Attempt and Started make the values of different attempts differ, so that a write can compare the value.
	Token   int64       `json:"token"`
	Attempt int         `json:"attempt"`
	Started record.Time `json:"started"`

	Position jsontext.Value `json:"position,omitzero"` // none: the start of the source
	Complete bool           `json:"complete,omitzero"`

	kv *mvccpb.KeyValue // from which it was decoded
}

// trimWatermark records the newest fire of a job whose position was deleted although a rerun could need it.
type trimWatermark struct {
	record.Format
	Fire record.Time `json:"fire"`
}

// positionExtension owns keyPrefix in one scheduler. Each run prunes its item's positions, so the leader needs no
// retention rule.
type positionExtension struct {
	prefix engine.Prefix
	calls  engine.CallGuard
}

// Init implements engine.Extension.
func (e *positionExtension) Init(host *engine.Host) error {
	e.prefix = host.RegisterPrefix(keyPrefix)
	return nil
}

// positionStore reads and writes the positions of one job. Its writes are fenced by session.
type positionStore struct {
	prefix  engine.Prefix
	session *registry.Session
	job     string
}

func (s positionStore) formatKey(format string, args ...any) string {
	return s.session.Registry().ExecutionKey(s.job) + keyPrefix + fmt.Sprintf(format, args...)
}

func (s positionStore) getItemPrefix(item int) string { return s.formatKey("items/%06d/", item) }

func (s positionStore) getWatermarkKey() string { return s.formatKey("trimmed") }

// readKey returns nil if key does not exist.
func (s positionStore) readKey(ctx context.Context, key string) (*mvccpb.KeyValue, error) {
	kvs, _, err := s.session.Registry().KV.Read(ctx, etcdkv.Key(key))
	if err != nil || len(kvs[0]) == 0 {
		return nil, err
	}
	return kvs[0][0], nil
}

// readPositions returns the readable positions in keys, the most recently written first.
func (s positionStore) readPositions(ctx context.Context, keys etcdkv.Range) (positions []*firePosition, err error) {
	_, err = s.session.Registry().KV.Scan(ctx, keys, 0, func(kv *mvccpb.KeyValue) {
		if position, err := etcdkv.Decode[firePosition](kv); err == nil { // a run of its own fire reports the error
			position.kv, positions = kv, append(positions, position)
		}
	})
	slices.SortFunc(positions, func(a, b *firePosition) int { // a restore merges revisions
		return cmp.Or(cmp.Compare(b.kv.ModRevision, a.kv.ModRevision), cmp.Compare(b.Started, a.Started))
	})
	return positions, err
}

// readWatermark returns the fire of the job's trimWatermark and the revision of its key, or zeros.
func (s positionStore) readWatermark(ctx context.Context) (record.Time, int64, error) {
	kv, err := s.readKey(ctx, s.getWatermarkKey())
	if kv == nil {
		return 0, 0, err
	}
	watermark, err := etcdkv.Decode[trimWatermark](kv)
	if err != nil {
		return 0, 0, err
	}
	return watermark.Fire, kv.ModRevision, nil
}

func (s positionStore) advanceWatermark(ctx context.Context, fire record.Time) error {
	for {
		stored, rev, err := s.readWatermark(ctx)
		if err != nil || stored >= fire {
			return err
		}
		write := &etcdkv.Write{}
		write.Guard(etcdkv.ModifiedAt(s.getWatermarkKey(), rev))
		write.Put(s.getWatermarkKey(), record.Encode(&trimWatermark{Fire: fire}))
		if applied, err := s.prefix.Apply(ctx, s.session, s.job, write); applied > 0 || err != nil {
			return err
		}
	}
}

// deletePositions deletes each position that has not changed since it was read. It first advances the watermark past
// those in trimmed.
func (s positionStore) deletePositions(ctx context.Context, obsolete, trimmed []*firePosition) error {
	if len(trimmed) > 0 {
		newest := slices.MaxFunc(trimmed, func(a, b *firePosition) int { return cmp.Compare(a.Fire, b.Fire) })
		if err := s.advanceWatermark(ctx, newest.Fire); err != nil {
			return err
		}
	}
	var writes []*etcdkv.Write
	for _, position := range slices.Concat(obsolete, trimmed) {
		write := &etcdkv.Write{}
		write.Guard(etcdkv.ModifiedAt(string(position.kv.Key), position.kv.ModRevision))
		write.Delete(string(position.kv.Key))
		writes = append(writes, write)
	}
	_, err := s.prefix.Apply(ctx, s.session, s.job, writes...)
	return err
}

// selectPositionsToDelete divides the deletable positions of item into those that no run can need, and those past the
// limits. positions is newest first, and must have been read before item.
func selectPositionsToDelete(positions []*firePosition, item *record.Item, count int) (obsolete, trimmed []*firePosition) {
	limit := min(max(maxKeptPerJob/count, minKeptFires), maxKeptFires)
	keptCounts, keptBytes := map[bool]int{}, map[bool]int{}
	for _, p := range positions {
		switch {
		case slices.ContainsFunc(item.Open, func(run record.Run) bool { return run.Fire == p.Fire }):
			// Even a complete position is needed until the run's result is stored.
		case p.Complete && p.Fire == item.LastSuccess && p.Request == p.Origin && !record.IsChildRequest(p.Origin):
			// Only a rerun of all items repeats an item that has succeeded, but a workflow's resume can too.
			obsolete = append(obsolete, p)
		case keptCounts[p.Complete] >= limit, keptCounts[p.Complete] > 0 && keptBytes[p.Complete]+len(p.Position) > maxKeptBytes:
			trimmed = append(trimmed, p)
		default:
			keptCounts[p.Complete]++
			keptBytes[p.Complete] += len(p.Position)
		}
	}
	return obsolete, trimmed
}

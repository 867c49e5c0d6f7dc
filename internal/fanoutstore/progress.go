package fanoutstore

import (
	"context"
	"errors"
	"slices"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
)

// MaxListedFailures is the number of failed tasks that a Progress has at least, if that many have failed.
const MaxListedFailures = 10

// Progress is a fan-out's state, and what a reader needs from its data.
type Progress struct {
	*State
	IsExpired bool
	// FirstFailures has the spans of the first failure pages.
	FirstFailures []Span
}

// ReadProgress returns up to limit fan-outs, the newest fire first. A fire or a request that is not zero selects
// those that have it. The error for an unreadable record is returned with the other fan-outs.
func (s Store) ReadProgress(ctx context.Context, fire record.Time, request string, limit int) ([]Progress, error) {
	prefix := s.statesKey()
	if fire != 0 {
		prefix += ID{Fire: fire}.formatName()
	}
	// A descending sort would make etcd load every value of the range.
	kvs, err := s.KV.Collect(ctx, etcdkv.Prefix(prefix), 0, clientv3.WithKeysOnly())
	if err != nil {
		return nil, err
	}
	var states []*State
	var fetches []etcdkv.Fetch
	var decodeErrs []error
	requestOffset := len(s.statesKey() + ID{}.formatName())
	for _, kv := range slices.Backward(kvs) {
		if len(fetches) < limit && (request == "" || string(kv.Key[min(requestOffset, len(kv.Key)):]) == request) {
			fetches = append(fetches, etcdkv.Fetch{Key: string(kv.Key), Found: func(kv *mvccpb.KeyValue) {
				if state, err := etcdkv.Decode[State](kv); err != nil {
					decodeErrs = append(decodeErrs, err)
				} else {
					states = append(states, state)
				}
			}})
		}
	}
	if err := s.KV.Fetch(ctx, fetches); err != nil {
		return nil, err
	}
	all := make([]Progress, len(states))
	for i, state := range states {
		all[i].State = state
		if err := s.readDetails(ctx, &all[i]); etcdkv.IsDecodeError(err) {
			decodeErrs = append(decodeErrs, err)
		} else if err != nil {
			return nil, err
		}
	}
	return all, errors.Join(decodeErrs...)
}

// readDetails sets the fields of progress that depend on the fan-out's data.
func (s Store) readDetails(ctx context.Context, progress *Progress) error {
	if progress.Deadline == 0 {
		return nil
	}
	keys := s.GetKeys(progress.ID)
	snapshot, err := s.ReadSnapshot(ctx, keys)
	if progress.IsExpired = snapshot.IsExpired; err != nil || progress.FailedCount == 0 {
		return err
	}
	pages, err := s.ReadSpanPages(ctx, etcdkv.Prefix(keys.Failures), MaxListedFailures)
	for _, page := range pages {
		progress.FirstFailures = append(progress.FirstFailures, page.Spans...)
	}
	return err
}

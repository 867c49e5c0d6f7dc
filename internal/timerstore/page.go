package timerstore

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/sync/errgroup"

	"github.com/shardjob/shardjob/internal/etcdkv"
)

// Unreadable is the state that ListByID gives a timer whose record does not decode. Its LastError is the cause.
const Unreadable State = "unreadable"

// ListByID returns, ordered by id, the first limit timers that match query and whose ids are greater than after.
// Unlike List it merges the partitions, which takes a request for each of them.
func (s *Store) ListByID(ctx context.Context, query Query, after string, limit int) ([]Info, error) {
	var timers []Info
	for hasMore := true; hasMore && len(timers) < limit; {
		var ids []string
		var err error
		if ids, hasMore, err = s.listIDs(ctx, query, after, limit); err != nil {
			return nil, fmt.Errorf("queue %q: %w", s.Queue, err)
		}
		for len(ids) > 0 && len(timers) < limit {
			batch := ids[:min(len(ids), limit-len(timers), listPageSize)]
			found, err := s.readTimers(ctx, batch)
			if err != nil {
				return nil, fmt.Errorf("queue %q: %w", s.Queue, err)
			}
			for _, id := range batch {
				switch timer, watermarks, err := found.decodeTimer(id); {
				case err != nil:
					timers = append(timers, Info{ID: id, State: Unreadable, LastError: err.Error()})
				case timer.Version != "" && (!query.Failed || timer.Failure != nil):
					timers = append(timers, timer.buildInfo(watermarks))
				}
			}
			after, ids = batch[len(batch)-1], ids[len(batch):]
		}
	}
	return timers, nil
}

// listIDs returns the sorted ids that follow after, without a gap, and whether further ones exist. It usually returns
// at least count of them.
func (s *Store) listIDs(ctx context.Context, query Query, after string, count int) (ids []string, hasMore bool, err error) {
	const maxConcurrentReads, maxKeysPerRead = 8, 4096
	directories := []string{s.Keys.getFailureKey("")}
	if !query.Failed {
		// Twice a partition's mean share, and a margin for small counts.
		directories, count = nil, count/PartitionCount*2+8
		for partition := range PartitionCount {
			directories = append(directories, s.Keys.getPartitionKey(partition, timerDirectory))
		}
	}
	pages := make([]*pb.RangeResponse, len(directories))
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(maxConcurrentReads)
	// etcd counts every key of a range whatever the limit, so the first page bounds the ranges of the others.
	var lastID string // up to which every directory is read, if hasMore
	for i, directory := range directories {
		keys := etcdkv.Prefix(directory + query.Prefix)
		if keys.From = max(keys.From, directory+after+"\x00"); keys.From >= keys.To {
			return nil, false, nil // the same for every directory, so no read has started
		}
		if hasMore {
			keys.To = directory + lastID + "\x00"
		}
		readPage := func() (err error) {
			pages[i], err = s.Registry.KV.Get(ctx, keys.From, clientv3.WithRange(keys.To), clientv3.WithLimit(int64(min(count, maxKeysPerRead))), clientv3.WithKeysOnly())
			return err
		}
		if i > 0 {
			group.Go(readPage)
		} else if err := readPage(); err != nil {
			return nil, false, err
		} else if hasMore = pages[0].More; hasMore {
			lastID = string(pages[0].Kvs[len(pages[0].Kvs)-1].Key[len(directory):])
		}
	}
	if err := group.Wait(); err != nil {
		return nil, false, err
	}
	for i, page := range pages {
		for _, kv := range page.Kvs {
			ids = append(ids, string(kv.Key[len(directories[i]):]))
		}
		if page.More && (!hasMore || ids[len(ids)-1] < lastID) {
			lastID, hasMore = ids[len(ids)-1], true
		}
	}
	ids = slices.DeleteFunc(ids, func(id string) bool { return hasMore && id > lastID })
	slices.Sort(ids)
	return slices.Compact(ids), hasMore, nil
}

// FormatID returns id for display. It is a Go string literal if id contains a character that is not printable, or could
// otherwise be mistaken for another id.
func FormatID(id string) string {
	if strings.TrimSpace(id) != id || strings.HasPrefix(id, `"`) || strings.ContainsFunc(id, func(c rune) bool { return !strconv.IsPrint(c) }) {
		return strconv.Quote(id)
	}
	return id
}

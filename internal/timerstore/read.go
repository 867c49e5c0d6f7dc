package timerstore

import (
	"context"
	"fmt"
	"iter"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/etcdkv"
)

// State is what a timer is doing. Package timer documents the values.
type State string

// The states, in the order of their precedence.
const (
	Running  State = "running"
	Paused   State = "paused"
	Retrying State = "retrying"
	Pending  State = "pending"
	Failed   State = "failed"
)

// Status is the progress of a timer.
type Status struct {
	State State `json:"state"`
	// Next is when the open or next attempt is due. It is zero if there is none.
	Next time.Time `json:"next,omitzero"`
	// Attempts is the number of failed attempts of the open run, and LastError the error of the last.
	Attempts  int    `json:"attempts,omitzero"`
	LastError string `json:"last_error,omitzero"`
	// Failure is the last run that used up its retries, or nil.
	Failure *FailedRun `json:"failure,omitzero"`
}

// FailedRun is a run that used up its retries.
type FailedRun struct {
	FireTime time.Time `json:"fire_time"`
	FailedAt time.Time `json:"failed_at"`
	Attempts int       `json:"attempts"`
	Message  string    `json:"message"`
	// RunID and Instance identify the logs of its last attempt.
	RunID    string `json:"run_id"`
	Instance string `json:"instance"`
}

// Info is a stored timer.
type Info struct {
	Timer
	Status
}

func (s *Snapshot) buildInfo(w *Watermarks) Info {
	s = s.Resolve(w)
	info := Info{Timer: Timer{ID: s.ID, At: s.At.Time(), Cron: s.Cron, TimeZone: s.Zone, Start: s.Start.Time(), End: s.End.Time(), Payload: s.Payload}}
	if info.Next = s.GetFireAfter(s.Cursor).Time(); s.Run != nil {
		info.Next, info.Attempts, info.LastError = s.Run.GetDueTime().Time(), s.Run.Failures, s.Run.Message
	}
	if f := s.Failure; f != nil {
		info.Failure = &FailedRun{FireTime: f.Fire.Time(), FailedAt: f.FailedAt.Time(), Attempts: f.Attempts, Message: f.Message, RunID: f.RunID, Instance: f.Instance}
	}
	switch {
	case s.Run != nil && s.Run.Claimed:
		info.State = Running
	case info.Next.IsZero():
		info.State = Failed
	case s.Paused:
		info.State = Paused
	case info.Attempts > 0:
		info.State = Retrying
	default:
		info.State = Pending
	}
	return info
}

// readResult is timers and their partitions' watermarks, at one revision.
type readResult struct {
	timers     map[string]*mvccpb.KeyValue
	watermarks [PartitionCount][]*mvccpb.KeyValue
}

func (s *Store) readTimers(ctx context.Context, ids []string) (*readResult, error) {
	var ranges []etcdkv.Range
	var hasPartition [PartitionCount]bool
	for _, id := range ids {
		ranges = append(ranges, etcdkv.Key(s.Keys.GetTimerKey(id)))
		if partition := FindPartition(id); !hasPartition[partition] {
			hasPartition[partition], ranges = true, append(ranges, s.Keys.getWatermarkRange(partition))
		}
	}
	found, _, err := s.Registry.KV.Read(ctx, ranges...)
	if err != nil || len(ids) == 0 {
		return nil, err
	}
	result := &readResult{timers: make(map[string]*mvccpb.KeyValue, len(ids))}
	for _, kvs := range found {
		for _, kv := range kvs {
			if partition, id := s.Keys.ParseKey(kv.Key); id != nil {
				result.timers[string(id)] = kv
			} else if partition >= 0 {
				result.watermarks[partition] = append(result.watermarks[partition], kv)
			}
		}
	}
	return result, nil
}

// decodeTimer returns a snapshot with only its ID if the timer does not exist.
func (r *readResult) decodeTimer(id string) (*Snapshot, *Watermarks, error) {
	watermarks := &Watermarks{}
	if r.timers[id] == nil {
		return &Snapshot{ID: id}, watermarks, nil
	}
	for _, kv := range r.watermarks[FindPartition(id)] {
		if err := watermarks.Update(kv, false); err != nil {
			return nil, nil, err
		}
	}
	timer, err := Decode(id, r.timers[id])
	return timer, watermarks, err
}

// Get returns a timer, or ErrNotFound.
func (s *Store) Get(ctx context.Context, id string) (Info, error) {
	if err := s.checkID(id); err != nil {
		return Info{}, err
	}
	found, err := s.readTimers(ctx, []string{id})
	if err != nil {
		return Info{}, s.WrapError(id, err)
	}
	timer, watermarks, err := found.decodeTimer(id)
	if err == nil && timer.Version == "" {
		err = ErrNotFound
	}
	if err != nil {
		return Info{}, s.WrapError(id, err)
	}
	return timer.buildInfo(watermarks), nil
}

// Query selects timers.
type Query struct {
	// Prefix selects the ids that start with it.
	Prefix string
	// Failed selects the timers that have a Failure.
	Failed bool
}

// listPageSize bounds a page of the largest payloads to 32 MiB.
const listPageSize = 512

// List yields the timers that match query, ordered by partition and id, or by id alone with query.Failed. Each page
// is read at its own revision. It continues after the error of an unreadable timer, and ends after any other.
func (s *Store) List(ctx context.Context, query Query) iter.Seq2[Info, error] {
	return func(yield func(Info, error) bool) {
		directories := []string{s.Keys.getFailureKey("")}
		if !query.Failed {
			directories = nil
			for partition := range PartitionCount {
				directories = append(directories, s.Keys.getPartitionKey(partition, timerDirectory))
			}
		}
		for _, directory := range directories {
			for keys := etcdkv.Prefix(directory + query.Prefix); keys.From != ""; {
				ids, found, err := s.readPage(ctx, directory, &keys)
				if err != nil {
					yield(Info{}, fmt.Errorf("queue %q: %w", s.Queue, err))
					return
				}
				for _, id := range ids {
					switch timer, watermarks, err := found.decodeTimer(id); {
					case err != nil:
						if !yield(Info{ID: id}, s.WrapError(id, err)) {
							return
						}
					case timer.Version == "" || query.Failed && timer.Failure == nil:
					case !yield(timer.buildInfo(watermarks), nil):
						return
					}
				}
			}
		}
	}
}

// readPage reads the timers of the first page of keys, which are in directory. It advances keys.From, or clears it
// after the last page.
func (s *Store) readPage(ctx context.Context, directory string, keys *etcdkv.Range) (ids []string, found *readResult, err error) {
	page, err := s.Registry.KV.Get(ctx, keys.From, clientv3.WithRange(keys.To), clientv3.WithLimit(listPageSize), clientv3.WithKeysOnly())
	if err != nil {
		return nil, nil, err
	}
	for _, kv := range page.Kvs {
		ids = append(ids, string(kv.Key[len(directory):]))
	}
	if keys.From = ""; page.More {
		keys.From = directory + ids[len(ids)-1] + "\x00"
	}
	found, err = s.readTimers(ctx, ids)
	return ids, found, err
}

package fanoutstore

import (
	"context"
	"errors"
	"fmt"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
)

// ErrMissingPage means that a page which the state refers to does not exist.
var ErrMissingPage = errors.New("a page of the fan-out is missing from etcd")

// Store accesses the fan-outs of one job.
type Store struct {
	*registry.Registry
	Job string
}

func (s Store) statesKey() string    { return s.FanOutsKey(s.Job) + "states/" }
func (s Store) watermarkKey() string { return s.FanOutsKey(s.Job) + "trimmed" }

// Keys is the keys of one fan-out. All except State and Expiration are prefixes, and Data contains the others.
type Keys struct{ State, Expiration, Data, Plan, Results, Queue, Failures string }

// GetKeys returns the keys of id.
func (s Store) GetKeys(id ID) Keys {
	name := id.formatName()
	data := s.ExpiringDataKey(s.Job, name)
	return Keys{
		State: s.statesKey() + name, Expiration: s.ExpirationKey(s.Job, name),
		Data: data, Plan: data + "plan/", Results: data + "results/", Queue: data + "queue/", Failures: data + "failures/",
	}
}

// FormatPageKey returns the key of a page under prefix. The number of a plan page is the index of its last task.
func FormatPageKey(prefix string, number int64) string {
	return fmt.Sprintf("%s%010d", prefix, number)
}

// FormatQueueKey returns the key of a queue page. The keys sort by due time.
func (k Keys) FormatQueueKey(due record.Time, number int64) string {
	return FormatPageKey(fmt.Sprintf("%s%015d-", k.Queue, due), number)
}

// DeleteData adds the deletion of the fan-out's pages and their expiration to write.
func (k Keys) DeleteData(write *etcdkv.Write) {
	write.Delete(k.Data, clientv3.WithPrefix())
	write.Delete(k.Expiration)
}

// Snapshot is what a commit to a fan-out depends on.
type Snapshot struct {
	// State is nil, and Rev is zero, if the fan-out has no state.
	State *State
	Rev   int64
	// IsExpired is set if the state refers to data that was deleted.
	IsExpired bool
	// Watermark is set if State is nil.
	Watermark    TrimWatermark
	watermarkRev int64
	// ReadRev is a revision at which the snapshot was current.
	ReadRev int64
}

// ReadSnapshot reads the fan-out that has keys.
func (s Store) ReadSnapshot(ctx context.Context, keys Keys) (Snapshot, error) {
	kvs, rev, err := s.KV.Read(ctx, etcdkv.Key(keys.State), etcdkv.Key(keys.Expiration), etcdkv.Key(s.watermarkKey()))
	if err != nil {
		return Snapshot{}, err
	}
	snapshot := Snapshot{ReadRev: rev}
	if len(kvs[0]) == 0 {
		snapshot.Watermark, snapshot.watermarkRev, err = decodeWatermark(kvs[2])
		return snapshot, err
	}
	if snapshot.State, err = etcdkv.Decode[State](kvs[0][0]); err != nil {
		return Snapshot{}, err
	}
	snapshot.Rev, snapshot.IsExpired = kvs[0][0].ModRevision, snapshot.State.Deadline != 0 && len(kvs[1]) == 0
	return snapshot, nil
}

func decodeWatermark(kvs []*mvccpb.KeyValue) (watermark TrimWatermark, rev int64, err error) {
	if len(kvs) == 0 {
		return watermark, 0, nil
	}
	stored, err := etcdkv.Decode[TrimWatermark](kvs[0])
	if err != nil {
		return watermark, 0, err
	}
	return *stored, kvs[0].ModRevision, nil
}

// GuardSnapshot makes write apply only if snapshot is current.
func (s Store) GuardSnapshot(write *etcdkv.Write, keys Keys, snapshot Snapshot) {
	write.Guard(etcdkv.ModifiedAt(keys.State, snapshot.Rev))
	switch {
	case snapshot.State == nil:
		write.Guard(etcdkv.ModifiedAt(s.watermarkKey(), snapshot.watermarkRev))
	case snapshot.State.Deadline != 0 && !snapshot.IsExpired:
		write.Guard(clientv3.Compare(clientv3.Version(keys.Expiration), ">", 0))
	}
}

// Apply commits writes, and returns the revision of the last that passed its guards, or zero. It returns
// etcdkv.ErrFenced once session has ended or the job is deleted.
func (s Store) Apply(ctx context.Context, session *registry.Session, writes ...*etcdkv.Write) (rev int64, err error) {
	_, rev, err = s.KV.Apply(ctx, []clientv3.Cmp{
		session.LiveGuard(), etcdkv.CreatedAt(s.ConfigKey(s.Job, record.KeyDeleted), 0),
		clientv3.Compare(clientv3.Version(s.ConfigKey(s.Job, record.KeyActive)), ">", 0),
	}, writes...)
	return rev, err
}

// FindEndedLeases returns the leases of claims whose instance is no longer live on them. A lease never resumes.
func (s Store) FindEndedLeases(ctx context.Context, claims []Claim) (map[int64]bool, error) {
	isEnded, fetches := map[int64]bool{}, make([]etcdkv.Fetch, len(claims))
	for i, claim := range claims {
		isEnded[claim.Lease] = true
		fetches[i] = etcdkv.Fetch{Key: s.LiveKey(claim.Instance), Found: func(kv *mvccpb.KeyValue) { delete(isEnded, kv.Lease) }}
	}
	if err := s.KV.Fetch(ctx, fetches); err != nil {
		return nil, err
	}
	return isEnded, nil
}

// ReadPlanPage returns the page with the task at index.
func (s Store) ReadPlanPage(ctx context.Context, keys Keys, index int) (*PlanPage, error) {
	response, err := s.KV.Get(ctx, FormatPageKey(keys.Plan, int64(index)), clientv3.WithRange(etcdkv.PrefixEnd(keys.Plan)), clientv3.WithLimit(1))
	if err != nil {
		return nil, err
	}
	for _, kv := range response.Kvs {
		if page, err := etcdkv.Decode[PlanPage](kv); err != nil || page.Contains(index) {
			return page, err
		}
	}
	return nil, fmt.Errorf("%w: no key under %s has task %d", ErrMissingPage, keys.Plan, index)
}

// Contains reports whether the page has the task at index.
func (p *PlanPage) Contains(index int) bool { return p.First <= index && index < p.First+len(p.Tasks) }

// ReadSpanPages returns the first limit queue or failure pages in keys.
func (s Store) ReadSpanPages(ctx context.Context, keys etcdkv.Range, limit int) ([]*SpanPage, error) {
	response, err := s.KV.Get(ctx, keys.From, clientv3.WithRange(keys.To), clientv3.WithLimit(int64(limit)))
	if err != nil {
		return nil, err
	}
	pages := make([]*SpanPage, len(response.Kvs))
	for i, kv := range response.Kvs {
		if pages[i], err = etcdkv.Decode[SpanPage](kv); err != nil {
			return nil, err
		}
		pages[i].Key, pages[i].Rev = string(kv.Key), kv.ModRevision
	}
	return pages, nil
}

// ReadResults returns the result of each of a fan-out's taskCount tasks as JSON, in plan order.
func (s Store) ReadResults(ctx context.Context, keys Keys, taskCount int) ([][]byte, error) {
	results := make([][]byte, taskCount)
	var pageErr error
	_, err := s.KV.Scan(ctx, etcdkv.Prefix(keys.Results), 0, func(kv *mvccpb.KeyValue) {
		page, err := etcdkv.Decode[ResultPage](kv)
		if err != nil {
			pageErr = err
			return
		}
		for i, index := range page.Indexes {
			if i >= len(page.Results) || index < 0 || index >= taskCount || results[index] != nil {
				pageErr = &etcdkv.DecodeError{Key: string(kv.Key), Err: fmt.Errorf("the result of task %d is missing, repeated or not in the plan", index)}
				return
			}
			results[index] = page.Results[i]
		}
	})
	if err = errors.Join(err, pageErr); err != nil {
		return nil, err
	}
	for index, result := range results {
		if result == nil {
			return nil, fmt.Errorf("%w: no key under %s has the result of task %d", ErrMissingPage, keys.Results, index)
		}
	}
	return results, nil
}

// HasUnstartedRestart reports whether a rerun of all items of state's fire has ended before any item started. The
// stored results are then older than the operator asked for.
func (s Store) HasUnstartedRestart(ctx context.Context, state *State) (hasRestart bool, err error) {
	var fetches []etcdkv.Fetch
	_, err = s.KV.Scan(ctx, etcdkv.Prefix(s.OutcomeKey(s.Job, "")), 0, func(kv *mvccpb.KeyValue) {
		if key := string(kv.Key); kv.ModRevision > state.Start.RequestRev && key != s.OutcomeKey(s.Job, state.Start.Request) {
			fetches = append(fetches, etcdkv.Fetch{Key: key, Found: func(kv *mvccpb.KeyValue) {
				if outcome, err := etcdkv.Decode[record.Outcome](kv); err == nil {
					request := &outcome.Request
					hasRestart = hasRestart || request.Kind == record.KindRerun && request.All && state.ID == ID{request.Fire, request.Of}
				}
			}})
		}
	}, clientv3.WithKeysOnly())
	if err == nil {
		err = s.KV.Fetch(ctx, fetches)
	}
	return hasRestart, err
}

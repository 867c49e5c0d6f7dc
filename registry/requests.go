package registry

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/jobconfig"
	"github.com/shardjob/shardjob/internal/model/record"
)

// maxRequestBytes reserves space for the outputs that the outcome stores with the request.
const maxRequestBytes = 2 * record.MaxParameter

var (
	// ErrNoJob means that a job has no active settings: no instance has registered it yet, or it was deleted.
	ErrNoJob = errors.New("no such job")
	// ErrNoRequest means that a request is not open and has no outcome.
	ErrNoRequest = errors.New("no such request")
	// ErrCountChanged means that a request is for a count that has ended or was replaced.
	ErrCountChanged = errors.New("the job's shard count has changed")
	// ErrTooManyRequests means that a job has reached its limit of open requests.
	ErrTooManyRequests = fmt.Errorf("the job has %d open requests, which is the limit", record.MaxRequests)
)

// ApplyEditsFunc returns once a job's active reflects its operator keys. That can depend on the state of the job's
// items, so itemstore.ApplyEdits implements it.
type ApplyEditsFunc func(ctx context.Context, reg *Registry, job string) error

// Submit stores a request unless its id is open or has an outcome. It returns the stored request and whether this
// call created it, so it is idempotent.
//
// A request without an Epoch observes every edit that was stored before the call, and gets the job's newest count.
// If it has a Count, that must match.
func (r *Registry) Submit(ctx context.Context, job string, request record.Request, applyEdits ApplyEditsFunc) (stored *record.Request, created bool, err error) {
	if err := record.CheckName(request.ID); err != nil {
		return nil, false, fmt.Errorf("request id %q %w", record.TruncateText(request.ID, 50), err)
	}
	if err := jobconfig.CheckParameter(request.Parameter); err != nil {
		return nil, false, fmt.Errorf("parameter: %w", err)
	}
	for _, t := range []record.Time{request.Fire, request.NotBefore} {
		if year := t.Time().Year(); year < 1 || year > 9999 { // RFC 3339 has four digits
			return nil, false, fmt.Errorf("the time %v is not in the years 1 to 9999", t)
		}
	}
	request.MayRepeat = MayRepeat(ctx)
	for stored == nil && err == nil {
		stored, created, err = r.trySubmit(ctx, job, request, applyEdits)
	}
	return stored, created, err
}

// trySubmit returns a nil request and no error if the job changed concurrently.
func (r *Registry) trySubmit(ctx context.Context, job string, request record.Request, applyEdits ApplyEditsFunc) (*record.Request, bool, error) {
	key, outcomeKey := r.RequestKey(job, request.ID), r.OutcomeKey(job, request.ID)
	activeKey, deletedKey := r.ConfigKey(job, record.KeyActive), r.ConfigKey(job, record.KeyDeleted)
	resp, err := r.KV.Txn(ctx, nil, []clientv3.Op{
		clientv3.OpGet(key), clientv3.OpGet(outcomeKey),
		clientv3.OpGet(r.RequestKey(job, ""), clientv3.WithPrefix(), clientv3.WithCountOnly()),
		clientv3.OpGet(r.ConfigKey(job, ""), clientv3.WithPrefix()),
	}, nil)
	if err != nil {
		return nil, false, err
	}
	found := func(i int) []*mvccpb.KeyValue { return resp.Responses[i].GetResponseRange().GetKvs() }
	if existing, _, err := DecodeRequest(request.ID, found(0), found(1)); !errors.Is(err, ErrNoRequest) {
		return existing, false, err
	}
	config := r.decodeConfig(job, found(3))
	switch {
	case config.ActiveRev == 0 || config.Deleted():
		return nil, false, ErrNoJob
	case config.Active == nil:
		return nil, false, errors.Join(config.Unreadable()...)
	case !config.Reconciled && request.Epoch == 0:
		return nil, false, applyEdits(ctx, r, job)
	}
	limit := int64(record.MaxRequests)
	if request.Kind == record.KindStop {
		limit *= 2 // a job at the limit can still be stopped
	}
	if resp.Responses[2].GetResponseRange().GetCount() >= limit {
		return nil, false, ErrTooManyRequests
	}
	value, err := encodeRequest(&request, config.Active)
	if err != nil {
		return nil, false, err
	}
	command := Command{Write: &etcdkv.Write{}}
	command.Write.Guard(etcdkv.CreatedAt(key, 0), etcdkv.CreatedAt(outcomeKey, 0), etcdkv.CreatedAt(deletedKey, 0), etcdkv.ModifiedAt(activeKey, config.ActiveRev))
	command.Write.Put(key, value)
	if r.Actor != nil {
		command.Entry = newRequestEntry(job, &request)
	}
	applied, rev, err := r.Commit(ctx, command)
	if applied == 0 {
		return nil, false, err
	}
	request.Rev, request.ModRev = rev, rev
	return &request, true, nil
}

// newRequestEntry returns the audit entry of request. The target of a stop is the request that it ends, if any.
func newRequestEntry(job string, request *record.Request) record.AuditEntry {
	entry := record.AuditEntry{Action: string(request.Kind), Job: job, Target: request.ID}
	var details []string
	addDetail := func(isPresent bool, format string, args ...any) {
		if isPresent {
			details = append(details, fmt.Sprintf(format, args...))
		}
	}
	if request.Kind == record.KindStop {
		entry.Target = request.Of
	}
	addDetail(request.Fire != 0 && request.Through == 0, "fire %v", request.Fire)
	addDetail(request.Through != 0, "fires %v to %v", request.Fire, request.Through)
	addDetail(request.Kind == record.KindRerun && request.Of != "", "of request %s", request.Of)
	addDetail(request.NotBefore != 0, "at %v", request.NotBefore)
	addDetail(request.Priority != 0, "priority %d", request.Priority)
	addDetail(request.Parallel > 1, "parallel %d", request.Parallel)
	addDetail(request.Partial, "partial")
	addDetail(request.Parameter != "", "with a parameter")
	addDetail(len(request.Items) > 0, "items %v", request.Items) // last, since it may be truncated
	entry.Detail = strings.Join(details, ", ")
	return entry
}

// encodeRequest sets the fields of request that derive from active, and returns its stored value.
func encodeRequest(request *record.Request, active *record.Active) (string, error) {
	if request.Kind != record.KindStop && active.Modes().Continuous {
		return "", ErrContinuous
	}
	if err := jobconfig.CheckRequestParameter(&active.Settings, request.Parameter); err != nil {
		return "", fmt.Errorf("parameter: %w", err)
	}
	request.WhilePaused = active.Paused
	if err := SetRequestEpoch(request, active); err != nil {
		return "", err
	}
	value := record.Encode(request)
	if len(value) > maxRequestBytes {
		return "", fmt.Errorf("the request has %d bytes as JSON, and the limit is %d", len(value), maxRequestBytes)
	}
	return value, nil
}

// SetRequestEpoch sets the count of request, as Submit describes, and checks that its items are in range.
func SetRequestEpoch(request *record.Request, active *record.Active) error {
	if err := active.CheckCounts(); err != nil {
		return err
	}
	count := active.NewestCount()
	switch i := slices.IndexFunc(active.Counts, func(c record.ShardEpoch) bool { return c.Epoch == request.Epoch }); {
	case i >= 0:
		count = active.Counts[i]
	case request.Epoch == 0 && request.Count == 0 && active.NextShards != 0:
		count = record.ShardEpoch{Epoch: record.PendingEpoch, Shards: active.NextShards}
	}
	if request.Epoch != 0 && request.Epoch != count.Epoch || request.Count != 0 && request.Count != count.Shards {
		return fmt.Errorf("%w to %d since", ErrCountChanged, active.Shards)
	}
	request.Epoch, request.Count = count.Epoch, count.Shards
	if n := len(request.Items); n > 0 && (request.Items[0] < 0 || request.Items[n-1] >= request.Count) {
		return fmt.Errorf("items %v are not all among the job's, which are 0 to %d", request.Items, request.Count-1)
	}
	if err := checkBroadcastItems(request, active); err != nil {
		return err
	}
	return checkRequest(request)
}

// checkBroadcastItems refuses a request for some items of a broadcast job if their indexes may name other instances
// when it runs than they do now.
func checkBroadcastItems(request *record.Request, active *record.Active) error {
	switch {
	case len(request.Items) == 0 || request.Kind == record.KindStop:
	case request.NotBefore != 0 && active.Modes().Broadcast:
		return errors.New("a timed request for some items cannot be combined with Broadcast: by then the items may belong to other instances")
	case len(active.Counts) > 1 && active.HasMembers():
		return errors.New("the job's instances are changing, and its items may then belong to other instances; repeat the request after the change")
	}
	return nil
}

// DecodeRequest decodes a request from the results of reading its RequestKey and its OutcomeKey.
func DecodeRequest(id string, open, closed []*mvccpb.KeyValue) (*record.Request, *record.Outcome, error) {
	if len(open) > 0 {
		request, err := etcdkv.Decode[record.Request](open[0])
		if err == nil {
			request.ID, request.Rev, request.ModRev = id, open[0].CreateRevision, open[0].ModRevision
		}
		return request, nil, err
	}
	if len(closed) == 0 {
		return nil, nil, ErrNoRequest
	}
	outcome, err := etcdkv.Decode[record.Outcome](closed[0])
	if err != nil {
		return nil, nil, err
	}
	outcome.Request.ID = id
	return &outcome.Request, outcome, nil
}

// ReadRequest returns a request, and its outcome if it has ended.
func (r *Registry) ReadRequest(ctx context.Context, job, id string) (*record.Request, *record.Outcome, error) {
	kvs, _, err := r.KV.Read(ctx, etcdkv.Key(r.RequestKey(job, id)), etcdkv.Key(r.OutcomeKey(job, id)))
	if err != nil {
		return nil, nil, err
	}
	return DecodeRequest(id, kvs[0], kvs[1])
}

// AwaitOutcome watches a request until it ends. It retries while etcd is unreachable, and fails if etcd denies
// access.
func (r *Registry) AwaitOutcome(ctx context.Context, job, id string) (*record.Outcome, error) {
	for {
		var closed []*mvccpb.KeyValue
		watcher := etcdkv.ListWatcher{Client: r.KV, Ranges: []etcdkv.Range{etcdkv.Key(r.OutcomeKey(job, id)), etcdkv.Key(r.RequestKey(job, id))}}
		watcher.Apply = func(u etcdkv.Update) bool {
			exists := len(u.Events) > 0 && !etcdkv.IsDelete(u.Events[len(u.Events)-1])
			if u.RangeIndex == 0 && exists {
				closed = append(closed, u.Events[len(u.Events)-1].Kv)
			}
			return exists == (u.RangeIndex == 1)
		}
		if err := watcher.Run(ctx); err != nil {
			return nil, err
		}
		_, outcome, err := DecodeRequest(id, nil, closed)
		if closed == nil { // the request is deleted, and the event of its outcome may not have arrived yet
			_, outcome, err = r.ReadRequest(ctx, job, id)
		}
		if outcome != nil || errors.Is(err, ErrNoRequest) || etcdkv.IsDecodeError(err) || etcdkv.IsAccessDenied(err) {
			return outcome, err
		}
	}
}

// ReadOpenRequests returns a job's open requests in the order of their IDs. It omits unreadable ones,
// which never run.
func (r *Registry) ReadOpenRequests(ctx context.Context, job string) (requests []*record.Request, err error) {
	prefix := r.RequestKey(job, "")
	_, err = r.KV.Scan(ctx, etcdkv.Prefix(prefix), 0, func(kv *mvccpb.KeyValue) {
		if request, _, err := DecodeRequest(string(kv.Key[len(prefix):]), []*mvccpb.KeyValue{kv}, nil); err == nil && checkRequest(request) == nil {
			requests = append(requests, request)
		}
	})
	return requests, err
}

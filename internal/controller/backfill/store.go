// Package backfill stores downstream backfills, and has the controller that requests their fires in order.
package backfill

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/shardjob/shardjob/internal/dependency"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
)

const (
	// MaxIDLength leaves space in a request's ID for the suffix of GetRequestID.
	MaxIDLength = 150
	// maxOpen and maxEnded limit the stored backfills of a namespace.
	maxOpen, maxEnded = 20, 50
	// maxPlanBytes keeps a plan and its progress under etcd's request size limit.
	maxPlanBytes = 900 << 10
)

// Backfill is a downstream backfill at one revision. It must not be modified, since readers share it.
type Backfill struct {
	ID       string
	Graph    *dependency.Graph
	Progress *dependency.Progress
	Rev      int64 // of Progress
}

// GetRequestID returns the ID of the request for node after the given number of resumes.
func (b *Backfill) GetRequestID(node dependency.Node, resumes int) string {
	id := fmt.Sprintf("%s%d", b.getRequestPrefix(), int64(b.Graph.GetFireTime(node)))
	if resumes > 0 {
		id += fmt.Sprint("-", resumes)
	}
	return id
}

func (b *Backfill) getRequestPrefix() string { return b.ID + "-" + b.Graph.Nonce + "-" }

// HasRequest reports whether id comes from GetRequestID.
func (b *Backfill) HasRequest(id string) bool { return strings.HasPrefix(id, b.getRequestPrefix()) }

// Store reads and writes the backfills of a namespace. It is safe for concurrent use.
type Store struct {
	Registry *registry.Registry
	// GetCache, if set, lets the store return each plan with the current names of its jobs. Read does so without it.
	GetCache func() *registry.Cache

	mu     sync.Mutex
	graphs map[string]*dependency.Graph // by Progress.PlanDigest
}

func (s *Store) getKey(directory, id string) string {
	return s.Registry.Prefixes.Namespace + "backfills/" + directory + "/" + id
}
func (s *Store) getPlanKey(id string) string  { return s.getKey("plans", id) }
func (s *Store) getOpenKey(id string) string  { return s.getKey("open", id) }
func (s *Store) getEndedKey(id string) string { return s.getKey("ended", id) }

// Read returns a backfill, or registry.ErrNoRequest.
func (s *Store) Read(ctx context.Context, id string) (*Backfill, error) {
	found, err := s.readRanges(ctx, 0, etcdkv.Key(s.getOpenKey(id)), etcdkv.Key(s.getEndedKey(id)))
	if len(found) == 0 {
		return nil, cmp.Or(err, registry.ErrNoRequest)
	}
	if s.GetCache == nil {
		err = s.readCurrentNames(ctx, found[0])
	}
	return found[0], err
}

// ListOpen returns the backfills that have not ended. It omits unreadable ones, and then also returns a decode error.
func (s *Store) ListOpen(ctx context.Context) ([]*Backfill, error) {
	return s.readRanges(ctx, 0, etcdkv.Prefix(s.getOpenKey("")))
}

// ListOpenAfter is ListOpen with the backfills that ended after the revision rev.
func (s *Store) ListOpenAfter(ctx context.Context, rev int64) ([]*Backfill, error) {
	return s.readRanges(ctx, rev, etcdkv.Prefix(s.getOpenKey("")), etcdkv.Prefix(s.getEndedKey("")))
}

// readRanges returns the backfills whose progress is in ranges, except those that ended at or before endedAfterRev.
func (s *Store) readRanges(ctx context.Context, endedAfterRev int64, ranges ...etcdkv.Range) (backfills []*Backfill, decodeErr error) {
	found, rev, err := s.Registry.KV.Read(ctx, ranges...)
	if err != nil {
		return nil, err
	}
	for _, kv := range slices.Concat(found...) {
		if kv.ModRevision <= endedAfterRev && strings.HasPrefix(string(kv.Key), s.getEndedKey("")) {
			continue
		}
		switch backfill, err := s.loadBackfill(ctx, kv, rev); {
		case err == nil:
			backfills = append(backfills, backfill)
		case etcdkv.IsDecodeError(err):
			decodeErr = errors.Join(decodeErr, err)
		default:
			return nil, err
		}
	}
	return backfills, decodeErr
}

// loadBackfill decodes the progress in kv, and reads its plan at rev unless that is cached.
func (s *Store) loadBackfill(ctx context.Context, kv *mvccpb.KeyValue, rev int64) (b *Backfill, err error) {
	b = &Backfill{ID: string(kv.Key[strings.LastIndexByte(string(kv.Key), '/')+1:]), Rev: kv.ModRevision}
	if b.Progress, err = etcdkv.Decode[dependency.Progress](kv); err != nil {
		return nil, err
	}
	s.mu.Lock()
	b.Graph = s.graphs[b.Progress.PlanDigest]
	s.mu.Unlock()
	if b.Graph == nil {
		if b.Graph, err = s.readGraph(ctx, b.ID, rev); err != nil {
			return nil, err
		}
	}
	if !b.Progress.Matches(b.Graph.Plan) {
		return nil, &etcdkv.DecodeError{Key: string(kv.Key), Err: errors.New("its fires differ from those of its plan")}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.graphs == nil || len(s.graphs) > 2*maxOpen {
		s.graphs = map[string]*dependency.Graph{}
	}
	s.graphs[b.Progress.PlanDigest] = b.Graph
	if s.GetCache != nil {
		b.Graph = renameJobs(b.Graph, func(name string) string { return s.GetCache().ResolveJob(name).Name })
	}
	return b, nil
}

func (s *Store) readGraph(ctx context.Context, id string, rev int64) (*dependency.Graph, error) {
	key := s.getPlanKey(id)
	found, _, err := s.Registry.KV.ReadAt(ctx, rev, etcdkv.Key(key))
	if err != nil {
		return nil, err
	} else if len(found[0]) == 0 {
		return nil, &etcdkv.DecodeError{Key: key, Err: errors.New("the key does not exist")}
	}
	plan, err := etcdkv.Decode[dependency.Plan](found[0][0])
	if err != nil {
		return nil, err
	}
	graph, err := dependency.NewGraph(plan)
	if err != nil {
		return nil, &etcdkv.DecodeError{Key: key, Err: err}
	}
	return graph, nil
}

// Open stores plan and progress as an open backfill, and reports whether it did. endedRev is zero for a new backfill,
// and otherwise the Rev of the ended one that this resumes.
func (s *Store) Open(ctx context.Context, id string, plan *dependency.Plan, progress *dependency.Progress, endedRev int64) (bool, error) {
	planValue := record.Encode(plan)
	if len(planValue) > maxPlanBytes {
		return false, fmt.Errorf("the plan has %d bytes as JSON, and the limit is %d", len(planValue), maxPlanBytes)
	}
	found, _, err := s.Registry.KV.Read(ctx, etcdkv.Prefix(s.getOpenKey("")), etcdkv.Prefix(s.getEndedKey("")))
	if err != nil {
		return false, err
	} else if len(found[0]) >= maxOpen {
		return false, fmt.Errorf("the namespace has %d open downstream backfills, which is the limit", maxOpen)
	}
	progress.PlanDigest = record.Digest(planValue)
	write := &etcdkv.Write{}
	write.Guard(etcdkv.CreatedAt(s.getOpenKey(id), 0), etcdkv.ModifiedAt(s.getEndedKey(id), endedRev))
	write.Put(s.getPlanKey(id), planValue)
	write.Put(s.getOpenKey(id), record.Encode(progress))
	write.Delete(s.getEndedKey(id))
	if _, _, err := s.Registry.KV.Apply(ctx, nil, s.planTrim(found[1], id)...); err != nil {
		return false, err
	}
	root := plan.Jobs[0]
	entry := record.AuditEntry{Action: string(record.KindBackfill), Job: root.Name, Target: id, Detail: "downstream, resumed"}
	if endedRev == 0 {
		entry.Detail = fmt.Sprintf("downstream, fires %v to %v", root.Fires[0], root.Fires[len(root.Fires)-1])
	}
	applied, _, err := s.Registry.Commit(ctx, registry.Command{Write: write, Entry: entry})
	return applied > 0, err
}

// planTrim returns the deletes of all but the newest maxEnded of the ended backfills, except for keptID.
func (s *Store) planTrim(ended []*mvccpb.KeyValue, keptID string) (writes []*etcdkv.Write) {
	slices.SortFunc(ended, func(a, b *mvccpb.KeyValue) int { return cmp.Compare(b.ModRevision, a.ModRevision) })
	for _, kv := range ended[min(len(ended), maxEnded):] {
		if id := strings.TrimPrefix(string(kv.Key), s.getEndedKey("")); id != keptID {
			write := etcdkv.DeleteUnchanged(string(kv.Key), kv.ModRevision)
			write.Delete(s.getPlanKey(id))
			writes = append(writes, write)
		}
	}
	return writes
}

// PutProgress adds to write the replacement of the progress of the open backfill b, if that is unchanged.
func (s *Store) PutProgress(write *etcdkv.Write, b *Backfill, next *dependency.Progress) {
	key := s.getOpenKey(b.ID)
	write.Guard(etcdkv.ModifiedAt(key, b.Rev))
	if next.Ended != 0 {
		write.Delete(key)
		key = s.getEndedKey(b.ID)
	}
	write.Put(key, record.Encode(next))
}

// AwaitEnd returns once the backfill is not open. It retries while etcd is unreachable, and fails if etcd denies
// access.
func (s *Store) AwaitEnd(ctx context.Context, id string) error {
	watcher := etcdkv.ListWatcher{Client: s.Registry.KV, Ranges: []etcdkv.Range{etcdkv.Key(s.getOpenKey(id))}}
	watcher.Apply = func(u etcdkv.Update) bool {
		return !slices.ContainsFunc(u.Events, etcdkv.IsDelete) && (len(u.Events) > 0 || !u.IsSnapshot)
	}
	return watcher.Run(ctx)
}

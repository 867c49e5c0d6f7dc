package rename

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/controller/requests"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/successes"
	"github.com/shardjob/shardjob/registry"
	"github.com/shardjob/shardjob/registry/itemstore"
	"github.com/shardjob/shardjob/registry/ledger"
)

// followerTimeout is how long after its start a rename waits for followers to read the old name's ledger. Only those
// of 4ef06df need that, since they find no result in a moved page.
const followerTimeout = 5 * time.Second

// errChanged means that another writer has changed a key since it was read. The next attempt reads it again.
var errChanged = errors.New("a key has changed during the rename")

// mover is one attempt to finish a rename. Each of its steps can be repeated.
type mover struct {
	*reconciler
	*record.Rename // as stored under the old name
	fence          []clientv3.Cmp
}

// moveJob continues a rename that has started, and reports whether nothing is left to do.
func (r *reconciler) moveJob(ctx context.Context, from, to string) (isDone bool, err error) {
	m, source, err := r.openMover(ctx, from, to)
	if m == nil && err == nil {
		return true, nil
	} else if err == nil {
		isDone, err = m.runSteps(ctx, source)
	}
	if errors.Is(err, etcdkv.ErrFenced) {
		err = errChanged
	}
	if err != nil {
		return false, fmt.Errorf("job %q to %q: %w", from, to, err)
	}
	return isDone, nil
}

// openMover takes over a rename, which fences the writes of earlier attempts. It returns no mover if the rename has
// ended.
func (r *reconciler) openMover(ctx context.Context, from, to string) (*mover, *registry.Job, error) {
	snapshot, err := r.reg.Snapshot(ctx, from, to)
	if err != nil {
		return nil, nil, err
	}
	source, _ := snapshot.Job(from)
	target, _ := snapshot.Job(to)
	switch {
	case !target.Rename.IsMoving() || target.Rename.From != from || target.Deleted():
		return nil, nil, nil
	case !source.IsMovingWith(target) || source.Rename.Active == nil || source.Rename.Active.CheckCounts() != nil:
		return nil, nil, errors.New("the old name was deleted or damaged while its keys moved; delete the job under its new name too")
	}
	targetKey, targetRev := r.reg.ConfigKey(to, record.KeyActive), target.ActiveRev
	if rename := *target.Rename; rename.Lease != r.Session.Lease || r.mustFence {
		rename.Lease = r.Session.Lease
		write := &etcdkv.Write{}
		write.Guard(etcdkv.ModifiedAt(targetKey, targetRev))
		write.Put(targetKey, record.Encode(&rename))
		if _, targetRev, err = r.Term.Apply(ctx, write); targetRev == 0 {
			return nil, nil, cmp.Or(err, errChanged)
		}
	}
	fence := []clientv3.Cmp{r.Session.LiveGuard(), etcdkv.ModifiedAt(targetKey, targetRev), etcdkv.ModifiedAt(r.reg.ConfigKey(from, record.KeyActive), source.ActiveRev)}
	return &mover{reconciler: r, Rename: source.Rename, fence: fence}, source, nil
}

func (m *mover) runSteps(ctx context.Context, source *registry.Job) (isDone bool, err error) {
	writes, err := itemstore.PlanLeaseRemoval(ctx, m.reg, itemstore.Query{Job: m.From, Count: m.Active.Counts[0]}, &m.Session.Restoration, m.Now())
	if err == nil {
		_, err = m.apply(ctx, writes...)
	}
	if err == nil { // the leader could otherwise complete a request of which the new name has a copy
		err = requests.CompleteEnded(ctx, m.Term, source, m.Now())
	}
	if err != nil {
		return false, err
	}
	if elapsed := m.Now().Sub(m.Started); elapsed.Abs() < followerTimeout {
		if lagging, err := ledger.ListLaggingFollowers(ctx, m.reg, m.From, m.Now()); err != nil || len(lagging) > 0 {
			return false, err
		}
	}
	if err := m.summarizeLedger(ctx); err != nil {
		return false, err
	}
	emptyRev, err := m.moveKeys(ctx)
	if err != nil {
		return false, err
	}
	if isDone, err := m.moveOwnedJobs(ctx); !isDone {
		return false, err
	}
	rev, err := m.commit(ctx, emptyRev)
	if err != nil {
		return false, err
	}
	m.Log.Info("renamed a job", "job", m.To, "renamed_from", m.From)
	m.Cache.AwaitConfig(ctx, rev)
	return true, nil
}

// apply commits writes, and returns the revision of the last. It returns errChanged if a guard has failed.
func (m *mover) apply(ctx context.Context, writes ...*etcdkv.Write) (rev int64, err error) {
	applied, rev, err := m.reg.KV.Apply(ctx, m.fence, writes...)
	if err == nil && applied < len(writes) {
		err = errChanged
	}
	return rev, err
}

// summarizeLedger extends the old name's record.Successes to all of its pages. Dependents read it in place of the moved
// pages, which arrive gradually, and in which an older release finds no result.
func (m *mover) summarizeLedger(ctx context.Context) error {
	summary, err := ledger.ReadSuccesses(ctx, m.reg, m.From)
	if err != nil && !etcdkv.IsDecodeError(err) { // an unreadable one is replaced
		return err
	}
	summary = cmp.Or(summary, &record.Successes{})
	var pages []*mvccpb.KeyValue
	rev, err := m.reg.KV.Scan(ctx, etcdkv.Prefix(m.reg.LedgerKey(m.From)), 0, func(kv *mvccpb.KeyValue) {
		if kv.ModRevision > summary.Rev {
			pages = append(pages, kv)
		}
	}, clientv3.WithKeysOnly())
	if err != nil || len(pages) == 0 {
		return err
	}
	origin := m.Active
	if owner, _ := m.Cache.Job(origin.Owner()); owner.Rename != nil {
		origin = owner.Rename.Active
	} else if owner.Active != nil {
		origin = owner.Active
	}
	schedule, err := successes.BuildTimeline(origin)
	if err != nil {
		return err
	}
	slices.SortStableFunc(pages, func(a, b *mvccpb.KeyValue) int { return cmp.Compare(a.ModRevision, b.ModRevision) })
	index, fetches := successes.NewIndex(schedule, summary), make([]etcdkv.Fetch, len(pages))
	for i, page := range pages {
		fetches[i] = etcdkv.Fetch{Key: string(page.Key), Found: func(kv *mvccpb.KeyValue) {
			if page, err := etcdkv.Decode[record.Page](kv); err == nil {
				index.AddPage(page)
			}
		}}
	}
	if err := m.reg.KV.Fetch(ctx, fetches); err != nil {
		return err
	}
	next, write := index.Summarize(rev), &etcdkv.Write{}
	next.Format = summary.Format
	write.Put(ledger.SuccessesKey(m.reg, m.From), record.Encode(next))
	_, err = m.apply(ctx, write)
	return err
}

// moveOwnedJobs renames the jobs that the old name owns, and reports whether all have moved. They start after their
// owner's keys have moved, which their runs read, and end before it runs again and waits for their requests.
func (m *mover) moveOwnedJobs(ctx context.Context) (isDone bool, err error) {
	if m.Owner != "" {
		return true, nil
	}
	m.ownedJobs, isDone = nil, true
	for _, owned := range m.listOwnedJobs(m.From) {
		name := getOwnedName(owned.Name, m.From, m.To)
		if owned.Rename == nil {
			if isStarted, err := m.startOwnedJob(ctx, owned, name); err != nil {
				return false, err
			} else if !isStarted {
				isDone = false
				continue
			}
		}
		isMoved, err := m.moveJob(ctx, owned.Name, name)
		if err != nil {
			return false, err
		}
		isDone = isDone && isMoved
	}
	return isDone, nil
}

// startOwnedJob starts the rename of owned to name, and reports whether it has.
func (m *mover) startOwnedJob(ctx context.Context, owned *registry.Job, name string) (isStarted bool, err error) {
	servers := m.Cache.Servers()
	if reason, isConflict := m.describeOwnedBlocker(owned, m.From, m.To, servers); isConflict {
		return false, errors.New(reason)
	} else if reason != "" {
		return false, nil
	}
	spec := m.instance.Host.LookupSpec(name)
	if decodeSettings(spec).RenamedFrom() != owned.Name { // another service has the job, or only older runs need it
		settings := decodeSettings(owned.Keys.Get(record.KeySpec))
		if settings.Shards == 0 {
			settings = new(owned.Active.Settings)
		}
		settings.Annotate(record.AnnotationOwner, m.To)
		settings.Annotate(record.AnnotationRenamedFrom, owned.Name)
		spec = record.Encode(&record.Spec{Settings: *settings})
	}
	target, _ := m.Cache.Job(name)
	rename := record.NewRename(owned.Name, name, m.Started)
	rename.Owner = m.From
	applied, _, err := m.reg.KV.Apply(ctx, m.fence, m.buildStart(owned, target, spec, rename, servers))
	return applied > 0, err
}

package ledger

import (
	"context"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
)

func (f *Feed) positionKey() string  { return f.prefix + "followers/" + f.name }
func (f *Feed) notesKey() string     { return f.prefix + "following/" + f.name + "/notes/" }
func (f *Feed) semaphoreKey() string { return f.prefix + "following/" + f.name + "/line/" }

// Semaphore returns the semaphore that elects the active follower process. report is as for Session.Semaphore.
func (f *Feed) Semaphore(leaseCtx context.Context, session *registry.Session, report func(error)) *etcdkv.Semaphore {
	return session.Semaphore(leaseCtx, f.semaphoreKey(), report)
}

// Position is a follower's stored position.
type Position struct {
	record.Follower
	feed *Feed
	rev  int64 // of its key
}

// Open returns the follower's position. If there is none, it stores initial(current revision). It returns registry.ErrNoJob
// for a job that is being deleted or renamed.
func (f *Feed) Open(ctx context.Context, initial func(rev int64) record.Follower) (*Position, error) {
	key := f.positionKey()
	for {
		found, rev, err := f.reg.KV.Read(ctx, etcdkv.Key(key), etcdkv.Key(f.reg.ConfigKey(f.job, record.KeyDeleted)))
		switch {
		case err != nil:
			return nil, err
		case len(found[0]) > 0:
			stored, err := etcdkv.Decode[record.Follower](found[0][0])
			if err != nil {
				return nil, err
			}
			return &Position{Follower: *stored, feed: f, rev: found[0][0].ModRevision}, nil
		case len(found[1]) > 0:
			return nil, registry.ErrNoJob
		}
		activeRev, err := f.checkRename(ctx)
		if err != nil {
			return nil, err
		}
		stored, guards := initial(rev), []clientv3.Cmp{etcdkv.CreatedAt(key, 0), etcdkv.ModifiedAt(f.reg.ConfigKey(f.job, record.KeyActive), activeRev)}
		if _, err := f.reg.KV.Txn(ctx, guards, []clientv3.Op{clientv3.OpPut(key, record.Encode(&stored))}, nil); err != nil {
			return nil, err
		}
	}
}

// Save stores the position if permit is still held. It can be retried after any error except etcdkv.ErrFenced and
// etcdkv.ErrRestored.
func (p *Position) Save(ctx context.Context, permit *etcdkv.Waiter) error {
	key := p.feed.positionKey()
	for {
		// The nested transaction tells whether the permit's guard is the one that failed.
		resp, err := p.feed.reg.KV.Txn(ctx, []clientv3.Cmp{permit.Guard(), etcdkv.ModifiedAt(key, p.rev)},
			[]clientv3.Op{clientv3.OpPut(key, record.Encode(&p.Follower))},
			[]clientv3.Op{clientv3.OpGet(key), clientv3.OpTxn([]clientv3.Cmp{permit.Guard()}, nil, nil)})
		if err != nil {
			return err
		}
		if resp.Succeeded {
			p.rev = resp.Header.Revision
			return nil
		}
		stored := resp.Responses[0].GetResponseRange().GetKvs()
		switch {
		case !resp.Responses[1].GetResponseTxn().GetSucceeded() || len(stored) == 0:
			return etcdkv.ErrFenced
		case stored[0].ModRevision < p.rev:
			return etcdkv.ErrRestored
		}
		p.rev = stored[0].ModRevision // an earlier attempt has applied
	}
}

// ReadNotes returns a follower's notes by subject, and an error for each that it cannot decode.
func ReadNotes[T any](ctx context.Context, f *Feed) (notes map[string]*T, unreadable map[string]error, err error) {
	notes, unreadable = map[string]*T{}, map[string]error{}
	_, err = f.reg.KV.Scan(ctx, etcdkv.Prefix(f.notesKey()), 0, func(kv *mvccpb.KeyValue) {
		subject := string(kv.Key[len(f.notesKey()):])
		if note, err := etcdkv.Decode[record.Note[T]](kv); err != nil {
			unreadable[subject] = err
		} else {
			notes[subject] = &note.Value
		}
	})
	return notes, unreadable, err
}

// WriteNotes stores notes, and deletes those that are nil, if permit is still held.
func WriteNotes[T any](ctx context.Context, f *Feed, permit *etcdkv.Waiter, notes map[string]*T) error {
	var writes []*etcdkv.Write
	for subject, note := range notes {
		u := &etcdkv.Write{}
		if note == nil {
			u.Delete(f.notesKey() + subject)
		} else {
			u.Put(f.notesKey()+subject, record.Encode(&record.Note[T]{Value: *note}))
		}
		writes = append(writes, u)
	}
	_, _, err := f.reg.KV.Apply(ctx, []clientv3.Cmp{permit.Guard()}, writes...)
	return err
}

// Source identifies what creates fires: a job's schedule, or one of its requests.
type Source struct{ Job, Request string }

// SourceState is the stored state of a Source.
type SourceState struct {
	// Deleted is set if the job or the request no longer exists.
	Deleted bool
	Active  *record.Active // of a schedule, if it can be read
}

// ReadSources returns the state of each source, all at one revision.
func ReadSources(ctx context.Context, reg *registry.Registry, sources []Source) ([]SourceState, int64, error) {
	keys := make([]etcdkv.Range, len(sources))
	for i, s := range sources {
		if keys[i] = etcdkv.Key(reg.RequestKey(s.Job, s.Request)); s.Request == "" {
			keys[i] = etcdkv.Key(reg.ConfigKey(s.Job, record.KeyActive))
		}
	}
	found, rev, err := reg.KV.Read(ctx, keys...)
	states := make([]SourceState, len(found))
	for i, kvs := range found {
		if states[i].Deleted = len(kvs) == 0; states[i].Deleted || sources[i].Request != "" {
			continue
		}
		if active, err := etcdkv.Decode[record.Active](kvs[0]); err == nil && active.CheckCounts() == nil {
			states[i].Active = active
		}
	}
	return states, rev, err
}

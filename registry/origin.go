package registry

import (
	"context"
	"errors"
	"strings"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
)

// Origin is the job whose schedule defines another job's fire times: its owner, or else the job itself.
type Origin struct {
	Job    string
	Active *record.Active // nil if there is no such job, or it is being renamed
	Rev    int64          // of Active
}

// ReadOrigin returns a job's origin and the revision of the read.
func (r *Registry) ReadOrigin(ctx context.Context, job string) (origin Origin, rev int64, err error) {
	for {
		origin = Origin{Job: job}
		var found [][]*mvccpb.KeyValue
		if found, rev, err = r.KV.Read(ctx, etcdkv.Key(r.ConfigKey(job, record.KeyActive))); err != nil || len(found[0]) == 0 {
			return origin, rev, err
		}
		if record.DecodeRename(found[0][0].Value) != nil {
			return origin, rev, nil
		}
		if origin.Active, err = etcdkv.Decode[record.Active](found[0][0]); err != nil {
			return origin, rev, err
		}
		origin.Rev = found[0][0].ModRevision
		owner := origin.Active.Owner()
		if !strings.HasPrefix(job, owner+".") || owner == "" {
			return origin, rev, nil
		}
		job = owner
	}
}

// WatchJob watches one or two key ranges of a job until ctx ends. It calls list first, and again after a failure and
// whenever the job's origin changes.
func (r *Registry) WatchJob(ctx context.Context, job string, ranges []etcdkv.Range, list func(context.Context, Origin, int64) error, apply func(etcdkv.Update), onError func(error)) {
	watcher := etcdkv.ListWatcher{Client: r.KV, Ranges: ranges}
	watcher.Apply = func(u etcdkv.Update) bool {
		if u.RangeIndex < len(ranges) {
			apply(u)
		}
		return u.RangeIndex < len(ranges)
	}
	follow := func(ctx context.Context) error {
		ctx, cancel := context.WithCancel(clientv3.WithRequireLeader(ctx))
		defer cancel()
		watches, err := watcher.OpenWatches(ctx, cancel)
		if err != nil {
			return err
		}
		origin, rev, err := r.ReadOrigin(ctx, job)
		if err != nil {
			return err
		}
		if watches[len(ranges)], err = r.KV.Watch(ctx, cancel, etcdkv.Key(r.ConfigKey(origin.Job, record.KeyActive)), clientv3.WithRev(rev+1)); err != nil {
			return err
		}
		if err := list(ctx, origin, rev); err != nil {
			return err
		}
		return watcher.DispatchEvents(ctx, watches, rev)
	}
	for stream := ctx; ctx.Err() == nil; {
		for range backoff.Attempts(ctx) {
			err := follow(stream)
			if errors.Is(err, etcdkv.ErrWatchDone) || ctx.Err() != nil {
				break // a new origin is watched without a delay
			}
			onError(err)
			stream = etcdkv.WithNewStream(ctx)
		}
	}
}

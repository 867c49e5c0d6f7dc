package registry

import (
	"context"
	"fmt"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
)

// RestorationKey returns the key of the namespace's record.Restoration.
func (r *Registry) RestorationKey() string { return r.Prefixes.Namespace + "last-restore" }

// ReadRestoration returns the namespace's last restore and its key's revision, which are zero if there was none.
func (r *Registry) ReadRestoration(ctx context.Context) (restoration record.Restoration, rev int64, err error) {
	resp, err := r.KV.Get(ctx, r.RestorationKey())
	if err != nil || len(resp.Kvs) == 0 {
		return restoration, 0, err
	}
	stored, err := etcdkv.Decode[record.Restoration](resp.Kvs[0])
	if err != nil {
		return restoration, 0, err
	}
	return *stored, resp.Kvs[0].ModRevision, nil
}

// CheckRestored returns an error if restoration has started and not ended.
func CheckRestored(restoration record.Restoration) error {
	if restoration.Started != 0 && restoration.Ended == 0 {
		return fmt.Errorf("the restore that started at %v has not finished; wait for it, or repeat it", restoration.Started)
	}
	return nil
}

type mayRepeatKey struct{}

// WithMayRepeat marks the context of a run for which record.Restoration.MayRepeat holds. The requests that are
// submitted with it, such as a workflow's steps, inherit that.
func WithMayRepeat(ctx context.Context) context.Context {
	return context.WithValue(ctx, mayRepeatKey{}, true)
}

// MayRepeat reports whether ctx is derived from the result of WithMayRepeat.
func MayRepeat(ctx context.Context) bool { return ctx.Value(mayRepeatKey{}) != nil }

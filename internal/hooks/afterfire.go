package hooks

import (
	"cmp"
	"context"
	"errors"
	"log/slog"

	"github.com/shardjob/shardjob/internal/engine"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/follow"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
	"github.com/shardjob/shardjob/registry/ledger"
)

// afterFire calls a job's AfterFire.
type afterFire struct {
	job  string
	bind BindFunc
	reg  *registry.Registry
	log  *slog.Logger
}

// BindFunc returns the hook's call for an ended fire. That call must not refer to ended, since it can outlive the follower.
type BindFunc func(ended *follow.Fire, parameter string) func(context.Context) error

// NewAfterFire returns the follower that calls the hook of the named job.
func NewAfterFire(in *engine.Instance, job string, bind BindFunc) *Follower {
	hook := &afterFire{job: job, bind: bind, reg: in.Registry, log: in.Log.With("job", job)}
	return newFollower(in, job, "after-fire", "AfterFire", hook.handleFire)
}

// handleFire returns an error only if the hook must be called again for the fire.
func (h *afterFire) handleFire(ctx context.Context, _ *follow.Session, ended *follow.Fire) error {
	if !ended.Ran() || isContinued(ended) {
		return nil
	}
	active, parameter, err := h.readSettings(ctx, ended)
	if err != nil || active == nil {
		return err
	}
	hook := h.bind(ended, parameter)
	returned := make(chan error, 1)
	go func() { // a hook that ignores its context must not prevent the instance from rejoining
		err := errors.New("AfterFire's goroutine exited")
		defer func() { returned <- err }()
		err = callHook(ctx, "AfterFire", active.Timeout.D(), hook)
	}()
	select {
	case err = <-returned:
	case <-ctx.Done():
		err = context.Cause(ctx)
	}
	if err != nil && ctx.Err() == nil {
		h.log.Error("a hook failed", "fire", ended.Key.Fire.Time(), "error", err)
		return nil
	}
	return err
}

// isContinued reports whether a fire yielded for a count change. AfterFire is called for its continuation.
func isContinued(ended *follow.Fire) bool {
	for _, result := range ended.Results {
		if result.Reason == record.ReasonCountChange && result.State == record.Skipped {
			return true
		}
	}
	return false
}

// readSettings returns the job's settings, which are nil if it is deleted, and the parameter of ended.
func (h *afterFire) readSettings(ctx context.Context, ended *follow.Fire) (active *record.Active, parameter string, err error) {
	states, _, err := ledger.ReadSources(ctx, h.reg, []ledger.Source{{Job: h.job}})
	switch {
	case err != nil || states[0].Deleted:
		return nil, "", err
	case states[0].Active == nil:
		return nil, "", errors.New("the job's settings cannot be read")
	}
	active = states[0].Active
	if ended.Request != "" {
		switch request, _, err := h.reg.ReadRequest(ctx, h.job, ended.Request); {
		case err == nil:
			parameter = request.Parameter
		case !errors.Is(err, registry.ErrNoRequest) && !etcdkv.IsDecodeError(err):
			return nil, "", err
		}
	}
	return active, cmp.Or(parameter, active.Parameter), nil
}

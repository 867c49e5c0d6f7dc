package depend

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/shardjob/shardjob/election"
	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/dependency"
	"github.com/shardjob/shardjob/internal/errorlog"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/follow"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/successes"
	"github.com/shardjob/shardjob/registry"
	"github.com/shardjob/shardjob/registry/ledger"
)

// gapParameterPrefix starts the parameter of a request that reports lost upstream results. The rest is its error. A
// rerun has the same parameter, so the handler never gets the request's fire time, which no upstream fire had.
const gapParameterPrefix = "shardjob/start-on-gap: "

// startController runs a startFollower for each of the instance's jobs that has StartOn.
type startController struct{ *extension }

// Run implements election.Controller.
func (c startController) Run(ctx context.Context, env election.Env) {
	var running sync.WaitGroup
	defer running.Wait()
	candidates := map[string]bool{} // the namespace's jobs that have StartOn
	followers := map[string]*startFollower{}
	env.Cache.Reconcile(ctx, func(error) {}, func(changes registry.Changes) (time.Duration, error) {
		for name := range changes.Jobs {
			candidates[name] = true
		}
		for name := range candidates {
			job, _ := env.Cache.Job(name)
			var declaredUpstream, upstream string
			if job.Active == nil || job.Deleted() || job.Active.StartOn() == "" {
				delete(candidates, name)
			} else if c.host.LookupSpec(name) != "" {
				declaredUpstream = job.Active.StartOn()
				upstream = env.Cache.ResolveJob(declaredUpstream).Name
			}
			if f := followers[name]; f != nil && (f.upstream != upstream || f.declaredUpstream != declaredUpstream) {
				f.stop()
				delete(followers, name)
			}
			if followers[name] == nil && upstream != "" {
				stopCtx, stop := context.WithCancel(ctx)
				f := &startFollower{
					extension: c.extension, env: env, job: name, upstream: upstream, declaredUpstream: declaredUpstream,
					stop: stop, log: env.Log.With("job", name, "start_on", upstream),
				}
				followers[name] = f
				running.Go(func() { f.run(stopCtx, ctx) })
			}
		}
		return 0, nil
	})
}

// startFollower requests a fire of job for each success in the ledger of upstream. Its position is under upstream, where
// it delays trimming, and may lag. The record.StartOnState under job decides what is new.
type startFollower struct {
	*extension
	env           election.Env
	job, upstream string
	// declaredUpstream is the name in the job's settings. It differs from upstream if that job was renamed.
	declaredUpstream string
	stop             context.CancelFunc
	log              *slog.Logger
	warnings         errorlog.Limiter
}

// run follows while the upstream job exists, until ctx ends.
func (f *startFollower) run(ctx, leaseCtx context.Context) {
	errorLog := errorlog.Reporter{Log: f.log, Message: "cannot read or store the job's start-on state, so no success starts it"}
	reportError := func(err error) {
		if !errors.Is(err, errStartOnChanged) {
			errorLog.Report(err)
		}
	}
	hasUpstream := func() bool {
		upstream, _ := f.env.Cache.Job(f.upstream)
		return upstream.ActiveRev != 0 && upstream.Rename == nil
	}
	for ctx.Err() == nil {
		var state *record.StartOnState
		err := backoff.Retry{Report: reportError}.Do(ctx, func() (err error) {
			state, _, err = f.loadState(ctx)
			return err
		})
		if err != nil || f.env.Cache.Wait(ctx, hasUpstream) != nil {
			return
		}
		follower := follow.Follower{
			Feed: ledger.NewFeed(f.host.Registry, f.upstream, record.StartOnFollowerPrefix+f.job), AfterRev: state.Began, Log: f.log,
			Begin: func(*follow.Session) (follow.Reader, error) {
				return follow.Reader{Fire: f.handleFire, Gap: f.handleGap}, nil
			},
		}
		followCtx, cancel := context.WithCancel(ctx)
		var watcher sync.WaitGroup
		watcher.Go(func() {
			defer cancel()
			_ = f.env.Cache.Wait(followCtx, func() bool { return !hasUpstream() })
		})
		follower.Run(followCtx, leaseCtx, f.env.Session)
		cancel()
		watcher.Wait()
	}
}

// errStartOnChanged is retried until the startController has stopped the follower.
var errStartOnChanged = errors.New("the job no longer starts on this upstream job")

// getJob returns the cached job, if it still starts on the upstream job.
func (f *startFollower) getJob() (*registry.Job, error) {
	job, _ := f.env.Cache.Job(f.job)
	if job.Active == nil || job.Deleted() || job.Active.StartOn() != f.declaredUpstream {
		return nil, errStartOnChanged
	}
	return job, nil
}

// loadState returns the job's state and the revision of its key. It creates a missing one.
func (f *startFollower) loadState(ctx context.Context) (*record.StartOnState, int64, error) {
	reg := f.host.Registry
	key := reg.StartOnKey(f.job)
	for range backoff.Attempts(ctx) {
		job, err := f.getJob()
		if err != nil {
			return nil, 0, err
		}
		found, _, err := reg.KV.Read(ctx, etcdkv.Key(key))
		if err != nil {
			return nil, 0, err
		}
		var keyRev int64
		for _, kv := range found[0] {
			state, err := etcdkv.Decode[record.StartOnState](kv)
			// A state with revisions after its own write was copied from another etcd.
			if keyRev = kv.ModRevision; err != nil || state.Upstream == f.declaredUpstream && max(state.Began, state.Rev) <= keyRev {
				return state, keyRev, err
			}
		}
		state, write := &record.StartOnState{Upstream: f.declaredUpstream, Began: job.ActiveRev}, &etcdkv.Write{}
		write.Guard(append(reg.ConfigUnchanged(job), etcdkv.ModifiedAt(key, keyRev))...)
		write.Put(key, record.Encode(state))
		if applied, rev, err := f.env.Term.Apply(ctx, write); applied > 0 || err != nil {
			return state, rev, err
		}
	}
	return nil, 0, context.Cause(ctx)
}

// handleFire starts the job if ended leaves its fire time succeeded.
func (f *startFollower) handleFire(ctx context.Context, ended *follow.Fire) error {
	if ended.SingleItem {
		f.reportSingleItemFires()
		return nil
	}
	successCount, isRecovered := 0, false
	for _, result := range ended.Results {
		isRecovered = isRecovered || result.Recovered
		if result.State == record.Skipped && result.Reason == record.ReasonCountChange {
			return nil // its continuation ends the fire
		} else if result.State == record.Succeeded && result.Reason != record.ReasonPartial {
			successCount++
		}
	}
	fire, successRev, request := ended.Key.Fire, ended.Rev, ended.Request
	if successCount == 0 {
		return nil
	} else if successCount < ended.Count || ended.Rev == 0 { // other requests may have run the other items
		last, err := f.readLastSuccess(ctx, fire, ended.Rev)
		if successRev = last.Rev; err != nil || successRev == 0 {
			return err
		}
		if ended.Rev == 0 { // that request may have started the job already, which only the ID shows
			request = last.Request
		}
	}
	if isCovered, err := f.backfills.CoversSuccess(ctx, f.job, fire, ended.Request, successRev); err != nil || isCovered {
		return err
	}
	restoration := &f.env.Session.Restoration // the backup's source may have had this success too
	mayRepeat := successRev <= restoration.Rev || (isRecovered || ended.Request == "") && fire <= restoration.Ended
	return f.submitRequest(ctx, record.Request{ID: record.DeriveStartOnRequestID(f.upstream, fire, request), Fire: fire, MayRepeat: mayRepeat}, successRev, ended.Rev)
}

func (f *startFollower) reportSingleItemFires() {
	if f.warnings.Allow(f.job, time.Hour, 1) {
		f.log.Error("no success of the upstream job can start the job", "reason", dependency.SingleItemReason)
	}
}

// upstreamSuccess is a successful result: the revision that stored it, and its request.
type upstreamSuccess struct {
	Rev     int64
	Request string
}

// readLastSuccess returns the last successful result of the upstream fire, if that fire had succeeded at throughRev,
// and otherwise zero. Without throughRev, it reads the whole ledger.
func (f *startFollower) readLastSuccess(ctx context.Context, fire record.Time, throughRev int64) (last upstreamSuccess, err error) {
	reg := f.host.Registry
	origin, _, err := reg.ReadOrigin(ctx, f.upstream)
	if err != nil {
		return last, err
	}
	schedule, err := successes.BuildTimeline(origin.Active)
	if err != nil {
		return last, err
	}
	// The leader stores the summary before it deletes pages, so this order of reads misses no result.
	kvs, err := reg.KV.Collect(ctx, etcdkv.Prefix(reg.LedgerKey(f.upstream)), 0)
	if err != nil {
		return last, err
	}
	summary, err := ledger.ReadSuccesses(ctx, reg, f.upstream)
	if ignoreDecodeError(err) != nil { // the leader reports an unreadable summary
		return last, err
	}
	index := successes.NewIndex(schedule, summary)
	slices.SortStableFunc(kvs, func(a, b *mvccpb.KeyValue) int { return cmp.Compare(a.ModRevision, b.ModRevision) })
	for _, kv := range kvs {
		pageRev, _ := record.ParsePageRev(kv.Key, kv.ModRevision)
		if throughRev != 0 && pageRev > throughRev {
			continue
		}
		page, err := etcdkv.Decode[record.Page](kv)
		if err != nil {
			continue // it is reported as a gap
		}
		if summary == nil || kv.ModRevision > summary.Rev {
			index.AddPage(page)
		}
		for _, entry := range page.Entries {
			if entry.Fire == fire && entry.State == record.Succeeded {
				last = upstreamSuccess{pageRev, entry.Request}
			}
		}
	}
	if !index.AnySucceeded(fire, fire) {
		return upstreamSuccess{}, nil
	}
	return cmp.Or(last, upstreamSuccess{Rev: throughRev}), nil
}

// handleGap stores a request that fails, so that the job's status and its alerts report the lost results.
func (f *startFollower) handleGap(ctx context.Context, gap follow.Gap) error {
	now := f.env.Now()
	message := fmt.Sprintf("the results of job %q from %v to %v may not have started this job (%s); backfill this job for the fires that it lacks",
		f.upstream, gap.From, cmp.Or(gap.Through, now), gap.Reason)
	request := record.Request{
		ID: record.DeriveStartOnRequestID(f.upstream, 0, fmt.Sprint(gap.Rev+f.env.Session.Restoration.TokenOffset)), Fire: now, Parameter: gapParameterPrefix + record.TruncateText(message, record.MaxMessage),
	}
	return f.submitRequest(ctx, request, gap.Rev, 0)
}

// submitRequest stores request for an upstream result at resultRev, unless that precedes the state or has a request.
// It advances the state to orderRev, which never decreases between calls; with zero, only the ID prevents a duplicate.
func (f *startFollower) submitRequest(ctx context.Context, request record.Request, resultRev, orderRev int64) error {
	reg := f.host.Registry
	for range backoff.Attempts(ctx) {
		state, stateRev, err := f.loadState(ctx)
		switch {
		case err != nil:
			return err
		case resultRev <= state.Began, orderRev != 0 && (orderRev < state.Rev || orderRev == state.Rev && slices.Contains(state.Fires, request.Fire)):
			return nil
		case orderRev > state.Rev:
			state.Rev, state.Fires = orderRev, []record.Time{request.Fire}
		case orderRev != 0:
			state.Fires = append(state.Fires, request.Fire)
		}
		if _, _, err := reg.ReadRequest(ctx, f.job, request.ID); !errors.Is(err, registry.ErrNoRequest) {
			return ignoreDecodeError(err)
		}
		job, err := f.getJob()
		if err != nil {
			return err
		}
		write := &etcdkv.Write{}
		write.Guard(append(reg.ConfigUnchanged(job), etcdkv.ModifiedAt(reg.StartOnKey(f.job), stateRev))...)
		write.Put(reg.StartOnKey(f.job), record.Encode(state))
		// NotBefore makes a pause hold the trigger. It is in the past for every valid clock.
		request.Kind, request.Created, request.NotBefore = record.KindTrigger, f.env.Now(), f.env.Now().Add(-record.MaxSkew)
		if err := reg.PutRequest(write, job, request); errors.Is(err, registry.ErrJobBusy) {
			if err := f.env.Cache.Wait(ctx, func() bool { current, _ := f.env.Cache.Job(f.job); return current != job }); err != nil {
				return err
			}
			continue
		} else if err != nil {
			return err
		}
		if applied, _, err := f.env.Term.Apply(ctx, write); applied > 0 || err != nil {
			return err
		}
	}
	return context.Cause(ctx)
}

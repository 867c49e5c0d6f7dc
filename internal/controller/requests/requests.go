// Package requests is the controller that completes triggers, reruns, backfills and stops.
package requests

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/shardjob/shardjob/election"
	"github.com/shardjob/shardjob/internal/background"
	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/wake"
	"github.com/shardjob/shardjob/registry"
)

// Controller replaces each request with its outcome once all its items have completed their part.
type Controller struct{}

// Run implements [election.Controller].
func (Controller) Run(ctx context.Context, env election.Env) {
	report := env.NewReporter("closing requests")
	index := &requestPartIndex{jobs: map[string]map[string]*requestParts{}, changed: map[string]struct{}{}, signal: wake.New()}
	stopWatch := background.Start(ctx, func(ctx context.Context) { index.watch(ctx, env.Term.Registry(), report) })
	defer stopWatch()
	sub := env.Cache.Subscribe()
	defer sub.Close()

	var retryBackoff backoff.Backoff
	names := map[string]struct{}{}
	for {
		var retry <-chan time.Time
		if len(names) > 0 {
			retry = time.After(retryBackoff.Next())
		}
		select {
		case <-ctx.Done():
			return
		case <-sub.C:
		case <-index.signal:
		case <-retry:
		}
		maps.Copy(names, sub.Take().Jobs)
		completions := index.collectCompletions(names, env.Cache, env.Now())
		err := env.Term.CompleteRequests(ctx, completions)
		if ctx.Err() == nil {
			report(err)
		}
		if err == nil {
			index.markCompleted(completions)
			clear(names)
			retryBackoff.Reset()
		}
	}
}

// exitTimeout is the timeout of CompleteBeforeExit.
const exitTimeout = 2 * time.Second

// CompleteBeforeExit stores the outcomes of the ended requests if all other instances are draining. A client that waits
// for a run that finished during the last drain would otherwise block until an instance starts.
func CompleteBeforeExit(ctx context.Context, env election.Env) {
	if slices.ContainsFunc(env.Cache.Servers().Instances, func(i *registry.Instance) bool { return i.ID != env.Session.ID && !i.Draining }) {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, exitTimeout)
	defer cancel()
	for _, job := range env.Cache.Jobs() {
		if CompleteEnded(ctx, env.Term, job, env.Now()) != nil {
			return // the next leader closes them
		}
	}
}

// CompleteEnded stores the outcome of each request of job whose items have all completed their part.
func CompleteEnded(ctx context.Context, term *registry.Term, job *registry.Job, now record.Time) error {
	for _, request := range job.Requests {
		byItem, err := term.Registry().ReadParts(ctx, job.Name, request)
		if outcome := buildOutcome(job, request, &requestParts{byItem: byItem, doneCount: len(byItem)}, now); err == nil && outcome != nil {
			err = term.CompleteRequests(ctx, []registry.RequestCompletion{{Job: job.Name, Request: request.ID, Outcome: outcome}})
		}
		if err != nil {
			return err
		}
	}
	return nil
}

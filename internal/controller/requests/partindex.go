package requests

import (
	"context"
	"maps"
	"strconv"
	"strings"
	"sync"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/wake"
	"github.com/shardjob/shardjob/registry"
)

// requestPartIndex is the leader's watch cache of all request parts.
type requestPartIndex struct {
	signal wake.Signal

	mu      sync.Mutex
	jobs    map[string]map[string]*requestParts // by job, then request
	changed map[string]struct{}
}

type requestParts struct {
	byItem       map[int]*record.Part
	doneCount    int
	completedRev int64 // the request revision for which an outcome was stored
}

// watch keeps the index current until ctx ends. An unreadable part is passed to onError, and counts as deleted.
func (x *requestPartIndex) watch(ctx context.Context, reg *registry.Registry, onError func(error)) {
	prefix := reg.Prefixes.Parts
	watcher := etcdkv.ListWatcher{Client: reg.KV, Ranges: []etcdkv.Range{etcdkv.Prefix(prefix)}, OnError: onError, FastHealthCheck: true}
	watcher.Apply = func(update etcdkv.Update) bool {
		x.mu.Lock()
		defer x.mu.Unlock()
		if update.IsSnapshot {
			clear(x.jobs)
		}
		for _, event := range update.Events {
			names := strings.Split(string(event.Kv.Key[len(prefix):]), "/")
			item, err := strconv.Atoi(names[len(names)-1])
			if len(names) != 3 || err != nil {
				continue
			}
			var part *record.Part
			if !etcdkv.IsDelete(event) {
				if part, err = etcdkv.Decode[record.Part](event.Kv); err != nil {
					onError(err)
				}
			}
			x.setPart(names[0], names[1], item, part)
		}
		x.signal.Send()
		return true
	}
	_ = watcher.Run(ctx) // only ctx ends it
}

// setPart stores one item's part of a request, or deletes it if part is nil.
func (x *requestPartIndex) setPart(job, request string, item int, part *record.Part) {
	x.changed[job] = struct{}{}
	if x.jobs[job] == nil {
		x.jobs[job] = map[string]*requestParts{}
	}
	p := x.jobs[job][request]
	if p == nil {
		p = &requestParts{byItem: map[int]*record.Part{}}
		x.jobs[job][request] = p
	}
	if old := p.byItem[item]; old != nil && old.Done {
		p.doneCount--
	}
	if p.byItem[item] = part; part == nil {
		delete(p.byItem, item)
	} else if part.Done {
		p.doneCount++
	}
	if len(p.byItem) == 0 {
		delete(x.jobs[job], request)
	}
	if len(x.jobs[job]) == 0 {
		delete(x.jobs, job)
	}
}

// collectCompletions adds the jobs whose parts have changed to names, and returns the completed requests of all of
// names.
func (x *requestPartIndex) collectCompletions(names map[string]struct{}, cache *registry.Cache, now record.Time) []registry.RequestCompletion {
	x.mu.Lock()
	defer x.mu.Unlock()
	maps.Copy(names, x.changed)
	clear(x.changed)
	var completions []registry.RequestCompletion
	for name := range names {
		job, requestsRev := cache.Job(name)
		open := make(map[string]bool, len(job.Requests))
		for _, request := range job.Requests {
			open[request.ID] = true
			if outcome := buildOutcome(job, request, x.jobs[name][request.ID], now); outcome != nil {
				completions = append(completions, registry.RequestCompletion{Job: name, Request: request.ID, Outcome: outcome})
			}
		}
		for id, p := range x.jobs[name] {
			if !open[id] && p.isOrphaned(requestsRev) {
				completions = append(completions, registry.RequestCompletion{Job: name, Request: id})
			}
		}
	}
	return completions
}

// markCompleted records stored completions, so that none is sent again while the watches lag.
func (x *requestPartIndex) markCompleted(completions []registry.RequestCompletion) {
	x.mu.Lock()
	defer x.mu.Unlock()
	for _, c := range completions {
		if p := x.jobs[c.Job][c.Request]; p != nil && c.Outcome != nil {
			p.completedRev = c.Outcome.Request.Rev
		}
	}
}

// isOrphaned reports whether the parts belong to no request. Their request is not open as of requestsRev.
func (p *requestParts) isOrphaned(requestsRev int64) bool {
	for _, part := range p.byItem {
		if part.RequestRev > requestsRev || part.RequestRev == p.completedRev {
			return false
		}
	}
	return true
}

// buildOutcome returns a request's outcome, or nil if it has not ended.
func buildOutcome(job *registry.Job, request *record.Request, p *requestParts, now record.Time) *record.Outcome {
	if job.Active != nil && request.Epoch < job.Active.Counts[0].Epoch {
		return &record.Outcome{Request: *request, Ended: now, State: record.Interrupted, Message: "the job's state was reset while the request was open"}
	}
	if p == nil || p.doneCount < request.Total() || p.completedRev == request.Rev {
		return nil
	}
	own := maps.Clone(p.byItem)
	maps.DeleteFunc(own, func(item int, part *record.Part) bool {
		return !part.Done || part.RequestRev != request.Rev || !request.Covers(item)
	})
	if len(own) < request.Total() {
		return nil
	}
	return record.BuildOutcome(request, own, now)
}

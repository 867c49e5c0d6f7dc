package console

import (
	"context"
	"errors"
	"maps"
	"net/http"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/status"
	"github.com/shardjob/shardjob/sharding"
)

// A workflow run's steps, old fires, timers, fan-outs, downstream backfills and loads are not in the watch caches.
// They are read on demand, and all viewers share each result.
const (
	maxCachedReads = 64
	// Reads start readInterval apart on average, in bursts of up to readBurst.
	readInterval, readBurst, maxConcurrentReads = 50 * time.Millisecond, 20, 3
	// A request waits refreshTimeout for the refresh of a result that has expired within maxStaleAge, and otherwise
	// firstReadTimeout.
	firstReadTimeout, refreshTimeout, maxStaleAge = 10 * time.Second, 25 * time.Millisecond, 5 * time.Second
	// outageCheckInterval is how often a waiting request checks whether etcd is available.
	outageCheckInterval = 250 * time.Millisecond
)

func (v *view) serveReads() {
	var reads errgroup.Group
	defer func() { _ = reads.Wait() }() // no read returns an error
	reads.SetLimit(maxConcurrentReads)
	for nextStart := (time.Time{}); ; nextStart = nextStart.Add(readInterval) {
		select {
		case <-v.ctx.Done():
			return
		case read := <-v.reads:
			if earliest := time.Now().Add(-readBurst * readInterval); nextStart.Before(earliest) {
				nextStart = earliest
			}
			backoff.Sleep(v.ctx, time.Until(nextStart))
			reads.Go(func() error { read(); return nil })
		}
	}
}

// waitForRead returns once done is closed, timeout has passed, ctx has ended or etcd is found to be unavailable.
func (v *view) waitForRead(ctx context.Context, done <-chan struct{}, timeout time.Duration) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	for v.getConnectionStatus().Connected {
		select {
		case <-done:
			return
		case <-ctx.Done():
			return
		case <-time.After(outageCheckInterval):
			v.members.requested.Send() // the members report a lost quorum seconds before a read or a watch fails
		}
	}
}

// loadsTTL is how long the loads are cached.
const loadsTTL = 5 * time.Second

// getHolderLoads returns the total load of the items of j by holder, or nil unless j has the strategy "load".
func (v *view) getHolderLoads(ctx context.Context, j *job) map[string]float64 {
	if j.Settings.Placement.Strategy != sharding.Load {
		return nil
	}
	loads, _ := v.loads.get(ctx, v, "", loadsTTL, func(ctx context.Context) (map[string]map[int]float64, error) {
		return (*status.Reader)(v.client).ReadLoads(ctx, v.cache.Jobs()...)
	}) // after an error they are omitted
	totals := map[string]float64{}
	for _, it := range j.Items {
		if load, hasLoad := loads[j.Name][it.Item]; hasLoad && it.Holder != "" {
			totals[it.Holder] += load
		}
	}
	return totals
}

type readCache[T any] struct {
	mu      sync.Mutex
	entries map[string]*cacheEntry[T]
}

type cacheEntry[T any] struct {
	value    T
	err      error
	loaded   bool
	lastUsed time.Time
	expires  time.Time
	pending  chan struct{} // nil unless a read is in flight
}

// get returns the cached result of read for key, and refreshes it if it is older than ttl.
func (s *readCache[T]) get(ctx context.Context, v *view, key string, ttl time.Duration, read func(context.Context) (T, error)) (T, error) {
	s.mu.Lock()
	a := s.getOrCreateEntry(key)
	if a.pending == nil && time.Now().After(a.expires) && v.getConnectionStatus().Connected {
		select {
		case v.reads <- func() { s.loadEntry(v.ctx, a, ttl, read) }:
			a.pending = make(chan struct{})
		default:
		}
	}
	pending, timeout := a.pending, firstReadTimeout
	if a.loaded && time.Since(a.expires) < maxStaleAge {
		timeout = refreshTimeout
	}
	s.mu.Unlock()
	if pending != nil {
		v.waitForRead(ctx, pending, timeout)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if !a.loaded {
		return a.value, newHTTPError(http.StatusServiceUnavailable, "This data is not cached, and etcd has not responded.")
	}
	return a.value, a.err
}

func (s *readCache[T]) getOrCreateEntry(key string) *cacheEntry[T] {
	if s.entries == nil {
		s.entries = map[string]*cacheEntry[T]{}
	}
	if s.entries[key] == nil {
		if len(s.entries) >= maxCachedReads {
			delete(s.entries, slices.MinFunc(slices.Collect(maps.Keys(s.entries)), func(a, b string) int { return s.entries[a].lastUsed.Compare(s.entries[b].lastUsed) }))
		}
		s.entries[key] = &cacheEntry[T]{}
	}
	s.entries[key].lastUsed = time.Now()
	return s.entries[key]
}

func (s *readCache[T]) loadEntry(ctx context.Context, a *cacheEntry[T], ttl time.Duration, read func(context.Context) (T, error)) {
	value, err := read(ctx)
	s.mu.Lock()
	defer s.mu.Unlock()
	hasResult := err == nil || errors.Is(err, admin.ErrUnreadable)
	if !hasResult {
		ttl = time.Second
	}
	if hasResult || !a.loaded || getHTTPStatus(err) == http.StatusNotFound { // during an outage the last result is kept
		a.value, a.err, a.loaded = value, err, true
	}
	a.expires = time.Now().Add(ttl)
	close(a.pending)
	a.pending = nil
}

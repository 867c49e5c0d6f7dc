package registry

import (
	"context"
	"maps"
	"time"

	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/wake"
)

// Changes lists the state to reconcile. It is level-triggered and carries no events.
type Changes struct {
	// Jobs has those whose keys, or whose declaration by an instance, have changed.
	Jobs         map[string]struct{}
	Members      bool // an instance's liveness or service state, or declarations that Jobs does not list
	Declarations bool // those that Jobs lists
	Releases     bool // an instance released items
	Clocks       bool // an instance wrote its time
}

// ChangesServers reports whether Cache.Servers has changed.
func (c Changes) ChangesServers() bool { return c.Members || c.Declarations || c.Releases || c.Clocks }

// Subscription accumulates a cache's changes for one reader.
type Subscription struct {
	// C is signalled when Take may return changes.
	C       wake.Signal
	cache   *Cache
	pending Changes
}

// Subscribe returns a subscription that starts with everything changed. Close it after use.
func (c *Cache) Subscribe() *Subscription {
	c.mu.Lock()
	defer c.mu.Unlock()
	s := &Subscription{C: wake.New(), cache: c}
	all := Changes{Jobs: map[string]struct{}{}, Members: true, Releases: true, Clocks: true}
	for name := range c.jobs {
		all.Jobs[name] = struct{}{}
	}
	s.add(all)
	c.subscribers[s] = struct{}{}
	return s
}

func (s *Subscription) add(changes Changes) {
	if s.pending.Jobs == nil {
		s.pending.Jobs = map[string]struct{}{}
	}
	maps.Copy(s.pending.Jobs, changes.Jobs)
	s.pending.Members = s.pending.Members || changes.Members
	s.pending.Declarations = s.pending.Declarations || changes.Declarations
	s.pending.Releases = s.pending.Releases || changes.Releases
	s.pending.Clocks = s.pending.Clocks || changes.Clocks
	s.C.Send()
}

// Take returns what has changed since the last call.
func (s *Subscription) Take() Changes {
	s.cache.mu.Lock()
	defer s.cache.mu.Unlock()
	changes := s.pending
	s.pending = Changes{}
	return changes
}

// Close ends the subscription.
func (s *Subscription) Close() {
	s.cache.mu.Lock()
	defer s.cache.mu.Unlock()
	delete(s.cache.subscribers, s)
}

// Reconcile calls reconcile with each set of changes until ctx ends, and after a positive requeueAfter even without
// changes. After an error it retries the same changes with backoff. report receives each call's error, or nil.
func (c *Cache) Reconcile(ctx context.Context, report func(error), reconcile func(Changes) (requeueAfter time.Duration, err error)) {
	sub := c.Subscribe()
	defer sub.Close()
	var retryBackoff backoff.Backoff
	var timer <-chan time.Time
	for {
		select {
		case <-ctx.Done():
			return
		case <-sub.C:
		case <-timer:
		}
		changes := sub.Take()
		requeueAfter, err := reconcile(changes)
		if ctx.Err() != nil {
			return
		}
		report(err)
		if timer = nil; requeueAfter > 0 {
			timer = time.After(requeueAfter)
		}
		if err == nil {
			retryBackoff.Reset()
			continue
		}
		c.mu.Lock()
		sub.add(changes)
		c.mu.Unlock()
		retryBackoff.Wait(ctx)
	}
}

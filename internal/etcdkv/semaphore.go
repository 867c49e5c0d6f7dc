package etcdkv

import (
	"cmp"
	"container/list"
	"context"
	"crypto/rand"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/background"
	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/wake"
)

// idleTimeout is how long the watch continues without waiters. It far exceeds etcd's request timeout, so a put that
// applies after its caller's timeout is still observed and deleted.
const idleTimeout = time.Minute

// Semaphore is one lease's client of a cluster-wide semaphore. A contender is a waiter with a key on the lease, and
// the oldest contenders hold the permits. That alone enforces the limit; semaphore_order.go decides which waiters
// contend. It is safe for concurrent use.
type Semaphore struct {
	client          *Client
	config          SemaphoreConfig
	leaseCtx        context.Context
	contenderPrefix string
	id              string // in each of this client's keys
	wake            wake.Signal

	mu             sync.Mutex
	running        bool
	limit          int
	sequence       int64 // makes each rank and key unique
	classes        [priorityCount]priorityClass
	virtualTime    uint64
	published      []*Waiter          // the ungranted waiters that have left their backlog, by rank
	owned          map[string]*Waiter // by key, including the granted waiters
	pendingDeletes map[string]bool    // own keys to delete
	observed       observedKeys

	reportMu           sync.Mutex // serializes the calls of Report
	writeErr, watchErr error
}

// Waiter is a position in a semaphore's queue and, once granted, a permit.
type Waiter struct {
	// Granted is closed once the waiter has a permit.
	Granted chan struct{}
	// MustWait is set if all permits were known to be in use when the waiter was created.
	MustWait bool

	semaphore *Semaphore
	class     *priorityClass
	element   *list.Element // in the backlog of class
	rank      string
	key       string
	rev       int64 // create revision of key; set when granted
	sent      bool
}

// SemaphoreConfig configures a Semaphore.
type SemaphoreConfig struct {
	// The keys of waiters are under Prefix, are attached to Lease, and have Value.
	Prefix, Value string
	Lease         int64
	// Ranked orders the waiters of all clients by priority. Otherwise each of a client's priorities contends by
	// itself, which takes fewer writes and is compatible with the first release.
	Ranked bool
	// Spawn starts a goroutine, so that the owner of the lease can wait for it.
	Spawn func(func())
	// Report receives each retried error, and nil on recovery.
	Report func(error)
}

// NewSemaphore returns a semaphore that works until leaseCtx ends. It grants nothing before SetLimit is called.
func (c *Client) NewSemaphore(leaseCtx context.Context, config SemaphoreConfig) *Semaphore {
	s := &Semaphore{
		client: c, config: config, leaseCtx: leaseCtx, contenderPrefix: config.Prefix, id: "-" + rand.Text()[:12] + "-", wake: wake.New(),
		owned: map[string]*Waiter{}, pendingDeletes: map[string]bool{},
	}
	if config.Ranked {
		s.contenderPrefix += ContendersDir
	}
	return s
}

// SetLimit sets the number of permits. Lowering it revokes none.
func (s *Semaphore) SetLimit(limit int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.limit != limit {
		s.limit = limit
		s.wake.Send()
	}
}

// Enqueue returns a waiter, which must be released. priority is from -2 to 2.
func (s *Semaphore) Enqueue(priority int) *Waiter {
	s.mu.Lock()
	defer s.mu.Unlock()
	waiter := &Waiter{
		Granted: make(chan struct{}), MustWait: s.limit > 0 && max(len(s.observed.contenders)-len(s.pendingDeletes), len(s.owned))+s.countBacklog() >= s.limit,
		semaphore: s, class: &s.classes[min(max(priority+priorityCount/2, 0), priorityCount-1)],
	}
	waiter.element = waiter.class.backlog.PushBack(waiter)
	s.wakeReconciler()
	return waiter
}

// Release leaves the queue or returns the permit. It does not block; the delete is retried until it succeeds or the
// lease ends.
func (waiter *Waiter) Release() {
	s := waiter.semaphore
	s.mu.Lock()
	defer s.mu.Unlock()
	waiter.class.backlog.Remove(waiter.element)
	if s.owned[waiter.key] != nil {
		s.unpublish(waiter)
		s.dropKey(waiter)
		s.wakeReconciler()
	}
}

// Guard holds in etcd while the waiter has its permit.
func (waiter *Waiter) Guard() clientv3.Cmp { return CreatedAt(waiter.key, waiter.rev) }

func (s *Semaphore) dropKey(waiter *Waiter) {
	delete(s.owned, waiter.key)
	s.pendingDeletes[waiter.key] = true
}

// wakeReconciler starts or signals the goroutine that runs run. The caller holds mu.
func (s *Semaphore) wakeReconciler() {
	if !s.running && s.leaseCtx.Err() == nil {
		s.running = true
		s.config.Spawn(s.run)
	}
	s.wake.Send()
}

// run reconciles etcd's keys with the waiters until the semaphore has been idle for idleTimeout.
func (s *Semaphore) run() {
	for s.watchAndWrite() {
		s.mu.Lock()
		s.observed, s.running = observedKeys{}, s.isBusy()
		isBusy := s.running
		s.mu.Unlock()
		if !isBusy {
			return
		}
	}
}

func (s *Semaphore) isBusy() bool { return len(s.published)+s.countBacklog()+len(s.pendingDeletes) > 0 }

// watchAndWrite returns true after idleTimeout, and false when the lease context ends.
func (s *Semaphore) watchAndWrite() bool {
	ctx := s.leaseCtx
	watcher := ListWatcher{Client: s.client, Ranges: []Range{Prefix(s.config.Prefix)}, Apply: s.apply, OnError: func(err error) { s.setError(&s.watchErr, err) }}
	defer background.Start(ctx, func(ctx context.Context) {
		_ = watcher.Run(ctx) // only ctx ends it
		s.setError(&s.watchErr, nil)
	})()
	retry := backoff.Retry{Report: func(err error) { s.setError(&s.writeErr, err) }}
	for retry.Do(ctx, func() error { return s.write(ctx) }) == nil {
		select {
		case <-ctx.Done():
			return false
		case <-s.wake:
		case <-time.After(idleTimeout):
			s.mu.Lock()
			isBusy := s.isBusy()
			s.mu.Unlock()
			if !isBusy {
				return true
			}
		}
	}
	return false
}

// setError stores err in field, which is writeErr or watchErr, and reports the current error.
func (s *Semaphore) setError(field *error, err error) {
	s.reportMu.Lock()
	defer s.reportMu.Unlock()
	if (err != nil || *field != nil) && s.leaseCtx.Err() == nil {
		*field = err
		s.config.Report(cmp.Or(s.writeErr, s.watchErr))
	}
}

// write sends the pending puts and deletes. They are idempotent: a second put keeps the key's create revision, and
// no key is reused.
func (s *Semaphore) write(ctx context.Context) error {
	var changes Write
	var puts []*Waiter
	s.mu.Lock()
	s.grant() // the limit may have grown
	s.assignKeys()
	for _, waiter := range s.published {
		if !waiter.sent {
			waiter.sent, puts = true, append(puts, waiter)
			changes.Put(waiter.key, s.config.Value, clientv3.WithLease(clientv3.LeaseID(s.config.Lease)))
		}
	}
	deletes := slices.Collect(maps.Keys(s.pendingDeletes))
	clear(s.pendingDeletes)
	s.mu.Unlock()

	for _, key := range deletes {
		changes.Delete(key)
	}
	if len(changes.Ops) == 0 {
		return nil
	}
	_, _, err := s.client.Apply(ctx, nil, &changes)
	if err == nil {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, waiter := range puts {
		waiter.sent = false
	}
	for _, key := range deletes {
		s.pendingDeletes[key] = true
	}
	return err
}

// apply processes a watch update. A watch is ordered, so every key older than an observed key has been observed.
func (s *Semaphore) apply(update Update) bool {
	if update.IsSnapshot {
		s.setError(&s.watchErr, nil)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if update.IsSnapshot {
		s.observed = observedKeys{createRevs: map[string]int64{}}
	}
	for _, event := range update.Events {
		key := string(event.Kv.Key)
		s.observed.remove(key)
		switch waiter := s.owned[key]; {
		case !IsDelete(event):
			s.observed.add(key, event.Kv.CreateRevision, strings.HasPrefix(key, s.contenderPrefix))
			if waiter == nil && strings.Contains(key, s.id) {
				s.pendingDeletes[key] = true
			}
		case waiter != nil:
			waiter.sent = false
		}
	}
	if update.IsSnapshot {
		for _, waiter := range s.published {
			waiter.sent = waiter.sent && s.observed.createRevs[waiter.key] != 0
		}
	}
	s.grant()
	s.wake.Send()
	return true
}

// grant gives a permit to each waiter whose key is among the oldest limit contenders.
func (s *Semaphore) grant() {
	for _, waiter := range slices.Clone(s.published) {
		if index, isContender := s.observed.findContender(waiter.key); isContender && index < s.limit {
			s.unpublish(waiter)
			waiter.rev = s.observed.createRevs[waiter.key]
			close(waiter.Granted)
		}
	}
	s.advanceVirtualTime()
}

// observedKeys is a watch cache of the keys of all clients.
type observedKeys struct {
	createRevs map[string]int64
	contenders []string // oldest first
	candidates []string // the other keys
}

func (o *observedKeys) findContender(key string) (index int, found bool) {
	return slices.BinarySearchFunc(o.contenders, key, func(a, b string) int {
		return cmp.Or(cmp.Compare(o.createRevs[a], o.createRevs[b]), cmp.Compare(a, b))
	})
}

func (o *observedKeys) add(key string, createRev int64, isContender bool) {
	if o.createRevs[key] = createRev; !isContender {
		o.candidates = append(o.candidates, key)
		return
	}
	index, _ := o.findContender(key)
	o.contenders = slices.Insert(o.contenders, index, key)
}

func (o *observedKeys) remove(key string) {
	if index, found := o.findContender(key); found {
		o.contenders = slices.Delete(o.contenders, index, index+1)
	} else if index := slices.Index(o.candidates, key); index >= 0 {
		o.candidates = slices.Delete(o.candidates, index, index+1)
	}
	delete(o.createRevs, key)
}

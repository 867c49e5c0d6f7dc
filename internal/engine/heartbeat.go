package engine

import (
	"context"
	"errors"
	"reflect"
	"sync"
	"time"

	"github.com/shardjob/shardjob/failover"
	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/wake"
	"github.com/shardjob/shardjob/registry"
)

// instanceRegistration is the desired state of the instance's live record and job declarations. The holder updates
// it and runHeartbeat stores it.
type instanceRegistration struct {
	signal wake.Signal

	mu           sync.Mutex
	record       record.Instance
	declarations registry.DeclarationSet
}

func newInstanceRegistration(initial record.Instance) *instanceRegistration {
	return &instanceRegistration{signal: wake.New(), record: initial}
}

func (c *instanceRegistration) getRecord() record.Instance {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.record
}

func (c *instanceRegistration) getRecordAt(now time.Time) *record.Instance {
	r := c.getRecord()
	r.Clock = record.At(now)
	return &r
}

// update applies change to the live record. change must replace the record's maps, not mutate them.
func (c *instanceRegistration) update(change func(*record.Instance)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	old := c.record
	if change(&c.record); !reflect.DeepEqual(old, c.record) {
		c.signal.Send()
	}
}

// setDeclaration sets the declaration of the named job, or removes it if isDeclared is false.
func (c *instanceRegistration) setDeclaration(name string, declaration record.Declaration, isDeclared bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.declarations.Set(name, declaration, isDeclared) {
		c.record.Jobs = c.declarations.Len()
		c.signal.Send()
	}
}

// resetDeclarations is called at the start of each session.
func (c *instanceRegistration) resetDeclarations() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.declarations, c.record.Jobs = registry.DeclarationSet{}, 0
}

func (c *instanceRegistration) takeChangedCatalogs(includeUnchanged bool) map[int]*record.Catalog {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.declarations.TakeChanged(includeUnchanged)
}

// runHeartbeat stores the registration on each change and at the heartbeat interval. Receiving its own write from
// the watch is also the watch's health check.
func (in *Instance) runHeartbeat(ctx context.Context, session *registry.Session, guard *failover.Guard, cache *registry.Cache) {
	var retryBackoff backoff.Backoff
	var err error
	for {
		delay := cache.Servers().GetHeartbeatInterval()
		if err != nil {
			delay = retryBackoff.Next()
		}
		select {
		case <-ctx.Done():
			return
		case <-in.liveRecord.signal:
		case <-time.After(delay):
		}
		var rev int64
		catalogs := in.liveRecord.takeChangedCatalogs(err != nil)
		if err = nil; len(catalogs) > 0 {
			err = session.Declare(ctx, catalogs)
		}
		if err == nil {
			rev, err = session.UpdateInstance(ctx, in.liveRecord.getRecordAt(in.now()))
		}
		if errors.Is(err, etcdkv.ErrFenced) || errors.Is(err, etcdkv.ErrRestored) {
			guard.Invalidate(err)
		}
		if ctx.Err() != nil {
			return
		}
		if in.health.set(componentHeartbeat, err); err == nil {
			retryBackoff.Reset()
			cache.AwaitServers(ctx, rev)
		}
	}
}

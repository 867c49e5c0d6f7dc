package registry

import (
	"cmp"
	"context"
	"slices"
	"sync"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/wake"
)

// AuditCache is a watch cache of the audit log. It is safe for concurrent use.
type AuditCache struct {
	reg     *Registry
	restart wake.Signal

	mu             sync.Mutex
	err            error
	restorationRev int64
	byKey          map[string]*auditKey // nil until listed
	all            auditIndex
	byJob          map[string]*auditIndex
}

// auditIndex is entries in the order of the log, the newest last. A deleted entry has no kv, and stays until half
// are deleted.
type auditIndex struct {
	keys         []*auditKey
	deletedCount int
}

func (x *auditIndex) insert(key *auditKey) {
	index, _ := slices.BinarySearchFunc(x.keys, key, compareAuditKeys)
	x.keys = slices.Insert(x.keys, index, key)
}

func (x *auditIndex) countDeletion() {
	if x.deletedCount++; 2*x.deletedCount >= len(x.keys) {
		x.keys, x.deletedCount = slices.DeleteFunc(x.keys, func(key *auditKey) bool { return key.kv == nil }), 0
	}
}

// NewAuditCache returns an empty cache; Run fills it.
func (r *Registry) NewAuditCache() *AuditCache { return &AuditCache{reg: r, restart: wake.New()} }

// Run updates the cache until ctx ends.
func (c *AuditCache) Run(ctx context.Context) {
	watcher := etcdkv.ListWatcher{
		Client: c.reg.KV, Restart: c.restart, Ranges: []etcdkv.Range{etcdkv.Key(c.reg.RestorationKey()), etcdkv.Prefix(c.reg.AuditLogKey())},
		Apply: c.apply,
	}
	watcher.OnError = func(err error) {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.err = err
	}
	_ = watcher.Run(ctx) // only ctx ends it
}

// Resync lists the entries again.
func (c *AuditCache) Resync() { c.restart.Send() }

func (c *AuditCache) apply(update etcdkv.Update) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case update.RangeIndex == 0 && !update.IsSnapshot: // a restore changes the order
		c.Resync()
	case update.RangeIndex == 0:
		c.restorationRev = 0
		for _, event := range update.Events {
			if restoration, err := etcdkv.Decode[record.Restoration](event.Kv); err == nil {
				c.restorationRev = restoration.Rev
			}
		}
	default:
		c.applyEntries(update)
	}
	return true
}

func (c *AuditCache) applyEntries(update etcdkv.Update) {
	if update.IsSnapshot {
		c.byKey, c.all, c.byJob, c.err = map[string]*auditKey{}, auditIndex{}, map[string]*auditIndex{}, nil
	}
	var added []*auditKey
	for _, event := range update.Events {
		if c.remove(string(event.Kv.Key)); etcdkv.IsDelete(event) {
			continue
		}
		key := new(c.reg.parseAuditKey(event.Kv, c.restorationRev))
		if c.byKey[string(event.Kv.Key)] = key; update.IsSnapshot {
			added = append(added, key)
		} else {
			c.insert(key)
		}
	}
	slices.SortFunc(added, compareAuditKeys) // each insert then appends
	for _, key := range added {
		c.insert(key)
	}
}

func (c *AuditCache) insert(key *auditKey) {
	if c.byJob[key.job] == nil {
		c.byJob[key.job] = &auditIndex{}
	}
	c.all.insert(key)
	c.byJob[key.job].insert(key)
}

func (c *AuditCache) remove(name string) {
	key := c.byKey[name]
	if key == nil {
		return
	}
	key.kv = nil
	delete(c.byKey, name)
	c.all.countDeletion()
	if c.byJob[key.job].countDeletion(); len(c.byJob[key.job].keys) == 0 {
		delete(c.byJob, key.job)
	}
}

// State reports whether the entries have been listed, and returns an error if the cache may be stale.
func (c *AuditCache) State() (isLoaded bool, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.byKey != nil, c.err
}

// List is Registry.ReadAuditLog without I/O.
func (c *AuditCache) List(query AuditQuery) (entries []*record.AuditEntry, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	keys := c.all.keys
	if index := c.byJob[query.Job]; query.Job != "" && index == nil {
		return nil, nil
	} else if query.Job != "" {
		keys = index.keys
	}
	// If the entry Before has been trimmed, the ids give the order.
	isBeforeTrimmed := false
	if query.Before != "" {
		if index := slices.IndexFunc(keys, func(key *auditKey) bool { return key.id == query.Before }); index >= 0 {
			keys = keys[:index]
		} else {
			isBeforeTrimmed = true
		}
	}
	for _, key := range slices.Backward(keys) {
		if len(entries) == query.Limit {
			break
		}
		if key.kv == nil || isBeforeTrimmed && key.id >= query.Before || key.getTime() < query.Since {
			continue
		}
		if entry, decodeErr := etcdkv.Decode[record.AuditEntry](key.kv); decodeErr != nil {
			err = cmp.Or(err, decodeErr)
		} else if query.Target == "" || entry.Target == query.Target {
			entries = append(entries, entry)
		}
	}
	return entries, err
}

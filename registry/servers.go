package registry

import (
	"hash/crc32"
	"maps"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/jobconfig"
	"github.com/shardjob/shardjob/internal/model/record"
)

// catalogCount is the number of keys over which an instance hashes its job names. One key would exceed etcd's size
// limit, and registering a job rewrites only one catalog.
const catalogCount = 16

func getCatalogIndex(job string) int { return int(crc32.ChecksumIEEE([]byte(job)) % catalogCount) }

// Instance is a live instance.
type Instance struct {
	record.Instance
	ID    string
	Lease int64
	// ObservedAt is when this process received the record. With FromSnapshot, it may have been written much earlier.
	ObservedAt   time.Time
	FromSnapshot bool
	// Disabled is set if an operator has disabled the instance or its host.
	Disabled bool
	// Shutdown is set if an operator has requested its shutdown.
	Shutdown bool
	// ReleasedRev is the revision at which it last released items.
	ReleasedRev int64
	// Unreadable is set if its record cannot be decoded. It then keeps its items but gets no new ones.
	Unreadable error

	catalogs [catalogCount]*record.Catalog
}

// InService reports whether items may be assigned to the instance.
func (i *Instance) InService() bool {
	return !i.Draining && !i.Disabled && !i.Skewed && i.Unreadable == nil
}

// LookupJob returns the digest of the instance's spec of job, and whether it has the job. The digest is empty while
// it is unregistering the job.
func (i *Instance) LookupJob(job string) (digest string, has bool) {
	if catalog := i.catalogs[getCatalogIndex(job)]; catalog != nil {
		digest, has = catalog.Jobs[job]
	}
	return digest, has
}

// Servers is the instances that were live at one revision.
type Servers struct {
	Instances []*Instance // sorted by ID
	// Disabled lists the disabled instances and hosts, live or not.
	Disabled []string
	Rev      int64
	// EtcdFull is set by a reader that has found etcd's NOSPACE alarm, in its own copy. No instance can write then.
	EtcdFull bool

	pollScale int // of the client that read it
}

// GetHeartbeatInterval returns how often each instance writes its time to its live record. Every instance receives
// every heartbeat, so the interval grows with their number.
func (s *Servers) GetHeartbeatInterval() time.Duration {
	return max(10*time.Second, time.Duration(len(s.Instances))*300*time.Millisecond) * time.Duration(max(s.pollScale, 1))
}

// Instance returns the live instance with the given id, or nil.
func (s *Servers) Instance(id string) *Instance {
	i, found := slices.BinarySearchFunc(s.Instances, id, func(i *Instance, id string) int { return strings.Compare(i.ID, id) })
	if !found {
		return nil
	}
	return s.Instances[i]
}

// HasJob reports whether any instance has job, including one that is unregistering it.
func (s *Servers) HasJob(job string) bool {
	return slices.ContainsFunc(s.Instances, func(i *Instance) bool { _, has := i.LookupJob(job); return has })
}

// members is the keys under servers/, except sharding/.
type members struct {
	live     map[string]Instance
	catalogs map[string][catalogCount]*sharedCatalog
	shared   map[string]*sharedCatalog // by digest
	released map[string]int64
	disabled map[string]bool
	shutdown map[string]bool
}

// sharedCatalog is decoded once for all instances that declare the same jobs.
type sharedCatalog struct {
	*record.Catalog
	digest string
	users  int
}

func newMembers() members {
	return members{
		live: map[string]Instance{}, catalogs: map[string][catalogCount]*sharedCatalog{}, shared: map[string]*sharedCatalog{},
		released: map[string]int64{}, disabled: map[string]bool{}, shutdown: map[string]bool{},
	}
}

func (m *members) set(kind, name string, event *clientv3.Event, fromSnapshot bool, changes *Changes) {
	switch kind {
	case "live":
		changes.Clocks = true
		changes.Members = m.setLive(name, event, fromSnapshot) || changes.Members
	case "jobs":
		if old, next := m.setCatalog(name, event); old == nil || next == nil { // it may have as many jobs as the namespace
			changes.Members = true
		} else {
			addChangedDeclarations(changes.Jobs, old, next)
			changes.Declarations = true
		}
	case "released":
		if m.released[name] = event.Kv.ModRevision; etcdkv.IsDelete(event) {
			delete(m.released, name)
		}
		changes.Releases = true
	case "disabled":
		setFlag(m.disabled, name, event)
		changes.Members = true
	case "shutdown":
		setFlag(m.shutdown, name, event)
		changes.Members = true
	}
}

// setFlag treats a key as set unless its value parses as false. Any other value may be a reason.
func setFlag(switches map[string]bool, name string, event *clientv3.Event) {
	if on, err := jobconfig.ParseBool(string(event.Kv.Value)); etcdkv.IsDelete(event) || err == nil && !on {
		delete(switches, name)
	} else {
		switches[name] = true
	}
}

// setLive reports whether more than the instance's clock and job count have changed.
func (m *members) setLive(id string, event *clientv3.Event, fromSnapshot bool) bool {
	old := m.live[id]
	if etcdkv.IsDelete(event) {
		delete(m.live, id)
		return true
	}
	next := Instance{ID: id, Lease: event.Kv.Lease, ObservedAt: time.Now(), FromSnapshot: fromSnapshot}
	if rec, err := etcdkv.Decode[record.Instance](event.Kv); err != nil {
		next.Unreadable = err
	} else {
		next.Instance = *rec
	}
	m.live[id] = next
	old.Clock, old.Jobs = next.Clock, next.Jobs
	return old.Lease != next.Lease || !reflect.DeepEqual(old.Instance, next.Instance)
}

// setCatalog returns the replaced and the new catalog. Each is nil if it is missing or unreadable.
func (m *members) setCatalog(name string, event *clientv3.Event) (replaced, next *record.Catalog) {
	number, id, _ := strings.Cut(name, "/")
	n, err := strconv.Atoi(number)
	if err != nil || n < 0 || n >= catalogCount {
		return nil, nil
	}
	all := m.catalogs[id]
	if old := all[n]; old != nil {
		if old.users--; old.users == 0 {
			delete(m.shared, old.digest)
		}
		all[n], replaced = nil, old.Catalog
	}
	if !etcdkv.IsDelete(event) {
		digest := record.Digest(string(event.Kv.Value))
		if m.shared[digest] == nil {
			catalog, _ := etcdkv.Decode[record.Catalog](event.Kv) // the live record reports a newer format
			m.shared[digest] = &sharedCatalog{Catalog: catalog, digest: digest}
		}
		all[n] = m.shared[digest]
		all[n].users++
		next = all[n].Catalog
	}
	if m.catalogs[id] = all; all == [catalogCount]*sharedCatalog{} {
		delete(m.catalogs, id)
	}
	return replaced, next
}

func (m *members) snapshot(rev int64) *Servers {
	s := &Servers{Disabled: slices.Sorted(maps.Keys(m.disabled)), Rev: rev}
	for _, id := range slices.Sorted(maps.Keys(m.live)) {
		instance := m.live[id]
		instance.ReleasedRev, instance.Shutdown = m.released[id], m.shutdown[id]
		instance.Disabled = m.disabled[id] || slices.ContainsFunc(s.Disabled, func(name string) bool { return strings.EqualFold(name, instance.Host) })
		for n, catalog := range m.catalogs[id] {
			if catalog != nil {
				instance.catalogs[n] = catalog.Catalog
			}
		}
		s.Instances = append(s.Instances, &instance)
	}
	return s
}

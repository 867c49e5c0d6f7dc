package registry

import (
	"context"
	"maps"
	"slices"
	"strconv"
	"strings"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/jobconfig"
	"github.com/shardjob/shardjob/internal/model/record"
)

// Snapshot returns a cache that is loaded once and not watched. If jobs is not empty, the cache has only those jobs
// and the catalogs that list them.
func (r *Registry) Snapshot(ctx context.Context, jobs ...string) (*Cache, error) {
	if len(jobs) == 0 {
		all := r.NewCache().ranges()
		return r.snapshot(ctx, all[:serverKeys], all[serverKeys:])
	}
	var config []etcdkv.Range
	servers := r.memberKeys()
	for _, job := range slices.Compact(slices.Sorted(slices.Values(jobs))) {
		config = append(config, etcdkv.Prefix(r.ConfigKey(job, "")))
		servers = append(servers, etcdkv.Prefix(r.RequestKey(job, "")), etcdkv.Key(r.assignmentKey(job)), etcdkv.Prefix(r.catalogsKey(getCatalogIndex(job))))
	}
	return r.snapshot(ctx, config, servers)
}

func (r *Registry) memberKeys() []etcdkv.Range {
	return []etcdkv.Range{etcdkv.Prefix(r.DisabledKey("")), etcdkv.Prefix(r.LiveKey("")), etcdkv.Prefix(r.ShutdownKey(""))}
}

// ServersSnapshot is Snapshot for the instances and all assignments, without any job's config.
func (r *Registry) ServersSnapshot(ctx context.Context) (*Cache, error) {
	return r.snapshot(ctx, nil, []etcdkv.Range{etcdkv.Prefix(r.Prefixes.Servers)})
}

// ReadServers returns the instances, with the jobs that each has.
func (r *Registry) ReadServers(ctx context.Context) (*Servers, error) {
	c, err := r.snapshot(ctx, nil, append(r.memberKeys(), etcdkv.Prefix(r.CatalogsKey())))
	if err != nil {
		return nil, err
	}
	return c.Servers(), nil
}

func (r *Registry) snapshot(ctx context.Context, config, servers []etcdkv.Range) (*Cache, error) {
	c := r.NewCache()
	lists, rev, err := r.KV.Read(ctx, slices.Concat(config, servers)...)
	if err != nil {
		return nil, err
	}
	for keys, kvs := range [][]*mvccpb.KeyValue{slices.Concat(lists[:len(config)]...), slices.Concat(lists[len(config):]...)} {
		all := etcdkv.Update{RangeIndex: keys, IsSnapshot: true, Rev: rev, Events: make([]*clientv3.Event, len(kvs))}
		for i, kv := range kvs {
			all.Events[i] = &clientv3.Event{Kv: kv}
		}
		c.apply(all)
	}
	return c, nil
}

// JobNames returns the name of every job, sorted.
func (r *Registry) JobNames(ctx context.Context) ([]string, error) {
	prefix := r.Prefixes.Config
	names := map[string]bool{}
	_, err := r.KV.Scan(ctx, etcdkv.Prefix(prefix), 0, func(kv *mvccpb.KeyValue) {
		name, _, _ := strings.Cut(string(kv.Key[len(prefix):]), "/")
		names[name] = true
	}, clientv3.WithKeysOnly())
	return slices.Sorted(maps.Keys(names)), err
}

// Namespaces returns the name of every namespace in the registry's etcd, sorted. It needs read permission on all of
// them.
func (r *Registry) Namespaces(ctx context.Context) ([]string, error) {
	var names []string
	for from := root; ; {
		resp, err := r.KV.Get(ctx, from, clientv3.WithRange(etcdkv.PrefixEnd(root)), clientv3.WithLimit(1), clientv3.WithKeysOnly())
		if err != nil {
			return nil, err
		}
		kvs := resp.Kvs
		if len(kvs) == 0 {
			slices.Sort(names)
			return names, nil
		}
		name, _, isDir := strings.Cut(string(kvs[0].Key[len(root):]), "/")
		if from = string(kvs[0].Key) + "\x00"; isDir {
			names, from = append(names, name), etcdkv.PrefixEnd(root+name+"/")
		}
	}
}

// Edit sets one of a job's operator keys, or deletes it if value is nil. It reports false if the job's config in
// etcd is newer than job. entry is as in Command, and Edit sets its Job and Target.
func (r *Registry) Edit(ctx context.Context, job *Job, name string, value *string, entry record.AuditEntry) (bool, error) {
	u, key := &etcdkv.Write{}, r.ConfigKey(job.Name, name)
	u.Guard(r.ConfigUnchanged(job)...)
	if value == nil {
		u.Guard(clientv3.Compare(clientv3.Version(key), ">", 0)) // ConfigUnchanged does not detect a concurrent delete
		u.Delete(key)
	} else {
		u.Put(key, *value)
	}
	entry.Job, entry.Target = job.Name, name
	applied, _, err := r.Commit(ctx, Command{u, entry})
	return applied > 0, err
}

// SetDisabled disables or enables the instance or host called name.
func (r *Registry) SetDisabled(ctx context.Context, name string, disabled bool) error {
	if disabled {
		return r.setServerFlag(ctx, r.DisabledKey(name), record.AuditEntry{Action: "disable", Target: name})
	}
	u := &etcdkv.Write{}
	u.Guard(clientv3.Compare(clientv3.Version(r.DisabledKey(name)), ">", 0))
	u.Delete(r.DisabledKey(name))
	_, _, err := r.Commit(ctx, Command{u, record.AuditEntry{Action: "enable", Target: name}})
	return err
}

// Shutdown tells a live instance to drain and stop.
func (r *Registry) Shutdown(ctx context.Context, instance string) error {
	live := clientv3.Compare(clientv3.Version(r.LiveKey(instance)), ">", 0)
	return r.setServerFlag(ctx, r.ShutdownKey(instance), record.AuditEntry{Action: "shutdown", Target: instance}, live)
}

// setServerFlag sets key to true, unless it is true or one of guards fails.
func (r *Registry) setServerFlag(ctx context.Context, key string, entry record.AuditEntry, guards ...clientv3.Cmp) error {
	for triedRev := int64(-1); ; {
		resp, err := r.KV.Get(ctx, key)
		if err != nil {
			return err
		}
		var rev int64
		for _, kv := range resp.Kvs {
			if isSet, err := jobconfig.ParseBool(string(kv.Value)); isSet || err != nil {
				return nil // any value but a false one sets the flag
			}
			rev = kv.ModRevision
		}
		if rev == triedRev && len(guards) > 0 {
			return nil
		}
		u := &etcdkv.Write{}
		u.Guard(append(guards, etcdkv.ModifiedAt(key, rev))...)
		u.Put(key, "true")
		if applied, _, err := r.Commit(ctx, Command{u, entry}); applied > 0 || err != nil {
			return err
		}
		triedRev = rev
	}
}

// ReadParts returns the parts of an open request, by item.
func (r *Registry) ReadParts(ctx context.Context, job string, request *record.Request) (map[int]*record.Part, error) {
	prefix := r.PartsKey(job) + request.ID + "/"
	parts := map[int]*record.Part{}
	_, err := r.KV.Scan(ctx, etcdkv.Prefix(prefix), 0, func(kv *mvccpb.KeyValue) {
		item, err := strconv.Atoi(string(kv.Key[len(prefix):]))
		if part, _ := etcdkv.Decode[record.Part](kv); err == nil && part != nil && part.RequestRev == request.Rev {
			parts[item] = part
		}
	})
	return parts, err
}

// Dump passes every key of a job, and the keys of the instances and the election, to visit. It returns their revision.
func (r *Registry) Dump(ctx context.Context, job string, visit func(key, value string)) (rev int64, err error) {
	for _, keys := range []etcdkv.Range{
		etcdkv.Prefix(r.ConfigKey(job, "")), etcdkv.Prefix(r.ExecutionKey(job)), etcdkv.Prefix(r.Prefixes.Leader), etcdkv.Prefix(r.PartsKey(job)),
		etcdkv.Prefix(r.RequestKey(job, "")), etcdkv.Prefix(r.DisabledKey("")), etcdkv.Prefix(r.LiveKey("")), etcdkv.Key(r.assignmentKey(job)),
	} {
		if rev, err = r.KV.Scan(ctx, keys, rev, func(kv *mvccpb.KeyValue) { visit(string(kv.Key), string(kv.Value)) }); err != nil {
			return 0, err
		}
	}
	return rev, nil
}

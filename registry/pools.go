package registry

import (
	"cmp"
	"context"
	"fmt"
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

// The keys under pools/<name>/. An operator writes the first.
const (
	poolSizeKey      = "size"
	poolValidSizeKey = "valid-size"
)

// PoolsKey returns the prefix of the settings of all pools.
func (r *Registry) PoolsKey() string { return r.Prefixes.Namespace + "pools/" }

func (r *Registry) poolKey(pool, name string) string { return r.PoolsKey() + pool + "/" + name }

// poolPermitsKey is outside PoolsKey, so that a watch on the sizes gets no event for a permit.
func (r *Registry) poolPermitsKey(pool string) string {
	return r.Prefixes.Namespace + "permits/" + pool + "/"
}

// PoolContendersKey returns the prefix of the keys that CountPoolContenders counts.
func (r *Registry) PoolContendersKey(pool string) string {
	return r.poolPermitsKey(pool) + etcdkv.ContendersDir
}

// PoolRange returns a range that has the permits and the settings of all pools.
func (r *Registry) PoolRange() etcdkv.Range {
	return etcdkv.Between(r.Prefixes.Namespace+"permits/", etcdkv.PrefixEnd(r.PoolsKey()))
}

// PoolPermits returns a client of a pool's semaphore. Its arguments are as for Session.Semaphore.
func (s *Session) PoolPermits(leaseCtx context.Context, pool string, report func(error)) *etcdkv.Semaphore {
	return s.reg.KV.NewSemaphore(leaseCtx, etcdkv.SemaphoreConfig{
		Prefix: s.reg.poolPermitsKey(pool), Lease: s.Lease, Value: s.ID, Ranked: true, Spawn: s.spawn, Report: report,
	})
}

// CountPoolContenders returns how many waiters hold a permit of pool, or get the next one.
func (r *Registry) CountPoolContenders(ctx context.Context, pool string) (int, error) {
	resp, err := r.KV.Get(ctx, r.PoolContendersKey(pool), clientv3.WithPrefix(), clientv3.WithCountOnly())
	return int(resp.GetCount()), err
}

// PoolSettings is what decides the size of a pool.
type PoolSettings struct {
	// Declared has the size that each live instance declares, by id.
	Declared map[string]int
	// Override is the operator's last valid size, or zero.
	Override int
	// Refused lists the pool's invalid and unknown keys.
	Refused []record.Refusal

	// pendingWrite stores Override as the last valid size. It is nil if that is stored.
	pendingWrite *etcdkv.Write
}

// GetSize returns the size that applies, or zero if the pool has none.
func (p *PoolSettings) GetSize() int {
	if p.Override != 0 || len(p.Declared) == 0 {
		return p.Override
	}
	return slices.Min(slices.Collect(maps.Values(p.Declared)))
}

// ParsePoolSize parses an operator's size of a pool.
func ParsePoolSize(value string) (int, error) {
	size, err := strconv.Atoi(jobconfig.TrimValue(value))
	if err != nil || size < 1 || size > jobconfig.MaxPoolSize {
		return 0, fmt.Errorf("use a whole number from 1 to %d, in digits only", jobconfig.MaxPoolSize)
	}
	return size, nil
}

// MergePools returns the settings of each pool that an instance of servers declares, or that has one of kvs, which
// are the keys under PoolsKey.
func (r *Registry) MergePools(servers *Servers, kvs []*mvccpb.KeyValue) map[string]*PoolSettings {
	pools := map[string]*PoolSettings{}
	getPool := func(name string) *PoolSettings {
		if pools[name] == nil {
			pools[name] = &PoolSettings{Declared: map[string]int{}}
		}
		return pools[name]
	}
	for _, instance := range servers.Instances {
		for name, size := range instance.Pools {
			getPool(name).Declared[instance.ID] = size
		}
	}
	byKey := map[string]*mvccpb.KeyValue{}
	for _, kv := range kvs {
		byKey[string(kv.Key)] = kv
	}
	for _, key := range slices.Sorted(maps.Keys(byKey)) {
		name, setting, _ := strings.Cut(key[len(r.PoolsKey()):], "/")
		if pool := getPool(name); setting != poolSizeKey && setting != poolValidSizeKey {
			pool.refuse(setting, byKey[key], "unknown key; operators can set pools/<name>/size")
		}
	}
	for name, pool := range pools {
		r.applyPoolSize(name, pool, byKey[r.poolKey(name, poolSizeKey)], byKey[r.poolKey(name, poolValidSizeKey)])
	}
	return pools
}

func (p *PoolSettings) refuse(setting string, kv *mvccpb.KeyValue, reason string) {
	p.Refused = append(p.Refused, record.Refusal{Key: record.TruncateText(setting, 100), Value: record.TruncateText(string(kv.Value), 200), Reason: reason})
}

// applyPoolSize sets pool.Override from the operator's key and the last valid size. Either can be nil.
func (r *Registry) applyPoolSize(name string, pool *PoolSettings, size, validSize *mvccpb.KeyValue) {
	stored := &record.PoolSize{}
	if validSize != nil {
		decoded, _ := etcdkv.Decode[record.PoolSize](validSize)
		stored = cmp.Or(decoded, stored)
	}
	if size != nil {
		var err error
		if pool.Override, err = ParsePoolSize(string(size.Value)); err != nil {
			pool.refuse(poolSizeKey, size, err.Error())
			if validSize.GetModRevision() >= size.CreateRevision { // otherwise the key was deleted since
				pool.Override = max(stored.Size, 0)
			}
			return
		}
	}
	isCurrent := size == nil && validSize == nil || size != nil && stored.Size == pool.Override && validSize.ModRevision >= size.CreateRevision
	if isCurrent {
		return
	}
	pool.pendingWrite = &etcdkv.Write{}
	pool.pendingWrite.Guard(etcdkv.ModifiedAt(r.poolKey(name, poolSizeKey), size.GetModRevision()),
		etcdkv.ModifiedAt(r.poolKey(name, poolValidSizeKey), validSize.GetModRevision()))
	if stored.Size = pool.Override; size == nil {
		pool.pendingWrite.Delete(r.poolKey(name, poolValidSizeKey))
	} else {
		pool.pendingWrite.Put(r.poolKey(name, poolValidSizeKey), record.Encode(stored))
	}
}

// StoreValidPoolSizes stores each valid size of an operator that is still current, so that it outlives a later
// invalid one.
func (r *Registry) StoreValidPoolSizes(ctx context.Context, pools map[string]*PoolSettings) error {
	var writes []*etcdkv.Write
	for _, pool := range pools {
		if pool.pendingWrite != nil {
			writes = append(writes, pool.pendingWrite)
		}
	}
	_, _, err := r.KV.Apply(ctx, nil, writes...)
	return err
}

// SetPoolSize overrides the declared size of pool. A size of zero deletes all of the pool's settings.
func (r *Registry) SetPoolSize(ctx context.Context, pool string, size int) error {
	sizeKey, prefix := r.poolKey(pool, poolSizeKey), r.poolKey(pool, "")
	for {
		found, rev, err := r.KV.Read(ctx, etcdkv.Prefix(prefix), etcdkv.Key(r.PoolsKey()+pool))
		if err != nil {
			return err
		}
		kvs, value := slices.Concat(found...), strconv.Itoa(size)
		hasSize := func(kv *mvccpb.KeyValue) bool { return string(kv.Key) == sizeKey && string(kv.Value) == value }
		command := Command{&etcdkv.Write{}, record.AuditEntry{Action: "pool", Target: pool, Detail: "size " + value}}
		command.Write.Guard(etcdkv.UnchangedSince(prefix, etcdkv.PrefixEnd(prefix), rev))
		switch {
		case size == 0 && len(kvs) == 0, size != 0 && slices.ContainsFunc(kvs, hasSize):
			return nil
		case size == 0:
			command.Entry.Detail = "reset"
			command.Write.Guard(etcdkv.ModifiedAt(string(kvs[0].Key), kvs[0].ModRevision)) // detects a concurrent reset
			for _, kv := range kvs {
				command.Write.Delete(string(kv.Key))
			}
		default:
			command.Write.Put(sizeKey, value)
			command.Write.Put(r.poolKey(pool, poolValidSizeKey), record.Encode(&record.PoolSize{Size: size}))
		}
		if applied, _, err := r.Commit(ctx, command); applied > 0 || err != nil {
			return err
		}
	}
}

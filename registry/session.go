package registry

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
)

// ErrLeaseGone means that etcd no longer has a session's lease.
var ErrLeaseGone = errors.New("the instance's lease has expired or was revoked")

// Session is an instance on one lease.
type Session struct {
	reg   *Registry
	ID    string
	Lease int64
	TTL   time.Duration // as etcd granted it

	// Restoration is set by Join.
	Restoration record.Restoration

	written    atomic.Int64 // the revision of a recent write
	semaphores struct {
		sync.Mutex
		all   sync.WaitGroup
		ended bool
	}

	// The caller of Join, UpdateInstance, Declare and RecordEnd owns these.
	stored      record.Session
	liveRev     int64
	declared    [catalogCount]string // the digest of each catalog that has jobs
	declaredRev int64                // only an unacknowledged write has stored a newer catalog; zero once that is detected
}

// Grant starts a session with a new lease. The instance is not live until Join.
func (r *Registry) Grant(ctx context.Context, id string, ttl time.Duration) (*Session, error) {
	ctx, cancel := context.WithTimeout(ctx, etcdkv.CallTimeout)
	defer cancel()
	// clientv3's Grant discards gRPC's connection error, such as an invalid certificate.
	request := &pb.LeaseGrantRequest{TTL: int64((ttl + time.Second - 1) / time.Second)}
	resp, err := clientv3.RetryLeaseClient(r.KV.Etcd).LeaseGrant(ctx, request, grpc.WaitForReady(true))
	if err != nil {
		return nil, r.KV.WrapRPCError(err)
	}
	return r.NewSession(id, resp.ID, time.Duration(resp.TTL)*time.Second), nil
}

// NewSession returns the session of a lease that is already granted.
func (r *Registry) NewSession(id string, lease int64, ttl time.Duration) *Session {
	return &Session{reg: r, ID: id, Lease: lease, TTL: ttl}
}

// Revision returns a revision that etcd reached during the session, or zero before Join.
func (s *Session) Revision() int64 { return s.written.Load() }

// SetRevision records the revision of a write of the session.
func (s *Session) SetRevision(rev int64) { s.written.Store(rev) }

// Registry returns the session's namespace.
func (s *Session) Registry() *Registry { return s.reg }

// WithLease attaches a key to the session's lease.
func (s *Session) WithLease() clientv3.OpOption { return clientv3.WithLease(clientv3.LeaseID(s.Lease)) }

// LiveGuard holds while the session's live key exists. Once false, it stays false.
func (s *Session) LiveGuard() clientv3.Cmp {
	return clientv3.Compare(clientv3.LeaseValue(s.reg.LiveKey(s.ID)), "=", s.Lease)
}

// CommitsKey returns the key of the counter that makes each of the session's commits apply at most once.
func (s *Session) CommitsKey() string { return s.reg.Prefixes.Commits + s.ID }

// Join creates the live key. It is idempotent.
func (s *Session) Join(ctx context.Context, instance *record.Instance) error {
	restoration, restorationRev, err := s.reg.ReadRestoration(ctx)
	if err = cmp.Or(err, CheckRestored(restoration)); err != nil {
		return err
	}
	key := s.reg.LiveKey(s.ID)
	s.Restoration, s.stored.Joined = restoration, instance.Clock
	// A manually written key has no lease and would never expire, so it is treated as missing.
	resp, err := s.reg.KV.Txn(ctx, []clientv3.Cmp{clientv3.Compare(clientv3.LeaseValue(key), "=", clientv3.NoLease), etcdkv.ModifiedAt(s.reg.RestorationKey(), restorationRev)},
		[]clientv3.Op{clientv3.OpPut(key, record.Encode(instance), s.WithLease()), clientv3.OpDelete(s.CommitsKey()), s.buildSessionPut(instance)},
		[]clientv3.Op{clientv3.OpGet(key)})
	switch {
	case errors.Is(err, rpctypes.ErrLeaseNotFound):
		return ErrLeaseGone
	case err != nil:
		return err
	}
	s.liveRev, s.declaredRev = resp.Header.Revision, resp.Header.Revision
	if !resp.Succeeded {
		kvs := resp.Responses[0].GetResponseRange().GetKvs()
		if len(kvs) == 0 {
			return errors.New("a restore of the namespace has started")
		}
		kv := kvs[0]
		if kv.Lease != s.Lease {
			return newIDInUseError(kv)
		}
		s.liveRev = kv.ModRevision // an earlier attempt has applied
	}
	s.written.Store(resp.Header.Revision)
	return nil
}

func newIDInUseError(live *mvccpb.KeyValue) error {
	const message = "the instance id is in use"
	other, err := etcdkv.Decode[record.Instance](live)
	if err != nil {
		return errors.New(message)
	}
	return fmt.Errorf("%s by process %d on %s; waiting until it stops or its lease runs out", message, other.PID, other.Host)
}

// UpdateInstance rewrites the live record, and returns the revision. etcdkv.ErrFenced and etcdkv.ErrRestored mean that the session
// has ended. A failed call cannot apply after a later successful one.
func (s *Session) UpdateInstance(ctx context.Context, instance *record.Instance) (int64, error) {
	key := s.reg.LiveKey(s.ID)
	for {
		resp, err := s.reg.KV.Txn(ctx, []clientv3.Cmp{s.LiveGuard(), etcdkv.ModifiedAt(key, s.liveRev)},
			[]clientv3.Op{clientv3.OpPut(key, record.Encode(instance), s.WithLease()), s.buildSessionPut(instance)},
			[]clientv3.Op{clientv3.OpGet(key)})
		if err != nil {
			return 0, err
		}
		if resp.Succeeded {
			s.liveRev = resp.Header.Revision
			s.written.Store(s.liveRev)
			return s.liveRev, nil
		}
		switch kvs := resp.Responses[0].GetResponseRange().GetKvs(); {
		case len(kvs) == 0 || kvs[0].Lease != s.Lease:
			return 0, etcdkv.ErrFenced
		case kvs[0].ModRevision < s.liveRev:
			return 0, etcdkv.ErrRestored
		default: // an earlier attempt has applied
			s.liveRev = kvs[0].ModRevision
		}
	}
}

// Declare stores those of catalogs, which is a result of DeclarationSet.TakeChanged, that differ from the stored ones. A
// failed call cannot apply after a later successful one.
func (s *Session) Declare(ctx context.Context, catalogs map[int]*record.Catalog) error {
	for {
		if stored, err := s.tryDeclare(ctx, catalogs); stored || err != nil {
			return err
		}
	}
}

func (s *Session) tryDeclare(ctx context.Context, catalogs map[int]*record.Catalog) (stored bool, err error) {
	if s.declaredRev == 0 {
		if _, s.declaredRev, err = s.reg.KV.Read(ctx, etcdkv.Key(s.reg.LiveKey(s.ID))); err != nil {
			return false, err
		}
	}
	var writes []*etcdkv.Write
	next := s.declared
	for n, catalog := range catalogs {
		value := record.Encode(catalog)
		if next[n] = ""; len(catalog.Jobs) > 0 {
			next[n] = record.Digest(value)
		}
		if next[n] == s.declared[n] {
			continue
		}
		// An empty catalog is not deleted, since a delayed write's guard would hold for a missing key.
		u, key := &etcdkv.Write{}, s.reg.catalogsKey(n)+s.ID
		u.Guard(clientv3.Compare(clientv3.ModRevision(key), "<", s.declaredRev+1))
		u.Put(key, value, s.WithLease())
		writes = append(writes, u)
		s.declared[n] = "unknown" // until etcd has responded
	}
	applied, rev, err := s.reg.KV.Apply(ctx, []clientv3.Cmp{s.LiveGuard()}, writes...)
	if err != nil {
		return false, err
	}
	if applied < len(writes) { // an earlier attempt has applied
		s.declaredRev = 0
		return false, nil
	}
	s.declared, s.declaredRev = next, max(s.declaredRev, rev)
	return true, nil
}

// AcceptShutdown deletes the instance's shutdown key, so that it does not stop a later process with the same id.
func (s *Session) AcceptShutdown(ctx context.Context) error {
	_, err := s.reg.KV.Txn(ctx, nil, []clientv3.Op{clientv3.OpDelete(s.reg.ShutdownKey(s.ID))}, nil)
	return err
}

// Revoke revokes the lease, which deletes the live key. An expired lease is not an error.
func (s *Session) Revoke(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, etcdkv.CallTimeout)
	defer cancel()
	if _, err := s.reg.KV.Etcd.Revoke(ctx, clientv3.LeaseID(s.Lease)); !errors.Is(err, rpctypes.ErrLeaseNotFound) {
		return s.reg.KV.WrapError(err)
	}
	return nil
}

// Semaphore returns a client of the semaphore under prefix. It works until leaseCtx ends. report receives each
// retried error, and nil on recovery.
func (s *Session) Semaphore(leaseCtx context.Context, prefix string, report func(error)) *etcdkv.Semaphore {
	return s.reg.KV.NewSemaphore(leaseCtx, etcdkv.SemaphoreConfig{Prefix: prefix, Lease: s.Lease, Value: s.ID, Spawn: s.spawn, Report: report})
}

// Permits returns the Semaphore for a job's runs.
func (s *Session) Permits(leaseCtx context.Context, job string, report func(error)) *etcdkv.Semaphore {
	return s.Semaphore(leaseCtx, s.reg.ExecutionKey(job)+"permits/", report)
}

func (s *Session) spawn(run func()) {
	s.semaphores.Lock()
	defer s.semaphores.Unlock()
	if !s.semaphores.ended {
		s.semaphores.all.Go(run)
	}
}

// Wait waits for the goroutines of the session's semaphores. Their context must have ended.
func (s *Session) Wait() {
	s.semaphores.Lock()
	s.semaphores.ended = true
	s.semaphores.Unlock()
	s.semaphores.all.Wait()
}

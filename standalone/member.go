package standalone

import (
	"context"
	"errors"
	"net/http"
	"time"

	"go.etcd.io/etcd/server/v3/etcdserver"
	"go.etcd.io/etcd/server/v3/storage/datadir"
	"go.etcd.io/etcd/server/v3/storage/wal"

	"github.com/shardjob/shardjob/internal/atomicfile"
	"github.com/shardjob/shardjob/internal/background"
)

// maxQuorumWait is how long Start waits for a restarted member's quorum. After it, clients can ask why there is none.
const maxQuorumWait = 5 * time.Second

var errRemoved = errors.New("etcd has stopped, as it does once its member is removed from the cluster; to join again, start it on an empty data directory")

// prepareMember returns nil for a server that runs alone. The caller holds the lock on the data directory.
func (s *Server) prepareMember(ctx context.Context, cfg Config) (m *member, err error) {
	m = &member{dataDirectory: cfg.Dir, log: cfg.Logger, hasData: wal.Exist(datadir.ToWALDir(cfg.Dir))}
	if m.hasData {
		if m.stored, err = readMembership(cfg.Dir); err != nil {
			return nil, err
		}
	}
	if cfg.Cluster != nil {
		if m.Cluster, err = cfg.Cluster.normalize(); err != nil {
			return nil, err
		}
	}
	if err := m.stored.check(cfg.Dir, m.Cluster); err != nil {
		if m.stored.hasPeers() {
			return nil, err
		}
		m.stored = membership{} // the directory may be a copy, so it gets a new ClusterID
	}
	if m.Cluster == nil {
		return nil, nil
	}
	if m.identity, err = m.loadIdentity(m.getURL().Hostname()); err != nil {
		return nil, err
	}
	// Each member listens before it probes, so of two that start together, at least one sees the other.
	status := peerStatus{Member: m.Member, Peers: m.Peers, HasData: m.hasData, ClusterID: m.stored.ClusterID}
	if m.listener, err = s.listenForPeers(ctx, m.Cluster, m.identity, status, m.recordPeers); err != nil {
		return nil, err
	}
	return m, m.prepare(ctx)
}

// recordPeers clears the stored IsOnlyMember. It is safe for concurrent use once etcd has started.
func (m *member) recordPeers() error {
	m.storeMu.Lock()
	defer m.storeMu.Unlock()
	if !m.stored.IsOnlyMember {
		return nil
	}
	updated := m.stored
	updated.IsOnlyMember = false
	err := atomicfile.WriteJSON(getMembershipPath(m.dataDirectory), updated)
	m.stored.IsOnlyMember = err != nil
	return err
}

// canRetryLoad reports whether etcd has failed while joining, before it stored anything. It reads the member list from
// one peer and does not retry, although that peer may be slow or may not have applied the addition yet.
func (m *member) canRetryLoad() bool {
	return m != nil && m.joined != nil && !wal.Exist(datadir.ToWALDir(m.dataDirectory))
}

// serveCluster makes a started etcd a voter, and then lets remote clients reach it through rpc. If it has no quorum
// yet, that continues in the background.
func (s *Server) serveCluster(ctx context.Context, m *member, etcd *etcdserver.EtcdServer, rpc http.Handler) error {
	m.listener.rpc.Store(&rpc)
	ready := etcd.ReadyNotify()
	select {
	case <-ready:
		if err := m.becomeVoter(ctx, etcd); err != nil {
			return err
		}
		ready = nil
	default:
	}
	s.cleanups = append(s.cleanups, background.Start(context.Background(), func(ctx context.Context) {
		for {
			select {
			case <-ready:
				ready, _ = nil, m.becomeVoter(ctx, etcd) // it fails only if the server is stopping
			case <-etcd.StopNotify():
				s.failed <- errRemoved
				return
			case <-ctx.Done():
				return
			}
		}
	}))
	return nil
}

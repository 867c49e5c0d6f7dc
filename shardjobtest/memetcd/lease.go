package memetcd

import (
	"maps"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
)

// The bounds of a lease's TTL in etcd, with the default election timeout.
const minTTLSeconds, maxTTLSeconds = 2, 9_000_000_000

type lease struct {
	ttlSeconds int64
	expiresAt  time.Time
	timer      *time.Timer // fires at expiresAt
}

func (l *lease) renew() { l.expiresAt = time.Now().Add(time.Duration(l.ttlSeconds) * time.Second) }

// The handle methods require s.mu.

func (s *Server) handleLeaseGrant(r *pb.LeaseGrantRequest) (*pb.LeaseGrantResponse, error) {
	switch {
	case r.TTL > maxTTLSeconds:
		return nil, rpctypes.ErrGRPCLeaseTTLTooLarge
	case s.leases[r.ID] != nil:
		return nil, rpctypes.ErrGRPCLeaseExist
	}
	id := r.ID
	for id == 0 || s.leases[id] != nil {
		s.lastLeaseID++
		id = s.lastLeaseID
	}
	l := &lease{ttlSeconds: max(r.TTL, minTTLSeconds)}
	l.renew()
	l.timer = time.AfterFunc(time.Until(l.expiresAt), func() { s.expireLease(id, l) })
	s.leases[id] = l
	return &pb.LeaseGrantResponse{Header: s.newHeader(), ID: id, TTL: l.ttlSeconds}, nil
}

func (s *Server) handleLeaseRevoke(r *pb.LeaseRevokeRequest) (*pb.LeaseRevokeResponse, error) {
	if s.leases[r.ID] == nil {
		return nil, rpctypes.ErrGRPCLeaseNotFound
	}
	s.revokeLease(r.ID)
	return &pb.LeaseRevokeResponse{Header: s.newHeader()}, nil
}

func (s *Server) handleLeaseTimeToLive(r *pb.LeaseTimeToLiveRequest) *pb.LeaseTimeToLiveResponse {
	response := &pb.LeaseTimeToLiveResponse{Header: s.newHeader(), ID: r.ID, TTL: -1}
	if l := s.leases[r.ID]; l != nil {
		response.TTL, response.GrantedTTL = int64(time.Until(l.expiresAt).Seconds()), l.ttlSeconds
		if r.Keys {
			for _, kv := range s.listLeaseKeys(r.ID) {
				response.Keys = append(response.Keys, kv.Key)
			}
		}
	}
	return response
}

func (s *Server) handleLeaseLeases() *pb.LeaseLeasesResponse {
	response := &pb.LeaseLeasesResponse{Header: s.newHeader()}
	for _, id := range slices.Sorted(maps.Keys(s.leases)) {
		response.Leases = append(response.Leases, &pb.LeaseStatus{ID: id})
	}
	return response
}

// listLeaseKeys requires s.mu.
func (s *Server) listLeaseKeys(id int64) (kvs []*mvccpb.KeyValue) {
	for kv := range s.store.scan(keyRange{end: []byte{0}}, s.store.revision) {
		if kv.Lease == id {
			kvs = append(kvs, kv)
		}
	}
	return kvs
}

// revokeLease deletes the lease and, in one revision, its keys. It requires s.mu.
func (s *Server) revokeLease(id int64) {
	s.leases[id].timer.Stop()
	delete(s.leases, id)
	s.store.deleteKeys(s.listLeaseKeys(id))
	s.commit()
}

func (s *Server) expireLease(id int64, l *lease) {
	s.mu.Lock()
	defer s.mu.Unlock()
	// A renewal or a revocation can take s.mu between the timer and this call.
	if s.leases[id] == l && !time.Now().Before(l.expiresAt) {
		s.revokeLease(id)
	}
}

// renewLease returns a zero TTL if the lease does not exist.
func (s *Server) renewLease(id int64) *pb.LeaseKeepAliveResponse {
	s.mu.Lock()
	defer s.mu.Unlock()
	response := &pb.LeaseKeepAliveResponse{Header: s.newHeader(), ID: id}
	if l := s.leases[id]; l != nil {
		l.renew()
		l.timer.Reset(time.Until(l.expiresAt))
		response.TTL = l.ttlSeconds
	}
	return response
}

func (s *Server) stopLeaseTimers() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, l := range s.leases {
		l.timer.Stop()
	}
}

package standalone

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"maps"
	"net"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
)

const (
	statusPath   = "/shardjob/member"
	handlerPath  = "/shardjob/application"
	probeTimeout = 2 * time.Second
)

// peerStatus is what a member tells the others, from before its etcd starts.
type peerStatus struct {
	Member string            `json:"member"`
	Peers  map[string]string `json:"peers"`
	// HasData is set if it has, or is creating, an etcd. ClusterID is empty while that is still one that ran alone.
	HasData   bool   `json:"has_data"`
	ClusterID string `json:"cluster_id"`
	// IsVoter is set once it accepts new members.
	IsVoter bool `json:"is_voter"`
}

// peerListener serves a member's address: its status, etcd's peer protocol, and gRPC for remote clients.
type peerListener struct {
	status    atomic.Pointer[peerStatus]
	raft, rpc atomic.Pointer[http.Handler] // nil until etcd has started
	// recordPeers must succeed before another member can be added or copy the data.
	recordPeers func() error
	application http.Handler // Cluster.Handler
}

// listenForPeers serves cluster.Listen until s stops.
func (s *Server) listenForPeers(ctx context.Context, cluster *Cluster, id *identity, status peerStatus, recordPeers func() error) (*peerListener, error) {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", cluster.Listen)
	if err != nil {
		return nil, fmt.Errorf("listening for peers: %w", err)
	}
	l := &peerListener{recordPeers: recordPeers, application: cluster.Handler}
	l.status.Store(&status)
	// A failed handshake is reported by the process that made it.
	server := &http.Server{Handler: l, TLSConfig: id.tls.Clone(), ReadHeaderTimeout: 10 * time.Second, ErrorLog: log.New(io.Discard, "", 0)}
	var serving sync.WaitGroup
	serving.Go(func() { _ = server.ServeTLS(listener, "", "") }) // it retries temporary errors, and returns on Close
	s.cleanups = append(s.cleanups, serving.Wait)
	s.closeOnStop(server)
	return l, nil
}

func (l *peerListener) updateStatus(update func(*peerStatus)) {
	status := *l.status.Load()
	update(&status)
	l.status.Store(&status)
}

func (l *peerListener) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	handler, isFromPeer := l.raft.Load(), true
	if strings.HasPrefix(r.Header.Get("Content-Type"), "application/grpc") {
		handler, isFromPeer = l.rpc.Load(), r.URL.Path == pb.Cluster_MemberAdd_FullMethodName
	}
	switch {
	case r.URL.Path == statusPath:
		_ = json.NewEncoder(w).Encode(l.status.Load()) // the peer retries
	case l.application != nil && strings.HasPrefix(r.URL.Path, handlerPath+"/"):
		http.StripPrefix(handlerPath, l.application).ServeHTTP(w, r)
	case handler == nil:
		http.Error(w, "the member is starting", http.StatusServiceUnavailable)
	default:
		if isFromPeer {
			if err := l.recordPeers(); err != nil {
				http.Error(w, err.Error(), http.StatusServiceUnavailable)
				return
			}
		}
		(*handler).ServeHTTP(w, r)
	}
}

// peerSurvey is the responses of the other members to one round of probes.
type peerSurvey struct {
	statuses    map[string]peerStatus
	unreachable []string // each with its cause
	rejections  []error  // of TLS handshakes
	hasTimeout  bool     // an unreachable peer may be running
}

func surveyPeers(ctx context.Context, cluster *Cluster, id *identity) peerSurvey {
	client := &http.Client{Timeout: probeTimeout, Transport: &http.Transport{TLSClientConfig: id.tls.Clone(), DisableKeepAlives: true}}
	names := slices.DeleteFunc(slices.Sorted(maps.Keys(cluster.Peers)), func(name string) bool { return name == cluster.Member })
	statuses, errs := make([]peerStatus, len(names)), make([]error, len(names))
	var probes sync.WaitGroup
	for i, name := range names {
		probes.Go(func() { statuses[i], errs[i] = readPeerStatus(ctx, client, cluster.Peers[name]) })
	}
	probes.Wait()
	survey := peerSurvey{statuses: map[string]peerStatus{}}
	for i, name := range names {
		switch err := errs[i]; {
		case err == nil:
			survey.statuses[name] = statuses[i]
		case isRejectedHandshake(err):
			survey.rejections = append(survey.rejections, fmt.Errorf("peer %q at %s has another secret or certificate authority, or is not a member: %w", name, cluster.Peers[name], errors.Unwrap(err)))
		default:
			survey.hasTimeout = survey.hasTimeout || os.IsTimeout(err)
			survey.unreachable = append(survey.unreachable, fmt.Sprintf("%s (%v)", name, err))
		}
	}
	return survey
}

func readPeerStatus(ctx context.Context, client *http.Client, peerURL string) (status peerStatus, err error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, peerURL+statusPath, nil)
	if err != nil {
		return status, err
	}
	response, err := client.Do(request)
	if err != nil {
		return status, err
	}
	defer response.Body.Close()
	return status, json.NewDecoder(response.Body).Decode(&status)
}

func isRejectedHandshake(err error) bool {
	_, isUntrusted := errors.AsType[*tls.CertificateVerificationError](err)
	alert, isNetworkError := errors.AsType[*net.OpError](err)
	return isUntrusted || isNetworkError && alert.Op == "remote error" || errors.Is(err, http.ErrSchemeMismatch)
}

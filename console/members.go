package console

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/status"

	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/wake"
)

const (
	// The members are probed every memberPollInterval and, on request, up to every minMemberPollInterval.
	memberPollInterval, minMemberPollInterval = 5 * time.Second, 500 * time.Millisecond
	memberProbeTimeout                        = 2 * time.Second
)

// memberHealth is what a probe found out about a member of etcd.
type memberHealth string

const (
	memberHealthy  memberHealth = "healthy"
	memberNoLeader memberHealth = "no_leader"
	// memberListening accepts connections, but its status was not read: it is not among the client's endpoints, or
	// etcd's release allows that only to root.
	memberListening   memberHealth = "listening"
	memberUnreachable memberHealth = "unreachable"
	memberUnknown     memberHealth = "unknown"
)

type etcdMember struct {
	ID     string       `json:"id"` // in hexadecimal, as etcdctl prints it
	Name   string       `json:"name"`
	URLs   []string     `json:"client_urls,omitempty"`
	Health memberHealth `json:"health"`
	Error  string       `json:"error,omitzero"`
	Leader bool         `json:"leader"`
	// Joining is set for a learner, which has no vote.
	Joining bool   `json:"joining,omitzero"`
	Version string `json:"version,omitzero"`
	Size    int64  `json:"size,omitzero"`
	Rev     int64  `json:"revision,omitzero"`
}

// memberReading is the result of probing etcd's members.
type memberReading struct {
	// Members is from an earlier reading if no endpoint has responded.
	Members []etcdMember `json:"members"`
	// EndpointErrors has the error of each of the client's endpoints that has not responded.
	EndpointErrors map[string]string `json:"endpoint_errors,omitempty"`
	// NoQuorum is set if members have reported their status, and none has a leader.
	NoQuorum bool      `json:"no_quorum,omitzero"`
	Time     time.Time `json:"probed,omitzero"` // when the probes started

	list []*pb.Member
	// isUnavailable is set if there is no quorum, or no endpoint responds.
	isUnavailable bool
}

// countVoters returns the number of members with a vote, and of those that are not known to be unreachable.
func (r *memberReading) countVoters() (voterCount, reachableCount int) {
	for _, m := range r.Members {
		if !m.Joining {
			if voterCount++; m.Health != memberUnreachable {
				reachableCount++
			}
		}
	}
	return voterCount, reachableCount
}

// describeUnreachable returns a sentence that names the unreachable members, or "".
func (r *memberReading) describeUnreachable() string {
	var names []string
	for _, m := range r.Members {
		if m.Health == memberUnreachable {
			names = append(names, m.Name)
		}
	}
	if names == nil {
		return ""
	}
	return fmt.Sprintf("The console cannot reach %s.", strings.Join(names, " or "))
}

func (r *memberReading) describeMissingQuorum() string {
	voterCount, _ := r.countVoters()
	return strings.TrimSpace(fmt.Sprintf("No member that responds has a leader, which takes %d of the %d members. %s", voterCount/2+1, voterCount, r.describeUnreachable()))
}

// memberMonitor probes the members of etcd, with calls that need neither a quorum nor a role.
type memberMonitor struct {
	etcd    *clientv3.Client
	reading atomic.Pointer[memberReading] // never nil
	// requested asks for a probe before the interval has passed.
	requested wake.Signal
}

func newMemberMonitor(etcd *clientv3.Client) *memberMonitor {
	m := &memberMonitor{etcd: etcd, requested: wake.New()}
	m.reading.Store(&memberReading{Members: []etcdMember{}})
	return m
}

// run probes the members while isNeeded holds, until ctx ends.
func (m *memberMonitor) run(ctx context.Context, isNeeded func() bool) {
	for ctx.Err() == nil {
		if isNeeded() {
			m.reading.Store(m.probeMembers(ctx))
			backoff.Sleep(ctx, minMemberPollInterval)
		}
		select {
		case <-ctx.Done():
		case <-m.requested:
		case <-time.After(memberPollInterval - minMemberPollInterval):
		}
	}
}

// endpointProbe is the responses of one endpoint. status is nil if err is set, and list can be.
type endpointProbe struct {
	endpoint string
	list     *pb.MemberListResponse
	status   *pb.StatusResponse
	err      error
}

func (m *memberMonitor) probeEndpoint(ctx context.Context, endpoint string) (probe endpointProbe) {
	ctx, cancel := context.WithTimeout(ctx, memberProbeTimeout)
	defer cancel()
	probe.endpoint = endpoint
	conn, err := m.etcd.Dial(endpoint)
	if err == nil {
		defer conn.Close()
		if probe.list, err = pb.NewClusterClient(conn).MemberList(ctx, &pb.MemberListRequest{}); err == nil {
			probe.status, err = pb.NewMaintenanceClient(conn).Status(ctx, &pb.StatusRequest{})
		}
	}
	if err != nil && ctx.Err() != nil {
		probe.err = fmt.Errorf("no response within %v", memberProbeTimeout)
	} else if err != nil {
		probe.err = errors.New(status.Convert(err).Message())
	}
	return probe
}

func (m *memberMonitor) probeMembers(ctx context.Context) *memberReading {
	endpoints := m.etcd.Endpoints()
	reading := &memberReading{Time: time.Now().UTC(), EndpointErrors: map[string]string{}, list: m.reading.Load().list}
	probes := make([]endpointProbe, len(endpoints))
	var goroutines sync.WaitGroup
	for i, endpoint := range endpoints {
		goroutines.Go(func() { probes[i] = m.probeEndpoint(ctx, endpoint) })
	}
	goroutines.Wait()
	var leaderID, term uint64
	for _, probe := range probes {
		if probe.list == nil {
			reading.EndpointErrors[probe.endpoint] = probe.err.Error()
			continue
		}
		if probe.status.GetLeader() != 0 && probe.status.RaftTerm >= term {
			leaderID, term, reading.list = probe.status.Leader, probe.status.RaftTerm, probe.list.Members
		} else if leaderID == 0 {
			reading.list = probe.list.Members
		}
		reading.NoQuorum = leaderID == 0 && (reading.NoQuorum || probe.status != nil)
	}
	reading.isUnavailable = reading.NoQuorum || len(endpoints) > 0 && len(reading.EndpointErrors) == len(endpoints)
	reading.Members = make([]etcdMember, len(reading.list))
	for i, member := range reading.list {
		reading.Members[i] = describeMember(member, probes, len(reading.list) == 1)
		reading.Members[i].Leader = member.ID == leaderID
	}
	if slices.ContainsFunc(reading.Members, func(m etcdMember) bool { return m.Health == memberUnknown }) {
		probeAdvertisedURLs(ctx, reading.Members, slices.ContainsFunc(endpoints, isLocalAddress))
	}
	slices.SortFunc(reading.Members, func(a, b etcdMember) int { return strings.Compare(a.Name, b.Name) })
	return reading
}

// describeMember uses the probe of the member's endpoint, if it has one.
func describeMember(member *pb.Member, probes []endpointProbe, isOnlyMember bool) etcdMember {
	id := strconv.FormatUint(member.ID, 16)
	m := etcdMember{ID: id, Name: cmp.Or(member.Name, id), URLs: member.ClientURLs, Joining: member.IsLearner, Health: memberUnknown}
	index := slices.IndexFunc(probes, func(p endpointProbe) bool { return p.list.GetHeader().GetMemberId() == member.ID })
	if index < 0 {
		index = slices.IndexFunc(probes, func(p endpointProbe) bool {
			return p.list == nil && (isOnlyMember || slices.ContainsFunc(m.URLs, func(u string) bool { return getAddress(u) == getAddress(p.endpoint) }))
		})
	}
	if index >= 0 {
		m.applyProbe(probes[index])
	}
	return m
}

// probeAdvertisedURLs sets the health of the members that have no endpoint. It only opens TCP connections, so that the
// client's credentials go to no other address. If no member accepts one, the console is probably outside their
// network, as behind a load balancer, and their health stays unknown.
func probeAdvertisedURLs(ctx context.Context, members []etcdMember, isEtcdLocal bool) {
	errs := make([]error, len(members))
	var dials sync.WaitGroup
	for i, m := range members {
		// A loopback address is that of the member's host, which need not be the console's.
		if len(m.URLs) == 0 || strings.HasPrefix(m.URLs[0], "unix") || isLocalAddress(m.URLs[0]) && !isEtcdLocal {
			errs[i] = errors.ErrUnsupported
			continue
		}
		dials.Go(func() {
			var conn net.Conn
			if conn, errs[i] = (&net.Dialer{Timeout: memberProbeTimeout}).DialContext(ctx, "tcp", getAddress(m.URLs[0])); errs[i] == nil {
				_ = conn.Close() // nothing was sent
			}
		})
	}
	dials.Wait()
	for i := range members {
		switch m := &members[i]; {
		case m.Health != memberUnknown || errors.Is(errs[i], errors.ErrUnsupported) || !slices.Contains(errs, nil):
		case errs[i] == nil:
			m.Health = memberListening
		default:
			m.Health, m.Error = memberUnreachable, errs[i].Error()
		}
	}
}

func (m *etcdMember) applyProbe(probe endpointProbe) {
	switch {
	case probe.list == nil:
		m.Health, m.Error = memberUnreachable, probe.err.Error()
	case probe.status == nil:
		m.Health, m.Error = memberListening, probe.err.Error()
	default:
		m.Version, m.Size, m.Rev = probe.status.Version, probe.status.DbSize, probe.status.Header.GetRevision()
		if m.Health = memberHealthy; probe.status.Leader == 0 {
			m.Health = memberNoLeader
		}
	}
}

// getAddress returns the "host:port" of an endpoint or a URL.
func getAddress(endpoint string) string {
	if parsed, err := url.Parse(endpoint); err == nil && parsed.Host != "" {
		return parsed.Host
	}
	return endpoint
}

func isLocalAddress(endpoint string) bool {
	host, _, _ := net.SplitHostPort(getAddress(endpoint))
	ip, err := netip.ParseAddr(host)
	return strings.HasPrefix(endpoint, "unix:") || host == "localhost" || err == nil && (ip.IsLoopback() || ip.IsUnspecified())
}

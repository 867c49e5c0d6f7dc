package standalone

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/embed"
	"go.etcd.io/etcd/server/v3/etcdserver"
	etcdmembership "go.etcd.io/etcd/server/v3/etcdserver/api/membership"
	"go.etcd.io/etcd/server/v3/storage/datadir"
	"go.uber.org/zap"

	"github.com/shardjob/shardjob/internal/atomicfile"
	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/errorlog"
)

const (
	joinInterval = 250 * time.Millisecond
	// changeTimeout bounds one attempt at a change of the membership.
	changeTimeout = 5 * time.Second
	// maxProbeRetries is how often a member that has no peers yet repeats a probe that has timed out.
	maxProbeRetries = 2
	// maxLoadAttempts limits the starts of a joining member's etcd, which are a second apart.
	maxLoadAttempts = 10
)

// member starts one member of a cluster. A cluster always grows from one member, which the others join as learners.
// Two empty members therefore cannot form a quorum without a third that has the data.
type member struct {
	*Cluster
	dataDirectory     string
	log               *slog.Logger
	identity          *identity
	listener          *peerListener
	hasData           bool
	stored            membership
	storeMu           sync.Mutex // guards stored.IsOnlyMember once etcd has started
	probeTimeoutCount int
	// joined is the cluster's members, including this one, if it is joining now.
	joined []*pb.Member
}

// permanentError is a mistake in the configuration, which no retry can fix.
type permanentError struct{ error }

// retryJoinStep calls step until it succeeds or returns a permanentError, and logs what it waits for.
func (m *member) retryJoinStep(ctx context.Context, step func(context.Context) error) error {
	var logged errorlog.Limiter
	for {
		stepCtx, cancel := context.WithTimeout(ctx, changeTimeout)
		err := step(stepCtx)
		if cancel(); err == nil || errors.As(err, new(permanentError)) {
			return err
		}
		if ctx.Err() == nil && logged.Allow(err.Error(), 30*time.Second, 10) {
			m.log.Info("standalone etcd is waiting to join its cluster", "member", m.Member, "reason", err)
		}
		if !backoff.Sleep(ctx, joinInterval) {
			return fmt.Errorf("%w while waiting to join the cluster: %w", context.Cause(ctx), err)
		}
	}
}

// prepare checks the configuration against the peers, registers a new member with them, and only then writes to the
// data directory.
func (m *member) prepare(ctx context.Context) error {
	if err := m.retryJoinStep(ctx, m.tryPrepare); err != nil {
		return err
	}
	m.stored = membership{
		ClusterID: cmp.Or(m.stored.ClusterID, rand.Text()), Member: m.Member, URL: m.Peers[m.Member], Authority: m.identity.authority,
		IsOnlyMember: m.joined == nil && !m.stored.hasPeers(),
	}
	m.listener.updateStatus(func(s *peerStatus) { s.HasData, s.ClusterID = true, m.stored.ClusterID })
	err := errors.Join(m.identity.writeFiles(datadir.ToMemberDir(m.dataDirectory)), atomicfile.WriteJSON(getMembershipPath(m.dataDirectory), m.stored))
	if err != nil {
		return wrapDataDirectoryError(m.dataDirectory, err)
	}
	return nil
}

func (m *member) tryPrepare(ctx context.Context) error {
	survey := surveyPeers(ctx, m.Cluster, m.identity)
	if err := m.checkSurvey(survey); err != nil {
		return permanentError{err}
	}
	if m.stored.hasPeers() {
		return nil
	}
	unreachable := strings.Join(survey.unreachable, ", ")
	if survey.hasTimeout && m.probeTimeoutCount < maxProbeRetries {
		m.probeTimeoutCount++
		return fmt.Errorf("a peer that has timed out may have other data; unreachable: %s", unreachable)
	}
	if m.hasData {
		if unreachable != "" {
			m.log.Info("standalone etcd runs as the only member until its peers join", "unreachable", unreachable)
		}
		return nil
	}
	var voters []string
	var clusterID string
	hasDataElsewhere := false
	for name, status := range survey.statuses {
		if hasDataElsewhere = hasDataElsewhere || status.HasData; status.IsVoter {
			voters, clusterID = append(voters, m.Peers[name]), status.ClusterID
		}
	}
	switch first := slices.Min(slices.Collect(maps.Keys(m.Peers))); {
	case len(voters) > 0:
		m.stored.ClusterID = clusterID
		return m.addLearner(ctx, voters)
	case hasDataElsewhere:
		return errors.New("the members that have data are starting, or have no quorum")
	case unreachable != "":
		return fmt.Errorf("no member with data has responded, and a new cluster needs all of its peers; unreachable: %s", unreachable)
	case first != m.Member:
		return fmt.Errorf("member %q is about to create the cluster", first)
	}
	return nil
}

// checkSurvey returns an error if a peer's response shows that this member is misconfigured.
func (m *member) checkSurvey(survey peerSurvey) error {
	if err := errors.Join(survey.rejections...); err != nil {
		if m.stored.Authority != m.identity.authority {
			return err
		}
		m.log.Warn("standalone etcd cannot authenticate a peer", "error", err) // this member's credentials have worked before
	}
	var firstWithCluster string
	for _, name := range slices.Sorted(maps.Keys(survey.statuses)) {
		status := survey.statuses[name]
		if firstWithCluster == "" && status.ClusterID != "" {
			firstWithCluster = name
		}
		switch {
		case status.Member != name:
			return fmt.Errorf("the peers list %q at %s, but that is member %q", name, m.Peers[name], status.Member)
		case !m.hasData && !status.HasData && !maps.Equal(status.Peers, m.Peers):
			return fmt.Errorf("member %q has the peers %s, and this one has %s; start all with the same list", name, formatPeers(status.Peers), formatPeers(m.Peers))
		case m.hasData && status.HasData && (!m.stored.hasPeers() || status.ClusterID != "" && status.ClusterID != m.stored.ClusterID):
			return fmt.Errorf("data directory %q and member %q have the data of different clusters, which cannot be merged; start one of them on an empty directory", m.dataDirectory, name)
		case status.ClusterID != "" && status.ClusterID != survey.statuses[firstWithCluster].ClusterID:
			return fmt.Errorf("members %q and %q have the data of different clusters, which cannot be merged; start one of them on an empty directory", firstWithCluster, name)
		}
	}
	return nil
}

func formatPeers(peers map[string]string) string {
	var entries []string
	for _, name := range slices.Sorted(maps.Keys(peers)) {
		entries = append(entries, name+"="+peers[name])
	}
	return strings.Join(entries, ",")
}

func (m *member) newPeerClient(endpoints []string) (*clientv3.Client, error) {
	return clientv3.New(clientv3.Config{Endpoints: endpoints, TLS: m.identity.tls.Clone(), Logger: zap.NewNop()})
}

// addLearner adds this member to the cluster of voters, unless an interrupted start has, and sets m.joined.
func (m *member) addLearner(ctx context.Context, voters []string) error {
	client, err := m.newPeerClient(voters)
	if err != nil {
		return err
	}
	defer client.Close()
	list, err := client.MemberList(ctx)
	if err != nil {
		return fmt.Errorf("listing the members: %w", err)
	}
	ownURL, isAdded := m.Peers[m.Member], false
	for _, other := range list.Members {
		switch otherURL := other.PeerURLs[0]; {
		case other.Name == "": // it has been added, and has never started
			isAdded = isAdded || otherURL == ownURL
		case other.Name == m.Member || otherURL == ownURL: // it would have forgotten its votes and the writes that it acknowledged
			return permanentError{fmt.Errorf("the cluster already has member %q at %s, whose data is not in %q; if that data is lost, remove the member "+
				"with \"shardjob member remove %[1]s\" on another machine, and start again", other.Name, otherURL, m.dataDirectory)}
		case m.Peers[other.Name] != otherURL:
			return permanentError{fmt.Errorf("the cluster has member %q at %s, which the peers %s do not list; correct the list, or remove that member first",
				other.Name, otherURL, formatPeers(m.Peers))}
		}
	}
	if m.joined = list.Members; isAdded {
		return nil
	}
	if index := slices.IndexFunc(list.Members, (*pb.Member).GetIsLearner); index >= 0 {
		learner := list.Members[index]
		return fmt.Errorf("members join one at a time, and the one at %s has not finished; if it has stopped, restart it or run \"shardjob member remove %s\"",
			learner.PeerURLs[0], cmp.Or(learner.Name, strconv.FormatUint(learner.ID, 16)))
	}
	added, err := client.MemberAddAsLearner(ctx, []string{ownURL})
	if err != nil {
		return fmt.Errorf("adding the member: %w", err)
	}
	m.joined = added.Members
	return nil
}

// configureEtcd replaces the settings of a server that runs alone.
func (m *member) configureEtcd(c *embed.Config) {
	defaults := embed.NewConfig()
	c.Name, c.TickMs, c.ElectionMs, c.PeerTLSInfo = m.Member, defaults.TickMs, defaults.ElectionMs, m.identity.files
	c.AdvertisePeerUrls, c.AdvertiseClientUrls = []url.URL{*m.getURL()}, []url.URL{*m.getURL()}
	initial := map[string]string{m.Member: m.Peers[m.Member]}
	for _, other := range m.joined {
		if c.ClusterState = embed.ClusterStateFlagExisting; other.PeerURLs[0] != initial[m.Member] {
			initial[cmp.Or(other.Name, fmt.Sprint(other.ID))] = other.PeerURLs[0]
		}
	}
	c.InitialCluster, c.InitialClusterToken = formatPeers(initial), m.stored.ClusterID
}

// becomeVoter completes the start of a ready etcd: one that ran alone gets its address, and a learner its vote.
func (m *member) becomeVoter(ctx context.Context, etcd *etcdserver.EtcdServer) error {
	err := m.retryJoinStep(ctx, func(ctx context.Context) (err error) {
		switch self := etcd.Cluster().Member(etcd.MemberID()); {
		case self == nil:
			return permanentError{errRemoved}
		case self.IsLearner:
			_, err = etcd.PromoteMember(ctx, uint64(self.ID))
		case self.PeerURLs[0] != m.stored.URL:
			_, err = etcd.UpdateMember(ctx, etcdmembership.Member{ID: self.ID, PeerURLs: []string{m.stored.URL}})
		}
		return err
	})
	m.listener.updateStatus(func(s *peerStatus) { s.IsVoter = err == nil })
	return err
}

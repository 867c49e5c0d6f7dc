package testbed

import (
	"bytes"
	"context"
	"fmt"
	"path/filepath"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// Member is one etcd process of a Cluster. It keeps its ports and its data directory across restarts.
type Member struct {
	Name     string
	Endpoint string // "host:port" for clients
	Dir      string // the data directory

	cluster   *Cluster
	peerAddr  string // where it listens for peers
	peerURL   string // where peers dial it
	peerProxy *Proxy
	processes []*Process // one for each start

	killed, frozen, isolated bool
}

func newMember(c *Cluster, name, parent string) *Member {
	c.t.Helper()
	m := &Member{Name: name, Endpoint: ReserveAddr(c.t), Dir: filepath.Join(parent, name), cluster: c, peerAddr: ReserveAddr(c.t)}
	m.peerURL = "http://" + m.peerAddr
	if c.options.PeerProxies {
		m.peerProxy = newProxy(c.t, m.peerAddr, c.findSenderProxy)
		m.peerURL = "http://" + m.peerProxy.Addr()
		c.peerProxies.Store(m.peerURL, m.peerProxy)
	}
	return m
}

// findSenderProxy returns the proxy of the member that sent a raft request, which a header identifies. A member's
// own proxy sees only inbound connections, and Isolate must also block the outbound ones.
func (c *Cluster) findSenderProxy(request []byte) *Proxy {
	_, header, _ := bytes.Cut(request, []byte("\r\nX-Peerurls: "))
	peerURL, _, _ := bytes.Cut(header, []byte("\r\n"))
	found, _ := c.peerProxies.Load(string(peerURL))
	proxy, _ := found.(*Proxy)
	return proxy
}

// Process returns the member's newest process.
func (m *Member) Process() *Process { return m.processes[len(m.processes)-1] }

// Kill sends SIGKILL to the member.
func (m *Member) Kill() {
	m.cluster.t.Helper()
	if len(m.processes) > 0 {
		m.Process().Kill()
	}
	m.killed, m.frozen = true, false
}

// Restart kills the member if it runs and starts it again. It does not wait,
// since there may be no quorum yet; Cluster.WaitReady does.
func (m *Member) Restart() {
	c := m.cluster
	c.t.Helper()
	m.Kill()
	m.processes = append(m.processes, spawn(c.t, newEtcdCommand(c.options.Binary, m.flags()...)))
	m.killed = false
}

// Freeze sends SIGSTOP to the member. Its connections stay open but do not respond.
func (m *Member) Freeze() {
	m.Process().Freeze()
	m.frozen = true
}

// Thaw undoes Freeze.
func (m *Member) Thaw() {
	m.Process().Thaw()
	m.frozen = false
}

// Isolate blackholes all raft traffic between the member and its peers. Clients still reach it. Forwarded lease
// renewals have no sender header, so they pass until the member detects the loss of its leader, after one or two
// election timeouts.
func (m *Member) Isolate() {
	m.cluster.t.Helper()
	if m.peerProxy == nil {
		m.cluster.t.Fatal("Isolate needs Options.PeerProxies")
	}
	m.peerProxy.Blackhole()
	m.isolated = true
}

// DelayPeers delays the raft traffic that reaches the member. It needs Options.PeerProxies.
func (m *Member) DelayPeers(d time.Duration) { m.peerProxy.Delay(d) }

// Rejoin undoes Isolate.
func (m *Member) Rejoin() {
	if m.isolated {
		m.peerProxy.Restore()
		m.isolated = false
	}
}

// identityFlags returns the flags that both etcd and "snapshot restore" take.
func (m *Member) identityFlags() []string {
	return []string{
		"--name=" + m.Name,
		"--data-dir=" + m.Dir,
		"--initial-advertise-peer-urls=" + m.peerURL,
		"--initial-cluster=" + m.cluster.initialCluster(),
		"--initial-cluster-token=testbed",
	}
}

func (m *Member) flags() []string {
	options, flags := m.cluster.options, m.identityFlags()
	clientURL := "http://" + m.Endpoint
	if certs := m.cluster.Certs; certs != nil {
		clientURL = "https://" + m.Endpoint
		flags = append(flags, "--client-cert-auth", "--trusted-ca-file="+certs.CAFile,
			"--cert-file="+certs.Server.CertFile, "--key-file="+certs.Server.KeyFile)
	}
	flags = append(flags,
		"--listen-client-urls="+clientURL,
		"--advertise-client-urls="+clientURL,
		"--listen-peer-urls=http://"+m.peerAddr,
		"--logger=zap", "--log-level=warn",
		"--bcrypt-cost=4", // the minimum cost
		fmt.Sprintf("--quota-backend-bytes=%d", options.QuotaBytes),
		fmt.Sprintf("--unsafe-no-fsync=%t", !options.Fsync),
	)
	if len(m.cluster.Members) == 1 {
		// A single member needs no election. With these values the minimum lease TTL is 1 s.
		flags = append(flags, "--heartbeat-interval=20", "--election-timeout=100")
	}
	return append(flags, options.Flags...)
}

// withClient calls f with a root client of only this member.
func (m *Member) withClient(timeout time.Duration, f func(context.Context, *clientv3.Client) error) error {
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	cfg := m.cluster.ClientConfig(m.Endpoint)
	cfg.Context = ctx
	client, err := clientv3.New(cfg)
	if err != nil {
		return err
	}
	defer client.Close()
	return f(ctx, client)
}

func (m *Member) getStatus() (status *clientv3.StatusResponse, err error) {
	err = m.withClient(attemptTimeout, func(ctx context.Context, client *clientv3.Client) error {
		status, err = client.Status(ctx, m.Endpoint)
		return err
	})
	return status, err
}

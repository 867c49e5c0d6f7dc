package testbed

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
)

// Options configures a Cluster. All other settings are etcd's defaults, so there is no auto-compaction.
type Options struct {
	Members     int      // default 1
	Binary      string   // default BuildModuleEtcd(t)
	QuotaBytes  int64    // default 2 GiB
	TLS         bool     // clients must use TLS and present a certificate; see Cluster.Certs
	PeerProxies bool     // peers connect through proxies, which Member.Isolate requires
	Fsync       bool     // enables fsync, for benchmarks
	Flags       []string // additional flags for every member
}

// Cluster is a private etcd cluster, with a process for each member. It is not safe for concurrent use.
type Cluster struct {
	Members []*Member
	Certs   *Certs // nil without Options.TLS

	t        testing.TB
	options  Options
	password string // of the user root, once auth is enabled

	peerProxies sync.Map // from peer URL to *Proxy
}

// StartCluster starts a cluster and waits until every member serves reads.
func StartCluster(t testing.TB, options Options) *Cluster {
	t.Helper()
	if options.Binary == "" {
		options.Binary = BuildModuleEtcd(t)
	}
	c := &Cluster{t: t, options: options}
	if options.TLS {
		c.Certs = NewCerts(t)
	}
	dir := t.TempDir()
	for i := range cmp.Or(options.Members, 1) {
		c.Members = append(c.Members, newMember(c, fmt.Sprintf("m%d", i), dir))
	}
	// Cleanups run in reverse order, so registering this one now makes even a restarted member outlive what the test
	// starts later.
	t.Cleanup(func() {
		for _, m := range c.Members {
			for _, p := range m.processes {
				p.cleanUp()
			}
		}
	})
	c.Restart()
	return c
}

// Endpoints returns every member's "host:port".
func (c *Cluster) Endpoints() []string {
	var endpoints []string
	for _, m := range c.Members {
		endpoints = append(endpoints, m.Endpoint)
	}
	return endpoints
}

// ClientConfig returns the config of a root client of endpoints, by default of all members.
func (c *Cluster) ClientConfig(endpoints ...string) clientv3.Config {
	if len(endpoints) == 0 {
		endpoints = c.Endpoints()
	}
	cfg := NewClientConfig(endpoints...)
	if c.Certs != nil {
		cfg.TLS = c.Certs.Root.TLS.Clone()
	}
	if c.password != "" {
		cfg.Username, cfg.Password = "root", c.password
	}
	return cfg
}

// NewClient returns a root client of all members.
func (c *Cluster) NewClient(t testing.TB, options ...grpc.DialOption) *clientv3.Client {
	t.Helper()
	return Dial(t, c.ClientConfig(), options...)
}

// RunEtcdctl runs the installed etcdctl against the cluster, as root.
func (c *Cluster) RunEtcdctl(args ...string) string {
	c.t.Helper()
	var flags []string
	if c.Certs != nil {
		flags = append(flags, "--cacert="+c.Certs.CAFile, "--cert="+c.Certs.Root.CertFile, "--key="+c.Certs.Root.KeyFile)
	}
	if c.password != "" {
		flags = append(flags, "--user=root:"+c.password)
	}
	return RunEtcdctl(c.t, c.Endpoints(), append(flags, args...)...)
}

// EnableAuth adds the user root with password and enables authentication.
func (c *Cluster) EnableAuth(password string) {
	c.t.Helper()
	requireNoError(c.t, "enable auth", c.WaitForLeader().withClient(WaitTimeout, func(ctx context.Context, client *clientv3.Client) error {
		_, userErr := client.UserAdd(ctx, "root", password)
		_, roleErr := client.RoleAdd(ctx, "root")
		_, grantErr := client.UserGrantRole(ctx, "root", "root")
		_, err := client.AuthEnable(ctx)
		return errors.Join(userErr, roleErr, grantErr, err)
	}))
	c.password = password
}

// Kill kills every member.
func (c *Cluster) Kill() {
	c.t.Helper()
	for _, m := range c.Members {
		m.Kill()
	}
}

// Restart kills every member, starts them all again and waits for them.
func (c *Cluster) Restart() {
	c.t.Helper()
	c.Kill()
	for _, m := range c.Members {
		m.Restart()
	}
	c.WaitReady()
}

// listHealthyMembers returns the members that are not killed, frozen or isolated.
func (c *Cluster) listHealthyMembers() []*Member {
	return slices.DeleteFunc(slices.Clone(c.Members), func(m *Member) bool {
		return m.killed || m.frozen || m.isolated
	})
}

// WaitReady waits until every healthy member serves a linearizable read, which requires a quorum.
func (c *Cluster) WaitReady() {
	c.t.Helper()
	for _, m := range c.listHealthyMembers() {
		m.Process().waitUntilReady(func() error {
			return m.withClient(attemptTimeout, func(ctx context.Context, client *clientv3.Client) error {
				_, err := client.Get(ctx, "health")
				return err
			})
		})
	}
}

// attemptTimeout is the timeout of one attempt of a request that is retried.
const attemptTimeout = 3 * time.Second

// WaitForLeader waits until a healthy member is the leader, and returns it.
func (c *Cluster) WaitForLeader() *Member {
	c.t.Helper()
	var leader *Member
	WaitUntilNoError(c.t, "an etcd leader", func() error {
		var errs []error
		for _, leader = range c.listHealthyMembers() {
			status, err := leader.getStatus()
			if err == nil && status.Leader == status.Header.MemberId {
				return nil
			}
			errs = append(errs, err)
		}
		return errors.Join(errors.New("no member is the leader"), errors.Join(errs...))
	})
	return leader
}

// MoveLeader transfers the leadership to the next healthy member, and returns that member.
func (c *Cluster) MoveLeader() *Member {
	c.t.Helper()
	healthy := c.listHealthyMembers()
	if len(healthy) < 2 {
		c.t.Fatal("MoveLeader needs two healthy members")
	}
	next := healthy[(slices.Index(healthy, c.WaitForLeader())+1)%len(healthy)]
	WaitUntilNoError(c.t, next.Name+" to lead", func() error {
		status, err := next.getStatus()
		if err != nil || status.Leader == status.Header.MemberId {
			return err
		}
		return cmp.Or(c.WaitForLeader().withClient(attemptTimeout, func(ctx context.Context, client *clientv3.Client) error {
			_, err := client.MoveLeader(ctx, status.Header.MemberId)
			return err
		}), errors.New("the leadership transfer is incomplete"))
	})
	return next
}

// SaveSnapshot saves a snapshot that contains every acknowledged write, and returns its path.
func (c *Cluster) SaveSnapshot() string {
	c.t.Helper()
	file, err := os.Create(filepath.Join(c.t.TempDir(), "snapshot.db"))
	requireNoError(c.t, "save a snapshot", err)
	err = c.WaitForLeader().withClient(WaitTimeout, func(ctx context.Context, client *clientv3.Client) error {
		// A snapshot contains what its member has applied, and a linearizable read waits for that.
		if _, err := client.Get(ctx, "health"); err != nil {
			return err
		}
		snapshot, err := client.Snapshot(ctx)
		if err != nil {
			return err
		}
		defer snapshot.Close()
		_, err = io.Copy(file, snapshot)
		return err
	})
	requireNoError(c.t, "save a snapshot", errors.Join(err, file.Close()))
	return file.Name()
}

// Restore kills the cluster and restarts it from snapshot, on the same ports. The revision decreases unless flags,
// which are passed to "etcdutl snapshot restore", bump it.
func (c *Cluster) Restore(snapshot string, flags ...string) {
	c.t.Helper()
	tool := c.options.Binary
	if filepath.Base(tool) != moduleEtcdName {
		var err error
		if tool, err = exec.LookPath("etcdutl"); err != nil {
			tool = RequireProgram(c.t, "etcdctl") // before etcd 3.5, etcdctl restored snapshots
		}
	}
	c.Kill()
	for _, m := range c.Members {
		requireNoError(c.t, "remove the old data", os.RemoveAll(m.Dir))
		RunProcess(c.t, newEtcdCommand(tool, slices.Concat([]string{"snapshot", "restore"}, m.identityFlags(), flags, []string{snapshot})...))
	}
	c.Restart()
}

func (c *Cluster) initialCluster() string {
	var peers []string
	for _, m := range c.Members {
		peers = append(peers, m.Name+"="+m.peerURL)
	}
	return strings.Join(peers, ",")
}

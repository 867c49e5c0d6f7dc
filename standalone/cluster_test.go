package standalone_test

import (
	"context"
	"crypto/tls"
	"errors"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"

	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/standalone"
)

var testSecret = standalone.Credentials{Secret: strings.Repeat("correct ", 5)}

// testCluster has the members a, b and c. Each keeps its data directory across starts.
type testCluster struct {
	t           *testing.T
	peers       map[string]string
	directory   string
	credentials standalone.Credentials
}

func newTestCluster(t *testing.T, credentials standalone.Credentials) *testCluster {
	t.Parallel()
	peers := map[string]string{"a": testbed.ReserveAddr(t), "b": testbed.ReserveAddr(t), "c": testbed.ReserveAddr(t)}
	return &testCluster{t, peers, t.TempDir(), credentials}
}

func (c *testCluster) getConfig(name string) standalone.Config {
	return standalone.Config{
		Dir: filepath.Join(c.directory, name), UnsafeNoFsync: true, Logger: testbed.NewLog(c.t).Logger,
		Cluster: &standalone.Cluster{Member: name, Peers: maps.Clone(c.peers), Credentials: c.credentials},
	}
}

// start starts the named members concurrently.
func (c *testCluster) start(names ...string) []*standalone.Server {
	servers := make([]*standalone.Server, len(names))
	var starts errgroup.Group
	for i, name := range names {
		config := c.getConfig(name)
		starts.Go(func() (err error) {
			if servers[i], err = standalone.Start(c.t.Context(), config); err == nil {
				c.t.Cleanup(servers[i].Close)
			}
			return err
		})
	}
	requireNoError(c.t, starts.Wait())
	return servers
}

func requireStartError(t *testing.T, config standalone.Config, expected string) {
	t.Helper()
	server, err := standalone.Start(t.Context(), config)
	if err == nil {
		server.Close()
	}
	if err == nil || !strings.Contains(err.Error(), expected) {
		t.Fatalf("Start returned %v, expected an error with %q", err, expected)
	}
}

// waitUntilWritten retries through elections.
func waitUntilWritten(t *testing.T, client *clientv3.Client, key string) {
	t.Helper()
	testbed.WaitUntilNoError(t, "a write to commit", func() error {
		_, err := client.Put(t.Context(), key, key)
		return err
	})
}

// removeMember retries, since etcd refuses a removal until the other members have been connected for 5 s.
func removeMember(t *testing.T, client *clientv3.Client, id uint64) {
	t.Helper()
	testbed.WaitUntil(t, "the member to be removed", func() bool {
		_, err := client.MemberRemove(t.Context(), id)
		return err == nil || errors.Is(err, rpctypes.ErrMemberNotFound)
	})
}

func waitForKeyCount(t *testing.T, server *standalone.Server, expectedCount int64) {
	t.Helper()
	var response *clientv3.GetResponse
	testbed.WaitUntilNoError(t, "a read to succeed", func() (err error) {
		response, err = server.Client().Get(t.Context(), "/", clientv3.WithPrefix())
		return err
	})
	if response.Count != expectedCount {
		t.Fatalf("the member has the keys %v, expected %d", response.Kvs, expectedCount)
	}
}

func TestServerThatRanAloneGrowsIntoAClusterWhoseMembersCanBeReplaced(t *testing.T) {
	c := newTestCluster(t, testSecret)
	for _, name := range []string{"c", "other"} {
		alone, _ := startServer(t, standalone.Config{Dir: c.getConfig(name).Dir})
		putKey(t, alone, "/"+name, "kept")
		alone.Close()
	}

	// Without the member that has the data, the others must not form a cluster.
	log := testbed.NewLog(t)
	ctx, cancel := context.WithCancel(t.Context())
	var waiting errgroup.Group
	for _, name := range []string{"a", "b"} {
		config := c.getConfig(name)
		config.Logger = log.Logger
		waiting.Go(func() error { _, err := standalone.Start(ctx, config); return err })
	}
	testbed.WaitUntil(t, "a to wait for c alone", func() bool {
		return strings.Contains(log.String(), `member=a reason="no member with data has responded, and a new cluster needs all of its peers; unreachable: c (`)
	})
	if cancel(); waiting.Wait() == nil {
		t.Fatal("two empty members have formed a cluster")
	}

	first := c.start("c")[0]
	for expected, change := range map[string]func(*standalone.Config){
		"has another secret": func(config *standalone.Config) { config.Cluster.Secret = strings.Repeat("wrong ", 7) },
		`but that is member "c"`: func(config *standalone.Config) {
			config.Cluster.Peers["b"], config.Cluster.Peers["c"] = c.peers["c"], c.peers["b"]
		},
		"different clusters": func(config *standalone.Config) { config.Dir = c.getConfig("other").Dir },
	} {
		config := c.getConfig("a")
		change(&config)
		requireStartError(t, config, expected)
	}
	members, err := first.Client().MemberList(t.Context())
	if requireNoError(t, err); len(members.Members) != 1 {
		t.Fatalf("the refused starts have left the members %v", members.Members)
	}
	other, _ := startServer(t, standalone.Config{Dir: c.getConfig("other").Dir})
	requireValue(t, other, "/other", "kept")

	joined := c.start("a", "b")
	first.Close()
	waitUntilWritten(t, joined[0].Client(), "/without-c")
	waitForKeyCount(t, joined[1], 2)

	renamed := c.getConfig("b")
	renamed.Dir = c.getConfig("c").Dir
	requireStartError(t, renamed, `belongs to member "c" at`)
	requireStartError(t, standalone.Config{Dir: renamed.Dir}, `belongs to member "c" of a cluster`)
	requireNoError(t, os.RemoveAll(renamed.Dir))
	requireStartError(t, c.getConfig("c"), "member remove c")
	removeMember(t, joined[0].Client(), members.Members[0].ID)
	replacement := c.start("c")[0]
	joined[0].Close()
	waitUntilWritten(t, replacement.Client(), "/without-a")
	waitForKeyCount(t, c.start("a")[0], 3)
}

func TestNewClusterWithCertificatesAdmitsOnlyItsOwnClients(t *testing.T) {
	certs := testbed.NewCerts(t)
	identity := certs.Issue("member")
	c := newTestCluster(t, standalone.Credentials{CertFile: identity.CertFile, KeyFile: identity.KeyFile, CAFile: certs.CAFile})
	servers := c.start("a", "b", "c")

	trusted, err := c.credentials.NewClientTLS()
	requireNoError(t, err)
	client, err := clientv3.New(clientv3.Config{Endpoints: []string{c.peers["b"]}, TLS: trusted, Logger: zap.NewNop()})
	requireNoError(t, err)
	defer client.Close()
	events := client.Watch(t.Context(), "/remote", clientv3.WithRev(1))
	waitUntilWritten(t, client, "/remote")
	if response := <-events; len(response.Events) == 0 {
		t.Errorf("the remote watch received %+v", response)
	}
	waitForKeyCount(t, servers[2], 1)

	foreign, err := testSecret.NewClientTLS()
	requireNoError(t, err)
	for _, certificates := range [][]tls.Certificate{nil, foreign.Certificates} {
		config := trusted.Clone()
		config.Certificates = certificates
		web := &http.Client{Transport: &http.Transport{TLSClientConfig: config}}
		if response, err := web.Get("https://" + c.peers["b"] + "/members"); err == nil {
			response.Body.Close()
			t.Errorf("a client with %d foreign certificates got the status %s", len(certificates), response.Status)
		}
	}

	status, err := servers[2].Client().Status(t.Context(), servers[2].Endpoint())
	requireNoError(t, err)
	removeMember(t, client, status.Header.MemberId)
	if err := <-servers[2].Failed(); !strings.Contains(err.Error(), "removed") {
		t.Errorf("the removed member failed with %v", err)
	}
}

func TestInvalidClusterSettingsAreRefused(t *testing.T) {
	t.Parallel()
	const others = ", b=127.0.0.1:2, c=127.0.0.1:3,"
	for peers, expected := range map[string]string{
		"a=http://127.0.0.1:1" + others:   "not encrypted",
		"a=0.0.0.0" + others:              "at which the other members reach it",
		"a=127.0.0.1:0" + others:          "port from 1",
		"a=HTTPS://127.0.0.1:2/" + others: "the same address",
		"x=127.0.0.1:1" + others:          "is not among the peers",
		"a=127.0.0.1:1,b=127.0.0.1:2":     "list three",
		"a=127.0.0.1:1" + others:          "needs at least 32",
	} {
		parsed, err := standalone.ParsePeers(peers)
		requireNoError(t, err)
		cluster := &standalone.Cluster{Member: "a", Peers: parsed, Secret: "short"}
		requireStartError(t, standalone.Config{Dir: t.TempDir(), Cluster: cluster}, expected)
	}
	for _, peers := range []string{"127.0.0.1:1", "a=127.0.0.1:1,a=127.0.0.1:2"} {
		if _, err := standalone.ParsePeers(peers); err == nil {
			t.Errorf("ParsePeers accepted %q", peers)
		}
	}
}

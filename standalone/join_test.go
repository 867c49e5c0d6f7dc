package standalone_test

import (
	"io"
	"net"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/standalone"
)

// createStandaloneData gives the named member the data of a server that ran alone, with the key "/kept".
func (c *testCluster) createStandaloneData(name string) {
	server, _ := startServer(c.t, standalone.Config{Dir: c.getConfig(name).Dir, UnsafeNoFsync: true})
	putKey(c.t, server, "/kept", "value")
	server.Close()
}

// startLossyProxy forwards address to target, but closes the connection with the given number, counted from 1.
func startLossyProxy(t *testing.T, address, target string, droppedNumber int) {
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", address)
	requireNoError(t, err)
	t.Cleanup(func() { listener.Close() })
	forward := func(to, from net.Conn) {
		defer to.Close()
		_, _ = io.Copy(to, from) // it ends when either side closes
	}
	go func() {
		for number := 1; ; number++ {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			if number == droppedNumber {
				client.Close()
			} else if server, err := new(net.Dialer).DialContext(t.Context(), "tcp", target); err != nil {
				client.Close()
			} else {
				go forward(client, server)
				go forward(server, client)
			}
		}
	}()
}

func TestFirstMemberCanCorrectItsNameAndAddressUntilAnotherJoins(t *testing.T) {
	c := newTestCluster(t, testSecret)
	c.createStandaloneData("a")
	mistyped := c.getConfig("a")
	delete(mistyped.Cluster.Peers, "a")
	mistyped.Cluster.Member, mistyped.Cluster.Peers["typo"] = "typo", testbed.ReserveAddr(t)
	for _, config := range []standalone.Config{mistyped, {Dir: mistyped.Dir, UnsafeNoFsync: true}, c.getConfig("a")} {
		server, _ := startServer(t, config)
		requireValue(t, server, "/kept", "value")
		server.Close()
	}
	outdated := c.getConfig("a")
	outdated.Dir = filepath.Join(c.directory, "backup")
	requireNoError(t, os.CopyFS(outdated.Dir, os.DirFS(mistyped.Dir)))

	first := c.start("a")[0]
	waitForKeyCount(t, c.start("b")[0], 1)
	first.Close()
	requireStartError(t, mistyped, `belongs to member "a" at`)
	requireStartError(t, outdated, "different clusters") // it would be its own quorum
}

func TestNewMemberRefusesPeersOfDifferentClusters(t *testing.T) {
	c := newTestCluster(t, testSecret)
	for name, other := range map[string]string{"a": "b", "b": "a"} {
		c.createStandaloneData(name)
		config := c.getConfig(name)
		config.Cluster.Peers[other] = testbed.ReserveAddr(t) // as if a firewall separated them
		startServer(t, config)
	}
	requireStartError(t, c.getConfig("c"), `members "a" and "b" have the data of different clusters`)
}

// A server that has run for a while no longer has its whole log, so it sends a snapshot.
func TestMembersJoinAnIdleClusterFromASnapshot(t *testing.T) {
	c := newTestCluster(t, testSecret)
	alone, _ := startServer(t, standalone.Config{Dir: c.getConfig("a").Dir, UnsafeNoFsync: true})
	var writes errgroup.Group
	writes.SetLimit(64)
	for range 5300 { // etcd retains 5,000 entries, and compacts the log every 100
		writes.Go(func() error { _, err := alone.Client().Put(t.Context(), "/kept", ""); return err })
	}
	requireNoError(t, writes.Wait())
	alone.Close()
	for _, server := range c.start("a", "b", "c") {
		waitUntilWritten(t, server.Client(), "/kept")
		waitForKeyCount(t, server, 1)
	}
}

func TestJoinSurvivesALostConnection(t *testing.T) {
	c := newTestCluster(t, testSecret)
	c.createStandaloneData("a")
	config := c.getConfig("a")
	config.Cluster.Listen = testbed.ReserveAddr(t)
	startServer(t, config)
	// The first connection reads the status, the second adds the member, and the third is etcd's read of the members.
	startLossyProxy(t, c.peers["a"], config.Cluster.Listen, 3)
	waitForKeyCount(t, c.start("b")[0], 1)
}

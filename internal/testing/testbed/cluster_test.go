package testbed

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
)

// putValue returns the revision of the write. It retries, since a write can fail while the client reconnects or etcd
// elects a leader.
func putValue(t *testing.T, client *clientv3.Client, value string) (revision int64) {
	t.Helper()
	WaitUntilNoError(t, "a write", func() error {
		ctx, cancel := context.WithTimeout(t.Context(), attemptTimeout)
		defer cancel()
		reply, err := client.Put(ctx, t.Name(), value)
		if err == nil {
			revision = reply.Header.Revision
		}
		return err
	})
	return revision
}

func requireValue(t *testing.T, client *clientv3.Client, want string, options ...clientv3.OpOption) (revision int64) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), WaitTimeout)
	defer cancel()
	reply, err := client.Get(ctx, t.Name(), options...)
	requireNoError(t, "get", err)
	if len(reply.Kvs) != 1 || string(reply.Kvs[0].Value) != want {
		t.Fatalf("got %v, want %q", reply.Kvs, want)
	}
	return reply.Header.Revision
}

func forEachEtcd(t *testing.T, test func(t *testing.T, binary string)) {
	t.Parallel()
	for name, binary := range map[string]func(testing.TB) string{"module": BuildModuleEtcd, "system": RequireSystemEtcd} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, binary(t))
		})
	}
}

func TestClientsShareOneEtcd(t *testing.T) {
	t.Parallel()
	putValue(t, NewClient(t), "v")
	requireValue(t, GetSharedEtcd(t).NewClient(t), "v")
}

func TestAClusterMovesItsLeaderRestartsAndRestores(t *testing.T) {
	forEachEtcd(t, func(t *testing.T, binary string) {
		cluster := StartCluster(t, Options{Members: 3, Binary: binary})
		client := cluster.NewClient(t)
		old := cluster.WaitForLeader()
		if next := cluster.MoveLeader(); next == old || cluster.WaitForLeader() != next {
			t.Fatalf("the leader went from %s to %s, want %s", old.Name, cluster.WaitForLeader().Name, next.Name)
		}

		saved := putValue(t, client, "saved")
		snapshot := cluster.SaveSnapshot()
		putValue(t, client, "later")
		cluster.Restart()
		requireValue(t, client, "later")

		cluster.Restore(snapshot)
		if revision := requireValue(t, client, "saved"); revision != saved {
			t.Errorf("the revision is %d after the restore, want %d", revision, saved)
		}
	})
}

func TestAnIsolatedMemberLagsAndCatchesUp(t *testing.T) {
	forEachEtcd(t, func(t *testing.T, binary string) {
		cluster := StartCluster(t, Options{Members: 3, Binary: binary, PeerProxies: true})
		isolated := cluster.WaitForLeader()
		isolatedClient := NewClient(t, isolated.Endpoint)
		putValue(t, isolatedClient, "before")

		isolated.Isolate()
		putValue(t, NewClient(t, cluster.WaitForLeader().Endpoint), "during")
		WaitUntil(t, "the member to report no leader", func() bool {
			status, err := isolated.getStatus()
			return err == nil && status.Leader == 0
		})
		requireValue(t, isolatedClient, "before", clientv3.WithSerializable())

		isolated.Rejoin()
		cluster.WaitReady()
		requireValue(t, isolatedClient, "during", clientv3.WithSerializable())
	})
}

func TestAFrozenMemberDoesNotRespondUntilThawed(t *testing.T) {
	t.Parallel()
	cluster := StartCluster(t, Options{})
	client := cluster.NewClient(t)
	putValue(t, client, "v")
	cluster.Members[0].Freeze()
	WaitUntil(t, "a read to time out", func() bool {
		ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
		defer cancel()
		_, err := client.Get(ctx, "k")
		return errors.Is(err, context.DeadlineExceeded)
	})
	cluster.Members[0].Thaw()
	requireValue(t, client, "v")
}

func TestARestoreCanBumpTheRevision(t *testing.T) {
	t.Parallel()
	cluster := StartCluster(t, Options{})
	client := cluster.NewClient(t)
	saved := putValue(t, client, "v")
	cluster.Restore(cluster.SaveSnapshot(), "--bump-revision=1000", "--mark-compacted")
	if revision := requireValue(t, client, "v"); revision != saved+1000 {
		t.Errorf("the revision is %d, want %d", revision, saved+1000)
	}
}

func TestCertificatesNameEtcdUsers(t *testing.T) {
	forEachEtcd(t, func(t *testing.T, binary string) {
		cluster := StartCluster(t, Options{Binary: binary, TLS: true})
		cluster.EnableAuth("secret")
		cluster.Restart()
		putValue(t, cluster.NewClient(t), "v")

		cfg := NewClientConfig(cluster.Endpoints()...)
		cfg.TLS = cluster.Certs.Root.TLS
		requireValue(t, Dial(t, cfg), "v")
		cfg.TLS = cluster.Certs.Issue("guest").TLS
		if _, err := Dial(t, cfg).Get(t.Context(), t.Name()); !errors.Is(err, rpctypes.ErrPermissionDenied) {
			t.Errorf("a user with no role got %v, want a denial", err)
		}
		if got := cluster.RunEtcdctl("get", t.Name(), "--print-value-only"); strings.TrimSpace(got) != "v" {
			t.Errorf("etcdctl printed %q", got)
		}
	})
}

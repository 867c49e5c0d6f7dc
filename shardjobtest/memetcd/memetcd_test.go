package memetcd_test

import (
	"errors"
	"os/exec"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/status"

	"github.com/shardjob/shardjob/shardjobtest/memetcd"
)

func requireNoError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// The log of go test -v has the real time, for which the target is 10 s.
func TestWeekOfHourlyFires(t *testing.T) { synctest.Test(t, checkWeekOfHourlyFires) }

func TestImportsNoEtcdServer(t *testing.T) {
	t.Parallel()
	output, err := exec.CommandContext(t.Context(), "go", "list", "-deps", ".").Output()
	requireNoError(t, err)
	if !strings.Contains(string(output), "go.etcd.io/etcd/client/v3\n") {
		t.Fatalf("go list -deps does not list the etcd client:\n%s", output)
	}
	for path := range strings.FieldsSeq(string(output)) {
		if strings.HasPrefix(path, "go.etcd.io/") && !strings.HasPrefix(path, "go.etcd.io/etcd/client/") && !strings.HasPrefix(path, "go.etcd.io/etcd/api/") {
			t.Errorf("memetcd imports %s", path)
		}
	}
}

func TestUnimplementedCallFailsWithoutDialing(t *testing.T) {
	client := memetcd.NewClient(t)
	if _, err := client.MemberList(t.Context()); status.Code(err) != codes.Unimplemented {
		t.Errorf("MemberList error = %v, want the code Unimplemented", err)
	}
	if _, err := client.Snapshot(t.Context()); status.Code(err) != codes.Unimplemented {
		t.Errorf("Snapshot error = %v, want the code Unimplemented", err)
	}
	if state := client.ActiveConnection().GetState(); state != connectivity.Idle {
		t.Errorf("gRPC connection state = %v, want %v", state, connectivity.Idle)
	}
}

func TestLeaseExpiresOneTTLAfterItsClientCloses(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := memetcd.NewServer(t)
		owner, observer := server.NewClient(), server.NewClient()
		lease, err := owner.Grant(t.Context(), 1)
		requireNoError(t, err)
		if lease.TTL != 2 {
			t.Fatalf("granted TTL = %d, want etcd's minimum of 2", lease.TTL)
		}
		_, err = owner.Put(t.Context(), "key", "value", clientv3.WithLease(lease.ID))
		requireNoError(t, err)
		renewals, err := owner.KeepAlive(t.Context(), lease.ID)
		requireNoError(t, err)
		ownWatch, deletes := owner.Watch(t.Context(), "key"), observer.Watch(t.Context(), "key")
		for range 10 {
			<-renewals
		}

		requireNoError(t, owner.Close())
		closedAt := time.Now()
		if response, open := <-ownWatch; open {
			t.Errorf("the watch of a closed client delivered %+v", response)
		}
		if response := <-deletes; response.Events[0].Type != clientv3.EventTypeDelete || time.Since(closedAt) != 2*time.Second {
			t.Errorf("got %v after %v, want a delete after 2s", response.Events, time.Since(closedAt))
		}
		if _, err := owner.Get(t.Context(), "key"); status.Code(err) != codes.Canceled {
			t.Errorf("Get on a closed client: error = %v, want the code Canceled", err)
		}
		if _, err := observer.KeepAliveOnce(t.Context(), lease.ID); !errors.Is(err, rpctypes.ErrLeaseNotFound) {
			t.Errorf("KeepAliveOnce error = %v, want %v", err, rpctypes.ErrLeaseNotFound)
		}
	})
}

func TestUnreadWatchBlocksNoWriteAndSurvivesCompaction(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const putCount = 1000
		client := memetcd.NewClient(t)
		watch := client.Watch(t.Context(), "key")
		for range putCount {
			_, err := client.Put(t.Context(), "key", "value")
			requireNoError(t, err)
		}
		before, err := client.Status(t.Context(), client.Endpoints()[0])
		requireNoError(t, err)
		_, err = client.Compact(t.Context(), before.Header.Revision)
		requireNoError(t, err)
		requireNoError(t, client.RequestProgress(t.Context()))

		for version := int64(1); version <= putCount; version++ {
			kv := (<-watch).Events[0].Kv
			if kv.Version != version {
				t.Fatalf("event has version %d, want %d", kv.Version, version)
			}
			clear(kv.Value)
		}
		if response := <-watch; !response.IsProgressNotify() || response.Header.Revision != before.Header.Revision {
			t.Errorf("last response = %+v, want progress at revision %d", response, before.Header.Revision)
		}
		if response, err := client.Get(t.Context(), "key"); err != nil || string(response.Kvs[0].Value) != "value" {
			t.Errorf("after the events were modified, Get = %v, %v", response, err)
		}
		if after, err := client.Status(t.Context(), client.Endpoints()[0]); err != nil || after.DbSizeInUse != before.DbSizeInUse/putCount {
			t.Errorf("Status after compaction = %v, %v; want %d bytes in use", after, err, before.DbSizeInUse/putCount)
		}
	})
}

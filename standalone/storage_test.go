package standalone_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/standalone"
)

const quota = 4 << 20

var largeValue = strings.Repeat("x", 64<<10)

func putWithRetry(t *testing.T, server *standalone.Server, key, value string) {
	t.Helper()
	testbed.WaitUntilNoError(t, "a write to succeed", func() error {
		_, err := server.Client().Put(t.Context(), key, value)
		return err
	})
}

func TestHistoryManyTimesTheQuotaIsReclaimed(t *testing.T) {
	t.Parallel()
	server, _ := startServer(t, standalone.Config{QuotaBytes: quota, UnsafeNoFsync: true})
	putKey(t, server, "kept", "v")
	for range 5 * quota / len(largeValue) {
		putWithRetry(t, server, "overwritten", largeValue)
	}
	requireValue(t, server, "kept", "v")
}

func TestSpaceIsReclaimedBeforeWritesAreRejected(t *testing.T) {
	t.Parallel()
	server, log := startServer(t, standalone.Config{QuotaBytes: 16 * quota, UnsafeNoFsync: true})
	for range 49 { // MiB, just over three quarters
		putKey(t, server, "overwritten", strings.Repeat(largeValue, 16))
	}
	testbed.WaitUntil(t, "the history to be compacted", func() bool { return log.Contains("approached its quota") })
}

func TestAlarmOfADeadMemberIsCleared(t *testing.T) {
	t.Parallel()
	server, _ := startServer(t, standalone.Config{UnsafeNoFsync: true})
	alarm := &pb.AlarmRequest{Action: pb.AlarmRequest_ACTIVATE, Alarm: pb.AlarmType_NOSPACE, MemberID: 42}
	_, err := pb.NewMaintenanceClient(server.Client().ActiveConnection()).Alarm(t.Context(), alarm)
	requireNoError(t, err)
	putWithRetry(t, server, "after", "v")
}

func TestQuotaFilledByLiveDataIsLoggedAndRecoverable(t *testing.T) {
	t.Parallel()
	for name, recoverServer := range map[string]func(*testing.T, *standalone.Server, string) *standalone.Server{
		"after a delete": func(t *testing.T, server *standalone.Server, _ string) *standalone.Server {
			_, err := server.Client().Delete(t.Context(), "bulk/", clientv3.WithPrefix())
			requireNoError(t, err)
			return server
		},
		"with a larger quota": func(t *testing.T, server *standalone.Server, dir string) *standalone.Server {
			server.Close()
			server, _ = startServer(t, standalone.Config{Dir: dir, UnsafeNoFsync: true})
			return server
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			dir := t.TempDir()
			server, log := startServer(t, standalone.Config{Dir: dir, QuotaBytes: quota, UnsafeNoFsync: true})
			putKey(t, server, "kept", "v")
			keys := 0
			testbed.WaitUntil(t, "the server to log that it is full", func() bool {
				keys++
				_, err := server.Client().Put(t.Context(), fmt.Sprint("bulk/", keys), largeValue)
				if !errors.Is(err, rpctypes.ErrNoSpace) {
					requireNoError(t, err)
				}
				return log.Contains("full of live data")
			})

			server = recoverServer(t, server, dir)
			putWithRetry(t, server, "after", "v")
			requireValue(t, server, "kept", "v")
		})
	}
}

package audit_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/shardjobtest/memetcd"
)

var invoices = shardjob.Job{Name: "invoices", Shards: 2, Handler: cluster.Succeed}

func runWithFakeClock(t *testing.T, test func(t *testing.T, c *cluster.Cluster)) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := cluster.NewOn(t, memetcd.NewClient(t), "test")
		c.Ctx = t.Context()
		test(t, c)
	})
}

func deleteKeys(c *cluster.Cluster, path string, options ...clientv3.OpOption) int64 {
	return c.Must(c.Etcd.Delete(c.Ctx, c.Key(path), options...)).Header.Revision
}

// waitForLog waits until the log, oldest first, consists of want.
func waitForLog(c *cluster.Cluster, want ...string) {
	c.T.Helper()
	testbed.WaitUntilNoError(c.T, "the audit log to match", func() error {
		entries, err := c.Admin.Audit(c.Ctx, admin.AuditQuery{Limit: 1000})
		var got []string
		for _, e := range slices.Backward(entries) {
			got = append(got, strings.Join(strings.Fields(fmt.Sprint(e.Source, " ", e.Action, " ", e.Job, " ", e.Target, " ", e.Detail, " ", e.Reason)), " "))
		}
		if err == nil && !slices.Equal(got, want) {
			err = fmt.Errorf("got\n%s\nwant\n%s", strings.Join(got, "\n"), strings.Join(want, "\n"))
		}
		return err
	})
}

// requireFinalLog is waitForLog once the leader has had time to add an unexpected entry.
func requireFinalLog(c *cluster.Cluster, want ...string) {
	c.T.Helper()
	synctest.Sleep(5 * time.Second)
	waitForLog(c, want...)
	if count := c.CountKeys("audit/log/"); count != int64(len(want)) {
		c.T.Fatalf("the log has %d keys, want %d", count, len(want))
	}
}

func TestEachDirectEditIsRecordedOnce(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, c *cluster.Cluster) {
		c.Start(shardjob.Config{InstanceID: "a", Pools: map[string]int{"warehouse": 1}}, invoices)
		other := c.StartInstance("b", invoices)
		c.PutConfig("invoices", "paused", "yes")
		c.PutConfig("invoices", "paused", "ture")
		deleteKeys(c, "config/invoices/paused")
		c.RequireNoError(c.Admin.SetCron(c.Ctx, "invoices", "@daily"))
		c.RequireNoError(c.Admin.Unset(c.Ctx, "invoices", "cron"))
		c.PutConfig("invoices", "shards", "3")
		c.PutConfig("invoices", "parameter", "secret")
		triggerRev := c.PutKey("config/invoices/trigger", "secret")
		c.PutKey("config/no name", "secret")
		c.PutKey("pools/warehouse/size", "0")
		deleteKeys(c, "pools/warehouse/size")
		c.PutKey("servers/disabled/host-1", "disk failure")
		c.PutKey("servers/disabled/host-1", "off")
		c.PutKey("servers/shutdown/b", "true")
		<-other.Done()
		_ = other.Stop() // its error is ErrShutdown
		requireFinalLog(c,
			"etcdctl pause invoices paused",
			"etcdctl set invoices paused ture (refused: use true, 1, yes or on; or false, 0, no or off)",
			"etcdctl resume invoices paused",
			"command set invoices cron @daily",
			"command unset invoices cron",
			"etcdctl set invoices shards 3",
			"etcdctl set invoices parameter (refused: unknown key)",
			fmt.Sprint("etcdctl trigger invoices key-", triggerRev),
			"etcdctl set config/no name (refused: unknown key)",
			"etcdctl pool warehouse size 0 (refused: use a whole number from 1 to 1000000, in digits only)",
			"etcdctl pool warehouse reset",
			"etcdctl disable host-1 disk failure",
			"etcdctl enable host-1",
			"etcdctl shutdown b",
		)
		c.Must(c.Admin.Progress(c.Ctx, "invoices", fmt.Sprint("key-", triggerRev)))
		if edits := c.Must(c.Admin.Edits(c.Ctx, "invoices")); len(edits) != 2 || edits["shards"].FormatActor() != "etcdctl" {
			t.Errorf("the edits are %+v, want shards and parameter by etcdctl", edits)
		}
		for _, kv := range c.GetKeys("audit/", clientv3.WithPrefix()).Kvs {
			if strings.Contains(string(kv.Value), "secret") {
				t.Errorf("%s has a value that may be a parameter: %s", kv.Key, kv.Value)
			}
		}
		if count := c.CountKeys("audit/last/"); count != 4 {
			t.Errorf("there are %d last edits, want one for each of the 4 existing keys", count)
		}
	})
}

func TestEditsWithoutAnInstanceAreRecordedInOrder(t *testing.T) {
	t.Parallel()
	c := cluster.New(t)
	in := c.StartInstance("a", invoices)
	c.PutConfig("invoices", "cron", "@daily")
	waitForLog(c, "etcdctl set invoices cron @daily")
	c.RequireNoError(in.Stop())

	c.PutConfig("invoices", "paused", "true")
	c.RequireNoError(c.Admin.Resume(c.Ctx, "invoices"))
	triggerRev := c.PutKey("config/invoices/trigger", "")
	deleteKeys(c, "config/invoices/trigger")
	c.PutConfig("invoices", "shards", "4")
	c.RequireNoError(c.Admin.SetShards(admin.WithReason(c.Ctx, "load"), "invoices", 5))
	c.StartInstance("b", invoices)
	waitForLog(c, "etcdctl set invoices cron @daily", "etcdctl pause invoices paused", "command resume invoices paused",
		fmt.Sprint("etcdctl trigger invoices key-", triggerRev), "etcdctl unset invoices trigger", "etcdctl set invoices shards 4", "command set invoices shards 5 load")
	if edits := c.Must(c.Admin.Edits(c.Ctx, "invoices")); len(edits) != 2 || edits["shards"].Reason != "load" {
		t.Errorf("the edits are %+v, want cron, and the command's shards", edits)
	}
}

func TestNetChangesAreRecordedAfterACompaction(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, c *cluster.Cluster) {
		c.PutConfig("invoices", "cron", "@daily") // before the first instance
		in := c.StartInstance("a", invoices)
		c.PutConfig("invoices", "disabled", "1")
		c.RequireNoError(c.Admin.SetShards(c.Ctx, "invoices", 3))
		c.RequireNoError(c.Admin.Pause(c.Ctx, "invoices"))
		before := []string{"etcdctl set invoices cron @daily (net change)", "etcdctl set invoices disabled 1", "command set invoices shards 3", "command pause invoices paused"}
		requireFinalLog(c, before...)
		c.RequireNoError(in.Stop())

		c.PutConfig("invoices", "cron", "@hourly")
		c.PutConfig("invoices", "cron", "@weekly")
		c.RequireNoError(c.Admin.Resume(c.Ctx, "invoices"))
		deleteKeys(c, "config/invoices/shards")
		c.Must(c.Etcd.Compact(c.Ctx, c.PutKey("unrelated", "")))
		c.PutConfig("invoices", "paused", "true")
		deleteKeys(c, "config/invoices/paused")
		c.StartInstance("b", invoices)
		requireFinalLog(c, append(before, "etcdctl set invoices cron @weekly (net change)", "command resume invoices paused",
			"etcdctl unset invoices shards (net change)", "etcdctl pause invoices paused", "etcdctl resume invoices paused")...)
	})
}

func TestEditsAreRecordedOnceAcrossLostResponsesAndACrash(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, c *cluster.Cluster) {
		server, _ := memetcd.LookupServer(c.Etcd)
		var lostCount atomic.Int64
		lossy := server.NewClient(grpc.WithChainUnaryInterceptor(func(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
			err := invoke(ctx, method, request, reply, conn, options...)
			if txn, isTxn := request.(*pb.TxnRequest); isTxn && err == nil && strings.Contains(txn.String(), "audit/log/") {
				lostCount.Add(1)
				return fmt.Errorf("the response of %s is lost", method)
			}
			return err
		}))
		leader := c.Must(shardjob.New(shardjob.Config{Etcd: lossy, Namespace: c.Namespace, InstanceID: "a", Logger: c.Log.Logger}))
		leaderCtx, stopLeader := context.WithCancel(c.Ctx)
		defer stopLeader()
		go func() { _ = leader.Run(leaderCtx) }() // it fails once its client is closed
		synctest.Sleep(5 * time.Second)
		c.StartInstance("b", invoices)

		// One revision has more edits than a write, so the cursor stops inside it.
		var puts []clientv3.Op
		var want []string
		for i := range 100 {
			puts = append(puts, clientv3.OpPut(c.Key(fmt.Sprintf("servers/disabled/host-%02d", i)), "true"))
			want = append(want, fmt.Sprintf("etcdctl disable host-%02d", i))
		}
		c.Must(c.Etcd.Txn(c.Ctx).Then(puts...).Commit())
		requireFinalLog(c, want...)
		if count := lostCount.Load(); count != 3 {
			t.Fatalf("%d responses were lost, want one for each of 3 writes", count)
		}

		c.RequireNoError(lossy.Close())
		c.PutConfig("invoices", "paused", "true")
		deleteKeys(c, "config/invoices/paused")
		triggerRev := c.PutKey("config/invoices/trigger", "") // b consumes it before it leads
		stopLeader()
		requireFinalLog(c, append(want, "etcdctl pause invoices paused", "etcdctl resume invoices paused", fmt.Sprint("etcdctl trigger invoices key-", triggerRev))...)
	})
}

func TestInstancesOwnChangesAreNotRecordedAsDirectEdits(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, c *cluster.Cluster) {
		failing := shardjob.Job{Name: "failing", Cron: "@every 1s", PauseAfterFailures: 1, Handler: func(context.Context, *shardjob.Shard) error {
			return errors.New("secret")
		}}
		in := c.StartInstance("a", invoices, failing)
		want := []string{"instance pause failing paused its consecutive failures reached PauseAfterFailures"}
		waitForLog(c, want...)
		c.RequireNoError(c.Admin.Pause(c.Ctx, "invoices"))
		c.RequireNoError(c.Admin.Delete(c.Ctx, "invoices"))
		c.RequireNoError(in.Stop())
		c.StartInstance("b", invoices)
		requireFinalLog(c, append(want, "command pause invoices paused", "command delete invoices", "instance pause invoices it was paused when the job was deleted")...)
	})
}

func TestARestoreKeepsTheLogAndRecordsPendingEditsOnce(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, c *cluster.Cluster) {
		in := c.StartInstance("a", invoices)
		c.PutConfig("invoices", "disabled", "1")
		synctest.Sleep(time.Second)
		c.RequireNoError(c.Admin.SetCron(c.Ctx, "invoices", "@daily"))
		before := []string{"etcdctl set invoices disabled 1", "command set invoices cron @daily"}
		requireFinalLog(c, before...)
		c.RequireNoError(in.Stop())
		c.RequireNoError(c.Admin.Pause(admin.WithReason(c.Ctx, "migration"), "invoices"))
		c.PutConfig("invoices", "cron", "@hourly")
		var file bytes.Buffer
		summary := c.Must(c.Admin.Backup(c.Ctx, &file))

		target := cluster.NewOn(t, memetcd.NewClient(t), "target")
		target.Ctx = c.Ctx
		target.Must(target.Admin.Restore(c.Ctx, bytes.NewReader(file.Bytes())))
		target.StartInstance("b", invoices)
		requireFinalLog(target, append(before, "command pause invoices paused migration", "etcdctl set invoices cron @hourly",
			"command restore backup of namespace test at "+summary.Created.Format(time.RFC3339Nano))...)
		edits := target.Must(target.Admin.Edits(c.Ctx, "invoices"))
		if len(edits) != 3 || edits["paused"].Reason != "migration" || edits["cron"].Source != "etcdctl" {
			t.Errorf("the edits are %+v, want disabled, the command's pause and the direct edit of cron", edits)
		}
	})
}

func TestAnIdleCursorFollowsEtcdsRevision(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := cluster.NewOn(t, memetcd.NewServer(t).NewClient(), "test")
		c.Ctx = t.Context()
		c.StartInstance("a")
		synctest.Sleep(time.Second)
		var rev int64
		for range 1100 {
			rev = c.PutKey("unrelated", "")
		}
		synctest.Sleep(2 * time.Minute)
		cursors := c.GetKeys("audit/cursors/", clientv3.WithPrefix()).Kvs
		for _, kv := range cursors {
			if cursor := c.Must(record.Decode[record.AuditCursor](kv.Value)); cursor.Rev < rev {
				t.Errorf("%s is at revision %d, want at least %d", kv.Key, cursor.Rev, rev)
			}
		}
		if len(cursors) != 4 {
			t.Errorf("there are %d cursors, want 4", len(cursors))
		}
	})
}

package admin_test

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/status"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/timerstore"
	"github.com/shardjob/shardjob/shardjobtest/memetcd"
)

func hasPut(txn *pb.TxnRequest) bool {
	return slices.ContainsFunc(slices.Concat(txn.GetSuccess(), txn.GetFailure()), func(op *pb.RequestOp) bool {
		return op.GetRequestPut() != nil || hasPut(op.GetRequestTxn())
	})
}

// newFullEtcdClient returns a client whose transactions fail as under etcd's NOSPACE alarm.
func newFullEtcdClient(c *cluster.Cluster) *admin.Client {
	server, _ := memetcd.LookupServer(c.Etcd)
	etcd := server.NewClient(grpc.WithChainUnaryInterceptor(
		func(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
			if txn, _ := request.(*pb.TxnRequest); hasPut(txn) {
				return rpctypes.ErrGRPCNoSpace
			}
			return invoke(ctx, method, request, reply, conn, options...)
		}))
	return c.Must(admin.New(admin.Config{Etcd: etcd, Namespace: c.Namespace}))
}

func TestCommandsThatOnlyDeleteWorkWhileEtcdIsFull(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, c *cluster.Cluster) {
		c.StartInstance("a", shardjob.Job{Name: "j", Handler: cluster.Succeed}, shardjob.Job{Name: "k", Handler: cluster.Succeed}, shardjob.Job{Name: "l", Handler: cluster.Succeed})
		openQueue := func(client *admin.Client) *timerstore.Store {
			return c.Must(timerstore.New((*status.Reader)(client).Registry(), "orders"))
		}
		c.Must(openQueue(c.Admin).Set(c.Ctx, timerstore.Timer{ID: "t", At: time.Now().Add(time.Hour)}))
		c.RequireNoError(c.Admin.SetCron(c.Ctx, "j", "@yearly"))
		c.RequireNoError(c.Admin.Pause(c.Ctx, "j"))
		c.Must(c.Admin.PauseAll(c.Ctx, admin.PauseOptions{For: time.Hour}))
		c.RequireNoError(c.Admin.Disable(c.Ctx, "a"))
		c.PutKey("followers/retired", `{"v":1}`)
		synctest.Sleep(time.Second)

		client := newFullEtcdClient(c)
		c.RequireNoError(client.Resume(c.Ctx, "j"))
		c.Must(client.ResumeAll(c.Ctx))
		c.RequireNoError(client.Unset(c.Ctx, "j", "cron"))
		c.RequireNoError(client.Enable(c.Ctx, "a"))
		c.RequireNoError(client.Unfollow(c.Ctx, "", "retired"))
		if !c.Must(openQueue(client).Cancel(c.Ctx, "t")) {
			t.Error("Cancel returned false, want true")
		}
		for _, prefix := range []string{"config/j/paused", "config/k/paused", "config/l/paused", "config/j/cron", "servers/disabled/", "followers/", "timers/"} {
			if count := c.CountKeys(prefix); count != 0 {
				t.Errorf("%s has %d keys, want none", prefix, count)
			}
		}
		if err := client.Pause(c.Ctx, "j"); !errors.Is(err, rpctypes.ErrNoSpace) {
			t.Errorf("Pause returned %v, want ErrNoSpace", err)
		}
		if _, err := client.PauseAll(c.Ctx, admin.PauseOptions{}); !errors.Is(err, rpctypes.ErrNoSpace) || strings.Contains(err.Error(), "changed") {
			t.Errorf("PauseAll returned %v, want ErrNoSpace without a count of changed jobs", err)
		}

		synctest.Sleep(3 * time.Second)
		if entries := c.Must(c.Admin.Audit(c.Ctx, admin.AuditQuery{Job: "k"})); len(entries) != 2 || entries[0].Action != "resume" || entries[0].Source != "etcdctl" {
			t.Errorf("the entries of k are %+v, want the pause and the leader's entry of the resume", entries)
		}
	})
}

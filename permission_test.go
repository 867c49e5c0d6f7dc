package shardjob_test

import (
	"context"
	"errors"
	"strings"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

func TestWaitReturnsAPermissionError(t *testing.T) {
	t.Parallel()
	cluster := testbed.StartCluster(t, testbed.Options{})
	cluster.EnableAuth("secret")
	if _, err := cluster.NewClient(t).UserAdd(t.Context(), "guest", "secret"); err != nil {
		t.Fatal(err)
	}
	config := cluster.ClientConfig()
	config.Username = "guest"
	client, err := admin.New(admin.Config{Etcd: testbed.Dial(t, config), Namespace: "billing"})
	if err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithTimeout(t.Context(), testbed.WaitTimeout)
	defer cancel()
	if _, err := client.Wait(ctx, "report", "first"); !errors.Is(err, rpctypes.ErrPermissionDenied) || !strings.Contains(err.Error(), "/shardjob/billing/") {
		t.Errorf("got %v, want a permission error that names the prefix", err)
	}
}

func TestAPermissionErrorInARetryLoopIsLogged(t *testing.T) {
	t.Parallel()
	afterFire := func(context.Context, shardjob.Fire, shardjob.Outcome) error { return nil }
	for keyPart, job := range map[string]shardjob.Job{
		"/permits/":   {MaxConcurrent: 1},
		"/gates/":     {BeforeFire: func(context.Context, shardjob.Fire) error { return nil }},
		"/followers/": {AfterFire: afterFire},
		"/following/": {AfterFire: afterFire},
	} {
		t.Run(strings.Trim(keyPart, "/"), func(t *testing.T) {
			c := newTestCluster(t)
			faults := &faultInjector{match: func(request any) bool {
				txn, _ := request.(*pb.TxnRequest)
				return strings.Contains(txn.String(), keyPart) && strings.Contains(txn.String(), "request_put")
			}}
			faults.err.Store(new(rpctypes.ErrGRPCPermissionDenied))
			job.Name, job.Handler = "report", c.Recorder.WrapHandler(nil)
			scheduler := c.startWithFaults("a", faults, job)
			request := c.SendTrigger("report", admin.TriggerOptions{})
			testbed.WaitUntil(t, "the permission error in the log", func() bool { return c.Log.Contains("report", "permission denied") })

			faults.err.Store(nil)
			c.RequireOutcome(request, admin.Succeeded)
			testbed.WaitUntilNoError(t, "Health to recover", scheduler.Health)
		})
	}
}

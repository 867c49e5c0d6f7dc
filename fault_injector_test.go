package shardjob_test

import (
	"bytes"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/testing/cluster"
)

// stallTestTTL gives the minimum stall timeout, 10 s.
const stallTestTTL = 3 * time.Second

// faultInjector fails the unary calls of an etcd client.
type faultInjector struct {
	// match selects the requests that fail. Nil: all.
	match func(request any) bool
	err   atomic.Pointer[error]
}

func (f *faultInjector) intercept(call cluster.RPC, send func() error) error {
	if err := f.err.Load(); err != nil && (f.match == nil || f.match(call.Request)) {
		return *err
	}
	return send()
}

func isCommit(request any) bool {
	txn, _ := request.(*pb.TxnRequest)
	compares := txn.GetCompare()
	return len(compares) == 2 && bytes.Contains(compares[1].Key, []byte("/commits/"))
}

// startWithFaults runs an instance whose calls pass through faults.
func (c *testCluster) startWithFaults(id string, faults *faultInjector, jobs ...shardjob.Job) *cluster.FaultyInstance {
	c.T.Helper()
	in := c.PrepareFaulty(cluster.FaultyConfig{InstanceID: id, LeaseTTL: stallTestTTL, Logger: c.Log.Logger}, jobs...)
	in.Intercept(faults.intercept)
	in.Start()
	in.WaitUntilReady()
	return in
}

package retention_test

import (
	"strings"
	"testing"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

func TestTheLeaderCompactsAtHalfOfTheConfiguredQuota(t *testing.T) {
	t.Parallel()
	const quotaBytes = 16 << 20
	c := newTestCluster(t, testbed.StartCluster(t, testbed.Options{Binary: testbed.RequireSystemEtcd(t), QuotaBytes: quotaBytes}).NewClient(t))
	c.Start(shardjob.Config{EtcdQuotaBytes: quotaBytes}, shardjob.Job{Name: "report", Handler: cluster.Succeed})
	churn(t, c.Etcd, quotaBytes*9/16)
	testbed.WaitUntil(t, "a compaction", func() bool { return c.Log.Contains("history was compacted", "quota_bytes=16777216") })
}

func TestAQuotaInTheWrongUnitIsRefused(t *testing.T) {
	t.Parallel()
	_, err := shardjob.New(shardjob.Config{Etcd: testbed.NewClient(t), Namespace: "billing", EtcdQuotaBytes: 8})
	if err == nil || !strings.Contains(err.Error(), "EtcdQuotaBytes is 8") {
		t.Errorf("got %v, want an error that names EtcdQuotaBytes", err)
	}
}

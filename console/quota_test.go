package console

import (
	"testing"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/shardjob/shardjob/internal/testing/testbed"
)

func hasMetric(s *site, name string) bool {
	metrics := prometheus.NewRegistry()
	metrics.MustRegister(s.Collector())
	for _, family := range must(metrics.Gather()) {
		if family.GetName() == name {
			return true
		}
	}
	return false
}

func TestOnlyAKnownQuotaIsExported(t *testing.T) {
	t.Parallel()
	etcd := testbed.StartCluster(t, testbed.Options{Binary: testbed.RequireSystemEtcd(t), QuotaBytes: 8 << 30})
	client := etcd.NewClient(t)
	if must(client.Status(t.Context(), etcd.Endpoints()[0])).DbSizeQuota != 0 {
		t.Skip("the installed etcd reports its quota")
	}
	for quotaBytes, want := range map[int64]bool{0: false, 8 << 30: true} {
		site := serve(t, Config{Etcd: client, Namespaces: []string{"billing"}, EtcdQuotaBytes: quotaBytes})
		testbed.WaitUntil(t, "etcd's size", func() bool { return hasMetric(site, "shardjob_etcd_size_bytes") })
		if got := hasMetric(site, "shardjob_etcd_quota_bytes"); got != want {
			t.Errorf("with EtcdQuotaBytes %d: the quota is exported: got %t, want %t", quotaBytes, got, want)
		}
	}
}

package failover_test

import (
	"errors"
	"os"
	"strings"
	"testing"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/journal"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

// startSecuredEtcd starts an etcd with the roles of docs/security.md. It returns a function that returns a user's
// client config.
func startSecuredEtcd(t *testing.T, binary string) (getUserConfig func(user string) clientv3.Config) {
	etcd := testbed.StartCluster(t, testbed.Options{Binary: binary, TLS: true})
	etcd.EnableAuth("root's password")
	page, err := os.ReadFile("../docs/security.md")
	if err != nil {
		t.Fatal(err)
	}
	for line := range strings.Lines(string(page)) {
		if args, ok := strings.CutPrefix(line, "etcdctl "); ok {
			etcd.RunEtcdctl(strings.Fields(args)...)
		}
	}
	return func(user string) clientv3.Config {
		config := testbed.NewClientConfig(etcd.Endpoints()...)
		config.TLS = etcd.Certs.Issue(user).TLS
		return config
	}
}

// forEachEtcd runs a test on the etcd in go.mod and on the installed one.
func forEachEtcd(t *testing.T, test func(t *testing.T, binary string)) {
	t.Parallel()
	t.Run("module", func(t *testing.T) { t.Parallel(); test(t, testbed.BuildModuleEtcd(t)) })
	t.Run("system", func(t *testing.T) { t.Parallel(); test(t, testbed.RequireSystemEtcd(t)) })
}

func TestARoleLimitedToItsNamespaceRunsEverything(t *testing.T) {
	forEachEtcd(t, func(t *testing.T, binary string) {
		getUserConfig := startSecuredEtcd(t, binary)
		c := dialTestCluster(t, getUserConfig("billing-app"), "billing")
		c.allowOverlap, c.allowLedgerMismatch = true, true
		job := newEverySecondJob("invoices", 8)
		job.History = 2
		a := c.StartFaulty(cluster.FaultyConfig{InstanceID: "a"}, job)
		b := c.StartFaulty(cluster.FaultyConfig{InstanceID: "b"}, job)
		c.waitForAttemptOn(a, b)
		c.waitForEachItem(job)
		firstPage := c.waitForLedgerPage("invoices")

		c.RequireOutcome(c.triggerWithRetry("invoices"), admin.Succeeded)
		c.RequireNoError(c.Admin.SetShards(t.Context(), "invoices", 3))
		testbed.WaitUntil(t, "the new count", func() bool {
			return c.countAttempts("invoices", func(a *journal.Attempt) bool { return a.Count == 3 }) >= 3
		})
		c.revokeLeases(a, b)()
		testbed.WaitUntil(t, "both to rejoin", func() bool { return a.CountLeases() > 1 && b.CountLeases() > 1 })
		c.waitForAttemptOn(a, b)
		testbed.WaitUntil(t, "the ledger to be trimmed", func() bool { return c.GetKeys(firstPage).Count == 0 })

		reader := dialTestCluster(t, getUserConfig("billing-console"), "billing")
		status := c.Must(reader.Admin.Status(t.Context(), "invoices"))
		instances := c.Must(reader.Admin.Instances(t.Context()))
		if status.Count != 3 || len(instances) != 2 || len(reader.ReadLedger("invoices")) == 0 {
			t.Errorf("the read-only role sees %+v and %+v, or no runs", status, instances)
		}
		if err := reader.Admin.Pause(t.Context(), "invoices"); !errors.Is(err, rpctypes.ErrPermissionDenied) {
			t.Errorf("a pause by the read-only role returned %v, want a denial", err)
		}

		c.PutConfig("invoices", "paused", "true")
		testbed.WaitUntil(t, "the read-only role to see the direct edit's audit entry", func() bool {
			return c.Must(reader.Admin.Edits(t.Context(), "invoices"))["paused"].Source == "etcdctl"
		})
		passwordConfig := getUserConfig("billing-app")
		passwordConfig.Username, passwordConfig.Password = "root", "root's password"
		c.RequireNoError(dialTestCluster(t, passwordConfig, "billing").Admin.Resume(t.Context(), "invoices"))
		if entry := c.Must(reader.Admin.Audit(t.Context(), admin.AuditQuery{Limit: 1}))[0]; entry.Action != "resume" || entry.EtcdUser != "root" {
			t.Errorf("the newest audit entry is %+v, want a resume by the etcd user root", entry)
		}

		c.RequireNoError(c.Admin.Delete(t.Context(), "invoices"))
		for _, in := range []*cluster.FaultyInstance{a, b} {
			in.WaitUntilHealthy()
			if in.Log.Contains("permission denied") {
				t.Errorf("%s logged a permission error", in.ID)
			}
		}
	})
}

// waitForLedgerPage returns the key of the oldest page in a job's ledger.
func (c *testCluster) waitForLedgerPage(job string) (key string) {
	c.T.Helper()
	testbed.WaitUntil(c.T, "a page", func() bool {
		for _, kv := range c.GetKeys("execution/"+job+"/runs/", clientv3.WithFirstKey()...).Kvs {
			key = strings.TrimPrefix(string(kv.Key), c.Key(""))
		}
		return key != ""
	})
	return key
}

func TestARoleLimitedToItsNamespaceSeesNoOtherTenant(t *testing.T) {
	forEachEtcd(t, func(t *testing.T, binary string) {
		getUserConfig := startSecuredEtcd(t, binary)
		job := newEverySecondJob("invoices", 1)
		other := dialTestCluster(t, getUserConfig("root"), "billing-eu")
		other.StartFaulty(cluster.FaultyConfig{InstanceID: "theirs"}, job)

		for _, user := range []string{"billing-app", "billing-console"} {
			c := dialTestCluster(t, getUserConfig(user), "billing-eu")
			_, jobsErr := c.Admin.Jobs(t.Context())
			_, namespacesErr := c.Admin.Namespaces(t.Context())
			for call, err := range map[string]error{"Jobs": jobsErr, "Namespaces": namespacesErr, "Pause": c.Admin.Pause(t.Context(), "invoices")} {
				if !errors.Is(err, rpctypes.ErrPermissionDenied) {
					t.Errorf("%s as %s returned %v, want a denial", call, user, err)
				}
			}
			unauthorized := c.PrepareFaulty(cluster.FaultyConfig{InstanceID: "stranger"}, job)
			unauthorized.Start()
			c.WaitForError(unauthorized.Health, "the etcd user lacks a permission on the prefix /shardjob/billing-eu/")
			unauthorized.Stop()
		}
		other.waitForEachItem(job)
	})
}

func TestACertificateErrorIsReported(t *testing.T) {
	t.Parallel()
	c, etcd := newTestClusterWithEtcd(t, testbed.Options{TLS: true})
	config := etcd.ClientConfig()
	config.TLS = testbed.NewCerts(t).Root.TLS // signed by another CA
	a := c.PrepareFaulty(cluster.FaultyConfig{InstanceID: "a", Client: &config})
	a.Start()
	c.WaitForError(a.Health, "certificate signed by unknown authority")
}

func TestAJobThatExistsOnlyInEtcdNeverRuns(t *testing.T) {
	t.Parallel()
	c := newTestCluster(t)
	job := newEverySecondJob("registered", 1)
	c.StartFaulty(cluster.FaultyConfig{InstanceID: "a"}, job)
	for _, kv := range c.GetKeys("config/registered/", clientv3.WithPrefix()).Kvs {
		c.Must(c.Etcd.Put(t.Context(), strings.Replace(string(kv.Key), "/registered/", "/copied/", 1), string(kv.Value)))
	}
	c.triggerWithRetry("copied")
	c.waitForEachItem(job)
	c.waitForEachItem(job)

	copied := c.Must(c.Admin.Job(t.Context(), "copied"))
	if got := c.Attempts().ForJob("copied"); len(got) > 0 || copied.State != admin.JobOrphaned {
		t.Errorf("the job is %s and has the attempts %v, want it orphaned with none", copied.State, got)
	}
}

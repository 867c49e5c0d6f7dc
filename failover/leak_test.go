package failover_test

import (
	"fmt"
	"io"
	"net/http"
	"regexp"
	"runtime"
	"strconv"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

// resourceUsage counts the resources that an instance could leak.
type resourceUsage struct{ goroutines, leases, watches, streams int }

func (c *testCluster) measureUsage() resourceUsage {
	c.T.Helper()
	leases := c.Must(c.Etcd.Leases(c.T.Context()))
	goroutines := runtime.NumGoroutine()
	httpClient := http.Client{Transport: &http.Transport{DisableKeepAlives: true}}
	resp, err := httpClient.Get("http://" + c.ClientConfig.Endpoints[0] + "/metrics")
	c.RequireNoError(err)
	defer resp.Body.Close()
	metrics := c.Must(io.ReadAll(resp.Body))
	gauge := func(name string) int {
		n := c.Must(strconv.Atoi(string(regexp.MustCompile(`(?m)^etcd_debugging_mvcc_` + name + `_total (\d+)$`).FindSubmatch(metrics)[1])))
		return n
	}
	return resourceUsage{goroutines, len(leases.Leases), gauge("watcher"), gauge("watch_stream")}
}

func (c *testCluster) waitForUsage(limit resourceUsage) {
	c.T.Helper()
	testbed.WaitUntilNoError(c.T, "resource usage to decrease", func() error {
		if u := c.measureUsage(); u.goroutines > limit.goroutines || u.leases > limit.leases || u.watches > limit.watches || u.streams > limit.streams {
			return fmt.Errorf("got %+v, want at most %+v", u, limit)
		}
		return nil
	})
}

// The test counts the process's goroutines, so it does not run in parallel.
func TestGoroutinesLeasesAndWatchesDoNotLeak(t *testing.T) {
	c, _ := newTestClusterWithEtcd(t, testbed.Options{})
	c.allowOverlap, c.allowLedgerMismatch = true, true
	a := c.PrepareFaulty(cluster.FaultyConfig{InstanceID: "a"}, newEverySecondJob("tick", 2))
	c.Must(a.Etcd.Get(t.Context(), "connect"))
	idle, before := c.measureUsage(), goleak.IgnoreCurrent()
	a.Start()

	var baseline resourceUsage
	for round := range 6 {
		if round > 0 {
			c.revokeLeases(a)()
		}
		testbed.WaitUntil(t, "a to join", func() bool { return a.CountLeases() > round })
		for range 4 {
			c.RequireNoError(a.Register(newEverySecondJob("passing", 3)))
			a.WaitUntilReady()
			c.RequireNoError(a.Unregister("passing"))
			testbed.WaitUntil(t, "the job to be unregistered", func() bool {
				job, err := c.Admin.Job(t.Context(), "passing")
				return err == nil && job.Instances == 0
			})
		}
		through := time.Now().Truncate(time.Second).Add(-time.Hour)
		backfill := c.Must(c.Admin.Backfill(t.Context(), "tick", admin.BackfillOptions{From: through.Add(-99 * time.Second), Through: through, Parallel: 10}))
		c.RequireOutcome(backfill, admin.Succeeded)
		if round == 0 {
			baseline = c.measureUsage()
		}
		c.waitForUsage(baseline)
	}
	if baseline.leases != 1 || baseline.watches == 0 {
		t.Errorf("a running instance has %+v, want one lease and some watches", baseline)
	}

	a.Stop()
	c.waitForUsage(idle)
	testbed.WaitUntilNoError(t, "Run's goroutines to end", func() error { return goleak.Find(before) })
}

package retention_test

import (
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

// waitForTrimPass returns after a pass that began after this call has ended: each pass deletes the
// state of a job that does not exist.
func (c *testCluster) waitForTrimPass() {
	c.T.Helper()
	for range 2 {
		c.PutKey("execution/absent/checkpoints/1/0", "{}")
		c.waitForKeys("execution/absent/")
	}
}

func (c *testCluster) countRuns(job string) int {
	c.T.Helper()
	runs, err := c.Admin.Runs(c.T.Context(), job, admin.Query{})
	if err != nil {
		c.T.Fatal(err)
	}
	return len(runs)
}

func TestTheLeaderKeepsTheLongestRetentionOfAnyInstance(t *testing.T) {
	t.Parallel()
	const runCount = 6
	job := shardjob.Job{Name: "job", Handler: cluster.Succeed}
	for name, leaderConfig := range map[string]shardjob.Config{
		"History": {History: 1}, "HistoryAge": {HistoryAge: time.Millisecond}, "unpublished": {History: 1},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := newTestCluster(t, testbed.NewClient(t))
			c.Start(leaderConfig, job)
			c.waitForTrimPass()
			var stopOther func() error
			if name == "unpublished" { // the live record of format version 1, which has no retention
				c.PutKey("servers/live/released", `{"v":1,"host":"released","draining":true}`)
				stopOther = func() error { _, err := c.Etcd.Delete(t.Context(), c.Key("servers/live/released")); return err }
			} else {
				stopOther = c.Start(shardjob.Config{History: 100}).Stop
			}
			c.waitForTrimPass()
			for range runCount {
				c.Trigger(job.Name, admin.TriggerOptions{})
			}
			if c.waitForTrimPass(); c.countRuns(job.Name) != runCount {
				t.Fatalf("got %d runs while the other instance is live, want %d", c.countRuns(job.Name), runCount)
			}
			if err := stopOther(); err != nil {
				t.Fatal(err)
			}
			if c.waitForTrimPass(); c.countRuns(job.Name) != runCount {
				t.Fatalf("got %d runs while the other instance restarts, want %d", c.countRuns(job.Name), runCount)
			}

			// Backdating the record simulates the end of the grace period.
			resp, err := c.Etcd.Get(t.Context(), c.Key("history-retention"), clientv3.WithLimit(1))
			if err != nil || resp.Count != 1 {
				t.Fatalf("got %v, %v", resp, err)
			}
			c.PutKey("history-retention", strings.ReplaceAll(string(resp.Kvs[0].Value), `"expires":"2`, `"expires":"1`))
			testbed.WaitUntil(t, "the leader's own retention to apply", func() bool { return c.countRuns(job.Name) < runCount })
		})
	}
}

func TestNoCompactionOfAnyInstanceStopsTheLeaderFromCompacting(t *testing.T) {
	t.Parallel()
	const quota = 16 << 20
	c := newTestCluster(t, testbed.StartCluster(t, testbed.Options{QuotaBytes: quota}).NewClient(t))
	c.Start(shardjob.Config{}, shardjob.Job{Name: "job", Handler: cluster.Succeed})
	c.waitForTrimPass()
	other := c.Start(shardjob.Config{NoCompaction: true})
	c.waitForTrimPass()
	for c.getStorageStatus().InUse < quota*5/8 {
		c.PutKey("filler", strings.Repeat("x", 128<<10))
	}
	c.waitForTrimPass()
	if c.waitForTrimPass(); c.Log.Contains("history was compacted") {
		t.Fatal("the leader compacted while an instance with NoCompaction was live")
	}
	requireNoError(t, other.Stop())
	testbed.WaitUntil(t, "the compaction", func() bool { return c.Log.Contains("history was compacted") })
}

// A leader of format version 1 stores no settings, and has left by the time that its successor leads.
func TestAnUnpublishedRetentionOutlivesItsLeader(t *testing.T) {
	t.Parallel()
	const runCount = 6
	c := newTestCluster(t, testbed.NewClient(t))
	c.PutKey("servers/live/released", `{"v":1,"host":"released","draining":true}`)
	c.PutKey("leader/0", "released")
	c.Start(shardjob.Config{History: 1})
	testbed.WaitUntil(t, "the instance to campaign", func() bool { keys, _ := c.listKeys("leader/"); return len(keys) == 2 })
	for _, key := range []string{"servers/live/released", "leader/0"} {
		_, err := c.Etcd.Delete(t.Context(), c.Key(key))
		requireNoError(t, err)
	}
	c.Start(shardjob.Config{History: 1}, shardjob.Job{Name: "job", Handler: cluster.Succeed})
	for range runCount {
		c.Trigger("job", admin.TriggerOptions{})
	}
	if c.waitForTrimPass(); c.countRuns("job") != runCount {
		t.Errorf("got %d runs, want %d", c.countRuns("job"), runCount)
	}
}

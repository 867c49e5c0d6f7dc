package chaos

import (
	"context"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/journal"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/internal/testing/workload"
)

const (
	leaseTTL     = cluster.ShortTTL
	drainTimeout = 1500 * time.Millisecond
	// poolName is the pool that every worker declares.
	poolName = "shared"
	// queueName is the job of the timer queue.
	queueName = "timers"
)

// testCluster runs the worker program, which reaches each etcd member through its own proxy, and keeps the history of
// the test. Only the test's goroutine uses it.
type testCluster struct {
	*cluster.Cluster
	etcd      *testbed.Cluster
	program   string
	directory string // of the journals, the logs and the gate file
	jobs      []journal.Job
	history   journal.History

	periodWatches map[string]*periodWatch // of the jobs whose periods change with no command
	timerProgress workload.TimerProgress
}

// periodWatch is a watch on a job's active key, which has been read through revision.
type periodWatch struct {
	responses clientv3.WatchChan
	revision  int64
}

func newTestCluster(t testing.TB, etcd *testbed.Cluster, program string, jobs ...journal.Job) *testCluster {
	t.Helper()
	c := &testCluster{
		Cluster: cluster.Dial(t, etcd.ClientConfig(), testbed.NewNamespace(t)), etcd: etcd, program: program, jobs: jobs,
		history: journal.History{LeaseTTL: leaseTTL, Jobs: journal.NewJobHistories(jobs...), Pools: map[string]int{poolName: 3}},
	}
	c.periodWatches, c.timerProgress = map[string]*periodWatch{}, workload.TimerProgress{}
	for _, job := range jobs {
		if job.PauseAfterFailures > 0 || job.Broadcast {
			c.periodWatches[job.Name] = &periodWatch{responses: c.Etcd.Watch(t.Context(), c.ConfigKey(job.Name, record.KeyActive), clientv3.WithRev(1))}
		}
	}
	c.directory = c.Must(os.MkdirTemp("", "shardjob-chaos-"))
	t.Cleanup(func() {
		if t.Failed() || *keep {
			t.Logf("the workers' journals and logs are kept in %s", c.directory)
		} else {
			c.RequireNoError(os.RemoveAll(c.directory))
		}
	})
	return c
}

func (c *testCluster) getPath(name string) string { return filepath.Join(c.directory, name) }

func (c *testCluster) findJob(name string) *journal.JobHistory {
	return c.history.Jobs[slices.IndexFunc(c.history.Jobs, func(j *journal.JobHistory) bool { return j.Name == name })]
}

// startWorker returns once the worker can receive signals. An empty id selects a unique one.
func (c *testCluster) startWorker(id string, slots int) *cluster.Worker {
	c.T.Helper()
	var log *os.File
	getJournalPath := func(w *cluster.Worker) string { return c.getPath(w.Name + ".journal") }
	w := c.StartWorker(cluster.WorkerConfig{
		ID: id, Slots: slots, Proxied: true,
		NewCommand: func(w *cluster.Worker) *exec.Cmd {
			cmd := exec.Command(c.program, string(c.Must(json.Marshal(WorkerSettings{
				Endpoints: w.Endpoints, Namespace: c.Namespace, ID: w.ID, JournalPath: getJournalPath(w), GatePath: c.getPath("gate"),
				LeaseTTL: leaseTTL, DrainTimeout: drainTimeout, Slots: slots, Pools: c.history.Pools, Jobs: c.jobs,
			}))))
			log = c.Must(os.Create(c.getPath(w.Name + ".log")))
			cmd.Stderr = log
			return cmd
		},
		ReadEvents: func(w *cluster.Worker) []journal.Event { return c.Must(journal.ReadFile(getJournalPath(w))) },
	})
	c.RequireNoError(log.Close())
	testbed.WaitUntilNoError(c.T, w.Name+" to open its journal", func() error {
		_, err := os.Stat(getJournalPath(w))
		return err
	})
	return w
}

// addWorkers starts n workers and waits until they have joined.
func (c *testCluster) addWorkers(n int) {
	c.T.Helper()
	for range n {
		c.startWorker("", 0)
	}
	c.waitUntilJoined()
}

// waitUntilJoined waits until every live worker has joined with all jobs, and records the first period of each job.
func (c *testCluster) waitUntilJoined() {
	c.T.Helper()
	for _, w := range c.ListLiveWorkers() {
		c.WaitForInstance(w.ID, func(in admin.Instance) bool { return in.PID == w.PID() && in.Jobs == len(c.history.Jobs) })
	}
	for _, job := range c.history.Jobs {
		stored := c.WaitForJob(job.Name, func(stored admin.Job) bool { return !stored.Since.IsZero() })
		if job.Periods == nil && c.periodWatches[job.Name] == nil {
			job.Periods = []journal.Period{{After: stored.Since, Every: job.Every}}
		}
	}
}

// findLeader returns the live worker that is the leader, or nil if that is not known within 300 ms.
func (c *testCluster) findLeader() *cluster.Worker {
	ctx, cancel := context.WithTimeout(c.T.Context(), 300*time.Millisecond)
	defer cancel()
	instances, _ := c.Admin.Instances(ctx)
	for _, w := range c.ListLiveWorkers() {
		if slices.ContainsFunc(instances, func(in admin.Instance) bool { return in.Leader && in.PID == w.PID() }) {
			return w
		}
	}
	return nil
}

func (c *testCluster) checkExitAndKill(w *cluster.Worker) {
	c.T.Helper()
	c.checkExit(w)
	w.Kill()
}

// checkExit fails the test if a worker has exited unexpectedly, such as by a panic.
func (c *testCluster) checkExit(w *cluster.Worker) {
	c.T.Helper()
	if !w.Exited() || !w.Killed.IsZero() {
		return
	}
	if exitCode := w.Wait(); exitCode != 0 || !w.IsStopping {
		log := c.readLog(w)
		c.T.Errorf("%s exited with code %d; the end of its log:\n%s", w.Name, exitCode, log[max(0, len(log)-8<<10):])
	}
}

func (c *testCluster) readLog(w *cluster.Worker) string {
	return string(c.Must(os.ReadFile(c.getPath(w.Name + ".log"))))
}

// closeGate blocks every Gated handler until openGate.
func (c *testCluster) closeGate() { c.RequireNoError(os.WriteFile(c.getPath("gate"), nil, 0o600)) }

func (c *testCluster) openGate() { c.RequireNoError(os.Remove(c.getPath("gate"))) }

func (c *testCluster) findWorkerOf(a *journal.Attempt) *cluster.Worker {
	return c.Workers[slices.IndexFunc(c.Workers, func(w *cluster.Worker) bool { return w.Name == a.Lease.Process.Name })]
}

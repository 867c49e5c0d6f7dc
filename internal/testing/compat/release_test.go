package compat_test

import (
	"fmt"
	"maps"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/journal"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

const workerPackage = "./testdata/worker"

// mixedCluster is one namespace with worker processes of the release and of this build.
type mixedCluster struct {
	*cluster.Cluster
	released, current string // paths of the worker programs
}

func newMixedCluster(t *testing.T) *mixedCluster {
	t.Parallel()
	c := &mixedCluster{
		released: testbed.BuildReleasedProgram(t, must(filepath.Abs(workerPackage+"/main.go"))(t)),
		current:  testbed.BuildProgram(t, workerPackage),
	}
	c.Cluster = cluster.New(t) // after the builds, which would use up the timeout of Ctx
	return c
}

// startWorker returns once the instance has declared its jobs.
func (c *mixedCluster) startWorker(program, id string, flags ...string) {
	c.T.Helper()
	c.StartWorker(cluster.WorkerConfig{ID: id, ReadEvents: readEvents, NewCommand: func(w *cluster.Worker) *exec.Cmd {
		return exec.Command(program, append(flags, "-endpoint", w.Endpoints[0], "-namespace", c.Namespace, "-id", id)...)
	}})
	c.WaitForInstance(id, func(in admin.Instance) bool { return slices.Contains(flags, "-no-jobs") || in.Jobs == 2 })
}

// readEvents converts a worker's output, which has a line for each finished run of job "counter".
func readEvents(w *cluster.Worker) []journal.Event {
	type line struct {
		journal.Call
		Start, End time.Time
	}
	events := []journal.Event{{Kind: journal.Joined}}
	for _, run := range w.DecodeStdout[line]() {
		events = append(events, journal.Event{Kind: journal.Started, At: run.Start, Call: &run.Call}, journal.Event{Kind: journal.Ended, At: run.End, Status: journal.Succeeded})
	}
	return events
}

func (c *mixedCluster) waitForLeader(id string) {
	c.T.Helper()
	c.WaitForInstance(id, func(in admin.Instance) bool { return in.Leader })
}

// waitForFireOn waits for a future scheduled fire whose items run on exactly the instances ids, which must be sorted.
func (c *mixedCluster) waitForFireOn(ids ...string) {
	c.T.Helper()
	now := time.Now()
	testbed.WaitUntil(c.T, fmt.Sprint("a fire on ", ids), func() bool {
		return slices.ContainsFunc(c.Attempts().FiredAfter(now).GetCompleteFires(), func(fire journal.Attempts) bool {
			return slices.Equal(slices.Sorted(maps.Keys(fire.GetItemCounts())), ids)
		})
	})
}

// waitForCount waits until the leader has started the given shard count of job "stateless".
func (c *mixedCluster) waitForCount(count int) {
	c.T.Helper()
	c.WaitForJob("stateless", func(job admin.Job) bool { return job.Count == count })
}

// checkExactlyOnce checks that each item ran every scheduled fire once, and that each run read the checkpoint of the
// previous one.
func (c *mixedCluster) checkExactlyOnce() {
	c.T.Helper()
	c.RequireNoError(c.Attempts().CheckEachItemOnce(time.Second))
	runCounts := map[int]int{}
	for _, a := range c.Attempts() {
		if journal.ParseCounter(a.Checkpoint) != runCounts[a.Item] {
			c.T.Fatalf("run %d of item %d read checkpoint %s: %v", runCounts[a.Item], a.Item, a.Checkpoint, a)
		}
		runCounts[a.Item]++
	}
}

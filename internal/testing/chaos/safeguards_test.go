package chaos

import (
	"encoding/json"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/testing/journal"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

// patch removes a safeguard from one source file of the module.
type patch struct{ file, old, new string }

// buildWorker returns a worker that is compiled with a patched copy of the file.
func (p patch) buildWorker(t *testing.T) string {
	t.Helper()
	original, err := filepath.Abs(filepath.Join("..", "..", "..", p.file))
	requireNoError(t, err)
	source, err := os.ReadFile(original)
	requireNoError(t, err)
	if n := strings.Count(string(source), p.old); n != 1 {
		t.Fatalf("the patch no longer applies: %s has %q %d times; update it to remove the same safeguard from the current code", p.file, p.old, n)
	}
	dir := t.TempDir()
	patched, overlay, program := filepath.Join(dir, "patched.go"), filepath.Join(dir, "overlay.json"), filepath.Join(dir, "worker")
	replacements, err := json.Marshal(struct{ Replace map[string]string }{map[string]string{original: patched}})
	requireNoError(t, err)
	requireNoError(t, os.WriteFile(patched, []byte(strings.Replace(string(source), p.old, p.new, 1)), 0o600))
	requireNoError(t, os.WriteFile(overlay, replacements, 0o600))
	build := exec.Command("go", "build", "-race=false", "-buildvcs=false", "-ldflags=-s -w", "-overlay", overlay, "-o", program, "./worker")
	if out, err := build.CombinedOutput(); err != nil {
		t.Fatalf("the patched worker does not build: %v\n%s", err, out)
	}
	return program
}

// Each fault targets one safeguard. The checker must accept the real worker under it, and report the expected
// violation for a worker without the safeguard.
func TestCheckerRejectsAWorkerWithoutASafeguard(t *testing.T) {
	t.Parallel()
	tests := []struct {
		safeguard string
		patch     patch
		fault     func(c *testCluster)
		want      journal.Violation
	}{
		{
			"lease guard",
			patch{"failover/guard.go", "func (g *Guard) expire() {", "func (g *Guard) expire() { return;"},
			partitionDuringRun, journal.Overlap,
		},
		{
			"claim",
			patch{"internal/model/item/write.go", "if m.releasing {", "w.Record.Open = nil; if m.releasing {"},
			killDuringRun, journal.RepeatWithoutRecovered,
		},
		{
			"revision check",
			patch{"registry/itemstore/group.go", "if seen >= 0 {", "if false {"},
			editDuringStalledWatch, journal.UnscheduledRun,
		},
	}
	for _, test := range tests {
		runScenario := func(t *testing.T, program string) *journal.Report {
			c := newTestCluster(t, testbed.StartCluster(t, testbed.Options{}), program,
				journal.Job{Name: "gated", Shards: 4, Every: time.Second, Misfire: shardjob.MisfireRunAll, Behavior: journal.Gated})
			c.addWorkers(2)
			c.waitUntilBalanced("gated")
			test.fault(c)
			return c.stopAndCheck()
		}
		t.Run("with the "+test.safeguard, func(t *testing.T) {
			t.Parallel()
			requireNoError(t, runScenario(t, testbed.BuildProgram(t, "./worker")).Err())
		})
		t.Run("without the "+test.safeguard, func(t *testing.T) {
			t.Parallel()
			violations := runScenario(t, test.patch.buildWorker(t)).Violations
			if len(violations[test.want]) == 0 {
				t.Fatalf("the checker found %q, and not %q", slices.Sorted(maps.Keys(violations)), test.want)
			}
			t.Logf("%s: %s", test.want, violations[test.want][0])
		})
	}
}

func partitionDuringRun(c *testCluster) {
	c.closeGate()
	blocked := c.waitForBlockedAttempts("gated", 4)[0]
	target := c.findWorkerOf(blocked)
	restore := injectProxyFault(target.Proxies, (*testbed.Proxy).Blackhole)[0]
	next := c.waitForSuccessor(blocked)
	testbed.WaitUntil(c.T, "the partitioned worker to be scheduled for half a lease TTL", func() bool {
		return target.ReadJournal().GetScheduledTime(journal.Interval{From: next.Start, To: time.Now()}) > leaseTTL/2
	})
	c.openGate()
	restore()
}

func killDuringRun(c *testCluster) {
	c.closeGate()
	blocked := c.waitForBlockedAttempts("gated", 4)[0]
	c.checkExitAndKill(c.findWorkerOf(blocked))
	c.waitForSuccessor(blocked)
	c.openGate()
}

// editDuringStalledWatch lengthens the schedule's interval while the watches of one worker are stalled.
func editDuringStalledWatch(c *testCluster) {
	stalled := c.Workers[0]
	release := stallWatches(stalled)
	testbed.WaitUntil(c.T, "the watches to stall", func() bool { return strings.Contains(c.readLog(stalled), "watches stalled: true") })
	c.newOperator("gated", 0).setEvery(2 * time.Second)
	edited := time.Now()
	c.WaitForMatches("the other worker to run three fires of the new schedule", 1, func(a *journal.Attempt) bool {
		return a.Lease.Process.Name != stalled.Name && a.Fire.After(edited.Add(4*time.Second))
	})
	release()
}

func requireNoError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

//go:build linux

package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

// wideJobFile is a job file with a manual job, "wide", that records its starts and runs a script.
const wideJobFile = `
jobs:
  - name: wide
    shards: %d
    shell: echo >>starts; %s
`

// requireWideJobSucceeds runs a job of itemCount sleeping scripts on a runner that prlimit starts
// with the given option, and checks that every item ran once and left no temporary directory.
func requireWideJobSucceeds(t *testing.T, itemCount int, limitOption string, user *syscall.Credential) {
	t.Helper()
	prlimit := testbed.RequireProgram(t, "prlimit")
	term := newTerminal(t, newClusterEnv(t)...)
	// The directories of the test and of the binary are inaccessible to other users.
	home, err := os.MkdirTemp("", "overload-")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { os.RemoveAll(home) })
	testbed.RunProcess(t, exec.Command("cp", term.binary, filepath.Join(home, "shardjob")))
	term.home = home
	term.writeFile("jobs.yaml", fmt.Sprintf(wideJobFile, itemCount, "sleep 1"))
	if user != nil {
		testbed.RunProcess(t, exec.Command("chown", "-R", fmt.Sprint(user.Uid), home))
	}

	cmd := exec.Command(prlimit, limitOption, "./shardjob", "run", "jobs.yaml", "--lease-ttl", "1m")
	cmd.Dir, cmd.SysProcAttr = home, &syscall.SysProcAttr{Credential: user}
	cmd.Env = term.withEnv("HOME="+home, "TMPDIR="+home, "GOMAXPROCS=2").env
	runner := testbed.StartProcess(t, cmd)
	term.waitForCommandOutput("wide", "jobs", "--state", "manual")
	term.requireSuccess("trigger", "wide", "--wait")
	stopRunner(t, runner)
	if count := strings.Count(term.readFile("starts"), "\n"); count != itemCount {
		t.Errorf("got %d starts, want %d", count, itemCount)
	}
	testbed.WaitUntil(t, "the removal of the temporary directories", func() bool { // a watchdog removes that of an idle group
		remaining, _ := filepath.Glob(filepath.Join(home, "shardjob-*"))
		return len(remaining) == 0
	})
}

func TestRunsQueueForFileDescriptors(t *testing.T) {
	t.Parallel()
	requireWideJobSucceeds(t, 100, "--nofile=256", nil)
}

func TestRunsQueueForProcesses(t *testing.T) {
	t.Parallel()
	if os.Geteuid() != 0 {
		t.Skip("RLIMIT_NPROC counts all processes of a user, so this test needs root to run as an unused one")
	}
	uid := uint32(1<<22 + os.Getpid())
	requireWideJobSucceeds(t, 100, "--nproc=160", &syscall.Credential{Uid: uid, Gid: uid})
}

func TestASuspendedRunnerDoesNotAttributeItsLostLeaseToEtcd(t *testing.T) {
	t.Parallel()
	term := newTerminal(t, newClusterEnv(t)...)
	term.writeFile("jobs.yaml", fmt.Sprintf(wideJobFile, 1, "true"))
	runner := term.startRunner("jobs.yaml")
	runner.Freeze()
	testbed.WaitUntil(t, "the lease to expire", func() bool {
		return len(decodeJSON[[]admin.Instance](term.requireSuccess("instances", "--json"))) == 0
	})
	runner.Thaw()
	waitForProcessOutput(t, runner, "cannot prove its lease")
	if log := runner.Output(); !strings.Contains(log, "starved of CPU or suspended") || strings.Contains(log, "does not answer") {
		t.Errorf("got a log that does not name starvation, or names etcd:\n%s", log)
	}
}

// BenchmarkOverload runs one fire of 2,000 CPU-bound scripts on the embedded etcd with default
// settings, beside an every-second job.
func BenchmarkOverload(b *testing.B) {
	const itemCount, script = 2000, "i=0; while [ $i -lt 50000 ]; do i=$((i+1)); done"
	const tickJob = `  - {name: tick, cron: "* * * * * *", misfire: run_all, shell: 'echo "$SHARDJOB_FIRE_TIME $(date -u -Ins | tr , .)" >>ticks'}`
	// The CPU limit is extrapolated from a tenth of the scripts, run directly with one for each CPU at a time.
	calibrationStart := time.Now()
	testbed.RunProcess(b, exec.Command("/bin/sh", "-c", `seq "$1" | xargs -P "$2" -n 1 /bin/sh -c "$0"`,
		script, fmt.Sprint(itemCount/10), fmt.Sprint(runtime.GOMAXPROCS(0))))
	cpuLimit := 10 * time.Since(calibrationStart)
	term := newTerminal(b)
	term.writeFile("jobs.yaml", fmt.Sprintf(wideJobFile, itemCount, script)+tickJob)
	runner := term.startRunner("jobs.yaml", "--lease-ttl", "10s")

	startTime := time.Now()
	ctx, cancel := context.WithTimeout(b.Context(), 5*time.Minute)
	defer cancel()
	if output, err := term.newCommand(ctx, "trigger", "wide", "--wait").CombinedOutput(); err != nil {
		b.Errorf("got %v, want state %s: %.500s", err, admin.Succeeded, output)
	}
	elapsed := time.Since(startTime)
	stopRunner(b, runner)

	var worstLag time.Duration
	for line := range strings.Lines(term.readFile("ticks")) {
		var times [2]time.Time
		for i, text := range strings.Fields(line) {
			if err := times[i].UnmarshalText([]byte(text)); err != nil {
				b.Fatal(err)
			}
		}
		worstLag = max(worstLag, times[1].Sub(times[0]))
	}
	b.ReportMetric(float64(strings.Count(term.readFile("starts"), "\n")), "starts")
	b.ReportMetric(float64(strings.Count(runner.Output(), "joined the namespace")-1), "lost-leases")
	b.ReportMetric(elapsed.Seconds(), "s")
	b.ReportMetric(elapsed.Seconds()/cpuLimit.Seconds(), "x-limit")
	b.ReportMetric(worstLag.Seconds(), "s-worst-lag")
	b.ReportMetric(0, "ns/op")
}

//go:build linux || darwin

package shell_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/sync/errgroup"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/runlog"
	"github.com/shardjob/shardjob/task"
	"github.com/shardjob/shardjob/task/internal/tasktest"
	"github.com/shardjob/shardjob/task/shell"
)

// TestMain lets the test binary act as a runner.
func TestMain(m *testing.M) {
	var err error
	switch args := os.Args; {
	case len(args) == 5 && args[1] == "runner":
		err = runScheduler(args[2], args[3], args[4])
	case len(args) == 4 && args[1] == "scripts":
		err = runConcurrentScripts(args[2], args[3])
	default:
		os.Exit(m.Run())
	}
	if err != nil {
		log.Fatal(err)
	}
}

func runScheduler(endpoint, namespace, script string) error {
	client, err := clientv3.New(testbed.NewClientConfig(endpoint))
	if err != nil {
		return err
	}
	store, err := runlog.Open(runlog.Config{Dir: "logs", MaxSize: 1 << 20})
	if err != nil {
		return err
	}
	sched, err := shardjob.New(shardjob.Config{
		Etcd: client, Namespace: namespace, LeaseTTL: 2 * time.Second, Middleware: []shardjob.Middleware{store.Middleware},
	})
	if err != nil {
		return err
	}
	config := shell.Config{Script: script, Secrets: map[string]task.Secret{"KEY": {Env: "RUNNER_KEY"}}}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	return errors.Join(sched.Register(shardjob.Job{Name: "job", Handler: config.Handler()}), sched.Run(ctx))
}

func startRunner(c *cluster.Cluster, dir, script string) (*cluster.Worker, *exec.Cmd) {
	cmd := exec.Command(c.Must(os.Executable()), "runner", c.Etcd.Endpoints()[0], c.Namespace, script)
	cmd.Dir, cmd.Env = dir, append(os.Environ(), "RUNNER_KEY=a-secret-to-look-for", "TMPDIR="+dir)
	return c.StartWorker(cluster.WorkerConfig{NewCommand: func(*cluster.Worker) *exec.Cmd { return cmd }}), cmd
}

// startConcurrentScripts starts a process that runs n copies of script concurrently.
func startConcurrentScripts(t testing.TB, dir string, n int, script string) *testbed.Process {
	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	cmd := exec.Command(self, "scripts", fmt.Sprint(n), script)
	cmd.Dir, cmd.Env = dir, append(os.Environ(), "TMPDIR="+dir)
	return testbed.StartProcess(t, cmd)
}

func runConcurrentScripts(count, script string) error {
	n, err := strconv.Atoi(count)
	if err != nil {
		return err
	}
	var attempts errgroup.Group
	for range n {
		attempts.Go(func() error { return shell.Config{Script: script}.Handler()(context.Background(), tasktest.NewShard()) })
	}
	return attempts.Wait()
}

func listScratchDirectories(dir string) []string {
	directories, _ := filepath.Glob(filepath.Join(dir, "shardjob-*"))
	return directories
}

// triggerJob triggers a run once the job is registered, and returns a function that waits for it.
func triggerJob(t *testing.T, c *cluster.Cluster) func() admin.Outcome {
	var request admin.Request
	testbed.WaitUntilNoError(t, "the job", func() (err error) {
		request, err = c.Admin.Trigger(t.Context(), "job", admin.TriggerOptions{ID: "once"})
		return err
	})
	return func() admin.Outcome { return c.WaitForOutcome(request) }
}

// filterAlive returns the pids of the processes that exist and are not zombies.
func filterAlive(pids []string) []string {
	return slices.DeleteFunc(slices.Clone(pids), func(pid string) bool {
		if runtime.GOOS == "linux" {
			stat := tasktest.ReadFile("/proc/" + pid + "/stat")
			return stat == "" || strings.Contains(stat, ") Z ") || strings.Contains(stat, ") X ")
		}
		state, _ := exec.Command("ps", "-o", "stat=", "-p", pid).Output()
		return len(state) == 0 || state[0] == 'Z'
	})
}

// buildFailoverScript has a first attempt that writes "first" until it is killed, and a second that writes "second"
// and waits for the file "go".
func buildFailoverScript() (script string, processes int) {
	script, processes = buildProcessTreeScript()
	return `if $SHARDJOB_RECOVERED; then
			echo "second $SHARDJOB_CHECKPOINT" >>lines; until [ -e go ]; do sleep 0.05; done; exit
		fi
		"$SHARDJOB_CTL" checkpoint half
		` + script + `while :; do echo first >>lines; sleep 0.1; done`, processes
}

func assertNoOverlap(t *testing.T, dir string, first []string, wait func() admin.Outcome) {
	t.Helper()
	lines := func() string { return tasktest.ReadFile(filepath.Join(dir, "lines")) }
	testbed.WaitUntil(t, "the second attempt", func() bool { return strings.Contains(lines(), "second") })
	if remaining := filterAlive(first); len(remaining) > 0 {
		t.Errorf("%v of %v run concurrently with the second attempt", remaining, first)
	}
	if err := os.WriteFile(filepath.Join(dir, "go"), nil, 0o600); err != nil {
		t.Fatal(err)
	}
	if outcome := wait(); outcome.State != admin.Succeeded || !strings.HasSuffix(lines(), "second half\n") {
		t.Errorf("the run %s, and wrote:\n%s", outcome.State, lines())
	}
}

func TestNoProcessOutlivesARunnerThatIsKilled(t *testing.T) {
	t.Parallel()
	c, dir := cluster.New(t), t.TempDir()
	script, processes := buildFailoverScript()
	first, _ := startRunner(c, dir, script)
	wait := triggerJob(t, c)
	pids := waitForPIDs(t, dir, processes)
	startRunner(c, dir, script)
	first.Kill()
	assertNoOverlap(t, dir, pids, wait)
	testbed.WaitUntil(t, "the removal of the temporary directories", func() bool { return len(listScratchDirectories(dir)) == 0 })
}

func TestLeaseLossShortensTheGracePeriod(t *testing.T) {
	t.Parallel()
	c, dir := cluster.New(t), t.TempDir()
	script, processes := buildFailoverScript()
	job := shardjob.Job{Name: "job", Handler: shell.Config{Script: script, Dir: dir, Grace: 2 * testbed.WaitTimeout}.Handler()}
	first := c.Start(shardjob.Config{LeaseTTL: cluster.ShortTTL, DrainTimeout: time.Millisecond}, job)
	wait := triggerJob(t, c)
	pids := waitForPIDs(t, dir, processes)
	first.Crash() // the drain's timeout cancels the attempt, and the lease is lost later
	c.Start(shardjob.Config{}, job)
	assertNoOverlap(t, dir, pids, wait)
}

func TestLargeOutputIsBoundedAndKeepsTheLease(t *testing.T) {
	t.Parallel()
	c, dir := cluster.New(t), t.TempDir()
	process, cmd := startRunner(c, dir, `echo start; head -c 50000000 /dev/zero
		yes "$(printf 'not \377\376 text')" | head -c 450000000; echo; echo "end $KEY $SHARDJOB_RECOVERED"`)
	if outcome := triggerJob(t, c)(); outcome.State != admin.Succeeded {
		t.Fatalf("got %+v", outcome)
	}
	process.Terminate()
	process.Wait()
	files, _ := filepath.Glob(filepath.Join(dir, "logs", "*"))
	if len(files) != 1 {
		t.Fatalf("want one attempt, got %v", files)
	}
	kept := tasktest.ReadFile(files[0])
	if len(kept) > 1<<20 || !strings.HasPrefix(kept, "start\n") || !strings.Contains(kept, " bytes cut]") || !strings.HasSuffix(kept, "end [secret] false\n") {
		t.Errorf("the log has %d bytes and ends with %q", len(kept), kept[max(0, len(kept)-40):])
	}
	if peak := cmd.ProcessState.SysUsage().(*syscall.Rusage).Maxrss; runtime.GOOS == "linux" && peak > 250<<10 {
		t.Errorf("the runner took %d KiB", peak)
	}
}

func TestExitCodesDecideTheRun(t *testing.T) {
	t.Parallel()
	c, dir := cluster.New(t), t.TempDir()
	config := shell.Config{
		Script: `printf . >>$SHARDJOB_PARAMETER; echo private-output >&2; exit $SHARDJOB_PARAMETER`,
		Dir:    dir, Skip: []int{75}, NoRetry: []int{64},
	}
	c.Start(shardjob.Config{}, shardjob.Job{Name: "job", Handler: config.Handler(), Retry: shardjob.Retry{Max: 2, Delay: time.Millisecond}})
	for code, want := range map[string]string{"0": "succeeded .", "1": "failed ...", "64": "failed .", "75": "skipped ."} {
		outcome := c.Trigger("job", admin.TriggerOptions{Parameter: code})
		if got := fmt.Sprint(outcome.State, " ", tasktest.ReadFile(filepath.Join(dir, code))); got != want {
			t.Errorf("exit %s: got %q, want %q", code, got, want)
		}
	}
	stored, err := c.Etcd.Get(t.Context(), c.Key(""), clientv3.WithPrefix())
	if err != nil {
		t.Fatal(err)
	}
	if all := fmt.Sprint(stored.Kvs); strings.Contains(all, "private-output") || !strings.Contains(all, "exit status 64") {
		t.Errorf("etcd holds the output, or lacks the status: %s", all)
	}
}

func TestKillingARunnerKillsOnlyItsOwnScripts(t *testing.T) {
	t.Parallel()
	const scripts = 8
	dir, otherDir := t.TempDir(), t.TempDir()
	script, size := buildProcessTreeScript()
	tasktest.Start(t, shell.Config{Script: script + "wait", Dir: otherDir}, tasktest.NewShard())
	runner := startConcurrentScripts(t, dir, scripts, script+"wait")
	pids, others := waitForPIDs(t, dir, scripts*size), waitForPIDs(t, otherDir, size)
	runner.Kill()
	testbed.WaitUntil(t, "the end of the scripts and their directories", func() bool {
		return len(filterAlive(pids)) == 0 && len(listScratchDirectories(dir)) == 0
	})
	if remaining := filterAlive(others); len(remaining) != size {
		t.Errorf("of another runner's %v, only %v are left", others, remaining)
	}
}

package pressure

import (
	"os"
	"os/exec"
	"slices"
	"testing"
	"time"

	"github.com/shardjob/shardjob/internal/model/admission"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

func TestACommandIsRunnableWhileADescendantIs(t *testing.T) {
	t.Parallel()
	busy := testbed.StartProcess(t, exec.Command("/bin/sh", "-c", "(while :; do :; done) & echo started; wait"))
	sleeping := testbed.StartProcess(t, exec.Command("/bin/sh", "-c", "sleep 600 & echo started; wait"))
	for _, p := range []*testbed.Process{busy, sleeping} {
		testbed.WaitUntil(t, "the child to start", func() bool { return p.Stdout() != "" })
		command := TrackCommand(false)
		defer command.Untrack()
		command.SetPID(p.PID())
	}
	testbed.WaitUntil(t, "one of two commands to be runnable", func() bool {
		runnable, total := commands.countRunnable(time.Now())
		return runnable == 1 && total == 2 && isCommandRunnable(busy.PID(), time.Time{})
	})
}

func TestAProcessInANestedPIDNamespaceCountsAsAContainer(t *testing.T) {
	t.Parallel()
	unshare := testbed.RequireProgram(t, "unshare")
	if output, err := exec.Command(unshare, "--pid", "--fork", "true").CombinedOutput(); err != nil {
		t.Skipf("this user cannot create a PID namespace: %s", output)
	}
	since := time.Now()
	testbed.StartProcess(t, exec.Command(unshare, "--pid", "--kill-child", "/bin/sh", "-c", "while :; do :; done"))
	testbed.WaitUntil(t, "the process to be counted", func() bool { return countRunnableContainers(since) > 0 })
	if count := countRunnableContainers(time.Now().Add(time.Hour)); count != 0 {
		t.Errorf("got %d containers that started in the future, want 0", count)
	}
}

func TestOpenDescriptorsAreCounted(t *testing.T) {
	t.Parallel()
	const count = 100
	for range count {
		file, err := os.Open(os.DevNull)
		if err != nil {
			t.Fatal(err)
		}
		defer file.Close()
	}
	if usage := readDescriptorUsage(); usage.Used < count || usage.Used > usage.Limit {
		t.Errorf("got %+v, want at least %d used", usage, count)
	}
}

func TestReservationsCountUntilTheyExceedTheReading(t *testing.T) {
	t.Parallel()
	used, now := 10, time.Now()
	m := usageMeter{read: func() admission.Usage { return admission.Usage{Used: used, Limit: 1000} }, perRun: 8}
	for _, step := range []struct{ used, reserved, want int }{{10, 0, 10}, {20, 80, 90}, {200, 80, 200}} {
		used, now = step.used, now.Add(time.Hour)
		if got := m.measure(now, 0, step.reserved).Used; got != step.want {
			t.Errorf("got %d for %+v", got, step)
		}
	}
}

func TestEveryAncestorCgroupIsListed(t *testing.T) {
	t.Parallel()
	got := listPIDCgroups("8:pids:/jobs\n4:memory:/other\n0::/system.slice/app.service")
	want := []string{
		"/sys/fs/cgroup/pids/jobs", "/sys/fs/cgroup/pids",
		"/sys/fs/cgroup/system.slice/app.service", "/sys/fs/cgroup/system.slice", "/sys/fs/cgroup",
	}
	if !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

//go:build linux

package container_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/task"
	"github.com/shardjob/shardjob/task/container"
	"github.com/shardjob/shardjob/task/internal/tasktest"
)

// infiniteLoop runs as process 1 with no signal handler, so it ignores SIGTERM.
const infiniteLoop = "echo started; while :; do sleep 1; done"

// TestMain lets the test binary act as a runner.
func TestMain(m *testing.M) {
	if len(os.Args) == 3 && os.Args[1] == "runner" {
		log.Fatal(newScriptConfig(os.Args[2], infiniteLoop).Handler()(context.Background(), &shardjob.Shard{}))
	}
	os.Exit(m.Run())
}

func newScriptConfig(engine, text string) container.Config {
	return container.Config{
		Engine: engine, Image: "localhost/busybox", Command: []string{"/bin/sh", "-c", text}, Network: "none",
		Options: append([]string{"--pull=never"}, testbed.PodmanLimits...),
	}
}

// newEngine returns a podman with storage of its own, which holds one image made of busybox.
func newEngine(t *testing.T) string {
	engine := testbed.NewPodman(t)
	setup := exec.Command("/bin/sh", "-ec", `
		mkdir -p image/bin; cp "$2" image/bin/busybox
		for name in sh cat sleep; do ln -s busybox image/bin/$name; done
		tar -C image -cf image.tar .; "$1" import image.tar localhost/busybox`, "sh", engine, testbed.RequireProgram(t, "busybox"))
	setup.Dir = filepath.Dir(engine)
	testbed.RunProcess(t, setup)
	return engine
}

func listContainers(t *testing.T, engine string) string {
	return testbed.RunProcess(t, exec.Command(engine, "ps", "--all", "--format={{.Names}} {{.Status}}"))
}

func TestAContainerGetsItsFactsSecretsAndLimits(t *testing.T) {
	t.Parallel()
	engine, s, dir := newEngine(t), tasktest.NewShard(), t.TempDir()
	s.Parameter = "a\n$(b)"
	config := newScriptConfig(engine, `echo "$SHARDJOB_ITEM $SHARDJOB_PARAMETER $HOME $KEY ${#KEY}"; echo made >file; cd /sys/fs/cgroup
		cat memory.max cpu.max memory/memory.limit_in_bytes cpu/cpu.cfs_quota_us 2>/dev/null; exit 9`)
	config.CPUs, config.Memory, config.Volumes, config.Dir = 0.5, "32 MiB", []string{dir + ":/data"}, "/data"
	config.Env, config.Secrets = map[string]string{"HOME": "/data"}, map[string]task.Secret{"KEY": tasktest.NewSecret(t, "hunter22")}
	log, err := tasktest.Run(t, config, s)
	if fmt.Sprint(err) != "exit status 9" || !strings.Contains(log, "2 a\n$(b) /data [secret] 8\n33554432\n50000") {
		t.Errorf("got %q, %v", log, err)
	}
	if got := tasktest.ReadFile(filepath.Join(dir, "file")); got != "made\n" {
		t.Errorf("the volume has %q", got)
	}

	if _, err := tasktest.Run(t, newScriptConfig(engine, "true"), s); err != nil {
		t.Error(err)
	}
	config.Image = "localhost/absent"
	_, err = tasktest.Run(t, config, s)
	tasktest.AssertError(t, err, "could not run the container")
	if remaining := listContainers(t, engine); remaining != "" {
		t.Errorf("left behind: %s", remaining)
	}
}

func TestAStopEndsTheContainer(t *testing.T) {
	t.Parallel()
	engine := newEngine(t)
	handlesTerm, ignoresTerm := newScriptConfig(engine, "trap 'echo goodbye; exit' TERM;"+infiniteLoop), newScriptConfig(engine, infiniteLoop)
	handlesTerm.Grace, ignoresTerm.Grace = time.Hour, 100*time.Millisecond
	handlesTerm.Secrets = map[string]task.Secret{"KEY": tasktest.NewSecret(t, "hunter22")}
	for want, config := range map[string]container.Config{"goodbye": handlesTerm, "started": ignoresTerm} {
		attempt := tasktest.Start(t, config, tasktest.NewShard())
		attempt.WaitForLog("started")
		commands, _ := filepath.Glob("/proc/[0-9]*/cmdline")
		for _, path := range commands {
			if line := tasktest.ReadFile(path); strings.Contains(line, engine[:len(engine)-len("podman")]) && strings.Contains(line, "hunter22") {
				t.Errorf("the secret shows in %q", line)
			}
		}
		attempt.Cancel(shardjob.ErrStopped)
		if log, err := attempt.Wait(); !errors.Is(err, shardjob.ErrStopped) || !strings.Contains(log, want) {
			t.Errorf("got %q, %v", log, err)
		}
		if remaining := listContainers(t, engine); remaining != "" {
			t.Errorf("left behind: %s", remaining)
		}
	}
}

func TestNoContainerOutlivesARunnerThatIsKilled(t *testing.T) {
	t.Parallel()
	engine := newEngine(t)
	runner := testbed.StartProcess(t, exec.Command(os.Args[0], "runner", engine))
	testbed.WaitUntil(t, "the container", func() bool { return strings.Contains(runner.Output(), "line=started") })
	runner.Kill()
	testbed.WaitUntil(t, "its removal", func() bool { return listContainers(t, engine) == "" })
}

func TestValidate(t *testing.T) {
	t.Parallel()
	tasktest.AssertInvalidFields(t, container.Config{Image: "--privileged", CPUs: -1, Memory: "512", Options: []string{"-itd", "--dns=::1"}},
		"image", "cpus", "memory", "options")
}

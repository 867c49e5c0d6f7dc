package main

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/shardjob/shardjob/internal/testing/testbed"
)

func requireRoot(t *testing.T) {
	t.Helper()
	if os.Geteuid() != 0 {
		t.Skip("this test requires root")
	}
}

// getLogAttribute waits until the process has logged key=value, and returns the first value.
func getLogAttribute(t *testing.T, process *testbed.Process, key string) string {
	t.Helper()
	waitForProcessOutput(t, process, " "+key+"=")
	return regexp.MustCompile(` ` + key + `="?([^\s"]+)`).FindStringSubmatch(process.Output())[1]
}

// listTCPListeners returns the ports on which the process listens.
func listTCPListeners(t *testing.T, process *testbed.Process) (ports []string) {
	t.Helper()
	descriptors, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", process.PID()))
	var targets []string
	for _, descriptor := range descriptors {
		target, _ := os.Readlink(descriptor) // it may have been closed
		targets = append(targets, target)
	}
	for _, table := range []string{"/proc/net/tcp", "/proc/net/tcp6"} {
		rows, _ := os.ReadFile(table) // IPv6 may be disabled
		for row := range strings.Lines(string(rows)) {
			const addressColumn, stateColumn, inodeColumn, listenState = 1, 3, 9, "0A"
			if fields := strings.Fields(row); fields[stateColumn] == listenState && slices.Contains(targets, "socket:["+fields[inodeColumn]+"]") {
				_, hexPort, _ := strings.Cut(fields[addressColumn], ":")
				port, _ := strconv.ParseInt(hexPort, 16, 32)
				ports = append(ports, fmt.Sprint(port))
			}
		}
	}
	return ports
}

func TestEmbeddedEtcdOpensNoTCPPortByDefault(t *testing.T) {
	t.Parallel()
	requireRoot(t)                                                       // to list the runner's file descriptors
	term := newTerminal(t, "HTTPS_PROXY=http://"+testbed.ReserveAddr(t)) // which gRPC must not use for a socket
	term.writeFile("jobs.yaml", "jobs: [{name: purge, shell: echo}]")
	runner := term.startRunner("jobs.yaml")
	if ports := listTCPListeners(t, runner); len(ports) != 1 || !strings.HasSuffix(getLogAttribute(t, runner, "url"), ":"+ports[0]) {
		t.Fatalf("the runner listens on the TCP ports %v, want only the console's", ports)
	}
	testbed.RunEtcdctl(t, []string{getLogAttribute(t, runner, "endpoints")}, "put", "/shardjob/default/config/purge/paused", "true")
	term.waitForCommandOutput("paused", "jobs")
}

func TestRunnerCreatesOnlyPrivateFiles(t *testing.T) {
	t.Parallel()
	term := newTerminal(t)
	term.writeFile("jobs.yaml", "jobs: [{name: ping, shell: echo output}]\nhistory: {driver: sqlite, file: runs.db}")
	term.startRunner("jobs.yaml", "--data-dir", "data")
	term.requireSuccess("trigger", "ping", "--wait")
	waitForHistoryRow(t, "sqlite", "file:"+term.home+"/runs.db?mode=ro")
	err := filepath.Walk(term.home, func(path string, info fs.FileInfo, err error) error {
		if err == nil && path != term.home && info.Mode().Perm()&0o077 != 0 && !strings.HasSuffix(path, ".snap") {
			t.Errorf("%s has mode %v, want no access for other users", path, info.Mode())
		}
		if os.IsNotExist(err) { // a temporary file
			return nil
		}
		return err
	})
	if err != nil {
		t.Error(err)
	}
}

func TestTasksInheritNoCredentialsOrOtherSecrets(t *testing.T) {
	t.Parallel()
	unused := "http://" + testbed.ReserveAddr(t)
	term := newTerminal(t, "SHARDJOB_HTTP_TOKEN=0123456789abcdef", "SHARDJOB_PASSWORD_FILE=password", "SHARDJOB_USER=operator",
		"OWN_SOURCE=own-value", "SHELL_SECRET=shell-value", "HTTP_SECRET=http-value", "ALERT_SECRET="+unused, "PLAIN=plain-value")
	term.writeFile("password", "etcd-password")
	// The watchdog leads the task's process group.
	term.writeFile("jobs.yaml", `
jobs:
  - name: dump
    shell:
      script: env >task.env; cat /proc/$(cut -d' ' -f5 /proc/$$/stat)/environ >watchdog.env
      secrets: {OWN: {env: OWN_SOURCE}}
  - {name: other, shell: {script: echo, secrets: {KEY: {env: SHELL_SECRET}}}}
  - {name: call, http: {url: "`+unused+`", bearer: {env: HTTP_SECRET}}}
alerts: [{name: ops, jobs: call, webhook: {url: {env: ALERT_SECRET}}}]`)
	term.startRunner("jobs.yaml")
	term.requireSuccess("trigger", "dump", "--wait")
	for _, name := range []string{"SHARDJOB_HTTP_TOKEN", "SHARDJOB_PASSWORD_FILE", "SHARDJOB_USER", "SHELL_SECRET", "HTTP_SECRET", "ALERT_SECRET"} {
		for _, file := range []string{"task.env", "watchdog.env"} {
			if strings.Contains(term.readFile(file), name+"=") {
				t.Errorf("%s contains %s", file, name)
			}
		}
	}
	if got := term.readFile("task.env"); !strings.Contains(got, "OWN=own-value") || !strings.Contains(got, "PLAIN=plain-value") {
		t.Errorf("the task's environment lacks OWN or PLAIN:\n%s", got)
	}
}

func TestTaskUnderAnotherUserStartsFromACleanEnvironment(t *testing.T) {
	t.Parallel()
	requireRoot(t)
	term := newTerminal(t, "UNDECLARED_KEY=undeclared-value", "OWN_SOURCE=own-value")
	term.writeFile("jobs.yaml", "jobs: [{name: dump, shell: {script: env, user: nobody, dir: /, env: {MODE: full}, secrets: {OWN: {env: OWN_SOURCE}}}}]")
	term.startRunner("jobs.yaml")
	term.requireSuccess("trigger", "dump", "--wait")
	got := term.requireSuccess("logs", "dump").requireOutput("USER=nobody", "PATH=", "MODE=full", "OWN=[secret]", "SHARDJOB_JOB=dump").stdout
	if strings.Contains(got, "UNDECLARED_KEY") || strings.Contains(got, "OWN_SOURCE") {
		t.Errorf("the task inherited the runner's environment:\n%s", got)
	}
}

func TestTaskOfAnUnprivilegedRunnerCannotReadItsEnvironment(t *testing.T) {
	t.Parallel()
	term := newTerminal(t, "SHARDJOB_HTTP_TOKEN=0123456789abcdef")
	term.writeFile("jobs.yaml", `jobs: [{name: inspect, cron: "* * * * * *", shell: 'wc -c /proc/$PPID/environ; echo inspected'}]`)
	cmd := term.newCommand(t.Context(), "run", "jobs.yaml")
	if os.Geteuid() == 0 {
		const nobodyID = 65534
		term.runScript(fmt.Sprintf("cp '%s' shardjob; chmod a+x ..; chown -R %d .", term.binary, nobodyID))
		cmd.Path, cmd.SysProcAttr = "./shardjob", &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: nobodyID, Gid: nobodyID}}
	}
	runner := testbed.StartProcess(t, cmd)
	if waitForProcessOutput(t, runner, "inspected"); !strings.Contains(runner.Output(), "Permission denied") {
		t.Errorf("the task could open the runner's environment:\n%s", runner.Output())
	}
}

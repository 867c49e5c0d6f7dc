//go:build unix

package main

import (
	"database/sql"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"syscall"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

var endpointPattern = regexp.MustCompile(`endpoints=(\S+)`)

func TestCommandsFindTheLocalRunner(t *testing.T) {
	t.Parallel()
	term := newTerminal(t)
	term.requireExitCode(4, "jobs").requireOutput("--endpoints", filepath.Join(term.home, ".local/state/shardjob/running"))
	term.writeFile("a.yaml", "jobs: [{name: first, shell: echo hello}]")
	term.writeFile("b.yaml", "jobs: [{name: second, shell: echo hello}]")
	_, port, _ := strings.Cut(testbed.ReserveAddr(t), ":")
	first := term.startRunner("a.yaml", "--etcd-port", port)
	term.requireExitCode(1, "run", "a.yaml").requireOutput(`another "shardjob run"`)
	term.requireExitCode(4, "jobs", "--namespace", "other").requireOutput("a.yaml")

	second := term.withEnv("SHARDJOB_NAMESPACE=other").startRunner("b.yaml")
	term.requireExitCode(2, "jobs").requireOutput("a.yaml", "b.yaml", "--endpoints 127.0.0.1:", "--endpoints unix:///")
	term.requireSuccess("jobs", "--namespace", "other").requireOutput("second")
	second.Kill()
	term.withEnv("SHARDJOB_NAMESPACE=third").startRunner("b.yaml").Kill()
	term.requireSuccess("trigger", "first", "--wait")
	term.requireSuccess("pause", "first")

	// A wait survives a restart of etcd.
	term.requireSuccess("trigger", "first", "--at", "in 1h", "--id", "later")
	waiting := term.startProcess("trigger", "first", "--id", "later", "--wait")
	waitForProcessOutput(t, waiting, "already stored")
	stopRunner(t, first)
	term.requireExitCode(4, "jobs")
	term.startRunner("a.yaml", "--etcd-port", port)
	term.requireSuccess("stop", "first", "--request", "later")
	if waiting.Wait() != 1 {
		t.Errorf("the wait exited with %d", waiting.Wait())
	}
	term.requireSuccess("jobs").requireOutput("paused")
	term.requireSuccess("logs", "first").requireOutput("hello")

	err := filepath.WalkDir(filepath.Join(term.home, ".local/state/shardjob"), func(path string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.IsDir() {
			return err
		}
		info, err := entry.Info()
		if err == nil && info.Mode().Perm()&0o077 != 0 {
			t.Errorf("%s has the mode %v", path, info.Mode())
		}
		return err
	})
	if err != nil {
		t.Error(err)
	}
}

func TestReload(t *testing.T) {
	const flow = "\nworkflows: [{name: flow, steps: [{name: slow, shell: '" + blockingScript + "'}%s]}]"
	term, runner := startClusterRunner(t, "jobs: [{name: kept, shell: echo one}, {name: dropped, shell: echo}]"+fmt.Sprintf(flow, ", {name: old, after: slow, shell: echo}"))
	term.requireSuccess("trigger", "flow", "--id", "open")
	term.waitForStarts("false\n")
	reload := func(file, message string) {
		term.writeFile("jobs.yaml", file)
		runner.Signal(syscall.SIGHUP)
		waitForProcessOutput(t, runner, message)
	}
	reload("jobs: [{name: kept, shell: echo two}, {name: added, shel: echo}]", `jobs.yaml:1: job \"added\": unknown key`)
	reload("", "the file is empty")
	reload("jobs: [{name: kept, shell: echo two}]\nalerts: [{name: ops, webhook: {url: {env: UNSET}}}]", "UNSET")
	term.requireSuccess("trigger", "kept", "--wait")
	term.requireSuccess("logs", "kept").requireOutput("one")
	term.requireExitCode(3, "status", "added")

	reload("jobs: [{name: kept, shell: echo two}, {name: added, shell: echo}]"+fmt.Sprintf(flow, ""), "msg=reloaded")
	term.requireSuccess("trigger", "kept", "--wait")
	term.requireSuccess("logs", "kept").requireOutput("two")
	term.waitForCommandOutput("manual", "jobs", "added")
	term.waitForCommandOutput("orphaned", "jobs", "dropped")

	term.requireSuccess("pause", "flow")
	term.waitForCommandOutput("pending: the workflow is paused", "workflow", "status", "flow")
	term.requireSuccess("resume", "flow")

	// The open run continues, and still runs the step that was removed from the file.
	term.writeFile("go", "")
	term.requireSuccess("wait", "flow", "open")
	term.waitForStarts("false\n")
	term.requireSuccess("runs", "flow.old").requireOutput("succeeded")
	term.waitForCommandOutput("orphaned", "jobs", "flow.old")
}

func TestReloadKeepsAStepOfTheActiveGraph(t *testing.T) {
	const flow = "workflows: [{name: flow, steps: [{name: first, shell: echo}%s]}]"
	term, runner := startClusterRunner(t, fmt.Sprintf(flow, ", {name: old, after: first, shell: echo}"))
	term.writeFile("other.yaml", fmt.Sprintf(flow, ", {name: old, after: first, remote: true}"))
	term.startRunner("other.yaml")
	term.waitForCommandOutput(`"instances":2`, "status", "flow", "--json")
	term.writeFile("jobs.yaml", fmt.Sprintf(flow, ""))
	runner.Signal(syscall.SIGHUP)
	waitForProcessOutput(t, runner, "msg=reloaded")
	if strings.Contains(runner.Output(), "removed from the file") {
		t.Fatal("the step was dropped while the other runner's graph is active")
	}
	term.requireSuccess("trigger", "flow", "--wait")
	term.requireSuccess("runs", "flow.old").requireOutput("succeeded")
}

func TestFirstSignalDrainsAndSecondCancelsRuns(t *testing.T) {
	t.Parallel()
	term := newTerminal(t, append(newClusterEnv(t), "SHARDJOB_DRAIN_TIMEOUT=1h")...)
	term.writeFile("jobs.yaml", "jobs: [{name: slow, shell: '"+blockingScript+"'}]")
	drain := func(runner *testbed.Process, starts string) {
		term.waitForStarts(starts)
		runner.Terminate()
		waitForProcessOutput(t, runner, "waiting for runs to finish")
	}
	runner := term.startRunner("jobs.yaml")
	term.requireSuccess("trigger", "slow", "--id", "s")
	drain(runner, "false\n")
	stopRunner(t, runner)

	runner = term.startRunner("jobs.yaml")
	drain(runner, "false\ntrue\n")
	if term.writeFile("go", ""); runner.Wait() != 0 {
		t.Errorf("the runner exited with %d", runner.Wait())
	}
	term.requireSuccess("wait", "slow", "s")
}

func TestLogsFollowARunThroughAFailover(t *testing.T) {
	t.Parallel()
	const token = "SHARDJOB_HTTP_TOKEN=0123456789abcdef"
	env := newClusterEnv(t)
	term, otherUser := newTerminal(t, append(env, token)...), newTerminal(t, env...)
	term.writeFile("jobs.yaml", "jobs: [{name: slow, shell: '"+blockingScript+"'}]")
	term.withEnv("SHARDJOB_HTTP_TOKEN=").requireExitCode(2, "run", "jobs.yaml", "--listen", "0.0.0.0:0").requireOutput("SHARDJOB_HTTP_TOKEN")
	first := term.startRunner("jobs.yaml")
	term.requireSuccess("trigger", "slow", "--id", "s")
	follower := otherUser.withEnv(token).startProcess("logs", "slow", "--request", "s", "--follow")
	waitForProcessOutput(t, follower, "started")
	otherUser.requireExitCode(1, "logs", "slow").requireOutput("token is missing or wrong")

	term.startRunner("jobs.yaml")
	first.Kill()
	term.waitForStarts("false\ntrue\n")
	term.writeFile("go", "")
	follower.Wait()
	if got := follower.Stdout(); strings.Count(got, "started") != 2 || strings.Count(got, "finished") != 1 {
		t.Errorf("the follower printed:\n%s", follower.Output())
	}
	if runs := decodeJSON[[]admin.Run](term.requireSuccess("runs", "slow", "--json")); len(runs) != 1 || !runs[0].Recovered || runs[0].State != admin.Succeeded {
		t.Errorf("runs = %+v", runs)
	}
}

func TestAlertsAndHistoryKeepSecretsOutOfEtcd(t *testing.T) {
	t.Parallel()
	var received sync.Map
	server := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		received.Store(r.URL.Path, r.Header.Get("Authorization")+string(body))
	}))
	defer server.Close()
	got := func(path, substring string) bool {
		text, _ := received.Load(path)
		return strings.Contains(fmt.Sprint(text), substring)
	}
	env := newClusterEnv(t)
	term := newTerminal(t, append(env, "HOOK="+server.URL+"/private-hook", "API_KEY=private-key")...)
	term.writeFile("jobs.yaml", `
jobs:
  - {name: broken, shell: {script: 'echo private-script $KEY $HOOK; exit 1', env: {A: private-value}, secrets: {KEY: {env: API_KEY}}}}
  - {name: ping, http: {url: "`+server.URL+`/private-path", bearer: {env: API_KEY}}}
alerts: [{name: ops, kinds: failure, repeat: 1s, webhook: {url: {env: HOOK}}}]
history: {driver: sqlite, file: "./my runs?.db"}`)
	runner := term.startRunner("jobs.yaml")
	term.requireSuccess("trigger", "ping", "--wait")
	if !got("/private-path", "Bearer private-key") {
		t.Error("the HTTP task did not send its token")
	}
	testbed.WaitUntil(t, "an alert", func() bool { // a new route starts with the next fire
		term.requireExitCode(1, "trigger", "broken", "--wait")
		return got("/private-hook", `"job":"broken"`)
	})
	testbed.WaitUntil(t, "the database", func() bool { return term.readFile("my runs?.db") != "" })
	waitForHistoryRow(t, "sqlite", "file:"+term.home+"/my%20runs%3F.db")

	logs := term.requireSuccess("logs", "broken").requireOutput("private-script").stdout + runner.Output()
	if strings.Contains(logs, "private-key") || strings.Contains(logs, "private-hook") {
		t.Errorf("a secret is in a log:\n%s", logs)
	}
	stored, err := testbed.GetSharedEtcd(t).NewClient(t).Get(t.Context(), "/shardjob/"+strings.TrimPrefix(env[1], "SHARDJOB_NAMESPACE=")+"/", clientv3.WithPrefix())
	if err != nil || len(stored.Kvs) == 0 {
		t.Fatalf("no keys were read: %v", err)
	}
	for _, kv := range stored.Kvs {
		if strings.Contains(string(kv.Value), "private") {
			t.Errorf("%s holds %s", kv.Key, kv.Value)
		}
	}
}

func TestAlertsAreMailed(t *testing.T) {
	server := testbed.StartMailpit(t)
	term, _ := startClusterRunner(t, fmt.Sprintf(`
jobs: [{name: broken, shell: exit 7}]
alerts: [{name: ops, mail: {smtp: {host: %s, port: %d, tls: none, from: jobs@example.com}, to: ops@example.com}}]`, server.Host, server.Port))
	testbed.WaitUntil(t, "a mail", func() bool { // a new route starts with the next fire
		term.requireExitCode(1, "trigger", "broken", "--wait")
		return len(server.Messages()) > 0
	})
	if mail := server.Messages()[0]; !strings.Contains(mail.Subject, "broken") || !strings.Contains(mail.Text, "exit status 7") {
		t.Errorf("got %+v", mail)
	}
}

func waitForHistoryRow(t *testing.T, driver, dsn string) {
	t.Helper()
	db, err := sql.Open(driver, dsn)
	if err != nil {
		t.Fatal(err)
	}
	defer db.Close()
	testbed.WaitUntilNoError(t, "the run's row", func() error {
		return db.QueryRow("SELECT job FROM shardjob_runs WHERE job = 'ping' AND state = 'succeeded'").Scan(new(string))
	})
}

func TestSQLTasksAndHistoryOnRealDatabases(t *testing.T) {
	t.Parallel()
	for _, db := range []struct {
		name, driver, mark string
		start              func(testing.TB) string
	}{
		{"postgres", "pgx", "$1", func(t testing.TB) string { return testbed.StartPostgres(t) }},
		{"mysql", "mysql", "?", testbed.StartMariaDB},
	} {
		t.Run(db.name, func(t *testing.T) {
			t.Parallel()
			dsn := db.start(t)
			term := newTerminal(t, newClusterEnv(t)...)
			term.writeFile("dsn", dsn+"\n")
			term.writeFile("jobs.yaml", "history: &db {driver: "+db.name+", dsn: {file: dsn}}\njobs: [{name: ping, sql: {<<: *db, query: SELECT 1}}]"+`
workflows:
  - name: flow
    steps:
      - {name: first, shell: '"$SHARDJOB_CTL" output "it''s"'}
      - {name: second, after: first, shell: "true"}
      - {name: third, after: second, sql: {<<: *db, args: [output_first], query: "SELECT 1 FROM (SELECT 'it''s' AS s) t WHERE s = `+db.mark+`"}}`)
			term.startRunner("jobs.yaml")
			term.requireSuccess("trigger", "ping", "--wait")
			waitForHistoryRow(t, db.driver, dsn)
			term.requireSuccess("trigger", "flow", "--wait")
			term.requireSuccess("logs", "flow.third").requireOutput("statement 1: 1 row")
		})
	}
}

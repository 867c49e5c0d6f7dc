//go:build unix

package main

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/shardjob/shardjob/alert"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

func TestLogsOfACrashedStandaloneRunner(t *testing.T) {
	t.Parallel()
	term := newTerminal(t)
	term.writeFile("jobs.yaml", `jobs: [{name: report, shards: 2, shell: 'echo "part $SHARDJOB_ITEM of $SHARDJOB_PARAMETER"'},
  {name: pay, at_most_once: true, shell: '`+blockingScript+`'}]`)
	runner := term.startRunner("jobs.yaml")
	for _, id := range []string{"first", "second"} {
		term.requireSuccess("trigger", "report", "--id", id, "--parameter", id, "--wait")
	}
	term.requireSuccess("trigger", "pay")
	term.waitForCommandOutput("started", "logs", "pay")
	runner.Kill()
	runner.Wait()
	if got := term.requireSuccess("logs", "report"); got.stdout != "[item 0] part 0 of second\n[item 1] part 1 of second\n" {
		t.Errorf("%v", got)
	}
	_, directory, _ := strings.Cut(runner.Output(), "data_dir=")
	directory = strings.Fields(directory)[0]
	other := newTerminal(t)
	if got := other.requireSuccess("logs", "report", "--data-dir", directory, "--request", "first", "--items", "1"); got.stdout != "[item 1] part 1 of first\n" {
		t.Errorf("%v", got)
	}
	other.requireExitCode(4, "logs", "report").requireOutput("--data-dir")
	other.requireExitCode(3, "logs", "unknown", "--data-dir", directory).requireOutput("no matching log")
	other.requireExitCode(3, "logs", "report", "--data-dir", other.home).requireOutput("not a readable data directory")
	other.requireExitCode(2, "run", "jobs.yaml", "--log-store", "s3://logs").requireOutput("SHARDJOB_LOG_STORE_SECRET_KEY")
	other.requireExitCode(2, "run", "jobs.yaml", "--log-store", "http://127.0.0.1/logs").requireOutput("--log-store-endpoint")

	term.startRunner("jobs.yaml")
	term.waitForCommandOutput("interrupted", "runs", "pay")
	term.requireSuccess("logs", "pay").requireOutput("started\n")
}

func TestLogsOfAStoppedRunnerAreReadFromS3(t *testing.T) {
	t.Parallel()
	server, env := testbed.StartMinio(t), newClusterEnv(t)
	storeEnv := []string{
		"SHARDJOB_LOG_STORE=s3://" + server.Bucket + "/team", "SHARDJOB_LOG_STORE_ENDPOINT=" + server.URL,
		"SHARDJOB_LOG_STORE_ACCESS_KEY=" + server.AccessKey, "SHARDJOB_LOG_STORE_SECRET_KEY=" + server.SecretKey,
	}
	machine, other := newTerminal(t, env...), newTerminal(t, env...)
	machine.writeFile("jobs.yaml", `jobs: [{name: dump, shell: 'env; cat secret'}]`)
	machine.writeFile("secret", server.SecretKey)
	runner := machine.withEnv(storeEnv...).startRunner("jobs.yaml", "--instance-id", "worker-7")
	machine.requireSuccess("trigger", "dump", "--wait")
	other.withEnv(storeEnv...).waitForCommandOutput("[secret]", "logs", "dump") // it lacks the runner's token
	stopRunner(t, runner)

	other.requireExitCode(3, "logs", "dump").requireOutput("worker-7", "--data-dir")
	machine.requireSuccess("logs", "dump").requireOutput("SHARDJOB_JOB=dump")
	log := other.withEnv(storeEnv...).requireSuccess("logs", "dump").requireOutput("SHARDJOB_JOB=dump").stdout
	if strings.Contains(log, "SHARDJOB_LOG_STORE") || strings.Contains(log+runner.Output(), server.SecretKey) {
		t.Errorf("the store's credentials are in the output:\n%s%s", log, runner.Output())
	}
	newTerminal(t, append(storeEnv, env[1])...).requireSuccess("logs", "dump").requireOutput("etcd is unreachable", "SHARDJOB_JOB=dump")
	other.withEnv(storeEnv...).withEnv("SHARDJOB_LOG_STORE_SECRET_KEY=incorrect").requireExitCode(3, "logs", "dump").requireOutput("signature", "worker-7")
}

// Each terminal is one machine. The members share neither a token nor a log store.
func TestAlertHasTheLogOfAnotherMember(t *testing.T) {
	t.Parallel()
	var latest atomic.Pointer[alert.Alert]
	receiver := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		var body struct{ Alerts []alert.Alert }
		if err := json.NewDecoder(r.Body).Decode(&body); err != nil {
			t.Error(err)
		}
		for _, a := range body.Alerts {
			latest.Store(&a)
		}
	}))
	t.Cleanup(receiver.Close)
	peers := fmt.Sprintf("m0=%s,m1=%s,m2=%s", testbed.ReserveAddr(t), testbed.ReserveAddr(t), testbed.ReserveAddr(t))
	files := []string{
		`{jobs: [{name: idle, shell: "true"}], alerts: [{name: ops, kinds: [failure], repeat: 1s, webhook: {url: {env: HOOK}}}]}`,
		`jobs: [{name: pay, cron: "@every 1s", shell: {secrets: {KEY: {env: BANK_KEY}}, script: 'echo "the bank refused $KEY"; exit 1'}}]`,
		`jobs: [{name: idle, shell: "true"}]`,
	}
	for i, file := range files {
		term := newTerminal(t, "SHARDJOB_CLUSTER_SECRET=0123456789abcdef0123456789abcdef", "HOOK="+receiver.URL, "BANK_KEY=open-sesame")
		term.writeFile("jobs.yaml", file)
		term.startProcess("run", "jobs.yaml", "--member", fmt.Sprint("m", i), "--peers", peers)
	}
	// An alert is sent without its log if a member stalls for the fetch's timeout.
	testbed.WaitUntilNoError(t, "an alert with a log", func() error {
		if a := latest.Load(); a == nil || a.Log == nil || a.Log.Text != "the bank refused [secret]" {
			return fmt.Errorf("the latest alert is %v", a)
		}
		return nil
	})
}

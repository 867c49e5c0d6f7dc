//go:build unix

package main

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

const storageTestToken = "storage-test-token"

var runnerURLPattern = regexp.MustCompile(`url=(\S+)`)

// waitForHTTPResponse polls url until it returns wantStatus and a body that contains wantText.
func waitForHTTPResponse(t *testing.T, url string, wantStatus int, wantText string) {
	t.Helper()
	testbed.WaitUntilNoError(t, url, func() error {
		request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, url, nil)
		if err != nil {
			return err
		}
		request.Header.Set("Authorization", "Bearer "+storageTestToken)
		response, err := http.DefaultClient.Do(request)
		if err != nil {
			return err
		}
		defer response.Body.Close()
		body, err := io.ReadAll(response.Body)
		if err == nil && (response.StatusCode != wantStatus || !strings.Contains(string(body), wantText)) {
			err = fmt.Errorf("got status %d and %.2000s, want %d and %q", response.StatusCode, body, wantStatus, wantText)
		}
		return err
	})
}

func TestAFullEtcdIsReportedAndRepeatsNoRun(t *testing.T) {
	t.Parallel()
	const quotaBytes = 8 << 20
	for _, server := range []string{"installed", "embedded"} {
		t.Run(server, func(t *testing.T) {
			t.Parallel()
			term := newTerminal(t, fmt.Sprint("SHARDJOB_ETCD_QUOTA=", quotaBytes), "SHARDJOB_HTTP_TOKEN="+storageTestToken)
			if server == "installed" {
				cluster := testbed.StartCluster(t, testbed.Options{Binary: testbed.RequireSystemEtcd(t), QuotaBytes: quotaBytes})
				term = term.withEnv("SHARDJOB_ENDPOINTS=" + cluster.Endpoints()[0])
			}
			term.writeFile("jobs.yaml", "jobs:\n  - name: report\n    cron: '@yearly'\n    shell: '"+blockingScript+"'\n")
			runner := term.startRunner("jobs.yaml")
			url := runnerURLPattern.FindStringSubmatch(runner.Output())[1]
			etcd := testbed.NewClient(t, endpointPattern.FindStringSubmatch(runner.Output())[1])
			term.requireSuccess("trigger", "report", "--id", "first", "--wait=false")
			term.waitForStarts("false\n")

			exceedQuota(t, etcd, quotaBytes)
			term.writeFile("go", "")
			waitForHTTPResponse(t, url+"/readyz", http.StatusServiceUnavailable, "not ready")
			if status := term.requireSuccess("status", "report").requireOutput("etcd is full", "unknown"); strings.Contains(status.stdout, "running") {
				t.Errorf("status reports a running run: %v", status)
			}
			term.requireSuccess("jobs", "--state", "blocked").requireOutput("report")
			term.requireSuccess("runs", "report").requireOutput("unknown")
			term.requireSuccess("fires", "report").requireOutput("unknown")
			term.requireSuccess("instances")
			term.requireSuccess("namespaces").requireOutput("default")
			term.requireSuccess("dump", "report")
			term.requireExitCode(1, "trigger", "report").requireOutput("etcd is full")
			waitForHTTPResponse(t, url+"/api/jobs", http.StatusOK, `"blocked"`)

			reclaimSpace(t, etcd)
			term.requireSuccess("wait", "report", "first")
			waitForHTTPResponse(t, url+"/readyz", http.StatusOK, "")
			waitForHTTPResponse(t, url+"/api/jobs", http.StatusOK, `"scheduled"`)
			term.waitForCommandOutput("scheduled", "jobs")
			if starts := term.readFile("starts"); starts != "false\n" {
				t.Errorf("got the starts %q, want one", starts)
			}
		})
	}
}

func TestAnUnreadOutputPipeBlocksNeitherTimeoutNorDrain(t *testing.T) {
	t.Parallel()
	term := newTerminal(t, newClusterEnv(t)...)
	term.writeFile("jobs.yaml", `jobs:
  - name: limited
    timeout: 2s
    shell: 'yes a line of output | head -n 9000; sleep 600'
  - name: endless
    shell: 'yes a line of output | head -n 9000; echo >started; sleep 600'
`)
	readEnd, writeEnd, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	defer readEnd.Close()
	defer writeEnd.Close()
	command := term.newCommand(context.Background(), "run", "jobs.yaml", "--drain-timeout", "1s")
	command.Stdout, command.Stderr = writeEnd, writeEnd
	runner := testbed.StartProcess(t, command)
	term.waitForCommandOutput("endless", "jobs", "--state", "manual")
	term.waitForCommandOutput("limited", "jobs", "--state", "manual")

	if outcome := decodeJSON[admin.Outcome](term.requireExitCode(1, "trigger", "limited", "--json", "--timeout", "40s")); outcome.State != admin.TimedOut {
		t.Errorf("got the state %s, want %s", outcome.State, admin.TimedOut)
	}
	term.requireSuccess("trigger", "endless", "--wait=false")
	testbed.WaitUntil(t, "the script to write all its output", func() bool { return term.readFile("started") != "" })
	stopRunner(t, runner)
}

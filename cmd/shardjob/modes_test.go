//go:build unix

package main

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

// workerJob is a continuous job whose checkpoint counts its graceful stops. Its argument is the script's version.
const workerJob = `
jobs:
  - name: worker
    continuous: true
    shell:
      grace: 1m
      script: |
        stops=${SHARDJOB_CHECKPOINT:-0}
        trap '"$SHARDJOB_CTL" checkpoint $((stops + 1)); echo stopped >>starts; exit' TERM
        echo "$SHARDJOB_INSTANCE %s $stops" | tee -a starts
        while :; do sleep 600 & wait $! || :; done
`

// reloadFile writes jobs.yaml and waits until runner has applied it.
func (term *terminal) reloadFile(runner *testbed.Process, text string) {
	term.t.Helper()
	previousCount := strings.Count(runner.Output(), "msg=reloaded")
	term.writeFile("jobs.yaml", text)
	runner.Signal(syscall.SIGHUP)
	testbed.WaitUntil(term.t, "the reload", func() bool { return strings.Count(runner.Output(), "msg=reloaded") > previousCount })
}

func TestContinuousWorkerRestartsOnlyWhenItsJobOrHolderChanges(t *testing.T) {
	t.Parallel()
	term := newTerminal(t, newClusterEnv(t)...)
	var expected string
	waitForEvents := func(events string) {
		t.Helper()
		expected += events
		term.waitForStarts(expected)
	}
	term.writeFile("jobs.yaml", fmt.Sprintf(workerJob, "v1"))
	first := term.startRunner("jobs.yaml", "--instance-id", "a", "--address", "10.0.0.7:8443")
	waitForEvents("a v1 0\n")
	owner := decodeJSON[admin.Owner](term.requireSuccess("owner", "worker", "tenant-42", "--timeout", "1m", "--json"))
	if owner.Instance != "a" || owner.Address != "10.0.0.7:8443" || owner.Token == 0 {
		t.Errorf("owner = %+v, expected instance a with its address and token", owner)
	}
	term.requireSuccess("jobs").requireOutput("continuous")
	term.requireExitCode(1, "trigger", "worker").requireOutput("continuous")
	follower := term.startProcess("logs", "worker", "--follow")
	waitForProcessOutput(t, follower, "a v1 0")

	// Had the reload restarted the worker, the events would have a second start.
	term.reloadFile(first, fmt.Sprintf(workerJob, "v1")+"  - {name: added, shell: echo}\n")
	term.requireSuccess("trigger", "added", "--wait")
	term.requireSuccess("pause", "worker")
	waitForEvents("stopped\n")
	term.waitForCommandOutput("paused", "runs", "worker")
	term.requireExitCode(3, "owner", "worker", "tenant-42").requireOutput("has no owner")
	term.requireSuccess("resume", "worker")
	waitForEvents("a v1 1\n")

	term.reloadFile(first, fmt.Sprintf(workerJob, "v2"))
	waitForEvents("stopped\na v2 2\n")
	waitForProcessOutput(t, follower, "a v2 2")
	if follower.Terminate(); follower.Wait() != 130 || strings.Contains(follower.Output(), "shardjob:") {
		t.Errorf("logs --follow exited with %d after SIGTERM, expected 130 and no error message:\n%s", follower.Wait(), follower.Output())
	}
	if logs := term.requireSuccess("logs", "worker"); logs.stdout != "a v2 2\n" {
		t.Errorf("expected only the latest run's log, but %v", logs)
	}

	term.startRunner("jobs.yaml", "--instance-id", "b")
	stopRunner(t, first)
	waitForEvents("stopped\nb v2 3\n")
}

func TestFixedDelayLogsShowEachItemAndFailuresPauseAJob(t *testing.T) {
	t.Parallel()
	term := newTerminal(t, newClusterEnv(t)...)
	term.writeFile("jobs.yaml", `
jobs:
  - {name: poll, fixed_delay: 1h, shards: 2, shell: 'echo "polled $SHARDJOB_ITEM"'}
  - {name: flaky, fixed_delay: 200ms, pause_after_failures: 2, shell: exit 7}
  - {name: worker, continuous: true, shell: exit 9}`)
	term.requireSuccess("check", "jobs.yaml").requireOutput("1h0m0s after each run")
	term.startRunner("jobs.yaml")
	term.waitForCommandOutput("[item 0] polled 0\n[item 1] polled 1\n", "logs", "poll")
	term.requireSuccess("status", "poll").requireOutput("1h0m0s after", "next run at")
	term.requireSuccess("jobs", "poll").requireOutput(" UTC")
	term.waitForCommandOutput("1 failing item: exit status 9", "jobs", "worker")
	term.waitForCommandOutput("item 1", "fires", "poll")
	term.waitForCommandOutput("consecutive fires failed", "status", "flaky")
}

func TestBroadcastRunsOnEachRunnerThatMatches(t *testing.T) {
	t.Parallel()
	term := newTerminal(t, newClusterEnv(t)...)
	term.writeFile("jobs.yaml", `jobs: [{name: purge, broadcast: true, placement: {selector: tier=web}, shell: 'echo "$SHARDJOB_INSTANCE" | tee -a starts'}]`)
	term.startRunner("jobs.yaml", "--instance-id", "web-1", "--labels", "tier=web")
	term.startRunner("jobs.yaml", "--instance-id", "db-1")
	term.startRunner("jobs.yaml", "--instance-id", "web-2", "--labels", "tier=web")
	term.waitForCommandOutput(`"count":2`, "status", "purge", "--json")
	term.requireSuccess("trigger", "purge", "--wait")
	if instances := slices.Sorted(strings.FieldsSeq(term.readFile("starts"))); !slices.Equal(instances, []string{"web-1", "web-2"}) {
		t.Errorf("the task ran on %q, expected web-1 and web-2", instances)
	}
	term.requireSuccess("fires", "purge").requireOutput("on web-")
	term.requireSuccess("runs", "purge").requireOutput("web-1", "web-2")
	term.requireSuccess("logs", "purge").requireOutput("[web-1] web-1", "[web-2] web-2")
	term.requireExitCode(1, "set", "purge", "shards", "3").requireOutput("broadcast")
}

func TestPoolLimitsJobsAndFollowsReloadsAndOperators(t *testing.T) {
	t.Parallel()
	const file = "pools: {warehouse: %d}\njobs:\n  - {name: a, pool: warehouse, shell: &script '" + blockingScript + "'}\n" +
		"  - {name: b, shards: 3, pool: warehouse, shell: *script}\n"
	term := newTerminal(t, newClusterEnv(t)...)
	waitForPool := func(size, inUse, waiting int) {
		t.Helper()
		testbed.WaitUntilNoError(t, "the pool", func() error {
			pools := decodeJSON[[]admin.Pool](term.requireSuccess("pools", "--json"))
			if len(pools) != 1 || pools[0].Size != size || pools[0].InUse != inUse || pools[0].Waiting != waiting {
				return fmt.Errorf("pools = %+v, expected size %d with %d in use and %d waiting", pools, size, inUse, waiting)
			}
			return nil
		})
		term.waitForStarts(strings.Repeat("false\n", inUse))
	}
	term.writeFile("jobs.yaml", fmt.Sprintf(file, 1))
	runner := term.startRunner("jobs.yaml")
	term.requireSuccess("trigger", "a", "--id", "r")
	term.requireSuccess("trigger", "b", "--id", "r")
	waitForPool(1, 1, 3)
	term.reloadFile(runner, fmt.Sprintf(file, 2))
	waitForPool(2, 2, 2)
	term.requireSuccess("pool", "warehouse", "3")
	waitForPool(3, 3, 1)
	term.requireSuccess("pools").requireOutput("a,b", "set by an operator; instances declare [2]")
	term.requireSuccess("status", "b").requireOutput("warehouse")

	term.requireExitCode(2, "pool", "warehouse").requireOutput("either SIZE or --reset")
	term.requireExitCode(2, "pool", "warehouse", "0").requireOutput("from 1 to")
	term.requireExitCode(3, "pool", "warehose", "2").requireOutput("warehouse")
	term.requireSuccess("pool", "warehouse", "--reset")
	term.writeFile("go", "")
	term.requireSuccess("wait", "a", "r")
	term.requireSuccess("wait", "b", "r")
	if pool := decodeJSON[[]admin.Pool](term.requireSuccess("pools", "--json"))[0]; pool.Size != 2 || pool.Overridden {
		t.Errorf("pool = %+v after --reset, expected the declared size 2", pool)
	}
}

func TestAWaitingRunStartsWhenAReloadRemovesItsPool(t *testing.T) {
	t.Parallel()
	const job = "jobs: [{name: a, shards: 2, %s shell: '" + blockingScript + "'}]\n"
	term := newTerminal(t, newClusterEnv(t)...)
	term.writeFile("jobs.yaml", "pools: {warehouse: 1}\n"+fmt.Sprintf(job, "pool: warehouse,"))
	runner := term.startRunner("jobs.yaml")
	term.requireSuccess("trigger", "a", "--id", "r")
	term.waitForCommandOutput(`"in_use":1,"waiting":1`, "pools", "--json")
	term.reloadFile(runner, fmt.Sprintf(job, ""))
	term.waitForCommandOutput("[]", "pools", "--json")
	term.writeFile("go", "")
	term.requireSuccess("wait", "a", "r")
}

func TestTriggerPassesItsTraceContextToTheTasksOfAWorkflow(t *testing.T) {
	t.Parallel()
	const traceID = "4bf92f3577b34da6a3ce929d0e0e4736"
	headers := make(chan string, 1)
	server := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		headers <- r.Header.Get("Traceparent") + " " + r.Header.Get("Tracestate")
	}))
	defer server.Close()
	term := newTerminal(t, newClusterEnv(t)...)
	term.writeFile("jobs.yaml", fmt.Sprintf(`
workflows:
  - name: flow
    steps:
      - {name: script, shell: 'printf "%%s %%s" "$TRACEPARENT" "$TRACESTATE" >trace'}
      - {name: request, http: %q}`, server.URL))
	term.startRunner("jobs.yaml")
	term.withEnv("TRACEPARENT=00-"+traceID+"-00f067aa0ba902b7-01", "TRACESTATE=vendor=1").requireSuccess("trigger", "flow", "--wait")
	for _, trace := range []string{term.readFile("trace"), <-headers} {
		if !strings.HasPrefix(trace, "00-"+traceID+"-") || !strings.HasSuffix(trace, "-01 vendor=1") {
			t.Errorf("a task received %q, expected trace %s with its state", trace, traceID)
		}
	}
}

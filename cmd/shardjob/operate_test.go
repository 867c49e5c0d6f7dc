//go:build unix

package main

import (
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

// startClusterRunner starts a runner of jobFile in a new namespace, and marks the test as parallel.
func startClusterRunner(t *testing.T, jobFile string) (*terminal, *testbed.Process) {
	t.Parallel()
	term := newTerminal(t, newClusterEnv(t)...)
	term.writeFile("jobs.yaml", jobFile)
	return term, term.startRunner("jobs.yaml")
}

func TestTriggerExitsZeroOnlyOnSuccess(t *testing.T) {
	term, _ := startClusterRunner(t, `
jobs:
  - {name: good, shell: 'printf "%s\n" "$SHARDJOB_PARAMETER" >>good'}
  - {name: half, shards: 2, shell: 'echo $SHARDJOB_ITEM >>half; [ $SHARDJOB_ITEM = 0 -o -e fixed ]'}
  - {name: skips, shell: {script: exit 7, skip_codes: 7}}
  - {name: late, timeout: 100ms, exec: [sleep, 600]}
  - {name: slow, shell: '`+blockingScript+`'}`)
	for range 2 {
		term.requireSuccess("trigger", "good", "--wait", "--id", "once", "--parameter", "$(touch ran); *").requireOutput("good: succeeded")
	}
	if got := term.readFile("good"); got != "$(touch ran); *\n" {
		t.Errorf("the script wrote %q, want the parameter once and as it was given", got)
	}
	term.requireExitCode(1, "trigger", "skips", "--wait").requireOutput("skipped")
	term.requireExitCode(1, "trigger", "late", "--wait").requireOutput(string(admin.TimedOut))
	if outcome := decodeJSON[admin.Outcome](term.requireExitCode(1, "trigger", "half", "--wait", "--json")); outcome.Tally[admin.Failed] != 1 {
		t.Errorf("outcome = %+v, want one failed item", outcome)
	}
	term.writeFile("fixed", "")
	term.requireSuccess("rerun", "half", "--wait")
	if got := term.readFile("half"); strings.Count(got, "0") != 1 || strings.Count(got, "1") != 2 {
		t.Errorf("the items %q ran, want only the failed one again", got)
	}

	term.requireExitCode(5, "trigger", "slow", "--id", "s", "--timeout", "200ms").requireOutput("shardjob wait slow s")
	term.waitForStarts("false\n")
	if first, _, _ := strings.Cut(term.requireSuccess("status", "slow").stdout, "\n"); !strings.HasPrefix(first, "slow: It is running") {
		t.Errorf("status opens with %q", first)
	}
	interrupted := term.startProcess("trigger", "slow", "--id", "s", "--wait")
	waitForProcessOutput(t, interrupted, "already stored")
	if interrupted.Signal(os.Interrupt); interrupted.Wait() != 130 {
		t.Errorf("Ctrl-C gave %d", interrupted.Wait())
	}
	term.requireSuccess("stop", "slow", "--wait")
	term.requireExitCode(1, "wait", "slow", "s").requireOutput("slow: stopped")
	term.requireExitCode(3, "wait", "slow", "other")
}

func TestEditCommandsAndUsageErrors(t *testing.T) {
	term, runner := startClusterRunner(t, `jobs: [{name: invoices, cron: "0 6 1 1 *", shards: 3, shell: "true"}]`)
	job := func() admin.Status {
		return decodeJSON[admin.Status](term.requireSuccess("status", "invoices", "--json"))
	}
	term.requireExitCode(3, "pause", "invocies").requireOutput(`did you mean "invoices"?`)
	term.requireExitCode(2, "pause").requireOutput("JOB is missing")
	term.requireExitCode(2, "set", "invoices", "cron", "0", "7").requireOutput("put quotes")
	term.requireExitCode(2, "stop", "invoices", "--items", "").requireOutput("contains no item")
	term.requireExitCode(2, "stop", "invoices", "--request", "").requireOutput("--request is empty")
	term.requireExitCode(2, "run", "jobs.yaml", "--endpoints", "").requireOutput("--endpoints is empty")
	term.requireExitCode(2, "trigger", "invoices", "--at", "yesterday").requireOutput("has passed")
	term.requireExitCode(2, "trigger", "invoices", "--timeout", "5").requireOutput("has no unit")
	term.requireExitCode(1, "set", "invoices", "cron", "61 * * * *").requireOutput("61")
	term.requireSuccess("__complete", "status", "inv").requireOutput("invoices\n")
	term.requireSuccess("completion", "bash").requireOutput("__start_shardjob")

	term.requireSuccess("pause", "invoices")
	term.requireSuccess("pause", "invoices", "--items", "1-2")
	term.requireSuccess("set", "invoices", "cron", "0 7 1 1 *")
	term.requireSuccess("set", "invoices", "shards", "4")
	testbed.WaitUntil(t, "the edits", func() bool {
		j := job()
		return j.Paused && slices.Equal(j.Disabled, []int{1, 2}) && j.Settings.Cron == "0 7 1 1 *" && j.Settings.Shards == 4
	})
	term.requireSuccess("status", "invoices").requireOutput("set by an operator")
	term.requireSuccess("resume", "invoices")
	term.requireSuccess("resume", "invoices", "--items", "1,2")
	term.requireSuccess("unset", "invoices", "cron")
	testbed.WaitUntil(t, "the code's values", func() bool {
		j := job()
		return !j.Paused && j.Disabled == nil && j.Settings.Cron == "0 6 1 1 *"
	})

	id := decodeJSON[[]admin.Instance](term.requireSuccess("instances", "--json"))[0].ID
	term.requireExitCode(3, "disable", "invoices").requireOutput("shardjob pause invoices")
	term.requireSuccess("disable", id)
	term.requireSuccess("instances").requireOutput("disabled", "Out of service: "+id)
	term.requireSuccess("enable", id)
	term.waitForCommandOutput("scheduled", "jobs", "inv*")

	term.requireExitCode(2, "delete", "invoices").requireOutput("--yes")
	term.requireSuccess("delete", "invoices", "--yes")
	term.requireExitCode(3, "status", "invoices")
	if term.requireSuccess("shutdown", id); runner.Wait() != 0 {
		t.Errorf("the runner exited with %d", runner.Wait())
	}
}

func TestBackfillReadsDatesInTheJobsZone(t *testing.T) {
	term, _ := startClusterRunner(t, `jobs: [{name: daily, cron: "30 0 * * *", time_zone: Europe/Berlin, shell: "echo $SHARDJOB_FIRE_TIME >>fires"},
  {name: prefixed, cron: "CRON_TZ=Asia/Kolkata 0 9 * * *", shell: "true"}]`)
	term.requireSuccess("status", "prefixed").requireOutput("09:00:00 IST")
	term.requireSuccess("backfill", "daily", "--from", "2024-03-30", "--through", "2024-04-01", "--id", "b").requireOutput("100%  3/3 runs")
	if got, want := term.readFile("fires"), "2024-03-29T23:30:00Z\n2024-03-30T23:30:00Z\n2024-03-31T22:30:00Z\n"; !strings.Contains(got, want) {
		t.Errorf("the fires were\n%swant\n%s", got, want)
	}
	const shown = "2024-04-01 00:30:00 CEST"
	term.requireSuccess("fires", "daily").requireOutput(shown)
	term.requireSuccess("fires", "daily", "--zone", "local").requireOutput("2024-04-01 07:30:00 JST")
	runs := decodeJSON[[]admin.Run](term.requireSuccess("runs", "daily", "--fire", shown, "--json"))
	if len(runs) != 1 || !runs[0].FireTime.Equal(time.Date(2024, 3, 31, 22, 30, 0, 0, time.UTC)) {
		t.Errorf("a time from a table selects %+v", runs)
	}
	term.requireExitCode(2, "backfill", "daily", "--from", "2024-10-27 02:30").requireOutput("occurs twice")
}

func TestWorkflowCommands(t *testing.T) {
	term, _ := startClusterRunner(t, `
workflows:
  - name: nightly
    steps:
      - {name: first-half, shards: 2, shell: 'echo first >>steps; "$SHARDJOB_CTL" output "part $SHARDJOB_ITEM"'}
      - {name: load, after: first-half, shell: 'echo "$SHARDJOB_OUTPUT_FIRST_HALF, $SHARDJOB_ITEM_1_OUTPUT_FIRST_HALF"; [ -e fixed ]'}
      - {name: notify, when: failure, shell: 'echo "$SHARDJOB_FAILED_STEP: $SHARDJOB_FAILED_ERROR"'}
      - {name: report, after: load, shell: 'echo "from $SHARDJOB_ITEM_1_OUTPUT_FIRST_HALF"'}
  - {name: outer, steps: [{name: inner, workflow: nightly}]}
  - {name: broken, steps: [{name: fail, shell: exit 1}]}
  - {name: caller, steps: [{name: call, workflow: broken}]}`)
	term.requireExitCode(1, "trigger", "nightly", "--wait").requireOutput("shardjob workflow status nightly")
	term.requireSuccess("workflow", "status", "nightly").requireOutput("failed", "exit status 1")
	term.requireSuccess("logs", "nightly.notify").requireOutput("load: ", "exit status 1")
	term.writeFile("fixed", "")
	term.requireSuccess("rerun", "nightly", "--wait")
	term.requireSuccess("logs", "nightly.load").requireOutput("part 0, part 1")
	term.requireSuccess("logs", "nightly.report").requireOutput("from part 1")
	term.requireSuccess("trigger", "nightly", "--from", "load", "--wait")
	if got := term.readFile("steps"); got != "first\nfirst\n" {
		t.Errorf("the first step ran as %q, want once for each item", got)
	}
	term.requireSuccess("trigger", "outer", "--wait")
	if run := decodeJSON[admin.WorkflowRun](term.requireSuccess("workflow", "status", "outer", "--json")); len(run.Steps) != 1 || !run.Steps[0].Calls {
		t.Errorf("run = %+v", run)
	}
	if graph := decodeJSON[admin.Workflow](term.requireSuccess("workflow", "graph", "nightly", "--json")); len(graph.Steps) != 4 {
		t.Errorf("graph = %+v", graph)
	}
	term.requireExitCode(1, "trigger", "caller", "--id", "first", "--wait")
	term.requireSuccess("workflow", "status", "broken").requireOutput("\nCalled by step \"call\" of caller: failed\n\n", "shardjob rerun caller --fire ")
	term.requireSuccess("rerun", "broken.fail").requireOutput("shardjob rerun caller --fire ", "--request first")
}

func TestControlCharactersInUserTextAreEscaped(t *testing.T) {
	term, runner := startClusterRunner(t, `
jobs:
  - name: loud
    description: "报表\e[2J\u009b\u202e\nforged\trow"
    parameter: "\e]0;title\a"
    shell: printf '\033[31mred\r\233\n'`)
	term.requireSuccess("trigger", "loud", "--wait")
	term.requireSuccess("jobs").requireOutput(`报表\x1b[2J\u009b\u202e\nforged\trow`)
	term.requireSuccess("logs", "loud").requireOutput(`\x1b[31mred\r`)
	term.requireSuccess("logs", "loud", "--raw").requireOutput("\x1b[31mred\r\x9b\n")
	all := runner.Output() + term.requireExitCode(3, "status", "\x1b[2J").stderr
	for _, command := range []string{"jobs", "status loud", "runs loud", "fires loud", "logs loud", "dump loud", "instances", "namespaces", "cron @daily"} {
		asJSON := term.requireSuccess(append(strings.Fields(command), "--json")...)
		if decodeJSON[any](asJSON) == nil {
			t.Errorf("%v", asJSON)
		}
		all += term.requireSuccess(strings.Fields(command)...).stdout + asJSON.stdout
	}
	if i := strings.IndexAny(all, "\x1b\a\r\u009b\u202e"); i >= 0 || all != strings.ToValidUTF8(all, "") {
		t.Errorf("a control character is at %d in %q", i, all)
	}
	if got := decodeJSON[admin.Status](term.requireSuccess("status", "loud", "--json")).Settings.Description; got != "报表\x1b[2J\u009b\u202e\nforged\trow" {
		t.Errorf("JSON changed the description to %q", got)
	}
}

func TestUnreachableEtcdErrorNamesTheEndpoint(t *testing.T) {
	t.Parallel()
	silent := testbed.NewProxy(t, testbed.GetSharedEtcd(t).Endpoint())
	silent.Blackhole()
	term, closed := newTerminal(t, "SHARDJOB_DIAL_TIMEOUT=1s"), testbed.ReserveAddr(t)
	term.requireExitCode(4, "jobs", "--endpoints", closed).requireOutput(closed)
	term.requireExitCode(4, "jobs", "--endpoints", silent.Addr(), "--user", "a:b").requireOutput(silent.Addr())

	// A runner retries instead of exiting.
	term.writeFile("jobs.yaml", "jobs: []")
	runner := term.startProcess("run", "jobs.yaml", "--endpoints", silent.Addr(), "--namespace", testbed.NewNamespace(t))
	waitForProcessOutput(t, runner, "waiting for etcd")
	silent.Restore()
	waitForProcessOutput(t, runner, "joined the namespace")
}

func TestTLSAndPasswords(t *testing.T) {
	t.Parallel()
	etcd := testbed.StartCluster(t, testbed.Options{TLS: true, Flags: []string{"--bcrypt-cost=4"}})
	etcd.EnableAuth("open-sesame")
	nobody := etcd.Certs.Issue("nobody")
	bare := newTerminal(t, "SHARDJOB_ENDPOINTS="+etcd.Endpoints()[0], "SHARDJOB_DIAL_TIMEOUT=30s")
	bare.requireExitCode(4, "jobs", "--dial-timeout", "1s").requireOutput(etcd.Endpoints()[0])
	secure := bare.withEnv("SHARDJOB_CACERT="+etcd.Certs.CAFile, "SHARDJOB_CERT="+nobody.CertFile, "SHARDJOB_KEY="+nobody.KeyFile)
	secure.requireExitCode(1, "jobs").requireOutput("permission denied")
	secure.requireExitCode(1, "jobs", "--user", "root:wrong").requireOutput("authentication failed")
	secure.requireExitCode(2, "jobs", "--user", "root").requireOutput("SHARDJOB_PASSWORD")
	secure.writeFile("password", "open-sesame\r\n")
	secure.requireSuccess("jobs", "--user", "root", "--password-file", "password")

	root := secure.withEnv("SHARDJOB_USER=root", "SHARDJOB_PASSWORD=open-sesame")
	root.writeFile("jobs.yaml", "jobs: [{name: dump, shell: env}]")
	runner := root.startRunner("jobs.yaml")
	root.requireSuccess("trigger", "dump", "--wait")
	if log := root.requireSuccess("logs", "dump").requireOutput("SHARDJOB_ENDPOINTS=").stdout + runner.Output(); strings.Contains(log, "open-sesame") || strings.Contains(log, "SHARDJOB_PASSWORD") {
		t.Errorf("the task inherited the password, or it is in a log:\n%s", log)
	}
}

func TestCommandsThatNeedNoEtcd(t *testing.T) {
	t.Parallel()
	term := newTerminal(t)
	term.requireSuccess("cron", "30 2 * * *", "--zone", "Europe/Berlin", "--after", "2024-03-30 12:00", "--next", "2").
		requireOutput("02:30", "2024-03-31 03:00:00 CEST  Sunday", "2024-04-01 02:30:00 CEST  Monday")
	term.requireExitCode(1, "cron", "* * *").requireOutput("3 fields")
	term.requireSuccess("schema").requireOutput(`"time_zone"`)

	term.writeFile("bad.yaml", "jobs:\n  - name: a\n    shrads: 2\n    shell: x\n    timeout: 30\n")
	for _, command := range []string{"check", "run"} {
		term.requireExitCode(1, command, "bad.yaml").requireOutput(`bad.yaml:3: job "a": unknown key "shrads"; did you mean "shards"?`, "bad.yaml:5: ", "2 errors")
	}
	if got := decodeJSON[struct{ Mistakes []struct{ Line int } }](term.requireExitCode(1, "check", "bad.yaml", "--json")); len(got.Mistakes) != 2 {
		t.Errorf("got the errors %v, want 2", got)
	}

	term.writeFile("crontab", "MAILTO=ops\n0 3 * * * /usr/bin/backup.sh\n")
	term.writeFile("jobs.yaml", term.requireSuccess("crontab", "crontab").requireOutput("crontab:1: note:").stdout)
	term.requireSuccess("check", "jobs.yaml").requireOutput("backup", "03:00:00 JST")
}

func TestAnUnreadablePageFailsACommandThatStillPrintsTheRest(t *testing.T) {
	term, _ := startClusterRunner(t, `workflows: [{name: flow, steps: [{name: say, shell: echo hello}]}]`)
	term.requireSuccess("trigger", "flow", "--wait")
	namespace := strings.TrimPrefix(term.env[len(term.env)-1], "SHARDJOB_NAMESPACE=")
	for _, job := range []string{"flow", "flow.say"} {
		if _, err := testbed.NewClient(t).Put(t.Context(), "/shardjob/"+namespace+"/execution/"+job+"/runs/9", "damaged"); err != nil {
			t.Fatal(err)
		}
	}
	for command, want := range map[string]string{"runs flow": "succeeded", "fires flow": "succeeded", "workflow status flow": "say", "logs flow.say": "hello"} {
		if r := term.requireExitCode(1, strings.Fields(command)...).requireOutput("results may be missing", "/runs/9"); !strings.Contains(r.stdout, want) {
			t.Errorf("want %q, but %v", want, r)
		}
	}
}

//go:build unix

package main

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/shardjob/shardjob/admin"
)

// queueFile has a queue whose timers fail until the file "fixed" exists, and block while their payload is "block".
const queueFile = `
jobs: [{name: plain, shell: "true"}]
queues:
  - name: orders
    shards: 2
    shell: |
      echo "output of $SHARDJOB_TIMER_ID"
      printf '%s=%s\n' "$SHARDJOB_TIMER_ID" "$SHARDJOB_TIMER_PAYLOAD" >>starts
      until [ "$SHARDJOB_TIMER_PAYLOAD" != block -o -e fixed ]; do sleep 0.1; done
      test -e fixed`

type timerList struct {
	Counts admin.TimerCounts
	Timers []admin.Timer
	More   bool
}

func TestTimerCommandsSetCancelAndRerun(t *testing.T) {
	term, _ := startClusterRunner(t, queueFile)
	const oddID = "-$(touch x) 'a'\x1b[0m"
	term.withInput(`{"number": 42}`).requireSuccess("timer", "set", "--in", "0", "--payload", "-", "--", "orders", oddID)
	starts := oddID + "={\"number\":42}\n"
	term.waitForStarts(starts)
	const quotedID = `"-$(touch x) 'a'\x1b[0m"`
	term.waitForCommandOutput(quotedID, "timers", "orders", "--failed")
	term.requireSuccess("check", "jobs.yaml").requireOutput("timer queue")
	term.requireSuccess("jobs").requireOutput("timer queue", "1 timer, 0 pending, 0 overdue, 1 failed")
	term.requireSuccess("status", "orders").requireOutput("a queue of 1 timer")
	term.requireSuccess("timer", "get", "orders", "--quoted", quotedID).requireOutput("failed after 1 attempt", `{"number":42}`)
	term.requireSuccess("set", "orders", "shards", "3") // its items' runs are then newer than the failure
	term.waitForCommandOutput("3 of 3 items", "status", "orders")
	if runs := decodeJSON[[]admin.Run](term.requireSuccess("runs", "orders", "--json")); len(runs) != 1 || runs[0].State != admin.Failed {
		t.Errorf("runs = %+v, expected only the timer's failure", runs)
	}
	term.requireSuccess("runs", "orders", "--state", "running").requireOutput("running")
	term.requireSuccess("timer", "logs", "orders", "--quoted", quotedID).requireOutput("output of -$(touch x)")

	term.requireSuccess("timer", "set", "orders", "later", "--at", "2100-01-01 09:00", "--zone", "Asia/Tokyo").requireOutput("2100-01-01 09:00:00 JST")
	term.requireExitCode(6, "timer", "set", "orders", "later", "--in", "1h", "--create").requireOutput("already exists")
	term.requireSuccess("timer", "pause", "orders", "later")
	term.requireSuccess("timer", "set", "orders", "later", "--in", "1h", "--json").requireOutput(`"paused":true,"cancelled":true`)
	term.requireSuccess("timer", "resume", "orders", "later")
	term.requireExitCode(1, "timer", "rerun", "orders", "later").requireOutput("no failed run")
	term.requireSuccess("timer", "cancel", "orders", "later", "--json").requireOutput(`{"cancelled":true}`)
	term.requireExitCode(6, "timer", "cancel", "orders", "later", "--json").requireOutput(`{"cancelled":false}`, "does not exist")
	term.requireExitCode(3, "timer", "get", "orders", "later")

	term.requireSuccess("timer", "set", "orders", "running", "--at", "now", "--payload", `"block"`)
	starts += "running=block\n"
	term.waitForStarts(starts)
	term.requireExitCode(6, "timer", "cancel", "orders", "running").requireOutput("already claimed")
	term.writeFile("fixed", "")
	term.requireSuccess("timer", "rerun", "--", "orders", oddID)
	term.waitForStarts(starts + oddID + "={\"number\":42}\n")
	term.waitForCommandOutput("0 timers", "timers", "orders", "--counts")

	term.requireSuccess("timer", "set", "orders", "acme", "--cron", "0 9 * * *", "--zone", "Europe/Berlin", "--start", "2100-01-01", "--end", "2100-01-31")
	got := decodeJSON[admin.Timer](term.requireSuccess("timer", "get", "orders", "acme", "--json"))
	if got.TimeZone != "Europe/Berlin" || got.Next.Format(time.RFC3339) != "2100-01-01T08:00:00Z" || got.End.Format(time.RFC3339) != "2100-01-31T22:59:59Z" {
		t.Errorf("timer = %+v, expected 09:00 in Berlin, through all of January 2100", got)
	}
}

func TestTimersAreImportedAndListedInPagesWhileNoRunnerIsLive(t *testing.T) {
	term, runner := startClusterRunner(t, queueFile)
	stopRunner(t, runner)
	var lines strings.Builder
	var expected []string
	for i := range 300 {
		expected = append(expected, fmt.Sprintf("order-%03d", i))
		fmt.Fprintf(&lines, `{"id": %q, "at": "2020-01-01T00:00:00Z", "payload": [%d]}`+"\n", expected[i], i)
	}
	term.withInput(lines.String()+`{"id": "a", "when": "now"}`).requireExitCode(2, "timer", "import", "orders").requireOutput("line 301", "when")
	term.withInput(lines.String()+"\n"+`{"id": "a", "cron": "61 * * * *"}`).requireExitCode(2, "timer", "import", "orders").requireOutput("line 302", "No timer was set", `timer "a"`)
	term.requireSuccess("timers", "orders", "--json").requireOutput(`"total":0`, `"timers":[]`)
	term.withInput("\ufeff"+lines.String()).requireSuccess("timer", "import", "orders").requireOutput("set 300 timers", "orphaned")

	first := decodeJSON[timerList](term.requireSuccess("timers", "orders", "--json", "--limit", "200"))
	second := decodeJSON[timerList](term.requireSuccess("timers", "orders", "--json", "--limit", "100", "--after", first.Timers[199].ID))
	var ids []string
	for _, timer := range slices.Concat(first.Timers, second.Timers) {
		ids = append(ids, timer.ID)
	}
	if !slices.Equal(ids, expected) || !first.More || second.More || first.Counts != (admin.TimerCounts{Total: 300, Pending: 300, Overdue: 300}) {
		t.Errorf("got the ids %q, more %v and %v, and %+v; expected all 300 in order, and overdue", ids, first.More, second.More, first.Counts)
	}
	if list := decodeJSON[timerList](term.requireSuccess("timers", "orders", "--json", "--prefix", "order-29")); len(list.Timers) != 10 || !list.Timers[0].IsOverdue {
		t.Errorf("got %+v, expected 10 overdue timers with the prefix", list.Timers)
	}

	for _, c := range []struct {
		code       int
		args, text string
	}{
		{3, "timer set ordres a --in 1h", `"orders"`},
		{3, "timer cancel plain a", "not a timer queue"},
		{2, "timer set orders a", "[at in cron]"},
		{2, "timer set orders a --in 1h --end 2100-01-01", "[at in end]"},
		{2, "timer set orders a --in 1h --payload {", "not valid JSON"},
		{2, "timer set orders a --in 1h --payload -", "standard input is empty"},
		{2, "timer set orders a --cron @daily --zone Berlin", "Berlin"},
		{2, "trigger orders", "timer set orders ID --at now"},
		{2, "rerun orders", "timer rerun orders ID"},
		{2, "backfill orders --from 2h", "timer queue"},
		{2, "set orders cron @daily", "timer queue"},
		{2, "logs orders", "timer logs orders ID"},
		{2, "owner orders a", "timer queue"},
		{2, "delete orders", "all its timers"},
	} {
		term.requireExitCode(c.code, strings.Fields(c.args)...).requireOutput(c.text)
	}
}

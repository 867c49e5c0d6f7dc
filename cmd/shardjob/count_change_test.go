//go:build unix

package main

import (
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"
)

func TestAJobFileChoosesWhatACountChangeDoesWithCheckpoints(t *testing.T) {
	t.Parallel()
	term := newTerminal(t, newClusterEnv(t)...)
	writeJobFile := func(shards int, policy string) {
		term.writeFile("jobs.yaml", fmt.Sprintf(`
jobs:
  - name: sync
    shards: %d
    shell:
      %s
      script: |
        last=$SHARDJOB_CHECKPOINT
        if [ -n "$SHARDJOB_PREVIOUS_CHECKPOINTS" ]; then
          last=$(sort -n "$SHARDJOB_PREVIOUS_CHECKPOINTS"/* | head -1)
        fi
        echo "$SHARDJOB_COUNT:${last:-0}" >>starts
        "$SHARDJOB_CTL" checkpoint $((last + 10 + SHARDJOB_ITEM))
`, shards, policy))
	}
	writeJobFile(2, "")
	runner := term.startRunner("jobs.yaml")
	reload := func(shards int, policy, wantStatus string) {
		writeJobFile(shards, policy)
		runner.Signal(syscall.SIGHUP)
		term.waitForCommandOutput(wantStatus, "status", "sync", "--json")
	}
	checkStarts := func(want ...string) {
		t.Helper()
		term.writeFile("starts", "")
		term.requireSuccess("trigger", "sync", "--wait")
		if got := slices.Sorted(strings.FieldsSeq(term.readFile("starts"))); !slices.Equal(got, want) {
			t.Errorf("the items started from %v, want %v", got, want)
		}
	}
	checkStarts("2:0", "2:0")
	term.requireExitCode(1, "set", "sync", "shards", "3").requireOutput("shards cannot change to 3", "on_count_change")

	reload(3, "", "has saved checkpoints")
	term.requireSuccess("status", "sync").requireOutput("Refused edit", "on_count_change", "shardjob set sync shards 2")
	waitForProcessOutput(t, runner, "has saved checkpoints")
	checkStarts("2:10", "2:11")

	reload(3, "on_count_change: carry", `"count":3,"instances"`)
	checkStarts("3:20", "3:20", "3:20")
	checkStarts("3:30", "3:31", "3:32")

	reload(1, "on_count_change: start-over", `"count":1,"instances"`)
	checkStarts("1:0")
}

//go:build unix

package main

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

// TestOneMachineGrowsToThree follows the procedures of docs/cluster.md. Each terminal is one machine.
func TestOneMachineGrowsToThree(t *testing.T) {
	t.Parallel()
	const secret = "SHARDJOB_CLUSTER_SECRET=0123456789abcdef0123456789abcdef"
	starts := filepath.Join(t.TempDir(), "starts")
	var machines [3]*terminal
	var addresses, peers []string
	for i := range machines {
		machines[i] = newTerminal(t, secret)
		machines[i].writeFile("jobs.yaml", fmt.Sprintf(`jobs:
  - {name: tick, cron: "@every 2s", shards: 3, misfire: run-all, shell: 'echo "$SHARDJOB_FIRE_UNIX $SHARDJOB_RUN_ID $SHARDJOB_RECOVERED$SHARDJOB_CLUSTER_SECRET" >>%s'}
  - {name: report, cron: "@daily", shell: "true"}`, starts))
		addresses = append(addresses, testbed.ReserveAddr(t))
		peers = append(peers, fmt.Sprintf("m%d=%s", i, addresses[i]))
	}
	getFlags := func(i int) []string {
		return []string{"run", "jobs.yaml", "--lease-ttl", "5s", "--member", fmt.Sprint("m", i), "--peers", strings.Join(peers, ",")}
	}
	var runners [3]*testbed.Process
	startMembers := func(indexes ...int) {
		for _, i := range indexes {
			runners[i] = machines[i].startProcess(getFlags(i)...)
		}
		for _, i := range indexes {
			waitForProcessOutput(t, runners[i], "joined the namespace")
		}
	}
	// waitForNewFire waits until every item of a fire after the call has succeeded, and returns all results.
	waitForNewFire := func(machine *terminal) (runs []admin.Run) {
		calledAt := time.Now()
		testbed.WaitUntil(t, "a new fire on all items", func() bool {
			result := machine.runCommand("runs", "tick", "--json", "--limit", "1000")
			if result.code != 0 {
				return false
			}
			runs = decodeJSON[[]admin.Run](result)
			items := map[int]bool{}
			for _, run := range runs {
				if run.State == admin.Succeeded && run.FireTime.After(calledAt) {
					items[run.Item] = true
				}
			}
			return len(items) == 3
		})
		return runs
	}

	// The secret in the environment must not enable TLS on the local port.
	alone := machines[1].startRunner("jobs.yaml", "--etcd-port", "0")
	machines[1].requireSuccess("pause", "report")
	stopRunner(t, alone)
	startMembers(1)
	machines[0].withEnv("SHARDJOB_CLUSTER_SECRET="+strings.Repeat("wrong", 7)).requireExitCode(1, getFlags(0)...).requireOutput(`peer "m1"`, "another secret")
	startMembers(0, 2)
	machines[2].waitForCommandOutput("paused", "status", "report")
	newTerminal(t, secret).waitForCommandOutput("paused", "status", "report", "--endpoints", addresses[0])
	newTerminal(t).requireExitCode(4, "jobs", "--endpoints", addresses[0], "--dial-timeout", "200ms")

	// The leader's machine is lost with its disk, and is replaced.
	lost := -1
	testbed.WaitUntil(t, "a leader", func() bool {
		if result := machines[0].runCommand("member", "list", "--json"); result.code == 0 {
			lost = slices.IndexFunc(decodeJSON[[]admin.EtcdMember](result), func(m admin.EtcdMember) bool { return m.Leader })
		}
		return lost >= 0
	})
	survivor, other := (lost+1)%3, (lost+2)%3
	runners[lost].Kill()
	waitForNewFire(machines[survivor])
	if err := os.RemoveAll(filepath.Join(machines[lost].home, ".local")); err != nil {
		t.Fatal(err)
	}
	machines[lost].requireExitCode(1, getFlags(lost)...).requireOutput("shardjob member remove m" + strconv.Itoa(lost))
	machines[survivor].requireSuccess("member", "remove", "m"+strconv.Itoa(lost), "--dial-timeout", "25s") // a stall can cause an election
	machines[survivor].waitForCommandOutput("member remove m"+strconv.Itoa(lost), "audit")
	startMembers(lost)

	runners[other].Kill()
	runners[lost].Kill()
	testbed.WaitUntil(t, "status to report the missing quorum", func() bool {
		result := machines[survivor].runCommand("status", "tick", "--dial-timeout", "500ms")
		return result.code == 4 && strings.Contains(result.stderr, "no quorum, so no job runs: it needs 2 of its members m0")
	})
	testbed.WaitUntil(t, "the end of the survivor's last lease", func() bool {
		output := runners[survivor].Output()
		return strings.LastIndex(output, "cannot prove its lease") > strings.LastIndex(output, "joined the namespace")
	})
	readStarts := func() string {
		data, _ := os.ReadFile(starts) // a missing file fails the checks below
		return string(data)
	}
	leaseEndTime := time.Now()
	machines[survivor].requireExitCode(4, "status", "tick") // it takes longer than one interval of the job
	for line := range strings.Lines(readStarts()) {
		if fireUnix, _ := strconv.ParseInt(strings.Fields(line)[0], 10, 64); fireUnix > leaseEndTime.Unix() {
			t.Errorf("the run %q started without a quorum", line)
		}
	}
	startMembers(other)

	firesByItem := map[int][]time.Time{}
	for _, run := range waitForNewFire(machines[other]) {
		if run.State == admin.Succeeded {
			firesByItem[run.Item] = append(firesByItem[run.Item], run.FireTime)
		}
	}
	for item, fires := range firesByItem {
		slices.SortFunc(fires, time.Time.Compare)
		if span := fires[len(fires)-1].Sub(fires[0]); span != time.Duration(len(fires)-1)*2*time.Second {
			t.Errorf("item %d has %d successes in %v: %v", item, len(fires), span, fires)
		}
	}
	isStarted := map[string]bool{}
	for line := range strings.Lines(readStarts()) {
		fields := strings.Fields(line)
		runID, recovered := fields[1], fields[2]
		if recovered != "true" && (isStarted[runID] || recovered != "false") {
			t.Errorf("the start %q repeats a run that is not recovered, or has the secret", line)
		}
		isStarted[runID] = true
	}
}

func TestARestartTakesOverFromItsPredecessorAndACopyDoesNot(t *testing.T) {
	t.Parallel()
	for name, env := range map[string][]string{"embedded": nil, "external": newClusterEnv(t)} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			term := newTerminal(t, env...)
			term.writeFile("jobs.yaml", "jobs: [{name: slow, shell: '"+blockingScript+"'}]")
			flags := []string{"--data-dir", "data", "--lease-ttl", "10m"} // longer than any wait of the test
			first := term.startRunner("jobs.yaml", flags...)
			term.requireSuccess("trigger", "slow")
			term.waitForStarts("false\n")
			if env != nil {
				copied := filepath.Join(term.home, "copy")
				if err := os.CopyFS(copied, os.DirFS(filepath.Join(term.home, "data"))); err != nil {
					t.Fatal(err)
				}
				second := term.startRunner("jobs.yaml", "--data-dir", "copy")
				testbed.WaitUntil(t, "the copied lock to be examined", func() bool {
					entries, _ := os.ReadDir(filepath.Join(copied, "processes"))
					return len(entries) == 1
				})
				stopRunner(t, second)
				if strings.Contains(second.Output(), "revoking") {
					t.Fatalf("a copy of the directory has revoked a live runner's lease:\n%s", second.Output())
				}
				// If its own revocation has timed out, the second runner is listed until its lease expires.
				testbed.WaitUntil(t, "only the first runner to be listed", func() bool {
					return len(decodeJSON[[]admin.Instance](term.requireSuccess("instances", "--json"))) == 1
				})
			}
			first.Kill()
			term.startProcess(append([]string{"run", "jobs.yaml"}, flags...)...)
			term.waitForStarts("false\ntrue\n")
		})
	}
}

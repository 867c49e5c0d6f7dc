//go:build unix

package main

import (
	"testing"

	"github.com/shardjob/shardjob/admin"
)

func TestInstancesListsARunnerThatWasKilled(t *testing.T) {
	t.Parallel()
	term := newTerminal(t, newClusterEnv(t)...)
	term.writeFile("jobs.yaml", "jobs:\n  - {name: export, shards: 3, shell: 'true'}\n")
	killed := term.startRunner("jobs.yaml", "--instance-id", "killed")
	term.requireSuccess("trigger", "export", "--wait")
	killed.Kill()
	term.startRunner("jobs.yaml", "--instance-id", "next") // it revokes the lease of its predecessor
	term.waitForCommandOutput("3 to next", "instances")
	term.requireSuccess("instances").requireOutput("DEPARTED", "lease expired")
	departures := decodeJSON[[]admin.Departure](term.requireSuccess("instances", "--departed", "--json"))
	if len(departures) != 1 || departures[0].ID != "killed" || departures[0].PID != killed.PID() || departures[0].Cause != admin.DepartureLeaseExpired {
		t.Errorf("departures = %+v", departures)
	}
}

//go:build unix

package main

import "testing"

func TestZeroFlagThatWouldSelectTheDefaultIsRejected(t *testing.T) {
	t.Parallel()
	term := newTerminal(t)
	for _, flag := range []string{"--drain-timeout", "--weight", "--log-max-size"} {
		term.requireExitCode(2, "run", "missing.yaml", flag, "0").requireOutput(flag + " cannot be 0")
	}
	term.withEnv("SHARDJOB_HISTORY=0").requireExitCode(2, "run", "missing.yaml").requireOutput("--history cannot be 0")
}

func TestEmptyNamespaceSuggestsListingNamespaces(t *testing.T) {
	t.Parallel()
	term := newTerminal(t, newClusterEnv(t)...)
	term.requireSuccess("jobs").requireOutput("shardjob namespaces")
	term.requireExitCode(3, "status", "invoices").requireOutput("shardjob namespaces")
}

func TestABackfillThatStartsAfterItsEndNamesBothTimes(t *testing.T) {
	term, _ := startClusterRunner(t, `jobs: [{name: daily, cron: "@daily", shell: "true"}]`)
	term.requireExitCode(2, "backfill", "daily", "--from", "2020-02-01", "--through", "2020-01-01").requireOutput("--from is 2020-02-01", "--through, 2020-01-01")
}

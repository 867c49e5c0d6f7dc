//go:build unix

package main

import (
	"slices"
	"strings"
	"testing"

	"github.com/shardjob/shardjob/admin"
)

func TestAuditAndStatusShowWhoChangedWhatAndWhy(t *testing.T) {
	term, _ := startClusterRunner(t, queueFile)
	term = term.withEnv("SHARDJOB_ACTOR=ana")
	term.requireSuccess("pause", "plain", "--reason", "disk full\n\x1b[2J")
	term.requireExitCode(2, "resume", "plain", "--reason", strings.Repeat("x", 1001)).requireOutput("the limit is 1000")
	term.requireSuccess("status", "plain").requireOutput("by ana at ", `: disk full\n\x1b[2J`)
	term.requireSuccess("delete", "plain", "--yes", "--actor", "bob")
	term.requireSuccess("audit", "plain", "--since", "1h").requireOutput("bob", "delete", `disk full\n\x1b[2J`)
	term.requireSuccess("audit", "--limit", "1").requireOutput("older entries")
	term.requireExitCode(3, "audit", "plian")

	const lines = `{"id": "a", "at": "2100-01-01T00:00:00Z", "payload": "secret"}` + "\n" + `{"id": "b", "cron": "@yearly"}`
	term.requireSuccess("timer", "set", "orders", "a", "--at", "2100-01-01", "--payload", `"secret"`)
	for range 2 { // the second of each changes nothing
		term.withInput(lines).requireSuccess("timer", "import", "orders")
		term.requireSuccess("timer", "pause", "orders", "b", "--reason", "fraud check")
	}
	term.requireSuccess("timer", "cancel", "orders", "a")
	var got []string
	for _, e := range slices.Backward(decodeJSON[[]admin.AuditEntry](term.requireSuccess("audit", "orders", "--json"))) {
		got = append(got, strings.Join([]string{e.Actor, e.Action, e.Target, e.Detail, e.Reason}, "|"))
	}
	want := []string{"ana|timer set|a|at 2100-01-01T00:00:00Z|", "ana|timer import||2 timers|", "ana|timer pause|b||fraud check", "ana|timer cancel|a||"}
	if !slices.Equal(got, want) {
		t.Errorf("the queue's entries are %q, want %q", got, want)
	}
}

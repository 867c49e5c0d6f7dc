//go:build unix

package main

import (
	"testing"

	"github.com/shardjob/shardjob/admin"
)

func TestPauseAllAndSilenceOutliveARestartOfEtcd(t *testing.T) {
	t.Parallel()
	term := newTerminal(t)
	term.writeFile("jobs.yaml", "jobs:\n- {name: pay-eu, shell: 'true'}\n- {name: pay-us, shell: 'true'}\n- {name: report, shell: 'true'}\n")
	runner := term.startRunner("jobs.yaml")
	term.requireExitCode(3, "pause", "pay-*", "reprot").requireOutput(`"reprot": no such job`, `did you mean "report"`)
	term.requireExitCode(2, "pause", "report", "--for", "0")
	term.requireExitCode(2, "pause", "report", "--all")
	term.requireExitCode(2, "silence", "pay-[", "--for", "1h")
	term.requireExitCode(3, "unsilence", "report")

	term.requireSuccess("pause", "report", "--for", "2h").requireOutput("report is paused until")
	term.requireSuccess("pause", "--all", "--for", "1h").requireOutput("3 jobs are paused until", "1 of them for longer")
	term.requireSuccess("silence", "pay-*", "--for", "1h", "--reason", "the bank is down")
	stopRunner(t, runner)
	term.startRunner("jobs.yaml")

	term.requireSuccess("jobs").requireOutput("under pause --all; paused until", "silenced until")
	term.requireSuccess("status", "pay-eu").requireOutput("Paused until", "by the pattern pay-*")
	term.requireSuccess("silences").requireOutput("pay-*", "the bank is down")
	term.requireSuccess("resume", "--all").requireOutput("Resumed 2 jobs", "Still paused: 1", "its own timed pause")
	term.requireSuccess("unsilence", "pay-*")
	if silences := decodeJSON[[]admin.Silence](term.requireSuccess("silences", "--json")); len(silences) != 0 {
		t.Errorf("the silences are %+v, expected none", silences)
	}
	report := decodeJSON[struct{ Jobs []admin.PauseResult }](term.requireSuccess("pause", "report", "--for", "1s", "--json"))
	if len(report.Jobs) != 1 || report.Jobs[0].Changed {
		t.Errorf("a shorter pause reported %+v, expected no change", report)
	}
	term.requireSuccess("pause", "pay-eu", "--for", "1s")
	term.waitForCommandOutput("expired", "audit", "pay-eu")
}

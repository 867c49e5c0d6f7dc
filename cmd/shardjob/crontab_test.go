//go:build unix

package main

import (
	"os"
	"strings"
	"testing"
)

func TestConvertedCrontabRunsAsUnderCron(t *testing.T) {
	t.Parallel()
	term := newTerminal(t, newClusterEnv(t)...)
	term.writeFile("crontab", `PGPASSWORD=first-password
@reboot start-server
0 1 1 1 * (sleep 0.3; touch finished) &
0 1 1 1 * API_TOKEN=second-token printenv PGPASSWORD API_TOKEN
`)
	term.requireExitCode(1, "crontab", "crontab").requireOutput("crontab:2:", "--skip-unsupported")
	term.writeFile("jobs.yaml", term.requireSuccess("crontab", "crontab", "--skip-unsupported").requireOutput("crontab:2: note: omitted").stdout)
	term.withEnv("PGPASSWORD=first-password", "API_TOKEN=second-token").startRunner("jobs.yaml")

	term.requireSuccess("trigger", "touch", "--wait")
	if _, err := os.Stat(term.home + "/finished"); err != nil {
		t.Errorf("the run ended before its background process: %v", err)
	}
	term.requireSuccess("trigger", "printenv", "--wait")
	if log := term.requireSuccess("logs", "printenv").stdout; !strings.Contains(log, "[secret]\n[secret]\n") {
		t.Errorf("got log %q, want both secrets masked", log)
	}
}

func TestConvertedSystemCrontabRunsForUserWithoutHomeDirectory(t *testing.T) {
	t.Parallel()
	if os.Geteuid() != 0 {
		t.Skip("only root can run a job as user nobody")
	}
	term := newTerminal(t, newClusterEnv(t)...)
	term.writeFile("crontab", "0 1 1 1 * nobody echo hi\n")
	term.writeFile("jobs.yaml", term.requireSuccess("crontab", "crontab", "--system").stdout)
	term.startRunner("jobs.yaml")
	term.requireSuccess("trigger", "echo", "--wait")
}

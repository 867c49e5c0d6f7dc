//go:build unix

package main

import (
	"strings"
	"testing"
)

// TestABackupRestoresIntoANewRunner follows docs/backup.md, from an embedded etcd to another and then to an external one.
func TestABackupRestoresIntoANewRunner(t *testing.T) {
	t.Parallel()
	const jobs = `jobs: [{name: payment, at_most_once: true, shell: '` + blockingScript + `'}, {name: report, cron: "@daily", shell: "true"}]`
	source := newTerminal(t)
	source.writeFile("jobs.yaml", jobs)
	runner := source.startRunner("jobs.yaml")
	source.requireSuccess("pause", "report")
	source.requireSuccess("trigger", "payment", "--id", "running")
	source.waitForStarts("false\n")
	source.requireSuccess("trigger", "payment", "--id", "queued")
	source.requireExitCode(2, "backup", "jobs.yaml").requireOutput("is not a backup")
	source.writeFile("empty.gz", "\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\x03\x03\x00\x00\x00\x00\x00\x00\x00\x00\x00")
	source.requireExitCode(2, "backup", "empty.gz").requireOutput("is not a backup")
	source.requireSuccess("backup", "first.backup")
	source.requireSuccess("backup", "first.backup").requireOutput("of namespace default")
	runner.Kill()

	target := newTerminal(t)
	target.writeFile("jobs.yaml", jobs)
	target.writeFile("go", "")
	file := source.readFile("first.backup")
	target.writeFile("first.backup", file[:len(file)-10])
	target.requireExitCode(1, "restore", "first.backup", "--data-dir", "data").requireOutput("truncated")
	target.writeFile("first.backup", file)
	target.requireExitCode(2, "restore", "first.backup").requireOutput("--data-dir")
	target.requireSuccess("restore", "first.backup", "--data-dir", "data")
	target.requireExitCode(1, "restore", "first.backup", "--data-dir", "data").requireOutput("not empty")
	target.startRunner("jobs.yaml", "--data-dir", "data")
	for _, request := range []string{"running", "queued"} {
		if result := target.requireExitCode(1, "wait", "payment", request); !strings.Contains(result.stdout+result.stderr, "between the backup and the restore") {
			t.Error(result)
		}
	}
	target.requireSuccess("rerun", "payment", "--request", "queued", "--wait")
	target.waitForStarts("false\n")

	target.requireSuccess("backup", "second.backup")
	external := target.withEnv(newClusterEnv(t)...)
	external.requireSuccess("restore", "second.backup")
	external.requireSuccess("status", "report").requireOutput("paused")
	external.requireSuccess("runs", "payment").requireOutput("interrupted", "succeeded")
}

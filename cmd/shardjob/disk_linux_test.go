package main

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
)

// mountTmpfs returns a directory on a new file system of the given size, such as "50m".
func mountTmpfs(t *testing.T, size string) string {
	t.Helper()
	directory := t.TempDir()
	if err := syscall.Mount("tmpfs", directory, "tmpfs", 0, "size="+size); err != nil {
		t.Skipf("this test requires the permission to mount a tmpfs: %v", err)
	}
	t.Cleanup(func() { _ = syscall.Unmount(directory, syscall.MNT_DETACH) }) // TempDir's cleanup reports a failure
	return directory
}

func checkDiskFullMessage(t *testing.T, output, directory string) {
	t.Helper()
	lines := strings.Split(strings.TrimSpace(output), "\n")
	lastLine := lines[len(lines)-1]
	if !strings.Contains(lastLine, "no space left") || !strings.Contains(lastLine, directory) ||
		strings.Contains(output, "damaged") || strings.Contains(output, "goroutine ") {
		t.Errorf("want an error that names the lack of space in %s, got:\n%s", directory, output)
	}
}

func TestNewDataDirectoryOnASmallDiskReportsNoSpace(t *testing.T) {
	t.Parallel()
	term, disk := newTerminal(t), mountTmpfs(t, "50m")
	term.writeFile("jobs.yaml", "jobs: [{name: ping, shell: echo}]")
	checkDiskFullMessage(t, term.requireExitCode(1, "run", "jobs.yaml", "--data-dir", disk).stderr, disk)

	if err := syscall.Mount("tmpfs", disk, "tmpfs", syscall.MS_REMOUNT, "size=200m"); err != nil {
		t.Fatal(err)
	}
	term.startRunner("jobs.yaml", "--data-dir", disk)
}

func TestDiskThatFillsReportsNoSpaceAndKeepsTheState(t *testing.T) {
	t.Parallel()
	term, disk := newTerminal(t), mountTmpfs(t, "140m")
	term.writeFile("jobs.yaml", "jobs: [{name: purge, shell: echo}, {name: ping, shell: echo}]")
	runner := term.startRunner("jobs.yaml", "--data-dir", disk)
	term.requireSuccess("pause", "purge")
	filler := filepath.Join(disk, "filler")
	if err := os.WriteFile(filler, make([]byte, 80<<20), 0o600); !errors.Is(err, syscall.ENOSPC) {
		t.Fatalf("filling the disk returned %v, want ENOSPC", err)
	}
	// The request grows the database file. The command blocks if the runner exits before it replies.
	term.startProcess("trigger", "ping", "--at", "in 1h", "--parameter", strings.Repeat("x", 30_000))
	if code := runner.Wait(); code != 1 {
		t.Errorf("the runner exited with %d, want 1", code)
	}
	checkDiskFullMessage(t, runner.Output(), disk)
	checkDiskFullMessage(t, term.requireExitCode(1, "run", "jobs.yaml", "--data-dir", disk).stderr, disk)

	if err := os.Remove(filler); err != nil {
		t.Fatal(err)
	}
	term.startRunner("jobs.yaml", "--data-dir", disk)
	term.requireSuccess("jobs", "purge").requireOutput("paused")
}

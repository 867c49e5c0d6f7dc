package testbed

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
)

// PodmanLimits are flags of "podman run". Its own limits are higher than a test machine may allow.
var PodmanLimits = []string{"--ulimit=nofile=1024:1024", "--ulimit=nproc=1024:1024"}

// NewPodman returns the path of a podman with its own empty storage. Its containers are removed when the test ends.
func NewPodman(t testing.TB) string {
	t.Helper()
	podman, runc := RequireProgram(t, "podman"), RequireProgram(t, "runc")
	if os.Geteuid() != 0 && os.Getenv("CI") != "true" {
		t.Skip("this test runs podman as root")
	}
	dir, err := os.MkdirTemp("", "pod") // podman limits the length of its paths
	requireNoError(t, "create podman's directory", err)
	t.Cleanup(func() { os.RemoveAll(dir) })
	wrapper := filepath.Join(dir, "podman")
	script := fmt.Sprintf(`printf '#!/bin/sh\nexec %s --runtime=%s --root=%s/root --runroot=%[3]s/run --tmpdir=%[3]s/tmp --storage-driver=vfs "$@"\n' >"$0"; chmod +x "$0"`, podman, runc, dir)
	// If this process wrote the file, a concurrent fork could keep it open, and executing it would fail.
	RunProcess(t, exec.Command("/bin/sh", "-ec", script, wrapper))
	t.Cleanup(func() { RunProcess(t, exec.Command(wrapper, "rm", "--all", "--force", "--time=0")) })
	return wrapper
}

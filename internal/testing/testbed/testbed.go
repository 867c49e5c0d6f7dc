// Package testbed provides real dependencies for tests: etcd, databases, child processes and a fault-injecting TCP
// proxy.
//
// Everything listens on loopback and stops when its test ends. A helper fails the test on an error, so call helpers
// from the test's goroutine. Logs and output are printed only if the test fails.
package testbed

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"
	"time"
)

// WaitTimeout is the timeout of every wait. It is long, since it elapses only if a test fails or the machine is
// overloaded.
const WaitTimeout = time.Minute

// WaitUntil polls condition until it is true. It fails the test with description after WaitTimeout.
func WaitUntil(t testing.TB, description string, condition func() bool) {
	t.Helper()
	WaitUntilNoError(t, description, func() error {
		if condition() {
			return nil
		}
		return errors.New("the condition is still false")
	})
}

// WaitUntilNoError polls check until it returns nil. It fails the test with the last error after WaitTimeout.
func WaitUntilNoError(t testing.TB, description string, check func() error) {
	t.Helper()
	deadline := time.Now().Add(WaitTimeout)
	for pollInterval := time.Millisecond; ; pollInterval = min(2*pollInterval, 25*time.Millisecond) {
		err := check()
		if err == nil {
			return
		}
		if time.Now().After(deadline) {
			t.Fatalf("condition %q timed out after %v; last error: %v", description, WaitTimeout, err)
		}
		time.Sleep(pollInterval)
	}
}

// RequireProgram returns the path of program. If it is not installed, the test is skipped, or fails when CI=true.
func RequireProgram(t testing.TB, program string) string {
	t.Helper()
	// On Debian, server executables are not in an unprivileged user's PATH.
	postgres, _ := filepath.Glob("/usr/lib/postgresql/*/bin")
	slices.Reverse(postgres)
	for _, dir := range append([]string{"", "/usr/sbin"}, postgres...) {
		if path, err := exec.LookPath(filepath.Join(dir, program)); err == nil {
			return path
		}
	}
	if os.Getenv("CI") == "true" {
		t.Fatalf("%s is not installed, and no test is skipped when CI=true", program)
	}
	t.Skipf("this test needs %s, which is not installed", program)
	return ""
}

// requireNoError fails the test if the setup step returned an error.
func requireNoError(t testing.TB, step string, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%s: %v", step, err)
	}
}

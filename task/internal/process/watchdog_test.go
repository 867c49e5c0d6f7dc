//go:build linux || darwin

package process

import (
	"syscall"
	"testing"

	"github.com/shardjob/shardjob/internal/testing/testbed"
)

func TestASweeperThatWasKilledIsReplaced(t *testing.T) {
	watch := func() (sweeperPID int) {
		watchdog, err := StartWatchdog(":")
		if err != nil {
			t.Fatal(err)
		}
		watchdog.Stop()
		return sweeper.cmd.Process.Pid
	}
	first := watch()
	if watch() != first {
		t.Fatal("two watchdogs have a sweeper each")
	}
	if err := syscall.Kill(first, syscall.SIGKILL); err != nil {
		t.Fatal(err)
	}
	testbed.WaitUntil(t, "another sweeper", func() bool { return watch() != first })
}

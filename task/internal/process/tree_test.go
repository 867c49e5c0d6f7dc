//go:build linux || darwin

package process

import (
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/shardjob/shardjob/internal/testing/testbed"
)

func TestOnlyAProcessThatOutlivesItsKillIsLogged(t *testing.T) {
	t.Parallel()
	for _, test := range []struct {
		name      string
		runnable  bool
		listedAt  time.Duration // after the first kill
		wantLines int
	}{
		{"blocked", false, time.Hour, 1},
		{"waiting for a CPU", true, time.Hour, 0},
		{"listed before the kill", false, -time.Hour, 0},
	} {
		t.Run(test.name, func(t *testing.T) {
			t.Parallel()
			cmd := exec.Command("sleep", "600")
			if err := cmd.Start(); err != nil {
				t.Fatal(err)
			}
			defer func() { _ = cmd.Wait() }() // until then it accepts signals, as a blocked process does
			log := testbed.NewLog(t)
			k := killer{tree: &tree{log: log.Logger}, killedAt: map[processID]time.Time{}}
			for range 3 {
				k.kill([]processInfo{{pid: cmd.Process.Pid, runnable: test.runnable}}, time.Now().Add(test.listedAt))
			}
			if got := strings.Count(log.String(), "cannot be killed"); got != test.wantLines {
				t.Errorf("got %d warnings, want %d", got, test.wantLines)
			}
		})
	}
}

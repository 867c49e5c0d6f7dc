package process

import (
	"crypto/rand"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"testing"

	"github.com/shardjob/shardjob/internal/procfs"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

func TestTheSweepWorksInEachCommonShell(t *testing.T) {
	t.Parallel()
	for _, shell := range [][]string{{"sh"}, {"bash", "--posix"}, {"busybox", "sh"}} {
		t.Run(shell[0], func(t *testing.T) {
			t.Parallel()
			program, marker := testbed.RequireProgram(t, shell[0]), "TEST_MARK_"+rand.Text()
			// The marker is not the first variable, and the child and the orphan have none.
			cmd := exec.Command("/bin/sh", "-c", `echo $$; env -i sleep 600 & echo $!; (env -i sleep 600 & echo $!); wait`)
			cmd.Env = append(os.Environ(), marker+"=1")
			parent := testbed.StartProcess(t, cmd)
			testbed.WaitUntil(t, "the processes", func() bool { return strings.Count(parent.Stdout(), "\n") == 3 })

			testbed.RunProcess(t, exec.Command(program, append(shell[1:], "-c", sweepScript, "sweeper", marker, marker+"_WATCHDOG")...))
			for text := range strings.FieldsSeq(parent.Stdout()) {
				pid, _ := strconv.Atoi(text)
				testbed.WaitUntil(t, "the end of process "+text, func() bool {
					p, err := procfs.ReadStat(pid)
					return err != nil || p.IsDead()
				})
			}
		})
	}
}

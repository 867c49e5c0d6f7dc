package process

import (
	"time"

	"golang.org/x/sys/unix"
)

// listProcesses returns the live processes. It reads no markers.
func listProcesses([]int) ([]processInfo, error) {
	const zombie = 5 // SZOMB in sys/proc.h
	procs, err := unix.SysctlKinfoProcSlice("kern.proc.all")
	var all []processInfo
	for _, p := range procs {
		if p.Proc.P_stat != zombie {
			all = append(all, processInfo{
				processID: processID{int(p.Proc.P_pid), p.Proc.P_starttime.Nano()},
				parent:    int(p.Eproc.Ppid), group: int(p.Eproc.Pgid),
			})
		}
	}
	return all, err
}

// hasLeftNoProcess and isSleeping need Linux's /proc, so no group is reused.
func hasLeftNoProcess(int, int, time.Time) bool { return false }
func isSleeping(int) bool                       { return false }

// sweepScript does nothing, since a shell cannot read the process table here. Each watchdog kills its group.
const sweepScript = ":"

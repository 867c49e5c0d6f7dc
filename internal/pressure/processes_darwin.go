package pressure

import (
	"math"
	"os"

	"golang.org/x/sys/unix"

	"github.com/shardjob/shardjob/internal/model/admission"
)

// readProcessUsage returns the user's processes and RLIMIT_NPROC.
func readProcessUsage() admission.Usage {
	var rlimit unix.Rlimit
	processes, err := unix.SysctlKinfoProcSlice("kern.proc.ruid", os.Getuid())
	if err != nil || unix.Getrlimit(unix.RLIMIT_NPROC, &rlimit) != nil {
		return admission.Usage{}
	}
	return admission.Usage{Used: len(processes), Limit: int(min(rlimit.Cur, math.MaxInt32/16))}
}

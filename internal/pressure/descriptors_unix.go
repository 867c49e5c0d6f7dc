//go:build linux || darwin

package pressure

import (
	"errors"
	"math"
	"os"
	"runtime"
	"syscall"

	"github.com/shardjob/shardjob/internal/model/admission"
)

func readDescriptorUsage() admission.Usage {
	var rlimit syscall.Rlimit
	if syscall.Getrlimit(syscall.RLIMIT_NOFILE, &rlimit) != nil {
		return admission.Usage{}
	}
	limit := int(min(rlimit.Cur, math.MaxInt32/16))
	path := "/dev/fd"
	if runtime.GOOS == "linux" {
		path = "/proc/self/fd"
		// From Linux 6.2 the size is the number of descriptors, which is much faster than a listing.
		if info, err := os.Stat(path); err == nil && info.Size() > 0 {
			return admission.Usage{Used: int(info.Size()), Limit: limit}
		}
	}
	names, err := listDirectory(path)
	if errors.Is(err, syscall.EMFILE) {
		return admission.Usage{Used: limit, Limit: limit}
	}
	return admission.Usage{Used: len(names), Limit: limit}
}

// listDirectory returns the names in a directory, unsorted.
func listDirectory(path string) ([]string, error) {
	directory, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer directory.Close()
	return directory.Readdirnames(-1)
}

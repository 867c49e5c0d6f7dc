package processlock

import (
	"bytes"
	"fmt"
	"os"
	"syscall"
)

// readFileID returns the identity of a file within one boot of one kernel, or "".
func readFileID(path string) string {
	var stat syscall.Stat_t
	bootID, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil || syscall.Stat(path, &stat) != nil {
		return ""
	}
	return fmt.Sprintf("%s/%d/%d", bytes.TrimSpace(bootID), stat.Dev, stat.Ino)
}

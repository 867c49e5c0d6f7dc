//go:build unix

package history

import (
	"fmt"
	"syscall"
)

// formatInode returns the inode number of path, which a rename keeps and a copy changes. It returns ""
// if path has no file, as for an in-memory database.
func formatInode(path string) string {
	var status syscall.Stat_t
	if syscall.Stat(path, &status) != nil {
		return ""
	}
	return fmt.Sprint(status.Ino)
}

package pressure

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/shardjob/shardjob/internal/procfs"
)

// isCommandRunnable reports whether a thread of process pid or of a descendant is runnable. It
// reads twice, since one reading can see a parent before it wakes and its child after it exits.
func isCommandRunnable(pid int, _ time.Time) bool {
	firstReading := isTreeRunnable(pid)
	return firstReading || isTreeRunnable(pid)
}

func isTreeRunnable(pid int) bool {
	stat, err := procfs.ReadStat(pid)
	if err != nil {
		return false
	}
	threads := listThreads(stat)
	return countRunnable(stat, threads) > 0 || slices.ContainsFunc(threads, func(thread int) bool {
		children := strings.Fields(readFile(fmt.Sprintf("/proc/%d/task/%d/children", pid, thread)))
		return slices.ContainsFunc(parseIDs(children), isTreeRunnable)
	})
}

func listThreads(process procfs.Stat) []int {
	if process.ThreadCount <= 1 {
		return []int{process.PID}
	}
	return listIDs(fmt.Sprintf("/proc/%d/task", process.PID))
}

func countRunnable(process procfs.Stat, threads []int) (count int) {
	for _, thread := range threads {
		stat := process
		if thread != process.PID {
			stat, _ = procfs.ReadThreadStat(process.PID, thread) // a thread that has exited is not runnable
		}
		if stat.IsRunnable() {
			count++
		}
	}
	return count
}

// countRunnableThreads counts the runnable threads of this process.
func countRunnableThreads() int {
	stat, err := procfs.ReadStat(os.Getpid())
	if err != nil {
		return 0
	}
	return countRunnable(stat, listThreads(stat))
}

// countRunnableContainers counts the runnable processes that were started after since in a PID
// namespace below that of this process.
func countRunnableContainers(since time.Time) (count int) {
	const tick = 10 * time.Millisecond // USER_HZ is 100 on every architecture that Go supports
	var uptime unix.Timespec
	if unix.ClockGettime(unix.CLOCK_BOOTTIME, &uptime) != nil {
		return 0
	}
	oldest := int64((time.Duration(uptime.Nano()) - time.Since(since)) / tick)
	ownDepth := readNamespaceDepth(os.Getpid())
	for _, pid := range listIDs("/proc") {
		stat, err := procfs.ReadStat(pid)
		if err == nil && stat.StartTicks >= oldest && (stat.IsRunnable() || stat.ThreadCount > 1) &&
			readNamespaceDepth(pid) > ownDepth && countRunnable(stat, listThreads(stat)) > 0 {
			count++
		}
	}
	return count
}

// readNamespaceDepth returns the number of PID namespaces in which a process has an id.
func readNamespaceDepth(pid int) int {
	_, rest, _ := strings.Cut(readFile(fmt.Sprintf("/proc/%d/status", pid)), "\nNSpid:")
	ids, _, _ := strings.Cut(rest, "\n")
	return len(strings.Fields(ids))
}

// readFile returns "" for a file that cannot be read, as that of a process that has exited.
func readFile(path string) string {
	data, _ := procfs.AppendFile(nil, path)
	return strings.TrimSpace(string(data))
}

// listIDs returns the numeric names in a directory of /proc.
func listIDs(path string) []int {
	names, _ := listDirectory(path) // the process may have exited
	return parseIDs(names)
}

func parseIDs(names []string) (ids []int) {
	for _, name := range names {
		if id, err := strconv.Atoi(name); err == nil {
			ids = append(ids, id)
		}
	}
	return ids
}

package pressure

import (
	"fmt"
	"math"
	"os"
	"path"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/shardjob/shardjob/internal/model/admission"
	"github.com/shardjob/shardjob/internal/procfs"
)

// maxProcesses applies where no other limit is lower. Each command blocks one thread of this
// process, and the Go runtime aborts at 10,000 threads.
const maxProcesses = 10_000 * admission.ProcessesPerRun

// readProcessUsage returns the usage of the limit on processes and threads that has the fewest left.
func readProcessUsage() admission.Usage {
	tightest := admission.Usage{Limit: maxProcesses}
	consider := func(usage admission.Usage) {
		if usage.Limit > 0 && usage.Limit-usage.Used < tightest.Limit-tightest.Used {
			tightest = usage
		}
	}
	for _, directory := range listPIDCgroups(readFile("/proc/self/cgroup")) {
		if limit := readNumber(directory + "/pids.max"); limit > 0 {
			consider(admission.Usage{Used: readNumber(directory + "/pids.current"), Limit: limit})
		}
	}

	var systemThreads int
	if fields := strings.Fields(readFile("/proc/loadavg")); len(fields) > 3 {
		systemThreads, _ = strconv.Atoi(path.Base(fields[3])) // the field is "runnable/total"
	}
	consider(admission.Usage{Used: systemThreads, Limit: readNumber("/proc/sys/kernel/pid_max")})

	var rlimit unix.Rlimit
	if os.Getuid() != 0 && unix.Getrlimit(unix.RLIMIT_NPROC, &rlimit) == nil { // root is exempt
		// systemThreads is an upper bound of the user's threads, and saves a scan of /proc.
		usage := admission.Usage{Used: systemThreads, Limit: int(min(rlimit.Cur, math.MaxInt32))}
		if usage.Used > usage.Limit/2 {
			usage.Used = countUserThreads()
		}
		consider(usage)
	}
	return tightest
}

// listPIDCgroups returns the directories of the cgroups whose pids.max applies, given the contents of
// /proc/self/cgroup. It includes the root of each hierarchy, where a container has its own cgroup.
func listPIDCgroups(membership string) (directories []string) {
	for line := range strings.SplitSeq(membership, "\n") {
		fields := strings.SplitN(line, ":", 3)
		if len(fields) < 3 || fields[1] != "" && fields[1] != "pids" { // cgroup v2 names no controller
			continue
		}
		for group := path.Join("/", fields[2]); ; group = path.Dir(group) {
			if directories = append(directories, path.Join("/sys/fs/cgroup", fields[1], group)); group == "/" {
				break
			}
		}
	}
	return directories
}

func countUserThreads() (count int) {
	uid := os.Getuid()
	for _, pid := range listIDs("/proc") {
		var owner unix.Stat_t
		if unix.Stat(fmt.Sprint("/proc/", pid), &owner) == nil && int(owner.Uid) == uid {
			stat, _ := procfs.ReadStat(pid) // a process that has exited has no threads
			count += stat.ThreadCount
		}
	}
	return count
}

// readNumber returns zero for a file that is missing or holds "max".
func readNumber(path string) int {
	number, _ := strconv.Atoi(readFile(path))
	return number
}

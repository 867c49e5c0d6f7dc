package process

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"os"
	"strconv"
	"syscall"
	"time"

	"github.com/shardjob/shardjob/internal/procfs"
)

// processInode identifies a process: a later one with the same pid has another inode in /proc.
type processInode struct {
	pid   int
	inode uint64
}

// startTimes caches the start times that listProcesses has read, which saves most of its cost for the older
// processes. tables.scanMu guards it.
var startTimes map[processInode]int64

// listProcesses returns the live processes that are no older than the oldest leader of groups. It reads the markers
// of those outside the groups of all commands.
func listProcesses(groups []int) ([]processInfo, error) {
	oldest := int64(math.MaxInt64)
	for _, group := range groups {
		leader, err := procfs.ReadStat(group)
		if err != nil {
			return nil, err
		}
		oldest = min(oldest, leader.StartTicks)
	}
	files, err := os.ReadDir("/proc")
	if err != nil {
		return nil, err
	}
	var all []processInfo
	previous := startTimes
	startTimes = make(map[processInode]int64, len(previous))
	for _, file := range files {
		pid, err := strconv.Atoi(file.Name())
		if err != nil {
			continue
		}
		var directory syscall.Stat_t
		if syscall.Stat("/proc/"+file.Name(), &directory) != nil {
			continue
		}
		inode := processInode{pid, directory.Ino}
		if ticks, known := previous[inode]; known && ticks < oldest {
			startTimes[inode] = ticks
			continue
		}
		stat, err := procfs.ReadStat(pid)
		if err != nil {
			continue
		}
		if startTimes[inode] = stat.StartTicks; stat.IsDead() || stat.StartTicks < oldest {
			continue
		}
		p := processInfo{processID: processID{pid, stat.StartTicks}, parent: stat.Parent, group: stat.Group, runnable: stat.IsRunnable()}
		if _, inCommandGroup := commandGroups.Load(p.group); !inCommandGroup {
			p.marker = readMarker(stat)
		}
		all = append(all, p)
	}
	return all, nil
}

// hasLeftNoProcess reports whether a short command, which had pid and has exited, is known to have left no process.
// Pids are allocated in ascending order, so it reads only those since pid, and not the whole process table.
func hasLeftNoProcess(pid, group int, startedAt time.Time) bool {
	// Within maxDuration the pids cannot have wrapped around to the same range.
	const maxDuration, maxPIDCount = 250 * time.Millisecond, 512
	var buffer [32]byte
	for checked := pid; ; {
		text, err := procfs.AppendFile(buffer[:0], "/proc/sys/kernel/ns_last_pid")
		last, _ := strconv.Atoi(string(bytes.TrimSpace(text))) // zero fails the next check
		if err != nil || last < checked || last > pid+maxPIDCount || time.Since(startedAt) > maxDuration {
			return false
		}
		if last == checked { // so no process has forked and exited during the check
			return true
		}
		for checked < last {
			checked++
			itsGroup, err := syscall.Getpgid(checked)
			if errors.Is(err, syscall.ESRCH) {
				continue
			}
			if _, isCommandGroup := commandGroups.Load(itsGroup); !isCommandGroup || itsGroup == group {
				return false
			}
		}
	}
}

// isSleeping reports whether a process is blocked, and so is not stopped, dead or about to handle a signal.
func isSleeping(pid int) bool {
	stat, err := procfs.ReadStat(pid)
	return err == nil && stat.State == 'S'
}

// readMarker returns the marker in a process's initial environment, or "".
func readMarker(before procfs.Stat) string {
	for range 1000 {
		environ, err := os.ReadFile(fmt.Sprintf("/proc/%d/environ", before.PID))
		if err != nil { // it has exited, or is another user's
			return ""
		}
		if index := bytes.Index(environ, []byte(markerPrefix)); index >= 0 {
			if marker, _, isComplete := bytes.Cut(environ[index:], []byte{0}); isComplete {
				return string(marker)
			}
		}
		// The environment reads as empty or short in the middle of an exec.
		after, err := procfs.ReadStat(before.PID)
		if err != nil || !after.IsLoading() && after.CodeAddress == before.CodeAddress {
			return ""
		}
		before = after
		time.Sleep(time.Millisecond)
	}
	return ""
}

// sweepScript is tree.terminate for all commands at once, with no grace period. $1 is markerPrefix and $2 is
// watchdogMarker. It sends SIGSTOP to each member that it finds, so that none forks or orphans a child undetected,
// and then kills them. The variable in_PID is 1 for a member and for a watchdog. BusyBox's "grep -F" would stop at
// the first variable. The shell's read makes a system call for each byte, so sed extracts each parent and group.
const sweepScript = `
marker=$1 members= idle_scans=0
parse_pid() { pid=${1#/proc/}; pid=${pid%/*}; }
add_member() { kill -s STOP "$pid" && members="$members $pid" idle_scans=0 && : $((in_$pid = 1)); }
for file in $(grep -ls "$2" /proc/[0-9]*/environ); do
	parse_pid "$file"
	: $((in_$pid = 1))
done
while [ $idle_scans -lt 2 ]; do
	idle_scans=$((idle_scans + 1))
	for file in $(grep -ls "$marker" /proc/[0-9]*/environ); do
		parse_pid "$file"
		[ $((in_$pid)) = 1 ] || add_member
	done
	for entry in $(cat /proc/[0-9]*/stat | LC_ALL=C sed -n 's/^\([0-9]*\) (.*) . \([0-9]*\) \([0-9]*\) .*/\1:in_\2+in_\3/p'); do
		pid=${entry%:*}
		[ $((in_$pid)) != 0 ] || [ $((${entry#*:})) = 0 ] || add_member
	done
done
kill -s KILL $members
`

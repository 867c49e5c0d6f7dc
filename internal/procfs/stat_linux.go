package procfs

import (
	"bytes"
	"fmt"
	"io/fs"
	"slices"
	"strconv"
	"strings"
	"syscall"
)

// Stat is a subset of the fields that proc_pid_stat(5) describes.
type Stat struct {
	PID, Parent, Group int
	State              byte
	ThreadCount        int
	StartTicks         int64  // clock ticks from boot to the start of the process
	CodeAddress        string // "0" while no program is loaded
	hasMemory          bool
}

// IsRunnable reports whether the thread is using a CPU or waiting for one.
func (s Stat) IsRunnable() bool { return s.State == 'R' }

// IsDead reports whether all threads of the process have exited.
func (s Stat) IsDead() bool { return (s.State == 'Z' || s.State == 'X') && s.ThreadCount <= 1 }

// IsLoading reports whether the process is in an exec that has not loaded its program yet.
func (s Stat) IsLoading() bool { return s.CodeAddress == "0" && s.hasMemory }

// ReadStat reads the status of a process. Its State is that of the main thread.
func ReadStat(pid int) (Stat, error) { return ReadThreadStat(pid, pid) }

// ReadThreadStat reads the status of one thread of a process.
func ReadThreadStat(pid, thread int) (Stat, error) {
	var buffer [1024]byte
	data, err := AppendFile(buffer[:0], fmt.Sprintf("/proc/%d/task/%d/stat", pid, thread))
	if err != nil {
		return Stat{}, err
	}
	// Field 2 is a name in parentheses, which may contain any character.
	const state, parent, group, threads, started, memory, code = 3, 4, 5, 20, 22, 23, 26
	var fields [code + 1]string
	rest := strings.TrimSpace(string(data[bytes.LastIndexByte(data, ')')+1:]))
	for field := state; field <= code; field++ {
		fields[field], rest, _ = strings.Cut(rest, " ")
	}
	if fields[code] == "" {
		return Stat{}, fmt.Errorf("the status of process %d has fewer than %d fields", pid, code)
	}
	parse := func(field int) int64 {
		number, _ := strconv.ParseInt(fields[field], 10, 64) // the kernel wrote it
		return number
	}
	return Stat{
		PID: pid, Parent: int(parse(parent)), Group: int(parse(group)), State: fields[state][0], ThreadCount: int(parse(threads)),
		StartTicks: parse(started), CodeAddress: fields[code], hasMemory: fields[memory] != "0",
	}, nil
}

// AppendFile appends the contents of a file to buffer. It makes less than half of the system calls
// of os.ReadFile, which matters in a scan of all processes.
func AppendFile(buffer []byte, path string) ([]byte, error) {
	descriptor, err := syscall.Open(path, syscall.O_RDONLY|syscall.O_CLOEXEC, 0)
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	defer syscall.Close(descriptor)
	for {
		buffer = slices.Grow(buffer, 256)
		count, err := syscall.Read(descriptor, buffer[len(buffer):cap(buffer)])
		if err != nil {
			return nil, &fs.PathError{Op: "read", Path: path, Err: err}
		}
		if count == 0 {
			return buffer, nil
		}
		buffer = buffer[:len(buffer)+count]
	}
}

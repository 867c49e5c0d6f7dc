//go:build linux || darwin

package process

import "sync"

// processID distinguishes a process from a later one with the same pid.
type processID struct {
	pid     int
	started int64
}

// processInfo describes a live process.
type processInfo struct {
	processID
	parent, group int
	marker        string // of the command that it belongs to, if that was read
	runnable      bool
}

// table is a snapshot of the system's processes. Commands that end together share one, since a scan for each would
// take quadratic time.
type table struct {
	byPID             map[int]processInfo
	byGroup, byParent map[int][]processInfo
	byMarker          map[string][]processInfo
}

// commandGroups has the process group of each running command as a key.
var commandGroups sync.Map

var tables struct {
	scanMu sync.Mutex // serializes scans

	mu     sync.Mutex
	next   func() (*table, error) // the shared scan that has not begun, or nil
	groups []int                  // of the commands that wait for next
}

// getProcessTable returns a table for the command with group. Its scan begins after the call.
func getProcessTable(group int) (*table, error) {
	tables.mu.Lock()
	if tables.next == nil {
		tables.next = sync.OnceValues(scanProcessTable)
	}
	scan := tables.next
	tables.groups = append(tables.groups, group)
	tables.mu.Unlock()
	return scan()
}

func scanProcessTable() (*table, error) {
	tables.scanMu.Lock()
	defer tables.scanMu.Unlock()
	tables.mu.Lock()
	groups := tables.groups
	tables.next, tables.groups = nil, nil
	tables.mu.Unlock()

	all, err := listProcesses(groups)
	t := &table{map[int]processInfo{}, map[int][]processInfo{}, map[int][]processInfo{}, map[string][]processInfo{}}
	for _, p := range all {
		t.byPID[p.pid] = p
		t.byGroup[p.group] = append(t.byGroup[p.group], p)
		t.byParent[p.parent] = append(t.byParent[p.parent], p)
		t.byMarker[p.marker] = append(t.byMarker[p.marker], p)
	}
	return t, err
}

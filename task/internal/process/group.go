//go:build linux || darwin

package process

import (
	"crypto/rand"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"
)

const (
	// An idle group is reused for up to idleGroupTimeout, which spans the fires of a job that runs every second.
	idleGroupTimeout = 2 * time.Second
	maxIdleGroups    = 64
	// maxGroupAge bounds the cost of listProcesses, which reads every process that is younger than a watchdog.
	maxGroupAge = 10 * time.Second
)

// killGroupScript is the script of a group's watchdog. $1 is the prefix of its scratch directories.
const killGroupScript = `rm -rf "$1"*; kill -s KILL 0`

// group is a process group that a watchdog leads, and a scratch directory that the watchdog removes. It serves one
// command at a time. Creating both costs more than a short script, so a group that is left empty is reused.
type group struct {
	id        int // the watchdog's pid, which no other process can get until it is reaped
	watchdog  *Watchdog
	createdAt time.Time

	scratchPrefix string
	scratchPath   string // empty if there is no directory

	acquired chan struct{} // closed when it leaves idleGroups for a command
}

// idleGroups is a stack, so that the groups that a smaller load does not need time out.
var idleGroups struct {
	mu    sync.Mutex
	stack []*group
}

// acquireGroup returns a group that has no process but its watchdog. With isShared it can be one that was used before.
func acquireGroup(isShared bool) (*group, error) {
	temporaryDirectory, err := filepath.Abs(os.TempDir())
	if err != nil {
		return nil, err
	}
	for isShared {
		g := popIdleGroup()
		if g == nil {
			break
		}
		if filepath.Dir(g.scratchPrefix) == temporaryDirectory && isSleeping(g.id) {
			return g, nil
		}
		g.close()
	}
	g := &group{createdAt: time.Now(), scratchPrefix: filepath.Join(temporaryDirectory, "shardjob-"+generateName()+"-")}
	if g.watchdog, err = startWatchdog(&exec.Cmd{Env: getHelperEnvironment(), Dir: "/"}, killGroupScript, g.scratchPrefix); err != nil {
		return nil, err
	}
	g.id = g.watchdog.cmd.Process.Pid
	commandGroups.Store(g.id, nil)
	return g, nil
}

func generateName() string { return strings.ToLower(rand.Text()) }

func popIdleGroup() *group {
	idleGroups.mu.Lock()
	defer idleGroups.mu.Unlock()
	last := len(idleGroups.stack) - 1
	if last < 0 {
		return nil
	}
	g := idleGroups.stack[last]
	idleGroups.stack = slices.Delete(idleGroups.stack, last, last+1)
	close(g.acquired)
	return g
}

// prepareScratch creates the group's directory, unless it has one.
func (g *group) prepareScratch() (isNew bool, err error) {
	if _, err := os.Lstat(g.scratchPath); err == nil {
		return false, nil
	}
	g.scratchPath = g.scratchPrefix + generateName()
	return true, os.Mkdir(g.scratchPath, 0o700)
}

// renameScratch gives the directory a new path, so that a process that has escaped its command cannot reach a later one.
func (g *group) renameScratch() {
	if path := g.scratchPrefix + generateName(); os.Rename(g.scratchPath, path) == nil {
		g.scratchPath = path
	} else {
		g.removeScratch()
	}
}

func (g *group) removeScratch() {
	_ = os.RemoveAll(g.scratchPath) // it ignores an empty path
	g.scratchPath = ""
}

// keepIdle offers the group to later commands, and closes it if none takes it before a timeout or before done is closed.
func (g *group) keepIdle(done <-chan struct{}) {
	acquired := make(chan struct{})
	idleGroups.mu.Lock()
	isKept := len(idleGroups.stack) < maxIdleGroups && time.Since(g.createdAt) < maxGroupAge
	if isKept {
		g.acquired, idleGroups.stack = acquired, append(idleGroups.stack, g)
	}
	idleGroups.mu.Unlock()
	if !isKept {
		g.close()
		return
	}
	go func() {
		select {
		case <-acquired:
			return
		case <-done:
		case <-time.After(idleGroupTimeout):
		}
		idleGroups.mu.Lock()
		index := slices.IndexFunc(idleGroups.stack, func(idle *group) bool { return idle.acquired == acquired })
		if index >= 0 {
			idleGroups.stack = slices.Delete(idleGroups.stack, index, index+1)
		}
		idleGroups.mu.Unlock()
		if index >= 0 {
			g.close()
		}
	}()
}

// close removes the directory first, so that no exit of this process leaves it behind.
func (g *group) close() {
	g.removeScratch()
	commandGroups.Delete(g.id)
	g.watchdog.Stop()
}

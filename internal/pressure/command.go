package pressure

import (
	"container/list"
	"sync"
	"time"
)

// Command is a command whose CPU demand Measure includes.
type Command struct {
	container bool
	pid       int // zero until SetPID
	startedAt time.Time
	list      *list.List // nil once it is untracked
	element   *list.Element
}

// commandSet holds the tracked commands by their last observed state. Reading a state takes several
// system calls, so countRunnable reads a bounded number from the front of each list, and rotates them.
type commandSet struct {
	mu                 sync.Mutex
	runnable, sleeping list.List
	containerCount     int
	containersSince    time.Time // since when containerCount has been above zero

	// Only countRunnable uses these, under the lock of meter.
	containerScan      cacheEntry
	runnableContainers int
}

var commands commandSet

// TrackCommand counts a command that is about to start as runnable, and after SetPID whenever one of
// its threads or descendants is. Set container if the command runs its workload in a container, whose
// processes are not its descendants. The caller must call Untrack.
func TrackCommand(container bool) *Command {
	commands.mu.Lock()
	defer commands.mu.Unlock()
	c := &Command{container: container, list: &commands.runnable}
	c.element = c.list.PushBack(c)
	if container {
		if commands.containerCount++; commands.containerCount == 1 {
			commands.containersSince = time.Now()
		}
	}
	return c
}

// SetPID sets the id of the command's first process.
func (c *Command) SetPID(pid int) {
	commands.mu.Lock()
	defer commands.mu.Unlock()
	c.pid, c.startedAt = pid, time.Now()
}

// Untrack reverses TrackCommand.
func (c *Command) Untrack() {
	commands.mu.Lock()
	defer commands.mu.Unlock()
	c.list.Remove(c.element)
	if c.list = nil; c.container {
		commands.containerCount--
	}
}

// countRunnable returns the number of runnable commands and the number of all commands.
func (s *commandSet) countRunnable(now time.Time) (runnable, total int) {
	// A scan of the sleeping commands ends after maxSleeping that still sleep.
	const maxReadings, maxSleeping, containerScanInterval = 128, 4, 100 * time.Millisecond
	s.mu.Lock()
	defer s.mu.Unlock()
	for readings, stillSleeping := min(s.sleeping.Len(), maxReadings), 0; readings > 0 && stillSleeping < maxSleeping; readings-- {
		if !s.updateFirst(&s.sleeping) {
			stillSleeping++
		}
	}
	for range min(s.runnable.Len(), maxReadings) {
		s.updateFirst(&s.runnable)
	}
	if since := s.containersSince; s.containerCount > 0 && s.containerScan.isOlderThan(now, containerScanInterval) {
		s.mu.Unlock()
		s.containerScan.refresh(func() { s.runnableContainers = countRunnableContainers(since) })
		s.mu.Lock()
	}
	total = s.runnable.Len() + s.sleeping.Len()
	return min(total, s.runnable.Len()+min(s.runnableContainers, s.containerCount)), total
}

// updateFirst reads the state of the first command in from, moves it to the list for that state, and
// reports whether it is runnable. It releases the lock during the reading.
func (s *commandSet) updateFirst(from *list.List) bool {
	if from.Len() == 0 {
		return false
	}
	c := from.Front().Value.(*Command)
	pid, startedAt := c.pid, c.startedAt
	s.mu.Unlock()
	runnable := pid == 0 || isCommandRunnable(pid, startedAt)
	s.mu.Lock()
	if c.list == nil {
		return false
	}
	c.list.Remove(c.element)
	switch {
	case runnable:
		c.list, c.element = &s.runnable, s.runnable.PushBack(c)
	case from == &s.runnable: // it may only be between two processes, so the next scan reads it first
		c.list, c.element = &s.sleeping, s.sleeping.PushFront(c)
	default:
		c.element = s.sleeping.PushBack(c)
	}
	return runnable
}

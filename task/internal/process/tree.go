//go:build linux || darwin

package process

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"slices"
	"syscall"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/backoff"
)

// tree is the processes of one command: those in its group, those with its marker in their environment, and the
// descendants of both.
type tree struct {
	group  int
	root   *os.Process // the command itself
	marker string
	log    *slog.Logger
	known  map[processID]bool // members stay members when their parent exits
	// isKnownEmpty is set if the command has exited by itself and left no process.
	isKnownEmpty bool
}

// listMembers returns the tree's live processes, without the watchdog. It confirms an empty result, since one scan
// can miss a process that forks and exits during it.
func (t *tree) listMembers() ([]processInfo, error) {
	if members, err := t.scanMembers(); len(members) > 0 || err != nil {
		return members, err
	}
	return t.scanMembers()
}

func (t *tree) scanMembers() ([]processInfo, error) {
	all, err := getProcessTable(t.group)
	if err != nil {
		return nil, err
	}
	queue := slices.Concat(all.byGroup[t.group], all.byMarker[t.marker])
	for id := range t.known {
		if p := all.byPID[id.pid]; p.processID == id {
			queue = append(queue, p)
		}
	}
	if p, live := all.byPID[t.root.Pid]; live && !errors.Is(t.root.Signal(syscall.Signal(0)), os.ErrProcessDone) {
		queue = append(queue, p)
	}
	var found []processInfo
	for t.known = map[processID]bool{}; len(queue) > 0; queue = queue[1:] {
		if p := queue[0]; p.pid != t.group && !t.known[p.processID] {
			t.known[p.processID] = true
			found, queue = append(found, p), append(queue, all.byParent[p.pid]...)
		}
	}
	return found, nil
}

// waitUntilEmpty polls until the tree has no live process. It returns the cause if ctx ends first.
func (t *tree) waitUntilEmpty(ctx context.Context) error {
	const maxPollInterval = 500 * time.Millisecond
	for interval := time.Millisecond; ; interval = min(2*interval, maxPollInterval) {
		members, err := t.listMembers()
		if len(members) == 0 || err != nil {
			return err
		}
		if !backoff.Sleep(ctx, interval) {
			return context.Cause(ctx)
		}
	}
}

// terminate sends the tree SIGTERM, and SIGKILL after grace. It waits without a timeout until no process is left,
// since the item must not run again concurrently with one. It returns the number of processes that got SIGTERM.
func (t *tree) terminate(ctx context.Context, s *shardjob.Shard, grace time.Duration) (signalledCount int) {
	startTime := time.Now()
	killer := killer{tree: t, killedAt: map[processID]time.Time{}}
	for pollInterval := time.Millisecond; ; pollInterval = min(2*pollInterval, 50*time.Millisecond) {
		listedAt := time.Now()
		members, err := t.listMembers()
		if err != nil {
			t.log.Warn("the command's processes cannot be listed, so only its group is killed", "error", err)
		}
		if len(members) == 0 {
			t.isKnownEmpty = err == nil && signalledCount == 0
			return signalledCount
		}
		if isLeaseLost(ctx, s) {
			grace = min(grace, leaseLossGrace)
		}
		if signalledCount == 0 {
			signalledCount = len(members)
			t.signal(members, syscall.SIGTERM)
			t.signal(members, syscall.SIGCONT)
		} else if time.Since(startTime) >= grace {
			killer.kill(members, listedAt)
		}
		time.Sleep(pollInterval)
	}
}

// unkillableAfter is how long a process must outlive its SIGKILL to be logged.
const unkillableAfter = 10 * time.Second

// killer sends SIGKILL to the members of a tree, and logs once if one of them survives it.
type killer struct {
	tree     *tree
	killedAt map[processID]time.Time
	logged   bool
}

// kill signals members, which were alive at listedAt or later. It does not signal the group, since
// the watchdog is needed to the end.
func (k *killer) kill(members []processInfo, listedAt time.Time) {
	for _, p := range members {
		err := syscall.Kill(p.pid, syscall.SIGKILL)
		killedAt, wasKilled := k.killedAt[p.processID]
		// A runnable process that got the signal is only waiting for a CPU on which to exit.
		survives := errors.Is(err, syscall.EPERM) || err == nil && !p.runnable
		if !wasKilled {
			k.killedAt[p.processID] = time.Now()
		} else if survives && !k.logged && listedAt.Sub(killedAt) >= unkillableAfter {
			k.logged = true
			k.tree.log.Warn("a process of the command cannot be killed, and the attempt waits for it", "process_group", k.tree.group, "pid", p.pid)
		}
	}
}

func (t *tree) signal(members []processInfo, signal syscall.Signal) {
	_ = syscall.Kill(-t.group, signal) // the next scan shows the result
	for _, p := range members {
		if p.group != t.group {
			_ = syscall.Kill(p.pid, signal)
		}
	}
}

// isLeaseLost also detects a loss after ctx is done for another cause.
func isLeaseLost(ctx context.Context, s *shardjob.Shard) bool {
	select {
	case <-s.LeaseLost():
		return true
	default:
		return errors.Is(context.Cause(ctx), shardjob.ErrLeaseLost)
	}
}

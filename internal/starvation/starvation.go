// Package starvation detects that this process is not being scheduled, so that its timeouts are
// not attributed to etcd.
package starvation

import (
	"context"
	"errors"
	"runtime"
	"sync"
	"time"

	"github.com/shardjob/shardjob/internal/backoff"
)

// ErrStarved replaces the description of a timeout while [IsDetected] is true.
var ErrStarved = errors.New("this process was starved of CPU or suspended")

const (
	heartbeatInterval = 250 * time.Millisecond
	// The process is starved while its accumulated delay is at least minDelay. maxDelay bounds how
	// long that lasts once heartbeats are on time again.
	minDelay, maxDelay = time.Second, 4 * time.Second
)

// detector accumulates the time by which heartbeats are late. Time in which they are not is subtracted.
type detector struct {
	mu            sync.Mutex
	monitorCount  int
	lastHeartbeat time.Time
	delay         time.Duration
}

var process detector

func (d *detector) delayAt(now time.Time) time.Duration {
	gap := now.Sub(d.lastHeartbeat)
	onTime := min(gap, heartbeatInterval)
	return min(max(d.delay+(gap-onTime)-onTime, 0), maxDelay)
}

// recordHeartbeat also adds monitorChange to the number of running monitors.
func (d *detector) recordHeartbeat(monitorChange int) {
	d.mu.Lock()
	defer d.mu.Unlock()
	now := time.Now()
	if d.delay = d.delayAt(now); d.monitorCount == 0 {
		d.delay = 0
	}
	d.lastHeartbeat = now
	d.monitorCount += monitorChange
}

// Monitor measures the scheduling delay until ctx ends.
func Monitor(ctx context.Context) {
	process.recordHeartbeat(1)
	defer process.recordHeartbeat(-1)
	for backoff.Sleep(ctx, heartbeatInterval) {
		// A timer's goroutine runs ahead of the run queue, but one that reads from a socket does not.
		runtime.Gosched()
		process.recordHeartbeat(0)
	}
}

// IsDetected reports whether a running [Monitor] has been delayed by a second or more just now.
func IsDetected() bool {
	process.mu.Lock()
	defer process.mu.Unlock()
	return process.monitorCount > 0 && process.delayAt(time.Now()) >= minDelay
}

//go:build !linux

package pressure

import "time"

// isCommandRunnable assumes that a command computes for its first 100 ms, since there is no /proc.
func isCommandRunnable(_ int, startedAt time.Time) bool {
	return time.Since(startedAt) < 100*time.Millisecond
}

func countRunnableThreads() int { return 0 }

func countRunnableContainers(time.Time) int { return 0 }

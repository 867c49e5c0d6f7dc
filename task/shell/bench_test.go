//go:build linux || darwin

package shell_test

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"testing"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/task"
	"github.com/shardjob/shardjob/task/internal/tasktest"
	"github.com/shardjob/shardjob/task/shell"
)

func BenchmarkScript(b *testing.B) {
	b.Run("empty", func(b *testing.B) { tasktest.Measure(b, shell.Config{Script: ":"}) })
	secret := task.Environment{Secrets: map[string]task.Secret{"KEY": tasktest.NewSecret(b, "a-secret-to-look-for")}}
	for _, mib := range []int{1, 10} {
		b.Run(fmt.Sprint("output-MiB=", mib), func(b *testing.B) {
			tasktest.Measure(b, shell.Config{Script: fmt.Sprint("yes a line of output | head -c ", mib<<20), Environment: secret})
		})
	}
}

// sleepScript appends its pid to the file "pids" and sleeps.
const sleepScript = `echo $$ >>pids; exec sleep 600`

// BenchmarkLostLease times the termination of concurrent scripts.
func BenchmarkLostLease(b *testing.B) {
	for _, n := range []int{10, 100, 1000} {
		b.Run(fmt.Sprint("scripts=", n), func(b *testing.B) {
			for b.Loop() {
				b.StopTimer()
				dir := b.TempDir()
				handler := shell.Config{Script: sleepScript, Dir: dir}.Handler()
				ctx, cancel := context.WithCancelCause(b.Context())
				var attempts sync.WaitGroup
				for range n {
					attempts.Go(func() {
						if err := handler(ctx, tasktest.NewShard()); !errors.Is(err, shardjob.ErrLeaseLost) {
							b.Error(err)
						}
					})
				}
				waitForPIDs(b, dir, n)
				b.StartTimer()
				cancel(shardjob.ErrLeaseLost)
				attempts.Wait()
			}
		})
	}
}

// BenchmarkKilledRunner times the watchdogs of concurrent scripts.
func BenchmarkKilledRunner(b *testing.B) {
	for _, n := range []int{10, 100, 1000} {
		b.Run(fmt.Sprint("scripts=", n), func(b *testing.B) {
			for b.Loop() {
				b.StopTimer()
				dir := b.TempDir()
				runner := startConcurrentScripts(b, dir, n, sleepScript)
				pids := waitForPIDs(b, dir, n)
				b.StartTimer()
				runner.Kill()
				testbed.WaitUntil(b, "the scripts' end", func() bool {
					pids = filterAlive(pids)
					return len(pids) == 0
				})
				b.StopTimer()
				testbed.WaitUntil(b, "the watchdogs' end", func() bool { return len(listScratchDirectories(dir)) == 0 })
				b.StartTimer()
			}
		})
	}
}

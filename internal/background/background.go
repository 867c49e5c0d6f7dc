// Package background runs a goroutine that its owner stops and waits for.
package background

import (
	"context"
	"sync"
)

// Start calls run in a goroutine. stop cancels run's context and waits for it to return.
func Start(ctx context.Context, run func(context.Context)) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	var running sync.WaitGroup
	running.Go(func() { run(ctx) })
	return func() {
		cancel()
		running.Wait()
	}
}

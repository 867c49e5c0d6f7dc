package depend

import (
	"context"
	"sync"

	"github.com/shardjob/shardjob/internal/background"
)

// sharedGoroutine is a reference-counted goroutine. The last release waits for it to return, so it never outlives
// the handlers.
type sharedGoroutine struct {
	mu             sync.Mutex
	referenceCount int
	stop           func()
}

// acquire starts run unless it is running.
func (s *sharedGoroutine) acquire(run func(context.Context)) (release func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.referenceCount++; s.referenceCount == 1 {
		s.stop = background.Start(context.Background(), run)
	}
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.referenceCount--; s.referenceCount == 0 {
			s.stop()
		}
	}
}

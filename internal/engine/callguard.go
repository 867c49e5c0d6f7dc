package engine

import (
	"runtime"
	"sync"
	"weak"
)

// CallGuard protects a job kind that stores one progress record for each run. A second handler of that kind would take
// the progress of the first for its own, and succeed without doing its work. The zero value is ready to use.
type CallGuard struct {
	// failedHandlers maps a weak.Pointer[Attempt] to the handler whose call has failed, or to nil during a call and
	// after a success.
	failedHandlers sync.Map
}

// Call returns the result of call if it is the first of attempt, or repeats a failed call of the same handler, as
// middleware may. Otherwise it returns refusalErr. handler is a pointer that identifies the caller.
func (g *CallGuard) Call(attempt *Attempt, handler any, refusalErr error, call func() error) error {
	key := any(weak.Make(attempt))
	if _, hasCalled := g.failedHandlers.LoadOrStore(key, nil); !hasCalled {
		runtime.AddCleanup(attempt, g.failedHandlers.Delete, key)
	} else if !g.failedHandlers.CompareAndSwap(key, handler, nil) {
		return refusalErr
	}
	hasSucceeded := false
	defer func() { // also after a panic
		if !hasSucceeded {
			g.failedHandlers.Store(key, handler)
		}
		runtime.KeepAlive(attempt) // the cleanup must follow the Store
	}()
	err := call()
	hasSucceeded = err == nil
	return err
}

package engine

import (
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/shardjob/shardjob/internal/errorlog"
)

// logRepeatInterval is how often a persistent error is logged again.
const logRepeatInterval = 30 * time.Second

// healthTracker holds the current error of each component, and logs when one appears, changes or is resolved.
type healthTracker struct {
	log *slog.Logger

	mu      sync.Mutex
	current map[string]componentError
}

type componentError struct {
	err     error
	limiter errorlog.Limiter // by message, so that alternating errors are not logged at each change
}

// set records the current error of component. Nil clears it.
func (t *healthTracker) set(component string, err error) {
	t.mu.Lock()
	old, hadError := t.current[component]
	shouldLog := hadError
	if err == nil {
		delete(t.current, component)
	} else {
		const maxMessages = 8
		shouldLog, old.err = old.limiter.Allow(err.Error(), logRepeatInterval, maxMessages), err
		t.current[component] = old
	}
	t.mu.Unlock()
	switch {
	case shouldLog && err == nil:
		t.log.Info("a component recovered", "component", component)
	case shouldLog:
		t.log.Warn("a component failed", "component", component, "error", err)
	}
}

// newReporter returns a function that calls set for component.
func (t *healthTracker) newReporter(component string) func(error) {
	return func(err error) { t.set(component, err) }
}

// getErrors returns the current errors of components, joined.
func (t *healthTracker) getErrors(components ...string) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	var errs []error
	for _, component := range components {
		errs = append(errs, t.current[component].err)
	}
	return errors.Join(errs...)
}

// clearExcept drops the errors of a session that has ended.
func (t *healthTracker) clearExcept(keep ...string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	maps.DeleteFunc(t.current, func(component string, _ componentError) bool { return !slices.Contains(keep, component) })
}

func (t *healthTracker) joinErrors() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	var errs []error
	for _, component := range slices.Sorted(maps.Keys(t.current)) {
		errs = append(errs, fmt.Errorf("%s: %w", component, t.current[component].err))
	}
	return errors.Join(errs...)
}

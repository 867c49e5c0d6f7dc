// Package errorlog limits the rate at which a recurring error is logged. Its types are not safe for concurrent use.
package errorlog

import (
	"log/slog"
	"time"
)

// Limiter admits each key once per interval. The zero value has admitted none.
type Limiter struct {
	intervalStart time.Time
	admitted      map[string]bool // since intervalStart
}

// Allow reports whether key is new in the current interval, and is among that interval's first maxKeys.
func (l *Limiter) Allow(key string, interval time.Duration, maxKeys int) bool {
	if time.Since(l.intervalStart) > interval {
		l.intervalStart, l.admitted = time.Now(), map[string]bool{}
	}
	if l.admitted[key] || len(l.admitted) >= maxKeys {
		return false
	}
	l.admitted[key] = true
	return true
}

// Reporter logs the failure of a retried operation: immediately, then once a minute, and when it is resolved.
type Reporter struct {
	Log     *slog.Logger
	Message string
	limiter Limiter
}

// Report takes the result of each attempt.
func (r *Reporter) Report(err error) {
	switch {
	case err != nil && r.limiter.Allow("", time.Minute, 1):
		r.Log.Warn(r.Message+"; retrying", "error", err)
	case err == nil && r.limiter.admitted != nil:
		r.limiter = Limiter{}
		r.Log.Info("resolved: " + r.Message)
	}
}

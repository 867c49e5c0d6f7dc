// Package queue gives the timers of Shardjob and of its peers one interface.
package queue

import (
	"context"
	"log/slog"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"
)

// Timer is the payload of a one-off timer. Unit and At together are unique.
type Timer struct {
	Unit    int       `json:"u"`
	At      time.Time `json:"t"` // zero: at once, and without a peer's scheduler
	Padding string    `json:"p"`
}

var padding = strings.Repeat("x", 46)

// NewTimer returns a timer whose JSON has about 100 bytes.
func NewTimer(unit int, at time.Time) Timer { return Timer{unit, at.UTC(), padding} }

func (t Timer) formatID() string {
	return "order-" + strconv.FormatInt(t.At.Unix(), 10) + "-" + strconv.Itoa(t.Unit)
}

// Queue is one process's connection to a system. Its timers are durable when a function returns.
type Queue struct {
	Set func(context.Context, Timer) error
	// SetBatch is the system's fastest bulk insert, or nil if it has none.
	SetBatch func(context.Context, []Timer) error
	// Close stops the handlers and closes the connections.
	Close func()
}

// Config sets up a [Queue].
type Config struct {
	Endpoints []string // of etcd, or PostgreSQL's URL
	Processes int      // that share PostgreSQL's connections
	Handler   func(Timer)
}

// System is a scheduler with durable timers.
type System struct {
	Name string
	// Start returns once the process fires timers.
	Start func(context.Context, Config) (Queue, error)
	// PollingInterval is how often it looks for due timers. That is not configurable, and adds to their lag.
	PollingInterval time.Duration
}

// Systems lists Shardjob and its peers.
var Systems = []System{{"shardjob", startShardjob, 0}, {"river", startRiver, 5 * time.Second}, {"dbos", startDBOS, time.Second}}

// FindSystem returns the element of Systems with name, which must exist.
func FindSystem(name string) System {
	return Systems[slices.IndexFunc(Systems, func(s System) bool { return s.Name == name })]
}

// NewLogger returns a logger that writes records of level and above to standard error.
func NewLogger(level slog.Level) *slog.Logger {
	return slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: level}))
}

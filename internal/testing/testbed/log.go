package testbed

import (
	"log/slog"
	"slices"
	"strings"
	"sync"
	"testing"
)

// Log is a logger that buffers records of every level in memory. It is safe to use after the test has ended.
type Log struct {
	*slog.Logger
	text syncBuffer
}

// NewLog returns a Log that is printed if the test fails. Pass its Logger field to the code under test.
func NewLog(t testing.TB) *Log {
	l := &Log{}
	l.Logger = slog.New(slog.NewTextHandler(&l.text, &slog.HandlerOptions{Level: slog.LevelDebug}))
	t.Cleanup(func() { l.text.printOnFailure(t, "log") })
	return l
}

// String returns the lines so far, in slog's text format.
func (l *Log) String() string { return l.text.String() }

// Contains reports whether one line contains all substrings.
func (l *Log) Contains(substrings ...string) bool { return l.Count(substrings...) > 0 }

// Count returns the number of lines that contain all substrings. Quotes in a substring need no backslash escapes.
func (l *Log) Count(substrings ...string) int {
	count := 0
	for line := range strings.Lines(strings.ReplaceAll(l.String(), `\"`, `"`)) {
		if !slices.ContainsFunc(substrings, func(substring string) bool { return !strings.Contains(line, substring) }) {
			count++
		}
	}
	return count
}

// syncBuffer is a text buffer that is safe for concurrent use.
type syncBuffer struct {
	mu   sync.Mutex
	text strings.Builder
}

func (tr *syncBuffer) Write(p []byte) (int, error) {
	tr.mu.Lock()
	defer tr.mu.Unlock()
	return tr.text.Write(p)
}

func (tr *syncBuffer) String() string {
	tr.mu.Lock()
	defer tr.mu.Unlock()
	return tr.text.String()
}

func (tr *syncBuffer) printOnFailure(t testing.TB, title string) {
	const limit = 32 << 10
	text := tr.String()
	if !t.Failed() || text == "" {
		return
	}
	if len(text) > limit {
		text = "[truncated] ..." + text[len(text)-limit:]
	}
	t.Logf("%s:\n%s", title, text)
}

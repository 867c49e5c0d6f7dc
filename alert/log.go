package alert

import (
	"fmt"
	"regexp"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/shardjob/shardjob/task"
)

const (
	maxLogLines = 20
	maxLogBytes = 2 << 10
	// logReadBytes exceeds maxLogBytes, so that a secret which straddles the start of Log.Text is still masked.
	logReadBytes = 16 << 10
)

// Log is the end of a failed attempt's log. It is read when the alert is sent, and is never stored in etcd.
type Log struct {
	// RunID, Attempt and Instance identify the attempt. For a workflow it is one of the step that failed first.
	// Attempt and Instance are zero if etcd did not return the run.
	RunID    string `json:"run_id"`
	Attempt  int    `json:"attempt,omitzero"`
	Instance string `json:"instance,omitzero"`
	// Text is the last 20 lines, of at most 2 KiB in all. It is valid UTF-8 without control characters, except for
	// line feeds and tabs.
	Text string `json:"text,omitzero"`
	// Partial is set if Text is from a copy that was made before the attempt ended.
	Partial bool `json:"partial,omitzero"`
	// Error is why the log could not be read. Text is then empty.
	Error string `json:"error,omitzero"`
}

// String returns a heading and the lines. Each line has a prefix, so that output cannot pass for a part of the alert.
func (l *Log) String() string {
	heading := "Log of " + l.RunID
	if l.Attempt > 1 {
		heading += fmt.Sprintf(", attempt %d", l.Attempt)
	}
	if l.Instance != "" {
		heading += ", on " + l.Instance
	}
	if l.Error != "" {
		return heading + ": cannot be read: " + l.Error
	}
	if l.Partial {
		heading += ", up to its last upload"
	}
	return heading + ":\n| " + strings.ReplaceAll(l.Text, "\n", "\n| ")
}

// Truncate returns a copy of l with the last lines of Text that fit in limit bytes, for a receiver with a size limit.
func (l *Log) Truncate(limit int) *Log {
	truncated := *l
	truncated.Text = keepLastLines(l.Text, limit)
	return &truncated
}

// keepLastLines returns a suffix of at most limit bytes. It splits a line only if the last line alone exceeds limit.
func keepLastLines(text string, limit int) string {
	const marker = "…"
	if len(text) <= limit {
		return text
	} else if limit <= len(marker) {
		return ""
	}
	if _, lines, found := strings.Cut(text[len(text)-limit-1:], "\n"); found {
		return lines
	}
	start := len(text) - limit + len(marker)
	for start < len(text) && !utf8.RuneStart(text[start]) {
		start++
	}
	return marker + text[start:]
}

var (
	terminalEscapePattern = regexp.MustCompile(`\x1b\[[0-?]*[ -/]*[@-~]`)
	lineEndReplacer       = strings.NewReplacer("\r\n", "\n", "\r", "\n")
)

// formatLogText converts the last logReadBytes of a log to a Log.Text. A task has masked its own secrets, but what a
// Go handler logs is stored unchanged.
func formatLogText(data []byte) string {
	redactor, text := task.NewRedactor(), string(data)
	if _, rest, found := strings.Cut(text, "\n"); found && len(data) == logReadBytes && strings.TrimSpace(rest) != "" {
		text = rest // the first line is incomplete
	}
	text = lineEndReplacer.Replace(terminalEscapePattern.ReplaceAllString(redactor.String(text), ""))
	text = strings.Map(func(c rune) rune {
		if c != '\n' && c != '\t' && (unicode.IsControl(c) || unicode.In(c, unicode.Bidi_Control, unicode.Zl, unicode.Zp)) {
			return utf8.RuneError
		}
		return c
	}, redactor.String(text)) // an escape sequence may have split a secret
	lines := strings.Split(strings.TrimRightFunc(text, unicode.IsSpace), "\n")
	return keepLastLines(strings.Join(lines[max(0, len(lines)-maxLogLines):], "\n"), maxLogBytes)
}

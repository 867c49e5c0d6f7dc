package cli

import (
	"bufio"
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/mattn/go-isatty"

	"github.com/shardjob/shardjob/admin"
)

// output performs all terminal writes, so that control characters from etcd or a file are escaped. It retains a
// write error, which Flush returns.
type output struct {
	*bufio.Writer
	json, indent bool
}

func newOutput() *output {
	return &output{Writer: bufio.NewWriterSize(os.Stdout, 64<<10), indent: isTerminal(os.Stdout)}
}

func isTerminal(f *os.File) bool { return isatty.IsTerminal(f.Fd()) }

func isControlRune(c rune) bool {
	return unicode.IsControl(c) || c > unicode.MaxASCII && (c == utf8.RuneError || unicode.In(c, unicode.Bidi_Control, unicode.Zl, unicode.Zp))
}

// escapeControls escapes each terminal control character in text, except those in allowed.
func escapeControls(text, allowed string) string {
	if !strings.ContainsFunc(text, isControlRune) {
		return text
	}
	var b strings.Builder
	for _, c := range text {
		if isControlRune(c) && !strings.ContainsRune(allowed, c) {
			b.WriteString(strings.Trim(strconv.QuoteRune(c), "'"))
		} else {
			b.WriteRune(c)
		}
	}
	return b.String()
}

func writeEscapedLine(w io.Writer, format string, args ...any) {
	for i, arg := range args {
		switch arg := arg.(type) {
		case string:
			args[i] = escapeControls(arg, "")
		case error:
			args[i] = escapeControls(arg.Error(), "")
		}
	}
	_, _ = fmt.Fprintln(w, escapeControls(fmt.Sprintf(format, args...), "\n"))
}

// printResult prints a line to standard output.
func (o *output) printResult(format string, args ...any) { writeEscapedLine(o, format, args...) }

// printDiagnostic prints a line to standard error.
func (o *output) printDiagnostic(format string, args ...any) {
	_ = o.Flush()
	writeEscapedLine(os.Stderr, format, args...)
}

// printValue prints value as JSON under --json, and otherwise calls printText.
func (o *output) printValue(value any, printText func()) error {
	if !o.json {
		printText()
		return nil
	}
	var text bytes.Buffer
	encoder := json.NewEncoder(&text)
	if encoder.SetEscapeHTML(false); o.indent {
		encoder.SetIndent("", "  ")
	}
	err := encoder.Encode(value)
	// encoding/json escapes only the control characters below U+0020.
	for rest := text.Bytes(); len(rest) > 0; {
		next := bytes.IndexFunc(rest, func(c rune) bool { return c > '~' && isControlRune(c) })
		if next < 0 {
			_, _ = o.Write(rest)
			break
		}
		c, size := utf8.DecodeRune(rest[next:])
		_, _ = fmt.Fprintf(o, `%s\u%04x`, rest[:next], c)
		rest = rest[next+size:]
	}
	return err
}

// printConfirmation reports the success of a command that has no other result.
func (o *output) printConfirmation(format string, args ...any) error {
	return o.printValue(map[string]string{"message": fmt.Sprintf(format, args...)}, func() { o.printResult(format, args...) })
}

// printTable prints rows in columns. Put free text last, since a column is as wide as its widest cell.
func (o *output) printTable(rows [][]string) {
	var widths []int
	for _, row := range rows {
		for i, cell := range row {
			if row[i] = escapeControls(cell, ""); cell == "" && i < len(row)-1 {
				row[i] = "-"
			}
			if i == len(widths) {
				widths = append(widths, 0)
			}
			widths[i] = max(widths[i], utf8.RuneCountInString(row[i]))
		}
	}
	for _, row := range rows {
		var text []byte
		for i, cell := range row[:len(row)-1] {
			text = fmt.Appendf(text, "%-*s", widths[i]+2, cell)
		}
		_, _ = o.Write(append(bytes.TrimRight(append(text, row[len(row)-1]...), " "), '\n'))
	}
}

// printProperties prints rows of a name and a value, except those whose value is empty.
func (o *output) printProperties(rows [][]string) {
	o.printTable(slices.DeleteFunc(rows, func(row []string) bool { return row[1] == "" }))
}

// truncateCell limits text to 120 characters.
func truncateCell(text string) string {
	if truncated := fmt.Sprintf("%.120s", text); truncated != text {
		return truncated + "…"
	}
	return text
}

// formatTime formats t so that the time flags can parse it.
func formatTime(t time.Time, zone *time.Location) string {
	if t.IsZero() {
		return ""
	}
	return t.In(zone).Format("2006-01-02 15:04:05.999 MST")
}

func formatElapsed(started, ended time.Time) string {
	if started.IsZero() {
		return ""
	}
	if ended.IsZero() {
		ended = time.Now()
	}
	if d := ended.Sub(started); d < time.Minute {
		return d.Round(time.Millisecond).String()
	}
	return ended.Sub(started).Round(time.Second).String()
}

var runStates = []admin.State{
	admin.Succeeded, admin.Failed, admin.TimedOut, admin.Stopped, admin.Interrupted, admin.Skipped, admin.Running, admin.Waiting, admin.Pending, admin.Unknown,
}

func formatStateCounts(counts map[admin.State]int64) string {
	var parts []string
	for _, state := range runStates {
		if counts[state] > 0 {
			parts = append(parts, fmt.Sprint(counts[state], " ", state))
		}
	}
	return strings.Join(parts, ", ")
}

func joinNonEmpty(separator string, parts ...string) string {
	return strings.Join(slices.DeleteFunc(parts, func(part string) bool { return part == "" }), separator)
}

func textIf(condition bool, text string) string {
	if condition {
		return text
	}
	return ""
}

func formatCount(n int, noun string) string { return fmt.Sprint(n, " ", noun, textIf(n != 1, "s")) }

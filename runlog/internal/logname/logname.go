// Package logname formats and parses the names under which logs are stored.
package logname

import (
	"crypto/sha256"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/shardjob/shardjob/internal/model/record"
)

// maxReadableLength is the number of bytes of a run id that its key retains.
const maxReadableLength = 150

// Name identifies one log.
type Name struct {
	RunKey  string // from FormatRunKey
	Attempt int
	Started time.Time
}

// ID identifies the log within its run.
func (n Name) ID() string { return fmt.Sprintf("%d-%d", n.Attempt, n.Started.UnixNano()) }

// formatReadable returns the part of a run key that precedes its hash.
func formatReadable(runID string) string {
	readable := strings.Map(func(c rune) rune {
		if record.IsNameRune(c) {
			return c
		}
		return '_'
	}, runID)
	return readable[:min(len(readable), maxReadableLength)]
}

// FormatRunKey returns the name prefix of a run's logs: a readable part, and a hash that keeps it unique despite
// truncation or a case-insensitive file system.
func FormatRunKey(runID string) string {
	sum := sha256.Sum256([]byte(runID))
	return fmt.Sprintf("%s.%x", formatReadable(runID), sum[:12])
}

var namePattern = regexp.MustCompile(`^([^/]*\.[0-9a-f]{24})[./](\d+)-(\d+)$`)

// Parse parses a run key and an ID that are joined by a dot or a slash.
func Parse(text string) (name Name, ok bool) {
	parts := namePattern.FindStringSubmatch(text)
	if parts == nil {
		return Name{}, false
	}
	attempt, attemptErr := strconv.Atoi(parts[2])
	started, startedErr := strconv.ParseInt(parts[3], 10, 64)
	return Name{parts[1], attempt, time.Unix(0, started)}, attemptErr == nil && startedErr == nil
}

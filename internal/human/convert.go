package human

import (
	"regexp"
	"strings"
	"time"
)

// sentenceTimePattern matches the two formats of a time in a status sentence or a wait reason.
var sentenceTimePattern = regexp.MustCompile(`\b\d{4}-\d\d-\d\d(?: \d\d:\d\d:\d\d UTC\b|T\d\d:\d\d:\d\d(?:\.\d+)?(?:Z\b|[+-]\d\d:\d\d))`)

// ConvertTimes rewrites each time in text to zone. It recognizes RFC 3339 and "2027-03-31 14:30:00 UTC". Wait reasons
// are stored as text, so they cannot be formatted for a reader's zone at their source.
func ConvertTimes(text string, zone *time.Location) string {
	return sentenceTimePattern.ReplaceAllStringFunc(text, func(match string) string {
		t, err := time.Parse(time.RFC3339Nano, strings.Replace(strings.Replace(match, " UTC", "Z", 1), " ", "T", 1))
		if err != nil {
			return match
		}
		return t.In(zone).Format("2006-01-02 15:04:05.999 MST")
	})
}

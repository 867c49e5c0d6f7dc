// Package human parses human-written durations, times and keywords.
package human

import (
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/agnivade/levenshtein"
)

const day = 24 * time.Hour

var (
	durationPartPattern = regexp.MustCompile(`^(\d+(?:\.\d+)?|\.\d+)\s*([A-Za-z]*)\s*`)
	units               = map[string]time.Duration{
		"ms": time.Millisecond, "millisecond": time.Millisecond,
		"s": time.Second, "sec": time.Second, "second": time.Second,
		"m": time.Minute, "min": time.Minute, "minute": time.Minute,
		"h": time.Hour, "hr": time.Hour, "hour": time.Hour,
		"d": day, "day": day, "w": 7 * day, "week": 7 * day,
	}
)

// ParseDuration parses durations such as "90s", "1h30m" and "2 days". Only zero may omit the unit.
func ParseDuration(text string) (time.Duration, error) {
	text = strings.TrimSpace(text)
	if number, err := strconv.ParseFloat(text, 64); err == nil {
		if number == 0 {
			return 0, nil
		}
		return 0, fmt.Errorf("%.40s has no unit; write %.40[1]ss for seconds or %.40[1]sm for minutes", text)
	}
	var total float64
	for rest := text; ; {
		part := durationPartPattern.FindStringSubmatch(rest)
		if part == nil || parseUnit(part[2]) == 0 {
			return 0, fmt.Errorf("%.40q is not a duration such as 30s, 5m, 1h30m or 2d", text)
		}
		number, _ := strconv.ParseFloat(part[1], 64)
		if total += number * float64(parseUnit(part[2])); total >= math.MaxInt64 {
			return 0, fmt.Errorf("%.40q is longer than 292 years", text)
		}
		if rest = rest[len(part[0]):]; rest == "" {
			return time.Duration(math.Round(total)), nil
		}
	}
}

// parseUnit returns 0 for an unknown name, and for "M", which is ambiguous between minutes and months.
func parseUnit(name string) time.Duration {
	if name == "M" {
		return 0
	}
	name = strings.ToLower(name)
	if d, ok := units[name]; ok {
		return d
	}
	return units[strings.TrimSuffix(name, "s")]
}

// NormalizeKeyword lowercases word and removes its separators: underscores, hyphens and spaces.
func NormalizeKeyword(word string) string { return separatorRemover.Replace(strings.ToLower(word)) }

var separatorRemover = strings.NewReplacer("_", "", "-", "", " ", "")

// FindNearest returns the choice of which word is most likely a misspelling, or "".
func FindNearest(word string, choices []string) string {
	word = NormalizeKeyword(fmt.Sprintf("%.200s", word))
	best, minDistance := "", min(3, (len(word)+2)/3)+1
	for _, choice := range choices {
		folded := NormalizeKeyword(choice)
		distance := levenshtein.ComputeDistance(word, folded)
		if distance > 2 && len(word) >= 4 && strings.Contains(folded, word) {
			distance = 2
		}
		if distance < minDistance {
			best, minDistance = choice, distance
		}
	}
	return best
}

// FormatSuggestion returns the message suffix `; did you mean "…"?`, or "".
func FormatSuggestion(word string, choices []string) string {
	if nearest := FindNearest(word, choices); nearest != "" {
		return fmt.Sprintf("; did you mean %q?", nearest)
	}
	return ""
}

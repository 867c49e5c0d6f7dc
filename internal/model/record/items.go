package record

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// Items is a sorted set of item numbers, stored as text such as "0-3,7".
type Items []int

var spacedDash = regexp.MustCompile(`\s*(?:-|–|\.\.)\s*`)

// ParseItems reads numbers and ranges that are separated by commas or spaces.
func ParseItems(text string) (Items, error) {
	if strings.Trim(text, "0123456789,-") != "" { // stored text needs no normalization, which would dominate its parse time
		text = spacedDash.ReplaceAllString(strings.Trim(text, "[] "), "-")
	}
	var items Items
	for field := range strings.FieldsFuncSeq(text, isItemSeparator) {
		low, high, isRange := strings.Cut(field, "-")
		if !isRange {
			high = low
		}
		first, errFirst := strconv.Atoi(low)
		last, errLast := strconv.Atoi(high)
		if errFirst != nil || errLast != nil || first > last {
			return nil, fmt.Errorf("%q is not an item or a range of items; write them as in \"0,3,5-7\"", TruncateText(field, 40))
		}
		if last >= MaxShards || len(items)+last-first >= 2*MaxShards {
			return nil, fmt.Errorf("%q exceeds the limit of %d items", field, MaxShards)
		}
		for item := first; item <= last; item++ {
			items = append(items, item)
		}
	}
	slices.Sort(items)
	return slices.Compact(items), nil
}

func isItemSeparator(c rune) bool {
	return c == ',' || c == ';' || c == ' ' || c == '\t' || c == '\r' || c == '\n'
}

// Has reports whether item is in the set.
func (s Items) Has(item int) bool {
	_, found := slices.BinarySearch(s, item)
	return found
}

func (s Items) String() string {
	text, _ := s.MarshalText()
	return string(text)
}

// MarshalText implements encoding.TextMarshaler.
func (s Items) MarshalText() ([]byte, error) {
	var text []byte
	for i := 0; i < len(s); i++ {
		if i > 0 {
			text = append(text, ',')
		}
		first := i
		for i+1 < len(s) && s[i+1] == s[i]+1 {
			i++
		}
		text = strconv.AppendInt(text, int64(s[first]), 10)
		if i > first {
			text = strconv.AppendInt(append(text, '-'), int64(s[i]), 10)
		}
	}
	return text, nil
}

// UnmarshalText implements encoding.TextUnmarshaler.
func (s *Items) UnmarshalText(text []byte) (err error) {
	*s, err = ParseItems(string(text))
	return err
}

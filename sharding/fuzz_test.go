package sharding

import (
	"reflect"
	"strings"
	"testing"
)

// A job's capabilities are appended to its selector, so a further requirement must leave the others as they are.
func FuzzSelectorTakesAnotherRequirement(f *testing.F) {
	f.Add("zone in (a, b), !gpu, tier != , disk==ssd, x NOT IN(y)")
	f.Fuzz(func(t *testing.T, text string) {
		const suffix = ",added"
		parsed, err := parseSelector(text)
		if err != nil || strings.TrimSpace(text) == "" || len(text+suffix) > maxSelectorLength {
			return
		}
		extended, err := parseSelector(text + suffix)
		if expected := append(parsed, requirement{key: "added"}); err != nil || !reflect.DeepEqual(extended, expected) {
			t.Errorf("%q gives %+v, %v; want %+v", text+suffix, extended, err, expected)
		}
	})
}

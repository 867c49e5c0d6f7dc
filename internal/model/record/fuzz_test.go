package record

import (
	"slices"
	"testing"
)

func FuzzCompactResultsRoundTrip(f *testing.F) {
	f.Add("1798905600000:12:3 1000:2009:1000:2")
	f.Fuzz(func(t *testing.T, text string) {
		var results, again CompactResults
		if results.UnmarshalText([]byte(text)) != nil {
			return
		}
		encoded, _ := results.MarshalText() // it never fails
		if err := again.UnmarshalText(encoded); err != nil || !slices.Equal(again, results) {
			t.Errorf("%q is %v, but its encoding %q is %v, %v", text, results, encoded, again, err)
		}
	})
}

func FuzzItemsRoundTrip(f *testing.F) {
	f.Add("0, 5-7,3,6")
	f.Fuzz(func(t *testing.T, text string) {
		items, err := ParseItems(text)
		if err != nil {
			return
		}
		again, err := ParseItems(items.String())
		if err != nil || !slices.Equal(again, items) || !slices.IsSorted(items) || len(slices.Compact(again)) != len(items) {
			t.Errorf("%q is %v, which parses as %v, %v", text, items, again, err)
		}
	})
}

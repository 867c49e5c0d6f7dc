package human_test

import (
	"testing"
	"time"

	"github.com/shardjob/shardjob/internal/human"
)

// An accepted time must be an ordered span, and its start must parse again from each form that the command prints.
func FuzzParseTime(f *testing.F) {
	for _, text := range []string{"2027-03-28", "31 Mar 2027, 14:30 CEST", "2027-10-31T02:30:00.5+01:00", "yesterday 9:00", "1.5h 2m ago", "in 3 days"} {
		f.Add(text)
	}
	zone, err := time.LoadLocation("Europe/Berlin")
	if err != nil {
		f.Fatal(err)
	}
	now := time.Date(2027, 3, 28, 12, 0, 0, 0, zone)
	f.Fuzz(func(t *testing.T, text string) {
		span, err := human.ParseTime(text, zone, now)
		if err != nil {
			return
		}
		if length := span.Last.Sub(span.First); length < 0 || length > 26*time.Hour {
			t.Fatalf("%q is the span from %v to %v", text, span.First, span.Last)
		}
		if year := span.First.UTC().Year(); year < 0 || year > 9999 { // RFC 3339 has no such year
			return
		}
		formatted := span.First.UTC().Format(time.RFC3339Nano)
		if again, err := human.ParseTime(formatted, zone, now); err != nil || !again.First.Equal(span.First) {
			t.Errorf("%q is %s, which parses as %v, %v", text, formatted, again.First, err)
		}
	})
}

package human_test

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/shardjob/shardjob/internal/human"
)

// checkParseResult requires got to equal want or, if want starts with "!", err to contain the rest of want.
func checkParseResult(t *testing.T, text, got string, err error, want string) {
	t.Helper()
	part, wantError := strings.CutPrefix(want, "!")
	if wantError && (err == nil || !strings.Contains(err.Error(), part)) || !wantError && (err != nil || got != want) {
		t.Errorf("parsing %q: got %s, %v; want %s", text, got, err, want)
	}
}

func TestDuration(t *testing.T) {
	for text, want := range map[string]string{
		"0": "0s", "90s": "1m30s", " 1h 30m ": "1h30m0s", "1.5H": "1h30m0s", "2 days": "48h0m0s", "1w": "168h0m0s", "5 mins": "5m0s", "250ms": "250ms",
		"30": "!write 30s for seconds or 30m", "1h30": "!not a duration", "1M": "!not a duration", "-1s": "!not a duration", "": "!not a duration",
		"1,5h": "!not a duration", "1 month": "!not a duration", "999999w": "!292 years",
	} {
		d, err := human.ParseDuration(text)
		checkParseResult(t, text, d.String(), err, want)
	}
}

func loadZone(t *testing.T, name string) *time.Location {
	location, err := time.LoadLocation(name)
	if err != nil {
		t.Fatal(err)
	}
	return location
}

func TestTime(t *testing.T) {
	berlin, now := loadZone(t, "Europe/Berlin"), time.Date(2027, 6, 30, 23, 0, 0, 0, time.UTC) // 1 July there
	for text, want := range map[string]string{
		"now": "06-30 23:00", "2h ago": "06-30 21:00", "-1d": "06-29 23:00", "in 10 minutes": "06-30 23:10",
		"today": "06-30 22:00", "Yesterday 6:30": "06-30 04:30", "14:30": "07-01 12:30", "2027/1/5": "01-04 23:00",
		"2027-01-05t10:00:00z": "01-05 10:00", "2027-01-05 10:00 +0530": "01-05 04:30", "2027-01-05T10:00-03": "01-05 13:00",
		"2027-10-31 02:30 CEST": "10-31 00:30", "2027-10-31 02:30 CET": "10-31 01:30",
		"2027-10-31 02:30": "!add +02:00 or +01:00", "2027-03-28 02:30": "!clock change skips it", "2027-01-05 10:00 EST": "!add an offset",
		"2027-01-05 10:00 pm": "!add an offset", "01/02/2027": "!write the year first", "2027-02-30": "!calendar", "2h": `!"2h ago" or "in 2h"`,
	} {
		span, err := human.ParseTime(text, berlin, now)
		checkParseResult(t, text, span.First.UTC().Format("01-02 15:04"), err, want)
	}
}

func TestFormattedTimesRoundTripAndLieWithinTheirDay(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for _, name := range []string{"Europe/Berlin", "America/Santiago", "America/Havana", "Australia/Lord_Howe", "Asia/Kathmandu"} {
		location := loadZone(t, name)
		for range 3000 {
			at := time.UnixMilli(1_700_000_000_000 + random.Int64N(40_000_000_000)).In(location)
			text := at.Format("2006-01-02 15:04:05.999 MST")
			if span, err := human.ParseDate(text, location); err != nil || !span.First.Equal(at) {
				t.Fatalf("%q gives %v, %v", text, span.First, err)
			}
			day, err := human.ParseDate(text[:10], location)
			if err != nil || at.Before(day.First) || at.After(day.Last) || day.First.In(location).Day() != day.Last.In(location).Day() {
				t.Fatalf("the day of %q is %v, %v", text, day, err)
			}
		}
	}
}

func TestNearest(t *testing.T) {
	choices := []string{"cron", "time_zone", "billing.invoices"}
	for word, want := range map[string]string{"corn": "cron", "TimeZone": "time_zone", "invoices": "billing.invoices", "x": "", "retention": ""} {
		if got := human.FindNearest(word, choices); got != want {
			t.Errorf("Nearest(%q) = %q, want %q", word, got, want)
		}
	}
}

func TestDateAcceptsMonthNamesAndRejectsAmbiguousOrder(t *testing.T) {
	for text, want := range map[string]string{
		"31 Mar 2027": "2027-03-31 00:00", "March 3, 2027 14:30": "2027-03-03 14:30", "1-sept-2027": "2027-09-01 00:00",
		"31 Feb 2027": "not a valid calendar date", "1 Mars 2027": "is not a time", "01/02/2027": "write the year first", "1.2.27": "write the year first",
	} {
		span, err := human.ParseDate(text, time.UTC)
		if got := fmt.Sprint(span.First, err); !strings.Contains(got, want) {
			t.Errorf("%s: got %s, want %s", text, got, want)
		}
	}
}

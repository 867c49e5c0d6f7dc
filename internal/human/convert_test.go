package human_test

import (
	"testing"

	"github.com/shardjob/shardjob/internal/human"
)

func TestConvertTimesRewritesOnlyCompleteTimes(t *testing.T) {
	t.Parallel()
	berlin := loadZone(t, "Europe/Berlin")
	for text, want := range map[string]string{
		"It fires next at 2027-01-31 23:30:00 UTC.":                     "It fires next at 2027-02-01 00:30:00 CET.",
		"a at 2027-07-01T06:00:00.25Z, until 2027-07-01T09:00:00+09:00": "a at 2027-07-01 08:00:00.25 CEST, until 2027-07-01 02:00:00 CEST",
		"2027-01-31, 2027-01-31T06:00:00 and 2027-13-31T06:00:00Z":      "2027-01-31, 2027-01-31T06:00:00 and 2027-13-31T06:00:00Z",
	} {
		if got := human.ConvertTimes(text, berlin); got != want {
			t.Errorf("ConvertTimes(%q) = %q, want %q", text, got, want)
		}
	}
}

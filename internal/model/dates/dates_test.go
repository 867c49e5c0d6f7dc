package dates

import (
	"strings"
	"testing"
	"time"

	"github.com/shardjob/shardjob/internal/model/cron"
	"github.com/shardjob/shardjob/internal/model/record"
)

func parseTime(t testing.TB, zone, text string) time.Time {
	location, err := cron.LoadZone(zone)
	if err != nil {
		t.Fatal(err)
	}
	parsed, err := time.Parse(time.RFC3339, text)
	if err != nil {
		t.Fatal(err)
	}
	return parsed.In(location)
}

func applyOffset(t testing.TB, text string, fire time.Time) time.Time {
	offset, err := ParseOffset(text)
	if err != nil {
		t.Fatal(err)
	}
	return offset.Apply(fire)
}

func TestOffsets(t *testing.T) {
	fire := parseTime(t, "Europe/Berlin", "2027-03-31T02:30:15+02:00") // a Wednesday
	for text, want := range map[string]string{
		"": "2027-03-31 02:30:15", "now": "2027-03-31 02:30:15", "today": "2027-03-31 00:00:00",
		" Yesterday ": "2027-03-30 00:00:00", "tomorrow": "2027-04-01 00:00:00", "yesterday + 6h": "2027-03-30 06:00:00",
		"2 days ago": "2027-03-29 02:30:15", "-1d": "2027-03-30 02:30:15", "in 2 weeks": "2027-04-14 02:30:15",
		"3 days ago": "2027-03-28 03:00:00", "3 days ago - 1 day": "2027-03-27 02:30:15", "72 hours ago": "2027-03-28 01:30:15",
		"1 month ago": "2027-02-28 02:30:15", "-37 months": "2024-02-29 02:30:15", "+1 quarter": "2027-06-30 02:30:15",
		"70 years ago": "1957-03-31 02:30:15", "the previous hour": "2027-03-31 01:00:00", "next minute": "2027-03-31 02:31:00",
		"last week": "2027-03-22 00:00:00", "last quarter": "2026-10-01 00:00:00", "this year": "2027-01-01 00:00:00",
		"first day of last month": "2027-02-01 00:00:00", "the last day of the previous month": "2027-02-28 00:00:00",
		"first day of the month": "2027-03-01 00:00:00", "last day of 2 months ago": "2027-01-31 00:00:00",
		"day 30 of last month": "2027-02-28 00:00:00", "start of 2 days ago": "2027-03-29 00:00:00",
		"Monday of last week": "2027-03-22 00:00:00", "sun of this week": "2027-04-04 00:00:00",
		"last wednesday": "2027-03-24 00:00:00", "next friday": "2027-04-02 00:00:00",
		"last friday of last month": "2027-02-26 00:00:00", "last weekday of last month": "2027-02-26 00:00:00",
		"first weekday of next year": "2028-01-03 00:00:00", "3 weekdays ago": "2027-03-26 02:30:15",
		"previous weekday": "2027-03-30 00:00:00", "last day of last year minus 1 week": "2026-12-24 00:00:00",
	} {
		if got := applyOffset(t, text, fire).Format(time.DateTime); got != want {
			t.Errorf("offset %q is %s, want %s", text, got, want)
		}
	}
}

func TestOffsetsAcrossClockChanges(t *testing.T) {
	for _, c := range []struct{ zone, fire, offset, want string }{
		{"America/Santiago", "2027-09-06T00:30:00-03:00", "yesterday", "2027-09-05T01:00:00-03:00"}, // it has no midnight
		{"America/Santiago", "2027-09-05T12:00:00-03:00", "today - 1 day", "2027-09-04T00:00:00-04:00"},
		{"America/Havana", "2027-11-08T12:00:00-05:00", "yesterday", "2027-11-07T00:00:00-04:00"}, // it has two
		{"America/Nuuk", "2027-03-28T23:30:00-01:00", "1 day ago", "2027-03-27T22:59:59-02:00"},   // it ends at 23:00
		{"Pacific/Apia", "2011-12-31T06:00:00+14:00", "yesterday", "2011-12-29T23:59:59-10:00"},   // 30 December was skipped
		{"Pacific/Apia", "2011-12-29T06:00:00-10:00", "tomorrow", "2011-12-31T00:00:00+14:00"},
		{"Europe/Berlin", "2027-10-31T02:05:00+01:00", "previous hour", "2027-10-31T02:00:00+02:00"},
		{"Europe/Berlin", "2027-10-31T03:05:00+01:00", "previous hour", "2027-10-31T02:00:00+01:00"},
		{"Europe/Berlin", "2027-03-28T03:05:00+02:00", "previous hour", "2027-03-28T01:00:00+01:00"},
		{"Asia/Kathmandu", "2027-01-01T00:10:00+05:45", "previous hour", "2026-12-31T23:00:00+05:45"},
		{"Australia/Lord_Howe", "2027-10-03T03:10:00+11:00", "previous hour", "2027-10-03T02:30:00+11:00"},
	} {
		if got := applyOffset(t, c.offset, parseTime(t, c.zone, c.fire)).Format(time.RFC3339); got != c.want {
			t.Errorf("offset %q at %s in %s is %s, want %s", c.offset, c.fire, c.zone, got, c.want)
		}
	}
}

func TestFormats(t *testing.T) {
	date := parseTime(t, "Europe/Berlin", "2027-01-03T15:04:05.678+01:00")
	for text, want := range map[string]string{
		"": "2027-01-03", "yyyyMMdd": "20270103", "%Y%m%d": "20270103", "yyyy/MM/dd/HH": "2027/01/03/15", "d.M.yy": "3.1.27",
		"RFC3339": "2027-01-03T15:04:05+01:00", "unix": "1798985045", "yyyy-MM-ddTHH:mm:ss.SSS": "2027-01-03T15:04:05.678",
		"YYYY-'W'ww": "2026-W53", "%G-W%V-%u": "2026-W53-7", "yyyy'Q'Q": "2027Q1", "EEE, d MMMM h:mm a": "Sun, 3 January 3:04 PM",
		"dt=%F/h=%-H 100%% Jan 2006": "dt=2027-01-03/h=15 100% Jan 2006", "%j %T%:z %Z": "003 15:04:05+01:00 CET", "yyyy年MM月": "2027年01月",
	} {
		format, err := ParseFormat(text)
		if got := format.Apply(date); got != want || err != nil {
			t.Errorf("format %q gives %q and error %v, want %q", text, got, err, want)
		}
	}
}

func TestInvalidTextIsRefusedWithAReason(t *testing.T) {
	checkErrors := func(parse func(string) error, reasons map[string]string) {
		for text, reason := range reasons {
			if err := parse(text); err == nil || !strings.Contains(err.Error(), reason) {
				t.Errorf("%q has the error %v, want one with %q", text, err, reason)
			}
		}
	}
	checkErrors(func(text string) error { _, err := ParseOffset(text); return err }, map[string]string{
		"yesterdy": `found "yesterdy"`, "3 days": "no direction", "-1m": "minutes or months", "previous business day": "holidays",
		"end of last month": "exclusive bound", "monday of last month": "a week", "this friday": "friday of this week",
		"day 0 of this month": "from 1", "day 32 of this month": "up to 31", "1.5 days ago": `found "."`, "101 years ago": "limit of 100",
		"yesterday 6h": "a shift", "first day of": "at its end", "99999999999999999999 days ago": "whole number",
		strings.Repeat("+1d", 100): "limit is 200",
	})
	checkErrors(func(text string) error { _, err := ParseFormat(text); return err }, map[string]string{
		"YYYY-mm-DD": "write dd", "YYYY-MM-dd": "year of the week", "yyyy-mm-dd": "are minutes", "%Y-%M-%d": "are minutes",
		"yyyy-mm-dd HH:mm": "are minutes", "yyyymm": "are minutes", "yyyy-MM-dd HH:MM": "are the month", "%H:%m": "are the month",
		"yyyy-MM-dd hh:mm": "1 to 12", "yyyy-ww": "another year", "2006-01-02": "Go layout", "20270101": "no field", "dt=yyyy": "single quotes",
		"%Y-%": "directive", "%Y%W": "directive", "yyyy'Q": "not closed", "yyyy\n": "control", "HH24": "write HH", "HH:MI": "write mm",
	})
	checkErrors(func(text string) error { _, err := ParseDeadline(text, ""); return err }, map[string]string{
		"24:00": "neither", "6": "neither", "6am": "neither", "2d": "48h", "-1h": "not from 1s", "0": "not from 1s", "9000h": "366 days",
	})
}

func TestDeadlines(t *testing.T) {
	for _, c := range []struct{ deadline, fire, want string }{
		{"06:00", "2027-01-05T02:00:00+01:00", "2027-01-05T06:00:00+01:00"},
		{"6:00:30", "2027-01-05T22:00:00+01:00", "2027-01-06T06:00:30+01:00"},
		{"06:00", "2027-01-05T06:00:00+01:00", "2027-01-06T06:00:00+01:00"},
		{"06:00", "2027-03-28T01:00:00+01:00", "2027-03-28T06:00:00+02:00"},
		{"02:30", "2027-03-28T01:00:00+01:00", "2027-03-28T03:00:00+02:00"},
		{"02:30", "2027-10-31T01:00:00+02:00", "2027-10-31T02:30:00+02:00"},
		{"02:30", "2027-10-31T02:45:00+02:00", "2027-11-01T02:30:00+01:00"},
		{"5h", "2027-03-28T01:00:00+01:00", "2027-03-28T07:00:00+02:00"},
	} {
		deadline, err := ParseDeadline(c.deadline, "Europe/Berlin")
		if err != nil {
			t.Fatal(err)
		}
		fire, want := record.At(parseTime(t, "", c.fire)), record.At(parseTime(t, "", c.want))
		if got := deadline.Apply(fire); got != want {
			t.Errorf("deadline %q of %s is %v, want %v", c.deadline, c.fire, got, want)
		}
		if before, at := deadline.GetLastDueFire(want-1), deadline.GetLastDueFire(want); before >= fire || at < fire {
			t.Errorf("deadline %q: the last due fire goes from %v to %v at %v, want it to pass %v", c.deadline, before, at, want, fire)
		}
	}
}

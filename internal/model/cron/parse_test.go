package cron

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"time"
)

func mustParse(t testing.TB, expr, zone string) *Schedule {
	t.Helper()
	s, err := Parse(expr, zone)
	if err != nil {
		t.Fatal(err)
	}
	return s
}

// parseTime parses an RFC 3339 time; "none" is the zero time.
func parseTime(t testing.TB, text string) time.Time {
	t.Helper()
	if text == "none" {
		return time.Time{}
	}
	parsed, err := time.Parse(time.RFC3339, text)
	if err != nil {
		t.Fatal(err)
	}
	return parsed
}

func checkErrorContains(t *testing.T, input string, err error, want string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("%.60q: error %v, want one with %q", input, err, want)
	}
}

func TestExpectedFires(t *testing.T) {
	t.Parallel()
	for _, file := range []string{"crontab.tsv", "dst.tsv", "quartz.tsv"} {
		data, err := os.ReadFile("testdata/" + file)
		if err != nil {
			t.Fatal(err)
		}
		for i, line := range strings.Split(strings.TrimSpace(string(data)), "\n")[1:] {
			t.Run(fmt.Sprintf("%s:%d", file, i+2), func(t *testing.T) {
				row := strings.Split(strings.TrimSpace(line), "\t")
				expr, _, _ := strings.Cut(line, "\t")
				if row[3] == "invalid" {
					_, err := Parse(expr, row[1])
					checkErrorContains(t, expr, err, "cron")
				} else if got := mustParse(t, expr, row[1]).Next(parseTime(t, row[2])); !got.Equal(parseTime(t, row[3])) {
					t.Errorf("%s: got %v", line, got)
				}
			})
		}
	}
}

func TestEquivalentExpressions(t *testing.T) {
	t.Parallel()
	for clean, spellings := range map[string][]string{
		"0 9 * * 1-5": {
			"0\t9  *\u00a0* mon-fri\n", "\ufeff0 9 * * Monday–Friday", `"0 9 * * 1-5"`, "0 9 * * mon,tues,wed,thurs,fri",
			"quartz: 0 0 9 ? * 2-6", "Spring:0 0 9 * * 1-5", "robfig: 0 0 9 * * 1-5", "crontab: 0 9 * * 1-5",
			"0 0 9 ? * 2-6 *", "TZ=UTC 0 9 * * 1-5", "quartz: CRON_TZ=UTC 0 0 9 ？ * 2-6",
		},
		"0 9 * * SUN":                {"0 9 * * 7", "spring: 0 0 9 * * 0", "spring: 0 0 9 * * 7", "quartz: 0 0 9 ? * 1"},
		"0 9 * * SUN,TUE,THU,SAT":    {"0 9 * * */2", "0 0 9 ? * */2", "0 0 9 ? * 1/2 *"},
		"0 9 * * MON,WED,FRI,SUN":    {"spring: 0 0 9 * * */2", "0 9 * * 1-7/2"},
		"0 0,2,22 * 1,12 *":          {"0 22-2/2 * December-January *"},
		"0,20,40 * * * * *":          {"/20 * * * * ?", "@every 20s", "@EVERY 0m 20S"},
		"0 0 * * *":                  {"@Daily", "@midnight", "0 */24 * * *"},
		"0 0 13 * FRI":               {"robfig: 0 0 0 13 * FRI"},
		"0 0 * * FRI#1":              {"spring: 0 0 0 1-7 * FRI"},
		"0 0 0 ? * FRIL":             {"0 0 * * 5L", "0 0 0 ? * 6l *", "0 0 * * fridayL"},
		"spring: 0 0 0 1-31/2 * MON": {"0 0 */2 * MON"},
		"0 0 1,31 1 *":               {"0 0 1,L JAN *"},
	} {
		want := mustParse(t, clean, "")
		for _, spelling := range spellings {
			got := mustParse(t, spelling, "")
			for fire, i := parseTime(t, "2027-01-01T00:00:00Z"), 0; i < 50; fire, i = want.Next(fire), i+1 {
				if !got.Next(fire).Equal(want.Next(fire)) {
					t.Errorf("%q differs from %q after %v", spelling, clean, fire)
					break
				}
			}
		}
	}
}

func TestErrorsNameTheCause(t *testing.T) {
	t.Parallel()
	for expr, want := range map[string]string{
		"":                          "found 0 fields",
		"* * * * * * * *":           "found 8 fields",
		"60 * * * *":                `minute field "60": "60" is not a number in 0-59`,
		"*-5 * * * *":               `minute field "*-5"`,
		"1,,2 * * * *":              "extra comma",
		"0 9 1, 15 * *":             `a space splits the field at "1, 15"`,
		"0 9 * * MON - FRI":         `"MON - FRI"`,
		"*/0 * * * *":               "step 0 is not in 1-60",
		"*/90 * * * *":              "@every 90m",
		"0 12 * * ? *":              `month field "?"`,
		"0 0 * * MO":                "a name such as MON",
		"0 0 30 2 *":                "no date on day 30 of the month in February",
		"0 0 0 29 2 ? 2027":         "in February in 2027",
		"0 0 0 1 1 ? 2030-2028":     "earlier year first",
		"0 0 0 1 1 ? 2400":          "1970-2399",
		"0 0 0 32W * ?":             "day-of-month field",
		"0 0 0 ? * MON#6":           "1 to 5",
		"0 0 9 ? * 2-6":             "Monday to Friday in Quartz but Tuesday to Saturday in Spring",
		"0 0 9 ? * 0":               "no day in Quartz but Sunday in Spring",
		"0 0 9 ? * MON-5":           `"quartz:" or "spring:"`,
		"0 0 0 13 * FRI":            `"spring:" for days that match both`,
		"0 0 0 13 * FRI *":          "write ? in one of them",
		"quartz: 0 9 * * 1":         "5 fields do not fit",
		"spring: 0 0 9 ? * 1 *":     "7 fields do not fit",
		"aws: 0 0 9 ? * 1":          `dialect "aws" is unknown`,
		"@reboot":                   "unknown shorthand",
		"@every 1d":                 "@every 48h",
		"@every 999ms":              "minimum of 1s",
		"@every 1.0005s":            "whole milliseconds",
		"TZ=Berlin 0 9 * * *":       `time zone "Berlin" is unknown`,
		"0 TZ=UTC * * *":            "hour field",
		strings.Repeat("1,", 1<<10): "limit of 1024",
	} {
		_, err := Parse(expr, "")
		checkErrorContains(t, expr, err, want)
	}
}

func TestZones(t *testing.T) {
	t.Parallel()
	for name, want := range map[string]string{"": "UTC", "utc": "UTC", " Europe/Berlin ": "Europe/Berlin", "Etc/GMT+5": "Etc/GMT+5"} {
		if got, err := LoadZone(name); err != nil || got.String() != want {
			t.Errorf("LoadZone(%q) = %v, %v", name, got, err)
		}
	}
	for _, name := range []string{"Berlin", "Local", "localtime", "Europe//Berlin", "Europe", "+02:00"} {
		_, err := LoadZone(name)
		checkErrorContains(t, name, err, `use an IANA name such as "Europe/Berlin"`)
	}
	const expr = "CRON_TZ=Asia/Tokyo 0 9 * * *"
	for _, zone := range []string{"", "Asia/Tokyo"} {
		if got := mustParse(t, expr, zone).Location().String(); got != "Asia/Tokyo" {
			t.Errorf("with zone %q the location is %s", zone, got)
		}
	}
	_, err := Parse(expr, "UTC")
	checkErrorContains(t, expr, err, "keep one of them")
}

func TestDescribe(t *testing.T) {
	t.Parallel()
	for expr, want := range map[string]string{
		"* * * * * *":           "every second",
		"0 */5 * * * *":         "every 5 minutes",
		"@hourly":               "every hour",
		"0 */2 * * *":           "every 2 hours",
		"30 */2 * * *":          "at minute 30 of every 2nd hour",
		"*/45 * * * *":          "at minutes 0 and 45 of every hour",
		"15 * * * * ?":          "at second 15 of every minute",
		"*/10 * 3 * * ?":        "every 10 seconds during hour 3",
		"0 9-17 * * *":          "at minute 0 of hours 9 to 17",
		"*/30 9-17 * * 6,0":     "every 30 minutes during hours 9 to 17 on Saturday and Sunday",
		"0 2 * * 1-5":           "at 02:00 on Monday to Friday",
		"5 0 2,14 * * ?":        "at 02:00:05 and 14:00:05 every day",
		"0 0 1,15 * 5":          "at 00:00 on days 1 and 15 of the month and on Friday",
		"0 0 1-31 * 5":          "at 00:00 every day",
		"spring: 0 0 0 13 * 5":  "at 00:00 on day 13 of the month if that falls on Friday",
		"0 0 18 LW * ?":         "at 18:00 on the last weekday of the month",
		"0 0 18 L-2W * ?":       "at 18:00 on the weekday nearest the 3rd last day of the month",
		"0 0 12 ? NOV 5#4 2030": "at 12:00 on the 4th Thursday of the month in November in 2030",
		"@every 90m":            "every 90 minutes",
		"@every 1500ms":         "every 1.5 seconds",
	} {
		if got := mustParse(t, expr, "").Describe(); got != want {
			t.Errorf("%q is described as %q, want %q", expr, got, want)
		}
	}
}

func FuzzParse(f *testing.F) {
	for _, expr := range []string{"*/5 1-3 L,2W jan-mar ?", "quartz: 0 0 9 ? * 2#1,6L 2027/3", "TZ=Asia/Tokyo @every 2s"} {
		f.Add(expr)
	}
	f.Fuzz(func(t *testing.T, expr string) {
		s, err := Parse(expr, "")
		if err != nil {
			return
		}
		fire := s.Next(time.Time{})
		if s.Describe() == "" || !s.Prev(fire).Equal(fire) {
			t.Errorf("%q (%s): the first fire is %v, but Prev gives %v", expr, s.Describe(), fire, s.Prev(fire))
		}
	})
}

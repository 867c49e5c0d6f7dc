package cron

import (
	"strconv"
	"testing"
	"time"

	robfig "github.com/robfig/cron/v3"
)

var _ robfig.Schedule = (*Schedule)(nil)

func TestDailyRulesFireOnceEachDayAcrossClockChanges(t *testing.T) {
	t.Parallel()
	for _, c := range []struct{ expr, zone string }{
		{"30 2 * * *", "America/New_York"},
		{"30 1 * * *", "America/New_York"},
		{"0 0 * * *", "America/Santiago"},
		{"0 0 * * *", "America/Havana"},
	} {
		s := mustParse(t, c.expr, c.zone)
		fire := time.Date(2026, 12, 31, 12, 0, 0, 0, s.Location())
		for day := 1; day <= 365; day++ {
			if fire = s.Next(fire); fire.Year() != 2027 || fire.YearDay() != day {
				t.Fatalf("%v: fire %d of 2027 is at %v", c, day, fire)
			}
		}
	}
}

func TestHourlyRuleFiresEachRealHourAcrossClockChanges(t *testing.T) {
	t.Parallel()
	s := mustParse(t, "0 * * * *", "America/New_York")
	for fire := parseTime(t, "2027-01-01T00:00:00Z"); fire.Year() == 2027; fire = fire.Add(time.Hour) {
		if next := s.Next(fire); next.Sub(fire) != time.Hour {
			t.Fatalf("%v is followed by %v", fire, next)
		}
	}
}

func TestWithin(t *testing.T) {
	t.Parallel()
	daily := mustParse(t, "@daily", "Europe/Berlin")
	start, end := parseTime(t, "2027-12-23T00:00:00+01:00"), parseTime(t, "2027-12-29T00:00:00+01:00")
	s, err := daily.Within(start, end, []string{"2027-12-24 .. 2027-12-26", "2027-12-25"})
	if err == nil {
		s, err = s.Within(time.Time{}, time.Time{}, []string{" 2027-12-28"})
	}
	if err != nil {
		t.Fatal(err)
	}
	var fire time.Time
	for _, want := range []time.Time{start, start.AddDate(0, 0, 4), end, {}} {
		if fire = s.Next(fire); !fire.Equal(want) {
			t.Fatalf("got %v, want %v", fire, want)
		}
	}
	if n := daily.Count(start, end); n != 6 {
		t.Errorf("the original schedule has %d fires, want 6", n)
	}

	_, err = daily.Within(end, start, nil)
	checkErrorContains(t, "swapped limits", err, "is before start")
	_, err = daily.Within(start, end, make([]string, maxExclusions+1))
	checkErrorContains(t, "many dates", err, "limit of 10000")
	for dates, want := range map[string]string{
		"25.12.2027":             `write "2027-12-25"`,
		"2027-02-30":             "is not a date",
		"2027-12-24..":           "is not a date",
		"2027-12-26..2027-12-24": "earlier date first",
	} {
		_, err := daily.Within(start, end, []string{dates})
		checkErrorContains(t, dates, err, want)
	}
}

func TestYearRangeBoundaries(t *testing.T) {
	t.Parallel()
	first, beyond := time.Unix(0, 0), time.Date(lastYear+1, 1, 1, 0, 0, 0, 0, time.UTC)
	never := time.Unix(1<<60, 0)
	for _, expr := range []string{"* * * * * *", "@every 1s"} {
		s := mustParse(t, expr, "")
		if got := s.Next(time.Time{}); !got.Equal(first) {
			t.Errorf("%s: the first fire is %v", expr, got)
		}
		if got := s.Prev(never); !got.Equal(beyond.Add(-time.Second)) {
			t.Errorf("%s: the last fire is %v", expr, got)
		}
		if !s.Prev(time.Time{}).IsZero() || !s.Next(never).IsZero() || !s.Next(s.Prev(never)).IsZero() {
			t.Errorf("%s fires outside its years", expr)
		}
		if got := s.Count(time.Time{}, never); got != beyond.Unix() {
			t.Errorf("%s: %d fires in all, want %d", expr, got, beyond.Unix())
		}
		if got := s.Count(never, time.Time{}); got != 0 {
			t.Errorf("%s: %d fires in a reversed span", expr, got)
		}
	}
}

func TestSearchesDoNotAllocate(t *testing.T) {
	now := parseTime(t, "2027-03-28T00:59:59Z")
	for _, expr := range benchmarkRules {
		s := mustParse(t, expr, "Europe/Berlin")
		if n := testing.AllocsPerRun(10, func() { s.Count(s.Prev(now), s.Next(now)) }); n != 0 {
			t.Errorf("%s: %v allocations", expr, n)
		}
	}
}

var benchmarkRules = []string{"* * * * * *", "0 0 2 ? * MON-FRI", "0 0 29 2 *", "@every 5s"}

func BenchmarkSchedule(b *testing.B) {
	now, later := parseTime(b, "2027-06-15T10:20:30Z"), parseTime(b, "2037-06-15T10:20:30Z")
	aYearLater := now.AddDate(1, 0, 0)
	for _, expr := range benchmarkRules {
		s := mustParse(b, expr, "Europe/Berlin")
		run := func(name string, call func()) {
			b.Run(expr+"/"+name, func(b *testing.B) {
				b.ReportAllocs()
				for b.Loop() {
					call()
				}
			})
		}
		run("Next", func() { s.Next(now) })
		run("Prev", func() { s.Prev(now) })
		run("CountOneYear", func() { s.Count(now, aYearLater) })
		run("CountTenYears", func() { s.Count(now, later) })
		run("Parse", func() { mustParse(b, expr, "Europe/Berlin") })
	}
}

// BenchmarkExcluded excludes every other day, so that no two exclusions merge.
func BenchmarkExcluded(b *testing.B) {
	now := parseTime(b, "2027-06-15T10:20:30Z")
	for _, n := range []int{1000, 10_000} {
		dates := make([]string, n)
		for i := range dates {
			dates[i] = now.AddDate(0, 0, 2*i+1).Format(time.DateOnly)
		}
		s, err := mustParse(b, "0 2 * * *", "Europe/Berlin").Within(time.Time{}, time.Time{}, dates)
		if err != nil {
			b.Fatal(err)
		}
		b.Run(strconv.Itoa(n), func(b *testing.B) {
			for b.Loop() {
				s.Next(now)
			}
		})
	}
}

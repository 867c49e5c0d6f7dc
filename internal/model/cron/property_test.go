package cron

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"sort"
	"strings"
	"testing"
	"time"
)

// A model pairs an expression with predicates for what it matches. It shares no code with the parser or the search.
type model struct {
	expr         string
	seconds      []int
	minute, hour func(int) bool
	day          func(time.Time) bool
	realTime     bool
}

func randomField(r *rand.Rand, size int) (string, func(int) bool) {
	a, b, step := r.IntN(size), r.IntN(size), 1+r.IntN(7)
	switch r.IntN(5) {
	case 0:
		return "*", func(int) bool { return true }
	case 1:
		return fmt.Sprintf("*/%d", step), func(n int) bool { return n%step == 0 }
	case 2: // clock changes happen near hour 0
		a = (a%5 + size - 1) % size
		return fmt.Sprint(a), func(n int) bool { return n == a }
	case 3:
		return fmt.Sprintf("0,%d,%d", a, b), func(n int) bool { return n == 0 || n == a || n == b }
	default:
		return fmt.Sprintf("%d-%d/%d", a, b, step), func(n int) bool {
			distance := (n - a + size) % size
			return distance <= (b-a+size)%size && distance%step == 0
		}
	}
}

// isNearestWorkday reports whether no Monday to Friday of d's month is closer to target than d.
func isNearestWorkday(d time.Time, target int) bool {
	if d.AddDate(0, 0, target-d.Day()).Month() != d.Month() {
		return false
	}
	for _, shift := range []int{0, -1, 1, -2, 2} {
		c := d.AddDate(0, 0, target+shift-d.Day())
		if c.Month() == d.Month() && c.Weekday() != time.Saturday && c.Weekday() != time.Sunday {
			return c.Day() == d.Day()
		}
	}
	return false
}

// randomDays returns the last three fields in Quartz's dialect.
func randomDays(r *rand.Rand) (string, func(time.Time) bool) {
	n, weekday, week := 1+r.IntN(30), time.Weekday(r.IntN(7)), 1+r.IntN(5)
	length := func(d time.Time) int { return d.AddDate(0, 1, 1-d.Day()).AddDate(0, 0, -1).Day() }
	switch r.IntN(7) {
	case 0:
		return fmt.Sprintf("%d/2 * ?", n), func(d time.Time) bool { return d.Day() >= n && (d.Day()-n)%2 == 0 }
	case 1:
		return fmt.Sprintf("L-%d * ?", n), func(d time.Time) bool { return d.Day() == length(d)-n }
	case 2:
		return fmt.Sprintf("%dW,LW * ?", n), func(d time.Time) bool { return isNearestWorkday(d, n) || isNearestWorkday(d, length(d)) }
	case 3:
		return fmt.Sprintf("? * %dL", weekday+1), func(d time.Time) bool { return d.Weekday() == weekday && d.Day()+7 > length(d) }
	case 4:
		return fmt.Sprintf("? * %d#%d", weekday+1, week), func(d time.Time) bool { return d.Weekday() == weekday && (d.Day()+6)/7 == week }
	case 5:
		return fmt.Sprintf("%d 11-3 ?", n), func(d time.Time) bool { return d.Day() == n && (d.Month() >= 11 || d.Month() <= 3) }
	default:
		return fmt.Sprintf("? * %d-2", weekday+1), func(d time.Time) bool { return (d.Weekday()-weekday+7)%7 <= (8-weekday)%7 }
	}
}

func randomModel(r *rand.Rand) model {
	m := model{seconds: [][]int{{0}, {0}, {59}, {0, 30}}[r.IntN(4)], day: func(time.Time) bool { return true }}
	var minutes, hours string
	minutes, m.minute = randomField(r, 60)
	hours, m.hour = randomField(r, 24)
	m.realTime = true
	for h := range 24 {
		m.realTime = m.realTime && (m.hour(h) || hours[0] == '*' || minutes[0] == '*')
	}
	days := "* * ?"
	if r.IntN(4) == 0 {
		days, m.day = randomDays(r)
	}
	seconds := strings.ReplaceAll(strings.Trim(fmt.Sprint(m.seconds), "[]"), " ", ",")
	m.expr = fmt.Sprintf("quartz: %s %s %s %s", seconds, minutes, hours, days)
	return m
}

func (m model) matches(wall time.Time) bool {
	return m.minute(wall.Minute()) && m.hour(wall.Hour()) && m.day(wall)
}

// listFires enumerates the fires in [from, to) by stepping through every minute.
func (m model) listFires(from, to time.Time) []time.Time {
	toWallTime := func(t time.Time) time.Time {
		_, offset := t.Zone()
		return t.UTC().Add(time.Duration(offset) * time.Second)
	}
	var fires []time.Time
	firstNewWall := toWallTime(from)
	for t := from; t.Before(to); t = t.Add(time.Minute) {
		wall := toWallTime(t)
		if !m.realTime && wall.Before(firstNewWall) {
			continue
		}
		for ; !m.realTime && firstNewWall.Before(wall); firstNewWall = firstNewWall.Add(time.Minute) {
			if m.matches(firstNewWall) {
				fires = append(fires, t)
			}
		}
		firstNewWall = wall.Add(time.Minute)
		if m.matches(wall) {
			for _, second := range m.seconds {
				fires = append(fires, t.Add(time.Duration(second)*time.Second))
			}
		}
	}
	return slices.CompactFunc(fires, time.Time.Equal)
}

// checkAgainstFires checks s against all of its fires in [from, to), at random instants and near marks.
func checkAgainstFires(t *testing.T, r *rand.Rand, s *Schedule, fires []time.Time, from, to time.Time, marks ...time.Time) {
	t.Helper()
	for range 12 {
		marks = append(marks, from.Add(time.Duration(r.Int64N(int64(to.Sub(from))))))
		if len(fires) > 0 {
			marks = append(marks, fires[r.IntN(len(fires))])
		}
	}
	var probes []time.Time
	for _, mark := range marks {
		for _, shift := range []time.Duration{-time.Second, -1, 0, 1, time.Second, time.Duration(r.Int64N(int64(time.Hour)))} {
			if probe := mark.Add(shift); !probe.Before(from) && probe.Before(to) {
				probes = append(probes, probe)
			}
		}
	}
	countThrough := func(t time.Time) int { return sort.Search(len(fires), func(i int) bool { return fires[i].After(t) }) }
	for _, probe := range probes {
		n, next, prev := countThrough(probe), s.Next(probe), s.Prev(probe)
		if n < len(fires) && !next.Equal(fires[n]) || n == len(fires) && !next.IsZero() && next.Before(to) {
			t.Fatalf("Next(%v) = %v, want %v", probe, next, fires[n:min(n+1, len(fires))])
		}
		if n > 0 && !prev.Equal(fires[n-1]) || n == 0 && !prev.Before(from) {
			t.Fatalf("Prev(%v) = %v, want %v", probe, prev, fires[max(n-1, 0):n])
		}
		other := probes[r.IntN(len(probes))]
		if got, want := s.Count(probe, other), max(countThrough(other)-n, 0); got != int64(want) {
			t.Fatalf("Count(%v, %v) = %d, want %d", probe, other, got, want)
		}
	}
}

// checkWithinAgainstFires does the same with random limits and one excluded date.
func checkWithinAgainstFires(t *testing.T, r *rand.Rand, s *Schedule, fires []time.Time, from, to time.Time) {
	t.Helper()
	pick := func() time.Time {
		if len(fires) == 0 {
			return from
		}
		return fires[r.IntN(len(fires))].Add(time.Duration(r.IntN(3) - 1))
	}
	limits := []time.Time{pick(), pick(), pick()}
	slices.SortFunc(limits, time.Time.Compare)
	start, excluded, end := limits[0], limits[1].Format(time.DateOnly), limits[2]
	limited, err := s.Within(start, end, []string{excluded})
	if err != nil {
		t.Fatal(err)
	}
	fires = slices.DeleteFunc(fires, func(fire time.Time) bool {
		return fire.Before(start) || fire.After(end) || fire.Format(time.DateOnly) == excluded
	})
	checkAgainstFires(t, r, limited, fires, from, to, start, end)
}

func TestAgainstBruteForceAroundClockChanges(t *testing.T) {
	t.Parallel()
	for i, c := range []struct{ zone, after string }{
		{"America/New_York", "2027-01-01"}, {"America/New_York", "2027-07-01"},
		{"Europe/Berlin", "2041-01-01"}, {"Europe/Berlin", "2100-07-01"},
		{"America/Santiago", "2027-01-01"}, {"America/Santiago", "2027-07-01"}, // repeats 23:00, skips midnight
		{"America/Havana", "2027-01-01"}, {"America/Havana", "2027-07-01"}, // skips and repeats midnight
		{"Australia/Lord_Howe", "2027-01-01"}, {"Australia/Lord_Howe", "2027-07-01"}, // 30 minutes
		{"Antarctica/Troll", "2027-01-01"}, {"Antarctica/Troll", "2027-07-01"}, // two hours
		{"America/Nuuk", "2027-01-01"}, // skips the last hour of a day
		{"Pacific/Apia", "2011-12-01"}, // skips a whole day
	} {
		r := rand.New(rand.NewPCG(1, uint64(i)))
		for range 30 {
			m := randomModel(r)
			t.Run(c.zone+" "+m.expr, func(t *testing.T) {
				s := mustParse(t, m.expr, c.zone)
				_, change := parseTime(t, c.after+"T12:00:00Z").In(s.Location()).ZoneBounds()
				from, to := change.Add(-30*time.Hour), change.Add(30*time.Hour)
				fires := m.listFires(from, to)
				checkAgainstFires(t, r, s, fires, from, to, change, change.Add(time.Hour), change.Add(-time.Hour))
				checkWithinAgainstFires(t, r, s, fires, from, to)
			})
		}
	}
}

func TestAgainstBruteForceOverYears(t *testing.T) {
	t.Parallel()
	r := rand.New(rand.NewPCG(2, 0))
	for range 80 {
		days, matches := randomDays(r)
		year := []int{2026, 2039, 2099}[r.IntN(3)]
		t.Run(fmt.Sprint(days, " from ", year), func(t *testing.T) {
			s := mustParse(t, "quartz: 0 0 12 "+days, "Australia/Sydney")
			from := time.Date(year, 1, 1, 12, 0, 0, 0, s.Location())
			to := from.AddDate(4, 0, 0)
			var fires []time.Time
			for d := from; d.Before(to); d = d.AddDate(0, 0, 1) {
				if matches(d) {
					fires = append(fires, d)
				}
			}
			checkAgainstFires(t, r, s, fires, from, to)
			checkWithinAgainstFires(t, r, s, fires, from, to)
		})
	}
}

func TestIntervalsAgainstBruteForce(t *testing.T) {
	t.Parallel()
	r := rand.New(rand.NewPCG(3, 0))
	for range 20 {
		step := 60_000 + r.Int64N(10_000_000)
		s := mustParse(t, fmt.Sprintf("@every %dms", step), "America/Santiago")
		from := parseTime(t, "2027-09-03T00:00:00Z").In(s.Location())
		to := from.AddDate(0, 0, 4)
		var fires []time.Time
		for ms := from.UnixMilli() / step * step; ms < to.UnixMilli(); ms += step {
			if ms >= from.UnixMilli() {
				fires = append(fires, time.UnixMilli(ms).In(s.Location()))
			}
		}
		checkAgainstFires(t, r, s, fires, from, to)
		checkWithinAgainstFires(t, r, s, fires, from, to)
	}
}

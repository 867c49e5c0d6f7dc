package dates

import (
	"fmt"
	"math/rand/v2"
	"testing"
	"time"
)

var testZones = []string{
	"UTC", "Europe/Berlin", "America/New_York", "America/Santiago", "America/Havana", "America/Nuuk", "America/Sao_Paulo",
	"Asia/Beirut", "Africa/Cairo", "Australia/Lord_Howe", "Asia/Kathmandu", "Pacific/Chatham",
}

// civilDate is the independent calculation: it counts days one at a time, without package time.
type civilDate struct{ year, month, day int }

func getCivilDate(t time.Time) civilDate { return civilDate{t.Year(), int(t.Month()), t.Day()} }

func (d civilDate) getMonthLength() int {
	if d.month == 2 && d.year%4 == 0 && (d.year%100 != 0 || d.year%400 == 0) {
		return 29
	}
	return []int{31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31}[d.month-1]
}

func (d civilDate) subtractMonths(count int) civilDate {
	months := d.year*12 + d.month - 1 - count
	d.year, d.month = months/12, months%12+1
	d.day = min(d.day, d.getMonthLength())
	return d
}

func (d civilDate) subtractDays(count int) civilDate {
	for range count {
		if d.day--; d.day == 0 {
			d.day = 31
			d = d.subtractMonths(1)
		}
	}
	return d
}

func checkOffsetProperties(t *testing.T, fire time.Time, count int) {
	today := getCivilDate(fire)
	firstOfMonth := civilDate{today.year, today.month, 1}
	for _, c := range []struct {
		offset       string
		want         civilDate
		isStartOfDay bool
	}{
		{"yesterday", today.subtractDays(1), true},
		{fmt.Sprint(count, " days ago"), today.subtractDays(count), false},
		{fmt.Sprint("today - ", count, " weeks"), today.subtractDays(7 * count), true},
		{fmt.Sprint(count, " months ago"), today.subtractMonths(count), false},
		{"first day of last month", firstOfMonth.subtractMonths(1), true},
		{"last day of last month", firstOfMonth.subtractDays(1), true},
		{"last day of last quarter", firstOfMonth.subtractMonths((today.month - 1) % 3).subtractDays(1), true},
		{"monday of last week", today.subtractDays(7 + (int(fire.Weekday())+6)%7), true},
		{"previous weekday", today.subtractDays([]int{2, 3, 1, 1, 1, 1, 1}[fire.Weekday()]), true},
	} {
		got := applyOffset(t, c.offset, fire)
		if getCivilDate(got) != c.want || c.isStartOfDay && getCivilDate(got.Add(-time.Second)) != c.want.subtractDays(1) {
			t.Fatalf("offset %q of %v is %v, want the date %v (its start: %t)", c.offset, fire, got, c.want, c.isStartOfDay)
		}
	}
	// Hours are adjacent and do not overlap, so an hourly job processes each instant once.
	previous, current := applyOffset(t, "previous hour", fire), applyOffset(t, "this hour", fire)
	if current.After(fire) || fire.Sub(current) >= time.Hour || current.Sub(previous) > time.Hour || current.Hour() != fire.Hour() ||
		!applyOffset(t, "this hour", current.Add(-time.Second)).Equal(previous) || !applyOffset(t, "next hour", previous).Equal(current) {
		t.Fatalf("at %v the previous hour is %v and this hour is %v", fire, previous, current)
	}
}

func TestOffsetsMatchAnIndependentCalculationNearClockChanges(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for _, zone := range testZones {
		for range 150 {
			fire := parseTime(t, zone, "2015-01-01T00:00:00Z").Add(time.Duration(random.Int64N(20*365*86400)) * time.Second)
			if change, _ := fire.ZoneBounds(); change.Year() >= 2015 {
				radius := []int64{3 * 3600, 3 * 86400}[random.IntN(2)]
				fire = change.Add(time.Duration(random.Int64N(2*radius)-radius/2) * time.Second)
			}
			checkOffsetProperties(t, fire, random.IntN(14))
		}
	}
}

func FuzzOffsets(f *testing.F) {
	f.Add(uint8(3), uint32(1820203200), uint8(1), "last friday of 2 months ago + 3h", "yyyy-'W'MM")
	f.Fuzz(func(t *testing.T, zone uint8, seconds uint32, count uint8, offsetText, formatText string) {
		fire := parseTime(t, testZones[int(zone)%len(testZones)], "2015-01-01T00:00:00Z").Add(time.Duration(seconds) * time.Second)
		checkOffsetProperties(t, fire, int(count))
		offset, offsetErr := ParseOffset(offsetText)
		if format, err := ParseFormat(formatText); err == nil && offsetErr == nil && format.Apply(offset.Apply(fire)) == "" {
			t.Errorf("offset %q with format %q gives no text", offsetText, formatText)
		}
	})
}

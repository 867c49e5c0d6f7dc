package dependency

import (
	"slices"
	"testing"
	"time"

	"github.com/shardjob/shardjob/internal/model/record"
)

func TestDependentBoundsAreTheInverseOfAWindow(t *testing.T) {
	for _, zone := range []string{"UTC", "Europe/Berlin", "America/Santiago", "Asia/Kathmandu"} {
		for _, name := range []string{SameFire, ThisHour, Today, Yesterday, LastWeek, LastMonth, "last 90m"} {
			window, err := parseZonedWindow(name, zone)
			if err != nil {
				t.Fatal(err)
			}
			for hour := 0; hour < 366*24; hour += 151 {
				upstream := record.At(time.Date(2026, 1, 1, hour, 0, 0, 0, time.UTC))
				first, last := window.getDependentBounds(upstream)
				for fire, want := range map[record.Time]bool{first - 1: false, first: true, last: true, last + 1: false} {
					if from, to := window.getBounds(fire); (from <= upstream && upstream <= to) != want {
						t.Fatalf("window %q in %s of the fire at %v contains %v: want %v", name, zone, fire, upstream, want)
					}
				}
			}
		}
	}
}

func TestPlanCrossesWindowsInEachDependentsZone(t *testing.T) {
	parse := func(text string) record.Time {
		parsed, err := time.Parse(time.DateTime, text)
		if err != nil {
			t.Fatal(err)
		}
		return record.At(parsed)
	}
	units := map[string]Unit{
		"root":    {Schedule: record.Schedule{Cron: "30 23 * * *"}},
		"berlin":  {Schedule: record.Schedule{Cron: "0 6 * * *", Zone: "Europe/Berlin"}, Inputs: []Input{{"root", Yesterday, "Europe/Berlin"}}},
		"weekly":  {Schedule: record.Schedule{Cron: "0 6 * * MON"}, Inputs: []Input{{"berlin", LastWeek, ""}}},
		"monthly": {Schedule: record.Schedule{Cron: "0 6 1 * *"}, Inputs: []Input{{"weekly", LastMonth, ""}}},
	}
	fire := parse("2026-03-27 23:30:00") // the 28th in Berlin, where the clocks change on the 29th
	jobs, _, err := BuildPlan(units, "root", fire, fire, parse("2026-04-01 05:59:59"))
	want := []PlanJob{
		{Name: "root", Fires: []record.Time{fire}},
		{Name: "berlin", Fires: []record.Time{parse("2026-03-29 04:00:00")}},
		{Name: "weekly", Fires: []record.Time{parse("2026-03-30 06:00:00")}},
	}
	if err != nil || !slices.EqualFunc(jobs, want, func(a, b PlanJob) bool { return a.Name == b.Name && slices.Equal(a.Fires, b.Fires) }) {
		t.Fatalf("plan = %v, error %v; want %v", jobs, err, want)
	}
}

// BenchmarkLargestPlan has close to MaxPlanFires fires, and each dependent fire follows up to half of them.
func BenchmarkLargestPlan(b *testing.B) {
	minutely := record.Schedule{Cron: "* * * * *"}
	units := map[string]Unit{"root": {Schedule: minutely}, "down": {Schedule: minutely, Inputs: []Input{{"root", "last 92d", ""}}}}
	first := record.At(time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC))
	last := first.Add((MaxPlanFires/2 - 1) * time.Minute)
	for b.Loop() {
		jobs, _, err := BuildPlan(units, "root", first, last, last)
		if err == nil {
			_, err = NewGraph(&Plan{Jobs: jobs})
		}
		if err != nil {
			b.Fatal(err)
		}
	}
}

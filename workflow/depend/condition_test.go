package depend

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/model/cron"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/workflowstore"
)

func TestWindows(t *testing.T) {
	for _, c := range []struct {
		zone, fire  string
		window      Window
		first, next string // next is the first instant after the window
	}{
		{"UTC", "2027-03-10T10:20:00Z", SameFire, "2027-03-10T10:20:00Z", "2027-03-10T10:20:00.001Z"},
		{"UTC", "2027-03-10T10:20:00Z", Last(time.Hour), "2027-03-10T09:20:00.001Z", "2027-03-10T10:20:00.001Z"},
		{"Asia/Kathmandu", "2027-03-10T10:20:07.5+05:45", ThisHour, "2027-03-10T10:00:00+05:45", "2027-03-10T11:00:00+05:45"},
		{"Europe/Berlin", "2027-10-31T02:30:00+01:00", ThisHour, "2027-10-31T02:00:00+01:00", "2027-10-31T03:00:00+01:00"},
		{"Pacific/Kiritimati", "2027-03-10T00:00:00+14:00", Today, "2027-03-10T00:00:00+14:00", "2027-03-11T00:00:00+14:00"},
		{"Europe/Berlin", "2027-03-29T00:30:00+02:00", Yesterday, "2027-03-28T00:00:00+01:00", "2027-03-29T00:00:00+02:00"},
		{"America/Havana", "2027-03-14T12:00:00-04:00", Today, "2027-03-14T01:00:00-04:00", "2027-03-15T00:00:00-04:00"},
		{"America/Havana", "2027-11-07T12:00:00-05:00", Today, "2027-11-07T00:00:00-04:00", "2027-11-08T00:00:00-05:00"},
		{"UTC", "2027-01-03T23:00:00Z", LastWeek, "2026-12-21T00:00:00Z", "2026-12-28T00:00:00Z"},
		{"UTC", "2027-01-04T00:00:00Z", LastWeek, "2026-12-28T00:00:00Z", "2027-01-04T00:00:00Z"},
		{"UTC", "2027-03-31T12:00:00Z", LastMonth, "2027-02-01T00:00:00Z", "2027-03-01T00:00:00Z"},
		{"Etc/GMT+12", "2027-01-01T00:00:00-12:00", LastMonth, "2026-12-01T00:00:00-12:00", "2027-01-01T00:00:00-12:00"},
	} {
		zone, err := cron.LoadZone(c.zone)
		fire, parseErr := time.Parse(time.RFC3339, c.fire)
		if err = errors.Join(err, parseErr); err != nil {
			t.Fatal(err)
		}
		first, last := c.window.getBounds(fire.In(zone))
		if from, to := formatTime(first.Time().In(zone)), formatTime((last + 1).Time().In(zone)); from != c.first || to != c.next {
			t.Errorf("%s of %s is from %s to before %s", c.window, c.fire, from, to)
		}
	}
}

func TestParseWindowAcceptsEachSpelling(t *testing.T) {
	for text, want := range map[string]Window{
		"": SameFire, " Today ": Today, "Last_Week": LastWeek, "last-month": LastMonth, "same  fire": SameFire,
		"last 30 minutes": Last(30 * time.Minute), "last 1 hour": Last(time.Hour), "last-90m": Last(90 * time.Minute),
		"last 1h 30m": Last(90 * time.Minute), "last 7d": Last(7 * 24 * time.Hour), "LAST 5 MIN": Last(5 * time.Minute),
	} {
		if got, err := ParseWindow(text); got != want || err != nil {
			t.Errorf("%q is %q, %v", text, got, err)
		}
	}
	for _, text := range []string{"tomorrow", "last", "last 30", "30m", "last 0s", "last -5m", "last 9999999 days", "last 2 months"} {
		if got, err := ParseWindow(text); err == nil || !strings.Contains(err.Error(), text) {
			t.Errorf("%q is %q, %v", text, got, err)
		}
	}
}

func TestConditionAsJSONAndText(t *testing.T) {
	c := And(On("a"), Or(On("b").AllIn(Yesterday), On("c").AnyIn(Today)))
	text, err := json.Marshal(c)
	var back Condition
	if err = errors.Join(err, json.Unmarshal(text, &back)); err != nil || !reflect.DeepEqual(c, back) {
		t.Errorf("%s came back as %#v, %v", text, back, err)
	}
	if got := c.String(); got != "a and (all fires of b (yesterday) or a fire of c (today))" {
		t.Error(got)
	}
	for met, want := range map[string]string{"a": "all fires of b (yesterday) or a fire of c (today)", "b": "a", "ac": ""} {
		if rest, unmet := c.getUnmet(func(c Condition) bool { return strings.Contains(met, c.Job) }); rest.String() != want || unmet != (want != "") {
			t.Errorf("with %s met, %q is left", met, rest)
		}
	}
}

func TestInvalidRulesAreRejected(t *testing.T) {
	deep := On("a")
	for range maxParts {
		deep = And(deep)
	}
	for want, rule := range map[string]Rule{
		"is empty":    {Condition: Or()},
		"only one of": {Condition: Condition{Job: "a", And: []Condition{On("b")}}},
		"one job":     {Condition: And(On("a")).AllIn(Today)},
		`"a b"`:       {Condition: And(On("a"), On("a b"))},
		`"soon"`:      {Condition: On("a").AnyIn("soon")},
		"negative":    {Condition: On("a"), Timeout: -1},
		"200 parts":   {Condition: deep},
		"job -> job":  {Condition: On("job").AnyIn(Today)},
	} {
		if _, err := Annotate(shardjob.Job{Name: "job", Cron: "@daily"}, rule); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("the error is %v, want %q in it", err, want)
		}
	}
}

func TestCycles(t *testing.T) {
	newDependent := func(name string, c Condition) shardjob.Job {
		job, err := Annotate(shardjob.Job{Name: name, Handler: func(context.Context, *shardjob.Shard) error { return nil }}, Rule{Condition: c})
		if err != nil {
			t.Fatal(err)
		}
		return job
	}
	flow := shardjob.Job{Name: "w", Annotations: map[string]string{
		workflowstore.Annotation: record.Encode(&workflowstore.Graph{Steps: []workflowstore.Step{{Name: "x"}, {Name: "y", After: []string{"x"}}}}),
	}}
	for i, c := range []struct {
		jobs []shardjob.Job
		path string
	}{
		{[]shardjob.Job{newDependent("z", On("a")), newDependent("a", On("b")), newDependent("b", And(On("free"), On("c"))), newDependent("c", On("a").AnyIn(Today))}, "a -> b -> c -> a"},
		{[]shardjob.Job{newDependent("a", Or(On("b"), On("c"))), newDependent("b", On("a")), newDependent("c", On("a"))}, "a -> b -> a"},
		{[]shardjob.Job{newDependent("a", On("w.y")), newDependent("w.x", On("a")), flow}, "a -> w.y -> w.x -> a"},
		{[]shardjob.Job{newDependent("w.y", On("w")), flow}, "w.y -> w -> w.y"},
		{[]shardjob.Job{newDependent("a", On("w.x")), newDependent("w.y", On("a")), flow}, ""},
		{[]shardjob.Job{newDependent("a", On("b").AllIn(Yesterday)), newDependent("b", On("a"))}, ""},
		{[]shardjob.Job{newDependent("a", Or(On("b"), On("free"))), newDependent("b", On("a"))}, ""},
	} {
		err := CheckCycles(c.jobs...)
		if c.path == "" && err != nil || c.path != "" && (!errors.Is(err, ErrCycle) || !strings.HasSuffix(err.Error(), ": "+c.path)) {
			t.Errorf("case %d: the error is %v, want the path %q", i, err, c.path)
		}
	}
}

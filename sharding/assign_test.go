package sharding

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"
)

// newLetterInstances returns one instance for each letter.
func newLetterInstances(letters string) []Instance {
	var instances []Instance
	for id := range strings.SplitSeq(letters, "") {
		instances = append(instances, Instance{ID: id})
	}
	return instances
}

// formatOwners returns one letter for each owner, with "-" for an unassigned item.
func formatOwners(owners []string) string {
	var text strings.Builder
	for _, id := range owners {
		fmt.Fprintf(&text, "%.1s", id+"-")
	}
	return text.String()
}

func TestAssignOneJob(t *testing.T) {
	t.Parallel()
	instances := []Instance{
		{ID: "a", Host: "one", Labels: map[string]string{"zone": "eu"}},
		{ID: "b", Host: "two", Labels: map[string]string{"zone": "us"}},
		{ID: "c", Host: "two", Labels: map[string]string{"zone": "eu"}},
	}
	custom := map[string]Strategy{
		"last": func(job Job) []string {
			slices.Reverse(job.Instances)
			return slices.Repeat([]string{job.Instances[0].ID}, job.Count)
		},
		"panics": func(Job) []string { panic("boom") },
		"short":  func(Job) []string { return nil },
		"a-b-0":  func(Job) []string { return []string{"a", "b", ""} },
	}
	for _, c := range []struct {
		name            string // "x" has the Java hash 120, "y" 121
		placement       Placement
		current         string
		owners, problem string
	}{
		{owners: "aabbcc"},
		{current: "cbzcbzaa", owners: "cbacba"},
		{current: "cc", owners: "ccaabb"},
		{placement: Placement{Strategy: Average}, owners: "aabbccab"},
		{placement: Placement{Strategy: Average}, owners: "ab"},
		{name: "x", placement: Placement{Strategy: Odevity}, owners: "cb"},
		{name: "y", placement: Placement{Strategy: Odevity}, owners: "ab"},
		{name: "y", placement: Placement{Strategy: RoundRobin}, owners: "bcab"},
		{name: "polygenelubricants", placement: Placement{Strategy: RoundRobin}, owners: "cab"},
		{placement: Placement{Strategy: Rotate}, owners: "abc", problem: "needs a job of 1 item"},
		{placement: Placement{Selector: "zone=eu"}, current: "bbcc", owners: "aacc"},
		{placement: Placement{Selector: "gpu"}, owners: "--", problem: `matches the selector "gpu"`},
		{placement: Placement{Selector: "a b"}, owners: "--", problem: "cannot read"},
		{placement: Placement{Static: map[int]string{0: "c", 1: "c", 2: "c"}}, owners: "cccab"},
		{placement: Placement{Static: map[int]string{0: "c"}}, owners: "caabbc"},
		{placement: Placement{Static: map[int]string{0: "two", 1: "two"}}, owners: "bca"},
		{placement: Placement{Static: map[int]string{0: "two", 7: "a"}}, current: "c", owners: "c"},
		{placement: Placement{Static: map[int]string{1: "gone"}}, current: "aa", owners: "a-", problem: `item 1 is pinned to "gone"`},
		{placement: Placement{Selector: "zone=us", Static: map[int]string{0: "a"}}, owners: "-b", problem: "pinned"},
		{placement: Placement{Strategy: Average, Static: map[int]string{2: "one"}}, owners: "aba"},
		{placement: Placement{Strategy: "last"}, owners: "cc"},
		{placement: Placement{Strategy: "last", Selector: "zone=us"}, owners: "bb"},
		{placement: Placement{Strategy: "a-b-0"}, owners: "ab-", problem: "left item 2 unassigned"},
		{placement: Placement{Strategy: "a-b-0", Selector: "zone=us"}, owners: "bbb", problem: `gave item 0 to "a"`},
		{placement: Placement{Strategy: "missing"}, owners: "abc", problem: "is not registered"},
		{placement: Placement{Strategy: "panics"}, owners: "abc", problem: `panicked with "boom"`},
		{placement: Placement{Strategy: "short"}, owners: "abc", problem: "returned 0 owners for 3 items"},
	} {
		job := Job{Name: c.name, Count: len(c.owners), Placement: c.placement, Instances: instances, Current: strings.Split(c.current, "")}
		got := Assign([]Job{job}, custom)[0]
		if formatOwners(got.Owners) != c.owners || !strings.Contains(got.Problem, c.problem) || (got.Problem == "") != (c.problem == "") {
			t.Errorf("%+v: got %s, %q", c, formatOwners(got.Owners), got.Problem)
		}
	}
	if instances[0].ID != "a" {
		t.Error("a strategy reordered the caller's instances")
	}
}

func TestJobWithoutInstances(t *testing.T) {
	t.Parallel()
	got := Assign([]Job{{Count: 2, Current: []string{"a", "b"}}}, nil)[0]
	if formatOwners(got.Owners) != "--" || got.Problem != "no live, enabled instance has the job" {
		t.Errorf("got %+v", got)
	}
}

func TestRotate(t *testing.T) {
	t.Parallel()
	job := Job{Name: "y", Count: 1, Placement: Placement{Strategy: Rotate}, Instances: newLetterInstances("abc"), Current: []string{"c"}}
	if got := Assign([]Job{job}, nil)[0]; formatOwners(got.Owners) != "b" || formatOwners(got.Rotation) != "bca" {
		t.Errorf("got %+v", got)
	}
	job.Placement.Static = map[int]string{0: "a"}
	if got := Assign([]Job{job}, nil)[0]; formatOwners(got.Owners) != "a" || got.Rotation != nil {
		t.Errorf("with a pin: got %+v", got)
	}
}

func TestJavaHash(t *testing.T) {
	t.Parallel()
	for s, want := range map[string]int32{"": 0, "hello": 99162322, "polygenelubricants": -1 << 31, "😀": 0xD83D*31 + 0xDE00} {
		if got := javaHash(s); got != want {
			t.Errorf("javaHash(%q) = %d, want %d", s, got, want)
		}
	}
}

func TestSelector(t *testing.T) {
	t.Parallel()
	labels := map[string]string{"zone": "eu", "gpu": "", "example.com/env": "b"}
	for text, want := range map[string]bool{
		" ": true, "zone=eu": true, "zone == eu": true, "zone=us": false, "zone=": false, "gpu=": true, "spot=": false,
		"zone!=eu": false, "tier!=batch": true, "gpu": true, "spot": false, "!spot": true, "! gpu": false,
		"zone in (us)": false, "tier in (a)": false, "zone notin (eu,us)": false, "tier NOT IN (a)": true,
		"zone=eu,\ttier!=batch, example.com/env in( a , b ),gpu": true, "zone=eu,spot": false,
	} {
		if s, err := parseSelector(text); err != nil || s.matches(labels) != want {
			t.Errorf("%q: error %v, want a match to be %v", text, err, want)
		}
	}
}

func TestValidate(t *testing.T) {
	t.Parallel()
	for want, placements := range map[string][]Placement{
		"<nil>":                 {{}, {Strategy: "My.own_1", Selector: "a=b", Static: map[int]string{1: "host"}}},
		"is not a name":         {{Strategy: "my own"}},
		`spelled "round-robin"`: {{Strategy: "ROUND_ROBIN"}, {Strategy: "Round-Robin"}},
		`spelled "average"`:     {{Strategy: "AVG_ALLOCATION"}},
		"1 item, not 2":         {{Strategy: Rotate}},
		"the items are 0 to 1":  {{Static: map[int]string{2: "a"}}, {Static: map[int]string{-1: "a"}}},
		"has an empty value":    {{Static: map[int]string{0: " "}}},
		"limit of 4096":         {{Selector: strings.Repeat("a", 4097)}},
		"cannot read": {
			{Selector: "a=b,"}, {Selector: "=b"}, {Selector: "a in ()"}, {Selector: "a in (b"}, {Selector: "a>1"},
			{Selector: "a=b c=d"}, {Selector: "!a=b"}, {Selector: `a="b"`}, {Selector: "zone:eu"},
		},
	} {
		for _, p := range placements {
			if got := fmt.Sprint(p.Validate(2)); !strings.Contains(got, want) {
				t.Errorf("%+v: got %s, want %s", p, got, want)
			}
		}
	}
}

func TestPlacementJSON(t *testing.T) {
	t.Parallel()
	const want = `[{},{"strategy":"average","selector":"gpu","static":{"3":"a"}}]`
	got, err := json.Marshal([]Placement{{}, {Strategy: Average, Selector: "gpu", Static: map[int]string{3: "a"}}})
	if err != nil || string(got) != want {
		t.Errorf("got %s, %v", got, err)
	}
}

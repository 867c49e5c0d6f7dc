package jobconfig

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/shardjob/shardjob/internal/model/record"
)

const origin record.Time = 1_800_000_000_000

// testJob merges each edit until it converges, as instances do.
type testJob struct {
	Input
	t *testing.T
}

func newTestJob(t *testing.T) *testJob {
	j := &testJob{t: t, Keys: map[string]string{}, Now: origin}
	j.set(record.KeySpec, `{"v":1,"cron":"@hourly","shards":2}`)
	return j
}

func (j *testJob) set(key, value string) *record.Active {
	j.Keys[key] = value
	return j.mergeUntilStable()
}

func (j *testJob) unset(key string) *record.Active {
	delete(j.Keys, key)
	return j.mergeUntilStable()
}

func (j *testJob) mergeOnce() *record.Active {
	j.t.Helper()
	j.Epoch++
	next, err := MergeConfig(j.Input)
	if err != nil {
		j.t.Fatal(err)
	}
	j.Active = next
	return next
}

func (j *testJob) mergeUntilStable() *record.Active {
	j.t.Helper()
	for range 4 {
		if a := j.mergeOnce(); a.InputDigest == ComputeInputDigest(j.Keys) && !IsFutureDated(a, j.Now) {
			return a
		}
	}
	j.t.Fatalf("it does not converge: %s", record.Encode(j.Active))
	return nil
}

// formatOverrides formats the values that operators can set.
func formatOverrides(a *record.Active) string {
	return fmt.Sprintf("paused=%v cron=%s shards=%d disabled=%v", a.Paused, strings.ToLower(a.Cron), a.Shards, a.Disabled)
}

func TestOperatorValuesAreParsedLeniently(t *testing.T) {
	t.Parallel()
	wrappings := []string{"%s", " %s\t", "%s\n", "%s\r\n", `"%s"`, "'%s'", "“%s”", "\ufeff\" %s \"\r\n", "\u00a0%s"}
	for _, c := range []struct {
		key    string
		values []string
		want   string
	}{
		{record.KeyPaused, []string{"true", "TRUE", "1", "Yes", "on"}, "paused=true "},
		{record.KeyPaused, []string{"false", "False", "0", "NO", "off"}, "paused=false "},
		{record.KeyCron, []string{"@daily", "@DAILY"}, "cron=@daily "},
		{record.KeyCron, []string{"0 9 * * mon", "0 9 * * MON"}, "cron=0 9 * * mon "},
		{record.KeyShards, []string{"12", "012", "+12"}, "shards=12 "},
		{record.KeyDisabled, []string{"1-3,7", "7, 1, 2, 3", "[1,2,3,7]", "1 - 3; 7", "1..3\r\n7", "1–3 7 7"}, "disabled=1-3,7"},
	} {
		for _, value := range c.values {
			for _, wrapping := range wrappings {
				typed := fmt.Sprintf(wrapping, value)
				if a := newTestJob(t).set(c.key, typed); !strings.Contains(formatOverrides(a), c.want) || len(a.Refused) > 0 {
					t.Errorf("%s = %q gives %s and %v", c.key, typed, formatOverrides(a), a.Refused)
				}
			}
		}
	}
}

func TestABadEditChangesNothingAndIsReported(t *testing.T) {
	t.Parallel()
	for _, c := range []struct{ key, value, reason string }{
		{record.KeyPaused, "maybe", "use true"},
		{record.KeyPaused, "", "use true"},
		{record.KeyCron, "", "delete the key"},
		{record.KeyCron, "soon", "fields"},
		{record.KeyCron, strings.Repeat("*", record.MaxOperatorValue+1), "limit"},
		{record.KeyShards, "0", "whole number"},
		{record.KeyShards, "1,000", "digits only"},
		{record.KeyShards, "100001", "100000"},
		{record.KeyDisabled, "3-1", "range"},
		{record.KeySpec, "{", "not a Shardjob record"},
		{record.KeySpec, `{"v":2,"shards":1}`, "version"},
		{record.KeySpec, `{"v":1,"shards":0}`, "Shards"},
		{"Paused", "false", "unknown key"},
		{"pause", "false", "unknown key"},
	} {
		for _, overridden := range []bool{false, true} {
			j := newTestJob(t)
			if overridden {
				j.set(record.KeyPaused, "true")
				j.set(record.KeyCron, "@daily")
				j.set(record.KeyShards, "5")
				j.set(record.KeyDisabled, "1")
			}
			want := *j.Active
			j.Now += 1000
			got := *j.set(c.key, c.value)
			if len(got.Refused) != 1 || got.Refused[0].Key != c.key || !strings.Contains(got.Refused[0].Reason, c.reason) {
				t.Errorf("%s = %.20q is refused as %.300v", c.key, c.value, got.Refused)
			}
			got.Refused, got.InputDigest, got.Overridden = nil, want.InputDigest, want.Overridden
			if !reflect.DeepEqual(got, want) {
				t.Errorf("%s = %.20q gives\n%s, want\n%s", c.key, c.value, record.Encode(&got), record.Encode(&want))
			}
		}
	}
}

func TestAnOverrideOutlivesADeployUntilItIsDeleted(t *testing.T) {
	t.Parallel()
	j := newTestJob(t)
	j.set(record.KeyShards, "5")
	a := j.set(record.KeySpec, `{"v":1,"cron":"@daily","shards":3}`)
	if a.Shards != 5 || a.Cron != "@daily" || !slices.Equal(a.Overridden, []string{record.KeyShards}) {
		t.Errorf("after the deploy: %s, overridden %v", formatOverrides(a), a.Overridden)
	}
	if a = j.unset(record.KeyShards); a.Shards != 3 || len(a.Overridden) > 0 {
		t.Errorf("after the delete: %s, overridden %v", formatOverrides(a), a.Overridden)
	}
}

func TestAnEditCountsFromAfterTheNewestClaim(t *testing.T) {
	t.Parallel()
	j := newTestJob(t)
	j.Keys[record.KeyCron], j.Keys[record.KeyShards] = "@daily", "3"
	if a := j.mergeOnce(); a.InputDigest != "" || a.Cron != "@hourly" || len(a.Counts) != 1 {
		t.Fatalf("the first step must only stop claims: %s", record.Encode(a))
	}
	j.Newest = origin + 900
	if a := j.mergeOnce(); a.Since != j.Newest || a.Counts[1].After != j.Newest || a.Counts[1].Epoch <= a.Counts[0].Epoch || a.Past[0].Cron != "@hourly" {
		t.Errorf("the second step gives %s", record.Encode(a))
	}
}

func TestANewCountWaitsForABackfill(t *testing.T) {
	t.Parallel()
	j := newTestJob(t)
	j.DeferReshard = true
	j.set(record.KeyShards, "5")
	if a := j.set(record.KeyShards, "many"); a.Shards != 2 || a.NextShards != 5 || len(a.Counts) != 1 {
		t.Fatalf("during the backfill: %s", record.Encode(a))
	}
	j.DeferReshard = false
	if a := j.mergeUntilStable(); a.Shards != 5 || a.NextShards != 0 || len(a.Counts) != 2 {
		t.Errorf("after it: %s", record.Encode(a))
	}
}

func TestEditsUnderASkewedClock(t *testing.T) {
	t.Parallel()
	const skew = 2 * time.Hour
	t.Run("ahead are backdated", func(t *testing.T) {
		j := newTestJob(t)
		j.Now = origin.Add(skew)
		j.set(record.KeyShards, "3")
		j.Now = origin + 5000
		if a := j.mergeUntilStable(); a.Since != j.Now || a.Counts[1].After != j.Now {
			t.Error(record.Encode(a))
		}
	})
	t.Run("a job that was made ahead begins now", func(t *testing.T) {
		j := newTestJob(t)
		j.Now = origin.Add(-skew)
		if a := j.mergeUntilStable(); a.Counts[0].After != j.Now {
			t.Error(record.Encode(a))
		}
	})
	t.Run("behind give no count a fire that has run", func(t *testing.T) {
		j := newTestJob(t)
		j.Now = origin.Add(-skew)
		j.Newest = GetNewestFire(&record.Item{Cursor: origin.Add(100 * time.Hour), Gap: record.Span{Through: origin}}, j.Now)
		if a := j.set(record.KeyShards, "3"); a.Counts[0].After != origin || a.Counts[1].After != origin.Add(100*time.Hour) {
			t.Error(record.Encode(a))
		}
	})
}

func TestADeletedActiveKeepsTheRunningCount(t *testing.T) {
	t.Parallel()
	j := newTestJob(t)
	j.Active, j.Running = nil, record.ShardEpoch{Epoch: 1, Shards: 7}
	if a := j.mergeUntilStable(); len(a.Counts) != 2 || a.Counts[0] != j.Running || a.Counts[1].Shards != 2 {
		t.Error(record.Encode(a))
	}
}

func TestANewJobNeedsAUsableSpec(t *testing.T) {
	t.Parallel()
	if _, err := MergeConfig(Input{Keys: map[string]string{record.KeyPaused: "true"}}); err == nil {
		t.Error("a job with no spec was merged")
	}
}

func TestAnyEditsLeaveActiveOrderedAndBounded(t *testing.T) {
	t.Parallel()
	values := [][2]string{
		{record.KeyPaused, "on"}, {record.KeyPaused, "off"}, {record.KeyCron, "@every 1s"}, {record.KeyCron, "@every 7s"},
		{record.KeyShards, "1"}, {record.KeyShards, "4"}, {record.KeyDisabled, "0"}, {record.KeyDisabled, ""},
	}
	for seed := range uint64(20) {
		random, j := rand.New(rand.NewPCG(seed, 0)), newTestJob(t)
		for i := range 100 {
			j.Now += record.Time(random.IntN(5000) - 1000) // the instances' clocks differ
			edit := values[random.IntN(len(values))]
			if random.IntN(4) == 0 {
				edit[0] = fmt.Sprint("unknown", i)
			}
			a := *j.set(edit[0], edit[1])
			if !slices.IsSortedFunc(a.Periods(), func(p, q record.Period) int { return int(p.After - q.After) }) ||
				!slices.IsSortedFunc(a.Counts, func(p, q record.ShardEpoch) int { return int(p.After - q.After) }) ||
				len(a.Past) > maxPastPeriods || len(a.Refused) > maxRefusals || a.TrimmedThrough > a.Periods()[0].After {
				t.Fatalf("seed %d: %s", seed, record.Encode(&a))
			}
			if again := j.mergeOnce(); !reflect.DeepEqual(*again, a) {
				t.Fatalf("seed %d: merging again turns\n%s into\n%s", seed, record.Encode(&a), record.Encode(again))
			}
		}
	}
}

func TestCheckNamesTheInvalidField(t *testing.T) {
	t.Parallel()
	for field, invalidate := range map[string]func(*record.Settings){
		"Cron":           func(s *record.Settings) { s.Cron = "0 0 31 2 *" },
		"TimeZone":       func(s *record.Settings) { s.Zone = "Berlin" },
		"End":            func(s *record.Settings) { s.Start, s.End = origin, origin-1 },
		"Exclude":        func(s *record.Settings) { s.Exclude = []string{"Easter"} },
		"Shards":         func(s *record.Settings) { s.Shards = record.MaxShards + 1 },
		"Parameter":      func(s *record.Settings) { s.Parameter = "\xff" },
		"ItemParameters": func(s *record.Settings) { s.ItemParameters = map[int]string{-1: "x"} },
		"Placement":      func(s *record.Settings) { s.Placement.Static = map[int]string{1: "host"} },
		"Misfire":        func(s *record.Settings) { s.Misfire = "never" },
		"Timeout":        func(s *record.Settings) { s.Timeout = -1 },
		"Retry.Factor":   func(s *record.Settings) { s.Retry.Factor = 0.5 },
		"Retry.Jitter":   func(s *record.Settings) { s.Retry.Jitter = math.NaN() },
		"Priority":       func(s *record.Settings) { s.Priority = 3 },
	} {
		settings := record.Settings{Shards: 1}
		invalidate(&settings)
		if err, ok := errors.AsType[*FieldError](Check(&settings)); !ok || err.Field != field {
			t.Errorf("a bad %s gives %v", field, err)
		}
	}
}

package jobconfig

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/shardjob/shardjob/internal/model/record"
)

func encodeHourlySpec(modes record.Modes) string {
	spec := &record.Spec{Shards: 1}
	if spec.SetModes(modes); !modes.HasSingleItemFires() {
		spec.Cron = "@hourly"
	}
	return record.Encode(spec)
}

func TestPendingMemberChangesCoalesce(t *testing.T) {
	j := &testJob{t: t, Keys: map[string]string{}, Now: origin, Members: []string{"a", "b"}}
	j.set(record.KeySpec, encodeHourlySpec(record.Modes{Broadcast: true}))
	j.DeferReshard, j.CountLock = true, &CountLock{Shards: 2} // neither applies to members
	cutoff := origin.Add(time.Minute + PropagationDelay)
	for _, step := range []struct{ members, want string }{
		{"a c", "[[a b] [a c]]"},
		{"a c d", "[[a b] [a c d]]"},
		{"", "[[a b] [a c d]]"},
		{"a b", "[[a b]]"},
	} {
		j.Members, j.Now = strings.Fields(step.members), j.Now.Add(time.Minute)
		active := j.mergeUntilStable()
		var got [][]string
		for _, count := range active.Counts {
			got = append(got, active.GetMembers(count.Epoch))
		}
		if fmt.Sprint(got) != step.want || len(active.GetMembership().ByEpoch) != len(got) || len(got) == 2 && active.Counts[1].After != cutoff {
			t.Fatalf("with members %q, active is %s; want the counts %s, with a cutoff at %v", step.members, record.Encode(active), step.want, cutoff)
		}
	}
}

func TestPostponingACountKeepsItsEpochAndItsCutoff(t *testing.T) {
	j := &testJob{t: t, Keys: map[string]string{}, Now: origin, Members: []string{"a"}}
	j.set(record.KeySpec, encodeHourlySpec(record.Modes{Broadcast: true}))
	j.Members = []string{"a", "b"}
	before := j.mergeUntilStable()
	j.Now = GetPostponeTime(before, 0)
	j.Postponement.Through = j.Now
	after := j.mergeOnce()
	if after.Counts[1].Epoch != before.Counts[1].Epoch || after.GetMembership().Cutoff != before.Counts[1].After || HasSameCounts(after, before) {
		t.Errorf("postponing changed %s to %s", record.Encode(before), record.Encode(after))
	}
	if got, want := GetPostponeTime(after, time.Second), origin.Add(2*time.Hour+time.Second); got != want {
		t.Errorf("the next postponement is at %v, want %v", got, want)
	}
}

func TestOperatorKeysThatContradictAModeAreRefused(t *testing.T) {
	for _, test := range []struct {
		modes             record.Modes
		key, value, field string
	}{
		{record.Modes{Continuous: true}, record.KeyCron, "@daily", "Continuous"},
		{record.Modes{FixedDelay: time.Second}, record.KeyCron, "@daily", "FixedDelay"},
		{record.Modes{Broadcast: true}, record.KeyShards, "5", "Broadcast"},
		{record.Modes{Broadcast: true}, record.KeyDisabled, "0", "Broadcast"},
	} {
		j := &testJob{t: t, Keys: map[string]string{}, Now: origin}
		want := formatOverrides(j.set(record.KeySpec, encodeHourlySpec(test.modes)))
		active := j.set(test.key, test.value)
		isRefused := slices.ContainsFunc(active.Refused, func(r record.Refusal) bool { return r.Key == test.key && strings.Contains(r.Reason, test.field) })
		if !isRefused || formatOverrides(active) != want || HasPendingCount(active) {
			t.Errorf("key %q under %s gives %s, want a refusal that names both", test.key, test.field, record.Encode(active))
		}
	}
}

package fires

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/shardjob/shardjob/internal/model/record"
)

func TestAddIsCommutativeAndIdempotent(t *testing.T) {
	result := func(item int, v record.RunStatus, ended record.Time) record.Result {
		return record.Result{RunStatus: v, Item: item, Ended: ended}
	}
	results := []record.Result{
		result(0, record.RunStatus{Fire: 10, State: record.Succeeded}, 11),
		result(1, record.RunStatus{Fire: 10, State: record.Failed, Message: "down"}, 11),
		result(1, record.RunStatus{Fire: 10, Request: "again", Kind: record.KindRerun, Total: 1, State: record.Succeeded}, 99),
		result(0, record.RunStatus{Fire: 20, State: record.Succeeded}, 21),
		result(0, record.RunStatus{Fire: 30, State: record.TimedOut, Message: "slow"}, 31),
		result(1, record.RunStatus{Fire: 20, Through: 30, Fires: 2, State: record.Skipped, Reason: record.ReasonMisfire}, 40),
		result(0, record.RunStatus{Fire: 40, Through: 60, Fires: 3, State: record.Skipped, Reason: record.ReasonPaused}, 61),
		result(1, record.RunStatus{Fire: 40, Through: 60, Fires: 3, State: record.Skipped, Reason: record.ReasonPaused}, 61),
		result(1, record.RunStatus{Fire: 65, Request: "one", Kind: record.KindTrigger, Total: 1, State: record.Succeeded}, 66),
		result(0, record.RunStatus{Fire: 70, State: record.Succeeded}, 71),
	}
	want := []string{"10 succeeded ", "20 skipped misfire", "30 timed_out item 0: slow", "40 skipped paused", "65 succeeded ", "70 running "}
	for seed := range uint64(200) {
		twice := slices.Concat(results, results)
		rand.New(rand.NewPCG(seed, 0)).Shuffle(len(twice), func(i, j int) { twice[i], twice[j] = twice[j], twice[i] })
		var index Index
		for _, r := range twice {
			page := &record.Page{Count: 2}
			page.Add(r)
			index.Add(page)
		}
		var got []string
		for _, f := range index.Fires() {
			s := f.Summary()
			got = append(got, fmt.Sprintf("%d %s %s%s", f.Fire, s.State, s.Reason, s.Message))
		}
		if !slices.Equal(got, want) {
			t.Fatalf("seed %d: the fires are %q, want %q", seed, got, want)
		}
	}
}

func TestSingleItemFiresStaySeparateAndTakeTheirReruns(t *testing.T) {
	results := []record.Result{
		{Item: 0, Fire: 10, Total: 1, State: record.Failed},
		{Item: 1, Fire: 10, Total: 1, State: record.Failed},
		{Item: 2, Fire: 10, Total: 1, State: record.Succeeded},
		{Item: 1, Fire: 10, Total: 1, State: record.Succeeded, Request: "again", Kind: record.KindRerun},
		{Item: 2, Fire: 5, Through: 15, Fires: 2, State: record.Skipped},
	}
	expected := []string{"5 item 0: map[skipped:1]", "10 item 0: map[failed:1]", "10 item 1: map[succeeded:1]", "10 item 2: map[succeeded:1]"}
	for seed := range uint64(100) {
		rand.New(rand.NewPCG(seed, 0)).Shuffle(len(results), func(i, j int) { results[i], results[j] = results[j], results[i] })
		page := &record.Page{Count: 3}
		for _, r := range results {
			page.Add(r)
		}
		var index Index
		changed := index.Add(page)
		var got []string
		for _, f := range index.Fires() {
			if got = append(got, fmt.Sprintf("%d item %d: %v", f.Fire, f.Item, f.Summary().Tally)); !f.Ended() {
				t.Errorf("seed %d: fire %+v has not ended", seed, f.Key)
			}
		}
		if !slices.Equal(got, expected) || !slices.Equal(changed, index.Fires()) {
			t.Fatalf("seed %d: the fires are %q, of which %d changed; expected %q", seed, got, len(changed), expected)
		}
	}
}

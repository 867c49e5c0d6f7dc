package record

import (
	"bytes"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/shardjob/shardjob/internal/model/compact"
)

const noon Time = 1_800_000_000_123

func roundTrip[R Record](t *testing.T, want R) {
	t.Helper()
	text := Encode(&want)
	if got, err := Decode[R]([]byte(text)); err != nil || !reflect.DeepEqual(*got, want) || !strings.HasPrefix(text, `{"v":1`) {
		t.Errorf("%s reads back as %+v, %v", text, got, err)
	}
}

func TestRecordsRoundTrip(t *testing.T) {
	t.Parallel()
	schedule := Schedule{Cron: "@daily", Zone: "Europe/Berlin", Start: noon, Exclude: []string{"2030-12-25"}}
	settings := Settings{Schedule: schedule, Shards: 3, Parameter: "<a & \"b\">", ItemParameters: map[int]string{2: "ü"}, Timeout: Duration(90 * time.Second)}
	request := Request{Kind: KindBackfill, Created: noon, Epoch: 7, Count: 3, Items: Items{0, 2}, Fire: noon, Schedule: schedule}
	roundTrip(t, Spec{Settings: settings})
	roundTrip(t, Active{
		Settings: settings, Disabled: Items{1}, Since: noon, Counts: []ShardEpoch{{Epoch: 7, Shards: 3, After: noon}},
		Past: []Period{{After: noon - 1, Schedule: schedule, Paused: true}},
	})
	roundTrip(t, Active{})
	roundTrip(t, Item{})
	roundTrip(t, Item{
		Holder: "a", Lease: 1<<62 + 1, Cursor: noon, Open: []Run{{Fire: noon, Claimed: true, Failures: 2, RetryAt: noon + 1}},
		Gap: Span{Through: noon}, LastFailure: &Failure{Fire: noon, State: Failed},
	})
	recent := CompactResults{{noon, 2, 3, 0}, {noon + 1000, -2, 0, 1}, {noon - 5, 0, 1 << 40, 7}}
	roundTrip(t, ProgressBatch{Lease: 5, Groups: []ProgressBatchGroup{{Position{Claim: noon}, []ProgressRow{{"a", 7, 1, recent}, {Job: "b"}}}}})
	roundTrip(t, Progress{Lease: 5, Groups: []ProgressGroup{{Items: Items{0, 1, 2}, Cursor: noon}}})
	roundTrip(t, Outcome{Request: request, Ended: noon, State: Failed, StateCounts: StateCounts{Failed: 1}, Outputs: map[int]Bytes{2: {0xff}}})
	roundTrip(t, Assignment{Epoch: 7, Count: 3, Items: compact.From(map[string]Items{"a": {0, 2}})})
}

func TestDecodeRejectsOtherFormats(t *testing.T) {
	t.Parallel()
	for text, want := range map[string]string{
		`{"v":2,"holder":"a"}`:    "version is 2",
		`{"v":10,"holder":"a"}`:   "version is 10",
		`{"holder":"a"}`:          "version is 0",
		`null`:                    "version is 0",
		``:                        "not a Shardjob record",
		`true`:                    "not a Shardjob record",
		`{"v":1,"holder":`:        "damaged",
		`{"v":1,"cursor":"noon"}`: "damaged",
	} {
		if _, err := Decode[Item]([]byte(text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s gives %v, want %q", text, err, want)
		}
	}
	if it, err := Decode[Item]([]byte("{\n  \"holder\": \"a\",\n  \"v\": 1\n}\n")); err != nil || it.Holder != "a" {
		t.Errorf("a record that was edited by hand gives %+v, %v", it, err)
	}
}

func TestCorruptCompactResultsAreRejected(t *testing.T) {
	t.Parallel()
	for _, text := range []string{"1", "1:2", "1:2:3:4:5", "1:2:3 x:1:1", "1::3"} {
		if err := new(CompactResults).UnmarshalText([]byte(text)); err == nil {
			t.Errorf("%q was read", text)
		}
	}
}

func TestBytesRoundTripAndAtMostDoubleInSize(t *testing.T) {
	t.Parallel()
	random := rand.New(rand.NewPCG(1, 0))
	pieces := []string{"a", "\"", "\\", "\n", "\x00", "\xff", "<", "ü", "\u2028", "\ufffd"}
	for range 1000 {
		data := bytes.Repeat([]byte(pieces[random.IntN(len(pieces))]+pieces[random.IntN(len(pieces))]), random.IntN(100))
		text := Encode(&Checkpoint{Data: data})
		if got, err := Decode[Checkpoint]([]byte(text)); err != nil || !bytes.Equal(got.Data, data) || len(text) > 2*len(data)+80 {
			t.Fatalf("%q is stored as %s: %v", data, text, err)
		}
	}
}

func TestItemsRoundTrip(t *testing.T) {
	t.Parallel()
	if got := (Items{0, 1, 2, 3, 7, 9, 10}).String(); got != "0-3,7,9-10" {
		t.Errorf("got %q", got)
	}
	random := rand.New(rand.NewPCG(1, 0))
	for range 500 {
		want := Items(random.Perm(30)[:random.IntN(30)])
		slices.Sort(want)
		got, err := ParseItems(want.String())
		if probe := random.IntN(30); err != nil || !slices.Equal(got, want) || got.Has(probe) != slices.Contains(want, probe) {
			t.Fatalf("%v reads back as %v, %v", want, got, err)
		}
	}
}

func TestParseItemsRejectsInvalidText(t *testing.T) {
	t.Parallel()
	for _, text := range []string{"x", "-1", "1-", "3-1", "1-2-3", "1.5", "100000", "0-9223372036854775807", "0-99999,0-99999,0-99999"} {
		if items, err := ParseItems(text); err == nil {
			t.Errorf("%q gives %d items", text, len(items))
		}
	}
}

func TestTruncateTextAddsMarkerAndSplitsNoRune(t *testing.T) {
	t.Parallel()
	if got := TruncateText("abcdef", 6) + " " + TruncateText("abcdef", 4); got != "abcdef abcd… [2 bytes cut]" {
		t.Errorf("got %q", got)
	}
	for limit := range 10 {
		got := TruncateText("aü€😀", limit)
		if kept, _, marked := strings.Cut(got, "… ["); !utf8.ValidString(got) || !marked || len(kept) > limit || len(kept) < limit-3 {
			t.Errorf("at %d: %q", limit, got)
		}
	}
}

func TestPageReturnsAddedResults(t *testing.T) {
	t.Parallel()
	plain := RunStatus{Fire: noon, State: Succeeded, Attempts: 1}
	want := []Result{
		{RunStatus: plain, Item: 0, Started: noon + 5, Ended: noon + 9},
		{RunStatus: plain, Item: 4, Started: noon - 5, Ended: noon - 5},
		{Fire: noon, Through: noon + 9000, Fires: 10, State: Skipped, Reason: ReasonPaused, Item: 1, Ended: noon + 9500},
	}
	var page Page
	for _, result := range want {
		page.Add(result)
	}
	roundTrip(t, page)
	if got := slices.Collect(page.Results()); !slices.Equal(got, want) || len(page.Entries) != 2 {
		t.Errorf("%d entries give %+v", len(page.Entries), got)
	}
	if !want[0].IsPlainSuccess() || want[2].IsPlainSuccess() {
		t.Error("IsPlainSuccess must hold for the success and not for the skip")
	}
}

func TestOutcomeHasWorstItemState(t *testing.T) {
	t.Parallel()
	parts := map[int]*Part{
		0: {StateCounts: StateCounts{Skipped: 1}, Message: "disabled"},
		1: {StateCounts: StateCounts{Succeeded: 1}, Output: Bytes("x")},
		2: {StateCounts: StateCounts{Failed: 1}, Message: "boom"},
	}
	if out := BuildOutcome(&Request{}, parts, noon); out.State != Failed || out.Message != "item 2: boom" || string(out.Outputs[1]) != "x" {
		t.Errorf("got %+v", out)
	}
	large := map[int]*Part{0: {StateCounts: StateCounts{Succeeded: 1}, Output: make(Bytes, MaxOutputs+1)}}
	if out := BuildOutcome(&Request{}, large, noon); out.State != Failed || !strings.Contains(out.Message, "limit") || out.Outputs != nil {
		t.Errorf("too much output gives %v: %s", out.State, out.Message)
	}
}

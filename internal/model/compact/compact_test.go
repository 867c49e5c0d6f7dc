package compact_test

import (
	"encoding/json"
	"maps"
	"math/rand/v2"
	"testing"

	"github.com/shardjob/shardjob/internal/model/compact"
)

func TestMapMatchesABuiltInMap(t *testing.T) {
	t.Parallel()
	random := rand.New(rand.NewPCG(1, 0))
	var got compact.Map[int, int]
	want := map[int]int{}
	for step := range 5000 {
		before, wantBefore := got.Clone(), maps.Clone(want)
		switch key := random.IntN(4); random.IntN(5) {
		case 0, 1:
			got.Put(key, step)
			want[key] = step
		case 2, 3:
			got.Delete(key)
			delete(want, key)
		default:
			for other := range got.All {
				if other <= key {
					got.Delete(other)
				}
			}
			maps.DeleteFunc(want, func(other, _ int) bool { return other <= key })
		}
		if !maps.Equal(maps.Collect(before.All), wantBefore) {
			t.Fatalf("step %d changed a clone", step)
		}
		if got.Len() != len(want) || !maps.Equal(maps.Collect(got.All), want) {
			t.Fatalf("after step %d it is %+v, want %v", step, got, want)
		}
		for key := range 4 {
			value, found := got.Lookup(key)
			if wantValue, wantFound := want[key]; value != wantValue || found != wantFound {
				t.Fatalf("after step %d key %d has %d, %t in %v", step, key, value, found, want)
			}
		}
	}
}

func TestMapRoundTripsAsAJSONObject(t *testing.T) {
	t.Parallel()
	for _, text := range []string{`{}`, `{"a":1}`, `{"a":1,"b":2,"c":3}`} {
		var m compact.Map[string, int]
		if err := json.Unmarshal([]byte(text), &m); err != nil {
			t.Fatal(err)
		}
		if got, err := json.Marshal(&m); string(got) != text || err != nil {
			t.Errorf("%s came back as %s, %v", text, got, err)
		}
	}
}

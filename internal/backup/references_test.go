package backup

import (
	"cmp"
	"testing"
)

func TestTranslateEntryChangesOnlyRevisions(t *testing.T) {
	for _, test := range []struct{ key, value, expectedKey, expectedValue string }{
		{key: "followers/f", value: `{"rev":5,"open":[{"since":3}],"read":0}`, expectedValue: `{"rev":105,"open":[{"since":103}],"read":0}`},
		{key: "execution/j/waits/1", value: `{"since":"2027-01-07T00:00:00Z"}`},
		{key: "execution/j/positions/items/0/1-", value: `{"position":{"rev":5},"request_rev":7}`, expectedValue: `{"position":{"rev":5},"request_rev":107}`},
		{key: "execution/j/flows/heads/1-r", value: `{"request_rev":7}`, expectedValue: `{"request_rev":107,"step_seed":7}`},
		{key: "execution/j/flows/heads/1-r", value: `{"request_rev":7,"step_seed":2}`, expectedValue: `{"request_rev":107,"step_seed":2}`},
		{key: "requests/j/r", value: `{"v":1,"upstream_rev":7}`, expectedValue: `{"v":1,"upstream_rev":107,"source_revision":9}`},
		{key: "requests/j/r", value: `{"v":1,"source_revision":2}`},
		{key: "fanouts/j/trimmed", value: `{"v":1,"open_requests":{"7":"t","8":"t"}}`, expectedValue: `{"v":1,"open_requests":{"107":"t","108":"t"}}`},
		{key: "execution/j/gates/7/001", value: "{", expectedKey: "execution/j/gates/107/001"},
		{key: "config/j/spec", value: `{"rev":5}`},
	} {
		got := translateEntry(entry{Key: []byte(test.key), Value: []byte(test.value), Rev: 9}, func(rev int64) int64 { return rev + 100 })
		if string(got.Key) != cmp.Or(test.expectedKey, test.key) || string(got.Value) != cmp.Or(test.expectedValue, test.value) {
			t.Errorf("%s %s became %s %s", test.key, test.value, got.Key, got.Value)
		}
	}
}

package jobconfig

import (
	"fmt"
	"testing"

	"github.com/shardjob/shardjob/internal/model/record"
)

func TestEndPauseBackdatesTheResume(t *testing.T) {
	const end, now = 50, 100
	keys := map[string]string{record.KeyPaused: "true"}
	for name, test := range map[string]struct {
		old      record.Active
		expected string
	}{
		"one period":         {record.Active{Since: 10, Past: []record.Period{{After: 1}}}, "1:false 10:true 50:false "},
		"an edit after end":  {record.Active{Since: 90, Past: []record.Period{{After: 10, Paused: true}}}, "10:true 50:false 90:false "},
		"merged after end":   {record.Active{Since: 90, Past: []record.Period{{After: 1}}}, "1:false 90:false "},
		"a count that ended": {record.Active{Since: 10, Counts: []record.ShardEpoch{{After: 1}, {After: 80}}}, "10:true 80:false "},
	} {
		old := &test.old
		if old.Paused, old.InputDigest = true, ComputeInputDigest(keys); old.Counts == nil {
			old.Counts = []record.ShardEpoch{{After: 1}}
		}
		before := record.Encode(old)
		next, got := EndPause(old, keys, end, now), ""
		for _, period := range next.Periods() {
			got += fmt.Sprintf("%d:%t ", period.After, period.Paused)
		}
		if got != test.expected || next.InputDigest != ComputeInputDigest(nil) || record.Encode(old) != before {
			t.Errorf("%s: the periods are %q, expected %q, the digest of no keys and an unchanged argument", name, got, test.expected)
		}
	}
}
